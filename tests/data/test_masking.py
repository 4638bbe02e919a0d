"""The loss is on the assistant's tokens, end of turn included, and the ids are transformers'."""

import datetime
import json
import random
from unittest.mock import patch

import pytest
from transformers import PreTrainedTokenizerFast

from liger_models.data import Loader, prepare
from liger_models.data.chats import encode_prompt
from liger_models.tokenizer import load_tokenizer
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

DAY = datetime.date(2025, 3, 4)
CHAT = [system("Be brief."), user("Hi"), assistant("Hello."), user("More?"), assistant("No.")]
WITH_TOOLS = [
    user("Weather?"),
    assistant("", tool_calls=[CALL]),
    {"role": "tool", "content": "cold"},
    assistant("Cold."),
    user("Thanks"),
    assistant("Bye."),
]
JSON_CALL = '{"name": "weather", "arguments": {"city": "Oslo"}}'
QWEN_CALL = f"<tool_call>\n{JSON_CALL}\n</tool_call><|im_end|>"
XML_CALL = "<tool_call>\n<function=weather>\n<parameter=city>\nOslo\n</parameter>\n</function>\n</tool_call><|im_end|>"
THINK, END_THINK, FINAL = "<think>\n\n</think>\n\n", "\n</think>\n\n", "<|channel|>final<|message|>"
GEMMA_CALL = '<|tool_call>call:weather{city:<|"|>Oslo<|"|>}<tool_call|><|tool_response>'

# name: (file, an earlier answer, the last answer, a tool call or None if the template has none)
TEMPLATES = {
    "internvl3": ("OpenGVLab--InternVL3-8B/tokenizer_config.json", "{}<|im_end|>", "{}<|im_end|>", QWEN_CALL),
    "qwen3": ("Qwen--Qwen3-4B/tokenizer_config.json", "{}<|im_end|>", THINK + "{}<|im_end|>", QWEN_CALL),
    "gemma3-270m": ("google--gemma-3-270m-it/chat_template.jinja", "{}<end_of_turn>", "{}<end_of_turn>", None),
    "gemma3-4b": ("google--gemma-3-4b-it/chat_template.json", "{}<end_of_turn>", "{}<end_of_turn>", None),
    "gemma4-e2b": ("gemma4_v5.jinja", "{}<turn|>", "{}<turn|>", GEMMA_CALL),
    "gemma4-31b": ("gemma4_v10.jinja", "{}<turn|>", "{}<turn|>", GEMMA_CALL),
    "llama3.2": (
        "meta-llama--Llama-3.2-3B-Instruct/tokenizer_config.json",
        "{}<|eot_id|>",
        "{}<|eot_id|>",
        '{"name": "weather", "parameters": {"city": "Oslo"}}<|eot_id|>',
    ),
    "hunyuan": (
        "tencent--Hunyuan-A13B-Instruct/tokenizer_config.json",
        "{}<|eos|>",
        "{}<|eos|>",
        f"<tool_calls>[{JSON_CALL}]</tool_calls><|eos|>",
    ),
    "gpt-oss": (
        "gptoss.jinja",
        FINAL + "{}<|end|>",
        FINAL + "{}<|return|>",
        ' to=functions.weather<|channel|>commentary json<|message|>{"city": "Oslo"}<|call|>',
    ),
    "olmo3-instruct": (
        "olmo3_instruct.jinja",
        "{}<|im_end|>",
        "{}<|eos|>",
        '<function_calls>weather(city="Oslo")</function_calls><|im_end|>',
    ),
    "olmo3-think": ("olmo3_think.jinja", "{}<|im_end|>", "{}<|eos|>", None),
    "qwen3-vl": ("qwen3_vl.jinja", "{}<|im_end|>", "{}<|im_end|>", QWEN_CALL),
    "qwen3-next": ("qwen3_instruct_2507.jinja", "{}<|im_end|>", "{}<|im_end|>", QWEN_CALL),
    "qwen3-coder-next": ("qwen3_coder_next.jinja", "{}<|im_end|>", "{}<|im_end|>", XML_CALL),
    # These generation prompts supply all of an empty think block, or its start.
    "qwen3.5-nothink": ("qwen3_5_nothink.jinja", "{}<|im_end|>", "{}<|im_end|>", XML_CALL),
    "qwen3.5": ("qwen3_5_think.jinja", "{}<|im_end|>", END_THINK + "{}<|im_end|>", XML_CALL),
    "qwen3.6": ("qwen3_6.jinja", "{}<|im_end|>", END_THINK + "{}<|im_end|>", XML_CALL),
    "qwen3.8": ("qwen3_8.jinja", *[END_THINK + "{}<|im_end|>"] * 2, END_THINK + XML_CALL),
}


