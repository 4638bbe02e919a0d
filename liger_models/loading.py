"""Builds a model from a checkpoint or a config."""

import dataclasses
import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from liger_models.architectures.registry import Config
from liger_models.classifier import SequenceClassifier, classifier_config, with_score
from liger_models.ecosystem import PretrainedModel
from liger_models.kernels.runtime import has_bfloat16
from liger_models.lora import files as lora_files
from liger_models.lora import quantize_base, saved, stays_tied
from liger_models.lora.merging import merge_stored
from liger_models.lora.targets import token_tables
from liger_models.lora.vocabulary import TableChanges, set_table_changes, table_changes
from liger_models.model import Model, Origin
from liger_models.saving import embedding_name
from liger_models.saving.side_files import learnt_stop_ids
from liger_models.weights import carried, filling, four_bit, limits, writing
from liger_models.weights.checkpoint import Checkpoint, decoded_config, with_internvl_defaults
from liger_models.weights.hub import Source, read_json
from liger_models.weights.reading import CPU, FLOATS, Stored, weight_files
from liger_models.weights.resizing import resized

Location = str | os.PathLike[str]
Token = str | bool | None
DType = torch.dtype | str | None
Device = torch.device | str | int | None

_HEAD = "lm_head.weight"


def from_hub(
    id_or_folder: Location,
    *,
    revision: str | None = None,
    token: Token = None,
    dtype: DType = None,
    device: Device = None,
    load_in_4bit: bool = False,
    unquantized_base: bool = False,
    base_model: Location | None = None,
    num_labels: int | None = None,
) -> PretrainedModel:
    """The model in a Hub repository or a folder, in evaluation mode. A PEFT adapter is loaded with its base model.

    By default it lands on the GPU if there is one, in the checkpoint's dtype, and on a CPU in float32.
    `dtype="auto"` is the checkpoint's dtype on any device. `device="meta"` downloads none of the model's weights.
    `load_in_4bit` quantises the decoder's projections and experts to NF4 as they arrive; MXFP4 experts stay packed.
    An adapter that was trained on four-bit weights gets them without being asked, unless `unquantized_base` is set.
    `base_model` takes the place of the base that an adapter names. A training run's folder gives its newest weights.
    A `...ForSequenceClassification` checkpoint gives a classifier; `num_labels` puts a new such head on any other.
    """
    if load_in_4bit and unquantized_base:
        raise ValueError("load_in_4bit and unquantized_base ask for opposite things. Choose one.")
    device = _resolve_device(device)
    checkpoint = _open(id_or_folder, revision, token, base_model)
    stored = checkpoint.config.dtype or (None if device.type == "meta" else checkpoint.stored_dtype())
    model = _empty(classifier_config(checkpoint, num_labels), _resolve_dtype(dtype, stored, device, checkpoint.source))
    if load_in_4bit or (checkpoint.trained_on.load_in_4bit and not unquantized_base):
        if checkpoint.quantization.get("quant_method") == "mxfp4":
            four_bit.reserve_mxfp4(model)
        quantize_base(model)
    if checkpoint.adapter:
        lora_files.attach(model, checkpoint.adapter)
    model.generation_config = checkpoint.generation_config() or model.generation_config
    if (old := checkpoint.top.format_1) and old.start and not old.export:
        model.generation_config["eos_token_id"] = learnt_stop_ids(old, model.generation_config)
    _record_origin(model, checkpoint)
    if device.type != "meta":
        _load(model, checkpoint, device)
    return model.eval()


def from_config(
    config: Location | Mapping[str, Any] | Config, *, dtype: DType = None, device: Device = None
) -> PretrainedModel:
    """A model with random weights, from a config.json, its folder or Hub id, or its content.

    The defaults are those of `from_hub`. `device="meta"` allocates nothing.
    """
    device, checkpoint = _resolve_device(device), None
    if isinstance(config, Mapping):
        config = decoded_config(with_internvl_defaults(dict(config), None))
    elif isinstance(config, str | os.PathLike) and Path(config).expanduser().is_file():
        file = Path(config).expanduser().absolute()
        config = decoded_config(with_internvl_defaults(read_json(file), Source(file.parent)))
    elif isinstance(config, str | os.PathLike):
        checkpoint = Checkpoint(Source(config))
        config = checkpoint.config
    elif not isinstance(config, Config):
        raise ValueError(f"from_config takes a path, a Hub id or a dict, not a {type(config).__name__}.")
    model = _empty(config, _resolve_dtype(dtype, config.dtype, device, checkpoint.source if checkpoint else None))
    if checkpoint:
        model.generation_config = checkpoint.generation_config() or model.generation_config
        model.origin = _origin(checkpoint.top)
    return model if device.type == "meta" else model.materialize(device)


