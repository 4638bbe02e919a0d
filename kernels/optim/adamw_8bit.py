"""AdamW with each moment in one byte, as a fraction of the largest in its block.

A code is a small float: the top bits of the ratio's float32, with three of mantissa, counted so that the highest code
is 1. The first moment has a sign and reaches down to 2^-16, below which it is 0. The second reaches 2^-32 and is never
rounded to 0, which would make an update explode. Both are rounded stochastically, so that slow decay is unbiased.

A step moves so few bytes that a hash for each value would bound its speed, so the noise is hashed once for a block.
Each value's noise is still uniform, but its neighbours' is not independent of it.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from liger_models.kernels.optim.adamw import write, write_reference
from liger_models.kernels.optim.update_table import (
    ENTRIES,
    OFFSET,
    SCALE_INDEX,
    SEED,
    DeviceTable,
    StepOptions,
    UpdateTable,
    address,
    constants,
)
from liger_models.kernels.runtime import cdiv, launch, tiles
from liger_models.kernels.runtime.language import jit, kernel, tl
from liger_models.kernels.runtime.noise import MASK, scramble, scramble_reference

LARGEST_BLOCK, SMALLEST_BLOCK = 256, 32
ONE = tl.constexpr(127 << 3)  # the bits of 1.0, less the 20 that a code drops
TINY = 1e-30  # the smallest scale, whose reciprocal is finite
BELOW_ONE = 1 - 2.0**-21  # the largest ratio, so that an inexact division cannot carry past the highest code
MIN_SCALE, MAX_RATIO = tl.constexpr(TINY), tl.constexpr(BELOW_ONE)
GOLDEN = tl.constexpr(0x61C88647)  # the step of a Weyl sequence, which spreads a block's noise over its values
REMIX = tl.constexpr(0x384567C7)  # turns that into a sequence of step √2 - 1, for the first moment


class ByteUpdate(NamedTuple):
    """As `Update`. The codes are uint8, and the scales float32, one for each block. All start at 0."""

    param: Tensor
    grad: Tensor
    exp_avg_codes: Tensor
    exp_avg_sq_codes: Tensor
    exp_avg_scales: Tensor
    exp_avg_sq_scales: Tensor
    key: int = 0
    offset: int = 0


def block_size(shape: torch.Size) -> int | None:
    """Elements that share a scale, or None if too few could. No block spans two rows, so any shard has whole ones."""
    block = math.gcd(math.prod(shape[1:]), LARGEST_BLOCK)
    return block if block >= SMALLEST_BLOCK else None


def decode_reference(codes: Tensor, scales: Tensor, *, signed: bool) -> Tensor:
    """The float32 values of a moment, as [blocks, block]."""
    codes, top = codes.view(scales.numel(), -1).int(), 127 if signed else 255
    ratios = (((codes & top) + (int(ONE) - top)) << 20).view(torch.float32)
    if signed:
        ratios = torch.where(codes & top == 0, 0.0, torch.where(codes > top, -ratios, ratios))
    return ratios * scales.view(-1, 1)


def _encode_reference(codes: Tensor, scales: Tensor, values: Tensor, noise: Tensor, *, signed: bool) -> None:
    top, scale = 127 if signed else 255, values.abs().amax(1, keepdim=True).clamp(min=TINY)
    bits = (values.abs() * (BELOW_ONE / scale)).view(torch.int32) + (noise >> 12)
    found = ((bits >> 20) - (int(ONE) - top)).clamp(min=0)
    codes.copy_((found + 128 * values.signbit() if signed else found).view(codes.shape))
    scales.copy_(scale.view(scales.shape))


def _adamw_8bit_reference(update: ByteUpdate, scale: Tensor | None, step: StepOptions) -> None:
    param, grad, mean, square, mean_scales, square_scales, key, offset = update
    decay, rate, lerp1, lerp2, correction, eps = step.constants()
    if scale is not None and not scale.isfinite():
        return
    m, v = decode_reference(mean, mean_scales, signed=True), decode_reference(square, square_scales, signed=False)
    g = grad.view(m.shape).float() * (1.0 if scale is None else scale)
    m, v = m + (g - m) * lerp1, v + (g * g - v) * lerp2
    p = param.view(m.shape).float() * decay - rate * m / (v.sqrt() * correction + eps)
    places = torch.arange(p.shape[1], device=p.device)
    firsts = torch.arange(offset, offset + p.numel(), len(places), device=p.device)[:, None]
    noise = (scramble_reference(firsts ^ step.seed(key)) + places * int(GOLDEN)) & MASK
    _encode_reference(mean, mean_scales, m, (noise * int(REMIX)) & MASK, signed=True)
    _encode_reference(square, square_scales, v, noise, signed=False)
    write_reference(param.view(p.shape), p, noise)


@jit
def _decode(codes_ptr: tl.tensor, scales_ptr: tl.tensor, mask: tl.tensor, TOP: tl.constexpr) -> tl.tensor:
    codes = tl.load(codes_ptr, mask)
    if TOP == 127:  # extending the sign takes it to the top bit
        bits = (codes.to(tl.int8, bitcast=True).to(tl.int32) << 20) & ~0x78000000
        bits = tl.where(bits & (TOP << 20) == 0, 0, bits + ((ONE - TOP) << 20))
    else:
        bits = (codes.to(tl.int32) + (ONE - TOP)) << 20
    return bits.to(tl.float32, bitcast=True) * tl.load(scales_ptr, mask)


@jit
def _encode(
    codes_ptr: tl.tensor, scales_ptr: tl.tensor, values: tl.tensor, noise: tl.tensor, mask: tl.tensor, TOP: tl.constexpr
) -> None:
    scale = tl.maximum(tl.max(tl.abs(values), 1, keep_dims=True), MIN_SCALE)
    lowest = tl.full((), (ONE - TOP) << 20, tl.int32).to(tl.float32, bitcast=True)
    ratios = tl.maximum(tl.abs(values) * (MAX_RATIO / scale), lowest)
    bits = ratios.to(tl.uint32, bitcast=True) + (noise >> 12) - ((ONE - TOP) << 20)
    if TOP == 127:
        bits |= (values.to(tl.uint32, bitcast=True) >> 4) & (128 << 20)
    tl.store(codes_ptr, (bits >> 20).to(tl.uint8), mask=mask)
    tl.store(scales_ptr, scale, mask=mask)


@kernel
def _adamw_8bit(
    table_ptr: tl.tensor,
    weight_like: tl.tensor,
    grad_like: tl.tensor,
    scale_ptr: tl.tensor,
    n_blocks: tl.tensor,
    ALIGNMENT: tl.constexpr,
    BLOCKS: tl.constexpr,
    BLOCK: tl.constexpr,
    TURNS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    row_ptr = table_ptr + tl.program_id(1) * ENTRIES
    param_ptr = address(row_ptr, 0, weight_like.dtype.element_ty, ALIGNMENT)
    grad_ptr = address(row_ptr, 1, grad_like.dtype.element_ty, ALIGNMENT)
    mean_ptr, square_ptr = address(row_ptr, 2, tl.uint8, ALIGNMENT), address(row_ptr, 3, tl.uint8, ALIGNMENT)
    mean_scales_ptr, square_scales_ptr = address(row_ptr, 4, tl.float32, 4), address(row_ptr, 5, tl.float32, 4)
    decay, rate, lerp1, lerp2, correction, eps = constants(row_ptr)
    offset, seed, scale = tl.load(row_ptr + OFFSET), tl.load(row_ptr + SEED), 1.0
    if scale_ptr is not None:
        scale = tl.load(scale_ptr + tl.load(row_ptr + SCALE_INDEX))
        if scale - scale != 0:  # not finite
            return
    # Eight values to a load, so that the codes and the weights have one layout.
    places = tl.max_contiguous(tl.multiple_of(tl.arange(0, BLOCK), 8), 8)[None, :]
    for turn in tl.range(0, TURNS, num_stages=STAGES):
        blocks = (tl.program_id(0).to(tl.int64) * TURNS + turn) * BLOCKS + tl.arange(0, BLOCKS)[:, None]
        at, mask = blocks * BLOCK + places, blocks < n_blocks
        g, p = tl.load(grad_ptr + at, mask).to(tl.float32) * scale, tl.load(param_ptr + at, mask).to(tl.float32)
        m = _decode(mean_ptr + at, mean_scales_ptr + blocks, mask, 127)
        v = _decode(square_ptr + at, square_scales_ptr + blocks, mask, 255)
        m += (g - m) * lerp1
        v += (g * g - v) * lerp2
        root = tl.rsqrt(tl.sqrt(v) * correction + eps)  # its square is cheaper than a division
        p = p * decay - rate * m * root * root

        noise = scramble((blocks * BLOCK + offset) ^ seed) + places.to(tl.uint32) * GOLDEN
        _encode(mean_ptr + at, mean_scales_ptr + blocks, m, noise * REMIX, mask, 127)
        _encode(square_ptr + at, square_scales_ptr + blocks, v, noise, mask, 255)
        write(param_ptr + at, p, noise, mask)


def _checked_block(u: ByteUpdate) -> int:
    shape, device, block = u.param.shape, u.param.device, block_size(u.param.shape)
    if block is None:
        raise ValueError(f"8-bit moments need rows of a multiple of {SMALLEST_BLOCK}, not {tuple(shape)}")
    blocks = shape.numel() // block
    if not (
        all(x.is_contiguous() and x.device == device for x in u[:6])
        and u.grad.shape == u.exp_avg_codes.shape == u.exp_avg_sq_codes.shape == shape
        and u.exp_avg_codes.dtype == u.exp_avg_sq_codes.dtype == torch.uint8
        and u.exp_avg_scales.dtype == u.exp_avg_sq_scales.dtype == torch.float32
        and u.exp_avg_scales.numel() == u.exp_avg_sq_scales.numel() == blocks
    ):
        raise ValueError(
            f"8-bit AdamW needs a parameter, a gradient and uint8 codes of one shape, and {blocks} float32 scales for "
            "each moment, all contiguous and on one device"
        )
    return block


@torch.no_grad()
def adamw_8bit_update(
    updates: Sequence[ByteUpdate],
    *,
    step: int,
    lr: float,
    betas: tuple[float, float],
    eps: float,
    weight_decay: float,
    grad_scale: Tensor | None = None,
    recorded: DeviceTable | None = None,
) -> None:
    """As `adamw_update`."""
    table = UpdateTable(StepOptions(step, lr, betas, eps, weight_decay), len(updates), grad_scale)
    for index, u in enumerate(updates):
        if not table.add(u, index, (u.param.numel(), _checked_block(u), u.grad.dtype)):
            _adamw_8bit_reference(u, table.scale_of(index), table.step)
    tile = tiles.ROW_TILES["adamw_8bit"]
    for u, rows, alignment in table.launches(recorded):
        blocks = u.exp_avg_scales.numel()
        together, block, warps = tiles.row_tile("adamw_8bit", u.param.numel() // blocks, rows.device)
        launch(
            _adamw_8bit,
            (cdiv(blocks, together * tile.turns), len(rows)),
            rows,
            rows,
            u.param,
            u.grad,
            grad_scale,
            blocks,
            alignment,
            together,
            block,
            tile.turns,
            tile.stages,
            num_warps=warps,
        )
