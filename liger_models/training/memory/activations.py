"""Which activations each layer keeps for backward, recomputes, or offloads to the host."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from torch import Tensor

from liger_models.architectures.decoder import checkpointed
from liger_models.architectures.mlp import MLP
from liger_models.kernels.runtime.labels import Recomputable
from liger_models.model import Model
from liger_models.training.memory.offload import Offloader
from liger_models.training.memory.saved_tensors import SavedTensors

LEVELS = ("norms", "mlps", "qkvs", "layers", "tiled")  # by memory saved for the time that it costs, best first
TILE_TOKENS = 8192


class Recompute(NamedTuple):
    """Each field counts decoder layers from the first. Where several levels cover a layer, the highest applies."""

    layers: int = 0  # keep only their input
    mlps: int = 0  # recompute the MLP's gate and up projections, and the norms
    norms: int = 0  # recompute the norms, which costs about 1% of a step
    qkvs: int = 0  # as `mlps`, and the queries, keys and values too; attention itself does not run again
    tiled: int = 0  # of `layers`: run the MLP on `TILE_TOKENS` at a time
    offloaded: int = 0  # keep their input in host memory, whatever else they do

    @classmethod
    def at(cls, effort: int, layers: int, offloaded: int = 0) -> Self:
        """Each unit of `effort`, from 0 to 5 × `layers`, raises one more layer to the next of the `LEVELS`."""
        counts = {name: min(max(effort - level * layers, 0), layers) for level, name in enumerate(LEVELS)}
        return cls(**counts, offloaded=offloaded)

    def kinds(self, index: int) -> tuple[Recomputable, ...]:
        """What layer `index` recomputes, short of all of it."""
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


@dataclass(frozen=True)
class _LayerPolicy:
    """A `Block.wrapper`."""

    index: int
    whole: bool
    kinds: tuple[Recomputable, ...]
    offloader: Offloader | None

    def __call__(self, compute: Callable[..., Any], x: Tensor, residual: Tensor | None, context: Any) -> Any:
        offload = self.offloader.for_layer(self.index, x.shape) if self.offloader else None
        with SavedTensors(self.kinds, offload).active():
            return checkpointed(compute, x, residual, context) if self.whole else compute(x, residual, context)


def apply_recompute(model: Model, recompute: Recompute, offloader: Offloader | None = None) -> None:
    """A vision tower's layers keep only their input once the decoder recomputes its q/k/v projections, or more."""
    blocks, offloader = model.blocks(), offloader or Offloader()
    tower = len(blocks) - model.config.text.num_hidden_layers
    for block in blocks[:tower]:
        block.wrapper = checkpointed if recompute.layers or recompute.qkvs else None
    for index, block in enumerate(blocks[tower:]):
        whole, kinds, offloaded = index < recompute.layers, recompute.kinds(index), index < recompute.offloaded
        block.wrapper = checkpointed if whole else None
        if kinds or offloaded:
            block.wrapper = _LayerPolicy(index, whole, kinds, offloader if offloaded else None)
        for module in block.modules():
            if isinstance(module, MLP):
                module.tile_tokens = TILE_TOKENS if whole and index < recompute.tiled else None
