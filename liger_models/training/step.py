"""One optimizer step, and the loss of one batch. Nothing here waits for the GPU."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from liger_models.kernels.runtime.accumulation import adding_to_gradients
from liger_models.model import Model
from liger_models.training.gradient_sums import GradientSums
from liger_models.training.optimizer import AdamW

Batch = Mapping[str, Any]
Metrics = dict[str, Tensor]
# What a task is to the trainer: (model, micro-batch, labels in the whole step) -> "loss" and any other metrics.
# Each value is the micro-batch's share, so the sum over micro-batches and ranks is the step's mean.
Objective = Callable[[nn.Module, Batch, int], Metrics]


def next_token_loss(
    model: nn.Module, batch: Batch, num_labels: int, *, accuracy: bool = False, balance: bool | None = None
) -> Metrics:
    """The objective of pre-training and fine-tuning. `balance` adds the routers' loss; None asks the config."""
    out = model(**batch, num_items_in_batch=num_labels, return_token_accuracy=accuracy, output_router_logits=balance)
    return {"loss": out.loss, "mean_token_accuracy": out.token_accuracy} if accuracy else {"loss": out.loss}


def train_step(
    model: nn.Module,
    optimizer: AdamW,
    batches: Iterable[Batch],
    *,
    num_labels: int,
    max_grad_norm: float | None,
    objective: Objective = next_token_loss,
) -> Metrics:
    """Accumulates the gradients of this rank's `batches`, which may be on any device, and updates the weights.

    `num_labels` counts the trained tokens of all micro-batches on all ranks. Returns 0-dim tensors on the model's
    device: this rank's share of the objective's metrics and, unless `max_grad_norm` is None, the whole gradient's
    `grad_norm` before clipping. A step whose norm is not finite leaves the weights as they were.
    """
    device = next(model.parameters()).device
    totals: Metrics = {}
    batches = list(batches)
    with GradientSums(optimizer.state, len(batches)) as sums:
        for number, batch in enumerate(batches, 1):
            if isinstance(model, Model) and number <= len(model.recompute_plans):
                model.recompute_layers(*model.recompute_plans[number - 1])
            with adding_to_gradients():
                metrics = objective(model, to_device(batch, device), max(num_labels, 1))
            optimizer.backward(metrics["loss"], last=number == len(batches), max_norm=max_grad_norm)
            sums.after_backward(number)
            add_metrics(totals, metrics)
    scale = None
    if max_grad_norm is not None:
        totals["grad_norm"], scale = optimizer.clip(max_grad_norm)
    optimizer.step(grad_scale=scale)
    optimizer.zero_grad()
    return totals


def add_metrics(totals: Metrics, metrics: Metrics) -> None:
    for name, value in metrics.items():
        totals[name] = totals[name] + value.detach() if name in totals else value.detach()


def to_device(batch: Batch, device: torch.device) -> Batch:
    def move(tensor: Tensor) -> Tensor:
        if tensor.is_cpu and device.type != "cpu":
            tensor = tensor.pin_memory()  # a copy from pageable memory may wait for the stream
        return tensor.to(device, non_blocking=device.type != "cpu")

    return {name: move(value) if isinstance(value, Tensor) else value for name, value in batch.items()}
