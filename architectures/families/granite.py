"""Granite 3.

Against Llama: four constants from the maximal update parametrisation scale the embeddings, the attention scores, each
sublayer's output and the logits.
"""

from torch import Tensor

from liger_models.architectures.attention import Attention
from liger_models.architectures.config import config_dataclass
from liger_models.architectures.context import Context
from liger_models.architectures.decoder import Decoder, DecoderLayer
from liger_models.architectures.families.llama import LlamaConfig
from liger_models.architectures.mlp import MLP
from liger_models.architectures.norms import add_and_norm


@config_dataclass
class GraniteConfig(LlamaConfig):
    model_type = "granite"
    architecture = "GraniteForCausalLM"

    embedding_multiplier: float = 1.0
    attention_multiplier: float = 1.0  # in place of 1 / sqrt(head_dim)
    residual_multiplier: float = 1.0
    logits_scaling: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_positive("attention_multiplier", "logits_scaling")

    @property
    def logit_divisor(self) -> float:
        return self.logits_scaling


class GraniteLayer(DecoderLayer):
    def __init__(self, config: GraniteConfig, index: int) -> None:
        attention = Attention(config, index, bias=config.attention_bias)
        attention.scale = float(config.attention_multiplier)
        super().__init__(config, attention, MLP(config, bias=config.mlp_bias))
        self.multiplier = config.residual_multiplier

    def compute(self, x: Tensor, residual: Tensor | None, context: Context) -> tuple[Tensor, Tensor]:
        x, residual = add_and_norm(self.input_layernorm, x, residual)
        x = self.self_attn(x, context) * self.multiplier
        x, residual = add_and_norm(self.post_attention_layernorm, x, residual)
        return self.mlp(x, context) * self.multiplier, residual


class Granite(Decoder):
    config_class = GraniteConfig
    config: GraniteConfig

    def layer(self, config: GraniteConfig, index: int) -> GraniteLayer:
        return GraniteLayer(config, index)

    def run_layers(self, x: Tensor, context: Context) -> Tensor:
        return super().run_layers(x * self.config.embedding_multiplier, context)  # `inputs_embeds` too, unlike Gemma