@pytest.fixture
def real(request):
    """Makes a tokenizer with one of the published templates."""

    def tokenizer(name):
        file = TEMPLATES[name][0]
        if "/" not in file:
            return make_tokenizer(trl_template(file))
        text = (request.getfixturevalue("published") / file).read_text(encoding="utf-8")
        return make_tokenizer(json.loads(text)["chat_template"] if file.endswith(".json") else text)

    return tokenizer


def prepared(tokenizer, messages, max_length=4096, **row):
    return prepare([{"messages": messages, **row}], tokenizer, max_length=max_length, date=DAY)


def from_transformers(tokenizer, folder, messages, **options):
    tokenizer.save_pretrained(folder)
    oracle = PreTrainedTokenizerFast.from_pretrained(folder)
    with patch("transformers.utils.chat_template_utils.datetime", **{"now.return_value": DAY}):
        return oracle.apply_chat_template(messages, return_dict=True, **options)


def test_every_published_template_is_listed(published):
    files = [path for path in published.glob("*/*") if "chat_template" in path.name + path.read_text(encoding="utf-8")]
    assert {str(path.relative_to(published)) for path in files} <= {file for file, *_ in TEMPLATES.values()}


@pytest.mark.parametrize("name", TEMPLATES)
def test_real_templates_train_answers_with_transformers_ids(name, real, tmp_path):
    _, earlier, last, _ = TEMPLATES[name]
    corpus = prepared(real(name), CHAT)
    assert trained_texts(corpus) == [earlier.format("Hello."), last.format("No.")]
    assert corpus[0].ids.tolist() == from_transformers(corpus.tokenizer, tmp_path, CHAT)["input_ids"]
    assert corpus[0].ids.tolist().count(corpus.tokenizer.bos_token_id) == ("gemma" in name or "llama" in name)
    assert corpus.report.places == {}


@pytest.mark.parametrize("name", TEMPLATES)
def test_tool_calls_are_trained_or_refused(name, real, tmp_path):
    _, earlier, last, call = TEMPLATES[name]
    if call is None:
        with pytest.raises(ValueError, match=r"row 1: .*(leaves out tool call 1 of message 2|must alternate)"):
            prepared(real(name), WITH_TOOLS, tools=[TOOL])
        with pytest.raises(ValueError, match="row 1: the chat template leaves out the row's `tools`"):
            prepared(real(name), CHAT, tools=[TOOL])
        return
    corpus = prepared(real(name), WITH_TOOLS, tools=[TOOL])
    label = "助手：" if name == "hunyuan" else ""
    assert trained_texts(corpus) == [call, earlier.format(label + "Cold."), last.format(label + "Bye.")]
    expected = from_transformers(corpus.tokenizer, tmp_path, WITH_TOOLS, tools=[TOOL])
    assert corpus[0].ids.tolist() == expected["input_ids"]


