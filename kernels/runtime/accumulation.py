"""Letting a matmul add a weight's gradient onto `.grad` itself, which spares autograd's pass over both."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor


class _Scope(threading.local):
    active = False


_scope = _Scope()


@contextmanager
def adding_to_gradients() -> Iterator[None]:
    """For a forward pass that is followed by one plain `backward()`, with no `.grad` replaced in between."""
    before, _scope.active = _scope.active, True
    try:
        yield
    finally:
        _scope.active = before


def running_sum(weight: Tensor) -> Tensor | None:
    """In forward: the tensor that backward may add `weight`'s gradient onto, instead of returning it."""
    if torch.compiler.is_compiling() or not (_scope.active and weight.is_leaf and weight.requires_grad):
        return None
    watched = weight._backward_hooks or weight._post_accumulate_grad_hooks
    return None if watched or weight.grad is None or weight.grad.dtype != weight.dtype else weight.grad
