"""However a run ends early, its last finite step is saved, its exit status is not 0, and it says how to go on."""

import math
import signal
import sys
import traceback
from contextlib import suppress
from pathlib import Path
from typing import Self

from liger_models.training import out_of_memory
from liger_models.training.interrupts import Interrupts
from liger_models.training.loop import Trainer
from liger_models.training.output import checkpoint, directory, export
from liger_models.training.output.next_command import NextCommand
from liger_models.training.parallel import Ranks, reshard
from liger_models.training.tasks.rewards import RewardError
from liger_models.weights.runs import HALF_APPLIED_FOLDER


class Ending:
    """Around the training and the export of a run in `run`, which was resumed from `start` if there is one."""

    def __init__(
        self, trainer: Trainer, run: Path, start: Path | None, interrupts: Interrupts, command: NextCommand
    ) -> None:
        self.trainer: Trainer | None = trainer
        self.ranks: Ranks = trainer.ranks
        self.run, self.start, self.interrupts, self.command = run, start, interrupts, command
        self.best, self.total, self.step = trainer.best, trainer.job.total_steps, trainer.step
        self.lines: list[str] = []  # of the final message
        self.weights: Path | None = None  # where the weights are without the optimizer's state
        self.diverged = False  # whether the weights of `step` give a loss that is not finite
        self.complete = False  # whether all that the run was to write is written

    def release(self) -> None:
        """The weights are exported, so the model and its optimizer may be freed."""
        assert self.trainer is not None
        self.step, self.weights, self.trainer = self.trainer.step, self.run, None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if error is None:
            return
        if isinstance(error, RewardError | FloatingPointError):
            self.ranks.share(error)
        if self.interrupts.cause and self.ranks.world_size > 1:
            rank, number = self.interrupts.cause
            self.lines.append(f"Rank {rank} received {signal.Signals(number).name}.")
        try:
            if self.trainer:
                self._save_progress(self.trainer, error)
        except Exception as failure:  # the first error is the one to raise
            self.lines.append(f"Saving failed: {failure}")
            if not self._on_all_ranks(failure):  # the others must be told to stop waiting
                self.ranks.shared_errors.clear()
        finally:
            if self.ranks.rank == 0 or not self._on_all_ranks(error):
                print(self._message(), file=sys.stderr, flush=True)
        if isinstance(error, SystemExit) and error is not self.interrupts.raised:
            caller = traceback.extract_tb(error.__traceback__)[-1]
            place = f"{caller.name} ({caller.filename}, line {caller.lineno})"
            raise ValueError(f"{place} called sys.exit({error.code!r}) before the run had finished.") from error

    def _on_all_ranks(self, error: BaseException) -> bool:
        return error in self.ranks.shared_errors or self.ranks.world_size == 1

    def _save_progress(self, trainer: Trainer, error: BaseException) -> None:
        self.step = trainer.step
        if self.interrupts.at_once:
            return
        if not self._on_all_ranks(error):  # saving would wait for ever for ranks that are inside a collective
            self.lines.append(f"Rank {self.ranks.rank} cannot save alone, and the others may be inside a collective.")
            return
        if out_of_memory.explain(error, "train"):
            traceback.clear_frames(error.__traceback__)  # they hold the step's activations
        trainer.optimizer.zero_grad()
        reshard(trainer.model)
        suspect = isinstance(error, FloatingPointError)
        try:
            trainer.read_metrics()
        except FloatingPointError as earlier:
            self.lines.append(str(earlier))
            suspect = True
        self.step = trainer.step
        self.diverged = suspect and not math.isfinite(export.first_row_loss(trainer.job, trainer.model, self.ranks))
        if self.diverged:
            self.lines.append("Its weights give a loss that is not finite, so they are not kept.")
        elif self.step:
            self._save(trainer)
            self._make_resumable(trainer, checkpoint.folder_of(self.run, self.step))

    def _save(self, trainer: Trainer) -> None:
        if self.ranks.on_first(lambda: self.step in checkpoint.checkpoints(self.run)):
            return
        if trainer.half_applied:
            self.lines.append(f"Step {self.step + 1} had updated only some of the weights, so there is no checkpoint.")
            export.save_model(trainer.job, trainer.model, self.run / HALF_APPLIED_FOLDER, self.ranks)
            self.weights = self.run / HALF_APPLIED_FOLDER
            return
        try:
            trainer.save()
        except OSError as failure:
            self.lines.append(str(failure))
            if not trainer.exported:
                export.save_model(trainer.job, trainer.model, self.run, self.ranks)
                self.ranks.on_first(lambda: directory.record_export(self.run, self.step, self.step))
            self.weights = self.run

    def _make_resumable(self, trainer: Trainer, folder: Path) -> None:
        """--save-only-model leaves the optimizer out of every checkpoint but the one that a run must go on from."""
        if not self.ranks.on_first(lambda: checkpoint.has_only_model(folder)):
            return
        self.weights = folder
        if not (trainer.half_applied or trainer.finished):
            checkpoint.add_optimizer(folder, trainer.optimizer, self.ranks, trainer.model)
            self.weights = None

    def _message(self) -> str:
        if self.complete:
            return f"The run was asked to stop as it finished. It is complete, in {self.run}."
        lines = [f"Stopped after step {self.step} of {self.total}." if self.step else "Stopped in the first step."]
        lines += self.lines
        if self.weights:
            lines.append(f"The weights are in {self.weights}.")
        with suppress(OSError, ValueError):  # the folder may have gone
            lines += filter(None, [self.best.describe(self.run)])
            lines.append(self._how_to_continue())
        return "\n".join(lines)

    def _how_to_continue(self) -> str:
        usable: dict[int, Path] = {}
        if self.start and self.start.is_dir():
            usable[checkpoint.read_state(self.start)["step"]] = self.start
        saved = checkpoint.checkpoints(self.run)
        usable |= {step: path for step, path in saved.items() if not checkpoint.has_only_model(path)}
        if self.diverged:
            usable.pop(self.step, None)
        if (
            self.weights and self.total in saved.keys() - usable.keys()
        ):  # going back to an earlier checkpoint would delete it
            usable = {}
        if usable:
            return f"To go on from step {max(usable)}:\n{self.command.resume(usable[max(usable)])}"
        has_data = any(self.command.values[name] for name in ("dataset", "dataset_mixture", "datasets"))
        if self.weights and self.step < self.total and has_data:
            restart = self.command.restart(self.weights, self.total - self.step)
            return f"To train them for the remaining steps, with a new optimizer and schedule:\n{restart}"
        return "No steps remain." if self.weights and self.step == self.total else "There is no checkpoint."
