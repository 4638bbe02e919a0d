"""Works through stored tensors a few rows at a time, on all cores."""

import math
import os
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple, TypeVar

import torch
from tqdm.auto import tqdm

from liger_models.export.rounding import FP8_BLOCK
from liger_models.weights.reading import CPU, Stored

T = TypeVar("T")
ELEMENTS = 2**19  # of a piece, so that its temporaries stay in the cache; at least one block of rows, or one expert
AT_ONCE = 2**28  # elements in all the pieces under way, whose float32 temporaries then take several GB on any machine


class Piece(NamedTuple):
    name: str
    start: int
    stop: int

    def read(self, tensors: Mapping[str, Stored], dtype: torch.dtype = torch.float32) -> torch.Tensor:
        return tensors[self.name].read(CPU, dtype, self.start, self.stop)

    def update(self, exact: torch.Tensor, base: Mapping[str, Stored]) -> torch.Tensor:
        """How these `exact` rows differ from the base's. Those that it lacks, such as new tokens', count as zero."""
        update = torch.zeros_like(exact)
        if self.name in base and self.start < base[self.name].shape[0]:
            rows = self.read(base)
            torch.sub(exact[: len(rows)], rows, out=update[: len(rows)])
        return update


def map_pieces(work: Callable[[Piece], T], tensors: Mapping[str, Stored], title: str) -> Iterator[tuple[Piece, T]]:
    """Each piece with its result, in order. Large pieces, such as Mixtral's experts, leave some cores idle."""
    pieces = [piece for name, tensor in tensors.items() for piece in _split(name, tensor.shape)]
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    threads, held, waiting = torch.get_num_threads(), 0, deque[tuple[Piece, Future[T]]]()

    def size(piece: Piece) -> int:
        return (piece.stop - piece.start) * math.prod(tensors[piece.name].shape[1:])

    try:
        # Whole pieces run side by side, since torch draws random numbers and indexes on one core.
        with ThreadPoolExecutor(cores, initializer=torch.set_num_threads, initargs=(1,)) as pool:
            for piece in tqdm(pieces, title, delay=2, leave=False, disable=None):
                while len(waiting) > 2 * cores or (waiting and held + size(piece) > AT_ONCE):
                    done, future = waiting.popleft()
                    held -= size(done)
                    yield done, future.result()
                waiting.append((piece, pool.submit(work, piece)))
                held += size(piece)
            yield from ((done, future.result()) for done, future in waiting)
    finally:
        torch.set_num_threads(threads)


def _split(name: str, shape: tuple[int, ...]) -> list[Piece]:
    if not shape:
        return [Piece(name, 0, 1)]
    unit = FP8_BLOCK if len(shape) == 2 else 1
    rows = unit * max(1, ELEMENTS // (unit * math.prod(shape[1:])))
    return [Piece(name, start, min(start + rows, shape[0])) for start in range(0, shape[0], rows)]
