import base64
import copy
import json
import pickle
import random
import unicodedata
from functools import partial

import pytest
import tiktoken
import tokenizers
import torch
from transformers import AutoTokenizer
from transformers.convert_slow_tokenizer import bytes_to_unicode

from liger_models.data import prepare
from liger_models.tokenizer import load_tokenizer, train_tokenizer
from tests import tiny_tokenizers as tiny

PIECES = [
    " ",
    "  ",
    "\n",
    "\n\n\n",
    "\t",
    "\r\n",
    "the",
    " class",
    " unmergeable",
    "2024",
    " 12",
    "4567",
    " .",
    "'s",
    "DON'T",
]
PIECES += ["caf\u00e9", "cafe\u0301", "你好", "🙂", "▁", "\x00", "\xad", "HelloWorld", "<think>", "<mark>", "<b>"]
CHAT = [{"role": "user", "content": "Hi  12"}, {"role": "assistant", "content": " Hello\n"}]


def texts(special):
    rng = random.Random(0)
    mixed = ["".join(rng.choices(PIECES + special[:10], k=rng.randint(1, 12))) for _ in range(60)]
    return ["", *PIECES, tiny.CORPUS[1], *mixed]


def assert_same(ours, theirs):
    samples = texts(ours.special_tokens)
    for add in True, False:
        expected = theirs(samples, add_special_tokens=add)["input_ids"]
        assert [ours.encode(text, add_special_tokens=add) for text in samples] == expected
        assert [encoding.ids for encoding in ours.encode_batch(samples, add_special_tokens=add)] == expected
    for skip in True, False:
        assert [ours.decode(ids, skip) for ids in expected] == [theirs.decode(ids, skip) for ids in expected]
    assert len(ours) == len(theirs)
    for name in "bos_token", "eos_token", "pad_token", "bos_token_id", "eos_token_id", "pad_token_id", "chat_template":
        assert getattr(ours, name) == getattr(theirs, name), name


def edit(folder, name, *drop, **changes):
    content = json.loads((folder / f"{name}.json").read_text()) | changes
    return tiny.write_json(folder, **{name: {key: value for key, value in content.items() if key not in drop}})


def padded_and_truncated(folder):
    tokenizer = tokenizers.Tokenizer.from_file(str(tiny.llama3(folder, pad_token="<|eot_id|>") / "tokenizer.json"))
    tokenizer.enable_padding(length=16, pad_token="<|eot_id|>")
    tokenizer.enable_truncation(16)
    tokenizer.save(str(folder / "tokenizer.json"))


def older_layout(folder):
    edit(tiny.vocab_and_merges(folder, "qwen2"), "tokenizer_config", "added_tokens_decoder", "eos_token")
    tiny.write_json(folder, special_tokens_map={"eos_token": {"content": "<|im_start|>", "normalized": False}})


def alone(folder):
    (tiny.llama3(folder) / "tokenizer_config.json").unlink()


