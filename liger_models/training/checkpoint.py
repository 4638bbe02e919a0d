"""Training checkpoints: each rank's shards as safetensors, and one JSON file. Any number of ranks can read one."""

import json
import os
import re
import shutil
import warnings
from collections.abc import Callable
from datetime import date
from pathlib import Path
from typing import Any

from torch import Tensor

from liger_models.model import Model
from liger_models.processor import Processor
from liger_models.training.distributed import Ranks
from liger_models.training.optimizer import AdamW
from liger_models.weights.reading import open_files

FORMAT_VERSION = 2
STATE_FILE = "trainer_state.json"
PARTIAL = ".partial"  # a folder that is being written or deleted, and that nothing ever reads
FILE_BYTES = 2 * 2**30  # a file passes through host memory whole
_RUN_KEYS = {"step": int, "num_tokens": int, "unlogged": list, "settings": dict, "config": dict}
_RUN_KEYS |= {"data_fingerprint": str, "rows_per_step": int, "date": str}


def checkpoints(run: Path) -> dict[int, Path]:
    """The complete checkpoints in a run's folder, by step, oldest first."""
    found = {int(match[1]): path for path in run.glob("*") if (match := re.fullmatch(r"checkpoint-(\d+)", path.name))}
    return dict(sorted(found.items()))


def size_in_bytes(optimizer: AdamW) -> int:
    """The size of a checkpoint's tensors, over all ranks. Its config and tokenizer come on top."""
    return sum(tensor.numel() * tensor.element_size() for tensor in _tensors(optimizer).values())


def save(
    run: Path,
    state: dict[str, Any],
    optimizer: AdamW,
    ranks: Ranks,
    model: Model | None = None,
    processor: Processor | None = None,
) -> Path:
    """Writes `run/checkpoint-STEP`, which appears whole or not at all."""
    import torch.distributed.checkpoint as dcp  # which takes seconds

    partial, folder = run / PARTIAL, run / f"checkpoint-{state['step']}"
    tensors = _tensors(optimizer)

    def commit() -> None:
        sizes = {file.name: file.stat().st_size for file in sorted(partial.glob("*.safetensors"))}
        record = {"format_version": FORMAT_VERSION, **state, "files": sizes}
        (partial / STATE_FILE).write_text(json.dumps(record, indent=2))
        for name in *sizes, STATE_FILE:  # torch syncs a shard while its end may still be in Python's buffer
            flush(partial / name)
        flush(partial)
        partial.rename(folder)
        flush(run)

    try:
        ranks.on_first(lambda: shutil.rmtree(partial, ignore_errors=True))
        writer = dcp.HuggingFaceStorageWriter(str(partial), _file_numbers(tensors, ranks), save_distributed=True)
        _run(dcp.save, tensors, ranks, storage_writer=writer)
        ranks.on_first(commit)
    except OSError as error:
        shutil.rmtree(partial, ignore_errors=True)
        raise OSError(f"Could not write {folder}: {error}.") from error
    return folder


def read_state(folder: Path) -> dict[str, Any]:
    """The JSON part of a checkpoint, once its version and its files' sizes and headers are checked."""
    way_out = "Resume from an earlier checkpoint."
    try:
        state = json.loads((folder / STATE_FILE).read_bytes())
        version = state.get("format_version")
    except (OSError, ValueError, AttributeError, RecursionError) as error:
        raise ValueError(f"{folder / STATE_FILE} cannot be read: {error}. {way_out}") from None
    if version not in (1, FORMAT_VERSION):
        raise ValueError(
            f"{folder} has checkpoint format {version}, and this version of liger_models reads 1 and "
            f"{FORMAT_VERSION}. Resume it with the program that wrote it."
        )
    if not isinstance(state.get("files"), dict):
        raise _invalid(folder, "files")
    for name, size in state["files"].items():
        if not (folder / name).is_file() or (folder / name).stat().st_size != size:
            raise ValueError(f"{folder / name} is missing or cut off. {way_out}")
    try:
        names = {key for name in state["files"] for key in open_files([folder / name])}
    except OSError as error:
        raise ValueError(f"{error} Or resume from an earlier checkpoint.") from None
    for path in folder.glob("*.safetensors"):
        if path.name not in state["files"] and _interferes(path, names):
            raise ValueError(f"{path} is not part of the checkpoint, and would be read with it. Move it elsewhere.")
    return state


def require_resumable(folder: Path) -> None:
    """Raises unless the checkpoint is whole, and has all that a run needs to go on."""
    state = read_state(folder)
    for key, kind in _RUN_KEYS.items():
        if not isinstance(state.get(key), kind):
            raise _invalid(folder, key)
    try:
        date.fromisoformat(state["date"])
    except ValueError:
        raise _invalid(folder, "date") from None


def _invalid(folder: Path, key: str) -> ValueError:
    return ValueError(f"{folder / STATE_FILE} has no valid `{key}`. Resume from an earlier checkpoint.")


def _interferes(path: Path, names: set[str]) -> bool:
    """torch reads every safetensors file in the folder, and lets any one's tensors replace another's."""
    try:
        return not names.isdisjoint(open_files([path]))
    except OSError:
        return True


def load(folder: Path, step: int, optimizer: AdamW, ranks: Ranks) -> None:
    """Reads this rank's part of the trainable weights and of the optimizer's state, in place."""
    import torch.distributed.checkpoint as dcp

    _run(dcp.load, _tensors(optimizer), ranks, storage_reader=dcp.HuggingFaceStorageReader(str(folder)))
    for group in optimizer.param_groups:
        group["step"] = step


def prune(run: Path, keep: int | None) -> None:
    for old in list(checkpoints(run).values())[:-keep] if keep else []:
        delete(old)


def delete(folder: Path) -> None:
    """Renames before deleting, so that being killed halfway leaves no half of a checkpoint under its name."""
    partial = folder.with_name(PARTIAL)
    shutil.rmtree(partial, ignore_errors=True)
    shutil.rmtree(folder.rename(partial))


def flush(path: Path) -> None:
    """Makes a file, or a folder's list of names, survive a loss of power. Windows has no such call for folders."""
    if os.name == "posix":
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _tensors(optimizer: AdamW) -> dict[str, Tensor]:
    """All that training changes. A tied weight appears once, and frozen weights not at all."""
    tensors = {}
    for group in optimizer.param_groups:
        for name, param in zip(group["param_names"], group["params"], strict=True):
            tensors[f"weight.{name}"] = param.detach()
            tensors |= {f"{kind}.{name}": tensor for kind, tensor in optimizer.state[param].items()}
    return tensors


def _file_numbers(tensors: dict[str, Tensor], ranks: Ranks) -> dict[str, int]:
    numbers, total = {}, 0
    for name, tensor in tensors.items():
        numbers[name] = 1 + total // (FILE_BYTES * ranks.world_size)
        total += tensor.numel() * tensor.element_size()
    return numbers


def _run(operation: Callable[..., Any], tensors: dict[str, Tensor], ranks: Ranks, **storage: Any) -> None:
    from torch.distributed.checkpoint import CheckpointException

    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")
            operation(tensors, process_group=ranks.hosts, no_dist=not ranks.sharded, **storage)
    except CheckpointException as bundle:  # it wraps each failing rank's error, and is not an Exception
        error, _ = next(iter(bundle.failures.values()))
        raise error from None
