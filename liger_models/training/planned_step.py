"""The step that `train` takes, for a loop of the user's own. See docs/your-own-loop.md."""

import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from liger_models.architectures.decoder import Block
from liger_models.architectures.fusion import has_hooks
from liger_models.architectures.layout import IGNORE, Layout
from liger_models.architectures.vision import IMAGE_ARGUMENTS, Images, images_in
from liger_models.data.loader import collate, made_up_document
from liger_models.graphs import can_record
from liger_models.model import Model
from liger_models.training import custom_loss
from liger_models.training.given_model import meta_copy, require_ours, resident_bytes
from liger_models.training.memory import host, measure
from liger_models.training.memory.plan import StepPlan, apply_plan
from liger_models.training.memory.planner import make_plan
from liger_models.training.memory.settings import MemorySettings
from liger_models.training.objective import Batch, Metrics, next_token_loss, to_device
from liger_models.training.optimizer import AdamW
from liger_models.training.step import TrainStep

HEADROOM = 1.25  # over the largest batch so far, so that planning again is rare
_TOKEN_WISE = {"input_ids", "attention_mask", "position_ids", "labels", "token_type_ids", "mm_token_type_ids"}
_BOUNDARIES = {"cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"}


class _Size(NamedTuple):
    tokens: int = 0  # in a micro-batch
    pixels: int = 0
    micro_batches: int = 0


class _Snapshot(NamedTuple):
    """What the user, `train` or another step may change in the model between two calls."""

    planned_for: list[Any]
    addresses: list[int]  # which graphs hold
    wrappers: list[Any]

    @classmethod
    def of(cls, model: Model) -> "_Snapshot":
        modules = list(model.modules())  # once, since `parameters()` and `blocks()` would each walk them
        params = [param for module in modules for param in module._parameters.values() if param is not None]
        return cls(
            [model.device, model.dtype, any(map(has_hooks, modules)), [(id(p), p.requires_grad) for p in params]],
            [param.data_ptr() for param in params],
            [module.wrapper for module in modules if isinstance(module, Block)],
        )


