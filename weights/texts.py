"""Reads a checkpoint's small files, and writes them so that a full disk leaves the earlier ones as they were."""

import json
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any
from uuid import uuid4


def read_json(path: Path) -> dict[str, Any]:
    """The object in a JSON file, in any Unicode encoding."""
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON ({error}). Mend it, or download it again.") from error
    if not isinstance(content, dict):
        raise ValueError(f"{path} must hold a JSON object, not a {type(content).__name__}.")
    return content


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
