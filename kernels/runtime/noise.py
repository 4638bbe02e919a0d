"""Random bits as a hash of a counter, the same in a kernel and in its reference."""

from __future__ import annotations

from torch import Tensor

from liger_models.kernels.runtime.language import jit, tl

MASK = 0xFFFFFFFF


def scramble_reference(x: Tensor) -> Tensor:
    """32 well-mixed bits from the low 32 of each int64."""
    x = x & MASK
    x = ((x ^ (x >> 16)) * 0x21F0AAAD) & MASK
    x = ((x ^ (x >> 15)) * 0x735A2D97) & MASK
    return x ^ (x >> 15)


@jit
def scramble(x: tl.tensor) -> tl.tensor:
    x = x.to(tl.uint32)
    x = (x ^ (x >> 16)) * 0x21F0AAAD
    x = (x ^ (x >> 15)) * 0x735A2D97
    return x ^ (x >> 15)
