"""Turns a command line, and the file that `--config` names, into a settings dataclass."""

import argparse
import difflib
import json
from collections.abc import Iterable, Sequence
from dataclasses import MISSING, Field, fields
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, get_args, get_origin

import yaml

from liger_models.training.settings import flag

_TRUTHS = {"true": True, "yes": True, "false": False, "no": False}
_WANTED = {bool: "true or false", int: "a whole number", float: "a number", str: "one name"}


def parse(settings_class: type, argv: Sequence[str], *, prog: str, description: str | None) -> Any:
    """Builds `settings_class`, whose fields come from `option`. A flag overrides the same key in the config file."""
    specs = {spec.name: spec for spec in fields(settings_class)}
    specs |= {spec.metadata["alias"]: spec for spec in specs.values() if "alias" in spec.metadata}
    parser = _parser(fields(settings_class), prog, description)
    try:
        known, unknown = parser.parse_known_args([_hyphenate(word) for word in argv])
    except argparse.ArgumentError as error:
        raise ValueError(f"{error}. See {prog} --help.") from None
    if unknown:
        word = unknown[0].partition("=")[0]
        hint = suggest(word, map(flag, [*specs, "config"]))
        raise ValueError(f"{word} is not a flag.{hint} See {prog} --help.")
    given = vars(known)
    values = _read_config(Path(given.pop("config")), specs) if "config" in given else {}
    values |= {name: _convert(value, specs[name], flag(name)) for name, value in given.items()}
    for spec in fields(settings_class):
        if spec.default is MISSING and spec.name not in values:
            raise ValueError(f"{flag(spec.name)} is required: {spec.metadata['help']}. See {prog} --help.")
    return settings_class(**values)


def suggest(word: str, names: Iterable[str]) -> str:
    nearest = difflib.get_close_matches(word.lower(), list(names), n=1)
    return f" Did you mean {nearest[0]}?" if nearest else ""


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
    parser.add_argument("--config", metavar="FILE", help="YAML or JSON, with the flags' names as keys")
    group: Any = parser
    for spec in specs:
        rules, kinds = spec.metadata, _kinds(spec)
        if "group" in rules:
            group = parser.add_argument_group(rules["group"])
        text = rules["help"]
        if spec.default is not MISSING and spec.default not in (None, False, ()):
            text += f"; default: {str(spec.default).lower()}"
        shape: dict[str, Any] = {"metavar": "|".join(rules.get("choices", ["X"]))}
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
    return name.replace("_", "-") + equals + value if word.startswith("--") else word


def _read_config(path: Path, specs: dict[str, Field]) -> dict[str, Any]:
    raw = path.read_bytes()
    try:
        text = raw.decode(json.detect_encoding(raw)).expandtabs()  # JSON may be indented with tabs; YAML may not
        document, content = yaml.compose(text, yaml.SafeLoader), yaml.safe_load(text)
    except (UnicodeError, yaml.YAMLError) as error:
        raise ValueError(f"{path} is neither YAML nor JSON: {error}") from None
    if document is None or not isinstance(content, dict):
        raise ValueError(f"{path} must hold names and values, such as `learning_rate: 2e-5`.")
    values = {}
    for key, _ in document.value:  # unlike `content`, this keeps line numbers and repeated keys
        place = f"{path}, line {key.start_mark.line + 1}: {key.value}"
        name = key.value.lstrip("-").replace("-", "_").lower()
        if name not in specs:
            raise ValueError(f"{place} is not a setting.{suggest(name, specs)}")
        if specs[name].name in values:
            raise ValueError(f"{place} is set twice.")
        values[specs[name].name] = _convert(content[key.value], specs[name], place)
    return values


def _kinds(spec: Field) -> list[Any]:
    options = get_args(spec.type) if isinstance(spec.type, UnionType) else [spec.type]
    return [get_origin(kind) or kind for kind in options]


def _convert(value: Any, spec: Field, place: str) -> Any:
    """Reads a flag's text or a config file's value as the field's type. YAML leaves `2e-5` as text too."""
    kinds = _kinds(spec)
    if value is None and spec.default is not MISSING:
        return spec.default
    if tuple in kinds:
        words = value if isinstance(value, list) else [value]
        if spec.metadata.get("verbatim"):  # prompts and paths, which may hold commas and spaces
            return tuple(map(str, words))
        return tuple(name for word in words for name in str(word).replace(",", " ").split())
    text = "no" if value is False and "no" in spec.metadata.get("choices", ()) else str(value)  # YAML's `no`
    if NoneType in kinds and text.lower() in {"auto", "none"} - set(spec.metadata.get("choices", ())):
        return None
    if bool in kinds and text.lower() in _TRUTHS:
        return _TRUTHS[text.lower()]
    if str in kinds and isinstance(value, str | int) and text:
        return text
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
