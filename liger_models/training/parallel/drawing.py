"""Random weights for a sharded model that are those of one process."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from liger_models.weights import filling
from liger_models.weights.reading import Stored


class DrawingWhole(TorchDispatchMode):
    """Inside, a tensor that is filled at random is drawn whole on `device`, and this rank keeps its own rows."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device = device

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if torch.Tag.nondeterministic_seeded not in func.tags:
            return func(*args, **kwargs or {})
        tensor, *rest = args
        whole = func(torch.empty(tensor.shape, dtype=tensor.dtype, device=self.device), *rest, **kwargs or {})
        filling.overwrite({"": tensor}, {"": Stored.computed("", whole.shape, "F32", lambda: whole)})
        return tensor
