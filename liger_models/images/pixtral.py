"""Images at their own size, padded to the largest, with a token between their rows: Pixtral's."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch

from liger_models.architectures.vision import Images, join_images
from liger_models.images.base import ImageProcessor, read_keys
from liger_models.images.files import ImageInput, open_image


@dataclass(frozen=True, kw_only=True)
class PixtralProcessor(ImageProcessor):
    """Shrinks an image to the longest edge if it is larger, and stretches its sides to whole tokens."""

    MODEL_KEYS = ("patch_size", "spatial_merge_size")

    longest_edge: int
    patch_size: int
    spatial_merge_size: int  # patches along each side of a token

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.longest_edge < 1:
            raise ValueError(f"An image's longest_edge must be positive, not {self.longest_edge}.")

    @property
    def token_side(self) -> int:
        return self.patch_size * self.spatial_merge_size

    def count_tokens(self, width: int, height: int) -> int:
        return math.prod(self._grid(width, height))

    def image_text(self, width: int, height: int) -> str:
        columns, rows = self._grid(width, height)
        return self.tokens.row_end.join([self.image_token * columns] * rows) + self.tokens.end

    def inputs(self, images: Iterable[ImageInput]) -> Images:
        """`pixel_values` float32 [images, 3, height, width], and `image_sizes` [images, 2]: each one's own."""
        parts = []
        for image in map(open_image, images):
            width, height = (count * self.token_side for count in self._grid(*image.size))
            pixels = self.normalize(np.asarray(image.resize((width, height), self.resample)))
            parts.append({"pixel_values": pixels[None], "image_sizes": torch.tensor([[height, width]])})
        return join_images(parts)

    def for_config(self, config: Any) -> Self:
        tower, merge = config.vision_config, config.spatial_merge_size
        return replace(self, longest_edge=tower.image_size, patch_size=tower.patch_size, spatial_merge_size=merge)

    def read(self, settings: dict[str, Any]) -> dict[str, Any]:
        values = read_keys(settings, size=lambda size: int(size["longest_edge"]))
        edge = {"longest_edge": values["size"]} if values else {}
        return edge | read_keys(settings, patch_size=_side, spatial_merge_size=int)

    def files(self) -> dict[str, dict[str, Any]]:
        own = {"size": {"longest_edge": self.longest_edge}, "patch_size": self.patch_size} | self.pixel_settings()
        return {
            "preprocessor_config.json": {"image_processor_type": "PixtralImageProcessor", **own},
            "processor_config.json": {key: getattr(self, key) for key in self.MODEL_KEYS},
        }

    def _grid(self, width: int, height: int) -> tuple[int, int]:
        """The columns and rows of tokens."""
        shrink = max(width / self.longest_edge, height / self.longest_edge, 1)
        columns, rows = (max(1, math.ceil(math.floor(side / shrink) / self.token_side)) for side in (width, height))
        return columns, rows


def _side(size: Any) -> int:
    (side,) = set(size.values()) if isinstance(size, dict) else [size]
    return int(side)
