"""Reads the YAML or JSON file that `--config` names."""

import io
import json
import re
from collections import Counter
from pathlib import Path
from typing import Any

import yaml

_NUMBER = re.compile(r"-?(0|[1-9]\d*)(\.\d+)?([eE][-+]?\d+)?")  # as JSON writes one
_MIXTURE_NUMBERS = ("weight", "fraction", "seed", "test_split_size")


def read_config(path: Path) -> dict[str, Any]:
    try:
        raw = path.read_bytes()
        text = raw.decode(json.detect_encoding(raw))
        is_json = path.suffix == ".json"
        values = json.loads(text, object_pairs_hook=_mapping) if is_json else _value(_compose(text), set())
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise ValueError(f"{path} cannot be read: {str(error).replace('<file>', path.name)}") from None
    if not isinstance(values, dict):
        raise ValueError(f"{path} must hold names and values, such as `learning_rate: 2e-5`.")
    return values


def _compose(text: str) -> yaml.Node | None:
    """From a stream, because an error in a string quotes its line, which may hold `hub_token`."""
    try:
        return yaml.compose(io.StringIO(text), yaml.SafeLoader)
    except yaml.YAMLError:  # PyYAML takes no tab as a space. Only now are they replaced, so a template keeps its own.
        return yaml.compose(io.StringIO(re.sub(r"(?m)(?<=:)\t+|^\t+|\t+(?=#|\r?$)", " ", text)), yaml.SafeLoader)


def _value(node: yaml.Node | None, seen: set[yaml.Node], typed: bool = False) -> Any:
    """Scalars stay the text that a flag would get, since YAML reads `007` as 7, `1.10` as 1.1 and `no` as false.

    Nested values have no flag to give them a type, so some are `typed`: booleans and plain numbers are read.
    """
    if node is None or node.tag.endswith(":null"):
        return None
    if isinstance(node, yaml.ScalarNode):
        if typed and node.tag.endswith(":bool"):
            return node.value.lower() in ("true", "yes", "on")
        return json.loads(node.value) if typed and not node.style and _NUMBER.fullmatch(node.value) else node.value
    line = node.start_mark.line + 1
    if node in seen:  # nested aliases grow exponentially
        raise ValueError(f"an alias (*name) may repeat one value, but not the list or mapping on line {line}.")
    numbers = _MIXTURE_NUMBERS if seen else ()
    seen.add(node)
    if isinstance(node, yaml.SequenceNode):
        return [_value(item, seen, typed) for item in node.value]
    named = [(str(_value(key, seen)), value) for key, value in node.value]
    return _mapping(
        [(name, _value(value, seen, typed or name.endswith("kwargs") or name in numbers)) for name, value in named]
    )


def _mapping(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if twice := [name for name, count in Counter(name for name, _ in pairs).items() if count > 1]:
        raise ValueError(f"{twice[0]} is set twice.")
    return dict(pairs)
