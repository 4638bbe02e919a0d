"""Chooses the rows of a mixture of data sets, and holds out its test split.

Rows are drawn as `datasets` draws them, from NumPy's generator, so a seed gives the rows that it gives there.
"""

import math
import pickle
from array import array
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np

from liger_models.data import blocks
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
    _spool: tuple[memoryview, np.ndarray, Report] | None = field(default=None, init=False, repr=False)

    def rows(
        self, split: str, read: Callable[[int, Report], Iterator[Item]], sizes: Sequence[int | None], report: Report
    ) -> Iterator[Item]:
        """`read` gives a member's rows by its number, and is called once for all splits. Some `sizes` are known."""
        if split != "train" and not (split == "test" and self.test_size):
            raise ValueError(f"The mixture has no split {split!r}. Its `test_split_size` makes a test split.")
        if self.shuffle or self.test_size or any(m.fraction or m.weight is not None for m in self.members):
            pickles, offsets, noted = self._spool = self._spool or self._spooled(read, sizes)
            report.add(noted)
            order = self._order(split)
            counts = np.diff(np.searchsorted(np.sort(order), np.cumsum([0, *self._sizes]))).tolist()
            yield from (pickle.loads(pickles[offset:]) for offset in offsets[order])  # what this process wrote
        else:
            self._sizes = counts = [0] * len(self.members)
            for number in range(len(self.members)):
                for item in read(number, report):
                    counts[number] += 1
                    yield item
            self._require_rows()
        for member, count, size in zip(self.members, counts, self._sizes, strict=True):
            report.members.append(f"{count:,} of the {size:,} rows of {member.name}")

    def _spooled(
        self, read: Callable[[int, Report], Iterator[Item]], sizes: Sequence[int | None]
    ) -> tuple[memoryview, np.ndarray, Report]:
        """The rows in a file without a name, and where each starts. Of a member of known size, only those kept."""
        noted = Report()
        with blocks.new_file() as file:

            def spool(number: int, wanted: np.ndarray | None = None) -> np.ndarray:
                offsets = array("q")
                for row, item in enumerate(read(number, noted)):
                    offsets.append(file.tell())
                    blocks.write(file, pickle.dumps(item) if wanted is None or wanted[row] else b"")
                return np.array(offsets)

            found = {number: spool(number) for number, size in enumerate(sizes) if size is None}
            self._sizes = [len(found[number]) if size is None else size for number, size in enumerate(sizes)]
            self._require_rows()
            for number, (size, kept) in enumerate(zip(self._sizes, self._kept(), strict=True)):
                if number not in found:
                    found[number] = spool(number, np.isin(np.arange(size), kept))
            return blocks.mapped(file, np.uint8).data, np.concatenate([found[n] for n in sorted(found)]), noted

    def _require_rows(self) -> None:
        for member, size in zip(self.members, self._sizes, strict=True):
            if not size:
                raise ValueError(f"There are no rows in {member.name}.")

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
