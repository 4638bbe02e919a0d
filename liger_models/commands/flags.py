"""Turns a command line, and the files that `--config` names, into a settings dataclass."""

import argparse
import json
import re
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import MISSING, Field, fields
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, get_args, get_origin

from liger_models.commands.config_file import read_config
from liger_models.options import flag, holds_json, suggest

Given = list[tuple[Path | None, dict[str, Any]]]  # each config file with its values, and last None with the flags'
UNSET = object()  # a file's null: the default again, whatever an earlier file says
_TRUTHS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_DATA_FLAGS = ("dataset", "eval_dataset")  # people repeat these to add a file, and scripts to replace one
_WANTED = {bool: "true or false", int: "a whole number", float: "a number", str: "one name"}


def merge(given: Given) -> dict[str, Any]:
    """Flags override config files, as later files do."""
    merged = {name: value for _, values in given for name, value in values.items()}
    return {name: value for name, value in merged.items() if value is not UNSET}


def parse(
    settings_class: type, argv: Sequence[str], *, prog: str, description: str | None, merge: Callable = merge
) -> Any:
    """Builds `settings_class`, whose fields come from `option`. A command may have its own `merge`."""
    specs = {name: spec for spec in fields(settings_class) for name in _names(spec)}
    try:
        known, unknown = _parser(settings_class, prog, description).parse_known_args(list(map(_hyphenate, argv)))
    except argparse.ArgumentError as error:
        raise ValueError(f"{error}. See {prog} --help.") from None
    if unknown:
        word = unknown[0].partition("=")[0]
        hint = suggest(word.lower(), map(flag, [*specs, "config"]))
        raise ValueError(f"{word} is not a flag.{hint} See {prog} --help.")
    flags = vars(known)
    given: Given = [(path, _read(path, specs)) for path in flags.pop("config", ())]
    for name in flags.keys() & _DATA_FLAGS:
        *earlier, flags[name] = flags[name]
        if set(earlier) - {flags[name]}:
            advice = "For several files, give their folder, or a pattern in quotes: 'data/*.jsonl'."
            warnings.warn(f"{flag(name)} is repeated, so only {flags[name]} is used. {advice}", stacklevel=1)
    values = merge([*given, (None, {name: _convert(value, specs[name], flag(name)) for name, value in flags.items()})])
    for spec in fields(settings_class):
        if spec.default is MISSING and spec.name not in values:
            raise ValueError(f"{flag(spec.name)} is required: {spec.metadata['help']}. See {prog} --help.")
    return settings_class(**values)


def _read(path: Path, specs: dict[str, Field]) -> dict[str, Any]:
    values = {}
    for key, value in read_config(path).items():
        if (name := key.lstrip("-").replace("-", "_").lower()) not in specs:
            raise ValueError(f"{path}: {key} is not a setting.{suggest(name, specs)}")
        if specs[name].name in values:
            raise ValueError(f"{path}: {key} is also set under another spelling.")
        values[specs[name].name] = UNSET if value in (None, "None") else _convert(value, specs[name], f"{path}: {key}")
    return values


def _names(spec: Field) -> list[str]:
    return [spec.name, spec.metadata["alias"]] if "alias" in spec.metadata else [spec.name]


def _parser(settings_class: type, prog: str, description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog,
        usage="%(prog)s [--config FILE] [flags]",
        description=description,
        epilog="Flags take hyphens or underscores. A switch takes true or false, and --no-NAME turns it off.",
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
        exit_on_error=False,
    )
    text = "YAML or JSON, with the flags' names as keys; a later --config overrides an earlier one's keys"
    parser.add_argument(
        "--config", metavar="FILE", action="append", type=lambda name: Path(name).expanduser(), help=text
    )
    group: Any = parser
    for spec in fields(settings_class):
        rules, kinds = spec.metadata, _kinds(spec)
        if "group" in rules:
            group = parser.add_argument_group(rules["group"])
        text = rules["help"]
        if spec.default is not MISSING and spec.default not in (None, False, ()):
            text += f"; default: {str(spec.default).lower()}"
        shape: dict[str, Any] = {"metavar": "|".join(rules.get("choices", ["X"]))}
        if spec.name in _DATA_FLAGS:
            shape |= {"action": "append"}
        if tuple in kinds:
            shape |= {"nargs": "+", "action": "extend"}
        if bool in kinds:
            shape |= {"nargs": "?", "const": True}
            group.add_argument(flag("no_" + spec.name), dest=spec.name, action="store_false", help=argparse.SUPPRESS)
        group.add_argument(*map(flag, _names(spec)), help=text, **shape)
    return parser


def _hyphenate(word: str) -> str:
    name, equals, value = word.partition("=")
    return name.replace("_", "-") + equals + value if re.fullmatch(r"--[\w-]+", name) else word


def _kinds(spec: Field) -> list[Any]:
    options = get_args(spec.type) if isinstance(spec.type, UnionType) else [spec.type]
    return [get_origin(kind) or kind for kind in options]


def _convert(value: Any, spec: Field, place: str) -> Any:
    """Reads a flag's text or a config file's value as the field's type."""
    kinds, verbatim, text = _kinds(spec), spec.metadata.get("verbatim"), str(value)
    words = value if isinstance(value, list) else [value]
    if isinstance(value, dict | list) and holds_json(spec.name):
        return json.dumps(value)
    if any(isinstance(word, list | dict) for word in words):
        raise ValueError(f"{place} takes no nested names or lists. Put quotes around text that holds `: `.")
    if tuple in kinds:
        return tuple(map(str, words) if verbatim else " ".join(map(str, words)).replace(",", " ").split())
    if text.lower() in spec.metadata.get("choices", ()):
        return text.lower()
    if text.lower() in ("auto", "none") and NoneType in kinds and not verbatim:
        return None
    if bool in kinds and text.lower() in _TRUTHS:
        return _TRUTHS[text.lower()]
    if str in kinds and isinstance(value, str | int) and text:
        return text
    with suppress(ValueError):
        number = int(text) if text.isdigit() else float(text)  # a float would round a large seed
        if number % 1 == 0 and (int in kinds or float in kinds):
            return int(number)
        if float in kinds:
            return number
        if bool in kinds and number in (0, 1):
            return bool(number)
    wanted = ", or ".join(_WANTED[kind] for kind in kinds if kind in _WANTED)
    raise ValueError(f"{place} takes {wanted}, not {value!r}.")
