"""The tokenized documents of a data set, kept in temporary files and memory-mapped, so that any size fits."""

import hashlib
import os
import tempfile
from array import array
from collections.abc import Iterable, Sequence
from itertools import groupby
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from liger_models.data.report import Report
from liger_models.images.base import ImageProcessor
from liger_models.tokenizer import Tokenizer

_TRAINED = 1 << 31  # a token takes four bytes, and the top bit says whether it is trained
_SCANNED = 1 << 22  # tokens at a time
_PATH, _CONTENTS = b"p", b"c"


class Document(NamedTuple):
    ids: np.ndarray  # [length] int64
    trained: np.ndarray  # [length] bool: whether the token is a target, predicted from those before it
    images: Sequence[Path | bytes] = ()  # in the order of their tokens


class Corpus:
    """A sequence of `Document`s, made by `prepare`. `fingerprint` is a hash of their tokens and labels."""

    def __init__(
        self,
        documents: Iterable[Document],
        tokenizer: Tokenizer,
        image_processor: ImageProcessor | None,
        max_length: int,
        report: Report,
        row_length: int | None = None,
    ) -> None:
        self.tokenizer, self.image_processor = tokenizer, image_processor
        self.max_length, self.row_length, self.report = max_length, row_length or max_length, report
        # Running totals, each with a leading 0: tokens and images by document, bytes by image.
        self._token_ends, self._image_ends, self._byte_ends = array("q", [0]), array("q", [0]), array("q", [0])
        labels = array("q")
        digest = hashlib.sha256()
        # The files have no names, so they vanish with the process, however it ends. The maps outlive the handles.
        with tempfile.TemporaryFile() as tokens, tempfile.TemporaryFile() as images:
            for document in documents:
                stored = np.where(document.trained, document.ids | _TRAINED, document.ids).astype(np.uint32).tobytes()
                digest.update(stored)
                write_temporary(tokens, stored)
                for image in document.images:
                    record = _CONTENTS + image if isinstance(image, bytes) else _PATH + os.fsencode(image)
                    write_temporary(images, record)
                    self._byte_ends.append(self._byte_ends[-1] + len(record))
                self._token_ends.append(self._token_ends[-1] + len(document.ids))
                self._image_ends.append(len(self._byte_ends) - 1)
                labels.append(int(np.count_nonzero(document.trained)))
            self._tokens, self._images = _map(tokens, np.uint32), _map(images, np.uint8)
        self.fingerprint = digest.hexdigest()[:16]
        self.lengths = np.diff(self._token_ends)  # these three are [documents]
        self.label_counts = np.array(labels, dtype=np.int64)
        self.image_counts = np.diff(self._image_ends)
        report.documents, report.tokens = len(self), self._token_ends[-1]
        report.trained_tokens, report.images = sum(labels), self._image_ends[-1]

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


def write_temporary(file: IO[bytes], data: bytes) -> None:
    try:
        file.write(data)
    except OSError as error:
        raise OSError(
            f"Cannot store the data in {tempfile.gettempdir()}: {error}. Set TMPDIR to a larger disk."
        ) from error


def _map(file: IO[bytes], dtype: type) -> np.ndarray:
    file.flush()
    return np.memmap(file, dtype=dtype, mode="r") if file.tell() else np.empty(0, dtype)
