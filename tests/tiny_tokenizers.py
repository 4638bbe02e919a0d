"""Small vocabularies inside each family's published pipeline and files."""

import json
from functools import cache
from pydoc_data.topics import topics

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

# Runs of digits and spaces make merges that only some pipelines may use.
CORPUS = [*list(topics.values())[:12], "2024 123 4567  12 caf\u00e9 cafe\u0301 你好 HelloWorld don't DON'T\n\n" * 200]
WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|DIGITS| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
ONE_DIGIT, THREE_DIGITS = WORDS.replace("DIGITS", r"\p{N}"), WORDS.replace("DIGITS", r"\p{N}{1,3}")

QWEN_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<|video_pad|>"]
INTERNVL_TOKENS = ["<img>", "</img>", "<IMG_CONTEXT>"]
GEMMA_IMAGE_TOKENS = {
    "boi_token": "<start_of_image>",
    "eoi_token": "<end_of_image>",
    "image_token": "<image_soft_token>",
}


@cache
def _trained(byte_level):
    tokenizer = Tokenizer(models.BPE())
    if byte_level:
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    alphabet = pre_tokenizers.ByteLevel.alphabet() if byte_level else []
    tokenizer.train_from_iterator(
        CORPUS, trainers.BpeTrainer(vocab_size=700, initial_alphabet=alphabet, show_progress=False)
    )
    model = json.loads(tokenizer.to_str())["model"]
    return sorted(model["vocab"], key=model["vocab"].get), [tuple(pair) for pair in model["merges"]]


def byte_level(special, words=THREE_DIGITS, *, nfc=False, bos=None, **options):
    tokens, merges = _trained(True)
    tokens = [*tokens, "Ġunmergeable"]  # reached only with ignore_merges
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, merges, **options))
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.normalizer = normalizers.NFC() if nfc else None
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(words), "isolated"), to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(special)
    tokenizer.post_processor = processors.ByteLevel(trim_offsets=False)
    if bos:
        tokenizer.post_processor = processors.Sequence([tokenizer.post_processor, _bos_first(tokenizer, bos)])
    return tokenizer


def sentencepiece(special, *, bos, prefix, normalized=False):
    tokens, merges = _trained(False)
    tokens = [*special, *(f"<0x{byte:02X}>" for byte in range(256)), *tokens]
    vocab = {token: index for index, token in enumerate(tokens)}
    tokenizer = Tokenizer(models.BPE(vocab, merges, unk_token="<unk>", fuse_unk=True, byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁")] * prefix + [normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence(steps + [decoders.Strip(" ", left=1)] * prefix)
    tokenizer.add_tokens([AddedToken(token, special=True, normalized=normalized) for token in special])
    tokenizer.post_processor = _bos_first(tokenizer, bos)
    return tokenizer


def _bos_first(tokenizer, bos):
    return processors.TemplateProcessing(single=[bos, "$A"], special_tokens=[(bos, tokenizer.token_to_id(bos))])


def listed(tokenizer, *more):
    """tokenizer_config.json's list of added tokens, with `more` that the tokenizer itself lacks."""
    added = tokenizer.get_added_tokens_decoder() | dict(enumerate(more, tokenizer.get_vocab_size()))
    return {"added_tokens_decoder": {str(index): token.__getstate__() for index, token in added.items()}}


def write_json(folder, **files):
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return folder


def write(folder, model_type, tokenizer, settings):
    write_json(folder, config={"model_type": model_type}, tokenizer_config=settings)
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def llama2(folder, normalized=False, **settings):
    tokenizer = sentencepiece(["<unk>", "<s>", "</s>"], bos="<s>", prefix=True, normalized=normalized)
    names = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    names = {key: {"__type": "AddedToken", "content": text, "normalized": normalized} for key, text in names.items()}
    defaults = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True, "add_eos_token": False, "pad_token": None}
    return write(folder, "llama", tokenizer, defaults | names | settings)


def llama3(folder, model_type="llama", **settings):
    bos = "<|begin_of_text|>"
    tokenizer = byte_level([bos, "<|eot_id|>", "<|start_header_id|>", "<|end_header_id|>"], bos=bos, ignore_merges=True)
    defaults = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": bos, "eos_token": "<|eot_id|>"}
    defaults["clean_up_tokenization_spaces"] = True
    return write(folder, model_type, tokenizer, defaults | listed(tokenizer) | settings)


def qwen(folder, model_type="qwen3", special=QWEN_TOKENS, **settings):
    tokenizer = byte_level(special, ONE_DIGIT, nfc=True)
    defaults = {"tokenizer_class": "Qwen2Tokenizer", "add_bos_token": False, "bos_token": None, "unk_token": None}
    defaults |= {"eos_token": "<|im_end|>", "pad_token": "<|endoftext|>", "additional_special_tokens": special[1:4]}
    only_listed = AddedToken("<think>", normalized=False), AddedToken("<mark>", lstrip=True, rstrip=True, special=True)
    return write(folder, model_type, tokenizer, defaults | listed(tokenizer, *only_listed) | settings)


def vocab_and_merges(folder, model_type="internvl_chat", **settings):
    """As InternVL3 is published: no tokenizer.json."""
    qwen(folder, model_type, QWEN_TOKENS + INTERNVL_TOKENS, **settings)
    Tokenizer.from_file(str(folder / "tokenizer.json")).model.save(str(folder))
    (folder / "tokenizer.json").unlink()
    added = json.loads((folder / "tokenizer_config.json").read_text())["added_tokens_decoder"]
    return write_json(folder, added_tokens={token["content"]: int(index) for index, token in added.items()})


def gemma3(folder, model_type="gemma3", **settings):
    special = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", "<start_of_turn>", "<end_of_turn>"]
    tokenizer = sentencepiece([*special, *GEMMA_IMAGE_TOKENS.values()], bos="<bos>", prefix=False)
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in ("\n\n", "\n\n\n", "▁▁")])
    defaults = {"tokenizer_class": "GemmaTokenizer", "add_bos_token": True, "extra_special_tokens": GEMMA_IMAGE_TOKENS}
    defaults |= {f"{name}_token": f"<{name}>" for name in ("bos", "eos", "pad", "unk")} | GEMMA_IMAGE_TOKENS
    return write(folder, model_type, tokenizer, defaults | listed(tokenizer) | settings)
