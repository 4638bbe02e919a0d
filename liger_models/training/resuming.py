"""What a resumed run takes from its checkpoint's settings, and which changes it can go on with."""

import glob
from collections.abc import Mapping
from dataclasses import MISSING, fields
from pathlib import Path
from typing import Any

from liger_models.options import flag
from liger_models.training import small_models
from liger_models.training.job import Job
from liger_models.training.output import checkpoint, directory
from liger_models.training.settings import IN_PYTHON, TrainSettings

DEFAULTS = {spec.name: spec.default for spec in fields(TrainSettings) if spec.default is not MISSING}
# These say what one command does, and are never taken from a checkpoint.
PER_COMMAND = ("output_dir", "overwrite_output_dir", "resume_from_checkpoint", "ignore_data_skip", "dry_run")
_PATHS = ("model", "teacher", "ref_model", "chat_template_path", "dataset", "eval_dataset", "reward")
_SWITCHED_OFF_BY_NONE = ("eval_dataset", "save_total_limit", "early_stopping_patience", "device")
_DROPOUTS = ("attention_dropout", "resid_pdrop")
# A changed setting -> the stored ones that would contradict or override it.
_DISPLACES = {
    "max_steps": ("num_train_epochs",),
    "num_train_epochs": ("max_steps",),
    "save_strategy": ("save_steps",),
    "save_steps": ("save_strategy",),
    "eval_strategy": ("eval_steps",),
    "eval_steps": ("eval_strategy",),
    "max_grad_norm": ("shared_grad_norm",),
    "shared_grad_norm": ("max_grad_norm",),
    "low_memory": ("max_grad_norm", "shared_grad_norm"),
    "model": ("model_revision",),
    "teacher": ("teacher_model_revision",),
    "metric_for_best_model": ("greater_is_better",),
}


def stored_settings(state: Mapping[str, Any]) -> dict[str, Any]:
    """Every setting of a checkpoint's run. One that is newer than the checkpoint gets the value in effect then."""
    implied = {"train_special_tokens": False} if state["format_version"] == 1 else {}
    stored = DEFAULTS | implied | state["settings"]
    return {name: _as_json(value) for name, value in stored.items() if name == "model" or name in DEFAULTS}


def complete(given: dict[str, Any]) -> dict[str, Any]:
    """The `given` settings of a run that resumes, with those that they leave out taken from its checkpoint."""
    start = directory.find_checkpoint(given["resume_from_checkpoint"], given.get("output_dir"))
    if start is None:
        return given
    checkpoint.require_resumable(start)
    state = checkpoint.read_state(start)
    stored, paths = stored_settings(state), state.get("paths", {})
    given = {name: value for name, value in given.items() if value is not None or name in _SWITCHED_OFF_BY_NONE}
    changed = [name for name in _DISPLACES if name in given and str(given[name]) != str(stored.get(name))]
    dropped = {*PER_COMMAND, *(other for name in changed for other in _DISPLACES[name])}
    if given.get("eval_dataset", "") is None:
        dropped |= {*TrainSettings.NEED_EVAL_DATASET, "eval_strategy"}
    values = {name: value for name, value in stored.items() if name not in dropped} | given

    def locate(text: Any, name: str) -> Any:
        """A relative path starts where the run started, unless it was given again and leads to something here."""
        if not isinstance(text, str) or text not in paths or _absolute(text) == paths[text]:
            return text
        return paths[text] if _exists(paths[text], name) and not (name in given and _exists(text, name)) else text

    for name in values.keys() & _PATHS:
        is_list = name == "reward" and isinstance(values[name], list | tuple)
        values[name] = [locate(text, name) for text in values[name]] if is_list else locate(values[name], name)
    return values


def local_paths(settings: TrainSettings) -> dict[str, str]:
    """The absolute form of each relative path among the settings, so that the run resumes from any directory."""
    values, found = settings.to_dict(), {}
    for name in _PATHS:
        for text in values[name] if name == "reward" else [values[name]]:
            is_family = name == "model" and settings.from_scratch and text in small_models.families()
            if text and not is_family and not Path(text).is_absolute() and _exists(text, name):
                found[text] = _absolute(text)
    return found


