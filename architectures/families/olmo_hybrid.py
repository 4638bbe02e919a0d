"""Olmo Hybrid: Olmo2 in which three layers in four have the gated delta rule, and normalise their inputs.

The published model has no rotary positions.
"""

from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from liger_models.architectures.config import config_dataclass
from liger_models.architectures.decoder import Block
from liger_models.architectures.delta_net import GatedDeltaNet
from liger_models.architectures.families.olmo2 import Olmo2, Olmo2Attention, Olmo2Layer
from liger_models.architectures.fusion import apply_linears
from liger_models.architectures.hybrid import LINEAR, HybridConfig, HybridDecoder, RecurrentLayer
from liger_models.architectures.mlp import MLP
from liger_models.kernels.runtime import labels


@config_dataclass
class OlmoHybridConfig(HybridConfig):
    model_type = "olmo_hybrid"
    architecture = "OlmoHybridForCausalLM"

    vocab_size: int = 100352
    hidden_size: int = 3840
    num_attention_heads: int = 30
    max_position_embeddings: int = 65536
    attention_bias: bool = False
    eos_token_id: int | list[int] | None = 100257
    pad_token_id: int | None = 100277
    linear_num_key_heads: int = 0  # 0, in these four: derived from the other sizes
    linear_num_value_heads: int = 0
    linear_key_head_dim: int = 0
    linear_value_head_dim: int = 0
    linear_allow_neg_eigval: bool = True
    linear_a_log_min: float = 0.0  # these five shape a new model's decay
    linear_a_log_max: float = 16.0
    linear_dt_min: float = 0.001
    linear_dt_max: float = 0.1
    linear_dt_init_floor: float = 1e-4

    @classmethod
    def from_dict(cls, raw: dict[str, Any]) -> Self:
        """A theta of null, in either place, turns the rotation off. One that is left out is the default."""
        if raw.get("rope_theta", 0) is None and isinstance(stated := raw.get("rope_parameters") or {}, dict):
            raw = raw | {"rope_parameters": {"rope_theta": None} | stated}
        return super().from_dict(raw)

    def __post_init__(self) -> None:
        self._require_positive("num_attention_heads", "linear_a_log_max", "linear_dt_min", "linear_dt_max")
        self._derive("linear_num_key_heads", self.num_attention_heads)
        self._derive("linear_num_value_heads", self.num_attention_heads)
        self._derive("linear_key_head_dim", int(0.75 * self.hidden_size / self.linear_num_key_heads))
        self._derive("linear_value_head_dim", 2 * self.linear_key_head_dim)
        super().__post_init__()

    @property
    def rotates(self) -> bool:
        return (self.rope_parameters or {}).get("rope_theta", 0) is not None

    def attends(self, index: int) -> bool:
        return index % 4 == 3 or index + 1 == self.num_hidden_layers < 4

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | ({} if self.rotates else {"rope_theta": None})


class OlmoHybridDeltaNet(GatedDeltaNet):
    NORM, OUTPUT = "o_norm", "o_proj"

    def __init__(self, config: OlmoHybridConfig) -> None:
        super().__init__(config, eps=1e-5, max_beta=2.0 if config.linear_allow_neg_eigval else 1.0)
        self.rates = config.linear_a_log_min, config.linear_a_log_max
        self.steps = config.linear_dt_min, config.linear_dt_max, config.linear_dt_init_floor

    def add_projections(self, hidden_size: int) -> None:
        self.q_proj, self.k_proj, self.v_proj = (nn.Linear(hidden_size, width, bias=False) for width in self.widths)
        self.a_proj, self.b_proj = (nn.Linear(hidden_size, self.value_heads, bias=False) for _ in range(2))
        self.g_proj = nn.Linear(hidden_size, self.widths[2], bias=False)

    def project(self, x: Tensor) -> tuple[Tensor, ...]:
        *parts, gate = apply_linears(x, self.q_proj, self.k_proj, self.v_proj, self.g_proj, kind="qkv")
        qkv = _join(*parts)
        if labels.recomputes("qkv") and labels.is_labelled(gate):
            labels.label(qkv, _join, *parts)
        return *qkv, gate, *apply_linears(x, self.b_proj, self.a_proj)


def _join(*parts: Tensor) -> tuple[Tensor]:
    return (torch.cat(parts, 1),)


class UnrotatedAttention(Olmo2Attention):
    def rotate(self, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        return self.q_norm(q.flatten(1)).view_as(q), self.k_norm(k.flatten(1)).view_as(k)


class OlmoHybrid(HybridDecoder):
    config_class = OlmoHybridConfig
    NORM: ClassVar[dict[str, Any]] = Olmo2.NORM

    @classmethod
    def unused_weights(cls, config: Any) -> tuple[str, ...]:
        return (r"mtp\.",)

    def layer(self, config: OlmoHybridConfig, index: int) -> Block:
        if config.layer_type(index) == LINEAR:
            return RecurrentLayer(config, OlmoHybridDeltaNet(config), MLP(config), **self.NORM)
        layer = Olmo2Layer(config, index, config.attention_bias)
        if not config.rotates:
            layer.self_attn = UnrotatedAttention(config, index, config.attention_bias)
        return layer
