"""PolyNorm: a weighted sum of x³, x² and x, each divided by its root mean square."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from liger_models.kernels.runtime import cdiv, launch, operator, tiles, upcast, use_triton
from liger_models.kernels.runtime.language import jit, kernel, load, store, tl


def poly_norm_reference(x: Tensor, weight: Tensor, bias: Tensor | None = None, eps: float = 1e-6) -> Tensor:
    powers = [upcast(x) ** power for power in (3, 2, 1)]
    cube, square, linear = (u * torch.rsqrt(u.pow(2).mean(-1, keepdim=True) + eps) for u in powers)
    y = weight[0] * cube + weight[1] * square + weight[2] * linear
    return (y if bias is None else y + bias.reshape(())).to(x.dtype)


@jit
def _moments(first: tl.tensor, ratio: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Each row's sums of `first` times `ratio` to the powers 0, 1 and 2."""
    second = first * ratio
    return (
        tl.sum(first, 1, keep_dims=True),
        tl.sum(second, 1, keep_dims=True),
        tl.sum(second * ratio, 1, keep_dims=True),
    )


@jit
def _gains(weight_ptr: tl.tensor, r1: tl.tensor, r2: tl.tensor, r3: tl.tensor) -> tuple[tl.tensor, ...]:
    """The coefficients of x, x² and x³, given each power's reciprocal root mean square."""
    w3, w2, w1 = tl.load(weight_ptr), tl.load(weight_ptr + 1), tl.load(weight_ptr + 2)
    return w1.to(tl.float32) * r1, w2.to(tl.float32) * r2, w3.to(tl.float32) * r3


