"""Llama 2 to 3.3: the shared layers, unchanged. Every other family's file says how it differs from this one."""

from liger_models.architectures.attention import Attention
from liger_models.architectures.config import DecoderConfig, config_dataclass
from liger_models.architectures.decoder import Decoder, DecoderLayer
from liger_models.architectures.mlp import MLP


@config_dataclass
class LlamaConfig(DecoderConfig):
    model_type = "llama"
    architecture = "LlamaForCausalLM"

    attention_bias: bool = False
    mlp_bias: bool = False
    bos_token_id: int | None = 1
    eos_token_id: int | list[int] | None = 2


class Llama(Decoder):
    config_class = LlamaConfig

    def layer(self, config: LlamaConfig, index: int) -> DecoderLayer:
        attention = Attention(config, index, bias=config.attention_bias)
        return DecoderLayer(config, attention, MLP(config, bias=config.mlp_bias))
