"""The head and its cross-entropy, with all three matmuls in FP8.

Logits are far more sensitive to rounding than a layer's output is, so three things differ from a projection.

- The hidden states share a large mean. Its logits are computed in 16 bits, and only the rest is rounded.
- The weights' scale is dithered by batch. Training would otherwise adapt to one rounding, which evaluation lacks.
- Each row of the logits' gradient is divided by its target's entry, 1 - p, which E5M2 then holds exactly. Probabilities
  down to a billionth of it survive. The row's factor is applied in 16 bits, outside the matmuls.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from liger_models.kernels.losses.cross_entropy import launch_rows, read_logits, soft_cap, softcap_backward
from liger_models.kernels.losses.head import checked_head
from liger_models.kernels.losses.scaling import scaled_saved
from liger_models.kernels.matmul.fp8_projection import ScaleCache
from liger_models.kernels.matmul.fp8_quantize import (
    E4M3,
    E5M2,
    encode,
    quantize,
    round_reference,
    store_transposed,
    tile_indices,
)
from liger_models.kernels.runtime import cdiv, launch, use_triton
from liger_models.kernels.runtime.language import LOG2_E, kernel, load, tl

CHUNK_ROWS = 4096  # whose logits exist at once
SPAN_ROWS = 8192  # that one matmul sums into the head's gradient; it cannot add onto its output
UNIT = 2.0**15  # the code of a target's entry
TILE = 64, 128, 4  # rows, columns and warps

Results = tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]


def _dither(target: Tensor, counted: Tensor) -> Tensor:
    """A gain between 1/2 and 1, log-uniform over batches. The labels decide it, so resuming is exact."""
    return torch.exp2((target * counted).sum() * 40503 % 65536 / -65536).float()


def _centred(hidden: Tensor, counted: Tensor) -> tuple[Tensor, Tensor]:
    """The counted rows less their mean, and that mean. Other rows become 0, so padding changes no scale."""
    total = hidden.where(counted[:, None], 0.0).sum(0, dtype=torch.float32)
    mean = (total / counted.sum().clamp(min=1)).to(hidden.dtype)
    return (hidden - mean).where(counted[:, None], 0.0), mean


def _row_factors(loss: Tensor, counted: Tensor) -> Tensor:
    """1 - p for each row's target, but not so small that float32's error in p would matter."""
    return (-torch.expm1(-loss)).clamp(min=2.0**-10) * counted


def _weighted(hidden: Tensor, factors: Tensor) -> Tensor:
    return torch.mul(hidden, factors, out=torch.empty_like(hidden)).masked_fill_(factors == 0, 0.0)


@torch.no_grad()
def fp8_cross_entropy_reference(
    hidden: Tensor, weight: Tensor, target: Tensor, ignore_index: int, softcap: float | None, scale: Tensor
) -> Results:
    """Each row's loss and prediction, and the gradients of `scale` times the losses' sum, from whole logits."""
    counted, dtype = target != ignore_index, hidden.dtype
    centred, mean = _centred(hidden, counted)
    rounded = round_reference(weight, E4M3, _dither(target, counted))
    logits = soft_cap((round_reference(centred, E4M3) @ rounded.T + weight @ mean).to(dtype).float(), softcap)
    loss = F.cross_entropy(logits, target, ignore_index=ignore_index, reduction="none")
    factors = _row_factors(loss, counted)[:, None]
    grad = logits.softmax(1).scatter_add_(1, (target * counted)[:, None], -torch.ones_like(factors))
    grad *= torch.where(counted[:, None], UNIT / factors, 0.0)
    if softcap is not None:
        grad *= 1 - (logits / softcap) ** 2
    grad = grad.to(E5M2.dtype).float().mul_(scale / UNIT)
    dweight = (grad.T @ round_reference(_weighted(hidden, factors), E4M3)).to(dtype) if weight.requires_grad else None
    return loss, logits.argmax(1), (grad @ rounded * factors).to(dtype), dweight


@kernel
def _gradient_codes(
    logits_ptr: tl.tensor,
    target_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    factors_ptr: tl.tensor,
    codes_ptr: tl.tensor,
    transposed_ptr: tl.tensor,
    n_rows: tl.tensor,
    pitch: tl.tensor,
    SOFTCAP: tl.constexpr,
    UNIT: tl.constexpr,
    LARGEST: tl.constexpr,
    CLASSES: tl.constexpr,
    STRIDE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A tile of the logits' gradient in both layouts, with zeros in the padding.

    Neighbouring programs go down the rows, so that together they write long runs of the transpose.
    """
    row, column = tl.program_id(0) * ROWS, tl.program_id(1) * COLUMNS
    down, across = tile_indices(ROWS, COLUMNS)
    rows, columns = row + down, column + across
    real, corner, at = rows < n_rows, row.to(tl.int64) * STRIDE + column, down * STRIDE + across
    factor = load(factors_ptr + rows, real)
    target = tl.load(target_ptr + rows, mask=real, other=0).to(tl.int32)
    z = read_logits(logits_ptr + corner + at, real, SOFTCAP)
    grad = tl.exp2((z - load(lse_ptr + rows, real)) * LOG2_E) - (columns == target).to(tl.float32)
    grad = softcap_backward(grad * (UNIT / factor), z, SOFTCAP)
    grad = tl.where((factor != 0) & (columns < CLASSES), grad, 0.0)
    tl.store(codes_ptr + corner + at, encode(grad, codes_ptr.dtype.element_ty, LARGEST), mask=real)
    if transposed_ptr is not None:
        store_transposed(transposed_ptr + (column.to(tl.int64) * pitch + row), grad, pitch, ROWS, COLUMNS, LARGEST)


