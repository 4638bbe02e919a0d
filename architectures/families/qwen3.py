"""Qwen3: Llama with an RMSNorm on each query and key head, before the rotation. Its MoE models route the MLP."""

from typing import ClassVar

from torch import Tensor, nn

from liger_models.architectures.attention import Attention, norm_and_rotate
from liger_models.architectures.config import config_dataclass
from liger_models.architectures.context import Context
from liger_models.architectures.decoder import Decoder, DecoderLayer
from liger_models.architectures.experts import Experts
from liger_models.architectures.families.qwen2 import Qwen2Config
from liger_models.architectures.mlp import MLP
from liger_models.architectures.norms import RMSNorm


@config_dataclass
class Qwen3Config(Qwen2Config):
    model_type = "qwen3"
    architecture = "Qwen3ForCausalLM"

    head_dim: int = 128
    attention_bias: bool = False


class Qwen3Attention(Attention):
    def __init__(self, config: Qwen3Config, index: int) -> None:
        super().__init__(config, index, bias=config.attention_bias)
        self.q_norm = RMSNorm(config.head_dim, config.rms_norm_eps)
        self.k_norm = RMSNorm(config.head_dim, config.rms_norm_eps)

    def rotate(self, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        return norm_and_rotate(q, k, self.q_norm, self.k_norm, cos, sin)


class Qwen3(Decoder):
    config_class = Qwen3Config

    def layer(self, config: Qwen3Config, index: int) -> DecoderLayer:
        return DecoderLayer(config, Qwen3Attention(config, index), MLP(config))


@config_dataclass
class Qwen3MoeConfig(Qwen3Config):
    model_type = "qwen3_moe"
    architecture = "Qwen3MoeForCausalLM"
    ALIASES: ClassVar[dict[str, str]] = {"num_local_experts": "num_experts"}

    hidden_size: int = 2048
    intermediate_size: int = 6144
    num_hidden_layers: int = 24
    num_key_value_heads: int = 4
    head_dim: int = 0
    num_experts: int = 128
    num_experts_per_tok: int = 8
    moe_intermediate_size: int = 768
    norm_topk_prob: bool = False
    decoder_sparse_step: int = 1
    mlp_only_layers: list[int] | None = None
    output_router_logits: bool = False
    router_aux_loss_coef: float = 0.001

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_positive("num_experts_per_tok", "moe_intermediate_size", "decoder_sparse_step")
        self._require_one_of("hidden_act", "silu")

    def slides(self, index: int) -> bool:
        return self.use_sliding_window and self.sliding_window is not None  # in every layer, unlike the dense models

    def is_sparse(self, index: int) -> bool:
        listed = index in (self.mlp_only_layers or ())
        return self.num_experts > 0 and not listed and (index + 1) % self.decoder_sparse_step == 0


class Qwen3Mixture(nn.Module):
    def __init__(self, config: Qwen3MoeConfig) -> None:
        super().__init__()
        self.gate = nn.Linear(config.hidden_size, config.num_experts, bias=False)
        self.experts = Experts(
            config.num_experts,
            config.hidden_size,
            config.moe_intermediate_size,
            top_k=config.num_experts_per_tok,
            normalize=config.norm_topk_prob,
        )

    def forward(self, x: Tensor, context: Context) -> Tensor:
        return self.experts(x, self.gate(x), context)


class Qwen3Moe(Decoder):
    config_class = Qwen3MoeConfig

    def layer(self, config: Qwen3MoeConfig, index: int) -> DecoderLayer:
        mlp = Qwen3Mixture(config) if config.is_sparse(index) else MLP(config)
        return DecoderLayer(config, Qwen3Attention(config, index), mlp)
