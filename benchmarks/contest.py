"""One row of the table beside Liger-Kernel: the same inputs, and three ways to compute the same thing."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Contest(NamedTuple):
    """Each function takes `*inputs`, and returns a tensor or a tuple of tensors: the same ones for all three."""

    inputs: Sequence[Tensor]  # those that require a gradient get one. A function may overwrite them.
    ours: Callable[..., Any]
    liger: Callable[..., Any] | None  # None where it cannot run on this machine
    plain: Callable[..., Any] | None  # PyTorch, to be compiled. None where it would not fit in memory.


class Row(NamedTuple):
    build: Callable[..., Contest]  # takes the sizes, and makes its tensors on the default device
    sizes: tuple[int, ...]
    tiny: tuple[int, ...]  # for a run in Triton's interpreter


def on_hopper() -> bool:
    return torch.cuda.is_available() and torch.cuda.get_device_capability()[0] == 9


def leaf(*shape: int, scale: float = 1.0) -> Tensor:
    """A random tensor that requires a gradient. Off a GPU it is float32, since the interpreter lacks bfloat16."""
    dtype = torch.bfloat16 if torch.empty(0).is_cuda else torch.float32
    return torch.randn(*shape, dtype=dtype).mul_(scale).requires_grad_()
