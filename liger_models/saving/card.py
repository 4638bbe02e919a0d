"""A model card, for an export or for a repository on the Hub. It names no local path, as it may be published."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from liger_models.weights import adapters, runs
from liger_models.weights.texts import read_json

CARD_FILE = "README.md"
EXPORT_CREDIT = "Written by `liger-models export`."  # by which a folder is known to be an export
_SHOWN = """
task loss_type beta max_steps num_train_epochs per_device_train_batch_size gradient_accumulation_steps max_length
learning_rate lr_scheduler_type lora_r lora_alpha use_dora use_rslora load_in_4bit dtype seed
""".split()  # noqa: SIM905


def model_card(
    source: Path, name: str, facts: Sequence[str] = (), *, format: str | None = None, base: str | None = None
) -> str:
    """The README.md of the run, checkpoint or adapter in `source`, or of its export in a `format`."""
    settings, adapter = training_settings(source), _read(source / adapters.CONFIG_FILE)
    base = base or adapter.get("base_model_name_or_path") or settings.get("model")
    base = None if settings.get("from_scratch") and not adapter else _hub_id(base, source)
    dataset = _hub_id(settings.get("dataset"), source)
    library = "gguf" if format == "gguf" else "peft" if adapter and not format else "transformers"
    tags = ["liger_models", settings.get("task"), library == "peft" and "lora", format != "safetensors" and format]
    header: dict[str, Any] = {"library_name": library, "base_model": base, "datasets": dataset and [dataset]}
    header = {key: value for key, value in header.items() if value} | {"tags": list(filter(None, tags))}

    what = "A LoRA adapter" if library == "peft" else "A model"
    what += f" trained from [{base}](https://huggingface.co/{base})" if base else ""
    what += f" on [{dataset}](https://huggingface.co/datasets/{dataset})" if dataset else ""
    use = "llama-cli --model model.gguf" if format == "gguf" else f"liger-models generate --model {name} --prompt Hello"
    credit = EXPORT_CREDIT if format else "Trained with liger_models."
    parts = [f"---\n{yaml.safe_dump(header, sort_keys=False)}---", f"# {name}", f"{what}. {credit}"]
    parts += ["\n".join(f"- {fact}" for fact in facts), f"```sh\n{use}\n```"]
    if rows := [f"| `{key}` | {json.dumps(settings[key])} |" for key in _SHOWN if settings.get(key)]:
        parts += ["## Training", "\n".join(["| Setting | Value |", "|---|---|", *rows])]
    return "\n\n".join(filter(None, parts)) + "\n"


def training_settings(folder: Path) -> dict[str, Any]:
    """What a run or a checkpoint has recorded; nothing for any other folder."""
    return _read(folder / runs.STATE_FILE).get("settings") or _read(folder / runs.SETTINGS_FILE)


def _read(path: Path) -> dict[str, Any]:
    with suppress(OSError, ValueError):
        return read_json(path)
    return {}


def _hub_id(name: Any, folder: Path) -> str | None:
    """`name`, unless it may be a path."""
    is_id = isinstance(name, str) and re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name) and not runs.locate(name, folder)
    return name if is_id and not re.search(r"\.(jsonl?|[ct]sv|txt|parquet|arrow)\b", name) else None
