"""LoRA on InternViT in the maker's layout, whose one `qkv` projection is `q_proj`, `k_proj` and `v_proj` in memory.

Three adapters of rank r equal one of rank 3r, whose A stacks theirs and whose B is block-diagonal.
"""

import re
from collections.abc import Mapping
from functools import partial

import torch
from torch import Tensor

from liger_models.weights.reading import CPU, Stored

PROJECTIONS = ("q_proj", "k_proj", "v_proj")
_SEPARATE = re.compile(r"(.*\.attn)\.[qkv]_proj\.lora_A\.weight")
_MAGNITUDE = "lora_magnitude_vector"  # DoRA's, with one value for each output
_FUSED = re.compile(r"(.*\.attn)\.qkv\.lora_A\.weight")


def fused_name(module: str) -> str:
    """The maker's module that holds `module`."""
    return re.sub(r"(?<=\.attn\.)[qkv]_proj$", "qkv", module)


def fuse(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """An adapter's tensors with one pair of factors for each `qkv`. A projection without an adapter gets zeros."""
    tensors = dict(tensors)
    for module in {match[1] for match in map(_SEPARATE.fullmatch, tensors) if match}:
        for letter in "AB":
            parts = [tensors.pop(f"{module}.{name}.lora_{letter}.weight", None) for name in PROJECTIONS]
            zeros = torch.zeros_like(next(part for part in parts if part is not None))
            blocks = [zeros if part is None else part for part in parts]
            fused = torch.cat(blocks) if letter == "A" else torch.block_diag(*blocks)
            tensors[f"{module}.qkv.lora_{letter}.weight"] = fused
        if magnitudes := [tensors.pop(key) for x in PROJECTIONS if (key := f"{module}.{x}.{_MAGNITUDE}") in tensors]:
            tensors[f"{module}.qkv.{_MAGNITUDE}"] = torch.cat(magnitudes)
    return tensors


def split(tensors: Mapping[str, Stored]) -> dict[str, Stored]:
    """Undoes `fuse`. From any other adapter on `qkv`, each projection gets the whole of A and its own third of B."""
    tensors = dict(tensors)
    for module in [match[1] for match in map(_FUSED.fullmatch, tensors) if match]:
        keys = [f"{module}.qkv.lora_{letter}.weight" for letter in "AB"]
        pair = [tensors[key] for key in keys if key in tensors and len(tensors[key].shape) == 2]
        if len(pair) < 2 or pair[1].shape[0] % 3:
            continue  # it is then refused as no factor of the model
        a, b = (tensors.pop(key).read(CPU, torch.float64) for key in keys)
        factors = [(a, third) for third in b.chunk(3)]
        if b.shape[1] == len(a) and len(a) % 3 == 0:
            blocks = [third.chunk(3, 1)[index] for index, third in enumerate(b.chunk(3))]
            if torch.equal(torch.block_diag(*blocks), b):
                factors = list(zip(a.chunk(3), blocks, strict=True))
        magnitude = tensors.pop(f"{module}.qkv.{_MAGNITUDE}", None)
        for index, (name, (own_a, own_b)) in enumerate(zip(PROJECTIONS, factors, strict=True)):
            if magnitude:
                tensors[f"{module}.{name}.{_MAGNITUDE}"] = magnitude.map(partial(_third, index))
            if own_a.any():
                for key, factor in zip(keys, (own_a, own_b), strict=True):
                    tensors[key.replace(".qkv.", f".{name}.")] = Stored.computed(key, factor.shape, "F32", factor.clone)
    return tensors


def _third(index: int, values: Tensor) -> Tensor:
    return values.flatten().tensor_split(3)[index]
