"""InternVL 3 and 3.5: an InternViT tower, whose patches are joined 2 × 2 and projected into a family's decoder."""

from dataclasses import field
from typing import Any, ClassVar, Self

import torch
from einops import rearrange
from torch import Tensor, nn

from liger_models.architectures.config import config_dataclass
from liger_models.architectures.decoder import Block, Decoder
from liger_models.architectures.families.gpt_oss import GptOss
from liger_models.architectures.families.llama import Llama
from liger_models.architectures.families.qwen2 import Qwen2
from liger_models.architectures.families.qwen3 import Qwen3, Qwen3Moe
from liger_models.architectures.fusion import apply_linears
from liger_models.architectures.norms import LayerNorm, RMSNorm, add_and_norm
from liger_models.architectures.vision import (
    PatchEmbedding,
    TowerConfig,
    VisionAttention,
    VisionLanguageConfig,
    VisionLanguageModel,
    VisionMLP,
)
from liger_models.kernels.layers.activation import ACTIVATIONS
from liger_models.kernels.layers.dyt import layer_scale

DECODERS: dict[str, type[Decoder]] = {
    decoder.config_class.model_type: decoder for decoder in (Qwen2, Qwen3, Qwen3Moe, GptOss, Llama)
}


@config_dataclass
class InternViTConfig(TowerConfig):
    model_type = "internvl_vision"
    FIXED: ClassVar[dict[str, Any]] = TowerConfig.FIXED | {
        "hidden_dropout_prob": 0.0,
        "projection_dropout": 0.0,
        "dropout": 0.0,
        "use_mask_token": False,
        "use_absolute_position_embeddings": True,
        "use_mean_pooling": True,
    }
    INERT = TowerConfig.INERT | {"initializer_factor"}

    hidden_size: int = 1024
    intermediate_size: int = 4096
    num_hidden_layers: int = 24
    num_attention_heads: int = 16
    image_size: int = 448
    patch_size: int = 14
    hidden_act: str = "gelu"
    attention_bias: bool = False
    use_qk_norm: bool = False
    norm_type: str = "layer_norm"
    layer_scale_init_value: float = 0.1

    @classmethod
    def from_dict(cls, raw: dict[str, Any]) -> Self:
        pairs = {key: raw[key] for key in ("image_size", "patch_size") if isinstance(raw.get(key), list | tuple)}
        return super().from_dict(raw | {key: pair[0] for key, pair in pairs.items() if len(set(pair)) == 1})

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_one_of("norm_type", "layer_norm", "rms_norm")