def load_config(
    id_or_folder: Location, *, revision: str | None = None, token: Token = None, base_model: Location | None = None
) -> Config:
    """A checkpoint's config, or for an adapter its base model's. No weights are downloaded."""
    return _open(id_or_folder, revision, token, base_model).config


def check_weights(
    id_or_folder: Location, *, revision: str | None = None, token: Token = None, base_model: Location | None = None
) -> None:
    """Raises if a weight file is missing, or in a folder is damaged or changed under an adapter. None is downloaded."""
    checkpoint = _open(id_or_folder, revision, token, base_model)
    if checkpoint.source.folder:
        checkpoint.tensors  # noqa: B018 (reads every header)
        checkpoint.check_base()
    else:
        weight_files(checkpoint.source)


def load_weights(
    model: Model,
    id_or_folder: Location,
    *,
    device: Device = None,
    revision: str | None = None,
    token: Token = None,
    base_model: Location | None = None,
) -> None:
    """Fills a model on the meta device from a checkpoint. A parameter that FSDP2 has sharded reads its own rows.

    Four-bit matrices are quantised as they arrive. Adapters start afresh, unless the checkpoint is an adapter.
    """
    _load(model, _open(id_or_folder, revision, token, base_model), _resolve_device(device))


class Merged(NamedTuple):
    model: PretrainedModel  # dense, on the meta device
    tensors: dict[str, Stored]  # by its parameters' names; read as float32, they are not rounded
    base: dict[str, Stored]  # as the adapter was trained on them; the same objects where it changes nothing
    checkpoint: Checkpoint


def open_merged(
    id_or_folder: Location,
    *,
    revision: str | None = None,
    token: Token = None,
    base_model: Location | None = None,
    dtype: DType = None,
) -> Merged:
    """A checkpoint with any adapter merged in, as tensors that are computed when their rows are read.

    `dtype` is the one that a four-bit adapter was trained in, on which its base's codes depend.
    """
    checkpoint = _open(id_or_folder, revision, token, base_model)
    dtype = _resolve_dtype(
        dtype or "auto", checkpoint.config.dtype or checkpoint.stored_dtype(), CPU, checkpoint.source
    )
    model = from_hub(id_or_folder, revision=revision, token=token, base_model=base_model, dtype=dtype, device="meta")
    base, merged = merge_stored(model, _stored_parameters(model, checkpoint))
    dense = _empty(dataclasses.replace(model.config, tie_word_embeddings=stays_tied(model)), dtype).eval()
    dense.generation_config = model.generation_config
    _record_origin(dense, checkpoint)
    names = filling.stored_tensors(dense)
    return Merged(dense, {name: merged[name] for name in names}, {name: base[name] for name in names}, checkpoint)


def _open(id_or_folder: Location, revision: str | None, token: Token, base_model: Location | None) -> Checkpoint:
    return Checkpoint(Source(id_or_folder, revision, token, base_model=base_model))


def _empty(config: Config, dtype: torch.dtype) -> PretrainedModel:
    model = (SequenceClassifier if config.num_labels else PretrainedModel)(config, dtype)
    limits.check_parameters(sum(parameter.numel() for parameter in model.parameters()))
    return model


def _stored_parameters(model: Model, checkpoint: Checkpoint) -> dict[str, Stored]:
    """Every parameter's values, checked, under each of its names. Four-bit matrices are dense."""
    tensors, adapter = with_score(model, dict(checkpoint.tensors), checkpoint), checkpoint.adapter
    tied = _resolve_tie(model, tensors, checkpoint)
    own, copies = lora_files.read(model, adapter) if adapter else (lora_files.initialize(model), {})
    if adapter:
        filling.check_fit(lora_files.own_parameters(model), own, adapter.source)
    _change_tables(model, tensors, copies, tied, checkpoint.config.text.vocab_size)
    every = dict(model.named_parameters(remove_duplicate=False))
    tensors |= {name + saved.BASE: tensor for name, tensor in tensors.items() if name + saved.BASE in every} | own
    aliases = every.keys() - dict(model.named_parameters()).keys()
    distinct = {name: tensor for name, tensor in tensors.items() if name not in aliases}
    filling.check_fit(four_bit.unpacked_parameters(model), distinct, checkpoint.source)
    checkpoint.check_base()
    checkpoint.check_export(distinct)
    return tensors


