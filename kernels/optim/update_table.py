"""The table through which one launch of an optimizer's kernel reaches many tensors.

A row holds everything that changes between steps, so that a launch in a CUDA graph can follow the schedule.
"""

from __future__ import annotations

import math
import zlib
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from liger_models.kernels.runtime import upload, use_triton
from liger_models.kernels.runtime.language import INTERPRETED, jit, tl

# A row's columns: the rounding's seed, the tensor's offset, its index in `grad_scale`, six addresses and six floats.
SEED, OFFSET, SCALE_INDEX, ADDRESSES, CONSTANTS = map(tl.constexpr, (0, 1, 2, 3, 9))
ENTRIES = tl.constexpr(12)  # an even number keeps every row aligned

Row = list[int]  # up to the floats, and with the tensor's key in place of the seed


class StepOptions(NamedTuple):
    """The options of `adamw_update`."""

    step: int  # from 1
    lr: float
    betas: tuple[float, float]
    eps: float
    weight_decay: float

    def seed(self, key: int) -> int:
        return zlib.crc32(f"{key} {self.step}".encode()) >> 1

    def constants(self) -> tuple[float, float, float, float, float, float]:
        """The decay factor, the step size, 1 - beta1, 1 - beta2, the second moment's bias correction, and `eps`."""
        first, second = self.betas
        rate, correction = self.lr / (1 - first**self.step), 1 / math.sqrt(1 - second**self.step)
        return 1.0 - self.lr * self.weight_decay, rate, 1.0 - first, 1.0 - second, correction, float(self.eps)


@jit
def address(row_ptr: tl.tensor, INDEX: tl.constexpr, dtype: tl.constexpr, ALIGNMENT: tl.constexpr) -> tl.tensor:
    return tl.multiple_of(tl.load(row_ptr + ADDRESSES + INDEX).to(tl.pointer_type(dtype)), ALIGNMENT)


@jit
def constants(row_ptr: tl.tensor) -> tuple[tl.tensor, ...]:
    at = (row_ptr + CONSTANTS).to(tl.pointer_type(tl.float32))
    return tl.load(at), tl.load(at + 1), tl.load(at + 2), tl.load(at + 3), tl.load(at + 4), tl.load(at + 5)


class DeviceTable:
    """A table on one device. A CUDA graph may `take` rows of it, and is replayed after each `upload`."""

    def __init__(self, capacity: int, device: torch.device) -> None:
        self.table, self.taken = torch.empty(capacity, int(ENTRIES), dtype=torch.int64, device=device), list[Row]()

    def take(self, rows: list[Row]) -> Tensor:
        self.taken += rows
        return self.table[len(self.taken) - len(rows) : len(self.taken)]

    def upload(self, step: StepOptions) -> None:
        if not self.taken:
            return
        floats = np.array(step.constants(), np.float32).view(np.uint64).tolist()
        entries = np.array([[step.seed(key), *rest, *floats] for key, *rest in self.taken], np.uint64)
        upload(entries.view(np.int64), self.table[: len(entries)])


class UpdateTable:
    """Sorts updates into launches. An update is a tuple of the weight and other tensors, a `key` and an `offset`."""

    def __init__(self, step: StepOptions, count: int, grad_scale: Tensor | None) -> None:
        self.step, self.grad_scale = step, grad_scale
        self.per_update = grad_scale is not None and grad_scale.numel() != 1
        fits = grad_scale is not None and grad_scale.shape == (count,) and grad_scale.is_contiguous()
        if count and self.per_update and not fits:
            raise ValueError(f"grad_scale must hold one value, or {count} in a row: one for each update")
        self.kinds: dict[torch.device, dict[tuple[int, torch.dtype, Hashable], list[tuple[Any, Row]]]] = {}
        self.on_triton: dict[tuple[torch.device, torch.dtype], bool] = {}

    def add(self, update: Any, index: int, kind: Hashable) -> bool:
        """Enters the update at `index` in its list, unless it is for the reference. Those of a `kind` run together."""
        *tensors, key, offset = update
        where = device, dtype = tensors[0].device, tensors[0].dtype
        if where not in self.on_triton:  # the interpreter reads only host memory
            self.on_triton[where] = use_triton(tensors[0]) and not (INTERPRETED and tensors[0].is_cuda)
        if not self.on_triton[where]:
            return False
        addresses = [0 if x is None else x.data_ptr() for x in tensors] + [0] * (6 - len(tensors))
        alignment = 1 if math.gcd(*addresses) % 16 else 16
        group = self.kinds.setdefault(device, {}).setdefault((alignment, dtype, kind), [])
        group.append((update, [key, offset, index * self.per_update, *addresses]))
        return True

    def scale_of(self, index: int) -> Tensor | None:
        return self.grad_scale[index] if self.grad_scale is not None and self.per_update else self.grad_scale

    def launches(self, recorded: DeviceTable | None) -> Iterator[tuple[Any, Tensor, int]]:
        """For each kind: one of its updates, its rows, and the alignment of their addresses."""
        for device, kinds in self.kinds.items():
            rows = recorded or DeviceTable(sum(map(len, kinds.values())), device)
            parts = [rows.take([row for _, row in group]) for group in kinds.values()]
            if recorded is None:
                rows.upload(self.step)
            for ((alignment, *_), group), part in zip(kinds.items(), parts, strict=True):
                yield group[0][0], part, alignment
                torch.autograd.graph.increment_version([update[0] for update, _ in group])
