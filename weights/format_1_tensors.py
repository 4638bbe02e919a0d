"""The trained weights in a checkpoint of format 1, where each rank has written its own rows of every tensor."""

from collections import defaultdict
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from torch import Tensor

from liger_models.weights.adapters import Shapes, StoredAdapter, read_adapter
from liger_models.weights.format_1 import Format1
from liger_models.weights.hub import Source
from liger_models.weights.reading import Stored, open_files


def trained_tensors(checkpoint: Format1) -> dict[str, Stored]:
    """By their parameters' names."""
    source, pieces = Source(checkpoint.folder), defaultdict(list)
    for name in sorted(checkpoint.state["files"]):  # which is by rank
        if not (checkpoint.folder / name).exists():
            raise source.missing(name)
        for key, piece in open_files([source.require(name)]).items():
            if key.startswith("weight."):
                pieces[key.removeprefix("weight.")].append(piece)
    return {name: _concatenate(parts) for name, parts in pieces.items()}


@dataclass(frozen=True)
class _Adapter(StoredAdapter):
    """Its factors have their names and shapes in memory, not PEFT's."""

    checkpoint: Format1

    def factors(self, shapes: Shapes, model_type: str) -> dict[tuple[str, str], Stored]:
        named = ((name.rpartition("_lora_"), tensor) for name, tensor in trained_tensors(self.checkpoint).items())
        return {(matrix.removesuffix(".weight"), letter): tensor for (matrix, _, letter), tensor in named}

    @cached_property
    def _tensors(self) -> dict[str, Stored]:
        return {}


def adapter_of(source: Source, checkpoint: Format1) -> StoredAdapter:
    """Its options are those of the export, or of the adapter that the run continued, or else the run's flags."""
    settings, config = checkpoint.settings, None
    if checkpoint.export:
        config = read_adapter(Source(checkpoint.export, follow_run=False))
    named = {"base_model_name_or_path": source.base_model, "revision": None} if source.base_model else {}
    if config is not None:
        return _Adapter(source, config.options | named, checkpoint)
    assert checkpoint.base is not None and checkpoint.start is not None
    if checkpoint.continues_an_adapter:  # it may have other ranks and scales for some matrices
        config = read_adapter(Source(*checkpoint.start, source.token, follow_run=False))
    alpha = 2 * settings["lora_r"] if settings["lora_alpha"] is None else settings["lora_alpha"]
    options: dict[str, Any] = {"r": settings["lora_r"], "lora_alpha": alpha, "lora_dropout": settings["lora_dropout"]}
    base = dict(zip(("base_model_name_or_path", "revision"), checkpoint.base, strict=True))
    return _Adapter(source, (config.options if config else options) | base | named, checkpoint)


def _concatenate(pieces: list[Stored]) -> Stored:
    def copy_to(out: Tensor, start: int) -> None:
        for piece in pieces:
            count = max(0, min(piece.shape[0] - start, len(out)))
            if count:
                piece.copy_to(out[:count], start)
            out, start = out[count:], max(0, start - piece.shape[0])

    rows = sum(piece.shape[0] for piece in pieces)
    return replace(pieces[0], shape=(rows, *pieces[0].shape[1:]), copy_to=copy_to)
