"""Reads and writes a checkpoint's small text files."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from uuid import uuid4

from liger_models.weights.atomic import staged


def read_json(path: Path) -> dict[str, Any]:
    """The object in a JSON file, in any Unicode encoding."""
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON ({error}). Fix it, or download it again.") from error
    if not isinstance(content, dict):
        raise ValueError(f"{path} must hold a JSON object, not a {type(content).__name__}.")
    return content


def write_texts(folder: str | os.PathLike[str], texts: Mapping[str, str | bytes]) -> None:
    """`texts` maps file names to their content. No file is replaced until all are on the disk."""
    with staged(Path(folder).expanduser(), f".{uuid4().hex}.partial") as staging:  # several ranks may be saving
        for name, text in texts.items():
            (staging / name).parent.mkdir(exist_ok=True)
            (staging / name).write_bytes(text if isinstance(text, bytes) else text.encode())
