"""Turns any source (a file, a pattern, a folder, a Hub data set, rows in memory) into a stream of rows."""

import glob
import importlib
import io
import os
import re
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from liger_models.data.arrow_rows import Restorer
from liger_models.data.files import JSON_SUFFIXES, read_file, refuse_lfs_pointer
from liger_models.data.folders import (
    ROWS_FILE,
    TEXT_FILE,
    SplitError,
    files_of_folder,
    files_of_pattern,
    files_of_split,
    has_configs,
    other_splits,
)
from liger_models.data.formats import refuse_unwanted
from liger_models.data.messages import column_name, plain_keys
from liger_models.data.mixture import Member, Mixture
from liger_models.data.prompting import with_prompt_column, with_system_prompt
from liger_models.data.report import Report, blame
from liger_models.weights.hub import Source


@dataclass(frozen=True)
class Selection:
    """A source, narrowed to one configuration of a data set, or to one column that is read as plain text."""

    source: str | os.PathLike[str] | Iterable[Any] | Mixture
    config: str | None = None
    text_field: str | None = None
    prompt_columns: Sequence[str] = ()  # the first that a row has is the user's message
    system_prompt: str | None = None


DataSource = str | os.PathLike[str] | Iterable[Any] | Selection

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?(:[\w.-]+)?")


class Row(NamedTuple):
    value: Any
    where: str  # for messages: "chats.jsonl, line 7"
    folder: Path  # where its relative image paths start


def name_of(source: DataSource) -> str:
    inner = source.source if isinstance(source, Selection) else source
    return os.fspath(inner) if isinstance(inner, str | os.PathLike) else "The data"


def read_rows(source: DataSource, split: str, report: Report, for_rewards: bool = False) -> Iterator[Row]:
    """Rows `for_rewards` are prompts, whose other columns go to reward functions."""
    chosen = source if isinstance(source, Selection) else Selection(source)
    text = chosen.text_field and column_name(chosen.text_field)
    columns = [text] if text else list(map(column_name, chosen.prompt_columns))
    if isinstance(chosen.source, Mixture):
        rows = chosen.source.rows(split, lambda member, notes: _read_member(member, columns, notes), report)
    else:
        rows = _read(chosen.source, split, chosen.config, columns, report)
    for row in rows:
        value = row.value
        with blame(row.where):
            value = with_prompt_column(value, chosen.prompt_columns, for_rewards) if chosen.prompt_columns else value
            value = _as_text_row(value, text) if text else value
            value = with_system_prompt(value, chosen.system_prompt, for_rewards) if chosen.system_prompt else value
        yield row._replace(value=value)


def has_splits(source: Any) -> bool:
    """False for what is read whole under any split's name: files, rows, and one split that `datasets` saved."""
    if isinstance(source, Mixture):
        return bool(source.test_size)
    if not isinstance(source, str | os.PathLike):
        return False
    if (path := Path(source).expanduser()).exists():
        return path.is_dir() and not (path / "state.json").exists()
    return _is_hub_id(source)


def _is_hub_id(name: Any) -> bool:
    return (
        isinstance(name, str)
        and bool(_HUB_ID.fullmatch(name))
        and not (ROWS_FILE.search(name) or TEXT_FILE.search(name))
    )


def _read_member(member: Member, columns: list[str], report: Report) -> Iterator[Row]:
    kept = list(map(column_name, member.columns))
    source, columns = member.source, columns + kept
    if not member.files:
        is_local = not isinstance(source, str) or Path(source).is_absolute()
        config = None if member.config == "default" and is_local else member.config  # as a recipe names the only one
        rows = _read(source, member.split, config, columns, report)
    elif source in ("json", "csv", "parquet") and member.split.isidentifier() and "://" not in str(member.data_files):
        rows = (row for file in member.data_files for row in _read(Path(file), "train", None, columns, report))
    else:
        is_folder = Path(source).is_dir()
        name = f"{source}:{member.config}" if member.config and not is_folder else source
        rows = _read_data_set(name, member.split, report, member.config if is_folder else None, **member.files)
    seen: dict[str, None] = {}
    for row in rows:
        if kept and isinstance(row.value, Mapping):
            seen |= dict.fromkeys(map(column_name, row.value))
            row = row._replace(value={key: cell for key, cell in row.value.items() if column_name(key) in kept})
        yield row
    if missing := [name for name in kept if name not in seen]:
        raise ValueError(f"`columns` names {missing}, but the columns of {member.name} are {list(seen)}.")


def _as_text_row(value: Any, column: str) -> Any:
    columns = plain_keys(value) if isinstance(value, Mapping) else {}
    if column in columns:
        refuse_unwanted(columns)
        return {"text": columns[column]}
    if column != "text":  # TRL's default, which many configs spell out beside chats
        raise ValueError(f"--dataset-text-field is {column}, but the row has values only for {list(columns)}.")
    return value


