"""Images to `pixel_values`, and their placeholders to image tokens, as transformers' processors do it."""

import json
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from einops import rearrange
from PIL import Image

from liger_models.images.files import ImageInput, open_image
from liger_models.tokenizer.files import or_base_model
from liger_models.tokenizer.image_tokens import IMAGE_TOKENS
from liger_models.weights import limits
from liger_models.weights.checkpoint import Checkpoint
from liger_models.weights.hub import Source
from liger_models.weights.texts import write_texts

MAX_TILES = 1024  # far above any published setting; finding the best grid takes time in proportion


@dataclass(frozen=True)
class ImageProcessor:
    """Resizes an image to a grid of tiles, each the size that the vision tower takes. Gemma3's grid is one tile."""

    model_type: str
    size: tuple[int, int]  # a tile's width and height
    image_seq_length: int  # tokens for each tile
    image_mean: tuple[float, ...]
    image_std: tuple[float, ...]
    resample: Image.Resampling
    rescale_factor: float = 1 / 255
    min_patches: int = 1  # tiles in the grid, under transformers' name for them
    max_patches: int = 1

    def __post_init__(self) -> None:
        if not 1 <= self.min_patches <= self.max_patches <= MAX_TILES:
            raise ValueError(
                f"min_patches and max_patches are {self.min_patches} and {self.max_patches}, "
                f"but must be in order, between 1 and {MAX_TILES}."
            )
        if len(self.image_mean) != 3 or len(self.image_std) != 3 or not all(self.image_std):
            raise ValueError("image_mean and image_std must each have three numbers, and image_std no zero.")

    @property
    def placeholder(self) -> str:
        """What the chat template writes for one image, and `expand` replaces."""
        return IMAGE_TOKENS[self.model_type].placeholder

    @property
    def image_token(self) -> str:
        """The repeated token, in whose places the model puts the image's features."""
        return IMAGE_TOKENS[self.model_type].image

    @property
    def special_tokens(self) -> list[str]:
        """The tokens that open, fill and close an image."""
        return list(IMAGE_TOKENS[self.model_type].named.values())

    def count_tiles(self, width: int, height: int) -> int:
        """How many tiles an upright image of this size makes: its grid, and a thumbnail if that has several."""
        columns, rows = self._grid(width, height)
        return columns * rows + (columns * rows > 1)

    def expand(self, text: str, tiles: Sequence[int]) -> str:
        """`text` with its i-th placeholder replaced by the tokens of an image of `tiles[i]` tiles."""
        tokens = IMAGE_TOKENS[self.model_type]
        first, *rest = text.split(tokens.placeholder)
        if len(rest) != len(tiles):
            raise ValueError(
                f"The prompt has {len(rest)} {tokens.placeholder} for {len(tiles)} image(s). "
                'Give each image one {"type": "image"} part, and keep that token out of the text.'
            )
        if any(tokens.image in piece for piece in (first, *rest)):
            raise ValueError(f"The text holds {tokens.image}, which stands for a part of an image. Take it out.")
        blocks = (tokens.start + tokens.image * (count * self.image_seq_length) + tokens.end for count in tiles)
        return first + "".join(tokens.margin + b + tokens.margin + after for b, after in zip(blocks, rest, strict=True))

    def pixel_values(self, images: Iterable[ImageInput]) -> torch.Tensor:
        """float32 [tiles, 3, height, width]: each image's tiles row by row, then its thumbnail."""
        tiles = [tile for image in images for tile in self._tiles(open_image(image))]
        # A channel has 256 values, so they are worked out once, with transformers' roundings, and looked up.
        levels = (np.arange(256) * self.rescale_factor).astype(np.float32)
        pixels = np.empty((len(tiles), 3, self.size[1], self.size[0]), np.float32)
        for channel, (mean, std) in enumerate(zip(self.image_mean, self.image_std, strict=True)):
            table = (levels - np.float32(mean)) / np.float32(std)
            for index, tile in enumerate(tiles):
                pixels[index, channel] = table[tile[:, :, channel]]
        return torch.from_numpy(pixels)

    def save_pretrained(self, folder: str | os.PathLike[str]) -> None:
        """Writes the files that transformers' AutoProcessor reads beside the tokenizer's."""
        pixels = {
            "size": {"height": self.size[1], "width": self.size[0]},
            "resample": int(self.resample),
            "rescale_factor": self.rescale_factor,
            "image_mean": self.image_mean,
            "image_std": self.image_std,
            **dict.fromkeys(["do_convert_rgb", "do_resize", "do_rescale", "do_normalize"], True),
        }
        files: dict[str, dict[str, Any]] = {"processor_config.json": {"image_seq_length": self.image_seq_length}}
        if self.model_type == "internvl":
            grid = {"crop_to_patches": True, "min_patches": self.min_patches, "max_patches": self.max_patches}
            files["preprocessor_config.json"] = {"image_processor_type": "GotOcr2ImageProcessor", **pixels, **grid}
            files["video_preprocessor_config.json"] = {"video_processor_type": "InternVLVideoProcessor", **pixels}
        else:
            files["preprocessor_config.json"] = {"image_processor_type": "Gemma3ImageProcessor", **pixels}
        for content in files.values():
            content["processor_class"] = _PROCESSOR_CLASSES[self.model_type]
        write_texts(folder, {name: json.dumps(content, indent=2) + "\n" for name, content in files.items()})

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


