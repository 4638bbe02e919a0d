"""A save leaves the tokenizer's files as they were published, but for what has changed."""

import json

import pytest
from transformers import AutoTokenizer

from liger_models import load_tokenizer
from liger_models.tokenizer import train_tokenizer
from tests import tiny_tokenizers as tiny

TEXT = "the  12 cats <new> sat"


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file() and path.name != "config.json"}


def changed(before, after):
    before, after = contents(before), contents(after)
    return {name for name in before | after if before.get(name) != after.get(name)}


@pytest.fixture
def base(tmp_path):
    folder = tiny.llama2(tmp_path / "base", chat_template="{{ bos_token }}")
    (folder / "tokenizer.model").write_bytes(b"\n\x0e\xff")
    return tiny.write_json(folder, special_tokens_map={"eos_token": "</s>"})


def test_an_unchanged_tokenizer_is_saved_byte_for_byte(base, tmp_path):
    train_tokenizer(["stale"], 300).save_pretrained(tmp_path / "out")  # its chat_template.jinja would win
    load_tokenizer(base).save_pretrained(tmp_path / "out")
    assert changed(base, tmp_path / "out") == set()


def test_another_template_and_eos_change_only_their_files(base, tmp_path):
    ours, out = load_tokenizer(base), tmp_path / "out"
    ours.chat_template, ours.eos_token = "{{ eos_token }}", "<unk>"
    ours.save_pretrained(out)
    assert changed(base, out) == {"tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja"}
    before, after = (json.loads((folder / "tokenizer_config.json").read_text()) for folder in (base, out))
    assert after | {"chat_template": "{{ bos_token }}"} == before | {"eos_token": "<unk>"}
    for saved in load_tokenizer(out), AutoTokenizer.from_pretrained(out):
        assert saved.apply_chat_template([{"role": "user", "content": ""}], tokenize=False) == "<unk>"


def test_a_class_that_the_config_overrules_is_corrected_only_where_there_is_no_config(tmp_path):
    base = tiny.llama3(tmp_path / "base", tokenizer_class="GPT2Tokenizer")
    ours = load_tokenizer(tiny.write_json(base, config={"model_type": "olmo2"}))
    ours.save_pretrained(model := tiny.write_json(tmp_path / "model", config={"model_type": "olmo2"}))
    ours.save_pretrained(adapter := tmp_path / "adapter")
    assert (changed(base, model), changed(base, adapter)) == (set(), {"tokenizer_config.json"})
    text = " ".join(tiny.CORPUS)
    assert AutoTokenizer.from_pretrained(adapter).encode(text) == load_tokenizer(adapter).encode(text)
    assert load_tokenizer(adapter).encode(text) == ours.encode(text)


def test_a_rewritten_tokenizer_gets_its_bases_files_back_and_another_does_not(base, tmp_path):
    rewritten = load_tokenizer(base)
    rewritten.originals = None
    rewritten.save_pretrained(tmp_path / "run")
    for tokenizer, kept in (load_tokenizer(tmp_path / "run"), True), (train_tokenizer(["other"], 300), False):
        tokenizer.keep_files_of(load_tokenizer(base))
        tokenizer.save_pretrained(tmp_path / "out")
        assert (changed(base, tmp_path / "out") == set()) == (tmp_path / "out/tokenizer.model").exists() == kept