@pytest.mark.parametrize("name", TEMPLATES)
def test_random_conversations_whose_text_looks_like_the_templates_own(name, real):
    _, earlier, last, _ = TEMPLATES[name]
    tokenizer, generator = real(name), random.Random(0)
    whole = tokenizer.apply_chat_template(CHAT[1:], tokenize=False)
    lookalike = whole[whole.rindex("Hi") : whole.index("More?")].replace(FINAL, "")  # headers and ends of turn
    words = ["the", "assistant", "user", "\n", "\n\n", " ", "é", "🙂", "{", "model\n", lookalike]

    def text():
        return "a" + "".join(generator.choices(words, k=generator.randrange(5))) + "z"

    chats = [[m for _ in range(generator.randint(1, 4)) for m in (user(text()), assistant(text()))] for _ in range(25)]
    corpus = prepare([{"messages": chat} for chat in chats], tokenizer, max_length=4096)
    for index, chat in enumerate(chats):
        *answers, final = (message["content"] for message in chat[1::2])
        assert trained_texts(corpus, index) == [*map(earlier.format, answers), last.format(final)]
    assert corpus.report.special_token_text == sum(any(lookalike in m["content"] for m in chat) for chat in chats)


@pytest.mark.parametrize("name", TEMPLATES)
def test_random_weights_and_cuts_leave_the_right_labels_in_packed_batches(name, real):
    _, earlier, last, _ = TEMPLATES[name]
    tokenizer, generator = real(name), random.Random(1)
    chats = [[system("S")] * generator.randrange(2) for _ in range(12)]
    for number, chat in enumerate(chats):
        for turn in range(generator.randint(1, 4)):
            weight = generator.randrange(2) if turn else 1
            chat += [user("Q" * generator.randint(1, 30)), assistant(f"A{number}.{turn}", weight=weight)]
    whole = prepare(chats, tokenizer, max_length=4096, date=DAY)
    for index, chat in enumerate(chats):
        answers = [(last if m is chat[-1] else earlier).format(m["content"]) for m in chat if m.get("weight")]
        assert trained_texts(whole, index) == answers
    limit = int(generator.choice(whole.lengths)) - generator.randrange(9)
    corpus = prepare(chats, tokenizer, max_length=limit, date=DAY)
    kept = [(ids[:limit].tolist(), trained[:limit].tolist()) for ids, trained, _ in whole if trained[:limit].any()]
    assert contents(corpus) == kept and corpus.report.without_label == len(chats) - len(kept)
    assert corpus.report.cut_tokens == (whole.lengths - limit).clip(0).sum()
    loader = Loader(corpus, batch_size=3)
    batches = [batch for step in loader.steps(0, loader.steps_per_epoch) for batch in step.batches]
    dealt = [b[key].flatten()[b["label_index"]].tolist() for key in ("input_ids", "shift_labels") for b in batches]
    pairs = [pair for both in zip(dealt, dealt[len(batches) :], strict=False) for pair in zip(*both, strict=True)]
    assert sorted(pairs) == sorted((ids[i - 1], ids[i]) for ids, trained in kept for i, x in enumerate(trained) if x)


@pytest.mark.parametrize(
    "name",
    ["gptoss", "olmo3_instruct", "olmo3_think", "gemma3", "qwen2_5", "qwen3", "llama3", "llama3_1_v2", "smollm2"],
)
def test_labels_agree_with_trls_marked_templates(name, tmp_path):
    tokenizer = make_tokenizer(trl_template(f"{name}_training.jinja"))
    answer = assistant("No.", thinking="Hm.") if name == "gptoss" else assistant("<think>Hm.</think>No.")
    messages = [*CHAT[:-1], answer]
    corpus = prepared(tokenizer, messages)
    expected = from_transformers(tokenizer, tmp_path, messages, return_assistant_tokens_mask=True)
    differences = corpus[0].ids[corpus[0].trained != expected["assistant_masks"]]
    assert corpus[0].ids.tolist() == expected["input_ids"]
    assert not tokenizer.decode(differences).strip()  # TRL also trains the line break after an end of turn


def test_qwen3_drops_earlier_reasoning_and_the_report_says_so(real):
    messages = [
        user("A"),
        assistant("<think>\nfirst\n</think>\n\nB"),
        user("C"),
        assistant("D", reasoning_content="2nd"),
    ]
    corpus = prepared(real("qwen3"), messages)
    assert trained_texts(corpus) == ["B<|im_end|>", "<think>\n2nd\n</think>\n\nD<|im_end|>"]
    assert corpus.report.text_left_out == 1
    assert prepared(real("qwen3"), messages[:2]).report.text_left_out == 0