def _read(source: Any, split: str, config: str | None, columns: Sequence[str], report: Report) -> Iterator[Row]:
    if isinstance(source, Mapping):
        raise ValueError(f"Expected a path or a list of rows, but got a mapping of {list(source)}. Pass one split.")
    if not isinstance(source, str | os.PathLike):
        yield from _read_iterable(source, split, config, columns, report)
        return
    name, path = os.fspath(source), Path(source).expanduser()
    if path.is_dir():
        if files := [] if config else files_of_split(path, split, report):
            yield from (row._replace(folder=path) for file in files for row in _read_path(file, report, columns))
        else:
            yield from _read_data_set(str(path), split, report, config)
    elif path.exists() and not path.is_file():
        raise ValueError(f"{path} is a pipe or a device, and data is read more than once. Save it to a file.")
    elif files := [path] if path.exists() else files_of_pattern(str(path)):
        _require_whole(source, split, config)
        yield from (row for file in files for row in _read_path(file, report, columns))
    elif _is_hub_id(source):
        if config and ":" in name:
            raise ValueError(f"{name} names a configuration already. Leave out --dataset-config.")
        yield from _read_data_set(f"{name}:{config}" if config else name, split, report)
    else:
        raise FileNotFoundError(f"There is no file or folder {path.absolute()}.")


def _require_whole(source: Any, split: str, config: str | None) -> None:
    if config or split not in ("train", "test"):
        part = f"configuration {config!r}" if config else f"split {split!r}"
        raise ValueError(f"{name_of(source)} has no {part}: only a folder or a Hub data set does. Leave it out.")


def _read_iterable(
    source: Any, split: str, config: str | None, columns: Sequence[str], report: Report
) -> Iterator[Row]:
    """Rows, or paths: the first items tell which."""
    if isinstance(source, io.IOBase) and (opened := str(getattr(source, "name", ""))).endswith(JSON_SUFFIXES):
        raise ValueError(f"Each line of an open file is a row of plain text. Pass the path {opened} itself.")
    records = source.to_dict("records") if hasattr(source, "iterrows") else None  # pandas iterates over column names
    restorer = Restorer(report, getattr(getattr(source, "features", None), "arrow_schema", None), records or ())
    if hasattr(source, "__len__") and not isinstance(source, Iterable):  # torch's data sets need raise no IndexError
        source = map(source.__getitem__, range(len(source)))
    rest = (item for item in (source if records is None else records))
    items = chain(first := list(islice(rest, 16)), rest)
    if first and _are_paths(first):
        for item in sorted(items) if isinstance(source, Set) else items:
            yield from _read(Path(item), split, config, columns, report)
    else:
        _require_whole(source, split, config)
        yield from _restored((Row(value, f"row {n}", Path()) for n, value in enumerate(items, 1)), restorer)


def _are_paths(items: list[Any]) -> bool:
    """All are folders, or one names a data file and none is prose. A misspelt path must not be trained as text."""
    if not all(isinstance(item, str) and "://" not in item and "\n" not in item for item in items):
        return any(isinstance(item, os.PathLike) for item in items)
    if any(ROWS_FILE.search(item) or TEXT_FILE.search(item) for item in items):
        return all(" " not in item or glob.glob(item) for item in items)  # noqa: PTH207
    return all(map(os.path.isdir, items))


def _read_path(path: Path, report: Report, columns: Sequence[str]) -> Iterator[Row]:
    if path.suffix.lower() == ".parquet":
        return _read_parquet(path, report)
    return (Row(value, f"{path}, line {line}", path.parent) for line, value in read_file(path, report, columns))


def _restored(rows: Iterable[Row], restorer: Restorer) -> Iterator[Row]:
    for row in rows:
        with blame(row.where):
            value = restorer(row.value, row.where)
        yield row._replace(value=value)


def _read_parquet(path: Path, report: Report) -> Iterator[Row]:
    refuse_lfs_pointer(path)
    parquet = _import_extra("pyarrow.parquet", "parquet", f"Reading {path}")
    with blame(str(path)), parquet.ParquetFile(path) as file:
        restorer = Restorer(report, file.schema_arrow)
        values = (value for batch in file.iter_batches(batch_size=256) for value in batch.to_pylist())
        for number, value in enumerate(values, 1):
            yield Row(restorer(value, where := f"{path}, row {number}"), where, path.parent)


def _read_data_set(name: str, split: str, report: Report, config: str | None = None, **chosen: Any) -> Iterator[Row]:
    """`name` is a folder, or `owner/name` or `owner/name:config` on the Hub. `chosen` names files in it."""
    folder = Path(name)
    purpose = f"Reading the folder {name}" if folder.is_dir() else f"{name} is not a file. Reading it from the Hub"
    datasets = _import_extra("datasets", "datasets", purpose)
    files = files_of_folder(folder) if folder.is_dir() else []
    for path in files:
        refuse_lfs_pointer(path)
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
            data = datasets.load_dataset(name, config, split=split, **chosen)
            listed = datasets.load_dataset_builder(name, config, **chosen).config.data_files or {}
            read = {Path(file).resolve() for file in chain.from_iterable(listed.values())}
            for path in files if listed and not has_configs(folder) else ():
                if path.resolve() not in read:  # `datasets` reads only the commonest kind of file
                    report.note("skipped_files", str(path))
        elif chosen and "/" not in name:  # a builder such as `text`, for which the Hub is not asked
            data = datasets.load_dataset(*name.split(":"), split=split, **chosen)
        else:
            with _without_retries(datasets, name.partition(":")[0]):
                data = datasets.load_dataset(*name.split(":"), split=split, **chosen)
    except Exception as error:  # datasets has no common base class for its complaints
        what = f"the folder {name}" if folder.is_dir() else f"{name}, which is not a file or folder, from the Hub"
        raise SplitError(f"Cannot load the split {split!r} of {what}: {error.__cause__ or error}") from error
    for column, feature in data.features.items():  # leave images encoded until they are used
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
