"""Grouped matrix products of FP8 codes. The runs' ends stay on the device.

Hopper's FP8 matmul takes both operands with the summed axis last. A weight's gradient sums over a run of rows, so its
operands are transposed, and each run is padded there with zeros to whole tiles.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from liger_models.kernels.runtime import cdiv, has_no_data, launch, next_power_of_2, tiles
from liger_models.kernels.runtime.language import HAS_TRITON, banded_tile, cast, dot, jit, kernel, tl

if HAS_TRITON:
    from triton.tools.ragged_tma import create_ragged_descriptor, to_ragged_indices
    from triton.tools.tensor_descriptor import TensorDescriptor

ROWS = 128  # in a tile
BAND = tl.constexpr(8)
HOPPER_TILE = tiles.MatmulTile(ROWS, 128, 8, 4, columns=256)
OTHER_TILE = tiles.MatmulTile(ROWS, 64, 8, 4, columns=128)
ARRANGE_TILE = 128, 8  # columns and warps


class RunTiles(NamedTuple):
    """The runs, cut into tiles of ROWS rows. An empty run has one tile too."""

    table: Tensor  # int32 [most tiles, 3]: a tile's group, its first row, and the end of its run
    firsts: Tensor  # int32 [groups + 1]: each group's first tile, and then their number

    @property
    def pitch(self) -> int:
        """The length of a transposed operand's rows."""
        return len(self.table) * ROWS


