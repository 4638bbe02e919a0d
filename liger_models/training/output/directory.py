"""A run's folder: choosing it, guarding an earlier run in it, and clearing it for this one."""

import itertools
import json
import os
import re
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from liger_models.options import flag
from liger_models.training.output import checkpoint
from liger_models.training.settings import TrainSettings
from liger_models.weights import adapters
from liger_models.weights.hub import read_json
from liger_models.weights.reading import require_utf8
from liger_models.weights.texts import write_texts

SETTINGS_FILE, METRICS_FILE, PLOT_FILE = "settings.json", "metrics.jsonl", "loss.png"
EXPORT_FILE = "export.json"
RUNS_FOLDER, MERGED_FOLDER, TENSORBOARD_FOLDER = "runs", "merged", "tensorboard"
HALF_APPLIED_FOLDER = "half-applied-step"
# What a run's export consists of. Overwriting a run deletes these, and leaves the user's other files alone.
_EXPORT = re.compile(
    r"(adapter_)?model(-\d+-of-\d+)?\.safetensors(\.index\.json)?|tokenizer\.json|special_tokens_map\.json"
    r"|((adapter|generation|tokenizer|(video_)?preprocessor|processor)_)?config\.json|chat_template\.(jinja|json)"
    rf"|{MERGED_FOLDER}|{HALF_APPLIED_FOLDER}|{EXPORT_FILE}|{PLOT_FILE}|additional_chat_templates|adapter_base\.json"
)
_WRITTEN = re.compile(rf"{_EXPORT.pattern}|{SETTINGS_FILE}|{METRICS_FILE}|{TENSORBOARD_FOLDER}|checkpoint-\d+")


