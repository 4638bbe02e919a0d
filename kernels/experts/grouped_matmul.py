"""Matrix products in which each run of rows has its own matrix. The runs' ends stay on the device."""

from __future__ import annotations

import torch
from torch import Tensor

from liger_models.kernels.matmul.dequantize import dequantize, levels_of, vector_times_codes, weight_tile
from liger_models.kernels.runtime import cdiv, launch, next_power_of_2, operator, tiles
from liger_models.kernels.runtime.language import cast, dot, kernel, store, tl


def grouped_matmul_reference(x: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
    return torch.cat([rows @ matrix for rows, matrix in zip(x.tensor_split(ends[:-1].tolist()), weight, strict=True)])


@kernel
def _rows_times_matrix(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    levels_ptr: tl.tensor,
    ends_ptr: tl.tensor,
    out_ptr: tl.tensor,
    GROUPS: tl.constexpr,
    PADDED_GROUPS: tl.constexpr,
    IN: tl.constexpr,
    OUT: tl.constexpr,
    GROUP_STRIDE: tl.constexpr,
    IN_STRIDE: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """The grid covers the most tiles that the runs could need. Each program finds its own, or returns."""
    tile, column_tile = tl.program_id(0) // tl.cdiv(OUT, COLUMNS), tl.program_id(0) % tl.cdiv(OUT, COLUMNS)
    groups = tl.arange(0, PADDED_GROUPS)
    ends = tl.load(ends_ptr + groups, mask=groups < GROUPS, other=0)
    starts = tl.load(ends_ptr + groups - 1, mask=(groups > 0) & (groups < GROUPS), other=0)
    counts = tl.cdiv(ends - starts, ROWS)
    passed = tl.cumsum(counts, 0)
    group = tl.sum((passed <= tile).to(tl.int32))
    if group >= GROUPS:
        return
    first = tl.sum(tl.where(groups == group, starts + (tile - passed + counts) * ROWS, 0))
    rows = first + tl.arange(0, ROWS)[:, None].to(tl.int64)
    outputs, steps = column_tile * COLUMNS + tl.arange(0, COLUMNS), tl.arange(0, STEP)
    columns = outputs[None, :]
    real_rows, real_columns = rows < tl.load(ends_ptr + group), columns < OUT

    x_ptr += rows * IN + steps[None, :]
    dense_ptr = weight_ptr + group.to(tl.int64) * GROUP_STRIDE + steps[:, None] * IN_STRIDE + columns * OUT_STRIDE
    out = tl.zeros((ROWS, COLUMNS), tl.float32)
    for at in range(0, IN, STEP):
        inside = (at + steps < IN) | (IN % STEP == 0)
        x = tl.load(x_ptr + at, mask=real_rows & inside[None, :], other=0.0)
        if scales_ptr is None:
            weights = tl.load(dense_ptr + at * IN_STRIDE, mask=inside[:, None] & real_columns, other=0.0)
        else:
            stacked = group.to(tl.int64) * OUT + outputs
            weights = weight_tile(weight_ptr, scales_ptr, levels_ptr, stacked, outputs < OUT, at, IN, STEP)
            weights = cast(weights, x.dtype).T
        out = dot(x, weights, out)
    store(out_ptr + rows * OUT + columns, out, real_rows & real_columns)


@kernel
def _row_times_codes(
    x_ptr: tl.tensor,
    codes_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    levels_ptr: tl.tensor,
    ends_ptr: tl.tensor,
    out_ptr: tl.tensor,
    GROUPS: tl.constexpr,
    PADDED_GROUPS: tl.constexpr,
    IN: tl.constexpr,
    OUT: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """Each row alone, for so few that they seldom share a matrix."""
    row, groups = tl.program_id(1), tl.arange(0, PADDED_GROUPS)
    group = tl.sum((tl.load(ends_ptr + groups, mask=groups < GROUPS, other=row + 1) <= row).to(tl.int64))
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    real, stacked = columns < OUT, group * OUT + columns
    out = vector_times_codes(x_ptr + row * IN, codes_ptr, scales_ptr, levels_ptr, stacked, real, IN, STEP)
    store(out_ptr + row * OUT + columns, out, real)


@kernel
def _rows_times_rows(
    a_ptr: tl.tensor,
    b_ptr: tl.tensor,
    ends_ptr: tl.tensor,
    out_ptr: tl.tensor,
    A: tl.constexpr,
    B: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    group = tl.program_id(2)
    start, end = tl.load(ends_ptr + group - 1, mask=group > 0, other=0), tl.load(ends_ptr + group)
    left = tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    right = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    out = tl.zeros((ROWS, COLUMNS), tl.float32)
    for at in range(start, end, STEP):
        rows = at + tl.arange(0, STEP)[:, None].to(tl.int64)
        a = tl.load(a_ptr + rows * A + left[None, :], mask=(rows < end) & (left[None, :] < A), other=0.0)
        out = dot(a.T, tl.load(b_ptr + rows * B + right, mask=(rows < end) & (right < B), other=0.0), out)
    store(out_ptr + (group.to(tl.int64) * A + left[:, None]) * B + right, out, (left[:, None] < A) & (right < B))


def torch_is_faster(name: str, x: Tensor, *widths: int) -> bool:
    """Whether `grouped_mm` has its own kernel for this product, and was measured to win with it."""
    fits = x.dtype == torch.bfloat16 and x.shape[0] > 0 and all(width % 8 == 0 and width >= 256 for width in widths)
    return fits and x.is_cuda and tiles.platform(x.device).name == "hopper" and name in tiles.TORCH_GROUPED_MM


def _block(size: int, limit: int) -> int:
    return max(16, min(limit, next_power_of_2(size)))


def _row_by_row(x: Tensor, codes: Tensor, scales: Tensor, ends: Tensor) -> Tensor:
    tile, (rows, inner), (groups, outer) = tiles.matmul_tile("matvec_4bit", x), x.shape, codes.shape[:2]
    out, grid = x.new_empty(rows, outer), (cdiv(outer, tile.rows), rows)
    shape = groups, next_power_of_2(groups), inner, outer, tile.rows, _block(inner, tile.step)
    launch(_row_times_codes, grid, x, x, codes, scales, levels_of(scales), ends, out, *shape, num_warps=tile.warps)
    return out


@operator
def grouped_matmul(x: Tensor, weight: Tensor, ends: Tensor, scales: Tensor | None = None) -> Tensor:
    """`x[run] @ weight[g]` for each run g. `x`: contiguous [rows, in]. `weight`: [groups, in, out], any strides.

    With `scales`, `weight` holds the contiguous four-bit codes of [groups, out, in].
    """
    groups, inner, outer = len(weight), x.shape[1], weight.shape[2 if scales is None else 1]
    name = "grouped_few" if x.shape[0] <= 8 * groups else "grouped"  # as in decoding, which is bound by memory
    if scales is not None and len(x) <= min(groups, 16):
        return _row_by_row(x, weight, scales, ends)
    if scales is not None and name == "grouped":  # many row tiles would each decode the same weights
        weight, scales = dequantize(weight, scales, x.dtype).mT, None
    if torch_is_faster(name, x, inner, outer):
        return torch.nn.functional.grouped_mm(x, weight, offs=ends)
    out, tile = x.new_empty(x.shape[0], outer), tiles.matmul_tile(name, x)
    columns, most_tiles = _block(outer, tile.columns), min(x.shape[0] // tile.rows + groups, x.shape[0])
    launch(
        _rows_times_matrix,
        (most_tiles * cdiv(outer, columns),),
        x,
        x,
        weight,
        scales,
        levels_of(scales),
        ends,
        out,
        groups,
        next_power_of_2(groups),
        inner,
        outer,
        *weight.stride()[:3],
        tile.rows,
        columns,
        _block(inner, tile.step) if scales is None else max(tile.step, 64),
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    return out


@operator
def grouped_outer(a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
    """`a[run].T @ b[run]` for each run, as [groups, a's width, b's width]; 0 for an empty run. Both are contiguous."""
    left, right = a.shape[1], b.shape[1]
    if torch_is_faster("grouped_weight", a, left, right):
        return torch.nn.functional.grouped_mm(a.T, b, offs=ends)
    out, tile = a.new_empty(len(ends), left, right), tiles.matmul_tile("grouped_weight", a)
    rows, columns = _block(left, tile.rows), _block(right, tile.columns)
    launch(
        _rows_times_rows,
        (cdiv(right, columns), cdiv(left, rows), len(ends)),
        a,
        a,
        b,
        ends,
        out,
        left,
        right,
        rows,
        columns,
        tile.step,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    return out
