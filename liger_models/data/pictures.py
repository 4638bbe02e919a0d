"""Finds a row's images without decoding them: that waits until a batch is built."""

import base64
import io
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from PIL import ExifTags, Image

from liger_models.images import open_image


class Picture(NamedTuple):
    source: Path | bytes  # an image file, or its contents
    width: int  # as it is shown, after EXIF's turn
    height: int


def find_picture(value: Any, folder: Path) -> Picture:
    """`value` is a path (relative to `folder`), a data URL, bytes, a PIL image, or a dict that holds one of them."""
    source = _source(value, folder)
    try:
        with Image.open(source if isinstance(source, Path) else io.BytesIO(source)) as image:
            is_on_its_side = image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
            width, height = image.size[::-1] if is_on_its_side else image.size
    except Exception as error:  # on a damaged header or EXIF, pillow raises anything from struct.error to TypeError
        name = source if isinstance(source, Path) else "that the row holds"
        raise ValueError(f"cannot read the image {name}: {error}") from error
    return Picture(source, width, height)


def _source(value: Any, folder: Path) -> Path | bytes:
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
    if name.startswith(("http://", "https://")):
        raise ValueError(f"images are not downloaded. Save {name} to a file, and give its path.")
    path = Path(name.removeprefix("file://").replace("\\", "/")).expanduser()
    for candidate in (folder / path, path):
        if candidate.is_file():
            return candidate.absolute()
    raise ValueError(f"there is no image {(folder / path).absolute()}. Paths start at the data file's folder.")
