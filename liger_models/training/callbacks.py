"""transformers' `TrainerCallback`s, by their names alone: any object with some of its `on_*` methods will do."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from liger_models.training.job import Job
from liger_models.training.output.best import Best
from liger_models.training.parallel import Ranks

_MOMENTS = "init_end train_begin train_end epoch_begin epoch_end step_begin substep_end pre_optimizer_step"
EVENTS = [f"on_{name}" for name in f"{_MOMENTS} optimizer_step step_end log evaluate save".split()]


@dataclass
class TrainerState:
    max_steps: int
    num_train_epochs: int
    train_batch_size: int
    logging_steps: int
    eval_steps: int
    save_steps: int
    is_world_process_zero: bool
    is_local_process_zero: bool
    global_step: int = 0
    epoch: float = 0.0
    num_input_tokens_seen: int = 0
    log_history: list[dict[str, Any]] = field(default_factory=list)
    best_metric: float | None = None
    best_global_step: int | None = None
    best_model_checkpoint: str | None = None
    is_hyper_param_search: bool = False


@dataclass
class TrainerControl:
    should_training_stop: bool = False
    should_epoch_stop: bool = False
    should_save: bool = False
    should_evaluate: bool = False
    should_log: bool = False


def checked(callbacks: Any) -> list[Any]:
    """Instances, from a list of them or of their classes."""
    items = callbacks if isinstance(callbacks, Iterable) else [callbacks]
    found = [item() if isinstance(item, type) else item for item in items]
    for item in found:
        if not any(hasattr(item, event) for event in EVENTS):
            raise TypeError(f"The callback {item!r} has none of the methods {', '.join(EVENTS)}.")
    return found


class Callbacks:
    """Calls each as `on_event(args, state, control, **objects)`. What one rank asks of `control`, all ranks do."""

    def __init__(self, items: Sequence[Any], job: Job, state: TrainerState, best: Best, ranks: Ranks) -> None:
        self.items, self.state, self.control, self.best, self.ranks = items, state, TrainerControl(), best, ranks
        tokenizer = job.processor if job.processor.image_processor else job.processor.tokenizer
        self.objects: dict[str, Any] = {"processing_class": tokenizer, "lr_scheduler": None}
        self.objects |= {"train_dataloader": job.loader, "eval_dataloader": job.eval_loader}
        self.args = SimpleNamespace(
            **job.settings.to_dict() | dict(process_index=ranks.rank, world_size=ranks.world_size)
        )
        vars(self.args).update(metric_for_best_model=best.metric, greater_is_better=best.sign > 0, device=ranks.device)
        if job.eval_loader is None:
            self.args.eval_strategy = "no"

    def begin(self, run: Path, lines: list[dict[str, Any]]) -> None:
        self.args.output_dir, self.state.log_history = str(run), list(lines)
        self.note_best(run)
        self.fire("on_init_end")
        self.fire("on_train_begin")

    def take(self, request: str) -> bool:
        """Whether `control` asks for this. It then no longer does."""
        asked = getattr(self.control, request)
        setattr(self.control, request, False)
        return asked

    def fire(self, event: str, **more: Any) -> None:
        if self.items:
            self.ranks.on_each(lambda: self._call(event, more))
        if self.items and self.ranks.joined:
            asked = self.ranks.gather([self.control])
            for spec in fields(TrainerControl):
                setattr(self.control, spec.name, any(getattr(control, spec.name) for control in asked))

    def _call(self, event: str, more: dict[str, Any]) -> None:
        for item in self.items:
            method = getattr(item, event, None)
            if method and (control := method(self.args, self.state, self.control, **self.objects, **more)):
                self.control = TrainerControl(*(getattr(control, spec.name) for spec in fields(TrainerControl)))
        if self.control.should_epoch_stop:
            raise ValueError("should_epoch_stop: a step's data follows from its number, so none can be skipped.")
        if self.control.should_evaluate and self.objects["eval_dataloader"] is None:
            raise ValueError("A callback set should_evaluate, but the run has no eval_dataset.")

    def log(self, line: dict[str, Any]) -> None:
        self.state.log_history.append(line | {"step": self.state.global_step})
        self.fire("on_log", logs=line)

    def note_best(self, run: Path) -> None:
        """After `on_evaluate`, in which `EarlyStoppingCallback` compares with the best of the earlier evaluations."""
        if self.items and (ranked := self.best.ranked()):
            self.state.best_metric, self.state.best_global_step = ranked[0][self.best.metric], ranked[0]["step"]
            kept = self.ranks.on_first(lambda: self.best.kept(run))
            self.state.best_model_checkpoint = str(kept[1]) if kept else None
