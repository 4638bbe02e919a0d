import json
import shutil
import time
from datetime import datetime
from itertools import product

import pytest
from PIL import Image
from transformers import AutoTokenizer

from liger_models.tokenizer import load_tokenizer, train_tokenizer
from liger_models.tokenizer.chat_template import render
from tests import tiny_tokenizers as tiny

SYSTEM = {"role": "system", "content": "Be brief. "}
USER = {"role": "user", "content": " Weather in Zürich <b>?\n"}
ANSWER = {"role": "assistant", "content": "<think>\nHm.\n</think>\n\nSunny & 晴"}
FUNCTION = {"name": "weather", "arguments": {"unit": "°C", "city": "<Zürich>"}}
CALL = {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": FUNCTION}]}
RESULT = {"role": "tool", "name": "weather", "content": "21"}
PARTS = {"role": "user", "content": [{"type": "text", "text": " Look "}, {"type": "image"}]}
SCHEMA = {"type": "object", "properties": {"city": {"type": "string", "description": "Ville, <é> & 'ü'"}}}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Now.", "parameters": SCHEMA}}]
CHATS = [[USER], [SYSTEM, USER, ANSWER], [USER, ANSWER, USER, ANSWER], [SYSTEM, USER, CALL, RESULT, ANSWER]]
CHATS += [[USER, CALL, RESULT, RESULT], [USER, USER], [{"role": "system", "content": ""}, USER], [PARTS, ANSWER]]


@pytest.fixture(autouse=True)
def frozen_time(monkeypatch):
    class Frozen(datetime):
        @classmethod
        def now(cls):
            return cls(2031, 2, 3, 4, 5, 6)

    monkeypatch.setattr("liger_models.tokenizer.chat_template.datetime", Frozen)
    monkeypatch.setattr("transformers.utils.chat_template_utils.datetime", Frozen)


def assert_renders_alike(ours, theirs):
    """Returns the number of cases that render. In the others, both must refuse."""
    rendered = 0
    for chat, tools, prompt, extra in product(CHATS, [None, TOOLS], [False, True], [{}, {"enable_thinking": False}]):
        options = {"tools": tools, "add_generation_prompt": prompt, **extra}
        try:
            expected = theirs.apply_chat_template(chat, tokenize=False, **options)
        except Exception as error:
            with pytest.raises(ValueError) as refusal:
                ours.apply_chat_template(chat, **options)
            assert str(error) in str(refusal.value)
        else:
            assert ours.apply_chat_template(chat, tokenize=False, **options) == expected
            assert ours.apply_chat_template(chat, **options) == theirs.encode(expected, add_special_tokens=False)
            rendered += 1
    return rendered


@pytest.mark.parametrize(
    ("repo", "filename", "write"),
    [
        ("meta-llama--Llama-3.2-3B-Instruct", "tokenizer_config.json", tiny.llama3),
        ("Qwen--Qwen3-4B", "tokenizer_config.json", tiny.qwen),
        ("OpenGVLab--InternVL3-8B", "tokenizer_config.json", tiny.qwen),
        ("tencent--Hunyuan-A13B-Instruct", "tokenizer_config.json", tiny.llama3),
        ("google--gemma-3-270m-it", "chat_template.jinja", tiny.gemma3),
        ("google--gemma-3-4b-it", "chat_template.json", tiny.gemma3),
    ],
)
def test_published_templates_match_transformers(repo, filename, write, published, tmp_path):
    text = (published / repo / filename).read_text(encoding="utf-8")
    template = text if filename.endswith(".jinja") else json.loads(text)["chat_template"]
    theirs = AutoTokenizer.from_pretrained(write(tmp_path, chat_template=template))
    if filename != "tokenizer_config.json":
        shutil.copy(published / repo / filename, write(tmp_path, chat_template="outranked"))
    ours = load_tokenizer(tmp_path)
    assert assert_renders_alike(ours, theirs) >= 40
    ours.save_pretrained(tmp_path / "saved")
    assert AutoTokenizer.from_pretrained(tmp_path / "saved").chat_template == template


@pytest.mark.parametrize(
    "template",
    [
        "{% for m in messages %}\n  {% if loop.first %}{% continue %}{% endif %}\n"
        "{{ m.role }}\n{% break %}{% endfor %}\n",
        "{% set x = 1 %}{% generation %}{% set x = 2 %}{{ x }}{% endgeneration %}{{ x }}",
        "{{ tools | tojson }}"
        "{{ messages | tojson(indent=2, sort_keys=true, ensure_ascii=true, separators=[';', '=']) }}",
        "{{ strftime_now('%d %b %Y %H:%M') }} {{ bos_token }} {{ pad_token is defined }} {{ documents }}",
        "{% macro f(n) %}{% for i in range(n) %}{{ f(i) }}.{% endfor %}{% endmacro %}{{ f(3) }}",
        "{{ [[1], [2]] | sum(start=[]) }}{{ messages | map(attribute='role') | select('ne', 'user') | join('|') }}",
        "{{ '-' * 3 }}{{ 2 ** 5 }}",
        "{% for a, b in {'k': 1}.items() if b %}{{ a }}{{ loop.length }}{% endfor %}",
        "{% for x in no %}{% else %}-{% endfor %}",
        "{% for x in [[1, [2]], 3] recursive %}{{ loop(x) if x is iterable else x }}{% endfor %}",
        "{% set a, b = 1, 2 %}{% set c = missing %}{{ a + b }}{{ c is defined }}",
    ],
)
def test_dialect_matches_transformers(template, tmp_path):
    tiny.llama3(tmp_path, chat_template=template)
    assert assert_renders_alike(load_tokenizer(tmp_path), AutoTokenizer.from_pretrained(tmp_path)) == 8 * len(CHATS)


def test_named_templates(tmp_path):
    named = [{"name": "default", "template": "plain"}, {"name": "tool_use", "template": "{{ tools | length }}"}]
    load_tokenizer(tiny.llama3(tmp_path, chat_template=named)).save_pretrained(tmp_path / "saved")
    for folder, load in product([tmp_path, tmp_path / "saved"], [load_tokenizer, AutoTokenizer.from_pretrained]):
        tokenizer = load(folder)
        assert [tokenizer.apply_chat_template([USER], tools, tokenize=False) for tools in (None, TOOLS)] == [
            "plain",
            "1",
        ]


def test_template_file_as_an_editor_saves_it(tmp_path):
    path = tiny.llama3(tmp_path) / "chat_template.jinja"
    path.write_text("é\n{{ bos_token }}\n", encoding="utf-8-sig", newline="\r\n")
    assert load_tokenizer(tmp_path).apply_chat_template([USER], tokenize=False) == "é\n<|begin_of_text|>"
    path.write_text("é", encoding="utf-16")
    with pytest.raises(ValueError, match=r"chat_template\.jinja is not UTF-8"):
        load_tokenizer(tmp_path)


def test_trained_template_drops_nothing():
    tokenizer = train_tokenizer(tiny.CORPUS, 300)
    chat = [SYSTEM, USER, CALL, RESULT | {"content": [{"degrees": 21}]}, ANSWER]
    ids = tokenizer.apply_chat_template(chat, TOOLS, add_generation_prompt=True)
    assert ids.count(tokenizer.bos_token_id) == 1 and ids.count(tokenizer.eos_token_id) == len(chat) + 1
    text = tokenizer.decode(ids)
    assert all(piece in text for piece in ["Ville", USER["content"], "°C", '{"degrees": 21}', ANSWER["content"]])
    assert text.endswith("<|turn|>assistant\n")
    with pytest.raises(ValueError, match="no content of type image"):
        tokenizer.apply_chat_template([PARTS])


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        ("\n{% if %}", "not valid Jinja, at its line 2"),
        ("{{ messages | no_such_filter }}", "no_such_filter"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{{ messages.__class__.__name__ }}", "unsafe"),
        ("{% for i in range(10 ** 9) %}{% endfor %}", "Range too big"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
        ("{{ 'x' * 10 ** 12 }}", "longer than"),
        ("{{ 'x'.ljust(10 ** 6) }}", "longer than"),
        ("{{ lipsum(999) }}", "undefined"),
        pytest.param("{{" + "(" * 999 + "1" + ")" * 999 + "}}", "recursion", id="parentheses"),
        ("{% macro f(s, n) %}{{ f(s ~ s, n - 1) if n }}{% endmacro %}{{ f('x', 20) }}", "longer than"),
        ("{% set s %}{% for i in range(9999) %}text{% endfor %}{% endset %}", "longer than"),
        ("{{ 9 ** (9 ** 9) }}", "longer than"),
        ("{% set n = namespace(s='x') %}{% for i in range(20) %}{% set n.s = n.s ~ n.s %}{% endfor %}", "longer than"),
        ("{% for i in range(99999) %}many characters{% endfor %}", "longer than"),
    ],
)
def test_faulty_template_is_refused(template, message, monkeypatch):
    monkeypatch.setattr("liger_models.tokenizer.template_sandbox.MAX_SIZE", 10_000)
    messages = [USER]
    with pytest.raises(ValueError, match=message):
        render(template, messages)
    assert messages == [USER]


@pytest.mark.parametrize(
    "template",
    [
        "{% for a in big %}{% set x = range(99999) | sum %}{% endfor %}",
        "{% for a in big %}{% with x = -1 in big %}{% endwith %}{% endfor %}",
        "{% for a in big if -1 in big %}{% endfor %}",
        "{% for a in big %}{% for b in big %}{% endfor %}{% endfor %}",
        "{% macro f(n) %}{{ f(n - 1) ~ f(n - 1) if n }}{% endmacro %}{{ f(40) }}",
    ],
)
def test_a_template_that_runs_away_is_stopped(template, monkeypatch):
    monkeypatch.setattr("liger_models.tokenizer.template_sandbox.MAX_SECONDS", 0.02)
    with pytest.raises(ValueError, match=r"more than 0\.02 seconds of CPU time"):
        render(template, [USER], big=list(range(200_000)))


def test_the_limits_spare_long_chats_and_a_busy_machine(monkeypatch):
    template = "{% for m in messages %}{{ m.content | trim }}{{ messages | length if m in messages }}{% endfor %}"
    assert len(render(template, [USER] * 5000 + [USER | {"content": "x" * 10**7}])) > 10**7
    monkeypatch.setattr("liger_models.tokenizer.template_sandbox.MAX_SECONDS", 0.05)
    assert render("{{ wait(0.1) }}{{ 'a'.upper() }}", [USER], wait=time.sleep) == "NoneA"


def test_a_template_only_reads_the_callers_objects(tmp_path):
    message = {"role": "user", "content": [{"type": "image", "image": Image.new("RGB", (3, 2))}]}
    for call in "messages[0].content[0].image.save(path)", "dict.update(messages[0], role='system')":
        with pytest.raises(ValueError, match="unsafe"):
            render("{{ " + call + " }}", [message], path=str(tmp_path / "written.png"))
    assert message["role"] == "user" and not list(tmp_path.iterdir())
    reads = "{{ m.content[0].image.width }} {{ m.get('role').upper() }} {{ loop.cycle(5) }} {{ dict.fromkeys('a') }}"
    assert render("{% for m in messages %}" + reads + "{% endfor %}", [message]) == "3 USER 5 {'a': None}"


def test_bad_calls(tmp_path):
    tokenizer = load_tokenizer(tiny.llama3(tmp_path))
    with pytest.raises(ValueError, match="no chat template"):
        tokenizer.apply_chat_template([USER])
    tokenizer.chat_template = "{{ messages }}"
    for messages in [], "Hi", USER, [[USER]]:
        with pytest.raises(ValueError, match="list of one or more dicts"):
            tokenizer.apply_chat_template(messages)
    with pytest.raises(ValueError, match="JSON schema"):
        tokenizer.apply_chat_template([USER], tools=[print])
    with pytest.raises(ValueError, match="no option return_tensors"):
        tokenizer.apply_chat_template([USER], return_tensors="pt")
