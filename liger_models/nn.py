"""The kernels as modules."""

from liger_models.architectures.norms import LayerNorm, RMSNorm

__all__ = ["LayerNorm", "RMSNorm"]
