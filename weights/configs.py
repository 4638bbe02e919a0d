"""Reads a checkpoint's config.json, with what it leaves to the files beside it."""

import warnings
from typing import Any

from liger_models.architectures.registry import parse_config
from liger_models.weights.hub import Source
from liger_models.weights.quantized import check_quantization
from liger_models.weights.reading import explain_absence

_IMAGE_TOKEN = "<IMG_CONTEXT>"


def read_config(source: Source) -> dict[str, Any]:
    """The content of config.json. Native InternVL files omit the image token's id, which the tokenizer supplies."""
    raw = source.read_json("config.json")
    if raw is None:
        raise explain_absence(source, "config.json")
    if raw.get("model_type") == "internvl_chat" and "image_token_id" not in raw:
        if (token_id := _added_token_id(source, _IMAGE_TOKEN)) is not None:
            raw["image_token_id"] = token_id
        else:
            warnings.warn(
                f"No tokenizer file of {source} has {_IMAGE_TOKEN}, so InternVL3's id is assumed. InternVL3.5's "
                "differs: set image_token_id in config.json.",
                stacklevel=2,
            )
    return raw


def parse(raw: dict[str, Any]) -> Any:
    """The Config of the model once its weights are decoded."""
    raw = dict(raw)
    if (quantization := raw.pop("quantization_config", None)) is not None:
        check_quantization(quantization)
        if not (raw.get("dtype") or raw.get("torch_dtype")):
            raw["dtype"] = "bfloat16"  # GPT-OSS's config names none
    return parse_config(raw)


def _added_token_id(source: Source, token: str) -> int | None:
    """Looks in the small files first, as tokenizer.json has many megabytes."""
    for token_id, added in (source.read_json("tokenizer_config.json") or {}).get("added_tokens_decoder", {}).items():
        if added.get("content") == token:
            return int(token_id)
    if token in (ids := source.read_json("added_tokens.json") or {}):
        return ids[token]
    added_tokens = (source.read_json("tokenizer.json") or {}).get("added_tokens", [])
    return next((added["id"] for added in added_tokens if added.get("content") == token), None)
