"""Settings as the fields of a dataclass, each with its flag, its help text and its rules."""

import difflib
import json
import math
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from decimal import Decimal
from pathlib import Path
from typing import Any, NamedTuple

UNSET = object()  # a file's null: the default again, whatever an earlier file says
TRUTHS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_LARGEST = 2**63 - 1  # of the numbers that torch takes as arguments


def option(default: Any, help: str, *, resume: str = "notice", **rules: Any) -> Any:
    """A field with its help text and its `rules`: `choices`, `least`, `below`, `most`, an `alias`, a new `group`.

    `resume` says what a change to it means for a resumed run: an "error", a "notice", nothing ("free"), or other
    "data", which is an error without --ignore-data-skip.
    `verbatim` text is never split at commas, and `none` or `auto` does not unset it.
    """
    return field(default=default, metadata={"help": help, "resume": resume, **rules})


@dataclass(frozen=True)
class Options:
    """The base of a group of `option` fields. It takes values as Python gives them, and checks their rules."""

    def __post_init__(self) -> None:
        for spec in fields(self):
            value = getattr(self, spec.name)
            if isinstance(value, os.PathLike):
                value = os.fspath(value)
            elif holds_json(spec.name) and isinstance(value, Mapping | list | tuple):
                value = json.dumps(dict(value) if isinstance(value, Mapping) else value, default=os.fspath)
            elif isinstance(spec.default, tuple):
                value = (value,) if isinstance(value, str | float | int) or callable(value) else tuple(value or ())
                value = _numbers(spec.name, value) if spec.type == tuple[float, ...] else value
            object.__setattr__(self, spec.name, value)
            check_option(spec.name, value, spec.metadata)

    def refuse(self, names: Iterable[str], reason: str) -> None:
        """Raises if any of these settings differs from its default."""
        for name in names:
            if getattr(self, name) != getattr(type(self), name):
                raise ValueError(f"{flag(name)} {reason}.")


class Source(NamedTuple):
    """What one config file sets, or without a `path`, the flags or keywords."""

    path: Path | None
    values: dict[str, Any]
    keys: dict[str, str]  # how each setting was spelt

    def place(self, name: str) -> str:
        key = self.keys.get(name, name)
        return f"{self.path}: {key}" if self.path else flag(key)


def merge(layers: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    """Later values override earlier ones."""
    merged = {name: value for values in layers for name, value in values.items()}
    return {name: value for name, value in merged.items() if value is not UNSET}


def _numbers(name: str, values: tuple[Any, ...]) -> tuple[float, ...]:
    try:
        if all(math.isfinite(float(value)) for value in values):
            return tuple(map(float, values))
    except (TypeError, ValueError):
        pass
    raise ValueError(f"{flag(name)} takes numbers, not {' '.join(map(str, values))}.")


def holds_json(name: str) -> bool:
    """Whether a setting is nested. Its field holds JSON text, as a flag gives it."""
    return name.endswith("_kwargs") or name in ("datasets", "dataset_mixture")


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def check_option(name: str, value: Any, rules: Mapping[str, Any]) -> None:
    if value is None:
        return
    if "choices" in rules:
        for item in value if isinstance(value, tuple) else (value,):
            if item not in rules["choices"]:
                raise ValueError(f"{flag(name)} takes one of {', '.join(rules['choices'])}, not {item!r}.")
    if "least" in rules:
        least, below = rules["least"], rules.get("below", math.inf)
        if not (isinstance(value, int | float) and least <= value < below):
            limit = f" and below {below}" if below < math.inf else ""
            raise ValueError(f"{flag(name)} must be a number of at least {least}{limit}, not {value!r}.")
        if value > (most := rules.get("most", _LARGEST)) and below == math.inf:
            raise ValueError(f"{flag(name)} must be a number of at most {most:,}, not {Decimal(value):.4g}.")
    if name.endswith("_steps") and value > 1 and value % 1:
        raise ValueError(f"{flag(name)} is a whole number of steps or a fraction below 1, not {value}.")


def json_object(name: str, text: str | None) -> dict[str, Any]:
    """The value of a flag such as --chat-template-kwargs."""
    try:
        return {**json.loads(text or "{}")}
    except (ValueError, TypeError, RecursionError):
        raise ValueError(f"{flag(name)} takes a JSON object, not {text}") from None


def suggest(word: str, names: Iterable[str]) -> str:
    """A sentence to add to the complaint about an unknown name, if it is likely a typo: a few letters are off."""
    word, spellings = word.lstrip("-"), {name.lstrip("-"): name for name in names}
    for name in difflib.get_close_matches(word, spellings, cutoff=0.8):
        same = sum(block.size for block in difflib.SequenceMatcher(None, word, name).get_matching_blocks())
        if max(len(word), len(name)) - same <= 3:
            return f" Did you mean {spellings[name]}?"
    return ""


def raise_all(problems: Sequence[str]) -> None:
    """Raises one error that lists them, if there are any."""
    if len(problems) > 1:
        raise ValueError("\n  ".join([f"the settings have {len(problems)} problems:", *problems]))
    if problems:
        raise ValueError(problems[0])
