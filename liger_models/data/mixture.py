"""Chooses the rows of a mixture of data sets, and holds out its test split.

Rows are drawn as `datasets` draws them, from NumPy's generator, so a seed gives the rows that it gives there.
"""

import math
import pickle
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, TypeVar

import numpy as np

from liger_models.data.corpus import write_temporary
from liger_models.data.report import Report

Item = TypeVar("Item")


@dataclass(frozen=True)
class Member:
    source: Any  # a file, a pattern, a folder, a Hub data set, or rows that can be read more than once
    config: str | None = None
    split: str = "train"
    columns: Sequence[str] = ()  # those to keep; by default, all
    weight: float | None = None  # the part of this data set to keep, drawn at random
    fraction: float | None = None  # its share of the mixture, from its first rows
    files: Mapping[str, Any] = field(default_factory=dict)  # `data_dir` and `data_files`, for `load_dataset`

    @property
    def data_files(self) -> list[str]:
        return [file for listed in self.files.get("data_files", {}).values() for file in listed]

    @property
    def name(self) -> str:
        """For the report."""
        split = self.split if self.split != "train" else None
        details = ", ".join(filter(None, [self.config, self.files.get("data_dir"), *self.data_files, split]))
        name = self.source if isinstance(self.source, str) else "the data"
        return f"{name} ({details})" if details else name


@dataclass
class Mixture:
    """A source with a `train` split, and with `test_size` rows, or that fraction of them, in a `test` split."""

    members: Sequence[Member]
    seed: int = 0
    shuffle: bool = False  # else the members follow each other
    test_size: float | None = None
    _sizes: list[int] = field(default_factory=list, init=False, repr=False)

    def rows(self, split: str, read: Callable[[Member, Report], Iterator[Item]], report: Report) -> Iterator[Item]:
        if split != "train" and not (split == "test" and self.test_size):
            raise ValueError(f"The mixture has no split {split!r}. Its `test_split_size` makes a test split.")
        self._sizes = self._sizes or [sum(1 for _ in read(member, Report())) for member in self.members]
        for member, size in zip(self.members, self._sizes, strict=True):
            if not size:
                raise ValueError(f"There are no rows in {member.name}.")
        order = self._order(split)
        counts = np.diff(np.searchsorted(np.sort(order), np.cumsum([0, *self._sizes])))
        for member, count, size in zip(self.members, counts, self._sizes, strict=True):
            report.members.append(f"{count:,} of the {size:,} rows of {member.name}")
        yield from _reordered(chain.from_iterable(read(member, report) for member in self.members), order)

    def _order(self, split: str) -> np.ndarray:
        """The split's rows, by their place among those of all members."""
        starts = np.cumsum([0, *self._sizes[:-1]])
        order = np.concatenate([start + kept for start, kept in zip(starts, self._kept(), strict=True)])
        if self.shuffle:
            order = order[self._permutation(len(order))]
        if not self.test_size:
            return order
        held_out = math.ceil(self.test_size * len(order)) if self.test_size < 1 else int(self.test_size)
        if held_out >= len(order):
            raise ValueError(
                f"`test_split_size` holds out {held_out:,} of {len(order):,} rows. Leave some to train on."
            )
        test, train = np.split(order[self._permutation(len(order))], [held_out])
        return test if split == "test" else train

    def _kept(self) -> list[np.ndarray]:
        fractions = [member.fraction or 0 for member in self.members]
        if not any(fractions):
            weights = zip((member.weight for member in self.members), self._sizes, strict=True)
            return [np.arange(n) if w is None else self._permutation(n)[: int(n * w)] for w, n in weights]
        shares = [fraction / sum(fractions) for fraction in fractions]
        largest = min(size / share for size, share in zip(self._sizes, shares, strict=True) if share)  # none repeats
        return [np.arange(round(share * largest)) for share in shares]

    def _permutation(self, size: int) -> np.ndarray:
        return np.random.default_rng(self.seed).permutation(size)


def _reordered(items: Iterable[Item], order: np.ndarray) -> Iterator[Item]:
    """The items at the places in `order`. Unless it ascends, they wait in a temporary file, so that any size fits."""
    places = np.sort(order)
    wanted = np.zeros(places[-1] + 1 if len(places) else 0, dtype=bool)
    wanted[places] = True
    chosen = (item for is_wanted, item in zip(wanted, items, strict=False) if is_wanted)
    if np.array_equal(places, order):
        yield from chosen
        return
    with tempfile.TemporaryFile() as file:
        offsets = np.zeros(len(places), dtype=np.int64)
        for number, item in enumerate(chosen):
            offsets[number] = file.tell()
            write_temporary(file, pickle.dumps(item))
        for offset in offsets[np.searchsorted(places, order)]:
            file.seek(offset)
            yield pickle.load(file)  # only what this process wrote, to a file without a name
