"""Softmax over rows of any length. Its backward kernel also serves sparsemax."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from liger_models.kernels.runtime import cdiv, launch, operator, tiles, upcast, use_triton
from liger_models.kernels.runtime.language import jit, kernel, load, store, tl


def softmax_reference(x: Tensor, dim: int = -1) -> Tensor:
    absent = x == -torch.inf
    scores = upcast(x).masked_fill(absent.all(dim, keepdim=True), 0.0)
    return scores.softmax(dim).masked_fill(absent, 0.0).to(x.dtype)


@jit
def load_scores(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(pointers, mask=mask, other=float("-inf")).to(tl.float32)


@jit
def sub_max(x: tl.tensor, peak: tl.tensor) -> tl.tensor:
    """`x - peak`, which stays -inf where both are."""
    return x - tl.where(peak == float("-inf"), 0.0, peak)


@kernel
def _forward(
    x_ptr: tl.tensor,
    y_ptr: tl.tensor,
    n_rows: tl.tensor,
    n_vectors: tl.tensor,
    VECTOR: tl.constexpr,
    LONG: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """The first block stays in registers. The rest of a LONG row is read twice."""
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns, width = tl.arange(0, BLOCK)[None, :], n_vectors * VECTOR
    at, mask = rows * width + columns, (rows < n_rows) & (columns < width)

    x = load_scores(x_ptr + at, mask)
    peak = tl.max(x, 1, keep_dims=True)
    total = tl.sum(tl.exp(sub_max(x, peak)), 1, keep_dims=True)
    if LONG:
        for start in range(BLOCK, width, BLOCK):
            more = load_scores(x_ptr + at + start, start + columns < width)
            higher = tl.maximum(peak, tl.max(more, 1, keep_dims=True))
            total = total * tl.exp(sub_max(peak, higher)) + tl.sum(tl.exp(sub_max(more, higher)), 1, keep_dims=True)
            peak = higher

    scale = tl.where(total == 0, 0.0, 1 / total)
    store(y_ptr + at, tl.exp(sub_max(x, peak)) * scale, mask)
    if LONG:
        for start in range(BLOCK, width, BLOCK):
            inside = start + columns < width
            store(y_ptr + at + start, tl.exp(sub_max(load_scores(x_ptr + at + start, inside), peak)) * scale, inside)


@jit
def _weights(y_ptr: tl.tensor, dy_ptr: tl.tensor, mask: tl.tensor, SPARSE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Each entry's weight in the mean of `dy`, and `dy`, which may hold anything where the weight is 0."""
    y, dy = load(y_ptr, mask), load(dy_ptr, mask)
    return tl.where(y > 0, 1.0, y) if SPARSE else y, tl.where(y == 0, 0.0, dy)


@jit
def _sums(weight: tl.tensor, dy: tl.tensor, SPARSE: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Σ weight and Σ weight × dy, both without a weight that dominates its row; and that entry's `dy`, or 0."""
    if SPARSE:
        pivot = 0.0
    else:
        pivot = tl.sum(tl.where(weight > 0.75, dy, 0.0), 1, keep_dims=True)
        weight = tl.where(weight > 0.75, 0.0, weight)
    return tl.sum(weight, 1, keep_dims=True), tl.sum(weight * dy, 1, keep_dims=True), pivot


@kernel
def _backward(
    y_ptr: tl.tensor,
    dy_ptr: tl.tensor,
    dx_ptr: tl.tensor,
    SPARSE: tl.constexpr,
    n_rows: tl.tensor,
    n_vectors: tl.tensor,
    VECTOR: tl.constexpr,
    LONG: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """`weight * (dy - mean(dy))`, with a weighted mean. The weights are `y`, or for sparsemax 1 where `y` > 0.

    Softmax measures `dy` from the dominant entry's, whose gradient would otherwise cancel once its `y` rounds to 1.
    """
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns, width = tl.arange(0, BLOCK)[None, :], n_vectors * VECTOR
    at, mask = rows * width + columns, (rows < n_rows) & (columns < width)

    weight, dy = _weights(y_ptr + at, dy_ptr + at, mask, SPARSE)
    mass, moment, pivot = _sums(weight, dy, SPARSE)
    if LONG:
        for start in range(BLOCK, width, BLOCK):
            more, dmore = _weights(y_ptr + at + start, dy_ptr + at + start, start + columns < width, SPARSE)
            a, b, c = _sums(more, dmore, SPARSE)
            mass, moment, pivot = mass + a, moment + b, pivot + c

    mean = moment / tl.maximum(mass, 1.0) if SPARSE else moment - pivot * mass
    store(dx_ptr + at, weight * (dy - pivot - mean), mask)
    if LONG:
        for start in range(BLOCK, width, BLOCK):
            inside = start + columns < width
            more, dmore = _weights(y_ptr + at + start, dy_ptr + at + start, inside, SPARSE)
            store(dx_ptr + at + start, more * (dmore - pivot - mean), inside)


def launch_over_rows(function: Any, tile: str, x: Tensor, *args: Any) -> None:
    """The width is not a compile-time constant, because that of attention scores changes with every batch."""
    width = x.shape[-1]
    n_rows, vector = x.numel() // max(width, 1), 8 if width % 8 == 0 else 1
    rows, block, warps = tiles.long_row_tile(tile, width, x.device)
    launch(
        function,
        (cdiv(n_rows, rows),),
        x,
        x,
        *args,
        n_rows,
        width // vector,
        vector,
        width > block,
        rows,
        block,
        num_warps=warps,
    )


@operator
def _softmax(x: Tensor) -> Tensor:
    y = torch.empty_like(x)
    launch_over_rows(_forward, "softmax", x, y)
    return y


@operator
def _softmax_backward(y: Tensor, dy: Tensor, sparse: bool) -> Tensor:
    dx = torch.empty_like(y)
    launch_over_rows(_backward, "softmax_backward", y, dy.contiguous(), dx, sparse)
    return dx


class _Softmax(torch.autograd.Function):
    """Softmax, or with `sparse` sparsemax, whose `forward` operator is given."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, forward: Callable[[Tensor], Tensor], sparse: bool) -> Tensor:
        y = forward(x)
        ctx.save_for_backward(y)
        ctx.sparse = sparse
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None, None]:
        return _softmax_backward(ctx.saved_tensors[0], dy, ctx.sparse), None, None


def along_axis(forward: Callable[[Tensor], Tensor], x: Tensor, dim: int, *, sparse: bool) -> Tensor:
    """Runs the `forward` operator of softmax or sparsemax along `dim`, with its gradient."""
    if x.ndim and dim in (-1, x.ndim - 1):
        return _Softmax.apply(x.contiguous(), forward, sparse)
    rows = torch.atleast_1d(x).transpose(dim, -1).contiguous()
    return _Softmax.apply(rows, forward, sparse).transpose(dim, -1).contiguous().view(x.shape)


def softmax(x: Tensor, dim: int = -1, *, dtype: torch.dtype | None = None) -> Tensor:
    """As `torch.softmax`, except that a row of nothing but -inf gives zeros and not NaN."""
    x = x if dtype is None else x.to(dtype)
    if not x.is_floating_point():
        raise TypeError(f"x must be floating point, not {x.dtype}")
    return along_axis(_softmax, x, dim, sparse=False) if use_triton(x) else softmax_reference(x, dim)
