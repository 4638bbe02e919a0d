"""Trains on data as it is read, a buffer at a time. Each buffer is shuffled and packed on its own.

Rank 0 reads a buffer, every rank tokenizes a share of it, and all get the whole. So the order of the rows does not
depend on the number of ranks, and a checkpoint needs only the place where its buffer began.
"""

import copy
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import chain, count, islice
from typing import Any, NamedTuple

import numpy as np

from liger_models.data import Loader, Report, blocks
from liger_models.data.corpus import Encoded
from liger_models.data.encoding import Encoder
from liger_models.data.loader import BatchSizes
from liger_models.data.packing import pack
from liger_models.data.preparation import require_documents
from liger_models.data.sequence_loader import SequenceLoader
from liger_models.data.sources import Selection
from liger_models.data.streams import Cursor, Place, Reader
from liger_models.kernels.runtime import next_power_of_2
from liger_models.training.parallel import Ranks
from liger_models.training.settings import TrainSettings
from liger_models.training.tokenizing import attempt, checked, encode_share, scatter, shares


class Buffer(NamedTuple):
    encoded: Encoded
    start: Place
    end: Place


def reader_of(source: Selection, split: str, settings: TrainSettings) -> Reader:
    for_rewards = settings.task_settings.ROWS == "prompts"
    return Reader(source, split, shuffle=settings.shuffle_dataset, seed=settings.seed, for_rewards=for_rewards)