LAYOUTS = {
    "llama2": partial(tiny.llama2, legacy=False),
    "llama2-legacy": partial(tiny.llama2, legacy=True),
    "llama2-legacy-unsaid": tiny.llama2,
    "llama2-normalized-tokens": partial(tiny.llama2, normalized=True),
    "llama2-no-prefix-space": partial(tiny.llama2, add_prefix_space=False),
    "llama2-flags-against-file": partial(tiny.llama2, add_bos_token=False, add_eos_token=True),
    "llama2-generic-class": partial(tiny.llama2, tokenizer_class="PreTrainedTokenizerFast"),
    "llama3": tiny.llama3,
    "llama3-new-pad-token": partial(tiny.llama3, pad_token="<pad>", extra_special_tokens=["<b>"]),
    "llama3-split-special-tokens": partial(tiny.llama3, split_special_tokens=True),
    "smollm2": partial(tiny.llama3, tokenizer_class="GPT2Tokenizer"),
    "olmo3": partial(tiny.llama3, model_type="olmo3", tokenizer_class="GPT2Tokenizer"),
    "olmo-hybrid": partial(tiny.llama3, model_type="olmo_hybrid", tokenizer_class="GPT2Tokenizer"),
    "gpt-oss": partial(tiny.llama3, model_type="gpt_oss"),
    "hunyuan": partial(tiny.llama3, model_type="hunyuan_v1_dense"),
    "qwen2-under-another-class": partial(tiny.llama3, model_type="qwen2", tokenizer_class="LlamaTokenizerFast"),
    "qwen3": tiny.qwen,
    "qwen3-no-class": lambda folder: edit(tiny.llama3(folder, "qwen3"), "tokenizer_config", "tokenizer_class"),
    "gemma3": tiny.gemma3,
    "gemma3-text": partial(tiny.gemma3, model_type="gemma3_text"),
    "internvl3": tiny.vocab_and_merges,
    "vocab-with-bos-and-eos": partial(
        tiny.vocab_and_merges, bos_token="<|im_start|>", add_bos_token=True, add_eos_token=True
    ),
    "older-layout": older_layout,
    "padded-and-truncated": padded_and_truncated,
    "tokenizer-json-alone": alone,
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_matches_transformers_and_saves_for_it(layout, tmp_path):
    published, saved = tmp_path / "published", tmp_path / "saved"
    LAYOUTS[layout](published)
    ours = load_tokenizer(published)
    assert_same(ours, AutoTokenizer.from_pretrained(published))

    ours.save_pretrained(saved)
    (saved / "config.json").write_text((published / "config.json").read_text())
    theirs = AutoTokenizer.from_pretrained(saved)
    assert_same(ours, theirs)
    assert_same(load_tokenizer(saved), theirs)


@pytest.mark.parametrize("layout", ["llama2", "llama2-legacy", "qwen3", "gemma3", "internvl3"])
def test_reads_what_transformers_saves(layout, tmp_path):
    LAYOUTS[layout](tmp_path)
    AutoTokenizer.from_pretrained(tmp_path).save_pretrained(tmp_path)
    assert_same(load_tokenizer(tmp_path), AutoTokenizer.from_pretrained(tmp_path))


@pytest.mark.hub
def test_smollm2_by_hub_id(tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    ours, theirs = load_tokenizer(name), AutoTokenizer.from_pretrained(name)
    assert_same(ours, theirs)
    assert ours.apply_chat_template(CHAT) == theirs.apply_chat_template(CHAT)["input_ids"]
    ours.save_pretrained(tmp_path)
    assert_same(ours, AutoTokenizer.from_pretrained(tmp_path))


def test_byte_level_vocabulary_under_llama2s_class_keeps_its_spaces(tmp_path):
    ours = load_tokenizer(tiny.llama3(tmp_path, tokenizer_class="LlamaTokenizerFast"))
    assert_same(ours, AutoTokenizer.from_pretrained(tiny.llama3(tmp_path)))


@pytest.mark.parametrize("beside_its_config", [False, True])
def test_qwen3_5_keeps_combining_marks_in_their_words(tmp_path, beside_its_config):
    words = tiny.ONE_DIGIT.replace(r"?\p{L}+", r"?[\p{L}\p{M}]+")
    stored, text = tokenizers.Tokenizer(tokenizers.models.BPE()), "हिन्दी"
    stored.pre_tokenizer = tiny.byte_level([], words).pre_tokenizer
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    stored.train_from_iterator([text], tokenizers.trainers.BpeTrainer(initial_alphabet=alphabet, show_progress=False))
    published = tiny.write(tmp_path / "published", "qwen3_5", stored, {"tokenizer_class": "Qwen2Tokenizer"})
    ours, whole = load_tokenizer(published), stored.encode(text).ids
    assert ours.encode(text) == whole and len(whole) == 1 < len(AutoTokenizer.from_pretrained(published).encode(text))

    saved, config = tmp_path / "saved", {"model_type": "qwen3_5"}
    ours.save_pretrained(tiny.write_json(saved, config=config) if beside_its_config else saved)
    assert AutoTokenizer.from_pretrained(saved).encode(text) == load_tokenizer(saved).encode(text) == whole


def test_hunyuans_tiktoken_file(tmp_path):
    byte_of = {character: byte for byte, character in bytes_to_unicode().items()}
    vocab = sorted(tiny.byte_level([]).get_vocab().items(), key=lambda item: item[1])
    ranks = {bytes(byte_of[character] for character in token): rank for token, rank in vocab}
    settings = {"tokenizer_class": "HYTokenizer", "auto_map": {"AutoTokenizer": ["tokenization_hy.HYTokenizer", None]}}
    tiny.write_json(tmp_path, tokenizer_config=settings | {"eos_token": "<|eos|>", "pad_token": "<|pad|>"})
    (tmp_path / "hy.tiktoken").write_bytes(b"".join(b"%s %d\n" % (base64.b64encode(t), r) for t, r in ranks.items()))

    # In Tencent's file of 127,957 ranks, the stop ids 127960 and 127967 are <|eos|> and <|extra_5|>.
    offsets = {"<|endoftext|>": 0, "<|startoftext|>": 1, "<|bos|>": 2, "<|eos|>": 3, "<|pad|>": 4, "<|extra_5|>": 10}
    special = {token: len(ranks) + offset for token, offset in offsets.items()}
    oracle = tiktoken.Encoding("hy", pat_str=tiny.ONE_DIGIT, mergeable_ranks=ranks, special_tokens=special)
    ours = load_tokenizer(tmp_path)
    for text in texts(list(special)):
        assert ours.encode(text) == oracle.encode(unicodedata.normalize("NFC", text), allowed_special="all")
    assert len(ours) - len(ranks) == 128167 - 127957  # config.json's vocab_size

    ours.save_pretrained(tmp_path / "saved")
    assert_same(ours, AutoTokenizer.from_pretrained(tmp_path / "saved"))


@pytest.mark.parametrize("model_type", ["llama", "qwen2", "qwen3", "gemma3_text", "olmo3", "internvl"])
def test_trained_tokenizer_loads_in_transformers_under_any_family(model_type, tmp_path):
    extra = tiny.INTERNVL_TOKENS if model_type == "internvl" else ["<b>"]
    ours = train_tokenizer(iter(tiny.CORPUS), 400, extra)
    ours.save_pretrained(tiny.write_json(tmp_path, config={"model_type": model_type}))
    theirs = AutoTokenizer.from_pretrained(tmp_path)
    assert_same(ours, theirs)
    assert_same(load_tokenizer(tmp_path), theirs)
    assert ours.apply_chat_template(CHAT) == theirs.apply_chat_template(CHAT)["input_ids"]
    assert len(ours) == 400 and set(extra) < set(ours.special_tokens)


def test_trained_tokenizer_is_repeatable_and_takes_unseen_text():
    first, second = (train_tokenizer(tiny.CORPUS, 400) for _ in range(2))
    assert first.encode(tiny.CORPUS[0]) == second.encode(tiny.CORPUS[0])
    ids = first.encode("Ωμέγα 🦁")
    assert ids[0] == first.bos_token_id
    assert first.decode(torch.tensor(ids), skip_special_tokens=True) == "Ωμέγα 🦁"
    assert pickle.loads(pickle.dumps(first)).apply_chat_template(CHAT) == first.apply_chat_template(CHAT)
    with pytest.raises(ValueError, match="need 260"):
        train_tokenizer(tiny.CORPUS, 100)


def test_offsets_count_characters(tmp_path):
    text = "你好 the<|im_end|>"
    (encoding,) = load_tokenizer(tiny.qwen(tmp_path)).encode_batch([text])
    assert [text[start:end] for start, end in encoding.offsets[-2:]] == [" the", "<|im_end|>"]


def test_changed_tokens_and_template_are_saved(tmp_path):
    ours = load_tokenizer(tiny.llama3(tmp_path))
    ours.pad_token, ours.chat_template = ours.eos_token, "{{ pad_token }}é"
    ours.save_pretrained(tmp_path)
    assert_same(ours, AutoTokenizer.from_pretrained(tmp_path))
    assert ours.apply_chat_template(CHAT, tokenize=False) == "<|eot_id|>é"


def test_adapter_without_a_tokenizer_takes_its_base_models(tmp_path):
    base = tiny.qwen(tmp_path / "base")
    adapter = tiny.write_json(tmp_path / "adapter", adapter_config={"base_model_name_or_path": str(base)})
    assert_same(load_tokenizer(adapter), AutoTokenizer.from_pretrained(base))


def test_added_token_that_cannot_get_its_listed_id_is_reported(tmp_path):
    with pytest.warns(UserWarning, match="'<far>' as id 9000"):
        load_tokenizer(tiny.llama3(tmp_path, added_tokens_decoder={"9000": {"content": "<far>"}}))


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({}, "has no tokenizer.json"),
        ({"tokenizer.model": "\n\x0e"}, r"(?s)only as tokenizer.model.*pip install.*save_pretrained"),
        ({"tokenizer.json": '{"version": "1.0", "mod'}, "tokenizer.json.*download it again"),
        ({"tokenizer.json": "version https://git-lfs.github.com/spec/v1"}, "Git LFS pointer"),
        ({"tokenizer_config.json": "{"}, "tokenizer_config.json is not valid JSON"),
        ({"tokenizer_config.json": '{"eos_token": {"id": 2}}'}, "tokenizer_config.json.*content"),
        ({"tokenizer_config.json": '{"eos_token": 5}'}, "tokenizer_config.json.*has eos_token 5.*token's text"),
        ({"tokenizer_config.json": '{"bos_token": 1}'}, "tokenizer_config.json.*has bos_token 1"),
        ({"special_tokens_map.json": '{"pad_token": {"content": 0}}'}, "special_tokens_map.json.*has pad_token 0"),
        ({"vocab.json": "{}"}, "has no merges.txt"),
        ({"vocab.json": "{}", "merges.txt": "a b"}, "vocab.json with .*merges.txt"),
        ({"hy.tiktoken": "IQ== 0\nIg"}, "Cannot read .*hy.tiktoken"),
    ],
)
def test_broken_files_are_named(files, message, tmp_path):
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    with pytest.raises((ValueError, OSError), match=message):
        load_tokenizer(tmp_path)


