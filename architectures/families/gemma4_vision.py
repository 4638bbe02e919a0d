"""Gemma 4 with images, which keep their shape. An image's tokens may see each other, in sliding layers only.

`pixel_values` are [images, patches, a patch's pixels], and `image_position_ids` each patch's (x, y), or -1 for padding.
`gemma4` has a tower whose patches are pooled in squares. `gemma4_unified` embeds each such square directly.
"""

from typing import Any, ClassVar, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from liger_models.architectures.attention import pair_and_rotate
from liger_models.architectures.config import Config, Section, config_dataclass
from liger_models.architectures.constants import constant
from liger_models.architectures.context import AttentionInputs, Context
from liger_models.architectures.decoder import Block
from liger_models.architectures.families.gemma4 import Gemma4Text, Gemma4TextConfig, norm, query_norm, unweighted_norm
from liger_models.architectures.norms import LayerNorm, add_and_norm
from liger_models.architectures.vision import (
    Images,
    VisionLanguageConfig,
    VisionLanguageModel,
    attend_within_images,
    image_spans,
)
from liger_models.kernels.layers.activation import ACTIVATIONS, activate
from liger_models.kernels.runtime import upcast


@config_dataclass
class PatchConfig(Section):
    patch_size: int = 16
    pooling_kernel_size: int = 3
    rms_norm_eps: float = 1e-6

    def __post_init__(self) -> None:
        self._require_positive("patch_size", "pooling_kernel_size")

    @property
    def patches_per_token(self) -> int:
        return self.pooling_kernel_size**2

    @property
    def soft_tokens(self) -> int:
        """The most for one image, unless the processor's files say otherwise."""
        return self.extras.get("default_output_length") or self.extras.get("num_soft_tokens") or 280

    @property
    def patch_values(self) -> int:
        return 3 * (self.patch_size * self.pooling_kernel_size) ** 2 // self.patches_per_token


@config_dataclass
class Gemma4TowerConfig(PatchConfig):
    model_type = "gemma4_vision"
    FIXED: ClassVar[dict[str, Any]] = {"attention_dropout": 0.0, "attention_bias": False}
    INERT = frozenset({"initializer_range", "max_position_embeddings", "default_output_length", "global_head_dim"})

    hidden_size: int = 768
    intermediate_size: int = 3072
    num_hidden_layers: int = 16
    num_attention_heads: int = 12
    num_key_value_heads: int = 12
    head_dim: int = 64
    hidden_activation: str = "gelu_pytorch_tanh"
    position_embedding_size: int = 10240
    rope_parameters: dict[str, Any] | None = None
    use_clipped_linears: bool = False
    standardize: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_positive("hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")
        self._require_positive("head_dim", "position_embedding_size", "theta")
        self._require_one_of("hidden_activation", *ACTIVATIONS)
        if self.head_dim % 4 or self.num_attention_heads % self.num_key_value_heads:
            raise ValueError("the tower's 'head_dim' must be a multiple of 4, and its heads of 'num_key_value_heads'")
        if (self.rope_parameters or {}).get("rope_type", "axial") not in ("axial", "default"):
            raise ValueError("the tower's config key 'rope_type' must be 'axial'")

    @property
    def theta(self) -> float:
        return (self.rope_parameters or {}).get("rope_theta", 100.0)


