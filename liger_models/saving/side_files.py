"""The tokenizer, chat template and image processor, which a saved model takes over from its checkpoint."""

import re
import shutil
import tempfile
import warnings
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from liger_models.generation.sampling import token_ids
from liger_models.images.base import ImageProcessor
from liger_models.images.loading import load_image_processor
from liger_models.model import Model, Origin
from liger_models.tokenizer import Tokenizer, load_tokenizer
from liger_models.tokenizer.files import or_base_model
from liger_models.tokenizer.originals import FILES
from liger_models.weights.format_1 import Format1
from liger_models.weights.hub import Source

# Any one of a group's files means that there is a tokenizer, or an image processor.
_TOKENIZER = ("tokenizer_config.json", "tokenizer.json", "vocab.json", "tokenizer.model")
_IMAGE_PROCESSOR = ("preprocessor_config.json", "processor_config.json")


def copy_missing(model: Model, staging: Path, present: Collection[str]) -> None:
    """Writes into `staging` what a folder with the files `present` lacks. What cannot be read is only a warning."""
    if (origin := model.origin) is None:
        return
    try:
        parts = _read(origin, present, has_images=bool(model.vision_modules()))
    except (OSError, ValueError) as error:  # the weights matter more
        warnings.warn(
            f"The tokenizer or processor of {origin.name} is not saved with the model: {error} "
            "Add it with its own save_pretrained.",
            stacklevel=2,
        )
        return
    with tempfile.TemporaryDirectory(dir=staging) as scratch:
        if (staging / "config.json").exists():  # it has a say in how the tokenizer's files are read
            shutil.copy(staging / "config.json", scratch)
        for part in parts:
            part.save_pretrained(scratch)
        for path in list(Path(scratch).iterdir()):
            if path.name not in (*present, "config.json"):  # such as a chat template of the user's
                path.replace(staging / path.name)


def superseded_by(present: Collection[str]) -> list[str]:
    """Patterns for the copied files that must not overwrite those of a folder with the files `present`."""
    templates = ("chat_template.jinja", "additional_chat_templates/*")
    patterns = [name for name in templates if name in present]
    if not set(_TOKENIZER).isdisjoint(present):
        patterns += [*FILES, *templates]
    if not set(_IMAGE_PROCESSOR).isdisjoint(present):
        patterns += [*_IMAGE_PROCESSOR, "video_preprocessor_config.json"]
    return patterns


def learnt_stop_ids(checkpoint: Format1, defaults: Mapping[str, Any]) -> list[int]:
    """Format 1 did not store them. They are the base's, the run's --eos-token, and the tag that ends an answer."""
    ids: list[int | None] = [*token_ids(defaults.get("eos_token_id"))]
    tokenizer, answer = load_tokenizer(checkpoint.folder), "An answer."
    if checkpoint.settings["eos_token"]:
        ids.append(tokenizer.eos_token_id)
    with suppress(ValueError):  # there is no chat template
        messages = [{"role": "user", "content": "A question."}, {"role": "assistant", "content": answer}]
        ending = tokenizer.apply_chat_template(messages, tokenize=False).rpartition(answer)[2]
        ids += [tokenizer.token_to_id(tag) for tag in re.findall(r"<[^<>\s]+>", ending)[:1]]
    return [token for token in dict.fromkeys(ids) if token is not None]


def _read(origin: Origin, present: Collection[str], has_images: bool) -> list[Tokenizer | ImageProcessor]:
    """They are loaded, and not just copied, as some checkpoints' own files work only with their remote code."""
    where = origin.name, origin.revision, origin.token
    base = origin.base if origin.base != origin.name else None  # an adapter's, which may be another
    parts: list[Tokenizer | ImageProcessor] = []
    if set(_TOKENIZER).isdisjoint(present):
        source = or_base_model(Source(*where, base_model=base), *_TOKENIZER)
        if not any(map(source.get, _TOKENIZER)) and (source.folder or not source.offline):
            return []  # the checkpoint is weights alone
        parts.append(load_tokenizer(*where, base_model=base))
    if (
        has_images
        and set(_IMAGE_PROCESSOR).isdisjoint(present)
        and (images := load_image_processor(*where, base_model=base))
    ):
        parts.append(images)
    return parts
