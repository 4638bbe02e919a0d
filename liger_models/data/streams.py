"""Reads rows a buffer at a time, without end, from a place that a checkpoint can keep."""

import copy
import heapq
import zlib
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from itertools import count, takewhile
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from liger_models.data.mixture import Member, Mixture
from liger_models.data.report import Report
from liger_models.data.sources import Part, Row, Selection, find_parts, kept_columns, name_of, selected

_ROW_BYTES = 1 << 14  # a buffer of rows that are larger on average, as with images, holds fewer


class Cursor(NamedTuple):
    """How far one data set has been read."""

    epoch: int = 0
    part: int = 0  # in that epoch's order of its files or shards
    row: int = 0  # in that part
    taken: int = 0  # the rows that it has given to the mixture


Place = tuple[Cursor, ...]  # one for each member of a mixture; none at the start


class Reader:
    """Members of a mixture take turns. With fractions each repeats as it ends, and without them all end an epoch."""

    def __init__(self, source: Selection, split: str, *, shuffle: bool, seed: int, for_rewards: bool) -> None:
        self.source, self.shuffle, self.seed, self.for_rewards = source, shuffle, seed % 2**64, for_rewards
        mixture = source.source if isinstance(source.source, Mixture) else Mixture([Member(name_of(source))])
        self.members, self.mixture_seed = mixture.members, mixture.seed
        self.by_fractions, self.mixes = any(member.fraction for member in self.members), shuffle or mixture.shuffle
        self.split, self.report = split, Report()
        self._place: Place | None = None  # where `_rows` are

    @cached_property
    def parts(self) -> list[list[Part]]:
        return find_parts(self.source, self.split, self.report)

    def read(self, place: Place, size: int) -> tuple[list[tuple[Row, int]], Place, Report]:
        """Up to `size` rows of one epoch, as from `take`; the place after them; and what was noted in reading."""
        place = place if len(place) == len(self.members) else (Cursor(),) * len(self.members)
        if place != self._place:
            used = [n for n, member in enumerate(self.members) if 0 not in (member.fraction, member.weight)]
            if not used:
                raise ValueError("Every data set of the mixture has a weight of 0.")
            self._rows = heapq.merge(*(self._member_rows(n, place[n]) for n in used), key=self._turn)
            self._next = next(self._rows)
        cursors, epoch = list(place), self._next[1].epoch

        def rows() -> Iterator[Row]:
            for _ in takewhile(lambda _: self.by_fractions or self._next[1].epoch == epoch, count()):
                (member, cursor, row), self._next = self._next, next(self._rows)
                cursors[member] = cursor
                yield selected(self.source, row, self.for_rewards)

        self._place = None  # in case of an error
        taken = take(rows(), size, size * _ROW_BYTES)
        self._place, noted = tuple(cursors), copy.copy(self.report)
        vars(self.report).update(vars(Report()))  # the open files go on noting in this object
        return taken, self._place, noted

    def _turn(self, item: tuple[int, Cursor, Row]) -> tuple[float, ...]:
        member, cursor, _ = item
        if fraction := self.members[member].fraction:
            return ((cursor.taken - 0.5) / fraction,)
        return cursor.epoch, cursor.taken * self.mixes

    def _member_rows(self, number: int, cursor: Cursor) -> Iterator[tuple[int, Cursor, Row]]:
        member, parts, (first, done, skip, taken) = self.members[number], self.parts[number], cursor
        for epoch in count(first):
            order = np.random.default_rng([self.seed, epoch]).permutation(len(parts)).tolist()
            had_rows = bool(done or skip)  # as a resumed epoch has
            for place, index in list(enumerate(order if self.shuffle else sorted(order)))[done:]:
                for line, row in enumerate(parts[index].rows(self.report, skip), skip + 1):
                    if member.weight is None or self._draw(index, line) < member.weight:
                        had_rows, taken = True, taken + 1
                        yield number, Cursor(epoch, place, line, taken), kept_columns(member, row)
                skip = 0
            if not had_rows:
                raise ValueError(f"There are no rows in {member.name}.")
            done, taken = 0, taken if self.by_fractions else 0

    def _draw(self, part: int, row: int) -> float:
        """The same in every epoch, so that `weight` always keeps the same rows."""
        return zlib.crc32(f"{self.mixture_seed}:{part}:{row}".encode()) / 2**32


def take(rows: Iterator[Row], most: int, most_bytes: int) -> list[tuple[Row, int]]:
    """The next rows, each with its rough size."""
    taken = []
    for row in rows:
        taken.append((row, size := _size(row.value)))
        if (most_bytes := most_bytes - size) <= 0 or len(taken) == most:
            break
    return taken


def divide(rows: Sequence[tuple[Row, int]], count: int) -> list[list[Row]]:
    """That many runs of rows, of like size."""
    ends = np.cumsum([0, *(size for _, size in rows)])
    shares = [list[Row]() for _ in range(count)]
    for (row, size), start in zip(rows, ends.tolist(), strict=False):
        shares[(start + size // 2) * count // (int(ends[-1]) + 1)].append(row)
    return shares


def _size(value: Any, depth: int = 8) -> int:
    if isinstance(value, str | bytes):
        return len(value)
    if isinstance(value, Mapping | list | tuple) and value and depth:
        if not isinstance(value, Mapping) and isinstance(value[0], int):  # tokens, which are many
            return 4 * len(value)
        return sum(_size(item, depth - 1) for item in (value.values() if isinstance(value, Mapping) else value))
    return 3 * value.width * value.height if isinstance(value, Image.Image) else getattr(value, "nbytes", 4)
