"""Finds the tokens that documents share, and lays a batch out as a tree that holds them once."""

import os
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from liger_models.data.corpus import Document
from liger_models.data.loader import collate
from liger_models.images.base import ImageProcessor

Row = Sequence[Document]

# Different prompts share a start of this many tokens or more, such as a system prompt. A chat template's first few
# tokens would join all into one tree, and leave one program of attention's backward with the whole batch.
LONG_PREFIX = 128


@dataclass(frozen=True)
class Sharing:
    image_id: int | None
    length_class: Callable[[int], Hashable]  # see `Rope.length_class`
    row_end_id: int | None = None  # see `ImageTokens.row_end`

    def order(self, rows: Sequence[Row], numbers: Iterable[int]) -> list[int]:
        """The `numbers` of some `rows`, so that those with a common start are neighbours."""

        def key(number: int) -> tuple[Any, ...]:
            ids, _, images = rows[number][0]
            return list(map(os.fsencode, images)), self.length_class(len(ids)), ids.tobytes()

        return sorted(numbers, key=key)

    def prefix_lengths(self, rows: Iterable[Row]) -> list[int]:
        """For each document of the `rows`, the tokens that it shares with the document before it."""
        lengths, before = [], None
        for row in rows:
            for side, document in enumerate(row):
                lengths.append(0 if before is None else self._prefix_length(before, document, same_row=side > 0))
                before = document
        return lengths

    def _prefix_length(self, before: Document, document: Document, *, same_row: bool) -> int:
        """A document keeps every token that predicts a label, so a prompt's last token comes once for each answer."""
        ids, trained, images = document
        if self.length_class(len(ids)) != self.length_class(len(before.ids)):
            return 0
        unscored = int(trained[1:].argmax()) if trained[1:].any() else None
        most = min(len(before.ids) - 1, len(ids) - 1 if unscored is None else unscored)
        length = int(np.append(ids[:most] != before.ids[:most], True).argmax())
        for number, (start, end) in enumerate(self._image_places(document)):
            if start < length and (end > length or images[number] != before.images[number]):
                length = int(start)
        has_same_prompt = same_row or unscored in (None, length)
        return length if has_same_prompt or length >= LONG_PREFIX else 0

    def _image_places(self, document: Document) -> np.ndarray:
        """[images, 2]: each one's first and past-the-last token."""
        if not document.images:
            return np.empty((0, 2), np.int64)
        is_image = document.ids == self.image_id
        is_image[1:] |= is_image[:-1] & (document.ids[1:] == self.row_end_id)
        return np.flatnonzero(np.diff(is_image, prepend=False, append=False)).reshape(-1, 2)

    def without_prefix(self, document: Document, length: int) -> Document:
        shared_images = int((self._image_places(document)[:, 0] < length).sum())
        return Document(document.ids[length:], document.trained[length:], document.images[shared_images:])

    def collate(self, rows: Sequence[Row], places: Sequence[int], processor: ImageProcessor | None) -> dict[str, Any]:
        """As `collate`, for the model's `shared_prefixes`. `label_index` lists the documents by their `places`."""
        prefixes = self.prefix_lengths(rows)
        rests = list(map(self.without_prefix, (document for row in rows for document in row), prefixes))
        batch = collate(rests, processor, end_to_end=True)
        batch["position_ids"] += torch.from_numpy(np.repeat(prefixes, [len(rest.ids) for rest in rests]))
        owners = np.repeat(places, [rest.trained[1:].sum() for rest in rests])
        batch["label_index"] = batch["label_index"][np.argsort(owners, kind="stable")]
        return batch | {"shared_prefixes": True}
