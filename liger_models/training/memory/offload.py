"""Keeping saved activations in host memory until backward. The copies run beside the layers, on a second stream.

A layer's tensors leave the device when the next layer ends, and start back when backward reaches that next layer.
Device memory is allocated and freed on the main stream alone, which first waits for any copy that touches it. So the
allocator needs no `record_stream`, and what it holds does not depend on how far the host has run ahead.
"""

import functools
import itertools
import math
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from liger_models.kernels.runtime import cdiv
from liger_models.training.memory.host import pinned

BLOCK = 2**26  # bytes pinned at a time, since torch rounds each pinned allocation up to a power of two


@functools.cache
def _side_stream(device: torch.device) -> Any:
    return torch.get_device_module(device).Stream(device)


def _start_copy(data: Tensor, host: list[Tensor], *, to_host: bool) -> Callable[[], None] | None:
    """Between `data` and its pieces on the `host`. Returns the call with which the main stream waits for the copy."""

    def copy() -> None:
        for piece, other in zip(data.split([len(other) for other in host]), host, strict=True):
            (other if to_host else piece).copy_(piece if to_host else other, non_blocking=True)

    if data.is_cpu:
        copy()
    if data.is_cpu or data.is_meta:
        return None
    module, side = torch.get_device_module(data.device), _side_stream(data.device)
    main = module.current_stream(data.device)
    side.wait_stream(main)
    with module.stream(side):
        copy()
    return functools.partial(main.wait_event, side.record_event())


class Offloaded:
    """The bytes of one storage. `end` is where they end in the offloader's host memory."""

    _wait: Callable[[], None] | None = None

    def __init__(self, data: Tensor, host: list[Tensor], end: int) -> None:
        self._device, self._size, self._host, self.end = data.device, len(data), host, end
        self.data: Tensor | None = data
        self.version = data._version
        self._wait = _start_copy(data, host, to_host=True)

    def leave(self) -> None:
        """What was modified in place stays, so that backward finds that out."""
        self._settle()
        if self.data is not None and self.data._version == self.version:
            self.data = None

    def fetch(self) -> Tensor:
        if self.data is None:
            self.data = torch.empty(self._size, dtype=torch.uint8, device=self._device)
            self._wait = _start_copy(self.data, self._host, to_host=False)
            self.version = self.data._version
        return self.data

    def get(self) -> Tensor:
        data = self.fetch()
        self._settle()
        return data

    def _settle(self) -> None:
        if self._wait is not None:
            self._wait()
            self._wait = None

    def __del__(self) -> None:
        self._settle()  # a pass may be abandoned while a copy is under way


Sent = list[weakref.ref[Offloaded]]  # only autograd keeps them alive


def _alive(sent: Sent) -> Iterator[Offloaded]:
    """The latest first, as backward needs them."""
    return (each for reference in reversed(sent) if (each := reference()) is not None)


class LayerOffload:
    """Takes a layer's saved activations in the order in which they come, while the offloader's credit lasts."""

    def __init__(self, offloader: "Offloader", smallest: int, earlier: Sent) -> None:
        self._offloader, self._smallest, self._earlier = offloader, smallest, earlier
        self._by_storage: dict[tuple[int, int], Offloaded] = {}
        self.sent: Sent = []

    def send(self, x: Tensor) -> Offloaded | None:
        """None if `x` stays on the device. Views of one storage share one copy."""
        storage = x.untyped_storage()
        key, size = (storage._cdata, x._version), storage.nbytes()
        if key in self._by_storage:
            return self._by_storage[key]
        # A weight would stay on the device anyway, and so would a tensor of which each layer reads a slice.
        if not self._smallest <= size <= 2 * x.nbytes or isinstance(x._base, nn.Parameter):
            return None
        data = x.detach().as_strided([size // x.itemsize], [1], 0).view(torch.uint8)
        if (offloaded := self._offloader.store(data)) is not None:
            self._by_storage[key] = offloaded
            self.sent.append(weakref.ref(offloaded))
        return offloaded

    def end_forward(self) -> None:
        self._by_storage = {}
        for offloaded in _alive(self._earlier):
            offloaded.leave()

    def begin_backward(self) -> None:
        for offloaded in _alive(self._earlier):
            offloaded.fetch()
        self._earlier = []


class Offloader:
    """Owns the pinned memory, which it fills as a stack. It frees none, since CUDA graphs hold the addresses."""

    def __init__(self) -> None:
        self.limit: float = math.inf  # bytes
        self._blocks: list[Tensor] = []
        self._stack: Sent = []
        self._last: Sent = []  # by the latest layer
        self._credit = 0  # the bytes that it may still send

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a pickle of the model takes none of the pinned memory along."""
        return Offloader, (), {"limit": self.limit}

    def for_layer(self, x: Tensor, inputs: float, *, carry: bool) -> LayerOffload:
        """The layer may send `inputs` times the bytes of its input `x`, and with `carry` what the last did not use."""
        self._credit = int(inputs * x.nbytes) + min(self._credit, 2 * x.nbytes) * carry
        layer = LayerOffload(self, max(x.nbytes // 2, 1), self._last)
        self._last = layer.sent
        return layer

    def store(self, data: Tensor) -> Offloaded | None:
        """None if the credit or the host has no room."""
        while self._stack and self._stack[-1]() is None:
            self._stack.pop()
        start = next((cdiv(top.end, 512) * 512 for top in _alive(self._stack)), 0)
        end = start + len(data)
        if len(data) > self._credit or end > self.limit or not (data.is_meta or self._reserve(end, data)):
            return None
        self._credit -= len(data)
        cuts = [] if data.is_meta else [start, *range((start // BLOCK + 1) * BLOCK, end, BLOCK), end]
        host = [self._blocks[a // BLOCK][a % BLOCK :][: b - a] for a, b in itertools.pairwise(cuts)]
        offloaded = Offloaded(data, host, end)
        self._stack.append(weakref.ref(offloaded))
        return offloaded

    def _reserve(self, size: int, like: Tensor) -> bool:
        while len(self._blocks) * BLOCK < size:
            if like.is_cuda and torch.cuda.is_current_stream_capturing():  # which does not allow pinning
                return False
            if (block := like.new_empty(BLOCK) if like.is_cpu else pinned((BLOCK,), like.dtype)) is None:
                self.limit = len(self._blocks) * BLOCK
                return False
            self._blocks.append(block)
        return True
