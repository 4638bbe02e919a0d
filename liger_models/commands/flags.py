"""Turns a command line, and the files that `--config` names, into a settings dataclass."""

import argparse
import json
import re
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import MISSING, Field, fields
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, get_args, get_origin

from liger_models.commands.config_file import read_config
from liger_models.options import TRUTHS, UNSET, Source, flag, holds_json, merge, raise_all, suggest

Others = Mapping[str, str | None]  # further keys: each is another name of a setting, or with None is left as its text
_DATA_FLAGS = ("dataset", "eval_dataset")  # people repeat these to add a file, and scripts to replace one
_WANTED = {bool: "true or false", int: "a whole number", float: "a number", str: "one name"}
_DECISIVE = {"model", "task", "lora_r", "reward", "teacher", "lmbda"}  # without these, other flags would seem wrong


def parse(settings_class: type, argv: Sequence[str], *, prog: str, description: str | None) -> Any:
    """Builds `settings_class`, whose fields come from `option`. Flags override config files, as later files do."""
    sources, problems = read(settings_class, argv, prog, description, {})
    return build(settings_class, merge(source.values for source in sources), problems, prog)


def read(
    settings_class: type, argv: Sequence[str], prog: str, description: str | None, others: Others
) -> tuple[list[Source], list[str]]:
    """Each config file and last the flags, and what is wrong with them."""
    specs = {name: spec for spec in fields(settings_class) for name in _names(spec)}
    keys = {key: specs[name] if name else None for key, name in others.items()} | specs
    try:
        known, unknown = _parser(settings_class, prog, description, keys).parse_known_args(list(map(_hyphenate, argv)))
    except argparse.ArgumentError as error:
        raise ValueError(f"{error}. See {prog} --help.") from None
    words = [word.partition("=")[0] for word in unknown[:1] + [word for word in unknown[1:] if word.startswith("--")]]
    hints = [suggest(word.lower(), map(flag, [*specs, "config"])) or suggest(word, map(flag, keys)) for word in words]
    problems = [f"{word} is not a flag.{hint} See {prog} --help." for word, hint in zip(words, hints, strict=True)]
    flags = vars(known)
    for name in flags.keys() & _DATA_FLAGS:
        *earlier, flags[name] = flags[name]
        if set(earlier) - {flags[name]}:
            advice = "For several files, give their folder, or a pattern in quotes: 'data/*.jsonl'."
            warnings.warn(f"{flag(name)} is repeated, so only {flags[name]} is used. {advice}", stacklevel=1)
    for key, words in flags.items():
        if keys.get(key, True) is None and isinstance(words, list) and len(words) < 2:
            flags[key] = words[0] if words else True
    given = [*((path, read_config(path)) for path in flags.pop("config", ())), (None, flags)]
    return [_source(path, values, keys, problems) for path, values in given], problems


def build(settings_class: type, values: dict[str, Any], problems: list[str], prog: str) -> Any:
    """The settings, or one error with the `problems` so far and those of the `values`."""
    for spec in fields(settings_class):
        if spec.default is MISSING and spec.name not in values:
            raise_all([*problems, f"{flag(spec.name)} is required: {spec.metadata['help']}. See {prog} --help."])
    values, problems, left_out = dict(values), list(problems), set[str]()
    while True:
        try:
            settings = settings_class(**values)
        except ValueError as error:
            # A check stops at the first fault, so try again without the flag that its message begins with.
            named = [name.replace("-", "_") for name in re.findall(r"--([a-z][\w-]*)", str(error))]
            if left_out.isdisjoint(named):
                problems.append(str(error))
            if not named or named[0] not in values.keys() - _DECISIVE:
                raise_all(problems)
            del values[named[0]]
            left_out.add(named[0])
        else:
            raise_all(problems)
            return settings


def _source(path: Path | None, given: dict[str, Any], keys: Mapping[str, Field | None], problems: list[str]) -> Source:
    source = Source(path, {}, {})
    for written, value in given.items():
        key, place = written.lstrip("-").replace("-", "_").lower(), f"{path}: {written}" if path else flag(written)
        if key not in keys:
            hint = suggest(key, filter(keys.get, keys)) or suggest(key, keys)  # settings first
            problems.append(f"{place} is not a setting.{hint}")
            continue
        name = spec.name if (spec := keys[key]) else key
        try:
            value = UNSET if path and value in (None, "None") else _convert(value, spec, place) if spec else value
        except ValueError as error:
            problems.append(str(error))
            continue
        if (other := source.values.get(name, UNSET)) is UNSET:
            source.values[name], source.keys[name] = value, key
        elif value not in (UNSET, other):
            problems.append(f"{place} is also set under another spelling, {source.keys[name]}.")
    return source


def _names(spec: Field) -> list[str]:
    return [spec.name, spec.metadata["alias"]] if "alias" in spec.metadata else [spec.name]


def _parser(
    settings_class: type, prog: str, description: str | None, keys: Mapping[str, Field | None]
) -> argparse.ArgumentParser:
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
    for key, named in keys.items():
        if named is None or key not in _names(named):
            parser.add_argument(flag(key), nargs=None if named else "*", help=argparse.SUPPRESS)
        if named is None:
            parser.add_argument(flag("no_" + key), dest=key, action="store_false", help=argparse.SUPPRESS)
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
    if bool in kinds and text.lower() in TRUTHS:
        return TRUTHS[text.lower()]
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
