"""The head's gradients for a loss over sequences or pairs of them, with the logits built only once.

A token's weight in such a loss depends on its own group alone. So once a chunk of whole groups is scored, the loss
itself gives their weights, while the chunk's logits are still there.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from liger_models.kernels.losses.cross_entropy import checked_target
from liger_models.kernels.losses.head import (
    add_head_gradients,
    add_hidden_gradient,
    checked_head,
    padded,
    sum_dtype,
)
from liger_models.kernels.losses.head_scores import score_head
from liger_models.kernels.losses.logprobs import (
    checked_temperature,
    chunk_rows,
    linear_token_logprobs,
    prepares_gradient,
)
from liger_models.kernels.losses.row_scores import Options, Scores
from liger_models.kernels.losses.scaling import scale_into, scaled_saved

# Up to this many are summed in the head's dtype, like as many micro-batches. In float32 the sum would take as much
# memory as half of their logits.
PLAIN_CHUNKS = 4


def _chunks(sizes: list[int], most: int) -> list[slice]:
    """Runs of whole groups of those `sizes`, each of at `most` that many rows unless it is one group."""
    starts, end = [0], 0
    for size in filter(None, sizes):
        if end and end + size - starts[-1] > most:
            starts.append(end)
        end += size
    return list(map(slice, starts, [*starts[1:], end]))


def _gradient(loss: Callable[[Tensor], Tensor], logprobs: Tensor) -> Tensor:
    # The hooks shield this small graph from a caller's, such as `checkpoint`'s, which would run forward again.
    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach):
        leaf = logprobs.detach().requires_grad_()
        return torch.autograd.grad(loss(leaf), leaf)[0]


class _Grouped(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        target: Tensor,
        order: Tensor,
        chunks: list[slice],
        loss: Callable[[Tensor], Tensor],
        options: Options,
    ) -> tuple[Tensor, Tensor]:
        needed, classes, labels = ctx.needs_input_grad, len(weight), target[order]
        logprobs, (values, factor) = (
            x.new_zeros(len(x), dtype=torch.float32),
            x.new_empty(2, len(order), dtype=torch.float32),
        )
        storage = x.new_empty(max(chunk.stop - chunk.start for chunk in chunks) * padded(classes))
        dx = x.new_empty(len(order), x.shape[1]) if needed[0] else None
        dtype = weight.dtype if len(chunks) <= PLAIN_CHUNKS else sum_dtype(None, weight, len(chunks))
        dweight = weight.new_empty(weight.shape, dtype=dtype) if needed[1] else None
        dbias = values.new_zeros(classes) if needed[2] else None
        for chunk in chunks:
            index = order[chunk]
            rows = x.index_select(0, index)
            scores = Scores(values[chunk], factor=factor[chunk])
            dlogits = score_head(storage, rows, weight, bias, options, labels[chunk], scores)
            if dx is not None:  # first, so that the GPU has work while the host runs the loss
                add_hidden_gradient(dx[chunk], dlogits, weight, first=True)
            factor[chunk] *= _gradient(loss, logprobs.index_copy_(0, index, values[chunk]))[index]
            add_head_gradients(dweight, dbias, dlogits, rows, factor[chunk], first=chunk.start == 0)
        ctx.save_for_backward(dx, factor, order, dweight, dbias)
        ctx.mark_non_differentiable(logprobs)
        ctx.shape, ctx.dtype = x.shape, x.dtype
        return logprobs, logprobs.new_zeros(())

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, _logprobs: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        dx, factor, order, *grads = ctx.saved_tensors
        if dx is not None:
            whole = dx.new_empty(ctx.shape) if dx.shape == ctx.shape else dx.new_zeros(ctx.shape)
            dx = scale_into(whole, dx, factor * upstream, order)
        return dx, *(None if grad is None else scaled_saved(grad, upstream, ctx.dtype) for grad in grads), *[None] * 5


def grouped_logprobs(
    loss: Callable[[Tensor], Tensor],
    group: int,
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None,
    *,
    ignore_index: int = -100,
    temperature: float = 1.0,
    softcap: float | None = None,
    skip_ignored: bool = True,
) -> tuple[Tensor, Tensor | None]:
    """`linear_token_logprobs` for `loss`, and perhaps a zero to add to that, which then carries the gradient instead.

    `target` is [group × n, tokens], and sequences i, n + i, ... are a group. `loss` is called on log-probs of which
    some groups' are still 0, so its gradient by one group must not depend on another's.
    """
    options: dict[str, Any] = dict(ignore_index=ignore_index, temperature=temperature, softcap=softcap)
    hidden, weight, bias = checked_head(hidden, weight, bias)
    trained, most = weight.requires_grad or (bias is not None and bias.requires_grad), chunk_rows(len(weight))
    rows = target.numel()
    if trained and rows > most and prepares_gradient(hidden) and not torch.compiler.is_compiling():
        flat = checked_target(target, hidden.shape[:-1], len(weight), ignore_index, "none", softcap)
        order = torch.arange(rows, device=flat.device).view(group, -1, target.shape[1]).transpose(0, 1).flatten(1)
        sizes, x = [order.shape[1]] * len(order), hidden.flatten(0, 1)
        if skip_ignored:
            counted = flat[order] != ignore_index
            sizes = counted.sum(1).tolist()
            order = order.flatten()[torch.nonzero_static(counted.flatten(), size=sum(sizes))[:, 0]]
        else:
            x = torch.where((flat != ignore_index)[:, None], x, 0.0)  # an ignored row may hold anything
        rows = sum(sizes)
        if rows > most and max(sizes) <= 2 * most:
            arguments = order.flatten(), _chunks(sizes, most), lambda values: loss(values.view(target.shape))
            scoring = ignore_index, checked_temperature(temperature), softcap
            logprobs, carrier = _Grouped.apply(x, weight, bias, flat, *arguments, scoring)
            return logprobs.view(target.shape), carrier
    options |= dict(skip_ignored=skip_ignored, keep_logits=rows * len(weight) if rows <= most else 0)
    return linear_token_logprobs(hidden, weight, target, bias, **options), None
