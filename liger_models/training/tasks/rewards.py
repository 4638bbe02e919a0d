"""The user's rewards: calling them as TRL does, and turning them into advantages."""

import copy
import inspect
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from liger_models.options import json_object
from liger_models.training.settings import TrainSettings
from liger_models.training.tasks import user_code
from liger_models.training.tasks.reward_models import RewardModel, names_a_model
from liger_models.training.tasks.user_code import RewardError

_ALWAYS_GIVEN = ("prompts", "completions", "completion_ids", "trainer_state")
_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
STD_FLOOR = 1e-4


class Rewards:
    """`columns` are those of the data, which a function may ask for by name."""

    def __init__(self, given: Sequence[str | Callable[..., Any]], columns: Collection[str]) -> None:
        self.columns = [name for name in columns if name not in ("prompt", *_ALWAYS_GIVEN)]
        self.functions: dict[str, Callable[..., Any]] = {}
        for name, function in (user_code.find_function(item, "--reward") for item in given):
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


def find_rewards(settings: TrainSettings, corpora: Sequence[Any], device: torch.device) -> Rewards:
    """Checks the functions' arguments against the columns of the training data, and of any evaluation data.

    Reward models are loaded now, so that the step is planned for the memory that they leave.
    """
    device = torch.device("meta") if settings.dry_run else device
    variables = json_object("chat_template_kwargs", settings.chat_template_kwargs)
    given = [RewardModel(str(x), device, settings.dtype, variables) if names_a_model(x) else x for x in settings.reward]
    columns = [dict.fromkeys(str(name) for row in corpus.notes for name in row) for corpus in corpora]
    rewards = Rewards(given, {name: None for names in columns for name in names})
    for names, which in zip(columns, ("data", "evaluation data"), strict=False):
        rewards.require(names, which)
    return rewards


def _call(name: str, function: Callable[..., Any], given: dict[str, Any], count: int) -> list[float]:
    parameters = inspect.signature(function).parameters
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    keywords = copy.deepcopy({key: value for key, value in given.items() if takes_all or key in parameters})
    with user_code.blaming(f"The reward function {name}"):
        returned = function(**keywords)
        if inspect.iscoroutine(returned):
            returned = user_code.start(returned).result()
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
    least, most = np.fmin.reduce(groups, 1, keepdims=True), np.fmax.reduce(groups, 1, keepdims=True)
    mean = np.where(least == most, most, mean)  # the mean of equal numbers may round to another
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
