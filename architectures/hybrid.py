"""Decoders in which some layers have a recurrent state in place of attention."""

from typing import Any

from torch import Tensor, nn

from liger_models.architectures.config import FULL, DecoderConfig, config_dataclass
from liger_models.architectures.context import Context
from liger_models.architectures.decoder import Block, Decoder
from liger_models.architectures.norms import RMSNorm, add_and_norm
from liger_models.architectures.rope import Rope
from liger_models.kernels.delta.spans import LAGS, delta_spans

LINEAR = "linear_attention"
_LINEAR_SIZES = ("linear_num_key_heads", "linear_num_value_heads", "linear_key_head_dim", "linear_value_head_dim")


@config_dataclass
class HybridConfig(DecoderConfig):
    layer_types: list[str] | None = None
    linear_conv_kernel_dim: int = 4
    linear_num_key_heads: int = 16
    linear_num_value_heads: int = 32
    linear_key_head_dim: int = 128
    linear_value_head_dim: int = 128

    def __post_init__(self) -> None:
        types, count = self.layer_types, self.num_hidden_layers
        if types is not None and (len(types) != count or set(types) - {FULL, LINEAR}):
            raise ValueError(f"config key 'layer_types' must hold {FULL!r} or {LINEAR!r} for each of {count} layers")
        super().__post_init__()
        self._require_positive(*_LINEAR_SIZES)
        self._require_one_of("linear_conv_kernel_dim", *range(2, LAGS + 2))
        self._require_one_of("hidden_act", "silu")
        if self.linear_num_value_heads % self.linear_num_key_heads:
            raise ValueError("config key 'linear_num_value_heads' must be a multiple of 'linear_num_key_heads'")

    def attends(self, index: int) -> bool:
        """Whether this layer has attention, in a config without `layer_types`."""
        raise NotImplementedError

    def layer_type(self, index: int) -> str:
        return self.layer_types[index] if self.layer_types else FULL if self.attends(index) else LINEAR

    def rope(self, layer_type: str) -> Rope:
        return super().rope(FULL)  # a recurrent layer reads none, and adds no rule of its own on lengths

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {"layer_types": list(map(self.layer_type, range(self.num_hidden_layers)))}


class RecurrentLayer(Block):
    """`DecoderLayer`, with `linear_attn` in place of `self_attn`."""

    def __init__(self, config: DecoderConfig, mixer: nn.Module, mlp: nn.Module, **norm: Any) -> None:
        super().__init__()
        self.linear_attn, self.mlp = mixer, mlp
        self.input_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps, **norm)
        self.post_attention_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps, **norm)

    def compute(self, x: Tensor, residual: Tensor | None, context: Context) -> tuple[Tensor, Tensor]:
        x, residual = add_and_norm(self.input_layernorm, x, residual)
        x, residual = add_and_norm(self.post_attention_layernorm, self.linear_attn(x, context), residual)
        return self.mlp(x, context), residual


class HybridDecoder(Decoder):
    def attention_inputs(self, layer_type: str, x: Tensor, context: Context) -> Any:
        """For recurrent layers, where their state restarts and forks. A cache has that itself."""
        if layer_type != LINEAR:
            return super().attention_inputs(layer_type, x, context)
        layout = context.layout
        return delta_spans(layout.begins, tree=layout.tree, forks=layout.forks) if context.cache is None else None
