"""Cross-entropy of logits that already exist, with class weights, label smoothing, a z-loss and a soft cap."""

from __future__ import annotations

from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from liger_models.kernels.runtime import launch, next_power_of_2, operator, require, tiles, upcast, use_triton
from liger_models.kernels.runtime.language import LOG2_E, LOWEST, jit, kernel, load, sigmoid, store, tl

Reduction = Literal["mean", "sum", "none"]


class CrossEntropyOutput(NamedTuple):
    """What was not asked for is None. Only `loss`, which includes the z-loss, has a gradient."""

    loss: Tensor
    z_loss: Tensor | None
    token_accuracy: Tensor | None  # the fraction of labels predicted; without a reduction, 1 or 0 for each
    predicted_tokens: Tensor | None  # -1 where the label is ignored


def soft_cap(logits: Tensor, cap: float | None) -> Tensor:
    return logits if cap is None else cap * torch.tanh(logits / cap)


def cross_entropy_reference(
    logits: Tensor,
    target: Tensor,
    ignore_index: int = -100,
    softcap: float | None = None,
    weight: Tensor | None = None,
    smoothing: float = 0.0,
    z_scale: float = 0.0,
    token_scaling: bool = False,
) -> Tensor:
    """The loss of each row. `logits`: [rows, classes]."""
    ignored = target == ignore_index
    logits = soft_cap(upcast(logits).masked_fill(ignored[:, None], 0.0), softcap)  # an ignored row may hold anything
    options: dict[str, Any] = dict(ignore_index=ignore_index, reduction="none")
    weight = None if weight is None else weight.to(logits.dtype)
    loss = F.cross_entropy(logits, target, weight, label_smoothing=smoothing, **options)
    if z_scale:
        loss = loss + (z_scale * logits.logsumexp(1) ** 2).masked_fill(ignored, 0.0)
    return loss * (-F.cross_entropy(logits.detach(), target, **options)).exp() if token_scaling else loss


@jit
def read_logits(pointers: tl.tensor, mask: tl.tensor, SOFTCAP: tl.constexpr) -> tl.tensor:
    """Capped, as float32, and -inf where masked."""
    z = load(pointers, mask)
    if SOFTCAP is not None:
        z = SOFTCAP * (2 * sigmoid(z * (2 / SOFTCAP)) - 1)
    return tl.where(mask, z, float("-inf"))


@jit
def softcap_backward(grad: tl.tensor, z: tl.tensor, SOFTCAP: tl.constexpr) -> tl.tensor:
    """The logits' gradient, from that of the capped logits `z`."""
    if SOFTCAP is not None:
        grad *= 1 - (z / SOFTCAP) * (z / SOFTCAP)
    return grad


