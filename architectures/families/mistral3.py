"""Mistral Small 3.1 and Ministral 3: Pixtral's tower sees each image at its own size, and 2 × 2 patches make a token.

Images come padded to one size. The real patches are gathered from them, so the tower's shapes follow from the
inputs' shapes alone, and nothing waits for the GPU.
"""

import math
from typing import Any, ClassVar, NamedTuple, Self, cast

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from liger_models.architectures.config import config_dataclass
from liger_models.architectures.decoder import Block
from liger_models.architectures.families.mistral import Ministral3, Mistral
from liger_models.architectures.fusion import apply_linears
from liger_models.architectures.mlp import MLP
from liger_models.architectures.norms import RMSNorm, add_and_norm
from liger_models.architectures.vision import (
    Images,
    TowerConfig,
    VisionAttention,
    VisionLanguageConfig,
    VisionLanguageModel,
    image_spans,
)
from liger_models.kernels.layers.activation import ACTIVATIONS
from liger_models.kernels.layers.rope import rope
from liger_models.kernels.runtime import require

DECODERS = {decoder.config_class.model_type: decoder for decoder in (Mistral, Ministral3)}
PADDED_AREA = 4  # of a batch of wide and tall images, over their own; memory is planned for this


@config_dataclass
class PixtralConfig(TowerConfig):
    model_type = "pixtral"
    INERT = TowerConfig.INERT | {"head_dim", "vocab_size", "is_composition"}

    hidden_size: int = 1024
    intermediate_size: int = 4096
    num_hidden_layers: int = 24
    num_attention_heads: int = 16
    image_size: int = 1024  # the longest edge
    patch_size: int = 16
    hidden_act: str = "gelu"
    layer_norm_eps: float = 1e-5
    rope_theta: float | None = None
    rope_parameters: dict[str, Any] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_one_of("layer_norm_eps", 1e-5)  # transformers has no such key
        if self.hidden_size % (4 * self.num_attention_heads):
            raise ValueError("the tower's config key 'hidden_size' must be a multiple of 4 × 'num_attention_heads'")
        kind, theta = (self.rope_parameters or {}).get("rope_type", "axial"), self.theta
        if kind not in ("axial", "default") or type(theta) not in (int, float) or theta <= 0:
            raise ValueError(f"the tower's config key 'rope_parameters' cannot be {self.rope_parameters}")

    @property
    def theta(self) -> float:
        return cast(float, (self.rope_parameters or {}).get("rope_theta", self.rope_theta or 10_000.0))

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {"rope_theta": self.theta}  # for readers that predate `rope_parameters`


