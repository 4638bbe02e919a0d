"""A frozen matrix that is held in E4M3, so that no step has to round it.

`codes` is [..., out, in], rounded as `quantize` would round it. The float32 `scales` [..., out] repeat its one scale,
so that they are split and sharded as the rows are.
"""

from collections.abc import Sequence
from functools import reduce

import torch
from torch import Tensor

from liger_models.kernels.matmul.fp8_quantize import E4M3, Quantized, quantize


def is_held_in_fp8(weight: Tensor) -> bool:
    return weight.dtype == E4M3.dtype


def to_codes(rows: Tensor, scale: Tensor) -> Tensor:
    return (rows.float() * (1 / scale)).to(E4M3.dtype)


def from_codes(codes: Tensor, scales: Tensor | None, dtype: torch.dtype) -> Tensor:
    assert scales is not None
    return codes.to(dtype).mul_(scales[..., None])


def scale_of(scales: Tensor | None) -> Tensor:
    assert scales is not None
    return scales.flatten()[0]


def transposed(codes: Sequence[Tensor], scales: Sequence[Tensor | None]) -> Quantized:
    """These matrices stacked and transposed, for the input's gradient, with the largest of their scales."""
    each, parts = [scale_of(part) for part in scales], [part.flatten(0, -2) for part in codes]
    common = reduce(torch.maximum, each)
    return quantize(parts, E4M3, common, exact=True, codes=False, transposed=True, stacked=True, gains=each)
