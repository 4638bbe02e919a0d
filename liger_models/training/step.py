"""One optimizer step, as its `StepPlan` says. Nothing here waits for the GPU."""

import math
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from functools import partial

import torch
from torch import Tensor

from liger_models.graphs import Recorder
from liger_models.model import Model
from liger_models.training.graphed import GraphedMicroBatches
from liger_models.training.memory.gradients import GradientSums, accumulating_in_place
from liger_models.training.memory.offload import Offloader
from liger_models.training.memory.plan import StepPlan, apply_plan
from liger_models.training.memory.updates import UpdatesInBackward
from liger_models.training.objective import Batch, Count, Metrics, Objective, add_metrics, next_token_loss, to_device
from liger_models.training.optimizer import AdamW
from liger_models.training.parallel import Ranks
from liger_models.training.parallel.syncing import Syncing


class TrainStep:
    """A `max_grad_norm` of infinity measures the gradient without clipping it, and None does neither.

    Once a norm is not finite, neither that step nor a later one changes a weight, so the host may find out later.
    """

    def __init__(
        self,
        model: Model,
        optimizer: AdamW,
        plan: StepPlan,
        *,
        max_grad_norm: float | None,
        objective: Objective = next_token_loss,
        ranks: Ranks | None = None,
    ) -> None:
        self.model, self.optimizer, self.plan = model, optimizer, plan
        self.max_grad_norm, self.objective = max_grad_norm, objective
        self.grad_scale = torch.ones((), dtype=torch.float32, device=model.device)  # scales every gradient: 1, or NaN
        self.offloader = Offloader()
        self.syncing = Syncing(model, ranks or Ranks(model.device), keep_gathered=plan.keep_gathered)
        self.graphs = GraphedMicroBatches(
            self.forward_backward, self.new_updates, optimizer, plan, Recorder(model.device)
        )
        # For callbacks: it is told whether a micro-batch was the last. Whoever sets it also zeroes the gradients.
        self.after_backward: Callable[[bool], None] | None = None
        self._updates: UpdatesInBackward | None = None
        self._stepping = False
        apply_plan(model, plan, self.offloader)

    @property
    def half_applied(self) -> bool:
        """After an error: whether some of the weights have had the step's update."""
        return self._stepping or bool(self._updates and self._updates.updated)

    def __call__(self, batches: Iterable[Batch], num_labels: int) -> Metrics:
        """Sums the gradients of this rank's micro-batches, which may be on any device, and updates the weights.

        `num_labels` counts the trained tokens of all micro-batches on all ranks. Returns 0-dim tensors on the model's
        device: this rank's part of the objective's metrics, and the whole gradient's `grad_norm` before clipping.
        """
        batches, totals, params = list(batches), dict[str, Tensor](), self.optimizer.state
        sums = GradientSums(params, len(batches), hooked=not self.plan.graphs)
        in_place = params if self.plan.micro_batches > 1 or len(batches) > 1 else ()
        with sums, accumulating_in_place(in_place), self.syncing.step():
            for number, batch in enumerate(batches, 1):
                if self.plan.first_recompute and number <= 2:
                    apply_plan(self.model, self.plan, self.offloader, first=number == 1)
                run = partial(self._micro_batch, batch, max(num_labels, 1), last=number == len(batches))
                add_metrics(totals, self.syncing.micro_batch(run, number, batches))
                sums.after_backward(number)
                if self.after_backward and number < len(batches):
                    self.after_backward(False)
        self.syncing.sum_copies(params)
        if self.after_backward:
            self.after_backward(True)
        scale = self.grad_scale
        if self.max_grad_norm is not None:
            totals["grad_norm"] = norm = self.optimizer.grad_norm(self._updates.norms if self._updates else ())
            self.grad_scale += norm * 0  # NaN from now on, unless the norm is finite
            scale = self.grad_scale * (self.max_grad_norm / (norm + 1e-6)).clamp(max=1.0)
        self._stepping = True
        # A vision tower has no gradient in a step without images. Under FSDP2 it has zeros, and the two must agree.
        self.optimizer.step(grad_scale=scale, skip=self._updates.updated if self._updates else (), missing_as_zero=True)
        if not self.after_backward:
            self.optimizer.zero_grad()
        self._updates, self._stepping = None, False
        return totals

    def _micro_batch(self, batch: Batch, num_labels: int, *, last: bool) -> Metrics:
        if self.plan.graphs:
            graph = self.graphs.prepare(batch, num_labels)
            self._updates = graph.updates
            return self.graphs.replay(graph)
        self._updates = self.new_updates() if last else None
        return self.forward_backward(to_device(batch, self.grad_scale.device), num_labels, self._updates)

    def new_updates(self, *, recorded: bool = False, skipped: bool = False) -> UpdatesInBackward | None:
        """For the last micro-batch, if the plan updates inside backward. `skipped` ones change no weight."""
        if not self.plan.update_in_backward:
            return None
        grad_scale = self.grad_scale * math.nan if skipped else self.grad_scale
        return UpdatesInBackward(self.optimizer, grad_scale, self.max_grad_norm, recorded=recorded)

    def forward_backward(
        self, batch: Batch, num_labels: Count, updates: UpdatesInBackward | None, weight: float = 1.0
    ) -> Metrics:
        """One micro-batch on the model's device. Its gradients are multiplied by `weight`."""
        metrics = self.objective(self.model, batch, num_labels)
        loss = metrics["loss"] if weight == 1 else metrics["loss"] * weight
        if self.plan.update_in_backward:  # no norm comes in time to stop the updates, so the loss does
            grad_scale = updates.grad_scale if updates else self.grad_scale
            grad_scale += loss.detach() * 0
        with updates.active() if updates else nullcontext():
            loss.backward()
        return {name: value.detach() for name, value in metrics.items()}
