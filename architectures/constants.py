"""Small tensors that come from settings. They are not buffers, so no cast rounds them and no checkpoint holds them."""

import functools

import torch
from torch import Tensor


def constant(values: tuple[float, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """`values` on `device`. They are copied only once, since a CUDA graph cannot record a copy from the host."""
    return (_copy if torch.compiler.is_compiling() else _cached_copy)(values, dtype, device)


def _copy(values: tuple[float, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.tensor(values, dtype=dtype, device="cpu").to(device, non_blocking=True)


@functools.cache
def _cached_copy(values: tuple[float, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    with torch.inference_mode(False):  # a later call may save it for backward
        return _copy(values, dtype, device)
