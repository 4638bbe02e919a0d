"""A user's `compute_loss` as an `Objective`. It may read values, so it runs in no graph, nor on the meta device."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from liger_models.training.objective import Batch, Count, Metrics, Objective, next_token_loss
from liger_models.training.reducing import reducer

ComputeLoss = Callable[..., Any]


def as_objective(compute_loss: ComputeLoss) -> Objective:
    """`compute_loss(model, inputs)` returns the mean over its micro-batch, which counts for its share of the labels.

    `num_items_in_batch` is that micro-batch's own count, so a loss is right whether it uses the number or not.
    """
    try:
        signature = inspect.signature(compute_loss)
        takes_count = any(
            p.name == "num_items_in_batch" or p.kind == p.VAR_KEYWORD for p in signature.parameters.values()
        )
        signature.bind(None, None, **{"num_items_in_batch": 1} if takes_count else {})
    except TypeError as error:
        raise TypeError(
            f"compute_loss must be a function of (model, inputs), and may take num_items_in_batch: {error}."
        ) from None

    def objective(model: Any, batch: Batch, num_labels: Count) -> Metrics:
        if not (count := len(batch["label_index"])):  # a mean over nothing is NaN
            zero = next_token_loss(model, batch, num_labels)["loss"]
            return {name: zero if name == "loss" else zero.detach() for name in names or ["loss"]}
        result = compute_loss(model, _inputs(batch), **{"num_items_in_batch": count} if takes_count else {})
        metrics = _metrics(result)
        if metrics["loss"].grad_fn is None and model.training:
            raise ValueError("compute_loss returned a loss that has no gradient. Do not detach it, or call .item().")
        names[:] = names or metrics
        if metrics.keys() != set(names):
            raise ValueError(f"compute_loss must always return the same keys, not {names} and then {list(metrics)}.")
        return {name: x * (count / num_labels) if reducer(name) is torch.add else x for name, x in metrics.items()}

    names: list[str] = []
    return objective


def with_logits(model: Any, batch: Batch, num_labels: Count) -> Metrics:
    """Stands in for a user's loss when memory is planned: the usual one, which builds every logit in float32."""
    inputs = _inputs(batch)
    labels = inputs.pop("labels")
    return {"loss": F.cross_entropy(model(**inputs).logits.flatten(0, 1).float(), labels.flatten())}


def _inputs(batch: Batch) -> dict[str, Any]:
    """As transformers' collators give them. No document's last token has a target, so none rolls into the next."""
    inputs = {name: value for name, value in batch.items() if name not in ("shift_labels", "label_index")}
    return inputs | {"labels": batch["shift_labels"].roll(1, -1)}


def _metrics(result: Any) -> Metrics:
    """The loss, and any other numbers of a dict or of the model's output."""
    values = result if isinstance(result, Mapping) else {"loss": result}
    if not isinstance(loss := values.get("loss"), Tensor) or loss.ndim:
        found = f"a tensor of shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else f"a {type(loss).__name__}"
        raise TypeError(f"compute_loss must return a 0-dim tensor, or a dict with one under 'loss', not {found}.")
    numbers = {name: loss.new_full((), x) if isinstance(x, int | float) else x for name, x in values.items()}
    return {name: x for name, x in numbers.items() if isinstance(x, Tensor) and not x.ndim}
