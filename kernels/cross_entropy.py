"""Cross-entropy of logits that already exist, with an optional soft cap."""

from __future__ import annotations

from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from liger_models.kernels import tiles
from liger_models.kernels.language import LOG2_E, LOWEST, jit, kernel, load, sigmoid, store, tl
from liger_models.kernels.runtime import launch, next_power_of_2, operator, require, upcast, use_triton

Reduction = Literal["mean", "sum", "none"]


def soft_cap(logits: Tensor, cap: float | None) -> Tensor:
    return logits if cap is None else cap * torch.tanh(logits / cap)


def cross_entropy_reference(
    logits: Tensor, target: Tensor, ignore_index: int = -100, softcap: float | None = None
) -> Tensor:
    """The loss of each row. `logits`: [rows, classes]."""
    logits = upcast(logits).masked_fill((target == ignore_index)[:, None], 0.0)  # an ignored row may hold anything
    return F.cross_entropy(soft_cap(logits, softcap), target, ignore_index=ignore_index, reduction="none")


@jit
def _read(pointers: tl.tensor, mask: tl.tensor, SOFTCAP: tl.constexpr) -> tl.tensor:
    z = load(pointers, mask)
    if SOFTCAP is not None:
        z = SOFTCAP * (2 * sigmoid(z * (2 / SOFTCAP)) - 1)
    return tl.where(mask, z, float("-inf"))


