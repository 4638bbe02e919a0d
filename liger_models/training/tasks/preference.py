"""DPO, ORPO, CPO and SimPO on pairs of answers, and KTO on answers with a label."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from liger_models.data import Document, Step
from liger_models.data.sequence_loader import SequenceLoader, SequenceStep
from liger_models.losses.reductions import LossAndMetrics
from liger_models.training.objective import Batch, Count, Metrics, to_device
from liger_models.training.tasks.base import Task
from liger_models.training.tasks.formulas import sequence_loss
from liger_models.training.tasks.scoring import by_sequence, logprobs, reference_logprobs, token_scores


class Preference(Task):
    def objective(self, model: Any, batch: Batch, num_labels: Count) -> Metrics:
        # The reference goes first, so that its activations are gone before the model's pile up.
        reference = reference_logprobs(self.reference, batch) if self.reference else None

        def loss(hidden: Tensor, labels: Tensor) -> LossAndMetrics:
            values = by_sequence(token_scores(model, hidden, labels), batch)
            return sequence_loss(self.settings, values, reference, batch)

        return self.forward(batch, batch["num_scored"], loss)


class KTO(Preference):
    def prepare(self, step: Step, loader: Any, done: int) -> Step:
        assert isinstance(step, SequenceStep)
        labels = [loader.corpus.notes[number] for number in step.numbers]
        absent = [name for name, label in (("chosen", True), ("rejected", False)) if label not in labels]
        undefined = [f"{kind}/{name}" for name in absent for kind in ("rewards", "logps")]
        step.metrics = dict.fromkeys([*undefined, "rewards/margins"] if absent else [])
        if self.settings.loss_type != ("kto",):
            return step
        kl = self._reference_point([document for (document,) in step.rows], loader)
        return replace(step, batches=(batch | {"kl": kl} for batch in step.batches))

    def prepare_on_meta(self, batch: Batch) -> None:
        logprobs(self.model, batch)

    def objective(self, model: Any, batch: Batch, num_labels: Count) -> Metrics:
        metrics = super().objective(model, batch, num_labels)
        return metrics | {"kl": batch["kl"] * (len(batch["mask"]) / batch["num_rows"])} if "kl" in batch else metrics

    def _reference_point(self, documents: list[Document], loader: SequenceLoader) -> Tensor:
        """The mean log-ratio of answers to prompts that are not theirs, over the whole step, and at least 0."""
        assert self.reference is not None
        rows = [[document] for document in mismatched(documents, loader)]
        total = torch.zeros((), device=self.ranks.device)
        for batch in loader.deal(rows):
            moved = to_device(batch, self.ranks.device)
            total += (logprobs(self.model, moved) - reference_logprobs(self.reference, moved)).sum()
        return (self.ranks.sum(total) / max(len(rows), 1)).clamp(min=0)


def mismatched(documents: list[Document], loader: SequenceLoader) -> list[Document]:
    """Each prompt, with the answer of the nearest document before it, in a ring, that has another prompt."""
    corpus = loader.corpus
    split = [(document, int(document.trained.argmax())) for document in documents]
    # An answer of several turns may hold images, whose tokens cannot be moved without them.
    split = [(document, start) for document, start in split if corpus.image_id not in document.ids[start:]]
    prompts = [(document.ids[:start].tobytes(), list(document.images)) for document, start in split]
    found, other = {}, None
    for index in [*range(len(split))] * 2:  # the second lap serves those before the first change of prompt
        if prompts[index] != prompts[index - 1]:
            other = split[index - 1]
        if other is not None:
            (own, end), (theirs, start) = split[index], other
            ids = np.concatenate([own.ids[:end], theirs.ids[start:]])
            trained = np.concatenate([own.trained[:end], theirs.trained[start:]])
            found[index] = Document(ids[: corpus.max_length], trained[: corpus.max_length], own.images)
    return [found[index] for index in sorted(found)]
