"""Reads text, JSON and CSV files as people save them, a little at a time, and keeps each row's line number."""

import bz2
import codecs
import csv
import gzip
import io
import json
import lzma
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import chain, islice, pairwise
from pathlib import Path
from typing import Any, TextIO

from liger_models.data.formats import KNOWN_COLUMNS, is_row
from liger_models.data.messages import column_name, is_message, is_parts
from liger_models.data.report import Report

BLOCK = 1 << 19  # characters read at a time
_TITLE_LINES = 20
_COMPRESSED: dict[bytes, Any] = {rb"\x1f\x8b": gzip.open, rb"BZh\d1AY&SY": bz2.open, rb"\xfd7zXZ\0": lzma.open}
_NOT_TEXT = {
    b"PK\3\4": "a zip archive or a spreadsheet. Unpack it, or export it as CSV",
    b"\xd0\xcf\x11\xe0": "an Excel or Word file. Export it as CSV or as text",
    b"\x28\xb5\x2f\xfd": "compressed with zstd. Unpack it, or use gzip, bzip2 or xz",
    b"\xff\xff\xff\xff": "an Arrow file. Give the folder that save_to_disk wrote",
    b"%PDF": "a PDF file. Export it as text",
    b"{\\rt": "rich text (RTF). Save it as plain text",
}
_SEPARATORS = re.compile(r"[\s,\ufeff]*")  # files joined with `cat` have byte-order marks inside

Rows = Iterator[tuple[int | str, Any]]  # (line, row); where rows share a line, as in "1, item 7"


def read_file(path: Path, report: Report, column: str | None = None, by_line: bool = False) -> Rows:
    """Chooses a reader by what the file holds, since names mislead: JSON arrays get called .jsonl, and tables .txt.

    A row is known by the columns of a format, or by `column`. With `by_line`, each line of a text is a row.
    """

    def fits(value: Any) -> bool:
        return is_row(value) or (isinstance(value, dict) and any(column_name(key) == column for key in value))

    suffixes = {suffix.lower() for suffix in path.suffixes[-2:]}
    with _open_text(path) as file:
        head = file.read(1 << 14)
        file.seek(0)
        _refuse_nul(head, path, 1)
        if head.startswith("version https://git-lfs"):
            raise ValueError(f"{path} is a Git LFS pointer, not the data. Run `git lfs pull`.")
        header = _find_header(head, fits)
        if suffixes & {".json", ".jsonl", ".ndjson"} or re.match(r'\s*(\[\s*)*\{\s*"', head):
            yield from _JsonReader(file, path, fits).rows()
        elif (suffixes & {".csv", ".tsv"} and head.strip()) or (header and _is_surely_table(head, *header)):
            if not header:
                first = head.strip().partition("\n")[0][:200]
                wanted = f"`{column}`" if column else KNOWN_COLUMNS
                raise ValueError(f"{path}, line 1: found no header that names {wanted}. It begins {first!r}.")
            yield from _read_table(file, path, *header, report)
        elif by_line:
            for line, text in enumerate(_lines(file, path, 1), 1):
                if text.strip():
                    yield line, text.removeprefix("\ufeff").removesuffix("\n")
        else:
            yield from _read_text(file, path)


def _refuse_nul(text: str, path: Path, line: int) -> None:
    """Marks a binary file, or the hole that an interrupted copy leaves. `text` begins on `line`."""
    if (position := text.find("\0")) >= 0:
        line += text.count("\n", 0, position)
        raise ValueError(f"{path}, line {line}: a NUL byte. Is it an undamaged text, JSON, CSV or Parquet file?")


def _lines(file: Iterable[str], path: Path, first: int) -> Iterator[str]:
    for line, text in enumerate(file, first):
        _refuse_nul(text, path, line)
        yield text


@contextmanager
def _open_text(path: Path, errors: str = "strict") -> Iterator[TextIO]:
    """Undoes compression, byte-order marks, UTF-16 and CRLF."""
    with path.open("rb") as raw:
        magic = raw.read(10)
    opener = next((opener for start, opener in _COMPRESSED.items() if re.match(start, magic)), open)
    try:
        with opener(path, "rb") as raw:
            start = raw.read(4)
            if start in _NOT_TEXT:
                raise ValueError(f"{path} is {_NOT_TEXT[start]}.")
            raw.seek(0)
            yield io.TextIOWrapper(raw, encoding=_encoding(start), errors=errors)
    except UnicodeError as error:
        with _open_text(path, errors="replace") as file:
            line = next((number for number, text in enumerate(file, 1) if "\ufffd" in text), 1)
        raise ValueError(f"{path}, line {line}: this is not UTF-8 text. Save the file as UTF-8.") from error
    except (EOFError, zlib.error, lzma.LZMAError, OSError) as error:
        if getattr(error, "errno", None):  # the system's; gzip and bz2 raise an OSError without one
            raise
        raise ValueError(f"{path} is cut off or damaged ({error}). Copy or compress it again.") from error


