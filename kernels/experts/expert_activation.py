"""The gated activation between an expert's two products, times the router's weight.

Weighting here, and not after the down projection, lets backward find the weight's gradient from these narrow rows, so
the experts' outputs are never kept.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from liger_models.kernels.experts.routing import Schedule
from liger_models.kernels.layers.activation import activate_reference, value_and_slope
from liger_models.kernels.runtime import cdiv, launch, next_power_of_2, operator, tiles, upcast, use_triton
from liger_models.kernels.runtime.language import jit, kernel, load, store, tl


def expert_activation_reference(
    hidden: Tensor,
    weights: Tensor,
    plan: Schedule,
    bias: Tensor | None = None,
    limit: float | None = None,
    activation: str = "silu",
) -> Tensor:
    wide = upcast(hidden) if bias is None else upcast(hidden) + bias[plan.expert.long()]
    if limit is None:
        gate, up = wide.chunk(2, dim=1)
        out = activate_reference(gate, up, activation)
    else:
        gate, up = wide[:, 0::2].clamp(max=limit), wide[:, 1::2].clamp(-limit, limit)
        out = gate * torch.sigmoid(1.702 * gate) * (up + 1)
    return (out * weights.flatten()[plan.choice, None]).to(hidden.dtype)


@jit
def _load_pair(
    row_ptr: tl.tensor,
    real: tl.tensor,
    start: tl.tensor,
    INTERLEAVED: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    if INTERLEAVED:
        columns = 2 * start + tl.arange(0, 2 * BLOCK)[None, :]
        gate, up = load(row_ptr + columns, real & (columns < 2 * WIDTH)).reshape(real.shape[0], BLOCK, 2).split()
    else:
        columns = start + tl.arange(0, BLOCK)[None, :]
        mask = real & (columns < WIDTH)
        gate, up = load(row_ptr + columns, mask), load(row_ptr + WIDTH + columns, mask)
    return gate, up


@jit
def factors_and_slopes(gate: tl.tensor, up: tl.tensor, LIMIT: tl.constexpr, ACTIVATION: tl.constexpr) -> tl.tuple:
    """The output's two factors, the first one's slope in `gate`, and the output's in `up`."""
    if LIMIT is None:
        value, gate_slope = value_and_slope(gate, ACTIVATION)
        up_slope = value
    else:
        value, gate_slope = value_and_slope(1.702 * tl.minimum(gate, LIMIT, tl.PropagateNan.ALL), "silu")
        value *= 1 / 1.702
        gate_slope, up_slope = tl.where(gate <= LIMIT, gate_slope, 0.0), tl.where(tl.abs(up) <= LIMIT, value, 0.0)
        up = tl.clamp(up, -LIMIT, LIMIT, tl.PropagateNan.ALL) + 1
    return value, up, gate_slope, up_slope


