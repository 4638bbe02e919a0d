"""A step on the meta device, which shows the kernels that the real one will launch."""

from dataclasses import replace

import torch

from liger_models.training.memory.measure import StepSpec
from liger_models.training.memory.plan import StepPlan
from liger_models.training.step import TrainStep


def rehearse(spec: StepSpec, plan: StepPlan) -> None:
    eager = replace(plan, graphs=False, first_recompute=None)
    step = TrainStep(spec.model, spec.optimizer, eager, max_grad_norm=1.0, objective=spec.objective)
    batch = spec.example(plan.tokens)
    if spec.prepare:
        with torch.no_grad():
            spec.prepare(batch)
    step([batch], 2)
