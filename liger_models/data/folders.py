"""Finds a split's files in a plain folder, so that they read as they do when named one by one.

`datasets` would guess types ("007" becomes 7), part a text at every line, and refuse files whose columns differ.
"""

import re
from pathlib import Path

from liger_models.data.report import Report

_ROWS = re.compile(r"\.(jsonl?|ndjson|csv|tsv)(\.(gz|bz2|xz))?$", re.IGNORECASE)
_TEXT = re.compile(r"(?!readme\.|license\.).*\.(txt|md)(\.(gz|bz2|xz))?$", re.IGNORECASE)
_NEEDS_DATASETS = re.compile(r"(dataset_dict\.json|dataset_infos\.json|metadata\.(csv|jsonl)|.*\.(parquet|arrow|tar))$")
_SPLITS = {  # the Hub's words for each
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["validation", "valid", "val", "dev"], "validation"),
    **dict.fromkeys(["test", "testing", "eval", "evaluation"], "test"),
}


def files_of_split(folder: Path, split: str, report: Report) -> list[Path]:
    """In sorted order. Empty if the folder, or a split such as `train[:10]`, needs `datasets`."""
    card = folder / "README.md"
    if not split.isidentifier() or (card.is_file() and b"\nconfigs:" in card.read_bytes()):
        return []
    found = []
    for path in folder.rglob("*"):
        if any(part.startswith((".", "__")) for part in path.relative_to(folder).parts):
            continue
        if _NEEDS_DATASETS.match(path.name):
            return []
        if (_ROWS.search(path.name) or _TEXT.match(path.name)) and path.is_file():
            found.append(path)
    found.sort()
    data = [path for path in found if path.name not in ("config.json", "dataset_info.json")]
    data = [path for path in data if _ROWS.search(path.name)] or data
    split_of = {path: _split_of(path.relative_to(folder)) for path in data}
    if not any(split_of.values()):
        split_of = dict.fromkeys(data, "train")
    if data and split not in split_of.values():
        splits = sorted(set(filter(None, split_of.values())))
        raise ValueError(f"Cannot load the split {split!r} of the folder {folder}: its splits are {splits}.")
    for path in found:
        if not split_of.get(path):
            report.note("skipped_files", str(path))
    return [path for path in data if split_of[path] == split]


def _split_of(path: Path) -> str | None:
    """By the first word of the path that names one. The Hub's `data/NAME-00000-of-00002` may have any name."""
    if shard := re.match(r"data/(\w+)-\d{5}-of-\d{5}", path.as_posix()):
        return shard[1]
    return next((_SPLITS[word] for word in re.findall("[a-z]+", path.as_posix().lower()) if word in _SPLITS), None)
