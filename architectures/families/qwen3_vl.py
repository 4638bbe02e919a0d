"""Qwen3-VL: Qwen3 with M-RoPE, whose first layers also get features from inside the tower (DeepStack)."""

from functools import partial
from typing import Any, ClassVar, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from liger_models.architectures.config import FULL, DecoderConfig, config_dataclass
from liger_models.architectures.context import Context
from liger_models.architectures.decoder import Decoder
from liger_models.architectures.families.qwen3 import Qwen3, Qwen3Config, Qwen3Moe, Qwen3MoeConfig
from liger_models.architectures.families.qwen3_vl_tower import QwenTower, QwenTowerConfig
from liger_models.architectures.grids import mrope_positions
from liger_models.architectures.vision import Images, VisionLanguageConfig, VisionLanguageModel, image_places
from liger_models.kernels.layers.mrope import pair_positions


@config_dataclass
class Qwen3VLTextConfig(Qwen3Config):
    model_type = "qwen3_vl_text"
    architecture = "Qwen3VLTextModel"
    DEFAULT_THETA = 500_000.0

    max_position_embeddings: int = 128_000

    def layer_type(self, index: int) -> str:
        return FULL


@config_dataclass
class Qwen3VLMoeTextConfig(Qwen3MoeConfig):
    model_type = "qwen3_vl_moe_text"
    architecture = "Qwen3VLMoeTextModel"
    DEFAULT_THETA = 500_000.0

    intermediate_size: int = 5632
    num_attention_heads: int = 16
    num_key_value_heads: int = 16
    max_position_embeddings: int = 128_000
    num_experts: int = 60
    num_experts_per_tok: int = 4
    moe_intermediate_size: int = 1408

    def __post_init__(self) -> None:
        object.__setattr__(self, "norm_topk_prob", True)  # whatever the file says
        super().__post_init__()

    def layer_type(self, index: int) -> str:
        return FULL


@config_dataclass
class Qwen3VLConfig(VisionLanguageConfig):
    model_type = "qwen3_vl"
    architecture = "Qwen3VLForConditionalGeneration"
    size_argument = "image_grid_thw"
    TEXT: ClassVar[type[DecoderConfig]] = Qwen3VLTextConfig
    TOWER_KEYS: ClassVar[dict[str, Any]] = {}  # over the file's
    DEFAULT_SECTION: ClassVar[tuple[int, ...]] = (24, 20, 20)

    vision_config: QwenTowerConfig
    image_token_id: int = 151655
    tie_word_embeddings: bool = False

    @classmethod
    def from_dict(cls, raw: dict[str, Any]) -> Self:
        text = cls.TEXT.from_dict(raw.get("text_config") or {})
        tower = QwenTowerConfig.from_dict((raw.get("vision_config") or {}) | cls.TOWER_KEYS)
        return super().from_dict(raw | {"text_config": text, "vision_config": tower})

    def __post_init__(self) -> None:
        self._derive("dtype", self.text.dtype)  # the published configs name it only there
        rope = self.text.rope(FULL)
        if self.vision_config.out_hidden_size != self.text.hidden_size:
            raise ValueError("the tower's config key 'out_hidden_size' must equal the decoder's 'hidden_size'")
        if not rope.mrope_interleaved:
            raise ValueError(f"config key 'mrope_interleaved' is false; {self.model_type} supports only true")
        if rope.rope_type in ("dynamic", "longrope"):  # they go by a document's length, which images shorten
            raise ValueError(f"config key 'rope_type' is {rope.rope_type!r}, which is not supported with M-RoPE")

    def to_dict(self) -> dict[str, Any]:
        values = super().to_dict()
        text, rope = values["text_config"], self.text.rope(FULL)
        values["vision_config"]["model_type"] = self.model_type  # as published
        if rope.mrope_section:  # readers that predate `rope_parameters` look for it here
            section = {"mrope_section": list(rope.mrope_section), "mrope_interleaved": True}
            text["rope_scaling"] = {"rope_type": rope.rope_type} | (text.get("rope_scaling") or {}) | section
        return values

    @property
    def fixed_image_shape(self) -> bool:  # type: ignore[override]
        """Patches are padded to multiples of 16, which must be whole tokens."""
        return 16 % self.vision_config.spatial_merge_size**2 == 0

    def check_images(self, images: Images) -> None:
        super().check_images(images)
        patches, grids, width = images["pixel_values"], images["image_grid_thw"], self.vision_config.patch_values
        if patches.shape[1:] != (width,) or grids.shape[1:] != (3,) or not len(grids) or grids.is_floating_point():
            raise ValueError(
                f"pixel_values must be [patches, {width}] and image_grid_thw integers [images, 3], "
                f"not {tuple(patches.shape)} and {tuple(grids.shape)}"
            )

    def count_image_tokens(self, images: Images) -> Tensor:
        return images["image_grid_thw"].prod(1) // self.vision_config.spatial_merge_size**2

    def split_images(self, images: Images) -> list[Images]:
        grids = images["image_grid_thw"]
        parts = images["pixel_values"].tensor_split(grids.prod(1).cumsum(0)[:-1].tolist())
        return [{"pixel_values": x, "image_grid_thw": grid[None]} for x, grid in zip(parts, grids, strict=True)]

    def example_images(self, tokens: int) -> Images:
        tower = self.vision_config
        return {
            "pixel_values": torch.empty(tokens * tower.spatial_merge_size**2, tower.patch_values, device="meta"),
            "image_grid_thw": torch.empty(1, 3, dtype=torch.int64, device="meta"),
        }


