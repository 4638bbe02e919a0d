"""Images at their own size, as one row for each patch: Qwen3-VL's and Qwen3.5's."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from einops import repeat

from liger_models.architectures.vision import Images
from liger_models.images.base import ImageProcessor, read_keys
from liger_models.images.files import ImageInput, open_image

MAX_ASPECT_RATIO = 200


@dataclass(frozen=True, kw_only=True)
class PatchProcessor(ImageProcessor):
    """Rounds an image's sides to whole tokens, and scales it only if its area is outside the limits."""

    MODEL_KEYS = ("patch_size", "temporal_patch_size", "merge_size")

    min_pixels: int
    max_pixels: int
    patch_size: int
    temporal_patch_size: int  # a still image fills that many frames
    merge_size: int  # patches along each side of a token

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 < self.min_pixels <= self.max_pixels:
            raise ValueError(
                f"The least and the greatest area of an image (min_pixels and max_pixels, or size's shortest_edge and "
                f"longest_edge) are {self.min_pixels} and {self.max_pixels}, but must be positive and in order."
            )

    def count_tokens(self, width: int, height: int) -> int:
        return math.prod(self._grid(width, height))

    def inputs(self, images: Iterable[ImageInput]) -> Images:
        """`pixel_values` float32 [patches, 3 × frames × patch_size²], and `image_grid_thw` [images, 3] in patches."""
        patches, grids, merge = [], [], self.merge_size
        for image in map(open_image, images):
            columns, rows = (count * merge for count in self._grid(*image.size))
            resized = image.resize((columns * self.patch_size, rows * self.patch_size), self.resample)
            pattern = "c (h a y) (w b x) -> (h w a b) (c t y x)"  # a token's patches come together
            sizes = {"a": merge, "b": merge, "y": self.patch_size, "x": self.patch_size, "t": self.temporal_patch_size}
            patches.append(repeat(self.normalize(np.asarray(resized)), pattern, **sizes))
            grids.append([1, rows, columns])
        return {"pixel_values": torch.cat(patches), "image_grid_thw": torch.tensor(grids)}

    def for_config(self, config: Any) -> Self:
        """The limits stay the same numbers of tokens."""
        tower = config.vision_config
        new, old = (tower.patch_size * tower.spatial_merge_size) ** 2, (self.patch_size * self.merge_size) ** 2
        return replace(
            self,
            min_pixels=self.min_pixels * new // old,
            max_pixels=self.max_pixels * new // old,
            patch_size=tower.patch_size,
            temporal_patch_size=tower.temporal_patch_size,
            merge_size=tower.spatial_merge_size,
        )

    def read(self, settings: dict[str, Any]) -> dict[str, Any]:
        limits = read_keys(settings, size=_areas).get("size", {})
        return limits | read_keys(settings, **dict.fromkeys(["min_pixels", "max_pixels", *self.MODEL_KEYS], int))

    def files(self) -> dict[str, dict[str, Any]]:
        keys = {key: getattr(self, key) for key in self.MODEL_KEYS} | self.pixel_settings()
        size = {"shortest_edge": self.min_pixels, "longest_edge": self.max_pixels}
        return {
            "preprocessor_config.json": {"image_processor_type": "Qwen2VLImageProcessor", "size": size, **keys},
            "video_preprocessor_config.json": {"video_processor_type": "Qwen3VLVideoProcessor", **keys},
        }

    def _grid(self, width: int, height: int) -> tuple[int, int]:
        """The columns and rows of tokens."""
        if max(width, height) > MAX_ASPECT_RATIO * min(width, height):
            raise ValueError(
                f"an image of {width} × {height} pixels is too narrow: "
                f"one side may be at most {MAX_ASPECT_RATIO} times the other."
            )
        step = self.patch_size * self.merge_size
        columns, rows = round(width / step), round(height / step)
        if columns * rows * step**2 > self.max_pixels:
            shrink = math.sqrt(width * height / self.max_pixels)
            return max(1, math.floor(width / shrink / step)), max(1, math.floor(height / shrink / step))
        if columns * rows * step**2 < self.min_pixels:
            grow = math.sqrt(self.min_pixels / (width * height))
            return math.ceil(width * grow / step), math.ceil(height * grow / step)
        return columns, rows


def _areas(size: Any) -> dict[str, int]:
    """Whatever their names say, these two are areas."""
    return {"min_pixels": int(size["shortest_edge"]), "max_pixels": int(size["longest_edge"])}
