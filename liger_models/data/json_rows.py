"""Finds the rows in JSON, however it is laid out, and without holding the file in memory."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, TextIO

from liger_models.data.messages import is_message, is_parts

_SEPARATORS = re.compile(r"[\s,\ufeff]*")  # files joined with `cat` have byte-order marks inside

Rows = Iterator[tuple[int | str, Any]]  # (line, row); where rows share a line, as in "1, item 7"


class JsonReader:
    """Streams JSON values, whether they stand one on a line, spread over lines, or in an array."""

    def __init__(self, file: TextIO, path: Path, is_row: Callable[[Any], bool], block: int) -> None:
        self.file, self.path, self.is_row, self.block = file, path, is_row, block
        self.buffer, self.position, self.line = "", 0, 1
        self.decoder = json.JSONDecoder(object_pairs_hook=_without_duplicates)

    def rows(self) -> Rows:
        is_first = True
        while character := self._peek():
            if character == "[":
                yield from self._array()
            else:
                line, value = self._value()
                rows = self._unwrap(value, is_first and not self._peek()) if isinstance(value, dict) else None
                if rows is None:
                    yield line, value
                else:
                    yield from ((f"{line}, item {number}", row) for number, row in enumerate(rows, 1))
            is_first = False

    def _unwrap(self, value: dict[str, Any], is_whole_file: bool) -> Iterable[Any] | None:
        """The rows inside an object: `{"data": [row, row]}`, or a table as pandas and `Dataset.to_dict` write it."""
        if self.is_row(value):
            return _rows_of_columns(value) if is_whole_file else None
        lists = [item for item in value.values() if isinstance(item, list) and item and self.is_row(item[0])]
        if len(lists) == 1:
            return lists[0]
        names, data = value.get("columns"), value.get("data")
        if isinstance(names, list) and isinstance(data, list):
            is_table = all(isinstance(cells, list) and len(cells) == len(names) for cells in data)
            return (dict(zip(map(str, names), cells, strict=True)) for cells in data) if is_table else None
        return value.values() if is_whole_file and value and all(map(self.is_row, value.values())) else None

    def _array(self) -> Rows:
        """An array holds rows, or the messages of one conversation."""
        start = self.line
        self.position += 1
        messages: list[Any] = []
        for number, character in enumerate(iter(self._peek, "]"), 1):
            if not character:
                raise ValueError(f"{self.path}, line {start}: the file ends before this array does. Is it cut off?")
            line, value = self._value()
            if messages or (is_message(value) and not self.is_row(value)):
                messages.append(value)
            else:
                yield (f"{line}, item {number}" if line == start else line), value
        self.position += 1
        if messages:
            yield start, messages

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
