"""Rows are recognised by their columns, in the spellings that data sets use."""

import datetime
import json
import random

import numpy as np
import pytest

from liger_models.data import builtin, prepare, texts
from tests.data.helpers import CALL, TOOL, assistant, contents, make_tokenizer, system, trained_texts, user

CHAT = [system("S"), user("Q\n\nI"), assistant("A")]
CALLING = [user("Q"), assistant("", tool_calls=[CALL]), {"role": "tool", "content": "R"}, assistant("A")]


def one(row, tokenizer=None, max_length=1024):
    return prepare([row], tokenizer or make_tokenizer(), max_length=max_length)


@pytest.mark.parametrize(
    "row",
    [
        {"messages": CHAT, "id": 7, "text": "S Q I A", "prompt": "Q", "made": "2024-01-02 10:00:00"},
        {" Messages": [{"Role": m["role"].upper(), "Content": m["content"], "tool_calls": None} for m in CHAT]},
        {"messages": [{**m, "content": [{"type": "text", "text": c} for c in m["content"]]} for m in CHAT]},
        {"messages": json.dumps(CHAT)},
        {"messages": repr(CHAT)},
        {"messages": str(np.array(CHAT))},  # as `Dataset.to_csv` writes it
        {"messages": np.array(CHAT), "tools": np.nan},
        {"messages": [{"role": m["role"], "parts": [{"text": m["content"]}]} for m in CHAT]},
        {"system": [{"type": "text", "text": "S"}], "messages": CHAT[1:]},
        {"prompt": json.dumps(CHAT[:2]).replace("role", "Role"), "completion": json.dumps(CHAT[2])},
        {"prompt": json.dumps([{"from": m["role"], "value": m["content"]} for m in CHAT[:2]]), "completion": "A"},
        {"input": CHAT[:2], "output": "A"},
        {"system": "S", "instruction": "Q\n\nI", "input": np.nan, "output": "A"},
        CHAT,
        {"messages": CHAT, "prompt": json.dumps(CHAT[:2]), "response": "A", "history": "[]", "vector": [0.5, 1]},
        {"system": "S", "conversations": [{"from": "Human", "value": "Q\n\nI"}, {"from": "GPT", "value": "A"}]},
        {"prompt": CHAT[:2], "completion": CHAT[2:]},
        {"prompt": json.dumps(CHAT[:2]), "completion": "A"},
        {"system": "S", "instruction": "Q", "input": "I", "output": "A", "text": "### Q\nI\n### A"},
        {"system": "S", "instruction": "Q", "context": "I", "response": "A"},
        {"system_prompt": "S", "Question": "Q\n\nI", "Answer": "A"},
    ],
)
def test_spellings_of_one_chat(row):
    corpus = one(row)
    assert corpus[0].ids.tolist() == corpus.tokenizer.apply_chat_template(CHAT)
    assert trained_texts(corpus) == ["A<|eos|>"] and corpus.report.places.keys() <= {"unused_columns"}


@pytest.mark.parametrize("text", ['[{"role": "admin"}]', '{"role": "user", "id": 1}', '{"from": "a", "value": 1} etc.'])
def test_json_that_is_not_messages_stays_text(text):
    assert trained_texts(one({"prompt": "Q\n", "completion": text})) == [text + "<|eos|>"]


@pytest.mark.parametrize("key", [{"weight": "0"}, {"Train": False}, {"training": "false"}, {"masked": True}])
def test_spellings_of_an_answer_that_is_only_context(key):
    messages = [user("Q"), assistant("A", **key), user("R"), assistant("B", weight=1, train=True, masked=False)]
    assert trained_texts(one(messages)) == ["B<|eos|>"]


@pytest.mark.parametrize(
    ("row", "finding"),
    [
        ({"prompt": "Q", "input": "lost", "completion": "A"}, "unused_columns"),
        ({"instruction": "I", "question": "lost", "answer": "A"}, "unused_columns"),
        ({"system": "lost", "messages": CHAT}, "unused_columns"),
        ({"question": "Which city?", "text": "Paris lies on the Seine.", "answer": "Paris"}, "unused_columns"),
        ({"prompt": "Q", "completion": "A", "history": [["q", "a"]]}, "unused_columns"),
        ({"text": "T", "system": "Kind"}, "unused_columns"),
        ({"text": "T", "response": 4}, "unused_columns"),
        ({"text": "T", "role": "user"}, "unused_columns"),
        ({"messages": [*CHAT, user("R")], "response": "B"}, "unused_columns"),
        ({"messages": CHAT, "do_not_train": True}, "unused_columns"),
        ({"messages": CHAT, "chat_template_kwargs": {"enable_thinkng": False}}, "unknown_keys"),
        ({"question": "Q", "answer": "A", "image_path": "a.png"}, "unused_media"),
        ({"prompt": "<image>Q", "completion": "A"}, "unused_media"),
        ({"question": "Q", "answer": 4.0}, "whole_floats"),
        ({"prompt": "a<|eos|>b", "completion": "A"}, "special_token_text"),
    ],
)
def test_what_may_not_be_meant_is_reported(row, finding):
    assert one(row).report.places == {finding: ["row 1"]}


