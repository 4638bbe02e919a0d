"""Ops label the outputs that backward could recompute. `training/memory` decides which it does."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Literal, Protocol

import torch
from torch import Tensor

Recomputable = Literal["norm", "mlp", "qkv", "output"]  # the last is attention's output projection


class RecomputePolicy(Protocol):
    kinds: Collection[Recomputable]

    def label(self, outputs: Sequence[Tensor], function: Callable[..., Any], arguments: Sequence[Any]) -> None: ...

    def is_labelled(self, x: Tensor) -> bool: ...


policy: ContextVar[Any] = ContextVar("policy", default=None)  # the `RecomputePolicy` of the running layer


@contextmanager
def applying(active: RecomputePolicy | None) -> Iterator[None]:
    token = policy.set(active)
    try:
        yield
    finally:
        policy.reset(token)


def recomputes(kind: Recomputable) -> bool:
    """Whether backward recomputes this kind of output in the running layer. Only then may an op `label` it."""
    return not torch.compiler.is_compiling() and (active := policy.get()) is not None and kind in active.kinds


def label(outputs: Sequence[Tensor], function: Callable[..., Any], *arguments: Any) -> None:
    """`function(*arguments)` returns new tensors that begin with these `outputs`, with the same strides."""
    policy.get().label(outputs, function, arguments)


def is_labelled(x: Tensor) -> bool:
    return policy.get().is_labelled(x)


def gradient_to_add_to(weight: Tensor) -> Tensor | None:
    """In forward: `weight.grad`, if backward may add onto it in its matmul, which saves autograd's separate add.

    The trainer allows that with `weight.accumulates_in_place`, for a forward pass that one `backward()` follows.
    """
    if torch.compiler.is_compiling() or not getattr(weight, "accumulates_in_place", False):
        return None
    hooked = weight._backward_hooks or weight._post_accumulate_grad_hooks
    return None if hooked or weight.grad is None or weight.grad.dtype != weight.dtype else weight.grad
