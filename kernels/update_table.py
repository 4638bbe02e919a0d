"""The table through which one launch of an optimizer's kernel reaches many tensors."""

from __future__ import annotations

import math
import zlib
from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from liger_models.kernels.language import INTERPRETED, jit, tl
from liger_models.kernels.runtime import use_triton

OFFSET, SEED, PLACE = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)  # a row's first entries; addresses follow
ADDRESSES = tl.constexpr(3)
ENTRIES = tl.constexpr(10)  # an even number keeps every row aligned


def step_seed(key: int, step: int) -> int:
    return zlib.crc32(f"{key} {step}".encode()) >> 1


@jit
def address(row_ptr: tl.tensor, INDEX: tl.constexpr, dtype: tl.constexpr, ALIGNMENT: tl.constexpr) -> tl.tensor:
    return tl.multiple_of(tl.load(row_ptr + ADDRESSES + INDEX).to(tl.pointer_type(dtype)), ALIGNMENT)


class UpdateTable:
    """An update is a tuple of the weight and other tensors, then a `key` and an `offset`."""

    def __init__(self, step: int, grad_scale: Tensor | None) -> None:
        self.step, self.grad_scale, self.each = step, grad_scale, grad_scale is not None and grad_scale.ndim > 0
        self.kinds: dict[tuple[Any, ...], tuple[list[Any], list[list[int]]]] = {}
        self.takes: dict[tuple[torch.device, torch.dtype], bool] = {}

    def add(self, update: Any, place: int, kind: Hashable) -> bool:
        """Enters the update at `place` in its list, unless it is for the reference. Those of a `kind` run together."""
        *tensors, key, offset = update
        weight = tensors[0]
        where = weight.device, weight.dtype
        if where not in self.takes:  # the interpreter reads only host memory
            self.takes[where] = use_triton(weight) and not (INTERPRETED and weight.is_cuda)
        if not self.takes[where]:
            return False
        addresses = [0 if x is None else x.data_ptr() for x in tensors]
        updates, rows = self.kinds.setdefault((1 if math.gcd(*addresses) % 16 else 16, where, kind), ([], []))
        updates.append(update)
        rows.append([offset, step_seed(key, self.step), place * self.each, *addresses])
        return True

    def for_reference(self, update: Any, place: int) -> tuple[Tensor | None, int, int]:
        """Its gradient's scale, its offset and its seed."""
        scale = self.grad_scale[place] if self.grad_scale is not None and self.each else self.grad_scale
        return scale, update.offset, step_seed(update.key, self.step)

    def launches(self) -> Iterator[tuple[Any, Tensor, int]]:
        """For each kind: one of its updates, its rows on their device, and the alignment of their addresses."""
        if not self.kinds:
            return
        entries = [row for _, rows in self.kinds.values() for row in rows]
        spare = [0] * (int(ENTRIES) - len(entries[0]))
        host = torch.from_numpy(np.array([row + spare for row in entries], np.uint64).view(np.int64))
        tables, start = dict[torch.device, Tensor](), 0
        for (alignment, (device, _), _), (updates, rows) in self.kinds.items():
            if device not in tables:
                source = host if device.type in ("cpu", "meta") else host.pin_memory()
                tables[device] = source.to(device, non_blocking=True)
            yield updates[0], tables[device][start : start + len(rows)], alignment
            torch.autograd.graph.increment_version([update[0] for update in updates])
            start += len(rows)
