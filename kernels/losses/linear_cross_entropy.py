"""The output projection and its cross-entropy in one op, a chunk of rows at a time, so the logits never exist whole."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from liger_models.kernels.losses.cross_entropy import (
    Reduction,
    checked_target,
    checked_terms,
    cross_entropy_reference,
    launch_rows,
    soft_cap,
    with_extras,
)
from liger_models.kernels.losses.head import (
    Gradients,
    LabelledRows,
    check_accum_dtype,
    checked_head,
    logits_into,
    padded,
    sum_dtype,
)
from liger_models.kernels.losses.head_scores import score_head
from liger_models.kernels.losses.row_scores import Scores, weighted
from liger_models.kernels.losses.scaling import scaled_saved
from liger_models.kernels.runtime import operator, upcast, use_triton

# Every chunk reads and writes the head's whole gradient. At thousands of rows, the matmul hides that traffic.
CHUNK_ROWS = 4096
REFERENCE_CHUNK_ROWS = 512
LOW_MEMORY_CHUNK_ROWS = 2048
LOW_MEMORY_CHUNKS = 16  # up to this many are summed in the head's own dtype, as micro-batches are


class _Options(NamedTuple):
    """The last arguments of `_linear_cross_entropy`."""

    ignore_index: int
    softcap: float | None
    smoothing: float
    z_scale: float
    token_scaling: bool
    accum_dtype: torch.dtype | None
    low_memory: bool


def linear_cross_entropy_reference(
    hidden: Tensor, weight: Tensor, target: Tensor, bias: Tensor | None = None, **options: Any
) -> Tensor:
    """The loss of each row, from whole logits."""
    return cross_entropy_reference(F.linear(hidden, weight, bias), target, **options)


def _score_reference(
    logits: Tensor,
    target: Tensor,
    ignore_index: int,
    softcap: float | None,
    weight: Tensor | None,
    smoothing: float,
    z_scale: float,
    token_scaling: bool,
    *,
    loss: Tensor,
    z_loss: Tensor | None,
    predicted: Tensor | None,
    upstream: Tensor | None,
) -> None:
    """What the kernel does to a chunk: fills the outputs, and turns the logits into their gradient."""
    ignored = (target == ignore_index)[:, None]
    index = target[:, None].masked_fill(ignored, 0)
    capped = soft_cap(upcast(logits), softcap)
    logprobs = capped.log_softmax(-1)
    chosen, weight = logprobs.gather(1, index), capped.new_ones(capped.shape[1]) if weight is None else weight
    on_target, spread = (1 - smoothing) * weight[index], smoothing / len(weight) * weight
    factor = chosen.exp() if token_scaling else 1.0
    losses, mass = -on_target * chosen, on_target + spread.sum()
    if smoothing:
        losses -= (logprobs * spread).sum(1, keepdim=True)
    if z_loss is not None:
        lse = capped.logsumexp(1, keepdim=True)
        losses, mass = losses + z_scale * lse**2, mass + 2 * z_scale * lse
        z_loss.copy_((z_scale * lse**2 * factor).masked_fill(ignored, 0.0)[:, 0])
    loss.copy_((losses * factor).masked_fill(ignored, 0.0)[:, 0])
    if predicted is not None:
        predicted.copy_(capped.argmax(-1))
    if upstream is not None:
        grad = logprobs.exp_()
        if smoothing or z_scale:
            grad.mul_(mass).sub_(spread).scatter_add_(1, index, -on_target).mul_(upstream[:, None] * factor)
        else:
            grad.scatter_add_(1, index, torch.full_like(chosen, -1.0)).mul_(upstream[:, None] * factor * on_target)
        if softcap is not None:
            grad *= 1 - (capped / softcap) ** 2
        logits.copy_(grad.masked_fill_(ignored, 0.0))


@operator
def _linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    ce_weight: Tensor | None,
    upstream: Tensor | None,
    predict: bool,
    needed: list[bool],
    ignore_index: int,
    softcap: float | None,
    smoothing: float,
    z_scale: float,
    token_scaling: bool,
    accum_dtype: torch.dtype | None,
    low_memory: bool,
) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor | None, Tensor | None, Tensor | None]:
    """Each row's loss, z-loss and prediction, and the `needed` gradients of `hidden`, `weight` and `bias`."""
    rows, classes, triton = hidden.shape[0], weight.shape[0], use_triton(hidden)
    limit = (LOW_MEMORY_CHUNK_ROWS if low_memory else CHUNK_ROWS) if triton else REFERENCE_CHUNK_ROWS
    accum_dtype = weight.dtype if low_memory and rows <= LOW_MEMORY_CHUNKS * limit else accum_dtype
    wide_sum = needed[1] and sum_dtype(accum_dtype, weight, 2) != weight.dtype
    if triton and wide_sum and limit < rows <= limit + weight.shape[1]:
        limit = rows  # the extra logits take less memory than a float32 sum would add
    wide = torch.promote_types(hidden.dtype, torch.float32)
    loss, lse = hidden.new_empty(rows, dtype=wide), hidden.new_empty(rows, dtype=wide)
    z_loss, predicted = torch.empty_like(loss) if z_scale else None, torch.empty_like(target) if predict else None
    grads = Gradients(hidden, weight, needed, limit, accum_dtype)
    storage = hidden.new_empty(min(rows, limit) * padded(classes))
    terms = ignore_index, softcap, ce_weight, smoothing, z_scale, token_scaling
    scoring = ignore_index, 1.0, softcap
    per_row = dict(loss=loss, z_loss=z_loss, predicted=predicted, upstream=upstream)
    # A plain loss is a log-prob, whose gradient takes one pass over the logits. Float16 has too little range for that.
    one_pass = (
        triton and hidden.dtype != torch.float16 and ce_weight is None and not (smoothing or z_scale or token_scaling)
    )

    for start in range(0, max(rows, 1), limit):
        chunk = slice(start, start + limit)
        parts: dict[str, Any] = {name: None if x is None else x[chunk] for name, x in per_row.items()}
        if one_pass:
            factor = None if upstream is None else torch.empty_like(lse[chunk])
            scores = Scores(loss[chunk], factor=factor, predicted=parts["predicted"])
            dlogits = score_head(storage, hidden[chunk], weight, bias, scoring, target[chunk], scores)
            grads.add(chunk, dlogits, None if factor is None else -weighted(factor, parts["upstream"]))
            continue
        buffer, logits = logits_into(storage, hidden[chunk], weight, bias)
        if triton:
            grad = None if upstream is None else buffer
            launch_rows(buffer, target[chunk], lse[chunk], *terms, **parts, grad=grad, classes=classes)
        else:
            _score_reference(logits, target[chunk], *terms, **parts)
        grads.add(chunk, logits)
    loss = 0 - loss if one_pass else loss  # negation would give ignored rows -0
    return loss, z_loss, predicted, grads.dhidden, grads.dweight, grads.dbias


