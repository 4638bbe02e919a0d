"""A whole run, from its settings to its export."""

import gc
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from datetime import date
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from liger_models.options import flag
from liger_models.training import out_of_memory, resuming, small_models
from liger_models.training.building import build_model
from liger_models.training.dry_run import dry_run
from liger_models.training.endings import Ending
from liger_models.training.interrupts import Interrupts
from liger_models.training.job import Job, prepare_job
from liger_models.training.job_plan import with_plan
from liger_models.training.loop import Trainer
from liger_models.training.output import checkpoint, directory, disk, export, reporting
from liger_models.training.output.next_command import NextCommand
from liger_models.training.parallel import Ranks, join_ranks
from liger_models.training.settings import TrainSettings


class Result(NamedTuple):
    output_dir: Path | None  # holds the model or adapter; None after a dry run
    metrics: list[dict[str, Any]]  # the lines of metrics.jsonl


def train(model: str | Path | None = None, **options: Any) -> Result:
    """Does what `liger-models train` does. The keywords are its flags, which are the fields of `TrainSettings`.

    `model` is a Hub id, a folder or a family's name. `dataset` and `eval_dataset` may also be lists of rows.
    A resumed run takes what is left out from its checkpoint.
    """
    given: dict[str, Any] = {"model": model, **options}
    if given.get("resume_from_checkpoint"):
        given = resuming.complete(given)
    if given.get("model") is None:
        raise ValueError("train needs a model: a Hub id, a folder or a family's name.")
    return run(TrainSettings(**given))


def run(settings: TrainSettings, program: Sequence[str] | None = None) -> Result:
    """`program` is how a shell starts the train command, if one did."""
    with join_ranks(settings.device) as ranks:
        reporting.require_trackers(settings)
        output_dir, start = ranks.on_first(lambda: directory.locate(settings))
        state = checkpoint.read_resumable(start) if start else None
        _require_data(settings, resumed=start is not None)
        day = date.fromisoformat(state["date"]) if state else ranks.on_first(date.today)
        resumed = start if state and state["format_version"] > 1 else None  # format 1 holds no tokenizer
        # A resumed run builds its model from another source, but its settings go on naming --model.
        source = resuming.model_source(settings, state, resumed) if state and resumed else {}
        built, spec = with_plan(prepare_job(replace(settings, **source), ranks, day, resumed), ranks)
        # `built` names where the weights are now. `job` keeps the names that the run was started with.
        job = replace(built, settings=replace(built.settings, **{name: getattr(settings, name) for name in source}))
        if state and start:
            for notice in resuming.compare(state, start, job, built.settings.model == str(start.resolve())):
                ranks.say(notice)
        if settings.dry_run:
            dry_run(built, spec, ranks)
            return Result(None, [])
        try:
            return _train(job, built, ranks, output_dir, start, program)
        except RuntimeError as error:
            if message := out_of_memory.explain(error, "train"):
                raise MemoryError(message) from error
            raise


def _require_data(settings: TrainSettings, *, resumed: bool) -> None:
    for name in resuming.given_in_python(vars(settings)):
        raise ValueError(
            f"The run's {name} was given in Python, and no file holds it. "
            f"Pass {name}= to liger_models.train again, or give {flag(name)} a file."
        )
    # Built-in data is for random weights. Other tasks have none, and say which columns they need.
    if settings.dataset is not None or resumed or settings.dry_run or settings.variant not in ("sft", "distill"):
        return
    if not (settings.from_scratch or small_models.family_named(settings.model)):
        raise ValueError(f"Fine-tuning {settings.model} needs a --dataset, and it is missing or empty.")


def _train(
    job: Job, built: Job, ranks: Ranks, output_dir: Path | None, start: Path | None, program: Sequence[str] | None
) -> Result:
    trainer = Trainer(job, build_model(built, ranks), ranks)
    if start:
        trainer.resume(start)
        ranks.say(f"Resuming from {start}.")
    elif job.settings.resume_from_checkpoint:
        ranks.say(f"{output_dir} has no checkpoint yet, so the run starts at its first step.")
    ranks.on_first(partial(disk.require_room, trainer, output_dir, start))
    step, best = trainer.step, trainer.best
    with ExitStack() as stack:
        # Only now, when nothing is left that could refuse to start, does the folder change.
        run = ranks.on_first(lambda: directory.prepare(output_dir, start, step, job.settings, stack))
        trainer.frozen_weights.copy_to(run, trainer.task.reference)
        if start and not directory.continues(run, start) and (kept := best.kept(start.parent)):
            ranks.on_first(lambda: checkpoint.copy(kept[1], run))
        ranks.say(f"{job.describe_steps()} Writing to {run}")
        interrupts = stack.enter_context(Interrupts(ranks))
        reporter = reporting.Reporter(run, job.settings, step, job.total_steps, active=ranks.rank == 0)
        with Ending(trainer, run, start, interrupts, NextCommand(job.settings, run, program)) as ending:
            with closing(reporter):
                trainer.train(run, reporter, interrupts)
            loss = trainer.export()
            interrupts.check()  # while there is still an optimizer to save
            ending.release()
            del trainer
            gc.collect()  # the trained model and its optimizer make room for the reloaded one
            export.verify(job, run, loss, ranks)
            reporter.plot()
            if named := best.describe(run):
                ranks.say(named)
            ending.complete = True
            interrupts.check()
    return Result(run, ranks.on_first(lambda: reporter.lines))
