"""A run's evaluations: which is the best, where its weights are, and whether to stop early."""

from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from liger_models.options import suggest
from liger_models.training.job import Job
from liger_models.training.output import checkpoint
from liger_models.training.output.metrics import read_metrics
from liger_models.training.parallel import Ranks

Evaluation = dict[str, Any]  # its line of metrics.jsonl


class Best:
    def __init__(self, job: Job) -> None:
        settings = self.settings = job.settings
        name = settings.metric_for_best_model or ("reward" if settings.task == "grpo" else "loss")
        self.metric = "eval_" + name.removeprefix("eval_")
        greater = not name.endswith("loss") if settings.greater_is_better is None else settings.greater_is_better
        self.sign = 1 if greater else -1
        self.data = job.eval_loader.corpus.fingerprint if job.eval_loader else None
        self.evaluations: list[Evaluation] = []
        self.extra_step: int | None = None  # of a checkpoint that was saved only because it was the best
        self.earlier: list[int] = []  # the steps that were the best on other data, or by another metric

    def record(self) -> dict[str, Any]:
        names = "data", "metric", "sign", "evaluations", "extra_step", "earlier"
        return {name: getattr(self, name) for name in names}

    def restore(self, state: dict[str, Any], run: Path, ranks: Ranks) -> None:
        """Takes the record of a checkpoint in `run`, and from the run's metrics what that lacks."""
        data, metric, sign = self.data, self.metric, self.sign
        record = state.get("best", {})
        vars(self).update(record)
        # A step may have been saved first and evaluated by a resumed run. Format 1 recorded no evaluations.
        steps = range(state["step"] if record else 0, state["step"] + 1)
        lines = [line for line in read_metrics(run) if "eval_loss" in line and line["step"] in steps]
        self.evaluations += [line for line in lines if not self.has(line["step"])]
        other_data = data is not None and self.data not in (None, data)
        if (other_data or (metric, sign) != (self.metric, self.sign)) and (kept := self.kept(run)):
            self.earlier.append(kept[0]["step"])
            self.extra_step = None
        self.data, self.metric, self.sign = data or self.data, metric, sign
        if other_data:
            self.evaluations = []
            ranks.say("Note: the evaluation data has changed, so only evaluations from here on count for the best.")

    def has(self, step: int) -> bool:
        return any(evaluation["step"] == step for evaluation in self.evaluations)

    def require_metric(self, names: Collection[str]) -> None:
        """Raises unless the metric is among `names`, which are a training step's or an evaluation's."""
        known = [name.removeprefix("eval_") for name in names if name != "grad_norm"]
        name = self.metric.removeprefix("eval_")
        if self.settings.metric_for_best_model and name not in known:
            raise ValueError(
                f"--metric-for-best-model {name} is not a metric of this run, which has {', '.join(known)}."
                f"{suggest(name, known)}"
            )

    def ranked(self) -> list[Evaluation]:
        """The best first; among equals, the earliest."""
        scored = (evaluation for evaluation in self.evaluations if self.metric in evaluation)
        return sorted(scored, key=lambda evaluation: -self.sign * evaluation[self.metric])

    def kept(self, run: Path, unsaved: int | None = None) -> tuple[Evaluation, Path] | None:
        """The best evaluation whose weights are on disk, or that is of the step `unsaved`, and its checkpoint."""
        found = checkpoint.checkpoints(run) | ({unsaved: checkpoint.folder_of(run, unsaved)} if unsaved else {})
        return next(((each, found[each["step"]]) for each in self.ranked() if each["step"] in found), None)

    def save_if_best(self, run: Path, step: int, save: Callable[[], None], due: bool, ranks: Ranks) -> None:
        """Saves `step` if it is the best. A checkpoint that was not `due` is deleted once a better one is whole."""
        kept = ranks.on_first(lambda: self.kept(run, unsaved=step))
        if kept and kept[0]["step"] == step:
            beaten = None if self.extra_step is None else checkpoint.folder_of(run, self.extra_step)
            self.extra_step = None if due else step
            save()
            ranks.on_first(lambda: checkpoint.delete(beaten) if beaten and beaten.exists() else None)

    def prune(self, run: Path, limit: int) -> None:
        """Deletes the oldest checkpoints beyond `limit`, but never the latest, nor one that is or was the best."""
        saved, kept = checkpoint.checkpoints(run), self.kept(run)
        spared = {*list(saved)[-1:], *self.earlier, kept and kept[0]["step"]}
        for step in [step for step in saved if step not in spared][: max(len(saved) - limit, 0)]:
            checkpoint.delete(saved[step])

    def out_of_patience(self) -> bool:
        patience, ranked = self.settings.early_stopping_patience, self.ranked()
        return patience is not None and sum(each["step"] > ranked[0]["step"] for each in ranked) >= patience

    def describe(self, run: Path) -> str | None:
        if not (ranked := self.ranked()):
            return None
        kept, lines = self.kept(run), []
        if not kept or kept[0] is not ranked[0]:
            lines.append(f"The best evaluation was at step {ranked[0]['step']}{self._value(ranked[0])}, not saved.")
        if kept:
            lines.append(f"The best checkpoint is {kept[1]}{self._value(kept[0])}.")
        return " ".join(lines)

    def _value(self, evaluation: Evaluation) -> str:
        return f" ({self.metric} {evaluation[self.metric]:.4f})"
