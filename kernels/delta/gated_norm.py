"""RMSNorm of each head, times SiLU of a gate."""

from __future__ import annotations

import torch.nn.functional as F
from torch import Tensor

from liger_models.kernels.layers.rms_norm import check_shapes, rms_norm_reference
from liger_models.kernels.runtime import upcast


def gated_rms_norm_reference(x: Tensor, gate: Tensor, weight: Tensor, eps: float = 1e-6) -> Tensor:
    return (rms_norm_reference(upcast(x), weight, eps, casting="gemma") * F.silu(upcast(gate))).to(x.dtype)


def gated_rms_norm(x: Tensor, gate: Tensor, weight: Tensor, eps: float = 1e-6) -> Tensor:
    """`x / rms(x) * weight * silu(gate)` over the last axis, rounded once to `x`'s dtype."""
    check_shapes(x, None, weight)
    if gate.shape != x.shape:
        raise ValueError(f"gate has shape {tuple(gate.shape)}, but x has shape {tuple(x.shape)}")
    return gated_rms_norm_reference(x, gate, weight, eps)