def test_qwen3_with_text_that_its_template_reacts_to(real):
    result = user("<tool_response>cold</tool_response>")
    corpus = prepared(real("qwen3"), [user("A"), assistant("B", reasoning_content="r"), result, assistant("C")])
    assert trained_texts(corpus) == ["<think>\nr\n</think>\n\nB<|im_end|>", THINK + "C<|im_end|>"]
    only_thought = "<think>\nr\n</think>\n\n"
    assert trained_texts(prepared(real("qwen3"), [user("A"), assistant(only_thought)])) == [only_thought + "<|im_end|>"]


def test_what_the_generation_prompt_supplies_is_not_trained(real):
    corpus = prepared(real("qwen3"), CHAT, chat_template_kwargs={"enable_thinking": False})
    assert trained_texts(corpus) == ["Hello.<|im_end|>", "No.<|im_end|>"]


def test_gpt_oss_trains_its_reasoning_and_refuses_parallel_calls(real):
    corpus = prepared(real("gpt-oss"), [user("A"), assistant("B", thinking="hm")])
    assert trained_texts(corpus) == [f"<|channel|>analysis<|message|>hm<|end|><|start|>assistant{FINAL}B<|return|>"]
    with pytest.raises(ValueError, match="leaves out tool call 2 of message 2"):
        prepared(real("gpt-oss"), [user("A"), assistant("", tool_calls=[CALL, CALL])], tools=[TOOL])


def test_olmo3s_own_spelling_of_calls(real):
    messages = [
        user("A"),
        assistant(None, function_calls="f()"),
        {"role": "environment", "content": "1"},
        assistant("B"),
    ]
    corpus = prepared(real("olmo3-think"), messages)
    assert trained_texts(corpus) == ["<function_calls>f()</function_calls><|im_end|>", "B<|eos|>"]
    with pytest.raises(ValueError, match="leaves out `function_calls`"):
        prepared(make_tokenizer(), messages)


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (  # no special tokens at all
            "{% for m in messages %}{{ m.role }}:\n{{ m.content }}\n{% endfor %}"
            "{% if add_generation_prompt %}assistant:\n{% endif %}",
            ["assistant:\nB\n", "D\n<|eos|>"],
        ),
        (  # no assistant header and no generation prompt, like Llama 2's
            "{% for m in messages %}{% if m.role == 'user' %}{{ bos_token }}[INST] {{ m.content }} [/INST]"
            "{% else %}{{ ' ' + m.content + ' ' + eos_token }}{% endif %}{% endfor %}",
            [" assistant:\nB <|eos|>", " D <|eos|>"],
        ),
        (  # a generation prompt whether it is asked for or not
            "{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}<|eos|>{% endfor %}<|turn|>assistant\n\n",
            ["assistant:\nB<|eos|>", "D<|eos|>"],
        ),
    ],
)
def test_unusual_templates(template, expected):
    messages = [user("assistant:\nA"), assistant("assistant:\nB"), user("C [/INST] C"), assistant("D")]
    assert trained_texts(prepared(make_tokenizer(template), messages)) == expected


def test_a_dropped_system_message_is_an_error():
    template = "{% for m in messages if m.role != 'system' %}<|turn|>{{ m.role }} {{ m.content }}<|eos|>{% endfor %}"
    with pytest.raises(ValueError, match=r"row 1: the chat template leaves out the text of message 1 \(system\)"):
        prepared(make_tokenizer(template), CHAT)


def test_the_end_of_turn_is_trained_when_it_is_also_the_pad_token():
    corpus = prepared(make_tokenizer(pad_token="<|eos|>"), CHAT)
    (batch,) = next(Loader(corpus, batch_size=1).steps()).batches
    assert (batch["shift_labels"] == corpus.tokenizer.pad_token_id).sum() == 2


def test_a_cut_in_mid_answer_keeps_its_start_and_adds_no_end_of_turn():
    messages = [user("Hi"), assistant("0123456789")]
    whole = prepared(make_tokenizer(), messages)[0].ids
    corpus = prepared(make_tokenizer(), messages, max_length=len(whole) - 4)
    assert corpus[0].ids.tolist() == whole[:-4].tolist()
    assert trained_texts(corpus) == ["0123456"]
    assert (corpus.report.cut, corpus.report.cut_tokens) == (1, 4)


