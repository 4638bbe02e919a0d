"""Turns any source (a file, a pattern, a folder, a Hub data set, rows in memory) into a stream of rows."""

import glob
import importlib
import io
import os
import re
import time
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from liger_models.data.arrow_rows import Restorer
from liger_models.data.files import JSON_SUFFIXES, is_lfs_pointer, read_file
from liger_models.data.folders import files_of_pattern, files_of_split, note_unread, other_splits
from liger_models.data.formats import refuse_unwanted
from liger_models.data.messages import column_name, plain_keys
from liger_models.data.report import Report, blame
from liger_models.weights.hub import Source


@dataclass(frozen=True)
class Selection:
    """A source, narrowed to one configuration of a data set, or to one column that is read as plain text."""

    source: str | os.PathLike[str] | Iterable[Any]
    config: str | None = None
    text_field: str | None = None


DataSource = str | os.PathLike[str] | Iterable[Any] | Selection

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?(:[\w.-]+)?")
_DATA_FILE = re.compile(r"\.(txt|md|jsonl?|ndjson|csv|tsv|parquet|gz|bz2|xz)$", re.IGNORECASE)
_ROWS_FILE = re.compile(r"\.(jsonl?|ndjson|csv|tsv|parquet)(\.(gz|bz2|xz))?$", re.IGNORECASE)


class Row(NamedTuple):
    value: Any
    where: str  # for messages: "chats.jsonl, line 7"
    folder: Path  # where its relative image paths start


def name_of(source: DataSource) -> str:
    source = source.source if isinstance(source, Selection) else source
    return os.fspath(source) if isinstance(source, str | os.PathLike) else "The data"


def read_rows(source: DataSource, split: str, report: Report) -> Iterator[Row]:
    chosen = source if isinstance(source, Selection) else Selection(source)
    column = chosen.text_field and column_name(chosen.text_field)
    for row in _read(chosen.source, split, chosen.config, column, report):
        yield _as_text_row(row, column) if column else row


def _as_text_row(row: Row, column: str) -> Row:
    with blame(row.where):
        columns = plain_keys(row.value) if isinstance(row.value, Mapping) else {}
        if column in columns:
            refuse_unwanted(columns)
            return row._replace(value={"text": columns[column]})
        if column != "text":  # TRL's default, which many configs spell out beside chats
            raise ValueError(f"--dataset-text-field is {column}, but the row has values only for {list(columns)}.")
    return row


def _read(source: Any, split: str, config: str | None, column: str | None, report: Report) -> Iterator[Row]:
    def require_whole() -> None:
        if config or split not in ("train", "test"):
            part = f"configuration {config!r}" if config else f"split {split!r}"
            raise ValueError(f"{name_of(source)} has no {part}: only a folder or a Hub data set does. Leave it out.")

    if isinstance(source, Mapping):
        raise ValueError(f"Expected a path or a list of rows, but got a mapping of {list(source)}. Pass one split.")
    if not isinstance(source, str | os.PathLike):
        restorer = Restorer(report, getattr(getattr(source, "features", None), "arrow_schema", None))
        if hasattr(source, "iterrows"):  # a pandas table, which would give the names of its columns
            source = source.to_dict("records")
            restorer = Restorer(report, records=source)
        elif isinstance(source, io.IOBase) and (opened := str(getattr(source, "name", ""))).endswith(JSON_SUFFIXES):
            raise ValueError(f"Each line of an open file is a row of plain text. Pass the path {opened} itself.")
        elif isinstance(source, Iterator):
            rest = (row for row in source)  # its own `__iter__` may start it again
            first = list(islice(rest, 1))
            source = [*first, *rest] if _are_paths(first) else chain(first, rest)
        if isinstance(source, list | tuple | set | frozenset) and _are_paths(source):
            for item in source if isinstance(source, list | tuple) else sorted(source, key=str):
                yield from _read(Path(item), split, config, column, report)
            return
        require_whole()
        yield from _restored((Row(value, f"row {n}", Path()) for n, value in enumerate(source, 1)), restorer)
        return
    name = os.fspath(source)
    path = Path(name).expanduser()
    if path.is_dir():
        if files := [] if config else files_of_split(path, split, report):
            yield from (row._replace(folder=path) for file in files for row in _read_path(file, report, column))
        else:
            yield from _read_data_set(str(path), split, report, config)
    elif path.is_file():
        require_whole()
        yield from _read_path(path, report, column)
    elif path.exists():
        raise ValueError(f"{path} is a pipe or a device, and data is read more than once. Save it to a file.")
    elif matches := files_of_pattern(str(path), report):
        require_whole()
        for match in matches:
            yield from _read_path(match, report, column)
    elif isinstance(source, str) and _HUB_ID.fullmatch(name) and not _DATA_FILE.search(name):
        if config and ":" in name:
            raise ValueError(f"{name} names a configuration already. Leave out --dataset-config.")
        yield from _read_data_set(f"{name}:{config}" if config else name, split, report)
    else:
        raise FileNotFoundError(f"There is no file or folder {path.absolute()}.")


