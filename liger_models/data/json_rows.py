"""Finds the rows in JSON, however it is laid out, and without holding the file in memory."""

import io
import json
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, TextIO

from liger_models.data.messages import column_name, is_message, is_parts, is_spoken, parse_float, plain_keys
from liger_models.data.report import Report, blame
from liger_models.data.unused import unused_columns

_SEPARATORS = re.compile(r"[\s,\ufeff]*")  # files joined with `cat` have byte-order marks inside
_ENCODED = re.compile(r'[\s\["]*\{')
_TURN_KEYS = {"role", "from", "text", "name", "weight"}
_LISTS_OF_ROWS = ("data", "rows", "examples", "records")

Rows = Iterator[tuple[int | str, Any]]  # (line, row); where rows share a line, as in "1, item 7"


class JsonReader:
    """Streams JSON values, whether they stand one on a line, spread over lines, or in an array."""

    def __init__(self, file: TextIO, path: Path, is_row: Callable[[Any], bool], block: int, report: Report) -> None:
        self.file, self.path, self.is_row, self.block, self.report = file, path, is_row, block, report
        self.buffer, self.position, self.line = "", 0, 1
        self.decoder = json.JSONDecoder(object_pairs_hook=_without_duplicates, parse_float=parse_float)

    def rows(self) -> Rows:
        is_first = True
        while character := self._peek():
            if character == "[":
                yield from self._array()
            else:
                line, value = self._value()
                is_whole_file = is_first and isinstance(value, dict) and not self._peek()
                with blame(where := f"{self.path}, line {line}"):
                    rows = self._unwrap(value, is_whole_file, where) if isinstance(value, dict) else None
                yield from self._decoded(line, value) if rows is None else _numbered(line, rows)
            is_first = False

    def _decoded(self, line: int | str, value: Any) -> Iterable[tuple[int | str, Any]]:
        """The value, or the rows in it if it is a string of JSON that was encoded twice."""
        if isinstance(value, str) and _ENCODED.match(value):
            with suppress(ValueError):
                inner = JsonReader(io.StringIO(value), self.path, self.is_row, self.block, self.report)
                rows = [row for _, row in inner.rows()]
                if any(self.is_row(row) or (isinstance(row, list) and any(map(is_spoken, row))) for row in rows):
                    return _numbered(line, rows) if len(rows) > 1 else [(line, rows[0])]
        return [(line, value)]

    def _unwrap(self, value: dict[str, Any], is_whole_file: bool, where: str) -> Iterable[Any] | None:
        """The rows inside an object: `{"data": [row, row]}`, or a table as pandas and `Dataset.to_dict` write it."""
        if (is_row := self.is_row(value)) and not is_whole_file:
            return None
        lists = [key for key, item in value.items() if isinstance(item, list) and item and self.is_row(item[0])]
        if is_row:
            if (rows := _rows_of_columns(value)) is not None or self._is_more_than_text(value):
                return rows
            # `text` may be a title. But a row's annotations have a `text` too, and are no rows.
            lists = [key for key in lists if key in _LISTS_OF_ROWS or self._is_more_than_text(value[key][0])]
        if len(lists) == 1:
            for finding, column in unused_columns(plain_keys(value), [], [column_name(lists[0]), "schema"]):
                self.report.note(finding, where, column)
            for key, item in value.items():
                if key != lists[0] and isinstance(item, list) and any(map(self.is_row, item)):
                    self.report.note("unused_columns", where, column_name(key))
            return value[lists[0]]
        if is_row:
            return None
        names, data = value.get("columns"), value.get("data")
        if isinstance(names, list) and isinstance(data, list):
            is_table = all(isinstance(cells, list) and len(cells) == len(names) for cells in data)
            return (dict(zip(map(str, names), cells, strict=True)) for cells in data) if is_table else None
        return value.values() if is_whole_file and value and all(map(self.is_row, value.values())) else None

    def _is_more_than_text(self, row: dict[str, Any]) -> bool:
        return self.is_row({key: item for key, item in row.items() if column_name(key) != "text"})

    def _array(self) -> Rows:
        """An array holds rows, or the messages of one conversation."""
        start = self.line
        self.position += 1
        held: list[tuple[int | str, Any]] = []  # messages, or what may be: `{"from": "human", "text": "Hi"}` is both
        is_chat = has_rows = False
        for number, character in enumerate(iter(self._peek, "]"), 1):
            if not character:
                raise ValueError(f"{self.path}, line {start}: the file ends before this array does. Is it cut off?")
            line, value = self._value()
            held.append((f"{line}, item {number}" if line == start else line, value))
            is_chat = is_chat or (is_message(value) and not self.is_row(value))
            if not is_chat and (has_rows := has_rows or not _is_bare_turn(value)):
                yield from (row for item in held for row in self._decoded(*item))
                held = []
        self.position += 1
        messages = [value for _, value in held]
        if is_chat or len({_speaker(message) for message in messages}) > 1:
            yield start, messages
        else:
            yield from held

    def _peek(self) -> str:
        """The next character that is not a separator, or "" at the end of the file."""
        while True:
            self._advance(_SEPARATORS.match(self.buffer, self.position).end())  # type: ignore[union-attr]
            if self.position < len(self.buffer) or not self._read_more():
                return self.buffer[self.position : self.position + 1]

    def _value(self) -> tuple[int, Any]:
        line = self.line
        while True:
            try:
                value, end = self.decoder.raw_decode(self.buffer, self.position)
            except json.JSONDecodeError as error:
                at_the_edge = error.msg.startswith("Unterminated") or error.pos > len(self.buffer) - 16
                if at_the_edge and self._read_more():
                    continue
                self._advance(error.pos)
                near = self.buffer[max(error.pos - 30, 0) : error.pos + 30]
                later = f" on line {self.line}" if self.line > line else ""
                cause = f"{error.msg.removesuffix(' at')}{later}, near {near!r}"
                raise ValueError(f"{self.path}, line {line}: this is not valid JSON ({cause}).") from None
            except (ValueError, RecursionError) as error:
                raise ValueError(f"{self.path}, line {line}: {error}") from None
            self._advance(end)
            return line, value

    def _advance(self, position: int) -> None:
        self.line += self.buffer.count("\n", self.position, position)
        self.position = position

    def _read_more(self) -> bool:
        more = self.file.read(max(self.block, len(self.buffer) - self.position))  # doubling keeps a huge row linear
        if more:
            self.buffer, self.position = self.buffer[self.position :] + more, 0
        return bool(more)


