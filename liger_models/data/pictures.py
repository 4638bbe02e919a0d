"""Finds a row's images, and decodes each once, to learn its size and that it is whole."""

import base64
import io
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image

from liger_models.images.tiles import open_image

_BASE64 = re.compile(r"(/9j/|iVBORw0KGg|R0lGOD|UklGR)[A-Za-z0-9+/\s]{40,}=*\s*")  # JPEG, PNG, GIF, WebP


class Picture(NamedTuple):
    source: Path | bytes  # an image file, or its contents
    width: int  # as it is shown, after EXIF's turn
    height: int


def find_picture(value: Any, folder: Path) -> Picture:
    """`value` is a path (relative to `folder`), a data URL, bytes, a PIL image, or a dict that holds one of them."""
    return read_picture(locate(value, folder))


def read_picture(source: Path | bytes) -> Picture:
    try:
        return Picture(source, *open_image(source).size)
    except ValueError as error:
        name = source if isinstance(source, Path) else "that the row holds"
        raise ValueError(f"cannot read the image {name}: {error.__cause__ or error}") from error


def locate(value: Any, folder: Path) -> Path | bytes:
    """An image's file, or its contents."""
    if isinstance(value, Mapping):  # as `datasets` and OpenAI's API store them
        value = value.get("bytes") or value.get("path") or value.get("url")
    if isinstance(value, bytes):
        return value
    if isinstance(value, Image.Image):
        buffer = io.BytesIO()
        open_image(value).save(buffer, "PNG", compress_level=1)
        return buffer.getvalue()
    if not isinstance(value, str | os.PathLike):
        raise ValueError(f"an image should be a path, a data URL, bytes or a PIL image, but is {value!r:.60}.")
    name = os.fspath(value)
    if name.startswith("data:"):
        return base64.b64decode(name.partition(",")[2])
    if _BASE64.fullmatch(name):
        return base64.b64decode(name)
    if name.startswith(("http://", "https://")):
        raise ValueError(f"images are not downloaded. Save {name} to a file, and give its path.")
    path = Path(name.removeprefix("file://").replace("\\", "/")).expanduser()
    for candidate in (folder / path, path):
        if candidate.is_file():
            return candidate.absolute()
    raise ValueError(f"there is no image {(folder / path).absolute()}. Paths start at the data file's folder.")
