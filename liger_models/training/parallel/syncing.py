"""When a step's micro-batches gather the weights and sum the gradients."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._utils import _flatten_dense_tensors, _take_tensors, _unflatten_dense_tensors

from liger_models.model import Model
from liger_models.training.memory.gradients import PLAIN_ADDITIONS
from liger_models.training.objective import Batch, Metrics
from liger_models.training.parallel.ranks import Ranks
from liger_models.training.parallel.sharding import units

BUCKET_BYTES = 2**26


def copy_first_ranks_weights(model: Model) -> None:
    """Copies that were drawn apart, such as a caller's new adapters, would otherwise never become one model."""
    for param in model.parameters():
        dist.broadcast(param.detach(), src=0)


class Syncing:
    """For a model that `shard` has laid out. With the layout of one process, it does nothing."""

    def __init__(self, model: Model, ranks: Ranks, *, keep_gathered: bool) -> None:
        self.ranks, self.layout, self.units = ranks, ranks.layout, units(model)
        self.kept = self.units if keep_gathered else []

    @contextmanager
    def step(self) -> Iterator[None]:
        """With `keep_gathered`, a step gathers each weight once, and not twice in every micro-batch."""
        self._set_resharding(False)
        try:
            yield
        finally:
            self._set_resharding(True)
            for unit in self.kept:
                unit.reshard()

    def micro_batch(self, run: Callable[[], Metrics], number: int, batches: Sequence[Batch]) -> Metrics:
        """Copies of a sharded model sum their gradients only when `GradientSums` or the optimizer is to read them."""
        if self.layout.replicated:  # no other rank waits inside, so all can stop together, and save, if one fails
            return self.ranks.on_each(run)
        if self.layout.dp_replicate > 1:
            # FSDP2 holds a partial sum in one buffer, so each micro-batch must give gradients to the same parameters.
            alike = len({"pixel_values" in batch for batch in batches}) == 1
            due = number == len(batches) or number % PLAIN_ADDITIONS == 0 or not alike
            for unit in self.units:
                unit.set_requires_all_reduce(due, recurse=False)
        return run()

    def sum_copies(self, params: Collection[Any]) -> None:
        """Sums the gradients of whole copies. It runs outside backward, which may be a CUDA graph."""
        if not self.layout.replicated:
            return
        for param in params:
            if param.grad is None:  # another rank may have one
                param.grad = torch.zeros_like(param)
        grads: list[Tensor] = [param.grad for param in params]
        for bucket in _take_tensors(grads, BUCKET_BYTES):
            dist.all_reduce(flat := _flatten_dense_tensors(bucket))
            torch._foreach_copy_(bucket, _unflatten_dense_tensors(flat, bucket))

    def _set_resharding(self, on: bool) -> None:
        for unit in self.kept:
            unit.set_reshard_after_backward(on, recurse=False)
        for unit in self.kept[1:]:  # the root never reshards after forward
            unit.set_reshard_after_forward(on, recurse=False)
