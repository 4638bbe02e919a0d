"""Other tools' row shapes, the message for an unknown one, and the settings that change a row's prompt."""

import json
from dataclasses import replace

import pytest
from PIL import Image

from liger_models.data import prepare
from liger_models.data.sequences import prepare_sequences
from liger_models.data.sources import Selection
from liger_models.images.loading import PUBLISHED
from tests.data.helpers import (
    CALL,
    TOOL,
    assistant,
    contents,
    make_tokenizer,
    system,
    trained_texts,
    trl_template,
    user,
)

ASKED = [user("Q"), assistant("Earlier"), user("R")]
PAIR = {"prompt": ASKED, "chosen": [assistant("A")], "rejected": [assistant("B")]}
GOOD, BAD = [*ASKED, assistant("A")], [*ASKED, assistant("B")]
IMAGES = replace(PUBLISHED["internvl"], size=(8, 8), image_seq_length=4, max_patches=1)
VISION = {"tokenizer": make_tokenizer(special=IMAGES.special_tokens), "image_processor": IMAGES}


def read(kind, source, tokenizer=None, max_length=2048, **options):
    tokenizer = tokenizer or make_tokenizer()
    if kind == "sft":
        return prepare(source, tokenizer, max_length=max_length, **options)
    return prepare_sequences(kind, source, tokenizer, max_length=max_length, **options)


@pytest.mark.parametrize(
    ("kind", "row", "usual"),
    [
        ("labelled", {"messages": GOOD, "label": False}, {"prompt": ASKED, "completion": "A", "label": False}),
        ("labelled", {"messages": GOOD, "rejected_response": "B"}, PAIR),
        ("prompts", {"messages": ASKED}, {"prompt": ASKED}),
        ("prompts", {"messages": GOOD}, {"prompt": ASKED}),
        ("pairs", {"messages": GOOD, "rejected_response": "B"}, PAIR),
        ("pairs", {"messages": GOOD, "rejected_messages": BAD}, PAIR),
        ("pairs", {"chosen_messages": GOOD, "rejected_messages": BAD}, PAIR),
        ("pairs", {"messages": ASKED, "chosen_response": "A", "rejected_response": "B"}, PAIR),
        ("pairs", {"query": "R", "history": [["Q", "Earlier"]], "response": "A", "rejected_response": "B"}, PAIR),
        ("sft", {"query": "R", "history": [["Q", "Earlier"]], "response": "A"}, {"messages": GOOD}),
        ("sft", {"messages": [m | {"content": [{"type": "text", "value": m["content"]}]} for m in GOOD]}, GOOD),
    ],
)
def test_other_spellings_give_the_usual_rows_tokens(kind, row, usual, tmp_path):
    (path := tmp_path / "rows.jsonl").write_text(json.dumps(row))
    corpus, expected = read(kind, path), read(kind, [usual])
    assert contents(corpus) == contents(expected) and not corpus.report.places
    assert kind != "labelled" or corpus.notes == expected.notes


def test_rewards_get_the_prompt_of_messages_and_every_column():
    row = {"messages": GOOD, "solution": 4, "weight": 0}
    assert read("prompts", [row]).notes == [row | {"prompt": ASKED}]


@pytest.mark.parametrize(
    "tool", [TOOL["function"], {"type": "function", "function": TOOL["function"] | {"description": None}}]
)
def test_gpt_oss_gets_the_schema_that_it_needs(tool):
    tokenizer, chat = make_tokenizer(trl_template("gptoss.jinja")), [user("Q"), assistant("", tool_calls=[CALL])]
    whole = TOOL["function"] | {"description": tool.get("description", "")}
    expected = read("sft", [{"messages": chat, "tools": [TOOL | {"function": whole}]}], tokenizer)
    assert contents(read("sft", [{"messages": chat, "tools": [tool]}], tokenizer)) == contents(expected)


def test_other_templates_get_a_schema_as_it_is():
    tokenizer, tools = make_tokenizer(trl_template("qwen2_5.jinja")), [{"name": "weather"}]
    ids = read("sft", [{"messages": GOOD, "tools": tools}], tokenizer)[0].ids
    assert ids.tolist() == tokenizer.apply_chat_template(GOOD, tools)


@pytest.mark.parametrize("name", ["", "metadata.jsonl"])
def test_an_image_folder_gives_captions(tmp_path, name, monkeypatch):
    monkeypatch.setattr(pytest.importorskip("datasets").config, "HF_DATASETS_CACHE", tmp_path / "cache")
    (folder := tmp_path / "pictures").mkdir()
    Image.new("RGB", (8, 8), "red").save(folder / "a.png")
    (folder / "metadata.jsonl").write_text('{"file_name": "a.png", "text": "Red."}\n')
    corpus = read("sft", folder / name, **VISION)
    assert trained_texts(corpus) == ["Red.<|eos|>"] and corpus.report.images == 1 and not corpus.report.places


