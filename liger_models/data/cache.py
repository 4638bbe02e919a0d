"""Keeps tokenized data sets for later runs, outside any run's folder. An entry's key covers all that it came from."""

import hashlib
import io
import os
import pickle
import shutil
import tempfile
import time
from collections.abc import Iterable, Iterator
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
_INDEX = "index"  # written last, so a folder without one is unfinished
_CODE = ("data/*.py", "tokenizer/*.py", "images/*.py", "training/tasks/rows.py")


def root() -> Path | None:
    name = os.environ.get("LIGER_MODELS_CACHE", Path(constants.HF_HOME, "liger_models"))
    return Path(name, "tokens").expanduser().absolute() if name else None


def key(encoder: Encoder, origins: Iterable[Any]) -> str | None:
    """`origins` are paths and plain values that settle the rows. None if one is None, or is not plain."""
    digest, package = hashlib.sha256(), Path(__file__).parents[1]
    try:
        for origin in origins:
            if origin is None:
                return None
            digest.update(_Pickler.dumps(_stamp(origin) if isinstance(origin, Path) else origin, memo=False))
    except (ValueError, RecursionError):
        return None
    for path in sorted(path for pattern in _CODE for path in package.glob(pattern)):
        digest.update(path.read_bytes())
    digest.update(f"{tokenizers.__version__} {jinja2.__version__} {encoder.describe()}".encode(errors="surrogatepass"))
    return digest.hexdigest()[:32]


def find(key: str) -> tuple[Path, Encoded] | None:
    for index in sorted(folder.glob(f"{key}-*/{_INDEX}")) if (folder := root()) else ():
        with suppress(OSError, ValueError, EOFError, pickle.UnpicklingError):  # damaged, or another user's
            found, block = _Unpickler(io.BytesIO(index.read_bytes())).load(), blocks.load(index.parent)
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
            entry = Path(tempfile.mkdtemp(prefix=f"{key}-", dir=folder))
            for old in folder.glob(f"{'[0-9a-f]' * len(key)}-*"):
                if old.stat().st_mtime < time.time() - _DAYS_KEPT * 86400:
                    shutil.rmtree(old, ignore_errors=True)
    try:
        yield entry
    finally:
        if entry and not is_kept(entry):
            shutil.rmtree(entry, ignore_errors=True)


def finish(entry: Path, encoded: Encoded) -> None:
    """Keeps the entry, unless the notes hold objects: no class is ever loaded from the cache."""
    files = sorted(encoded.report.image_files)
    index: dict[str, Any] = {"report": replace(encoded.report, image_files=set()).to_dict()}
    index |= {"notes": encoded.notes, "hash": encoded.fingerprint, "sizes": list(map(len, encoded.block))}
    index |= {"image_files": files, "images": _stamps(files)}
    with suppress(OSError, ValueError):
        (draft := entry / f"{_INDEX}.partial").write_bytes(_Pickler.dumps(index, memo=True))
        draft.rename(entry / _INDEX)


def is_kept(entry: Path) -> bool:
    return os.access(entry / _INDEX, os.R_OK)


class _Pickler(pickle.Pickler):
    """Of plain values alone. Unlike JSON it keeps bytes, tuples and the types of keys."""

    @classmethod
    def dumps(cls, value: Any, *, memo: bool) -> bytes:
        pickler = cls(file := io.BytesIO(), 4)
        pickler.fast = not memo  # with a memo, equal values may give different bytes
        pickler.dump(value)
        return file.getvalue()

    def reducer_override(self, value: Any) -> Any:
        raise ValueError(f"{type(value)} is not plain")


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        raise ValueError(f"{module}.{name} is not plain")


def _stamps(files: Iterable[str]) -> str:
    return hashlib.sha256(ascii([_stamp(Path(name)) for name in files]).encode()).hexdigest()


def _stamp(path: Path) -> tuple[Any, ...]:
    """As git tells whether a file has changed. No copy or edit can keep the time of its last change of status."""
    try:
        status = path.stat()
    except OSError:
        return (str(path.absolute()),)
    return str(path.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns
