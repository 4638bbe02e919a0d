"""Atomic writes: files go to a staging folder, are synced to disk, and only then are renamed into place."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError


@contextmanager
def staged(folder: Path, name: str, index: str | None = None) -> Iterator[Path]:
    """Yields the staging folder `folder / name`. If the block succeeds, its files replace those of `folder`.

    Several renames are not one step. So the file `index` is removed first and renamed last: a kill in between leaves
    a folder that fails to load, never a mix of old and new shards.
    """
    staging = folder / name
    try:
        shutil.rmtree(staging, ignore_errors=True)  # left by a killed process
        staging.mkdir(parents=True)
        yield staging
        files = _sync_files(staging)
    except BaseException as error:
        shutil.rmtree(staging, ignore_errors=True)
        if isinstance(error, OSError | SafetensorError):
            raise OSError(f"Could not save to {folder} ({error}). Any earlier files there are unchanged.") from error
        raise
    if index:
        (folder / index).unlink(missing_ok=True)
    for path in sorted(files, key=lambda path: path.name == index):
        target = folder / path.relative_to(staging)
        target.parent.mkdir(exist_ok=True)
        path.replace(target)
    shutil.rmtree(staging)


def rename_folder(staging: Path, folder: Path) -> None:
    """Renames a staging folder that several processes have filled, so that `folder` appears whole or not at all."""
    for parent in {path.parent for path in _sync_files(staging)}:
        _sync_folder(parent)
    staging.rename(folder)
    _sync_folder(folder.parent)


def _sync_files(folder: Path) -> list[Path]:
    files = list(filter(Path.is_file, folder.rglob("*")))
    for path in files:
        with path.open("rb+") as file:
            os.fsync(file.fileno())
    return files


def _sync_folder(folder: Path) -> None:
    if os.name == "posix":  # Windows cannot open a folder
        descriptor = os.open(folder, os.O_RDONLY)
        os.fsync(descriptor)
        os.close(descriptor)
