"""Keeping one tensor of each layer in host memory until backward. The copies run beside the layers, on a second stream.

Device memory is allocated and freed on the main stream alone, which first waits for any copy that touches it. So the
allocator needs no `record_stream`, and what it holds does not depend on how far the host has run ahead.
"""

import functools
import os
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor


@functools.cache
def _side_stream(device: torch.device) -> Any:
    return torch.get_device_module(device).Stream(device)


def start_copy(source: Tensor, target: Tensor) -> Callable[[], None] | None:
    """Returns the call with which the main stream waits for the copy. One of the two tensors is on the host."""
    gpu = target.device if source.is_cpu else source.device
    if gpu.type == "cpu":
        target.copy_(source)
    if gpu.type in ("cpu", "meta"):
        return None
    module, side = torch.get_device_module(gpu), _side_stream(gpu)
    main = module.current_stream(gpu)
    side.wait_stream(main)
    with module.stream(side):
        target.copy_(source, non_blocking=True)
    return functools.partial(main.wait_event, side.record_event())


class Offloaded:
    """A tensor leaves the device when the next is sent, and starts back when backward asks for that next one."""

    _wait: Callable[[], None] | None = None

    def __init__(self, x: Tensor, host: Tensor, earlier: "Offloaded | None") -> None:
        self._device, self._host, self._earlier = x.device, host, earlier
        self._tensor: Tensor | None = x.detach()
        self._wait = start_copy(self._tensor, host)
        if earlier is not None:
            earlier.settle()
            earlier._tensor = None

    def get(self) -> Tensor:
        self._fetch()
        self.settle()
        if self._earlier is not None:
            self._earlier._fetch()
        assert self._tensor is not None
        return self._tensor

    def _fetch(self) -> None:
        if self._tensor is None:
            self._tensor = torch.empty(self._host.shape, dtype=self._host.dtype, device=self._device)
            self._wait = start_copy(self._host, self._tensor)

    def settle(self) -> None:
        if self._wait is not None:
            self._wait()
            self._wait = None

    def __del__(self) -> None:
        self.settle()  # a pass may be abandoned while a copy is under way


class Offloader:
    """Owns a pinned buffer for each layer, so one forward pass must have its backward before the next begins."""

    def __init__(self) -> None:
        self._buffers: dict[int, Tensor] = {}
        self._last: weakref.ref[Offloaded] | None = None  # only autograd keeps them alive

    def for_layer(self, index: int, shape: torch.Size) -> Callable[[Tensor], Offloaded | None]:
        """A function that offloads the first activation of this `shape` that it gets, however often it gets it."""
        sent: list[tuple[Tensor, int, Offloaded]] = []

        def offload(x: Tensor) -> Offloaded | None:
            if x.shape != shape or not x.is_contiguous() or isinstance(x, torch.nn.Parameter):
                return None
            if not sent:
                sent.append((x, x._version, Offloaded(x, self._buffer(index, x), self._last() if self._last else None)))
                self._last = weakref.ref(sent[0][2])
            first, version, offloaded = sent[0]
            same = x.untyped_storage()._cdata == first.untyped_storage()._cdata and x._version == version
            return offloaded if same and x.storage_offset() == first.storage_offset() else None

        return offload

    def _buffer(self, index: int, x: Tensor) -> Tensor:
        if index not in self._buffers or len(self._buffers[index]) < x.numel():
            pinned = not (x.is_cpu or x.is_meta)
            self._buffers[index] = torch.empty(x.numel(), dtype=x.dtype, device="cpu", pin_memory=pinned)
        return self._buffers[index][: x.numel()].view(x.shape)


def host_bytes() -> int:
    """This process's part of a third of the machine's memory, or of its container's limit."""
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else 16 * 2**30
    for path in map(Path, ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")):
        if os.access(path, os.R_OK) and (limit := path.read_text().strip()).isdigit():
            total = min(total, int(limit))
    return total // (3 * int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
