"""Masked sums, and partial means, which add up to the step's mean."""

from typing import NamedTuple

import torch
from torch import Tensor

from liger_models.kernels.runtime import upcast

Total = Tensor | int | None  # a count over all the step's micro-batches and ranks; None counts this call's own


class LossAndMetrics(NamedTuple):
    """All 0-dim. Given the step's totals, each adds up over micro-batches and ranks to the step's value."""

    loss: Tensor
    metrics: dict[str, Tensor]


def selected(values: Tensor, mask: Tensor, name: str = "logprobs") -> Tensor:
    """`values` in float32 or wider, and 0 outside the boolean `mask`, whatever they held there."""
    if values.ndim != 2 or values.shape != mask.shape:
        raise ValueError(f"{name} must be [sequences, tokens] like the mask {list(mask.shape)}: {list(values.shape)}")
    return torch.where(mask, upcast(values), 0.0)


def per_sequence(values: Tensor, mask: Tensor, average: bool) -> Tensor:
    sums = selected(values, mask, "logprobs").sum(1)
    return sums / mask.sum(1).clamp(min=1) if average else sums


def _divisor(counted: Tensor, total: Total) -> Tensor | int:
    total = counted.sum() if total is None else total
    return total.clamp(min=1) if isinstance(total, Tensor) else max(total, 1)


def partial_mean(values: Tensor, counted: Tensor, total: Total) -> Tensor:
    """The sum of the `counted` values over `total`. The mean of nothing is 0."""
    return torch.where(counted, values, 0.0).sum() / _divisor(counted, total)


def partial_means(values: dict[str, Tensor], counted: Tensor, total: Total) -> dict[str, Tensor]:
    """The `partial_mean` of each, without a gradient. Stacking them saves launches."""
    stacked = torch.where(counted, torch.stack([x.detach() for x in values.values()]), 0.0)
    return dict(zip(values, (stacked.flatten(1).sum(1) / _divisor(counted, total)).unbind(), strict=True))


def result(loss: Tensor, metrics: dict[str, Tensor]) -> LossAndMetrics:
    return LossAndMetrics(loss, {name: value.detach() for name, value in metrics.items()})
