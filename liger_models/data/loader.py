"""Deals a corpus out as optimizer steps, to any number of ranks."""

import copy
import io
import itertools
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from PIL import Image

from liger_models.architectures.layout import IGNORE
from liger_models.data.corpus import Corpus, Document
from liger_models.data.packing import balance, largest_balanced, pack
from liger_models.images.base import ImageProcessor
from liger_models.images.files import open_image

_IMAGE_THREADS = 4  # pillow decodes and resizes outside the GIL

Batch = dict[str, torch.Tensor]


def collate(
    documents: Sequence[Document],
    image_processor: ImageProcessor | None = None,
    row_length: int | None = None,
    *,
    end_to_end: bool = False,
) -> Batch:
    """One micro-batch, without padding, as keywords for the model.

    Documents of one length become `input_ids [documents, length]`. Others are laid end to end as `[1, tokens]`, with
    `position_ids` that restart at each. `shift_labels` has the same shape and holds each position's next token, or
    -100; `label_index` lists the flat positions that have one. Images add `pixel_values` and any sizes.
    `end_to_end` lays out documents of one length that way too, as cuDNN would plan anew for each such length.
    """
    lengths = [len(document.ids) for document in documents]
    labels = np.concatenate([np.append(np.where(d.trained, d.ids, IGNORE)[1:], IGNORE) for d in documents])
    arrays = {"input_ids": np.concatenate([document.ids for document in documents]), "shift_labels": labels}
    # Whole rows go to cuDNN, which plans anew for each length. A lone document often has a new one.
    is_ragged = end_to_end or len(set(lengths)) > 1 or (len(lengths) == 1 and row_length not in (None, lengths[0]))
    if is_ragged:
        arrays["position_ids"] = np.concatenate([np.arange(length) for length in lengths])
    rows = 1 if is_ragged else len(documents)
    batch = {name: torch.from_numpy(values).long().view(rows, -1) for name, values in arrays.items()}
    batch["label_index"] = torch.from_numpy(np.flatnonzero(labels != IGNORE))
    if images := [open_image(image) for document in documents for image in document.images]:
        if image_processor is None:
            raise ValueError("These documents have images, so collate needs the model's image processor.")
        batch |= image_processor.inputs(images)
    return batch


@dataclass
class Step:
    batches: Iterable[Batch]  # this rank's micro-batches; every rank has as many
    num_labels: int  # over all ranks and micro-batches: the loss's divisor
    num_tokens: int  # likewise
    # What the host knows already, the same on every rank. None drops a metric that means nothing in this step.
    metrics: dict[str, float | None] = field(default_factory=dict)


class BatchSizes(NamedTuple):
    """What memory is planned for, on one rank."""

    tokens: int  # the most in a batch that is not split
    image_tokens: int  # likewise
    mean_tokens: float
    longest_example: int
    rows: int  # in a batch
    batches: int  # in a step
    split_tokens: int | None = None  # the most in all the parts of a batch, if they may each repeat a prompt


