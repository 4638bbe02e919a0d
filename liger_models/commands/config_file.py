"""Reads the YAML or JSON file that `--config` names."""

import json
import re
from collections.abc import Iterator
from dataclasses import Field
from pathlib import Path
from typing import Any

import yaml

from liger_models.options import suggest

_TAG = "tag:yaml.org,2002:"
_MAX_EXPANDED = 10**7  # characters in a value with its aliases written out, where each name or item adds 100


def read_config(path: Path, specs: dict[str, Field]) -> Iterator[tuple[Field, Any, str]]:
    """Each key's field, its value as a flag would get it, and its place in the file."""
    seen, text = set(), _read_text(path)
    try:
        as_json = json.loads(text)
    except ValueError:
        as_json = None
    # Unlike a loaded file, a composed one keeps line numbers and repeated keys.
    for key, node in _compose(text if as_json is None else _json_as_yaml(text), path).value:
        word = key.value if isinstance(key, yaml.ScalarNode) else "this key"
        place = f"{path}, line {key.start_mark.line + 1}: {word}"
        name = word.lstrip("-").replace("-", "_").lower()
        if name not in specs:
            raise ValueError(f"{place} is not a setting.{suggest(name, specs)}")
        if specs[name].name in seen:
            raise ValueError(f"{place} is set twice.")
        seen.add(specs[name].name)
        _require_small(node, place)
        if isinstance(node, yaml.MappingNode) and name.endswith("_kwargs"):  # which the flag takes as JSON
            try:
                variables = as_json[word] if as_json else _VariablesLoader("").construct_document(node)
                value: Any = json.dumps(variables, default=str)
            except (yaml.YAMLError, ValueError, TypeError) as error:
                raise ValueError(f"{place} cannot be written as JSON: {error}") from None
        elif isinstance(node, yaml.SequenceNode):
            value = [_as_written(item, place) for item in node.value]
        else:
            value = None if node.tag == _TAG + "null" else _as_written(node, place)
        yield specs[name], value, place


def _read_text(path: Path) -> str:
    raw = path.read_bytes()
    try:
        return raw.decode(json.detect_encoding(raw))
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{path}, line {line}: this is not UTF-8 text. Save the file as UTF-8.") from None


def _json_as_yaml(text: str) -> str:
    """Valid JSON, respelled line for line so that YAML reads the same from it.

    YAML folds or refuses some characters in a string, takes no tab as a space, and wants a colon on its key's line.
    """
    text = re.sub(r"[\x7f-\x9f\u2028\u2029\ufeff\ufffe\uffff]", lambda found: f"\\u{ord(found[0]):04x}", text)
    return re.sub(r'("(?:[^"\\]|\\.)*")(?:(\s*)(:))?', r"\1\3\2", text).replace("\t", " ")


def _compose(text: str, path: Path) -> yaml.MappingNode:
    # People indent with tabs, which YAML forbids. Inside a value they are data, so they are tried as they are first.
    for attempt in text, text.expandtabs():
        try:
            documents = [node for node in yaml.compose_all(attempt, yaml.SafeLoader) if node.tag != _TAG + "null"]
            break
        except yaml.YAMLError as error:
            failure = error
    else:
        mark = getattr(failure, "problem_mark", None)
        place = f"{path}, line {mark.line + 1}" if mark else path
        raise ValueError(f"{place}: this is neither YAML nor JSON ({getattr(failure, 'problem', failure)}).")
    if len(documents) != 1 or not isinstance(documents[0], yaml.MappingNode):
        raise ValueError(f"{path} must hold names and values, such as `learning_rate: 2e-5`, in one document.")
    return documents[0]


def _require_small(node: yaml.Node, place: str) -> None:
    """Aliases of aliases grow exponentially when they are written out, and one inside itself never ends."""
    waiting, size = [node], 0
    while waiting:
        node = waiting.pop()
        size += len(node.value) * (1 if isinstance(node, yaml.ScalarNode) else 100)
        if size > _MAX_EXPANDED:
            raise ValueError(f"{place} is too large with its aliases (*name) written out.")
        if isinstance(node, yaml.MappingNode):
            waiting += [part for pair in node.value for part in pair]
        elif isinstance(node, yaml.SequenceNode):
            waiting += node.value


def _as_written(node: yaml.Node, place: str) -> str:
    """The text that a flag would get. YAML itself reads `007` as 7, `1.10` as 1.1, `no` as false, and dates."""
    if node.tag not in yaml.SafeLoader.yaml_constructors:
        raise ValueError(f"{place} has the tag {node.tag}, which is neither YAML nor JSON as they are read here.")
    if not isinstance(node, yaml.ScalarNode):
        raise ValueError(f"{place} takes no nested names or lists. Put quotes around text that holds `: `.")
    # JSON escapes an emoji in halves. A lone half stands for a byte of a file's name that is not UTF-8.
    return node.value.encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")


class _VariablesLoader(yaml.SafeLoader):
    """Keeps keys and dates as text, and so too `007` and `12:30`, which YAML reads in base 8 and base 60."""

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        kind = node.tag.removeprefix(_TAG) if isinstance(node, yaml.ScalarNode) else None
        if kind == "timestamp" or (kind in ("int", "float") and re.fullmatch(r"[-+]?0\d+|.*:.*", node.value)):
            return node.value
        return super().construct_object(node, deep)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        self.flatten_mapping(node)
        return {self.construct_scalar(key): self.construct_object(value, deep) for key, value in node.value}
