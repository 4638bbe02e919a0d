"""Two small data sets that need no download, for a first run and for tests."""

import random
from typing import Any

from PIL import Image, ImageDraw

_COLOURS = {
    "red": (220, 30, 30),
    "green": (30, 170, 60),
    "blue": (30, 70, 220),
    "yellow": (240, 210, 20),
    "purple": (150, 40, 190),
    "black": (10, 10, 10),
}
_SHAPES = ("circle", "square", "triangle", "cross")


def manual() -> list[dict[str, Any]]:
    """Python's language reference, which comes with Python, as `text` rows: about 400,000 characters."""
    from pydoc_data.topics import topics

    return [{"text": text} for text in dict.fromkeys(topics.values())]


def drawings(count: int = 512, size: int = 64, seed: int = 0) -> list[dict[str, Any]]:
    """`messages` rows that show one coloured shape on `size` × `size` pixels, and answer like "A red circle."."""
    generator = random.Random(seed)
    rows = []
    for _ in range(count):
        colour, shape = generator.choice(list(_COLOURS)), generator.choice(_SHAPES)
        question = [{"type": "image"}, {"type": "text", "text": "What is this?"}]
        messages = [{"role": "user", "content": question}, {"role": "assistant", "content": f"A {colour} {shape}."}]
        rows.append({"messages": messages, "images": [_draw(shape, _COLOURS[colour], size, generator)]})
    return rows


def _draw(shape: str, colour: tuple[int, int, int], size: int, generator: random.Random) -> Image.Image:
    """Large and near the middle, so that a tiny model can tell the shapes apart."""
    image = Image.new("RGB", (size, size), "white")
    pen = ImageDraw.Draw(image)
    radius = size * generator.uniform(0.34, 0.42)
    x, y = (size * generator.uniform(0.45, 0.55) for _ in range(2))
    left, top, right, bottom = x - radius, y - radius, x + radius, y + radius
    if shape == "circle":
        pen.ellipse((left, top, right, bottom), fill=colour)
    elif shape == "square":
        pen.rectangle((left, top, right, bottom), fill=colour)
    elif shape == "triangle":
        pen.polygon([(x, top), (right, bottom), (left, bottom)], fill=colour)
    else:
        pen.rectangle((left, y - radius / 4, right, y + radius / 4), fill=colour)
        pen.rectangle((x - radius / 4, top, x + radius / 4, bottom), fill=colour)
    return image
