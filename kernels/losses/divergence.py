"""KL divergence, the generalised Jensen-Shannon divergence and total variation, between given distributions."""

from __future__ import annotations

import math
from typing import Any, Literal

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from liger_models.kernels.runtime import cdiv, launch, next_power_of_2, operator, tiles, upcast, use_triton
from liger_models.kernels.runtime.language import LOG2_E, LOWEST, jit, kernel, load, store, tl

Reduction = Literal["batchmean", "mean", "sum", "none"]
STEPS = 8  # blocks in one program's segment of a row


def _relative_entropy(log_p: Tensor, log_q: Tensor) -> Tensor:
    """`p * log(p / q)`, which is 0 where `p` is."""
    absent = log_p.isneginf()
    return log_p.exp() * (log_p.masked_fill(absent, 0.0) - log_q.masked_fill(absent, 0.0))


def kl_div_reference(log_q: Tensor, p: Tensor) -> Tensor:
    absent = p == 0
    return p * (p.masked_fill(absent, 1.0).log() - log_q.masked_fill(absent, 0.0))


def jsd_reference(log_q: Tensor, log_p: Tensor, beta: float) -> Tensor:
    if beta in (0, 1):
        return _relative_entropy(log_q, log_p) if beta else _relative_entropy(log_p, log_q)
    neither = log_q.isneginf() & log_p.isneginf()
    log_q, log_p = log_q.masked_fill(neither, 0.0), log_p.masked_fill(neither, 0.0)
    # From the larger of the two, so that equal distributions give exactly 0.
    larger = torch.maximum(log_q, log_p).detach()
    log_m = larger + torch.log1p(beta * torch.expm1(log_p - larger) + (1 - beta) * torch.expm1(log_q - larger))
    terms = beta * _relative_entropy(log_p, log_m) + (1 - beta) * _relative_entropy(log_q, log_m)
    return terms.masked_fill(neither, 0.0)


def divergence_reference(x: Tensor, y: Tensor, kind: str, beta: float = 0.0) -> Tensor:
    """Each element's term."""
    x, y = upcast(x), upcast(y)
    return (x - y).abs() / 2 if kind == "tvd" else kl_div_reference(x, y) if kind == "kl" else jsd_reference(x, y, beta)


@jit
def _kl_terms(log_p: tl.tensor, log_q: tl.tensor, p: tl.tensor) -> tl.tensor:
    return tl.where(p == 0, 0.0, p * (log_p - log_q))


