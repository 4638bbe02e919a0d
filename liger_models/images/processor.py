"""From messages with images to a model's inputs, in one call."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from liger_models.images.base import ImageProcessor
from liger_models.images.files import ImageInput, open_image
from liger_models.images.loading import load_image_processor
from liger_models.tokenizer import Messages, Tokenizer, Tools, load_tokenizer


@dataclass
class Processor:
    """A tokenizer with its image processor, which is None for a text model."""

    tokenizer: Tokenizer
    image_processor: ImageProcessor | None

    def apply_chat_template(
        self, messages: Messages, tools: Tools = None, *, images: Sequence[ImageInput] = (), **template_kwargs: Any
    ) -> dict[str, torch.Tensor]:
        """`input_ids` [1, length] and, with images, `pixel_values` and any sizes, on the CPU.

        An image is a content part, {"type": "image", "image": path_or_bytes_or_PIL}. Parts that are only
        {"type": "image"} take `images` in turn. Other keywords, such as `add_generation_prompt`, go to the template.
        """
        messages, sources = _take_images(messages, images)
        if self.image_processor is None:
            if sources:
                raise ValueError("This model takes no images. Leave them out, or use a vision model.")
            messages = [_join_text(message) for message in messages]
        text = self.tokenizer.apply_chat_template(messages, tools, tokenize=False, **template_kwargs)
        inputs = {}
        if self.image_processor:
            opened = [open_image(source) for source in sources]
            text = self.image_processor.expand(text, [image.size for image in opened])
            inputs = self.image_processor.inputs(opened) if opened else {}
        return {"input_ids": torch.tensor([self.tokenizer.encode(text, add_special_tokens=False)]), **inputs}

    def save_pretrained(self, folder: str | os.PathLike[str]) -> None:
        """Writes the files that `load_processor` and transformers' AutoProcessor read."""
        self.tokenizer.save_pretrained(folder)
        if self.image_processor:
            self.image_processor.save_pretrained(folder)


def load_processor(
    id_or_folder: str | os.PathLike[str],
    revision: str | None = None,
    token: str | None = None,
    *,
    base_model: str | os.PathLike[str] | None = None,
) -> Processor:
    """The tokenizer and image processor of a Hub checkpoint or a folder."""
    tokenizer = load_tokenizer(id_or_folder, revision, token, base_model=base_model)
    image_processor = load_image_processor(id_or_folder, revision, token, base_model=base_model)
    for special in image_processor.special_tokens if image_processor else ():
        if tokenizer.token_to_id(special) is None:
            raise ValueError(f"The tokenizer of {id_or_folder} lacks {special}. Use the vision model's own tokenizer.")
    return Processor(tokenizer, image_processor)


def _take_images(messages: Messages, images: Sequence[ImageInput]) -> tuple[Messages, list[ImageInput]]:
    """The messages with each image part cut down to {"type": "image"}, and the images in order."""
    if not isinstance(images, list | tuple):
        raise ValueError("images must be a list, with one entry for each image.")
    remaining = list(images)
    sources: list[Any] = []

    def take(part: Any) -> Any:
        kind = part.get("type") if isinstance(part, Mapping) else type(part).__name__
        if kind == "text":
            if not isinstance(part.get("text"), str):
                raise ValueError(f'A text part needs a string under "text", but is {part!r:.80}.')
            return part
        if kind not in ("image", "image_url"):  # many templates would silently skip it
            raise ValueError(f'A content part must be a dict whose "type" is "text" or "image", not {kind}.')
        source = next((part[key] for key in ("image", "path", "url", "image_url") if part.get(key) is not None), None)
        if source is None and not remaining:
            raise ValueError(
                'An image part has no image. Write {"type": "image", "image": path}, or pass images=[...].'
            )
        source = remaining.pop(0) if source is None else source
        sources.append(source.get("url") if isinstance(source, Mapping) else source)
        return {"type": "image"}

    def strip(message: Any) -> Any:
        return {**message, "content": [take(part) for part in message["content"]]} if _has_parts(message) else message

    stripped = [strip(message) for message in messages]
    if remaining:
        raise ValueError(f'{len(remaining)} of the images have no place. Give each a {{"type": "image"}} content part.')
    return stripped, sources


def _join_text(message: Any) -> Any:
    """Given a list of parts, a text model's template may fail, write nothing, or write the list as Python prints it."""
    return (
        {**message, "content": "".join(part["text"] for part in message["content"])} if _has_parts(message) else message
    )


def _has_parts(message: Any) -> bool:
    """A tool's result may be any list, so it counts only if it starts with a part."""
    content = message.get("content") if isinstance(message, Mapping) else None
    if not isinstance(content, list | tuple):
        return False
    first = content[0] if content and isinstance(content[0], Mapping) else {}
    return message.get("role") != "tool" or first.get("type") in ("text", "image", "image_url")
