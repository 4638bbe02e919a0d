"""Several linear maps of one input as one autograd node, with LoRA, four-bit weights and an activation before them.

This saves memory traffic. The matmuls sum the input's gradients, all adapters share one pass over the input, and
neither an activation's output nor a dequantised weight is saved for backward.
"""

from collections.abc import Sequence
from itertools import chain
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from liger_models.kernels.layers.activation import (
    activate_reference,
    activation_backward,
    activation_backward_in_place,
    activation_forward,
)
from liger_models.kernels.layers.column_sums import column_sums
from liger_models.kernels.matmul import gated
from liger_models.kernels.matmul.dequantize import dequantize
from liger_models.kernels.matmul.matmul_sum import matmul_sum, one_by_one
from liger_models.kernels.matmul.matvec import matvec
from liger_models.kernels.matmul.skinny import skinny_matmul, suits_skinny
from liger_models.kernels.runtime import autocast, labels, use_triton


class Projection(NamedTuple):
    """`x @ weight.T + bias + lora_scale * x @ lora_a.T @ lora_b.T`. With `scales`, `weight` holds four-bit codes."""

    weight: Tensor
    bias: Tensor | None = None
    scales: Tensor | None = None
    lora_a: Tensor | None = None
    lora_b: Tensor | None = None
    lora_scale: float = 1.0

    def matrix(self, dtype: torch.dtype) -> Tensor:
        return self.weight if self.scales is None else dequantize(self.weight, self.scales, dtype)


class Gating:
    """Given to both of an MLP's calls of `project`. The first may leave the activation's output here for the second."""

    def __init__(self, activation: str) -> None:
        self.activation = activation
        self.value: Tensor | None = None


TENSORS = 5  # a Projection's leading fields
SHORT_PRODUCT = 4096  # up to this depth, cuBLAS does not hide the time to read the sum that it adds onto


def project_reference(x: Tensor, projection: Projection) -> Tensor:
    y = F.linear(x, projection.matrix(x.dtype), projection.bias)
    if projection.lora_a is None or projection.lora_b is None:
        return y
    return y + F.linear(F.linear(x, projection.lora_a), projection.lora_b) * projection.lora_scale


def flatten(maps: Sequence[Projection], x: Tensor) -> list[Tensor | None]:
    """The maps' tensors, in the dtype that torch.autocast gave `x`."""
    tensors: list[Tensor | None] = []
    for p in maps:
        tensors += [p.weight, p.bias, p.scales, p.lora_a, p.lora_b]
    if any(t is not None and t.dtype != x.dtype for t in tensors):
        return [t if t is None or i % TENSORS == 2 else autocast(t) for i, t in enumerate(tensors)]
    return tensors


def regroup(tensors: Sequence[Any], lora_scales: Sequence[float]) -> list[Projection]:
    return [Projection._make([*tensors[i * TENSORS : (i + 1) * TENSORS], s]) for i, s in enumerate(lora_scales)]


def stack_adapters(maps: list[Projection]) -> tuple[Tensor | None, list[int]]:
    """Every `lora_a` as one matrix, and each map's rank."""
    parts = [p.lora_a for p in maps if p.lora_a is not None]
    stacked = None if not parts else parts[0] if len(parts) == 1 else torch.cat(parts)
    return stacked, [0 if p.lora_a is None else p.lora_a.shape[0] for p in maps]


def _product(a: Tensor, b: Tensor, factor: float) -> Tensor:
    return torch.addmm(a.new_empty(a.shape[0], b.shape[1]), a, b, beta=0, alpha=factor) if factor != 1 else a @ b


def low_rank(value: Tensor, lora_a: Tensor, maps: list[Projection], ranks: list[int]) -> Tensor:
    """`low`: the input times the stacked `lora_a`, and each map's columns times its scale."""
    scales = {p.lora_scale for p in maps if p.lora_a is not None}
    if len(scales) == 1:
        return _product(value, lora_a.T, *scales)
    return torch.cat([_product(value, a.T, p.lora_scale) for a, p in zip(lora_a.split(ranks), maps, strict=True)], 1)


def low_gradient(dys: Sequence[Tensor], maps: list[Projection]) -> Tensor:
    """The gradient of `low` before its scales."""
    parts = [_product(dy, p.lora_b, p.lora_scale) for dy, p in zip(dys, maps, strict=True) if p.lora_b is not None]
    return parts[0] if len(parts) == 1 else torch.cat(parts, 1)


def map_gradients(
    dys: Sequence[Tensor], dweights: Sequence[Any], value: Tensor, low: Any, dlow: Any, needs: Any, ranks: list[int]
) -> list[Tensor | None]:
    """Those of the maps' tensors, in the order of `flatten`, given the weights'."""
    dlora_a = (dlow.T @ value).split(ranks) if any(need.lora_a for need in needs) else ()
    parts = () if low is None else low.split(ranks, 1)
    grads: list[Tensor | None] = []
    for i, (dy, need) in enumerate(zip(dys, needs, strict=True)):
        grads += [dweights[i], column_sums(dy, dy.dtype) if need.bias else None, None]
        grads += [dlora_a[i] if need.lora_a else None, dy.T @ parts[i] if need.lora_b else None]
    return grads


def _gate_and_up(x: Tensor, low: Tensor | None, gate: Projection, up: Projection, gating: Gating) -> Sequence[Tensor]:
    """Both outputs, if one kernel can also leave their activation in `gating`."""
    plain = all(p.bias is None and p.scales is None and (p.lora_b is None) == (low is None) for p in (gate, up))
    terms: list[Any] = [(low, gate.lora_b, up.lora_b)] * (low is not None) + [(x, gate.weight, up.weight)]
    if not plain or not gated.takes(terms, gating.activation):
        return ()
    *outputs, gating.value = gated.gate_and_up(terms, gating.activation)
    return outputs


