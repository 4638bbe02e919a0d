"""What a layout costs each GPU, in memory and in bytes sent. The models are on the meta device, and not sharded."""

import math
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from liger_models.model import Model
from liger_models.training.memory.gradients import PLAIN_ADDITIONS
from liger_models.training.memory.plan import StepPlan
from liger_models.training.parallel.experts import dispatched_bytes, spread_modules
from liger_models.training.parallel.layout import Layout
from liger_models.training.parallel.sharding import kept_whole


def shard_counts(model: Model, layout: Layout) -> dict[Tensor, int]:
    """Over how many ranks FSDP2 shards each parameter. Under `ep`, the model has only one rank's experts."""
    counts: dict[Tensor, int] = dict.fromkeys(model.parameters(), layout.fsdp)
    for experts in spread_modules(model, layout):
        counts |= dict.fromkeys(experts.parameters(), layout.fsdp // layout.ep)
    return counts | dict.fromkeys(kept_whole(model), 1)


def gathered_bytes(model: Model, frozen: Model | None, layout: Layout) -> int:
    """FSDP2's whole weights, beside the shards: each root's, the layer that runs, and the one that is prefetched."""
    if layout.fsdp == 1:
        return 0
    models = [[*map(total_bytes, _groups(each))] for each in (model, frozen) if each]
    return sum(root for root, *_ in models) + 2 * max(max(layers) for _, *layers in models)


def cached_bytes(model: Model) -> int:
    """What the stream that gathers keeps cached, and no other can reuse: the root's buffer, and a second layer's."""
    root, *layers = map(total_bytes, _groups(model))
    return root + max(layers)


def layer_bytes(model: Model) -> int:
    """What `StepPlan.keep_gathered` adds to that."""
    layers = [*map(total_bytes, _groups(model)[1:])]
    return max(sum(layers) - 2 * max(layers), 0)


@contextmanager
def sharded_gradients(model: Model, layout: Layout, *, accumulates: bool) -> Iterator[None]:
    """Inside, backward allocates gradients as it does under FSDP2. If it `accumulates`, the shards are there already.

    A layer's whole gradients outlast it, as the input of its reduce-scatter, until the next layer's are complete.
    Those of spread experts go sooner, since the rest of their layer is reduced after them.
    """
    counts, groups = shard_counts(model, layout), [_trained(group) for group in _groups(model)]
    shards, whole = list[Tensor](), dict[int, list[Tensor | None]]()

    def add_shards(params: Iterable[Tensor]) -> None:
        shards.extend(param.new_empty(param.numel() // counts[param]) for param in params)

    def take(layer: int, param: Tensor) -> None:
        if layer not in whole and len(whole) == (2 if layout.ep == 1 else 1):
            del whole[next(iter(whole))]
        whole.setdefault(layer, []).append(param.grad)
        param.grad = None
        add_shards(() if accumulates else [param])

    with ExitStack() as hooks:
        for layer, params in enumerate(groups):
            add_shards(params if accumulates else ())
            for param in params if layer else ():
                hooks.enter_context(param.register_post_accumulate_grad_hook(partial(take, layer)))
        yield


def bytes_sent(model: Model, frozen: Model | None, layout: Layout, plan: StepPlan) -> dict[str, int]:
    """By each GPU in a step, for each purpose that the layout has. Collectives are taken to be rings."""
    counts, batches, copies = shard_counts(model, layout), plan.micro_batches, layout.dp_replicate
    counts |= shard_counts(frozen, layout) if frozen else {}

    def others(params: Iterable[Tensor]) -> int:
        return sum(param.nbytes * (counts[param] - 1) // counts[param] for param in params)

    root, *layers = map(others, _groups(model))
    gathered = root + sum(layers) if plan.keep_gathered else batches * (root + 2 * sum(layers))
    trained = _trained(model.parameters())
    sums = 1 if layout.replicated else math.ceil(batches / PLAIN_ADDITIONS)
    dispatched = partial(dispatched_bytes, layout=layout, tokens=batches * plan.tokens // layout.cp)
    to_experts = 2 * dispatched(model) + dispatched(model, layers=plan.recompute.layers)
    sent = {
        "to and from experts": to_experts + (dispatched(frozen) if frozen else 0),
        "to gather weights": gathered + batches * others(frozen.parameters() if frozen else ()),
        "to scatter gradients": batches * others(trained),
        "between copies": sums * 2 * sum(param.nbytes // counts[param] for param in trained) * (copies - 1) // copies,
    }
    return {purpose: size for purpose, size in sent.items() if size}


class Traded(TorchDispatchMode):
    """The `total` bytes that the all-to-alls of `cp` send to other ranks, in a trial step inside it."""

    total = 0

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.ops._c10d_functional.all_to_all_single.default:
            self.total += args[0].nbytes * (len(args[2]) - 1) // len(args[2])
        return function(*args, **(kwargs or {}))


def _groups(model: Model) -> list[list[nn.Parameter]]:
    """The parameters that FSDP2 gathers together: the root's, and then each layer's."""
    ignored = kept_whole(model)
    layers = [[param for param in block.parameters() if param not in ignored] for block in model.blocks()]
    elsewhere = ignored.union(*layers)
    return [[param for param in model.parameters() if param not in elsewhere], *layers]


def _trained(params: Iterable[Tensor]) -> list[Tensor]:
    return [param for param in params if param.requires_grad]


def total_bytes(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors)
