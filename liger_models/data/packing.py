"""Packs whole documents into rows, and rows into micro-batches of like size."""

from bisect import bisect_left, insort
from collections.abc import Sequence
from heapq import heapreplace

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


def balance(lengths: Sequence[int], count: int) -> list[list[int]]:
    """`count` lists of indices whose `lengths` have like sums: longest first, each into the shortest list so far."""
    loads, lists = [(0, number) for number in range(count)], [list[int]() for _ in range(count)]
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        load, number = loads[0]
        heapreplace(loads, (load + lengths[index], number))
        lists[number].append(index)
    return [sorted(indices) for indices in lists]


def largest_balanced(lengths: np.ndarray, count: int) -> int:
    """A bound on the sums that `balance` gives for any row of `lengths` [steps, items], without running it.

    An item that is not alone is none of the `count` longest, and joined a list that was no longer than the mean.
    """
    ordered = -np.sort(-lengths)
    joined = ordered[:, count : count + 1].sum(1)
    by_mean = np.maximum(ordered[:, 0], (ordered.sum(1) - joined) // count + joined)
    by_number = ordered[:, : -(-lengths.shape[1] // count)].sum(1)  # nor than one with fewer items than the mean
    return int(np.minimum(by_mean, by_number).max(initial=0))
