"""Counts the memory of the tensors that code makes on the meta device."""

import functools
import weakref
from collections.abc import Hashable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode


class Allocations(TorchDispatchMode):
    """The `total` bytes of the live meta tensors that were made inside it, and its `peak`. It ignores `known` ones."""

    def __init__(self, known: Iterable[Tensor] = ()) -> None:
        super().__init__()
        self.live = dict.fromkeys((tensor.untyped_storage()._cdata for tensor in known), 0)
        self.total = self.peak = 0
        self._results: dict[Hashable, tuple[Any, ...] | None] = {}

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function.is_view:
            return function(*args, **(kwargs or {}))
        result = self._run(function, args, kwargs or {})
        for tensor in result if isinstance(result, tuple | list) else (result,):
            if isinstance(tensor, Tensor) and tensor.is_meta:
                storage = tensor.untyped_storage()
                if (key := storage._cdata) not in self.live:
                    self.live[key] = storage.nbytes()
                    self.total += storage.nbytes()
                    weakref.finalize(storage, self._free, key)
        self.peak = max(self.peak, self.total)
        return result

    def _free(self, key: int) -> None:
        self.total -= self.live.pop(key)

    def _run(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """torch's shape rules are slow Python, and every layer repeats the same calls, so their results are cached."""
        if not _is_slow(function):
            return function(*args, **kwargs)
        key = function, _describe(args), _describe([*kwargs.items()])
        if key in self._results:
            like = self._results[key]
            return args[0] if like is None else torch.empty_strided(*like[:2], dtype=like[2], device="meta")
        result = function(*args, **kwargs)
        if isinstance(result, Tensor) and result.is_meta and "out" not in kwargs:
            self._results[key] = None if result is args[0] else (result.shape, result.stride(), result.dtype)
        return result

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # nothing is compiled here, and torch's guard against that is slow


_SLOW = {"mm", "addmm", "addmm_", "cat", "sum", "empty_like", "zeros_like", "new_zeros", "_to_copy"}


@functools.cache
def _is_slow(function: Any) -> bool:
    return torch.Tag.pointwise in function.tags or function.overloadpacket.__name__ in _SLOW


def _describe(argument: Any) -> Any:
    if isinstance(argument, Tensor):
        return argument.shape, argument.stride(), argument.dtype, argument.is_meta
    return tuple(map(_describe, argument)) if isinstance(argument, list | tuple) else (argument, type(argument))
