"""Qwen2 and 2.5: Llama with biases on Q, K and V, and an optional window in the upper layers."""

from typing import Any, ClassVar

from liger_models.architectures.attention import Attention
from liger_models.architectures.config import WindowedConfig, config_dataclass
from liger_models.architectures.decoder import Decoder, DecoderLayer
from liger_models.architectures.mlp import MLP


@config_dataclass
class Qwen2Config(WindowedConfig):
    model_type = "qwen2"
    architecture = "Qwen2ForCausalLM"
    FIXED: ClassVar[dict[str, Any]] = WindowedConfig.FIXED | {"use_mrope": False}
    INERT = frozenset({"attention_bias"})  # its queries, keys and values always have one

    vocab_size: int = 151936
    intermediate_size: int = 22016
    num_key_value_heads: int = 32
    max_position_embeddings: int = 32768
    use_sliding_window: bool = False
    max_window_layers: int = 28  # despite its name, the first layer that slides

    def slides(self, index: int) -> bool:
        return self.use_sliding_window and self.sliding_window is not None and index >= self.max_window_layers

    def window(self, layer_type: str) -> int | None:
        return super().window(layer_type) if self.use_sliding_window else None


class Qwen2(Decoder):
    config_class = Qwen2Config

    def layer(self, config: Qwen2Config, index: int) -> DecoderLayer:
        return DecoderLayer(config, Attention(config, index, bias=True, output_bias=False), MLP(config))
