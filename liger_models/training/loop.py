"""The training loop. It waits for the GPU only to log, evaluate or save."""

import math
import os
import warnings
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from liger_models.data import Loader, Step
from liger_models.model import Model
from liger_models.training import resuming, schedule
from liger_models.training.building import build_optimizer
from liger_models.training.callbacks import Callbacks, TrainerState
from liger_models.training.custom_loss import as_objective
from liger_models.training.evaluation import evaluate, require_finite, with_host_metrics
from liger_models.training.given_model import GivenModel
from liger_models.training.interrupts import Interrupts
from liger_models.training.job import Job
from liger_models.training.neftune import with_neftune
from liger_models.training.objective import Metrics, shared_by
from liger_models.training.output import checkpoint, directory, export
from liger_models.training.output.best import Best
from liger_models.training.output.frozen_weights import FrozenWeights
from liger_models.training.output.given_weights import GivenWeights
from liger_models.training.output.metrics import means
from liger_models.training.output.publishing import Publisher
from liger_models.training.output.reporting import Reporter, peak_memory
from liger_models.training.parallel import Ranks
from liger_models.training.reducing import over_ranks
from liger_models.training.step import TrainStep
from liger_models.training.streaming import StreamLoader
from liger_models.training.task_building import start_task
from liger_models.weights.fingerprint import matches


class Progress(NamedTuple):
    """What belongs with the weights after a step."""

    step: int = 0
    num_tokens: int = 0
    task_state: Any = None


class PendingStep(NamedTuple):
    """A step whose metrics are still on the device."""

    before: Progress
    metrics: Metrics
    host_metrics: dict[str, float | None]  # what the host knows of it


class Extensions(NamedTuple):
    """What `train` may be given that is no setting, since no file can hold it."""

    model: GivenModel | None = None
    compute_loss: Callable[..., Any] | None = None
    callbacks: Sequence[Any] = ()

    def names(self) -> list[str]:
        return [name for name, value in self._asdict().items() if value]


