"""A model's log-probs of a dealt batch, without logits."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from liger_models.architectures.vision import IMAGE_ARGUMENTS
from liger_models.kernels.losses.linear_cross_entropy import CHUNK_ROWS
from liger_models.kernels.losses.logprobs import linear_token_logprobs
from liger_models.model import Model
from liger_models.training.objective import Batch
from liger_models.training.tasks.reference import Reference

_INPUTS = ("input_ids", "position_ids", "shift_labels", "label_index", *IMAGE_ARGUMENTS)


def inputs(batch: Batch) -> dict[str, Any]:
    """The part of a batch that is the model's keywords."""
    tree: dict[str, Any] = {}
    if "shared_prefixes" in batch:  # a CUDA graph makes a tensor of every value, so the host knows only keys and shapes
        sequences = len(batch["scored"]) if "scored" in batch else None  # 0 on a rank that has only a filler
        tree = {"shared_prefixes": True, "max_forks": batch.get("planned_forks", sequences)}
    return {name: batch[name] for name in _INPUTS if name in batch} | tree


def token_scores(model: Model, hidden: Tensor, labels: Tensor, **options: Any) -> Any:
    """`linear_token_logprobs` through the model's head. It belongs inside a `score`, where the head is whole."""
    x, weight = model.head_operands(hidden)
    # Backward starts here, so a trained head keeps its logits: as many as take the memory of its cross-entropy, which
    # holds a chunk of them and a float32 gradient.
    kept = 0 if model.low_memory_loss else CHUNK_ROWS * len(weight) + 2 * weight.numel()
    options |= {"softcap": model.config.text.logit_softcap, "keep_logits": kept, "detach_entropy": True}
    scores = linear_token_logprobs(x, weight, labels, skip_ignored=False, **options)
    return model.gather_labelled(scores) if isinstance(scores, Tensor) else tuple(map(model.gather_labelled, scores))


def by_sequence(values: Tensor, batch: Batch) -> Tensor:
    """[labels] → [sequences, most labels], with 0 where a sequence has no more."""
    scored = batch["scored"]
    # Labels that only pad the batch go to one more slot, which is dropped.
    slots = torch.nonzero_static(scored.flatten(), size=len(values), fill_value=scored.numel())[:, 0]
    return values.new_zeros(scored.numel() + 1).index_copy(0, slots, values)[:-1].view(scored.shape)


@torch.no_grad()
def map_hidden_states(model: Model, batch: Batch, function: Callable[[Tensor, Tensor], Any]) -> Any:
    """What `function` makes of the labelled tokens' hidden states and their labels, without gradients."""
    return model(**inputs(batch), output_router_logits=False, score=lambda *scored: {"result": function(*scored)})[
        "result"
    ]


def logprobs(model: Model, batch: Batch, temperature: float = 1.0) -> Tensor:
    """[sequences, most labels], without gradients."""
    values = map_hidden_states(
        model, batch, lambda hidden, labels: token_scores(model, hidden, labels, temperature=temperature)
    )
    return by_sequence(values, batch)


def reference_logprobs(reference: Reference, batch: Batch, temperature: float = 1.0) -> Tensor:
    with reference() as model:
        return logprobs(model, batch, temperature)
