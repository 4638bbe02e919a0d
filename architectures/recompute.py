"""How much of the forward pass backward computes again, or fetches from the host, to save memory."""

from typing import NamedTuple, Self

from liger_models.kernels.runtime.rebuild import Kind

RUNGS = ("norms", "mlps", "qkvs", "layers", "tiled")  # what saves the most memory for its time comes first


class Recompute(NamedTuple):
    """Each field counts decoder layers from the first. Where several rungs cover a layer, the highest holds."""

    layers: int = 0  # keep only their input
    mlps: int = 0  # rebuild the MLP's gate and up projections, and the norms' outputs
    norms: int = 0  # rebuild the norms' outputs, which costs about 1% of a step
    qkvs: int = 0  # as `mlps`, and the queries, keys and values too; attention itself does not run again
    tiled: int = 0  # of `layers`: run the MLP on a tile of tokens at a time
    offloaded: int = 0  # keep their input in host memory, whatever else they do

    @classmethod
    def at(cls, effort: int, layers: int, offloaded: int = 0) -> Self:
        """As `effort` goes from 0 to 5 × `layers`, the layers climb each of the `RUNGS` one by one."""
        counts = {name: min(max(effort - rung * layers, 0), layers) for rung, name in enumerate(RUNGS)}
        return cls(**counts, offloaded=offloaded)

    @property
    def tower(self) -> bool:
        """Whether a vision tower's layers keep only their input."""
        return self.layers > 0 or self.qkvs > 0

    def kinds(self, index: int) -> tuple[Kind, ...]:
        """What layer `index` rebuilds."""
        if index < self.layers:
            return ()
        if index < self.qkvs:
            return "norm", "mlp", "qkv"
        if index < self.mlps:
            return "norm", "mlp"
        return ("norm",) if index < self.norms else ()

    def describe(self, layers: int) -> str:
        text, done = f"{self.layers} of {layers} layers", self.layers
        text += f" ({self.tiled} with the MLP in tiles)" if self.tiled else ""
        parts = (self.qkvs, "q/k/v projections, MLPs and norms"), (self.mlps, "MLPs and norms"), (self.norms, "norms")
        for count, what in parts:
            if count > done:
                text, done = f"{text}, the {what} of {count - done}{' more' * (done > 0)}", count
        return f"{text}, with the inputs of {self.offloaded} in host memory" if self.offloaded else text
