"""Gemma3's language model.

Against Llama: norms scale by 1 + weight, and also follow each sublayer; query and key heads are normalised; the MLP
is GeGLU; embeddings are scaled; and five layers in six see a window, with their own rope.
"""

from typing import Any, ClassVar

import torch
from torch import Tensor

from liger_models.architectures.attention import Attention, norm_and_rotate
from liger_models.architectures.config import FULL, WindowedConfig, config_dataclass
from liger_models.architectures.context import Context
from liger_models.architectures.decoder import Decoder, DecoderLayer, TokenEmbedding
from liger_models.architectures.mlp import MLP
from liger_models.architectures.norms import RMSNorm, add_and_norm
from liger_models.architectures.rope import Rope

GEMMA_NORM: dict[str, Any] = {"offset": 1.0, "casting": "gemma"}


@config_dataclass
class Gemma3TextConfig(WindowedConfig):
    model_type = "gemma3_text"
    architecture = "Gemma3ForCausalLM"
    ALIASES: ClassVar[dict[str, str]] = {"hidden_activation": "hidden_act"}
    DEFAULT_THETA = 1_000_000.0

    vocab_size: int = 262208
    hidden_size: int = 2304
    intermediate_size: int = 9216
    num_hidden_layers: int = 26
    num_attention_heads: int = 8
    num_key_value_heads: int = 4
    head_dim: int = 256
    hidden_act: str = "gelu_pytorch_tanh"
    max_position_embeddings: int = 131072
    tie_word_embeddings: bool = True
    attention_bias: bool = False
    query_pre_attn_scalar: float = 256
    sliding_window_pattern: int = 6
    rope_local_base_freq: float = 10_000.0
    final_logit_softcapping: float | None = None
    bos_token_id: int | None = 2
    eos_token_id: int | list[int] | None = 1
    pad_token_id: int | None = 0

    def __post_init__(self) -> None:
        self._require_positive("query_pre_attn_scalar", "sliding_window_pattern")
        super().__post_init__()

    @property
    def logit_softcap(self) -> float | None:
        return self.final_logit_softcapping

    def slides(self, index: int) -> bool:
        return (index + 1) % self.sliding_window_pattern != 0

    def rope(self, layer_type: str) -> Rope:
        return super().rope(FULL) if layer_type == FULL else self.local_rope(self.rope_local_base_freq)

    def to_dict(self) -> dict[str, Any]:
        values = super().to_dict()
        values["hidden_activation"] = values.pop("hidden_act")
        return values


class ScaledEmbedding(TokenEmbedding):
    def __init__(self, vocab_size: int, hidden_size: int, pad: int | None, width: int | None = None) -> None:
        super().__init__(vocab_size, hidden_size, pad)
        # The models were trained with the factor rounded to the weights' dtype: 34.0, not 33.94, for 1B in bfloat16.
        dtypes = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
        factor = (width or hidden_size) ** 0.5  # a row may join several embeddings of that `width`
        self.factors = {dtype: torch.tensor(factor, dtype=dtype, device="cpu").item() for dtype in dtypes}

    def forward(self, input_ids: Tensor) -> Tensor:
        return super().forward(input_ids) * self.factors[self.weight.dtype]


class Gemma3Attention(Attention):
    def __init__(self, config: Gemma3TextConfig, index: int) -> None:
        super().__init__(config, index, bias=config.attention_bias)
        self.q_norm = RMSNorm(config.head_dim, config.rms_norm_eps, **GEMMA_NORM)
        self.k_norm = RMSNorm(config.head_dim, config.rms_norm_eps, **GEMMA_NORM)
        self.scale = config.query_pre_attn_scalar**-0.5

    def rotate(self, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        return norm_and_rotate(q, k, self.q_norm, self.k_norm, cos, sin)


class Gemma3Layer(DecoderLayer):
    def __init__(self, config: Gemma3TextConfig, index: int) -> None:
        super().__init__(config, Gemma3Attention(config, index), MLP(config), **GEMMA_NORM)
        self.pre_feedforward_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps, **GEMMA_NORM)
        self.post_feedforward_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps, **GEMMA_NORM)

    def compute(self, x: Tensor, residual: Tensor | None, context: Context) -> tuple[Tensor, Tensor]:
        x, residual = add_and_norm(self.input_layernorm, x, residual)
        x = self.post_attention_layernorm(self.self_attn(x, context))  # of the output, unlike Llama's norm of this name
        x, residual = add_and_norm(self.pre_feedforward_layernorm, x, residual)
        return self.post_feedforward_layernorm(self.mlp(x, context)), residual


class Gemma3Text(Decoder):
    config_class = Gemma3TextConfig
    NORM = GEMMA_NORM
    embedding = ScaledEmbedding

    def layer(self, config: Gemma3TextConfig, index: int) -> Gemma3Layer:
        return Gemma3Layer(config, index)
