"""How a run's ranks share its weights and its tokens."""

from collections.abc import Collection
from dataclasses import dataclass


@dataclass(frozen=True)
class Layout:
    """The ranks form a grid of `dp_replicate × dp_shard × cp`, in which neighbours differ in the last dimension.

    Each of the `dp_replicate` copies of the model is sharded over `dp_shard × cp` ranks. Those same ranks, in groups of
    `ep`, each compute a part of the experts.
    """

    dp_replicate: int = 1
    dp_shard: int = 1
    cp: int = 1
    ep: int = 1

    @property
    def fsdp(self) -> int:
        """The ranks that hold one copy of the model between them."""
        return self.dp_shard * self.cp

    @property
    def world_size(self) -> int:
        return self.dp_replicate * self.fsdp

    @property
    def replicated(self) -> bool:
        """Whether there are several ranks, and each has the whole model, without FSDP2."""
        return self.dp_replicate > 1 and self.fsdp == 1

    def __str__(self) -> str:
        if self.replicated:
            return "with a whole copy on each"
        parts = {
            f" in {self.dp_replicate} copies": self.dp_replicate,
            f", each batch over {self.cp}": self.cp,
            f", the experts over {self.ep}": self.ep,
        }
        return "with FSDP2" + "".join(text for text, size in parts.items() if size > 1)

    def grid_with(self, names: Collection[str]) -> dict[str, int]:
        """The same ranks are laid out in three ways: for the weights, for the experts' weights, and for the data."""
        grids = (
            {"dp_replicate": self.dp_replicate, "fsdp": self.fsdp},
            {"dp_replicate": self.dp_replicate, "expert_fsdp": self.fsdp // self.ep, "ep": self.ep},
            {"dp": self.dp_replicate * self.dp_shard, "cp": self.cp},
        )
        return next(grid for grid in grids if grid.keys() >= {*names})