class Trainer:
    """Takes `model` from step 0, or from the checkpoint that `resume` read, to the job's last step."""

    run: Path
    reporter: Reporter
    interrupts: Interrupts
    publisher: Publisher

    def __init__(self, job: Job, model: Model, frozen: Model | None, ranks: Ranks, extensions: Extensions) -> None:
        settings = self.settings = job.settings
        self.job, self.model, self.ranks, self.extensions = job, model, ranks, extensions
        if job.stop_ids:
            model.generation_config["eos_token_id"] = job.stop_ids
        if settings.pad_token:
            model.generation_config["pad_token_id"] = job.processor.tokenizer.pad_token_id
        self.optimizer = build_optimizer(job, model)
        self.task = start_task(job, model, frozen, ranks)
        whole = as_objective(extensions.compute_loss) if extensions.compute_loss else self.task.objective
        self.objective = shared_by(whole, ranks.layout.cp)
        norm = settings.max_grad_norm or settings.shared_grad_norm or math.inf  # unclipped, it still guards the weights
        objective = with_neftune(self.objective, settings.neftune_noise_alpha)
        self.train_step = TrainStep(
            model, self.optimizer, job.plan, max_grad_norm=norm, objective=objective, ranks=ranks
        )
        self.frozen_weights = (GivenWeights if job.given else FrozenWeights)(job, model, ranks)
        self.paths = resuming.absolute_paths(settings)
        self.best = Best(job)
        self.save_steps = self._interval(settings.save_strategy, settings.save_steps)
        self.eval_steps = self._interval(settings.eval_strategy, settings.eval_steps)
        self.evaluates = job.eval_loader is not None and settings.eval_strategy != "no"
        self.saves_best = self.evaluates and bool(self.save_steps or settings.load_best_model_at_end)
        self.progress = Progress()
        self.pending: list[PendingStep] = []
        self.unlogged: list[dict[str, float]] = []  # one for each step, read and found finite
        self.needs_pruning = True  # whether the run's folder may hold too many checkpoints
        self.finished = self.exported = False
        self.diverged_in_backward = False  # after some weights had been updated
        self.rate = 0.0  # of the last step
        self.callbacks = Callbacks(extensions.callbacks, job, self._state(), self.best, ranks)
        self.callbacks.objects |= {"model": model, "optimizer": self.optimizer}
        if extensions.callbacks:
            events = "on_substep_end", "on_pre_optimizer_step"
            self.train_step.after_backward = lambda last: self.callbacks.fire(events[last])

    @property
    def step(self) -> int:
        return self.progress.step

    @property
    def half_applied(self) -> bool:
        """Whether only some of the weights have had the update after `step`."""
        return self.diverged_in_backward or self.train_step.half_applied

    def resume(self, start: Path) -> None:
        state = checkpoint.read_state(start)
        self.frozen_weights.compare(state, start)
        if isinstance(self.job.loader, StreamLoader):
            self.job.loader.stream.resume(state["step"], state.get("stream"))
        self.best.restore(state, start.parent, self.ranks)
        checkpoint.load(start, state["step"], self.optimizer, self.ranks)
        records = state.get("frozen_weights", {}), self.frozen_weights.record
        before, now = (record.get("beside", {}).get("fingerprint", "none") for record in records)
        stale = resuming.data_changed(state, self.job) or not matches(before, now)
        self.task.state = None if stale else state.get("task")  # it may hold the reference's log-probs of the data
        self.progress, self.unlogged = Progress(state["step"], state["num_tokens"], self.task.state), state["unlogged"]

    def train(self, run: Path, reporter: Reporter, interrupts: Interrupts, publisher: Publisher) -> None:
        self.run, self.reporter, self.interrupts, self.publisher = run, reporter, interrupts, publisher
        self.model.train()
        self._update_state()
        self.callbacks.begin(run, reporter.lines)
        try:
            self._take_steps()
        finally:
            self.train_step.graphs.release()
        self.read_metrics()
        if not any(line.get("grad_norm") for line in reporter.lines) and self.ranks.rank == 0:
            why = " Each prompt's answers all got the same reward." * bool(self.settings.reward)
            warnings.warn(f"Every step's gradient was 0, so the run has learnt nothing.{why}", stacklevel=1)
        if self.step < self.job.total_steps and self.callbacks.control.should_training_stop:
            reporter.say(f"A callback stopped the run at step {self.step}.")
        elif self.step < self.job.total_steps:
            patience = self.settings.early_stopping_patience
            reporter.say(
                f"Stopping early at step {self.step}: {patience} evaluations in a row did not improve. "
                "To train further, resume with --early-stopping-patience none."
            )
        if self.save_steps or self.settings.load_best_model_at_end:
            self._save_and_tell()
        self.finished = True

    def export(self) -> float:
        """Writes the last weights, or the best. Returns the loss that they should give when read back."""
        step = self.step
        if self.settings.load_best_model_at_end and (kept := self.ranks.on_first(lambda: self.best.kept(self.run))):
            step = kept[0]["step"]
            checkpoint.load_weights(kept[1], step, self.optimizer, self.ranks, self.model)
            self.reporter.say(f"Exporting the best weights, from step {step}.")
        self.callbacks.fire("on_train_end")
        loss = export.write(self.job, self.model, self.run, self.ranks)
        self.ranks.on_first(lambda: directory.record_export(self.run, step, self.step))
        self.exported = True
        self._prune()  # the last weights gave a finite loss
        return loss

    def save(self) -> bool:
        """Writes the checkpoint of this step, unless it exists. Returns whether it did."""
        self.read_metrics()
        if self.ranks.on_first(lambda: self.step in checkpoint.checkpoints(self.run)):
            return False
        step, num_tokens, task_state = self.progress
        state = {"step": step, "num_tokens": num_tokens, "unlogged": self.unlogged, **self.job.record()}
        state |= {"task": self.task.stored_state(task_state), "frozen_weights": self.frozen_weights.record}
        state |= {"folder": str(self.run.resolve()), "paths": self.paths, "best": self.best.record()}
        state |= (
            {"stream": loader.stream.positions[step]} if isinstance(loader := self.job.loader, StreamLoader) else {}
        )
        state |= {"wandb_id": self.reporter.wandb_id} if self.reporter.wandb_id else {}
        state |= {"in_python": names} if (names := self.extensions.names()) else {}
        with self.reporter.paused(), self.ranks.sharing(OSError):
            saved = checkpoint.save(self.run, state, self.optimizer, self.ranks, self.model, self.job.processor)
        self.needs_pruning = True
        self.reporter.say(f"Saved {saved}")
        return True

    def read_metrics(self) -> None:
        """Brings the metrics to the host. Raises if one is not finite, with `progress` set to that of the weights."""
        if not self.pending:
            return
        names = list(self.pending[0].metrics)
        table = torch.stack([step.metrics[name].float() for step in self.pending for name in names])
        table = table.view(-1, len(names))
        if self.ranks.rank > 0:
            table[:, names.index("grad_norm")] = 0  # every rank has the whole norm, but only a partial mean of the rest
        pending, self.pending, failures = self.pending, [], []
        in_backward = self.job.plan.update_in_backward  # where a loss that is not finite stops the updates too
        rows = over_ranks(table, names, self.ranks).tolist()
        for (before, _, host_metrics), values in zip(pending, rows, strict=True):
            metrics = dict(zip(names, values, strict=True))
            try:
                self.unlogged.append(require_finite(with_host_metrics(metrics, host_metrics), before.step + 1))
            except FloatingPointError as error:
                failures.append(error)
            finite_loss = math.isfinite(metrics["loss"])
            if not math.isfinite(metrics["grad_norm"]) or (in_backward and not finite_loss):
                self.progress, self.diverged_in_backward = before, in_backward and finite_loss
                break
        if failures:
            raise failures[0]
        self._prune()

    def _steps(self, loader: Loader, start: int, stop: int) -> Iterator[Step]:
        """The loader's steps. Before each, all ranks stop together if one was asked to, or cannot read its data."""
        steps = loader.steps(start, stop)
        for _ in range(start, stop):
            self.interrupts.check()
            yield self.ranks.on_each(lambda: next(steps))

    def _take_steps(self) -> None:
        callbacks, first, per_epoch = self.callbacks, self.step, self.job.loader.steps_per_epoch
        if self.step and self.evaluates and self._due(self.eval_steps):
            self._evaluate()  # the run may have stopped between a step and its evaluation
        steps = self._steps(self.job.loader, self.step, self.job.total_steps)
        while not self._stops() and (step := next(steps, None)):
            if self.step == first or self.step % per_epoch == 0:
                callbacks.fire("on_epoch_begin")
            self._take(step)
            control = callbacks.control  # callbacks see what is due, and may change it
            control.should_log |= self.step == 1 or self._due(self.settings.logging_steps)
            control.should_evaluate |= self.evaluates and self._due(self.eval_steps)
            control.should_save |= bool(self.save_steps) and self._due(self.save_steps)
            callbacks.fire("on_step_end")
            self._log_evaluate_save()
            if self._due(per_epoch) or self._stops():
                callbacks.fire("on_epoch_end")
                self._log_evaluate_save()

    def _stops(self) -> bool:
        return self.callbacks.control.should_training_stop or self.best.out_of_patience()

    def _take(self, step: Step) -> None:
        before = self.progress
        self._prepare_step()
        self.callbacks.fire("on_step_begin")
        if not self.model.training:  # a callback may have generated
            self.model.train()
        self.rate = float(self.optimizer.param_groups[0]["lr"])
        step = self.task.prepare(step, self.job.loader, before.step)
        metrics = self.train_step(step.batches, step.num_labels)
        self.progress = Progress(before.step + 1, before.num_tokens + step.num_tokens, self.task.state)
        self.pending.append(PendingStep(before, metrics, step.metrics))
        self.reporter.advance(step.num_tokens)
        if self.train_step.after_backward:
            self.callbacks.fire("on_optimizer_step")
            self.optimizer.zero_grad()
        self._update_state()
        if self.step == 1 and not self.settings.reward:  # a reward function may score nothing in one step
            with self.ranks.sharing(ValueError):
                self.best.require_metric({**metrics, **step.metrics})

    def _update_state(self) -> None:
        progress, state = self.progress, self.callbacks.state
        state.global_step, state.num_input_tokens_seen = progress.step, progress.num_tokens
        state.epoch = progress.step / self.job.loader.steps_per_epoch

    def _log_evaluate_save(self) -> None:
        if self.callbacks.take("should_log"):
            self._log()
        if self.callbacks.take("should_evaluate"):
            self._evaluate()
        if self.callbacks.take("should_save"):
            self._save_and_tell()

    def _save_and_tell(self) -> None:
        """The Hub and callbacks hear of each checkpoint once, but not of one that an early ending leaves."""
        if self.save():
            with self.reporter.paused():
                self.publisher.saved(checkpoint.folder_of(self.run, self.step), self.step)
            self.callbacks.fire("on_save")

    def _state(self) -> TrainerState:
        total, settings = self.job.total_steps, self.settings
        return TrainerState(
            max_steps=total,
            num_train_epochs=math.ceil(total / self.job.loader.steps_per_epoch),
            train_batch_size=settings.per_device_train_batch_size,
            logging_steps=schedule.count_steps(settings.logging_steps, total),
            eval_steps=schedule.count_steps(self.eval_steps, total),
            save_steps=schedule.count_steps(self.save_steps, total),
            is_world_process_zero=self.ranks.rank == 0,
            is_local_process_zero=int(os.environ.get("LOCAL_RANK", self.ranks.rank)) == 0,
        )

    def _prune(self) -> None:
        """Applies --save-total-limit. Call it after a finite loss: only that shows that the last save is usable."""
        if self.needs_pruning and (limit := self.settings.save_total_limit):
            self.ranks.on_first(lambda: self.best.prune(self.run, limit))
        self.needs_pruning = False

    def _interval(self, strategy: str, steps: float) -> float:
        return {"steps": steps, "epoch": self.job.loader.steps_per_epoch, "no": 0}[strategy]

    def _prepare_step(self) -> None:
        """Sets the learning rate and the dropout's seed. Both follow from the step, so no checkpoint holds them."""
        torch.manual_seed(zlib.crc32(f"{self.settings.seed}:{self.step}:{self.ranks.rank}".encode()))
        rate = schedule.learning_rate(self.settings, self.step, self.job.total_steps)
        for group in self.optimizer.param_groups:
            group["lr"] = rate

    def _due(self, every: float) -> bool:
        total = self.job.total_steps
        return self.step == total or (every > 0 and self.step % schedule.count_steps(every, total) == 0)

    def _log(self) -> None:
        self.read_metrics()
        if not self.unlogged:  # a callback asked for a step that has its line
            return
        line = means(self.unlogged) | {
            "learning_rate": self.rate,
            "epoch": self.step / self.job.loader.steps_per_epoch,
            "num_tokens": self.progress.num_tokens,
            "peak_memory": self.ranks.max(peak_memory(self.ranks.device)),
        }
        self.unlogged = []
        self.ranks.on_each(lambda: self.reporter.log_training(self.step, line))
        if self.task.remarks:
            self.reporter.say(self.task.remarks)
        self.callbacks.log(line)

    def _evaluate(self) -> None:
        loader = self.job.eval_loader
        if loader is None or self.best.has(self.step):
            return
        self.read_metrics()
        self.train_step.graphs.make_room()
        with self.reporter.paused():
            steps = self._steps(loader, 0, loader.steps_per_epoch)
            prepared = (self.task.prepare(step, loader, self.step) for step in steps)
            scores = evaluate(self.model, prepared, self.objective, self.ranks)
            line = require_finite({f"eval_{name}": mean for name, mean in scores.items()}, self.step)
            self.ranks.on_each(lambda: self.reporter.log(self.step, line))
        self.best.evaluations.append({"step": self.step, **line})
        if not self.best.ranked():
            with self.ranks.sharing(ValueError):
                self.best.require_metric(line)
        self.callbacks.log(line)
        self.callbacks.fire("on_evaluate", metrics=line)
        if self.saves_best:
            due = self._due(self.save_steps) or self.callbacks.control.should_save
            self.best.save_if_best(self.run, self.step, self._save_and_tell, due, self.ranks)
        self.callbacks.note_best(self.run)
