"""Reads a checkpoint's vocabulary and added tokens, from whichever files hold them."""

import base64
import json
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors

from liger_models.tokenizer.pipelines import choose_pipeline, qwen2
from liger_models.weights.hub import Source

# Tencent defines these in Python, beside hy.tiktoken. Their ids follow the file's.
_HUNYUAN_TOKENS = [f"<|{name}|>" for name in ("endoftext", "startoftext", "bos", "eos", "pad")]
_HUNYUAN_TOKENS += [f"<|extra_{index}|>" for index in range(205)]
_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def or_base_model(source: Source, *filenames: str) -> Source:
    """`source`, unless it is an adapter that has none of these files: then its base model."""
    if any(source.get(filename) for filename in filenames):
        return source
    adapter = source.read_json("adapter_config.json") or {}
    base = adapter.get("base_model_name_or_path")
    return Source(base, adapter.get("revision"), source.token) if base else source


def read_tokenizer(source: Source) -> tuple[Tokenizer, dict[str, Any]]:
    """A checkpoint's tokenizer, and its tokenizer_config.json with each named token as a string."""
    try:
        return _assemble(source)
    except (TypeError, AttributeError, KeyError) as error:
        raise ValueError(
            f"A value in the tokenizer files of {source} has the wrong type ({error}). Fix tokenizer_config.json, "
            "special_tokens_map.json and added_tokens.json, or download them again."
        ) from error


def _assemble(source: Source) -> tuple[Tokenizer, dict[str, Any]]:
    settings = _read_settings(source)
    pipeline = choose_pipeline(settings, source.read_json("config.json") or {})
    stored = _read_vocabulary(source)
    # Some byte-level vocabularies are published under Llama 2's class, whose pipeline would lose their spaces.
    if pipeline and not pipeline.byte_level and isinstance(stored.decoder, decoders.ByteLevel):
        pipeline = None

    # A fresh object has no padding or truncation left on, and takes its added tokens after its normaliser.
    backend = Tokenizer(stored.model)
    for part in "normalizer", "pre_tokenizer", "post_processor", "decoder":
        setattr(backend, part, getattr(stored, part))
    _disable_offset_trimming(backend.post_processor)
    if pipeline and isinstance(backend.model, models.BPE):
        backend.model.dropout, backend.model.ignore_merges = None, False
        backend.model.byte_fallback = not pipeline.byte_level
        pipeline.install(backend, settings)
        settings = pipeline.tokens | settings
    backend.encode_special_tokens = bool(settings.get("split_special_tokens"))

    special = [*named_tokens(settings).values(), *settings.get("additional_special_tokens", [])]
    _add_tokens(backend, _read_added_tokens(source, settings, stored), special)
    if not source.get("tokenizer.json"):  # where there is one, its post-processor overrules these two keys
        bos, eos = (
            settings.get(f"{end}_token") if settings.get(f"add_{end}_token") else None for end in ("bos", "eos")
        )
        set_post_processor(backend, bos, eos)
    return backend, settings


def named_tokens(settings: dict[str, Any]) -> dict[str, str]:
    """`bos_token`, `image_token` and the like, which are also a chat template's variables."""
    return {key: value for key, value in settings.items() if key.endswith("_token") and isinstance(value, str)}


def set_post_processor(backend: Tokenizer, bos: str | None, eos: str | None) -> None:
    """Makes `add_special_tokens` put these two around each text."""
    # In a template, ":" and "$" have a meaning, so a token that holds one goes by another name.
    names = {token: token.encode().hex() if {":", "$"} & set(token) else token for token in (bos, eos) if token}
    backend.post_processor = processors.TemplateProcessing(
        single=[names.get(piece, piece) for piece in (bos, "$A", eos) if piece],
        special_tokens=[{"id": names[t], "ids": [backend.token_to_id(t)], "tokens": [t]} for t in names],
    )


def _disable_offset_trimming(step: Any) -> None:
    """Labels are found by offsets, and a token of spaces whose offsets are trimmed covers no character."""
    if isinstance(step, processors.Sequence):
        for part in cast(Any, step):
            _disable_offset_trimming(part)
    elif hasattr(step, "trim_offsets"):
        step.trim_offsets = False


def _read_settings(source: Source) -> dict[str, Any]:
    settings = source.read_json("tokenizer_config.json") or {}
    if "added_tokens_decoder" not in settings:  # the older layout
        settings |= source.read_json("special_tokens_map.json") or {}
    listed = settings.pop("additional_special_tokens", None) or []
    extra = settings.pop("extra_special_tokens", None) or []
    if isinstance(extra, dict):
        settings |= extra
    else:
        listed = extra or listed
    settings = {key: _text(value) if key.endswith("_token") else value for key, value in settings.items()}
    for key in "bos_token", "eos_token", "pad_token":
        if not isinstance(settings.get(key), str | None):
            raise ValueError(
                f"tokenizer_config.json or special_tokens_map.json of {source} has {key} {settings[key]!r:.80}. "
                'Give the token\'s text, such as "</s>", not its id; or null for none.'
            )
    return settings | {"additional_special_tokens": [_text(token) for token in listed]}


