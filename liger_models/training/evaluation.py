"""An objective's metrics without training."""

import math
from collections.abc import Iterable
from functools import partial

import torch
from torch import nn

from liger_models.data import Step
from liger_models.training.objective import Metrics, Objective, add_metrics, to_device
from liger_models.training.parallel import Ranks, reshard
from liger_models.training.reducing import over_ranks


@torch.no_grad()
def evaluate(model: nn.Module, steps: Iterable[Step], objective: Objective, ranks: Ranks) -> dict[str, float]:
    """The means over all the labels in `steps`, on all ranks, without dropout."""
    was_training = model.training
    model.eval()
    totals: Metrics = {}
    num_labels, host_metrics = 0, dict[str, float | None]()

    def add(step: Step) -> None:
        for batch in step.batches:
            add_metrics(totals, objective(model, to_device(batch, ranks.device), 1))

    for step in steps:
        num_labels, host_metrics = (
            num_labels + step.num_labels,
            step.metrics,
        )  # a task with metrics of its own has one step
        if ranks.sharded:
            add(step)
        else:  # no other rank waits inside, so all can stop together, and save, if one fails
            ranks.on_each(partial(add, step))
    model.train(was_training)
    reshard(model)
    sums = over_ranks(torch.stack([total.float() for total in totals.values()]), list(totals), ranks)
    return with_host_metrics(dict(zip(totals, (sums / max(num_labels, 1)).tolist(), strict=True)), host_metrics)


def with_host_metrics(metrics: dict[str, float], host_metrics: dict[str, float | None]) -> dict[str, float]:
    """Adds a `Step`'s own metrics to those of the objective."""
    return {name: value for name, value in (metrics | host_metrics).items() if value is not None}


def require_finite(metrics: dict[str, float], step: int) -> dict[str, float]:
    for name, value in metrics.items():
        if not math.isfinite(value):
            raise FloatingPointError(
                f"{name} is {value} at step {step}. Try a lower --learning-rate or more --warmup-steps."
            )
    return metrics
