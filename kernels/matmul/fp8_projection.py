"""Several linear maps of one input, with the three large products of training in FP8.

Inputs and weights are E4M3 and gradients E5M2. The maps' weights share a scale, and so do their outputs' gradients,
which makes the input's gradient one product. Backward rounds the weights again, transposed, unless forward has.
A LoRA adapter is added to its weight just before the rounding; its own gradients come from unrounded operands.

Weights that are held in FP8 would round back to themselves with an adapter added, so there it runs apart, in 16 bits.
"""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from liger_models.kernels.layers.activation import activate_reference, activation_backward, activation_forward
from liger_models.kernels.matmul import fp8_frozen
from liger_models.kernels.matmul.fp8_activation import gated_backward
from liger_models.kernels.matmul.fp8_quantize import (
    E4M3,
    E5M2,
    Activation,
    LoraUpdate,
    Quantized,
    quantize,
    rounded_operand,
    rounding_gradient,
)
from liger_models.kernels.matmul.projection import (
    Projection,
    flatten,
    low_gradient,
    low_rank,
    map_gradients,
    regroup,
    stack_adapters,
)
from liger_models.kernels.runtime import autocast, labels, use_triton

# Tensor cores are a tenth faster if they keep the running sum, in fewer bits than float32's. A weight's gradient sums
# over the batch. Up to this many tokens, that errs by a tenth of what E5M2 does.
FAST_SUM_TOKENS = 16384


class ScaleCache:
    """The last scales of a projection's input, weights and gradient. A correct guess saves a pass."""

    def __init__(self) -> None:
        self.scales: tuple[Tensor, ...] = ()

    def on(self, device: torch.device) -> tuple[Tensor, ...]:
        if not self.scales or self.scales[0].device != device:
            with torch.inference_mode(False):
                self.scales = tuple(torch.ones((), dtype=torch.float32, device=device) for _ in range(3))
        return self.scales


def _adapter(p: Projection) -> LoraUpdate | None:
    if p.lora_a is None or p.lora_b is None:
        return None
    return LoraUpdate(p.lora_a.contiguous(), p.lora_b.contiguous(), float(p.lora_scale))


def project_fp8_reference(x: Tensor, maps: Sequence[Projection]) -> tuple[Tensor, ...]:
    with torch.autocast(x.device.type, enabled=False):
        if fp8_frozen.is_held_in_fp8(maps[0].weight):
            return _held_reference(x, maps)
        weights = [p.matrix(x.dtype).float() for p in maps]
        for i, adapter in enumerate(map(_adapter, maps)):
            if adapter is not None:
                weights[i] = weights[i] + adapter.factor * (adapter.b.float() @ adapter.a.float()).detach()
        product = rounding_gradient(rounded_operand(x) @ rounded_operand(torch.cat(weights)).T)
        outputs = list(product.split([len(weight) for weight in weights], 1))
        for i, (p, adapter) in enumerate(zip(maps, map(_adapter, maps), strict=True)):
            outputs[i] = (outputs[i] if p.bias is None else outputs[i] + p.bias).to(x.dtype)
            if adapter is not None:  # adds 0, and gives the adapter its gradients
                change = F.linear(F.linear(x.detach(), adapter.a.to(x.dtype)), adapter.b.to(x.dtype)) * adapter.factor
                outputs[i] = outputs[i] + (change - change.detach())
        return tuple(outputs)


def _held_reference(x: Tensor, maps: Sequence[Projection]) -> tuple[Tensor, ...]:
    weights = [fp8_frozen.from_codes(p.weight, p.scales, torch.float32) for p in maps]
    product, outputs = rounding_gradient(rounded_operand(x) @ torch.cat(weights).T), []
    for p, y in zip(maps, product.split([len(weight) for weight in weights], 1), strict=True):
        y = (y if p.bias is None else y + p.bias).to(x.dtype)
        outputs.append(y if (a := _adapter(p)) is None else y + F.linear(F.linear(x, a.a) * a.factor, a.b))
    return tuple(outputs)


def _weights(
    maps: Sequence[Projection], dtype: torch.dtype, guess: Tensor, *, forward: bool, backward: bool
) -> Quantized:
    return quantize(
        [p.matrix(dtype).contiguous() for p in maps],
        E4M3,
        guess,
        exact=not forward,
        codes=forward,
        transposed=backward,
        stacked=True,
        adapters=[_adapter(p) for p in maps],
    )


def _multiply(
    a: Any, b: Any, a_scale: Tensor, b_scale: Tensor, dtype: torch.dtype, bias: Tensor | None = None, fast: bool = True
) -> Tensor:
    """`a @ b.T + bias`. Hopper's FP8 matmul takes both operands with the summed axis last."""
    return torch._scaled_mm(a, b.T, a_scale, b_scale, bias, None, dtype, fast)