_PROCESSOR_CLASSES = {"gemma3": "Gemma3Processor", "internvl": "InternVLProcessor"}
_PUBLISHED = {
    "gemma3": ImageProcessor("gemma3", (896, 896), 256, (0.5, 0.5, 0.5), (0.5, 0.5, 0.5), Image.Resampling.BILINEAR),
    "internvl": ImageProcessor(
        "internvl",
        (448, 448),
        256,
        (0.485, 0.456, 0.406),
        (0.229, 0.224, 0.225),
        Image.Resampling.BICUBIC,
        max_patches=12,
    ),
}


def image_processor_for(config: Any) -> ImageProcessor | None:
    """The family's published preprocessing, at the sizes of a model's `config`. None for a text model."""
    if config.model_type not in _PUBLISHED:
        return None
    size = _width_and_height(config.vision_config.image_size)
    return replace(_PUBLISHED[config.model_type], size=size, image_seq_length=config.tokens_per_image)


def load_image_processor(
    id_or_folder: str | os.PathLike[str],
    revision: str | None = None,
    token: str | None = None,
    *,
    base_model: str | os.PathLike[str] | None = None,
) -> ImageProcessor | None:
    """The image processor of a Hub checkpoint or a folder. None for a text model."""
    source = Source(id_or_folder, revision, token, base_model=base_model)
    source = or_base_model(source, "config.json", "preprocessor_config.json", "processor_config.json")
    outer = source.read_json("processor_config.json") or {}
    settings = outer.get("image_processor") or source.read_json("preprocessor_config.json") or {}
    settings = settings | {"image_seq_length": outer.get("image_seq_length")}
    config = source.read_json("config.json")
    if config is None:  # saved beside an adapter, or alone
        named = outer.get("processor_class") or settings.get("processor_class")
        family = next((family for family, name in _PROCESSOR_CLASSES.items() if name == named), None)
        return _configure(_PUBLISHED[family], settings, source) if family else None
    if config.get("model_type") == "internvl_chat":
        settings = _native_settings(config, source)
    elif config.get("model_type") not in _PUBLISHED:
        return None

    expected = image_processor_for(Checkpoint(source).config)
    assert expected is not None
    processor = _configure(expected, settings, source)
    for key in "size", "image_seq_length":
        if getattr(processor, key) != getattr(expected, key):
            raise ValueError(
                f"The processor files of {source} set {key} to {getattr(processor, key)}, but its model takes "
                f"{getattr(expected, key)}. Correct them, or delete them to follow config.json."
            )
    return processor


def _native_settings(config: dict[str, Any], source: Source) -> dict[str, Any]:
    """InternVL's own layout keeps its tiling in config.json. Its code never reads the preprocessor file beside it."""
    tiled = config.get("dynamic_image_size", True)
    _refuse(config, {"pad2square": True} | ({"use_thumbnail": False} if tiled else {}), source)
    if not tiled:
        return {"max_patches": 1}
    return {"min_patches": config.get("min_dynamic_patch"), "max_patches": config.get("max_dynamic_patch")}


def _configure(defaults: ImageProcessor, settings: dict[str, Any], source: Source) -> ImageProcessor:
    """`defaults` with a preprocessor file's values. `crop_to_patches` is not read: transformers always turns it on."""
    limits.check(settings)
    _refuse(settings, {"do_pan_and_scan": True, "do_center_crop": True, "do_pad": True, "do_resize": False}, source)
    if settings.get("do_rescale") is False:
        settings = settings | {"rescale_factor": 1}
    if settings.get("do_normalize") is False:
        settings = settings | {"image_mean": 0, "image_std": 1}
    readers: dict[str, Any] = {"size": _width_and_height, "image_mean": _per_channel, "image_std": _per_channel}
    readers |= {"image_seq_length": int, "resample": Image.Resampling, "rescale_factor": float}
    if defaults.model_type == "internvl":
        readers |= {"min_patches": int, "max_patches": int}
    values = {}
    for key, read in readers.items():
        try:
            if settings.get(key) is not None:
                values[key] = read(settings[key])
        except (KeyError, TypeError, ValueError):
            raise ValueError(f"{source} sets {key} to {settings[key]!r}, which is not supported for images.") from None
    return replace(defaults, **values)


def _refuse(settings: dict[str, Any], unsupported: dict[str, bool], source: Source) -> None:
    for key, value in unsupported.items():
        if settings.get(key) == value:
            raise ValueError(
                f"{source} sets {key} to {json.dumps(value)}, which changes the pixels and is not supported. "
                f"Set it to {json.dumps(not value)} in a local copy to go on."
            )


def _width_and_height(size: Any) -> tuple[int, int]:
    if isinstance(size, dict):
        return int(size["width"]), int(size["height"])
    height, width = (size, size) if isinstance(size, int) else size
    return int(width), int(height)


def _per_channel(value: Any) -> tuple[float, ...]:
    return tuple(map(float, value if isinstance(value, list) else [value] * 3))
