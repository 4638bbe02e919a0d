"""Turns a command line, and the file that `--config` names, into a settings dataclass."""

import argparse
import os
import re
import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import MISSING, Field, fields
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, get_args, get_origin

from liger_models.commands.config_file import read_config
from liger_models.options import flag, suggest

_TRUTHS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_DATA_FLAGS = ("dataset", "eval_dataset")  # people repeat these to add a file, and scripts to replace one
_WANTED = {bool: "true or false", int: "a whole number", float: "a number", str: "one name"}
_UNSET = object()  # overrides an earlier file's value with the default, without asking for that value


def parse(
    settings_class: type,
    argv: Sequence[str],
    *,
    prog: str,
    description: str | None,
    complete: Callable[[dict[str, Any], Path | None], dict[str, Any]] | None = None,
) -> Any:
    """Builds `settings_class`, whose fields come from `option`. Flags override config files, as later files do.

    `complete` may add to the values. It also gets the run's record that gave `output_dir`, if one did.
    """
    specs = {spec.name: spec for spec in fields(settings_class)}
    specs |= {spec.metadata["alias"]: spec for spec in specs.values() if "alias" in spec.metadata}
    parser = _parser(fields(settings_class), prog, description)
    try:
        known, unknown = parser.parse_known_args([_hyphenate(word) for word in argv])
    except argparse.ArgumentError as error:
        raise ValueError(f"{error}. See {prog} --help.") from None
    if unknown:
        word = unknown[0].partition("=")[0]
        hint = suggest(word.lower(), map(flag, [*specs, "config"]))
        raise ValueError(f"{word} is not a flag.{hint} See {prog} --help.")
    given = vars(known)
    values: dict[str, Any] = {}
    recorded: set[str] = set()  # the names whose values a run wrote, not a person
    record = None
    for file in given.pop("config", ()):
        try:
            entries = read_config(Path(file).expanduser(), specs)
            read = {spec.name: _convert(value, spec, place) for spec, value, place in entries}
        except RecursionError:
            raise ValueError(
                f"{file} is nested too deeply. It must hold names and values, such as `seed: 1`."
            ) from None
        values |= read
        is_record = Path(file).name == "settings.json" and "overwrite_output_dir" in read
        recorded = recorded | read.keys() if is_record else recorded - read.keys()
        record = Path(file).expanduser() if is_record else record
    given |= {name: _last(name, given[name]) for name in _DATA_FLAGS if name in given}
    given = {name: _convert(value, specs[name], flag(name)) for name, value in given.items()}
    values = {name: value for name, value in (values | given).items() if value is not _UNSET}
    for spec in fields(settings_class):
        if "implied_by" in spec.metadata and values.get(spec.name) is False:
            values = _switch_off(spec, values, given, recorded)
    if complete:
        values = complete(values, record if "output_dir" in recorded - given.keys() else None)
    for spec in fields(settings_class):
        if spec.default is MISSING and spec.name not in values:
            raise ValueError(f"{flag(spec.name)} is required: {spec.metadata['help']}. See {prog} --help.")
    return settings_class(**values)


def _switch_off(spec: Field, values: dict[str, Any], given: dict[str, Any], recorded: set[str]) -> dict[str, Any]:
    """A switch that other settings imply is false. As a flag, it overrides the files' keys that depend on it.

    In a file it cannot, since a run records the switch as false beside the settings that imply it.
    """
    off = flag("no_" + spec.name)
    implying = [name for name in spec.metadata["implied_by"] if values.get(name)]
    if flagged := [flag(name) for name in implying if name in given and spec.name in given]:
        _note(f"{off} has no effect beside {' and '.join(flagged)}: {flag(spec.name)} is implied. Leave one side out.")
    elif spec.name in given:
        dependent = (*spec.metadata["implied_by"], *spec.metadata["needed_by"])
        if dropped := [name for name in dependent if values.get(name) and name not in given]:
            _note(f"{off} overrides {', '.join(dropped)} from --config.")
        return {name: value for name, value in values.items() if name not in dropped}
    elif implying and spec.name not in recorded:
        names = " and ".join(implying)
        _note(
            f"`{spec.name}: false` has no effect beside {names}: {flag(spec.name)} is implied. To turn it off, remove "
            f"{names}{'' if given.keys() & implying else f', or pass {off}'}."
        )
    return values


def _last(name: str, sources: list[str]) -> str:
    *earlier, last = sources
    if unused := [source for source in earlier if source != last]:
        _note(
            f"{flag(name)} is repeated, so only the last is used: {last}, not {', '.join(unused)}. For several "
            f"files, give their folder, or a pattern in quotes, as in {flag(name)} 'data/*.jsonl'."
        )
    return last


def _note(text: str) -> None:
    if os.environ.get("RANK", "0") == "0":
        print(f"Note: {text}", file=sys.stderr)


def _parser(specs: Iterable[Field], prog: str, description: str | None) -> argparse.ArgumentParser:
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
    parser.add_argument("--config", metavar="FILE", action="append", help=text)
    group: Any = parser
    for spec in specs:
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
        names = [spec.name, *([rules["alias"]] if "alias" in rules else [])]
        group.add_argument(*map(flag, names), help=text, **shape)
    return parser


def _hyphenate(word: str) -> str:
    name, equals, value = word.partition("=")
    return name.replace("_", "-") + equals + value if re.fullmatch(r"--[\w-]+", name) else word


def _kinds(spec: Field) -> list[Any]:
    options = get_args(spec.type) if isinstance(spec.type, UnionType) else [spec.type]
    return [get_origin(kind) or kind for kind in options]


def _convert(value: Any, spec: Field, place: str) -> Any:
    """Reads a flag's text or a config file's value as the field's type."""
    kinds = _kinds(spec)
    if value is None and spec.default is not MISSING:
        return _UNSET
    if tuple in kinds:
        words = value if isinstance(value, list) else [value]
        if spec.metadata.get("verbatim"):  # prompts and paths, which may hold commas and spaces
            return tuple(map(str, words))
        return tuple(name for word in words for name in str(word).replace(",", " ").split())
    text, choices = str(value), spec.metadata.get("choices", ())
    if "no" in choices and _TRUTHS.get(text.lower()) is False:  # as a program that loaded YAML's `no` writes it back
        return "no"
    if text.lower() in choices:
        return text.lower()
    if text.lower() in ("auto", "none") and NoneType in kinds:
        return None
    if bool in kinds and (text.lower() in _TRUTHS or text == "None"):
        return _TRUTHS.get(text.lower(), _UNSET)
    if str in kinds and isinstance(value, str | int) and text:
        return text
    if int in kinds:
        with suppress(ValueError):
            return int(text)  # exactly, where a float would round a large seed
    try:
        number = float(text)
    except ValueError:
        pass
    else:
        if number.is_integer() and (int in kinds or float in kinds):
            return int(number)
        if float in kinds:
            return number
        if kinds == [bool] and number in (0, 1):
            return bool(number)
    wanted = ", or ".join(_WANTED[kind] for kind in kinds if kind in _WANTED)
    raise ValueError(f"{place} takes {wanted}, not {value!r}.")