class _ProjectFp8(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        up: Tensor | None,
        activation: str | None,
        lora_scales: tuple[float, ...],
        cache: ScaleCache,
        saves_codes: bool,
        saves_weights: bool,
        source: Any,
        *tensors: Any,
    ) -> tuple[Tensor, ...]:
        maps = regroup(tensors, lora_scales)
        input_guess, weight_guess, ctx.guess = cache.on(x.device)
        fused = None if activation is None else Activation(activation, up)
        value = quantize([x], E4M3, input_guess, transposed=saves_codes, activation=fused)
        weights = _weights(maps, x.dtype, weight_guess, forward=True, backward=saves_weights)
        ctx.spans = [slice(*ends) for ends in pairwise(accumulate((len(p.weight) for p in maps), initial=0))]
        outputs = [
            _multiply(value.codes, weights.codes[span], value.scale, weights.scale, x.dtype, p.bias)
            for p, span in zip(maps, ctx.spans, strict=True)
        ]
        reads_input = any(w is not None and w.requires_grad for p in maps for w in (p.weight, p.lora_a, p.lora_b))
        ctx.activation, ctx.lora_scales, ctx.source = activation, lora_scales, source
        ctx.needs_only_codes = len(maps) == 2 and all(p.bias is None and p.lora_a is None for p in maps)
        ctx.rounded, ctx.rows, ctx.dtype = None, len(x), x.dtype
        ctx.set_materialize_grads(not ctx.needs_only_codes)
        ctx.accumulators = [labels.gradient_to_add_to(p.weight) for p in maps]
        kept = x if activation or (reads_input and not saves_codes) else None
        ctx.save_for_backward(kept, up, value.transposed, value.scale, weights.transposed, weights.scale, *tensors)
        return tuple(outputs)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *dys: Tensor) -> tuple[Tensor | None, ...]:
        value, up, value_codes, value_scale, weights, weight_scale, *tensors = ctx.saved_tensors
        maps, needs = regroup(tensors, ctx.lora_scales), regroup(ctx.needs_input_grad[8:], ctx.lora_scales)
        rounded, dtype, ctx.rounded = ctx.rounded, ctx.dtype, None
        if rounded is None:
            shapes = [(ctx.rows, len(p.weight)) for p in maps]
            dys = tuple(
                value_scale.new_zeros(shape, dtype=dtype) if dy is None else dy.contiguous()
                for dy, shape in zip(dys, shapes, strict=True)
            )
        elif any(dy is not None for dy in dys):
            raise RuntimeError("in FP8, a gate's and an up projection's outputs may feed only the down projection")
        needs_dx = any(ctx.needs_input_grad[:2]) or bool(ctx.activation)
        needs_dweight = any(need.weight for need in needs)
        needs_dlora = any(need.lora_a or need.lora_b for need in needs)

        dx = dup = None
        if needs_dx or needs_dweight:
            rounded = rounded or quantize(dys, E5M2, ctx.guess, codes=needs_dx, transposed=needs_dweight)
            dy_codes, dy_scale = rounded.transposed, rounded.scale
            if needs_dx:
                if weights is None:
                    weights = _weights(maps, dtype, weight_scale, forward=False, backward=True).transposed
                dx = _multiply(rounded.codes, weights, dy_scale, weight_scale, dtype)
                del rounded, weights
        if ctx.activation and dx is not None:
            if ctx.source and needs_dweight and not needs_dlora:
                guess = ctx.source.guess
                ctx.source.rounded, value_codes = gated_backward(dx, value, up, ctx.activation, guess, value_scale)
                dx = None
            else:
                dx, dup, value = activation_backward(dx, value, up, ctx.activation, needs_dlora or needs_dweight)
        if needs_dweight and value_codes is None:
            value_codes = quantize([value], E4M3, value_scale, exact=True, codes=False, transposed=True).transposed

        dweights: list[Tensor | None] = [None] * len(maps)
        if needs_dweight:  # as one product, which has larger tiles. It cannot add onto its output.
            joined = _multiply(dy_codes, value_codes, dy_scale, value_scale, dtype, fast=ctx.rows <= FAST_SUM_TOKENS)
            for i, (need, span, total) in enumerate(zip(needs, ctx.spans, ctx.accumulators, strict=True)):
                if need.weight and total is not None:
                    total += joined[span]
                elif need.weight:
                    dweights[i] = joined[span]
        (lora_a, ranks), low, dlow = stack_adapters(maps), None, None
        if needs_dlora and lora_a is not None:
            low, dlow = low_rank(value, lora_a, maps, ranks), low_gradient(dys, maps)
        return dx, dup, *[None] * 6, *map_gradients(dys, dweights, value, low, dlow, needs, ranks)


