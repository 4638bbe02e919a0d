"""Norm modules, and the residual add that is fused into them."""

import torch
from torch import Tensor, nn

from liger_models.architectures.fusion import is_plain
from liger_models.kernels.delta.gated_norm import gated_rms_norm
from liger_models.kernels.layers.layer_norm import add_layer_norm
from liger_models.kernels.layers.rms_norm import Casting, add_rms_norm


class RMSNorm(nn.Module):
    """Scales by `weight + offset`, which starts at `initial`. `functional.rms_norm` explains `casting`."""

    initial = 1.0

    def __init__(self, hidden_size: int, eps: float = 1e-6, *, offset: float = 0.0, casting: Casting = "llama") -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.full((hidden_size,), 1.0 - offset))
        self.eps, self.offset, self.casting = eps, offset, casting

    def reset_parameters(self) -> None:
        nn.init.constant_(self.weight, self.initial - self.offset)

    def add_and_forward(self, x: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor]:
        return add_rms_norm(x, residual, self.weight, self.eps, offset=self.offset, casting=self.casting)

    def forward(self, x: Tensor) -> Tensor:
        return self.add_and_forward(x, None)[0]

    def extra_repr(self) -> str:
        return f"{self.weight.shape[0]}, eps={self.eps}, offset={self.offset}, casting={self.casting!r}"


class GatedRMSNorm(nn.Module):
    """`functional.gated_rms_norm`. The weight starts at 1."""

    def __init__(self, hidden_size: int, eps: float = 1e-6) -> None:
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.ones(hidden_size)), eps

    def reset_parameters(self) -> None:
        nn.init.ones_(self.weight)

    def forward(self, x: Tensor, gate: Tensor) -> Tensor:
        return gated_rms_norm(x, gate, self.weight, self.eps)

    def extra_repr(self) -> str:
        return f"{self.weight.shape[0]}, eps={self.eps}"


class LayerNorm(nn.LayerNorm):
    """`torch.nn.LayerNorm` over the last axis."""

    def __init__(self, hidden_size: int, eps: float = 1e-5, *, bias: bool = True) -> None:
        super().__init__(hidden_size, eps, bias=bias)

    def add_and_forward(self, x: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor]:
        return add_layer_norm(x, residual, self.weight, self.bias, self.eps)

    def forward(self, x: Tensor) -> Tensor:
        return self.add_and_forward(x, None)[0]


def add_and_norm(norm: RMSNorm | LayerNorm, x: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor]:
    """`norm(x + residual)` and `x + residual`."""
    if is_plain(norm, RMSNorm) or is_plain(norm, LayerNorm):
        return norm.add_and_forward(x, residual)
    total = x if residual is None else x + residual
    return norm(total), total
