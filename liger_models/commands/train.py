"""Trains a small model of a family from scratch (--model gemma3), or fine-tunes or post-trains a checkpoint."""

import sys
from dataclasses import fields
from pathlib import Path
from typing import Any

from liger_models.commands import flags
from liger_models.training.settings import PeftSettings, TrainSettings

_RECORDED = {"overwrite_output_dir", "dry_run", "lmbda"}  # a run's own settings.json has every key, these among them


def merge(given: flags.Given) -> dict[str, Any]:
    """Merges the files and the flags, and adds what a resumed run's checkpoint says."""
    record = None  # the run's settings.json that gives `output_dir`, if one does
    for path, values in given:
        if "output_dir" in values:
            record = path if path and path.name == "settings.json" and values.keys() >= _RECORDED else None
        _resolve_use_peft(values, str(path or "The command"))
    values = flags.merge(given)
    resume = values.get("resume_from_checkpoint")
    if record and ((record.parent / "metrics.jsonl").exists() or any(record.parent.glob("checkpoint-*"))):
        # The run may have been copied or moved, and an older record names the folder that it was first in.
        named = values.get("output_dir")
        if isinstance(resume, str):
            values["output_dir"] = None
        elif resume or named is None:
            values["output_dir"] = str(record.parent)
        elif values.get("overwrite_output_dir") and Path(named).resolve() != record.parent.resolve():
            raise ValueError(f"{record} names another run's folder, {named}. Say which to overwrite with --output-dir.")
    if not resume:
        return values
    from liger_models.training import resuming  # torch takes seconds to import, and --help needs none of it

    return resuming.complete(values)


def _resolve_use_peft(values: dict[str, Any], place: str) -> None:
    """`use_peft: false` also unsets the LoRA settings of earlier files."""
    if values.get("use_peft") is not False:
        return
    if all(values.get(name) in (None, False, flags.UNSET) for name in ("lora_r", "load_in_4bit")):
        values |= {spec.name: flags.UNSET for spec in fields(PeftSettings) if spec.name not in values}
    elif values.keys() >= _RECORDED:
        values["use_peft"] = True  # version 0.1.0 recorded LoRA runs with false
    else:
        raise ValueError(f"{place} turns LoRA off, but sets lora_r or load_in_4bit. Remove one of the two.")


def run(settings: TrainSettings) -> None:
    from liger_models.training.run import run

    run(settings, _program())


def _program() -> list[str]:
    """How to start this command again, from any directory."""
    started = Path(sys.argv[0]).absolute()
    if started.parts[-2:] == ("scripts", "train.py"):
        return [sys.executable, str(started)]
    return [str(started) if started.name == "liger-models" else "liger-models", "train"]
