"""Experts with their products in FP8, rounded as a projection's are. All experts share each scale.

A token is rounded once, before it is copied to its experts' rows, and backward keeps only those codes.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from liger_models.kernels.experts.expert_activation import expert_activation_reference
from liger_models.kernels.experts.expert_linear import _matrices, _move_rows, expert_linear_reference
from liger_models.kernels.experts.fp8_expert_activation import ExpertGating, gated_codes, gated_gradients
from liger_models.kernels.experts.fp8_grouped_matmul import (
    RunTiles,
    arrange,
    cut_runs,
    grouped_matmul_fp8,
    grouped_outer_fp8,
)
from liger_models.kernels.experts.routing import Schedule
from liger_models.kernels.matmul import fp8_frozen
from liger_models.kernels.matmul.fp8_projection import ScaleCache
from liger_models.kernels.matmul.fp8_quantize import E4M3, E5M2, Quantized, quantize, rounded_operand, rounding_gradient
from liger_models.kernels.runtime import autocast, use_triton


class Stack(NamedTuple):
    """The experts' matrices, as `expert_linear` takes them or held in FP8. Their sides are multiples of 16."""

    weight: Tensor
    scales: Tensor | None
    cache: ScaleCache


def expert_linear_fp8_reference(
    x: Tensor, weight: Tensor, scales: Tensor | None, plan: Schedule, from_tokens: bool, to_tokens: bool
) -> Tensor:
    held = fp8_frozen.is_held_in_fp8(weight)
    with torch.autocast(x.device.type, enabled=False):
        weight = (
            fp8_frozen.from_codes(weight, scales, torch.float32).mT
            if held
            else rounded_operand(_matrices(weight, scales, x.dtype))
        )
        out = expert_linear_reference(rounded_operand(x), weight, plan, from_tokens, to_tokens)
        return rounding_gradient(out).to(x.dtype)


def _round_weight(
    weight: Tensor, scales: Tensor | None, dtype: torch.dtype, guess: Tensor, *, forward: bool, backward: bool
) -> Quantized:
    """Codes [experts, out, in] for `forward` and, transposed, [experts, in, out] for `backward`."""
    if fp8_frozen.is_held_in_fp8(weight):
        if forward:
            return Quantized(weight, None, fp8_frozen.scale_of(scales))
        stored, flips, w = weight, False, fp8_frozen.transposed([weight], [scales])
    else:
        matrices = _matrices(weight, scales, dtype)
        flips = matrices.stride(2) == 1
        stored = (matrices if flips else matrices.mT).contiguous()
        same, other = (backward, forward) if flips else (forward, backward)
        w = quantize([stored.flatten(0, 1)], E4M3, guess, exact=not forward, codes=same, transposed=other, stacked=True)
    codes = None if w.codes is None else w.codes.view(stored.shape)
    transposed = None if w.transposed is None else w.transposed.unflatten(1, stored.shape[:2]).transpose(0, 1)
    return Quantized(transposed, codes, w.scale) if flips else Quantized(codes, transposed, w.scale)


def _product(
    rows: Tensor, scale: Tensor, stack: Stack, runs: RunTiles, dtype: torch.dtype, keep_codes: bool = False
) -> tuple[Tensor, tuple[Tensor | None, ...]]:
    """The rows' codes times their matrices, and what `_rows_gradient` needs saved."""
    weight, scales, cache = stack
    w = _round_weight(weight, scales, dtype, cache.on(rows.device)[1], forward=True, backward=keep_codes)
    return grouped_matmul_fp8(rows, w.codes, scale * w.scale, runs, dtype), (weight, scales, w.transposed, w.scale)


def _rows_gradient(dy: Tensor, scale: Tensor, saved: Any, runs: RunTiles, dtype: torch.dtype) -> Tensor:
    weight, scales, codes, weight_scale = saved
    if codes is None:
        codes = _round_weight(weight, scales, dtype, weight_scale, forward=False, backward=True).transposed
    return grouped_matmul_fp8(dy, codes, scale * weight_scale, runs, dtype)


def _weight_gradient(x: Any, dy: Any, scale: Tensor, weight: Tensor, runs: RunTiles, dtype: torch.dtype) -> Tensor:
    """From transposed codes. It is laid out as the parameter is, so that autograd takes it without a copy."""
    if weight.stride(2) == 1:
        return grouped_outer_fp8(x, dy, scale, runs, dtype)
    return grouped_outer_fp8(dy, x, scale, runs, dtype).mT


class _ExpertLinearFp8(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, stack: Stack, plan: Schedule, from_tokens: bool, to_tokens: bool
    ) -> Tensor:
        input_guess, _, ctx.guess = stack.cache.on(x.device)
        runs, (codes, _, scale) = cut_runs(plan.ends, len(plan.choice)), quantize([x], E4M3, input_guess)
        rows, _ = arrange(codes, runs, plan.choice if from_tokens else None, plan.row.shape[1], rows=True)
        out, saved = _product(rows, scale, stack, runs, x.dtype)
        del rows
        ctx.save_for_backward(codes if weight.requires_grad else None, scale, plan.choice, plan.row, *runs, *saved)
        ctx.from_tokens, ctx.to_tokens = from_tokens, to_tokens
        return _move_rows(out, plan.row, True) if to_tokens else out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, x_scale, choice, row, table, firsts, *saved = ctx.saved_tensors
        runs, k, (needs_dx, needs_dweight) = RunTiles(table, firsts), row.shape[1], ctx.needs_input_grad[:2]
        (rows, _, scale), dx, dweight = quantize([dy.contiguous()], E5M2, ctx.guess), None, None
        rows, dy_codes = arrange(
            rows, runs, choice if ctx.to_tokens else None, k, rows=needs_dx, transposed=needs_dweight
        )
        if needs_dx:
            dx = _rows_gradient(rows, scale, saved, runs, dy.dtype)
            del rows
            dx = _move_rows(dx, row, True) if ctx.from_tokens else dx
        if needs_dweight:
            _, x_codes = arrange(x, runs, choice if ctx.from_tokens else None, k, transposed=True)
            dweight = _weight_gradient(x_codes, dy_codes, scale * x_scale, saved[0], runs, dy.dtype)
        return dx, dweight, None, None, None, None


