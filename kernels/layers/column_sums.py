"""The sum over rows that ends the backward of a bias or a norm's weight."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from liger_models.kernels.runtime import cdiv, launch, operator, overlapping, tiles
from liger_models.kernels.runtime.language import kernel, load, store, tl, wait_for_inputs

SPLIT_ROWS = 512  # rows for one program
COLUMNS = 64


@kernel
def _sum_split(
    x_ptr: tl.tensor,
    out_ptr: tl.tensor,
    n_rows: tl.tensor,
    WIDTH: tl.constexpr,
    SPLIT_ROWS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    wait_for_inputs(OVERLAP)
    split, column_tile = tl.program_id(0).to(tl.int64) // tl.cdiv(WIDTH, COLUMNS), tl.program_id(0)
    columns = column_tile % tl.cdiv(WIDTH, COLUMNS) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in tl.static_range(0, SPLIT_ROWS, ROWS):
        rows = split * SPLIT_ROWS + first + tl.arange(0, ROWS)[:, None]
        total += load(x_ptr + rows * WIDTH + columns, (rows < n_rows) & (columns < WIDTH))
    store(out_ptr + split * WIDTH + columns, tl.sum(total, 0, keep_dims=True), columns < WIDTH)


@operator
def column_sums(x: Tensor, dtype: torch.dtype) -> Tensor:
    """`x.sum(0)` in float32 and in a fixed order, rounded to `dtype`. Only for the Triton path."""
    rows, width, splits = x.shape[0], math.prod(x.shape[1:]), max(cdiv(x.shape[0], SPLIT_ROWS), 1)
    last = splits == 1 and x.dtype == torch.float32  # so that few tokens and many compile the same two kernels
    out = x.new_empty(x.shape[1:], dtype=dtype) if last else x.new_empty(splits, width, dtype=torch.float32)
    elements = tiles.ROW_TILES["column_sums"].elements
    launch(
        _sum_split,
        (splits * cdiv(width, COLUMNS),),
        x,
        x.contiguous(),
        out,
        rows,
        width,
        SPLIT_ROWS,
        elements // COLUMNS,
        COLUMNS,
        num_warps=tiles.warps("column_sums", elements, x.device),
        **overlapping(x),
    )
    return out if last else column_sums(out.view(splits, *x.shape[1:]), dtype)
