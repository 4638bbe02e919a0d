"""A delta-rule layer's convolution, in files that hold its query, key and value channels apart."""

import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from liger_models.weights.reading import CPU, Stored

_PART = re.compile(r"(.*\.linear_attn)\.[qkv]_conv1d\.weight")
JOINED = ".linear_attn.conv1d.weight"


def join(tensors: dict[str, Stored]) -> dict[str, Stored]:
    """The parts may have any heights: transformers saves thirds, whatever the true widths."""
    joined = {key: tensor for key, tensor in tensors.items() if not _PART.fullmatch(key)}
    for layer in {match[1] for match in map(_PART.fullmatch, tensors) if match}:
        keys = [f"{layer}.{part}_conv1d.weight" for part in "qkv"]
        parts = [tensors[key] for key in keys if key in tensors]
        if len(parts) < 3 or not parts[0].shape or len({part.shape[1:] for part in parts}) > 1:
            raise ValueError(f"The checkpoint must hold {', '.join(keys)}, all of one kernel width.")
        joined[f"{layer}.conv1d.weight"] = _concatenated(f"{layer}.q/k/v_conv1d.weight", parts)
    return joined


def split(key: str, tensor: Tensor, config: Any) -> Iterator[tuple[str, Tensor]]:
    """At the true widths, as they are published. vLLM needs those."""
    keys = config.linear_num_key_heads * config.linear_key_head_dim
    for part, rows in zip("qkv", tensor.tensor_split([keys, 2 * keys]), strict=True):
        yield key.replace(".conv1d.", f".{part}_conv1d."), rows


def _concatenated(key: str, parts: list[Stored]) -> Stored:
    shape = sum(part.shape[0] for part in parts), *parts[0].shape[1:]
    return Stored.computed(key, shape, parts[0].dtype, lambda: torch.cat([x.read(CPU, torch.float64) for x in parts]))
