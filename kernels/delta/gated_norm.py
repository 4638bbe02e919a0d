"""RMSNorm of each head, times SiLU of a gate."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from liger_models.kernels.layers.column_sums import column_sums
from liger_models.kernels.layers.rms_norm import check_shapes, rms_norm_reference
from liger_models.kernels.runtime import cdiv, labels, launch, operator, overlapping, tiles, upcast, use_triton
from liger_models.kernels.runtime.language import kernel, load, sigmoid, store, tl, wait_for_inputs


def gated_rms_norm_reference(x: Tensor, gate: Tensor, weight: Tensor, eps: float = 1e-6) -> Tensor:
    return (rms_norm_reference(upcast(x), weight, eps, casting="gemma") * F.silu(upcast(gate))).to(x.dtype)


@kernel
def _forward(
    x_ptr: tl.tensor,
    gate_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    y_ptr: tl.tensor,
    n_rows: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    rows, columns = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, BLOCK)[None, :]
    at, mask = rows * WIDTH + columns, (rows < n_rows) & (columns < WIDTH)
    wait_for_inputs(OVERLAP)
    x, gate, weight = load(x_ptr + at, mask), load(gate_ptr + at, mask), load(weight_ptr + columns, columns < WIDTH)
    normed = x * tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / WIDTH + eps)
    store(y_ptr + at, normed * weight * (gate * sigmoid(gate)), mask)


@kernel
def _backward(
    dy_ptr: tl.tensor,
    x_ptr: tl.tensor,
    gate_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    dx_ptr: tl.tensor,
    dgate_ptr: tl.tensor,
    partial_ptr: tl.tensor,
    n_rows: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Each program loops over tiles, and writes its part of the weight's gradient to `partial`."""
    program, columns = tl.program_id(0), tl.arange(0, BLOCK)[None, :]
    weight, dweight = load(weight_ptr + columns, columns < WIDTH), tl.zeros((ROWS, BLOCK), tl.float32)
    for first in tl.range(program * ROWS, n_rows, tl.num_programs(0) * ROWS, num_stages=STAGES):
        rows = first + tl.arange(0, ROWS)[:, None].to(tl.int64)
        at, mask = rows * WIDTH + columns, (rows < n_rows) & (columns < WIDTH)
        x, gate, dy = load(x_ptr + at, mask), load(gate_ptr + at, mask), load(dy_ptr + at, mask)
        rstd = tl.where(rows < n_rows, tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / WIDTH + eps), 0.0)
        normed, opened = x * rstd, sigmoid(gate)
        store(dgate_ptr + at, dy * normed * weight * opened * (1.0 + gate * (1.0 - opened)), mask)
        dy *= gate * opened
        dweight += dy * normed
        dy *= weight
        store(dx_ptr + at, (dy - normed * (tl.sum(dy * normed, 1, keep_dims=True) / WIDTH)) * rstd, mask)
    if partial_ptr is not None:
        tl.store(partial_ptr + program * WIDTH + columns, tl.sum(dweight, 0, keep_dims=True), mask=columns < WIDTH)


@operator
def _gated_norm(x: Tensor, gate: Tensor, weight: Tensor, eps: float) -> Tensor:
    y, width = torch.empty_like(x), len(weight)
    n_rows, (rows, block, warps) = x.numel() // width, tiles.row_tile("gated_norm", width, x.device)
    arguments = x, gate, weight, y, n_rows, eps, width, rows, block
    launch(_forward, (cdiv(n_rows, rows),), x, *arguments, num_warps=warps, **overlapping(x))
    return y


@operator
def _gated_norm_backward(
    dy: Tensor, x: Tensor, gate: Tensor, weight: Tensor, eps: float, trained: bool
) -> tuple[Tensor, Tensor, Tensor | None]:
    dx, dgate, width = torch.empty_like(x), torch.empty_like(gate), len(weight)
    tile, (rows, block, warps) = (
        tiles.ROW_TILES["gated_norm_backward"],
        tiles.row_tile("gated_norm_backward", width, x.device),
    )
    programs, stages = tiles.platform(x.device).processors * tile.waves, tile.stages if block <= tile.elements else 1
    partial = x.new_empty(programs, width, dtype=torch.float32) if trained else None
    arguments = dy, x, gate, weight, dx, dgate, partial, x.numel() // width, eps, width, rows, block, stages
    launch(_backward, (programs,), x, *arguments, num_warps=warps)
    return dx, dgate, None if partial is None else column_sums(partial, weight.dtype)


class _GatedNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gate: Tensor, weight: Tensor, eps: float) -> Tensor:
        ctx.save_for_backward(x, gate, weight)
        ctx.eps = eps
        return _gated_norm(x, gate, weight, eps)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, gate, weight = ctx.saved_tensors
        return *_gated_norm_backward(dy.contiguous(), x, gate, weight, ctx.eps, ctx.needs_input_grad[2]), None


def gated_rms_norm(x: Tensor, gate: Tensor, weight: Tensor, eps: float = 1e-6) -> Tensor:
    """`x / rms(x) * weight * silu(gate)` over the last axis, rounded once to `x`'s dtype."""
    check_shapes(x, None, weight)
    if gate.shape != x.shape:
        raise ValueError(f"gate has shape {tuple(gate.shape)}, but x has shape {tuple(x.shape)}")
    if not use_triton(x):
        return gated_rms_norm_reference(x, gate, weight, eps)
    arguments = x.contiguous(), gate.contiguous(), weight.contiguous(), float(eps)
    y = _GatedNorm.apply(*arguments)
    if labels.recomputes("norm"):
        labels.label([y], _gated_norm, *arguments)
    return y
