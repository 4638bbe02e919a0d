"""Gemma3 with images: a SigLIP tower, pooled to a few tokens, among which attention is bidirectional."""

import math
from typing import Any, ClassVar, Self

import torch
from einops import reduce
from torch import Tensor, nn

from liger_models.architectures.config import config_dataclass
from liger_models.architectures.decoder import Block
from liger_models.architectures.families.gemma3 import GEMMA_NORM, Gemma3Text, Gemma3TextConfig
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


@config_dataclass
class SiglipConfig(TowerConfig):
    model_type = "siglip_vision_model"
    FIXED: ClassVar[dict[str, Any]] = TowerConfig.FIXED | {"vision_use_head": False}

    hidden_size: int = 768
    intermediate_size: int = 3072
    num_hidden_layers: int = 12
    num_attention_heads: int = 12
    image_size: int = 224
    patch_size: int = 16
    hidden_act: str = "gelu_pytorch_tanh"

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {"vision_use_head": False}


@config_dataclass
class Gemma3Config(VisionLanguageConfig):
    model_type = "gemma3"
    architecture = "Gemma3ForConditionalGeneration"
    ALIASES: ClassVar[dict[str, str]] = {"image_token_index": "image_token_id"}
    INERT = frozenset({"boi_token_index", "eoi_token_index"})

    vision_config: SiglipConfig
    image_token_id: int = 262144
    mm_tokens_per_image: int = 256

    @classmethod
    def from_dict(cls, raw: dict[str, Any]) -> Self:
        text = Gemma3TextConfig.from_dict(raw.get("text_config") or {})
        tower = SiglipConfig.from_dict(raw.get("vision_config") or {})
        return super().from_dict(raw | {"text_config": text, "vision_config": tower})

    def __post_init__(self) -> None:
        self._require_positive("mm_tokens_per_image")
        side = math.isqrt(self.mm_tokens_per_image)
        if side**2 != self.mm_tokens_per_image or self.vision_config.side % side:
            raise ValueError(
                "config key 'mm_tokens_per_image' must be a square that divides the tower's grid of patches"
            )

    @property
    def tokens_per_image(self) -> int:
        return self.mm_tokens_per_image

    def to_dict(self) -> dict[str, Any]:
        values = super().to_dict()
        values["image_token_index"] = values.pop("image_token_id")
        return values


class SiglipAttention(VisionAttention):
    def __init__(self, config: TowerConfig) -> None:
        super().__init__(config, bias=True)
        self.out_proj = nn.Linear(config.hidden_size, config.hidden_size)

    def forward(self, x: Tensor, images: int) -> Tensor:
        q, k, v = apply_linears(x, self.q_proj, self.k_proj, self.v_proj)
        return self.out_proj(self.attend(q, k, v, images))


class SiglipLayer(Block):
    def __init__(self, config: TowerConfig) -> None:
        super().__init__()
        self.layer_norm1 = LayerNorm(config.hidden_size, config.layer_norm_eps)
        self.self_attn = SiglipAttention(config)
        self.layer_norm2 = LayerNorm(config.hidden_size, config.layer_norm_eps)
        self.mlp = VisionMLP(config)

    def compute(self, x: Tensor, residual: Tensor | None, images: int) -> tuple[Tensor, Tensor]:
        x, residual = add_and_norm(self.layer_norm1, x, residual)
        x, residual = add_and_norm(self.layer_norm2, self.self_attn(x, images), residual)
        return self.mlp(x), residual


class SiglipEmbeddings(nn.Module):
    def __init__(self, config: TowerConfig) -> None:
        super().__init__()
        self.patch_embedding = PatchEmbedding(config)
        self.position_embedding = nn.Embedding(config.side**2, config.hidden_size)

    def forward(self, pixels: Tensor) -> Tensor:
        patches = self.patch_embedding(pixels)
        return patches + self.position_embedding(torch.arange(patches.shape[1], device=patches.device))


class Siglip(nn.Module):
    """[images, 3, h, w] → [images, patches, hidden]."""

    def __init__(self, config: TowerConfig) -> None:
        super().__init__()
        self.embeddings = SiglipEmbeddings(config)
        layers = nn.ModuleList(SiglipLayer(config) for _ in range(config.num_hidden_layers))
        self.encoder = nn.ModuleDict({"layers": layers})
        self.post_layernorm = LayerNorm(config.hidden_size, config.layer_norm_eps)

    def forward(self, pixels: Tensor) -> Tensor:
        x, residual = self.embeddings(pixels).flatten(0, 1), None
        for layer in self.encoder["layers"].children():
            x, residual = layer(x, residual, len(pixels))
        return add_and_norm(self.post_layernorm, x, residual)[0].unflatten(0, (len(pixels), -1))


class Gemma3Projector(nn.Module):
    def __init__(self, config: Gemma3Config) -> None:
        super().__init__()
        tower = config.vision_config
        self.mm_input_projection_weight = nn.Parameter(torch.empty(tower.hidden_size, config.text.hidden_size))
        self.mm_soft_emb_norm = RMSNorm(tower.hidden_size, tower.layer_norm_eps, **GEMMA_NORM)
        self.side = math.isqrt(config.mm_tokens_per_image)
        self.pool = tower.side // self.side

    def forward(self, patches: Tensor) -> Tensor:
        pooled = reduce(patches, "n (h y w x) c -> n (h w) c", "mean", h=self.side, y=self.pool, x=self.pool)
        return self.mm_soft_emb_norm(pooled) @ self.mm_input_projection_weight


class Gemma3(VisionLanguageModel):
    config_class = Gemma3Config
    bidirectional_images = True

    def __init__(self, config: Gemma3Config) -> None:
        super().__init__(config, Siglip(config.vision_config), Gemma3Projector(config), Gemma3Text(config.text))
