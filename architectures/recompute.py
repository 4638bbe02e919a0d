"""How much of the forward pass backward computes again, to save memory."""

from typing import NamedTuple, Self

from liger_models.kernels.rebuild import Kind


class Recompute(NamedTuple):
    """Each field counts decoder layers from the first. Where several cover a layer, the earliest field holds."""

    layers: int = 0  # keep only their input
    mlps: int = 0  # rebuild the MLP's gate and up projections, and the norms' outputs
    norms: int = 0  # rebuild the norms' outputs, which costs about 1% of a step

    @classmethod
    def at(cls, effort: int, layers: int) -> Self:
        """As `effort` goes from 0 to 3 × `layers`, what saves the most memory for its time is added first."""
        return cls._make(min(max(effort - rung * layers, 0), layers) for rung in (2, 1, 0))

    def kinds(self, index: int) -> tuple[Kind, ...]:
        """What layer `index` rebuilds."""
        return () if index < self.layers else ("norm", "mlp") if index < self.mlps else ("norm",) * (index < self.norms)

    def describe(self, layers: int) -> str:
        text, done = f"{self.layers} of {layers} layers", self.layers
        for count, what in ((self.mlps, "MLPs and norms"), (self.norms, "norms")):
            if count > done:
                text, done = f"{text}, the {what} of {count - done}{' more' * (done > 0)}", count
        return text
