"""What a run must not replace in its folder: an earlier run, its own inputs, and the user's files."""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from liger_models.options import flag
from liger_models.training.settings import TrainSettings
from liger_models.weights import adapters, runs
from liger_models.weights.texts import read_json

# What a run's export consists of. Overwriting a run deletes these, and leaves the user's other files alone.
EXPORT = re.compile(
    r"(adapter_)?model(-\d+-of-\d+)?\.safetensors(\.index\.json)?|tokenizer\.json|special_tokens_map\.json"
    r"|((adapter|generation|tokenizer|(video_)?preprocessor|processor)_)?config\.json|chat_template\.(jinja|json)"
    r"|tokenizer\.model|vocab\.json|merges\.txt|added_tokens\.json|hy\.tiktoken"
    rf"|additional_chat_templates|{runs.BASE_FILE}|{runs.EXPORT_FILE}|{runs.PLOT_FILE}"
    rf"|{runs.MERGED_FOLDER}|{runs.HALF_APPLIED_FOLDER}"
)
_WRITTEN = re.compile(
    rf"{EXPORT.pattern}|{runs.SETTINGS_FILE}|{runs.METRICS_FILE}|{runs.TENSORBOARD_FOLDER}|checkpoint-\d+"
)


def check(run: Path, own_start: Path | None, settings: TrainSettings) -> None:
    """Raises unless the run may write to `run`. `own_start` is the checkpoint in it that the run resumes, if any."""
    names = sorted(path.name for path in run.iterdir() if not path.name.endswith((".partial", runs.LOCK_FILE)))
    _spare_inputs(run, settings)
    if settings.overwrite_output_dir or own_start:
        _spare_other_files(run, names, is_a_run=bool(own_start) or _holds_a_run(run))
    if settings.overwrite_output_dir or not names:
        return
    latest = runs.latest_checkpoint(run)
    if own_start and latest and latest.name != own_start.name:
        raise FileExistsError(
            f"{run} goes on to {latest.name}. Resume from that, choose a new --output-dir, "
            f"or add --overwrite-output-dir to delete what came after {own_start.name}."
        )
    # A job that is restarted with one fixed command line may have been killed before its first checkpoint.
    restarted = settings.resume_from_checkpoint is True and _holds_a_run(run) and not any(map(EXPORT.fullmatch, names))
    if not own_start and (latest or not restarted):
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
    yield from (("the run's --reward", item, True) for item in settings.reward if isinstance(item, str))
    for name in ("model", "teacher", "ref_model", "chat_template_path", "dataset", "eval_dataset"):
        if not isinstance(given := getattr(settings, name), str):
            continue
        path = Path(given).expanduser()
        has_checkpoint = (path / runs.STATE_FILE).exists() or runs.checkpoints(path)
        if name == "model" and not (has_checkpoint or any(path.glob("*config.json"))):
            continue  # a family may have a folder's name
        what = "the model that the run starts from" if name == "model" else f"the run's {flag(name)}"
        yield what, given, not name.endswith("dataset")
        if isinstance(base := read_or_empty(path / adapters.CONFIG_FILE).get("base_model_name_or_path"), str) and base:
            yield f"the base model of {given}", base, True
    for member in settings.members:
        files = [file for listed in member.get("data_files", {}).values() for file in listed]
        yield from (
            ("a part of the run's mixture", name, False) for name in files or [member.get("id") or member["path"]]
        )


def _spare_other_files(run: Path, names: list[str], is_a_run: bool) -> None:
    """Raises if a file has the name of one that a run writes, but no run wrote it."""
    foreign = [] if is_a_run else list(filter(_WRITTEN.fullmatch, names))
    if "config.json" in names and "model_type" not in read_or_empty(run / "config.json"):
        foreign.append("config.json")
    if foreign:
        raise FileExistsError(
            f"{run / foreign[0]} is not from an earlier run, and this one may replace it. "
            "Move it, or choose another --output-dir."
        )


def _holds_a_run(run: Path) -> bool:
    """A run records every setting, where a file that was written for --config has a few."""
    recorded = read_or_empty(run / runs.SETTINGS_FILE)
    return recorded.keys() >= {
        "model",
        "output_dir",
        "resume_from_checkpoint",
        "dry_run",
    }


def read_or_empty(path: Path) -> dict[str, Any]:
    with suppress(OSError, ValueError):
        return read_json(path)
    return {}