def _numbered(line: int | str, rows: Iterable[Any]) -> Rows:
    return ((f"{line}, item {number}", row) for number, row in enumerate(rows, 1))


def _is_bare_turn(value: Any) -> bool:
    with suppress(ValueError):  # a key in two spellings, which is refused later, with its line
        return is_spoken(value) and plain_keys(value).keys() <= _TURN_KEYS
    return False


def _speaker(message: dict[str, Any]) -> str:
    keys = plain_keys(message)
    return column_name(keys.get("role") or keys.get("from"))


def _rows_of_columns(table: dict[str, Any]) -> Iterable[Any] | None:
    """Each column is a list, or an object keyed by the row's index. None if `table` is one row after all."""
    first, columns = next(iter(table.values())), list(table.values())
    if all(isinstance(column, dict) and column.keys() == first.keys() and not is_message(column) for column in columns):
        columns = [[column[index] for index in first] for column in columns]
    if not all(isinstance(column, list) and len(column) == len(first) for column in columns):
        return None
    if any(is_parts(column) for column in columns) or any(all(map(is_message, column)) for column in columns):
        return None
    return (dict(zip(table, cells, strict=True)) for cells in zip(*columns, strict=True))


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = dict(pairs)
    for key, value in pairs if len(result) < len(pairs) else ():
        if result[key] != value:
            raise ValueError(f"the key {key!r} appears twice in one object, with different values. Remove one.")
    return result
