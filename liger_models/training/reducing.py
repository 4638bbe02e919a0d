"""A step's metrics from those of its micro-batches and ranks. Partial means add up, and extremes do not."""

from collections.abc import Callable, Sequence
from functools import reduce

import torch
from torch import Tensor

from liger_models.training.parallel import Ranks


def reducer(name: str) -> Callable[[Tensor, Tensor], Tensor]:
    """How two parts of this metric combine. TRL names an extreme as in `max_reward` or `.../max`."""
    for word, function in ("max", torch.maximum), ("min", torch.minimum):
        if name.startswith(f"{word}_") or name.endswith(f"/{word}"):
            return function
    return torch.add


def over_ranks(table: Tensor, names: Sequence[str], ranks: Ranks) -> Tensor:
    """Combines the ranks' `table` [..., names] in one collective."""
    if not ranks.joined:
        return table
    parts = table.new_zeros(ranks.world_size, *table.shape)
    parts[ranks.rank] = table
    columns = ranks.sum(parts).unbind(-1)
    return torch.stack([reduce(reducer(name), column) for name, column in zip(names, columns, strict=True)], -1)
