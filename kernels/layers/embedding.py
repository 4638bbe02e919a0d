"""Rows of a table, by index. Backward sorts the tokens, and sums each row's in float32 and in a fixed order."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from liger_models.kernels.runtime import cdiv, launch, next_power_of_2, operator, require, tiles, upcast, use_triton
from liger_models.kernels.runtime.language import jit, kernel, load, store, tl

CHUNK = tl.constexpr(32)  # sorted tokens that are summed ahead if they are all the same, as padding is
ROWS = tl.constexpr(4)  # of the table, for one program in backward


def embedding_reference(indices: Tensor, weight: Tensor, padding_idx: int | None = None) -> Tensor:
    """A table that is trained is upcast, so that a frequent token's gradient is rounded only once."""
    trained = weight.requires_grad and torch.is_grad_enabled()
    return F.embedding(indices, upcast(weight) if trained else weight, padding_idx).to(weight.dtype)


@kernel
def _forward(
    indices_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    y_ptr: tl.tensor,
    n_tokens: tl.tensor,
    n_rows: tl.tensor,
    WIDTH: tl.constexpr,
    TOKENS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    program, across = tl.program_id(0), tl.cdiv(WIDTH, BLOCK)
    tokens = (program // across).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)[:, None]
    columns = program % across * BLOCK + tl.arange(0, BLOCK)[None, :]
    rows = tl.load(indices_ptr + tokens, mask=tokens < n_tokens, other=0).to(tl.int64)
    known, mask = (rows >= 0) & (rows < n_rows), (tokens < n_tokens) & (columns < WIDTH)
    values = tl.load(weight_ptr + rows * WIDTH + columns, mask=mask & known)
    tl.store(y_ptr + tokens * WIDTH + columns, values, mask=mask)
    tl.device_assert(known, "an index is outside the embedding table")


@jit
def _add_rows(
    total: tl.tensor,
    pointers: tl.tensor,
    mask: tl.tensor,
    order_ptr: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """Adds rows `order[start:end]`, or without an order rows `start:end`, four loads at a time."""
    for first in range(start, end, 4):
        for step in tl.static_range(4):
            at = tl.cast(first + step, tl.int64)
            row = at if order_ptr is None else tl.load(order_ptr + at, mask=at < end, other=0)
            total += load(pointers + row * WIDTH, mask & (at < end))
    return total


@kernel
def _sum_chunks(
    dy_ptr: tl.tensor,
    sorted_ptr: tl.tensor,
    order_ptr: tl.tensor,
    chunks_ptr: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    chunk, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    start, mask = chunk * CHUNK, columns < WIDTH
    if tl.load(sorted_ptr + start) == tl.load(sorted_ptr + start + CHUNK - 1):
        total = _add_rows(
            tl.zeros((BLOCK,), tl.float32), dy_ptr + columns, mask, order_ptr, start, start + CHUNK, WIDTH
        )
        tl.store(chunks_ptr + chunk * WIDTH + columns, total, mask=mask)


@kernel
def _sum_rows(
    dy_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    order_ptr: tl.tensor,
    chunks_ptr: tl.tensor,
    dweight_ptr: tl.tensor,
    n_rows: tl.tensor,
    n_padding: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Writes every row once, so that nothing is zeroed first. Row r's tokens are `order[starts[r]:starts[r + 1]]`."""
    program, across = tl.program_id(0), tl.cdiv(WIDTH, BLOCK)
    top, columns = program // across * ROWS, program % across * BLOCK + tl.arange(0, BLOCK)
    mask = columns < WIDTH
    for row in range(top, tl.minimum(top + ROWS, n_rows)):
        start, end = tl.load(starts_ptr + row), tl.load(starts_ptr + row + 1)
        total = tl.zeros((BLOCK,), tl.float32)
        if (start < end) & (row != n_padding):
            first = tl.cdiv(start, CHUNK)
            last = tl.maximum(end // CHUNK, first)
            total = _add_rows(total, dy_ptr + columns, mask, order_ptr, start, tl.minimum(first * CHUNK, end), WIDTH)
            total = _add_rows(total, chunks_ptr + columns, mask, None, first, last, WIDTH)
            total = _add_rows(total, dy_ptr + columns, mask, order_ptr, last * CHUNK, end, WIDTH)
        store(dweight_ptr + tl.cast(row, tl.int64) * WIDTH + columns, total, mask)


@operator
def _embedding(indices: Tensor, weight: Tensor) -> Tensor:
    n_rows, width = weight.shape
    y = weight.new_empty(*indices.shape, width)
    tokens, block, warps = tiles.row_tile("embedding", min(width, tiles.ROW_TILES["embedding"].elements), y.device)
    launch(
        _forward,
        (cdiv(indices.numel(), tokens) * cdiv(width, block),),
        y,
        indices,
        weight,
        y,
        indices.numel(),
        n_rows,
        width,
        tokens,
        block,
        num_warps=warps,
        debug=True,
        sanitize_overflow=False,  # debug keeps the assert
    )
    return y


@operator
def _embedding_backward(dy: Tensor, indices: Tensor, n_rows: int, padding: int) -> Tensor:
    dy, width = dy.contiguous(), dy.shape[-1]
    ordered, order = indices.flatten().int().sort(stable=True)
    starts = torch.searchsorted(ordered, torch.arange(n_rows + 1, dtype=torch.int32, device=dy.device), out_int32=True)
    chunks = dy.new_empty(indices.numel() // int(CHUNK), width, dtype=torch.float32)
    dweight = dy.new_empty(n_rows, width)
    block = min(next_power_of_2(width), tiles.ROW_TILES["embedding_backward"].elements)
    across, warps = cdiv(width, block), tiles.warps("embedding_backward", block, dy.device)
    launch(_sum_chunks, (chunks.shape[0], across), dy, dy, ordered, order, chunks, width, block, num_warps=warps)
    launch(
        _sum_rows,
        (cdiv(n_rows, int(ROWS)) * across,),
        dy,
        dy,
        starts,
        order,
        chunks,
        dweight,
        n_rows,
        padding,
        width,
        block,
        num_warps=warps,
    )
    return dweight


class _Embedding(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, indices: Tensor, weight: Tensor, padding: int) -> Tensor:
        ctx.save_for_backward(indices)
        ctx.n_rows, ctx.padding = weight.shape[0], padding
        return _embedding(indices, weight)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        return None, _embedding_backward(dy, ctx.saved_tensors[0], ctx.n_rows, ctx.padding), None


def embedding(indices: Tensor, weight: Tensor, padding_idx: int | None = None) -> Tensor:
    """`weight[indices]`. As in torch, row `padding_idx` is read like any other, but gets no gradient."""
    if weight.ndim != 2:
        raise ValueError(f"weight must be [rows, width], not {tuple(weight.shape)}")
    if indices.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"indices must be int32 or int64, not {indices.dtype}")
    n_rows, triton = weight.shape[0], use_triton(weight)
    if padding_idx is not None and not -n_rows <= padding_idx < n_rows:
        raise ValueError(f"padding_idx is {padding_idx}, but the table has {n_rows} rows")
    if not (triton and weight.is_cuda):  # where the kernel itself asserts it
        require(((indices >= 0) & (indices < n_rows)).all(), "an index is outside the embedding table")
    if triton:
        padding = -1 if padding_idx is None else padding_idx % n_rows
        return _Embedding.apply(indices.contiguous(), weight.contiguous(), padding)
    return embedding_reference(indices, weight, padding_idx)