def _are_paths(items: Collection[Any]) -> bool:
    """Tells paths and patterns from rows of text. One that is misspelt must not turn them all into text."""

    def is_data_file(item: Any) -> bool:
        if not isinstance(item, str):
            return isinstance(item, os.PathLike)
        if not _DATA_FILE.search(item) or "\0" in item:
            return False
        return os.path.isfile(item) or any(map(os.path.isfile, glob.iglob(item)))  # noqa: PTH113, PTH207  (never raise)

    def is_word(item: Any) -> bool:
        return isinstance(item, str) and len(item) < 256 and len(item.split()) == 1 and "://" not in item

    def is_folder(item: Any) -> bool:
        return isinstance(item, str) and os.path.isdir(item)  # noqa: PTH112

    if not items or not all(is_word(item) or is_data_file(item) or is_folder(item) for item in items):
        return False
    return any(map(is_data_file, items)) or all(map(_ROWS_FILE.search, items)) or all(map(is_folder, items))


def _read_path(path: Path, report: Report, column: str | None) -> Iterator[Row]:
    with path.open("rb") as file:
        is_parquet = file.read(5) == b"PAR1\x15" or path.suffix.lower() == ".parquet"
    if is_parquet and not is_lfs_pointer(path):
        yield from _read_parquet(path, report)
    else:
        yield from (Row(value, f"{path}, line {line}", path.parent) for line, value in read_file(path, report, column))


def _restored(rows: Iterable[Row], restorer: Restorer) -> Iterator[Row]:
    for row in rows:
        with blame(row.where):
            value = restorer(row.value, row.where)
        yield row._replace(value=value)


def _read_parquet(path: Path, report: Report) -> Iterator[Row]:
    parquet = _import_extra("pyarrow.parquet", "parquet", f"Reading {path}")

    def rows() -> Iterator[Row]:
        with blame(str(path)), parquet.ParquetFile(path) as file:
            values = (value for batch in file.iter_batches(batch_size=256) for value in batch.to_pylist())
            yield from (Row(value, f"{path}, row {number}", path.parent) for number, value in enumerate(values, 1))

    with blame(str(path)):
        schema = parquet.read_schema(path)
    return _restored(rows(), Restorer(report, schema))


def _read_data_set(name: str, split: str, report: Report, config: str | None = None) -> Iterator[Row]:
    """`name` is a folder, or `owner/name` or `owner/name:config` on the Hub."""
    folder = Path(name)
    purpose = f"Reading the folder {name}" if folder.is_dir() else f"{name} is not a file. Reading it from the Hub"
    datasets = _import_extra("datasets", "datasets", purpose)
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
            data = datasets.load_dataset(name, config, split=split)
            if listed := datasets.load_dataset_builder(name, config).config.data_files:
                note_unread(folder, chain.from_iterable(listed.values()), report)
        else:
            with _without_retries(datasets, name.partition(":")[0]):
                data = datasets.load_dataset(*name.split(":"), split=split)
    except Exception as error:  # datasets has no common base class for its complaints
        for path in folder.rglob("*") if folder.is_dir() else ():
            if path.suffix in (".parquet", ".arrow") and path.is_file() and is_lfs_pointer(path):
                raise ValueError(f"{path} is a Git LFS pointer, not the data. Run `git lfs pull`.") from error
        what = f"the folder {name}" if folder.is_dir() else f"{name}, which is not a file or folder, from the Hub"
        raise ValueError(f"Cannot load the split {split!r} of {what}: {error.__cause__ or error}") from error
    for column, feature in data.features.items():  # leave pictures encoded until they are used
        if isinstance(feature, datasets.Image):
            data = data.cast_column(column, datasets.Image(decode=False))
        elif isinstance(getattr(feature, "feature", None), datasets.Image):
            data = data.cast_column(column, datasets.List(datasets.Image(decode=False)))
    start = folder if folder.is_dir() else Path()
    rows = (Row(value, f"{name}, row {number}", start) for number, value in enumerate(data, 1))
    yield from _restored(rows, Restorer(report, data.features.arrow_schema))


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


def _import_extra(module: str, extra: str, purpose: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ValueError(f'{purpose} needs an extra: run `pip install ".[{extra}]"` in the checkout.') from error