class _RowLosses(torch.autograd.Function):
    """A loss for each row. Their weights are unknown until backward, which therefore recomputes the logits."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        target: Tensor,
        ce_weight: Tensor | None,
        predict: bool,
        options: _Options,
    ) -> tuple[Tensor | None, ...]:
        ctx.save_for_backward(hidden, weight, bias, target, ce_weight)
        ctx.options = options
        return _linear_cross_entropy(hidden, weight, bias, target, ce_weight, None, predict, [False] * 3, *options)[:3]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor, _z_loss: Any, _predicted: Any) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, target, ce_weight = ctx.saved_tensors
        needed = list(ctx.needs_input_grad[:3])
        grads = _linear_cross_entropy(
            hidden, weight, bias, target, ce_weight, upstream.contiguous(), False, needed, *ctx.options
        )[3:]
        return *grads, None, None, None, None


class _TotalLoss(torch.autograd.Function):
    """`scale` times the sum of the losses. Forward computes the gradients too, from each chunk's logits."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        target: Tensor,
        ce_weight: Tensor | None,
        scale: Tensor,
        predict: bool,
        options: _Options,
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        needed = [hidden.requires_grad, weight.requires_grad, bias is not None and bias.requires_grad]
        upstream = scale.expand(target.shape).contiguous()
        loss, z_loss, predicted, *grads = _linear_cross_entropy(
            hidden, weight, bias, target, ce_weight, upstream, predict, needed, *options
        )
        ctx.save_for_backward(*grads)
        ctx.dtype = hidden.dtype
        return loss.sum() * scale, z_loss, predicted

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor, _z_loss: Any, _predicted: Any) -> tuple[Tensor | None, ...]:
        grads = [None if grad is None else scaled_saved(grad, upstream, ctx.dtype) for grad in ctx.saved_tensors]
        return *grads, None, None, None, None, None


