"""The learning rate at each step, as transformers' schedules of the same names give it."""

import math

from liger_models.training.settings import OptimizerSettings


def count_steps(steps: float, total: int) -> int:
    """A flag such as --warmup-steps is a number of steps, or below 1 a fraction of the run."""
    return math.ceil(steps * total) if steps < 1 else int(steps)


def learning_rate(settings: OptimizerSettings, done: int, total: int) -> float:
    """The rate of the step that follows `done` others."""
    assert settings.learning_rate is not None
    warmup = count_steps(settings.warmup_steps or 0, total)
    if done < warmup:
        return settings.learning_rate * done / warmup
    progress = (done - warmup) / (total - warmup)
    decayed = {"linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
    return settings.learning_rate * decayed.get(settings.lr_scheduler_type, 1.0)
