"""A training run's folder, as far as loading needs it: its files, its newest weights, and the paths that it cites."""

import glob
import json
import os
import re
from pathlib import Path
from typing import Any

from liger_models.weights.texts import read_json

STATE_FILE = "trainer_state.json"  # in a checkpoint
BASE_FILE = "adapter_base.json"  # beside an adapter
SETTINGS_FILE, METRICS_FILE, EXPORT_FILE = "settings.json", "metrics.jsonl", "export.json"
PLOT_FILE, LOCK_FILE = "loss.png", ".lock"
MERGED_FOLDER, TENSORBOARD_FOLDER, HALF_APPLIED_FOLDER = "merged", "tensorboard", "half-applied-step"


def checkpoints(run: Path) -> dict[int, Path]:
    """The complete checkpoints in a run's folder, by step, oldest first."""
    found = {int(match[1]): path for path in run.glob("*") if (match := re.fullmatch(r"checkpoint-(\d+)", path.name))}
    return dict(sorted(found.items()))


def latest_checkpoint(run: Path) -> Path | None:
    return next(reversed(checkpoints(run).values()), None)


def holds_a_model(folder: Path) -> bool:
    """Whether a model or an adapter was saved into the folder itself."""
    return (folder / "config.json").exists() or (folder / "adapter_config.json").exists()


def read_state(folder: Path) -> dict[str, Any] | None:
    """The trainer's state, if the folder is one of its checkpoints. transformers' Trainer writes no format_version."""
    state = read_json(folder / STATE_FILE) if (folder / STATE_FILE).is_file() else {}
    return state if "format_version" in state else None


def newest_weights(folder: Path) -> Path:
    """The folder itself, or its last checkpoint if it is a run that has not exported since."""
    if not (saved := checkpoints(folder)):
        return folder
    step = max(saved)
    if holds_a_model(folder) and _exported_since(folder, step):
        return folder
    return saved[step] if read_state(saved[step]) else folder


def checkpoint_of_export(run: Path) -> Path | None:
    """In a finished run without export.json, the checkpoint of its last step, whose weights the export should have."""
    saved = {} if (run / EXPORT_FILE).exists() else checkpoints(run)
    return saved.get(_last_step(run) or -1) if saved else None


def exists(path: Path) -> bool:
    """Whether there is such a file or folder, a match for such a pattern, or the file of FILE:FUNCTION."""
    matches = glob.iglob(str(path), recursive=True)  # noqa: PTH207
    return path.exists() or Path(str(path).rpartition(":")[0]).is_file() or any(matches)


def locate(name: str, folder: Path, written_in: str | None = None) -> Path | None:
    """Finds a path that a file in `folder` cites. `written_in` is where that folder was at the time.

    An absolute path is first looked for as if it had been moved or copied along with the folder. A relative one
    starts from the working directory, or else from the nearest folder at or above `folder` that has it.
    """
    path, folder = Path(name).expanduser(), folder.resolve()
    places = [start / path for start in (Path(), folder, *folder.parents)]
    if written_in and Path(written_in).drive == path.drive:
        places = [Path(os.path.normpath(folder / os.path.relpath(path, written_in))), path]
    return next(filter(exists, places), None)


def locate_base(name: str, adapter: Path) -> str:
    """Where an adapter's base is now. If the two have moved together, its fingerprint will say whether it is right."""
    found = locate(name, adapter)
    if found is None and Path(name).is_absolute() and (adapter / BASE_FILE).exists():
        found = locate(Path(name).name, adapter)
    return str(found) if found and found.is_dir() and found.resolve() != adapter.resolve() else name


def _exported_since(run: Path, step: int) -> bool:
    if (run / EXPORT_FILE).exists():
        return step <= read_json(run / EXPORT_FILE).get("last_step", 0)
    return not all((run / name).exists() for name in (SETTINGS_FILE, METRICS_FILE)) or step <= (_last_step(run) or -1)


def _last_step(run: Path) -> int | None:
    """The step at which a run's metrics end, if it is the last that its settings ask for. Only then did it export."""
    try:
        settings = read_json(run / SETTINGS_FILE)
        *lines, _ = (run / METRICS_FILE).read_bytes().split(b"\n")  # a kill can cut the last one off
        last = json.loads([line for line in lines if b'"epoch"' in line][-1])
        if settings["max_steps"]:
            return last["step"] if last["step"] >= settings["max_steps"] else None
        return last["step"] if last["epoch"] >= settings["num_train_epochs"] else None
    except (OSError, ValueError, LookupError):
        return None
