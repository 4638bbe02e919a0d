"""Reads text, JSON and CSV files as people save them, a little at a time, and keeps each row's line number."""

import bz2
import codecs
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain, pairwise
from pathlib import Path
from typing import Any, TextIO

from liger_models.data.formats import KNOWN_COLUMNS, is_row
from liger_models.data.json_rows import JsonReader, Rows
from liger_models.data.messages import column_name
from liger_models.data.report import Report
from liger_models.data.tables import find_header, is_surely_table, read_table

BLOCK = 1 << 19  # characters read at a time
JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_COMPRESSED: dict[bytes, Any] = {rb"\x1f\x8b": gzip.open, rb"BZh\d1AY&SY": bz2.open, rb"\xfd7zXZ\0": lzma.open}
_LFS_POINTER = "version https://git-lfs"
_JSON_START = re.compile(r'[\s\[]*(\{\s*"|"(\[|\\n|\s)*\{(\\n|\s)*\\")')  # an object, or one inside a string
_NOT_TEXT = {
    b"PK\3\4": "a zip archive or a spreadsheet. Unpack it, or export it as CSV",
    b"\xd0\xcf\x11\xe0": "an Excel or Word file. Export it as CSV or as text",
    b"\x28\xb5\x2f\xfd": "compressed with zstd. Unpack it, or use gzip, bzip2 or xz",
    b"\xff\xff\xff\xff": "an Arrow file. Give the folder that save_to_disk wrote",
    b"%PDF": "a PDF file. Export it as text",
    b"{\\rt": "rich text (RTF). Save it as plain text",
}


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
        if head.startswith(_LFS_POINTER):
            raise ValueError(f"{path} is a Git LFS pointer, not the data. Run `git lfs pull`.")
        header = find_header(head, fits)
        if suffixes.intersection(JSON_SUFFIXES) or _JSON_START.match(head):
            yield from JsonReader(file, path, fits, BLOCK, report).rows()
        elif (suffixes & {".csv", ".tsv"} and head.strip()) or (header and is_surely_table(head, *header)):
            if not header:
                first = head.strip().partition("\n")[0][:200]
                wanted = f"`{column}`" if column else KNOWN_COLUMNS
                raise ValueError(f"{path}, line 1: found no header that names {wanted}. It begins {first!r}.")
            yield from read_table(_lines(file, path), path, *header, report)
        elif by_line:
            for line, text in enumerate(_lines(file, path), 1):
                if text.strip():
                    yield line, text.removeprefix("\ufeff").removesuffix("\n")
        else:
            yield from _read_text(file, path)


def is_lfs_pointer(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(_LFS_POINTER)) == _LFS_POINTER.encode()


def _refuse_nul(text: str, path: Path, line: int) -> None:
    """Marks a binary file, or the hole that an interrupted copy leaves. `text` begins on `line`."""
    if (position := text.find("\0")) >= 0:
        line += text.count("\n", 0, position)
        raise ValueError(f"{path}, line {line}: a NUL byte. Is it an undamaged text, JSON, CSV or Parquet file?")


def _lines(file: Iterable[str], path: Path) -> Iterator[str]:
    for line, text in enumerate(file, 1):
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