def _forward(
    x: Tensor,
    up: Tensor | None,
    activation: str | None,
    gating: Gating | None,
    lora_scales: tuple[float, ...],
    *tensors: Any,
) -> tuple[Any, ...]:
    """Each map's output, and then `low`."""
    maps, value = regroup(tensors, lora_scales), x
    if activation is not None:
        value = activation_forward(x, up, activation) if gating is None or gating.value is None else gating.value
    lora_a, ranks = stack_adapters(maps)
    low, outputs = None if lora_a is None else low_rank(value, lora_a, maps, ranks), []
    if gating and activation is None and (both := _gate_and_up(x, low, maps[0], maps[1], gating)):
        return *both, low
    if low is None:
        return *(F.linear(value, p.matrix(x.dtype), p.bias) for p in maps), None
    for p, part in zip(maps, low.split_with_sizes(ranks, 1), strict=True):
        if p.lora_b is None:
            outputs.append(F.linear(value, p.matrix(x.dtype), p.bias))
        else:
            outputs.append(matmul_sum([(part, p.lora_b), (value, p.matrix(x.dtype))], p.bias, True))
    return *outputs, low


class _Project(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        up: Tensor | None,
        activation: str | None,
        gating: Gating | None,
        lora_scales: tuple[float, ...],
        *tensors: Any,
    ) -> tuple[Tensor, ...]:
        *outputs, low = _forward(x, up, activation, gating, lora_scales, *tensors)
        weights = tensors[::TENSORS]
        ctx.reads_input = any(w is not None and w.requires_grad for w in (*weights, *tensors[3::TENSORS]))
        ctx.activation, ctx.lora_scales = activation, lora_scales
        # Backward then gets copies that were recomputed for it, which it may overwrite.
        ctx.in_place = labels.recomputes("mlp") and all(map(labels.is_labelled, (x, x if up is None else up)))
        ctx.accumulators = [labels.gradient_to_add_to(weight) for weight in weights]
        ctx.save_for_backward(x if ctx.reads_input or activation else None, up, low, *tensors)
        return tuple(outputs)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *dys: Tensor) -> tuple[Tensor | None, ...]:
        value, up, low, *tensors = ctx.saved_tensors
        maps = regroup(tensors, ctx.lora_scales)
        needs = regroup(ctx.needs_input_grad[5:], ctx.lora_scales)
        lora_a, ranks = stack_adapters(maps)
        dlow, dx, dup = None if lora_a is None else low_gradient(dys, maps), None, None
        if ctx.needs_input_grad[0] or ctx.activation:
            thin = [] if dlow is None or lora_a is None else [(dlow, lora_a)]
            terms = chain(thin, ((dy, p.matrix(dy.dtype)) for dy, p in zip(dys, maps, strict=True)))
            dense = all(p.scales is None for p in maps)  # other weights are decoded one at a time
            short = len(dys) > 1 and dys[0].shape[1] <= SHORT_PRODUCT
            fused = [*thin, (dys[0], maps[0].weight)]
            if dense and up is not None and len(maps) == 1 and gated.takes(fused, ctx.activation):
                dx, dup, value = gated.down_backward(fused, value, up, ctx.activation, ctx.in_place)
            else:
                dx = matmul_sum(list(terms)) if dense and (thin or short) else one_by_one(terms)
                if ctx.activation:
                    backward = activation_backward_in_place if ctx.in_place else activation_backward
                    dx, dup, value = backward(dx, value, up, ctx.activation, ctx.reads_input)

        dweights = []
        for dy, need, total in zip(dys, needs, ctx.accumulators, strict=True):
            if total is not None:
                total.addmm_(dy.T, value)
            dweights.append(dy.T @ value if need.weight and total is None else None)
        return dx, dup, None, None, None, *map_gradients(dys, dweights, value, low, dlow, needs, ranks)


def _is_decoding(x: Tensor, maps: Sequence[Projection]) -> bool:
    """Under plain `no_grad` a reference model must round as its policy does, so only inference mode counts."""
    if torch.compiler.is_compiling() or not torch.is_inference_mode_enabled() or not len(x):
        return False
    dense = [t for p in maps for t in (p.weight if p.scales is None else None, p.lora_a, p.lora_b) if t is not None]
    return (len(x) == 1 or suits_skinny(x, maps)) and all(t.dtype == x.dtype and t.is_contiguous() for t in dense)


def project(
    x: Tensor,
    maps: Sequence[Projection],
    *,
    activation: str | None = None,
    up: Tensor | None = None,
    gating: Gating | None = None,
    kind: labels.Recomputable | None = None,
) -> tuple[Tensor, ...]:
    """Each map of `x` [rows, in] or, with an `activation`, of `activate(x, up, activation)`.

    With a `kind`, the outputs are labelled as recomputable.
    """
    if not use_triton(x):
        value = x if activation is None else activate_reference(x, up, activation)
        return tuple(project_reference(value, p) for p in maps)
    x, up = autocast(x).contiguous(), None if up is None else autocast(up).contiguous()
    if _is_decoding(x, maps):
        value = x if activation is None else activation_forward(x, up, activation)
        return matvec(value, maps) if len(x) == 1 else skinny_matmul(value, maps)
    weights = tuple(p.lora_scale for p in maps), *flatten(maps, x)
    outputs = _Project.apply(x, up, activation, None if torch.compiler.is_compiling() else gating, *weights)
    if kind and labels.recomputes(kind):
        labels.label(outputs, _forward, x, up, activation, None, *weights)
    return outputs
