"""The processes of a run. A run outside `torchrun` is one rank, for which all of this does nothing."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from liger_models.training.parallel.layout import Layout

T = TypeVar("T")
DEFAULT_TIMEOUT = timedelta(minutes=30)  # transformers' ddp_timeout
_LARGE = 2**22  # floats in a message


@dataclass(frozen=True)
class Ranks:
    device: torch.device
    rank: int = 0
    world_size: int = 1
    # The same ranks over gloo. They agree on things without waiting for a GPU, and wait for a disk without timing out.
    hosts: dist.ProcessGroup | None = None
    shared_errors: list[BaseException] = field(default_factory=list, compare=False)  # known to be raised on all ranks
    layout: Layout = Layout()  # noqa: RUF009 (frozen)
    meshes: dict[Any, dist.DeviceMesh] = field(default_factory=dict, compare=False)
    timeout: timedelta = DEFAULT_TIMEOUT  # of the collectives on `device`
    groups: ExitStack = field(default_factory=ExitStack, compare=False)  # closing it leaves the process groups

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
            self.wait()
            self.meshes[key] = dist.init_device_mesh(self.device.type, (*grid.values(),), mesh_dim_names=(*grid,))
            for group in self.meshes[key].get_all_groups():
                if self.joined and group is not dist.group.WORLD:
                    group.set_timeout(self.timeout)
        return self.meshes[key][names]

    def connect(self) -> None:
        """Has NCCL allocate its buffers for this layout, so that they are not taken for free memory."""
        if not self.joined or self.device.type == "cpu":
            return
        pairwise = [name for name in ("ep", "cp") if getattr(self.layout, name) > 1]
        grids = [("dp_replicate", "fsdp"), *[("dp_replicate", "expert_fsdp")] * (self.layout.ep > 1)]
        others = [dist.group.WORLD, *(group for names in grids for group in self.mesh(*names).get_all_groups())]
        groups = dict.fromkeys(others, False) | {self.mesh(name).get_group(): True for name in pairwise}
        self.wait()
        for group, pairs in groups.items():
            if group and group.size() > 1:
                _warm_up(group, self.device, pairs=pairs)

    def leave(self) -> "Ranks":
        """Destroys the run's process groups, and returns this rank on its own. Every rank must call it."""
        self.groups.close()
        return Ranks(self.device, self.rank, shared_errors=self.shared_errors)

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

    def wait(self) -> None:
        """For the slowest rank. Call it after slow work, since a collective on `device` would time out."""
        self.max(0)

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
            reasons = self.gather([f"Rank {self.rank} failed: {describe(failure)}"] if failure else [])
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


def describe(error: BaseException) -> str:
    return str(error) if isinstance(error, ValueError | OSError | MemoryError) and str(error) else repr(error)


def _warm_up(group: dist.ProcessGroup, device: torch.device, *, pairs: bool) -> None:
    """NCCL allocates the buffers of an algorithm when it is first used, and it chooses the algorithm by size."""
    part = torch.zeros(_LARGE // group.size(), device=device)
    whole = part.repeat(group.size())
    dist.all_reduce(part[:1], group=group)
    dist.all_reduce(whole, group=group)
    dist.all_gather(parts := list(whole.chunk(group.size())), part, group)
    dist.reduce_scatter(part, parts, group=group)
    if pairs:
        dist.all_to_all_single(torch.empty_like(whole), whole, group=group)
    torch.get_device_module(device).synchronize(device)  # two groups' collectives at once could deadlock
