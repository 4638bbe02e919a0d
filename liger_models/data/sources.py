"""Turns any source (a file, a pattern, a folder, a Hub data set, rows in memory) into a stream of rows."""

import glob
import io
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from liger_models.data.arrow_rows import Restorer
from liger_models.data.data_sets import import_extra, load, origins_of, shard_rows
from liger_models.data.files import JSON_SUFFIXES, read_file, refuse_lfs_pointer
from liger_models.data.folders import ROWS_FILE, TEXT_FILE, files_of_pattern, files_of_split
from liger_models.data.formats import refuse_unwanted
from liger_models.data.messages import column_name, plain_keys
from liger_models.data.mixture import Member, Mixture
from liger_models.data.prompting import with_prompt_column, with_system_prompt
from liger_models.data.report import Report, blame


@dataclass(frozen=True)
class Selection:
    """A source, narrowed to one configuration of a data set, or to one column that is read as plain text."""

    source: str | os.PathLike[str] | Iterable[Any] | Mixture
    config: str | None = None
    text_field: str | None = None
    prompt_columns: Sequence[str] = ()  # the first that a row has is the user's message
    system_prompt: str | None = None
    streaming: bool = False  # `datasets` downloads and converts nothing ahead


DataSource = str | os.PathLike[str] | Iterable[Any] | Selection

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?(:[\w.-]+)?")


class Row(NamedTuple):
    value: Any
    where: str  # for messages: "chats.jsonl, line 7"
    folder: Path  # where its relative image paths start


class Part(NamedTuple):
    """A file, a shard or rows in memory, found but not yet read."""

    rows: Callable[[Report, int], Iterator[Row]]  # after that many are skipped
    origins: Iterable[Any]  # see `cache.key`
    size: int | None = None  # in rows, if that is known without reading them


def name_of(source: DataSource) -> str:
    inner = source.source if isinstance(source, Selection) else source
    return os.fspath(inner) if isinstance(inner, str | os.PathLike) else "The data"


def read_rows(
    source: DataSource, split: str, report: Report, for_rewards: bool = False, parts: list[list[Part]] | None = None
) -> Iterator[Row]:
    """Rows `for_rewards` are prompts, whose other columns go to reward functions. `parts` are from `find_parts`."""
    chosen = source if isinstance(source, Selection) else Selection(source)
    found = parts or find_parts(chosen, split, report)
    if isinstance(mixture := chosen.source, Mixture):
        sizes = [own[0].size if len(own) == 1 else None for own in found]
        rows = mixture.rows(split, lambda n, noted: _member_rows(mixture.members[n], found[n], noted), sizes, report)
    else:
        rows = (row for part in found[0] for row in part.rows(report, 0))
    yield from (selected(chosen, row, for_rewards) for row in rows)


def find_parts(chosen: Selection, split: str, report: Report) -> list[list[Part]]:
    """For each member of a mixture, or for the one data set."""
    columns = [chosen.text_field] if chosen.text_field else chosen.prompt_columns
    finder = _Finder(list(map(column_name, columns)), report, chosen.streaming)
    if isinstance(chosen.source, Mixture):
        return list(map(finder.member, chosen.source.members))
    return [finder.parts(chosen.source, split, chosen.config)]


def origins(chosen: Selection, split: str, parts: list[list[Part]], report: Report) -> list[Any]:
    """All that settles the rows, for `cache.key`. `report` has what was noted in finding the `parts`."""
    mixture = chosen.source if isinstance(chosen.source, Mixture) else None
    mixing = mixture and replace(mixture, members=[replace(member, source="") for member in mixture.members])
    choices = [replace(chosen, source=""), mixing, split, report.skipped_files, list(map(len, parts))]
    return [repr(choices), *(origin for part in chain(*parts) for origin in part.origins)]