class _ProjectHeld(torch.autograd.Function):
    """`_ProjectFp8` for frozen weights that are held in FP8."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        up: Tensor | None,
        activation: str | None,
        lora_scales: tuple[float, ...],
        cache: ScaleCache,
        *tensors: Any,
    ) -> tuple[Tensor, ...]:
        maps, (input_guess, _, ctx.guess) = regroup(tensors, lora_scales), cache.on(x.device)
        value = x if activation is None else activation_forward(x, up, activation)
        lora_a, ranks = stack_adapters(maps)
        codes, _, scale = quantize([value], E4M3, input_guess)
        low = None if lora_a is None else low_rank(value, lora_a, maps, ranks)
        del value
        outputs = []
        for i, p in enumerate(maps):
            y = _multiply(codes, p.weight, scale, fp8_frozen.scale_of(p.scales), x.dtype, p.bias)
            outputs.append(y if low is None or p.lora_b is None else y.addmm_(low.split(ranks, 1)[i], p.lora_b.T))
        ctx.activation, ctx.lora_scales = activation, lora_scales
        ctx.save_for_backward(x if activation or low is not None else None, up, low, *tensors)
        return tuple(outputs)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *dys: Tensor) -> tuple[Tensor | None, ...]:
        value, up, low, *tensors = ctx.saved_tensors
        maps, needs = regroup(tensors, ctx.lora_scales), regroup(ctx.needs_input_grad[5:], ctx.lora_scales)
        dys, dtype, (lora_a, ranks) = tuple(dy.contiguous() for dy in dys), dys[0].dtype, stack_adapters(maps)
        dlow, dx, dup = None if lora_a is None else low_gradient(dys, maps), None, None
        if ctx.needs_input_grad[0] or ctx.activation:
            codes, _, scale = quantize(dys, E5M2, ctx.guess)
            weights = fp8_frozen.transposed([p.weight for p in maps], [p.scales for p in maps])
            dx = _multiply(codes, weights.transposed, scale, weights.scale, dtype)
            del codes, weights
            if dlow is not None and lora_a is not None:
                dx.addmm_(dlow, lora_a)
            if ctx.activation:
                dx, dup, value = activation_backward(dx, value, up, ctx.activation, dlow is not None)
        return dx, dup, None, None, None, *map_gradients(dys, [None] * len(maps), value, low, dlow, needs, ranks)


def _source(gate: Tensor, up: Tensor | None) -> Any:
    """The `_ProjectFp8` node that made both, if it needs their gradients only as codes.

    Autograd would insist on 16 bits, so the down projection's backward hands the codes to that node itself.
    """
    together = up is not None and gate.grad_fn is up.grad_fn and (gate.output_nr, up.output_nr) == (0, 1)
    return gate.grad_fn if together and getattr(gate.grad_fn, "needs_only_codes", False) else None


@torch._disable_dynamo
def project_fp8(
    x: Tensor,
    maps: Sequence[Projection],
    cache: ScaleCache,
    *,
    activation: str | None = None,
    up: Tensor | None = None,
    kind: labels.Recomputable | None = None,
    keep_codes: bool = False,
) -> tuple[Tensor, ...]:
    """As `project`, for weights whose sides are multiples of 16.

    With `keep_codes`, forward rounds trained weights and their input for backward too, even where that takes memory.
    """
    x, up = autocast(x).contiguous(), None if up is None else autocast(up).contiguous()
    if not use_triton(x):
        return project_fp8_reference(x if activation is None else activate_reference(x, up, activation), maps)
    recomputed = kind is not None and labels.recomputes(kind)
    # Codes are half the size of the input, but only save memory if nothing else holds on to that. Attention keeps the
    # input of its output projection, the only lone map without an activation.
    saved_anyway = len(maps) == 1 or recomputed or (labels.recomputes("norm") and labels.is_labelled(x))
    trained = torch.is_grad_enabled() and all(p.weight.requires_grad and p.lora_a is None for p in maps)
    saves_codes = trained and not activation and (keep_codes or not saved_anyway)
    held = fp8_frozen.is_held_in_fp8(maps[0].weight)
    function, own = (_ProjectHeld, ()) if held else (_ProjectFp8, (saves_codes, trained and keep_codes, _source(x, up)))
    arguments = x, up, activation, tuple(p.lora_scale for p in maps), cache, *own, *flatten(maps, x)
    outputs = function.apply(*arguments)
    if recomputed:
        labels.label(outputs, function.apply, *arguments)
    return outputs
