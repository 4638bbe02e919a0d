"""Hunyuan V1: Llama with an RMSNorm on each query and key head, after the rotation.

Its MoE models add routed experts beside the MLP, which every token still goes through.
"""

from typing import Any, ClassVar

from torch import Tensor, nn

from liger_models.architectures.attention import Attention, norm_and_rotate
from liger_models.architectures.config import DecoderConfig, config_dataclass
from liger_models.architectures.context import Context
from liger_models.architectures.decoder import Decoder, DecoderLayer
from liger_models.architectures.experts import Experts
from liger_models.architectures.mlp import MLP
from liger_models.architectures.norms import RMSNorm


@config_dataclass
class HunyuanConfig(DecoderConfig):
    model_type = "hunyuan_v1_dense"
    architecture = "HunYuanDenseV1ForCausalLM"
    ALIASES: ClassVar[dict[str, str]] = {"attention_head_dim": "head_dim"}
    FIXED: ClassVar[dict[str, Any]] = DecoderConfig.FIXED | {
        "use_qk_norm": True,
        "use_rotary_pos_emb": True,
        "norm_type": "rms",
        "use_cla": False,
        "use_mla": False,
        "position_embedding_xdrope": False,
        "add_classification_head": False,
    }
    # Tencent's files also describe heads, towers and tokens that these models do not have.
    INERT = frozenset(
        """
        anyres_pooling_size anyres_vit_two_views cla_share_factor class_num dense_list im_end_id im_newline_id
        im_start_id mask_init_id num_media_embeds org_vocab_size pad_id pool_type skip_cls_token text_end_id
        text_start_id video_end_id video_start_id vit_add_patchemb_bias vit_input_resolution vit_mapping_type
        vit_norm_type vit_patch vit_remove_prenorm vit_token vit_used_rms_norm moe_intermediate_size num_shared_expert
        """.split()  # noqa: SIM905
    )

    vocab_size: int = 290943
    rms_norm_eps: float = 1e-5
    attention_bias: bool = False
    bos_token_id: int | None = 1
    eos_token_id: int | list[int] | None = 2
    pad_token_id: int | None = 0


class HunyuanAttention(Attention):
    def __init__(self, config: HunyuanConfig, index: int) -> None:
        super().__init__(config, index, bias=config.attention_bias)
        self.query_layernorm = RMSNorm(config.head_dim, config.rms_norm_eps)
        self.key_layernorm = RMSNorm(config.head_dim, config.rms_norm_eps)

    def rotate(self, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        return norm_and_rotate(q, k, self.query_layernorm, self.key_layernorm, cos, sin, norm_first=False)


class Hunyuan(Decoder):
    config_class = HunyuanConfig

    def layer(self, config: HunyuanConfig, index: int) -> DecoderLayer:
        return DecoderLayer(config, HunyuanAttention(config, index), MLP(config))


@config_dataclass
class HunyuanMoeConfig(HunyuanConfig):
    model_type = "hunyuan_v1_moe"
    architecture = "HunYuanMoEV1ForCausalLM"
    ALIASES: ClassVar[dict[str, str]] = HunyuanConfig.ALIASES | {
        "num_local_experts": "num_experts",
        "num_experts_per_tok": "moe_topk",
    }
    FIXED: ClassVar[dict[str, Any]] = HunyuanConfig.FIXED | {
        "use_mixed_mlp_moe": True,
        "output_router_logits": False,
        "norm_topk_prob": True,
        "routed_scaling_factor": 1.0,
        "group_limited_greedy": False,
        "moe_layer_num_skipped": 0,
        "moe_drop_tokens": False,
        "moe_random_routing_dropped_token": False,
    }

    num_experts: int = 1
    moe_topk: int | list[int] = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_positive("num_experts")
        self._require_one_of("hidden_act", "silu")
        if isinstance(self.moe_topk, list) and len(self.moe_topk) < self.num_hidden_layers:
            raise ValueError(f"config key 'moe_topk' must have an entry for each of {self.num_hidden_layers} layers")
        for key, supported in (("moe_intermediate_size", self.intermediate_size), ("num_shared_expert", 1)):
            given = self.extras.get(key)
            if given is not None and set(given if isinstance(given, list) else [given]) != {supported}:
                raise ValueError(f"config key {key!r} is {given!r}; only {supported} in every layer is supported")


class HunyuanRouter(nn.Module):
    keeps_float32 = True

    def __init__(self, config: HunyuanMoeConfig) -> None:
        super().__init__()
        self.wg = nn.Linear(config.hidden_size, config.num_experts, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.wg(x.to(self.wg.weight.dtype))


class HunyuanMixture(nn.Module):
    def __init__(self, config: HunyuanMoeConfig, index: int) -> None:
        super().__init__()
        top_k = config.moe_topk if isinstance(config.moe_topk, int) else config.moe_topk[index]
        self.gate = HunyuanRouter(config)
        self.experts = Experts(config.num_experts, config.hidden_size, config.intermediate_size, top_k=top_k)
        self.shared_mlp = MLP(config)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        return self.experts(x, self.gate(x), context) + self.shared_mlp(x, context)


class HunyuanMoe(Decoder):
    config_class = HunyuanMoeConfig

    def layer(self, config: HunyuanMoeConfig, index: int) -> DecoderLayer:
        return DecoderLayer(config, HunyuanAttention(config, index), HunyuanMixture(config, index))
