"""Writes a checkpoint's tensors, from one process or from several ranks."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from safetensors.torch import save_file
from torch import Tensor

from liger_models.weights.atomic import staged
from liger_models.weights.filling import is_sharded
from liger_models.weights.reading import INDEX_FILE, SINGLE_FILE

Tensors = Iterable[tuple[str, Tensor]]

# What an earlier save may have left that would be read instead of, or on top of, the new one.
WEIGHT_FILES = re.compile(r"model(.*-\d+-of-\d+)?\.safetensors|adapter_(config|base)\.json|adapter_model\.safetensors")
_UNITS = {"": 1, "K": 10**3, "M": 10**6, "G": 10**9, "T": 10**12, "KI": 2**10, "MI": 2**20, "GI": 2**30, "TI": 2**40}


def save(
    folder: Path,
    state: Mapping[str, Tensor],
    write: Callable[[Path, Tensors], None],
    hosts: "dist.ProcessGroup | None" = None,
) -> None:
    """Has `write(staging, tensors)` make a checkpoint from `state`, and replaces the one in `folder` with it.

    Only rank 0 writes. If `state` holds DTensors, or with `hosts`, every rank must call this: each tensor is gathered
    when `write` asks for it, and all ranks return, or raise, together. They wait for the disk in `hosts`, a gloo group.
    """

    def whole(tensor: Tensor) -> Tensor:
        if hosts and is_sharded(tensor):  # NCCL's watchdog counts from when a collective is queued
            dist.all_reduce(torch.zeros(()), group=hosts)
        return gathered(tensor)

    tensors: Iterator[tuple[str, Tensor]] = ((name, whole(tensor)) for name, tensor in state.items())
    failure: Exception | None = None
    if is_writer():
        try:
            _replace_checkpoint(folder, lambda staging: write(staging, tensors))
        except Exception as error:  # raised below, once no other rank can be left waiting
            failure = error
    if (sharded := [tensor for tensor in state.values() if is_sharded(tensor)]) or hosts:
        for _ in tensors:  # the gathers that this rank has not yet joined
            pass
        reason = [failure and str(failure)]
        dist.broadcast_object_list(reason, 0, hosts, None if hosts else sharded[0].device)
        if reason[0] is not None and not failure:
            raise OSError(f"Rank 0 could not save to {folder}: {reason[0]}")
    if failure:
        raise failure


def is_writer() -> bool:
    return not (dist.is_available() and dist.is_initialized()) or dist.get_rank() == 0


def write_shards(folder: Path, tensors: Tensors, max_shard_size: int) -> None:
    """Writes model.safetensors, or numbered shards and their index, with one shard in host memory at a time."""
    shards: list[list[str]] = []
    shard: dict[str, Tensor] = {}
    size = total_size = 0

    def flush() -> None:
        write_tensors(folder / str(len(shards)), shard)
        shards.append(list(shard))
        shard.clear()

    for key, tensor in tensors:
        if shard and size + tensor.nbytes > max_shard_size:
            flush()
            size = 0
        shard[key] = tensor.to("cpu", memory_format=torch.contiguous_format, copy=True)
        size += tensor.nbytes
        total_size += tensor.nbytes
    flush()

    if len(shards) == 1:
        (folder / "0").rename(folder / SINGLE_FILE)
        return
    weight_map = {}
    for index, keys in enumerate(shards):
        name = f"model-{index + 1:05d}-of-{len(shards):05d}.safetensors"
        (folder / str(index)).rename(folder / name)
        weight_map.update(dict.fromkeys(keys, name))
    write_json(folder / INDEX_FILE, {"metadata": {"total_size": total_size}, "weight_map": weight_map})


def write_tensors(path: Path, tensors: dict[str, Tensor]) -> None:
    path.touch()
    mode = path.stat().st_mode
    save_file(tensors, path, metadata={"format": "pt"})
    # safetensors leaves its files readable by their owner alone, whatever the umask. Mounts with one mode refuse chmod.
    if path.stat().st_mode != mode:
        path.chmod(mode)


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    path.write_text(to_json(content), encoding="utf-8")


def to_json(content: Mapping[str, Any]) -> str:
    return json.dumps(content, indent=2, sort_keys=True) + "\n"


def parse_size(size: int | str) -> int:
    """A number of bytes, from that number or from text such as "5GB" or "500MiB"."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?((?:[KMGT]I?)?)B?", str(size).upper())
    if not match or not float(match[1]):
        raise ValueError(f'max_shard_size must be a positive number of bytes, or text such as "5GB", not {size!r}.')
    return int(float(match[1]) * _UNITS[match[2]])


def gathered(tensor: Any) -> Tensor:
    return tensor.detach().full_tensor() if is_sharded(tensor) else tensor.detach()


def _replace_checkpoint(folder: Path, write: Callable[[Path], None]) -> None:
    with staged(folder, ".partial-save", index=INDEX_FILE) as staging:
        write(staging)
        written = {path.name for path in staging.iterdir()}
    for path in list(folder.iterdir()):
        if WEIGHT_FILES.fullmatch(path.name) and path.name not in written:
            path.unlink()
