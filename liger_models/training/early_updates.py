"""Updating matrices inside backward, which frees their gradients long before the step ends."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import zip_longest
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from liger_models.kernels.optim.update_table import Rows

if TYPE_CHECKING:
    from liger_models.training.optimizer import AdamW


def waiting_size(trained: int) -> int:
    """For how many of the `trained` weights the gradients gather, so that few launches update them."""
    return min(2**27, trained // 16)


class EarlyUpdates:
    """`gate` scales every gradient: it is 1, or NaN once anything was not finite. That shows only if `measured`."""

    def __init__(self, optimizer: "AdamW", params: Iterable[Tensor], gate: Tensor, *, measured: bool) -> None:
        self.optimizer, self.gate, self.measured = optimizer, gate, measured
        numbers = {param: number for number, group in enumerate(optimizer.param_groups) for param in group["params"]}
        self.groups = {p: numbers[p] for p in params if p in numbers and p.ndim > 1 and p.numel()}
        self.norms: dict[Tensor, Tensor | None] = {}  # of the gradients that have been used up
        self._waiting: dict[tuple[int, bool], list[Any]] = {}  # by group, and by the kind of their moments
        self._size = 0

    @contextmanager
    def active(self) -> Iterator[None]:
        # Autograd calls these once for a tied weight, when all its uses are summed.
        hooks = [param.register_post_accumulate_grad_hook(self._gather) for param in self.groups]
        outer, self.optimizer.early = self.optimizer.early, self
        try:
            yield
            self._update()
        finally:
            self.optimizer.early = outer
            for hook in hooks:
                hook.remove()

    def _gather(self, param: Tensor) -> None:
        if param.grad is None or self.optimizer.early is not self:
            return
        self._waiting.setdefault((self.groups[param], "exp_avg" in self.optimizer.state[param]), []).append(param)
        self._size += param.numel()
        if self._size >= waiting_size(self.optimizer.size):
            self._update()

    @torch.no_grad()
    def _update(self) -> None:
        for (number, _), params in self._waiting.items():
            scale, norms = self.gate, tuple[Tensor, ...]()
            if self.measured:
                norms = torch._foreach_norm([param.grad for param in params], 2, dtype=torch.float32)
                self.gate += torch.stack(norms).sum() * 0
                if shared := self.optimizer.shared_norm:
                    limits = [shared * math.sqrt(param.numel() / self.optimizer.size) for param in params]
                    scale = self.gate / torch.stack(torch._foreach_div(norms, limits)).clamp(min=1)
            self.optimizer.update(params, self.optimizer.param_groups[number], scale, self._rows(number))
            for param, norm in zip_longest(params, norms):
                self.norms[param], param.grad = norm, None
        self._waiting, self._size = {}, 0

    def _rows(self, number: int) -> Rows | None:
        return None


class RecordedUpdates(EarlyUpdates):
    """The updates of some `params` as part of a CUDA graph. While it is recorded, the gate is NaN."""

    def __init__(self, optimizer: "AdamW", params: Sequence[Tensor], *, measured: bool) -> None:
        super().__init__(optimizer, params, params[0].new_full((), math.nan, dtype=torch.float32), measured=measured)
        self.tables = [Rows(len(params), params[0].device) for _ in optimizer.param_groups]

    def _rows(self, number: int) -> Rows | None:
        return self.tables[number] if self.gate.is_cuda and torch.cuda.is_current_stream_capturing() else None

    def replay(self, graph: Callable[[], None]) -> None:
        early = self.optimizer.early
        if early is None or early.measured != self.measured:
            raise RuntimeError(
                "This graph updates weights, so it needs the optimizer's backward, in a step of one micro-batch, with "
                f"a max_norm of {'inf' if self.measured else 'None'}."
            )
        for table, group in zip(self.tables, self.optimizer.param_groups, strict=True):
            table.upload(self.optimizer.next_step(group))
        self.gate.copy_(early.gate)
        graph()
        early.gate.copy_(self.gate)
        early.norms |= self.norms
        torch.autograd.graph.increment_version(list(self.groups))
