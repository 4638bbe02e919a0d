"""Autograd's saved-tensor hooks for one layer: a tensor is kept, replaced by the call that made it, or offloaded."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from liger_models.kernels.runtime import labels
from liger_models.training.memory.offload import Offloaded


class _Call:
    """Runs once in backward. Its outputs live until autograd drops its last reference to them."""

    def __init__(self, function: Callable[..., Any], arguments: list[Any]) -> None:
        self.function, self.arguments = function, arguments

    @cached_property
    def outputs(self) -> Sequence[Tensor]:
        with torch.no_grad():
            return self.function(*[_unpack(x) if isinstance(x, _Packed) else x for x in self.arguments])


class _Recomputed(NamedTuple):
    call: _Call
    output: int
    view: tuple[Any, ...]  # the arguments of `as_strided`


class _Kept(NamedTuple):
    tensor: Tensor
    version: int


_Packed = _Kept | _Recomputed | Offloaded


class SavedTensors:
    """Recomputes the outputs that ops label as one of `kinds`. `offload` may take any other tensor to the host."""

    def __init__(
        self, kinds: Collection[labels.Recomputable], offload: Callable[[Tensor], Offloaded | None] | None
    ) -> None:
        self.kinds, self.offload = kinds, offload
        # By storage. The output is held, so that no other tensor can get its storage's address.
        self._labelled: dict[int, tuple[_Call, int, _Kept]] = {}

    @contextmanager
    def active(self) -> Iterator[None]:
        token = labels.policy.set(self)
        try:
            with torch.autograd.graph.saved_tensors_hooks(self._pack, _unpack):
                yield
        finally:
            labels.policy.reset(token)
            self._labelled, self.offload = {}, None  # autograd may keep the hooks, and so this object

    def label(self, outputs: Sequence[Tensor], function: Callable[..., Any], arguments: Sequence[Any]) -> None:
        call = _Call(function, [self._pack(x) if isinstance(x, Tensor) else x for x in arguments])
        for index, output in enumerate(outputs):
            self._labelled[output.untyped_storage()._cdata] = call, index, _Kept(output, output._version)

    def is_labelled(self, x: Tensor) -> bool:
        return x.untyped_storage()._cdata in self._labelled

    def _pack(self, x: Tensor) -> _Packed:
        if type(x) is torch.nn.Parameter:  # most of what is saved
            return _Kept(x, x._version)
        if found := self._labelled.get(x.untyped_storage()._cdata):
            call, index, output = found
            if x.dtype == output.tensor.dtype and x._version == output.version:  # not changed in place since
                return _Recomputed(call, index, (x.shape, x.stride(), x.storage_offset()))
        return (self.offload and self.offload(x)) or _Kept(x.detach(), x._version)


def _unpack(x: _Packed) -> Tensor:
    if isinstance(x, _Kept):
        if x.tensor._version != x.version:  # autograd leaves this check to the hooks
            raise RuntimeError(f"a {tuple(x.tensor.shape)} tensor that backward needs was modified in place")
        return x.tensor
    return x.call.outputs[x.output].as_strided(*x.view) if isinstance(x, _Recomputed) else x.get()
