"""`StepPlan`: every choice that trades a step's memory against its speed. `planner.make_plan` makes one."""

import math
from dataclasses import dataclass

from liger_models.architectures.adaptable import Adaptable
from liger_models.model import Model
from liger_models.training.memory.activations import Recompute, apply_recompute
from liger_models.training.memory.embeddings import place_embeddings
from liger_models.training.memory.offload import Offloader


@dataclass(frozen=True)
class StepPlan:
    """No field changes a result beyond rounding. The defaults are a plain step."""

    tokens: int = 0  # the most in a micro-batch, which is also the largest graph
    token_limit: int | None = None  # a batch with more is split
    micro_batches: int = 1  # the most in a step
    recompute: Recompute = Recompute()  # noqa: RUF009
    first_recompute: Recompute | None = None  # for the first micro-batch, which finds no gradients in memory
    update_in_backward: bool = False  # see `UpdatesInBackward`
    low_memory_loss: bool = False  # see `head_loss`
    keep_codes: bool = False  # see `project_fp8` and `experts_fp8`
    embeddings_on_host: bool = False  # see `movable_embeddings`
    host_bytes: float = math.inf  # the most that offloaded activations may pin
    graphs: bool = False  # whether micro-batches are padded to bucket sizes and replayed as CUDA graphs
    buckets_per_doubling: int = 8  # see `bucket`
    keep_gathered: bool = False  # whether FSDP2 holds all weights whole during a step
    peak_bytes: int | None = None  # as predicted, if it was

    def __post_init__(self) -> None:
        if self.graphs and self.update_in_backward and self.micro_batches > 1:
            raise ValueError("A graph that updates weights cannot be replayed for several micro-batches of a step.")


def apply_plan(model: Model, plan: StepPlan, offloader: Offloader, *, first: bool = False) -> None:
    """Sets `model` up for a step's `first` micro-batch, or for the others."""
    apply_recompute(model, plan.first_recompute if first and plan.first_recompute else plan.recompute, offloader)
    offloader.limit = plan.host_bytes
    place_embeddings(model, on_host=plan.embeddings_on_host)
    model.low_memory_loss = plan.low_memory_loss
    for module in model.modules():
        if isinstance(module, Adaptable):
            module.keep_codes = plan.keep_codes