@pytest.mark.parametrize(
    ("method", "argument", "message"),
    [
        ("encode", None, "not NoneType"),
        ("encode", "half \ud83d", "surrogate"),
        ("encode_batch", ["fine", "half \ud83d"], "surrogate"),
        ("encode_batch", "one text", "list of texts"),
        ("decode", [5, -100], "-100"),
        ("decode", torch.ones(2, 3, dtype=torch.long), "one row"),
    ],
)
def test_bad_arguments(method, argument, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        getattr(load_tokenizer(tiny.qwen(tmp_path)), method)(argument)


@pytest.mark.parametrize("in_sequence", [False, True])
def test_spaces_are_trained_where_the_file_trims_offsets(in_sequence, tmp_path):
    backend, trimming = tiny.byte_level(["<end>"]), tokenizers.processors.ByteLevel(trim_offsets=True)
    backend.post_processor = tokenizers.processors.Sequence([trimming]) if in_sequence else trimming
    tokenizer = load_tokenizer(tiny.write(tmp_path, "llama", backend, {"eos_token": "<end>"}))
    document = prepare([{"prompt": "if x:\n", "completion": "    "}], tokenizer, max_length=64)[0]
    assert tokenizer.decode(document.ids[document.trained]) == "    <end>"


@pytest.mark.parametrize("name", ["vocab.json", "merges.txt"])
def test_vocab_and_merges_as_an_editor_saves_them(name, tmp_path):
    expected = load_tokenizer(tiny.vocab_and_merges(tmp_path)).encode(tiny.CORPUS[1])
    text = (tmp_path / name).read_text(encoding="utf-8")
    (tmp_path / name).write_text(text + "\n", encoding="utf-8-sig", newline="\r\n")
    assert load_tokenizer(tmp_path).encode(tiny.CORPUS[1]) == expected


@pytest.mark.parametrize(("bos", "eos"), [("<|role:start|>", "<|end:1"), ("$B", "$B")])
def test_bos_and_eos_may_be_spelled_in_any_way(bos, eos, tmp_path):
    tiny.vocab_and_merges(tmp_path, bos_token=bos, eos_token=eos, add_bos_token=True, add_eos_token=True)
    ours = load_tokenizer(tmp_path)
    assert ours.decode(ours.encode("the")) == f"{bos}the{eos}"
    ours.originals = None  # transformers fails on the files as they were
    ours.save_pretrained(saved := tmp_path / "saved")
    assert_same(ours, AutoTokenizer.from_pretrained(saved))


def test_a_copy_still_splits_special_tokens(tmp_path):
    tokenizer = load_tokenizer(tiny.qwen(tmp_path, split_special_tokens=True))
    ids = tokenizer.encode("<|im_end|>")
    assert len(ids) > 1 and copy.deepcopy(tokenizer).encode("<|im_end|>") == ids
