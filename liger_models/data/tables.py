"""Reads CSV and TSV. The header is the first line that names known columns under one of four delimiters."""

import csv
import re
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from liger_models.data.messages import column_name
from liger_models.data.report import Report
from liger_models.data.shapes import COLUMNS

TITLE_LINES = 20  # how far down the header is looked for


class Header(NamedTuple):
    line: int
    delimiter: str
    cells: list[str]
    is_unmistakable: bool  # whether it shows a table even in a file that is not named as one


def find_header(lines: list[str], is_row: Callable[[Any], bool]) -> Header | None:
    for number, line in enumerate(lines, 1):
        for delimiter in sorted(",;\t|", key=line[:9999].count, reverse=True):
            cells = next(csv.reader([line[:9999]], delimiter=delimiter, skipinitialspace=True), [])
            if is_row(dict.fromkeys(cells, "")):
                is_prose = sum(map(bool, cells)) < 2 or re.search(r", \w+ \w|[.?!]\s*$", line)
                is_first = not "".join(lines[: number - 1]).strip()
                return Header(number, delimiter, cells, not is_prose and (is_first or delimiter == "\t"))
    return None


def read_table(lines: Iterator[str], path: Path, header: Header, report: Report) -> Iterator[tuple[int, Any]]:
    *titles, written = islice(lines, header.line)
    for line, title in enumerate(titles, 1):
        if title.strip(header.delimiter + " \n"):
            report.note("skipped_lines", f"{path}, line {line}")
    names = list(map(column_name, header.cells))
    if twice := [name for name in names if name and names.count(name) > 1]:
        raise ValueError(f"{path}, line {header.line}: two columns are named {twice[0]!r}. Rename or remove one.")
    # Spaces are layout if the header has them around a known column. Otherwise they are data, as in " completion".
    known = [cell for cell in written.rstrip().split(header.delimiter) if column_name(cell).strip('"') in COLUMNS]
    before, after = any(cell.startswith(" ") for cell in known), any(cell.endswith(" ") for cell in known)
    csv.field_size_limit(2**31 - 1)
    reader = csv.reader(lines, delimiter=header.delimiter, skipinitialspace=before, strict=True)
    line = header.line + 1
    try:
        for cells in reader:
            spelled = [column_name(cell[:100]) for cell in cells]
            is_markdown_rule = header.delimiter == "|" and re.fullmatch(r"[\s:]*---[\s:-]*", "".join(cells))
            if spelled == names or is_markdown_rule:
                report.note("skipped_lines", f"{path}, line {line}")
            elif len(COLUMNS.intersection(spelled)) > 1 and all(map(str.isidentifier, filter(None, spelled))):
                raise ValueError(
                    f"{path}, line {line}: {cells} looks like a header, but differs from that on line {header.line}. "
                    "Give each table its own file, without a title. If it is a row, save the data as JSONL."
                )
            elif any(cell.strip() for cell in cells):
                surplus = cells[len(names) :]  # a lone column's may be the comma that ends its text
                if any(names[len(cells) :]) or "".join(surplus).strip() or (surplus and len(names) == 1):
                    raise csv.Error(f"the header has {len(names)} cells, but this row has {len(cells)}")
                yield line, {name: c.rstrip() if after else c for name, c in zip(names, cells, strict=False) if name}
            line = header.line + 1 + reader.line_num
    except csv.Error as error:
        advice = f"Put quotes around cells that hold {header.delimiter!r}, quotes or line breaks; double inner quotes."
        raise ValueError(f"{path}, line {line}: {error}. {advice}") from None
