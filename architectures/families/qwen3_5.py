"""The decoders of Qwen3.5 and its successors.

Against Qwen3: three layers in four have the gated delta rule in place of attention; attention is gated, and rotates a
quarter of each head; norms scale by 1 + weight; and the MoE models add a shared expert.
"""

from typing import Any, ClassVar

from torch import Tensor, nn

from liger_models.architectures.config import config_dataclass
from liger_models.architectures.decoder import Block, DecoderLayer
from liger_models.architectures.delta_net import GatedDeltaNet
from liger_models.architectures.fusion import apply_linears
from liger_models.architectures.gated_attention import GatedAttention
from liger_models.architectures.hybrid import LINEAR, HybridConfig, HybridDecoder, RecurrentLayer
from liger_models.architectures.mlp import MLP
from liger_models.architectures.shared_expert import SharedExpertMixture


@config_dataclass
class Qwen3_5TextConfig(HybridConfig):
    model_type = "qwen3_5_text"
    architecture = "Qwen3_5ForCausalLM"
    FIXED: ClassVar[dict[str, Any]] = HybridConfig.FIXED | {"attn_output_gate": True, "mlp_only_layers": []}
    # The state is always float32, and the multi-token head is carried but never run.
    INERT: ClassVar[frozenset[str]] = frozenset(
        {"mamba_ssm_dtype", "mtp_num_hidden_layers", "mtp_use_dedicated_embeddings"}
    )

    vocab_size: int = 248320
    intermediate_size: int = 12288
    num_attention_heads: int = 16
    num_key_value_heads: int = 4
    head_dim: int = 256
    max_position_embeddings: int = 32768
    attention_bias: bool = False
    partial_rotary_factor: float = 0.25
    full_attention_interval: int = 4
    output_gate_type: str | None = None  # of the delta rule's norm

    def __post_init__(self) -> None:
        self._require_one_of("output_gate_type", None, "silu", "swish")
        self._require_positive("full_attention_interval")
        super().__post_init__()

    @property
    def rotated_share(self) -> float:
        return self.partial_rotary_factor

    def attends(self, index: int) -> bool:
        return (index + 1) % self.full_attention_interval == 0


class Qwen3_5DeltaNet(GatedDeltaNet):
    def add_projections(self, hidden_size: int) -> None:
        self.in_proj_qkv = nn.Linear(hidden_size, sum(self.widths), bias=False)
        self.in_proj_z = nn.Linear(hidden_size, self.widths[2], bias=False)
        self.in_proj_b = nn.Linear(hidden_size, self.value_heads, bias=False)
        self.in_proj_a = nn.Linear(hidden_size, self.value_heads, bias=False)

    def project(self, x: Tensor) -> tuple[Tensor, ...]:
        wide = apply_linears(x, self.in_proj_qkv, self.in_proj_z, kind="qkv")
        return *wide, *apply_linears(x, self.in_proj_b, self.in_proj_a)


class Qwen3_5Text(HybridDecoder):
    config_class = Qwen3_5TextConfig
    NORM: ClassVar[dict[str, Any]] = {"offset": 1.0, "casting": "gemma"}
    delta_net: ClassVar[type[GatedDeltaNet]] = Qwen3_5DeltaNet

    @classmethod
    def unused_weights(cls, config: Any) -> tuple[str, ...]:
        return (r"mtp\.",)

    def mlp(self, config: Any, index: int) -> nn.Module:
        return MLP(config)

    def layer(self, config: Qwen3_5TextConfig, index: int) -> Block:
        if config.layer_type(index) == LINEAR:
            return RecurrentLayer(config, self.delta_net(config), self.mlp(config, index), **self.NORM)
        attention = GatedAttention(config, index, bias=config.attention_bias, **self.NORM)
        return DecoderLayer(config, attention, self.mlp(config, index), **self.NORM)


@config_dataclass
class Qwen3_5MoeTextConfig(Qwen3_5TextConfig):
    model_type = "qwen3_5_moe_text"
    architecture = "Qwen3_5MoeForCausalLM"
    FIXED: ClassVar[dict[str, Any]] = Qwen3_5TextConfig.FIXED | {"norm_topk_prob": True, "decoder_sparse_step": 1}

    hidden_size: int = 2048
    num_hidden_layers: int = 40
    num_key_value_heads: int = 2
    num_experts: int = 256
    num_experts_per_tok: int = 8
    moe_intermediate_size: int = 512
    shared_expert_intermediate_size: int = 512
    output_router_logits: bool = False
    router_aux_loss_coef: float = 0.001

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_positive(
            "num_experts", "num_experts_per_tok", "moe_intermediate_size", "shared_expert_intermediate_size"
        )


class Qwen3_5MoeText(Qwen3_5Text):
    config_class = Qwen3_5MoeTextConfig

    def mlp(self, config: Qwen3_5MoeTextConfig, index: int) -> nn.Module:
        return SharedExpertMixture(config, normalize=True)
