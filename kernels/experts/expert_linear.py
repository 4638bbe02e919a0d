"""A linear map by expert, with the moves between tokens and rows sorted by expert on either side of it."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from liger_models.kernels.experts.grouped_matmul import grouped_matmul, grouped_matmul_reference, grouped_outer
from liger_models.kernels.experts.routing import Schedule
from liger_models.kernels.matmul.dequantize import dequantize
from liger_models.kernels.runtime import autocast, cdiv, launch, next_power_of_2, operator, tiles, upcast, use_triton
from liger_models.kernels.runtime.language import kernel, load, store, tl


def _matrices(weight: Tensor, scales: Tensor | None, dtype: torch.dtype) -> Tensor:
    return weight if scales is None else dequantize(weight, scales, dtype).mT


def move_rows_reference(x: Tensor, plan: Schedule, to_tokens: bool) -> Tensor:
    return upcast(x[plan.row]).sum(1).to(x.dtype) if to_tokens else x[plan.choice // plan.row.shape[1]]


def expert_linear_reference(x: Tensor, weight: Tensor, plan: Schedule, from_tokens: bool, to_tokens: bool) -> Tensor:
    rows = move_rows_reference(x, plan, False) if from_tokens else x
    if torch.compiler.is_compiling():  # reading the runs' ends would break the graph
        out = (rows[:, None] @ weight[plan.expert.long()])[:, 0]
    else:
        out = grouped_matmul_reference(rows, weight, plan.ends)
    return move_rows_reference(out, plan, True) if to_tokens else out


@kernel
def _move(
    tokens_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    index_ptr: tl.tensor,
    n_tokens: tl.tensor,
    SUM: tl.constexpr,
    K: tl.constexpr,
    WIDTH: tl.constexpr,
    TOKENS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Copies each token to its K rows or, with SUM, adds them up. A token's rows are its own: no atomics."""
    tokens = tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)[:, None]
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    mask = (tokens < n_tokens) & (columns < WIDTH)
    x = tl.zeros((TOKENS, BLOCK), tl.float32) if SUM else load(tokens_ptr + tokens * WIDTH + columns, mask)
    for rank in tl.static_range(K):
        at = tl.load(index_ptr + tokens * K + rank, mask=tokens < n_tokens, other=0) * WIDTH + columns
        if SUM:
            x += load(rows_ptr + at, mask)
        else:
            store(rows_ptr + at, x, mask)
    if SUM:
        store(tokens_ptr + tokens * WIDTH + columns, x, mask)


@operator
def _move_rows(x: Tensor, row: Tensor, to_tokens: bool) -> Tensor:
    (n_tokens, k), width = row.shape, x.shape[1]
    out = x.new_empty(n_tokens if to_tokens else n_tokens * k, width)
    per_tile, block, warps = tiles.row_tile("move_rows", min(next_power_of_2(width), 1024), x.device)
    tokens, rows = (out, x) if to_tokens else (x, out)
    launch(
        _move,
        (cdiv(n_tokens, per_tile), cdiv(width, block)),
        x,
        tokens,
        rows,
        row,
        n_tokens,
        to_tokens,
        k,
        width,
        per_tile,
        block,
        num_warps=warps,
    )
    return out


class _MoveRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, row: Tensor, to_tokens: bool) -> Tensor:
        ctx.row, ctx.to_tokens = row, to_tokens  # not a saved tensor, so that recomputing a layer stops short of this
        return _move_rows(x, row, to_tokens)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        return _move_rows(dy.contiguous(), ctx.row, not ctx.to_tokens), None, None


def move_rows(x: Tensor, plan: Schedule, *, to_tokens: bool) -> Tensor:
    """Copies each token of `x` to its rows in `plan` or, with `to_tokens`, adds up each token's rows."""
    if use_triton(x):
        return _MoveRows.apply(x.contiguous(), plan.row, to_tokens)
    return move_rows_reference(x, plan, to_tokens)


class _ExpertLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        scales: Tensor | None,
        row: Tensor,
        ends: Tensor,
        from_tokens: bool,
        to_tokens: bool,
    ) -> Tensor:
        ctx.save_for_backward(x if weight.requires_grad else None, weight, scales, row, ends)  # one copy of a token
        ctx.from_tokens, ctx.to_tokens = from_tokens, to_tokens
        ctx.transposed = weight.stride(2) != 1
        out = grouped_matmul(_move_rows(x, row, False) if from_tokens else x, weight, ends, scales)
        return _move_rows(out, row, True) if to_tokens else out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, scales, row, ends = ctx.saved_tensors
        dy = _move_rows(dy.contiguous(), row, False) if ctx.to_tokens else dy.contiguous()
        dx = dweight = None
        if ctx.needs_input_grad[1]:  # laid out as the parameter is, so that autograd takes it without a copy
            x = _move_rows(x, row, False) if ctx.from_tokens else x
            dweight = grouped_outer(dy, x, ends).mT if ctx.transposed else grouped_outer(x, dy, ends)
        if ctx.needs_input_grad[0]:
            dx = grouped_matmul(dy, _matrices(weight, scales, dy.dtype).mT, ends)
            dx = _move_rows(dx, row, True) if ctx.from_tokens else dx
        return dx, dweight, None, None, None, None, None


def expert_linear(
    x: Tensor,
    weight: Tensor,
    plan: Schedule,
    *,
    scales: Tensor | None = None,
    from_tokens: bool = False,
    to_tokens: bool = False,
) -> Tensor:
    """Each row of `x` times its expert's `weight` [experts, in, out].

    With `from_tokens`, `x` has a row for each token; with `to_tokens`, the result has, summed over the token's experts.
    With `scales`, `weight` holds the four-bit codes of [experts, out, in].
    """
    x, weight = autocast(x), autocast(weight)
    if use_triton(x):
        return _ExpertLinear.apply(x.contiguous(), weight, scales, plan.row, plan.ends, from_tokens, to_tokens)
    return expert_linear_reference(x, _matrices(weight, scales, x.dtype), plan, from_tokens, to_tokens)