@kernel
def _rows(
    logits_ptr: tl.tensor,
    target_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    loss_ptr: tl.tensor,
    z_loss_ptr: tl.tensor,
    predicted_ptr: tl.tensor,
    upstream_ptr: tl.tensor,
    grad_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    mean_weight_ptr: tl.tensor,
    IGNORE: tl.constexpr,
    SOFTCAP: tl.constexpr,
    SMOOTHING: tl.constexpr,
    Z_SCALE: tl.constexpr,
    TOKEN_SCALING: tl.constexpr,
    CLASSES: tl.constexpr,
    STRIDE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One row: its loss if `loss_ptr` is given, then its gradient if `grad_ptr` is, which may be `logits_ptr`."""
    row = tl.program_id(0).to(tl.int64)
    logits_ptr += row * STRIDE
    target = tl.load(target_ptr + row)
    counted = target != IGNORE
    valid = counted & (target >= 0) & (target < CLASSES)
    lanes = tl.arange(0, BLOCK)
    # The loss is -Σ label × log-prob. The labels are `on_target`, and `spread` more in all over every class.
    on_target, spread = 1.0 - SMOOTHING, SMOOTHING
    if weight_ptr is not None:
        on_target *= load(weight_ptr + target, valid)
    if mean_weight_ptr is not None:
        spread *= tl.load(mean_weight_ptr)

    if loss_ptr is not None:
        # Eight neighbours are in one thread. Each such group keeps its own sums, so no thread waits for another.
        peaks, total = tl.full((BLOCK // 8,), LOWEST, tl.float32), tl.zeros((BLOCK // 8,), tl.float32)
        logit_sum, peak_starts = tl.zeros((BLOCK // 8,), tl.float32), tl.zeros((BLOCK // 8,), tl.int32)
        for start in range(0, CLASSES, BLOCK):
            columns = start + lanes
            z = read_logits(logits_ptr + columns, counted & (columns < STRIDE), SOFTCAP)
            z = tl.where(columns < CLASSES, z, float("-inf"))  # reading the row's padding too keeps the loads wide
            groups = z.reshape(BLOCK // 8, 8)
            higher = tl.maximum(peaks, tl.max(groups, 1))
            peak_starts = tl.where(higher > peaks, start, peak_starts)
            terms = tl.exp2((groups - higher[:, None]) * LOG2_E)
            total, peaks = total * tl.exp2((peaks - higher) * LOG2_E) + tl.sum(terms, 1), higher
            if SMOOTHING > 0:
                if weight_ptr is not None:
                    z *= load(weight_ptr + columns, columns < CLASSES)
                logit_sum += tl.sum(tl.where(columns < CLASSES, z, 0.0).reshape(BLOCK // 8, 8), 1)
        row_max = tl.max(peaks)
        log_total = tl.log(tl.where(counted, tl.sum(total * tl.exp2((peaks - row_max) * LOG2_E)), 1.0))
        nll = row_max - read_logits(logits_ptr + target, valid, SOFTCAP) + log_total
        lse = row_max + log_total
        factor = tl.exp(-nll) if TOKEN_SCALING else 1.0
        loss = on_target * nll
        if SMOOTHING > 0:
            loss += spread * lse - SMOOTHING / CLASSES * tl.sum(logit_sum)
        if Z_SCALE > 0:
            loss += Z_SCALE * lse * lse
            tl.store(z_loss_ptr + row, tl.where(counted, Z_SCALE * lse * lse * factor, 0.0))
        tl.store(lse_ptr + row, lse)
        tl.store(loss_ptr + row, tl.where(counted, loss * factor, 0.0))
        if predicted_ptr is not None:
            first = tl.min(tl.where(peaks == row_max, peak_starts + 8 * tl.arange(0, BLOCK // 8), CLASSES))
            group = first + tl.arange(0, 8)
            best = tl.argmax(read_logits(logits_ptr + group, counted & (group < CLASSES), SOFTCAP), 0)
            tl.store(predicted_ptr + row, tl.where(first + best < CLASSES, first + best, 0))
    else:
        lse = tl.load(lse_ptr + row)
        factor = tl.exp(read_logits(logits_ptr + target, valid, SOFTCAP) - lse) if TOKEN_SCALING else 1.0
    if loss_ptr is not None or TOKEN_SCALING:
        tl.debug_barrier()  # every thread has read the target's logit before any overwrites it

    if grad_ptr is not None:
        upstream = tl.load(upstream_ptr + row) * factor
        mass = on_target + spread
        if Z_SCALE > 0:
            mass += 2 * Z_SCALE * lse
        for offset in range(0, CLASSES, BLOCK):
            columns = (CLASSES - 1) // BLOCK * BLOCK - offset + lanes  # from the end, which is still in the cache
            z = read_logits(logits_ptr + columns, counted & (columns < STRIDE), SOFTCAP)
            grad = tl.exp2((z - lse) * LOG2_E) * mass - (columns == target).to(tl.float32) * on_target
            if SMOOTHING > 0:
                each = 1.0 if weight_ptr is None else load(weight_ptr + columns, columns < CLASSES)
                grad -= SMOOTHING / CLASSES * each
            grad = softcap_backward(grad * upstream, z, SOFTCAP)
            store(grad_ptr + row * STRIDE + columns, tl.where(counted, grad, 0.0), columns < STRIDE)


def launch_rows(
    logits: Tensor,
    target: Tensor,
    lse: Tensor,
    ignore_index: int,
    softcap: float | None,
    weight: Tensor | None = None,
    smoothing: float = 0.0,
    z_scale: float = 0.0,
    token_scaling: bool = False,
    *,
    loss: Tensor | None = None,
    z_loss: Tensor | None = None,
    predicted: Tensor | None = None,
    upstream: Tensor | None = None,
    grad: Tensor | None = None,
    classes: int | None = None,
) -> None:
    """Fills the outputs given. `logits` is contiguous, and its columns past `classes` are padding."""
    rows, stride = logits.shape
    block = min(tiles.ROW_TILES["cross_entropy"].elements, next_power_of_2(max(stride, 8)))
    mean_weight = weight.mean() if smoothing and weight is not None else None
    launch(
        _rows,
        (rows,),
        logits,
        logits,
        target,
        lse,
        loss,
        z_loss,
        predicted,
        upstream,
        grad,
        weight,
        mean_weight,
        ignore_index,
        softcap,
        smoothing,
        z_scale,
        token_scaling,
        classes or stride,
        stride,
        block,
        num_warps=tiles.warps("cross_entropy", block, logits.device),
    )


@operator
def _cross_entropy(
    logits: Tensor,
    target: Tensor,
    predict: bool,
    ignore_index: int,
    softcap: float | None,
    weight: Tensor | None,
    smoothing: float,
    z_scale: float,
    token_scaling: bool,
) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor]:
    loss, lse = (logits.new_empty(target.shape, dtype=torch.float32) for _ in range(2))
    z_loss, predicted = torch.empty_like(loss) if z_scale else None, torch.empty_like(target) if predict else None
    terms = ignore_index, softcap, weight, smoothing, z_scale, token_scaling
    launch_rows(logits, target, lse, *terms, loss=loss, z_loss=z_loss, predicted=predicted)
    return loss, z_loss, predicted, lse


def gradient_buffer(logits: Tensor, in_place: bool) -> Tensor:
    """Where the logits' gradient goes. If that is over them, autograd raises for whatever still needs them."""
    if not in_place:
        return torch.empty_like(logits)
    torch.autograd.graph.increment_version(logits)
    return logits.detach()


@operator
def _cross_entropy_backward(
    upstream: Tensor,
    logits: Tensor,
    target: Tensor,
    lse: Tensor,
    weight: Tensor | None,
    in_place: bool,
    ignore_index: int,
    softcap: float | None,
    smoothing: float,
    z_scale: float,
    token_scaling: bool,
) -> Tensor:
    grad = gradient_buffer(logits, in_place)
    terms = ignore_index, softcap, weight, smoothing, z_scale, token_scaling
    launch_rows(logits, target, lse, *terms, upstream=upstream.contiguous(), grad=grad)
    return grad


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        logits: Tensor,
        target: Tensor,
        predict: bool,
        in_place: bool,
        ignore_index: int,
        softcap: float | None,
        weight: Tensor | None,
        smoothing: float,
        z_scale: float,
        token_scaling: bool,
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        loss, z_loss, predicted, lse = _cross_entropy(
            logits, target, predict, ignore_index, softcap, weight, smoothing, z_scale, token_scaling
        )
        ctx.save_for_backward(logits, target, lse, weight)
        ctx.options = in_place, ignore_index, softcap, smoothing, z_scale, token_scaling
        return loss, z_loss, predicted

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor, _z_loss: Any, _predicted: Any) -> tuple[Tensor | None, ...]:
        logits, target, lse, weight = ctx.saved_tensors
        return _cross_entropy_backward(upstream, logits, target, lse, weight, *ctx.options), *[None] * 9


