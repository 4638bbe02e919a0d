"""Undoes what a table with nested columns (Parquet, `datasets`, pandas) does to rows.

Arrow gives every object the keys of all the others, as nulls, and one type to all the numbers under a key. pandas then
turns integers that have a null among them into floats. In tool calls and schemas, all of this would be trained.
"""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

KeyPath = tuple[str, ...]

_TOOL_KEYS = {"tool_calls", "function_call", "tools", "functions"}
_ARGUMENT_KEYS = {"arguments", "parameters", "args", "input"}
_ADVICE = "Store `arguments` and `tools` as JSON text, or pass the original rows as a list or a JSONL file."


class Restorer:
    """Restores the rows of one table. `schema` is its Arrow schema, if it still has one."""

    def __init__(self, schema: Any = None) -> None:
        self.schema = schema
        self._is_whole: dict[KeyPath, bool] = {}
        self._were_integers: set[KeyPath] = set()

    def __call__(self, row: Any) -> Any:
        return self._restore(row, (), self.schema)

    def note_gaps(self, row: Any) -> None:
        """For a DataFrame, given each row first: pandas made floats of the integers wherever a row has a null."""
        self._were_integers.update(_null_paths(row, ()))

    def _restore(self, value: Any, path: KeyPath, kind: Any) -> Any:
        if hasattr(kind, "storage_type"):  # JSON, which keeps its values as they were
            return value
        if isinstance(value, Mapping):
            kinds = {field.name: field.type for field in kind} if hasattr(kind, "names") else {}
            items = {key: self._restore(item, (*path, key), kinds.get(key)) for key, item in value.items()}
            return {key: item for key, item in items.items() if not _is_null(item)}
        if isinstance(value, list) or (isinstance(value, np.ndarray) and value.ndim == 1):
            listed = value if isinstance(value, list) else value.tolist()
            return [self._restore(item, path, getattr(kind, "value_type", None)) for item in listed]
        if (value is None or isinstance(value, float)) and _is_in_tool(path):
            return self._number(value, path, kind)
        return value

    def _number(self, value: float | None, path: KeyPath, kind: Any) -> float | None:
        """A float or a null among a tool's arguments or in its schema."""
        name = ".".join(path)
        if value is None or math.isnan(value):
            if str(kind) == "null":
                raise ValueError(f"some rows set `{name}` to null, and the table no longer shows which. {_ADVICE}")
            return None
        if self._is_whole.setdefault(path, value.is_integer()) != value.is_integer():
            raise ValueError(f"the table stores `{name}` as floats, so 3 and 3.0 cannot be told apart. {_ADVICE}")
        was_integer = value.is_integer() and any(path[:end] in self._were_integers for end in range(len(path) + 1))
        return int(value) if was_integer else value


def is_from_arrow(row: Any) -> bool:
    """Whether a row without a schema has been in a table: it has arrays for lists, or a question with null calls."""
    return isinstance(row, Mapping) and any(
        (isinstance(column, np.ndarray) and column.dtype == object)
        or (isinstance(column, list) and any(map(_has_filled_calls, column)))
        for column in row.values()
    )


def _has_filled_calls(message: Any) -> bool:
    return isinstance(message, dict) and message.get("role") == "user" and message.get("tool_calls", ()) is None


def _is_null(value: Any) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))


def _is_in_tool(path: KeyPath) -> bool:
    return not (_TOOL_KEYS.isdisjoint(path) or _ARGUMENT_KEYS.isdisjoint(path[:-1]))


def _null_paths(value: Any, path: KeyPath) -> Iterator[KeyPath]:
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _null_paths(item, (*path, key))
    elif isinstance(value, list) or (isinstance(value, np.ndarray) and value.dtype == object):
        for item in value:
            yield from _null_paths(item, path)
    elif _is_null(value) and _is_in_tool(path):
        yield path