def test_columns_that_are_read_or_empty_are_not_reported():
    row = {"system": "S", "instruction": "Q", "input": "I", "history": [["q", "a"]], "output": "A", "tools": [TOOL]}
    assert not one(row | {"notes": "", "tags": []}).report.places


def test_the_report_names_unused_columns():
    report = one({"text": "T", "id": "a1", "system": "S", "Notes": "Two words"}).report
    assert report.findings() == ["1 with values that are not read, in `id`, `system`, `notes` (row 1)"]


def test_a_date_as_a_template_variable():
    tokenizer = make_tokenizer("{{ day }}" + make_tokenizer().chat_template)
    row = {"messages": CHAT, "chat_template_kwargs": {"day": datetime.datetime(2024, 1, 2)}}
    assert "2024-01-02 00:00:00" in one(row, tokenizer).preview()


def test_no_row_is_blamed_for_a_broken_template():
    with pytest.raises(ValueError, match=r"^The chat template is not valid Jinja"):
        one(CHAT, make_tokenizer("{% if %}"))


@pytest.mark.parametrize("key", ["args", "input", "parameters"])
def test_spellings_of_arguments(key):
    calls = [{"type": "tool_use", "name": "weather"}, {"type": "function", "function": {"name": "weather"}}]
    rows = [[user("Q"), assistant("", tool_calls=[call | {key: {"city": "Oslo"}}])] for call in calls]
    assert contents(one(rows[0])) == contents(one(rows[1])) == contents(one(CALLING[:2]))


