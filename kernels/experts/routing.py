"""Choosing each token's experts, and ordering the choices by expert. Nothing here syncs with the host."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from liger_models.kernels.runtime import cdiv, launch, next_power_of_2, operator, tiles, upcast, use_triton
from liger_models.kernels.runtime.language import jit, kernel, store, tl


class Schedule(NamedTuple):
    """The tokens × k choices as rows, sorted by expert."""

    choice: Tensor  # [rows]: which choice a row is, as token * k + rank
    row: Tensor  # [tokens, k]: the inverse
    expert: Tensor  # [rows]
    ends: Tensor  # int32 [experts]: where each expert's rows end


def route_reference(logits: Tensor, k: int, normalize: bool) -> tuple[Tensor, Tensor]:
    top, experts = (x[:, :k] for x in upcast(logits).sort(dim=-1, descending=True, stable=True))
    return top.softmax(-1) if normalize else upcast(logits).softmax(-1).gather(1, experts), experts


@jit
def _softmax(z: tl.tensor) -> tl.tensor:
    weights = tl.exp(z - tl.max(z, 1, keep_dims=True))
    return weights / tl.sum(weights, 1, keep_dims=True)


@kernel
def _choose(
    logits_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    experts_ptr: tl.tensor,
    dweights_ptr: tl.tensor,
    dlogits_ptr: tl.tensor,
    n_tokens: tl.tensor,
    NORMALIZE: tl.constexpr,
    K: tl.constexpr,
    EXPERTS: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Writes the weights and experts or, given `dweights`, the logits' gradient."""
    tokens = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    experts = tl.arange(0, BLOCK)[None, :]
    mask = (tokens < n_tokens) & (experts < EXPERTS)
    z = tl.load(logits_ptr + tokens * EXPERTS + experts, mask=mask, other=0.0).to(tl.float32)
    z = tl.where(experts < EXPERTS, z, float("-inf"))

    # NaN and -inf get a place in the order too, so that every token has K distinct, real experts.
    left = tl.where(experts < EXPERTS, tl.where(z > -3e38, z, -3e38), float("-inf"))
    rank = tl.full((ROWS, BLOCK), -1, tl.int32)
    for place in range(K):
        best = tl.min(tl.where(left == tl.max(left, 1, keep_dims=True), experts, BLOCK), 1, keep_dims=True)
        rank, left = tl.where(experts == best, place, rank), tl.where(experts == best, float("-inf"), left)
    chosen = mask & (rank >= 0)
    weights = _softmax(tl.where(rank >= 0, z, float("-inf")) if NORMALIZE else z)

    if dweights_ptr is None:
        tl.store(weights_ptr + tokens * K + rank, weights, mask=chosen)
        tl.store(experts_ptr + tokens * K + rank, experts, mask=chosen)
    else:
        dweights = tl.load(dweights_ptr + tokens * K + rank, mask=chosen, other=0.0)
        dlogits = weights * (dweights - tl.sum(weights * dweights, 1, keep_dims=True))
        store(dlogits_ptr + tokens * EXPERTS + experts, dlogits, mask)


def _launch(logits: Tensor, k: int, normalize: bool, *others: Tensor | None) -> None:
    tokens, experts = logits.shape
    rows, _, warps = tiles.row_tile("route", experts, logits.device)
    launch(
        _choose,
        (cdiv(tokens, rows),),
        logits,
        logits,
        *others,
        tokens,
        normalize,
        k,
        experts,
        rows,
        next_power_of_2(experts),
        num_warps=warps,
    )


@operator
def _route(logits: Tensor, k: int, normalize: bool) -> tuple[Tensor, Tensor]:
    weights, experts = (logits.new_empty(logits.shape[0], k, dtype=dtype) for dtype in (torch.float32, torch.int64))
    _launch(logits, k, normalize, weights, experts, None, None)
    return weights, experts


@operator
def _route_backward(dweights: Tensor, logits: Tensor, normalize: bool) -> Tensor:
    dlogits = torch.empty_like(logits)
    _launch(logits, dweights.shape[1], normalize, None, None, dweights.contiguous(), dlogits)
    return dlogits


class _Route(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, k: int, normalize: bool) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(logits)
        ctx.normalize = normalize
        return _route(logits, k, normalize)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dweights: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        return _route_backward(dweights, ctx.saved_tensors[0], ctx.normalize), None, None


def route(logits: Tensor, k: int, *, normalize: bool) -> tuple[Tensor, Tensor]:
    """Each token's `k` best experts from `logits` [tokens, experts]: float32 weights and indices, both [tokens, k].

    The weights are the softmax over all experts or, with `normalize`, over the chosen. Ties go to the lower index.
    """
    if not 0 < k <= logits.shape[1]:
        raise ValueError(f"cannot choose {k} of {logits.shape[1]} experts")
    if use_triton(logits):
        return _Route.apply(logits.contiguous(), k, normalize)
    return route_reference(logits, k, normalize)


def schedule(experts: Tensor, count: int) -> Schedule:
    """Sorts the choices `experts` [tokens, k] among `count` experts."""
    expert, choice = experts.flatten().to(torch.int16).sort(stable=True)  # short keys take fewer radix passes
    row = torch.empty_like(choice).scatter_(0, choice, torch.arange(len(choice), device=choice.device))
    every = torch.arange(count, device=choice.device, dtype=torch.int16)
    return Schedule(
        choice, row.view(experts.shape), expert, torch.searchsorted(expert, every, right=True, out_int32=True)
    )


def balance_loss(
    logits: Tensor, k: int, counted: Tensor | None = None, total: Callable[[Tensor], Tensor] = lambda x: x
) -> Tensor:
    """The router's load-balancing loss: experts × Σ (fraction of tokens routed × mean probability).

    Where other ranks hold some of the tokens, `total` adds up a sum over the ranks.
    """
    probabilities = upcast(logits).softmax(-1)
    weight = torch.ones_like(probabilities[:, :1]) if counted is None else counted[:, None].to(probabilities.dtype)
    chosen = route(logits.detach(), k, normalize=True)[1].flatten()
    choices = weight.new_zeros(logits.shape[1]).index_add_(0, chosen, weight.expand(-1, k).flatten())
    products = total(choices) * total((probabilities * weight).sum(0))
    return logits.shape[1] * products.sum() / total(weight.sum()).clamp(min=1) ** 2