@kernel
def _forward(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    y_ptr: tl.tensor,
    rstd_ptr: tl.tensor,
    n_rows: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """The first block stays in registers. The rest of a longer row is read twice."""
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.arange(0, BLOCK)[None, :]
    at, mask = rows * WIDTH + columns, (rows < n_rows) & (columns < WIDTH)

    x = load(x_ptr + at, mask)
    bias = 0.0 if bias_ptr is None else tl.load(bias_ptr).to(tl.float32)
    s1, s2, s3 = _moments(x * x, x * x)
    for start in range(BLOCK, WIDTH, BLOCK):
        more = load(x_ptr + at + start, start + columns < WIDTH)
        a, b, c = _moments(more * more, more * more)
        s1, s2, s3 = s1 + a, s2 + b, s3 + c

    r1, r2, r3 = tl.rsqrt(s1 / WIDTH + eps), tl.rsqrt(s2 / WIDTH + eps), tl.rsqrt(s3 / WIDTH + eps)
    g1, g2, g3 = _gains(weight_ptr, r1, r2, r3)
    store(y_ptr + at, ((g3 * x + g2) * x + g1) * x + bias, mask)
    for start in range(BLOCK, WIDTH, BLOCK):
        more = load(x_ptr + at + start, start + columns < WIDTH)
        store(y_ptr + at + start, ((g3 * more + g2) * more + g1) * more + bias, start + columns < WIDTH)
    tl.store(rstd_ptr + 3 * rows, r1, mask=rows < n_rows)
    tl.store(rstd_ptr + 3 * rows + 1, r2, mask=rows < n_rows)
    tl.store(rstd_ptr + 3 * rows + 2, r3, mask=rows < n_rows)


@jit
def _input_grad(x: tl.tensor, dy: tl.tensor, gains: tl.tensor, corrections: tl.tensor) -> tl.tensor:
    """The gradient through the three powers, less that through their root mean squares."""
    direct = (3 * gains[2] * x + 2 * gains[1]) * x + gains[0]
    return dy * direct - x * ((3 * corrections[2] * (x * x) + 2 * corrections[1]) * (x * x) + corrections[0])


@kernel
def _backward(
    dy_ptr: tl.tensor,
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    rstd_ptr: tl.tensor,
    dx_ptr: tl.tensor,
    partial_ptr: tl.tensor,
    n_rows: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """`partial` is [4, rows]: each row's terms in the gradients of the three weights and the bias."""
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns, real = tl.arange(0, BLOCK)[None, :], rows < n_rows
    at, mask = rows * WIDTH + columns, real & (columns < WIDTH)

    x, dy = load(x_ptr + at, mask), load(dy_ptr + at, mask)
    rstd_ptr += 3 * rows
    r1, r2, r3 = load(rstd_ptr, real), load(rstd_ptr + 1, real), load(rstd_ptr + 2, real)
    gains = _gains(weight_ptr, r1, r2, r3)
    s0 = tl.sum(dy, 1, keep_dims=True)
    s1, s2, s3 = _moments(dy * x, x)
    for start in range(BLOCK, WIDTH, BLOCK):
        inside = start + columns < WIDTH
        more, dmore = load(x_ptr + at + start, inside), load(dy_ptr + at + start, inside)
        a, b, c = _moments(dmore * more, more)
        s0, s1, s2, s3 = s0 + tl.sum(dmore, 1, keep_dims=True), s1 + a, s2 + b, s3 + c
    s1, s2, s3 = s1 * r1, s2 * r2, s3 * r3

    if dx_ptr is not None:
        corrections = (gains[0] * s1 * r1 / WIDTH, gains[1] * s2 * r2 / WIDTH, gains[2] * s3 * r3 / WIDTH)
        store(dx_ptr + at, _input_grad(x, dy, gains, corrections), mask)
        for start in range(BLOCK, WIDTH, BLOCK):
            inside = start + columns < WIDTH
            more, dmore = load(x_ptr + at + start, inside), load(dy_ptr + at + start, inside)
            store(dx_ptr + at + start, _input_grad(more, dmore, gains, corrections), inside)
    if partial_ptr is not None:
        sums = (s3, s2, s1, s0)
        for index in tl.static_range(4):
            tl.store(partial_ptr + index * n_rows.to(tl.int64) + rows, sums[index], mask=real)


@operator
def _poly_norm(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> tuple[Tensor, Tensor]:
    width = x.shape[-1]
    n_rows = x.numel() // max(width, 1)
    y, rstd = torch.empty_like(x), x.new_empty(n_rows, 3, dtype=torch.float32)
    rows, block, warps = tiles.long_row_tile("poly_norm", width, x.device)
    launch(
        _forward, (cdiv(n_rows, rows),), x, x, weight, bias, y, rstd, n_rows, eps, width, rows, block, num_warps=warps
    )
    return y, rstd


@operator
def _poly_norm_backward(
    dy: Tensor, x: Tensor, weight: Tensor, rstd: Tensor, x_needed: bool, trained: bool
) -> tuple[Tensor | None, Tensor | None]:
    width, n_rows = x.shape[-1], rstd.shape[0]
    dx, partial = torch.empty_like(x) if x_needed else None, rstd.new_empty(4, n_rows) if trained else None
    rows, block, warps = tiles.long_row_tile("poly_norm_backward", width, x.device)
    launch(
        _backward,
        (cdiv(n_rows, rows),),
        x,
        dy.contiguous(),
        x,
        weight,
        rstd,
        dx,
        partial,
        n_rows,
        width,
        rows,
        block,
        num_warps=warps,
    )
    return dx, None if partial is None else partial.sum(1)


class _PolyNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> Tensor:
        y, rstd = _poly_norm(x, weight, bias, eps)
        ctx.save_for_backward(x, weight, rstd)
        ctx.bias_shape = None if bias is None else bias.shape
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, rstd = ctx.saved_tensors
        x_needed, weight_needed, bias_needed = ctx.needs_input_grad[:3]
        dx, sums = _poly_norm_backward(dy, x, weight, rstd, x_needed, weight_needed or bias_needed)
        dweight = sums[:3] if sums is not None and weight_needed else None
        dbias = sums[3].view(ctx.bias_shape) if sums is not None and bias_needed else None
        return dx, dweight, dbias, None


def poly_norm(x: Tensor, weight: Tensor, bias: Tensor | None = None, eps: float = 1e-6) -> Tensor:
    """`weight[0] * n(x³) + weight[1] * n(x²) + weight[2] * n(x) + bias`, with `n(u) = u / rms(u)` over each row."""
    if x.ndim == 0 or not x.is_floating_point():
        raise ValueError(f"x must be floating point and [..., width], not {x.dtype} and {tuple(x.shape)}")
    if weight.shape != (3,):
        raise ValueError(f"weight has shape {tuple(weight.shape)}; it must be (3,), for x³, x² and x")
    if bias is not None and bias.numel() != 1:
        raise ValueError(f"bias has shape {tuple(bias.shape)}; it must hold one number")
    if use_triton(x):
        return _PolyNorm.apply(x.contiguous(), weight.contiguous(), bias, float(eps))
    return poly_norm_reference(x, weight, bias, eps)
