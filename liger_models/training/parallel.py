"""The processes of a run, and FSDP2. A run outside `torchrun` is one rank, for which all of this does nothing."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from liger_models.model import Model

T = TypeVar("T")
SHARDS_INTEGERS = torch.__version__ >= "2.13"  # before, FSDP2 may fail on a parameter that is not floating point


@dataclass(frozen=True)
class Ranks:
    device: torch.device
    rank: int = 0
    world_size: int = 1
    hosts: dist.ProcessGroup | None = None  # the same ranks over gloo: they agree on things without waiting for a GPU
    shared_errors: list[BaseException] = field(default_factory=list, compare=False)  # known to be raised on all ranks

    @property
    def sharded(self) -> bool:
        return self.hosts is not None

    @property
    def quiet(self) -> "Ranks":
        """This process alone, and saying nothing: for a copy of the model on the meta device."""
        return Ranks(self.device, rank=-1)

    def say(self, text: str) -> None:
        if self.rank == 0:
            print(text, flush=True)

    def sum(self, tensor: Tensor) -> Tensor:
        """Adds up a tensor on `device` over the ranks, in place."""
        if self.sharded:
            dist.all_reduce(tensor)
        return tensor

    def max(self, number: int) -> int:
        if not self.sharded:
            return number
        largest = torch.tensor(number)
        dist.all_reduce(largest, dist.ReduceOp.MAX, group=self.hosts)
        return int(largest)

    def min(self, number: int) -> int:
        return -self.max(-number)

    def gather(self, items: list[T]) -> list[T]:
        """Every rank's `items`, in the order of the ranks."""
        if not self.sharded:
            return items
        parts: list[Any] = [None] * self.world_size
        dist.all_gather_object(parts, items, group=self.hosts)
        return [item for part in parts for item in part]

    def on_first(self, work: Callable[[], T]) -> T:
        """Runs `work` on rank 0. Every rank waits for it, and then gets its result or its error."""
        if not self.sharded:
            return work()
        outcome: list[Any] = [None]
        if self.rank == 0:
            try:
                outcome = [work()]
            except (ValueError, OSError) as error:
                outcome = [error]
        dist.broadcast_object_list(outcome, src=0, group=self.hosts)
        if isinstance(outcome[0], Exception):
            raise self.share(outcome[0])
        return outcome[0]

    def on_each(self, work: Callable[[], T]) -> T:
        """Runs `work`, which must not talk to other ranks. If it fails on any rank, it raises on all."""
        if not self.sharded:
            return work()
        failure = None
        try:
            result = work()
        except Exception as error:
            failure = error
        if self.max(int(failure is not None)):
            reasons = self.gather([f"Rank {self.rank} failed: {failure}"] if failure else [])
            raise self.share(failure or ValueError(reasons[0]))
        return result

    def share(self, error: BaseException) -> BaseException:
        """Notes that every rank raises `error`, so that they can still save together."""
        self.shared_errors.append(error)
        return error

    @contextmanager
    def sharing(self, kind: type[Exception]) -> Iterator[None]:
        """Around work that raises errors of this `kind` on all ranks or on none."""
        try:
            yield
        except kind as error:
            self.share(error)
            raise


@contextmanager
def join_ranks(device_name: str | None) -> Iterator[Ranks]:
    """Picks this process's device and, under `torchrun` or in a caller's process group, joins the other ranks."""
    launched = "RANK" in os.environ and "WORLD_SIZE" in os.environ
    device = _pick_device(device_name, int(os.environ.get("LOCAL_RANK", 0)))
    if device.type != "cpu":
        torch.accelerator.set_device_index(device.index)
    if not launched and not dist.is_initialized():
        yield Ranks(device)
        return
    ours = not dist.is_initialized()
    if ours:
        dist.init_process_group(dist.get_default_backend_for_device(device))
    # Rank 0 may merge or copy a large model for hours while the others wait. A rank that dies is still noticed at once.
    hosts = dist.new_group(backend="gloo", timeout=timedelta(days=1))
    yield Ranks(device, dist.get_rank(), dist.get_world_size(), hosts)
    # Not after an error: the other ranks may be inside a collective, and this one would wait for them for ever.
    dist.destroy_process_group(None if ours else hosts)


def _pick_device(name: str | None, local_rank: int) -> torch.device:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator and accelerator.type == "mps":  # it has no Triton, and does not say how much memory it uses
        accelerator = None
    try:
        device = torch.device(name or accelerator or "cpu")
    except RuntimeError:
        raise ValueError(f"--device takes a name such as cpu, cuda or cuda:1, not {name!r}.") from None
    if device.type == "cpu":
        return device
    index = local_rank if device.index is None else device.index
    count = torch.accelerator.device_count() if accelerator and accelerator.type == device.type else 0
    if index >= count:
        raise ValueError(
            f"Cannot train on {device.type}:{index}: {count} such devices are usable here. Try --device cpu."
        )
    return torch.device(device.type, index)


def shard(model: Model, ranks: Ranks) -> None:
    """Splits every parameter's rows over the ranks. The embedding, final norm and head stay in the root's group."""
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard  # which takes seconds

    mesh = dist.init_device_mesh(ranks.device.type, (ranks.world_size,))
    policy = MixedPrecisionPolicy(cast_forward_inputs=False)  # RoPE's tables stay in fp32
    blocks, params = model.blocks(), dict(model.named_parameters())
    packed = [] if SHARDS_INTEGERS else [name for name, param in params.items() if not param.is_floating_point()]
    kept_whole = {params[name + part] for name in packed for part in ("", "_scales")}
    for module in [*filter(None, map(_router_of_another_dtype, blocks)), *blocks, model]:
        unit = fully_shard(module, mesh=mesh, mp_policy=policy, ignored_params=kept_whole)
        # Each rank's loss is already divided by the labels of all ranks, so gradients are added, not averaged.
        unit.set_gradient_divide_factor(1.0)
        unit.set_force_sum_reduction_for_comms(True)


def _router_of_another_dtype(block: nn.Module) -> nn.Module | None:
    """The trainable tensors of an FSDP2 group must share a dtype, so Hunyuan's fp32 router gets its own group."""
    mixed = len({param.dtype for param in block.parameters() if param.requires_grad}) > 1
    return block.get_submodule("mlp.gate") if mixed else None


def reshard(model: nn.Module) -> None:
    """After a forward pass with no backward pass, FSDP2 still holds the root's parameters whole."""
    if hasattr(model, "reshard"):
        model.reshard()  # type: ignore[operator]
