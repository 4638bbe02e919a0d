"""Finds the files of a pattern, or of a split in a plain folder, so that they read as they do when named one by one.

`datasets` would guess types ("007" becomes 7), part a text at every line, and refuse files whose columns differ.
"""

import glob
import os
import re
from collections import deque
from collections.abc import Iterable, Iterator
from pathlib import Path

from liger_models.data.report import Report
from liger_models.data.splits import in_doubt, splits_of
from liger_models.data.unused import MEDIA

_ROWS = re.compile(r"\.(jsonl?|ndjson|csv|tsv)(\.(gz|bz2|xz))?$", re.IGNORECASE)
_TEXT = re.compile(r"(?!readme\.|license\.).*\.(txt|md)(\.(gz|bz2|xz))?$", re.IGNORECASE)
_ABOUT = re.compile(r"(readme|licen[cs]e)(\.|$)", re.IGNORECASE)
_NEEDS_DATASETS = re.compile(r"(dataset_dict\.json|dataset_infos\.json|metadata\.(csv|jsonl)|.*\.(parquet|arrow|tar))$")
_NOT_DATA = ("config.json", "dataset_info.json", "dataset_infos.json")
_LITTER = (".", "__pycache__", "__MACOSX")


def files_of_split(folder: Path, split: str, report: Report) -> list[Path]:
    """In sorted order. Empty if the folder, or a split such as `train[:10]`, needs `datasets`."""
    if not split.isidentifier() or _has_configs(folder):
        return []
    found: list[Path] = []
    root, set_aside = folder.resolve(), list[Path]()
    for parent in _folders(folder, (".", "__"), found):
        for path in parent.iterdir():
            if path.name.startswith("__") and not path.name.startswith(_LITTER):
                set_aside.append(path)
            if path.name.startswith((".", "__")) or MEDIA.match(path.name) or path.is_dir():
                continue
            if _NEEDS_DATASETS.match(path.name) and parent.resolve() == root / parent.relative_to(folder):
                return []  # but not for a file in a linked folder, where `datasets` may not look
            if _ROWS.search(path.name) or not _ABOUT.match(path.name):
                _refuse_dangling(path)
                found.append(path)
    found.sort()
    data = [path for path in found if (_ROWS.search(path.name) or _TEXT.match(path.name)) and path.is_file()]
    data = [path for path in data if path.name not in _NOT_DATA]
    data = [path for path in data if _ROWS.search(path.name)] or data
    inside = splits_of([path.relative_to(folder) for path in data])
    split_of = {folder / path: name for path, name in inside.items()}
    if data and split not in split_of.values():
        splits = sorted(set(filter(None, split_of.values())))
        raise ValueError(f"Cannot load the split {split!r} of the folder {folder}: {other_splits(split, splits)}.")
    doubtful = {folder / path for path in in_doubt(inside, split)}
    for path in sorted([*found, *set_aside]) if data else ():
        if not split_of.get(path) or path in doubtful:
            report.note("two_splits" if split_of.get(path) == split else "skipped_files", str(path))
    return [path for path in data if split_of[path] == split]


def _has_configs(folder: Path) -> bool:
    card = folder / "README.md"
    return card.is_file() and b"\nconfigs:" in card.read_bytes()


def note_unread(folder: Path, listed: Iterable[str], report: Report) -> None:
    """Reports the data files that `datasets` has not `listed` for any split: it reads only the commonest kind."""
    read = {Path(name).resolve() for name in listed}
    for parent in () if _has_configs(folder) else _folders(folder, _LITTER, []):
        for path in sorted(parent.iterdir()):
            is_data = _ROWS.search(path.name) or path.suffix.lower() in (".parquet", ".arrow")
            if is_data and not (path.name.startswith(".") or path.name in _NOT_DATA or path.resolve() in read):
                report.note("skipped_files", str(path))


def other_splits(split: str, splits: list[str]) -> str:
    advice = [f". To evaluate on {name!r}, give `--dataset-test-split {name}`" for name in splits if split == "test"]
    return f"its splits are {splits}{''.join(advice[-1:])}"


def files_of_pattern(pattern: str, report: Report) -> list[Path]:
    """In sorted order."""
    skipped: list[Path] = []
    matches = [Path(match) for match in sorted(set(_glob(pattern, skipped)))]
    for path in matches:
        _refuse_dangling(path)
    skipped += [path for path in matches if not path.is_file() and not ("**" in pattern and path.is_dir())]
    for path in skipped:
        report.note("skipped_files", str(path))
    return [path for path in matches if path.is_file()]


def _glob(pattern: str, skipped: list[Path]) -> Iterator[str]:
    """`glob`'s own `**` follows a cycle of links round and round."""
    parts = Path(pattern).parts
    if "**" not in parts:
        yield from glob.glob(pattern)  # noqa: PTH207
        return
    at = parts.index("**")
    for top in filter(Path.is_dir, map(Path, glob.glob(str(Path(*parts[:at]))))):  # noqa: PTH207
        for folder in _folders(top, (".",), skipped):
            yield from _glob(str(Path(glob.escape(str(folder)), *parts[at + 1 :] or ["*"])), skipped)


def _folders(top: Path, hidden: tuple[str, ...], skipped: list[Path]) -> Iterator[Path]:
    """`top` and those in it, linked ones last. `skipped` gets those seen before, above `top`, or not readable."""
    waiting, seen = deque([top]), set(top.resolve().parents)
    while waiting:
        folder = waiting.popleft()
        if (real := folder.resolve()) in seen or (folder != top and not os.access(folder, os.R_OK | os.X_OK)):
            skipped.append(folder)
            continue
        seen.add(real)
        yield folder
        for path in sorted(folder.iterdir()):
            if not path.name.startswith(hidden) and path.is_dir():
                (waiting.append if path.is_symlink() else waiting.appendleft)(path)


def _refuse_dangling(path: Path) -> None:
    if not path.exists():
        raise FileNotFoundError(f"{path} is a link to {path.readlink()}, which is not there. Repair or remove it.")
