"""Deals out sequences that are scored one by one: pairs stay together, and a batch says whose each label is."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from liger_models.data.corpus import Document
from liger_models.data.loader import Batch, Loader, Step, collate
from liger_models.data.sequences import Sequences, with_prompt


@dataclass
class SequenceStep(Step):
    """`num_labels` counts the step's rows. A step of prompts has no batches until they are answered."""

    numbers: list[int] = field(default_factory=list)  # of the rows in the corpus, over all ranks
    rows: list[list[Document]] = field(default_factory=list)  # each a pair, or one document


class SequenceLoader(Loader):
    """A step has `step_rows` rows, and comes `repeats` times. `score_prompts` labels a chosen answer's prompt too."""

    corpus: Sequences

    def __init__(
        self, corpus: Sequences, *, batch_size: int, step_rows: int, repeats: int = 1, score_prompts: bool = False,
        **options: Any,
    ) -> None:  # fmt: skip
        super().__init__(corpus, batch_size=batch_size, packing=False, **options)
        self.width = 2 if corpus.kind == "pairs" else 1
        self.num_rows, self._step_rows, self._repeats = len(corpus) // self.width, step_rows, repeats
        self.steps_per_epoch = -(-self.num_rows // step_rows) * repeats
        self.score_prompts = score_prompts

    def _build(self, rows: np.ndarray, gpu: int | None) -> Step:
        numbers = rows.tolist()
        documents = [[self.corpus[number * self.width + i] for i in range(self.width)] for number in numbers]
        batches = [] if self.corpus.kind == "prompts" else self.deal(documents)
        tokens = sum(len(document.ids) for row in documents for document in row)
        return SequenceStep(batches, len(numbers), tokens, numbers=numbers, rows=documents)

    def shares(self, count: int) -> list[range]:
        """Which of a step's `count` rows each of this rank's micro-batches holds."""
        rows = range(count)
        return [rows[i : i + self._micro_rows][self.rank :: self.world_size] for i in rows[:: self._micro_rows]]

    def deal(self, rows: Sequence[Sequence[Document]]) -> list[Batch]:
        """This rank's micro-batches of a whole step's `rows`, as `collate` makes them, with three more tensors.

        They lay the labels out as [sequences, most labels], with all the chosen answers before the rejected ones:
        `places` has each label's flat place there, `scored` marks those places, and `mask` those of the answers.
        """
        batches = []
        for number, share in enumerate(self.shares(len(rows))):
            answers = [rows[i][side] for side in range(self.width) for i in share]
            documents = [
                with_prompt(answer, self.corpus) if self.score_prompts and i < len(share) else answer
                for i, answer in enumerate(answers)
            ]
            flags = [answer.trained[document.trained] for answer, document in zip(answers, documents, strict=True)]
            counts = np.array([len(row) for row in flags], dtype=np.int64)
            scored = np.arange(counts.max(initial=1)) < counts[:, None]
            mask = scored.copy()
            mask[scored] = np.concatenate([np.zeros(0, dtype=bool), *flags])
            everyone = rows[number * self._micro_rows : (number + 1) * self._micro_rows]
            documents = self.filled(documents, any(document.images for row in everyone for document in row))
            layout = {"places": np.flatnonzero(scored), "scored": scored, "mask": mask}
            batch = collate(documents, self.corpus.image_processor, end_to_end=True)
            batches.append(batch | {name: torch.from_numpy(array) for name, array in layout.items()})
        return batches
