"""GLM-4 (the 0414 and Z1 releases).

Against Llama: each sublayer's output is normalised too; only the first half of a head is rotated, in adjacent pairs;
Q, K and V have biases; and the gate and up projections are one matrix.
"""

from dataclasses import field

from torch import Tensor

from liger_models.architectures.attention import Attention, pair_and_rotate
from liger_models.architectures.config import DecoderConfig, config_dataclass
from liger_models.architectures.context import Context
from liger_models.architectures.decoder import Decoder, DecoderLayer
from liger_models.architectures.mlp import JoinedMLP
from liger_models.architectures.norms import RMSNorm, add_and_norm


@config_dataclass
class Glm4Config(DecoderConfig):
    model_type = "glm4"
    architecture = "Glm4ForCausalLM"

    vocab_size: int = 151552
    intermediate_size: int = 13696
    num_hidden_layers: int = 40
    num_key_value_heads: int = 2
    head_dim: int = 128
    max_position_embeddings: int = 131072
    rms_norm_eps: float = 1.5625e-7
    partial_rotary_factor: float = 0.5
    attention_bias: bool = True
    eos_token_id: int | list[int] | None = field(default_factory=lambda: [151329, 151336, 151338])
    pad_token_id: int | None = 151329

    @property
    def rotated_share(self) -> float:
        return self.partial_rotary_factor


def evens_then_odds(x: Tensor) -> Tensor:
    return x.unflatten(-1, (-1, 2)).mT.flatten(-2)


class Glm4Attention(Attention):
    def rotate(self, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        return pair_and_rotate(q, k, evens_then_odds, cos, sin)


class Glm4Layer(DecoderLayer):
    def __init__(self, config: Glm4Config, index: int) -> None:
        attention = Glm4Attention(config, index, bias=config.attention_bias, output_bias=False)
        super().__init__(config, attention, JoinedMLP(config))
        self.post_self_attn_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.post_mlp_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)

    def compute(self, x: Tensor, residual: Tensor | None, context: Context) -> tuple[Tensor, Tensor]:
        x, residual = add_and_norm(self.input_layernorm, x, residual)
        x = self.post_self_attn_layernorm(self.self_attn(x, context))
        x, residual = add_and_norm(self.post_attention_layernorm, x, residual)
        return self.post_mlp_layernorm(self.mlp(x, context)), residual


class Glm4(Decoder):
    config_class = Glm4Config

    def layer(self, config: Glm4Config, index: int) -> Glm4Layer:
        return Glm4Layer(config, index)