class Lock:
    """Keeps other runs out of a folder. The system lets go of it when the process ends, however that happens."""

    descriptor: int | None = None

    def take(self, run: Path | None) -> None:
        if self.descriptor is not None or run is None or not run.is_dir() or sys.platform == "win32":
            return
        import fcntl

        self.descriptor = os.open(run, os.O_RDONLY)
        try:
            fcntl.flock(self.descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise FileExistsError(f"Another run is using {run}. Stop it, or choose another --output-dir.") from None
        except OSError:
            pass  # some network file systems have no locks, which leaves the check in `prepare`

    def close(self) -> None:
        if self.descriptor is not None:
            import fcntl

            with suppress(OSError):
                fcntl.flock(self.descriptor, fcntl.LOCK_UN)  # a forked child may still have the descriptor
            os.close(self.descriptor)


def locate(settings: TrainSettings) -> tuple[Path | None, Path | None]:
    """Returns the run's folder (None for a new one) and the checkpoint to resume, if any. Changes nothing."""
    run = Path(settings.output_dir).expanduser() if settings.output_dir else None
    start = find_checkpoint(settings.resume_from_checkpoint, settings.output_dir)
    run = run or (start and start.parent)
    if run is not None:
        require_utf8(run)  # or nothing that the run saves could be loaded
        if run.exists():
            _guard(run, start, settings)
    if start is not None:  # damage is found now, not after the model has loaded
        checkpoint.require_resumable(start)
        read_metrics(start.parent)
    return run, start


def find_checkpoint(resume: bool | str | os.PathLike[str], output_dir: str | os.PathLike[str] | None) -> Path | None:
    """The checkpoint that --resume-from-checkpoint means; None if the run starts at its first step."""
    if isinstance(resume, str | os.PathLike):
        given = Path(resume).expanduser().resolve()
        start = given if (given / checkpoint.STATE_FILE).exists() else latest_checkpoint(given)
        if start is None:
            raise FileNotFoundError(f"--resume-from-checkpoint: {given} is not a checkpoint, and holds none.")
        return start
    if resume and not output_dir:
        raise ValueError("--resume-from-checkpoint needs a folder: give it one, or give --output-dir.")
    return latest_checkpoint(Path(output_dir).expanduser()) if resume and output_dir else None


def continues(run: Path | None, start: Path | None) -> bool:
    """Whether a run goes on in the folder of its checkpoint."""
    return run is not None and start is not None and start.parent.resolve() == run.resolve()


def latest_checkpoint(run: Path) -> Path | None:
    return next(reversed(checkpoint.checkpoints(run).values()), None)


def _guard(run: Path, start: Path | None, settings: TrainSettings) -> None:
    names = sorted(path.name for path in run.iterdir() if not path.name.endswith(checkpoint.PARTIAL))
    continued = continues(run, start)
    _spare_inputs(run, settings)
    if not names:
        return
    if settings.overwrite_output_dir or continued:
        _spare_other_files(run, names, continued)
    if settings.overwrite_output_dir:
        return
    if start is not None and continued:
        latest = latest_checkpoint(run)
        if latest is not None and latest.name != start.name:
            raise FileExistsError(
                f"{run} goes on to {latest.name}. Resume from that, choose a new --output-dir, "
                f"or add --overwrite-output-dir to delete what came after {start.name}."
            )
        return
    # A job that is restarted with one fixed command line may have been killed before its first checkpoint.
    restarted = settings.resume_from_checkpoint is True and _holds_a_run(run)
    if not restarted or latest_checkpoint(run) or any(map(_EXPORT.fullmatch, names)):
        raise FileExistsError(
            f"{run} is not empty. Choose another --output-dir, continue a run there with --resume-from-checkpoint, "
            "or replace it with --overwrite-output-dir."
        )


def _spare_inputs(run: Path, settings: TrainSettings) -> None:
    """Raises if the run would delete or replace something that it reads."""
    for what, given, is_model in _inputs(settings):
        path = Path(given).expanduser()
        if is_model and path.resolve() == run.resolve():
            raise ValueError(f"--output-dir {run} is {what}. Choose another folder.")
        for form in (path.absolute(), path.resolve()) if path.exists() else ():  # a link, and what it points to
            if any(_WRITTEN.fullmatch(p.name) and p.parent.resolve() == run.resolve() for p in (form, *form.parents)):
                raise ValueError(f"{given} is {what}, and a run in {run} replaces it. Choose another --output-dir.")


def _inputs(settings: TrainSettings) -> Iterator[tuple[str, str, bool]]:
    """What each is, its path or Hub id, and whether it is a model."""
    for name in ("model", "teacher", "ref_model", "chat_template_path", "dataset", "eval_dataset"):
        if not isinstance(given := getattr(settings, name), str):
            continue
        path = Path(given).expanduser()
        has_checkpoint = (path / checkpoint.STATE_FILE).exists() or checkpoint.checkpoints(path)
        if name == "model" and not (has_checkpoint or any(path.glob("*config.json"))):
            continue  # a family may have a folder's name
        what = "the model that the run starts from" if name == "model" else f"the run's {flag(name)}"
        yield what, given, not name.endswith("dataset")
        if isinstance(base := _read(path / adapters.CONFIG_FILE).get("base_model_name_or_path"), str) and base:
            yield f"the base model of {given}", base, True


def _spare_other_files(run: Path, names: list[str], continued: bool) -> None:
    """Raises if a file has the name of one that a run writes, but no run wrote it."""
    foreign = [] if continued or _holds_a_run(run) else list(filter(_WRITTEN.fullmatch, names))
    if "config.json" in names and "model_type" not in _read(run / "config.json"):
        foreign.append("config.json")
    if foreign:
        raise FileExistsError(
            f"{run / foreign[0]} is not from an earlier run, and this one may replace it. "
            "Move it, or choose another --output-dir."
        )


def _holds_a_run(run: Path) -> bool:
    """A run records every setting, where a file that was written for --config has a few."""
    return _read(run / SETTINGS_FILE).keys() >= {"model", "output_dir", "resume_from_checkpoint", "dry_run"}


def _read(path: Path) -> dict[str, Any]:
    with suppress(OSError, ValueError):
        return read_json(path)
    return {}


def replaced(run: Path, start: Path | None, step: int) -> list[Path]:
    """What a run that starts at `step` deletes from its folder, the latest checkpoint first."""
    continued = continues(run, start)
    later = [path for number, path in checkpoint.checkpoints(run).items() if not continued or number > step]
    earlier_run = [path for path in run.glob("*") if _EXPORT.fullmatch(path.name) or path.name == TENSORBOARD_FOLDER]
    return later[::-1] + ([] if continued else earlier_run)


def prepare(
    run: Path | None, start: Path | None, step: int, settings: TrainSettings, lock: Lock
) -> tuple[Path, list[dict[str, Any]]]:
    """Locks the folder that `locate` chose, leaves only this run in it, up to `step`, and records the settings.

    Returns the folder, and the lines of metrics so far.
    """
    run = run or _new_folder(settings.model)
    run.mkdir(parents=True, exist_ok=True)
    lock.take(run)
    _guard(run, start, settings)  # another run may have come while the data and the model were loading
    for path in replaced(run, start, step):
        checkpoint.delete(path) if path.is_dir() else path.unlink()
    # Without its own path in it, the record stays true when the folder is copied or moved.
    again = {"output_dir": None, "overwrite_output_dir": False, "resume_from_checkpoint": False}
    recorded = json.dumps(settings.to_dict() | again | {"ignore_data_skip": False}, indent=2, ensure_ascii=False)
    recorded = recorded.encode(errors="backslashreplace").decode()  # a data file's name need not be UTF-8
    lines = [line for line in (read_metrics(start.parent) if start else []) if line["step"] <= step]
    write_texts(run, {SETTINGS_FILE: recorded, METRICS_FILE: as_jsonl(lines)})
    if (exported := _read(run / EXPORT_FILE)).get("last_step", 0) > step:  # the run has gone back
        record_export(run, exported.get("step"), step)
    return run, lines


def record_export(run: Path, step: int | None, last_step: int) -> None:
    """The export holds the weights of `step`. It is out of date once the run has a checkpoint after `last_step`."""
    write_texts(run, {EXPORT_FILE: json.dumps({"step": step, "last_step": last_step})})


def as_jsonl(lines: list[dict[str, Any]]) -> str:
    return "".join(json.dumps(line) + "\n" for line in lines)


def read_metrics(run: Path) -> list[dict[str, Any]]:
    path = run / METRICS_FILE
    *lines, _ = (path.read_bytes() if path.exists() else b"").split(b"\n")  # a kill can cut the last one off
    records = []
    for number, line in enumerate(lines, 1):
        try:
            record = json.loads(line)
        except (ValueError, RecursionError):
            record = None
        if isinstance(record, dict) and isinstance(record.get("step"), int):
            records.append(record)
        elif line.strip():
            raise ValueError(
                f"{path}, line {number} is damaged: it should be a JSON object with a `step`. Mend or delete that "
                "line, which the checkpoints do not need, and try again."
            )
    return records


def _new_folder(model: str) -> Path:
    stem = f"{Path(model).resolve().name}-{time.strftime('%Y%m%d-%H%M%S')}"
    for attempt in itertools.count(1):
        run = Path(RUNS_FOLDER, stem if attempt == 1 else f"{stem}-{attempt}")
        try:
            run.mkdir(parents=True)
        except FileExistsError:
            continue
        break
    return run