def selected(chosen: Selection, row: Row, for_rewards: bool) -> Row:
    value = row.value
    with blame(row.where):
        value = with_prompt_column(value, chosen.prompt_columns, for_rewards) if chosen.prompt_columns else value
        value = _as_text_row(value, column_name(chosen.text_field)) if chosen.text_field else value
        value = with_system_prompt(value, chosen.system_prompt, for_rewards) if chosen.system_prompt else value
    return row._replace(value=value)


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


def _member_rows(member: Member, parts: list[Part], report: Report) -> Iterator[Row]:
    seen: dict[str, None] = {}
    for row in (row for part in parts for row in part.rows(report, 0)):
        if member.columns and isinstance(row.value, Mapping):
            seen |= dict.fromkeys(map(column_name, row.value))
        yield kept_columns(member, row)
    if missing := [name for name in map(column_name, member.columns) if name not in seen]:
        raise ValueError(f"`columns` names {missing}, but the columns of {member.name} are {list(seen)}.")


def kept_columns(member: Member, row: Row) -> Row:
    if not ((kept := list(map(column_name, member.columns))) and isinstance(row.value, Mapping)):
        return row
    return row._replace(value={key: cell for key, cell in row.value.items() if column_name(key) in kept})


def _as_text_row(value: Any, column: str) -> Any:
    columns = plain_keys(value) if isinstance(value, Mapping) else {}
    if column in columns:
        refuse_unwanted(columns)
        return {"text": columns[column]}
    if column != "text":  # TRL's default, which many configs spell out beside chats
        raise ValueError(f"--dataset-text-field is {column}, but the row has values only for {list(columns)}.")
    return value


@dataclass
class _Finder:
    columns: list[str]  # a row of a file may have one of these in place of a known shape
    report: Report
    streaming: bool = False

    def member(self, member: Member) -> list[Part]:
        finder, source = replace(self, columns=[*self.columns, *map(column_name, member.columns)]), member.source
        if not member.files:
            is_local = not isinstance(source, str) or Path(source).is_absolute()
            config = None if member.config == "default" and is_local else member.config  # a recipe's name for the only
            return finder.parts(source, member.split, config)
        if source in ("json", "csv", "parquet") and member.split.isidentifier() and "://" not in str(member.data_files):
            return [part for file in member.data_files for part in finder.parts(Path(file), "train", None)]
        is_folder = Path(source).is_dir()
        name = f"{source}:{member.config}" if member.config and not is_folder else source
        return self._data_set(name, member.split, member.config if is_folder else None, **member.files)

    def parts(self, source: Any, split: str, config: str | None) -> list[Part]:
        if isinstance(source, Mapping):
            raise ValueError(f"Expected a path or a list of rows, but got a mapping of {list(source)}. Pass one split.")
        if not isinstance(source, str | os.PathLike):
            return self._iterable(source, split, config)
        name, path = os.fspath(source), Path(source).expanduser()
        if path.is_dir():
            files = [] if config else files_of_split(path, split, self.report)
            return [self._file(file, path) for file in files] or self._data_set(str(path), split, config)
        if path.exists() and not path.is_file():
            raise ValueError(f"{path} is a pipe or a device, and data is read more than once. Save it to a file.")
        if files := [path] if path.exists() else files_of_pattern(str(path)):
            _require_whole(source, split, config)
            return [self._file(file, file.parent) for file in files]
        if not _is_hub_id(source):
            raise FileNotFoundError(f"There is no file or folder {path.absolute()}.")
        if config and ":" in name:
            raise ValueError(f"{name} names a configuration already. Leave out --dataset-config.")
        return self._data_set(f"{name}:{config}" if config else name, split)

    def _file(self, path: Path, folder: Path) -> Part:
        def rows(report: Report, skip: int) -> Iterator[Row]:
            if path.suffix.lower() == ".parquet":
                return _read_parquet(path, folder, report, skip)
            lines = islice(read_file(path, report, self.columns), skip, None)
            return (Row(value, f"{path}, line {line}", folder) for line, value in lines)

        return Part(rows, [path, str(folder.resolve())])

    def _iterable(self, source: Any, split: str, config: str | None) -> list[Part]:
        """Rows, or paths: the first items tell which."""
        if isinstance(source, io.IOBase) and (opened := str(getattr(source, "name", ""))).endswith(JSON_SUFFIXES):
            raise ValueError(f"Each line of an open file is a row of plain text. Pass the path {opened} itself.")
        records = source.to_dict("records") if hasattr(source, "iterrows") else None  # pandas iterates over its columns
        schema = getattr(getattr(source, "features", None), "arrow_schema", None)

        def items() -> Iterator[Any]:
            if hasattr(source, "__len__") and not isinstance(source, Iterable):  # torch's need raise no IndexError
                yield from map(source.__getitem__, range(len(source)))
            else:
                yield from (item for item in (source if records is None else records))  # which is left open

        first = list(islice(rest := items(), 16))
        if first and _are_paths(first):
            paths = sorted([*first, *rest]) if isinstance(source, Set) else [*first, *rest]
            return [part for item in paths for part in self.parts(Path(item), split, config)]
        _require_whole(source, split, config)
        begun = [chain(first, rest)]

        def rows(report: Report, skip: int) -> Iterator[Row]:
            values = islice(enumerate(begun.pop() if begun else items(), 1), skip, None)
            restorer = Restorer(report, schema, records or ())
            return _restored((Row(value, f"row {n}", Path()) for n, value in values), restorer)

        return [Part(rows, origins_of(source))]

    def _data_set(self, name: str, split: str, config: str | None = None, **chosen: Any) -> list[Part]:
        data = load(name, split, self.report, config, streaming=self.streaming, **chosen)
        by_shard = self.streaming and "[" not in split  # a slice's shards would each give their own first rows
        count = (getattr(data, "num_shards", 0) or len(data.cache_files) or 1) if by_shard else 1
        folder = Path(name) if Path(name).is_dir() else Path()

        def rows(index: int, report: Report, skip: int) -> Iterator[Row]:
            shard = f"{name}, shard {index + 1}" if count > 1 else name
            values = enumerate(shard_rows(data, count, index, skip, shard), skip + 1)
            restorer = Restorer(report, data.features.arrow_schema if data.features else ())
            return _restored((Row(value, f"{shard}, row {n}", folder) for n, value in values), restorer)

        known, size = origins_of(data), None if self.streaming else len(data)
        return [Part(partial(rows, index), known, size) for index in range(count)]