class PlannedStep:
    """Each call runs forward and backward, clips the gradient, updates the weights, and returns without waiting.

    The first call plans what to recompute and whether to replay CUDA graphs, for `max_tokens` in a micro-batch.
    A larger step, or other parameters, has it plan again. `max_steps` says how much recording graphs is worth.
    The other keywords are `train`'s.
    """

    def __init__(
        self,
        model: Model,
        optimizer: AdamW,
        *,
        max_tokens: int | None = None,
        max_steps: int = 10_000,
        max_grad_norm: float = 1.0,
        compute_loss: custom_loss.ComputeLoss | None = None,
        gradient_checkpointing: bool | int | None = None,
        activation_offloading: bool | None = None,
        cuda_graphs: bool = True,
    ) -> None:
        require_ours(model)
        if not isinstance(optimizer, AdamW):
            raise TypeError(f"The planned step clips inside liger_models.AdamW, and cannot in {type(optimizer)}.")
        if dist.is_initialized() and dist.get_world_size() > 1:
            raise ValueError("The planned step does not sum gradients over ranks. Use liger_models.train for that.")
        self.model, self.optimizer, self.max_tokens, self.max_steps = model, optimizer, max_tokens, max_steps
        self.settings = MemorySettings(
            gradient_checkpointing=gradient_checkpointing,
            activation_offloading=activation_offloading,
            cuda_graphs=cuda_graphs and compute_loss is None,
            max_grad_norm=max_grad_norm,
        )
        self.objective = next_token_loss if compute_loss is None else custom_loss.as_objective(compute_loss)
        self._step: TrainStep | None = None
        self._images: Images = {}  # the largest so far, on the meta device
        self._size, self._known = _Size(), _Snapshot([], [], [])

    @property
    def plan(self) -> StepPlan | None:
        """What the last call followed."""
        return self._step.plan if self._step else None

    def __call__(self, batches: Batch | Iterable[Batch]) -> Metrics:
        """Takes a batch, or a step's micro-batches. Returns `loss` and `grad_norm`, as tensors on the device.

        A step whose gradient is not finite changes no weight, and one that raises leaves no gradient.
        """
        batches = [_unpadded(batch) for batch in ([batches] if isinstance(batches, Mapping) else batches)]
        if not batches:
            raise ValueError("A step needs at least one batch.")
        tokens = max(batch["input_ids"].numel() for batch in batches)
        size = _Size(tokens, max(map(_count_pixels, batches)), len(batches))
        if not self.model.training:
            self.model.train()
        step = self._step_for(batches, size)
        step.grad_scale.fill_(1)  # `train` stops after a step that was not finite, but this loop may go on
        try:
            return step(batches, sum(len(batch["label_index"]) for batch in batches))
        except BaseException:
            self.optimizer.zero_grad()
            raise

    def release(self) -> None:
        """Frees the graphs' memory, for evaluating or generating. The next call records them again."""
        if self._step:
            self._step.graphs.release()

    def _step_for(self, batches: list[Batch], size: _Size) -> TrainStep:
        found, larger = _Snapshot.of(self.model), any(new > old for new, old in zip(size, self._size, strict=True))
        if self._step is None or larger or found.planned_for != self._known.planned_for:
            self.release()
            self._step = None  # in case planning raises
            self._step = self._planned(batches, size)
        elif found == self._known:
            return self._step
        else:
            apply_plan(self.model, self._step.plan, self._step.offloader)
        before, self._known = self._known, _Snapshot.of(self.model)
        if self._known.addresses != before.addresses:
            self.release()
        return self._step

    def _planned(self, batches: list[Batch], size: _Size) -> TrainStep:
        self.optimizer.track(self.model.named_parameters())
        tokens = size.tokens
        if tokens <= (known := max(self._size.tokens, self.max_tokens or 0)):
            tokens = known
        elif self._size.tokens or any("position_ids" in batch for batch in batches):
            tokens = math.ceil(tokens * HEADROOM)
        size = _Size(*map(max, size._replace(tokens=tokens), self._size))
        largest = max(self._images, *batches, key=_count_pixels)
        self._images = {name: x.to("meta") for name, x in images_in(largest).items()}
        device, spec = self.model.device, self._spec(batches, size)
        budget = host_budget = 0
        if device.type != "cpu":
            budget = measure.free_bytes(device) + resident_bytes(self.model, self.optimizer)
            host_budget = host.host_bytes()
        graphs = can_record(self.model, device)
        graphs &= not self._images or getattr(self.model.config, "fixed_image_shape", True)
        plan = make_plan(spec, self.settings, budget=budget or None, host_budget=host_budget, graphs=graphs)
        self._size, norm = size, self.settings.max_grad_norm or math.inf
        return TrainStep(self.model, self.optimizer, plan, max_grad_norm=norm, objective=self.objective)

    def _spec(self, batches: list[Batch], size: _Size) -> measure.StepSpec:
        model, images = meta_copy(self.model), self._images
        twins = dict(zip(self.model.parameters(), model.parameters(), strict=True))
        groups = [group | {"params": [twins[p] for p in group["params"]]} for group in self.optimizer.param_groups]

        def example(tokens: int) -> Batch:
            return {**to_device(collate([made_up_document(tokens)], end_to_end=True), model.device), **images}

        return measure.StepSpec(
            model=model,
            optimizer=AdamW(groups),
            objective=next_token_loss if self.objective is next_token_loss else custom_loss.with_logits,
            example=example,
            batch_tokens=size.tokens,
            longest_example=size.tokens,  # so that no batch is split
            batches=size.micro_batches,
            steps=self.max_steps,
            fill=sum(batch["input_ids"].numel() for batch in batches) / len(batches) / size.tokens,
            balance_loss=getattr(model.config.text, "output_router_logits", False),
        )


def _count_pixels(batch: Batch) -> int:
    return batch["pixel_values"].numel() if "pixel_values" in batch else 0


def _unpadded(batch: Batch) -> Batch:
    """A batch of transformers' collators in the form of ours, which needs no host sync to find tokens and labels."""
    if "label_index" in batch:
        return batch
    if unknown := batch.keys() - _TOKEN_WISE - _BOUNDARIES - set(IMAGE_ARGUMENTS):
        raise ValueError(f"The planned step does not read a batch's {min(unknown)}. Leave it out.")
    if missing := {"input_ids", "labels"} - batch.keys():
        raise ValueError(f"A batch needs {min(missing)}. To train on every token, give input_ids as the labels too.")
    host: dict[str, Any] = {name: x.cpu() for name, x in batch.items() if name in (*_TOKEN_WISE, "cu_seq_lens_q")}
    ids, boundaries = host["input_ids"], host.get("cu_seq_lens_q")
    if ids.ndim != 2:
        raise ValueError(f"input_ids must be [batch, length], not of shape {tuple(ids.shape)}.")
    marks: dict[str, Any] = {name: host.get(name) for name in ("attention_mask", "position_ids", "labels")}
    layout = Layout.build(ids.shape, ids.device, cu_seq_lens=boundaries, **marks)
    assert layout.targets is not None
    flat: dict[str, Tensor] = {"input_ids": layout.select(ids), "shift_labels": layout.targets}
    if not layout.whole_rows:
        flat["position_ids"] = layout.positions
        if (layout.begins & (layout.positions > layout.positions.roll(1)))[1:].any():
            raise ValueError("A batch's position_ids must start again at each row and document.")
    found = {name: x.view(len(ids) if layout.whole_rows else 1, -1) for name, x in flat.items()}
    found["label_index"] = torch.nonzero(layout.targets != IGNORE)[:, 0]
    return found | images_in(batch)