@config_dataclass
class InternVLConfig(VisionLanguageConfig):
    model_type = "internvl"
    architecture = "InternVLForConditionalGeneration"
    FIXED: ClassVar[dict[str, Any]] = {
        "downsample_ratio": 0.5,
        "vision_feature_layer": -1,
        "vision_feature_select_strategy": "default",
    }
    INERT = frozenset({"image_seq_length"})

    vision_config: InternViTConfig
    image_token_id: int = 151667
    projector_hidden_act: str = "gelu"
    makers_layout: bool = field(default=False, compare=False)  # whether it was translated from internvl_chat

    @classmethod
    def from_dict(cls, raw: dict[str, Any]) -> Self:
        text = raw.get("text_config") or {}
        kind = text.get("model_type", "qwen2")
        if kind not in DECODERS:
            raise ValueError(
                f"InternVL with a {kind!r} language model is not supported; supported: {', '.join(DECODERS)}"
            )
        tower = InternViTConfig.from_dict(raw.get("vision_config") or {})
        decoder = DECODERS[kind].config_class.from_dict(text)
        return super().from_dict(raw | {"text_config": decoder, "vision_config": tower})

    def __post_init__(self) -> None:
        self._require_one_of("projector_hidden_act", *ACTIVATIONS)
        if self.vision_config.side % 2:
            raise ValueError("config key 'image_size' must be an even number of patches")

    @property
    def layout(self) -> str:
        return "internvl_chat" if self.makers_layout else self.model_type

    @property
    def tokens_per_image(self) -> int:
        return (self.vision_config.side // 2) ** 2

    def to_dict(self) -> dict[str, Any]:
        values = super().to_dict() | {"image_seq_length": self.tokens_per_image}
        del values["makers_layout"]  # a model is always saved in transformers' layout
        return values


class InternViTAttention(VisionAttention):
    def __init__(self, config: InternViTConfig) -> None:
        super().__init__(config, bias=config.attention_bias)
        self.projection_layer = nn.Linear(config.hidden_size, config.hidden_size)
        # Across all heads, in the 6B tower.
        self.q_norm, self.k_norm = (RMSNorm(config.hidden_size) if config.use_qk_norm else nn.Identity() for _ in "qk")

    def forward(self, x: Tensor, images: int) -> Tensor:
        q, k, v = apply_linears(x, self.q_proj, self.k_proj, self.v_proj)
        return self.projection_layer(self.attend(self.q_norm(q), self.k_norm(k), v, images))


class InternViTLayer(Block):
    """Each sublayer's output is scaled channel by channel before it is added."""

    def __init__(self, config: InternViTConfig) -> None:
        super().__init__()
        norm = LayerNorm if config.norm_type == "layer_norm" else RMSNorm
        self.lambda_1, self.lambda_2 = (nn.Parameter(torch.empty(config.hidden_size)) for _ in range(2))
        self.attention, self.mlp = InternViTAttention(config), VisionMLP(config)
        self.layernorm_before = norm(config.hidden_size, config.layer_norm_eps)
        self.layernorm_after = norm(config.hidden_size, config.layer_norm_eps)
        self.initial_scale = config.layer_scale_init_value

    def reset_parameters(self) -> None:
        nn.init.constant_(self.lambda_1, self.initial_scale)
        nn.init.constant_(self.lambda_2, self.initial_scale)

    def compute(self, x: Tensor, residual: Tensor | None, images: int) -> tuple[Tensor, Tensor]:
        x, residual = add_and_norm(self.layernorm_before, x, residual)
        x, residual = add_and_norm(
            self.layernorm_after, layer_scale(self.attention(x, images), self.lambda_1), residual
        )
        return layer_scale(self.mlp(x), self.lambda_2), residual


class InternViTEmbeddings(nn.Module):
    def __init__(self, config: InternViTConfig) -> None:
        super().__init__()
        self.cls_token = nn.Parameter(torch.empty(1, 1, config.hidden_size))
        self.position_embeddings = nn.Parameter(torch.empty(1, 1 + config.side**2, config.hidden_size))
        self.patch_embeddings = nn.ModuleDict({"projection": PatchEmbedding(config)})

    def forward(self, pixels: Tensor) -> Tensor:
        patches = self.patch_embeddings["projection"](pixels)
        return torch.cat([self.cls_token.expand(len(pixels), -1, -1), patches], dim=1) + self.position_embeddings


class InternViT(nn.Module):
    """[tiles, 3, h, w] → [tiles, patches, hidden]. There is no final norm, and the class token is dropped."""

    def __init__(self, config: InternViTConfig) -> None:
        super().__init__()
        self.embeddings = InternViTEmbeddings(config)
        layers = nn.ModuleList(InternViTLayer(config) for _ in range(config.num_hidden_layers))
        self.encoder = nn.ModuleDict({"layer": layers})

    def forward(self, pixels: Tensor) -> Tensor:
        x, residual = self.embeddings(pixels).flatten(0, 1), None
        for layer in self.encoder["layer"].children():
            x, residual = layer(x, residual, len(pixels))
        return (x if residual is None else x + residual).unflatten(0, (len(pixels), -1))[:, 1:]


class InternVLProjector(nn.Module):
    def __init__(self, config: InternVLConfig) -> None:
        super().__init__()
        joined, hidden_size = 4 * config.vision_config.hidden_size, config.text.hidden_size
        self.layer_norm = LayerNorm(joined, eps=1e-5)
        self.linear_1, self.linear_2 = nn.Linear(joined, hidden_size), nn.Linear(hidden_size, hidden_size)
        self.activation, self.side = config.projector_hidden_act, config.vision_config.side // 2

    def forward(self, patches: Tensor) -> Tensor:
        joined = rearrange(patches, "n (h y w x) c -> (n h w) (y x c)", h=self.side, y=2, x=2)
        tokens = apply_linears(self.linear_1(self.layer_norm(joined)), self.linear_2, activation=self.activation)[0]
        return tokens.unflatten(0, (len(patches), -1))


class InternVL(VisionLanguageModel):
    config_class = InternVLConfig

    def __init__(self, config: InternVLConfig) -> None:
        decoder = DECODERS[config.text.model_type](config.text)
        super().__init__(config, InternViT(config.vision_config), InternVLProjector(config), decoder)
