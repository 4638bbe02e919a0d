"""Mistral: Llama in which every layer may see a window. Ministral chooses by layer, and Ministral 3 scales queries."""

from typing import Any, ClassVar

from torch import Tensor

from liger_models.architectures.attention import Attention
from liger_models.architectures.config import WindowedConfig, config_dataclass
from liger_models.architectures.context import Context
from liger_models.architectures.decoder import Decoder, DecoderLayer
from liger_models.architectures.mlp import MLP
from liger_models.architectures.rope import Rope
from liger_models.kernels.runtime import labels


@config_dataclass
class MinistralConfig(WindowedConfig):
    model_type = "ministral"
    architecture = "MinistralForCausalLM"

    intermediate_size: int = 14336
    num_key_value_heads: int = 8
    max_position_embeddings: int = 131072
    bos_token_id: int | None = 1
    eos_token_id: int | list[int] | None = 2

    def slides(self, index: int) -> bool:
        return self.sliding_window is not None


class Ministral(Decoder):
    config_class = MinistralConfig

    def layer(self, config: MinistralConfig, index: int) -> DecoderLayer:
        return DecoderLayer(config, Attention(config, index, bias=False), MLP(config))


@config_dataclass
class MistralConfig(MinistralConfig):
    model_type = "mistral"
    architecture = "MistralForCausalLM"

    def __post_init__(self) -> None:
        self._require_one_of("layer_types", None)  # transformers would give every layer the window
        super().__post_init__()


class Mistral(Ministral):
    config_class = MistralConfig


@config_dataclass
class Ministral3Config(MistralConfig):
    model_type = "ministral3"
    architecture = "Ministral3ForCausalLM"
    DEFAULT_ROPE: ClassVar[dict[str, Any]] = {
        "rope_type": "yarn",
        "rope_theta": 1e6,
        "factor": 16.0,
        "original_max_position_embeddings": 16384,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
        "llama_4_scaling_beta": 0.1,
    }

    vocab_size: int = 131072
    num_hidden_layers: int = 34
    head_dim: int = 128
    rms_norm_eps: float = 1e-5
    max_position_embeddings: int = 262144
    sliding_window: int | None = None
    pad_token_id: int | None = 11

    def __post_init__(self) -> None:
        self._derive("rope_parameters", self.rope_scaling or dict(self.DEFAULT_ROPE))
        super().__post_init__()
        for key in "llama_4_scaling_beta", "original_max_position_embeddings":
            if type(value := self.rope_keys.get(key)) not in (int, float):
                raise ValueError(f"rope key {key!r} must be a number in a {self.model_type} model, not {value!r}")

    @property
    def rope_keys(self) -> dict[str, Any]:
        return (self.rope_parameters or {}) | (self.rope_scaling or {})

    def rope(self, layer_type: str) -> Rope:
        keys = self.rope_keys | {"llama_4_scaling_beta": None, "max_position_embeddings": None}  # they turn nothing
        theta = {"rope_theta": self.rope_theta or self.DEFAULT_THETA}
        return Rope.parse(self.head_dim, self.max_position_embeddings, theta, keys)


def _scale(q: Tensor, scales: Tensor) -> tuple[Tensor]:
    return (q * scales,)


class Ministral3Attention(Attention):
    def attend(self, q: Tensor, k: Tensor, v: Tensor, context: Context) -> Tensor:
        assert context.query_scales is not None
        scales = context.query_scales.to(q.dtype)  # they differ under autocast
        scaled = _scale(q, scales)  # it commutes with the rotation
        if labels.recomputes("qkv") and labels.is_labelled(q):
            labels.label(scaled, _scale, q, scales)
        return super().attend(*scaled, k, v, context)


class Ministral3(Decoder):
    config: Ministral3Config
    config_class = Ministral3Config

    def layer(self, config: Ministral3Config, index: int) -> DecoderLayer:
        return DecoderLayer(config, Ministral3Attention(config, index, bias=False), MLP(config))

    def run_layers(self, x: Tensor, context: Context) -> Tensor:
        """Queries grow with the logarithm of how many original contexts lie before them."""
        keys = self.config.rope_keys
        contexts = context.layout.positions[:, None] // keys["original_max_position_embeddings"]
        context.query_scales = (1 + keys["llama_4_scaling_beta"] * contexts.float().log1p()).to(x.dtype)
        return super().run_layers(x, context)
