"""Dynamic tanh, a replacement for a norm: `gamma * tanh(alpha * x) + beta`. Without `alpha`, it is LayerScale."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from liger_models.kernels.layers.column_sums import column_sums
from liger_models.kernels.runtime import cdiv, launch, operator, tiles, upcast, use_triton
from liger_models.kernels.runtime.language import jit, kernel, load, sigmoid, store, tl

COLUMNS = 256  # in a tile. The more rows share them, the less the parameters and their partial gradients cost.


def dyt_reference(x: Tensor, alpha: Tensor, gamma: Tensor, beta: Tensor | None = None) -> Tensor:
    alpha, infinite = alpha.reshape(()), x.isinf()  # an infinite entry would make alpha's gradient inf × 0
    scaled = torch.where(infinite, x * alpha.detach(), upcast(x).masked_fill(infinite, 0.0) * alpha)
    y = gamma * scaled.tanh()
    return (y if beta is None else y + beta).to(x.dtype)


@jit
def _tanh(z: tl.tensor) -> tl.tensor:
    """Near 0 the form with a sigmoid cancels, and the series takes over. NaN goes that way too, and stays NaN."""
    square = z * z
    series = z + z * square * (-1 / 3 + square * (2 / 15 - square * (17 / 315)))
    return tl.where(square > 0.04, 2 * sigmoid(2 * z) - 1, series)


@kernel
def _forward(
    x_ptr: tl.tensor,
    alpha_ptr: tl.tensor,
    gamma_ptr: tl.tensor,
    beta_ptr: tl.tensor,
    y_ptr: tl.tensor,
    n_rows: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    program, across = tl.program_id(0), tl.cdiv(WIDTH, BLOCK)
    rows = (program // across).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = program % across * BLOCK + tl.arange(0, BLOCK)[None, :]
    at, mask = rows * WIDTH + columns, (rows < n_rows) & (columns < WIDTH)
    y = load(x_ptr + at, mask)
    if alpha_ptr is not None:
        y = _tanh(y * tl.load(alpha_ptr).to(tl.float32))
    columns = tl.broadcast_to(columns, (ROWS, BLOCK))  # in the tile's shape, so that they share its layout
    y *= load(gamma_ptr + columns, columns < WIDTH)
    if beta_ptr is not None:
        y += load(beta_ptr + columns, columns < WIDTH)
    store(y_ptr + at, y, mask)


@kernel
def _backward(
    dy_ptr: tl.tensor,
    x_ptr: tl.tensor,
    alpha_ptr: tl.tensor,
    gamma_ptr: tl.tensor,
    dx_ptr: tl.tensor,
    partial_ptr: tl.tensor,
    n_rows: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Each program loops down a strip of columns, and writes partial sums of the parameters' gradients to `partial`."""
    program, columns = tl.program_id(1), tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[None, :]
    spread = tl.broadcast_to(columns, (ROWS, BLOCK))
    alpha = 1.0 if alpha_ptr is None else tl.load(alpha_ptr).to(tl.float32)
    gamma = load(gamma_ptr + spread, spread < WIDTH)
    dalpha = tl.zeros((ROWS, BLOCK), tl.float32)
    dgamma, dbeta = dalpha, dalpha

    for first in tl.range(program * ROWS, n_rows, tl.num_programs(1) * ROWS, num_stages=STAGES):
        rows = first + tl.arange(0, ROWS)[:, None].to(tl.int64)
        at, mask = rows * WIDTH + columns, (rows < n_rows) & (columns < WIDTH)
        x, dy = load(x_ptr + at, mask), load(dy_ptr + at, mask)
        value, dscaled = x, dy * gamma
        if alpha_ptr is not None:
            value = _tanh(x * alpha)
            dscaled *= 1 - value * value
        if dx_ptr is not None:
            store(dx_ptr + at, dscaled * alpha, mask)
        dalpha += tl.where(dscaled == 0, 0.0, x) * dscaled
        dgamma += dy * value
        dbeta += dy

    if partial_ptr is not None:
        sums = (dalpha, dgamma, dbeta)
        for index in tl.static_range(3):
            at_sum = (program * 3 + index) * WIDTH + columns
            tl.store(partial_ptr + at_sum, tl.sum(sums[index], 0, keep_dims=True), mask=columns < WIDTH)


