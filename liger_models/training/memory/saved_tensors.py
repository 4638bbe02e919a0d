"""Autograd's saved-tensor hooks for one layer: a tensor is kept, replaced by the call that made it, or offloaded."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from liger_models.kernels.runtime import labels
from liger_models.training.memory.offload import LayerOffload, Offloaded


class _Call:
    """Runs in backward, and again only if an output was overwritten. They live as long as autograd refers to them."""

    def __init__(self, function: Callable[..., Any], arguments: list[Any]) -> None:
        self.function, self.arguments = function, arguments
        self.outputs: list[_Kept] = []

    def output(self, index: int) -> Tensor:
        if not self.outputs or self.outputs[index].tensor._version != self.outputs[index].version:
            with torch.no_grad():
                outputs = self.function(*[_unpack(x) if isinstance(x, _Packed) else x for x in self.arguments])
            self.outputs = [_Kept(x, x._version if x is not None else 0) for x in outputs]
        return self.outputs[index].tensor


class _Recomputed(NamedTuple):
    call: _Call
    output: int
    view: tuple[Any, ...]  # the arguments of `as_strided`


class _Kept(NamedTuple):
    tensor: Tensor
    version: int


class _Sent(NamedTuple):
    storage: Offloaded
    dtype: torch.dtype
    view: tuple[Any, ...]


_Packed = _Kept | _Recomputed | _Sent


class SavedTensors:
    """Recomputes the outputs that ops label as one of `kinds`. `offload` may take any other tensor to the host."""

    def __init__(self, kinds: Collection[labels.Recomputable], offload: LayerOffload | None) -> None:
        self.kinds, self.offload = kinds, offload
        # By storage. The output is held, so that no other tensor can get its storage's address.
        self._labelled: dict[int, tuple[_Call, int, _Kept]] = {}

    @contextmanager
    def active(self) -> Iterator[None]:
        try:
            with labels.applying(self), torch.autograd.graph.saved_tensors_hooks(self._pack, self._unpack):
                yield
        finally:
            self._labelled = {}  # autograd keeps the hooks, and so this object
            if self.offload:
                self.offload.end_forward()

    def label(self, outputs: Sequence[Tensor], function: Callable[..., Any], arguments: Sequence[Any]) -> None:
        call = _Call(function, [self._pack(x) if isinstance(x, Tensor) else x for x in arguments])
        for index, output in enumerate(outputs):
            self._labelled[output.untyped_storage()._cdata] = call, index, _Kept(output, output._version)

    def is_labelled(self, x: Tensor) -> bool:
        return x.untyped_storage()._cdata in self._labelled

    def _pack(self, x: Tensor) -> _Packed:
        if isinstance(x, torch.nn.Parameter):  # most of what is saved
            return _Kept(x, x._version)
        if found := self._labelled.get(x.untyped_storage()._cdata):
            call, index, output = found
            if x.dtype == output.tensor.dtype and x._version == output.version:  # not changed in place since
                return _Recomputed(call, index, (x.shape, x.stride(), x.storage_offset()))
        if self.offload and (storage := self.offload.send(x)):
            return _Sent(storage, x.dtype, (x.shape, x.stride(), x.storage_offset()))
        return _Kept(x.detach(), x._version)

    def _unpack(self, x: _Packed) -> Tensor:
        if self.offload:
            self.offload.begin_backward()
        return _unpack(x)


def _unpack(x: _Packed) -> Tensor:
    if isinstance(x, _Kept):
        if x.tensor._version != x.version:  # autograd leaves this check to the hooks
            raise RuntimeError(f"a {tuple(x.tensor.shape)} tensor that backward needs was modified in place")
        return x.tensor
    if isinstance(x, _Sent):
        return _unpack(_Kept(x.storage.get().view(x.dtype).as_strided(*x.view), x.storage.version))
    return x.call.output(x.output).as_strided(*x.view)