def _require_whole(source: Any, split: str, config: str | None) -> None:
    if config or split not in ("train", "test"):
        part = f"configuration {config!r}" if config else f"split {split!r}"
        raise ValueError(f"{name_of(source)} has no {part}: only a folder or a Hub data set does. Leave it out.")


def _are_paths(items: list[Any]) -> bool:
    """All are folders, or one names a data file and none is prose. A misspelt path must not be trained as text."""
    if not all(isinstance(item, str) and "://" not in item and "\n" not in item for item in items):
        return any(isinstance(item, os.PathLike) for item in items)
    if any(ROWS_FILE.search(item) or TEXT_FILE.search(item) for item in items):
        return all(" " not in item or glob.glob(item) for item in items)  # noqa: PTH207
    return all(map(os.path.isdir, items))


def _restored(rows: Iterable[Row], restorer: Restorer) -> Iterator[Row]:
    for row in rows:
        with blame(row.where):
            value = restorer(row.value, row.where)
        yield row._replace(value=value)


def _read_parquet(path: Path, folder: Path, report: Report, skip: int) -> Iterator[Row]:
    refuse_lfs_pointer(path)
    parquet = import_extra("pyarrow.parquet", "parquet", f"Reading {path}")
    with blame(str(path)), parquet.ParquetFile(path) as file:
        restorer, done = Restorer(report, file.schema_arrow), 0
        for batch in file.iter_batches(batch_size=256):
            for number, value in enumerate(batch[max(skip - done, 0) :].to_pylist(), max(skip, done) + 1):
                yield Row(restorer(value, where := f"{path}, row {number}"), where, folder)
            done += len(batch)
