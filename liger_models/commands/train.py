"""Trains a small model of a family from scratch (--model gemma3), or fine-tunes or post-trains a checkpoint."""

import sys
from collections.abc import Sequence
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import Any

from liger_models.commands import flags
from liger_models.options import UNSET, Source
from liger_models.training.settings import PeftSettings, TrainSettings
from liger_models.training.settings.recipe import OTHER_KEYS, Recipe, is_recipe

_RECORDED = {"overwrite_output_dir", "dry_run", "lmbda", "from_scratch"}  # a run's own settings.json has every key


def main(argv: Sequence[str], prog: str) -> None:
    settings, recipe = parse(argv, prog)
    recipe.announce()
    files = [source for source in recipe.sources if source.path]
    from_config = files and not any(source.values.keys() >= _RECORDED for source in files)
    run(settings, recipe.given if from_config else None)


def parse(argv: Sequence[str], prog: str) -> tuple[TrainSettings, Recipe]:
    sources, problems = flags.read(TrainSettings, argv, prog, __doc__, OTHER_KEYS)
    for source in sources:
        _resolve_use_peft(source, problems)
    recipe = Recipe(sources)
    return flags.build(TrainSettings, _with_stored(recipe), problems + recipe.problems, prog), recipe


def _with_stored(recipe: Recipe) -> dict[str, Any]:
    """The values, with what a resumed run's checkpoint adds."""
    values, record = dict(recipe.values), None  # the run's settings.json that gives `output_dir`, if one does
    if (source := recipe.origins.get("output_dir")) and source.path and source.path.name == "settings.json":
        record = source.path if source.values.keys() >= _RECORDED else None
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


def _resolve_use_peft(source: Source, problems: list[str]) -> None:
    """`use_peft: false` also unsets the LoRA settings of earlier files."""
    values = source.values
    if values.get("use_peft") is not False:
        return
    implying = ["load_in_4bit"] if is_recipe(source) else ["load_in_4bit", "lora_r"]  # in TRL, a rank implies nothing
    if all(values.get(name) in (None, False, UNSET) for name in implying):
        values |= {spec.name: UNSET for spec in fields(PeftSettings) if spec.name not in values}
    elif values.keys() >= _RECORDED:
        values["use_peft"] = True  # version 0.1.0 recorded LoRA runs with false
    else:
        place = source.path or "The command"
        problems.append(f"{place} turns LoRA off, but sets lora_r or load_in_4bit. Remove one of the two.")


def run(settings: TrainSettings, given: set[str] | None = None) -> None:
    """With the names that were `given`, the run lists the defaults that it takes and that differ from TRL's."""
    from liger_models.training import trl_defaults
    from liger_models.training.run import run

    run(settings, _program(), notice=partial(trl_defaults.notice, given) if given else None)


def _program() -> list[str]:
    """How to start this command again, from any directory."""
    started = Path(sys.argv[0]).absolute()
    if started.parts[-2:] == ("scripts", "train.py"):
        return [sys.executable, str(started)]
    return [str(started) if started.name == "liger-models" else "liger-models", "train"]
