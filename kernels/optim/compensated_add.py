"""Adds onto a bfloat16 sum without losing what rounding drops: an int8 remainder holds 8 more bits of each mantissa."""

from __future__ import annotations

import torch
from torch import Tensor

from liger_models.kernels.runtime import cdiv, launch, tiles, use_triton
from liger_models.kernels.runtime.language import kernel, load, tl

NAN_BITS = tl.constexpr(0x7FC00000)  # a GPU's own NaN is all ones, and rounding would carry that over into -0


def compensated_add_reference(total: Tensor, remainder: Tensor, x: Tensor) -> None:
    value = (total.float().view(torch.int32) + (remainder.int() << 8)).view(torch.float32) + x
    bits = torch.where(value.isnan(), int(NAN_BITS), value.view(torch.int32)) + 0x80
    upper = (bits + 0x8000) & -0x10000
    total.copy_(upper.view(torch.float32))
    remainder.copy_((bits - upper) >> 8)


@kernel
def _compensated_add(
    total_ptr: tl.tensor, remainder_ptr: tl.tensor, x_ptr: tl.tensor, size: tl.tensor, BLOCK: tl.constexpr
) -> None:
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    mask = at < size
    bits = load(total_ptr + at, mask).to(tl.int32, bitcast=True)
    bits += tl.load(remainder_ptr + at, mask=mask, other=0).to(tl.int32) << 8
    value = bits.to(tl.float32, bitcast=True) + load(x_ptr + at, mask)
    bits = tl.where(value == value, value.to(tl.int32, bitcast=True), NAN_BITS) + 0x80
    upper = (bits + 0x8000) >> 16
    tl.store(total_ptr + at, upper.to(tl.int16).to(tl.bfloat16, bitcast=True), mask=mask)
    tl.store(remainder_ptr + at, ((bits - (upper << 16)) >> 8).to(tl.int8), mask=mask)


@torch.no_grad()
def compensated_add(total: Tensor, remainder: Tensor, x: Tensor) -> None:
    """Adds `x` in place. `total` is always the nearest bfloat16 to the sum. Both it and `remainder` start as zeros."""
    if not use_triton(total):
        return compensated_add_reference(total, remainder, x)
    size, block = total.numel(), tiles.ROW_TILES["compensated_add"].elements
    warps = tiles.warps("compensated_add", block, total.device)
    launch(
        _compensated_add, (cdiv(size, block),), total, total, remainder, x.contiguous(), size, block, num_warps=warps
    )
