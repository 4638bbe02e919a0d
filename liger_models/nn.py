"""The kernels as modules."""

from liger_models.architectures.norms import LayerNorm, RMSNorm
from liger_models.layers import AddRMSNorm, DyT, Embedding, GeGLUMLP, GroupNorm, PolyNorm, Softmax, Sparsemax, SwiGLUMLP

__all__ = [
    "AddRMSNorm",
    "DyT",
    "Embedding",
    "GeGLUMLP",
    "GroupNorm",
    "LayerNorm",
    "PolyNorm",
    "RMSNorm",
    "Softmax",
    "Sparsemax",
    "SwiGLUMLP",
]
