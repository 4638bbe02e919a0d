"""SmolLM3: Llama in which every fourth layer has no RoPE. Those layers may see a window."""

from torch import Tensor

from liger_models.architectures.attention import Attention
from liger_models.architectures.config import WindowedConfig, config_dataclass
from liger_models.architectures.decoder import Decoder, DecoderLayer
from liger_models.architectures.mlp import MLP


@config_dataclass
class SmolLM3Config(WindowedConfig):
    model_type = "smollm3"
    architecture = "SmolLM3ForCausalLM"
    INERT = frozenset({"max_window_layers"})
    DEFAULT_THETA = 2e6

    vocab_size: int = 128256
    hidden_size: int = 2048
    num_hidden_layers: int = 36
    num_attention_heads: int = 16
    num_key_value_heads: int = 4
    max_position_embeddings: int = 32768
    attention_bias: bool = False
    mlp_bias: bool = False
    use_sliding_window: bool = False
    sliding_window: int | None = None
    no_rope_layers: list[int] | None = None  # despite its name, 1 where a layer has RoPE
    no_rope_layer_interval: int = 4
    tie_word_embeddings: bool = True
    bos_token_id: int | None = 128000
    eos_token_id: int | list[int] | None = 128001
    pad_token_id: int | None = 128004

    def __post_init__(self) -> None:
        self._require_positive("no_rope_layer_interval")
        if self.no_rope_layers is not None and len(self.no_rope_layers) < self.num_hidden_layers:
            raise ValueError(f"config key 'no_rope_layers' needs 0 or 1 for each of {self.num_hidden_layers} layers")
        super().__post_init__()

    def rotates(self, index: int) -> bool:
        return bool(self.no_rope_layers[index] if self.no_rope_layers else (index + 1) % self.no_rope_layer_interval)

    def slides(self, index: int) -> bool:
        return self.use_sliding_window and self.sliding_window is not None and not self.rotates(index)

    def window(self, layer_type: str) -> int | None:
        return super().window(layer_type) if self.use_sliding_window else None


class UnrotatedAttention(Attention):
    def rotate(self, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        return q, k


class SmolLM3(Decoder):
    config_class = SmolLM3Config

    def layer(self, config: SmolLM3Config, index: int) -> DecoderLayer:
        kind = Attention if config.rotates(index) else UnrotatedAttention
        return DecoderLayer(config, kind(config, index, bias=config.attention_bias), MLP(config, bias=config.mlp_bias))
