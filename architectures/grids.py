"""Images as grids of any size, laid end to end: where each cell lies, and M-RoPE's positions around them.

Sizes are tensors and are never read, so nothing here waits for the device.
"""

from typing import NamedTuple, Self

import torch
from torch import Tensor

from liger_models.architectures.layout import Layout


class Cells(NamedTuple):
    """Each is [cells]."""

    image: Tensor
    place: Tensor  # within its image, row by row
    row: Tensor
    column: Tensor

    @classmethod
    def locate(cls, cells: Tensor, sizes: Tensor) -> Self:
        """`cells` are counted through all the images, whose rows and columns are `sizes` [images, 2]."""
        counts = sizes.prod(1)
        ends = counts.cumsum(0)
        image = torch.searchsorted(ends, cells, right=True).clamp(max=len(sizes) - 1)
        place, columns = cells - (ends - counts)[image], sizes[image, 1].clamp(min=1)
        return cls(image, place, place // columns, place % columns)


def mrope_positions(layout: Layout, is_image: Tensor, sizes: Tensor) -> tuple[Tensor, Tensor]:
    """[3, tokens]: each token's time, row and column. And [tokens]: how far the position after it lags its count.

    All three start at the image's first position, and the text goes on after the longer of its sides.
    """
    tokens, seen, counts = len(is_image), is_image.cumsum(0), sizes.prod(1)
    last, saved = torch.searchsorted(seen, counts.cumsum(0)).clamp(max=tokens - 1), counts - sizes.amax(1)
    if layout.tree is None:
        document = layout.begins.cumsum(0)
        stops = torch.searchsorted(document, document[last], right=True)
    else:  # an image in a shared prefix holds back every branch
        stops = layout.tree.ends[last]
    steps = seen.new_zeros(tokens + 1).index_add(0, last, saved)
    lags = steps.index_add(0, stops, -saved).cumsum(0)[:-1]
    cells = Cells.locate(seen - 1, sizes)
    offsets = torch.stack([torch.zeros_like(seen), cells.row, cells.column]) - cells.place
    return layout.positions - (lags - steps[:-1]) + offsets * is_image, lags