@kernel
def _cut_runs(
    ends_ptr: tl.tensor,
    table_ptr: tl.tensor,
    firsts_ptr: tl.tensor,
    GROUPS: tl.constexpr,
    PADDED_GROUPS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    group, groups = tl.program_id(0), tl.arange(0, PADDED_GROUPS)
    ends = tl.load(ends_ptr + groups, mask=groups < GROUPS, other=0)
    starts = tl.load(ends_ptr + groups - 1, mask=(groups > 0) & (groups < GROUPS), other=0)
    counts = tl.maximum(tl.cdiv(ends - starts, ROWS), 1)
    first, last = tl.sum(tl.where(groups < group, counts, 0)), tl.sum(tl.where(groups <= group, counts, 0))
    start, end = tl.sum(tl.where(groups == group, starts, 0)), tl.load(ends_ptr + group)
    tl.store(firsts_ptr + group, first)
    tl.store(firsts_ptr + GROUPS, last, mask=group == GROUPS - 1)
    for tile in range(first, last):
        tl.store(table_ptr + 3 * tile, group)
        tl.store(table_ptr + 3 * tile + 1, start + (tile - first) * ROWS)
        tl.store(table_ptr + 3 * tile + 2, end)


def cut_runs(ends: Tensor, rows: int) -> RunTiles:
    groups = len(ends)
    out = RunTiles(ends.new_zeros(rows // ROWS + groups, 3), ends.new_empty(groups + 1))
    launch(_cut_runs, (groups,), ends, ends, *out, groups, next_power_of_2(groups), ROWS, num_warps=1)
    return out


@kernel
def _arrange(
    codes_ptr: tl.tensor,
    choice_ptr: tl.tensor,
    table_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    transposed_ptr: tl.tensor,
    pitch: tl.tensor,
    K: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    blocks: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    tile, down = tl.program_id(0) // blocks, tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(0) % blocks * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    rows = tl.load(table_ptr + 3 * tile + 1).to(tl.int64) + down
    real = rows < tl.load(table_ptr + 3 * tile + 2)
    source = rows if choice_ptr is None else tl.load(choice_ptr + rows, mask=real, other=0).to(tl.int32) // K
    codes = tl.load(codes_ptr + source.to(tl.int64) * WIDTH + columns, mask=real & (columns < WIDTH), other=0)
    if rows_ptr is not None:
        tl.store(rows_ptr + rows * WIDTH + columns, codes, mask=real & (columns < WIDTH))
    if transposed_ptr is not None:
        tl.store(transposed_ptr + columns.to(tl.int64) * pitch + (tile * ROWS + down), codes, mask=columns < WIDTH)


def arrange(
    codes: Tensor, runs: RunTiles, choice: Tensor | None, k: int, *, rows: bool = False, transposed: bool = False
) -> tuple[Any, Any]:
    """The `rows` of contiguous `codes`, and those `transposed`, where asked for.

    With a schedule's `choice`, `codes` has a row for each token, which is copied to the token's `k` rows.
    """
    (columns, warps), width, pitch = ARRANGE_TILE, codes.shape[1], runs.pitch
    gathered = codes.new_empty(len(choice), width) if rows and choice is not None else None
    outputs = gathered, codes.new_empty(width, pitch) if transposed else None
    if transposed or gathered is not None:
        source, *targets = (None if x is None else x.view(torch.uint8) for x in (codes, *outputs))
        grid, shape = (len(runs.table) * cdiv(width, columns),), (pitch, k, width, ROWS, columns)
        launch(_arrange, grid, codes, source, choice, runs.table, *targets, *shape, num_warps=warps)
    return codes if choice is None else gathered, outputs[1]


@jit
def _store_tile(out: tl.tensor, corner: tl.tuple, column: tl.tensor, tile: tl.tensor) -> None:
    """In two halves if the descriptor's block is a half, which leaves shared memory for one more stage of loads."""
    tile = cast(tile, out.dtype)
    WIDTH: tl.constexpr = out.block_shape[len(corner)]
    if tile.shape[1] > WIDTH:
        left, right = tile.reshape(tile.shape[0], 2, WIDTH).permute(0, 2, 1).split()
        out.store(corner + (column,), left.reshape(out.block_shape))  # noqa: RUF005
        out.store(corner + (column + WIDTH,), right.reshape(out.block_shape))  # noqa: RUF005
    else:
        out.store(corner + (column,), tile.reshape(out.block_shape))  # noqa: RUF005


@kernel
def _codes_times_matrix(
    x: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    scale_ptr: tl.tensor,
    table_ptr: tl.tensor,
    firsts_ptr: tl.tensor,
    GROUPS: tl.constexpr,
    IN: tl.constexpr,
    OUT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """A tile reads on into the next run's rows. The ragged descriptor drops their products."""
    across: tl.constexpr = (OUT + COLUMNS - 1) // COLUMNS
    down, scale = tl.load(firsts_ptr + GROUPS), tl.load(scale_ptr)
    for tile in tl.range(tl.program_id(0), down * across, tl.num_programs(0), flatten=True):
        row, column = banded_tile(tile, down, across, BAND)
        group, first = tl.load(table_ptr + 3 * row), tl.load(table_ptr + 3 * row + 1)
        end = tl.load(table_ptr + 3 * row + 2)
        total = tl.zeros((ROWS, COLUMNS), tl.float32)
        for at in range(0, IN, STEP):
            total = dot(x.load([first, at]), weight.load([group, column * COLUMNS, at]).reshape(COLUMNS, STEP).T, total)
        _store_tile(out, to_ragged_indices(first, end - first, 0), column * COLUMNS, total * scale)


@kernel
def _codes_times_codes(
    a: tl.tensor,
    b: tl.tensor,
    out: tl.tensor,
    scale_ptr: tl.tensor,
    firsts_ptr: tl.tensor,
    GROUPS: tl.constexpr,
    PADDED_GROUPS: tl.constexpr,
    A: tl.constexpr,
    B: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """One loop over every step of this program's tiles, so that loads run ahead across them.

    Triton flattens two loops itself only if the inner one's length is not read from memory.
    """
    down: tl.constexpr = (A + ROWS - 1) // ROWS
    across: tl.constexpr = (B + COLUMNS - 1) // COLUMNS
    program, programs, groups = tl.program_id(0), tl.num_programs(0), tl.arange(0, PADDED_GROUPS)
    real, passed = groups < GROUPS, groups * (down * across) - program
    lengths = tl.load(firsts_ptr + groups + 1, mask=real, other=0) - tl.load(firsts_ptr + groups, mask=real, other=0)
    owned = tl.cdiv(passed + down * across, programs) - tl.cdiv(passed, programs)
    scale, total = tl.load(scale_ptr), tl.zeros((ROWS, COLUMNS), tl.float32)
    tile, group, row, column, at, end = program - programs, 0, 0, 0, 0, 0
    for _ in range(tl.sum(owned * lengths) * (ROWS // STEP)):
        at += STEP
        if at >= end:
            tile += programs
            group = tile // (down * across)
            row, column = banded_tile(tile - group * (down * across), down, across, BAND)
            at, end = tl.load(firsts_ptr + group) * ROWS, tl.load(firsts_ptr + group + 1) * ROWS
        total = dot(a.load([row * ROWS, at]), b.load([column * COLUMNS, at]).T, total)
        if at + STEP == end:
            _store_tile(out, (group, row * ROWS), column * COLUMNS, total * scale)
            total = tl.zeros((ROWS, COLUMNS), tl.float32)


def _tile(x: Tensor, dtype: torch.dtype) -> tiles.MatmulTile:
    return HOPPER_TILE if tiles.platform(x.device).name == "hopper" and dtype.itemsize == 2 else OTHER_TILE


def _block(tile: tiles.MatmulTile) -> list[int]:
    """Of the output."""
    return [ROWS, tile.columns // 2 if tile.stages > 3 else tile.columns]


def _launch(kernel: Any, out: Tensor, tile: tiles.MatmulTile, *arguments: Any) -> None:
    grid, shape = (tiles.platform(out.device).processors,), (ROWS, tile.columns, tile.step)
    launch(kernel, grid, out, *arguments, *shape, num_warps=tile.warps, num_stages=tile.stages)


def grouped_matmul_fp8(x: Tensor, weight: Tensor, scale: Tensor, runs: RunTiles, dtype: torch.dtype) -> Tensor:
    """`scale * x[run] @ weight[g].T` for each run g. `x`: [rows, in]. `weight`: [groups, out, in], dense along `in`."""
    (groups, outer, inner), tile = weight.shape, _tile(x, dtype)
    out = x.new_empty(len(x), outer, dtype=dtype)
    if len(x) and not has_no_data(x):
        descriptors = (
            TensorDescriptor.from_tensor(x, [ROWS, tile.step]),
            TensorDescriptor.from_tensor(weight, [1, tile.columns, tile.step]),
            create_ragged_descriptor(out, _block(tile)),
        )
        _launch(_codes_times_matrix, out, tile, *descriptors, scale, *runs, groups, inner, outer)
    return out


def grouped_outer_fp8(a: Tensor, b: Tensor, scale: Tensor, runs: RunTiles, dtype: torch.dtype) -> Tensor:
    """`scale * a[:, run] @ b[:, run].T` for each run, of operands that `arrange` has transposed."""
    out, tile = a.new_empty(len(runs.firsts) - 1, len(a), len(b), dtype=dtype), _tile(a, dtype)
    if not has_no_data(a):
        blocks = (a, [ROWS, tile.step]), (b, [tile.columns, tile.step]), (out, [1, *_block(tile)])
        descriptors = (TensorDescriptor.from_tensor(*pair) for pair in blocks)
        _launch(
            _codes_times_codes,
            out,
            tile,
            *descriptors,
            scale,
            runs.firsts,
            len(out),
            next_power_of_2(len(out)),
            len(a),
            len(b),
        )
    return out
