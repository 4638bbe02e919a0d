"""Keeping one tensor of each layer in host memory until backward. The copies run beside the layers, on a second stream.

Device memory is allocated and freed on the main stream alone, which first waits for any copy that touches it. So the
allocator needs no `record_stream`, and what it holds does not depend on how far the host has run ahead.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


@functools.cache
def _side_stream(device: torch.device) -> Any:
    return torch.get_device_module(device).Stream(device)


def start_copy(source: Tensor, device: torch.device) -> tuple[Tensor, Callable[[], None] | None]:
    """A copy on `device`, and the call with which the main stream waits for it. One of the two devices is the host."""
    gpu = device if source.is_cpu else source.device
    if gpu.type == "cpu":
        return source.clone(), None
    target = torch.empty(source.shape, dtype=source.dtype, device=device, pin_memory=device.type == "cpu")
    module, side = torch.get_device_module(gpu), _side_stream(gpu)
    main = module.current_stream(gpu)
    side.wait_stream(main)
    with module.stream(side):
        target.copy_(source, non_blocking=True)
    return target, functools.partial(main.wait_event, side.record_event())


class Offloaded:
    """A tensor leaves the device when the next is sent, and starts back when backward asks for that next one."""

    _wait: Callable[[], None] | None = None

    def __init__(self, x: Tensor, earlier: "Offloaded | None") -> None:
        self._device, self._earlier = x.device, earlier
        self._tensor: Tensor | None = x.detach()
        self._host, self._wait = start_copy(self._tensor, torch.device("cpu"))
        if earlier is not None:
            earlier._settle()
            earlier._tensor = None

    def get(self) -> Tensor:
        self._fetch()
        self._settle()
        if self._earlier is not None:
            self._earlier._fetch()
        assert self._tensor is not None
        return self._tensor

    def _fetch(self) -> None:
        if self._tensor is None:
            self._tensor, self._wait = start_copy(self._host, self._device)

    def _settle(self) -> None:
        if self._wait is not None:
            self._wait()
            self._wait = None

    def __del__(self) -> None:
        self._settle()  # a pass may be abandoned while a copy is under way


class Offloader:
    """Links the tensors that one forward pass sends."""

    _last: "weakref.ref[Offloaded] | None" = None  # only autograd keeps them alive

    def first_of(self, shape: torch.Size) -> Callable[[Tensor], Offloaded | None]:
        """For one layer: sends the first activation of this `shape` that it is shown, however often that is."""
        sent: list[tuple[Tensor, int, Offloaded]] = []

        def send(x: Tensor) -> Offloaded | None:
            if x.shape != shape or not x.is_contiguous() or isinstance(x, torch.nn.Parameter):
                return None
            if not sent:
                sent.append((x, x._version, Offloaded(x, self._last() if self._last else None)))
                self._last = weakref.ref(sent[0][2])
            first, version, offloaded = sent[0]
            same = x.untyped_storage()._cdata == first.untyped_storage()._cdata and x._version == version
            return offloaded if same and x.storage_offset() == first.storage_offset() else None

        return send
