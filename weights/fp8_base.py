"""Fills a frozen matrix that a model holds in FP8, without ever holding more than a piece of it unrounded."""

import math
from collections.abc import Iterator
from functools import cache

import torch
from torch import Tensor

from liger_models.kernels.matmul.fp8_frozen import to_codes
from liger_models.kernels.matmul.fp8_quantize import scale_for
from liger_models.weights.reading import Stored

_PIECE = 2**24  # elements rounded at once


def codes_and_scales(
    dense: Stored, shape: tuple[int, ...], transposed: bool, dtype: torch.dtype
) -> tuple[Stored, Stored]:
    """Of a matrix [..., out, in], which is first rounded to `dtype` as a plain load would."""
    step = max(1, _PIECE // math.prod(shape[1:]))

    def pieces(device: torch.device, start: int, stop: int) -> Iterator[Tensor]:
        return (dense.read(device, dtype, row, min(row + step, stop)) for row in range(start, stop, step))

    @cache
    def scale(device: torch.device) -> Tensor:
        """From every row, so that all ranks agree."""
        return scale_for(torch.stack([piece.abs().amax() for piece in pieces(device, 0, shape[0])]).amax())

    def copy_codes(out: Tensor, start: int) -> None:
        for rows, piece in zip(out.split(step), pieces(out.device, start, start + len(out)), strict=True):
            rows.copy_(to_codes(piece.mT if transposed else piece, scale(out.device)))

    return (
        Stored(dense.key, shape, "F8_E4M3", copy_codes),
        Stored(dense.key, shape[:-1], "F32", lambda out, _: out.copy_(scale(out.device))),
    )
