"""Each token's log-probability and entropy, from ready logits or from the output projection's inputs.

With the projection, forward builds the logits a chunk of rows at a time, and the pass that scores them can leave their
gradient in their place, up to a factor for each row. A frozen head uses it at once; a trained one may keep it for
backward. For the other rows, backward builds the logits again, a range of classes at a time. Each range gives its own
rows of the head's gradient, which therefore needs no float32 sum of its own size.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from liger_models.kernels.losses.cross_entropy import (
    checked_target,
    gradient_buffer,
    read_logits,
    soft_cap,
    softcap_backward,
)
from liger_models.kernels.losses.head import (
    LabelledRows,
    add_head_gradients,
    add_hidden_gradient,
    add_weight_gradient,
    checked_head,
    in_chunks,
    logits_into,
    padded,
)
from liger_models.kernels.losses.head_scores import score_head
from liger_models.kernels.losses.row_scores import Options, Scores, block_and_warps, score_rows, weighted
from liger_models.kernels.losses.scaling import owns_saved, scale_into, scaled
from liger_models.kernels.runtime import cdiv, launch, operator, upcast, use_triton
from liger_models.kernels.runtime.language import LOG2_E, kernel, store, tl

CHUNK_LOGITS = 2**29
MIN_CLASSES = 2048  # in a range. With fewer, summing the hidden states' gradient would outweigh the matmul.


class LogprobsAndEntropy(NamedTuple):
    logprobs: Tensor
    entropy: Tensor


def token_logprobs_reference(
    logits: Tensor,
    target: Tensor,
    ignore_index: int = -100,
    temperature: float = 1.0,
    softcap: float | None = None,
    entropy: bool = False,
) -> tuple[Tensor, ...]:
    """Each row's log-prob, and perhaps its entropy. `logits`: [rows, classes]."""
    ignored = (target == ignore_index)[:, None]
    logprobs = (soft_cap(upcast(logits).masked_fill(ignored, 0.0), softcap) / temperature).log_softmax(1)
    results = [logprobs.gather(1, target[:, None].masked_fill(ignored, 0))]
    if entropy:
        results.append(-(logprobs.exp() * logprobs.masked_fill(logprobs.isneginf(), 0.0)).sum(1, keepdim=True))
    return tuple(x.masked_fill(ignored, 0.0)[:, 0] for x in results)


