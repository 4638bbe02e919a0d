"""Training checkpoints: the model or adapter as it is exported, the optimizer's shards, and one JSON file.

Any number of ranks can read one. Format 1 has only the JSON file and shards, which also hold the trained weights.
"""

import json
import os
import shutil
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from torch import Tensor

from liger_models.images.processor import Processor
from liger_models.lora import files as lora_files
from liger_models.model import Model
from liger_models.saving import save_pretrained
from liger_models.training.optimizer import AdamW
from liger_models.training.parallel import Ranks
from liger_models.training.parallel.costs import total_bytes
from liger_models.weights import filling
from liger_models.weights.adapters import read_adapter
from liger_models.weights.atomic import rename_folder
from liger_models.weights.checkpoint import Checkpoint
from liger_models.weights.hub import Source
from liger_models.weights.reading import Stored, open_files
from liger_models.weights.runs import STATE_FILE
from liger_models.weights.runs import checkpoints as checkpoints
from liger_models.weights.texts import read_json, write_texts

FORMAT_VERSION = 2
OPTIMIZER_FOLDER = "optimizer"  # apart, since servers load every safetensors file beside a config
PARTIAL = ".partial"  # a folder that is being written or deleted, and that nothing ever reads
FILE_BYTES = 2 * 2**30  # a file passes through host memory whole
_WAY_OUT = "Resume from an earlier checkpoint."
_RUN_KEYS = {"step": int, "num_tokens": int, "unlogged": list, "settings": dict, "config": dict}
_RUN_KEYS |= {"data_fingerprint": str, "rows_per_step": int, "date": str}


def size_in_bytes(optimizer: AdamW, model: Model) -> int:
    """The size of a checkpoint's tensors over all ranks."""
    return export_bytes(model) + total_bytes(_shards(optimizer, model).values())


def export_bytes(model: Model) -> int:
    """The size of the model's weights over all ranks, or of its adapter if it has one."""
    weights = lora_files.factors(model).values() if model.lora else [*model.parameters(), *model.carried.values()]
    return total_bytes(weights)


def folder_of(run: Path, step: int) -> Path:
    return run / f"checkpoint-{step}"


def save(run: Path, state: dict[str, Any], optimizer: AdamW, ranks: Ranks, model: Model, processor: Processor) -> Path:
    """Writes `run/checkpoint-STEP`, which appears whole or not at all. --save-only-model leaves the optimizer out."""
    folder, only_model = folder_of(run, state["step"]), state.get("settings", {}).get("save_only_model", False)

    def commit() -> None:
        _write_state(partial, state | {"only_model": only_model})
        rename_folder(partial, folder)

    with _writing(folder, ranks) as partial:
        ranks.on_first(lambda: processor.save_pretrained(partial))
        save_pretrained(model, partial, max_shard_size=FILE_BYTES, process_group=ranks.hosts)
        if not model.lora:  # beside a config.json, some families' tokenizers need no change to their class
            ranks.on_first(lambda: processor.save_pretrained(partial))
        if not only_model:
            _write_shards(partial / OPTIMIZER_FOLDER, _shards(optimizer, model), ranks)
        ranks.on_first(commit)
    return folder


def add_optimizer(folder: Path, optimizer: AdamW, ranks: Ranks, model: Model) -> None:
    """Makes a checkpoint that has only the model resumable. The optimizer must still be at its step."""

    def commit() -> None:
        shutil.rmtree(folder / OPTIMIZER_FOLDER, ignore_errors=True)
        rename_folder(partial, folder / OPTIMIZER_FOLDER)
        _write_state(folder, read_json(folder / STATE_FILE) | {"only_model": False})

    with _writing(folder, ranks) as partial:
        _write_shards(partial, _shards(optimizer, model), ranks)
        ranks.on_first(commit)


@contextmanager
def _writing(folder: Path, ranks: Ranks) -> Iterator[Path]:
    partial = folder.with_name(PARTIAL)
    try:
        ranks.on_first(lambda: shutil.rmtree(partial, ignore_errors=True))
        yield partial
    except OSError as error:
        shutil.rmtree(partial, ignore_errors=True)
        raise OSError(f"Could not write {folder}: {error.__cause__ or error}.") from error