def _encoding(start: bytes) -> str:
    if start in (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE):
        return "utf-32"
    if start[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):
        return "utf-16"
    zeros = tuple(byte == 0 for byte in start)
    without_mark: dict[tuple[bool, ...], str] = {(False, True) * 2: "utf-16-le", (True, False) * 2: "utf-16-be"}
    return without_mark.get(zeros, "utf-8-sig")


def _read_text(file: TextIO, path: Path) -> Rows:
    """A file is one document. A large one is several, parted at line ends, as the tokenizer needs far more memory."""
    line = 1
    blocks = iter(lambda: file.read(BLOCK) + file.readline(BLOCK), "")
    for block, following in pairwise(chain(blocks, [""])):
        _refuse_nul(block, path, line)
        yield line, {"text": block if following else block.rstrip()}  # editors differ in how they end a file
        line += block.count("\n")


class _JsonReader:
    """Streams JSON values, whether they stand one on a line, spread over lines, or in an array."""

    def __init__(self, file: TextIO, path: Path, is_row: Callable[[Any], bool]) -> None:
        self.file, self.path, self.is_row = file, path, is_row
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
        more = self.file.read(max(BLOCK, len(self.buffer) - self.position))  # doubling keeps a huge row linear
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


def _find_header(head: str, fits: Callable[[Any], bool]) -> tuple[int, str, list[str]] | None:
    """(lines above it, delimiter, cells) of the first line that names known columns."""
    found = None
    for number, line in enumerate(head.split("\n")[:_TITLE_LINES]):
        if not line.strip(",;\t| "):
            continue
        splits = [(d, next(csv.reader([line], delimiter=d, skipinitialspace=True), [])) for d in ",;\t|"]
        known = [(delimiter, cells) for delimiter, cells in splits if fits(dict.fromkeys(cells, ""))]
        header = (number, *max(known, key=lambda split: len(split[1]))) if known else None
        if header and sum(map(bool, header[2])) > 1:
            return header
        if found:
            break
        found = header  # a lone word such as "Text" is a title if a wider header comes next
    return found


def _is_surely_table(head: str, above: int, delimiter: str, cells: list[str]) -> bool:
    """For a file that is not named as one. Prose may begin "Text, in general, is", or quote a table further down."""
    line = head.split("\n")[above].rstrip()
    is_prose = line.endswith((".", "?", "!")) or (f"{delimiter} " in line and any(" " in c.strip() for c in cells))
    return len(cells) > 1 and not is_prose and (not above or (delimiter == "\t" and all(cells)))


def _read_table(file: TextIO, path: Path, above: int, delimiter: str, header: list[str], report: Report) -> Rows:
    for line, title in enumerate(islice(file, above), 1):
        if title.strip(delimiter + " \n"):
            report.note("skipped_lines", f"{path}, line {line}")
    names = [column_name(cell) for cell in header]
    if twice := [name for name in names if name and names.count(name) > 1]:
        raise ValueError(f"{path}, line {above + 1}: two columns are named {twice[0]!r}. Rename or remove one.")
    # A space after the delimiter is layout if the header has it too. Otherwise it is data, as in " completion".
    header_line = file.readline()
    padded, aligned = delimiter + " " in header_line, " " + delimiter + " " in header_line
    csv.field_size_limit(2**31 - 1)
    reader = csv.reader(_lines(file, path, above + 2), delimiter=delimiter, skipinitialspace=padded, strict=True)
    line = above + 2
    try:
        for cells in reader:
            cells = [cell.rstrip() for cell in cells] if aligned else cells
            spelled = [
                column_name(cell[:100].replace('"', "")) for cell in cells
            ]  # quotes stay after a byte-order mark
            if sorted(spelled) == sorted(names):  # joined files, whose columns may be in another order
                names = spelled
                report.note("skipped_lines", f"{path}, line {line}")
            elif delimiter == "|" and line == above + 2 and re.fullmatch(r"[\s:]*---[\s:-]*", "".join(cells)):
                report.note("skipped_lines", f"{path}, line {line}")  # Markdown's rule
            elif any(cell.strip() for cell in cells):
                if any(names[len(cells) :]) or any(cell.strip() for cell in cells[len(names) :]):
                    raise csv.Error(f"the header has {len(names)} cells, but this row has {len(cells)}")
                yield line, {name: cell for name, cell in zip(names, cells, strict=False) if name}
            line = above + 2 + reader.line_num
    except csv.Error as error:
        advice = f"Put quotes around cells that hold {delimiter!r}, quotes or line breaks, and double the inner quotes."
        raise ValueError(f"{path}, line {line}: {error}. {advice}") from None
