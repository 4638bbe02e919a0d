"""A whole run, from its settings to its export."""

import copy
import gc
import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing, nullcontext, suppress
from dataclasses import replace
from datetime import date
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from liger_models.kernels.runtime.ahead import compiling_ahead
from liger_models.lora.vocabulary import renew_rows
from liger_models.model import Model
from liger_models.options import flag
from liger_models.training import out_of_memory, resuming, small_models
from liger_models.training.building import build_frozen, build_model
from liger_models.training.callbacks import checked
from liger_models.training.custom_loss import with_logits
from liger_models.training.dry_run import dry_run
from liger_models.training.endings import Ending
from liger_models.training.given_model import GivenModel, resident_bytes
from liger_models.training.interrupts import Interrupts
from liger_models.training.job import Job, prepare_job
from liger_models.training.job_plan import with_plan
from liger_models.training.loop import Extensions, Trainer
from liger_models.training.memory.measure import StepSpec
from liger_models.training.output import checkpoint, directory, disk, export, reporting
from liger_models.training.output.next_command import NextCommand
from liger_models.training.output.publishing import Publisher
from liger_models.training.parallel import Ranks, join_ranks, shard
from liger_models.training.parallel.choosing import arrange
from liger_models.training.parallel.syncing import copy_first_ranks_weights
from liger_models.training.rehearsal import rehearse
from liger_models.training.settings import TrainSettings, recipe


class Result(NamedTuple):
    output_dir: Path | None  # holds the model or adapter; None after a dry run
    metrics: list[dict[str, Any]]  # the lines of metrics.jsonl


def train(
    model: str | Path | Model | None = None,
    *,
    processing_class: Any = None,
    compute_loss: Callable[..., Any] | None = None,
    callbacks: Any = None,
    **options: Any,
) -> Result:
    """Does what `liger-models train` does. The `options` are its flags, which are the fields of `TrainSettings`.

    `model` is a Hub id, a folder, a family's name, or a model to train in place, whose tokenizer is its checkpoint's or
    `processing_class`. `dataset` and `eval_dataset` may also be lists of rows. See docs/your-own-loop.md for
    `compute_loss` and `callbacks`. A resumed run takes the options that are left out from its checkpoint.
    """
    loaded = None if isinstance(model, str | os.PathLike | None) else GivenModel(model, processing_class)
    if processing_class is not None and not loaded:
        raise ValueError("processing_class goes with a model object. A model that is named brings its own tokenizer.")
    extensions = Extensions(loaded, compute_loss, checked(callbacks or ()))
    given = recipe.keywords({"model": None if loaded else model, **options})
    given = loaded.settings(given) if loaded else given
    if given.get("resume_from_checkpoint"):
        given = resuming.complete(given)
    if loaded and given.get("model") is None:
        given |= loaded.names()
    if given.get("model") is None:
        raise ValueError("train needs a model: a Hub id, a folder, a family's name or a model object.")
    settings = TrainSettings(**given)
    if compute_loss and settings.task != "sft":
        raise ValueError(f"compute_loss replaces the loss of --task sft, but this run's task is {settings.variant}.")
    return run(replace(settings, cuda_graphs=False) if compute_loss else settings, extensions=extensions)


def run(
    settings: TrainSettings,
    program: Sequence[str] | None = None,
    *,
    notice: Callable[[Job], str] | None = None,
    extensions: Extensions = Extensions(),  # noqa: B008 (a tuple)
) -> Result:
    """`program` is how a shell starts the train command, if one did. `notice` gives more to say about the job."""
    with join_ranks(settings.device, settings.ddp_timeout) as ranks:
        ranks = arrange(ranks, settings)
        reporting.require_trackers(settings)
        output_dir, start = ranks.on_first(lambda: directory.locate(settings))
        state = checkpoint.read_resumable(start) if start else None
        if state:
            _require_extensions(state.get("in_python", []), extensions.names(), ranks)
        _require_data(settings, resumed=start is not None)
        day = date.fromisoformat(state["date"]) if state else ranks.on_first(date.today)
        resumed = start if state and state["format_version"] > 1 else None  # format 1 holds no tokenizer
        # A resumed run builds its model from another source, but its settings go on naming --model.
        source = _source(settings, state, resumed, extensions.model) if state and resumed else {}
        prepared = prepare_job(replace(settings, **source), ranks, day, resumed, extensions.model)
        built, spec = _planned(prepared, ranks, extensions)
        ranks = replace(ranks, layout=spec.layout)
        # `built` names where the weights are now. `job` keeps the names that the run was started with.
        job = replace(built, settings=replace(built.settings, **{name: getattr(settings, name) for name in source}))
        if notice and (text := notice(job)):
            ranks.say(text)
        if state and start:
            for change in resuming.compare(state, start, job, built.settings.model == str(start.resolve())):
                ranks.say(change)
        publisher = Publisher(job, output_dir, ranks)  # which checks its access, before any weight is loaded
        if settings.dry_run:
            dry_run(prepared, built, spec, ranks)
            return Result(None, [])
        try:
            with job.given.training(job.config, ranks.device, lora=job.settings.lora) if job.given else nullcontext():
                result = _train(job, built, spec, ranks, output_dir, start, program, extensions, publisher)
        except RuntimeError as error:
            if message := out_of_memory.explain(error, "train"):
                raise MemoryError(message) from error
            raise
        assert result.output_dir
        publisher.finish(result.output_dir)  # the others stay, since a node that ends may take torchrun's store with it
    return result


