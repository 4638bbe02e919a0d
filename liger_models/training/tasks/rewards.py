"""The user's reward functions: finding them, calling them as TRL does, and turning rewards into advantages."""

import asyncio
import copy
import functools
import importlib
import importlib.util
import inspect
import math
import sys
import threading
import traceback
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

_ALWAYS_GIVEN = ("prompts", "completions", "completion_ids", "trainer_state")
_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
STD_FLOOR = 1e-4


class RewardError(ValueError):
    """A reward function failed. The weights are still those of the last step."""


class Rewards:
    """`columns` are those of the data, which a function may ask for by name."""

    def __init__(self, given: Sequence[str | Callable[..., Any]], columns: Collection[str]) -> None:
        self.columns = [name for name in columns if name not in ("prompt", *_ALWAYS_GIVEN)]
        self.functions: dict[str, Callable[..., Any]] = {}
        files: dict[Path, ModuleType] = {}
        for item in given:
            function = _find(item, files) if isinstance(item, str) else item
            if not callable(function):
                raise ValueError(f"--reward {item} is not a function, but of type {type(function).__name__}.")
            name = item.rpartition(":")[2] if isinstance(item, str) else getattr(item, "__name__", type(item).__name__)
            name += f"_{len(self.functions) + 1}" * (name in self.functions)
            self.functions[name] = function

    def require(self, columns: Collection[str], which: str) -> None:
        """Raises if a function needs an argument that rows with these `columns` do not give."""
        offered = [*_ALWAYS_GIVEN, *(name for name in self.columns if name in columns)]
        for name, function in self.functions.items():
            for parameter in inspect.signature(function).parameters.values():
                required = parameter.default is parameter.empty and parameter.kind not in _VARIADIC
                if required and parameter.name not in offered:
                    raise ValueError(
                        f"The reward function {name} needs `{parameter.name}`, which is not a column of the {which}. "
                        f"It can have {', '.join(offered)}."
                    )

    def __call__(
        self, rows: Sequence[Mapping[str, Any]], completions: Sequence[Any], answers: Sequence[list[int]], state: Any
    ) -> list[list[float]]:
        """[answers, functions], with NaN where a function gave None."""
        if not rows:
            return []
        given = {name: [row.get(name) for row in rows] for name in self.columns} | {
            "prompts": [row["prompt"] for row in rows],
            "completions": completions,
            "completion_ids": answers,
            "trainer_state": state,
        }
        table = [_call(name, function, given, len(rows)) for name, function in self.functions.items()]
        return [list(row) for row in zip(*table, strict=True)]


def find_rewards(given: Sequence[str | Callable[..., Any]], corpora: Sequence[Any]) -> Rewards:
    """Checks the functions' arguments against the columns of the training data, and of any evaluation data."""
    columns = [dict.fromkeys(str(name) for row in corpus.notes for name in row) for corpus in corpora]
    rewards = Rewards(given, {name: None for names in columns for name in names})
    for names, which in zip(columns, ("data", "evaluation data"), strict=False):
        rewards.require(names, which)
    return rewards


def _find(spec: str, files: dict[Path, ModuleType]) -> Any:
    place, _, name = spec.rpartition(":")
    if not place or not name:
        raise ValueError(f"--reward takes FILE.py:FUNCTION or MODULE:FUNCTION, not {spec!r}.")
    path = Path(place).expanduser().resolve()
    if path.suffix == ".py" and not path.is_file():
        raise FileNotFoundError(f"--reward: there is no file {path}.")
    with _user_code(f"--reward {spec}: importing {place}"):
        if path.suffix == ".py" and path not in files:
            files[path] = _run_file(path)
        module = files.get(path) or importlib.import_module(place)
    if not hasattr(module, name):
        own = [key for key, value in vars(module).items() if inspect.isfunction(value)]
        raise ValueError(f"--reward: {place} has no {name}. Its functions are: {', '.join(own) or 'none'}.")
    return getattr(module, name)


def _run_file(path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(f"_rewards_{path.stem}", path)
    assert spec is not None and spec.loader is not None
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # like a script, it may import the files beside it
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@contextmanager
def _user_code(what: str) -> Iterator[None]:
    """It may raise anything, and a `sys.exit(0)` in it must not end the run as a success."""
    try:
        yield
    except KeyboardInterrupt:
        raise
    except BaseException as error:
        raise RewardError(f"{what} failed with {_describe(error)}") from error


def _describe(error: BaseException) -> str:
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename != __file__]
    frames = [frame for frame in frames if "importlib" not in frame.filename]
    place = f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else ""
    return f"{type(error).__name__}: {error}{place}."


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


def _call(name: str, function: Callable[..., Any], given: dict[str, Any], count: int) -> list[float]:
    parameters = inspect.signature(function).parameters
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    keywords = copy.deepcopy({key: value for key, value in given.items() if takes_all or key in parameters})
    with _user_code(f"The reward function {name}"):
        returned = function(**keywords)
        if inspect.iscoroutine(returned):
            returned = asyncio.run_coroutine_threadsafe(returned, _event_loop()).result()
        if isinstance(returned, Iterator):  # a generator's code runs only now
            returned = list(returned)
    try:
        values = [None if value is None else float(value) for value in returned]
    except (TypeError, ValueError):
        values = []
    finite = all(value is None or math.isfinite(value) for value in values)
    if len(values) != count or isinstance(returned, str | Mapping) or not finite:
        raise RewardError(
            f"The reward function {name} should return a finite number, or None, for each of {count} completions, "
            f"but returned {returned!r:.100}."
        )
    return [math.nan if value is None else value for value in values]


def _mean_and_std(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Of each row's numbers that are not NaN, as columns. Too few of them give 0."""
    count = (~np.isnan(values)).sum(1, keepdims=True)
    mean = np.nansum(values, 1, keepdims=True) / np.maximum(count, 1)
    return mean, np.sqrt(np.nansum((values - mean) ** 2, 1, keepdims=True) / np.maximum(count - 1, 1))


def total_rewards(table: np.ndarray, weights: Sequence[float]) -> np.ndarray:
    """[answers, functions] → each answer's weighted sum; NaN if no function scored it."""
    return np.where(np.isnan(table).all(1), np.nan, np.nansum(table * np.array(weights or [1.0]), 1))


def advantages(groups: np.ndarray, scale: str) -> np.ndarray:
    """[prompts, answers] rewards → flat advantages. An answer without a reward has none."""
    mean, std = _mean_and_std(groups)
    spread = _mean_and_std(groups.reshape(1, -1))[1] if scale == "batch" else std
    return np.nan_to_num((groups - mean) / (1.0 if scale == "none" else spread + STD_FLOOR)).flatten()


def reward_metrics(groups: np.ndarray, table: np.ndarray, names: Collection[str]) -> dict[str, float | None]:
    columns = {("reward", "reward_std"): groups.flatten()}
    columns |= {(f"rewards/{name}/mean", f"rewards/{name}/std"): table[:, i] for i, name in enumerate(names)}
    metrics: dict[str, float | None] = {}
    for keys, values in columns.items():
        if not np.isnan(values).all():
            metrics |= zip(keys, (x.item() for x in _mean_and_std(values[None])), strict=True)
    return metrics | {"frac_reward_zero_std": float(np.isclose(_mean_and_std(groups)[1], 0).mean())}
