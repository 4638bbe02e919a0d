"""A whole run, from its settings to its export."""

import gc
from contextlib import closing
from datetime import date
from pathlib import Path

from liger_models import out_of_memory
from liger_models.training import Result, checkpoint, export, folder, reporting
from liger_models.training.building import build_model
from liger_models.training.distributed import Ranks, join_ranks
from liger_models.training.dry_run import dry_run
from liger_models.training.job import Job, plan
from liger_models.training.loop import Trainer
from liger_models.training.settings import Settings


def run(settings: Settings) -> Result:
    with join_ranks(settings.device) as ranks, closing(folder.Lock()) as lock:
        reporting.require_trackers(settings)
        output_dir, start = ranks.on_first(lambda: folder.locate(settings))
        if not settings.dry_run:
            ranks.on_first(lambda: lock.take(output_dir))
        state = checkpoint.read_state(start) if start else None
        day = date.fromisoformat(state["date"]) if state else ranks.on_first(date.today)
        job = plan(settings, ranks, day)
        if state:
            for notice in folder.compare(state, job):
                ranks.say(notice)
        if settings.dry_run:
            dry_run(job, ranks)
            return Result(None, [])
        try:
            output_dir, loss = _train(job, ranks, output_dir, start, lock)
            gc.collect()  # the trained model and its optimizer make room for the reloaded one
            export.verify(job, output_dir, loss, ranks)
        except RuntimeError as error:
            if message := out_of_memory.explain(error, "train"):
                raise MemoryError(message) from error
            raise
        ranks.on_first(lambda: reporting.plot(output_dir))
        return Result(output_dir, ranks.on_first(lambda: folder.read_metrics(output_dir)))


def _train(
    job: Job, ranks: Ranks, output_dir: Path | None, start: Path | None, lock: folder.Lock
) -> tuple[Path, float]:
    """Trains and exports. Returns the run's folder, and the loss that the export should give."""
    model = build_model(job, ranks)
    if job.stop_ids:
        model.generation_config["eos_token_id"] = job.stop_ids
    trainer = Trainer(job, model, ranks)
    if start:
        trainer.resume(start)
        ranks.say(f"Resuming from {start}.")
    elif job.settings.resume_from_checkpoint:
        ranks.say(f"{output_dir} has no checkpoint yet, so the run starts at its first step.")
    # Only now, when nothing is left that could refuse to start, does the folder change.
    run = ranks.on_first(lambda: folder.prepare(output_dir, start, trainer.step, job.settings, lock))
    ranks.say(f"{job.describe_steps()} Writing to {run}")
    reporter = reporting.Reporter(run, job.settings, trainer.step, job.total_steps, active=ranks.rank == 0)
    with closing(reporter), trainer.saving_if_a_reward_fails(run, reporter):
        trainer.train(run, reporter)
    loss = export.write(job, model, run, ranks)
    trainer.prune()  # the last weights gave a finite loss
    return run, loss
