"""Weights that no layer uses, such as a multi-token head or an audio tower. Saves and exports carry them unchanged."""

import re
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from liger_models.architectures.registry import FAMILIES, Config
from liger_models.weights.reading import CPU, FLOATS, Stored

_DTYPES = FLOATS | {"I64": torch.int64, "I32": torch.int32, "I16": torch.int16, "I8": torch.int8, "U8": torch.uint8}
_DTYPES |= {"BOOL": torch.bool, "F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2}


def select(tensors: Mapping[str, Stored], config: Config) -> dict[str, Stored]:
    """Those of a checkpoint's tensors that its family leaves unused, by their keys on disk."""
    patterns = FAMILIES[config.model_type].unused_weights(config)
    return {key: tensor for key, tensor in tensors.items() if any(re.match(pattern, key) for pattern in patterns)}


def read(tensors: Mapping[str, Stored]) -> Iterator[tuple[str, Tensor]]:
    """Each in host memory, in the dtype that it is stored in."""
    for key, tensor in tensors.items():
        if tensor.dtype not in _DTYPES:
            raise ValueError(f"{key} is stored as {tensor.dtype}, which cannot be read.")
        yield key, tensor.read(CPU, _DTYPES[tensor.dtype])