def _write_shards(folder: Path, tensors: dict[str, Tensor], ranks: Ranks) -> None:
    import torch.distributed.checkpoint as dcp  # which takes seconds

    writer = dcp.HuggingFaceStorageWriter(str(folder), _file_numbers(tensors, ranks), save_distributed=True)
    _run(dcp.save, tensors, ranks, storage_writer=writer)


def _write_state(folder: Path, state: dict[str, Any]) -> None:
    shards = sorted(folder.rglob("*.safetensors"))
    sizes = {file.relative_to(folder).as_posix(): file.stat().st_size for file in shards}
    write_texts(folder, {STATE_FILE: json.dumps({"format_version": FORMAT_VERSION, **state, "files": sizes}, indent=2)})


def has_only_model(folder: Path) -> bool:
    """A checkpoint that cannot be read is left for `read_state` to explain."""
    with suppress(OSError, ValueError):
        return bool(read_json(folder / STATE_FILE).get("only_model"))
    return False


def read_state(folder: Path) -> dict[str, Any]:
    """The JSON part of a checkpoint, once its version and its files' sizes and headers are checked."""
    try:
        state = json.loads((folder / STATE_FILE).read_bytes())
        version = state.get("format_version")
    except (OSError, ValueError, AttributeError, RecursionError) as error:
        raise ValueError(f"{folder / STATE_FILE} cannot be read: {error}. {_WAY_OUT}") from None
    if version not in (1, FORMAT_VERSION):
        raise ValueError(
            f"{folder} has checkpoint format {version}, and this version of liger_models reads 1 and "
            f"{FORMAT_VERSION}. Resume it with the program that wrote it."
        )
    if not isinstance(state.get("files"), dict):
        raise _invalid(folder, "files")
    for name, size in state["files"].items():
        if not (folder / name).is_file() or (folder / name).stat().st_size != size:
            raise ValueError(f"{folder / name} is missing or cut off. {_WAY_OUT}")
    try:
        names = {key for name in state["files"] for key in open_files([folder / name])}
    except OSError as error:
        raise ValueError(f"{error} Or resume from an earlier checkpoint.") from None
    for path in _shard_folder(folder).glob("*.safetensors"):
        if path.relative_to(folder).as_posix() not in state["files"] and _interferes(path, names):
            raise ValueError(f"{path} is not part of the checkpoint, and would be read with it. Move it elsewhere.")
    return state


def read_resumable(folder: Path) -> dict[str, Any]:
    """As `read_state`, but also raises unless it has all that a run needs to go on."""
    state = read_state(folder)
    if state.get("only_model"):
        whole = [path for path in checkpoints(folder.parent).values() if not has_only_model(path)]
        raise ValueError(
            f"{folder} was saved with --save-only-model, so it has no optimizer's state to resume. "
            f"Start a new run from its weights with --model {folder}{f', or resume {whole[-1]}' if whole else ''}."
        )
    for key, kind in _RUN_KEYS.items():
        if not isinstance(state.get(key), kind):
            raise _invalid(folder, key)
    return state


def _invalid(folder: Path, key: str) -> ValueError:
    return ValueError(f"{folder / STATE_FILE} has no valid `{key}`. {_WAY_OUT}")


def _interferes(path: Path, names: set[str]) -> bool:
    """torch reads every safetensors file in the folder, and lets any one's tensors replace another's."""
    try:
        return not names.isdisjoint(open_files([path]))
    except OSError:
        return True


