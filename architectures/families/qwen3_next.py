"""Qwen3-Next: Qwen3.5's MoE with fused projections in the delta-rule layers, and dense layers as in Qwen3's MoE."""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from liger_models.architectures.config import config_dataclass
from liger_models.architectures.delta_net import GatedDeltaNet
from liger_models.architectures.families.qwen3_5 import Qwen3_5MoeTextConfig, Qwen3_5Text
from liger_models.architectures.fusion import apply_linears
from liger_models.architectures.mlp import MLP
from liger_models.architectures.shared_expert import SharedExpertMixture
from liger_models.kernels.runtime import labels


@config_dataclass
class Qwen3NextConfig(Qwen3_5MoeTextConfig):
    model_type = "qwen3_next"
    architecture = "Qwen3NextForCausalLM"
    FIXED: ClassVar[dict[str, Any]] = Qwen3_5MoeTextConfig.FIXED | {"use_sliding_window": False}

    vocab_size: int = 151936
    intermediate_size: int = 5632
    num_hidden_layers: int = 48
    num_experts: int = 512
    num_experts_per_tok: int = 10
    norm_topk_prob: bool = True
    decoder_sparse_step: int = 1
    mlp_only_layers: list[int] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_positive("decoder_sparse_step")


class Qwen3NextDeltaNet(GatedDeltaNet):
    """Both projections are grouped by key head: its query and key, and then what its value heads need."""

    def add_projections(self, hidden_size: int) -> None:
        self.in_proj_qkvz = nn.Linear(hidden_size, sum(self.widths) + self.widths[2], bias=False)
        self.in_proj_ba = nn.Linear(hidden_size, 2 * self.value_heads, bias=False)

    def ungroup(self, qkvz: Tensor) -> tuple[Tensor, Tensor]:
        sizes = [width // self.key_heads for width in (*self.widths, self.widths[2])]
        *qkv, z = qkvz.unflatten(1, (self.key_heads, -1)).split(sizes, -1)
        return torch.cat([x.flatten(1) for x in qkv], 1), z.clone(memory_format=torch.contiguous_format).flatten(1)

    def project(self, x: Tensor) -> tuple[Tensor, ...]:
        (qkvz,), (ba,) = apply_linears(x, self.in_proj_qkvz, kind="qkv"), apply_linears(x, self.in_proj_ba)
        wide = self.ungroup(qkvz)
        if labels.recomputes("qkv") and labels.is_labelled(qkvz):
            labels.label(wide, self.ungroup, qkvz)
        return *wide, *(gate.flatten(1) for gate in ba.unflatten(1, (self.key_heads, 2, -1)).unbind(2))


class Qwen3Next(Qwen3_5Text):
    config_class = Qwen3NextConfig
    delta_net = Qwen3NextDeltaNet

    def mlp(self, config: Qwen3NextConfig, index: int) -> nn.Module:
        dense = index in (config.mlp_only_layers or ()) or (index + 1) % config.decoder_sparse_step
        return MLP(config) if dense else SharedExpertMixture(config, normalize=config.norm_topk_prob)
