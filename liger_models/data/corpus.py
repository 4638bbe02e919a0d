"""The tokenized documents of a data set, kept in files and memory-mapped, so that any size fits."""

import hashlib
import os
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from liger_models.data.blocks import Block, on_disk
from liger_models.data.report import Report
from liger_models.images.base import ImageProcessor
from liger_models.tokenizer import Tokenizer

_TRAINED = 1 << 31  # a token takes four bytes, and the top bit says whether it is trained
_SCANNED = 1 << 22  # tokens at a time
_BLOCK = 1 << 16  # tokens and bytes of images that are written together
_PATH, _CONTENTS = b"p", b"c"


class Document(NamedTuple):
    ids: np.ndarray  # [length] int64
    trained: np.ndarray  # [length] bool: whether the token is a target, predicted from those before it
    images: Sequence[Path | bytes] = ()  # in the order of their tokens


class Encoded(NamedTuple):
    """What an encoder makes of rows."""

    block: Block
    notes: list[Any]  # in post-training, one for each document
    report: Report
    fingerprint: str | None = None  # of their corpus, if it is known


def as_blocks(documents: Iterable[Document]) -> Iterator[Block]:
    batch, size = [], 0
    for document in documents:
        batch.append(document)
        size += len(document.ids) + sum(len(image) for image in document.images if isinstance(image, bytes))
        if size >= _BLOCK:
            yield _block(batch)
            batch, size = [], 0
    yield from [_block(batch)] if batch else []


def _block(documents: list[Document]) -> Block:
    ids, trained = (np.concatenate([document[i] for document in documents]) for i in (0, 1))
    counts = [(len(each.ids), np.count_nonzero(each.trained), len(each.images)) for each in documents]
    images = (image for document in documents for image in document.images)
    records = [_CONTENTS + image if isinstance(image, bytes) else _PATH + os.fsencode(image) for image in images]
    return Block(
        np.where(trained, ids | _TRAINED, ids).astype(np.uint32),
        np.array(counts, np.int64).ravel(),
        np.frombuffer(b"".join(records), np.uint8),
        np.array(list(map(len, records)), np.int64),
    )


class Corpus:
    """A sequence of `Document`s, made by `prepare`."""

    def __init__(
        self,
        documents: Iterable[Document] | Block,
        tokenizer: Tokenizer,
        image_processor: ImageProcessor | None,
        max_length: int,
        report: Report,
        row_length: int | None = None,
    ) -> None:
        self.tokenizer, self.image_processor = tokenizer, image_processor
        self.max_length, self.row_length, self.report = max_length, row_length or max_length, report
        self.block = block = documents if isinstance(documents, Block) else on_disk(as_blocks(documents))
        self._tokens, self._images = block.tokens, block.images
        self.lengths, self.label_counts, self.image_counts = np.asarray(block.counts).reshape(-1, 3).T  # [documents]
        # Running totals, each with a leading 0: tokens and images by document, bytes by image.
        self._token_ends, self._image_ends, self._byte_ends = (
            np.append(0, np.cumsum(counts)) for counts in (self.lengths, self.image_counts, block.image_sizes)
        )
        report.documents, report.tokens = len(self), len(self._tokens)
        report.trained_tokens, report.images = int(self.label_counts.sum()), len(block.image_sizes)

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the tokens and labels."""
        return self._hash()

    def _hash(self) -> str:
        return hashlib.sha256(self._tokens.data).hexdigest()[:16]

    @property
    def image_id(self) -> int | None:
        """The token that stands for a part of an image."""
        return self.tokenizer.token_to_id(self.image_processor.image_token) if self.image_processor else None

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, index: int) -> Document:
        index = range(len(self))[index]
        stored = np.array(self._tokens[self._token_ends[index] : self._token_ends[index + 1]], dtype=np.int64)
        images = [self._image(number) for number in range(self._image_ends[index], self._image_ends[index + 1])]
        return Document(stored % _TRAINED, stored >= _TRAINED, images)

    def require_vocabulary(self, size: int) -> None:
        """Raises if a token has no row in an embedding of `size` rows. The image token needs none."""
        for start in range(0, len(self._tokens), _SCANNED):
            ids = self._tokens[start : start + _SCANNED] % _TRAINED
            if beyond := set(np.unique(ids[ids >= size]).tolist()) - {self.image_id}:
                token = min(beyond)
                raise ValueError(
                    f"The data has the token {self.tokenizer.decode(token)!r}, with id {token}, but the model's "
                    f"vocab_size is {size}. Use the model's own tokenizer, or resize its embedding first."
                )

    def trained_ids(self) -> set[int]:
        """The tokens that the data trains. For prompts alone, those that would end an answer."""
        found = set() if self.report.trained_tokens else set(self.report.closing_ids)
        for start in range(0, len(self._tokens), _SCANNED):
            stored = self._tokens[start : start + _SCANNED]
            found.update(np.unique(stored[stored >= _TRAINED] % _TRAINED).tolist())
        return found

    def image_token_counts(self) -> np.ndarray:
        """[documents]"""
        counts, ends, image_id = np.zeros(len(self), np.int64), self._token_ends, self.image_id
        for index in np.flatnonzero(self.image_counts):
            counts[index] = np.count_nonzero(self._tokens[ends[index] : ends[index + 1]] == image_id)
        return counts

    def _image(self, number: int) -> Path | bytes:
        record = self._images[self._byte_ends[number] : self._byte_ends[number + 1]].tobytes()
        return record[1:] if record.startswith(_CONTENTS) else Path(os.fsdecode(record[1:]))

    def preview(self, n: int = 3) -> str:
        """The first `n` documents as the model sees them, with the trained tokens between ⟦ and ⟧."""
        return "\n\n".join(self._show(index) for index in range(min(n, len(self))))

    def _title(self, index: int) -> str:
        return f"document {index + 1}"

    def _show(self, index: int) -> str:
        ids, trained, _ = self[index]
        text = f"--- {self._title(index)}: {len(ids):,} tokens, {trained.sum():,} trained ---\n"
        image_id = self.image_id
        for (is_trained, is_image), group in groupby(range(len(ids)), lambda i: (trained[i], ids[i] == image_id)):
            run = ids[list(group)].tolist()
            words = f"{self.tokenizer.decode(run[:1])}×{len(run)}" if is_image else self.tokenizer.decode(run)
            if len(words) > 1000:
                words = f"{words[:600]} [... {len(words) - 900:,} characters ...] {words[-300:]}"
            text += f"⟦{words}⟧" if is_trained else words
        return text
