"""How a process joins the other ranks, and how they end together."""

import os
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta

import torch
import torch.distributed as dist

from liger_models.training.parallel.layout import Layout
from liger_models.training.parallel.ranks import DEFAULT_TIMEOUT, Ranks, describe
from liger_models.training.parallel.watch import Watch

_HOSTS_TIMEOUT = timedelta(days=20)  # no disk is that slow, and a rank that dies is still noticed at once


@contextmanager
def join_ranks(device_name: str | None, ddp_timeout: float | None = None) -> Iterator[Ranks]:
    """Picks this process's device and, under `torchrun` or in a caller's process group, joins the other ranks.

    All ranks come out when rank 0 has finished. If one fails, the others stop with its message.
    """
    launched = "RANK" in os.environ and "WORLD_SIZE" in os.environ
    device = _pick_device(device_name, int(os.environ.get("LOCAL_RANK", 0)))
    if device.type != "cpu":
        torch.accelerator.set_device_index(device.index)
    if not launched and not dist.is_initialized():
        yield Ranks(device)
        return
    ranks = _join(device, timedelta(seconds=ddp_timeout) if ddp_timeout else None)
    assert ranks.hosts is not None
    name = ranks.on_first(lambda: uuid.uuid4().hex)  # a launcher that restarts the ranks may keep its store
    watch = Watch(dist.PrefixStore(name, ranks.hosts.get_group_store()), ranks.world_size)
    try:
        yield ranks
        ranks.leave()  # not after an error: the others may be inside a collective, and this would wait for ever
    except BaseException as error:
        shared = error in ranks.shared_errors or error.__cause__ in ranks.shared_errors
        first = watch.end("" if shared else f"Rank {ranks.rank} failed: {describe(error)}")
        if isinstance(error, RuntimeError) and first and not first.endswith(describe(error)):
            raise ConnectionError(first) from error  # which only says that a connection was closed
        raise
    if failure := watch.end(None if ranks.rank else ""):
        raise ConnectionError(failure)


def _join(device: torch.device, asked: timedelta | None) -> Ranks:
    """A caller's process group keeps its timeout, unless another is `asked` for."""
    ours, timeout = not dist.is_initialized(), asked or DEFAULT_TIMEOUT
    try:
        if ours:
            _init_process_group(dist.get_default_backend_for_device(device), timeout)
        hosts = dist.new_group(backend="gloo", timeout=timeout)
    except RuntimeError as error:
        if not (dist.is_initialized() or "gloo" in str(error).lower()):
            raise
        raise ConnectionError(
            "The ranks could not connect over gloo. On each node, set GLOO_SOCKET_IFNAME to the network interface that "
            f"reaches the others, such as eth0; `ip address` lists them. {error}"
        ) from error
    hosts.set_timeout(_HOSTS_TIMEOUT)
    if asked and dist.group.WORLD:
        dist.group.WORLD.set_timeout(asked)
    size, groups = dist.get_world_size(), ExitStack()
    groups.callback(dist.destroy_process_group, None if ours else hosts)
    return Ranks(device, dist.get_rank(), size, hosts, layout=Layout(dp_shard=size), timeout=timeout, groups=groups)


def _init_process_group(backend: str, timeout: timedelta) -> None:
    """torchrun's store outlives a group, so a script's next run, or a restart, must not read old addresses."""
    store, rank, size = next(dist.rendezvous("env://", timeout=timeout))
    fresh = dist.PrefixStore(f"liger_models/{store.add(f'liger_models/joins/{rank}', 1)}", store)
    dist.init_process_group(backend, store=fresh, rank=rank, world_size=size, timeout=timeout)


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
