"""The kernels as functions. None changes its inputs. On a GPU they run Triton; elsewhere, their PyTorch references."""

from liger_models.kernels.attention.flash import attention
from liger_models.kernels.attention.spans import attention_spans
from liger_models.kernels.delta.convolution import causal_conv
from liger_models.kernels.delta.gated_norm import gated_rms_norm
from liger_models.kernels.delta.rule import gated_delta_rule
from liger_models.kernels.delta.spans import delta_spans
from liger_models.kernels.layers.activation import geglu, gelu, swiglu
from liger_models.kernels.layers.dyt import dyt
from liger_models.kernels.layers.embedding import embedding
from liger_models.kernels.layers.group_norm import group_norm
from liger_models.kernels.layers.layer_norm import add_layer_norm, layer_norm
from liger_models.kernels.layers.mrope import mrope
from liger_models.kernels.layers.poly_norm import poly_norm
from liger_models.kernels.layers.rms_norm import add_rms_norm, rms_norm
from liger_models.kernels.layers.rope import qk_norm_rope, rope
from liger_models.kernels.layers.softmax import softmax
from liger_models.kernels.layers.sparsemax import sparsemax
from liger_models.kernels.losses.cross_entropy import CrossEntropyOutput, cross_entropy
from liger_models.kernels.losses.distillation import DistillationOutput, linear_cosine_loss, linear_jsd_loss
from liger_models.kernels.losses.divergence import jsd, kl_div, tvd
from liger_models.kernels.losses.linear_cross_entropy import linear_cross_entropy
from liger_models.kernels.losses.logprobs import LogprobsAndEntropy, linear_token_logprobs, token_logprobs
from liger_models.kernels.matmul.int2_matmul import int2_matmul, pack_int2, unpack_int2
from liger_models.losses.linear import (
    grpo_loss,
    linear_cpo_loss,
    linear_dpo_loss,
    linear_grpo_loss,
    linear_kto_loss,
    linear_orpo_loss,
    linear_simpo_loss,
)
from liger_models.losses.reductions import LossAndMetrics

__all__ = [
    "CrossEntropyOutput",
    "DistillationOutput",
    "LogprobsAndEntropy",
    "LossAndMetrics",
    "add_layer_norm",
    "add_rms_norm",
    "attention",
    "attention_spans",
    "causal_conv",
    "cross_entropy",
    "delta_spans",
    "dyt",
    "embedding",
    "gated_delta_rule",
    "gated_rms_norm",
    "geglu",
    "gelu",
    "group_norm",
    "grpo_loss",
    "int2_matmul",
    "jsd",
    "kl_div",
    "layer_norm",
    "linear_cosine_loss",
    "linear_cpo_loss",
    "linear_cross_entropy",
    "linear_dpo_loss",
    "linear_grpo_loss",
    "linear_jsd_loss",
    "linear_kto_loss",
    "linear_orpo_loss",
    "linear_simpo_loss",
    "linear_token_logprobs",
    "mrope",
    "pack_int2",
    "poly_norm",
    "qk_norm_rope",
    "rms_norm",
    "rope",
    "softmax",
    "sparsemax",
    "swiglu",
    "token_logprobs",
    "tvd",
    "unpack_int2",
]
