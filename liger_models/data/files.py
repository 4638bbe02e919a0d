"""Opens a text, JSON or CSV file, chooses its reader, and keeps each row's line number."""

import bz2
import gzip
import json
import lzma
import re
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, islice, pairwise
from pathlib import Path
from typing import Any, TextIO

from liger_models.data.formats import is_row
from liger_models.data.json_rows import read_json
from liger_models.data.messages import column_name
from liger_models.data.report import Report
from liger_models.data.shapes import usual_columns
from liger_models.data.tables import TITLE_LINES, find_header, read_table

BLOCK = 1 << 19  # the characters of a text file that make one row
JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_OPENERS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_JSON_START = re.compile(r'[\s\[]*\{\s*"')
_ADVICE = "Save text as UTF-8, and a spreadsheet as CSV. A compressed file must end in .gz, .bz2 or .xz."


def read_file(
    path: Path, report: Report, columns: Sequence[str] = (), by_line: bool = False
) -> Iterator[tuple[int | str, Any]]:
    """(line, row) pairs. A row has a known shape, or one of `columns`. With `by_line`, each line of a text is one."""

    def fits(value: Any) -> bool:
        return is_row(value) or (isinstance(value, dict) and not set(columns).isdisjoint(map(column_name, value)))

    refuse_lfs_pointer(path)
    suffixes = {suffix.lower() for suffix in path.suffixes[-2:]}
    with _open_text(path) as file:
        head = list(islice(rest := _lines(file, path), TITLE_LINES))
        lines, start = chain(head, rest), "".join(line[:200] for line in head).strip()
        header = find_header(head, fits)
        if suffixes.intersection(JSON_SUFFIXES) or _JSON_START.match(start):
            yield from read_json(lines, path, fits, report)
        elif header and (suffixes & {".csv", ".tsv"} or header.is_unmistakable):
            yield from read_table(lines, path, header, report)
        elif suffixes & {".csv", ".tsv"} and start:
            wanted = f"`{columns[0]}`" if columns else usual_columns("examples")
            raise ValueError(f"{path}, line 1: found no header that names {wanted}. It begins {start!r:.100}.")
        elif start.startswith("{\\rtf"):
            raise ValueError(f"{path} is rich text (RTF). Save it as plain text.")
        elif by_line:
            yield from ((number, line.removesuffix("\n")) for number, line in enumerate(lines, 1) if line.strip())
        else:
            yield from _read_text(lines)


def refuse_lfs_pointer(path: Path) -> None:
    with path.open("rb") as file:
        if file.read(64).startswith(b"version https://git-lfs"):
            raise ValueError(f"{path} is a Git LFS pointer, not the data. Run `git lfs pull`.")


@contextmanager
def _open_text(path: Path) -> Iterator[TextIO]:
    opener = _OPENERS.get(path.suffix.lower(), open)
    try:
        with opener(path, "rb") as raw:
            encoding = json.detect_encoding(raw.read(4))
        with opener(path, "rt", encoding=encoding, errors="surrogateescape") as file:
            yield file
    except (EOFError, UnicodeError, zlib.error, lzma.LZMAError, OSError) as error:
        raise ValueError(f"{path} is cut off or damaged ({error}). Copy or compress it again.") from error


def _lines(file: TextIO, path: Path) -> Iterator[str]:
    """Without the byte-order marks that `cat` leaves inside joined files."""
    for number, line in enumerate(file, 1):
        if found := re.search("[\0\udc80-\udcff]", line):  # the second is a byte that could not be decoded
            cause = "a NUL byte" if found[0] == "\0" else "this is not UTF-8 text"
            raise ValueError(f"{path}, line {number}: {cause}. {_ADVICE}")
        yield line.removeprefix("\ufeff")


def _read_text(lines: Iterator[str]) -> Iterator[tuple[int, dict[str, str]]]:
    """A file is one row. A large one is several, split at line ends, as the tokenizer needs far more memory."""
    first, size, block = 1, 0, list[str]()
    for line, following in pairwise(chain(filter(None, lines), [""])):
        block.append(line)
        size += len(line)
        if size > BLOCK or not following:
            text = "".join(block)
            yield first, {"text": text if following else text.rstrip()}  # editors differ in how they end a file
            first, size, block = first + len(block), 0, []
