"""Opens an image, however it was saved, as upright 8-bit RGB."""

import base64
import io
import os
import re
import warnings
from pathlib import Path
from typing import BinaryIO

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

ImageInput = str | os.PathLike[str] | bytes | Image.Image


def open_image(source: ImageInput) -> Image.Image:
    """An RGB image from a path, a file's bytes, a base64 `data:` URI or a PIL image, turned as its EXIF says."""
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
    """Given a path, pillow maps the file, and so scrambles a grey or RGBA TIFF that EXIF turns."""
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
    colours = image.convert("RGB")
    # transformers drops transparency, and so do we, unless that leaves one flat colour: ink on a clear ground.
    if (only := colours.getcolors(1)) and not image.getcolors(1):
        ground = "black" if min(only[0][1]) > 127 else "white"  # type: ignore[arg-type]
        return Image.alpha_composite(Image.new("RGBA", image.size, ground), image).convert("RGB")
    if _ink_matches_ground(np.asarray(image)):
        warnings.warn(
            "Part of a transparent image is lost: as in transformers, transparency is dropped, and the colour beneath "
            "it is that of some of the drawing. Save such images on an opaque background.",
            stacklevel=1,  # so that a data set of them gives one warning
        )
    return colours


def _ink_matches_ground(rgba: np.ndarray) -> bool:
    """Whether the clear pixels hide one colour, which over a twentieth of the visible ones have too."""
    clear = rgba[..., 3] == 0
    if not clear.any():
        return False
    colours = rgba.view("<u4")[..., 0] & 0xFFFFFF  # one number a pixel is far quicker to compare than three
    ground, ink = colours[clear], colours[~clear]
    return bool((ground == ground[0]).all() and 20 * np.count_nonzero(ink == ground[0]) > len(ink))


def _to_8_bits(image: Image.Image) -> Image.Image:
    """pillow's own conversion clips at 255, which turns a 16-bit picture white."""
    values = np.asarray(image)
    if image.mode == "F" or values.min() < 0 or values.max() > 65535:
        raise ValueError("its pixels are floats or 32-bit integers, whose range is unknown; save it with 8 or 16 bits")
    sixteen_bits = image.mode.startswith("I;16") or values.max() > 255
    return Image.fromarray((values >> 8 if sixteen_bits else values).astype(np.uint8))
