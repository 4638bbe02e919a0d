"""Images as stacks of equal tiles: Gemma3's and InternVL's."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from einops import rearrange
from PIL import Image

from liger_models.architectures.vision import Images
from liger_models.images.base import ImageProcessor, read_keys, refuse
from liger_models.images.files import ImageInput, open_image

MAX_TILES = 1024  # far above any published setting; finding the best grid takes time in proportion


@dataclass(frozen=True, kw_only=True)
class TileProcessor(ImageProcessor):
    """Resizes an image to a grid of tiles, each the size that the vision tower takes. Gemma3's grid is one tile."""

    MODEL_KEYS = ("size", "image_seq_length")

    size: tuple[int, int]  # a tile's width and height
    image_seq_length: int  # tokens for each tile
    min_patches: int = 1  # tiles in the grid, under transformers' name for them
    max_patches: int = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 1 <= self.min_patches <= self.max_patches <= MAX_TILES:
            raise ValueError(
                f"min_patches and max_patches are {self.min_patches} and {self.max_patches}, "
                f"but must be in order, between 1 and {MAX_TILES}."
            )

    def count_tiles(self, width: int, height: int) -> int:
        """How many tiles an upright image of this size makes: its grid, and a thumbnail if that has several."""
        columns, rows = self._grid(width, height)
        return columns * rows + (columns * rows > 1)

    def count_tokens(self, width: int, height: int) -> int:
        return self.count_tiles(width, height) * self.image_seq_length

    def pixel_values(self, images: Iterable[ImageInput]) -> torch.Tensor:
        """float32 [tiles, 3, height, width]: each image's tiles row by row, then its thumbnail."""
        return self.normalize(np.stack([tile for image in images for tile in self._tiles(open_image(image))]))

    def inputs(self, images: Iterable[ImageInput]) -> Images:
        return {"pixel_values": self.pixel_values(images)}

    def for_config(self, config: Any) -> Self:
        size = _width_and_height(config.vision_config.image_size)
        return replace(self, size=size, image_seq_length=config.tokens_per_image)

    def read(self, settings: dict[str, Any]) -> dict[str, Any]:
        """`crop_to_patches` is not read: transformers always turns it on."""
        refuse(settings, do_pan_and_scan=True, do_pad=True)
        grid = {"min_patches": int, "max_patches": int} if self.model_type == "internvl" else {}
        return read_keys(settings, size=_width_and_height, image_seq_length=int, **grid)

    def files(self) -> dict[str, dict[str, Any]]:
        pixels = {"size": {"height": self.size[1], "width": self.size[0]}, **self.pixel_settings()}
        files: dict[str, dict[str, Any]] = {"processor_config.json": {"image_seq_length": self.image_seq_length}}
        if self.model_type == "internvl":
            grid = {"crop_to_patches": True, "min_patches": self.min_patches, "max_patches": self.max_patches}
            files["preprocessor_config.json"] = {"image_processor_type": "GotOcr2ImageProcessor", **pixels, **grid}
            files["video_preprocessor_config.json"] = {"video_processor_type": "InternVLVideoProcessor", **pixels}
        else:
            files["preprocessor_config.json"] = {"image_processor_type": "Gemma3ImageProcessor", **pixels}
        return files

    def _grid(self, width: int, height: int) -> tuple[int, int]:
        """The columns and rows whose shape is nearest the image's."""
        best, best_gap = (1, 1), float("inf")
        for count in range(self.min_patches, self.max_patches + 1):
            for columns in (columns for columns in range(1, count + 1) if count % columns == 0):
                gap = abs(width / height - columns / (count // columns))
                # Of two grids of one shape, the larger wins if the image covers more than half of it.
                if gap < best_gap or (gap == best_gap and 2 * width * height > count * self.size[0] * self.size[1]):
                    best, best_gap = (columns, count // columns), gap
        return best

    def _tiles(self, image: Image.Image) -> list[np.ndarray]:
        """uint8 [height, width, 3] each."""
        columns, rows = self._grid(*image.size)
        canvas = np.asarray(image.resize((columns * self.size[0], rows * self.size[1]), self.resample))
        tiles = list(
            rearrange(canvas, "(rows h) (columns w) rgb -> (rows columns) h w rgb", rows=rows, columns=columns)
        )
        return tiles if len(tiles) == 1 else [*tiles, np.asarray(image.resize(self.size, self.resample))]


def _width_and_height(size: Any) -> tuple[int, int]:
    if isinstance(size, dict):
        return int(size["width"]), int(size["height"])
    height, width = (size, size) if isinstance(size, int) else size
    return int(width), int(height)
