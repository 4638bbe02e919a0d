"""The output projection and its cross-entropy in one op, a chunk of rows at a time, so the logits never exist whole."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from liger_models.kernels.cross_entropy import Reduction, checked_target, cross_entropy_reference, launch_rows, soft_cap
from liger_models.kernels.runtime import autocast, cdiv, operator, upcast, use_triton

# Every chunk reads and writes the head's whole gradient. At thousands of rows, the matmul hides that traffic.
CHUNK_ROWS = 4096
REFERENCE_CHUNK_ROWS = 512


def linear_cross_entropy_reference(
    hidden: Tensor, weight: Tensor, target: Tensor, bias: Tensor | None = None,
    ignore_index: int = -100, softcap: float | None = None,
) -> Tensor:  # fmt: skip
    """The loss of each row, from whole logits."""
    return cross_entropy_reference(F.linear(hidden, weight, bias), target, ignore_index, softcap)


def _score_reference(
    logits: Tensor, target: Tensor, ignore_index: int, softcap: float | None,
    loss: Tensor, predicted: Tensor | None, upstream: Tensor | None,
) -> None:  # fmt: skip
    """What the kernel does to a chunk: fills `loss` and `predicted`, and turns the logits into their gradient."""
    ignored = (target == ignore_index)[:, None]
    index = target[:, None].masked_fill(ignored, 0)
    capped = soft_cap(upcast(logits), softcap)
    logprobs = capped.log_softmax(-1)
    loss.copy_((-logprobs.gather(1, index)).masked_fill(ignored, 0.0)[:, 0])
    if predicted is not None:
        predicted.copy_(capped.argmax(-1))
    if upstream is not None:
        grad = logprobs.exp_().scatter_add_(1, index, torch.full_like(loss[:, None], -1.0)).mul_(upstream[:, None])
        if softcap is not None:
            grad *= 1 - (capped / softcap) ** 2
        logits.copy_(grad.masked_fill_(ignored, 0.0))


def _add_product(total: Tensor, a: Tensor, b: Tensor, first: bool) -> None:
    """`total += a @ b`, rounded only to `total`'s dtype. The `first` call ignores what `total` holds."""
    if a.dtype != total.dtype and a.is_cuda:
        torch.addmm(total, a, b, beta=int(not first), out_dtype=total.dtype, out=total)
    else:
        total.addmm_(a.to(total.dtype), b.to(total.dtype), beta=int(not first))


@operator
def _linear_cross_entropy(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, upstream: Tensor | None,
    ignore_index: int, softcap: float | None, predict: bool, needed: list[bool],
) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor | None, Tensor | None]:  # fmt: skip
    """Each row's loss and prediction, and the `needed` gradients of `hidden`, `weight` and `bias` under `upstream`."""
    rows, classes, triton = hidden.shape[0], weight.shape[0], use_triton(hidden)
    limit = CHUNK_ROWS if triton else REFERENCE_CHUNK_ROWS
    wide = torch.promote_types(hidden.dtype, torch.float32)
    loss, lse = hidden.new_empty(rows, dtype=wide), hidden.new_empty(rows, dtype=wide)
    predicted = torch.empty_like(target) if predict else None
    dhidden = hidden.new_empty(hidden.shape) if needed[0] else None
    # Several chunks are summed in float32, so that the error does not grow with their number.
    dweight = weight.new_empty(weight.shape, dtype=wide if rows > limit else weight.dtype) if needed[1] else None
    dbias = loss.new_zeros(classes) if needed[2] else None
    padded = hidden.new_empty(min(rows, limit), cdiv(classes, 64) * 64)  # rows stay aligned for any vocabulary

    for start in range(0, max(rows, 1), limit):
        chunk = slice(start, start + limit)
        x, labels = hidden[chunk], target[chunk]
        buffer = padded[: x.shape[0]]
        logits = buffer[:, :classes]
        logits.addmm_(x, weight.T, beta=0)
        if bias is not None:
            logits += bias
        guess, scale = (None if t is None else t[chunk] for t in (predicted, upstream))
        if triton:
            launch_rows(
                buffer, labels, lse[chunk], ignore_index, softcap, loss=loss[chunk], predicted=guess,
                upstream=scale, grad=None if scale is None else buffer, classes=classes,
            )  # fmt: skip
        else:
            _score_reference(logits, labels, ignore_index, softcap, loss[chunk], guess, scale)
        if dhidden is not None:
            torch.mm(logits, weight, out=dhidden[chunk])
        if dweight is not None:
            _add_product(dweight, logits.T, x, first=start == 0)
        if dbias is not None:
            dbias += logits.sum(0, dtype=wide)
    return loss, predicted, dhidden, dweight, dbias


