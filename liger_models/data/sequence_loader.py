"""Deals out sequences that are scored one by one: pairs stay together, and a batch says whose each label is."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from liger_models.data.corpus import Document
from liger_models.data.loader import Loader, Step, collate, made_up_document
from liger_models.data.sequences import Sequences, with_prompt


@dataclass
class SequenceStep(Step):
    """Its batches carry their own divisors, so `num_labels` is 1. Prompts have no batches until they are answered."""

    numbers: list[int] = field(default_factory=list)  # of the rows in the corpus, over all ranks
    rows: list[list[Document]] = field(default_factory=list)  # each a pair, or one document


class SequenceLoader(Loader):
    """A row is a pair or one document. Each prompt stands for a `group` of rows, and each step comes `repeats` times.

    With `one_step`, that holds all the rows, so that a mean over them does not depend on the size of a batch.
    `score_prompts` labels a chosen answer's prompt too.
    """

    corpus: Sequences

    def __init__(
        self,
        corpus: Sequences,
        *,
        group: int = 1,
        repeats: int = 1,
        one_step: bool = False,
        score_prompts: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(corpus, packing=False, **options)
        self.width, self.score_prompts, self._lazy = 2 if corpus.kind == "pairs" else 1, score_prompts, one_step
        self.num_rows, self.rows_per_rank = len(corpus) // self.width, self._step_rows // self.world_size
        self._step_rows, self._repeats = self.num_rows if one_step else self._step_rows // group, repeats
        self.steps_per_epoch = -(-self.num_rows // self._step_rows) * repeats

    def _build(self, rows: np.ndarray, gpu: int | None) -> Step:
        numbers, kind = rows.tolist(), self.corpus.kind
        documents = [[self.corpus[number * self.width + i] for i in range(self.width)] for number in numbers]
        labels = [self.corpus.notes[number] for number in numbers] if kind == "labelled" else None
        batches = () if kind == "prompts" else self.deal(documents, desirable=labels)
        tokens = sum(len(document.ids) for row in documents for document in row)
        return SequenceStep(batches if self._lazy else list(batches), 1, tokens, numbers=numbers, rows=documents)

    def example(self, tokens: int) -> dict[str, Any]:
        rows = [[made_up_document(max(tokens // self.width, 2))] * self.width] * self.world_size
        return next(self.deal(rows, desirable=[True] * len(rows), advantages=[0.0] * len(rows)))

    def deal(
        self,
        rows: Sequence[Sequence[Document]],
        *,
        desirable: Sequence[bool] | None = None,
        advantages: Sequence[float] | None = None,
        old_logprobs: Sequence[Sequence[float]] | None = None,
        sampling_logprobs: Sequence[Sequence[float]] | None = None,
    ) -> Iterator[dict[str, Any]]:
        """This rank's micro-batches of a whole step's `rows`, as `collate` makes them, with more entries.

        Two lay the labels out as [sequences, most labels], with all the chosen answers before the rejected ones:
        `scored` marks the places of the labels, in their order, and `mask` those of the answers.
        The whole step has `num_rows` rows and `num_scored` labels, `num_chosen` of them in the rows' first documents.
        `row_numbers` lists the batch's rows. Each keyword has an entry for each row, and a batch gets those of its own.
        """
        scored_rows = [[with_prompt(row[0], self.corpus), *row[1:]] if self.score_prompts else row for row in rows]
        counts = np.array([[d.trained.sum() for d in row] for row in scored_rows], np.int64).reshape(-1, self.width)
        totals = {"num_rows": len(rows), "num_scored": int(counts.sum()), "num_chosen": int(counts[:, 0].sum())}
        if desirable is not None:
            totals["num_desirable"] = sum(desirable)
        lengths = np.array([sum(len(document.ids) for document in row) for row in rows], np.int64)
        for shares in self._shares([[number] for number in range(len(rows))], lengths):
            share = shares[self.rank]
            order = [(i, side) for side in range(self.width) for i in share]
            sizes = np.array([counts[place] for place in order], dtype=np.int64)
            scored = np.arange(sizes.max(initial=1)) < sizes[:, None]
            answers = [rows[i][side].trained[scored_rows[i][side].trained] for i, side in order]
            arrays = {"scored": scored, "mask": _spread(answers, scored, bool)}
            if desirable is not None:
                arrays["desirable"] = np.array([desirable[i] for i in share], dtype=bool)
            if advantages is not None:
                arrays["advantages"] = np.array([advantages[i] for i in share], dtype=np.float32)
            for name, values in (("old_logprobs", old_logprobs), ("sampling_logprobs", sampling_logprobs)):
                if values is not None:
                    arrays[name] = _spread([values[i] for i in share], scored, np.float32)
            has_images = any(document.images for numbers in shares for i in numbers for document in rows[i])
            documents = self.filled([scored_rows[i][side] for i, side in order], has_images)
            batch = collate(documents, self.corpus.image_processor, end_to_end=True)
            yield batch | {name: torch.from_numpy(x) for name, x in arrays.items()} | totals | {"row_numbers": share}


def _spread(rows: Sequence[Any], places: np.ndarray, dtype: type) -> np.ndarray:
    """The rows' values at the marked `places`, and 0 elsewhere."""
    table: np.ndarray = np.zeros(places.shape, dtype)
    table[places] = np.concatenate([[], *rows])
    return table
