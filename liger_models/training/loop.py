"""The training loop. It waits for the GPU only to log, evaluate or save."""

import math
import warnings
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch

from liger_models.data import Loader, Step
from liger_models.model import Model
from liger_models.training import resuming, schedule
from liger_models.training.building import build_frozen, build_optimizer
from liger_models.training.evaluation import evaluate, require_finite, with_host_metrics
from liger_models.training.interrupts import Interrupts
from liger_models.training.job import Job
from liger_models.training.neftune import with_neftune
from liger_models.training.objective import Metrics
from liger_models.training.output import checkpoint, directory, export
from liger_models.training.output.best import Best
from liger_models.training.output.frozen_weights import FrozenWeights
from liger_models.training.output.metrics import means
from liger_models.training.output.reporting import Reporter, peak_memory
from liger_models.training.parallel import Ranks
from liger_models.training.step import TrainStep
from liger_models.training.task_building import start_task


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


class Trainer:
    """Takes `model` from step 0, or from the checkpoint that `resume` read, to the job's last step."""

    run: Path
    reporter: Reporter
    interrupts: Interrupts

    def __init__(self, job: Job, model: Model, ranks: Ranks) -> None:
        settings = self.settings = job.settings
        self.job, self.model, self.ranks = job, model, ranks
        if job.stop_ids:
            model.generation_config["eos_token_id"] = job.stop_ids
        self.optimizer = build_optimizer(job, model)
        self.task = start_task(job, model, build_frozen(job, ranks), ranks)
        norm = settings.max_grad_norm or settings.shared_grad_norm or math.inf  # unclipped, it still guards the weights
        objective = with_neftune(self.task.objective, settings.neftune_noise_alpha)
        self.train_step = TrainStep(model, self.optimizer, job.plan, max_grad_norm=norm, objective=objective)
        self.frozen_weights = FrozenWeights(job, model, ranks)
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
        self.exported = False
        self.diverged_in_backward = False  # after some weights had been updated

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
        self.best.restore(state, start.parent, self.ranks)
        checkpoint.load(start, state["step"], self.optimizer, self.ranks)
        self.task.state = None if resuming.data_changed(state, self.job) else state.get("task")
        self.progress, self.unlogged = Progress(state["step"], state["num_tokens"], self.task.state), state["unlogged"]

    def train(self, run: Path, reporter: Reporter, interrupts: Interrupts) -> None:
        self.run, self.reporter, self.interrupts = run, reporter, interrupts
        self.model.train()
        try:
            if self.step:
                self._evaluate_if_due()  # the run may have stopped between a step and its evaluation
            steps = self._steps(self.job.loader, self.step, self.job.total_steps)
            while not self.best.out_of_patience() and (step := next(steps, None)):
                self._take(step)
                self._evaluate_if_due()
                if self.save_steps and self._due(self.save_steps):
                    self.save()
        finally:
            self.train_step.graphs.release()
        if not any(line.get("grad_norm") for line in reporter.lines) and self.ranks.rank == 0:
            why = " Each prompt's answers all got the same reward." * bool(self.settings.reward)
            warnings.warn(f"Every step's gradient was 0, so the run has learnt nothing.{why}", stacklevel=1)
        if self.step < self.job.total_steps:
            patience = self.settings.early_stopping_patience
            reporter.say(
                f"Stopping early at step {self.step}: {patience} evaluations in a row did not improve. "
                "To train further, resume with --early-stopping-patience none."
            )
        if self.save_steps or self.settings.load_best_model_at_end:
            self.save()

    def export(self) -> float:
        """Writes the last weights, or the best. Returns the loss that they should give when read back."""
        step = self.step
        if self.settings.load_best_model_at_end and (kept := self.ranks.on_first(lambda: self.best.kept(self.run))):
            step = kept[0]["step"]
            checkpoint.load(kept[1], step, self.optimizer, self.ranks)
            self.reporter.say(f"Exporting the best weights, from step {step}.")
        loss = export.write(self.job, self.model, self.run, self.ranks)
        self.ranks.on_first(lambda: directory.record_export(self.run, step, self.step))
        self.exported = True
        self._prune()  # the last weights gave a finite loss
        return loss

    def save(self) -> None:
        """Writes the checkpoint of this step, unless it exists."""
        self.read_metrics()
        if self.ranks.on_first(lambda: self.step in checkpoint.checkpoints(self.run)):
            return
        step, num_tokens, task_state = self.progress
        state = {"step": step, "num_tokens": num_tokens, "unlogged": self.unlogged, **self.job.record()}
        state |= {"task": task_state, "frozen_weights": self.frozen_weights.record}
        state |= {"folder": str(self.run.resolve()), "paths": self.paths, "best": self.best.record()}
        with self.reporter.paused(), self.ranks.sharing(OSError):
            saved = checkpoint.save(self.run, state, self.optimizer, self.ranks, self.model, self.job.processor)
        self.needs_pruning = True
        self.reporter.say(f"Saved {saved}")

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
        for (before, _, host_metrics), values in zip(pending, self.ranks.sum(table).tolist(), strict=True):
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

    def _take(self, step: Step) -> None:
        before, rate = self.progress, self._prepare_step()
        step = self.task.prepare(step, self.job.loader, before.step)
        metrics = self.train_step(step.batches, step.num_labels)
        self.progress = Progress(before.step + 1, before.num_tokens + step.num_tokens, self.task.state)
        self.pending.append(PendingStep(before, metrics, step.metrics))
        self.reporter.advance(step.num_tokens)
        if self.step == 1 or self._due(self.settings.logging_steps):
            self._log(rate)
        if self.step == 1 and not self.settings.reward:  # a reward function may score nothing in one step
            with self.ranks.sharing(ValueError):
                self.best.require_metric({**metrics, **step.metrics})

    def _prune(self) -> None:
        """Applies --save-total-limit. Call it after a finite loss: only that shows that the last save is usable."""
        if self.needs_pruning and (limit := self.settings.save_total_limit):
            self.ranks.on_first(lambda: self.best.prune(self.run, limit))
        self.needs_pruning = False

    def _interval(self, strategy: str, steps: float) -> float:
        return {"steps": steps, "epoch": self.job.loader.steps_per_epoch, "no": 0}[strategy]

    def _prepare_step(self) -> float:
        """Sets the learning rate and the dropout's seed. Both follow from the step, so no checkpoint holds them."""
        torch.manual_seed(zlib.crc32(f"{self.settings.seed}:{self.step}:{self.ranks.rank}".encode()))
        rate = schedule.learning_rate(self.settings, self.step, self.job.total_steps)
        for group in self.optimizer.param_groups:
            group["lr"] = rate
        return rate

    def _due(self, every: float) -> bool:
        total = self.job.total_steps
        return self.step == total or (every > 0 and self.step % schedule.count_steps(every, total) == 0)

    def _log(self, rate: float) -> None:
        self.read_metrics()
        line = means(self.unlogged) | {
            "learning_rate": rate,
            "epoch": self.step / self.job.loader.steps_per_epoch,
            "num_tokens": self.progress.num_tokens,
            "peak_memory": self.ranks.max(peak_memory(self.ranks.device)),
        }
        self.unlogged = []
        self.reporter.log_training(self.step, line)
        if self.task.remarks:
            self.reporter.say(self.task.remarks)

    def _evaluate_if_due(self) -> None:
        loader = self.job.eval_loader
        if not (loader and self.evaluates and self._due(self.eval_steps)) or self.best.has(self.step):
            return
        self.read_metrics()
        self.train_step.graphs.make_room()
        with self.reporter.paused():
            steps = self._steps(loader, 0, loader.steps_per_epoch)
            prepared = (self.task.prepare(step, loader, self.step) for step in steps)
            scores = evaluate(self.model, prepared, self.task.objective, self.ranks)
            line = require_finite({f"eval_{name}": mean for name, mean in scores.items()}, self.step)
            self.reporter.log(self.step, line)
        self.best.evaluations.append({"step": self.step, **line})
        if not self.best.ranked():
            with self.ranks.sharing(ValueError):
                self.best.require_metric(line)
        if self.saves_best:
            self.best.save_if_best(self.run, self.step, self.save, self._due(self.save_steps), self.ranks)
