"""Tokenized documents as four flat arrays, in memory or mapped from files. Blocks join by laying them end to end."""

import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

_DTYPES = np.uint32, np.int64, np.uint8, np.int64


class Block(NamedTuple):
    tokens: np.ndarray
    counts: np.ndarray  # three for each document: its tokens, its labels and its images
    images: np.ndarray  # a path or a file's contents for each
    image_sizes: np.ndarray  # in bytes

    def slices(self, length: int) -> Iterator["Block"]:
        """Pieces that join into this block again. They may end inside a document."""
        for start in range(0, max(map(len, self)), length):
            yield Block(*(np.array(values[start : start + length]) for values in self))


def in_memory(blocks: Iterable[Block]) -> Block:
    empty = (np.empty(0, dtype) for dtype in _DTYPES)
    return Block(*map(np.concatenate, zip(empty, *blocks, strict=True)))


def on_disk(blocks: Iterable[Block], folder: Path | None = None) -> Block:
    """Without a `folder`, the files have no names, so they vanish with the process, however it ends."""
    with ExitStack() as stack:
        files = [stack.enter_context(new_file(folder and folder / name)) for name in Block._fields]
        for block in blocks:
            for file, values in zip(files, block, strict=True):
                write(file, values.tobytes(), folder)
        for file in files if folder else ():  # or a crash could leave zeros that are later taken for tokens
            with _naming_the_disk(folder):
                os.fsync(file.fileno())
        return Block(*map(mapped, files, _DTYPES))


def load(folder: Path) -> Block:
    with ExitStack() as stack:
        return Block(*map(mapped, (stack.enter_context((folder / n).open("rb")) for n in Block._fields), _DTYPES))


@contextmanager
def new_file(path: Path | None = None) -> Iterator[IO[bytes]]:
    """Unbuffered, so that a full disk shows in `write`."""
    with path.open("w+b", buffering=0) if path else tempfile.TemporaryFile(buffering=0) as file:
        yield file


def write(file: IO[bytes], data: bytes, folder: Path | None = None) -> None:
    with _naming_the_disk(folder):
        while data:
            data = data[file.write(data) :]


@contextmanager
def _naming_the_disk(folder: Path | None) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        place = folder.parent if folder else Path(tempfile.gettempdir())
        variable = "TMPDIR" if place == Path(tempfile.gettempdir()) else "LIGER_MODELS_CACHE"
        advice = f"Make room there, or set {variable} to a larger disk."
        raise OSError(f"Cannot store the data in {place}: {error}. {advice}") from error


def mapped(file: IO[bytes], dtype: type) -> np.ndarray:
    """The map outlives the handle."""
    return np.memmap(file, dtype=dtype, mode="r") if file.seek(0, os.SEEK_END) else np.empty(0, dtype)