@kernel
def _rows(
    logits_ptr: tl.tensor, target_ptr: tl.tensor, lse_ptr: tl.tensor, loss_ptr: tl.tensor, predicted_ptr: tl.tensor,
    upstream_ptr: tl.tensor, grad_ptr: tl.tensor, IGNORE: tl.constexpr, SOFTCAP: tl.constexpr,
    CLASSES: tl.constexpr, STRIDE: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """One row: its loss if `loss_ptr` is given, then its gradient if `grad_ptr` is, which may be `logits_ptr`."""
    row = tl.program_id(0).to(tl.int64)
    logits_ptr += row * STRIDE
    target = tl.load(target_ptr + row)
    counted = target != IGNORE
    lanes = tl.arange(0, BLOCK)

    if loss_ptr is not None:
        highest, total, best = tl.full((), LOWEST, tl.float32), tl.zeros((BLOCK // 8,), tl.float32), 0
        for start in range(0, CLASSES, BLOCK):
            columns = start + lanes
            z = _read(logits_ptr + columns, counted & (columns < STRIDE), SOFTCAP)
            z = tl.where(columns < CLASSES, z, float("-inf"))  # reading the row's padding too keeps the loads wide
            peak = tl.max(z)
            if predicted_ptr is not None:
                best = tl.where(peak > highest, tl.min(tl.where(z == peak, columns, CLASSES)), best)
            peak = tl.maximum(highest, peak)
            terms = tl.exp2((z - peak) * LOG2_E).reshape(BLOCK // 8, 8)  # eight neighbours are in one thread
            total = total * tl.exp2((highest - peak) * LOG2_E) + tl.sum(terms, 1)
            highest = peak
        log_total = tl.log(tl.where(counted, tl.sum(total), 1.0))
        chosen = _read(logits_ptr + target, counted & (target >= 0) & (target < CLASSES), SOFTCAP)
        lse = highest + log_total
        tl.store(lse_ptr + row, lse)
        tl.store(loss_ptr + row, tl.where(counted, highest - chosen + log_total, 0.0))
        if predicted_ptr is not None:
            tl.store(predicted_ptr + row, best)
        tl.debug_barrier()  # every thread has read the target's logit before any overwrites it
    else:
        lse = tl.load(lse_ptr + row)

    if grad_ptr is not None:
        upstream = tl.load(upstream_ptr + row)
        for start in range(0, CLASSES, BLOCK):
            columns = start + lanes
            z = _read(logits_ptr + columns, counted & (columns < STRIDE), SOFTCAP)
            grad = (tl.exp2((z - lse) * LOG2_E) - (columns == target).to(tl.float32)) * upstream
            if SOFTCAP is not None:
                grad *= 1 - (z / SOFTCAP) * (z / SOFTCAP)
            store(grad_ptr + row * STRIDE + columns, tl.where(counted, grad, 0.0), columns < STRIDE)


def launch_rows(
    logits: Tensor, target: Tensor, lse: Tensor, ignore_index: int, softcap: float | None, *,
    loss: Tensor | None = None, predicted: Tensor | None = None,
    upstream: Tensor | None = None, grad: Tensor | None = None, classes: int | None = None,
) -> None:  # fmt: skip
    """Fills the outputs given. `logits` is contiguous, and its columns past `classes` are padding."""
    rows, stride = logits.shape
    block = min(tiles.ROW_TILES["cross_entropy"].elements, next_power_of_2(max(stride, 8)))
    launch(
        _rows, (rows,), logits, logits, target, lse, loss, predicted, upstream, grad, ignore_index, softcap,
        classes or stride, stride, block, num_warps=tiles.warps("cross_entropy", block, logits.device),
    )  # fmt: skip


@operator
def _cross_entropy(logits: Tensor, target: Tensor, ignore_index: int, softcap: float | None) -> tuple[Tensor, Tensor]:
    loss, lse = (logits.new_empty(target.shape, dtype=torch.float32) for _ in range(2))
    launch_rows(logits, target, lse, ignore_index, softcap, loss=loss)
    return loss, lse


@operator
def _cross_entropy_backward(
    upstream: Tensor, logits: Tensor, target: Tensor, lse: Tensor, ignore_index: int, softcap: float | None
) -> Tensor:
    grad = torch.empty_like(logits)
    launch_rows(logits, target, lse, ignore_index, softcap, upstream=upstream.contiguous(), grad=grad)
    return grad


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, target: Tensor, ignore_index: int, softcap: float | None) -> Tensor:
        loss, lse = _cross_entropy(logits, target, ignore_index, softcap)
        ctx.save_for_backward(logits, target, lse)
        ctx.ignore_index, ctx.softcap = ignore_index, softcap
        return loss

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        logits, target, lse = ctx.saved_tensors
        return _cross_entropy_backward(upstream, logits, target, lse, ctx.ignore_index, ctx.softcap), None, None, None


def checked_target(
    target: Tensor, shape: torch.Size, classes: int, ignore_index: int, reduction: str, softcap: float | None
) -> Tensor:
    """`target` as a flat int64 vector, once the loss's arguments are known to be sound."""
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"reduction is {reduction!r}; it must be 'mean', 'sum' or 'none'")
    if softcap is not None and softcap <= 0:
        raise ValueError(f"softcap is {softcap}; it must be positive, or None")
    if target.is_floating_point() or target.shape != shape:
        raise ValueError(f"target must be integers of shape {tuple(shape)}, not {target.dtype} {tuple(target.shape)}")
    target = target.reshape(-1).long().contiguous()
    sound = (target == ignore_index) | ((target >= 0) & (target < classes))
    require(sound.all(), "a label is outside the vocabulary, and is not the ignore index")
    return target


def cross_entropy(
    logits: Tensor, target: Tensor, *, ignore_index: int = -100, reduction: Reduction = "mean",
    softcap: float | None = None,
) -> Tensor:  # fmt: skip
    """The float32 loss of `logits` [..., classes] against class indices `target` [...]. The mean of nothing is 0.

    With `softcap`, the logits first become `softcap * tanh(logits / softcap)`.
    """
    classes = logits.shape[-1]
    flat = checked_target(target, logits.shape[:-1], classes, ignore_index, reduction, softcap)
    rows = logits.reshape(flat.shape[0], classes)
    if use_triton(rows):
        losses = _CrossEntropy.apply(rows.contiguous(), flat, ignore_index, softcap)
    else:
        losses = cross_entropy_reference(rows, flat, ignore_index, softcap)
    if reduction == "none":
        return losses.reshape(target.shape)
    return losses.sum() if reduction == "sum" else losses.sum() / (flat != ignore_index).sum().clamp(min=1)
