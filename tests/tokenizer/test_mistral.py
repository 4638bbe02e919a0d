"""Mistral's tokenizers, chat templates and replies."""

import json
import re

import pytest
from transformers import AutoTokenizer

from liger_models.data import prepare
from liger_models.data.chats import encode_prompt
from liger_models.generation.replies import ReplyParser
from liger_models.generation.tool_calls import tool_call
from liger_models.tokenizer import load_tokenizer
from liger_models.training.tasks.tools import ToolUse
from tests import tiny_tokenizers as tiny
from tests.data.helpers import CALL, TOOL, assistant, make_tokenizer, system, trained_texts, trl_template, user

CHAT = [system("Be brief."), user("Hi"), assistant("Hello."), user("More?"), assistant("No.")]
# As Mistral-7B-v0.3's and Nemo's: only a chat that ends in a question shows its system message, and calls need ids.
FORGETFUL = """{{ bos_token }}{% for m in messages %}
{%- if m.role == 'user' %}[INST]{{ messages[0].content + '\\n\\n' if loop.last and messages[0].role == 'system' }}
    {{- m.content }}[/INST]
{%- elif m.tool_calls %}[TOOL_CALLS]{{ [dict(m.tool_calls[0].function, id=m.tool_calls[0].id)] | tojson }}</s>
{%- elif m.role == 'tool' %}[TOOL_RESULTS]{{ m.content + ' ' + m.tool_call_id }}[/TOOL_RESULTS]
{%- elif m.role == 'assistant' %}{{ m.content }}</s>{% endif %}{% endfor %}"""


def with_template(template):
    template = trl_template(template) if template.endswith(".jinja") else template
    tags = {"[CALL_ID]", "[ARGS]", *re.findall(r"\[/?[A-Z_]+\]", template)}
    return make_tokenizer(template, tags, bos_token="<s>", eos_token="</s>")


def weather(city: str):
    """The weather in a city.

    Args:
        city: Its name.
    """
    return "cold"


@pytest.mark.parametrize("model_type", ["mistral", "ministral", "ministral3", "mistral3", "mixtral", "smollm3"])
def test_ids_are_transformers_though_the_files_name_llamas_class(model_type, tmp_path):
    tiny.write_json(tiny.llama2(tmp_path, legacy=False), config={"model_type": model_type})
    text = "<s>Hello </s>there,  world"
    assert load_tokenizer(tmp_path).encode(text) == AutoTokenizer.from_pretrained(tmp_path).encode(text)


def test_the_makers_own_pattern_corrects_a_converted_tokenizer_and_is_saved(tmp_path):
    folder, text = tiny.write(tmp_path / "base", "mistral", tiny.byte_level(["[INST]"]), {}), "In 2024, 123"
    right = tiny.byte_level(["[INST]"], tiny.ONE_DIGIT).encode(text).ids
    assert load_tokenizer(folder).encode(text) != right
    (folder / "tekken.json").write_text(json.dumps({"config": {"pattern": tiny.ONE_DIGIT}}))
    load_tokenizer(folder).save_pretrained(saved := tmp_path / "saved")
    for tokenizer in load_tokenizer(folder), load_tokenizer(saved), AutoTokenizer.from_pretrained(saved):
        assert tokenizer.encode(text) == right


@pytest.mark.parametrize(
    ("template", "space"), [("mistral.jinja", " "), ("mistral_v2.jinja", " "), ("mistral_medium_3_5.jinja", "")]
)
def test_real_templates_train_the_answers(template, space):
    corpus = prepare([{"messages": CHAT}], tokenizer := with_template(template), max_length=4096)
    assert trained_texts(corpus) == [f"{space}Hello.</s>", f"{space}No.</s>"]
    assert corpus[0].ids.tolist() == tokenizer.apply_chat_template(CHAT)


def test_a_real_template_trains_reasoning_and_calls_but_no_result():
    chat = [user("Weather?"), *[assistant("", tool_calls=[CALL]), {"role": "tool", "content": "cold"}] * 2]
    row = {"messages": [*chat, assistant("<think>Hm.</think>Cold.")], "tools": [TOOL]}
    corpus = prepare([row], with_template("mistral_medium_3_5.jinja"), max_length=4096)
    call = '[TOOL_CALLS]weather[ARGS]{"city": "Oslo"}</s>'
    assert trained_texts(corpus) == [call, call, "[THINK]Hm.[/THINK]Cold.</s>"]


@pytest.mark.parametrize("row", [{"messages": CHAT}, {"prompt": CHAT[:-1], "completion": CHAT[-1:]}])
def test_an_answer_is_trained_after_the_system_message_that_its_prompt_has(row):
    corpus = prepare([row], tokenizer := with_template(FORGETFUL), max_length=4096)
    prompt, ids = encode_prompt(tokenizer, CHAT[:-1]), corpus[0].ids.tolist()
    assert "Be brief.\n\nMore?" in tokenizer.decode(prompt) and ids[: len(prompt)] == prompt
    assert trained_texts(corpus)[-1] == tokenizer.decode(ids[len(prompt) :]) == "No.</s>"


@pytest.mark.parametrize(
    ("calls", "ids"),
    [
        ('[TOOL_CALLS]weather[ARGS]{"city": "Oslo"}' * 2, [None, None]),
        ('[TOOL_CALLS]weather[CALL_ID]abcdefghi[ARGS]{"city": "Oslo"}', ["abcdefghi"]),
        ('[TOOL_CALLS] [{"name": "weather", "arguments": {"city": "Oslo"}, "id": "short"}]', [None]),
    ],
)
def test_a_replys_reasoning_and_calls_are_read(calls, ids):
    tokenizer = with_template("mistral_medium_3_5.jinja")
    reply = tokenizer.encode(f"[THINK]Hm.[/THINK]Wait.{calls}</s>", add_special_tokens=False)
    expected = [tool_call("weather", {"city": "Oslo"}, each) for each in ids]
    read = ReplyParser(tokenizer, tools=[TOOL]).parse(reply, [])
    assert read == assistant("Wait.", reasoning_content="Hm.", tool_calls=expected)


def test_a_rollouts_result_repeats_the_id_of_its_call():
    tools = ToolUse([weather], None, tokenizer := with_template(FORGETFUL), {})
    (results,) = tools.run([[tool_call("weather", {"city": "Oslo"}, "abcdefghi")]])
    assert tokenizer.decode(tools.result_ids(results, {}, 999)) == "[TOOL_RESULTS]cold abcdefghi[/TOOL_RESULTS]"
