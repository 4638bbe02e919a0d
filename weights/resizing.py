"""An embedding or a head with another number of rows than is stored, or with rows that start afresh."""

from collections.abc import Mapping
from functools import cache

import torch
from torch import Tensor

from liger_models.weights.reading import CPU, Stored

NewRows = Mapping[int, int | None]  # a row -> the stored row that it starts as, or None for the mean of them all

_ROWS_AT_ONCE = 4096


def resized(table: Stored, size: int, new_rows: NewRows) -> Stored:
    """`table` with `size` rows. Those beyond its own must be among `new_rows`.

    A token whose head row is the mean gets the mean logit, so the other tokens' probabilities barely move.
    """
    if size == table.shape[0] and not new_rows:
        return table

    @cache
    def mean() -> Tensor:  # summed in float64, so that the number of threads does not show in the result
        starts = range(0, table.shape[0], _ROWS_AT_ONCE)
        sums = [table.read(CPU, torch.float64, start, start + _ROWS_AT_ONCE).sum(0) for start in starts]
        return (torch.stack(sums).sum(0) / table.shape[0]).float()

    def copy_to(out: Tensor, start: int) -> None:
        if start < table.shape[0]:
            table.copy_to(out[: table.shape[0] - start], start)
        for row, like in new_rows.items():
            if start <= row < start + len(out):
                out[row - start].copy_(mean() if like is None else table.read(CPU, torch.float64, like, like + 1)[0])

    return Stored(table.key, (size, *table.shape[1:]), table.dtype, copy_to)