def encode_gradient(
    logits: Tensor,
    target: Tensor,
    lse: Tensor,
    factors: Tensor,
    transposed: Tensor | None,
    softcap: float | None,
    classes: int,
) -> Tensor:
    (n_rows, stride), (rows, columns, warps) = logits.shape, TILE
    codes = torch.empty_like(logits, dtype=E5M2.dtype)
    launch(
        _gradient_codes,
        (cdiv(n_rows, 128) * 128 // rows, stride // columns),
        logits,
        logits,
        target,
        lse,
        factors,
        codes,
        transposed,
        n_rows,
        0 if transposed is None else transposed.stride(0),
        softcap,
        UNIT,
        E5M2.largest,
        classes,
        stride,
        rows,
        columns,
        num_warps=warps,
    )
    return codes


def _in_chunks(
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    ignore_index: int,
    softcap: float | None,
    scale: Tensor,
    predict: bool,
    cache: ScaleCache,
) -> Results:
    """As the reference. The vocabulary is padded with zeros to a size that cuBLASLt takes."""
    (rows, classes), dtype, counted = (len(hidden), len(weight)), hidden.dtype, target != ignore_index
    input_guess, weight_guess, weighted_guess = cache.on(hidden.device)
    (centred, mean), gain = _centred(hidden, counted), _dither(target, counted)
    x = quantize([centred], E4M3, input_guess)
    w = quantize([weight.contiguous()], E4M3, weight_guess, transposed=True, padded=True, gains=[gain])
    weight_scale, code_scale, stride = w.scale / gain, scale / UNIT, len(w.codes)
    bias = F.pad(weight @ mean, (0, stride - classes))
    loss, lse, factors = (hidden.new_empty(rows, dtype=torch.float32) for _ in range(3))
    predicted, dhidden, dweight = torch.empty_like(target) if predict else None, torch.empty_like(centred), None
    del centred

    for first in range(0, rows, SPAN_ROWS):
        span = slice(first, min(first + SPAN_ROWS, rows))
        pitch = cdiv(span.stop - first, 128) * 128
        transposed = hidden.new_empty(stride, pitch, dtype=E5M2.dtype) if weight.requires_grad else None
        for start in range(first, span.stop, CHUNK_ROWS):
            chunk = slice(start, start + CHUNK_ROWS)
            logits = torch._scaled_mm(x.codes[chunk], w.codes.T, x.scale, weight_scale, bias, None, dtype, True)
            per_row, guesses = (target[chunk], lse[chunk]), None if predicted is None else predicted[chunk]
            launch_rows(logits, *per_row, ignore_index, softcap, loss=loss[chunk], predicted=guesses, classes=classes)
            factors[chunk] = _row_factors(loss[chunk], counted[chunk])
            part = None if transposed is None else transposed[:, start - first :]
            codes = encode_gradient(logits, *per_row, factors[chunk], part, softcap, classes)
            del logits, part
            # Without fast accumulation, whose short sum would drop the many small probabilities.
            product = torch._scaled_mm(codes, w.transposed.T, code_scale, weight_scale, None, None, dtype)
            torch.mul(product, factors[chunk, None], out=dhidden[chunk])
            del codes
        if transposed is not None:
            weighted = quantize(
                [_weighted(hidden[span], factors[span, None])], E4M3, weighted_guess, codes=False, transposed=True
            )
            operands = transposed[:classes], weighted.transposed.T, code_scale, weighted.scale
            product = torch._scaled_mm(*operands, None, None, dtype)
            dweight = product if dweight is None else dweight.add_(product)
            del transposed, operands, product
    return loss, predicted, dhidden, dweight


class _TotalLoss(torch.autograd.Function):
    """Forward computes the gradients too."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, scale: Tensor, *options: Any) -> tuple[Tensor, Tensor | None]:
        target, ignore_index, softcap, predict, cache = options
        arguments = hidden, weight, target, ignore_index, softcap, scale
        loss, predicted, *grads = (
            _in_chunks(*arguments, predict, cache) if use_triton(hidden) else fp8_cross_entropy_reference(*arguments)
        )
        ctx.save_for_backward(*grads)
        return loss.sum() * scale, predicted if predict else None

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor, _predicted: Any) -> tuple[Tensor | None, ...]:
        grads = [None if grad is None else scaled_saved(grad, upstream, grad.dtype) for grad in ctx.saved_tensors]
        return *grads, *[None] * 6


@torch._disable_dynamo
def fp8_head_loss(
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    cache: ScaleCache,
    *,
    scale: Tensor,
    ignore_index: int = -100,
    softcap: float | None = None,
    predict: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """As `head_loss` with a `scale`, for at least one row, and a width that is a multiple of 16."""
    hidden, weight, _ = checked_head(hidden, weight, None)
    with torch.autocast("cpu" if hidden.is_meta else hidden.device.type, enabled=False):
        return _TotalLoss.apply(
            hidden.contiguous(), weight, scale.float(), target, ignore_index, softcap, predict, cache
        )
