"""Opens an image, however it was saved, as upright 8-bit RGB."""

import base64
import io
import os
import re
from pathlib import Path
from typing import BinaryIO

import numpy as np
from PIL import Image, ImageFilter, ImageOps, UnidentifiedImageError

ImageInput = str | os.PathLike[str] | bytes | Image.Image

_BACKGROUNDS = (255, 0, 128, 192, 64)  # for transparent images, in order of preference
_CONTRAST = 32  # ink within so many grey levels of the background counts as hidden
_SPECKS = 4  # so many stray pixels may be hidden


def open_image(source: ImageInput) -> Image.Image:
    """An RGB image from a path, a file's bytes, a base64 `data:` URI or a PIL image, rotated as its EXIF says."""
    if isinstance(source, str) and re.match(r"[a-z][a-z0-9+]+://", source, re.IGNORECASE):
        raise ValueError(f"{source} is a URL, and images are not downloaded. Save it, then give its path or its bytes.")
    if not isinstance(source, str | os.PathLike | bytes | Image.Image):
        raise ValueError(f"An image must be a path, bytes or a PIL image, not {type(source).__name__}.")
    try:
        if isinstance(source, Image.Image):
            return _upright_rgb(source)
        with _file(source) as file, Image.open(file) as image:
            return _upright_rgb(image)
    except FileNotFoundError:
        raise FileNotFoundError(f"There is no image file {_name(source)}.") from None
    except UnidentifiedImageError:
        raise ValueError(f"{_name(source)} is not an image that pillow reads. Save it as PNG or JPEG.") from None
    except Exception as error:  # on damaged pixels or EXIF, pillow raises anything from struct.error to TypeError
        raise ValueError(f"Cannot read {_name(source)}: {error}. Replace the image, or leave it out.") from error


def _file(source: str | os.PathLike[str] | bytes) -> BinaryIO:
    """Given a path, pillow maps the file, and so scrambles a grey or RGBA TIFF that EXIF rotates."""
    if isinstance(source, str) and source.startswith("data:"):
        source = base64.b64decode(source.partition(",")[2])
    return io.BytesIO(source) if isinstance(source, bytes) else Path(source).expanduser().open("rb")


def _name(source: ImageInput) -> str:
    if isinstance(source, Image.Image):
        return getattr(source, "filename", "") or "a PIL image"
    if isinstance(source, bytes):
        return f"a string of {len(source):,} bytes"
    name = os.fspath(source)
    return name if len(name) < 300 else name[:40] + "..."


def _upright_rgb(image: Image.Image) -> Image.Image:
    if not image.width or not image.height:
        raise ValueError("it has no pixels")
    image = ImageOps.exif_transpose(image)  # a copy, with its pixels read
    if image.mode.startswith(("I", "F")):
        return _to_8_bits(image).convert("RGB")
    if not image.has_transparency_data:
        return image.convert("RGB")
    image = image.convert("RGBA")
    if not image.getbbox():  # nothing is opaque, so the alpha channel is unused
        return image.convert("RGB")
    grey = _background(image)
    return Image.alpha_composite(Image.new("RGBA", image.size, (grey, grey, grey)), image).convert("RGB")


def _background(image: Image.Image) -> int:
    """The grey level that hides the least of what is drawn: white if it can be, then black.

    An outline is hidden where nothing visible lies within two pixels of it, so a pale fringe does not count.
    """
    alpha, levels = image.getchannel("A"), np.asarray(image.convert("L"), np.int16)
    outline = np.asarray(alpha.filter(ImageFilter.FIND_EDGES)) > 0
    specks = min(_SPECKS, int(outline.sum()) // 10)
    hidden: dict[int, int] = {}
    for grey in _BACKGROUNDS:
        visible = Image.fromarray((np.asarray(alpha) > 0) & (np.abs(levels - grey) >= _CONTRAST))
        near_visible = np.asarray(visible.convert("L").filter(ImageFilter.BoxBlur(2))) > 0
        hidden[grey] = int((outline & ~near_visible).sum())
        if hidden[grey] <= specks:
            return grey
    return min(hidden, key=hidden.__getitem__)


def _to_8_bits(image: Image.Image) -> Image.Image:
    """pillow's own conversion clips at 255, which turns a 16-bit image white."""
    values = np.asarray(image)
    if image.mode == "F" or values.min() < 0 or values.max() > 65535:
        raise ValueError("its pixels are floats or 32-bit integers, whose range is unknown; save it with 8 or 16 bits")
    sixteen_bits = image.mode.startswith("I;16") or values.max() > 255
    return Image.fromarray((values >> 8 if sixteen_bits else values).astype(np.uint8))