class Stream:
    """Every rank must make the same calls. Without --max-length, the first buffer sets the longest example."""

    def __init__(
        self, encoder: Encoder, source: Selection, split: str, settings: TrainSettings, vocab_size: int, ranks: Ranks
    ) -> None:
        self.encoder, self.settings, self.vocab_size, self.ranks = encoder, settings, vocab_size, ranks
        self._reader = reader_of(source, split, settings)
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="stream")
        self.report = Report()  # of all the buffers that this process has had
        self.first = self._current = self._fetch(())
        with ranks.sharing(ValueError):
            require_documents(corpus := encoder.corpus(self.first.encoded), source)
        self._longest = int(corpus.lengths.max())
        self.positions = {0: _position(self.first, 0)}  # by the step that comes next

    def limit_length(self, least: int) -> None:
        """Memory is planned before the rest is seen, so nothing later may be much longer than what came first."""
        self.encoder.max_length = min(self.encoder.max_length, max(least, next_power_of_2(self._longest)))

    def resume(self, step: int, position: dict[str, Any] | None) -> None:
        """Goes to one of the `positions`. A run that did not stream has none, and goes on from the stream's start."""
        position = position or self.positions[0]
        if place := tuple(Cursor(*cursor) for cursor in position["buffer"]):
            self._current = self._fetch(place)
        if self._current.encoded.fingerprint != position["fingerprint"] and not self.settings.ignore_data_skip:
            error = ValueError(
                f"Cannot resume from step {step}: the training data gives other tokens there than it did. "
                "Undo the change, or add --ignore-data-skip to go on with the changed data."
            )
            raise self.ranks.share(error)
        self.positions = {step: _position(self._current, position["rows"])}

    def rows(self, step: int, width: int) -> Iterator[tuple[Buffer, int, list[int]]]:
        """From that `step` on, each row's buffer, its number there, and its documents.

        A thread reads the next buffer during the first half of this one, and tokenizes it during the second.
        """
        buffer, first = self._current, self.positions[step]["rows"]
        while True:
            reading = self._thread.submit(self._read, buffer.end)
            rows = [(buffer, number, row) for number, row in enumerate(self._arranged(buffer, width))][first:]
            yield from rows[: len(rows) // 2]
            encoding = self._share(reading)
            yield from rows[len(rows) // 2 :]
            known, first = len(self.report.places), 0
            buffer = self._join(encoding, buffer.end)
            self._check(buffer.encoded.report)
            if len(self.report.places) > known:
                self.ranks.say(f"Data, so far: {self.report}")

    def _fetch(self, place: Place) -> Buffer:
        return self._join(self._share(self._thread.submit(self._read, place)), place)

    def _read(self, place: Place) -> list[Any] | None:
        """An error is handed on, and raised only when its buffer is needed."""

        def messages() -> list[Any]:
            rows, end, noted = self._reader.read(place, self.settings.shuffle_buffer_size)
            return [(share, end, noted) for share in shares(rows, self.ranks)]

        if self.ranks.rank > 0:
            return None
        return [found] * self.ranks.world_size if isinstance(found := attempt(messages), Exception) else found

    def _share(self, reading: Future[list[Any] | None]) -> Future[Any]:
        def encode(message: Any) -> Any:
            share, end, noted = checked(message)
            return checked(encode_share(self.encoder, share)), end, noted

        message = scatter(reading.result(), self.ranks)
        return self._thread.submit(attempt, lambda: encode(message))

    def _join(self, encoding: Future[Any], start: Place) -> Buffer:
        results = self.ranks.gather([encoding.result()])
        with self.ranks.sharing(ValueError):
            pieces, (end, *_), (report, *_) = zip(*map(checked, results), strict=True)
            encoded = _joined(pieces, report)
            (corpus := self.encoder.corpus(encoded)).require_vocabulary(self.vocab_size)
        report.image_files.clear()
        self.report.add(report)
        return Buffer(encoded._replace(fingerprint=corpus.fingerprint), start, end)

    def _check(self, report: Report) -> None:
        if report.images and not self.first.encoded.report.images:
            error = ValueError(
                "The stream has images, but its first buffer had none, so the run was set up for text alone. Put some "
                "rows with images first, or raise --shuffle-buffer-size, and start a new run."
            )
            raise self.ranks.share(error)

    def _arranged(self, buffer: Buffer, width: int) -> list[list[int]]:
        """A buffer's rows in their order, as lists of documents."""
        generator = np.random.default_rng([self.settings.seed % 2**64, *chain(*buffer.start)])
        order = generator.permutation if self.settings.shuffle_dataset else np.arange
        lengths = self.encoder.corpus(buffer.encoded).lengths
        examples = order(len(lengths) // width)
        if not (self.settings.packing and len(examples)):
            return (examples[:, None] * width + np.arange(width)).tolist()
        row_of = pack(lengths[examples], self.encoder.row_length)
        rows = np.split(examples[np.argsort(row_of, kind="stable")], np.cumsum(np.bincount(row_of))[:-1])
        return [rows[number].tolist() for number in order(len(rows))]


def _position(buffer: Buffer, rows: int) -> dict[str, Any]:
    return {"buffer": buffer.start, "fingerprint": buffer.encoded.fingerprint, "rows": rows}


def _joined(pieces: Any, report: Report) -> Encoded:
    for piece in pieces:
        report.add(piece.report)
    notes = [note for piece in pieces for note in piece.notes]
    return Encoded(blocks.in_memory(piece.block for piece in pieces), notes, report)


class StreamLoader(Loader):
    """Its `corpus` is the first buffer, which stands for the whole in planning. The run counts as one epoch."""

    streams = True

    def __init__(self, stream: Stream, **options: Any) -> None:
        super().__init__(stream.encoder.corpus(stream.first.encoded), **options)
        self.stream, self.steps_per_epoch = stream, stream.settings.max_steps or 1

    @property
    def longest(self) -> int:
        return self.corpus.max_length

    def largest_batch(self, steps: int, counts: np.ndarray | None = None) -> int:
        return self._micro_rows // self.world_size * self.width * self.longest

    def sizes(self, steps: int) -> BatchSizes:
        return self._with_any_images(super().sizes(1)._replace(longest_example=self.width * self.longest))

    def _with_any_images(self, sizes: BatchSizes) -> BatchSizes:
        return sizes._replace(image_tokens=sizes.tokens if self.corpus.report.images else 0)

    def _rows_by_step(self, start: int, stop: int | None) -> Iterator[tuple[Loader, list[list[int]]]]:
        stream = self.stream
        rows, view, starts = stream.rows(start, self.width), self, dict[Place, int]()
        for step in count(start) if stop is None else range(start, stop):
            if step == start or step % self._repeats == 0:
                taken = list(islice(rows, self._step_rows))
                buffers = {buffer.start: buffer.encoded for buffer, _, _ in taken}
                if buffers.keys() != starts.keys():  # a step's rows must be of one corpus
                    view = copy.copy(self)
                    view.corpus = stream.encoder.corpus(_joined(buffers.values(), Report()))
                    sizes = [encoded.report.documents for encoded in buffers.values()]
                    starts = dict(zip(buffers, np.cumsum([0, *sizes]).tolist(), strict=False))
            is_last = (step + 1) % self._repeats == 0
            stream.positions[step + 1] = (
                _position(taken[-1][0], taken[-1][1] + 1) if is_last else stream.positions[step]
            )
            yield view, [[starts[buffer.start] + index for index in row] for buffer, _, row in taken]
        stream.ranks.say(f"Data, as far as it was read: {stream.report}")


class SequenceStreamLoader(StreamLoader, SequenceLoader):
    def sampled_sizes(self, answer: int) -> BatchSizes:
        return self._with_any_images(super().sampled_sizes(answer))
