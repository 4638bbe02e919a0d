"""The training loop. It waits for the GPU only to log, evaluate or save."""

import math
import shlex
import signal
import threading
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from liger_models.model import Model
from liger_models.training import checkpoint, folder, schedule, weights_record
from liger_models.training.building import build_optimizer
from liger_models.training.distributed import Ranks
from liger_models.training.evaluation import evaluate, require_finite, with_known
from liger_models.training.job import Job
from liger_models.training.replay import replay_layers
from liger_models.training.reporting import Reporter, peak_memory
from liger_models.training.step import Metrics, train_step
from liger_models.training.tasks.rewards import RewardError
from liger_models.training.tasks.starting import start_task


class Trainer:
    """Takes `model` from step 0, or from the checkpoint that `resume` read, to the job's last step."""

    def __init__(self, job: Job, model: Model, ranks: Ranks) -> None:
        self.job, self.settings, self.model, self.ranks = job, job.settings, model, ranks
        self.optimizer = build_optimizer(job, model)
        self.task = start_task(job, model, ranks)
        self.frozen_weights = ranks.on_first(lambda: weights_record.record(job, model))
        self.unpruned: Path | None = None  # the run's folder, while it may hold too many checkpoints
        self.step = self.num_tokens = self.uncounted_bytes = 0
        self.known: list[dict[str, float | None]] = []  # what the host knows of each unread step
        self.unread: list[Metrics] = []  # one for each step, still on the device
        self.unlogged: list[dict[str, float]] = []  # one for each step, read and found finite

    def resume(self, start: Path) -> None:
        state = checkpoint.read_state(start)
        for notice in weights_record.compare(state.get("frozen_weights", {}), self.frozen_weights, state["step"]):
            self.ranks.say(notice)
        checkpoint.load(start, state["step"], self.optimizer, self.ranks)
        self.step, self.num_tokens, self.unlogged = state["step"], state["num_tokens"], state["unlogged"]
        self.task.state = state.get("task")

    def train(self, run: Path, reporter: Reporter) -> None:
        settings, self.unpruned = self.settings, run
        save_steps = self._interval(settings.save_strategy, settings.save_steps)
        eval_steps = self._interval(settings.eval_strategy, settings.eval_steps)
        self.model.train()
        with _deferred_signals() as signals, replay_layers(self.job, self.model, self.optimizer, self.ranks) as graph:
            self.uncounted_bytes = graph.uncounted_bytes if graph else 0
            for step in self.job.loader.steps(self.step, self.job.total_steps):
                rate = self._prepare_step()
                step = self.task.prepare(step, self.job.loader, self.step)
                self.known.append(step.metrics)
                self.unread.append(
                    train_step(
                        self.model,
                        self.optimizer,
                        step.batches,
                        num_labels=step.num_labels,
                        max_grad_norm=settings.max_grad_norm or math.inf,  # the norm still guards the weights
                        objective=self.task.objective,
                    )
                )
                self.step, self.num_tokens = self.step + 1, self.num_tokens + step.num_tokens
                reporter.advance(step.num_tokens)
                if self.step == 1 or self._due(settings.logging_steps):
                    self._log(reporter, rate)
                if self.job.eval_loader and settings.eval_strategy != "no" and self._due(eval_steps):
                    self._evaluate(reporter)
                stop = self.ranks.max(max(signals, default=0))
                if stop or (save_steps and self._due(save_steps)):
                    self._save(run, reporter)
                    stop = self.ranks.max(max(signals, default=0))  # one may have come during the save
                if stop:
                    again = f"--config {shlex.quote(str(run / folder.SETTINGS_FILE))} --resume-from-checkpoint"
                    reporter.say(f"Stopped after step {self.step}. To go on, train with {again}")
                    raise KeyboardInterrupt if stop == signal.SIGINT else SystemExit(128 + stop)

    @contextmanager
    def saving_if_a_reward_fails(self, run: Path, reporter: Reporter) -> Iterator[None]:
        """A mistake in the user's code may show only after hours, and should not cost them."""
        try:
            yield
        except RewardError:
            if self.step and self.step not in checkpoint.checkpoints(run):
                self._save(run, reporter)
            raise

    def prune(self) -> None:
        """Applies --save-total-limit. A step's loss predates its update, so only a later loss vouches for a save."""
        run, self.unpruned = self.unpruned, None
        if run and self.settings.save_total_limit:
            self.ranks.on_first(lambda: checkpoint.prune(run, self.settings.save_total_limit))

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

    def _read(self) -> None:
        """Brings the metrics to the host, and stops the run at the first that is not finite."""
        if not self.unread:
            return
        names = list(self.unread[0])
        table = torch.stack([metrics[name].float() for metrics in self.unread for name in names]).view(-1, len(names))
        if self.ranks.rank > 0:
            table[:, names.index("grad_norm")] = 0  # every rank has the whole norm, but only its share of the rest
        for step, values in enumerate(self.ranks.sum(table).tolist(), self.step - len(self.unread) + 1):
            metrics = with_known(dict(zip(names, values, strict=True)), self.known.pop(0))
            self.unlogged.append(require_finite(metrics, step))
        self.unread = []
        self.prune()

    def _log(self, reporter: Reporter, rate: float) -> None:
        self._read()
        line = {}
        for name in dict.fromkeys(name for metrics in self.unlogged for name in metrics):
            values = [metrics[name] for metrics in self.unlogged if name in metrics]
            line[name] = sum(values) / len(values)
        self.unlogged = []
        line |= {
            "learning_rate": rate,
            "epoch": self.step / self.job.loader.steps_per_epoch,
            "num_tokens": self.num_tokens,
            "peak_memory": self.ranks.max(peak_memory(self.ranks.device) + self.uncounted_bytes),
        }
        reporter.log_training(self.step, line)
        if self.task.remarks:
            reporter.say(self.task.remarks)

    def _evaluate(self, reporter: Reporter) -> None:
        self._read()
        loader = self.job.eval_loader
        assert loader is not None
        with reporter.paused():
            steps = (self.task.prepare(step, loader, self.step) for step in loader.steps(0, loader.steps_per_epoch))
            means = evaluate(self.model, steps, self.task.objective, self.ranks)
            reporter.log(self.step, require_finite({f"eval_{name}": mean for name, mean in means.items()}, self.step))

    def _save(self, run: Path, reporter: Reporter) -> None:
        self._read()
        state = {"step": self.step, "num_tokens": self.num_tokens, "unlogged": self.unlogged, **self.job.record()}
        state |= {"task": self.task.state, "frozen_weights": self.frozen_weights}
        with reporter.paused():
            saved = checkpoint.save(run, state, self.optimizer, self.ranks)
        self.unpruned = run
        reporter.say(f"Saved {saved}")


@contextmanager
def _deferred_signals() -> Iterator[list[int]]:
    """Collects SIGTERM and Ctrl-C, so that the step can finish and be saved. A second Ctrl-C stops at once."""
    received: list[int] = []

    def note(number: int, _: object) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)

    in_main_thread = threading.current_thread() is threading.main_thread()  # no other may set a handler
    before = {number: signal.signal(number, note) for number in (signal.SIGINT, signal.SIGTERM) if in_main_thread}
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
