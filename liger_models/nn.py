"""The kernels as modules."""

from liger_models.architectures.norms import LayerNorm, RMSNorm
from liger_models.layers import AddRMSNorm, DyT, Embedding, GeGLUMLP, GroupNorm, PolyNorm, Softmax, Sparsemax, SwiGLUMLP
from liger_models.losses.modules import (
    CrossEntropyLoss,
    GRPOLoss,
    JSDLoss,
    KLDivLoss,
    LinearCosineLoss,
    LinearCPOLoss,
    LinearCrossEntropyLoss,
    LinearDPOLoss,
    LinearGRPOLoss,
    LinearJSDLoss,
    LinearKTOLoss,
    LinearORPOLoss,
    LinearSimPOLoss,
    TVDLoss,
)

__all__ = [
    "AddRMSNorm",
    "CrossEntropyLoss",
    "DyT",
    "Embedding",
    "GRPOLoss",
    "GeGLUMLP",
    "GroupNorm",
    "JSDLoss",
    "KLDivLoss",
    "LayerNorm",
    "LinearCPOLoss",
    "LinearCosineLoss",
    "LinearCrossEntropyLoss",
    "LinearDPOLoss",
    "LinearGRPOLoss",
    "LinearJSDLoss",
    "LinearKTOLoss",
    "LinearORPOLoss",
    "LinearSimPOLoss",
    "PolyNorm",
    "RMSNorm",
    "Softmax",
    "Sparsemax",
    "SwiGLUMLP",
    "TVDLoss",
]
