"""Tells a request for evaluation from the defaults of its settings, which every run's settings.json holds."""

from collections.abc import Sequence
from typing import Any

# Giving one of these asks for evaluation, unless it has the value here.
_ASKING: dict[str, Any] = {"dataset_test_split": "test", "load_best_model_at_end": False}
_ASKING |= dict.fromkeys(["eval_dataset", "eval_strategy", "eval_steps", "test_split_size"])
_ASKING |= dict.fromkeys(["metric_for_best_model", "greater_is_better", "early_stopping_patience"])
_RECORDED = {"eval_strategy": "steps", "eval_steps": 0.25}


def imply_do_eval(sources: Sequence[dict[str, Any]], unset: object = None) -> None:
    """Sets `do_eval` in each source (a config file, the flags, the keywords) that asks for evaluation in another way.

    Later sources override earlier ones. `unset` is how they spell a null.
    """
    for index, values in enumerate(sources):
        given = {name: value for name, value in values.items() if value is not None and value is not unset}
        if _asks(given, names_its_data="eval_dataset" in values):
            values["do_eval"] = True
        elif "eval_dataset" in values:  # `--eval-dataset none` takes back an earlier request
            for earlier in sources[:index]:
                earlier.pop("do_eval", None)


def _asks(given: dict[str, Any], names_its_data: bool) -> bool:
    """A settings.json names `eval_dataset` even as a null, and beside that the default schedule is no request."""
    strategy = given.get("eval_strategy")
    if "do_eval" in given:  # as in transformers, a strategy overrides it
        return strategy in ("steps", "epoch") and not names_its_data
    silent = _ASKING | (_RECORDED if names_its_data else {})
    asking = [name for name in silent if name in given and (silent[name] is None or given[name] != silent[name])]
    return strategy != "no" and bool(asking)
