"""GPT-OSS.

Against Llama: every MLP is a mixture of clamped experts; everything has a bias; each head has a learned sink; even
layers see a window; and norms round once, at the end.
"""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from liger_models.architectures.attention import Attention
from liger_models.architectures.config import WindowedConfig, config_dataclass
from liger_models.architectures.context import Context
from liger_models.architectures.decoder import Decoder, DecoderLayer
from liger_models.architectures.experts import Experts
from liger_models.kernels.experts.routing import Schedule


@config_dataclass
class GptOssConfig(WindowedConfig):
    model_type = "gpt_oss"
    architecture = "GptOssForCausalLM"
    ALIASES: ClassVar[dict[str, str]] = {"num_experts": "num_local_experts", "experts_per_token": "num_experts_per_tok"}
    FIXED: ClassVar[dict[str, Any]] = WindowedConfig.FIXED | {"swiglu_alpha": 1.702}
    INERT = frozenset({"initial_context_length"})
    DEFAULT_THETA = 150_000.0

    vocab_size: int = 201088
    hidden_size: int = 2880
    intermediate_size: int = 2880
    num_hidden_layers: int = 36
    num_attention_heads: int = 64
    num_key_value_heads: int = 8
    head_dim: int = 64
    rms_norm_eps: float = 1e-5
    max_position_embeddings: int = 131072
    sliding_window: int | None = 128
    attention_bias: bool = True
    num_local_experts: int = 128
    num_experts_per_tok: int = 4
    swiglu_limit: float = 7.0
    output_router_logits: bool = False
    router_aux_loss_coef: float = 0.001

    def __post_init__(self) -> None:
        if self.rope_parameters is None:
            yarn = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 4096, "truncate": False}
            self._derive("rope_scaling", yarn)
        super().__post_init__()
        self._require_positive("num_local_experts", "num_experts_per_tok", "swiglu_limit")
        self._require_one_of("hidden_act", "silu")

    def slides(self, index: int) -> bool:
        return index % 2 == 0


class GptOssExperts(Experts):
    transposed = is_transposed = True  # the second is the name that PEFT reads

    def __init__(self, config: GptOssConfig) -> None:
        count, hidden_size, width = config.num_local_experts, config.hidden_size, config.intermediate_size
        super().__init__(count, hidden_size, width, top_k=config.num_experts_per_tok)
        self.gate_up_proj_bias = nn.Parameter(torch.empty(count, 2 * width))
        self.down_proj_bias = nn.Parameter(torch.empty(count, hidden_size))
        self.limit = config.swiglu_limit

    def mix(self, x: Tensor, weights: Tensor, chosen: Tensor, plan: Schedule) -> Tensor:
        out = self.feed_forward(x, weights, plan, bias=self.gate_up_proj_bias, limit=self.limit)
        # The down projection's biases are weighted by the router too.
        dense_weights = weights.new_zeros(len(x), self.count).scatter(1, chosen, weights)
        return torch.addmm(out, dense_weights.to(out.dtype), self.down_proj_bias)


class GptOssMixture(nn.Module):
    def __init__(self, config: GptOssConfig) -> None:
        super().__init__()
        self.router = nn.Linear(config.hidden_size, config.num_local_experts)
        self.experts = GptOssExperts(config)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        return self.experts(x, self.router(x), context)


class GptOss(Decoder):
    config_class = GptOssConfig
    NORM: ClassVar[dict[str, Any]] = {"casting": "gemma"}

    def layer(self, config: GptOssConfig, index: int) -> DecoderLayer:
        attention = Attention(config, index, bias=config.attention_bias)
        attention.sinks = nn.Parameter(torch.empty(config.num_attention_heads))
        return DecoderLayer(config, attention, GptOssMixture(config), **self.NORM)
