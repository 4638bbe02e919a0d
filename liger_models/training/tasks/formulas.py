"""The loss that a task's flags ask for, from the log-probs of a batch that `SequenceLoader` dealt."""

from typing import Any

from torch import Tensor

from liger_models.losses import preference
from liger_models.losses.grpo import grpo
from liger_models.losses.reductions import LossAndMetrics, partial_mean, result
from liger_models.training.objective import Batch

SMOOTHED = ("sigmoid", "robust", "exo_pair")  # the pair losses that have label smoothing


def sequence_loss(settings: Any, logprobs: Tensor, reference: Tensor | None, batch: Batch) -> LossAndMetrics:
    """`logprobs` and the `reference`'s are [sequences, most labels]."""
    mask, rows, beta = batch["mask"], batch["num_rows"], settings.beta
    if settings.task == "kto":
        return preference.kto(
            logprobs,
            mask,
            batch["desirable"],
            reference,
            kl=batch.get("kl", 0.0),
            beta=beta,
            desirable_weight=settings.desirable_weight,
            undesirable_weight=settings.undesirable_weight,
            num_sequences=rows,
            num_desirable=batch["num_desirable"],
        )
    if settings.task == "grpo":
        (kind,), high = settings.loss_type, settings.epsilon_high
        return grpo(
            logprobs,
            mask,
            batch["advantages"],
            batch.get("old_logprobs"),
            reference,
            beta=beta,
            loss_type=kind,
            epsilon_low=settings.epsilon,
            epsilon_high=settings.epsilon if high is None else high,
            max_completion_length=settings.max_completion_length if kind == "dr_grpo" else None,
            importance_sampling_level=settings.importance_sampling_level,
            use_bias_correction_kl=bool(settings.use_bias_correction_kl),
            num_sequences=rows,
            num_items_in_batch=batch["num_scored"],
        )

    common = {"beta": beta, "num_pairs": rows, "num_items_in_batch": batch["num_chosen"]}
    if settings.task == "orpo":
        return preference.orpo(logprobs, mask, nll_mask=batch["scored"], **common)
    if settings.task == "dpo":
        return _weighted_dpo(settings, logprobs, reference, mask, common)
    common |= {"alpha": settings.cpo_alpha, "label_smoothing": settings.label_smoothing}
    if settings.task == "simpo":
        return preference.simpo(logprobs, mask, gamma=settings.simpo_gamma, **common)
    return preference.dpo(logprobs, mask, None, loss_type=settings.loss_type[0], **common)


def _weighted_dpo(
    settings: Any, logprobs: Tensor, reference: Tensor | None, mask: Tensor, common: dict[str, Any]
) -> LossAndMetrics:
    """The weighted sum of the loss types. The metrics are those of the first that compares a pair."""
    terms, metrics, pairs = [], dict[str, Tensor](), len(mask) // 2
    for kind, weight in zip(settings.loss_type, settings.loss_weights or [1.0] * len(settings.loss_type), strict=True):
        if kind == "sft":
            loss = partial_mean(-logprobs[:pairs], mask[:pairs], common["num_items_in_batch"])
            found = {"nll_loss": loss}
        else:
            smoothing = settings.label_smoothing * (kind in SMOOTHED)
            loss, found = preference.dpo(logprobs, mask, reference, loss_type=kind, label_smoothing=smoothing, **common)
        terms.append(weight * loss)
        metrics = found | metrics
    return result(sum(terms[1:], terms[0]), metrics)
