"""A run's folder: choosing it, locking it, and clearing it for this run."""

import json
import os
import time
from contextlib import AbstractContextManager, ExitStack, suppress
from pathlib import Path
from typing import Any

import filelock

from liger_models.training.output import checkpoint, guards
from liger_models.training.output.metrics import as_jsonl, read_metrics
from liger_models.training.settings import TrainSettings
from liger_models.weights import runs
from liger_models.weights.reading import require_utf8
from liger_models.weights.texts import write_texts

RUNS_FOLDER = "runs"


def locate(settings: TrainSettings) -> tuple[Path | None, Path | None]:
    """Returns the run's folder (None for a new one) and the checkpoint to resume, if any. Both are checked."""
    start = find_checkpoint(settings.resume_from_checkpoint, settings.output_dir)
    run = Path(settings.output_dir).expanduser() if settings.output_dir else start and start.parent
    if run is not None:
        require_utf8(run)  # or nothing that the run saves could be loaded
        if run.exists():
            guards.check(run, start if continues(run, start) else None, settings)
        if (run / runs.LOCK_FILE).exists() and not settings.dry_run:
            with _lock(run):  # before this run takes any of the other's memory
                pass
    if start is not None:
        read_metrics(start.parent)
    return run, start


def find_checkpoint(resume: bool | str | os.PathLike[str], output_dir: str | os.PathLike[str] | None) -> Path | None:
    """The checkpoint that --resume-from-checkpoint means; None if the run starts at its first step."""
    if isinstance(resume, str | os.PathLike):
        given = Path(resume).expanduser().resolve()
        start = given if (given / runs.STATE_FILE).exists() else runs.latest_checkpoint(given)
        if start is None:
            raise FileNotFoundError(f"--resume-from-checkpoint: {given} is not a checkpoint, and holds none.")
        return start
    if resume and not output_dir:
        raise ValueError("--resume-from-checkpoint needs a folder: give it one, or give --output-dir.")
    return runs.latest_checkpoint(Path(output_dir).expanduser()) if resume and output_dir else None


def continues(run: Path | None, start: Path | None) -> bool:
    """Whether a run goes on in the folder of its checkpoint."""
    return run is not None and start is not None and start.parent.resolve() == run.resolve()


def replaced(run: Path, start: Path | None, step: int) -> list[Path]:
    """What a run that starts at `step` deletes from its folder, the latest checkpoint first."""
    saved = reversed(runs.checkpoints(run).items())
    if continues(run, start):
        return [path for number, path in saved if number > step]
    files = [path for path in run.glob("*") if guards.EXPORT.fullmatch(path.name)]
    return [*(path for _, path in saved), *files, *run.glob(runs.TENSORBOARD_FOLDER)]


def prepare(run: Path | None, start: Path | None, step: int, settings: TrainSettings, stack: ExitStack) -> Path:
    """Locks the folder until `stack` closes, leaves only this run in it, up to `step`, and records the settings."""
    run = run or _new_folder(settings.run_name or settings.model)
    run.mkdir(parents=True, exist_ok=True)
    stack.enter_context(_lock(run))
    guards.check(run, start if continues(run, start) else None, settings)  # another run may have come meanwhile
    for path in replaced(run, start, step):
        checkpoint.delete(path) if path.is_dir() else path.unlink()
    # Without its own path in it, the record stays true when the folder is copied or moved.
    again = {"output_dir": None, "overwrite_output_dir": False, "resume_from_checkpoint": False}
    recorded = json.dumps(settings.to_dict() | again | {"ignore_data_skip": False}, indent=2, ensure_ascii=False)
    recorded = recorded.encode(errors="backslashreplace").decode()  # a data file's name need not be UTF-8
    lines = [line for line in (read_metrics(start.parent) if start else []) if line["step"] <= step]
    write_texts(run, {runs.SETTINGS_FILE: recorded, runs.METRICS_FILE: as_jsonl(lines)})
    if (exported := guards.read_or_empty(run / runs.EXPORT_FILE)).get("last_step", 0) > step:  # the run has gone back
        record_export(run, exported.get("step"), step)
    return run


def record_export(run: Path, step: int | None, last_step: int) -> None:
    """The export holds the weights of `step`. It is out of date once the run has a checkpoint after `last_step`."""
    write_texts(run, {runs.EXPORT_FILE: json.dumps({"step": step, "last_step": last_step})})


def _lock(run: Path) -> AbstractContextManager[Any]:
    try:
        return filelock.FileLock(run / runs.LOCK_FILE).acquire(blocking=False)
    except filelock.Timeout:
        raise FileExistsError(f"Another run is using {run}. Stop it, or choose another --output-dir.") from None


def _new_folder(name: str) -> Path:
    stem, attempt = f"{Path(name).resolve().name}-{time.strftime('%Y%m%d-%H%M%S')}", 1
    while True:
        with suppress(FileExistsError):
            (run := Path(RUNS_FOLDER, stem if attempt == 1 else f"{stem}-{attempt}")).mkdir(parents=True)
            return run
        attempt += 1