@operator
def _dyt(x: Tensor, alpha: Tensor | None, gamma: Tensor, beta: Tensor | None) -> Tensor:
    y, width = torch.empty_like(x), x.shape[-1]
    n_rows = x.numel() // max(width, 1)
    rows, block, warps = tiles.row_tile("dyt", min(width, COLUMNS), x.device)
    grid = (cdiv(n_rows, rows) * cdiv(width, block),)
    launch(_forward, grid, x, x, alpha, gamma, beta, y, n_rows, width, rows, block, num_warps=warps)
    return y


@operator
def _dyt_backward(
    dy: Tensor, x: Tensor, alpha: Tensor | None, gamma: Tensor, x_needed: bool, trained: bool
) -> tuple[Tensor | None, Tensor | None]:
    width, tile = x.shape[-1], tiles.ROW_TILES["dyt_backward"]
    rows, block, warps = tiles.row_tile("dyt_backward", min(width, COLUMNS), x.device)
    strips = cdiv(width, block)
    programs = max(1, tiles.platform(x.device).processors * tile.waves // max(strips, 1))
    dx = torch.empty_like(x) if x_needed else None
    partial = x.new_empty(programs, 3, width, dtype=torch.float32) if trained else None
    launch(
        _backward,
        (strips, programs),
        x,
        dy.contiguous(),
        x,
        alpha,
        gamma,
        dx,
        partial,
        x.numel() // max(width, 1),
        width,
        rows,
        block,
        tile.stages if x.element_size() == 2 else 1,
        num_warps=warps,
    )
    return dx, None if partial is None else column_sums(partial, torch.float32)


class _DyT(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, alpha: Tensor | None, gamma: Tensor, beta: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, alpha, gamma)
        return _dyt(x, alpha, gamma, beta)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, alpha, gamma = ctx.saved_tensors
        x_needed, alpha_needed, gamma_needed, beta_needed = ctx.needs_input_grad
        dx, sums = _dyt_backward(dy, x, alpha, gamma, x_needed, alpha_needed or gamma_needed or beta_needed)
        if sums is None:
            return dx, None, None, None
        dalpha = sums[0].sum().view(alpha.shape) if alpha_needed else None
        return dx, dalpha, sums[1] if gamma_needed else None, sums[2] if beta_needed else None


def dyt(x: Tensor, alpha: Tensor, gamma: Tensor, beta: Tensor | None = None) -> Tensor:
    """`gamma * tanh(alpha * x) + beta`, in `x`'s dtype. `alpha` is one number; the others span the last axis."""
    if x.ndim == 0 or not x.is_floating_point():
        raise ValueError(f"x must be floating point and [..., width], not {x.dtype} and {tuple(x.shape)}")
    if alpha.numel() != 1:
        raise ValueError(f"alpha has shape {tuple(alpha.shape)}; it must hold one number")
    for name, vector in (("gamma", gamma), ("beta", beta)):
        if vector is not None and vector.shape != x.shape[-1:]:
            raise ValueError(f"{name} has shape {tuple(vector.shape)}, but x has shape {tuple(x.shape)}")
    if use_triton(x):
        return _DyT.apply(x.contiguous(), alpha, gamma.contiguous(), None if beta is None else beta.contiguous())
    return dyt_reference(x, alpha, gamma, beta)


def layer_scale(x: Tensor, gamma: Tensor) -> Tensor:
    """`gamma * x` over the last axis. torch takes three slow passes for it in backward, and this one."""
    if gamma.requires_grad and gamma.dtype == x.dtype and use_triton(x):  # a frozen one need not save `x`
        return _DyT.apply(x.contiguous(), None, gamma.contiguous(), None)
    return gamma * x
