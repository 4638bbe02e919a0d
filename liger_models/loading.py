"""Models from checkpoints or configs, and checkpoints from models."""

import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from liger_models.architectures.registry import Config, parse_config
from liger_models.model import Model
from liger_models.weights import filling, layouts, quantized, writing
from liger_models.weights.configs import parse, read_config
from liger_models.weights.hub import Source, read_json
from liger_models.weights.reading import FLOATS, Stored, open_weights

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
) -> Model:
    """The model in a Hub repository or a folder, in evaluation mode.

    By default it lands on the GPU if there is one, in the checkpoint's dtype, and on a CPU in float32.
    `dtype="auto"` is the checkpoint's dtype on any device. `device="meta"` downloads no weights.
    """
    source = Source(id_or_folder, revision, token)
    device = _resolve_device(device)
    raw = read_config(source)
    config = parse(raw)
    model = Model(config, _resolve_dtype(dtype, config.dtype, device))
    if device.type != "meta":
        tensors = _open(source, raw, config)
        if config.dtype is None:  # only the tensors can tell
            stored = tensors.get(_embedding_name(model))
            model = Model(config, _resolve_dtype(dtype, stored and FLOATS.get(stored.dtype), device))
        _load(model, tensors, source, device)
    model.generation_config = source.read_json("generation_config.json") or model.generation_config
    model.name_or_path = source.name
    return model.eval()


def from_config(config: Location | Mapping[str, Any] | Config, *, dtype: DType = None, device: Device = None) -> Model:
    """A model with random weights, from a config.json, its folder or Hub id, or its content.

    The defaults are those of `from_hub`. `device="meta"` allocates nothing.
    """
    generation_config = None
    if isinstance(config, Mapping):
        config = parse(dict(config))
    elif isinstance(config, str | os.PathLike):
        if (path := Path(config).expanduser()).is_file():
            config = parse(read_json(path))
        else:
            source = Source(config)
            config, generation_config = parse(read_config(source)), source.read_json("generation_config.json")
    device = _resolve_device(device)
    model = Model(config, _resolve_dtype(dtype, config.dtype, device))
    model.generation_config = generation_config or model.generation_config
    if device.type != "meta":
        model.materialize(device)
    return model


def load_config(id_or_folder: Location, *, revision: str | None = None, token: Token = None) -> Config:
    """A checkpoint's config. No weights are downloaded."""
    return parse(read_config(Source(id_or_folder, revision, token)))


def load_weights(
    model: Model, id_or_folder: Location, *, device: Device = None, revision: str | None = None, token: Token = None
) -> None:
    """Fills a model on the meta device from a checkpoint. A parameter that FSDP2 has sharded reads its own rows."""
    source = Source(id_or_folder, revision, token)
    _load(model, _open(source, read_config(source), model.config), source, _resolve_device(device))


def save_pretrained(
    model: Model, folder: Location, *, state_dict: Mapping[str, Tensor] | None = None, max_shard_size: int | str = "5GB"
) -> None:
    """Writes the model as transformers loads it. A save that fails leaves the folder's earlier checkpoint whole.

    `state_dict` stands in for the model's own, with the same names. Under torch.distributed rank 0 writes; if the
    tensors are sharded, every rank must call this.
    """
    config, shard_size = model.config, writing.parse_size(max_shard_size)
    state = dict(model.state_dict() if state_dict is None else state_dict)
    parameters = dict(model.named_parameters())
    if _HEAD not in parameters:  # tied
        state.pop(_HEAD, None)
    filling.check_fit(parameters, state, "state_dict")
    if any(tensor.is_meta for tensor in state.values()):
        raise ValueError("A model on the meta device has no weights to save. Load it onto another device.")
    dtype = str(state[_embedding_name(model)].dtype).removeprefix("torch.")

    def write(staging: Path, tensors: writing.Tensors) -> None:
        types = config.model_type, config.text.model_type
        on_disk = (entry for name, tensor in tensors for entry in layouts.to_disk(name, tensor, *types))
        writing.write_shards(staging, on_disk, shard_size)
        writing.write_json(staging / "config.json", {**config.to_dict(), "dtype": dtype})
        if model.generation_config:
            writing.write_json(staging / "generation_config.json", model.generation_config)

    writing.save(Path(folder).expanduser(), state, write)


def _open(source: Source, raw: dict[str, Any], config: Config) -> dict[str, Stored]:
    """The checkpoint's tensors by the names of the model's parameters."""
    decoded = quantized.decode(open_weights(source), raw.get("quantization_config"))
    return layouts.from_disk(decoded, config.model_type)


def _load(model: Model, tensors: dict[str, Stored], source: Source, device: torch.device) -> None:
    _settle_tie(model, tensors, source)
    parameters = dict(model.named_parameters())
    filling.check_fit(parameters, tensors, source)
    filling.fill(parameters, tensors, device)


def _settle_tie(model: Model, tensors: dict[str, Stored], source: Source) -> None:
    """Leaves one stored tensor for a tied head and embedding, or unties the model if the file holds two that differ."""
    if not model.config.tie_word_embeddings or _HEAD not in tensors:
        return
    head = tensors[_HEAD]
    embedding = tensors.setdefault(_embedding_name(model), head)
    if embedding is head or filling.equal(embedding, head):
        del tensors[_HEAD]
        return
    conflict = f"The config of {source} ties the head to the embedding, but its {head.key} holds other values."
    if filling.is_sharded(model.lm_head.weight):
        raise ValueError(
            f"{conflict} A sharded model cannot be untied: set tie_word_embeddings to false in config.json."
        )
    warnings.warn(f"{conflict} The model is untied.", stacklevel=4)
    raw = {**model.config.to_dict(), "dtype": model.config.dtype, "tie_word_embeddings": False}
    if "text_config" in raw:
        raw["text_config"] = {**raw["text_config"], "tie_word_embeddings": False}
    model.config = parse_config(raw)
    tied = model.lm_head.weight
    model.lm_head.weight = nn.Parameter(torch.empty_like(tied), tied.requires_grad)


def _embedding_name(model: Model) -> str:
    return next(name for name in model.state_dict() if name.endswith(".embed_tokens.weight"))


def _resolve_device(device: Device) -> torch.device:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    try:
        device = torch.device((accelerator or "cpu") if device is None else device)
    except RuntimeError as error:
        raise ValueError(
            f'There is no device {device!r}. Give one such as "cuda", "cuda:1", "cpu" or "meta".'
        ) from error
    if device.type not in ("cpu", "meta") and not (
        accelerator and device.type == accelerator.type and (device.index or 0) < torch.accelerator.device_count()
    ):
        raise ValueError(f'This machine has no device {device}. Leave the device out, or give "cpu".')
    return device


def _resolve_dtype(dtype: DType, stored: DType, device: torch.device) -> torch.dtype:
    if dtype is None and device.type == "cpu":
        return torch.float32
    if dtype is None or dtype == "auto":
        dtype = stored or torch.float32
    resolved = getattr(torch, dtype.removeprefix("torch."), None) if isinstance(dtype, str) else dtype
    if not isinstance(resolved, torch.dtype) or resolved not in FLOATS.values():
        raise ValueError(f'The dtype must be bfloat16, float16, float32, float64 or "auto", not {dtype!r}.')
    return resolved
