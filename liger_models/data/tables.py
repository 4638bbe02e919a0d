"""Reads CSV and its kin: any of four delimiters, with titles above the header, or several files joined."""

import csv
import re
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from liger_models.data.formats import COLUMNS
from liger_models.data.messages import column_name
from liger_models.data.report import Report

_TITLE_LINES = 20


def find_header(head: str, fits: Callable[[Any], bool]) -> tuple[int, str, list[str]] | None:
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


def _are_names(cells: list[str]) -> bool:
    return all(cell.strip().isidentifier() for cell in cells if cell)


def is_surely_table(head: str, above: int, delimiter: str, cells: list[str]) -> bool:
    """For a file that is not named as one. Prose may begin "Text, in general, is", or quote a table further down."""
    *titles, line = (line.rstrip() for line in head.split("\n")[: above + 1])
    is_prose = line.endswith((".", "?", "!")) or (f"{delimiter} " in line and any(" " in c.strip() for c in cells))
    return len(cells) > 1 and not is_prose and (not any(titles) or (delimiter == "\t" and all(cells)))


def _require_header(cells: list[str], header: list[str], where: str) -> None:
    """Two words may be a row, as in "Answer,Question". A joined file's header has a mark, or the first's spelling."""
    is_spelled_alike = {cell.strip() for cell in cells} == {cell.strip() for cell in header}
    if sum(map(bool, header)) == 2 and not (is_spelled_alike or cells[0].startswith("\ufeff")):
        raise ValueError(
            f"{where}: {cells} may be a row, or a header that swaps the columns below it. "
            f"For a header, spell its names as in {header}. For a row, reword it or save the data as JSON."
        )


def _has_columns_of(cells: list[str], header: list[str]) -> bool:
    """Whether a line spells two or more known columns just as the header does, and so is a joined file's header."""
    wanted, filled = {cell.strip() for cell in header if column_name(cell) in COLUMNS}, list(filter(None, cells))
    spelled = {cell.removeprefix("\ufeff").strip('" ') for cell in filled}
    return len(wanted) > 1 and wanted <= spelled and len(set(map(column_name, spelled))) == len(filled)


def _spacing(header_line: str, delimiter: str, names: list[str]) -> tuple[bool, bool, set[str] | None]:
    """Whether the header has a space after a delimiter, and before one; and if only some spare columns do, which.

    A space is layout if the header has it too. Otherwise it is data, as in " completion".
    """
    bare = re.sub('"[^"]*"', "x", header_line)
    later = {name: cell for name, cell in list(zip(names, bare.split(delimiter), strict=False))[1:] if cell.strip()}
    spaced = {name for name, cell in later.items() if cell[0] == " "}
    only_spare = spaced != set(later) and not spaced & COLUMNS
    return f"{delimiter} " in bare, f" {delimiter} " in bare, spaced if only_spare else None


def _noting(lines: Iterator[str], seen: list[str]) -> Iterator[str]:
    for line in lines:
        seen.append(line)
        yield line


def _with_spaces(cells: list[str], record: list[str], delimiter: str, tight: list[bool]) -> list[str]:
    """Gives the `tight` columns back the spaces that were skipped for the sake of the others."""
    written = next(csv.reader(record, delimiter=delimiter), [])
    record.clear()
    kept = [w if t and w.lstrip(" ") == c else c for c, w, t in zip(cells, written, tight, strict=False)]
    return kept + cells[len(kept) :]


def _takes_in_rows(cells: list[str]) -> bool:
    """Whether each line of a tab-separated record has a whole row's tabs."""
    lines = "\t".join(cells).split("\n")
    return len(lines) > 1 and len(cells) > 1 and all(line.count("\t") == len(cells) - 1 for line in lines)


def read_table(
    lines: Iterator[str], path: Path, above: int, delimiter: str, header: list[str], report: Report
) -> Iterator[tuple[int, dict[str, str]]]:
    for line, title in enumerate(islice(lines, above), 1):
        if title.strip(delimiter + " \n"):
            report.note("skipped_lines", f"{path}, line {line}")
    names = [column_name(cell) for cell in header]
    if twice := [name for name in names if name and names.count(name) > 1]:
        raise ValueError(f"{path}, line {above + 1}: two columns are named {twice[0]!r}. Rename or remove one.")
    padded, aligned, spaced = _spacing(next(lines), delimiter, names)
    record: list[str] = []
    lines = _noting(lines, record) if padded and spaced is not None else lines
    csv.field_size_limit(2**31 - 1)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=padded, strict=True)
    line = above + 2
    try:
        for cells in reader:
            if spaced is not None and record:
                cells = _with_spaces(cells, record, delimiter, [name not in spaced for name in names])
            cells = [cell.rstrip() for cell in cells] if aligned else cells
            spelled = [column_name(cell[:100].replace('"', "")) for cell in cells]  # a byte-order mark leaves quotes
            known = len(COLUMNS.intersection(spelled))
            same = sorted(spelled) == sorted(names)
            if same or (known > 1 and _has_columns_of(cells, header)):  # joined files, with columns in any order
                if spelled != names:
                    if same:
                        _require_header(cells, header, f"{path}, line {line}")
                    report.note("reordered_columns", f"{path}, line {line}")
                names = spelled
                report.note("skipped_lines", f"{path}, line {line}")
            elif delimiter == "|" and line == above + 2 and re.fullmatch(r"[\s:]*---[\s:-]*", "".join(cells)):
                report.note("skipped_lines", f"{path}, line {line}")  # Markdown's rule
            elif any(cell.strip() for cell in cells):
                surplus = cells[len(names) :]  # a lone column's may be the comma that ends its text
                if any(names[len(cells) :]) or any(cell.strip() for cell in surplus) or (surplus and len(names) == 1):
                    raise csv.Error(f"the header has {len(names)} cells, but this row has {len(cells)}")
                may_follow_title = line == above + 2 and not _are_names(header)  # as in "Training data,Text,2024"
                if known > (0 if may_follow_title else 1) and _are_names(cells):
                    report.note("header_like_rows", f"{path}, line {line}")
                if delimiter == "\t" and _takes_in_rows(cells):
                    report.note("joined_lines", f"{path}, line {line}")
                yield line, {name: cell for name, cell in zip(names, cells, strict=False) if name}
            line = above + 2 + reader.line_num
    except csv.Error as error:
        advice = f"Put quotes around cells that hold {delimiter!r}, quotes or line breaks, and double the inner quotes."
        raise ValueError(f"{path}, line {line}: {error}. {advice}") from None
