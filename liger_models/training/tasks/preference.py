"""DPO, ORPO, CPO and SimPO on pairs of answers, and KTO on answers with a label."""

from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from liger_models.data import Document, Step
from liger_models.data.sequence_loader import SequenceLoader, SequenceStep
from liger_models.losses import preference
from liger_models.losses.reductions import LossAndMetrics, partial_mean, result
from liger_models.training.objective import Batch, Count, Metrics, to_device
from liger_models.training.tasks.base import Task
from liger_models.training.tasks.reference_cache import ReferenceCache
from liger_models.training.tasks.scoring import by_sequence, logprobs, reference_logprobs, token_scores
from liger_models.training.tasks.settings import (
    SMOOTHED,
    CPOSettings,
    DPOSettings,
    KTOSettings,
    PreferenceSettings,
    SimPOSettings,
)

P = TypeVar("P", bound=PreferenceSettings)


class Preference(Task[P]):
    """`state` has what a checkpoint kept of the `caches`."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.caches: dict[str, ReferenceCache] = {}  # for the training data, and for the evaluation data
        self.cache: ReferenceCache | None = None  # that of the step which was prepared last

    def prepare(self, step: Step, loader: Any, done: int) -> Step:
        assert isinstance(step, SequenceStep)
        if self.reference is None or loader.streams:
            self.cache = None
            return step
        name = f"{'eval' if loader.one_step else 'train'}-reference-{loader.corpus.fingerprint}"
        if name not in self.caches:
            self.caches[name] = ReferenceCache(loader, self.ranks, (self.state or {}).get(name))
        self.cache = self.caches[name]
        # A run that diverged is saved at an earlier step, and may already know some of the first epoch's later ones.
        return self.cache.prepare(step, reuse=loader.one_step or done >= loader.steps_per_epoch)

    def stored_state(self, state: Any) -> Any:
        return (state or {}) | {name: cache.stored() for name, cache in self.caches.items()} or None

    def objective(self, model: Any, batch: Batch, num_labels: Count) -> Metrics:
        # The reference goes first, so that its activations are gone before the model's pile up.
        compute = self.cache.logprobs if self.cache else reference_logprobs
        reference = compute(self.reference, batch) if self.reference else None

        def loss(hidden: Tensor, labels: Tensor) -> LossAndMetrics:
            return self.loss(by_sequence(token_scores(model, hidden, labels), batch), reference, batch)

        return self.forward(batch, batch["num_scored"], loss)

    def loss(self, values: Tensor, reference: Tensor | None, batch: Batch) -> LossAndMetrics:
        """From the model's log-probs and the `reference`'s, both [sequences, most labels]."""
        settings, mask = self.settings, batch["mask"]
        common = {"beta": settings.beta, "num_pairs": batch["num_rows"], "num_items_in_batch": batch["num_chosen"]}
        if isinstance(settings, DPOSettings):
            return _weighted_dpo(settings, values, reference, mask, common)
        if not isinstance(settings, CPOSettings | SimPOSettings):
            return preference.orpo(values, mask, nll_mask=batch["scored"], **common)
        common |= {"alpha": settings.cpo_alpha, "label_smoothing": settings.label_smoothing}
        if isinstance(settings, SimPOSettings):
            return preference.simpo(values, mask, gamma=settings.simpo_gamma, **common)
        return preference.dpo(values, mask, None, loss_type=settings.loss_type[0], **common)


def _weighted_dpo(
    settings: DPOSettings, values: Tensor, reference: Tensor | None, mask: Tensor, common: dict[str, Any]
) -> LossAndMetrics:
    """The weighted sum of the loss types. The metrics are those of the first that compares a pair."""
    terms, metrics, pairs = [], dict[str, Tensor](), len(mask) // 2
    for kind, weight in zip(settings.loss_type, settings.loss_weights or [1.0] * len(settings.loss_type), strict=True):
        if kind == "sft":
            loss = partial_mean(-values[:pairs], mask[:pairs], common["num_items_in_batch"])
            found = {"nll_loss": loss}
        else:
            smoothing = settings.label_smoothing * (kind in SMOOTHED)
            loss, found = preference.dpo(values, mask, reference, loss_type=kind, label_smoothing=smoothing, **common)
        terms.append(weight * loss)
        metrics = found | metrics
    return result(sum(terms[1:], terms[0]), metrics)


class KTO(Preference[KTOSettings]):
    def loss(self, values: Tensor, reference: Tensor | None, batch: Batch) -> LossAndMetrics:
        return preference.kto(
            values,
            batch["mask"],
            batch["desirable"],
            reference,
            kl=batch.get("kl", 0.0),
            beta=self.settings.beta,
            desirable_weight=self.settings.desirable_weight,
            undesirable_weight=self.settings.undesirable_weight,
            num_sequences=batch["num_rows"],
            num_desirable=batch["num_desirable"],
        )

    def prepare(self, step: Step, loader: Any, done: int) -> Step:
        step = super().prepare(step, loader, done)
        assert isinstance(step, SequenceStep)
        absent = [name for name, label in (("chosen", True), ("rejected", False)) if label not in step.notes]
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
        return (self.ranks.sum(total) / max(len(rows) * self.ranks.layout.cp, 1)).clamp(min=0)


def mismatched(documents: list[Document], loader: SequenceLoader) -> list[Document]:
    """Each prompt, with the answer of the nearest document before it, in a ring, that has another prompt."""
    corpus = loader.corpus
    split = [(document, int(document.trained.argmax())) for document in documents]
    # An answer of several turns may hold images, whose tokens cannot be moved without them.
    split = [(document, start) for document, start in split if corpus.image_id not in document.ids[start:]]
    prompts = [(document.ids[:start].tobytes(), list(document.images)) for document, start in split]
    found, other = {}, None
    for index in [*range(len(split))] * 2:  # the second pass covers those before the first change of prompt
        if prompts[index] != prompts[index - 1]:
            other = split[index - 1]
        if other is not None:
            (own, end), (theirs, start) = split[index], other
            ids = np.concatenate([own.ids[:end], theirs.ids[start:]])
            trained = np.concatenate([own.trained[:end], theirs.trained[start:]])
            found[index] = Document(ids[: corpus.max_length], trained[: corpus.max_length], own.images)
    return [found[index] for index in sorted(found)]