@config_dataclass
class Qwen3VLMoeConfig(Qwen3VLConfig):
    model_type = "qwen3_vl_moe"
    architecture = "Qwen3VLMoeForConditionalGeneration"
    TEXT = Qwen3VLMoeTextConfig


def _add_at(places: Tensor, features: Tensor, x: Tensor) -> Tensor:
    return F.pad(x, (0, 0, 0, 1)).index_add_(0, places, features.to(x.dtype))[:-1]


class Qwen3VL(VisionLanguageModel):
    config_class = Qwen3VLConfig
    PARTS = ("visual", "projector")  # the tower holds its mergers
    DECODER: ClassVar[type[Decoder]] = Qwen3
    config: Qwen3VLConfig
    visual: QwenTower

    def __init__(self, config: Qwen3VLConfig) -> None:
        super().__init__(config, QwenTower(config.vision_config), None, self.DECODER(config.text))

    def tower_modules(self) -> list[nn.Module]:
        return [self.visual.patch_embed, self.visual.pos_embed, self.visual.blocks]

    def embed(self, input_ids: Tensor, is_image: Tensor, images: Images, context: Context) -> Tensor:
        grids = images["image_grid_thw"].to(input_ids.device, torch.int64)
        rope = next(iter(self.decoder.ropes.values()))
        features, deep = self.visual(images["pixel_values"], grids)
        places = image_places(is_image, len(features))
        context.after_layer = {index: partial(_add_at, places, each) for index, each in enumerate(deep)}

        sizes = grids[:, 1:] // self.config.vision_config.spatial_merge_size
        positions, lags = mrope_positions(context.layout, is_image, sizes)
        if context.cache is not None:
            positions = positions - context.cache.lags()
            context.cache.add_lags(lags)
        section = rope.mrope_section or self.config.DEFAULT_SECTION
        context.rope_positions = pair_positions(positions, section, rope.rotated // 2)
        return self.embed_around(features, input_ids, is_image)

    def run_decoder(
        self, input_ids: Tensor | None, inputs_embeds: Tensor | None, is_image: Tensor | None, context: Context
    ) -> Tensor:
        if context.rope_positions is None and context.cache is not None:  # text, perhaps after images
            context.rope_positions = (context.layout.positions - context.cache.lags())[:, None]
        return super().run_decoder(input_ids, inputs_embeds, is_image, context)


class Qwen3VLMoe(Qwen3VL):
    config_class = Qwen3VLMoeConfig
    DECODER = Qwen3Moe
