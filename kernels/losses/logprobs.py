"""Each token's log-probability and entropy, from ready logits or from the output projection's inputs.

With the projection, the logits are built a range of classes at a time, in forward and again in backward. Each range
gives its own rows of the head's gradient whole, so that the gradient needs no float32 sum of its own size. A frozen
head needs the logits only once.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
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
    add_hidden_gradient,
    add_weight_gradient,
    checked_head,
    in_chunks,
    logits_into,
    padded,
    scaled,
)
from liger_models.kernels.runtime import cdiv, launch, next_power_of_2, operator, tiles, upcast, use_triton
from liger_models.kernels.runtime.language import LOG2_E, LOWEST, jit, kernel, store, tl

Options = tuple[int, float, float | None]  # the ignore index, the temperature and the soft cap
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


@jit
def groups(BLOCK: tl.constexpr) -> tl.tensor:
    """A block's columns, in rows of the eight neighbours that one thread loads."""
    return tl.arange(0, BLOCK // 8)[:, None] * 8 + tl.arange(0, 8)[None, :]


@jit
def online_logsumexp(z: tl.tensor, running_max: tl.tensor, total: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """A step of a running log-sum-exp. Each of the `groups` has its own, so that no thread waits for another."""
    peak = tl.maximum(running_max, tl.max(z, 1))
    return peak, total * tl.exp2((running_max - peak) * LOG2_E) + tl.sum(tl.exp2((z - peak[:, None]) * LOG2_E), 1)


@jit
def _shifted(total: tl.tensor, moment: tl.tensor, shift: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Σ exp(z) and Σ z exp(z), once `shift` is added to every z."""
    factor = tl.exp2(shift * LOG2_E)
    return factor * total, factor * moment + factor * total * shift


@kernel
def _forward(
    logits_ptr: tl.tensor,
    target_ptr: tl.tensor,
    state_ptr: tl.tensor,
    logprobs_ptr: tl.tensor,
    entropy_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    inv_temperature: float,
    n_first: int,
    n_classes: int,
    stride: int,
    IGNORE: tl.constexpr,
    SOFTCAP: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Adds one row's classes from `n_first` on to its `state`, and writes the results for all those seen so far."""
    row = tl.program_id(0).to(tl.int64)
    logits_ptr += row * stride
    state_ptr += row * 4
    target = tl.load(target_ptr + row)
    counted, later = target != IGNORE, n_first > 0
    running_max = tl.full((BLOCK // 8,), LOWEST, tl.float32)
    total, moment = tl.zeros_like(running_max), tl.zeros_like(running_max)
    for start in range(0, n_classes, BLOCK):
        columns = start + groups(BLOCK)
        z = read_logits(logits_ptr + columns, counted & (columns < stride), SOFTCAP) * inv_temperature
        z = tl.where(columns < n_classes, z, float("-inf"))
        peak, new_total = online_logsumexp(z, running_max, total)
        if entropy_ptr is not None:
            z -= peak[:, None]
            terms = tl.exp2(z * LOG2_E)
            moment = _shifted(total, moment, running_max - peak)[1] + tl.sum(tl.where(terms == 0, 0.0, terms * z), 1)
        running_max, total = peak, new_total

    before = tl.load(state_ptr, later, LOWEST)
    top = tl.maximum(before, tl.max(running_max))
    total, moment = _shifted(total, moment, running_max - top)
    mass, weighted = _shifted(tl.load(state_ptr + 1, later, 0.0), tl.load(state_ptr + 2, later, 0.0), before - top)
    mass += tl.sum(total)
    here = counted & (target >= n_first) & (target < n_first + n_classes)
    chosen = read_logits(logits_ptr + (target - n_first), here, SOFTCAP) * inv_temperature
    chosen = tl.where(here, chosen, tl.load(state_ptr + 3, later, 0.0))
    log_mass = tl.log(mass)
    if entropy_ptr is not None:
        weighted += tl.sum(moment)
        tl.store(entropy_ptr + row, tl.where(counted, log_mass - weighted / mass, 0.0))
    tl.store(logprobs_ptr + row, tl.where(counted, chosen - top - log_mass, 0.0))
    tl.store(lse_ptr + row, top + log_mass)
    tl.debug_barrier()  # every thread has read the state before any overwrites it
    tl.store(state_ptr, top)
    tl.store(state_ptr + 1, mass)
    tl.store(state_ptr + 2, weighted)
    tl.store(state_ptr + 3, chosen)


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


def _ranges(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Ranges of classes, and their logits with and without padding. Without a `weight`, `x` is the logits."""
    if weight is None:
        yield slice(0, x.shape[1]), x, x
        return
    rows, classes = x.shape[0], weight.shape[0]
    step = padded(cdiv(classes, cdiv(classes, max(MIN_CLASSES, CHUNK_LOGITS // max(rows, 1)))))
    storage = x.new_empty(rows * step)
    for first in range(0, classes, step):
        part = slice(first, first + step)
        yield part, *logits_into(storage, x, weight[part], None if bias is None else bias[part])


def _tile(stride: int, device: torch.device) -> dict[str, int]:
    block = min(tiles.ROW_TILES["logprobs"].elements, next_power_of_2(max(stride, 8)))
    return dict(BLOCK=block, num_warps=tiles.warps("logprobs", block, device))


def _launch_forward(logits: Tensor, first: int, classes: int, tensors: tuple[Any, ...], options: Options) -> None:
    (rows, stride), (ignore_index, temperature, softcap) = logits.shape, options
    launch(
        _forward,
        (rows,),
        logits,
        logits,
        *tensors,
        1 / temperature,
        first,
        classes,
        stride,
        ignore_index,
        softcap,
        **_tile(stride, logits.device),
    )


def _launch_backward(logits: Tensor, grad: Tensor, first: int, tensors: tuple[Any, ...], options: Options) -> None:
    (rows, stride), (ignore_index, temperature, softcap) = logits.shape, options
    tile = _tile(stride, logits.device)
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
    ignore_index: int,
    temperature: float,
    softcap: float | None,
) -> tuple[Tensor, Tensor | None, Tensor]:
    logprobs, lse = (x.new_empty(target.shape, dtype=torch.float32) for _ in range(2))
    entropy, state = torch.empty_like(lse) if with_entropy else None, lse.new_empty(x.shape[0], 4)
    tensors, options = (target, state, logprobs, entropy, lse), (ignore_index, temperature, softcap)
    for part, buffer, logits in _ranges(x, weight, bias):
        _launch_forward(buffer, part.start, logits.shape[1], tensors, options)
    return logprobs, entropy, lse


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
    needed: list[bool],
    in_place: bool,
    ignore_index: int,
    temperature: float,
    softcap: float | None,
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    tensors = target, lse, entropy, dlogprobs.contiguous(), None if dentropy is None else dentropy.contiguous()
    options = ignore_index, temperature, softcap
    if weight is None:
        grad = gradient_buffer(x, in_place)
        _launch_backward(x, grad, 0, tensors, options)
        return grad, None, None
    dx = x.new_empty(x.shape, dtype=torch.float32) if needed[0] else None
    dweight = weight.new_empty(weight.shape) if needed[1] else None
    dbias = lse.new_empty(weight.shape[0]) if needed[2] else None
    for part, buffer, dlogits in _ranges(x, weight, bias):
        _launch_backward(buffer, buffer, part.start, tensors, options)
        if dx is not None:
            add_hidden_gradient(dx, dlogits, weight[part], first=part.start == 0)
        if dweight is not None:
            add_weight_gradient(dweight[part], dlogits, x, first=True)
        if dbias is not None:
            dbias[part] = dlogits.sum(0, dtype=torch.float32)
    return None if dx is None else dx.to(x.dtype), dweight, dbias


@operator
def _logprobs_and_grads(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    ignore_index: int,
    temperature: float,
    softcap: float | None,
) -> tuple[Tensor, Tensor]:
    """Each row's log-prob and its derivative by that row, a chunk of rows at a time."""
    rows, classes, options = x.shape[0], weight.shape[0], (ignore_index, temperature, softcap)
    step = cdiv(max(CHUNK_LOGITS // classes, 1), 128) * 128
    logprobs, grads, chunk_rows = x.new_empty(rows, dtype=torch.float32), x.new_empty(x.shape), min(rows, step)
    state, lse, ones = logprobs.new_empty(chunk_rows, 4), logprobs.new_empty(chunk_rows), logprobs.new_ones(chunk_rows)
    storage = x.new_empty(chunk_rows * padded(classes))
    for start in range(0, rows, step):
        chunk = slice(start, start + step)
        buffer, logits = logits_into(storage, x[chunk], weight, bias)
        _launch_forward(buffer, 0, classes, (target[chunk], state, logprobs[chunk], None, lse), options)
        _launch_backward(buffer, buffer, 0, (target[chunk], lse, None, ones, None), options)
        add_hidden_gradient(grads[chunk], logits, weight, first=True)
    return logprobs, grads


class _TokenLogprobs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        target: Tensor,
        in_place: bool,
        ignore_index: int,
        temperature: float,
        softcap: float | None,
        with_entropy: bool,
    ) -> tuple[Tensor, Tensor | None]:
        options = ignore_index, temperature, softcap
        logprobs, entropy, lse = _token_logprobs(x, weight, bias, target, with_entropy, *options)
        ctx.save_for_backward(x, weight, bias, target, lse, entropy)
        ctx.options = in_place, *options
        return logprobs, entropy

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dlogprobs: Tensor, dentropy: Tensor | None) -> tuple[Tensor | None, ...]:
        x, weight, bias, target, lse, entropy = ctx.saved_tensors
        needed = list(ctx.needs_input_grad[:3])
        grads = _token_logprobs_backward(
            dlogprobs, dentropy, x, weight, bias, target, lse, entropy, needed, *ctx.options
        )
        return *grads, *[None] * 6


class _FrozenHead(torch.autograd.Function):
    """Forward computes each log-prob's gradient by its row. Backward only scales it, and needs no logits."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, options: Options) -> Tensor:
        logprobs, grads = _logprobs_and_grads(x, weight, bias, target, *options)
        ctx.save_for_backward(grads)
        return logprobs

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        (grads,) = ctx.saved_tensors
        return scaled(grads, upstream[:, None], grads.dtype), None, None, None, None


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
    options = ignore_index, checked_temperature(temperature), softcap, return_entropy
    if use_triton(rows):
        in_place = in_place and not torch.compiler.is_compiling()  # the compiler plans its own buffers
        parts = _TokenLogprobs.apply(rows.contiguous(), None, None, flat, in_place, *options)
    else:
        parts = token_logprobs_reference(rows, flat, *options)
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
) -> Any:
    """`token_logprobs(linear(hidden, weight, bias), target, ...)`, without holding the logits.

    `hidden`: [..., width]. `weight`: [classes, width]. Ignored rows are left out before the matmul, which takes one
    host sync; without `skip_ignored`, and under torch.compile, they are computed and masked instead.
    """
    flat = checked_target(target, hidden.shape[:-1], weight.shape[0], ignore_index, "none", softcap)
    options = ignore_index, checked_temperature(temperature), softcap, return_entropy
    rows = LabelledRows(flat, ignore_index, skip_ignored)
    x, weight, bias = checked_head(rows.select(hidden), weight, bias)
    frozen = x.requires_grad and not (weight.requires_grad or (bias is not None and bias.requires_grad))
    # Float16 gradients underflow unless the caller's loss scale is applied before they are rounded.
    if use_triton(x) and frozen and torch.is_grad_enabled() and not return_entropy and x.dtype != torch.float16:
        parts: tuple[Tensor, ...] = (_FrozenHead.apply(x, weight, bias, rows.target, options[:3]),)
    elif use_triton(x):
        parts = _TokenLogprobs.apply(x, weight, bias, rows.target, False, *options)
    else:
        w, b = upcast(weight), None if bias is None else upcast(bias)
        parts = in_chunks(lambda x, y: token_logprobs_reference(F.linear(upcast(x), w, b), y, *options), x, rows.target)
    return _result(parts, return_entropy, lambda x: rows.restore(x).reshape(target.shape))
