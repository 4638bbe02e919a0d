"""Trains a small model of a family from scratch (--model gemma3), or fine-tunes or post-trains a checkpoint."""

import sys
from pathlib import Path
from typing import Any

from liger_models.training.settings import TrainSettings


def complete(values: dict[str, Any], record: Path | None) -> dict[str, Any]:
    """Adds what a run's own files say. `record` is the run's settings.json that gave `output_dir`, if one did."""
    resume = values.get("resume_from_checkpoint")
    if record and ((record.parent / "metrics.jsonl").exists() or any(record.parent.glob("checkpoint-*"))):
        # The run may have been copied or moved, and an older record names the folder that it was first in.
        named = values.get("output_dir")
        if isinstance(resume, str):
            values = values | {"output_dir": None}
        elif resume or named is None:
            values = values | {"output_dir": str(record.parent)}
        elif values.get("overwrite_output_dir") and Path(named).resolve() != record.parent.resolve():
            raise ValueError(f"{record} names another run's folder, {named}. Say which to overwrite with --output-dir.")
    if not resume:
        return values
    from liger_models.training import resuming  # torch takes seconds to import, and --help needs none of it

    return resuming.complete(values)


def run(settings: TrainSettings) -> None:
    from liger_models.training.run import run

    run(settings, _program())


def _program() -> list[str]:
    """How to start this command again, from any directory."""
    started = Path(sys.argv[0]).absolute()
    if started.parts[-2:] == ("scripts", "train.py"):
        return [sys.executable, str(started)]
    return [str(started) if started.name == "liger-models" else "liger-models", "train"]