def _text(token: Any) -> Any:
    if isinstance(token, dict) and "content" not in token:
        raise ValueError(f'tokenizer_config.json or special_tokens_map.json has a token with no "content": {token}')
    return token["content"] if isinstance(token, dict) else token


def tokenizer_json(path: Path, source: Source) -> bytes:
    """The content of tokenizer.json.

    Some of Mistral's were converted with a pattern that the model was not trained on. tekken.json has the right one.
    """
    content = path.read_bytes()
    if b'"[INST]"' not in content or not source.has("tekken.json"):
        return content
    pattern = ((source.read_json("tekken.json") or {}).get("config") or {}).get("pattern")
    match stored := json.loads(content):
        case {"pre_tokenizer": {"pretokenizers": [{"pattern": {"Regex": str()} as split}, *_]}}:
            if pattern and split["Regex"] != pattern:
                split["Regex"] = pattern
                return json.dumps(stored, ensure_ascii=False).encode()
    return content


def _read_vocabulary(source: Source) -> Tokenizer:
    if path := source.get("tokenizer.json"):
        with _reading(path):
            return Tokenizer.from_str(tokenizer_json(path, source).decode("utf-8-sig"))
    if path := source.get("vocab.json"):
        merges = source.require("merges.txt")
        with _reading(path, merges):
            backend = Tokenizer(_bpe_from_merges(path, merges))
        backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
        return backend
    if path := source.get("hy.tiktoken"):
        with _reading(path):
            backend = Tokenizer(_bpe_from_tiktoken(path))
        qwen2(backend, {})  # Hunyuan normalises and splits text as Qwen does
        backend.add_special_tokens(_HUNYUAN_TOKENS)
        return backend
    if path := source.get("tokenizer.model") or source.get("tiktoken.model"):
        raise ValueError(
            f"{source} has its tokenizer only as {path.name} (SentencePiece or tiktoken). Convert it once:\n"
            "  pip install transformers sentencepiece protobuf tiktoken\n"
            f'  python -c "from transformers import AutoTokenizer as T; T.from_pretrained({source.name!r})'
            ".save_pretrained('FOLDER')\"\n"
            "where FOLDER is a local copy of the checkpoint, then load FOLDER."
        )
    raise source.missing("tokenizer.json (nor vocab.json with merges.txt, nor hy.tiktoken)")


@contextmanager
def _reading(*paths: Path) -> Iterator[None]:
    try:
        yield
    except (KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # the tokenizers library raises a bare Exception, or a panic, which is not even that
        raise ValueError(
            f"Cannot read {' with '.join(map(str, paths))}: {error}. "
            "If it is cut off, download it again; if it is very new, upgrade tokenizers."
        ) from error


def _bpe_from_merges(vocab: Path, merges: Path) -> models.BPE:
    """`BPE.from_file` takes no byte-order mark and no blank line."""
    lines = merges.read_text(encoding="utf-8-sig").split("\n")
    pairs = (line.split(" ") for line in lines if line and not line.startswith("#version"))
    return models.BPE(json.loads(vocab.read_bytes()), [(left, right) for left, right in pairs])


def _bpe_from_tiktoken(path: Path) -> models.BPE:
    """tiktoken joins any two neighbours that spell a token, earliest token first: each such pair is a merge."""
    # Byte-level vocabularies write the printable bytes as themselves, and the others as the characters from 256 up.
    unprintable = [*range(33), *range(127, 161), 173]
    spelling = {byte: 256 + index for index, byte in enumerate(unprintable)}
    rows = (line.split() for line in path.read_bytes().splitlines() if line.strip())
    tokens = (base64.b64decode(token, validate=True).decode("latin-1").translate(spelling) for token, _rank in rows)
    vocab = {token: index for index, token in enumerate(dict.fromkeys(tokens))}
    if len(vocab) < 256:
        raise ValueError("it lacks a token for each byte")
    pairs = ((token[:cut], token[cut:]) for token in vocab for cut in range(1, len(token)))
    return models.BPE(vocab, [pair for pair in pairs if pair[0] in vocab and pair[1] in vocab], ignore_merges=True)


def _read_added_tokens(source: Source, settings: dict[str, Any], stored: Tokenizer) -> dict[int, AddedToken]:
    """Added tokens by id. Three files may list them, and the newest format has the last word."""
    added = stored.get_added_tokens_decoder()
    if "added_tokens_decoder" not in settings:
        listed = source.read_json("added_tokens.json") or {}
        return {index: AddedToken(text) for text, index in listed.items()} | added
    for index, token in settings["added_tokens_decoder"].items():
        added[int(index)] = AddedToken(_text(token), **{key: token[key] for key in _TOKEN_FLAGS if key in token})
    return added


def _add_tokens(backend: Tokenizer, added: dict[int, AddedToken], special: list[str]) -> None:
    for token in added.values():
        token.special = token.special or token.content in special
    backend.add_tokens([added[index] for index in sorted(added)])
    known = {token.content for token in added.values()}
    backend.add_special_tokens([text for text in special if text not in known])
    for index, token in sorted(added.items()):
        if (actual := backend.token_to_id(token.content)) != index:
            warnings.warn(
                f"The tokenizer's files list {token.content!r} as id {index}, but it gets {actual}, as it does in "
                "transformers. Check that they all come from the same checkpoint.",
                stacklevel=5,
            )
            break
