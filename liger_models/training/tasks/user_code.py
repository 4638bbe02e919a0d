"""Finding and running the user's own functions: rewards and tools."""

import asyncio
import functools
import importlib
import importlib.util
import inspect
import sys
import threading
import traceback
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from pathlib import Path
from types import ModuleType
from typing import Any

Function = Callable[..., Any]


class RewardError(ValueError):
    """A reward failed, or a file of functions could not be imported. The weights are still those of the last step."""


def find_function(item: str | Function, flag: str) -> tuple[str, Function]:
    """The name and the function that a value of `flag` stands for."""
    function = _find(item, flag) if isinstance(item, str) else item
    if not callable(function):
        raise ValueError(f"{flag} {item} is not a function, but of type {type(function).__name__}.")
    name = item.rpartition(":")[2] if isinstance(item, str) else getattr(item, "__name__", type(item).__name__)
    return name, function


def _find(spec: str, flag: str) -> Any:
    place, _, name = spec.rpartition(":")
    if not place or not name:
        raise ValueError(f"{flag} takes FILE.py:FUNCTION or MODULE:FUNCTION, not {spec!r}.")
    path = Path(place).expanduser().resolve()
    if path.suffix == ".py" and not path.is_file():
        raise FileNotFoundError(f"{flag}: there is no file {path}.")
    with blaming(f"{flag} {spec}: importing {place}"):
        module = _run_file(path, path.read_bytes()) if path.suffix == ".py" else importlib.import_module(place)
    if not hasattr(module, name):
        own = [key for key, value in vars(module).items() if inspect.isfunction(value)]
        raise ValueError(f"{flag}: {place} has no {name}. Its functions are: {', '.join(own) or 'none'}.")
    return getattr(module, name)


@functools.cache
def _run_file(path: Path, source: bytes) -> ModuleType:
    """Once for each version of a file, so that its rewards and tools share its variables."""
    spec = importlib.util.spec_from_file_location(f"_rewards_{path.stem}", path)
    assert spec is not None and spec.loader is not None
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # like a script, it may import the files beside it
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@contextmanager
def blaming(what: str) -> Iterator[None]:
    """User code may raise anything, and a `sys.exit(0)` in it must not end the run as a success."""
    try:
        yield
    except KeyboardInterrupt:
        raise
    except BaseException as error:
        raise RewardError(f"{what} failed with {_describe(error)}") from error


def _describe(error: BaseException) -> str:
    frames = list(traceback.extract_tb(error.__traceback__))
    ours = str(Path(__file__).parent)
    frames = [frame for frame in frames if not frame.filename.startswith(ours) and "importlib" not in frame.filename]
    place = f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else ""
    return f"{type(error).__name__}: {error}{place}."


def start(coroutine: Coroutine[Any, Any, Any]) -> Future[Any]:
    return asyncio.run_coroutine_threadsafe(coroutine, _event_loop())


@functools.cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One for all calls, since a function's semaphores and clients are bound to it. A notebook's own is busy."""
    loop = asyncio.new_event_loop()

    def serve() -> None:
        while True:
            with suppress(SystemExit, KeyboardInterrupt):  # these stop the loop before it hands them to the caller
                loop.run_forever()

    threading.Thread(target=serve, daemon=True).start()
    return loop
