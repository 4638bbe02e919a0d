"""Phi-3, Phi-3.5-mini and Phi-4.

Against Llama: Q, K and V are one matrix, and so are the gate and up projections; every layer may see a window; each
sublayer's output has a dropout; long contexts use LongRoPE; and Phi-4-mini rotates only the start of each head.
"""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from liger_models.architectures.attention import Attention, pair_and_rotate
from liger_models.architectures.config import FULL, SLIDING, DecoderConfig, config_dataclass
from liger_models.architectures.context import Context
from liger_models.architectures.decoder import Decoder, DecoderLayer
from liger_models.architectures.fusion import apply_joined
from liger_models.architectures.mlp import JoinedMLP
from liger_models.architectures.norms import add_and_norm


@config_dataclass
class Phi3Config(DecoderConfig):
    model_type = "phi3"
    architecture = "Phi3ForCausalLM"
    FIXED: ClassVar[dict[str, Any]] = DecoderConfig.FIXED | {
        "lm_head_bias": False,
        "full_attn_mod": 1,
        "interpolate_factor": 1,
    }
    INERT = frozenset({"embd_pdrop"})

    vocab_size: int = 32064
    hidden_size: int = 3072
    intermediate_size: int = 8192
    rms_norm_eps: float = 1e-5
    resid_pdrop: float = 0.0
    sliding_window: int | None = None
    max_position_embeddings: int = 4096
    original_max_position_embeddings: int = 4096
    partial_rotary_factor: float = 1.0
    bos_token_id: int | None = 1
    eos_token_id: int | list[int] | None = 32000
    pad_token_id: int | None = 32000

    def __post_init__(self) -> None:
        for name in ("rope_scaling", "rope_parameters"):
            given = getattr(self, name) or {}
            kind = given.get("rope_type") or given.get("type") or "default"
            if kind in ("longrope", "su", "yarn"):  # the first releases' names for it
                original = {"original_max_position_embeddings": self.original_max_position_embeddings}
                object.__setattr__(self, name, given | original | {"type": "longrope", "rope_type": "longrope"})
            elif kind != "default":
                raise ValueError(f"config key 'rope_type' is {kind!r}; phi3 supports default and longrope")
        super().__post_init__()
        self._require_positive("original_max_position_embeddings")
        if self.sliding_window is not None:
            self._require_positive("sliding_window")
        if not 0 <= self.resid_pdrop < 1:
            raise ValueError(f"config key 'resid_pdrop' must be at least 0 and below 1, not {self.resid_pdrop}")

    @property
    def rotated_share(self) -> float:
        return self.partial_rotary_factor

    def layer_type(self, index: int) -> str:
        return FULL if self.sliding_window is None else SLIDING

    def window(self, layer_type: str) -> int | None:
        return self.sliding_window


class Phi3Attention(Attention):
    def __init__(self, config: Phi3Config, index: int) -> None:
        super().__init__(config, index, bias=False)
        self.rotated = config.rope(self.layer_type).rotated

    def add_projections(self, hidden_size: int, bias: bool) -> None:
        self.qkv_proj = nn.Linear(hidden_size, sum(self.widths), bias=bias)

    def project(self, x: Tensor) -> tuple[Tensor, ...]:
        return apply_joined(x, self.qkv_proj, self.widths, kind="qkv")

    def pair(self, x: Tensor) -> Tensor:
        rotated_half, unrotated_half = self.rotated // 2, (self.head_dim - self.rotated) // 2
        a, b, rest_a, rest_b = x.split([rotated_half, rotated_half, unrotated_half, unrotated_half], -1)
        return torch.cat([a, rest_a, b, rest_b], -1)

    def rotate(self, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        if self.rotated == self.head_dim:
            return super().rotate(q, k, cos, sin)
        return pair_and_rotate(q, k, self.pair, cos, sin)


class Phi3Layer(DecoderLayer):
    def __init__(self, config: Phi3Config, index: int) -> None:
        super().__init__(config, Phi3Attention(config, index), JoinedMLP(config))
        self.resid_attn_dropout, self.resid_mlp_dropout = nn.Dropout(config.resid_pdrop), nn.Dropout(config.resid_pdrop)

    def compute(self, x: Tensor, residual: Tensor | None, context: Context) -> tuple[Tensor, Tensor]:
        x, residual = add_and_norm(self.input_layernorm, x, residual)
        x = self.resid_attn_dropout(self.self_attn(x, context))
        x, residual = add_and_norm(self.post_attention_layernorm, x, residual)
        return self.resid_mlp_dropout(self.mlp(x, context)), residual


class Phi3(Decoder):
    config_class = Phi3Config

    def layer(self, config: Phi3Config, index: int) -> Phi3Layer:
        return Phi3Layer(config, index)
