"""Rounds trained weights to 16, 8 or 4 bits without undoing the training.

A fine-tune moves a weight by much less than one step of these formats. If the base was stored in the same format,
the nearest value is therefore the base's own. Stochastic rounding keeps the update on average. Elsewhere rounding to
nearest is just as unbiased, with half the variance, so the values themselves decide which is used.

Each function takes the `exact` float32 weights, and the `update` that training made to them: zeros if it is unknown.
"""

import math

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

FP8_BLOCK, MXFP4_BLOCK = 128, 32
# Values spread evenly between the grid's points lie 1/4 of a step from the nearest, on average. At 0.2475 they have
# begun to cluster, and rounding to nearest would lose about 2.5% of the update.
_EVENLY_SPREAD = 0.2475
_EXPONENT_BITS = 0x7F800000


def to_float(exact: Tensor, update: Tensor, dtype: torch.dtype, generator: torch.Generator) -> Tensor:
    if dtype.itemsize >= exact.dtype.itemsize:
        return exact.to(dtype)
    info = torch.finfo(dtype)
    return _round(exact, update, info.eps, max(info.smallest_normal, 2**-100), generator).to(dtype)


def to_fp8(exact: Tensor, update: Tensor, block: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """E4M3 values [..., out, in], and a float32 scale for each block × block. Blocks at the edges may be smaller."""
    (rows, columns), largest = exact.shape[-2:], torch.finfo(torch.float8_e4m3fn).max
    blocks = F.pad(exact.abs(), (0, -columns % block, 0, -rows % block))
    scales = rearrange(blocks, "... (r y) (c x) -> ... r y c x", y=block, x=block).amax((-3, -1)) / largest
    scales = scales.masked_fill(scales == 0, 1.0)
    each = scales.repeat_interleave(block, -1)[..., :columns].repeat_interleave(block, -2)[..., :rows, :]
    return to_float((exact / each).clamp_(-largest, largest), update * each, torch.float8_e4m3fn, generator), scales


def to_mxfp4(exact: Tensor, update: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """The codes and scales of [..., out, in], as `kernels/matmul/dequantize.py` lays them out."""
    blocks = exact.contiguous().unflatten(-1, (-1, MXFP4_BLOCK))
    exponents = (blocks.abs().amax(-1, keepdim=True) / 7).log2().ceil().clamp(-126, 126)
    scaled = blocks / exponents.exp2()
    # The largest code is 6. Doubling a block's scale reaches 8, but moves its small weights off their grid. So a block
    # that has outgrown 6 is doubled only with the chance that keeps its excess on average, and is otherwise clipped.
    clipped = scaled.clamp(-6, 6)
    excess = scaled.sub_(clipped)
    chance = excess.abs().amax(-1, keepdim=True) / 2
    doubled = torch.rand(chance.shape, generator=generator) < chance
    scaled, exponents = torch.where(doubled, (clipped + excess / chance) / 2, clipped), exponents + doubled
    values = _round(scaled, update.reshape(blocks.shape) * exponents.exp2(), 0.5, 1.0, generator)
    size = values.abs()
    codes = torch.minimum(torch.minimum(2 * size, size + 2), size / 2 + 4)  # 0, 0.5, 1, 1.5, 2, 3, 4, 6 -> 0 to 7
    codes = codes.to(torch.uint8) | (values < 0).to(torch.uint8) << 3
    return codes[..., 0::2] | codes[..., 1::2] << 4, (exponents + 127)[..., 0].to(torch.uint8)


def _round(exact: Tensor, update: Tensor, eps: float, smallest_normal: float, generator: torch.Generator) -> Tensor:
    """To the grid of a floating-point format, whose step is `eps` times the power of two below the value."""
    step = (exact.view(torch.int32) & _EXPONENT_BITS).view(torch.float32).clamp_(min=smallest_normal).mul_(eps)
    steps = exact / step
    rounded = steps.round()
    if (steps - rounded).abs_().mean() <= _EVENLY_SPREAD:
        rounded = steps.floor()
        rounded += torch.rand(exact.shape, generator=generator) < steps - rounded
    _balance(rounded.view(-1), (rounded - steps).view(-1), (update * step).reshape(-1))
    return rounded.mul_(step)


def _balance(rounded: Tensor, error: Tensor, update: Tensor) -> None:
    """Rounds a few values the other way, until the errors no longer add to the update or take from it.

    Unbiased errors still do so by chance, by as much as a short run's whole update. Turning about the square root of
    their number cancels that. Those with the largest errors are turned, which adds the least noise.
    """
    if not (excess := error.dot(update)):
        return
    culprits = error * update.sign() * excess.sign()  # the size of the error, where it adds to the excess
    sizes, index = culprits.topk(min(2 * math.isqrt(len(error)), len(error)))
    index = index[sizes > 0]
    remaining = F.pad(update[index].abs().cumsum(0), (1, 0)) - excess.abs()
    index = index[: int(remaining.abs().argmin())]
    rounded[index] -= error[index].sign()