def _losses(
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None,
    ce_weight: Tensor | None,
    scale: Tensor | None,
    predict: bool,
    options: _Options,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Each row's loss, or their sum times `scale`; and each row's z-loss and prediction."""
    trained = torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in (hidden, weight, bias))
    # Float16 gradients underflow unless the caller's loss scale is applied before they are rounded.
    if scale is not None and trained and hidden.dtype != torch.float16:
        return _TotalLoss.apply(hidden, weight, bias, target, ce_weight, scale, predict, options)
    losses, z_loss, predicted = _RowLosses.apply(hidden, weight, bias, target, ce_weight, predict, options)
    return losses if scale is None else losses.sum() * scale, z_loss, predicted


def head_loss(
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    *,
    scale: Tensor | None = None,
    ignore_index: int = -100,
    softcap: float | None = None,
    predict: bool = False,
    low_memory: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """Each row's loss, or their sum times the 0-dim `scale`; and with `predict`, each row's likeliest class.

    `hidden` is [rows, width] and `target` comes from `checked_target`. Every row is computed, and nothing syncs.
    `low_memory` takes smaller chunks, and sums the head's gradient over them in its own dtype.
    """
    hidden, weight, bias = checked_head(hidden, weight, bias)
    options = _Options(ignore_index, softcap, 0.0, 0.0, False, None, low_memory)
    loss, _, predicted = _losses(hidden, weight, target, bias, None, scale, predict, options)
    return loss, predicted


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    *,
    ce_weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: Reduction = "mean",
    label_smoothing: float = 0.0,
    lse_square_scale: float = 0.0,
    softcap: float | None = None,
    use_token_scaling: bool = False,
    accum_dtype: torch.dtype | None = None,
    skip_ignored: bool = True,
    return_z_loss: bool = False,
    return_token_accuracy: bool = False,
    return_predicted_tokens: bool = False,
) -> Any:
    """`cross_entropy(linear(hidden, weight, bias), target, weight=ce_weight, ...)`, without holding the logits.

    `hidden`: [..., width]. `weight`: [classes, width]. `target`: [...]. Ignored rows are left out before the matmul,
    which takes one host sync; without `skip_ignored`, and under torch.compile, they are computed and masked instead.
    The head's gradient is summed over chunks in `accum_dtype`, by default float32.
    """
    classes, predict = weight.shape[0], return_token_accuracy or return_predicted_tokens
    flat = checked_target(target, hidden.shape[:-1], classes, ignore_index, reduction, softcap)
    rows = LabelledRows(flat, ignore_index, skip_ignored)
    ce_weight, smoothing, z_scale = checked_terms(
        ce_weight, label_smoothing, lse_square_scale, flat, rows.mask, classes, reduction, hidden
    )
    count = rows.mask.sum().clamp(min=1).to(torch.promote_types(hidden.dtype, torch.float32))
    scale = None if reduction == "none" else 1 / count if reduction == "mean" else torch.ones_like(count)
    x, weight, bias = checked_head(rows.select(hidden), weight, bias)
    check_accum_dtype(accum_dtype, weight)
    options = _Options(ignore_index, softcap, smoothing, z_scale, use_token_scaling, accum_dtype, low_memory=False)
    loss, z_loss, predicted = _losses(x, weight, rows.target, bias, ce_weight, scale, predict, options)
    loss = rows.restore(loss).reshape(target.shape) if scale is None else loss
    z_loss, predicted = (None if x is None else rows.restore(x.detach()) for x in (z_loss, predicted))
    requested = return_z_loss, return_token_accuracy, return_predicted_tokens
    return with_extras(loss, z_loss, predicted, target, ignore_index, reduction, requested)
