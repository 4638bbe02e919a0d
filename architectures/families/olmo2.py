"""Olmo2.

Against Llama: a sublayer's output is normalised, not its input; queries and keys are normalised across all heads;
and norms round once, at the end.
"""

from typing import Any, ClassVar

from torch import Tensor

from liger_models.architectures.attention import Attention
from liger_models.architectures.config import DecoderConfig, config_dataclass
from liger_models.architectures.context import Context
from liger_models.architectures.decoder import Block, Decoder
from liger_models.architectures.mlp import MLP
from liger_models.architectures.norms import RMSNorm
from liger_models.kernels.layers.rope import rope


@config_dataclass
class Olmo2Config(DecoderConfig):
    model_type = "olmo2"
    architecture = "Olmo2ForCausalLM"

    vocab_size: int = 50304
    rms_norm_eps: float = 1e-5
    attention_bias: bool = False
    eos_token_id: int | list[int] | None = 50279
    pad_token_id: int | None = 1


class Olmo2Attention(Attention):
    def __init__(self, config: DecoderConfig, index: int, bias: bool) -> None:
        super().__init__(config, index, bias=bias)
        self.q_norm = RMSNorm(self.q_proj.out_features, config.rms_norm_eps, casting="gemma")
        self.k_norm = RMSNorm(self.k_proj.out_features, config.rms_norm_eps, casting="gemma")

    def rotate(self, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        return rope(self.q_norm(q.flatten(1)).view_as(q), self.k_norm(k.flatten(1)).view_as(k), cos, sin)


class Olmo2Layer(Block):
    def __init__(self, config: DecoderConfig, index: int, bias: bool) -> None:
        super().__init__()
        self.self_attn, self.mlp = Olmo2Attention(config, index, bias), MLP(config)
        self.post_attention_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps, casting="gemma")
        self.post_feedforward_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps, casting="gemma")

    def compute(self, x: Tensor, residual: Tensor | None, context: Context) -> tuple[Tensor, Tensor]:
        x = x if residual is None else x + residual
        x = x + self.post_attention_layernorm(self.self_attn(x, context))
        return self.post_feedforward_layernorm(self.mlp(x, context)), x


class Olmo2(Decoder):
    config_class = Olmo2Config
    NORM: ClassVar[dict[str, Any]] = {"casting": "gemma"}

    def layer(self, config: Olmo2Config, index: int) -> Olmo2Layer:
        return Olmo2Layer(config, index, config.attention_bias)
