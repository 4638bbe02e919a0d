"""Gemma 4's images: scaled to a budget of tokens, cut into patches with their positions, and padded to that budget."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np
import torch
from einops import rearrange

from liger_models.architectures.vision import Images
from liger_models.images.base import ImageProcessor, read_keys
from liger_models.images.files import ImageInput, open_image

BUDGETS = (70, 140, 280, 560, 1120)  # transformers takes no others


@dataclass(frozen=True, kw_only=True)
class BudgetProcessor(ImageProcessor):
    MODEL_KEYS: ClassVar[tuple[str, ...]] = ("patch_size", "pooling_kernel_size")

    patch_size: int = 16
    pooling_kernel_size: int = 3  # a token is a square of this many patches a side
    max_soft_tokens: int = 280
    whole_tokens: bool = False  # whether the model takes each square as one patch

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.max_soft_tokens not in BUDGETS:
            raise ValueError(f"max_soft_tokens must be one of {BUDGETS}, not {self.max_soft_tokens}.")

    def count_tokens(self, width: int, height: int) -> int:
        return math.prod(self._grid(width, height))

    def inputs(self, images: Iterable[ImageInput]) -> Images:
        opened, side = [open_image(image) for image in images], self.patch_size * self.pooling_kernel_size
        patch = side if self.whole_tokens else self.patch_size
        shape = len(opened), self.max_soft_tokens * (side // patch) ** 2
        pixels, positions = torch.zeros(*shape, 3 * patch**2), torch.full((*shape, 2), -1)
        for index, image in enumerate(opened):
            width, height = (count * side for count in self._grid(*image.size))
            values = self.normalize(np.asarray(image.resize((width, height), self.resample)))
            values = rearrange(values, "c (h y) (w x) -> (h w) (y x c)", y=patch, x=patch)
            number, columns = torch.arange(len(values)), width // patch
            pixels[index, : len(values)] = values
            positions[index, : len(values)] = torch.stack([number % columns, number // columns], 1)
        return {"pixel_values": pixels, "image_position_ids": positions}

    def for_config(self, config: Any) -> Self:
        sizes = {key: getattr(config.vision_config, key) for key in self.MODEL_KEYS}
        return replace(self, max_soft_tokens=config.vision_config.soft_tokens, **sizes)

    def read(self, settings: dict[str, Any]) -> dict[str, Any]:
        return read_keys(settings, patch_size=int, pooling_kernel_size=int, max_soft_tokens=int)

    def files(self) -> dict[str, dict[str, Any]]:
        """transformers' processor has a part for sound and one for video, and opens only with all three."""
        name = self.processor_class.removesuffix("Processor")
        sizes = {key: getattr(self, key) for key in self.MODEL_KEYS}
        image = {"image_processor_type": f"{name}ImageProcessor", "max_soft_tokens": self.max_soft_tokens}
        parts = {
            "image_processor": image | sizes | self.pixel_settings(),
            "video_processor": {"video_processor_type": f"{name}VideoProcessor", **sizes},
            "feature_extractor": {"feature_extractor_type": f"{name}AudioFeatureExtractor"},
        }
        return {"processor_config.json": parts | {"image_seq_length": self.max_soft_tokens}}

    def _grid(self, width: int, height: int) -> tuple[int, int]:
        """The columns and rows of tokens. The operations are in transformers' order, so that they round alike."""
        side, budget = self.patch_size * self.pooling_kernel_size, self.max_soft_tokens
        factor = math.sqrt(budget * side**2 / (width * height))
        columns, rows = (math.floor(factor * length / side) for length in (width, height))
        if columns and rows:
            return columns, rows
        return (min(width // height, budget), 1) if columns else (1, min(height // width, budget))
