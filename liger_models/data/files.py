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
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain, islice, pairwise
from pathlib import Path
from typing import Any, TextIO

from liger_models.data.formats import KNOWN_COLUMNS, is_row
from liger_models.data.messages import column_name, is_message
from liger_models.data.report import Report

BLOCK = 1 << 19  # characters read at a time
_TITLE_LINES = 20
_COMPRESSED: dict[bytes, Any] = {rb"\x1f\x8b": gzip.open, rb"BZh\d1AY&SY": bz2.open, rb"\xfd7zXZ\0": lzma.open}
_SEPARATORS = re.compile(r"[\s,\ufeff]*")  # files joined with `cat` have byte-order marks inside

Rows = Iterator[tuple[int | str, Any]]  # (line, row); where rows share a line, as in "1, item 7"


def read_file(path: Path, report: Report, column: str | None = None) -> Rows:
    """Chooses a reader by what the file holds, since names mislead: JSON arrays get called .jsonl, and tables .txt.

    A row is known by the columns of a format, or by `column`.
    """

    def fits(value: Any) -> bool:
        return is_row(value) or (isinstance(value, dict) and any(column_name(key) == column for key in value))

    suffixes = {suffix.lower() for suffix in path.suffixes[-2:]}
    with _open_text(path) as file:
        head = file.read(1 << 14)
        file.seek(0)
        if "\0" in head:
            line = head.count("\n", 0, head.index("\0")) + 1
            raise ValueError(f"{path}, line {line}: a NUL byte. Is it a text, JSONL, JSON, CSV or Parquet file?")
        if head.startswith("version https://git-lfs"):
            raise ValueError(f"{path} is a Git LFS pointer, not the data. Run `git lfs pull`.")
        header = _find_header(head, fits)
        if suffixes & {".json", ".jsonl", ".ndjson"} or re.match(r'\s*(\[\s*)*\{\s*"', head):
            yield from _JsonReader(file, path, fits).rows()
        elif (suffixes & {".csv", ".tsv"} and head.strip()) or (header and header[0] == 0 and len(header[2]) > 1):
            if not header:
                first = head.strip().partition("\n")[0][:200]
                wanted = f"`{column}`" if column else KNOWN_COLUMNS
                raise ValueError(f"{path}, line 1: found no header that names {wanted}. It begins {first!r}.")
            yield from _read_table(file, path, *header, report)
        else:
            yield from _read_text(file)


@contextmanager
def _open_text(path: Path, errors: str = "strict") -> Iterator[TextIO]:
    """Undoes compression, byte-order marks, UTF-16 and CRLF."""
    with path.open("rb") as raw:
        magic = raw.read(10)
    opener = next((opener for start, opener in _COMPRESSED.items() if re.match(start, magic)), open)
    try:
        with opener(path, "rb") as raw:
            start = raw.read(4)
            if start == b"PK\3\4":
                raise ValueError(f"{path} is a zip archive or a spreadsheet. Unpack it, or export it as CSV.")
            raw.seek(0)
            yield io.TextIOWrapper(raw, encoding=_encoding(start), errors=errors)
    except UnicodeError as error:
        with _open_text(path, errors="replace") as file:
            line = next((number for number, text in enumerate(file, 1) if "\ufffd" in text), 1)
        raise ValueError(f"{path}, line {line}: this is not UTF-8 text. Save the file as UTF-8.") from error
    except (EOFError, zlib.error, lzma.LZMAError, gzip.BadGzipFile) as error:
        raise ValueError(f"{path} is cut off or damaged ({error}). Copy or compress it again.") from error


def _encoding(start: bytes) -> str:
    if start in (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE):
        return "utf-32"
    if start[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):
        return "utf-16"
    zeros = tuple(byte == 0 for byte in start)
    without_mark: dict[tuple[bool, ...], str] = {(False, True) * 2: "utf-16-le", (True, False) * 2: "utf-16-be"}
    return without_mark.get(zeros, "utf-8-sig")


def _read_text(file: TextIO) -> Rows:
    """A file is one document. A large one is several, parted at line ends, as the tokenizer needs far more memory."""
    line = 1
    blocks = iter(lambda: file.read(BLOCK) + file.readline(BLOCK), "")
    for block, following in pairwise(chain(blocks, [""])):
        yield line, {"text": block if following else block.rstrip()}  # editors differ in how they end a file
        line += block.count("\n")


class _JsonReader:
    """Streams JSON values, whether they stand one on a line, spread over lines, or in an array."""

    def __init__(self, file: TextIO, path: Path, is_row: Callable[[Any], bool]) -> None:
        self.file, self.path, self.is_row = file, path, is_row
        self.buffer, self.position, self.line = "", 0, 1
        self.decoder = json.JSONDecoder(object_pairs_hook=_without_duplicates)

    def rows(self) -> Rows:
        while character := self._peek():
            if character == "[":
                yield from self._array()
                continue
            line, value = self._value()
            if isinstance(value, dict) and not self.is_row(value):  # perhaps a wrapper: {"data": [row, row]}
                lists = [item for item in value.values() if isinstance(item, list) and item and self.is_row(item[0])]
                if len(lists) == 1:
                    yield from ((f"{line}, item {number}", row) for number, row in enumerate(lists[0], 1))
                    continue
            yield line, value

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


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = dict(pairs)
    for key, value in pairs if len(result) < len(pairs) else ():
        if result[key] != value:
            raise ValueError(f"the key {key!r} appears twice in one object, with different values. Remove one.")
    return result


def _find_header(head: str, fits: Callable[[Any], bool]) -> tuple[int, str, list[str]] | None:
    """(lines above it, delimiter, cells) of the first line that names known columns."""
    for number, line in enumerate(head.split("\n")[:_TITLE_LINES]):
        splits = [(d, next(csv.reader([line], delimiter=d, skipinitialspace=True), [])) for d in ",;\t|"]
        known = [(delimiter, cells) for delimiter, cells in splits if fits(dict.fromkeys(cells, ""))]
        if known:
            return number, *max(known, key=lambda split: len(split[1]))
    return None


def _read_table(file: TextIO, path: Path, above: int, delimiter: str, header: list[str], report: Report) -> Rows:
    for line, title in enumerate(islice(file, above), 1):
        if title.strip(delimiter + " \n"):
            report.note("skipped_lines", f"{path}, line {line}")
    names = [column_name(cell) for cell in header]
    if twice := [name for name in names if name and names.count(name) > 1]:
        raise ValueError(f"{path}, line {above + 1}: two columns are named {twice[0]!r}. Rename or remove one.")
    # A space after the delimiter is layout if the header has it too. Otherwise it is data, as in " completion".
    padded = delimiter + " " in file.readline()
    needed = max(index for index, name in enumerate(names) if name) + 1
    csv.field_size_limit(2**31 - 1)
    reader = csv.reader(file, delimiter=delimiter, skipinitialspace=padded, strict=True)
    line = above + 2
    try:
        for cells in reader:
            if [column_name(cell[:100]) for cell in cells] == names:
                report.note("skipped_lines", f"{path}, line {line}")
            elif any(cell.strip() for cell in cells):
                if len(cells) < needed or any(cell.strip() for cell in cells[len(names) :]):
                    raise csv.Error(f"the header has {len(names)} cells, but this row has {len(cells)}")
                yield line, {name: cell for name, cell in zip(names, cells, strict=False) if name}
            line = above + 2 + reader.line_num
    except csv.Error as error:
        advice = f"Put quotes around cells that hold {delimiter!r}, quotes or line breaks, and double the inner quotes."
        raise ValueError(f"{path}, line {line}: {error}. {advice}") from None
