"""LayerNorm, alone or after a residual add. Its Triton kernels are RMSNorm's, with `CENTER` set."""

from torch import Tensor

from liger_models.kernels.layers.rms_norm import check_shapes, fused_norm
from liger_models.kernels.runtime import upcast, use_triton


def layer_norm_reference(x: Tensor, weight: Tensor, bias: Tensor | None = None, eps: float = 1e-5) -> Tensor:
    centered = upcast(x) - upcast(x).mean(-1, keepdim=True)
    y = centered * (centered.pow(2).mean(-1, keepdim=True) + eps).rsqrt() * weight
    return (y if bias is None else y + bias).to(x.dtype)


def add_layer_norm(
    x: Tensor, residual: Tensor | None, weight: Tensor, bias: Tensor | None = None, eps: float = 1e-5
) -> tuple[Tensor, Tensor]:
    """`layer_norm(x + residual)` and `x + residual`, in one pass. A `residual` of None counts as 0."""
    check_shapes(x, residual, weight, bias)
    if use_triton(x):
        return fused_norm(x, residual, weight, bias, eps, center=True)
    total = x if residual is None else x + residual
    return layer_norm_reference(total, weight, bias, eps), total


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor | None = None, eps: float = 1e-5) -> Tensor:
    """`(x - mean(x)) / std(x) * weight + bias` over the last axis, in `x`'s dtype."""
    return add_layer_norm(x, None, weight, bias, eps)[0]
