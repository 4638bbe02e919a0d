"""Olmo3.

Against Llama: a sublayer's output is normalised, not its input; queries and keys are normalised across all heads;
norms round once, at the end; and three layers in four see a window, without the full layers' YaRN.
"""

from dataclasses import dataclass
from typing import Any, ClassVar

from torch import Tensor

from liger_models.architectures.attention import Attention
from liger_models.architectures.config import FULL, SLIDING, WindowedConfig
from liger_models.architectures.context import Context
from liger_models.architectures.decoder import Block, Decoder
from liger_models.architectures.mlp import MLP
from liger_models.architectures.norms import RMSNorm
from liger_models.architectures.rope import Rope
from liger_models.kernels.rope import rope


@dataclass(frozen=True, kw_only=True)
class Olmo3Config(WindowedConfig):
    model_type = "olmo3"
    architecture = "Olmo3ForCausalLM"
    DEFAULT_THETA = 500_000.0

    vocab_size: int = 50304
    rms_norm_eps: float = 1e-5
    attention_bias: bool = False
    eos_token_id: int | list[int] | None = 50279
    pad_token_id: int | None = 1

    def slides(self, index: int) -> bool:
        return (index + 1) % 4 != 0

    def rope(self, layer_type: str) -> Rope:
        return super().rope(FULL) if layer_type == FULL else self.local_rope(self.rope_theta or self.DEFAULT_THETA)

    def to_dict(self) -> dict[str, Any]:
        values, theta = super().to_dict(), self.rope(SLIDING).theta
        if (
            theta != self.DEFAULT_THETA and not self.rope_parameters
        ):  # transformers gives a flat theta to full layers only
            values["rope_parameters"] = {
                kind: {"rope_type": "default", "rope_theta": theta} for kind in (FULL, SLIDING)
            }
        return values


class Olmo3Attention(Attention):
    def __init__(self, config: Olmo3Config, index: int) -> None:
        super().__init__(config, index, bias=config.attention_bias)
        self.q_norm = RMSNorm(self.q_proj.out_features, config.rms_norm_eps, casting="gemma")
        self.k_norm = RMSNorm(self.k_proj.out_features, config.rms_norm_eps, casting="gemma")

    def rotate(self, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        return rope(self.q_norm(q.flatten(1)).view_as(q), self.k_norm(k.flatten(1)).view_as(k), cos, sin)


class Olmo3Layer(Block):
    def __init__(self, config: Olmo3Config, index: int) -> None:
        super().__init__()
        self.self_attn, self.mlp = Olmo3Attention(config, index), MLP(config)
        self.post_attention_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps, casting="gemma")
        self.post_feedforward_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps, casting="gemma")

    def compute(self, x: Tensor, residual: Tensor | None, context: Context) -> tuple[Tensor, Tensor]:
        x = x if residual is None else x + residual
        x = x + self.post_attention_layernorm(self.self_attn(x, context))
        return self.post_feedforward_layernorm(self.mlp(x, context)), x


class Olmo3(Decoder):
    config_class = Olmo3Config
    NORM: ClassVar[dict[str, Any]] = {"casting": "gemma"}

    def layer(self, config: Olmo3Config, index: int) -> Olmo3Layer:
        return Olmo3Layer(config, index)
