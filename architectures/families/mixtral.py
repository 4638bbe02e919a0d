"""Mixtral: Mistral in which every MLP is a mixture of experts."""

from typing import Any, ClassVar

from torch import Tensor, nn

from liger_models.architectures.attention import Attention
from liger_models.architectures.config import config_dataclass
from liger_models.architectures.context import Context
from liger_models.architectures.decoder import Decoder, DecoderLayer
from liger_models.architectures.experts import Experts
from liger_models.architectures.families.mistral import MistralConfig


@config_dataclass
class MixtralConfig(MistralConfig):
    model_type = "mixtral"
    architecture = "MixtralForCausalLM"
    ALIASES: ClassVar[dict[str, str]] = {"num_experts": "num_local_experts"}
    FIXED: ClassVar[dict[str, Any]] = MistralConfig.FIXED | {"router_jitter_noise": 0.0}
    DEFAULT_THETA = 1e6

    rms_norm_eps: float = 1e-5
    sliding_window: int | None = None
    num_local_experts: int = 8
    num_experts_per_tok: int = 2
    output_router_logits: bool = False
    router_aux_loss_coef: float = 0.001

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_positive("num_local_experts", "num_experts_per_tok")
        self._require_one_of("hidden_act", "silu")


class MixtralMixture(nn.Module):
    def __init__(self, config: MixtralConfig) -> None:
        super().__init__()
        count, hidden = config.num_local_experts, config.hidden_size
        self.gate = nn.Linear(hidden, count, bias=False)
        self.experts = Experts(count, hidden, config.intermediate_size, top_k=config.num_experts_per_tok)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        return self.experts(x, self.gate(x), context)


class Mixtral(Decoder):
    config_class = MixtralConfig

    def layer(self, config: MixtralConfig, index: int) -> DecoderLayer:
        return DecoderLayer(config, Attention(config, index, bias=False), MixtralMixture(config))
