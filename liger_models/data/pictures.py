"""Finds a row's images and their sizes. Their pixels wait until a batch is built."""

import base64
import io
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from PIL import ExifTags, Image, TiffImagePlugin

from liger_models.images import open_image

_BASE64 = re.compile(r"(/9j/|iVBORw0KGg|R0lGOD|UklGR)[A-Za-z0-9+/\s]{40,}=*\s*")  # JPEG, PNG, GIF, WebP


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
            width, height = _stored_size(image)[:: -1 if is_on_its_side else 1]
            # Later its row is not known, so an embedded image is decoded now, unless it ends as a whole JPEG does.
            if isinstance(source, bytes) and not source.endswith(b"\xff\xd9"):
                image.load()
    except Exception as error:  # on a damaged header or EXIF, pillow raises anything from struct.error to TypeError
        name = source if isinstance(source, Path) else "that the row holds"
        raise ValueError(f"cannot read the image {name}: {error}") from error
    return Picture(source, width, height)


def _stored_size(image: Image.Image) -> tuple[int, int]:
    """Before EXIF's turn. Some versions of pillow have turned a TIFF's `size` already, and others have not."""
    if isinstance(image, TiffImagePlugin.TiffImageFile):
        return image.tag_v2[ExifTags.Base.ImageWidth], image.tag_v2[ExifTags.Base.ImageLength]
    return image.size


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
    if _BASE64.fullmatch(name):
        return base64.b64decode(name)
    if name.startswith(("http://", "https://")):
        raise ValueError(f"images are not downloaded. Save {name} to a file, and give its path.")
    path = Path(name.removeprefix("file://").replace("\\", "/")).expanduser()
    for candidate in (folder / path, path):
        if candidate.is_file():
            return candidate.absolute()
    raise ValueError(f"there is no image {(folder / path).absolute()}. Paths start at the data file's folder.")