@pytest.mark.parametrize(
    ("kind", "row", "message"),
    [
        (
            "sft",
            {"prompt": "Q", "completions": "A"},
            r"`prompt` and `completion` \(prompt/.*\['prompt', 'completions'\]",
        ),
        ("sft", {"mesages": GOOD, "id": 1}, r"needs `messages` \(messages, the nearest"),
        ("sft", {"query": "Q", "reply": "A"}, "needs `query` and `answer`"),
        ("sft", {"chosen_messages": GOOD, "rejected_messages": BAD}, "Preference pairs are for --task dpo"),
        ("pairs", {"messages": GOOD, "reject_response": "B"}, "needs `messages` and `rejected_response`"),
        ("pairs", {"messages": ASKED, "rejected_response": "B"}, "then the assistant's answer"),
        ("labelled", {"prompt": "Q", "completion": "A"}, "needs `prompt` and `completion` and `label`"),
        ("prompts", {"problem": "Q"}, r"needs `prompt`.*\['problem'\].*--dataset-prompt-column"),
        ("prompts", {"messages": [assistant("A")]}, "nothing to answer"),
    ],
)
def test_an_unknown_shape_is_told_the_nearest(kind, row, message):
    with pytest.raises(ValueError, match=f"^row 1: .*{message}"):
        read(kind, [row])


@pytest.mark.parametrize(
    ("kind", "answers"),
    [
        ("sft", {"completion": "A"}),
        ("pairs", {"chosen": "A", "rejected": "B"}),
        ("labelled", {"completion": "A", "label": True}),
        ("prompts", {}),
    ],
)
def test_prompt_column_and_system_prompt(kind, answers):
    expected = contents(read(kind, [{"prompt": [system("S"), user("Q")], **answers}]))
    row = {"Problem": "Q", "prompt": "Other", "messages": GOOD, **answers}
    corpus = read(kind, Selection([row], prompt_columns=["task", "problem"], system_prompt="S"))
    assert contents(corpus) == expected and not corpus.report.places
    assert kind != "prompts" or corpus.notes == [row | {"prompt": [system("S"), user("Q")]}]
    assert contents(read(kind, Selection([{"prompt": "Q", **answers}], system_prompt="S"))) == expected
    for own in {"prompt": "Q", "system": "S"}, {"prompt": [system("S"), user("Q")]}:
        corpus = read(kind, Selection([own | answers], system_prompt="Other"))
        assert contents(corpus) == expected and not corpus.report.places


def test_a_table_is_found_by_its_prompt_column(tmp_path):
    (path := tmp_path / "rows.csv").write_text("problem,solution\nQ,4\n")
    assert read("prompts", Selection(path, prompt_columns=["problem"])).notes[0]["prompt"] == [user("Q")]


@pytest.mark.parametrize(
    ("row", "options", "message"),
    [
        ({"prompt": "Q", "completion": "A"}, {"prompt_columns": ["problem"]}, "--dataset-prompt-column is problem"),
        ({"text": "T"}, {"system_prompt": "S"}, "--system-prompt is for chats"),
        ({"input_ids": [5, 6]}, {"system_prompt": "S"}, "--system-prompt is for chats"),
    ],
)
def test_a_setting_that_cannot_take_effect_is_refused(row, options, message):
    with pytest.raises(ValueError, match=message):
        read("sft", Selection([row], **options))


@pytest.mark.parametrize("kind", ["pairs", "labelled", "prompts"])
def test_a_long_prompt_keeps_bos_and_its_end(kind):
    rows = [{"prompt": prompt, "chosen": "A", "rejected": "BB"} for prompt in ("123456789", "12")]
    corpus = read(kind, rows, max_prompt_length=4)
    assert contents(corpus) == contents(read(kind, [rows[0] | {"prompt": "789"}, rows[1]]))
    assert corpus.report.places == {"cut_prompts": ["row 1"]}


def test_a_prompt_may_be_cut_only_to_fit():
    rows = [{"prompt": "123456789", "chosen": "A", "rejected": answer} for answer in ("B", "1234")]
    corpus = read("pairs", rows, max_length=12, max_prompt_length=4, cut_only_to_fit=True)
    assert corpus.lengths.tolist() == [12, 12, 6, 9]


def test_a_prompt_never_loses_an_image():
    rows = [{"prompt": "123456789", "image": Image.new("RGB", (8, 8))}, {"prompt": "1"}]
    assert read("prompts", rows, max_prompt_length=8, **VISION).report.places == {"long_prompts": ["row 1"]}
