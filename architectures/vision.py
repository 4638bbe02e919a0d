"""What the vision models share: a ViT's parts, and a backbone that puts image features among the token embeddings."""

from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from liger_models.architectures.config import Config, DecoderConfig, Section, config_dataclass
from liger_models.architectures.context import Context
from liger_models.architectures.decoder import Backbone, Decoder
from liger_models.architectures.fusion import apply_linears
from liger_models.kernels.attention.flash import attention, dense_attention, suits_dense_attention
from liger_models.kernels.attention.spans import attention_spans
from liger_models.kernels.layers.activation import ACTIVATIONS
from liger_models.kernels.runtime import require


@config_dataclass
class TowerConfig(Section):
    FIXED: ClassVar[dict[str, Any]] = {"attention_dropout": 0.0}
    INERT = frozenset({"initializer_range", "tie_word_embeddings"})

    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    image_size: int
    patch_size: int
    hidden_act: str
    num_channels: int = 3
    layer_norm_eps: float = 1e-6

    def __post_init__(self) -> None:
        self._require_positive("hidden_size", "intermediate_size", "num_attention_heads", "image_size", "patch_size")
        self._require_one_of("hidden_act", *ACTIVATIONS)
        if self.hidden_size % self.num_attention_heads:
            raise ValueError("the tower's config key 'hidden_size' must be a multiple of 'num_attention_heads'")

    @property
    def side(self) -> int:
        """Patches along each edge of an image."""
        return self.image_size // self.patch_size


@config_dataclass
class VisionLanguageConfig(Config):
    text_config: DecoderConfig
    vision_config: TowerConfig
    image_token_id: int
    tie_word_embeddings: bool = True

    @property
    def text(self) -> DecoderConfig:
        return self.text_config

    @property
    def tokens_per_image(self) -> int:
        """For each entry of `pixel_values`: an image, or a tile of one."""
        raise NotImplementedError

    def to_dict(self) -> dict[str, Any]:
        values = super().to_dict()
        values["text_config"]["tie_word_embeddings"] = self.tie_word_embeddings  # readers look in either place
        return values


class PatchEmbedding(nn.Conv2d):
    """Patches do not overlap, so the convolution is one matmul: [images, 3, h, w] → [images, patches, hidden]."""

    def __init__(self, config: TowerConfig) -> None:
        super().__init__(config.num_channels, config.hidden_size, config.patch_size, stride=config.patch_size)
        self.image_shape, self.side = (config.num_channels, config.image_size, config.image_size), config.side

    def forward(self, pixels: Tensor) -> Tensor:
        if pixels.shape[1:] != self.image_shape:
            raise ValueError(f"pixel_values must be images of shape {self.image_shape}, not {tuple(pixels.shape)}")
        edge = self.side * self.kernel_size[0]
        pixels = pixels[..., :edge, :edge].to(self.weight.dtype)
        patches = rearrange(pixels, "n c (h y) (w x) -> n (h w) (c y x)", h=self.side, w=self.side)
        return F.linear(patches, self.weight.flatten(1), self.bias)


class VisionMLP(nn.Module):
    def __init__(self, config: TowerConfig) -> None:
        super().__init__()
        self.fc1 = nn.Linear(config.hidden_size, config.intermediate_size)
        self.fc2 = nn.Linear(config.intermediate_size, config.hidden_size)
        self.activation = config.hidden_act

    def forward(self, x: Tensor) -> Tensor:
        return apply_linears(self.fc1(x), self.fc2, activation=self.activation)[0]


class VisionAttention(nn.Module):
    """Every patch sees every patch of its own image. The towers add their own output projections."""

    def __init__(self, config: TowerConfig, *, bias: bool) -> None:
        super().__init__()
        self.q_proj, self.k_proj, self.v_proj = (nn.Linear(config.hidden_size, config.hidden_size, bias) for _ in "qkv")
        self.heads = config.num_attention_heads

    def attend(self, q: Tensor, k: Tensor, v: Tensor, images: int) -> Tensor:
        """All are [images × patches, hidden]."""
        q, k, v = (x.unflatten(1, (self.heads, -1)) for x in (q, k, v))
        if suits_dense_attention(q):
            return dense_attention(q, k, v, images, causal=False).flatten(1)
        begins = torch.arange(len(q), device=q.device) % (len(q) // images) == 0
        return attention(q, k, v, attention_spans(begins, two_way=torch.ones_like(begins))).flatten(1)


class VisionLanguageModel(Backbone):
    bidirectional_images: ClassVar[bool] = False  # whether attention within an image is bidirectional in the decoder

    def __init__(self, config: VisionLanguageConfig, tower: nn.Module, projector: nn.Module, decoder: Decoder) -> None:
        super().__init__()
        self.config = config
        self.vision_tower, self.multi_modal_projector, self.language_model = tower, projector, decoder

    @property
    def decoder(self) -> Decoder:
        return self.language_model

    def forward(
        self,
        input_ids: Tensor | None,
        inputs_embeds: Tensor | None,
        context: Context,
        pixel_values: Tensor | None = None,
        token_type_ids: Tensor | None = None,
    ) -> Tensor:
        is_image = None if token_type_ids is None else token_type_ids == 1
        if pixel_values is not None and len(pixel_values):
            if input_ids is None:
                raise ValueError("pixel_values need input_ids, whose image tokens say where the images go")
            is_image = input_ids == self.config.image_token_id
            features = self.multi_modal_projector(self.vision_tower(pixel_values)).flatten(0, 1)
            require(
                is_image.sum() == len(features),
                f"input_ids must hold {self.config.tokens_per_image} image tokens for each entry of pixel_values",
            )
            embeds = self.language_model.embed_tokens(input_ids.masked_fill(is_image, 0))
            places = torch.nonzero_static(is_image, size=len(features))[:, 0]  # the size is known, so nothing syncs
            inputs_embeds = embeds.index_copy(0, places, features.to(embeds.dtype))
        context.bidirectional = is_image if self.bidirectional_images else None
        return self.language_model(input_ids, inputs_embeds, context)