def load(folder: Path, step: int, optimizer: AdamW, ranks: Ranks) -> None:
    """Reads this rank's part of the trainable weights and of the optimizer's state, in place."""
    import torch.distributed.checkpoint as dcp

    tensors, shards = _weights(optimizer) | _moments(optimizer), _shard_folder(folder)
    if shards != folder and (folder / "config.json").exists():
        tensors = _moments(optimizer)
        ranks.on_each(lambda: _overwrite_weights(optimizer, Checkpoint(Source(folder)).tensors, folder))
    _run(dcp.load, tensors, ranks, storage_reader=dcp.HuggingFaceStorageReader(str(shards)))
    for group in optimizer.param_groups:
        group["step"] = step


def load_weights(folder: Path, step: int, optimizer: AdamW, ranks: Ranks, model: Model) -> None:
    """As `load`, for a run that trains no further, so that the checkpoint may have only the model."""
    if not has_only_model(folder):
        load(folder, step, optimizer, ranks)
    elif adapter := read_adapter(Source(folder)):
        trained, _ = lora_files.read(model, adapter)
        _overwrite_weights(optimizer, trained, folder)
    else:
        _overwrite_weights(optimizer, Checkpoint(Source(folder)).tensors, folder)
    ranks.wait()


def _overwrite_weights(optimizer: AdamW, stored: Mapping[str, Stored], folder: Path) -> None:
    weights = _weights(optimizer)
    found = {key: stored[name] for key in weights if (name := key.removeprefix("weight.")) in stored}
    filling.check_fit(weights, found, folder)
    filling.overwrite(weights, found)


def copy(folder: Path, run: Path) -> None:
    """Gives another run the checkpoint."""
    shutil.rmtree(run / PARTIAL, ignore_errors=True)
    link(folder, run / PARTIAL)
    (run / PARTIAL).rename(run / folder.name)


def link(source: Path | str, target: Path | str) -> None:
    """Copies a file or a folder. A run never rewrites a file in place, so hard links do where they are possible."""
    if Path(source).is_dir():
        shutil.copytree(source, target, copy_function=link)
        return
    try:
        os.link(source, target)
    except OSError:
        shutil.copy2(source, target)


def delete(folder: Path) -> None:
    """Renames before deleting, so that being killed halfway leaves no half of a checkpoint under its name."""
    partial = folder.with_name(PARTIAL)
    shutil.rmtree(partial, ignore_errors=True)
    shutil.rmtree(folder.rename(partial))


def _shard_folder(folder: Path) -> Path:
    return folder / OPTIMIZER_FOLDER if (folder / OPTIMIZER_FOLDER).is_dir() else folder


def _shards(optimizer: AdamW, model: Model) -> dict[str, Tensor]:
    """What each rank writes its part of. An adapter is small, so it is here too, in its names and shapes in memory."""
    return _moments(optimizer) | (_weights(optimizer) if model.lora else {})


def _trained(optimizer: AdamW) -> Iterator[tuple[str, Tensor]]:
    """A tied weight appears once, and frozen weights not at all."""
    for group in optimizer.param_groups:
        yield from zip(group["param_names"], group["params"], strict=True)


def _weights(optimizer: AdamW) -> dict[str, Tensor]:
    return {f"weight.{name}": param.detach() for name, param in _trained(optimizer)}


def _moments(optimizer: AdamW) -> dict[str, Tensor]:
    """The optimizer's state, with any master weights."""
    states = ((name, optimizer.state[param]) for name, param in _trained(optimizer))
    return {f"{kind}.{name}": tensor for name, state in states for kind, tensor in state.items()}


def _file_numbers(tensors: dict[str, Tensor], ranks: Ranks) -> dict[str, int]:
    numbers, total = {}, 0
    for name, tensor in tensors.items():
        numbers[name] = 1 + total // (FILE_BYTES * ranks.world_size)
        total += tensor.nbytes
    return numbers


def _run(operation: Callable[..., Any], tensors: dict[str, Tensor], ranks: Ranks, **storage: Any) -> None:
    from torch.distributed.checkpoint import CheckpointException

    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")
            operation(tensors, process_group=ranks.hosts, no_dist=not ranks.joined, **storage)
    except CheckpointException as bundle:  # it wraps each failing rank's error, and is not an Exception
        error, _ = next(iter(bundle.failures.values()))
        raise error from None