def check_softcap(softcap: float | None) -> None:
    if softcap is not None and not softcap > 0:
        raise ValueError(f"softcap is {softcap}; it must be positive, or None")


def checked_target(
    target: Tensor, shape: torch.Size, classes: int, ignore_index: int, reduction: str, softcap: float | None
) -> Tensor:
    """`target` as a flat int64 vector, after checking the loss's arguments."""
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"reduction is {reduction!r}; it must be 'mean', 'sum' or 'none'")
    check_softcap(softcap)
    if target.is_floating_point() or target.shape != shape:
        raise ValueError(f"target must be integers of shape {tuple(shape)}, not {target.dtype} {tuple(target.shape)}")
    target = target.reshape(-1).long().contiguous()
    valid = (target == ignore_index) | ((target >= 0) & (target < classes))
    require(valid.all(), "a label is outside the vocabulary, and is not the ignore index")
    return target


def checked_terms(
    weight: Tensor | None,
    smoothing: float,
    z_scale: float,
    target: Tensor,
    counted: Tensor,
    classes: int,
    reduction: str,
    like: Tensor,
) -> tuple[Tensor | None, float, float]:
    """The class weights, the smoothing and the z-loss's scale, as the kernel takes them.

    A mean divides the cross-entropy by its targets' weights, but the z-loss by their number. So that one division
    serves both, the weights are scaled to average 1 over the targets.
    """
    if not 0 <= smoothing <= 1:
        raise ValueError(f"label_smoothing is {smoothing}; it must be between 0 and 1")
    if not z_scale >= 0:
        raise ValueError(f"lse_square_scale is {z_scale}; it cannot be negative")
    if weight is not None:
        if weight.shape != (classes,) or not weight.is_floating_point() or weight.device != like.device:
            found = f"{weight.dtype} {list(weight.shape)} on {weight.device}"
            raise ValueError(f"the class weights must be {classes} floats on {like.device}, not {found}")
        if weight.requires_grad and torch.is_grad_enabled():
            raise ValueError("the class weights get no gradient; detach them")
        weight = weight.to(torch.promote_types(like.dtype, torch.float32)).contiguous()
        if reduction == "mean":
            total = torch.where(counted, weight[torch.where(counted, target, 0)], 0.0).sum()
            weight = weight * torch.where(total == 0, 0.0, counted.sum() / total)
    return weight, float(smoothing), float(z_scale)


