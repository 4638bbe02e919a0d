"""Loads a Hub data set or a folder through `datasets`, whole or as a stream."""

import importlib
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any

from liger_models.data.files import refuse_lfs_pointer
from liger_models.data.folders import SplitError, files_of_folder, has_configs, other_splits
from liger_models.data.report import Report
from liger_models.weights.hub import Source


def load(name: str, split: str, report: Report, config: str | None, *, streaming: bool, **chosen: Any) -> Any:
    """`name` is a folder, or `owner/name` or `owner/name:config` on the Hub. `chosen` names files in it."""
    folder = Path(name)
    purpose = f"Reading the folder {name}" if folder.is_dir() else f"{name} is not a file. Reading it from the Hub"
    datasets = import_extra("datasets", "datasets", purpose)
    files = files_of_folder(folder) if folder.is_dir() else []
    for path in files:
        refuse_lfs_pointer(path)
    if head := streaming and re.fullmatch(r"(.+)\[:(\d+)\]", split):
        split = head[1]
    if streaming and "[" in split:
        raise SplitError(f"A stream has no slice {split!r}. It can give its first rows, as in 'test[:1000]'.")
    try:
        if config and any((folder / file).exists() for file in ("dataset_dict.json", "state.json")):
            raise ValueError(f"save_to_disk keeps no configuration such as {config!r}")
        if (folder / "dataset_dict.json").exists():
            data = datasets.load_from_disk(name)
            if split not in data:
                raise ValueError(other_splits(split, list(data)))
            data = data[split]
        elif (folder / "state.json").exists():
            if split not in ("train", "test"):
                raise ValueError("it holds one split, which is read whole")
            data = datasets.load_from_disk(name)
        elif folder.is_dir():
            data = datasets.load_dataset(name, config, split=split, streaming=streaming, **chosen)
            listed = datasets.load_dataset_builder(name, config, **chosen).config.data_files or {}
            read = {Path(file).resolve() for file in chain.from_iterable(listed.values())}
            for path in files if listed and not has_configs(folder) else ():
                if path.resolve() not in read:  # `datasets` reads only the commonest kind of file
                    report.note("skipped_files", str(path))
        elif chosen and "/" not in name:  # a builder such as `text`, for which the Hub is not asked
            data = datasets.load_dataset(*name.split(":"), split=split, streaming=streaming, **chosen)
        else:
            with _without_retries(datasets, name.partition(":")[0]):
                data = datasets.load_dataset(*name.split(":"), split=split, streaming=streaming, **chosen)
        data = data.take(int(head[2])) if head else data
    except Exception as error:  # datasets has no common base class for its complaints
        what = f"the folder {name}" if folder.is_dir() else f"{name}, which is not a file or folder, from the Hub"
        raise SplitError(f"Cannot load the split {split!r} of {what}: {error.__cause__ or error}") from error
    for column, feature in (data.features or {}).items():  # leave images encoded until they are used
        if isinstance(feature, datasets.Image):
            data = data.cast_column(column, datasets.Image(decode=False))
        elif isinstance(getattr(feature, "feature", None), datasets.Image):
            data = data.cast_column(column, datasets.List(datasets.Image(decode=False)))
    return data


def shard_rows(data: Any, count: int, index: int, skip: int, name: str) -> Iterator[Any]:
    """The rows of one of `count` shards, after `skip` of them."""
    shard = data.shard(count, index) if count > 1 else data
    try:
        if not (hasattr(shard, "__len__") and skip >= len(shard)):
            yield from map(_with_contents, shard.skip(skip) if skip else shard)
    except Exception as error:  # a stream meets its network and its files only now
        raise ValueError(f"Cannot read {name}: {error}") from error


def _with_contents(row: dict[str, Any]) -> dict[str, Any]:
    """`datasets` leaves an image on the Hub or in an archive as a path that only it can open. No other URL is read."""
    for cell in row.values():
        for image in cell if isinstance(cell, list) and cell and isinstance(cell[0], dict) else [cell]:
            if isinstance(image, dict) and image.keys() == {"path", "bytes"} and not image["bytes"]:
                protocols = set(re.findall(r"(\w+)://", image["path"] or ""))
                if protocols and protocols <= {"hf", "zip"}:
                    with importlib.import_module("datasets.utils.file_utils").xopen(image["path"], "rb") as file:
                        image["bytes"] = file.read()
    return row


def origins_of(data: Any) -> list[Any]:
    """For `cache.key`. Only a table on disk is kept: other rows may change unseen, or not be meant for a disk."""
    if not getattr(data, "cache_files", None) or not isinstance(getattr(data, "format", None), dict):
        return [None]
    files = [Path(file["filename"]) for file in data.cache_files]
    return [None] if data.format["type"] else [data._fingerprint, data.format["columns"], *files]


@contextmanager
def _without_retries(datasets: Any, repository: str) -> Iterator[None]:
    """If the Hub gives no answer, twice, `datasets` goes straight to its cache. A busy Hub is left to its retries."""
    before = datasets.config.HF_HUB_OFFLINE
    offline = not before and _silence(repository) and _silence(repository, wait=1)
    datasets.config.HF_HUB_OFFLINE = before or bool(offline)
    try:
        yield
    except ConnectionError:
        if offline:
            raise ConnectionError(f"it is not in the cache, and {offline}.") from None
        raise
    finally:
        datasets.config.HF_HUB_OFFLINE = before


def _silence(repository: str, wait: float = 0) -> str | None:
    time.sleep(wait)
    return Source(repository).offline


def import_extra(module: str, extra: str, purpose: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ValueError(f'{purpose} needs an extra: run `pip install ".[{extra}]"` in the checkout.') from error
