"""What a task is to the training step: a function from a micro-batch to its loss and metrics."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from liger_models.kernels.runtime import upload
from liger_models.training.reducing import reducer

Batch = Mapping[str, Any]
Metrics = dict[str, Tensor]
Count = Tensor | int  # a tensor in a CUDA graph, which would keep the first value of a number
# (model, micro-batch, labels in the whole step) -> "loss" and any other metrics. Each value is the micro-batch's
# partial mean, so the sum over micro-batches and ranks is the step's mean.
Objective = Callable[[Any, Batch, Count], Metrics]


def next_token_loss(
    model: nn.Module, batch: Batch, num_labels: Count, *, accuracy: bool = False, balance: bool | None = None
) -> Metrics:
    """The objective of pre-training and fine-tuning. `balance` adds the routers' loss; None asks the config."""
    out = model(**batch, num_items_in_batch=num_labels, return_token_accuracy=accuracy, output_router_logits=balance)
    return {"loss": out.loss, "mean_token_accuracy": out.token_accuracy} if accuracy else {"loss": out.loss}


def shared_by(objective: Objective, ranks: int) -> Objective:
    """Under context parallelism, that many `ranks` each return the whole micro-batch's values."""

    def part(model: Any, batch: Batch, num_labels: Count) -> Metrics:
        metrics = objective(model, batch, num_labels)
        return {name: x / ranks if reducer(name) is torch.add else x for name, x in metrics.items()}

    return objective if ranks == 1 else part


def add_metrics(totals: Metrics, metrics: Metrics) -> None:
    for name, value in metrics.items():
        totals[name] = reducer(name)(totals[name], value.detach()) if name in totals else value.detach()


def to_device(batch: Batch, device: torch.device) -> Batch:
    return {name: upload(value, device) if isinstance(value, Tensor) else value for name, value in batch.items()}
