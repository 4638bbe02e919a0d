"""Safetensors files as a dictionary of tensors that are still on disk."""

import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path, PureWindowsPath
from typing import Any, Self

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from liger_models.weights.hub import Source

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
CPU = torch.device("cpu")
FLOATS = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
USE_UNQUANTIZED = (
    "only MXFP4 and block-scaled FP8 can be read. Load the unquantised original, with load_in_4bit=True to save memory."
)
_QUANTIZER_FILES = {"quantize_config.json": "GPTQ", "quant_config.json": "AWQ"}  # AutoGPTQ's and AutoAWQ's own


@dataclass(frozen=True)
class Stored:
    """A tensor whose shape is known and whose data has not been read.

    Decoding, splitting and stacking each wrap Stored tensors in another, so a whole checkpoint can be checked
    against a model before any data moves, and any range of rows can then be read alone.
    """

    key: str  # as the file spells it, for messages
    shape: tuple[int, ...]
    dtype: str  # safetensors' name for it
    copy_to: Callable[[Tensor, int], object]  # (out, start) fills `out` with the rows from `start` on
    mxfp4: "tuple[Stored, Stored] | None" = None  # the codes and scales that it is decoded from

    @classmethod
    def computed(cls, key: str, shape: Sequence[int], dtype: str, compute: Callable[[], Tensor]) -> Self:
        """A small tensor that is computed whole whenever any of its rows are read."""
        return cls(key, tuple(shape), dtype, lambda out, start: out.copy_(compute()[start : start + len(out)]))

    def map(self, transform: Callable[[Tensor], Tensor]) -> Self:
        """This tensor after a transpose, reshape or slice."""
        shape = transform(torch.empty(self.shape, device="meta")).shape
        return self.computed(self.key, shape, self.dtype, lambda: transform(self.read(CPU, torch.float64)))

    def read(self, device: torch.device, dtype: torch.dtype, start: int = 0, stop: int | None = None) -> Tensor:
        """Rows `start:stop`, in new memory that does not depend on the file."""
        rows = [(count if stop is None else min(stop, count)) - start for count in self.shape[:1]]  # none in a scalar
        out = torch.empty((*rows, *self.shape[1:]), device=device, dtype=dtype)
        if out.numel():
            self.copy_to(out, start)
        return out


def open_weights(source: Source) -> dict[str, Stored]:
    """The tensors of a model, by their keys on disk. This downloads the files and reads their headers."""
    return open_files([source.require(name) for name in weight_files(source)])


def weight_files(source: Source) -> list[str]:
    """The names of a model's safetensors files. A missing one is found before any of them is downloaded."""
    for name, method in () if source.folder else _QUANTIZER_FILES.items():  # in a folder, the tensors will tell
        if source.has(name):
            raise OSError(f"{source} is quantised with {method} ({name}); {USE_UNQUANTIZED}")
    if source.has(SINGLE_FILE):
        return [SINGLE_FILE]
    index = source.read_json(INDEX_FILE)
    if index is None:
        raise explain_absence(source, f"{SINGLE_FILE} or {INDEX_FILE}")
    names = _shard_names(index, source)
    for name in names:
        if not source.has(name):
            raise source.missing(name)
    return names


def open_files(paths: list[Path]) -> dict[str, Stored]:
    """The tensors of some safetensors files."""
    mapped = lru_cache(maxsize=1)(_open)  # leaving a file unmaps it, which holds host memory near one shard

    def copy_to(path: Path, key: str, out: Tensor, start: int) -> None:
        file = mapped(path)
        out.copy_(file.get_slice(key)[start : start + len(out)] if out.ndim else file.get_tensor(key))

    tensors: dict[str, Stored] = {}
    for path in paths:
        for key in mapped(path).keys():  # noqa: SIM118 (not a dict)
            if key in tensors:
                raise ValueError(f"{key} is in {path} and in an earlier shard too. The shards come from two saves.")
            header = mapped(path).get_slice(key)
            tensors[key] = Stored(key, tuple(header.get_shape()), header.get_dtype(), partial(copy_to, path, key))
    return tensors


def explain_absence(source: Source, wanted: str) -> OSError:
    """The error for a checkpoint without `wanted`, which says so if its weights are in another format."""
    names = set(source.filenames())
    if wanted == "config.json" and {"training_args.bin", SINGLE_FILE} <= names:
        return FileNotFoundError(f"{source} has no config.json, as Trainer writes none. Add it with model.save_config.")
    if source.folder and {"blobs", "snapshots"} <= names:
        return FileNotFoundError(f"{source} is a cache of the Hub. Give its Hub id, or a folder inside its snapshots.")
    if SINGLE_FILE in wanted:
        for name, method in _QUANTIZER_FILES.items():
            if name in names:
                return OSError(f"{source} is quantised with {method} ({name}); {USE_UNQUANTIZED}")
        if shards := sorted(name for name in names if re.fullmatch(r"[^/]+-\d+-of-\d+\.safetensors", name)):
            more = f" and {len(shards) - 1} more" if len(shards) > 1 else ""
            return FileNotFoundError(
                f"{source} has no {INDEX_FILE} to list its shards ({shards[0]}{more}). If a save was interrupted, they "
                "may come from two saves, so save again. Otherwise download or copy that file too."
            )
    suffixes = {Path(name).suffix for name in names - {"training_args.bin"}}
    if ".safetensors" not in suffixes and ".gguf" in suffixes:
        return OSError(f"{source} holds only GGUF weights. Load the safetensors checkpoint that they were made from.")
    if ".safetensors" not in suffixes and suffixes & {".bin", ".pt", ".pth"}:
        return OSError(
            f"{source} holds only pickled weights (.bin, .pt), which can run code and are never read. If you trust "
            "them, load them in transformers or PEFT and call save_pretrained, which writes safetensors."
        )
    return source.missing(wanted)


def require_utf8(path: Path) -> None:
    try:
        os.fsencode(path).decode()
    except UnicodeDecodeError:
        shown = os.fsencode(path).decode(errors="backslashreplace")
        raise OSError(f"The path {shown} is not UTF-8, so safetensors cannot open it. Use another name.") from None


def _open(path: Path) -> Any:
    require_utf8(path)
    try:
        return safe_open(path, framework="pt")
    except SafetensorError as error:
        raise OSError(f"{path} is cut off or damaged ({error}). Download or copy it again.") from error
    except RuntimeError:  # torch maps the file as writable, which Linux refuses if it is larger than memory
        return safe_open(path, framework="pt", backend="pread")


def _shard_names(index: dict[str, Any], source: Source) -> list[str]:
    weight_map = index.get("weight_map")
    if not isinstance(weight_map, dict) or not all(isinstance(name, str) for name in weight_map.values()):
        raise ValueError(f"{INDEX_FILE} of {source} needs a weight_map from tensor names to file names.")
    names = sorted(set(weight_map.values()))
    for name in names:
        path = PureWindowsPath(name)  # which knows both kinds of slash, and drives
        if path.anchor or ".." in path.parts:
            raise ValueError(
                f"{INDEX_FILE} of {source} points outside its folder, to {name}. Put the shards beside it."
            )
    return names