@jit
def jsd_terms(log_q: tl.tensor, log_p: tl.tensor, BETA: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Each element's term, and its derivatives by `log_q` and by `log_p`."""
    if BETA == 0:
        p = tl.exp2(log_p * LOG2_E)
        terms = _kl_terms(log_p, log_q, p)
        dq, dp = -p, terms + p
    elif BETA == 1:
        q = tl.exp2(log_q * LOG2_E)
        terms = _kl_terms(log_q, log_p, q)
        dq, dp = terms + q, -q
    else:
        log_q, log_p = tl.where(log_q < LOWEST, LOWEST, log_q), tl.where(log_p < LOWEST, LOWEST, log_p)  # keeps NaN
        gap = log_q - log_p
        ahead = gap > 0
        # All relative to the larger of the two: nothing underflows, and equal distributions give exactly 0.
        larger, ratio = tl.exp2(tl.where(ahead, log_q, log_p) * LOG2_E), tl.exp2(-tl.abs(gap) * LOG2_E)
        log_m = tl.log(1 + tl.where(ahead, BETA, 1 - BETA) * (ratio - 1))
        of_larger, of_smaller = -larger * log_m, -larger * ratio * (tl.abs(gap) + log_m)
        dq = (1 - BETA) * tl.where(ahead, of_larger, of_smaller)
        dp = BETA * tl.where(ahead, of_smaller, of_larger)
        terms = dq + dp
    return terms, dq, dp


@kernel
def _segments(
    x_ptr: tl.tensor,
    y_ptr: tl.tensor,
    counted_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    upstream_ptr: tl.tensor,
    out_ptr: tl.tensor,
    dx_ptr: tl.tensor,
    dy_ptr: tl.tensor,
    KIND: tl.constexpr,
    BETA: tl.constexpr,
    PREPARED: tl.constexpr,
    CLASSES: tl.constexpr,
    SEGMENT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A segment of a row: the outputs given. With `scale_ptr` the terms are summed, and `upstream_ptr` is a scalar."""
    if PREPARED:  # noqa: SIM102  (the gradients for an upstream of 1 are there already)
        if tl.load(upstream_ptr) == 1:
            return
    segments: tl.constexpr = (CLASSES + SEGMENT - 1) // SEGMENT
    row, first = (tl.program_id(0) // segments).to(tl.int64), tl.program_id(0) % segments * SEGMENT
    factor = 1.0
    if scale_ptr is not None:
        factor = tl.load(scale_ptr) if upstream_ptr is None else tl.load(scale_ptr) * tl.load(upstream_ptr)
    total = tl.zeros((BLOCK,), tl.float32)
    for start in range(first, tl.minimum(first + SEGMENT, CLASSES), BLOCK):
        columns = tl.multiple_of(start, BLOCK) + tl.arange(0, BLOCK)
        offsets, inside = row * CLASSES + columns, columns < CLASSES
        mask = inside if counted_ptr is None else inside & (tl.load(counted_ptr + row) != 0)
        x, y = load(x_ptr + offsets, mask), load(y_ptr + offsets, mask)  # zeros in both give a term of 0
        if KIND == "tvd":
            terms, dx = tl.abs(x - y) * 0.5, tl.where(x > y, 0.5, tl.where(x < y, -0.5, 0.0))
            dy = -dx
        elif KIND == "kl":
            log_y = tl.log(y)
            terms, dx, dy = _kl_terms(log_y, x, y), -y, tl.where(y == 0, 0.0, log_y - x + 1)
        else:
            terms, dx, dy = jsd_terms(x, y, BETA)
        total += terms
        weights = factor
        if scale_ptr is None and out_ptr is not None:
            store(out_ptr + offsets, terms, inside)
        if scale_ptr is None and upstream_ptr is not None:
            weights = load(upstream_ptr + offsets, mask)
        if dx_ptr is not None:
            store(dx_ptr + offsets, tl.where(mask, dx * weights, 0.0), inside)
        if dy_ptr is not None:
            store(dy_ptr + offsets, tl.where(mask, dy * weights, 0.0), inside)
    if scale_ptr is not None and out_ptr is not None:
        tl.store(out_ptr + tl.program_id(0), tl.sum(total) * factor)


def _block(x: Tensor) -> int:
    return min(tiles.ROW_TILES["divergence"].elements, next_power_of_2(x.shape[1]))


def _programs(x: Tensor) -> int:
    return x.shape[0] * cdiv(x.shape[1], _block(x) * STEPS)


def _launch(x: Tensor, *args: Any) -> None:
    block = _block(x)
    warps = tiles.warps("divergence", block, x.device)
    launch(_segments, (_programs(x),), x, x, *args, x.shape[1], block * STEPS, block, num_warps=warps)


@operator
def _divergence(
    x: Tensor,
    y: Tensor,
    counted: Tensor | None,
    scale: Tensor | None,
    upstream: Tensor | None,
    needed: list[bool],
    kind: str,
    beta: float,
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    """The `needed` gradients; and without `upstream` the terms, or with `scale` their scaled partial sums."""
    shape = x.shape if scale is None else (_programs(x),)
    out = x.new_empty(shape, dtype=torch.float32) if upstream is None else None
    dx, dy = (torch.empty_like(t) if wanted else None for t, wanted in zip((x, y), needed, strict=True))
    _launch(x, y, counted, scale, upstream, out, dx, dy, kind, beta, False)
    return out, dx, dy


class _Divergence(torch.autograd.Function):
    """With `prepare`, forward also writes the gradients for an upstream of 1, which spares reading the inputs again.

    The kernel redoes them in backward if the upstream is anything else, so no sync is needed and nothing rounds twice.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        y: Tensor,
        counted: Tensor | None,
        scale: Tensor | None,
        kind: str,
        beta: float,
        prepare: bool,
    ) -> Tensor:
        needed = [prepare and x.requires_grad, prepare and y.requires_grad]
        out, dx, dy = _divergence(x, y, counted, scale, None, needed, kind, beta)
        assert out is not None
        ctx.save_for_backward(x, y, counted, scale)
        ctx.kind, ctx.beta, ctx.prepared = kind, beta, (dx, dy) if prepare else None
        return out if scale is None else out.sum()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        x, y, counted, scale = ctx.saved_tensors
        if ctx.prepared is None:
            needed = list(ctx.needs_input_grad[:2])
            grads = _divergence(x, y, counted, scale, upstream.contiguous(), needed, ctx.kind, ctx.beta)[1:]
        else:
            grads, ctx.prepared = ctx.prepared, None  # autograd takes them, so a second backward recomputes
            _launch(x, y, counted, scale, upstream, None, *grads, ctx.kind, ctx.beta, True)
        return *grads, None, None, None, None, None


def _compare(
    x: Tensor, y: Tensor, labels: Tensor | None, ignore_index: int, reduction: str, kind: str, beta: float = 0.0
) -> Tensor:
    if reduction not in ("batchmean", "mean", "sum", "none"):
        raise ValueError(f"reduction is {reduction!r}; it must be 'batchmean', 'mean', 'sum' or 'none'")
    if x.shape != y.shape or not x.ndim or not (x.is_floating_point() and y.is_floating_point()):
        found = f"{x.dtype} {list(x.shape)} and {y.dtype} {list(y.shape)}"
        raise ValueError(f"the distributions must be floats of one shape [..., classes], not {found}")
    if labels is not None and labels.shape != x.shape[:-1]:
        raise ValueError(f"shift_labels must have shape {list(x.shape[:-1])}, not {list(labels.shape)}")
    shape, rows, classes = x.shape, math.prod(x.shape[:-1]), x.shape[-1]
    x, y, scale = x.reshape(rows, classes), y.reshape(rows, classes), None
    counted = None if labels is None else (labels != ignore_index).reshape(rows).contiguous()
    if reduction != "none":
        wide, per_row = torch.promote_types(x.dtype, torch.float32), max(classes, 1) if reduction == "mean" else 1
        if counted is None or reduction == "sum":
            scale = x.new_full((), 1 if reduction == "sum" else 1 / (max(rows, 1) * per_row), dtype=wide)
        else:
            scale = (1 / per_row) / counted.sum(dtype=wide).clamp(min=1)

    if use_triton(x) and use_triton(y):
        trained = torch.is_grad_enabled() and (x.requires_grad or y.requires_grad)
        prepare = trained and scale is not None and not torch.compiler.is_compiling()
        out = _Divergence.apply(x.contiguous(), y.contiguous(), counted, scale, kind, beta, prepare)
    else:
        if counted is not None:
            x, y = (torch.where(counted[:, None], t, 0.0) for t in (x, y))  # an ignored row may hold anything
        out = divergence_reference(x, y, kind, beta)
        out = out if scale is None else out.sum() * scale
    return out.view(shape) if scale is None else out


def checked_beta(beta: float) -> float:
    if not 0 <= beta <= 1:
        raise ValueError(f"beta is {beta}; it must be between 0 and 1")
    return float(beta)


def kl_div(log_q: Tensor, target: Tensor, *, reduction: Reduction = "mean", log_target: bool = False) -> Tensor:
    """KL(target ‖ q) in float32, as `torch.nn.functional.kl_div`. A class that the target rules out adds nothing.

    As in torch, "mean" is over every element, and "batchmean" divides the sum by the first size.
    """
    kind = "jsd" if log_target else "kl"
    if reduction == "batchmean" and log_q.ndim != 2:
        return _compare(log_q, target, None, 0, "sum", kind) / max(log_q.shape[0], 1)
    return _compare(log_q, target, None, 0, reduction, kind)


def jsd(
    log_q: Tensor,
    log_p: Tensor,
    shift_labels: Tensor | None = None,
    *,
    beta: float = 0.5,
    ignore_index: int = -100,
    reduction: Reduction = "batchmean",
) -> Tensor:
    """`beta * KL(p ‖ m) + (1 - beta) * KL(q ‖ m)` in float32, where `m = beta * p + (1 - beta) * q`.

    A `beta` of 0 gives KL(p ‖ q), and 1 gives KL(q ‖ p). The inputs are [..., classes]. "batchmean" is the mean over
    the distributions whose `shift_labels` [...] are not ignored.
    """
    return _compare(log_q, log_p, shift_labels, ignore_index, reduction, "jsd", checked_beta(beta))


def tvd(
    p: Tensor,
    q: Tensor,
    shift_labels: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: Reduction = "batchmean",
) -> Tensor:
    """The total variation `Σ |p - q| / 2` between probabilities, in float32. Shapes and reductions are `jsd`'s."""
    return _compare(p, q, shift_labels, ignore_index, reduction, "tvd")