class _RowLosses(torch.autograd.Function):
    """A loss for each row. Their weights are unknown until backward, which therefore builds the logits again."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor,
        ignore_index: int, softcap: float | None, predict: bool,
    ) -> tuple[Tensor, Tensor | None]:  # fmt: skip
        ctx.save_for_backward(hidden, weight, bias, target)
        ctx.ignore_index, ctx.softcap = ignore_index, softcap
        return _linear_cross_entropy(hidden, weight, bias, target, None, ignore_index, softcap, predict, [False] * 3)[
            :2
        ]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor, _: Tensor | None) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, target = ctx.saved_tensors
        needed = list(ctx.needs_input_grad[:3])
        grads = _linear_cross_entropy(
            hidden, weight, bias, target, upstream.contiguous(), ctx.ignore_index, ctx.softcap, False, needed
        )[2:]
        return *grads, None, None, None, None


class _TotalLoss(torch.autograd.Function):
    """`scale` times the sum of the losses. The gradients are found in forward, while each chunk's logits are there."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, scale: Tensor,
        ignore_index: int, softcap: float | None, predict: bool,
    ) -> tuple[Tensor, Tensor | None]:  # fmt: skip
        needed = [hidden.requires_grad, weight.requires_grad, bias is not None and bias.requires_grad]
        loss, predicted, *grads = _linear_cross_entropy(
            hidden,
            weight,
            bias,
            target,
            scale.expand(target.shape).contiguous(),
            ignore_index,
            softcap,
            predict,
            needed,
        )
        ctx.save_for_backward(*grads)
        ctx.dtype = hidden.dtype
        return loss.sum() * scale, predicted

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor, _: Tensor | None) -> tuple[Tensor | None, ...]:
        grads = [None if grad is None else _scaled(grad, upstream, ctx.dtype) for grad in ctx.saved_tensors]
        return *grads, None, None, None, None, None


@operator
def _scaled(x: Tensor, factor: Tensor, dtype: torch.dtype) -> Tensor:
    """Scales and rounds in one pass, with no float32 copy of the head's gradient."""
    return torch.mul(x, factor.reshape([1] * x.ndim), out=torch.empty_like(x, dtype=dtype))


def head_loss(
    hidden: Tensor, weight: Tensor, target: Tensor, bias: Tensor | None = None, *, scale: Tensor | None = None,
    ignore_index: int = -100, softcap: float | None = None, predict: bool = False,
) -> tuple[Tensor, Tensor | None]:  # fmt: skip
    """Each row's loss, or their sum times the 0-dim `scale`; and with `predict`, each row's likeliest class.

    `hidden` is [rows, width] and `target` comes from `checked_target`. Every row is computed, and nothing syncs.
    """
    hidden, weight, bias = autocast(hidden), autocast(weight), None if bias is None else autocast(bias)
    if weight.ndim != 2 or weight.shape[1] != hidden.shape[1] or weight.dtype != hidden.dtype:
        raise ValueError(
            f"weight must be {hidden.dtype} [classes, {hidden.shape[1]}], not {weight.dtype} {list(weight.shape)}"
        )
    if bias is not None and bias.shape != weight.shape[:1]:
        raise ValueError(f"bias has shape {tuple(bias.shape)}, but there are {weight.shape[0]} classes")
    trained = torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in (hidden, weight, bias))
    # Float16 gradients underflow unless the caller's loss scale is applied before they are rounded.
    if scale is not None and trained and hidden.dtype != torch.float16:
        return _TotalLoss.apply(hidden, weight, bias, target, scale, ignore_index, softcap, predict)
    losses, predicted = _RowLosses.apply(hidden, weight, bias, target, ignore_index, softcap, predict)
    return losses if scale is None else losses.sum() * scale, predicted


def linear_cross_entropy(
    hidden: Tensor, weight: Tensor, target: Tensor, bias: Tensor | None = None, *, ignore_index: int = -100,
    reduction: Reduction = "mean", softcap: float | None = None,
) -> Tensor:  # fmt: skip
    """`cross_entropy(linear(hidden, weight, bias), target)`, without holding the logits.

    `hidden`: [..., width]. `weight`: [classes, width]. `target`: [...]. Ignored rows are left out before the matmul,
    which takes one host sync; under torch.compile they are computed and masked instead.
    """
    flat = checked_target(target, hidden.shape[:-1], weight.shape[0], ignore_index, reduction, softcap)
    rows, counted = hidden.reshape(flat.shape[0], hidden.shape[-1]), flat != ignore_index
    index = None if torch.compiler.is_compiling() else counted.nonzero()[:, 0]
    if index is None:
        rows = rows.masked_fill(~counted[:, None], 0.0)
    elif len(index) < len(flat):
        rows, flat = rows.index_select(0, index), flat[index]
    count = counted.sum().clamp(min=1).to(torch.promote_types(hidden.dtype, torch.float32))
    scale = None if reduction == "none" else 1 / count if reduction == "mean" else torch.ones_like(count)
    loss, _ = head_loss(rows, weight, flat, bias, scale=scale, ignore_index=ignore_index, softcap=softcap)
    if reduction != "none":
        return loss
    if index is not None:
        loss = loss.new_zeros(counted.shape).index_copy(0, index, loss)
    return loss.reshape(target.shape)
