"""Each family's published image processor, and reading a checkpoint's own settings over it."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from PIL import Image

from liger_models.images.base import ImageProcessor, read_keys, refuse
from liger_models.images.budget import BudgetProcessor
from liger_models.images.patches import PatchProcessor
from liger_models.images.pixtral import PixtralProcessor
from liger_models.images.tiles import TileProcessor
from liger_models.tokenizer.files import or_base_model
from liger_models.weights import limits
from liger_models.weights.checkpoint import Checkpoint
from liger_models.weights.hub import Source

_GEMMA4: dict[str, Any] = {"image_mean": (0.0,) * 3, "image_std": (1.0,) * 3, "resample": Image.Resampling.BICUBIC}
PUBLISHED: dict[str, ImageProcessor] = {
    "gemma4": BudgetProcessor(model_type="gemma4", processor_class="Gemma4Processor", **_GEMMA4),
    "gemma4_unified": BudgetProcessor(
        model_type="gemma4_unified", processor_class="Gemma4UnifiedProcessor", whole_tokens=True, **_GEMMA4
    ),
    "gemma3": TileProcessor(
        model_type="gemma3",
        processor_class="Gemma3Processor",
        size=(896, 896),
        image_seq_length=256,
        image_mean=(0.5, 0.5, 0.5),
        image_std=(0.5, 0.5, 0.5),
        resample=Image.Resampling.BILINEAR,
    ),
    "internvl": TileProcessor(
        model_type="internvl",
        processor_class="InternVLProcessor",
        size=(448, 448),
        image_seq_length=256,
        image_mean=(0.485, 0.456, 0.406),
        image_std=(0.229, 0.224, 0.225),
        resample=Image.Resampling.BICUBIC,
        max_patches=12,
    ),
    "mistral3": PixtralProcessor(
        model_type="mistral3",
        processor_class="PixtralProcessor",
        longest_edge=1540,
        patch_size=14,
        spatial_merge_size=2,
        image_mean=(0.48145466, 0.4578275, 0.40821073),
        image_std=(0.26862954, 0.26130258, 0.27577711),
        resample=Image.Resampling.BICUBIC,
    ),
}
PUBLISHED |= dict.fromkeys(
    ["qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"],
    PatchProcessor(
        model_type="qwen3_vl",
        processor_class="Qwen3VLProcessor",
        min_pixels=256**2,
        max_pixels=4096**2,
        patch_size=16,
        temporal_patch_size=2,
        merge_size=2,
        image_mean=(0.5, 0.5, 0.5),
        image_std=(0.5, 0.5, 0.5),
        resample=Image.Resampling.BICUBIC,
    ),
)


def image_processor_for(config: Any) -> ImageProcessor | None:
    """The family's published preprocessing, at the sizes of a model's `config`. None for a text model."""
    return PUBLISHED[config.model_type].for_config(config) if config.model_type in PUBLISHED else None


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
    settings = outer | settings | {"image_seq_length": outer.get("image_seq_length")}
    config = source.read_json("config.json")
    if config is None:  # saved beside an adapter, or alone
        named = outer.get("processor_class") or settings.get("processor_class")
        published = next((each for each in PUBLISHED.values() if each.processor_class == named), None)
        return published and _configure(published, settings, source)
    if config.get("model_type") == "internvl_chat":
        settings = _native_settings(config, source)
    elif config.get("model_type") not in PUBLISHED:
        return None

    expected = image_processor_for(Checkpoint(source).config)
    assert expected is not None
    processor = _configure(expected, settings, source)
    for key in expected.MODEL_KEYS:
        if getattr(processor, key) != getattr(expected, key):
            raise ValueError(
                f"The processor files of {source} set {key} to {getattr(processor, key)}, but its model takes "
                f"{getattr(expected, key)}. Correct them, or delete them to follow config.json."
            )
    return processor


def _native_settings(config: dict[str, Any], source: Source) -> dict[str, Any]:
    """InternVL's own layout keeps its tiling in config.json. Its code never reads the preprocessor file beside it."""
    tiled = config.get("dynamic_image_size", True)
    with _naming(source):
        refuse(config, pad2square=True, **({"use_thumbnail": False} if tiled else {}))
    if not tiled:
        return {"max_patches": 1}
    return {"min_patches": config.get("min_dynamic_patch"), "max_patches": config.get("max_dynamic_patch")}


def _configure(defaults: ImageProcessor, settings: dict[str, Any], source: Source) -> ImageProcessor:
    """`defaults` with a preprocessor file's values."""
    limits.check(settings)
    if settings.get("do_rescale") is False:
        settings = settings | {"rescale_factor": 1}
    if settings.get("do_normalize") is False:
        settings = settings | {"image_mean": 0, "image_std": 1}
    with _naming(source):
        refuse(settings, do_center_crop=True, do_resize=False)
        values = read_keys(settings, image_mean=_per_channel, image_std=_per_channel)
        values |= read_keys(settings, resample=Image.Resampling, rescale_factor=float) | defaults.read(settings)
    return replace(defaults, **values, carried=_other_media(source))


def _other_media(source: Source) -> dict[str, dict[str, Any]]:
    outer = source.read_json("processor_config.json") or {}
    video = outer.get("video_processor") or source.read_json("video_preprocessor_config.json") or {}
    others = {key: value for key, value in outer.items() if key.startswith(("video_", "audio_", "feature_extractor"))}
    return {"processor_config.json": others, "video_preprocessor_config.json": video}


@contextmanager
def _naming(source: Source) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{source} {error}") from None


def _per_channel(value: Any) -> tuple[float, ...]:
    return tuple(map(float, value if isinstance(value, list) else [value] * 3))
