"""From a run's flags to its layout."""

import math
from collections.abc import Iterator
from dataclasses import replace

from liger_models.architectures.registry import Config
from liger_models.options import flag
from liger_models.training.parallel import context
from liger_models.training.parallel.experts import experts_obstacle
from liger_models.training.parallel.layout import Layout
from liger_models.training.parallel.ranks import Ranks
from liger_models.training.settings import TrainSettings

_SIZES = ("dp_replicate", "dp_shard", "cp", "ep")


def arrange(ranks: Ranks, settings: TrainSettings) -> Ranks:
    """The ranks as the flags lay them out, or those that a dry run plans for. `require_possible` checks them."""
    if settings.world_size:
        if ranks.world_size > 1:
            raise ValueError("--world-size plans for other GPUs from one process. Start it without torchrun.")
        ranks = Ranks(ranks.device, world_size=settings.world_size)
    rest = ranks.world_size // settings.cp_size
    replicate = settings.dp_replicate_size or max(rest // (settings.dp_shard_size or ranks.world_size), 1)
    shard = settings.dp_shard_size or max(rest // replicate, 1)
    return replace(ranks, layout=Layout(replicate, shard, settings.cp_size, settings.ep_size))


def require_possible(ranks: Ranks, config: Config, settings: TrainSettings) -> None:
    if (reason := _obstacle(ranks.layout, ranks.world_size, config, settings)) is None:
        return
    asked = {name: size for name in _SIZES if (size := getattr(settings, f"{name}_size"))}

    def distance(layout: Layout) -> tuple[float, int, int, int]:
        """Ties go to the smaller `cp` and `ep`, and then to fewer copies."""
        far = sum(abs(math.log(getattr(layout, name) / size)) for name, size in asked.items())
        return round(far, 6), layout.cp, layout.ep, layout.dp_replicate

    nearest = min(possible_layouts(ranks.world_size, config, settings), key=distance)
    implied = asked if "dp_shard" in asked else {"dp_replicate": 1} | asked
    changes = " ".join(_flag(nearest, name) for name, size in implied.items() if getattr(nearest, name) != size)
    given = " ".join(_flag(ranks.layout, name) for name, size in asked.items() if size > 1 or name.startswith("dp"))
    where = f"on {ranks.world_size} ranks" if ranks.world_size > 1 else "in one process, without torchrun"
    raise ValueError(f"Cannot run {given} {where}: {reason}. The nearest layout that works has {changes}.")


def possible_layouts(world_size: int, config: Config, settings: TrainSettings) -> Iterator[Layout]:
    for fsdp in _divisors(world_size):
        for cp in _divisors(fsdp):
            for ep in _divisors(fsdp):
                layout = Layout(world_size // fsdp, fsdp // cp, cp, ep)
                if _obstacle(layout, world_size, config, settings) is None:
                    yield layout


def as_flags(layout: Layout) -> str:
    names = "dp_replicate", *(name for name in ("cp", "ep") if getattr(layout, name) > 1)
    return " ".join(_flag(layout, name) for name in names)


def _obstacle(layout: Layout, world_size: int, config: Config, settings: TrainSettings) -> str | None:
    """Why `layout` cannot work, if it cannot."""
    if layout.world_size != world_size:
        return f"--dp-replicate-size × --dp-shard-size × --cp-size must be {world_size}"
    if layout.fsdp % layout.ep:
        return f"--ep-size must divide the number of ranks that share a copy of the model, which is {layout.fsdp}"
    if layout.cp > 1 and (reason := context.obstacle(config, settings, layout.cp)):
        return reason
    return experts_obstacle(config, layout) if layout.ep > 1 else None


def _flag(layout: Layout, name: str) -> str:
    return f"{flag(name)}-size {getattr(layout, name)}"


def _divisors(number: int) -> list[int]:
    return [size for size in range(1, number + 1) if number % size == 0]