def test_rows_with_nothing_to_train_are_counted():
    long = {"messages": [user("x" * 100), assistant("y")]}
    rows = [long, {"messages": CHAT[1:3]}, {"messages": [user("Hi")]}, {"messages": []}, {"text": " "}]
    corpus = prepare(rows, make_tokenizer(), max_length=30)
    assert (len(corpus), corpus.report.rows, corpus.report.without_label) == (1, 5, 4)
    assert "4 left out, with no token to train on (row 1; row 3; row 4; ...)" in str(corpus.report)
    with pytest.raises(
        ValueError, match=r"No answer begins within 30 tokens.*the model's context, unless --max-length"
    ):
        prepare([long], make_tokenizer(), max_length=30)


def test_answers_with_weight_zero_are_context():
    corpus = prepared(make_tokenizer(), [user("A"), assistant("B", weight=0), user("C"), assistant("D"), user("E")])
    assert trained_texts(corpus) == ["D<|eos|>"]


@pytest.mark.parametrize("name", TEMPLATES)
def test_delimiters_in_a_message_stay_text_and_are_counted(name, real):
    tokenizer = real(name)
    ends = [template.rpartition("{}")[2] for template in TEMPLATES[name][1:3]]
    text = f"A turn ends with {' or '.join(ends)} and goes on."
    corpus = prepare([[user(text), assistant("A")], [user("Q"), assistant(text)], CHAT[1:3]], tokenizer, max_length=999)
    delimiters = [[token for token in ids if token in tokenizer.added_tokens] for ids, *_ in corpus]
    assert delimiters[0] == delimiters[1] == delimiters[2]
    assert trained_texts(corpus, 1) == [TEMPLATES[name][2].format(text)]
    assert corpus.report.places == {"special_token_text": ["row 1", "row 2"]}
    prompt = encode_prompt(tokenizer, [user(text)])
    added = {"olmo3-think": "<think>", "gemma4-31b": "<|channel>thought\n<channel|>"}.get(name, "")  # only to prompts
    shared = prompt[: len(prompt) - len(tokenizer.encode(added, add_special_tokens=False))]
    assert corpus[0].ids[: len(shared)].tolist() == shared and tokenizer.decode(prompt).endswith(added)


def test_delimiters_in_tools_calls_results_and_reasoning_stay_text(real):
    def ids(text):
        call, tool = {"name": "f", "arguments": {"a": text}}, {"name": "f", "description": text}
        result = {"role": "tool", "content": text}
        messages = [user("Q"), assistant("", tool_calls=[call]), result, assistant("A", reasoning_content=text)]
        return prepared(real("qwen3"), messages, tools=[tool])[0].ids.tolist()

    tokenizer = real("qwen3")
    end = tokenizer.token_to_id("<|im_end|>")
    assert ids("<|im_end|>").count(end) == ids("x").count(end)
    assert tokenizer.decode(ids("<|im_end|>")) == tokenizer.decode(ids("§")).replace("§", "<|im_end|>")


def test_a_template_may_still_refuse_its_markup_in_an_answer(real):
    with pytest.raises(ValueError, match=r"row 1: .*containing <\|channel\|> tags"):
        prepared(real("gpt-oss"), [user("Q"), assistant(FINAL + "A")])


@pytest.mark.hub
def test_a_published_tokenizer():
    from transformers import AutoTokenizer

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    corpus = prepared(load_tokenizer(name), CHAT)
    expected = AutoTokenizer.from_pretrained(name).apply_chat_template(CHAT, return_dict=True)
    assert corpus[0].ids.tolist() == expected["input_ids"]
    assert trained_texts(corpus) == ["Hello.<|im_end|>", "No.<|im_end|>"]
    with pytest.raises(ValueError, match="leaves out tool call 1"):
        prepared(corpus.tokenizer, WITH_TOOLS)
