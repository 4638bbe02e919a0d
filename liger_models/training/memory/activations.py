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
    qkvs: int = 0  # as `mlps`, and attention's projections too; attention itself does not run again
    tiled: int = 0  # run the MLP on `TILE_TOKENS` at a time, and recompute each tile
    offloaded: int = 0  # not layers, but activations the size of a layer's input, in host memory; spread evenly

    @classmethod
    def at(cls, effort: int, layers: int, offloaded: int = 0) -> Self:
        """Each unit of `effort`, from 0 to 5 × `layers`, raises one more layer to the next of the `LEVELS`.

        Tiles lower the peak only if every layer has them. So at that level all do, and whole layers start again at one.
        """
        counts = {name: min(max(effort - level * layers, 0), layers) for level, name in enumerate(LEVELS)}
        if counts["tiled"]:
            counts |= {"layers": counts["tiled"], "tiled": layers}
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
        parts = (self.qkvs, "q/k/v projections, MLPs and norms"), (self.mlps, "MLPs and norms"), (self.norms, "norms")
        for count, what in parts:
            if count > done:
                text, done = f"{text}, the {what} of {count - done}{' more' * (done > 0)}", count
        extras = [f"{self.tiled} MLPs in tiles"] * bool(self.tiled)
        extras += [f"up to {self.offloaded / layers:.2f} activations a layer in host memory"] * bool(self.offloaded)
        return f"{text}, with {' and '.join(extras)}" if extras else text


@dataclass(frozen=True)
class _LayerPolicy:
    """A `Block.wrapper`."""

    whole: bool
    kinds: tuple[Recomputable, ...]
    offloader: Offloader | None
    inputs: float  # these two are the arguments of `Offloader.for_layer`
    carry: bool

    def __call__(self, compute: Callable[..., Any], x: Tensor, residual: Tensor | None, context: Any) -> Any:
        offload = self.offloader.for_layer(x, self.inputs, carry=self.carry) if self.offloader else None
        with SavedTensors(self.kinds, offload).active():
            return checkpointed(compute, x, residual, context) if self.whole else compute(x, residual, context)


def apply_recompute(model: Model, recompute: Recompute, offloader: Offloader | None = None) -> None:
    """A vision tower's layers keep only their input once the decoder recomputes its q/k/v projections, or more."""
    blocks, layers = model.blocks(), model.config.text.num_hidden_layers
    offloader, inputs = (offloader or Offloader()) if recompute.offloaded else None, recompute.offloaded / layers
    for index, block in enumerate(blocks[:-layers]):
        block.wrapper = checkpointed if recompute.layers or recompute.qkvs else None
        if block.wrapper and offloader and any(param.requires_grad for param in block.parameters()):
            block.wrapper = _LayerPolicy(True, (), offloader, min(inputs, 1), carry=index > 0)
    for index, block in enumerate(blocks[-layers:]):
        whole, kinds, sends = index < recompute.layers, recompute.kinds(index), index < layers - 1
        if "qkv" in kinds and inputs < 2.5 and sends:  # a third tensor to keep, the residual, would not reach the host
            kinds += ("output",)
        block.wrapper = checkpointed if whole else None
        if kinds or offloader:  # backward starts at the last layer, so that sends nothing
            block.wrapper = _LayerPolicy(whole, kinds, offloader, inputs * sends, carry=sends and index > 0)
        for module in block.modules():
            if isinstance(module, MLP):
                module.tile_tokens = TILE_TOKENS if index < recompute.tiled else None
