"""Undoes what a table with nested columns (Parquet, `datasets`, pandas) does to rows.

Arrow gives every object the keys of all the others, as nulls, and one type to all the numbers under a key. pandas then
turns integers that have a null among them into floats. In tool calls and schemas, all of this would be trained.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from liger_models.data.messages import ARGUMENT_KEYS, is_null
from liger_models.data.report import Report

KeyPath = tuple[str, ...]  # "" stands for the items of a list

_SCHEMA_KEYS = {"tools", "functions"}


class Restorer:
    """Restores the rows of one table. `schema` is its Arrow schema; a DataFrame has none, and gives its `records`."""

    def __init__(self, report: Report, schema: Any = None, records: Iterable[Any] = ()) -> None:
        self.report, self.schema = report, schema
        self._with_nulls: set[KeyPath] = set()
        self._with_fractions: set[KeyPath] = set()
        for record in records:
            self._scan(record, ())

    def __call__(self, row: Any, where: str) -> Any:
        """A row that has neither a schema nor arrays for lists has not been through Arrow, and stays as it is."""
        has_arrays = isinstance(row, Mapping) and any(_is_array(c) and c.dtype == object for c in row.values())
        return self._restore(row, (), self.schema, where) if has_arrays or self.schema is not None else row

    def _scan(self, value: Any, path: KeyPath) -> None:
        if isinstance(value, Mapping):
            for key, item in value.items():
                self._scan(item, (*path, key))
        elif _is_array(value):
            for item in value.tolist():
                self._scan(item, (*path, ""))
        elif is_null(value):
            self._with_nulls.add(path)
        elif isinstance(value, float) and not value.is_integer():
            self._with_fractions.add(path)

    def _restore(self, value: Any, path: KeyPath, arrow_type: Any, where: str) -> Any:
        if hasattr(arrow_type, "storage_type"):  # JSON, which keeps its values as they were
            return value
        if isinstance(value, Mapping):
            types = {field.name: field.type for field in arrow_type} if hasattr(arrow_type, "names") else {}
            items = {key: self._restore(item, (*path, key), types.get(key), where) for key, item in value.items()}
            # A key of type null was not filled in: some row set it so, as in a schema's `"default": null`.
            return {key: item for key, item in items.items() if not is_null(item) or str(types.get(key)) == "null"}
        if isinstance(value, list) or _is_array(value):
            listed = value if isinstance(value, list) else value.tolist()
            item_type = getattr(arrow_type, "value_type", None)
            if str(item_type).startswith(("int", "uint")):  # tokens, which are many, and lose nothing
                return listed
            return [self._restore(item, (*path, ""), item_type, where) for item in listed]
        keys = list(filter(None, path))
        is_in_schema = not _SCHEMA_KEYS.isdisjoint(path)
        is_argument = not is_in_schema and any(key in ARGUMENT_KEYS for key in path[1:-1])
        if is_argument and path[-1] and str(arrow_type) == "null":
            raise ValueError(
                f"some rows set `{'.'.join(keys)}` to null, and the table no longer shows which. Store `arguments` as "
                "JSON text, or pass the original rows as a list or a JSONL file."
            )
        if not (isinstance(value, float) and value.is_integer() and (is_argument or is_in_schema)):
            return value
        # A null object leaves a gap in each of its keys. A null list has no items, and leaves none.
        has_gaps = any(path[:end] in self._with_nulls for end in range(len(path) + 1) if all(path[end:]))
        was_integer = has_gaps and path not in self._with_fractions
        self.report.note("restored_integers" if was_integer else "whole_floats", where, keys[-1])
        return int(value) if was_integer else value


def _is_array(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.ndim == 1
