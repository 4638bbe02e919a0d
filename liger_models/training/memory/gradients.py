"""Summing gradients over micro-batches."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any, Self

import torch
from torch import Tensor

from liger_models.kernels.optim.compensated_add import compensated_add
from liger_models.training.optimizer import local
from liger_models.weights.filling import is_sharded

PLAIN_ADDITIONS = 8  # this many bf16 gradients sum to within 0.4% of their float32 sum
LARGE = 2**22  # from this many elements on, one launch for each micro-batch costs little beside the memory it saves


@contextmanager
def accumulating_in_place(params: Collection[Any]) -> Iterator[None]:
    """Inside, a projection's backward adds onto `.grad` in its matmul. See `labels.gradient_to_add_to`."""
    for param in params:
        param.accumulates_in_place = True
    try:
        yield
    finally:
        for param in params:
            param.accumulates_in_place = False


def extra_bytes(param: Tensor, micro_batches: int, *, hooked: bool) -> int:
    """What `GradientSums` needs beyond one gradient. CUDA graphs and FSDP2 make gradients that are not `hooked`."""
    if micro_batches <= PLAIN_ADDITIONS or not _needs_sum(param):
        return 0
    return param.numel() * (1 if hooked and param.numel() >= LARGE else 3)


def _needs_sum(param: Tensor) -> bool:
    return param.requires_grad and param.dtype == torch.bfloat16


class GradientSums:
    """Keeps a compensated sum of each bf16 gradient in a step of more than `PLAIN_ADDITIONS` micro-batches.

    A large gradient moves into its sum as soon as backward has made it. The others gather in `.grad` for that many
    micro-batches first. The sums go back into `.grad` before the last micro-batch, which is then an ordinary one.
    """

    def __init__(self, params: Collection[Any], micro_batches: int, *, hooked: bool = True) -> None:
        self.micro_batches, self.hooked = micro_batches, hooked
        self.params = list(filter(_needs_sum, params)) if micro_batches > PLAIN_ADDITIONS else []
        self.sums: dict[Tensor, tuple[Tensor, Tensor]] = {}
        self.hooks: list[Any] = []

    def __enter__(self) -> Self:
        large = (param for param in self.params if self.hooked and param.numel() >= LARGE and not is_sharded(param))
        self.hooks = [param.register_post_accumulate_grad_hook(self._move) for param in large]
        return self

    def __exit__(self, *_: object) -> None:
        while self.hooks:
            self.hooks.pop().remove()

    def after_backward(self, done: int) -> None:
        """`done` counts the step's micro-batches so far."""
        last_follows = done == self.micro_batches - 1
        if last_follows or (done % PLAIN_ADDITIONS == 0 and done < self.micro_batches):
            for param in self.params:
                self._move(param)
        for param in self.params if self.hooks else ():  # in FP8, k's gradient would keep q's alive after it has moved
            if param.grad is not None and local(param.grad).untyped_storage().nbytes() > local(param.grad).nbytes:
                param.grad = param.grad.clone()
        if last_follows:
            self.__exit__()
            while self.sums:
                param, (param.grad, _) = self.sums.popitem()

    def _move(self, param: Tensor) -> None:
        if param.grad is None:
            return
        if param not in self.sums:
            self.sums[param] = torch.zeros_like(param), torch.zeros_like(local(param), dtype=torch.int8)
        total, remainder = self.sums[param]
        compensated_add(local(total), remainder, local(param.grad))
        param.grad = None