def _require_extensions(before: list[str], now: list[str], ranks: Ranks) -> None:
    if needed := [f"{name}=" for name in before if name not in (*now, "callbacks")]:
        raise ValueError(
            f"The run was given {' and '.join(needed)} in Python, which no checkpoint holds. "
            "Resume it with liger_models.train, and pass the same again."
        )
    if "model" in now and "model" not in before:
        raise ValueError("The run loaded its model by name. Resume it without a model object.")
    for name in sorted({*before} ^ {*now}):
        ranks.say(f"Note: the run {'now has' if name in now else 'no longer has'} {name}, so it may differ.")


def _source(settings: TrainSettings, state: dict[str, Any], start: Path, given: GivenModel | None) -> dict[str, Any]:
    if given is None:
        return resuming.model_source(settings, state, start)
    if given.model.lora is None:
        return {}
    # The object may be the one that the run gave its adapter to.
    return {"lora_target_modules": (), "lora_modules_to_save": (), "lora_alpha": settings.lora_alpha}


def _planned(job: Job, ranks: Ranks, extensions: Extensions) -> tuple[Job, StepSpec]:
    resident = resident_bytes(job.given.model) if job.given else 0
    if extensions.compute_loss:
        with suppress(MemoryError):  # the loss may well build no logits, so the run gets its chance
            return with_plan(job, ranks, objective=with_logits, resident=resident)
    return with_plan(job, ranks, resident=resident)


def _require_data(settings: TrainSettings, *, resumed: bool) -> None:
    for name in resuming.given_in_python(vars(settings)):
        raise ValueError(
            f"The run's {name} was given in Python, and no file holds it. "
            f"Pass {name}= to liger_models.train again, or give {flag(name)} a file."
        )
    # Built-in data is for random weights. Other tasks have none, and say which columns they need.
    if settings.has_data or resumed or settings.dry_run or settings.variant not in ("sft", "distill"):
        return
    if not (settings.from_scratch or small_models.family_named(settings.model)):
        raise ValueError(f"Fine-tuning {settings.model} needs a --dataset, and it is missing or empty.")


def _models(job: Job, ranks: Ranks) -> tuple[Model, Model | None]:
    """The trained model, and its teacher or reference."""
    if job.given and ranks.layout.dp_replicate > 1:
        copy_first_ranks_weights(job.given.model)
    if not (job.given and job.frozen and job.frozen.source is None and not job.frozen.adapter_only):
        return build_model(job, ranks), build_frozen(job, ranks)
    reference = copy.deepcopy(job.given.model).requires_grad_(False).eval()  # before the model is sharded
    renew_rows(reference, job.config.text.vocab_size, job.new_rows)
    if ranks.sharded:
        shard(reference, ranks)
    return build_model(job, ranks), reference


def _train(
    job: Job,
    built: Job,
    spec: StepSpec,
    ranks: Ranks,
    output_dir: Path | None,
    start: Path | None,
    program: Sequence[str] | None,
    extensions: Extensions,
    publisher: Publisher,
) -> Result:
    with compiling_ahead(ranks.device, partial(rehearse, spec, job.plan)):
        trainer = Trainer(job, *_models(built, ranks), ranks, extensions)
    if start:
        trainer.resume(start)
        ranks.say(f"Resuming from {start}.")
    elif job.settings.resume_from_checkpoint:
        ranks.say(f"{output_dir} has no checkpoint yet, so the run starts at its first step.")
    ranks.on_first(partial(disk.require_room, trainer, output_dir, start))
    step, best = trainer.step, trainer.best
    wandb_id = ranks.on_first(lambda: reporting.wandb_run_of(start))  # before later checkpoints are deleted
    with ExitStack() as stack:
        # Only now, when nothing is left that could refuse to start, does the folder change.
        run = ranks.on_first(lambda: directory.prepare(output_dir, start, step, job.settings, stack))
        trainer.frozen_weights.copy_to(run, trainer.task.reference)
        if start and not directory.continues(run, start) and (kept := best.kept(start.parent)):
            ranks.on_first(lambda: checkpoint.copy(kept[1], run))
        ranks.say(f"{job.describe_steps()} Writing to {run}")
        interrupts = stack.enter_context(Interrupts(ranks))
        reporter = reporting.Reporter(
            run, job.settings, step, job.total_steps, active=ranks.rank == 0, wandb_id=wandb_id
        )
        command = NextCommand(job.settings, run, program, extensions.names())
        with Ending(trainer, run, start, interrupts, command) as ending:
            with closing(reporter):
                trainer.train(run, reporter, interrupts, publisher)
            loss = trainer.export()
            interrupts.check()  # while there is still an optimizer to save
            ending.release()
            del trainer
            gc.collect()  # the trained model and its optimizer make room for the reloaded one
            if job.given:
                job.given.exported(run)
            with job.given.making_room() if job.given else nullcontext():
                export.verify(job, run, loss, ranks)
                lines = ranks.on_first(lambda: reporter.lines)
                interrupts.agree()
                alone = interrupts.ranks = ranks.leave()
                if ranks.rank == 0 and job.settings.lora:
                    export.merge(job, run, loss, alone)
            reporter.plot()
            if named := best.describe(run):
                ranks.say(named)
            ending.complete = True
            interrupts.check()
    return Result(run, lines)
