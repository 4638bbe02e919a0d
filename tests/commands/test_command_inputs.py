"""The files that commands read besides a data set: `--config` and `--prompt-file`."""

import gzip
import json
import os

import pytest

import liger_models
from liger_models.commands import flags, generate
from liger_models.commands.config_file import read_config
from liger_models.commands.prompts import read_prompts
from liger_models.commands.responder import Responder
from liger_models.training import small_models
from tests.data.helpers import user


def write(path, data):
    path.write_bytes(data if isinstance(data, bytes) else data.encode())
    return path


def configured(folder, text, settings=generate.GenerateSettings):
    return flags.parse(settings, ["--config", str(write(folder / "c.yaml", text))], prog="", description=None)


@pytest.mark.parametrize("word", ["007", "0123456", "1.10", "12:30", "2024-01-01", "no"])
def test_a_config_keeps_names_as_they_are_written(word, tmp_path):
    settings = configured(tmp_path, f"model: a\nmodel_revision: {word}\nprompt: [{word}]")
    assert (settings.model_revision, settings.prompt) == (word, (word,))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('model: a\nsystem: "a\tb"', dict(system="a\tb")),
        ("---\nmodel: a\nseed: 010\n", dict(seed=10)),
        (f"model: a\nseed: {2**53 + 1}", dict(seed=2**53 + 1)),
        ("model: a\ndtype: BFloat16\nchat: off", dict(dtype="bfloat16", chat=False)),
        ("model: a\nchat_template_kwargs:\n  think: false", dict(chat_template_kwargs='{"think": false}')),
    ],
)
def test_values_in_a_config(text, expected, tmp_path):
    assert configured(tmp_path, text) == generate.GenerateSettings("a", **expected)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("model: a\nprompt:\n- Q: why", "prompt takes no nested names"),
        ("model: a\nsystem: café".encode("cp1252"), "Save it as UTF-8"),
        ('model: a\nsystem: "C:\\data"', "unknown escape.*line 2"),
    ],
)
def test_a_broken_config_is_named_with_the_cause(text, cause, tmp_path):
    with pytest.raises(ValueError, match=f"(?s)c.yaml.*{cause}"):
        configured(tmp_path, text)


@pytest.fixture(scope="module")
def prompts(tmp_path_factory):
    """The ids of the prompts that `generate` reads with some settings."""
    folder = tmp_path_factory.mktemp("model")
    config, processor = small_models.fit_to_texts("llama", ["Why? How?"])
    processor.save_pretrained(folder)
    liger_models.from_config(config, device="cpu").save_pretrained(folder)
    responder = Responder(generate.GenerateSettings(str(folder)))

    def read(**options):
        responder.settings = generate.GenerateSettings(str(folder), **options)
        return [prompt.ids for prompt in read_prompts(responder)]

    return read


PROMPTS = ("Why?", "How?")
PROMPT_FILES = {
    "cr.txt": "Why?\rHow?\r",
    "joined.txt": "\ufeffWhy?\n\n\ufeffHow?",
    "a.txt.gz": gzip.compress(b"Why?\nHow?\n"),
    "rows.txt": '{"prompt": "Why?"}\n{"Question": "How?"}',
    "questions.csv": "id;Question\n1;Why?\n2;How?\n",
    "no-images.csv": "prompt,images\nWhy?,[]\nHow?,\n",
    "mixed.json": json.dumps([{"instruction": "Why?", "input": ""}, {"input": [user("How?")], "output": "So."}]),
}


@pytest.mark.parametrize("name", PROMPT_FILES)
def test_prompt_files(name, prompts, tmp_path):
    assert prompts(prompt_file=str(write(tmp_path / name, PROMPT_FILES[name]))) == prompts(prompt=PROMPTS)


@pytest.mark.skipif(os.name != "posix", reason="needs /dev/fd")
def test_prompts_from_a_pipe(prompts):
    reader, writer = os.pipe()
    with os.fdopen(reader):
        os.write(writer, b"Why?\nHow?\n")
        os.close(writer)
        assert prompts(prompt_file=f"/dev/fd/{reader}") == prompts(prompt=PROMPTS)


def test_nothing_in_a_prompt_file_is_lost_in_silence(prompts, tmp_path):
    path = write(tmp_path / "a.csv", "Title\nprompt,input,output\nWhy?,How?,So.\n")
    with pytest.warns(UserWarning, match="1 skipped as a title"):
        assert prompts(prompt_file=str(path)) == prompts(prompt=("Why?\n\nHow?",))
    plain = write(tmp_path / "a.jsonl", '{"prompt": "a<|eos|>", "completion": "b"}')
    with pytest.warns(UserWarning, match=r"holds the text <\|eos\|>"):
        prompts(prompt_file=str(plain))
    with pytest.raises(ValueError, match=r"a\.txt, line 2: this is not UTF-8"):
        prompts(prompt_file=str(write(tmp_path / "a.txt", "a\ncafé".encode("cp1252"))))


def test_tabs_in_yaml_are_spaces(tmp_path):
    (tmp_path / "c.yaml").write_text("max_steps:\t3\t# few\nseed: 1\t\nreport_to:\n\t- none\n")
    assert read_config(tmp_path / "c.yaml") == {"max_steps": "3", "seed": "1", "report_to": ["none"]}


def test_a_template_keeps_its_tabs(tmp_path):
    assert read_config(write(tmp_path / "c.yaml", "chat_template: |\n  a:\tb\t\n")) == {"chat_template": "a:\tb\t\n"}


def test_a_syntax_error_does_not_quote_a_token(tmp_path):
    with pytest.raises(ValueError, match="line 1") as caught:
        read_config(write(tmp_path / "c.yaml", 'hub_token: "hf_abc'))
    assert "hf_abc" not in str(caught.value)
