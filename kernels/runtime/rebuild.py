"""Keeping a recipe for backward in place of a tensor that is cheap to compute again.

An op offers its outputs, with the call that rebuilds them from what the op keeps anyway. Inside `rebuilding`, whoever
saves such an output, or a view of it, gets the recipe instead. Outside it an offer does nothing.
"""

import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from liger_models.kernels.runtime.offload import Offloaded

Kind = Literal["norm", "mlp", "qkv"]


class _Recipe:
    """Its outputs are built once, and live until autograd lets go of the last reference to them."""

    def __init__(self, function: Callable[..., Any], arguments: list[Any]) -> None:
        self.function, self.arguments = function, arguments

    @cached_property
    def outputs(self) -> Sequence[Tensor]:
        with torch.no_grad():
            return self.function(*[_unpack(x) if isinstance(x, _PACKED) else x for x in self.arguments])


class _Deferred(NamedTuple):
    recipe: _Recipe
    output: int
    view: tuple[Any, ...]  # the arguments of `as_strided`


class _Kept(NamedTuple):
    tensor: Tensor
    version: int


class _Offer(NamedTuple):
    recipe: _Recipe
    output: int
    kept: _Kept  # held, so that no other tensor can take its storage's place


_PACKED = _Kept, _Deferred, Offloaded


class _Scope(threading.local):
    kinds: Collection[Kind] = ()
    offers: dict[int, _Offer]  # by storage
    send: Callable[[Tensor], Offloaded | None] | None = None


_scope = _Scope()


def _pack(x: Tensor) -> _Kept | _Deferred | Offloaded:
    if type(x) is torch.nn.Parameter:  # most of what is saved, and never offered or sent
        return _Kept(x, x._version)
    found = _scope.offers.get(x.untyped_storage()._cdata)
    # A recipe knows nothing of a later change in place.
    if found is None or x.dtype != found.kept.tensor.dtype or x._version != found.kept.version:
        return (_scope.send and _scope.send(x)) or _Kept(x.detach(), x._version)
    return _Deferred(found.recipe, found.output, (x.shape, x.stride(), x.storage_offset()))


def _unpack(x: _Kept | _Deferred | Offloaded) -> Tensor:
    if isinstance(x, _Kept):
        if x.tensor._version != x.version:  # autograd leaves this check to the hooks
            raise RuntimeError(f"a {tuple(x.tensor.shape)} tensor that backward needs was modified in place")
        return x.tensor
    return x.recipe.outputs[x.output].as_strided(*x.view) if isinstance(x, _Deferred) else x.get()


def wanted(kind: Kind) -> bool:
    return not torch.compiler.is_compiling() and kind in _scope.kinds


def is_offered(x: Tensor) -> bool:
    return x.untyped_storage()._cdata in _scope.offers


def offer(outputs: Sequence[Tensor], function: Callable[..., Any], *arguments: Any) -> None:
    """Where `wanted`: `function(*arguments)` returns new tensors that begin with these `outputs`, laid out alike."""
    recipe = _Recipe(function, [_pack(x) if isinstance(x, Tensor) else x for x in arguments])
    for index, output in enumerate(outputs):
        _scope.offers[output.untyped_storage()._cdata] = _Offer(recipe, index, _Kept(output, output._version))


@contextmanager
def rebuilding(kinds: Collection[Kind], send: Callable[[Tensor], Offloaded | None] | None = None) -> Iterator[None]:
    """Takes up the offers of these `kinds`. `send` may take any other saved tensor to the host. It does not nest."""
    _scope.kinds, _scope.offers, _scope.send = kinds, {}, send
    try:
        with torch.autograd.graph.saved_tensors_hooks(_pack, _unpack):
            yield
    finally:
        _scope.kinds, _scope.offers, _scope.send = (), {}, None
