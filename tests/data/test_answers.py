"""What is trained of an answer: its flags, its calls' arguments, its reasoning and its end."""

import json

import pytest

from liger_models.data import prepare
from liger_models.data.chats import render_prompt
from liger_models.data.messages import parse_messages
from liger_models.data.sequences import prepare_sequences
from liger_models.data.sources import Selection
from tests.data.helpers import CALL, TOOL, assistant, contents, make_tokenizer, trained_texts, trl_template, user

OPEN_ENDED = (  # like GLM-4-0414's
    "[gMASK]{% for m in messages %}{{ {'user': '<|user|>', 'assistant': '<|assistant|>', 'system': '<|system|>'}"
    "[m.role] + '\\n' + m.content }}{% endfor %}{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
DEEPSEEK = ("<｜User｜>", "<｜Assistant｜>", "<｜end▁of▁sentence｜>")


def text(words, **extra):
    return {"type": "text", "text": words, **extra}


def read(kind, answer, tokenizer=None, before=(), **columns):
    """A chat that ends in `answer`, through one of the readers."""
    prompt, tokenizer = [*before, user("Q")], tokenizer or make_tokenizer()
    if kind == "sft":
        return prepare([{"messages": [*prompt, answer], **columns}], tokenizer, max_length=4096)
    row = (
        {"chosen": [answer], "rejected": [assistant("No")]} if kind == "pairs" else {"completion": [answer], "label": 1}
    )
    return prepare_sequences(kind, [{"prompt": prompt, **row, **columns}], tokenizer, max_length=4096)


readers = pytest.mark.parametrize("kind", ["sft", "pairs", "labelled"])


@readers
@pytest.mark.parametrize(
    "answer",
    [
        assistant("A", loss=False),
        assistant("A", loss_weight=0),
        assistant("A", label=False),
        assistant("A", loss_scale=0.0),
        assistant("A", weight=1, Loss_Mask=0),
        assistant([text("A", train=False)]),
        assistant([text("A", loss=False), text("B", weight=0)]),
        assistant("", tool_calls=[CALL | {"train": False}]),
    ],
)
def test_an_answer_marked_as_not_to_be_trained_is_not(kind, answer):
    with pytest.raises(ValueError, match="nothing to train on"):
        read(kind, answer)
    corpus = read(kind, assistant("C", loss=True), before=[user("P") | {"loss": False}, answer])
    assert trained_texts(corpus) == ["C<|eos|>"] and not corpus.report.places


@readers
@pytest.mark.parametrize(
    ("answer", "columns", "cause"),
    [
        (assistant([text("A", train=False), text("B")]), {}, "marks only some of its parts"),
        (assistant([text("A", train=False)], tool_calls=[CALL]), {}, "marks only some of its parts"),
        (assistant("A", loss_weight=0.5), {}, "`loss_weight` .* should be true or false"),
        (assistant("A"), {"loss_mask": [0, 0, 0, 1]}, "the row has `loss_mask`"),
        (assistant("A"), {"loss_mask": "[1, 0]"}, "the row has `loss_mask`"),
        (assistant("A<|eos|>\n"), {}, r"an answer ends with <\|eos\|>.*Remove it"),
        (assistant("A"), {"weight": 0}, "the row has `weight`: 0.*Remove such rows"),
    ],
)
def test_an_answer_that_cannot_be_trained_as_meant_is_refused(kind, answer, columns, cause):
    with pytest.raises(ValueError, match=f"row 1: .*{cause}"):
        read(kind, answer, **columns)


@pytest.mark.parametrize("label", [False, "False"])
def test_fine_tuning_refuses_an_undesirable_answer(label):
    for row in {"messages": [user("Q"), assistant("A")]}, {"prompt": "Q", "completion": "A"}:
        with pytest.raises(ValueError, match=r"row 2: the row has `label`.*--task kto"):
            prepare([row | {"label": True}, row | {"label": label}], make_tokenizer(), max_length=99)
    assert len(prepare([{"text": "A dull film.", "label": label}], make_tokenizer(), max_length=99)) == 1


@readers
@pytest.mark.parametrize(
    ("answer", "before", "key"),
    [
        (assistant("A", learn=False), [], "learn"),
        (assistant("A", skip="yes"), [], "skip"),
        (assistant("A", train_detail=[{"begin_offset": 0, "train": False}]), [], "train_detail"),
        (assistant([text("A", mask=0)]), [], "content.mask"),
        (assistant("A"), [user("P") | {"train": True}], "train"),
    ],
)
def test_a_flag_without_effect_is_reported(kind, answer, before, key):
    report = read(kind, answer, before=before).report
    assert report.places == {"unknown_keys": ["row 1"]} and f"has no effect, in `{key}`" in str(report)


def test_keys_that_are_empty_or_that_the_template_reads_are_not_reported():
    tokenizer = make_tokenizer(OPEN_ENDED.replace("m.content", "m.content + m.get('metadata', '')"))
    assert not read("sft", assistant("A", metadata="f", annotations=[], id="7"), tokenizer).report.places


@readers
def test_arguments_encoded_twice_are_an_object(kind):
    def calling(arguments):
        answer = assistant("", tool_calls=[{"name": "weather", "arguments": arguments}])
        return read(kind, answer, make_tokenizer(trl_template("gptoss.jinja")), tools=[TOOL])

    arguments = {"city": "Oslo"}
    assert contents(calling(json.dumps(json.dumps(arguments)))) == contents(calling(arguments))
    for other in json.dumps("Oslo"), "[1, 2]", 3:
        with pytest.raises(ValueError, match=r"row 1: the arguments of .* should be (a )?JSON"):
            calling(other)


def test_a_schemas_parameters_may_be_json_text():
    encoded = {**TOOL, "function": TOOL["function"] | {"parameters": json.dumps(TOOL["function"]["parameters"])}}
    assert contents(read("sft", assistant("A"), tools=[encoded])) == contents(read("sft", assistant("A"), tools=[TOOL]))


@readers
@pytest.mark.parametrize(("template", "own_key"), [("gptoss", "thinking"), ("qwen3", "reasoning_content")])
@pytest.mark.parametrize(
    "answer",
    [
        assistant("4", reasoning_content="Two and two."),
        assistant("4", thinking="Two and two."),
        assistant("4", reasoning="Two and two.", thinking="Two and two."),
        assistant("4", reasoning_content=[text("Two and"), text(" two.")]),
        assistant("4", thinking=[{"type": "thinking", "thinking": "Two and two."}]),
        assistant([{"type": "thinking", "thinking": [text("Two and two.")]}, text("4")]),
    ],
)
def test_reasoning_is_trained_under_any_key(kind, template, own_key, answer):
    tokenizer = make_tokenizer(trl_template(f"{template}.jinja"))
    corpus = read(kind, answer, tokenizer)
    expected = tokenizer.apply_chat_template([user("Q"), assistant("4", **{own_key: "Two and two."})])
    assert corpus[0].ids.tolist() == expected and "Two and two." in trained_texts(corpus)[0]
    assert not corpus.report.places


@readers
@pytest.mark.parametrize(
    ("template", "answer", "way_out"),
    [
        ("deepseek_r1_distill", assistant("<think>\n4\n</think>\n\n4"), "--chat-template-path"),
        ("deepseek_r1_distill", assistant("Hm.</think>4"), "--chat-template-path"),
        ("laguna", assistant("4", reasoning_content="4"), "Write it into `content`"),
        ("qwen2_5", assistant("4", reasoning_content="4"), "Write it into `content`"),
    ],
)
def test_reasoning_that_the_template_would_lose_is_refused(kind, template, answer, way_out):
    with pytest.raises(ValueError, match=f"row 1: .*leaves out the reasoning of message 2.*{way_out}"):
        read(kind, answer, make_tokenizer(trl_template(f"{template}.jinja"), DEEPSEEK))


def test_the_ways_out_for_reasoning():
    answer = assistant("<think>\nHm.\n</think>\n\n4")
    keeping = make_tokenizer(trl_template("deepseek_r1_distill_training.jinja"), DEEPSEEK)
    assert trained_texts(read("sft", answer, keeping)) == [f"Hm.\n</think>\n\n4{DEEPSEEK[-1]}"]
    stripping = make_tokenizer(trl_template("deepseek_r1_distill.jinja"), DEEPSEEK)
    assert read("sft", assistant("<think>\n\n</think>5"), stripping, [user("P"), answer]).report.text_left_out == 1
    with pytest.raises(ValueError, match="End the chat with that answer"):
        read("sft", user("More"), make_tokenizer(trl_template("qwen3.jinja")), [user("P"), answer])
    with pytest.raises(ValueError, match="different reasoning"):
        read("sft", assistant("4", thinking="a", reasoning="b"))


@readers
def test_an_answer_without_an_end_of_turn_gets_the_next_turns_opening(kind):
    tokenizer = make_tokenizer(OPEN_ENDED)
    corpus = read(kind, assistant("A"), tokenizer)
    stop = tokenizer.token_to_id("<|user|>")
    assert corpus[0].ids.tolist() == [*tokenizer.apply_chat_template([user("Q"), assistant("A")]), stop]
    assert trained_texts(corpus) == ["\nA<|user|>"] and corpus.report.closing_ids == {stop}
    assert prepare_sequences("prompts", [{"prompt": [user("Q")]}], tokenizer, max_length=99).trained_ids() == {stop}


def test_an_open_ended_answer_does_not_run_into_the_next_message():
    chat = [user("Q"), assistant("A"), assistant("B", weight=0), user("R"), assistant("C"), user("S"), assistant("D")]
    assert trained_texts(prepare([chat], make_tokenizer(OPEN_ENDED), max_length=99)) == [
        "\nA",
        "\nC<|user|>",
        "\nD<|user|>",
    ]


def test_glms_tool_calls_end_where_the_result_would_begin():
    tokenizer, call = make_tokenizer(trl_template("glm4moe.jinja")), assistant("", tool_calls=[CALL])
    chats = [[user("Q"), call], [user("Q"), call, {"role": "tool", "content": "R"}, assistant("A")]]
    corpus = prepare(chats, tokenizer, max_length=999)
    (last,), (earlier, answer) = trained_texts(corpus, 0), trained_texts(corpus, 1)
    assert last == earlier and last.endswith("</tool_call><|observation|>") and answer.endswith("A<|user|>")


def test_an_end_of_turn_that_the_vocabulary_lacks_is_followed_by_eos():
    tokenizer = make_tokenizer()
    tokenizer.chat_template = trl_template("smollm2.jinja")
    assert trained_texts(read("sft", assistant("A"), tokenizer)) == ["A<|im_end|><|eos|>"]


def test_a_label_that_is_a_class_is_trained():
    rows = [{"prompt": "Dull:", "completion": " negative", "label": label} for label in (0, 1, 2, "no")]
    assert len(prepare(rows, make_tokenizer(), max_length=99)) == 4


@pytest.mark.parametrize("flag", [{"train": False}, {"weight": 0}])
def test_text_marked_as_not_to_be_trained_is_refused(flag):
    for source in [{"text": "secret", **flag}], Selection([{"body": "secret", **flag}], text_field="body"):
        with pytest.raises(ValueError, match=f"row 1: the row has `{next(iter(flag))}`"):
            prepare(source, make_tokenizer(), max_length=99)


@pytest.mark.parametrize("content", ["<think>a</think>B", "<think>\na\n</think>\n\nB", "a</think>B"])
def test_think_tags_go_to_gpt_oss_analysis_channel(content):
    tokenizer = make_tokenizer(trl_template("gptoss.jinja"))
    expected = tokenizer.apply_chat_template([user("Q"), assistant("B", thinking="a")])
    assert read("sft", assistant(content), tokenizer)[0].ids.tolist() == expected
    mention = assistant("Wrap it in <think>x</think> tags.")
    assert read("sft", mention, tokenizer)[0].ids.tolist() == tokenizer.apply_chat_template([user("Q"), mention])


def test_gpt_oss_takes_text_and_reasoning_beside_a_tool_call():
    tokenizer, result = make_tokenizer(trl_template("gptoss.jinja")), {"role": "tool", "content": "R"}
    call = assistant("Let me look.", reasoning_content="Hm.", tool_calls=[CALL])
    chat = [user("Q"), call, result, assistant("A")]
    corpus = prepare([chat, chat[:2]], tokenizer, max_length=4096)
    assert corpus[0].ids.tolist() == tokenizer.apply_chat_template(chat)
    assert "analysis<|message|>Hm.\n\nLet me look.<|end|>" in trained_texts(corpus, 1)[0]
    assert "Hm.\n\nLet me look." in render_prompt(tokenizer, parse_messages(chat[:3], ""))
