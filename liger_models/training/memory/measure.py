"""Predicts a step's peak GPU memory by running it on the meta device, and counting the tensors that are alive."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor, nn

from liger_models.architectures.experts import Experts
from liger_models.data.padding import pad_patches
from liger_models.kernels.losses.linear_cross_entropy import CHUNK_ROWS
from liger_models.model import Model
from liger_models.training.memory.allocations import Allocations
from liger_models.training.memory.embeddings import movable_embeddings
from liger_models.training.memory.gradients import PLAIN_ADDITIONS, accumulating_in_place, extra_bytes
from liger_models.training.memory.plan import StepPlan
from liger_models.training.objective import Batch, Objective
from liger_models.training.optimizer import AdamW
from liger_models.training.parallel import Layout, costs
from liger_models.training.parallel.experts import whole_bytes
from liger_models.training.step import TrainStep

WORKSPACE = 2**27  # of cuBLAS and cuDNN, and the allocator's rounding


@dataclass(frozen=True, kw_only=True)
class StepSpec:
    """What a step has to compute. The models and the optimizer are on the meta device."""

    model: Model
    optimizer: AdamW
    objective: Objective
    example: Callable[[int], Batch]  # a micro-batch of that many tokens
    batch_tokens: int  # the most in a batch that is not split
    longest_example: int
    split_tokens: int | None = None  # the most in all the parts of a batch, if they may each repeat a prompt
    examples: int | None = None  # in a batch, unless it is packed
    batches: int = 1  # in a step
    steps: int = 10_000
    fill: float = 1.0  # the mean batch's fraction of `batch_tokens`
    frozen: Model | None = None  # a teacher or a reference
    prepare: Callable[[Batch], None] | None = None  # allocates what the task does between steps, such as sampling
    samples: bool = False  # for which FSDP2's shards are gathered into a whole copy
    balance_loss: bool = False
    plain: bool = False  # whether the objective is the next token's loss on text, without FP8. See `peak_bound`.
    layout: Layout = Layout()  # noqa: RUF009 (frozen)
    trials: dict[StepPlan, int] = field(default_factory=dict, init=False, compare=False)  # each may take seconds


def predict_peak(spec: StepSpec, plan: StepPlan) -> int:
    """Bytes on each GPU at the peak of a step of `plan.micro_batches`, each with `plan.tokens`."""
    graphs = plan.graphs and (plan.micro_batches > PLAIN_ADDITIONS or bool(spec.model.vision_modules()))
    # Graphs change only long sums and images' padding, and the other three fields nothing in a trial.
    tried = replace(plan, graphs=graphs, first_recompute=None, keep_gathered=False, peak_bytes=None)
    if tried not in spec.trials:
        spec.trials[tried] = run_trial(spec, tried)
    return spec.trials[tried] + (costs.layer_bytes(spec.model) if plan.keep_gathered else 0)


def run_trial(spec: StepSpec, plan: StepPlan) -> int:
    """Runs one micro-batch, and returns the peak."""
    params, accumulates = list(spec.optimizer.state), plan.micro_batches > 1
    sharded, counts = spec.layout.fsdp > 1, costs.shard_counts(spec.model, spec.layout)
    extra = sum(extra_bytes(p, plan.micro_batches, hooked=not (sharded or plan.graphs)) // counts[p] for p in params)
    step = TrainStep(
        spec.model, spec.optimizer, replace(plan, first_recompute=None), max_grad_norm=1.0, objective=spec.objective
    )
    reduced = costs.sharded_gradients(spec.model, spec.layout, accumulates=accumulates) if sharded else nullcontext()
    with Allocations(_state(spec)) as counted, accumulating_in_place(params), reduced:
        for param in params if accumulates and not sharded else ():
            param.grad = torch.empty_like(param)
        batch = spec.example(plan.tokens)
        batch = pad_patches(batch, plan.buckets_per_doubling) if plan.graphs else batch
        step.forward_backward(batch, 1, None if accumulates else step.new_updates())
    spec.optimizer.zero_grad()
    moved = costs.total_bytes(movable_embeddings(spec.model)) if plan.embeddings_on_host else 0  # after loading
    return state_bytes(spec) + max(extra + counted.peak - moved, 0)


def peak_bound(spec: StepSpec, plan: StepPlan) -> int | None:
    """Well above `predict_peak`, from the shapes alone. Only a plain step on one rank has such a bound."""
    if not spec.plain or spec.layout.world_size > 1 or (spec.model.lora and spec.model.lora.use_dora):
        return None
    head, widths = spec.model.lm_head.weight, 0
    largest = head.numel()
    for module in (module for block in spec.model.blocks() for module in block.modules()):
        if isinstance(module, nn.Linear):
            widths += module.in_features + module.out_features
        elif isinstance(module, Experts):
            for shape in map(module.matrix_shape, module.MATRICES):
                widths, largest = widths + module.top_k * sum(shape[1:]), max(largest, math.prod(shape))
    # Most layers keep less than their matmuls' inputs and outputs. Dropout and narrow recurrent layers keep more.
    values = 2 * plan.tokens * widths + min(plan.tokens, CHUNK_ROWS) * len(head) + 4 * largest
    return state_bytes(spec) + 3 * costs.total_bytes(spec.optimizer.state) + values * head.itemsize


def predict_reserved(spec: StepSpec, plan: StepPlan) -> int:
    """What the allocator takes under FSDP2, whose streams each have a cache. With less, it stalls to empty them.

    The gradients' shards cannot take the place of activations, so they count as they do in a second micro-batch.
    """
    return predict_peak(spec, replace(plan, micro_batches=max(plan.micro_batches, 2))) + costs.cached_bytes(spec.model)


def predict_prepare(spec: StepSpec, plan: StepPlan) -> int:
    """Bytes that the task takes between steps, beside `state_bytes`."""
    with Allocations(_state(spec)) as counted, torch.no_grad():
        if spec.prepare:
            spec.prepare(spec.example(plan.tokens))
    return counted.peak + (whole_bytes(spec.model, spec.layout) if spec.samples and spec.layout.fsdp > 1 else 0)


def state_bytes(spec: StepSpec) -> int:
    """The weights and the optimizer's state on each GPU."""
    total = WORKSPACE + costs.gathered_bytes(spec.model, spec.frozen, spec.layout)
    for model in filter(None, (spec.model, spec.frozen)):
        for param, count in costs.shard_counts(model, spec.layout).items():
            total += costs.total_bytes([param, *spec.optimizer.state.get(param, {}).values()]) // count
    return total


def _state(spec: StepSpec) -> list[Tensor]:
    weights = [param for model in filter(None, (spec.model, spec.frozen)) for param in model.parameters()]
    return [*weights, *(tensor for state in spec.optimizer.state.values() for tensor in state.values())]


def free_bytes(device: torch.device) -> int:
    """What is free on a GPU, with what torch has cached there, within `set_per_process_memory_fraction`."""
    free, total = torch.get_device_module(device).mem_get_info(device.index)
    allowed = int(total * torch.cuda.get_per_process_memory_fraction(device.index)) if device.type == "cuda" else total
    return min(free + torch.accelerator.memory_reserved(device), allowed) - torch.accelerator.memory_allocated(device)