@kernel
def _backward(
    logits_ptr: tl.tensor,
    grad_ptr: tl.tensor,
    target_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    entropy_ptr: tl.tensor,
    dlogprobs_ptr: tl.tensor,
    dentropy_ptr: tl.tensor,
    inv_temperature: float,
    n_first: int,
    stride: int,
    IGNORE: tl.constexpr,
    SOFTCAP: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One block of one row. `grad_ptr` may be `logits_ptr`."""
    blocks = tl.cdiv(stride, BLOCK)
    row = (tl.program_id(0) // blocks).to(tl.int64)
    columns = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    target = tl.load(target_ptr + row)
    counted = target != IGNORE
    z = read_logits(logits_ptr + row * stride + columns, counted & (columns < stride), SOFTCAP)
    logprobs = z * inv_temperature - tl.load(lse_ptr + row)
    probs = tl.exp2(logprobs * LOG2_E)
    grad = ((columns == (target - n_first).to(tl.int32)).to(tl.float32) - probs) * tl.load(dlogprobs_ptr + row)
    if entropy_ptr is not None:
        grad -= tl.where(probs == 0, 0.0, probs * (logprobs + tl.load(entropy_ptr + row))) * tl.load(dentropy_ptr + row)
    grad = softcap_backward(grad * inv_temperature, z, SOFTCAP)
    store(grad_ptr + row * stride + columns, tl.where(counted, grad, 0.0), columns < stride)


def chunk_rows(classes: int, logits: int = 0) -> int:
    """The rows of a chunk of about that many `logits`, or of the usual number if that is more."""
    rows = max(max(logits, CHUNK_LOGITS) // classes, 1)
    return rows if rows < 128 else cdiv(rows, 128) * 128


def _launch_backward(logits: Tensor, grad: Tensor, first: int, tensors: tuple[Any, ...], options: Options) -> None:
    (rows, stride), (ignore_index, temperature, softcap) = logits.shape, options
    tile = block_and_warps("logprobs_backward", stride, logits.device)
    launch(
        _backward,
        (rows * cdiv(stride, tile["BLOCK"]),),
        logits,
        logits,
        grad,
        *tensors,
        1 / temperature,
        first,
        stride,
        ignore_index,
        softcap,
        **tile,
    )


@operator
def _token_logprobs(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    target: Tensor,
    with_entropy: bool,
    frozen: bool,
    keep_logits: int,
    ignore_index: int,
    temperature: float,
    softcap: float | None,
) -> tuple[Tensor, Tensor | None, Tensor, Tensor | None, Tensor | None]:
    """Log-probs, entropy and log-sum-exp. Without a `weight`, `x` is the logits.

    Then each row's factor, and what it multiplies: the gradient by `x` if `frozen`, or by the first rows' logits.
    """
    rows, options = x.shape[0], (ignore_index, temperature, softcap)
    logprobs, lse = (x.new_empty(rows, dtype=torch.float32) for _ in range(2))
    entropy = torch.empty_like(lse) if with_entropy else None
    if weight is None:
        score_rows(x, x.shape[1], options, target, Scores(logprobs, entropy, lse))
        return logprobs, entropy, lse, None, None
    classes, step = weight.shape[0], chunk_rows(weight.shape[0], keep_logits)
    factor = torch.empty_like(lse) if frozen or keep_logits else None
    storage, dx = x.new_empty(min(rows, step), padded(classes)), x.new_empty(x.shape) if frozen else None
    for start in reversed(range(0, rows, step)):  # so that a whole chunk is the one that stays
        chunk = slice(start, start + step)
        scores = Scores(logprobs[chunk], *(None if t is None else t[chunk] for t in (entropy, lse, factor)))
        dlogits = score_head(storage.view(-1), x[chunk], weight, bias, options, target[chunk], scores)
        if dx is not None:
            add_hidden_gradient(dx[chunk], dlogits, weight, first=True)
    return logprobs, entropy, lse, factor, storage if keep_logits else dx


@operator
def _token_logprobs_backward(
    dlogprobs: Tensor,
    dentropy: Tensor | None,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    target: Tensor,
    lse: Tensor,
    entropy: Tensor | None,
    factor: Tensor | None,
    kept: Tensor | None,
    needed: list[bool],
    in_place: bool,
    ignore_index: int,
    temperature: float,
    softcap: float | None,
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    known = 0 if kept is None else kept.shape[0]
    tensors = tuple(None if t is None else t[known:].contiguous() for t in (target, lse, entropy, dlogprobs, dentropy))
    options = ignore_index, temperature, softcap
    if weight is None:
        grad = gradient_buffer(x, in_place)
        _launch_backward(x, grad, 0, tensors, options)
        return grad, None, None
    rows, classes = x.shape[0] - known, weight.shape[0]  # the rows to build again
    dx = x.new_empty(x.shape, dtype=torch.float32 if rows else x.dtype) if needed[0] else None
    dweight = weight.new_empty(weight.shape) if needed[1] else None
    dbias = lse.new_zeros(classes) if needed[2] else None
    if kept is not None and factor is not None:
        factor = weighted(factor[:known], dlogprobs[:known])
        add_head_gradients(dweight, dbias, kept[:, :classes], x[:known], factor, first=True)
        if dx is not None:
            add_hidden_gradient(dx[:known], kept[:, :classes], weight, first=True)
            scale_into(dx[:known], dx[:known], factor)
    step = padded(cdiv(classes, cdiv(classes, max(MIN_CLASSES, CHUNK_LOGITS // max(rows, 1)))))
    storage = (
        kept.view(-1) if in_place and kept is not None and kept.numel() >= rows * step else x.new_empty(rows * step)
    )
    for first in range(0, classes if rows or kept is None else 0, step):
        part = slice(first, first + step)
        buffer, dlogits = logits_into(storage, x[known:], weight[part], None if bias is None else bias[part])
        _launch_backward(buffer, buffer, first, tensors, options)
        if dx is not None:
            add_hidden_gradient(dx[known:], dlogits, weight[part], first=first == 0)
        if dweight is not None:
            add_weight_gradient(dweight[part], dlogits, x[known:], first=kept is None)
        if dbias is not None:
            dbias[part] += dlogits.sum(0, dtype=torch.float32)
    return None if dx is None else dx.to(x.dtype), dweight, dbias


class _TokenLogprobs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        target: Tensor,
        options: Options,
        with_entropy: bool,
        detach_entropy: bool,
        frozen: bool,
        keep_logits: int,
        in_place: bool,
    ) -> tuple[Tensor, Tensor | None]:
        outputs = _token_logprobs(x, weight, bias, target, with_entropy, frozen, keep_logits, *options)
        logprobs, entropy, lse, *prepared = outputs
        inputs = x, weight, bias, target, lse, None if detach_entropy else entropy
        ctx.save_for_backward(*(() if frozen else inputs), *prepared)
        ctx.frozen, ctx.keeps, ctx.in_place, ctx.options = frozen, keep_logits > 0, in_place, options
        return logprobs, entropy

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dlogprobs: Tensor, dentropy: Tensor | None) -> tuple[Tensor | None, ...]:
        if ctx.frozen:
            factor, dx = ctx.saved_tensors
            return scaled(dx, weighted(factor, dlogprobs), dx.dtype), *[None] * 9
        in_place = owns_saved() if ctx.keeps else ctx.in_place
        arguments: Any = (*ctx.saved_tensors, list(ctx.needs_input_grad[:3]), in_place, *ctx.options)
        return *_token_logprobs_backward(dlogprobs, dentropy, *arguments), *[None] * 7


def prepares_gradient(x: Tensor) -> bool:
    """Float16 has too little range: for the exponentials, and for gradients before the caller's loss scale."""
    return torch.is_grad_enabled() and use_triton(x) and x.dtype != torch.float16


def checked_temperature(temperature: float) -> float:
    if not temperature > 0:
        raise ValueError(f"temperature is {temperature}; it must be positive")
    return float(temperature)


def _result(parts: tuple[Tensor, ...], entropy: bool, shaped: Callable[[Tensor], Tensor]) -> Any:
    return LogprobsAndEntropy(shaped(parts[0]), shaped(parts[1])) if entropy else shaped(parts[0])


def token_logprobs(
    logits: Tensor,
    target: Tensor,
    *,
    ignore_index: int = -100,
    temperature: float = 1.0,
    softcap: float | None = None,
    in_place: bool = False,
    return_entropy: bool = False,
) -> Any:
    """`log_softmax(logits / temperature)` at `target` [...], in float32, and 0 where the target is ignored.

    The soft cap comes before the temperature. With `return_entropy` the result is a `LogprobsAndEntropy`, both
    differentiable. `in_place` lets backward write the gradient over the logits [..., classes].
    """
    flat = checked_target(target, logits.shape[:-1], logits.shape[-1], ignore_index, "none", softcap)
    rows = logits.reshape(flat.shape[0], logits.shape[-1])
    options = ignore_index, checked_temperature(temperature), softcap
    if use_triton(rows):
        in_place = in_place and not torch.compiler.is_compiling()  # the compiler plans its own buffers
        parts = _TokenLogprobs.apply(
            rows.contiguous(), None, None, flat, options, return_entropy, False, False, 0, in_place
        )
    else:
        parts = token_logprobs_reference(rows, flat, *options, return_entropy)
    return _result(parts, return_entropy, lambda x: x.reshape(target.shape))


def linear_token_logprobs(
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    *,
    ignore_index: int = -100,
    temperature: float = 1.0,
    softcap: float | None = None,
    skip_ignored: bool = True,
    return_entropy: bool = False,
    detach_entropy: bool = False,
    keep_logits: int = 0,
) -> Any:
    """`token_logprobs(linear(hidden, weight, bias), target, ...)`, without holding the logits.

    `hidden`: [..., width]. `weight`: [classes, width]. Ignored rows are left out before the matmul, which takes one
    host sync; without `skip_ignored`, and under torch.compile, they are computed and masked instead.

    A trained head needs the logits again in backward; about `keep_logits` of them, and at least a chunk if any, are
    kept, not rebuilt. A frozen head needs none. An entropy's gradient needs all rebuilt, which `detach_entropy` spares.
    """
    flat = checked_target(target, hidden.shape[:-1], weight.shape[0], ignore_index, "none", softcap)
    options = ignore_index, checked_temperature(temperature), softcap
    rows = LabelledRows(flat, ignore_index, skip_ignored)
    x, weight, bias = checked_head(rows.select(hidden), weight, bias)
    if keep_logits < 0:
        raise ValueError(f"keep_logits is {keep_logits}; it cannot be negative")
    if use_triton(x):
        prepare = prepares_gradient(x) and (detach_entropy or not return_entropy)
        trained = weight.requires_grad or (bias is not None and bias.requires_grad)
        frozen, keep = prepare and x.requires_grad and not trained, keep_logits if prepare and trained else 0
        parts = _TokenLogprobs.apply(
            x, weight, bias, rows.target, options, return_entropy, detach_entropy, frozen, keep, False
        )
    else:
        w, b = upcast(weight), None if bias is None else upcast(bias)

        def reference(x: Tensor, labels: Tensor) -> tuple[Tensor, ...]:
            return token_logprobs_reference(F.linear(upcast(x), w, b), labels, *options, return_entropy)

        parts = in_chunks(reference, x, rows.target)
    if return_entropy and detach_entropy:
        parts = parts[0], parts[1].detach()
    return _result(parts, return_entropy, lambda x: rows.restore(x).reshape(target.shape))
