"""Updating matrices inside backward, which frees their gradients long before the step ends."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from liger_models.kernels.optim.update_table import DeviceTable
from liger_models.training.optimizer import AdamW


def gathered_size(trained: int) -> int:
    """For how many of the `trained` weights the gradients gather, so that few launches update them."""
    return min(2**27, trained // 16)


class UpdatesInBackward:
    """The updates of one backward pass. Vectors are left to `optimizer.step`.

    `grad_scale` is 1, or NaN once anything was not finite, which skips all updates. With a `max_norm`, a gradient that
    is not finite sets it. The whole norm is not known yet, so each matrix is clipped to `max_norm` times the square
    root of its fraction of the weights. A CUDA graph can record the updates if they are `recorded`.
    """

    def __init__(self, optimizer: AdamW, grad_scale: Tensor, max_norm: float | None, *, recorded: bool = False) -> None:
        self.optimizer, self.grad_scale, self.max_norm = optimizer, grad_scale, max_norm
        groups = optimizer.param_groups
        matrices = {param for param in optimizer.state if param.ndim > 1 and param.numel()}
        self.groups = {param: n for n, group in enumerate(groups) for param in group["params"] if param in matrices}
        self.size = sum(param.numel() for param in optimizer.state)
        self.tables = [DeviceTable(len(group["params"]), grad_scale.device) for group in groups] if recorded else None
        self.updated: set[Tensor] = set()
        self.norms: list[Tensor] = []  # of the freed gradients
        self._gathered: dict[tuple[int, bool], list[Any]] = {}  # by group, and by the kind of their moments
        self._gathered_size = 0

    @contextmanager
    def active(self) -> Iterator[None]:
        self.updated, self.norms = set(), []
        # Autograd calls these once for a tied weight, when all its uses are summed.
        hooks = [param.register_post_accumulate_grad_hook(self._gather) for param in self.groups]
        try:
            yield
            self._update()
        finally:
            for hook in hooks:
                hook.remove()

    def before_replay(self) -> None:
        """Gives the recorded launches this step's learning rate and seeds."""
        for table, group in zip(self.tables or (), self.optimizer.param_groups, strict=False):
            table.upload(self.optimizer.next_step(group))

    def _gather(self, param: Tensor) -> None:
        if param.grad is None:
            return
        self._gathered.setdefault((self.groups[param], "exp_avg" in self.optimizer.state[param]), []).append(param)
        self._gathered_size += param.numel()
        if self._gathered_size >= gathered_size(self.size):
            self._update()

    @torch.no_grad()
    def _update(self) -> None:
        for (number, _), params in self._gathered.items():
            scale = self.grad_scale
            if self.max_norm is not None:
                norms = torch._foreach_norm([param.grad for param in params], 2, dtype=torch.float32)
                self.norms += norms
                self.grad_scale += torch.stack(norms).sum() * 0
                if self.max_norm < math.inf:
                    limits = [self.max_norm * math.sqrt(param.numel() / self.size) for param in params]
                    scale = self.grad_scale / torch.stack(torch._foreach_div(norms, limits)).clamp(min=1)
            self.updated.update(params)
            capturing = self.tables and self.grad_scale.is_cuda and torch.cuda.is_current_stream_capturing()
            table = self.tables[number] if self.tables and capturing else None
            self.optimizer.update(params, self.optimizer.param_groups[number], scale, table)
            for param in params:
                param.grad = None
        self._gathered, self._gathered_size = {}, 0