class _ExpertsFp8(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, up_weight: Tensor, down_weight: Tensor, weights: Tensor, bias: Tensor | None, *options: Any
    ) -> Tensor:
        gate_up, down, plan, keep_codes, *ctx.gating = options
        (x_guess, _, ctx.hidden_guess), (value_guess, _, ctx.guess) = (s.cache.on(x.device) for s in (gate_up, down))
        runs, (codes, _, x_scale) = cut_runs(plan.ends, len(plan.choice)), quantize([x], E4M3, x_guess)
        rows, _ = arrange(codes, runs, plan.choice, plan.row.shape[1], rows=True)
        hidden, first = _product(rows, x_scale, gate_up, runs, x.dtype, keep_codes and up_weight.requires_grad)
        del rows
        weights = weights.flatten()[plan.choice]
        rows, _, scale = gated_codes(hidden, runs, ExpertGating(weights, bias, *ctx.gating), value_guess)
        out, second = _product(rows, scale, down, runs, x.dtype, keep_codes and down_weight.requires_grad)
        codes = codes if up_weight.requires_grad else None
        ctx.save_for_backward(
            codes, x_scale, hidden, scale, weights, bias, plan.choice, plan.row, *runs, *first, *second
        )
        return _move_rows(out, plan.row, True)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, x_scale, hidden, value_scale, weights, bias, choice, row, *rest = ctx.saved_tensors
        ctx.maybe_clear_saved_tensors()  # so that each is freed after its last use
        runs, first, second = RunTiles(*rest[:2]), rest[2:6], rest[6:]
        needs_dx, needs_dup, needs_ddown, _, needs_dbias = ctx.needs_input_grad[:5]
        k, dtype, dx, dup, ddown = row.shape[1], dy.dtype, None, None, None

        rows, _, scale = quantize([dy.contiguous()], E5M2, ctx.guess)
        rows, dy_codes = arrange(rows, runs, choice, k, rows=True, transposed=needs_ddown)
        dvalue, down_weight = _rows_gradient(rows, scale, second, runs, dtype), second[0]
        del rows, rest, second
        arguments = dvalue, hidden, runs, ExpertGating(weights, bias, *ctx.gating), ctx.hidden_guess, value_scale
        (rows, hidden_codes, hidden_scale), dweights, dbias, value_codes = gated_gradients(
            *arguments, transposed=needs_dup or needs_ddown, needs_dbias=needs_dbias
        )
        del arguments, dvalue, hidden
        if needs_ddown:
            ddown = _weight_gradient(value_codes, dy_codes, scale * value_scale, down_weight, runs, dtype)
        del value_codes, dy_codes

        if needs_dx:
            dx = _move_rows(_rows_gradient(rows, hidden_scale, first, runs, dtype), row, True)
        up_weight = first[0]
        del rows, first
        if needs_dup:
            _, x_codes = arrange(x, runs, choice, k, transposed=True)
            dup = _weight_gradient(x_codes, hidden_codes, hidden_scale * x_scale, up_weight, runs, dtype)
        return dx, dup, ddown, dweights[row], dbias, *[None] * 6


@torch._disable_dynamo
def expert_linear_fp8(
    x: Tensor, stack: Stack, plan: Schedule, *, from_tokens: bool = False, to_tokens: bool = False
) -> Tensor:
    """As `expert_linear`."""
    x, stack = autocast(x), stack._replace(weight=autocast(stack.weight))
    if use_triton(x):
        return _ExpertLinearFp8.apply(x.contiguous(), stack.weight, stack, plan, from_tokens, to_tokens)
    return expert_linear_fp8_reference(x, stack.weight, stack.scales, plan, from_tokens, to_tokens)


@torch._disable_dynamo
def experts_fp8(
    x: Tensor,
    gate_up: Stack,
    down: Stack,
    weights: Tensor,
    plan: Schedule,
    *,
    bias: Tensor | None = None,
    limit: float | None = None,
    activation: str = "silu",
    keep_codes: bool = False,
) -> Tensor:
    """Tokens through `gate_up`, `expert_activation` and `down`, and summed by token again.

    With `keep_codes`, forward rounds trained weights for backward too. That saves a pass, and holds a byte for each.
    """
    if not use_triton(x):
        hidden = expert_linear_fp8(x, gate_up, plan, from_tokens=True)
        hidden = expert_activation_reference(hidden, weights, plan, bias, limit, activation)
        return expert_linear_fp8(hidden, down, plan, to_tokens=True)
    gate_up, down = (stack._replace(weight=autocast(stack.weight)) for stack in (gate_up, down))
    bias, limit = None if bias is None else bias.contiguous(), None if limit is None else float(limit)
    options = gate_up, down, plan, keep_codes and torch.is_grad_enabled(), limit, activation
    return _ExpertsFp8.apply(autocast(x).contiguous(), gate_up.weight, down.weight, weights, bias, *options)
