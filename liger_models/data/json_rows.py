"""Reads the rows of a JSON file: one on each line, or else all in one document, which is held in memory."""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import chain, dropwhile, islice
from pathlib import Path
from typing import Any

from liger_models.data.messages import JSON_DECODER, column_name, is_message, is_parts, is_turn
from liger_models.data.report import Report

_SEPARATORS = re.compile(r"[\s,]*")


def read_json(
    lines: Iterator[str], path: Path, is_row: Callable[[Any], bool], report: Report
) -> Iterator[tuple[int | str, Any]]:
    """(line, row) pairs. Rows that come from one value are told apart as in "1, item 7"."""
    numbered = dropwhile(lambda pair: not pair[1].strip(), enumerate(lines, 1))
    start, first = next(numbered, (1, ""))
    try:
        list(_values(first, path, start))
    except ValueError:  # a value spans several lines
        first += "".join(text for _, text in numbered)
    values = (found for line, text in chain([(start, first)], numbered) for found in _values(text, path, line))
    head = list(islice(values, 2))
    for line, value in chain(head, values):
        with suppress(ValueError):  # rows that were encoded twice
            if isinstance(value, str) and (is_row(inner := JSON_DECODER.decode(value)) or isinstance(inner, list)):
                value = inner
        if isinstance(value, dict) and len(head) == 1:
            value = _unwrap(value, is_row, report, f"{path}, line {line}")
        if isinstance(value, list) and not any(map(is_turn, value)):  # rows, and not one conversation
            yield from ((f"{line}, item {item}", row) for item, row in enumerate(value, 1))
        else:
            yield line, value


def _values(text: str, path: Path, line: int) -> Iterator[tuple[int, Any]]:
    """The JSON values in `text`, which begins on `line`, each with its own line."""
    start = end = 0
    while (position := _SEPARATORS.match(text, end).end()) < len(text):  # type: ignore[union-attr]
        line, start = line + text.count("\n", start, position), position
        try:
            value, end = JSON_DECODER.raw_decode(text, start)
        except json.JSONDecodeError as error:
            line += (before := text[start : error.pos].rstrip()).count("\n")
            is_trailing = before.endswith(",") and text.startswith(("]", "}"), error.pos)
            cause = "a trailing comma" if is_trailing else error.msg.removesuffix(" at")
            cause += f", near {text[max(error.pos - 30, 0) : error.pos + 30]!r}"
            raise ValueError(f"{path}, line {line}: this is not valid JSON ({cause}).") from None
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{path}, line {line}: {error}") from None
        yield line, value


def _unwrap(value: dict[str, Any], is_row: Callable[[Any], bool], report: Report, where: str) -> Any:
    """The rows in `{"data": [row, row]}`, or in columns as pandas and `Dataset.to_dict` write them. Else `value`."""
    if not is_row(value):
        lists = [key for key, item in value.items() if isinstance(item, list) and item and is_row(item[0])]
        for key in sorted(value.keys() - lists) if len(lists) == 1 else ():
            report.note("unused_columns", where, key)
        return value[lists[0]] if len(lists) == 1 else value
    ids = next((cell for key, cell in value.items() if column_name(key) == "input_ids"), None)
    if isinstance(ids, list) and all(isinstance(item, int | float) for item in ids):  # one row's tokens
        return value
    columns = [list(c.values()) if isinstance(c, dict) and all(map(str.isdigit, c)) else c for c in value.values()]
    if all(isinstance(c, list) and len(c) == len(columns[0]) and not is_parts(c) for c in columns):
        is_chat = any(all(map(is_message, column)) for column in columns)
        return value if is_chat else [dict(zip(value, cells, strict=True)) for cells in zip(*columns, strict=True)]
    return value
