"""Reads the YAML or JSON file that `--config` names."""

import json
import re
from pathlib import Path
from typing import Any

import yaml

_NUMBER = re.compile(r"-?(0|[1-9]\d*)(\.\d+)?([eE][-+]?\d+)?")  # as JSON writes one


def read_config(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            values = json.load(file) if path.suffix == ".json" else _value(yaml.compose(file, yaml.SafeLoader), set())
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise ValueError(f"{path} cannot be read: {error}") from None
    if not isinstance(values, dict):
        raise ValueError(f"{path} must hold names and values, such as `learning_rate: 2e-5`.")
    return values


def _value(node: yaml.Node | None, seen: set[yaml.Node], typed: bool = False) -> Any:
    """Scalars stay the text that a flag would get, since YAML reads `007` as 7, `1.10` as 1.1 and `no` as false.

    A template's variables have no flag to give them a type, so they are `typed`: booleans and plain numbers are read.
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
    seen.add(node)
    if isinstance(node, yaml.SequenceNode):
        return [_value(item, seen, typed) for item in node.value]
    values = {}
    for key, value in node.value:
        if (name := str(_value(key, seen))) in values:
            raise ValueError(f"{name} is set again on line {key.start_mark.line + 1}.")
        values[name] = _value(value, seen, typed or name.endswith("kwargs"))
    return values
