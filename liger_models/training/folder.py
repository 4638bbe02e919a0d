"""A run's folder: choosing it, guarding an earlier run in it, and deciding whether a checkpoint can be resumed."""

import itertools
import json
import re
import time
from dataclasses import fields
from pathlib import Path
from typing import Any

from liger_models.training import checkpoint
from liger_models.training.job import Job
from liger_models.training.settings import Settings, flag

SETTINGS_FILE, METRICS_FILE, PLOT_FILE = "settings.json", "metrics.jsonl", "loss.png"
MERGED_FOLDER, TENSORBOARD_FOLDER = "merged", "tensorboard"
# What a run's export consists of. Overwriting a run deletes these, and leaves the user's other files alone.
_EXPORT = re.compile(
    r"(adapter_)?model(-\d+-of-\d+)?\.safetensors(\.index\.json)?|tokenizer\.json|special_tokens_map\.json"
    r"|((adapter|generation|tokenizer|(video_)?preprocessor|processor)_)?config\.json|chat_template\.(jinja|json)"
    rf"|{MERGED_FOLDER}|{PLOT_FILE}|additional_chat_templates"
)


def locate(settings: Settings) -> tuple[Path | None, Path | None]:
    """Returns the run's folder (None for a new one) and the checkpoint to resume, if any. Changes nothing."""
    run = Path(settings.output_dir).expanduser() if settings.output_dir else None
    start = None
    if isinstance(settings.resume_from_checkpoint, str):
        given = Path(settings.resume_from_checkpoint).expanduser().resolve()
        start = given if (given / checkpoint.STATE_FILE).exists() else _latest(given)
        if start is None:
            raise FileNotFoundError(f"--resume-from-checkpoint: {given} is not a checkpoint, and holds none.")
        run = run or start.parent
    elif settings.resume_from_checkpoint:
        if run is None:
            raise ValueError("--resume-from-checkpoint needs a folder: give it one, or give --output-dir.")
        start = _latest(run)
    if run is not None and run.exists():
        _guard(run, start, settings)
    return run, start


def _latest(run: Path) -> Path | None:
    return next(reversed(checkpoint.checkpoints(run).values()), None)


def _guard(run: Path, start: Path | None, settings: Settings) -> None:
    names = [path.name for path in run.iterdir()]
    if run.resolve() == Path(settings.model).resolve() and "config.json" in names:
        raise ValueError(f"--output-dir {run} is the model that the run starts from. Choose another folder.")
    for name in ("teacher", "ref_model"):
        if getattr(settings, name) and run.resolve() == Path(getattr(settings, name)).expanduser().resolve():
            raise ValueError(f"--output-dir {run} is the run's {flag(name)}. Choose another folder.")
    if not names or settings.overwrite_output_dir:
        return
    if start is not None and start.parent.resolve() == run.resolve():
        latest = _latest(run)
        if latest is not None and latest.name != start.name:
            raise FileExistsError(
                f"{run} goes on to {latest.name}. Resume from that, choose a new --output-dir, "
                f"or add --overwrite-output-dir to delete what came after {start.name}."
            )
        return
    # A job that is restarted with one fixed command line may have been killed before its first checkpoint.
    restarted = settings.resume_from_checkpoint is True and SETTINGS_FILE in names
    if not restarted or any(map(_EXPORT.fullmatch, names)):
        raise FileExistsError(
            f"{run} is not empty. Choose another --output-dir, continue a run there with --resume-from-checkpoint, "
            "or replace it with --overwrite-output-dir."
        )


def prepare(run: Path | None, start: Path | None, step: int, settings: Settings) -> Path:
    """Leaves only this run, up to `step`, in the folder that `locate` approved, and records the settings."""
    run = run or _new_folder(settings.model)
    run.mkdir(parents=True, exist_ok=True)
    continued = start is not None and start.parent.resolve() == run.resolve()
    for number, path in reversed(checkpoint.checkpoints(run).items()):
        if not continued or number > step:
            checkpoint.delete(path)
    checkpoint.prune(run, settings.save_total_limit)
    for path in list(run.iterdir()) if not continued else []:
        if _EXPORT.fullmatch(path.name) or path.name == TENSORBOARD_FOLDER:
            checkpoint.delete(path) if path.is_dir() else path.unlink()
    recorded = settings.to_dict() | {"output_dir": str(run), "overwrite_output_dir": False}
    _write(run / SETTINGS_FILE, json.dumps(recorded | {"resume_from_checkpoint": False}, indent=2, ensure_ascii=False))
    earlier = read_metrics(start.parent) if start else []
    _write(run / METRICS_FILE, "".join(json.dumps(line) + "\n" for line in earlier if line["step"] <= step))
    return run


def read_metrics(run: Path) -> list[dict[str, Any]]:
    path = run / METRICS_FILE
    lines = path.read_text().splitlines(keepends=True) if path.exists() else []
    return [json.loads(line) for line in lines if line.endswith("}\n")]  # a kill can cut the last one off


def _write(path: Path, text: str) -> None:
    partial = path.with_name(path.name + checkpoint.PARTIAL)
    partial.write_text(text, encoding="utf-8")
    partial.replace(path)


def _new_folder(model: str) -> Path:
    stem = f"{Path(model).resolve().name}-{time.strftime('%Y%m%d-%H%M%S')}"
    for attempt in itertools.count(1):
        run = Path("runs", stem if attempt == 1 else f"{stem}-{attempt}")
        try:
            run.mkdir(parents=True)
        except FileExistsError:
            continue
        break
    return run


def compare(state: dict[str, Any], job: Job) -> list[str]:
    """Raises if this run cannot continue from a checkpoint's `state`. Returns a notice for each change that it can."""
    record = job.record()
    now = record["settings"]
    errors: list[str] = []
    notices: list[str] = []
    for spec in fields(Settings):
        before = state["settings"].get(spec.name, now[spec.name])
        if before != now[spec.name] and spec.metadata["resume"] != "free":
            change = f"{flag(spec.name)} was {before} and is now {now[spec.name]}"
            (errors if spec.metadata["resume"] == "error" else notices).append(change)
    consequences = {
        "data_fingerprint": "the training data gives other tokens than it did",
        "config": "the model has another config than it had",
        "rows_per_step": f"batch size × accumulation × ranks was {state['rows_per_step']}, not {job.rows_per_step}",
    }
    errors = errors or [message for name, message in consequences.items() if state[name] != record[name]]
    if state["step"] > job.total_steps:
        errors.append(f"the run now ends at step {job.total_steps}")
    if errors:
        raise ValueError(
            f"Cannot resume from step {state['step']}: {'; '.join(errors)}. "
            f"Undo the change (the run's {SETTINGS_FILE} has its settings), or start a new run."
        )
    return [f"Note: {change}, so this run differs from an unbroken one." for change in notices]