def test_spellings_of_tool_calls():
    arguments_as_text = {"type": "function", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
    openai = [CALLING[0], assistant(None, tool_calls=[arguments_as_text]), *CALLING[2:]]
    turns = [("human", "Q"), ("function_call", json.dumps(CALL["function"])), ("observation", "R"), ("gpt", "A")]
    sharegpt = [{"from": speaker, "value": value} for speaker, value in turns]
    expected = make_tokenizer().apply_chat_template(CALLING, [TOOL])
    assert one({"messages": openai, "tools": [TOOL]})[0].ids.tolist() == expected
    assert one({"conversations": sharegpt, "tools": json.dumps([TOOL])})[0].ids.tolist() == expected


def test_only_the_completion_is_trained():
    assert trained_texts(one({"prompt": [*CHAT, user("Q2")], "completion": [assistant("A2")]})) == ["A2<|eos|>"]
    corpus = one({"prompt": "Hello", "completion": " there."})
    assert corpus.preview(1).endswith("<|bos|>Hello⟦ there.<|eos|>⟧")


def test_a_token_across_the_boundary_is_trained():
    corpus = one({"prompt": "Hello the", "completion": "re."})
    assert corpus[0].ids.tolist() == corpus.tokenizer.encode("Hello there.<|eos|>")
    assert trained_texts(corpus) == [" there.<|eos|>"]


def test_alpaca_history_is_trained():
    assert trained_texts(one({"instruction": "Q", "output": 4, "history": [["q", "a"]]})) == ["a<|eos|>", "4<|eos|>"]


def test_a_base_model_takes_alpaca_rows_but_not_chats():
    tokenizer = make_tokenizer()
    tokenizer.chat_template = None
    preview = one({"instruction": "Q", "output": "A"}, tokenizer).preview(1)
    assert preview.endswith("<|bos|>### Instruction:\nQ\n\n### Response:\n⟦A<|eos|>⟧")
    with pytest.raises(ValueError, match="row 1: This tokenizer has no chat template"):
        one({"messages": CHAT}, tokenizer)


def test_text_gets_one_bos_and_one_eos():
    assert one({"text": "Hello"}).preview(1).endswith("\n<|bos|>⟦Hello<|eos|>⟧")
    assert contents(one({"text": "<|bos|>Hello<|eos|>"})) == contents(one("Hello"))


@pytest.mark.parametrize("bos", ["<|bos|>", None])
def test_long_text_is_split_and_every_token_is_trained_once(bos):
    tokenizer, generator = make_tokenizer(bos_token=bos), random.Random(0)
    for _ in range(30):
        text, max_length = (
            "".join(generator.choices("abc é\n", k=generator.randint(1, 80))) + ".",
            generator.randint(2, 20),
        )
        corpus = one({"text": text}, tokenizer, max_length)
        ids = tokenizer.encode(text + "<|eos|>", add_special_tokens=bool(bos))
        assert [token for document in corpus for token in document.ids[document.trained]] == ids[1:]
        assert [document.ids[0] for document in corpus] == (
            [ids[0]] * len(corpus) if bos else ids[: -1 : max_length - 1]
        )
        assert set(corpus.lengths[:-1]) <= {max_length} and corpus.lengths[-1] <= max_length
        assert corpus.report.cut == 0


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"title": "x"}, r"a row needs `messages`.*`text`.* only for \['title'\]"),
        ({"prompt": "x", "completion": None}, r"only for \['prompt'\]"),
        ({"text": ["a", "b"]}, "`text` should be text"),
        ({"text": "a", "Text": "b"}, "'Text' appears twice"),
        ({"text": "half \ud83d"}, "half of a surrogate pair"),
        (7, "a row should be an object"),
        ({"messages": "Hi"}, "`messages` should be JSON"),
        ({"messages": ["Hi"]}, "message 1 of `messages` should be like"),
        ({"messages": [user("Q"), {"role": "narrator", "content": "x"}]}, "message 2 .* has the role 'narrator'"),
        ({"messages": [user("Q"), assistant(None)]}, "message 2 .* has no `content`"),
        ({"messages": [user([{"type": "audio"}])]}, "a part of type 'audio'"),
        ({"messages": [assistant("", tool_calls=[{"arguments": {}}])]}, "names no function"),
        ({"messages": [assistant("", tool_calls=[{"name": "f", "arguments": "{x"}])]}, "arguments .* should be JSON"),
        ({"messages": [assistant("", tool_calls=[{"name": "f", "city": "Oslo"}])]}, r"\['city'\] would be lost"),
        ({"messages": "[" * 50_000}, "`messages` is nested too deeply"),
        ({"messages": CHAT, "chat_template_kwargs": {"self": 1}}, "cannot set `self`"),
        ({"messages": CHAT, "chat_template_kwargs": {"template": "x"}}, "cannot set `template`"),
        ({"instruction": "Q", "output": np.nan}, r"only for \['instruction'\]"),
        ({"prompt": "Q", "completion": ["A", "B"]}, "`completion` is a list of 2 texts"),
        ({"prompt": json.dumps(CHAT)[:-3], "completion": "A"}, "`prompt` should be JSON"),
        ({"messages": [user("Q"), assistant("A", weight=0.5)]}, "`weight` in message 2 .* should be true or false"),
        ({"messages": CHAT, "chat_template_kwargs": {"messages": []}}, "cannot set `messages`"),
        ({"messages": CHAT, "tools": ["weather"]}, "list of JSON schemas"),
        ({"instruction": "Q", "output": "A", "history": ["q"]}, "pairs"),
    ],
)
def test_a_bad_row_is_named(row, cause):
    with pytest.raises(ValueError, match=f"^row 2: .*{cause}"):
        prepare([{"text": "fine"}, row], make_tokenizer(), max_length=99)


def test_the_report_adds_up():
    rows = [
        {"text": "Hello"},
        {"messages": CHAT},
        {"instruction": "Q", "output": ""},
        {"prompt": "", "completion": "A"},
    ]
    corpus = prepare(iter(rows), make_tokenizer(), max_length=99)
    report = corpus.report
    assert report.formats == {"text": 1, "messages": 1, "Alpaca": 1, "prompt/completion": 1}
    assert report.tokens == sum(len(document.ids) for document in corpus)
    assert report.trained_tokens == sum(document.trained.sum() for document in corpus)
    assert report.places == {"empty_messages": ["row 3", "row 4"]}


def test_the_fingerprint_follows_tokens_and_labels():
    rows = [{"text": "ab"}, {"text": "ac"}, {"prompt": "a", "completion": "b"}, {"Text": "ab"}]
    first, other_tokens, other_labels, same = (one(row).fingerprint for row in rows)
    assert first == same and len({first, other_tokens, other_labels}) == 3


def test_texts_gives_the_words():
    rows = [{"text": "T"}, {"prompt": "P", "completion": "C"}, {"messages": CALLING[:2]}]
    assert list(texts(rows)) == ["T", "PC", "user", "Q", "assistant", "", json.dumps(CALL["function"])]


def test_the_manual_is_long_enough_to_train_on():
    assert sum(map(len, texts(builtin.manual()))) > 200_000