@kernel
def _gate_rows(
    hidden_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    choice_ptr: tl.tensor,
    expert_ptr: tl.tensor,
    out_ptr: tl.tensor,
    dy_ptr: tl.tensor,
    dweights_ptr: tl.tensor,
    n_rows: tl.tensor,
    LIMIT: tl.constexpr,
    ACTIVATION: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Writes the output or, given `dy`, the gradient of `hidden` and a partial sum of the weights' gradient."""
    blocks: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    block = tl.program_id(0) % blocks
    rows = (tl.program_id(0) // blocks).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    real, start = rows < n_rows, block * BLOCK
    columns = start + tl.arange(0, BLOCK)[None, :]
    mask = real & (columns < WIDTH)
    choice = tl.load(choice_ptr + rows, mask=real, other=0)
    weight = load(weights_ptr + choice, real)

    gate, up = _load_pair(hidden_ptr + rows * (2 * WIDTH), real, start, LIMIT is not None, WIDTH, BLOCK)
    if bias_ptr is not None:
        expert = tl.load(expert_ptr + rows, mask=real, other=0).to(tl.int32)
        gate_bias, up_bias = _load_pair(bias_ptr + expert * (2 * WIDTH), real, start, LIMIT is not None, WIDTH, BLOCK)
        gate, up = gate + gate_bias, up + up_bias
    value, up, gate_slope, up_slope = factors_and_slopes(gate, up, LIMIT, ACTIVATION)

    if dy_ptr is None:
        store(out_ptr + rows * WIDTH + columns, value * up * weight, mask)
    else:
        dy = load(dy_ptr + rows * WIDTH + columns, mask)
        tl.store(dweights_ptr + choice * blocks + block, tl.sum(dy * value * up, 1, keep_dims=True), mask=real)
        dgate, dup = dy * weight * up * gate_slope, dy * weight * up_slope
        out_ptr += rows * (2 * WIDTH)
        if LIMIT is None:
            store(out_ptr + columns, dgate, mask)
            store(out_ptr + WIDTH + columns, dup, mask)
        else:
            pairs = 2 * start + tl.arange(0, 2 * BLOCK)[None, :]
            store(out_ptr + pairs, tl.interleave(dgate, dup), real & (pairs < 2 * WIDTH))


@operator
def _expert_activation(
    hidden: Tensor,
    weights: Tensor,
    bias: Tensor | None,
    choice: Tensor,
    expert: Tensor,
    limit: float | None,
    activation: str,
    dy: Tensor | None,
) -> tuple[Tensor, Tensor | None]:
    """The output or, given `dy`, the gradients of `hidden` and `weights`."""
    n_rows, width = hidden.shape[0], hidden.shape[1] // 2
    rows, block, warps = tiles.row_tile("expert_activation", min(next_power_of_2(width), 256), hidden.device)
    blocks = cdiv(width, block)
    out = hidden.new_empty(n_rows, width if dy is None else 2 * width)
    partial = None if dy is None else hidden.new_empty(*weights.shape, blocks, dtype=torch.float32)
    launch(
        _gate_rows,
        (cdiv(n_rows, rows) * blocks,),
        hidden,
        hidden,
        weights,
        bias,
        choice,
        expert,
        out,
        dy,
        partial,
        n_rows,
        limit,
        activation,
        width,
        rows,
        block,
        num_warps=warps,
    )
    return out, None if partial is None else partial.sum(-1)


class _ExpertActivation(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weights: Tensor,
        bias: Tensor | None,
        choice: Tensor,
        expert: Tensor,
        limit: float | None,
        activation: str,
    ) -> Tensor:
        ctx.save_for_backward(hidden, weights, bias, choice, expert)
        ctx.limit, ctx.activation = limit, activation
        return _expert_activation(hidden, weights, bias, choice, expert, limit, activation, None)[0]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weights, bias, choice, expert = ctx.saved_tensors
        dhidden, dweights = _expert_activation(
            hidden, weights, bias, choice, expert, ctx.limit, ctx.activation, dy.contiguous()
        )
        dbias = None
        if ctx.needs_input_grad[2]:  # a sum over each expert's rows, as a product with a 0/1 matrix
            dbias = (torch.arange(bias.shape[0], device=bias.device)[:, None] == expert).to(dhidden.dtype) @ dhidden
        return dhidden, dweights, dbias, None, None, None, None


def expert_activation(
    hidden: Tensor,
    weights: Tensor,
    plan: Schedule,
    *,
    bias: Tensor | None = None,
    limit: float | None = None,
    activation: str = "silu",
) -> Tensor:
    """`hidden` [rows, 2 × width] plus its expert's `bias`, gated, times the row's entry in `weights` [tokens, k].

    Without `limit` the gate is the first half, under `activation`. With one it is GPT-OSS's: the gate is the even
    columns and is capped at `limit`, `up` is clamped to ±`limit`, and the result is gate·σ(1.702·gate)·(up + 1).
    """
    if not use_triton(hidden):
        return expert_activation_reference(hidden, weights, plan, bias, limit, activation)
    bias, limit = None if bias is None else bias.contiguous(), None if limit is None else float(limit)
    return _ExpertActivation.apply(
        hidden.contiguous(), weights.contiguous(), bias, plan.choice, plan.expert, limit, activation
    )