@config_dataclass
class Gemma4Config(VisionLanguageConfig):
    model_type = "gemma4"
    architecture = "Gemma4ForConditionalGeneration"
    size_argument = "image_position_ids"
    INERT = frozenset({"audio_config", "eoa_token_index", "vision_soft_tokens_per_image"})
    TEXT: ClassVar[type[Gemma4TextConfig]] = Gemma4TextConfig
    VISION: ClassVar[type[PatchConfig]] = Gemma4TowerConfig

    text_config: Gemma4TextConfig
    vision_config: PatchConfig
    image_token_id: int = 258880
    audio_token_id: int | None = 258881
    video_token_id: int | None = 258884

    @classmethod
    def from_dict(cls, raw: dict[str, Any]) -> Self:
        if raw.get("vision_config") is None:
            raise ValueError(f"a {cls.model_type} model needs 'vision_config'; one without images is a gemma4_text")
        text, vision = cls.TEXT.from_dict(raw.get("text_config") or {}), cls.VISION.from_dict(raw["vision_config"])
        return super().from_dict(raw | {"text_config": text, "vision_config": vision})

    def check_images(self, images: Images) -> None:
        super().check_images(images)
        pixels, positions, vision = images["pixel_values"], images["image_position_ids"], self.vision_config
        fits = pixels.shape[2:] == (vision.patch_values,) and positions.shape == (*pixels.shape[:2], 2)
        if not fits or pixels.shape[1] % vision.patches_per_token:
            raise ValueError(
                f"pixel_values must be [images, {vision.patches_per_token} × tokens, {vision.patch_values}], with an "
                f"(x, y) for each patch in image_position_ids, not {tuple(pixels.shape)} and {tuple(positions.shape)}"
            )

    def count_image_tokens(self, images: Images) -> Tensor:
        return (images["image_position_ids"][..., 0] >= 0).sum(1) // self.vision_config.patches_per_token

    def example_images(self, tokens: int) -> Images:
        most = self.vision_config.soft_tokens
        shape = -(-tokens // most), most * self.vision_config.patches_per_token
        return {
            "pixel_values": torch.empty(*shape, self.vision_config.patch_values, device="meta"),
            "image_position_ids": torch.empty(*shape, 2, dtype=torch.int64, device="meta"),
        }


def real_patches_first(images: Images, most: int) -> tuple[Tensor, Tensor, Tensor]:
    """The pixels, position and image of each patch, with the padding last. Any beyond `most` are padding, and go."""
    pixels, positions = images["pixel_values"], images["image_position_ids"].flatten(0, 1).long()
    order = (positions[:, 0] < 0).argsort(stable=True)[:most]
    return pixels.flatten(0, 1)[order], positions[order], order // pixels.shape[1]


def pool(x: Tensor, positions: Tensor, image: Tensor, side: int) -> Tensor:
    """The mean of each square of patches, row by row. Sorting, unlike adding by index, is deterministic."""
    (column, row), bound = (positions // side).unbind(1), 2**20
    square = ((image * bound + row) * bound + column).masked_fill(column < 0, bound**3)
    return x.index_select(0, square.argsort(stable=True)).unflatten(0, (-1, side**2)).mean(1)


class ClippedLinear(nn.Module):
    """Clamps its input and its output to saved bounds, if the config has it so."""

    BOUNDS = ("input_min", "input_max", "output_min", "output_max")

    def __init__(self, config: Gemma4TowerConfig, inputs: int, outputs: int) -> None:
        super().__init__()
        self.linear, self.clips = nn.Linear(inputs, outputs, bias=False), config.use_clipped_linears
        for name in self.BOUNDS * self.clips:
            self.register_buffer(name, torch.empty(()))

    def reset_parameters(self) -> None:
        for name, bound in self.named_buffers(recurse=False):
            bound.fill_(torch.inf if name.endswith("max") else -torch.inf)

    def forward(self, x: Tensor) -> Tensor:
        if not self.clips:
            return self.linear(x)
        bounds = [self.get_buffer(name) for name in self.BOUNDS]
        return self.linear(x.clamp(*bounds[:2])).clamp(*bounds[2:])


def pair_by_axis(x: Tensor) -> Tensor:
    """Each half of a head holds the pairs of one axis. This puts all pairs' first channels before their second."""
    return x.unflatten(-1, (2, 2, -1)).transpose(-3, -2).flatten(-3)


class TowerAttention(nn.Module):
    def __init__(self, config: Gemma4TowerConfig) -> None:
        super().__init__()
        hidden, self.head_dim, self.eps = config.hidden_size, config.head_dim, config.rms_norm_eps
        queries, keys = config.num_attention_heads * self.head_dim, config.num_key_value_heads * self.head_dim
        self.q_proj, self.k_proj, self.v_proj = (ClippedLinear(config, hidden, n) for n in (queries, keys, keys))
        self.o_proj = ClippedLinear(config, queries, hidden)
        self.q_norm, self.k_norm = query_norm(self.head_dim, config), norm(self.head_dim, config)

    def forward(self, x: Tensor, inputs: AttentionInputs) -> Tensor:
        assert inputs.spans is not None
        q, k, v = (linear(x).unflatten(1, (-1, self.head_dim)) for linear in (self.q_proj, self.k_proj, self.v_proj))
        q, k = pair_and_rotate(self.q_norm(q), self.k_norm(k), pair_by_axis, inputs.cos, inputs.sin)
        return self.o_proj(attend_within_images(q, k, unweighted_norm(v, self.eps), inputs.spans, scale=1.0))


class TowerMLP(nn.Module):
    def __init__(self, config: Gemma4TowerConfig) -> None:
        super().__init__()
        hidden, width, self.activation = config.hidden_size, config.intermediate_size, config.hidden_activation
        self.gate_proj, self.up_proj = ClippedLinear(config, hidden, width), ClippedLinear(config, hidden, width)
        self.down_proj = ClippedLinear(config, width, hidden)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(activate(self.gate_proj(x), self.up_proj(x), self.activation))


class TowerLayer(Block):
    def __init__(self, config: Gemma4TowerConfig) -> None:
        super().__init__()
        hidden, self.self_attn, self.mlp = config.hidden_size, TowerAttention(config), TowerMLP(config)
        self.input_layernorm, self.post_attention_layernorm = norm(hidden, config), norm(hidden, config)
        self.pre_feedforward_layernorm, self.post_feedforward_layernorm = norm(hidden, config), norm(hidden, config)

    def compute(self, x: Tensor, residual: Tensor | None, inputs: AttentionInputs) -> tuple[Tensor, Tensor]:
        x, residual = add_and_norm(self.input_layernorm, x, residual)
        x = self.post_attention_layernorm(self.self_attn(x, inputs))
        x, residual = add_and_norm(self.pre_feedforward_layernorm, x, residual)
        return self.post_feedforward_layernorm(self.mlp(x)), residual


class PatchEmbedder(nn.Module):
    def __init__(self, config: Gemma4TowerConfig) -> None:
        super().__init__()
        self.input_proj = nn.Linear(config.patch_values, config.hidden_size, bias=False)
        self.position_embedding_table = nn.Parameter(torch.empty(2, config.position_embedding_size, config.hidden_size))

    def forward(self, pixels: Tensor, positions: Tensor) -> Tensor:
        x, y = map(F.embedding, positions.unbind(1), self.position_embedding_table.unbind())
        return self.input_proj((2 * (pixels - 0.5)).to(x.dtype)) + (x + y)


class Gemma4Tower(nn.Module):
    std_bias: Tensor
    std_scale: Tensor

    def __init__(self, config: Gemma4TowerConfig) -> None:
        super().__init__()
        self.config, self.patch_embedder = config, PatchEmbedder(config)
        layers = nn.ModuleList(TowerLayer(config) for _ in range(config.num_hidden_layers))
        self.encoder = nn.ModuleDict({"layers": layers})
        for name in ("std_bias", "std_scale") * config.standardize:
            self.register_buffer(name, torch.empty(config.hidden_size))

    def reset_parameters(self) -> None:
        if self.config.standardize:
            self.std_bias.zero_()
            self.std_scale.fill_(1)

    def forward(self, images: Images, tokens: int) -> Tensor:
        config = self.config
        pixels, positions, image = real_patches_first(images, tokens * config.patches_per_token)
        begins = (image.diff(prepend=image[:1] - 1) != 0) | (positions[:, 0] < 0)
        pairs = torch.arange(config.head_dim // 4, dtype=torch.float32, device=pixels.device)
        angles = (positions[..., None].float() * (1.0 / config.theta ** (pairs / len(pairs)))).flatten(1)
        inputs = AttentionInputs(angles.cos(), angles.sin(), image_spans(begins))
        x, residual = self.patch_embedder(pixels, positions.clamp(min=0)), None
        for layer in self.encoder["layers"].children():
            x, residual = layer(x, residual, inputs)
        pooled = pool(x if residual is None else x + residual, positions, image, config.pooling_kernel_size)
        features = upcast(pooled) * config.hidden_size**0.5  # which may not fit float16 until it is standardised
        return ((features - self.std_bias) * self.std_scale if config.standardize else features).to(pooled.dtype)


class Projector(nn.Module):
    def __init__(self, width: int, config: Gemma4Config) -> None:
        super().__init__()
        self.embedding_projection = nn.Linear(width, config.text.hidden_size, bias=False)
        self.eps = config.vision_config.rms_norm_eps

    def forward(self, features: Tensor) -> Tensor:
        return self.embedding_projection(unweighted_norm(features, self.eps))


class Gemma4(VisionLanguageModel):
    config_class: ClassVar[type[Config]] = Gemma4Config
    config: Gemma4Config
    PARTS = ("vision_tower", "embed_vision")
    embed_vision: nn.Module

    def __init__(self, config: Gemma4Config) -> None:
        super().__init__(config, *self.parts(config), Gemma4Text(config.text_config))

    def parts(self, config: Any) -> tuple[nn.Module | None, nn.Module]:
        return Gemma4Tower(config.vision_config), Projector(config.vision_config.hidden_size, config)

    @classmethod
    def unused_weights(cls, config: Gemma4Config) -> tuple[str, ...]:
        return r"model\.(audio_tower|embed_audio)\.", *Gemma4Text.unused_weights(config.text_config)

    def image_features(self, images: Images, tokens: int) -> Tensor:
        return self.embed_vision(self.tower(images, tokens))

    def run_decoder(
        self, input_ids: Tensor | None, inputs_embeds: Tensor | None, is_image: Tensor | None, context: Context
    ) -> Tensor:
        config = self.config
        if input_ids is not None:  # a medium's token looks up the padding's embeddings
            media = [config.image_token_id, config.audio_token_id, config.video_token_id]
            ids = constant(tuple(token for token in media if token is not None), input_ids.dtype, input_ids.device)
            input_ids = input_ids.masked_fill((input_ids[:, None] == ids).any(1), config.text.pad_token_id or 0)
        context.bidirectional = is_image if config.text_config.use_bidirectional_attention else None
        return self.language_model(input_ids, inputs_embeds, context)


@config_dataclass
class UnifiedTextConfig(Gemma4TextConfig):
    model_type = "gemma4_unified_text"
    architecture = "Gemma4UnifiedForCausalLM"

    max_position_embeddings: int = 262144
    sliding_window: int | None = 1024
    use_bidirectional_attention: str | None = "vision"
    hidden_size_per_layer_input: int = 0

    def __post_init__(self) -> None:
        self._require_one_of("hidden_size_per_layer_input", 0)
        self._require_one_of("enable_moe_block", False)
        super().__post_init__()


@config_dataclass
class UnifiedVisionConfig(PatchConfig):
    model_type = "gemma4_unified_vision"
    INERT = frozenset({"initializer_range", "model_patch_size", "num_soft_tokens"})

    mm_embed_dim: int = 3840
    mm_posemb_size: int = 1120
    output_proj_dims: int = 3840

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_positive("mm_embed_dim", "mm_posemb_size")
        self._require_one_of("output_proj_dims", self.mm_embed_dim)

    @property
    def patches_per_token(self) -> int:
        return 1


@config_dataclass
class Gemma4UnifiedConfig(Gemma4Config):
    model_type = "gemma4_unified"
    architecture = "Gemma4UnifiedForConditionalGeneration"
    TEXT = UnifiedTextConfig
    VISION = UnifiedVisionConfig


class UnifiedEmbedder(nn.Module):
    def __init__(self, config: Gemma4Config, vision: UnifiedVisionConfig) -> None:
        super().__init__()
        width = vision.mm_embed_dim
        self.patch_ln1, self.patch_dense = LayerNorm(vision.patch_values), nn.Linear(vision.patch_values, width)
        self.patch_ln2, self.pos_norm = LayerNorm(width), LayerNorm(width)
        self.pos_embedding = nn.Parameter(torch.empty(vision.mm_posemb_size, 2, width))
        self.multimodal_embedder = Projector(width, config)

    def forward(self, images: Images, tokens: int) -> Tensor:
        pixels, positions, _ = real_patches_first(images, tokens)
        x, y = map(F.embedding, positions.clamp(min=0).unbind(1), self.pos_embedding.unbind(1))
        patches = self.patch_ln2(self.patch_dense(self.patch_ln1(pixels.to(x.dtype))))
        return self.multimodal_embedder(add_and_norm(self.pos_norm, patches, x + y)[0])


class Gemma4Unified(Gemma4):
    config_class = Gemma4UnifiedConfig

    def parts(self, config: Any) -> tuple[nn.Module | None, nn.Module]:
        return None, UnifiedEmbedder(config, config.vision_config)

    def image_features(self, images: Images, tokens: int) -> Tensor:
        return self.embed_vision(images, tokens)
