"""What the vision models share: a ViT's parts, and a backbone that puts image features among the token embeddings."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, cast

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

# Some images, as transformers' processors give them: `pixel_values`, and any argument that holds their sizes.
Images = dict[str, Tensor]
_PADDING = {"pixel_values": 0, "image_grid_thw": 0, "image_sizes": 0, "image_position_ids": -1}
IMAGE_ARGUMENTS = tuple(_PADDING)


def images_in(inputs: Mapping[str, Any]) -> Images:
    return {name: inputs[name] for name in IMAGE_ARGUMENTS if inputs.get(name) is not None}


def join_images(parts: Sequence[Images]) -> Images:
    """One after another, padded to the largest."""

    def join(name: str) -> Tensor:
        largest = [max(sizes) for sizes in zip(*(part[name].shape for part in parts), strict=True)]

        def padded(x: Tensor) -> Tensor:
            gaps = [gap for axis in range(x.ndim - 1, 0, -1) for gap in (0, largest[axis] - x.shape[axis])]
            return F.pad(x, gaps, value=_PADDING[name]) if any(gaps) else x

        return torch.cat([padded(part[name]) for part in parts])

    return {name: join(name) for name in parts[0]} if parts else {}


def image_spans(begins: Tensor) -> Tensor:
    """Every patch sees every patch of its own image. `begins`: bool [patches], true at each image's first."""
    return attention_spans(begins, two_way=torch.ones_like(begins))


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
    """By default an image is a stack of equal tiles, each an entry of `pixel_values`."""

    size_argument: ClassVar[str | None] = None  # the one of `IMAGE_ARGUMENTS` that comes with `pixel_values`
    fixed_image_shape: ClassVar[bool] = True  # whether inputs come in so few shapes that each can have a CUDA graph

    text_config: DecoderConfig
    vision_config: Section
    image_token_id: int
    tie_word_embeddings: bool = True

    @property
    def text(self) -> DecoderConfig:
        return self.text_config

    @property
    def tokens_per_image(self) -> int:
        """For each tile."""
        raise NotImplementedError

    def count_image_tokens(self, images: Images) -> Tensor:
        """[images or tiles]: how many of `image_token_id` stand for each."""
        return torch.full((len(images["pixel_values"]),), self.tokens_per_image, device=images["pixel_values"].device)

    def split_images(self, images: Images) -> list[Images]:
        """One part for each entry of `count_image_tokens`."""
        return [{name: x[i : i + 1] for name, x in images.items()} for i in range(len(images["pixel_values"]))]

    def example_images(self, tokens: int) -> Images:
        """On the meta device, to count memory with: the largest input for that many image tokens."""
        tower, count = cast(TowerConfig, self.vision_config), -(-tokens // self.tokens_per_image)
        return {"pixel_values": torch.empty(count, tower.num_channels, *[tower.image_size] * 2, device="meta")}

    def check_images(self, images: Images) -> None:
        wanted = ["pixel_values", *filter(None, [self.size_argument])]
        if images.keys() != set(wanted):
            raise ValueError(
                f"a {self.model_type} model takes {' with '.join(wanted)}, but got {' with '.join(images)}"
            )

    @property
    def image_token_rule(self) -> str:
        if self.size_argument:
            return f"input_ids must hold as many image tokens as {self.size_argument} gives each image"
        return f"input_ids must hold {self.tokens_per_image} image tokens for each entry of pixel_values"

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

    def attend(self, q: Tensor, k: Tensor, v: Tensor, images: int | Tensor) -> Tensor:
        """All are [patches, hidden] or [patches, heads, head_dim]."""
        q, k, v = (x.unflatten(1, (self.heads, -1)) if x.ndim == 2 else x for x in (q, k, v))
        return attend_within_images(q, k, v, images)


def attend_within_images(q: Tensor, k: Tensor, v: Tensor, images: Any, scale: float | None = None) -> Tensor:
    """[patches, heads, head_dim] → [patches, hidden]. `images` is a number of equal ones, or their `image_spans`.

    Under context parallelism, it is a function that takes this one's place.
    """
    if callable(images):
        return images(q, k, v, scale)
    if not isinstance(images, Tensor):
        if suits_dense_attention(q):
            return dense_attention(q, k, v, images, causal=False, scale=scale).flatten(1)
        images = image_spans(torch.arange(len(q), device=q.device) % (len(q) // images) == 0)
    return attention(q, k, v, images, scale=scale).flatten(1)


def image_places(is_image: Tensor, count: int) -> Tensor:
    """[count]: the token of each feature. Features that are only padding get the place after the last token."""
    return torch.nonzero_static(is_image, size=count, fill_value=len(is_image))[:, 0]  # of a known size, so no sync


class VisionLanguageModel(Backbone):
    bidirectional_images: ClassVar[bool] = False  # whether attention within an image is bidirectional in the decoder
    PARTS: ClassVar[tuple[str, str]] = ("vision_tower", "multi_modal_projector")  # the modules' names in transformers

    def __init__(
        self, config: VisionLanguageConfig, tower: nn.Module | None, projector: nn.Module | None, decoder: Decoder
    ) -> None:
        super().__init__()
        self.config = config
        for name, part in zip(self.PARTS, (tower, projector), strict=True):
            setattr(self, name, part)
        self.language_model = decoder

    @property
    def decoder(self) -> Decoder:
        return self.language_model

    @property
    def tower(self) -> nn.Module:
        """The first module that pixels go through."""
        return next(part for name in self.PARTS if (part := getattr(self, name)) is not None)

    def tower_modules(self) -> list[nn.Module]:
        """What `--freeze-vision-tower` freezes."""
        return [self.tower]

    def image_features(self, images: Images, tokens: int) -> Tensor:
        """[features, hidden]: one for each image token, of which there are at most `tokens`, then any padding."""
        return getattr(self, self.PARTS[1])(self.tower(images["pixel_values"])).flatten(0, 1)

    def embed(self, input_ids: Tensor, is_image: Tensor, images: Images, context: Context) -> Tensor:
        """The decoder's input, in a pass with images."""
        return self.embed_around(self.image_features(images, len(input_ids)), input_ids, is_image)

    def embed_around(self, features: Tensor, input_ids: Tensor, is_image: Tensor) -> Tensor:
        embeds = F.pad(self.language_model.embed_tokens(input_ids.masked_fill(is_image, 0)), (0, 0, 0, 1))
        return embeds.index_copy_(0, image_places(is_image, len(features)), features.to(embeds.dtype))[:-1]

    def run_decoder(
        self, input_ids: Tensor | None, inputs_embeds: Tensor | None, is_image: Tensor | None, context: Context
    ) -> Tensor:
        context.bidirectional = is_image if self.bidirectional_images else None
        return self.language_model(input_ids, inputs_embeds, context)

    def forward(
        self,
        input_ids: Tensor | None,
        inputs_embeds: Tensor | None,
        context: Context,
        pixel_values: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        **sizes: Tensor,
    ) -> Tensor:
        is_image = None if token_type_ids is None else token_type_ids == 1
        if pixel_values is not None and len(pixel_values):
            if input_ids is None:
                raise ValueError("pixel_values need input_ids, whose image tokens say where the images go")
            config, images = self.config, {"pixel_values": pixel_values, **sizes}
            config.check_images(images)
            is_image = input_ids == config.image_token_id
            counted = is_image.sum() == config.count_image_tokens(images).sum()
            inputs_embeds = self.embed(input_ids, is_image, images, context)
            require(counted, config.image_token_rule)
        return self.run_decoder(input_ids, inputs_embeds, is_image, context)
