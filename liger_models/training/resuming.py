"""What a resumed run takes from its checkpoint's settings, and which changes it can go on with."""

import os
from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

from liger_models.options import flag
from liger_models.training import small_models
from liger_models.training.job import Job
from liger_models.training.output import checkpoint, directory
from liger_models.training.settings import IN_PYTHON, TrainSettings
from liger_models.weights import runs

DEFAULTS = TrainSettings("").to_dict()
# These say what one command does, and are never taken from a checkpoint.
PER_COMMAND = ("output_dir", "overwrite_output_dir", "resume_from_checkpoint", "ignore_data_skip", "dry_run")
_PATHS = (
    "model",
    "base_model",
    "teacher",
    "ref_model",
    "chat_template_path",
    "dataset",
    "eval_dataset",
    "reward",
    "tools",
)
_LAYOUT = ("dp_replicate_size", "dp_shard_size")
_SWITCHED_OFF_BY_NONE = ("eval_dataset", "save_total_limit", "early_stopping_patience", "device", *_LAYOUT)
_DROPOUTS = ("attention_dropout", "resid_pdrop")
_CORRECTION = "vllm_importance_sampling_correction"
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
    "chat_template": ("chat_template_path",),
    "chat_template_path": ("chat_template",),
    "model": ("model_revision",),
    "teacher": ("teacher_model_revision",),
    "dataset_mixture": ("dataset", "datasets", "dataset_config"),
    "datasets": ("dataset", "dataset_mixture", "dataset_config"),
    "lr_scheduler_type": ("lr_scheduler_kwargs",),
    _CORRECTION: tuple(f"vllm_importance_sampling_{end}" for end in ("mode", "clip_min", "clip_max")),
    "metric_for_best_model": ("greater_is_better",),
    **dict.fromkeys((*_LAYOUT, "cp_size", "ep_size"), _LAYOUT),
}


def stored_settings(state: Mapping[str, Any], start: Path) -> dict[str, Any]:
    """Every setting of the run that wrote the checkpoint `start`, with its paths as they are now."""
    implied = {"train_special_tokens": False} if state["format_version"] == 1 else {}  # the flag is newer
    implied |= {_CORRECTION: False} if state["settings"].get("task") == "grpo" else {}  # as is this one
    implied |= {"add_tokens": False}  # older runs read a template's unknown tags as text
    paths = {name: _relocated(value, state, start) for name, value in state.get("paths", {}).items()}
    stored = DEFAULTS | implied | state["settings"] | paths
    return {name: value for name, value in stored.items() if name in DEFAULTS}


def complete(given: dict[str, Any]) -> dict[str, Any]:
    """The `given` settings of a run that resumes, with those that they leave out taken from its checkpoint."""
    start = directory.find_checkpoint(given["resume_from_checkpoint"], given.get("output_dir"))
    if start is None:
        return given
    state = checkpoint.read_resumable(start)
    stored = stored_settings(state, start)
    given = {name: value for name, value in given.items() if value is not None or name in _SWITCHED_OFF_BY_NONE}
    changed = [name for name in _DISPLACES if name in given and str(given[name]) != str(stored.get(name))]
    dropped = {*PER_COMMAND, *(other for name in changed for other in _DISPLACES[name])}
    if given.get("eval_dataset", "") is None:
        dropped |= {*TrainSettings.NEED_EVAL_DATASET, "eval_strategy"}
    values = {name: value for name, value in stored.items() if name not in dropped} | given
    for name in values.keys() & _PATHS:
        # A path that is given again starts from the working directory, unless it leads to nothing there.
        typed, value = state["settings"].get(name), given.get(name)
        if name not in given and _absolute(typed) == stored[name]:
            values[name] = typed
        elif isinstance(value, str | list | tuple) and _items(value) == _items(typed):
            found_here = any(runs.exists(Path(item).expanduser()) for item in _items(value))
            values[name] = value if found_here else stored[name]
    return values


def model_source(settings: TrainSettings, state: Mapping[str, Any], start: Path) -> dict[str, Any]:
    """The settings that build the model from what the checkpoint has or cites, since --model may be gone or changed.

    There are none for a family, or if the command names another model.
    """
    stored, frozen = stored_settings(state, start), state["frozen_weights"]
    named = absolute_paths(settings)["model"], settings.model_revision
    if _is_family(settings) or named != (stored["model"], stored["model_revision"]):
        return {}
    needs_first_weights = settings.has_reference and not (settings.ref_model or settings.from_scratch)
    if "base" in frozen and settings.lora and not frozen["base"]["had_adapter"]:
        source = frozen["base"]
    elif not needs_first_weights:
        return {"model": str(start.resolve()), "model_revision": None}
    elif not (source := frozen.get("beside")):  # only now has the run a reference
        return {}
    return {"model": _relocated(source["name"], state, start), "model_revision": source["revision"]}


