"""Finds a row's images, and decodes each once, to learn its size and that it is whole."""

import base64
import io
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image

from liger_models.data.formats import image_column
from liger_models.data.messages import as_images, plain_keys
from liger_models.images.files import open_image

MEDIA_COLUMN = re.compile(r"(image|img|file|photo|video|audio)(_?(path|file|file_?name|url))?s?")
_IMAGE_NAME = re.compile(r"data:image/|(?!https?://).*\.(jpe?g|png|webp|gif|bmp|tiff?|avif|heic)$", re.IGNORECASE)
_BASE64 = re.compile(r"(/9j/|iVBORw0KGg|R0lGOD|UklGR)[A-Za-z0-9+/\s]{40,}=*\s*")  # JPEG, PNG, GIF, WebP


class ImageFile(NamedTuple):
    source: Path | bytes  # an image file, or its contents
    width: int  # as it is shown, after its EXIF rotation
    height: int


def fallback_image_column(row: Mapping[str, Any]) -> str | None:
    """In a row without `images` or `image`, the one column such as `image_path` that holds local images."""
    names = [name for name in row if MEDIA_COLUMN.fullmatch(name) or name in ("file_name", "filename")]
    found = [name for name in names if (images := as_images(row[name])) and all(map(_is_local_image, images))]
    found = [name for name in found if not name.startswith(("video", "audio"))]
    return found[0] if len(found) == 1 and not image_column(row) else None


def fallback_images(value: Any) -> list[Any]:
    row = plain_keys(value) if isinstance(value, Mapping) else {}
    return as_images(row[column]) if (column := fallback_image_column(row)) else []


def _is_local_image(value: Any) -> bool:
    return isinstance(value := _unwrap(value), bytes | Image.Image) or bool(_IMAGE_NAME.match(str(value)))


def _unwrap(value: Any) -> Any:
    """`datasets` and OpenAI's API keep an image in an object."""
    return value.get("bytes") or value.get("path") or value.get("url") if isinstance(value, Mapping) else value


def find_image(value: Any, folder: Path) -> ImageFile:
    """`value` is a path (relative to `folder`), a data URL, bytes, a PIL image, or a dict that holds one of them."""
    return measure_image(locate(value, folder))


def measure_image(source: Path | bytes) -> ImageFile:
    try:
        return ImageFile(source, *open_image(source).size)
    except ValueError as error:
        name = source if isinstance(source, Path) else "that the row holds"
        raise ValueError(f"cannot read the image {name}: {error.__cause__ or error}") from error


def locate(value: Any, folder: Path, tried: set[str] | None = None) -> Path | bytes:
    """An image's file, or its contents. The paths that it looks at are added to `tried`."""
    if isinstance(value := _unwrap(value), bytes):
        return value
    if isinstance(value, Image.Image):
        buffer = io.BytesIO()
        open_image(value).save(buffer, "PNG", compress_level=1)
        return buffer.getvalue()
    if not isinstance(value, str | os.PathLike):
        raise ValueError(f"an image should be a path, a data URL, bytes or a PIL image, but is {value!r:.60}.")
    name = os.fspath(value)
    if name.startswith("data:") or _BASE64.fullmatch(name):
        return base64.b64decode(name.rpartition(",")[2])
    if name.startswith(("http://", "https://")):
        raise ValueError(f"images are not downloaded. Save {name} to a file, and give its path.")
    path = Path(name.removeprefix("file://").replace("\\", "/")).expanduser()
    for candidate in (folder / path, path):
        if tried is not None:
            tried.add(str(candidate))
        if candidate.is_file():
            return candidate.absolute()
    raise ValueError(f"there is no image {(folder / path).absolute()}. Paths start at the data file's folder.")
