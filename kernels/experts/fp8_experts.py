"""`expert_linear` with its three products in FP8, rounded as a projection's are. All experts share each scale.

A token is rounded once, before it is copied to its experts' rows, and backward keeps only those codes.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from liger_models.kernels.experts.expert_linear import _matrices, _move_rows, expert_linear_reference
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
from liger_models.kernels.matmul.fp8_quantize import E4M3, E5M2, quantize, rounded_operand, rounding_gradient
from liger_models.kernels.runtime import autocast, use_triton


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


def _weight_codes(
    weight: Tensor, scales: Tensor | None, dtype: torch.dtype, guess: Tensor, backward: bool
) -> tuple[Tensor, Tensor]:
    """Codes [experts, out, in] or, in `backward`, [experts, in, out], dense along the last; and their scale."""
    if fp8_frozen.is_held_in_fp8(weight):
        if not backward:
            return weight, fp8_frozen.scale_of(scales)
        stored, flips, w = weight, True, fp8_frozen.transposed([weight], [scales])
    else:
        wanted = _matrices(weight, scales, dtype) if backward else _matrices(weight, scales, dtype).mT
        flips = wanted.stride(2) != 1
        stored = (wanted.mT if flips else wanted).contiguous()
        w = quantize(
            [stored.flatten(0, 1)], E4M3, guess, exact=backward, codes=not flips, transposed=flips, stacked=True
        )
    return w.transposed.unflatten(1, stored.shape[:2]).transpose(0, 1) if flips else w.codes.view(stored.shape), w.scale


class _ExpertLinearFp8(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        scales: Tensor | None,
        plan: Schedule,
        cache: ScaleCache,
        from_tokens: bool,
        to_tokens: bool,
    ) -> Tensor:
        input_guess, weight_guess, ctx.guess = cache.on(x.device)
        runs, value = cut_runs(plan.ends, len(plan.choice)), quantize([x], E4M3, input_guess)
        choice = plan.choice if from_tokens else None
        rows, _ = arrange(value.codes, runs, choice, plan.row.shape[1], rows=True, transposed=False)
        codes, weight_scale = _weight_codes(weight, scales, x.dtype, weight_guess, False)
        out = grouped_matmul_fp8(rows, codes, value.scale * weight_scale, runs, x.dtype)
        del rows, codes
        kept = value.codes if weight.requires_grad else None
        ctx.save_for_backward(kept, value.scale, weight, scales, weight_scale, plan.choice, plan.row, *runs)
        ctx.from_tokens, ctx.to_tokens = from_tokens, to_tokens
        return _move_rows(out, plan.row, True) if to_tokens else out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, x_scale, weight, scales, weight_scale, choice, row, *table = ctx.saved_tensors
        runs, k, (needs_dx, needs_dweight) = RunTiles(*table), row.shape[1], ctx.needs_input_grad[:2]
        rounded, dx, dweight = quantize([dy.contiguous()], E5M2, ctx.guess), None, None
        rows, dy_codes = arrange(
            rounded.codes, runs, choice if ctx.to_tokens else None, k, rows=needs_dx, transposed=needs_dweight
        )
        if needs_dx:
            codes, _ = _weight_codes(weight, scales, dy.dtype, weight_scale, True)
            dx = grouped_matmul_fp8(rows, codes, rounded.scale * weight_scale, runs, dy.dtype)
            del rows, codes
            dx = _move_rows(dx, row, True) if ctx.from_tokens else dx
        if needs_dweight:  # laid out as the parameter is, so that autograd takes it without a copy
            _, x_codes = arrange(x, runs, choice if ctx.from_tokens else None, k, rows=False, transposed=True)
            options = rounded.scale * x_scale, runs, dy.dtype
            if weight.stride(2) == 1:
                dweight = grouped_outer_fp8(x_codes, dy_codes, *options)
            else:
                dweight = grouped_outer_fp8(dy_codes, x_codes, *options).mT
        return dx, dweight, None, None, None, None, None


@torch._disable_dynamo
def expert_linear_fp8(
    x: Tensor,
    weight: Tensor,
    plan: Schedule,
    cache: ScaleCache,
    *,
    scales: Tensor | None = None,
    from_tokens: bool = False,
    to_tokens: bool = False,
) -> Tensor:
    """As `expert_linear`, for matrices whose sides are multiples of 16. They may be held in FP8."""
    x, weight = autocast(x), autocast(weight)
    if use_triton(x):
        return _ExpertLinearFp8.apply(x.contiguous(), weight, scales, plan, cache, from_tokens, to_tokens)
    return expert_linear_fp8_reference(x, weight, scales, plan, from_tokens, to_tokens)