@config_dataclass
class Mistral3Config(VisionLanguageConfig):
    model_type = "mistral3"
    architecture = "Mistral3ForConditionalGeneration"
    ALIASES: ClassVar[dict[str, str]] = {"image_token_index": "image_token_id"}
    FIXED: ClassVar[dict[str, Any]] = {"vision_feature_layer": -1}
    size_argument = "image_sizes"
    fixed_image_shape = False

    vision_config: PixtralConfig
    image_token_id: int = 10
    spatial_merge_size: int = 2
    projector_hidden_act: str = "gelu"
    multimodal_projector_bias: bool = False

    @classmethod
    def from_dict(cls, raw: dict[str, Any]) -> Self:
        text, tower = raw.get("text_config"), raw.get("vision_config")
        if not text or not tower:
            raise ValueError(f"a {cls.model_type} config needs both 'text_config' and 'vision_config'")
        if (kind := text.get("model_type", "mistral")) not in DECODERS:
            raise ValueError(f"config key 'text_config.model_type' is {kind!r}; supported: {', '.join(DECODERS)}")
        decoder = DECODERS[kind].config_class.from_dict(text)
        # transformers ties the head by default, but Mistral Small 3.1, whose config says nothing, has its own.
        tie = {"tie_word_embeddings": decoder.tie_word_embeddings}
        return super().from_dict(tie | raw | {"text_config": decoder, "vision_config": PixtralConfig.from_dict(tower)})

    def __post_init__(self) -> None:
        self._require_positive("spatial_merge_size")
        self._require_one_of("projector_hidden_act", *ACTIVATIONS)

    @property
    def token_side(self) -> int:
        """In pixels."""
        return self.vision_config.patch_size * self.spatial_merge_size

    def count_image_tokens(self, images: Images) -> Tensor:
        return (images["image_sizes"] // self.token_side).prod(1)

    def example_images(self, tokens: int) -> Images:
        side = min(math.isqrt(PADDED_AREA * tokens) + 1, -(-self.vision_config.image_size // self.token_side))
        shape = -(-PADDED_AREA * tokens // side**2), self.vision_config.num_channels, *[side * self.token_side] * 2
        sizes = torch.empty(shape[0], 2, dtype=torch.long, device="meta")
        return {"pixel_values": torch.empty(shape, device="meta"), "image_sizes": sizes}

    def check_images(self, images: Images) -> None:
        super().check_images(images)
        pixels, sizes, channels = images["pixel_values"], images["image_sizes"], self.vision_config.num_channels
        if pixels.ndim != 4 or pixels.shape[1] != channels or sizes.shape != (len(pixels), 2):
            raise ValueError(
                f"pixel_values must be [images, {channels}, height, width] and image_sizes [images, 2], "
                f"not {list(pixels.shape)} and {list(sizes.shape)}"
            )

    def to_dict(self) -> dict[str, Any]:
        values = super().to_dict()
        values["image_token_index"] = values.pop("image_token_id")
        return values


class Patches(NamedTuple):
    """What the tower's layers share."""

    cos: Tensor
    sin: Tensor
    spans: Tensor


class PixtralAttention(VisionAttention):
    def __init__(self, config: PixtralConfig) -> None:
        super().__init__(config, bias=False)
        self.o_proj = nn.Linear(config.hidden_size, config.hidden_size, bias=False)

    def forward(self, x: Tensor, patches: Patches) -> Tensor:
        q, k, v = (y.unflatten(1, (self.heads, -1)) for y in apply_linears(x, self.q_proj, self.k_proj, self.v_proj))
        return apply_linears(self.attend(*rope(q, k, patches.cos, patches.sin), v, patches.spans), self.o_proj)[0]


class PixtralLayer(Block):
    def __init__(self, config: PixtralConfig) -> None:
        super().__init__()
        self.attention_norm = RMSNorm(config.hidden_size, config.layer_norm_eps)
        self.attention = PixtralAttention(config)
        self.ffn_norm = RMSNorm(config.hidden_size, config.layer_norm_eps)
        self.feed_forward = MLP(cast(Any, config))

    def compute(self, x: Tensor, residual: Tensor | None, patches: Patches) -> tuple[Tensor, Tensor]:
        x, residual = add_and_norm(self.attention_norm, x, residual)
        x, residual = add_and_norm(self.ffn_norm, self.attention(x, patches), residual)
        return self.feed_forward(x), residual


class PatchConv(nn.Conv2d):
    """On single patches, [patches, channels, side, side], the convolution is one matmul."""

    def forward(self, patches: Tensor) -> Tensor:
        return F.linear(patches.flatten(1).to(self.weight.dtype), self.weight.flatten(1))


class Pixtral(nn.Module):
    def __init__(self, config: PixtralConfig) -> None:
        super().__init__()
        size = config.patch_size
        self.patch_conv = PatchConv(config.num_channels, config.hidden_size, size, stride=size, bias=False)
        self.ln_pre = RMSNorm(config.hidden_size, config.layer_norm_eps)
        layers = nn.ModuleList(PixtralLayer(config) for _ in range(config.num_hidden_layers))
        self.transformer = nn.ModuleDict({"layers": layers})
        self.theta, self.head_dim = config.theta, config.hidden_size // config.num_attention_heads

    def forward(self, pixels: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
        """Patches and their places in their images → [patches, hidden]. An image begins with its top left patch."""
        pairs = torch.arange(self.head_dim // 2, dtype=torch.float32, device=pixels.device)
        frequencies = 1.0 / self.theta ** (2 * pairs / self.head_dim)
        angles = torch.cat([rows[:, None] * frequencies[0::2], columns[:, None] * frequencies[1::2]], 1)
        patches = Patches(angles.cos(), angles.sin(), image_spans((rows == 0) & (columns == 0)))
        x, residual = self.ln_pre(self.patch_conv(pixels)), None
        for layer in self.transformer["layers"].children():
            x, residual = layer(x, residual, patches)
        return cast(Tensor, x if residual is None else x + residual)


class Mistral3Projector(nn.Module):
    def __init__(self, config: Mistral3Config) -> None:
        super().__init__()
        width, hidden = config.vision_config.hidden_size, config.text.hidden_size
        self.merged, self.activation = config.spatial_merge_size**2, config.projector_hidden_act
        self.norm = RMSNorm(width, config.text.rms_norm_eps)
        self.patch_merger = nn.ModuleDict({"merging_layer": nn.Linear(self.merged * width, width, bias=False)})
        self.linear_1 = nn.Linear(width, hidden, bias=config.multimodal_projector_bias)
        self.linear_2 = nn.Linear(hidden, hidden, bias=config.multimodal_projector_bias)

    def forward(self, patches: Tensor) -> Tensor:
        """A token's patches are consecutive."""
        x = self.patch_merger["merging_layer"](rearrange(self.norm(patches), "(t p) c -> t (c p)", p=self.merged))
        return apply_linears(self.linear_1(x), self.linear_2, activation=self.activation)[0]


class Mistral3(VisionLanguageModel):
    config: Mistral3Config
    config_class = Mistral3Config

    def __init__(self, config: Mistral3Config) -> None:
        decoder = DECODERS[config.text.model_type](config.text)
        super().__init__(config, Pixtral(config.vision_config), Mistral3Projector(config), decoder)

    def image_features(self, images: Images, tokens: int) -> Tensor:
        pixels, sizes = images["pixel_values"], images["image_sizes"]
        side, merge = self.config.token_side, self.config.spatial_merge_size
        height, width = pixels.shape[2] // side, pixels.shape[3] // side
        grid, counts = sizes // side, self.config.count_image_tokens(images)
        fits = (sizes % side == 0).all() & (grid > 0).all() & (grid[:, 0] <= height).all() & (grid[:, 1] <= width).all()
        require(fits, f"image_sizes must be multiples of {side} that lie within pixel_values")

        # Each patch beyond the last real one repeats an image's first, and so is an image of its own.
        ends, widths = counts.cumsum(0), grid[:, 1]
        token = torch.arange(min(tokens, len(pixels) * height * width), device=pixels.device)[:, None]
        image = torch.searchsorted(ends, token, right=True).clamp(max=len(pixels) - 1)
        first, across, is_real = (ends - counts)[image], widths[image], token < ends[-1]
        within = torch.arange(merge**2, device=pixels.device)
        index = ((token - first) * merge**2 + within) * is_real  # [tokens, patches of a token], in raster order
        rows, columns, size = index // (across * merge), index % (across * merge), side // merge
        patches = pixels.unfold(2, size, size).unfold(3, size, size)[image, :, rows, columns]
        states = self.tower(patches.flatten(0, 1), rows.flatten(), columns.flatten())

        rows, columns = (token - first) // across, (token - first) % across
        merged = (merge * rows + within // merge) * merge * across + merge * columns + within % merge
        places = torch.where(is_real, first * merge**2 + merged, token * merge**2 + within)
        return cast(Tensor, self.get_submodule(self.PARTS[1])(states[places.flatten()]))
