"""Keeps tokenized data sets for later runs, outside any run's folder. An entry's key covers all that it came from."""

import hashlib
import marshal
import os
import shutil
import tempfile
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import jinja2
import tokenizers
from huggingface_hub import constants

from liger_models.data import blocks
from liger_models.data.corpus import Encoded
from liger_models.data.encoding import Encoder
from liger_models.data.report import Report

_DAYS_KEPT = 30  # since an entry was last used
_KEY_LENGTH = 32
_INDEX = "index"  # written last, so a folder without one is unfinished
_CODE = ("data/*.py", "tokenizer/*.py", "images/*.py", "training/tasks/rows.py")


def root() -> Path | None:
    name = os.environ.get("LIGER_MODELS_CACHE", Path(constants.HF_HOME, "liger_models"))
    return Path(name, "tokens").expanduser().absolute() if name else None


def key(encoder: Encoder, origins: Sequence[Any]) -> str | None:
    """`origins` are the paths and texts that settle the rows. With a None among them, the rows are not to be kept."""
    if None in origins or not root():
        return None
    stamps = [_stamp(origin) if isinstance(origin, Path) else origin for origin in origins]
    digest, package = hashlib.sha256(ascii(stamps).encode()), Path(__file__).parents[1]
    for path in sorted(path for pattern in _CODE for path in package.glob(pattern)):
        digest.update(path.read_bytes())
    digest.update(f"{tokenizers.__version__} {jinja2.__version__} {encoder.describe()}".encode(errors="surrogatepass"))
    return digest.hexdigest()[:_KEY_LENGTH]


def find(key: str) -> tuple[Path, Encoded] | None:
    for index in sorted(folder.glob(f"{key}-*/{_INDEX}")) if (folder := root()) else ():
        with suppress(OSError, ValueError, EOFError, TypeError):  # damaged, or another user's
            found, block = marshal.loads(index.read_bytes()), blocks.load(index.parent)
            if found["sizes"] == list(map(len, block)) and found["images"] == _stamps(found["image_files"]):
                with suppress(OSError):
                    os.utime(index.parent)
                return index.parent, Encoded(block, found["notes"], Report.from_dict(found["report"]), found["hash"])
    return None


@contextmanager
def new_entry(key: str | None) -> Iterator[Path | None]:
    """A folder that only this user can read, or None if there can be none. It is deleted unless `finish` kept it."""
    entry = None
    if key and (folder := root()):
        with suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
            # Deleting more to make room would crash a run that maps the entry from another node.
            if _prune(folder) < shutil.disk_usage(folder).free:
                entry = Path(tempfile.mkdtemp(prefix=f"{key}-", dir=folder))
    try:
        yield entry
    finally:
        if entry and not is_kept(entry):
            shutil.rmtree(entry, ignore_errors=True)


def finish(entry: Path, encoded: Encoded) -> None:
    """Keeps the entry, unless the notes hold objects: `marshal` takes plain values only, and runs no code."""
    files = sorted(encoded.report.image_files)
    index: dict[str, Any] = {"report": replace(encoded.report, image_files=set()).to_dict()}
    index |= {"notes": encoded.notes, "hash": encoded.fingerprint, "sizes": list(map(len, encoded.block))}
    index |= {"image_files": files, "images": _stamps(files)}
    with suppress(OSError, ValueError):
        (draft := entry / f"{_INDEX}.partial").write_bytes(marshal.dumps(index, 4))
        draft.rename(entry / _INDEX)


def is_kept(entry: Path) -> bool:
    return os.access(entry / _INDEX, os.R_OK)


def _prune(folder: Path) -> int:
    """Deletes old entries, and what killed runs left. Returns the bytes of the rest."""
    size = 0
    for entry in folder.glob(f"{'[0-9a-f]' * _KEY_LENGTH}-*"):
        with suppress(OSError):  # another user's, or another run is deleting it
            files = [path.stat() for path in (entry, *entry.iterdir())]
            days = (time.time() - max(file.st_mtime for file in files)) / 86400
            if days > (_DAYS_KEPT if is_kept(entry) else 1):
                shutil.rmtree(entry)
            else:
                size += sum(file.st_size for file in files)
    return size


def _stamps(files: Iterable[str]) -> str:
    return hashlib.sha256(ascii([_stamp(Path(name)) for name in files]).encode()).hexdigest()


def _stamp(path: Path) -> tuple[Any, ...]:
    """As git tells whether a file has changed. No copy or edit can keep the time of its last change of status."""
    try:
        status = path.stat()
    except OSError:
        return (str(path.absolute()),)
    return str(path.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns
