"""A tokenizer's normaliser, pre-tokenizer and decoder.

For four tokenizer classes, transformers takes only the vocabulary from tokenizer.json and builds the rest in code.
That changes ids (the spaces after Llama 2's special tokens, SmolLM2's before digits), so we do the same.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from tokenizers import Regex, Tokenizer, decoders, normalizers, pre_tokenizers

_QWEN2_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def gpt2(backend: Tokenizer, settings: Mapping[str, Any]) -> None:
    backend.normalizer = None
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=bool(settings.get("add_prefix_space")))
    backend.decoder = decoders.ByteLevel()


def qwen2(backend: Tokenizer, settings: Mapping[str, Any]) -> None:
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=bool(settings.get("add_prefix_space")), use_regex=False)
    backend.normalizer = normalizers.NFC()
    backend.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(_QWEN2_WORDS), "isolated"), to_bytes])
    backend.decoder = decoders.ByteLevel()


def llama(backend: Tokenizer, settings: Mapping[str, Any]) -> None:
    prefix = settings.get("add_prefix_space") is not False
    # A space goes in front of the text. With `legacy`, one also follows each special token.
    scheme = "never" if not prefix else "always" if settings.get("legacy") else "first"
    backend.normalizer = None
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    backend.decoder = _sentencepiece_decoder(strip=prefix)


def gemma(backend: Tokenizer, settings: Mapping[str, Any]) -> None:
    backend.normalizer = normalizers.Replace(" ", "▁")
    backend.pre_tokenizer = pre_tokenizers.Split(" ", "merged_with_previous")
    backend.decoder = _sentencepiece_decoder(strip=False)


def _sentencepiece_decoder(strip: bool) -> decoders.Decoder:
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    return decoders.Sequence([*steps, decoders.Strip(" ", left=1)] if strip else steps)


class Pipeline(NamedTuple):
    install: Callable[[Tokenizer, Mapping[str, Any]], None]
    byte_level: bool
    tokens: dict[str, str]  # the special tokens that tokenizer_config.json may leave out


_END = "<|endoftext|>"
_CLASSES = {
    "GPT2Tokenizer": Pipeline(gpt2, True, {"bos_token": _END, "eos_token": _END, "unk_token": _END}),
    "Qwen2Tokenizer": Pipeline(qwen2, True, {"eos_token": _END, "unk_token": _END, "pad_token": _END}),
    "LlamaTokenizer": Pipeline(llama, False, {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}),
    "GemmaTokenizer": Pipeline(gemma, False, {f"{n}_token": f"<{n}>" for n in ("bos", "eos", "unk", "pad", "mask")}),
}

# By model type: the class where the files name none, and the class whatever they name ("" trusts tokenizer.json).
_DEFAULT_CLASS = dict.fromkeys(["qwen3", "qwen3_moe", "internvl", "internvl_chat"], "Qwen2Tokenizer")
_DEFAULT_CLASS |= dict.fromkeys(["qwen3_vl", "qwen3_vl_moe", "qwen3_next"], "Qwen2Tokenizer")
_DEFAULT_CLASS |= dict.fromkeys(["gemma3", "gemma3_text"], "GemmaTokenizer")
_FORCED_CLASS = {"qwen2": "Qwen2Tokenizer"} | dict.fromkeys(["olmo2", "olmo3", "granite", "glm4", "phi3"], "")
_FORCED_CLASS |= dict.fromkeys(["mistral", "ministral", "ministral3", "mistral3", "mixtral", "olmo_hybrid"], "")
# Their files name Qwen2's class, and transformers obeys, but its pattern cuts words at combining marks, as in Hindi and
# Thai. They were trained with the pattern in tokenizer.json.
MISNAMED = frozenset({"qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text"})


def choose_pipeline(settings: Mapping[str, Any], model_config: Mapping[str, Any]) -> Pipeline | None:
    """The pipeline to build, or None to keep tokenizer.json's."""
    return _CLASSES.get(pipeline_class(settings, model_config))


def pipeline_class(settings: Mapping[str, Any], model_config: Mapping[str, Any]) -> str:
    """The name of that pipeline's class, or "" for none."""
    return "" if model_config.get("model_type") in MISNAMED else class_in_transformers(settings, model_config)


def class_in_transformers(settings: Mapping[str, Any], model_config: Mapping[str, Any]) -> str:
    """The class whose pipeline AutoTokenizer would build, or "" for none."""
    model_type = model_config.get("model_type", "")
    named = settings.get("tokenizer_class") or model_config.get("tokenizer_class") or _DEFAULT_CLASS.get(model_type, "")
    name = _FORCED_CLASS.get(model_type, named).removesuffix("Fast")
    return name if name in _CLASSES else ""
