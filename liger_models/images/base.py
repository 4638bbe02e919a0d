"""What all image processors do: images to a model's inputs, and their placeholders to image tokens."""

import json
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

import numpy as np
import torch
from PIL import Image

from liger_models.architectures.vision import Images
from liger_models.images.files import ImageInput
from liger_models.tokenizer.image_tokens import IMAGE_TOKENS, ImageTokens
from liger_models.weights.texts import write_texts


@dataclass(frozen=True, kw_only=True)
class ImageProcessor:
    MODEL_KEYS: ClassVar[tuple[str, ...]] = ()  # the fields that follow from the model's config

    model_type: str
    processor_class: str  # in transformers
    image_mean: tuple[float, ...]
    image_std: tuple[float, ...]
    resample: Image.Resampling
    rescale_factor: float = 1 / 255
    # By file, a checkpoint's settings for video and sound. Nothing here reads them, but servers do.
    carried: Mapping[str, dict[str, Any]] = field(default_factory=dict, compare=False, repr=False)

    def __post_init__(self) -> None:
        if len(self.image_mean) != 3 or len(self.image_std) != 3 or not all(self.image_std):
            raise ValueError("image_mean and image_std must each have three numbers, and image_std no zero.")

    def count_tokens(self, width: int, height: int) -> int:
        """How many of `image_token` stand for an upright image of this size."""
        raise NotImplementedError

    def inputs(self, images: Iterable[ImageInput]) -> Images:
        """The model's keywords for these images, on the CPU."""
        raise NotImplementedError

    def for_config(self, config: Any) -> Self:
        """With the `MODEL_KEYS` of that model."""
        raise NotImplementedError

    def read(self, settings: dict[str, Any]) -> dict[str, Any]:
        """The fields that a subclass adds, as far as the processor files' `settings` give them."""
        raise NotImplementedError

    def files(self) -> dict[str, dict[str, Any]]:
        """What transformers' AutoProcessor reads beside the tokenizer's files."""
        raise NotImplementedError

    @property
    def tokens(self) -> ImageTokens:
        return IMAGE_TOKENS[self.model_type]

    @property
    def placeholder(self) -> str:
        """What the chat template writes for one image, and `expand` replaces."""
        return self.tokens.placeholder

    @property
    def image_token(self) -> str:
        """The repeated token, in whose places the model puts the image's features."""
        return self.tokens.image

    @property
    def special_tokens(self) -> list[str]:
        """The tokens that open, fill and close an image."""
        return self.tokens.special

    def image_text(self, width: int, height: int) -> str:
        return self.tokens.start + self.image_token * self.count_tokens(width, height) + self.tokens.end

    def expand(self, text: str, sizes: Sequence[tuple[int, int]]) -> str:
        """`text` with each placeholder replaced by the tokens of an image of that width and height."""
        first, *rest = text.split(self.placeholder)
        if len(rest) != len(sizes):
            raise ValueError(
                f"The prompt has {len(rest)} {self.placeholder} for {len(sizes)} image(s). "
                'Give each image one {"type": "image"} part, and keep that token out of the text.'
            )
        if any(self.image_token in piece for piece in (first, *rest)):
            raise ValueError(f"The text holds {self.image_token}, which stands for a part of an image. Take it out.")
        margin, blocks = self.tokens.margin, (self.image_text(*size) for size in sizes)
        return first + "".join(margin + block + margin + after for block, after in zip(blocks, rest, strict=True))

    def normalize(self, pixels: np.ndarray) -> torch.Tensor:
        """uint8 [..., height, width, 3] → float32 [..., 3, height, width]."""
        # A channel has 256 values, so they are worked out once, with transformers' roundings, and looked up.
        levels = (np.arange(256) * self.rescale_factor).astype(np.float32)
        out = np.empty((*pixels.shape[:-3], 3, *pixels.shape[-3:-1]), np.float32)
        for channel, (mean, std) in enumerate(zip(self.image_mean, self.image_std, strict=True)):
            table = (levels - np.float32(mean)) / np.float32(std)
            for index in np.ndindex(pixels.shape[:-3]):
                out[index][channel] = table[pixels[index][:, :, channel]]
        return torch.from_numpy(out)

    def pixel_settings(self) -> dict[str, Any]:
        return {
            "resample": int(self.resample),
            "rescale_factor": self.rescale_factor,
            "image_mean": self.image_mean,
            "image_std": self.image_std,
            **dict.fromkeys(["do_convert_rgb", "do_resize", "do_rescale", "do_normalize"], True),
        }

    def save_pretrained(self, folder: str | os.PathLike[str]) -> None:
        named = {"processor_class": self.processor_class}
        files = {name: keys | self.carried.get(name, {}) | named for name, keys in self.files().items()}
        write_texts(folder, {name: json.dumps(keys, indent=2) + "\n" for name, keys in files.items()})


def read_keys(settings: Mapping[str, Any], **readers: Callable[[Any], Any]) -> dict[str, Any]:
    """Those of these keys that are set, each through its reader."""
    values = {}
    for key, read in readers.items():
        try:
            if settings.get(key) is not None:
                values[key] = read(settings[key])
        except (KeyError, TypeError, ValueError):
            raise ValueError(f"sets {key} to {settings[key]!r}, which is not supported for images.") from None
    return values


def refuse(settings: Mapping[str, Any], **unsupported: bool) -> None:
    for key, value in unsupported.items():
        if settings.get(key) == value:
            raise ValueError(
                f"sets {key} to {json.dumps(value)}, which changes the pixels and is not supported. "
                f"Set it to {json.dumps(not value)} in a local copy to go on."
            )