def absolute_paths(settings: TrainSettings) -> dict[str, Any]:
    """The settings that may name files, in a form that holds in any working directory."""
    paths = {name: _absolute(value) for name, value in settings.to_dict().items() if name in _PATHS}
    return paths | {"model": settings.model} if _is_family(settings) else paths


def _is_family(settings: TrainSettings) -> bool:
    return settings.from_scratch and settings.model in small_models.families()


def _absolute(value: Any) -> Any:
    """Hub ids and modules stay as they are."""
    if isinstance(value, list):
        return [_absolute(item) for item in value]
    is_local = value and runs.exists(path := Path(value).expanduser())
    return os.path.abspath(path) if is_local else value  # noqa: PTH100 (`resolve` would follow links)


def _items(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _relocated(value: Any, state: Mapping[str, Any], start: Path) -> Any:
    if isinstance(value, list):
        return [_relocated(item, state, start) for item in value]
    found = value and Path(value).is_absolute() and runs.locate(value, start.parent, state["folder"])
    return str(found) if found else value


def given_in_python(values: Mapping[str, Any]) -> list[str]:
    """The recorded settings that stand for rows or functions, which no file can hold."""
    return [name for name in _PATHS if any(isinstance(x, str) and x in IN_PYTHON for x in _items(values[name]))]


def data_changed(state: Mapping[str, Any], job: Job) -> bool:
    return (state["data_fingerprint"], state["rows_per_step"]) != (job.loader.corpus.fingerprint, job.rows_per_step)


def compare(state: dict[str, Any], start: Path, job: Job, same_config: bool) -> list[str]:
    """Raises if this run cannot continue from the checkpoint. Returns a notice for each change that it can."""
    record, settings, earlier = job.record(), job.settings, stored_settings(state, start)
    now = record["settings"] | absolute_paths(settings)
    changed = [name for name in now if earlier[name] not in (now[name], record["settings"][name])]
    displaced = {other for name in changed if now[name] for other in _DISPLACES.get(name, ()) if now[other] is None}
    found: dict[str, list[str]] = {"error": [], "data": [], "notice": [], "free": []}
    for spec in fields(TrainSettings):
        if (name := spec.name) in changed and name not in displaced:
            found[spec.metadata["resume"]].append(f"{flag(name)} was {earlier[name]} and is now {now[name]}")
    errors, data = found["error"], found["data"]
    notices = [f"Note: {change}, so this run differs from an unbroken one." for change in found["notice"]]
    if state["rows_per_step"] != job.rows_per_step:
        data.append(f"batch size × accumulation × ranks was {state['rows_per_step']}, not {job.rows_per_step}")

    other_tokens, format_1 = state["data_fingerprint"] != record["data_fingerprint"], state["format_version"] == 1
    if other_tokens and format_1 and not data:
        notices.append(
            "Note: the training data gives other tokens than it did: it has changed, or this version reads it "
            "differently from the one that wrote the checkpoint. The run goes on with the new tokens."
        )
    elif other_tokens and not data:
        data.append("the training data gives other tokens than it did")
    if format_1 and _losses_changed(job):
        notices.append(
            "Note: this version corrects how such a run is computed, so its losses differ from those of the version "
            "that wrote the checkpoint. The run goes on."
        )
    if not (errors or same_config) and state["config"] != record["config"]:
        errors.append("the model has another config than it had")
    if data and not settings.ignore_data_skip:
        way_out = "start a new run" if errors else "add --ignore-data-skip to go on with the changed data"
        errors = errors + data
    elif errors:
        way_out = "start a new run"
    elif state["step"] + bool(data) > job.total_steps and (data or settings.max_steps or not other_tokens):
        way_out = "raise --num-train-epochs or --max-steps, which count from the run's first step"
        errors = [*data, f"the run now ends at step {job.total_steps}, so no step is left"]
    if errors:
        reasons = "; ".join(errors)
        raise ValueError(f"Cannot resume from step {state['step']}: {reasons}. Undo the change, or {way_out}.")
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