def _absolute(text: str) -> str:
    return str(Path(text).expanduser().absolute())


def _exists(text: str, name: str) -> bool:
    path = Path(text.rpartition(":")[0] if name == "reward" else text).expanduser()
    if name == "reward":
        return path.is_file()
    return path.exists() or (name.endswith("dataset") and any(glob.iglob(str(path), recursive=True)))  # noqa: PTH207


def _as_json(value: Any) -> Any:
    return list(value) if isinstance(value, tuple) else value


def given_in_python(values: Mapping[str, Any]) -> list[str]:
    """The recorded settings that stand for rows or functions, which no file can hold."""
    named = {"dataset": [values["dataset"]], "eval_dataset": [values["eval_dataset"]], "reward": values["reward"]}
    return [name for name, items in named.items() if any(isinstance(x, str) and x in IN_PYTHON for x in items)]


def data_changed(state: Mapping[str, Any], job: Job) -> bool:
    return (state["data_fingerprint"], state["rows_per_step"]) != (job.loader.corpus.fingerprint, job.rows_per_step)


def compare(state: dict[str, Any], job: Job) -> list[str]:
    """Raises if this run cannot continue from the checkpoint. Returns a notice for each change that it can."""
    record, settings, earlier = job.record(), job.settings, stored_settings(state)
    paths, now = state.get("paths", {}), record["settings"]
    found: dict[str, list[str]] = {"error": [], "data": [], "notice": [], "free": []}
    for spec in fields(TrainSettings):
        before, value = earlier.get(spec.name), now[spec.name]
        located = [paths.get(x, x) for x in before or ()] if spec.name == "reward" else paths.get(str(before), before)
        if value not in (before, located):
            found[spec.metadata["resume"]].append(f"{flag(spec.name)} was {before} and is now {value}")
    errors, data = found["error"], found["data"]
    notices = [f"Note: {change}, so this run differs from an unbroken one." for change in found["notice"]]
    if state["rows_per_step"] != job.rows_per_step:
        data.append(f"batch size × accumulation × ranks was {state['rows_per_step']}, not {job.rows_per_step}")

    other_tokens, older = state["data_fingerprint"] != record["data_fingerprint"], state["format_version"] == 1
    if other_tokens and older and not data:
        notices.append(
            "Note: the training data gives other tokens than it did: it has changed, or this version reads it "
            "differently from the one that wrote the checkpoint. The run goes on with the new tokens."
        )
    elif other_tokens and not data:
        data.append("the training data gives other tokens than it did")
    if older and _losses_changed(job):
        notices.append(
            "Note: this version corrects how such a run is computed, so its losses differ from those of the version "
            "that wrote the checkpoint. The run goes on."
        )
    if not errors and state["config"] != record["config"]:
        errors.append("the model has another config than it had")
    if state["step"] > job.total_steps and not (older and other_tokens and not settings.max_steps):
        errors.append(f"the run now ends at step {job.total_steps}")

    if data and not settings.ignore_data_skip:
        way_out = "start a new run" if errors else "add --ignore-data-skip to go on with the changed data"
        errors = errors + data
    else:
        way_out = "start a new run"
    if errors:
        raise ValueError(
            f"Cannot resume from step {state['step']}: {'; '.join(errors)}. Undo the change, or {way_out}."
        )
    return notices + [f"Note: {change}. The weights and the optimizer go on with the changed data." for change in data]


def _losses_changed(job: Job) -> bool:
    """Whether the version that wrote format 1 computed this job's steps differently."""
    settings = job.settings
    if settings.max_completion_length or (settings.dtype == "bfloat16" and settings.gradient_accumulation_steps > 8):
        return True
    if settings.task == "sft":
        return False
    noisy = settings.lora_dropout or settings.fp8 or any(getattr(job.config.text, key, 0) for key in _DROPOUTS)
    return bool(noisy or (job.frozen and job.frozen.adapter_only))
