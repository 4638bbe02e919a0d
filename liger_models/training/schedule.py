"""The learning rate at each step, as transformers' schedules of the same names give it.

Only `constant` differs: transformers' ignores a warm-up that was asked for.
"""

import math
from typing import Any

from liger_models.training.settings import OptimizerSettings


def count_steps(steps: float, total: int) -> int:
    """A flag such as --warmup-steps is a number of steps, or below 1 a fraction of the run."""
    return math.ceil(steps * total) if steps < 1 else int(steps)


def learning_rate(settings: OptimizerSettings, done: int, total: int) -> float:
    """The rate of the step that follows `done` others."""
    peak, name, options = settings.learning_rate, settings.lr_scheduler_type, settings.scheduler_options()
    assert peak is not None
    warmup = count_steps(settings.warmup_steps or 0, total)
    if name == "warmup_stable_decay":
        return peak * _warmup_stable_decay(options, done, warmup, total)
    if done < warmup and (first := options.get("warmup_lr_rate")) is not None:
        return peak * (first + (1 - first) * done / max(warmup - 1, 1))
    ahead = name == "cosine_warmup_with_min_lr"  # it counts the step that is about to be taken
    if done < warmup:
        return peak * (done + ahead) / warmup
    if name == "inverse_sqrt":
        return peak / math.sqrt(1 + (done - warmup) / (options["timescale"] or warmup or 10_000))
    floor = options.get("min_lr") or options.get("lr_end") or peak * (options.get("min_lr_rate") or 0)
    return floor + (peak - floor) * _decay(name, (done + ahead - warmup) / (total - warmup), options)


def _decay(shape: str, progress: float, options: dict[str, Any]) -> float:
    """From 1, as `progress` goes from 0 to 1."""
    if shape.startswith("cosine"):
        turns = options["num_cycles"] * progress
        return (1 + math.cos(math.pi * (turns % 1 if shape == "cosine_with_restarts" else 2 * turns))) / 2
    if shape == "1-sqrt":
        return 1 - math.sqrt(progress)
    return 1.0 if shape.startswith("constant") else (1 - progress) ** options.get("power", 1)


def _warmup_stable_decay(options: dict[str, Any], done: int, warmup: int, total: int) -> float:
    decay, stable, floor = options["num_decay_steps"], options["num_stable_steps"], options["min_lr_ratio"]
    start = total - decay if stable is None else warmup + stable
    if done < warmup:  # a decay, run backwards
        height = _decay(options["warmup_type"], 1 - done / warmup, {"num_cycles": 0.5})
    elif start <= done < start + decay:
        height = _decay(options["decay_type"], (done - start) / decay, options)
    else:
        height = done < start
    return floor + (1 - floor) * height
