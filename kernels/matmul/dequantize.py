"""Four-bit weights: two codes a byte, low half first, and one scale for each block of a row.

NF4 has blocks of 64. A scale is one of the weights, so bfloat16 weights have bfloat16 scales, and others float32.
MXFP4 has uint8 scales, which are exponents biased by 127, and blocks of 32.
`codes` is uint8 [..., blocks, block / 2] and `scales` is [..., blocks].
"""

from __future__ import annotations

import functools

import torch
from torch import Tensor
from torch._subclasses import FakeTensor

from liger_models.kernels.runtime import backend_name, cdiv, launch, operator, tiles
from liger_models.kernels.runtime.language import INTERPRETED, jit, kernel, load, store, tl

NF4_BLOCK = 64
_LANE_LEVEL = tl.constexpr(
    "{ .reg .b32 lane; .reg .b64 at; mov.u32 lane, %laneid; and.b32 lane, lane, 15;"
    "mad.wide.u32 at, lane, 4, $1; ld.global.nc.f32 $0, [at]; }"
)
_SHUFFLE = tl.constexpr("shfl.sync.idx.b32 $0, $1, $2, 31, -1;")


@functools.cache
def _levels(nf4: bool, device: torch.device) -> Tensor:
    """The 16 values that a code stands for."""
    with torch.device("cpu"):
        if nf4:  # evenly spaced quantiles of a normal distribution: 7 below an exact zero, 8 above
            edge = 1 - (1 / 30 + 1 / 32) / 2
            below, above = (torch.special.ndtri(torch.linspace(0.5, edge, n, dtype=torch.float64)) for n in (8, 9))
            levels = torch.cat([-below[1:].flip(0), above]) / above[-1]
        else:
            magnitudes = torch.tensor([0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0])
            levels = torch.cat([magnitudes, -magnitudes])
        return levels.float().to(device)


def quantize_nf4(weight: Tensor) -> tuple[Tensor, Tensor]:
    """The codes and scales nearest to `weight`, whose rows are a multiple of 64 long."""
    blocks = weight.detach().float().contiguous().unflatten(-1, (-1, NF4_BLOCK))
    scales, levels = blocks.abs().amax(-1), _levels(True, weight.device)
    unit = blocks / scales.clamp(min=1e-30)[..., None]
    codes = torch.bucketize(unit, (levels[1:] + levels[:-1]) / 2, out_int32=True).to(torch.uint8)
    return codes[..., 0::2] | (codes[..., 1::2] << 4), scales.bfloat16() if weight.dtype == torch.bfloat16 else scales


