"""Int8 activations times two-bit weights, exactly, in int32. Integers have no gradient.

A [K, N] matrix of -1, 0, 1 and 2 is packed into [K / 4, N] bytes: bits 2i and 2i + 1 hold its i-th quarter, plus 1.
"""

from __future__ import annotations

import torch
from torch import Tensor

from liger_models.kernels.runtime import backend_name, cdiv, launch, operator, require, tiles
from liger_models.kernels.runtime.language import jit, kernel, tl

FEW_ROWS = 64  # Up to here, weights are unpacked in registers. For more rows it is faster to unpack them first.
BAND = tl.constexpr(8)  # tiles of rows that run side by side, and so share the weights in the cache


def pack_int2(weight: Tensor) -> Tensor:
    """[K, ...] whole numbers from -1 to 2, of any dtype, as [K / 4, ...] uint8."""
    if weight.ndim == 0 or weight.shape[0] % 4:
        raise ValueError(f"weight has shape {tuple(weight.shape)}; pad its first axis with zeros to a multiple of 4")
    small = weight.clamp(0 if weight.dtype == torch.uint8 else -1, 2).to(torch.int8)
    require((small == weight).all(), "two bits hold only the weights -1, 0, 1 and 2")
    a, b, c, d = (small + 1).to(torch.uint8).reshape(4, weight.shape[0] // 4, *weight.shape[1:]).unbind()
    return a | b << 2 | c << 4 | d << 6


def unpack_int2(packed: Tensor) -> Tensor:
    """The inverse of `pack_int2`, as int8."""
    if packed.dtype != torch.uint8:
        raise TypeError(f"packed must be uint8, not {packed.dtype}")
    return torch.cat([packed >> shift & 3 for shift in (0, 2, 4, 6)]).to(torch.int8) - 1


def int2_matmul_reference(x: Tensor, packed: Tensor) -> Tensor:
    return (x.double() @ unpack_int2(packed).double()).int()  # exact, and a GPU has no product of int32 matrices


@jit
def _quarter(packed: tl.tensor, INDEX: tl.constexpr) -> tl.tensor:
    return ((packed >> (2 * INDEX)) & 3).to(tl.int8) - 1


@kernel
def _unpack_transposed(
    packed_ptr: tl.tensor, weight_ptr: tl.tensor, DEPTH: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """[DEPTH, WIDTH] bytes to [WIDTH, 4 × DEPTH] int8: tensor cores read 8-bit operands only along the summed axis."""
    columns = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)[None, :]
    steps = tl.program_id(1).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)[:, None]
    mask = (steps < DEPTH) & (columns < WIDTH)
    packed = tl.load(packed_ptr + steps * WIDTH + columns, mask=mask)
    for index in tl.static_range(4):
        tl.store(weight_ptr + (columns * 4 + index) * DEPTH + steps, _quarter(packed, index), mask=mask)


@kernel
def _matmul(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    out_ptr: tl.tensor,
    n_rows: tl.tensor,
    PARTS: tl.constexpr,
    DEPTH: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """With 4 PARTS, `weight` is packed and each byte is read once. With 1, it is unpacked and transposed."""
    per_band = BAND * tl.cdiv(WIDTH, COLUMNS)
    top, inner = tl.program_id(0) // per_band * BAND, tl.program_id(0) % per_band
    height = tl.minimum(tl.cdiv(n_rows, ROWS) - top, BAND)
    rows = (top + inner % height).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = (inner // height).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    steps, real_rows, real_columns = tl.arange(0, STEP), rows < n_rows, (columns < WIDTH) | (WIDTH % COLUMNS == 0)

    x_ptr += rows * (PARTS * DEPTH) + steps[None, :]
    weight_ptr += steps[:, None] * WIDTH + columns if PARTS == 4 else steps[:, None] + columns * DEPTH
    out = tl.zeros((ROWS, COLUMNS), tl.int32)
    for at in range(0, DEPTH, STEP):
        inside = (at + steps < DEPTH) | (DEPTH % STEP == 0)
        weight = tl.load(weight_ptr, mask=inside[:, None] & real_columns, other=0)
        for index in tl.static_range(PARTS):
            x = tl.load(x_ptr + index * DEPTH + at, mask=real_rows & inside[None, :], other=0)
            out = tl.dot(x, _quarter(weight, index) if PARTS == 4 else weight, out, out_dtype=tl.int32)
        weight_ptr += STEP * WIDTH if PARTS == 4 else STEP
    tl.store(out_ptr + rows * WIDTH + columns, out, mask=real_rows & real_columns)


@operator
def _int2_matmul(x: Tensor, packed: Tensor) -> Tensor:
    (depth, width), n_rows = packed.shape, x.shape[0]
    out = x.new_empty(n_rows, width, dtype=torch.int32)
    if n_rows <= FEW_ROWS:
        weight, parts, tile = packed, 4, tiles.INT8_TILES["few"]
    else:
        weight, parts = x.new_empty(width, 4 * depth), 1
        tile = tiles.INT8_TILES.get(tiles.platform(x.device).name, tiles.INT8_TILES["other"])
        launch(_unpack_transposed, (cdiv(width, 64), cdiv(depth, 64)), x, packed, weight, depth, width, 64)
    launch(
        _matmul,
        (cdiv(n_rows, tile.rows) * cdiv(width, tile.columns),),
        x,
        x,
        weight,
        out,
        n_rows,
        parts,
        4 * depth // parts,
        width,
        tile.rows,
        tile.columns,
        tile.step,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    return out


def int2_matmul(x: Tensor, packed: Tensor) -> Tensor:
    """`x @ unpack_int2(packed)` as int32. `x`: int8 [..., K]. `packed`: uint8 [K / 4, N]."""
    if x.dtype != torch.int8 or packed.dtype != torch.uint8:
        raise TypeError(f"x must be int8 and packed uint8, not {x.dtype} and {packed.dtype}")
    if packed.ndim != 2 or x.shape[-1:] != (4 * packed.shape[0],):
        raise ValueError(f"x must be [..., K] and packed [K / 4, N], not {tuple(x.shape)} and {tuple(packed.shape)}")
    if backend_name(x.device) != "triton":
        return int2_matmul_reference(x, packed)
    rows = x.unsqueeze(0).flatten(0, -2).contiguous()
    return _int2_matmul(rows, packed.contiguous()).view(*x.shape[:-1], packed.shape[1])
