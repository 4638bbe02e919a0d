"""Keeps the weights at a whole, finite step while the host runs ahead of the GPU."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from liger_models.training.optimizer import AdamW


class UpdateGuard:
    """Once a gradient norm is not finite, no later step changes a weight. That takes no host synchronisation."""

    def __init__(self, optimizer: AdamW, device: torch.device) -> None:
        self.optimizer = optimizer
        self.gate = torch.ones((), dtype=torch.float32, device=device)  # scales every gradient: 1, or NaN
        self.half_applied = False  # whether only some of the weights have had the latest update

    @contextmanager
    def step(self) -> Iterator[None]:
        """Around one optimizer step, with its forward and backward passes."""
        optimizer, update, started = self.optimizer, self.optimizer.update, False

        def noted_update(*args: Any, **options: Any) -> None:
            nonlocal started
            started = True
            update(*args, **options)

        optimizer._gate, optimizer.update = self.gate, noted_update  # type: ignore[method-assign]
        try:
            yield
        except BaseException:
            self.half_applied = started or bool(optimizer._updated)  # a CUDA graph updates without calling `update`
            raise
        finally:
            del optimizer.update

    def close_unless_finite(self, grad_norm: Tensor) -> None:
        self.gate += grad_norm * 0