def dequantize_reference(codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    nf4 = scales.is_floating_point()
    values = _levels(nf4, codes.device)[torch.stack([codes & 15, codes >> 4], dim=-1).flatten(-2).int()]
    return (values * (scales if nf4 else torch.exp2(scales.float() - 127))[..., None]).flatten(-2).to(dtype)


def levels_of(scales: Tensor | None) -> Tensor | None:
    """The table that `weight_tile` needs for weights with these scales."""
    if scales is None or isinstance(scales, FakeTensor):  # a fake table must not be cached
        return None
    return _levels(scales.is_floating_point(), scales.device)


@jit
def _as_float(scales: tl.tensor) -> tl.tensor:
    if scales.dtype == tl.uint8:  # the exponent goes into a float32's own field; 2^-127 is a subnormal
        scales = tl.maximum(scales.to(tl.int32) << 23, 1 << 22).to(tl.float32, bitcast=True)
    return scales.to(tl.float32)


@jit
def _look_up(levels_ptr: tl.tensor, codes: tl.tensor, MOVABLE: tl.constexpr) -> tl.tensor:
    """The levels of the low four bits of `codes`. A load for each would be pipelined through shared memory.

    MOVABLE lets the compiler choose the layout, which helps a reduction and slows a matmul.
    """
    if not INTERPRETED and tl.target_info.is_cuda():  # each lane holds one level, and a shuffle fetches it
        level = tl.inline_asm_elementwise(_LANE_LEVEL, "=f,l", [levels_ptr.to(tl.int64)], tl.float32, True, 1)
        values = tl.inline_asm_elementwise(_SHUFFLE, "=f,f,r", [level, codes], tl.float32, MOVABLE, 1)
    else:
        values = tl.gather(tl.load(levels_ptr + tl.arange(0, 16)), (codes & 15).reshape(codes.numel), 0)
        values = values.reshape(codes.shape)
    return values


@jit
def weight_tile(
    weight_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    levels_ptr: tl.tensor,
    rows: tl.tensor,
    real: tl.tensor,
    at: tl.tensor,
    IN: tl.constexpr,
    STEP: tl.constexpr,
) -> tl.tensor:
    """[rows, STEP] of a contiguous [out, IN] matrix, from column `at`. With scales, it is decoded to float32."""
    rows, real = rows[:, None], real[:, None]
    if scales_ptr is None:
        columns = at + tl.arange(0, STEP)[None, :]
        tile = tl.load(weight_ptr + rows * IN + columns, mask=real & (columns < IN), other=0.0)
    else:
        BLOCK: tl.constexpr = 32 if scales_ptr.dtype.element_ty == tl.uint8 else 64
        pairs = tl.multiple_of(at // 2, STEP // 2) + tl.arange(0, STEP // 2)[None, :]
        blocks = at // BLOCK + tl.arange(0, STEP // BLOCK)[None, :]
        codes = tl.load(weight_ptr + rows * (IN // 2) + pairs, mask=real & (pairs < IN // 2), other=0)
        scales = tl.load(scales_ptr + rows * (IN // BLOCK) + blocks, mask=real & (blocks < IN // BLOCK), other=0)
        values = _look_up(levels_ptr, tl.interleave(codes.to(tl.int32), codes.to(tl.int32) >> 4), False)
        values = values.reshape(rows.shape[0], STEP // BLOCK, BLOCK) * _as_float(scales)[:, :, None]
        tile = values.reshape(rows.shape[0], STEP)
    return tile


@jit
def vector_times_codes(
    x_ptr: tl.tensor,
    codes_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    levels_ptr: tl.tensor,
    rows: tl.tensor,
    real: tl.tensor,
    IN: tl.constexpr,
    STEP: tl.constexpr,
) -> tl.tensor:
    """[rows]: a vector times these rows of a four-bit matrix. A thread takes a word of eight codes from each row."""
    BLOCK: tl.constexpr = 32 if scales_ptr.dtype.element_ty == tl.uint8 else 64
    words_ptr = codes_ptr.to(tl.pointer_type(tl.int32))
    rows, eight = rows[None, :], tl.arange(0, 8)[None, None, :]
    total = tl.zeros((STEP // 8, rows.shape[1]), tl.float32)
    for at in tl.range(0, IN // 8, STEP // 8, num_stages=1):
        words = tl.max_contiguous(at + tl.arange(0, STEP // 8), 1)[:, None]
        inside = (words < IN // 8) & real[None, :]
        codes = tl.load(words_ptr + rows * (IN // 8) + words, mask=inside, other=0)
        scales = tl.load(scales_ptr + rows * (IN // BLOCK) + words // (BLOCK // 8), mask=inside, other=0)
        x = load(x_ptr + words[:, :, None] * 8 + eight, words[:, :, None] < IN // 8)
        total += tl.sum(_look_up(levels_ptr, codes[:, :, None] >> (4 * eight), True) * x, 2) * _as_float(scales)
    return tl.sum(total, 0)


@kernel
def _decode(
    codes_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    levels_ptr: tl.tensor,
    out_ptr: tl.tensor,
    n_blocks: tl.tensor,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    blocks = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    mask = blocks < n_blocks
    codes = tl.load(codes_ptr + blocks * (BLOCK // 2) + tl.arange(0, BLOCK // 2)[None, :], mask=mask, other=0)
    scales = _as_float(tl.load(scales_ptr + blocks, mask=mask, other=0))
    values = tl.load(levels_ptr + tl.interleave(codes & 15, codes >> 4).to(tl.int32)) * scales
    store(out_ptr + blocks * BLOCK + tl.arange(0, BLOCK)[None, :], values, mask)


@operator
def dequantize(codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    """The weight [..., blocks * block] that `codes` and `scales` stand for."""
    block = 2 * codes.shape[-1]
    out = codes.new_empty(*scales.shape[:-1], scales.shape[-1] * block, dtype=dtype)
    if isinstance(codes, FakeTensor):
        return out
    if backend_name(codes.device) != "triton":
        return dequantize_reference(codes, scales, dtype)
    rows, _, warps = tiles.row_tile("dequantize", block, codes.device)
    levels, n_blocks = levels_of(scales), scales.numel()
    launch(
        _decode,
        (cdiv(n_blocks, rows),),
        codes,
        codes.contiguous(),
        scales.contiguous(),
        levels,
        out,
        n_blocks,
        rows,
        block,
        num_warps=warps,
    )
    return out
