"""The kernels as functions. None changes its inputs. On a GPU they run Triton; elsewhere, their PyTorch references."""

from liger_models.kernels.activation import geglu, gelu, swiglu
from liger_models.kernels.attention import attention
from liger_models.kernels.cross_entropy import cross_entropy
from liger_models.kernels.layer_norm import add_layer_norm, layer_norm
from liger_models.kernels.linear_cross_entropy import linear_cross_entropy
from liger_models.kernels.rms_norm import add_rms_norm, rms_norm
from liger_models.kernels.rope import qk_norm_rope, rope
from liger_models.kernels.spans import attention_spans

__all__ = [
    "add_layer_norm",
    "add_rms_norm",
    "attention",
    "attention_spans",
    "cross_entropy",
    "geglu",
    "gelu",
    "layer_norm",
    "linear_cross_entropy",
    "qk_norm_rope",
    "rms_norm",
    "rope",
    "swiglu",
]
