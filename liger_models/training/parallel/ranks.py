"""The processes of a run. A run outside `torchrun` is one rank, for which all of this does nothing."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from liger_models.training.parallel.layout import Layout

T = TypeVar("T")


@dataclass(frozen=True)
class Ranks:
    device: torch.device
    rank: int = 0
    world_size: int = 1
    hosts: dist.ProcessGroup | None = None  # the same ranks over gloo: they agree on things without waiting for a GPU
    shared_errors: list[BaseException] = field(default_factory=list, compare=False)  # known to be raised on all ranks
    layout: Layout = Layout()  # noqa: RUF009 (frozen)
    meshes: dict[Any, dist.DeviceMesh] = field(default_factory=dict, compare=False)

    @property
    def joined(self) -> bool:
        """Whether there is a process group, even of one rank."""
        return self.hosts is not None

    @property
    def sharded(self) -> bool:
        """Whether FSDP2 holds the weights. If not, each rank has plain, whole parameters."""
        return self.layout.fsdp > 1

    @property
    def data_rank(self) -> int:
        """Which share of a step's rows this rank gets. The ranks of a `cp` group get the same."""
        return self.rank // self.layout.cp

    @property
    def data_ranks(self) -> int:
        return self.world_size // self.layout.cp

    def mesh(self, *names: str) -> dist.DeviceMesh:
        """These dimensions of one of the layout's grids. All ranks must ask, since the first call makes its groups."""
        grid = self.layout.grid_with(names)
        if (key := tuple(grid.items())) not in self.meshes:
            self.meshes[key] = dist.init_device_mesh(self.device.type, (*grid.values(),), mesh_dim_names=(*grid,))
        return self.meshes[key][names]

    @property
    def quiet(self) -> "Ranks":
        """This process alone, and saying nothing: for a copy of the model on the meta device."""
        return Ranks(self.device, rank=-1)

    def say(self, text: str) -> None:
        if self.rank == 0:
            print(text, flush=True)

    def sum(self, tensor: Tensor) -> Tensor:
        """Adds up a tensor on `device` over the ranks, in place."""
        if self.joined:
            dist.all_reduce(tensor)
        return tensor

    def max(self, number: int) -> int:
        if not self.joined:
            return number
        largest = torch.tensor(number)
        dist.all_reduce(largest, dist.ReduceOp.MAX, group=self.hosts)
        return int(largest)

    def min(self, number: int) -> int:
        return -self.max(-number)

    def gather(self, items: list[T]) -> list[T]:
        """Every rank's `items`, in the order of the ranks."""
        if not self.joined:
            return items
        parts: list[Any] = [None] * self.world_size
        dist.all_gather_object(parts, items, group=self.hosts)
        return [item for part in parts for item in part]

    def on_first(self, work: Callable[[], T]) -> T:
        """Runs `work` on rank 0. Every rank waits for it, and then gets its result or its error."""
        if not self.joined:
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
        if not self.joined:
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
    yield Ranks(device, dist.get_rank(), dist.get_world_size(), hosts, layout=Layout(dp_shard=dist.get_world_size()))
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
