"""Writes a checkpoint's small files, so that a full disk leaves the earlier ones as they were."""

import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from uuid import uuid4


def write_texts(folder: str | os.PathLike[str], texts: Mapping[str, str]) -> None:
    """`texts` maps file names to their content. No file is replaced until all are on the disk."""
    paths = [Path(folder, name).expanduser() for name in texts]
    partials = [path.with_name(f"{path.name}.{uuid4().hex}.partial") for path in paths]  # every rank may be saving
    try:
        for partial, text in zip(partials, texts.values(), strict=True):
            partial.parent.mkdir(parents=True, exist_ok=True)
            with partial.open("wb") as file:
                file.write(text.encode())
                file.flush()
                os.fsync(file.fileno())
    except BaseException as error:
        for partial in partials:
            with suppress(OSError):
                partial.unlink()
        if isinstance(error, OSError):
            raise OSError(f"Could not save to {folder} ({error}). Any earlier files there are unchanged.") from error
        raise
    for partial, path in zip(partials, paths, strict=True):
        partial.replace(path)
