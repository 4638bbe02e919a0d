"""Packs whole documents into rows."""

from bisect import bisect_left, insort

import numpy as np


def pack(lengths: np.ndarray, capacity: int) -> np.ndarray:
    """The row of each document, by best fit: longest first, each into the fullest row that has room for it.

    A document above `capacity` gets a row of its own. Rows are looked up by their free space, of which there are at
    most `capacity` values, so time is near linear.
    """
    row_of = np.empty(len(lengths), dtype=np.int64)
    rows_with_space: dict[int, list[int]] = {}
    spaces: list[int] = []  # its keys, sorted
    count = 0
    for document in np.argsort(-lengths, kind="stable"):
        length = int(lengths[document])
        fit = bisect_left(spaces, length)
        if fit == len(spaces):
            row, space = count, capacity
            count += 1
        else:
            space = spaces[fit]
            row = rows_with_space[space].pop()
            if not rows_with_space[space]:
                del rows_with_space[space], spaces[fit]
        row_of[document] = row
        if (space := space - length) > 0:
            if space not in rows_with_space:
                insort(spaces, space)
            rows_with_space.setdefault(space, []).append(row)
    return row_of
