"""Saves a model as transformers loads it, or its adapter as PEFT loads it."""

import dataclasses
import os
from collections.abc import Callable, Mapping
from itertools import chain
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from liger_models.architectures.config import FULL, SLIDING
from liger_models.lora import files as lora_files
from liger_models.lora import holds_fp8
from liger_models.model import Model
from liger_models.saving import side_files
from liger_models.weights import filling, four_bit, layouts, runs, writing
from liger_models.weights.adapter_base import AdapterBase
from liger_models.weights.texts import write_texts


def save_pretrained(
    model: Model,
    folder: str | os.PathLike[str],
    *,
    state_dict: Mapping[str, Tensor] | None = None,
    max_shard_size: int | str = "5GB",
    process_group: "dist.ProcessGroup | None" = None,
    is_main_process: bool = True,
    safe_serialization: bool = True,
    save_function: Callable[..., Any] | None = None,
) -> None:
    """Writes the model as transformers loads it, or if it has LoRA, the adapter as PEFT loads it.

    The tokenizer and image processor of the model's checkpoint go with it, unless the folder has its own.
    A save that fails leaves the folder's earlier checkpoint whole. `state_dict` stands in for the model's own, with
    the same names. Under torch.distributed rank 0 writes; if the tensors are sharded, every rank must call this.
    With a gloo `process_group` of all ranks, all call it, and wait there for the disk, out of NCCL's watchdog's reach.
    The last three arguments are for accelerate's scripts. As in transformers, `save_function` is never called.
    """
    if not safe_serialization:
        raise ValueError("safe_serialization=False: weights are saved as safetensors, never a pickle. Leave it out.")
    tensors = model.parameters() if state_dict is None else state_dict.values()
    if not (
        is_main_process or process_group or any(map(filling.is_sharded, tensors))
    ):  # shards are gathered by all ranks
        return
    target, config, shard_size = Path(folder).expanduser(), model.config, writing.parse_size(max_shard_size)
    state = _state_to_save(model, model.state_dict(keep_vars=True) if state_dict is None else state_dict)

    def write(staging: Path, tensors: writing.Tensors) -> None:
        if model.lora:
            lora_files.write(model, staging, tensors)
            writing.write_json(staging / runs.BASE_FILE, dataclasses.asdict(_adapter_base(model)))
        else:
            on_disk = (entry for name, tensor in tensors for entry in layouts.to_disk(name, tensor, config))
            writing.write_shards(staging, chain(on_disk, model.carried.items()), shard_size)
            writing.write_json(staging / "config.json", _config(model, state[embedding_name(model)].dtype))
        writing.write_json(staging / "generation_config.json", model.generation_config)
        side_files.copy_missing(model, staging, [path.name for path in target.iterdir()])
        if (saved := runs.checkpoints(target)) and (target / runs.SETTINGS_FILE).exists():  # now its newest weights
            writing.write_json(staging / runs.EXPORT_FILE, {"step": None, "last_step": max(saved)})

    writing.save(target, state, write, process_group)


def save_config(model: Model, folder: str | os.PathLike[str], *, for_trainer: bool = False) -> None:
    """Writes all that `save_pretrained` does but the weights. This completes a folder that Trainer has saved.

    `for_trainer` is for a checkpoint that Trainer is still writing, and will resume from.
    """
    if model.lora or any(four_bit.packed_matrices(model)):
        raise ValueError("A state dict with add_lora's adapters or four-bit weights is no model. Call save_pretrained.")
    if writing.is_writer():
        folder = Path(folder).expanduser()
        config = _config(model, model.dtype, for_trainer or (folder / "trainer_state.json").exists())
        files = {"config.json": config, "generation_config.json": model.generation_config}
        write_texts(folder, {name: writing.to_json(content) for name, content in files.items()})
        side_files.copy_missing(model, folder, [path.name for path in folder.iterdir()])


def embedding_name(model: Model) -> str:
    embedding = model.get_input_embeddings()
    return next(f"{path}.weight" for path, module in model.named_modules() if module is embedding)


def _adapter_base(model: Model) -> AdapterBase:
    """The fingerprint is left out if the adapter has been given another base than the one that was loaded."""
    origin = model.origin
    fingerprint = origin.fingerprint if origin and origin.base == model.name_or_path else None
    return AdapterBase(any(four_bit.packed_matrices(model)) and not holds_fp8(model), fingerprint)


def _config(model: Model, dtype: torch.dtype, for_trainer: bool = False) -> dict[str, Any]:
    tied = model.lm_head.weight is model.get_input_embeddings().weight  # PEFT's modules_to_save unties them
    config = dataclasses.replace(model.config, tie_word_embeddings=tied)
    values: dict[str, Any] = config.to_dict() | {"dtype": str(dtype).removeprefix("torch.")}
    if for_trainer and (scaling := values.pop("rope_scaling", None)):
        # Trainer resumes through transformers' base config class, which fails on the older spelling of a scaled rope.
        full, sliding, stated = config.text.rope(FULL), config.text.rope(SLIDING), values.get("rope_parameters") or {}
        scaled = stated.get(FULL, stated) | scaling | {"rope_type": full.rope_type, "rope_theta": full.theta}
        local = stated.get(SLIDING) or {"rope_type": "default", "rope_theta": sliding.theta}
        values["rope_parameters"] = scaled if sliding == full else {FULL: scaled, SLIDING: local}
    return values


def _state_to_save(model: Model, given: Mapping[str, Tensor]) -> dict[str, Tensor]:
    parameters = filling.stored_tensors(model)
    if any(".base_layer." in name for name in parameters):
        raise ValueError("PEFT has wrapped this model. Save through the PeftModel, or call merge_and_unload first.")
    if model.lora:
        wanted: Mapping[str, Tensor] = lora_files.factors(model)
        if trained := [name for name, value in parameters.items() if value.requires_grad and name not in wanted]:
            raise ValueError(f"{trained[0]} is trainable, but an adapter has no place for it. Call merge_lora first.")
    elif any(four_bit.packed_matrices(model)):
        raise ValueError("Four-bit weights are not saved. Add LoRA and save the adapter, or load without load_in_4bit.")
    else:
        wanted = parameters
    every = parameters | dict(model.named_parameters(remove_duplicate=False))
    left_out = every.keys() - wanted.keys()  # a tied head, or a base
    state = {name: tensor for name, tensor in given.items() if name not in left_out}
    filling.check_fit(wanted, state, "state_dict")
    if any(tensor.is_meta for tensor in state.values()):
        raise ValueError("A model on the meta device has no weights to save. Load it onto another device.")
    return state
