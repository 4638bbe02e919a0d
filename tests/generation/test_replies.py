"""A reply's reasoning is told from its answer."""

import pytest

from liger_models.generation.replies import ReplyParser
from tests.scripted import CHANNELS, REASONING, REPLIES, THINKING, make_tokenizer


def parse(template, text, **variables):
    tokenizer = make_tokenizer(template)
    prompt = tokenizer.apply_chat_template(
        [dict(role="user", content="2 + 2?")], add_generation_prompt=True, **variables
    )
    return ReplyParser(tokenizer).parse(tokenizer.encode(text, add_special_tokens=False), prompt)


@pytest.mark.parametrize("template", REPLIES)
def test_a_whole_reply_and_one_cut_inside_its_reasoning(template):
    text, key = REPLIES[template]
    assert parse(template, text + "<|eos|>") == {"role": "assistant", "content": "4", key: REASONING}
    assert parse(template, text[: text.index("No")] + "N") == {"role": "assistant", "content": "", key: REASONING[:-2]}


def test_tags_stay_in_the_answer_of_a_model_that_has_no_reasoning_of_its_own():
    assert parse("qwen2_5", THINKING) == {"role": "assistant", "content": THINKING}


def test_a_reply_without_reasoning_is_all_answer():
    assert parse("qwen3", " Write <think> first.", enable_thinking=False)["content"] == " Write <think> first."
    assert (
        parse("gptoss", "4<|return|>")["content"] == parse("gptoss", "<|channel|>final<|message|>4")["content"] == "4"
    )


def test_a_tool_call_is_no_answer():
    call = '<|channel|>commentary to=functions.add <|constrain|>json<|message|>{"a": 2}<|call|>'
    message = parse("gptoss", CHANNELS.replace("<|channel|>final<|message|>4", call))
    assert message.pop("tool_calls") == [{"type": "function", "function": {"name": "add", "arguments": {"a": 2}}}]
    assert message == {"role": "assistant", "content": "", "thinking": REASONING}
