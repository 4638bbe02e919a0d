"""Checks the two spellings of a mixture: the alignment handbook's `dataset_mixture`, and TRL's `datasets`."""

import json
import math
import os
from collections.abc import Collection, Mapping
from contextlib import suppress
from glob import iglob
from pathlib import Path
from typing import Any

from liger_models.options import flag, suggest

BUILDERS = ("json", "csv", "parquet", "text")  # as a `path`, these only say how to read `data_files`
# The first key names the data set, and the last says how much of it is taken.
_MEMBER_KEYS = {
    "dataset_mixture": ("id", "config", "split", "columns", "weight"),
    "datasets": ("path", "name", "data_dir", "data_files", "split", "columns", "fraction"),
}
_EXAMPLES = {
    "dataset_mixture": '{"datasets": [{"id": "a.jsonl", "weight": 0.5}, {"id": "owner/name"}]}',
    "datasets": '[{"path": "a.jsonl", "fraction": 0.7}, {"path": "owner/name", "fraction": 0.3}]',
}


def checked_mixture(name: str, value: Any) -> str | None:
    """The setting `name` as JSON text, with typed numbers, and paths that hold in any working directory."""
    if isinstance(value, str):
        with suppress(ValueError, RecursionError):
            value = json.loads(value)
    if value is None or value == []:  # TRL's default is an empty list
        return None
    whole = {"datasets": value} if name == "datasets" else value
    if not (isinstance(whole, Mapping) and isinstance(whole.get("datasets"), list | tuple) and whole["datasets"]):
        raise ValueError(f"{flag(name)} should be like {_EXAMPLES[name]}, not {value!r:.80}. For one, use --dataset.")
    whole = _known_keys(whole, ("datasets", "seed", "test_split_size"), flag(name))
    members = [_member(name, raw, f"Data set {n} of {flag(name)}") for n, raw in enumerate(whole["datasets"], 1)]
    if name == "datasets":
        fractions = [member["fraction"] for member in members if "fraction" in member]
        if fractions and (len(fractions) < len(members) or not any(fractions)):
            raise ValueError("--datasets needs a `fraction` on every data set, not all of them 0, or on none.")
        return json.dumps(members)
    if "seed" in whole and not str(whole["seed"]).isdecimal():
        raise ValueError(f"The `seed` of {flag(name)} must be a whole number, not {whole['seed']!r}.")
    size = checked_test_size(whole.get("test_split_size"), f"The `test_split_size` of {flag(name)}")
    return json.dumps({"datasets": members, "seed": int(whole.get("seed", 0)), "test_split_size": size})


def checked_test_size(value: Any, place: str) -> float | None:
    if value is None:
        return None
    if not (size := _number(value, place)) or (size > 1 and size % 1):
        raise ValueError(f"{place} is a whole number of rows, or a fraction between 0 and 1, not {value}.")
    return size if size < 1 else int(size)


def _member(name: str, raw: Any, place: str) -> dict[str, Any]:
    source, *_, share = keys = _MEMBER_KEYS[name]
    member = _known_keys(raw, keys, place) if isinstance(raw, Mapping) else {}
    if not member.get(source):
        raise ValueError(f"{place} needs `{source}`: a file, a folder or a Hub data set, as in {_EXAMPLES[name]}.")
    for key, value in member.items():
        what = f"{place}: `{key}`"
        if key == share:
            member[key] = _number(value, what)
        elif key == "data_files" and isinstance(value, Mapping):
            member[key] = {str(split): _names(files, what) for split, files in value.items()}
        else:
            member[key] = _names(value, what) if key in ("columns", "data_files") else _name(value, what)
    if member.get("weight", 1) > 1:
        raise ValueError(f"{place}: `weight` is the part to keep, at most 1. To repeat a data set, list it twice.")
    return _with_absolute_paths(member, source, place)


def _with_absolute_paths(member: dict[str, Any], source: str, place: str) -> dict[str, Any]:
    """Also makes `data_files` the list of the member's split. A builder's then hold its `data_dir`."""
    files, split = member.get("data_files"), member.get("split", "train")
    if files is not None:
        by_split = files if isinstance(files, dict) else {"train": files}
        if (name := split.partition("[")[0]) not in by_split:
            raise ValueError(f"{place} has `data_files` for the splits {list(by_split)}, but its `split` is {split!r}.")
        member["data_files"] = {name: by_split[name]}
    if member[source] not in BUILDERS or not member.keys() & {"data_files", "data_dir"}:
        return member | {source: _absolute(member[source])}
    folder = member.pop("data_dir", "")
    if files is None:
        return member | {source: str(Path(folder).expanduser().absolute())}
    return member | {"data_files": {name: [_absolute(file, folder) for file in by_split[name]]}}


def _absolute(name: str, folder: str = "") -> str:
    """Hub ids and URLs stay as they are."""
    path = Path(folder, name).expanduser()
    if path.exists() or any(iglob(str(path), recursive=True)):  # noqa: PTH207
        return str(path.absolute())
    return str(path) if folder else name


def _known_keys(mapping: Mapping[str, Any], keys: Collection[str], place: str) -> dict[str, Any]:
    for key in mapping.keys() - set(keys):
        raise ValueError(f"{place} has the key `{key}`, but takes {', '.join(keys)}.{suggest(str(key), keys)}")
    return {key: mapping[key] for key in keys if mapping.get(key) is not None}


def _number(value: Any, place: str) -> float:
    with suppress(TypeError, ValueError, OverflowError):
        if not isinstance(value, bool) and 0 <= float(value) < math.inf:
            return float(value)
    raise ValueError(f"{place} must be a number of at least 0, not {value!r:.60}.")


def _name(value: Any, place: str) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int | os.PathLike) or not str(value).strip():
        raise ValueError(f"{place} must be a name, not {value!r:.60}.")
    return str(value)


def _names(value: Any, place: str) -> list[str]:
    return [_name(item, place) for item in (value if isinstance(value, list | tuple) and value else [value])]