def _change_tables(model: Model, tensors: dict[str, Stored], copies: dict[str, Stored], tied: bool, size: int) -> None:
    """Gives the stored embedding and head, which have `size` rows, the model's size, or an adapter's `copies`."""
    names, changes = [f"{path}.weight" for path in token_tables(model)], table_changes(model)
    if tied and names[0] in tensors:
        tensors[_HEAD] = tensors[names[0]]
        copies = dict.fromkeys(names, copies.get(names[0]) or copies[_HEAD]) if copies else {}
    for name in names:
        if name in copies and not (name in tensors and filling.equal(copies[name], tensors[name])):
            tensors[name] = copies[name]
            set_table_changes(model, TableChanges(changes.new_rows, replaced=True))
        elif changes != TableChanges() and name in tensors and tensors[name].shape[:1] == (size,):
            tensors[name] = resized(tensors[name], model.config.text.vocab_size, changes.new_rows)


def _load(model: Model, checkpoint: Checkpoint, device: torch.device) -> None:
    tensors = _stored_parameters(model, checkpoint)
    filling.fill(filling.stored_tensors(model), four_bit.pack(model, tensors, model.dtype), device)
    if writing.is_writer():  # read now, since a run deletes old checkpoints and a save may replace these files
        model.carried = dict(carried.read(checkpoint.carried))
    # A sharded model that is trained whole gets no adapter later, so no rank reads beyond its own rows.
    unneeded = all(filling.is_sharded(parameter) and parameter.requires_grad for parameter in model.parameters())
    _record_origin(model, checkpoint, None if unneeded else checkpoint.fingerprint)


def _resolve_tie(model: Model, tensors: dict[str, Stored], checkpoint: Checkpoint) -> bool:
    """Whether one stored tensor serves the head and the embedding. If the file's two differ, the model is untied."""
    trained_whole = any(map(saved.is_saved, token_tables(model).values()))  # which unties all but the base's values
    if not (model.config.tie_word_embeddings or (trained_whole and checkpoint.config.tie_word_embeddings)):
        return False
    if (head := tensors.get(_HEAD)) is None:
        return True
    embedding = tensors.setdefault(embedding_name(model), head)
    if embedding is head or filling.equal(embedding, head):
        return True
    tied, source = model.lm_head.weight, checkpoint.source
    conflict = f"The config of {source} ties the head to the embedding, but its {head.key} holds other values."
    if filling.is_sharded(tied) or trained_whole:
        which = "A model with either in modules_to_save" if trained_whole else "A sharded model"
        raise ValueError(f"{conflict} {which} cannot be untied: set tie_word_embeddings to false there.")
    warnings.warn(f"{conflict} The model is untied.", stacklevel=5)
    model.config = dataclasses.replace(model.config, tie_word_embeddings=False)
    model.lm_head.weight = nn.Parameter(torch.empty_like(tied), tied.requires_grad)
    if checkpoint.adapter is None:
        lora_files.untie_token_rows(model)
    return False


def _origin(source: Source) -> Origin:
    return Origin(str(source.folder.absolute()) if source.folder else source.name, source.commit, source.token)


def _record_origin(model: Model, checkpoint: Checkpoint, fingerprint: str | None = None) -> None:
    """A saved adapter names the base model. The tokenizer comes from what was opened, which may be an adapter."""
    base = _origin(checkpoint.source)
    model.name_or_path, model.revision = base.name, base.revision
    model.origin = dataclasses.replace(_origin(checkpoint.top), base=base.name, fingerprint=fingerprint)


def _resolve_device(device: Device) -> torch.device:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    default = accelerator if accelerator and accelerator.type != "mps" else "cpu"  # as the trainer chooses
    try:
        device = torch.device(default if device is None else device)
    except RuntimeError as error:
        raise ValueError(
            f'There is no device {device!r}. Give one such as "cuda", "cuda:1", "cpu" or "meta".'
        ) from error
    if device.type not in ("cpu", "meta") and not (
        accelerator and device.type == accelerator.type and (device.index or 0) < torch.accelerator.device_count()
    ):
        raise ValueError(f'This machine has no device {device}. Leave the device out, or give "cpu".')
    return device


def _resolve_dtype(dtype: DType, stored: DType, device: torch.device, source: Source | None) -> torch.dtype:
    if dtype is None and (device.type == "cpu" or (str(stored).endswith("bfloat16") and not has_bfloat16(device))):
        return torch.float32
    if as_stored := dtype is None or dtype == "auto":
        dtype = stored or torch.float32
    resolved = getattr(torch, dtype.removeprefix("torch."), None) if isinstance(dtype, str) else dtype
    if not isinstance(resolved, torch.dtype) or resolved not in FLOATS.values():
        if as_stored:
            raise ValueError(
                f"config.json{f' of {source}' if source else ''} has the dtype (or torch_dtype) {dtype!r}. Change it "
                "to bfloat16, float16, float32 or float64, or remove the key."
            )
        raise ValueError(f'The dtype must be bfloat16, float16, float32, float64 or "auto", not {dtype!r}.')
    return resolved
