"""Lists the files of a pattern, or of one split of a folder.

They are read here, one by one, since `datasets` would guess types ("007" becomes 7) and split a text at every line.
"""

import glob
import re
from functools import cache
from pathlib import Path

from liger_models.data.report import Report

ROWS_FILE = re.compile(r"\.(jsonl?|ndjson|csv|tsv|parquet)(\.(gz|bz2|xz))?$", re.IGNORECASE)
TEXT_FILE = re.compile(r"\.(txt|md)(\.(gz|bz2|xz))?$", re.IGNORECASE)
_NEEDS_DATASETS = re.compile(r"(dataset_dict\.json|dataset_infos\.json|metadata\.(csv|jsonl)|.*\.(parquet|arrow|tar))$")
_NOT_DATA = re.compile(r"(readme|licen[cs]e)(\..*)?|config\.json|dataset_info\.json|.*\.(jpe?g|png|webp|gif|bmp|tiff?)")
_SPLITS = {"train": "train(ing)?", "validation": "val|valid|validation|dev", "test": "test(ing)?|eval|evaluation"}
_SHARD = re.compile(r"data/(\w+)-\d{5}-of-\d{5}")  # the Hub's, whose split may have any name


class SplitError(ValueError):
    """A data set's split cannot be loaded, as opposed to one of its rows being bad."""


def files_of_pattern(pattern: str) -> list[Path]:
    """In sorted order, without hidden files, and each once however many linked folders lead to it."""
    matches = map(Path, glob.glob(pattern, recursive=True))  # noqa: PTH207  (`Path.glob` follows no links)
    resolve, shortest_last = cache(Path.resolve), sorted(matches, key=lambda path: (-len(path.parts), path))
    once = {resolve(path.parent) / path.name: path for path in shortest_last}
    return sorted(path for path in once.values() if not path.is_dir())


def files_of_folder(folder: Path) -> list[Path]:
    found = files_of_pattern(f"{glob.escape(str(folder))}/**")
    return [path for path in found if not _NOT_DATA.fullmatch(path.name.lower())]


def has_configs(folder: Path) -> bool:
    return (card := folder / "README.md").is_file() and b"\nconfigs:" in card.read_bytes()


def files_of_split(folder: Path, split: str, report: Report) -> list[Path]:
    """Empty if the folder, or a split such as `train[:10]`, needs `datasets`."""
    found = files_of_folder(folder)
    if not split.isidentifier() or has_configs(folder) or any(_NEEDS_DATASETS.match(path.name) for path in found):
        return []
    data = [path for path in found if ROWS_FILE.search(path.name)] or [p for p in found if TEXT_FILE.search(p.name)]
    splits = {path: _split_of(path, folder) for path in data}
    splits = splits if any(splits.values()) else dict.fromkeys(data, "train")
    if data and split not in splits.values():
        names = sorted(set(filter(None, splits.values())))
        raise SplitError(f"Cannot load the split {split!r} of the folder {folder}: {other_splits(split, names)}.")
    for path in found if data else ():
        if splits.get(path) != split:
            report.note("skipped_files", str(path))
    return [path for path in data if splits[path] == split]


def other_splits(split: str, splits: list[str]) -> str:
    advice = [f". To evaluate on {name!r}, give `--dataset-test-split {name}`" for name in splits if split == "test"]
    return f"its splits are {splits}{''.join(advice[-1:])}"


def _split_of(path: Path, folder: Path) -> str | None:
    """The split that a word of the path names, as in `sft_train.jsonl`, `test/a.csv` or `TestSet.json`."""
    inside = path.relative_to(folder).as_posix()
    if shard := _SHARD.match(inside):
        return shard[1]
    parts = re.split("[/.]", inside.lower())  # a folder or a file with just a split's name decides
    exact = [part for part in parts if any(re.fullmatch(names, part) for names in _SPLITS.values())]
    inside = "/".join(exact) or inside
    words = " ".join(re.findall("[A-Z]?[a-z]+|[A-Z]+(?![a-z])", inside)).lower()
    named = [split for split, names in _SPLITS.items() if re.search(rf"\b({names})(data)?(sets?)?\b", words)]
    if len(named) > 1:
        raise ValueError(f"{path} names the splits {named}. Rename it, or give the files or their folder directly.")
    return named[0] if named else None
