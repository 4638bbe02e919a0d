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

Kind = Literal["norm", "mlp"]


class _Recipe:
    """Its outputs are built once, and live until autograd lets go of the last reference to them."""

    def __init__(self, function: Callable[..., Any], arguments: list[Any]) -> None:
        self.function, self.arguments = function, arguments

    @cached_property
    def outputs(self) -> Sequence[Tensor]:
        with torch.no_grad():
            return self.function(*map(_unpack, self.arguments))


class _Deferred(NamedTuple):
    recipe: _Recipe
    output: int
    view: tuple[Any, ...]  # the arguments of `as_strided`


class _Scope(threading.local):
    kinds: Collection[Kind] = ()
    # By storage. Each holds its tensor, so that no other can take its place.
    offers: dict[int, tuple[_Recipe, int, Tensor]]


_scope = _Scope()


def _pack(x: Any) -> Any:
    if not isinstance(x, Tensor):
        return x
    found = _scope.offers.get(x.untyped_storage()._cdata)
    if found is None or x.dtype != found[2].dtype or x._version:  # a recipe knows nothing of a change in place
        return x.detach()
    return _Deferred(found[0], found[1], (x.shape, x.stride(), x.storage_offset()))


def _unpack(x: Any) -> Any:
    return x.recipe.outputs[x.output].as_strided(*x.view) if isinstance(x, _Deferred) else x


def wanted(kind: Kind) -> bool:
    return not torch.compiler.is_compiling() and kind in _scope.kinds


def is_offered(x: Tensor) -> bool:
    return x.untyped_storage()._cdata in _scope.offers


def offer(outputs: Sequence[Tensor], function: Callable[..., Any], *arguments: Any) -> None:
    """Where `wanted`: `function(*arguments)` returns new tensors that begin with these `outputs`, laid out alike."""
    recipe = _Recipe(function, [_pack(argument) for argument in arguments])
    for index, output in enumerate(outputs):
        _scope.offers[output.untyped_storage()._cdata] = recipe, index, output


@contextmanager
def rebuilding(kinds: Collection[Kind]) -> Iterator[None]:
    """Takes up the offers of these `kinds`. It does not nest."""
    _scope.kinds, _scope.offers = kinds, {}
    try:
        with torch.autograd.graph.saved_tensors_hooks(_pack, _unpack):
            yield
    finally:
        _scope.kinds, _scope.offers = (), {}