class Loader:
    """An epoch holds each document once. A step has `batch_size * accumulate * world_size` rows, or what is left.

    With `packing`, a row is up to `corpus.row_length` tokens of whole documents, or one longer document. Without, it
    is one document. Ranks need not talk to each other: a step follows from its number and the seed.

    Several ranks get like numbers of tokens, so a micro-batch may have more or fewer rows than `batch_size`.
    `whole_batches` keeps the micro-batches that one rank would have, for a loss that depends on them.
    """

    width = 1  # documents that stay together
    streams = False  # whether `corpus` is only the first of the data
    token_limit: int | None = None  # see `with_token_limit`

    def __init__(
        self,
        corpus: Corpus,
        *,
        batch_size: int,
        accumulate: int = 1,
        packing: bool = True,
        shuffle: bool = True,
        seed: int = 0,
        rank: int = 0,
        world_size: int = 1,
        whole_batches: bool = False,
    ) -> None:
        if min(batch_size, accumulate) < 1:
            raise ValueError(f"The batch size ({batch_size}) and accumulation steps ({accumulate}) must be at least 1.")
        if not 0 <= rank < world_size:
            raise ValueError(f"There is no rank {rank} among {world_size}.")
        self.corpus, self.shuffle, self.seed, self.rank, self.world_size = corpus, shuffle, seed, rank, world_size
        self.balanced = world_size > 1 and not whole_batches
        self._micro_rows = batch_size * world_size
        self._step_rows, self._repeats = self._micro_rows * accumulate, 1
        row_of = np.arange(len(corpus))
        if packing:  # in a random order, or like-sized neighbours in the file would share a row
            order = self._permutation(len(corpus), stream=0)
            row_of[order] = pack(corpus.lengths[order], corpus.row_length)
        self._documents = np.argsort(row_of, kind="stable")  # row after row
        self._row_ends = np.concatenate([[0], np.cumsum(np.bincount(row_of))])
        self.num_rows = len(self._row_ends) - 1
        self.steps_per_epoch = -(-self.num_rows // self._step_rows)

    @property
    def longest(self) -> int:
        """The most tokens in a document."""
        return int(self.corpus.lengths.max())

    def with_token_limit(self, tokens: int | None) -> Self:
        """The same steps, with a batch of more `tokens` split into micro-batches. An example is never split."""
        limited = copy.copy(self)
        limited.token_limit = tokens
        return limited

    def sizes(self, steps: int) -> BatchSizes:
        """Of the first `steps`."""
        lengths, image_tokens = self._token_counts()
        examples, rows = lengths.reshape(-1, self.width).sum(1), self._micro_rows // self.world_size
        tokens = self.largest_batch(steps, lengths)
        images = self._largest(steps, image_tokens, self._step_rows if self.balanced else rows)
        return BatchSizes(
            tokens=tokens,
            image_tokens=min(images, tokens),
            mean_tokens=int(examples.sum()) / self.num_rows * rows,
            longest_example=min(int(examples.max()), tokens),
            rows=self._with_slack(rows),
            batches=self._step_rows // self._micro_rows,
        )

    def _with_slack(self, rows: int) -> int:
        """The rows to plan for in a batch. Balancing gives one more than twice its share only of very short ones."""
        return 2 * rows - 1 if self.balanced else rows

    def _token_counts(self) -> tuple[np.ndarray, np.ndarray]:
        """The most tokens, and image tokens, that each document adds to a batch."""
        return self.corpus.lengths, self.corpus.image_token_counts()

    def largest_batch(self, steps: int, counts: np.ndarray | None = None) -> int:
        """The most tokens that a rank has in a whole batch of the first `steps`; for balanced ranks, a close bound.

        `counts` are the documents' tokens, if they are not their lengths.
        """
        counts = self.corpus.lengths if counts is None else counts
        return self._largest(steps, counts, None if self.balanced else self._micro_rows // self.world_size)

    def _largest(self, steps: int, counts: np.ndarray, rows: int | None) -> int:
        """The largest sum of `counts` over batches of that many `rows`, or else over balanced batches."""
        if not counts.any():
            return 0
        by_row, most = np.add.reduceat(counts[self._documents], self._row_ends[:-1]).reshape(-1, self.width).sum(1), 0
        for epoch, start in enumerate(range(0, steps, self.steps_per_epoch)):
            taken = by_row[self._permutation(self.num_rows, stream=1 + epoch)][: (steps - start) * self._step_rows]
            if rows:
                most = max(most, np.add.reduceat(taken, np.arange(0, len(taken), rows)).max())
            else:
                full, last = np.split(taken, [len(taken) - len(taken) % self._step_rows])
                for table in filter(np.size, [full.reshape(-1, self._step_rows), last[None]]):
                    most = max(most, largest_balanced(table, self._batch_count(table.shape[1])))
            if epoch == 1000:  # by now the worst case is near, and quicker to find
                return int(np.sort(by_row)[-(rows or self._micro_rows // self.world_size) :].sum())
        return int(most)

    def _batch_count(self, rows: int) -> int:
        """Over all ranks, in a step of that many `rows`."""
        return -(-rows // self._micro_rows) * self.world_size

    def example(self, tokens: int) -> Mapping[str, Any]:
        """A made-up micro-batch of that many `tokens`, all of them trained, to count memory with."""
        return collate([made_up_document(tokens)], end_to_end=True)

    def steps(self, start: int = 0, stop: int | None = None) -> Iterator[Step]:
        """Steps `start` to `stop - 1`, counted through the epochs, and without end if there is no `stop`."""
        threads = _IMAGE_THREADS if self.corpus.report.images else 1
        gpu = torch.accelerator.current_device_index() if _has_gpu() else None
        pending: deque[Future[Step]] = deque()
        pool = ThreadPoolExecutor(threads, thread_name_prefix="loader")
        try:
            for loader, rows in self._rows_by_step(start, stop):
                pending.append(pool.submit(loader._build, rows, gpu))
                if len(pending) > threads + 1:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def _permutation(self, count: int, stream: int) -> np.ndarray:
        if not self.shuffle:
            return np.arange(count)
        return np.random.default_rng([self.seed % 2**64, stream]).permutation(count)

    def _rows_by_step(self, start: int, stop: int | None) -> Iterator[tuple["Loader", list[list[int]]]]:
        """Each step's rows, as lists of documents, with the loader whose corpus has them."""
        for number in itertools.count(start) if stop is None else range(start, stop):
            epoch, step = divmod(number, self.steps_per_epoch)
            if step == 0 or number == start:
                order = self._permutation(self.num_rows, stream=1 + epoch)
            first = step // self._repeats * self._step_rows
            yield self, list(map(self._documents_in, order[first : first + self._step_rows].tolist()))

    def _documents_in(self, row: int) -> list[int]:
        return self._documents[self._row_ends[row] : self._row_ends[row + 1]].tolist()

    def _build(self, rows: list[list[int]], gpu: int | None) -> Step:
        shares = self._shares(rows, self.corpus.lengths)
        batches = [self._batch(share) for share in shares]
        if gpu is not None:
            torch.accelerator.set_device_index(gpu)  # a new thread starts on GPU 0, and would take memory there
            batches = [{name: tensor.pin_memory() for name, tensor in batch.items()} for batch in batches]
        everyone = [index for row in rows for index in row]
        return Step(batches, int(self.corpus.label_counts[everyone].sum()), int(self.corpus.lengths[everyone].sum()))

    def _shares(self, rows: Sequence[list[int]], lengths: np.ndarray) -> Iterator[Sequence[list[int]]]:
        """For each micro-batch of a step, each rank's examples. `rows` hold indices into `lengths`."""
        if self.balanced:
            batches = balance([int(lengths[row].sum()) for row in rows], self._batch_count(len(rows)))
        else:
            size = self._micro_rows // self.world_size
            batches = [list(range(len(rows))[start : start + size]) for start in range(0, len(rows), size)]
        parts = [part for batch in batches for part in self._split([i for n in batch for i in rows[n]], lengths)]
        if self.world_size > 1:  # sharded ranks wait for each other in every micro-batch, so like sizes run together
            parts = sorted(filter(None, parts), key=lambda part: -lengths[part].sum())
            parts += [[]] * (-len(parts) % self.world_size)
        for number, start in enumerate(range(0, len(parts), self.world_size)):
            yield parts[start : start + self.world_size][:: -1 if number % 2 else 1]  # ranks take turns at the largest

    def _split(self, examples: list[int], lengths: np.ndarray) -> list[list[int]]:
        if self.token_limit is None or lengths[examples].sum() <= self.token_limit:
            return [examples]
        part_of = pack(lengths[examples], self.token_limit)
        return [np.array(examples)[part_of == part].tolist() for part in range(part_of.max() + 1)]

    def _batch(self, share: Sequence[list[int]]) -> Batch:
        documents = [self.corpus[index] for index in share[self.rank]]
        has_images = any(self.corpus.image_counts[examples].any() for examples in share)
        return collate(self.filled(documents, has_images), self.corpus.image_processor, self.corpus.row_length)

    def filled(self, documents: list[Document], any_rank_has_images: bool) -> list[Document]:
        """Sharded ranks meet in every layer, so all must run the same layers, if only on a document without labels."""
        if any_rank_has_images and not any(document.images for document in documents):
            return [*documents, self._blank_image]
        return documents or [self._unlabelled("a b")]

    def _unlabelled(self, text: str, images: Sequence[bytes] = ()) -> Document:
        ids = np.array(self.corpus.tokenizer.encode(text, add_special_tokens=False), dtype=np.int64)
        return Document(ids, np.zeros(len(ids), dtype=bool), images)

    @cached_property
    def _blank_image(self) -> Document:
        processor = self.corpus.image_processor
        assert processor is not None
        buffer = io.BytesIO()
        Image.new("RGB", (8, 8)).save(buffer, "PNG")
        text = processor.expand(processor.placeholder, [(8, 8)])
        return self._unlabelled(text, [buffer.getvalue()])


def made_up_document(tokens: int) -> Document:
    return Document(np.zeros(tokens, dtype=np.int64), np.arange(tokens) > 0)


def _has_gpu() -> bool:
    """Apple's GPU shares the host's memory, so there is nothing to pin."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    return accelerator is not None and accelerator.type != "mps"