def reduced(rows: Tensor, counted: Tensor, reduction: str) -> Tensor:
    """`counted` has the shape of the labels."""
    if reduction == "none":
        return rows.reshape(counted.shape)
    return rows.sum() if reduction == "sum" else rows.sum() / counted.sum().clamp(min=1)


def with_extras(
    loss: Tensor,
    z_loss: Tensor | None,
    predicted: Tensor | None,
    target: Tensor,
    ignore_index: int,
    reduction: str,
    requested: tuple[bool, bool, bool],
) -> Tensor | CrossEntropyOutput:
    """The reduced `loss`, alone or with the `requested` extras. `z_loss` and `predicted` have an entry for each row."""
    return_z_loss, return_token_accuracy, return_predicted_tokens = requested
    if not any(requested):
        return loss
    counted, accuracy = target != ignore_index, None
    if return_z_loss:
        z_loss = torch.zeros_like(loss) if z_loss is None else reduced(z_loss.detach(), counted, reduction)
    if predicted is not None:
        predicted = torch.where(counted, predicted.view(target.shape), -1)
        right = (counted & (predicted == target)).to(loss.dtype)
        accuracy = reduced(right, counted, "none" if reduction == "none" else "mean") if return_token_accuracy else None
    return CrossEntropyOutput(
        loss, z_loss if return_z_loss else None, accuracy, predicted if return_predicted_tokens else None
    )


def cross_entropy(
    logits: Tensor,
    target: Tensor,
    *,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: Reduction = "mean",
    label_smoothing: float = 0.0,
    lse_square_scale: float = 0.0,
    softcap: float | None = None,
    use_token_scaling: bool = False,
    in_place: bool = False,
    return_z_loss: bool = False,
    return_token_accuracy: bool = False,
    return_predicted_tokens: bool = False,
) -> Any:
    """The float32 loss of `logits` [..., classes] against class indices `target` [...]. The mean of nothing is 0.

    With `softcap`, the logits first become `softcap * tanh(logits / softcap)`. `weight` and `label_smoothing` are
    torch's. The z-loss adds `lse_square_scale * logsumexp(logits) ** 2`. `use_token_scaling` multiplies a token's loss
    by its target's probability, taken as a constant. `in_place` lets backward write the gradient over the logits.
    With any `return_*`, the result is a `CrossEntropyOutput`.
    """
    classes, predict = logits.shape[-1], return_token_accuracy or return_predicted_tokens
    flat = checked_target(target, logits.shape[:-1], classes, ignore_index, reduction, softcap)
    rows, counted = logits.reshape(flat.shape[0], classes), flat != ignore_index
    terms = checked_terms(weight, label_smoothing, lse_square_scale, flat, counted, classes, reduction, logits)
    if use_triton(rows):
        in_place = in_place and not torch.compiler.is_compiling()  # the compiler plans its own buffers
        losses, z_loss, predicted = _CrossEntropy.apply(
            rows.contiguous(), flat, predict, in_place, ignore_index, softcap, *terms, use_token_scaling
        )
    else:
        losses, z_loss = cross_entropy_reference(rows, flat, ignore_index, softcap, *terms, use_token_scaling), None
        if return_z_loss:  # the z-loss is the loss with all class weights at 0
            only_z = rows.new_zeros(classes), 0.0, lse_square_scale
            z_loss = cross_entropy_reference(rows.detach(), flat, ignore_index, softcap, *only_z, use_token_scaling)
        predicted = soft_cap(upcast(rows), softcap).argmax(1) if predict else None
    loss = reduced(losses, counted.view(target.shape), reduction)
    requested = return_z_loss, return_token_accuracy, return_predicted_tokens
    return with_extras(loss, z_loss, predicted, target, ignore_index, reduction, requested)
