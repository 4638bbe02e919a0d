"""A function's JSON schema for a chat template, from its type hints and its docstring in Google's style."""

import inspect
import re
import types
import typing
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from liger_models.training.tasks.user_code import Function

_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean", type(None): "null"}
_SECTION = re.compile(r"^(Args|Returns|Raises):", re.MULTILINE)


def tool_schema(name: str, function: Function) -> dict[str, Any]:
    """As transformers' `get_json_schema` gives it."""
    summary, *rest = _SECTION.split(inspect.getdoc(function) or "")
    if not summary.strip():
        raise ValueError(f"The tool {name} needs a docstring, which tells the model what it does.")
    sections, signature = dict(zip(rest[::2], rest[1::2], strict=True)), inspect.signature(function, eval_str=True)
    names = "|".join(signature.parameters)
    _, *entries = re.split(rf"^\s*({names})(?: \(.*?\))?:", sections.get("Args", ""), flags=re.MULTILINE)
    described = dict(zip(entries[::2], (" ".join(text.split()) for text in entries[1::2]), strict=True))

    properties = {}
    for key, parameter in signature.parameters.items():
        by_name = parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
        if not by_name or parameter.annotation is parameter.empty:
            raise ValueError(f"The tool {name} must take `{key}` by name, and give it a type hint.")
        properties[key] = _schema(parameter.annotation) | ({"description": described[key]} if key in described else {})
    parameters = {"type": "object", "properties": properties}
    if required := [key for key, parameter in signature.parameters.items() if parameter.default is parameter.empty]:
        parameters["required"] = required
    schema: dict[str, Any] = {"name": name, "description": summary.strip(), "parameters": parameters}
    if signature.return_annotation is not signature.empty:
        schema["return"] = _schema(signature.return_annotation)
        schema["return"] |= {"description": sections["Returns"].strip()} if "Returns" in sections else {}
    return {"type": "function", "function": schema}


def _schema(hint: Any) -> dict[str, Any]:
    kind, options = typing.get_origin(hint) or hint, typing.get_args(hint)
    if kind is typing.Annotated:
        return _schema(options[0])
    if kind is Literal:
        return _schema(typing.Union[tuple(map(type, options))]) | {"enum": list(options)}  # noqa: UP007
    if kind in (typing.Union, types.UnionType):
        each = [_schema(option) for option in options if option is not type(None)]
        plain = all(isinstance(schema.get("type"), str) and len(schema) == 1 for schema in each)
        union = each[0] if len(each) == 1 else {"type": sorted(s["type"] for s in each)} if plain else {"anyOf": each}
        return union | ({"nullable": True} if len(each) < len(options) else {})
    if kind is tuple and options and ... not in options:
        return {"type": "array", "prefixItems": list(map(_schema, options))}
    if kind in (list, tuple, Sequence):
        return {"type": "array"} | ({"items": _schema(options[0])} if options else {})
    if kind in (dict, Mapping):
        return {"type": "object"} | ({"additionalProperties": _schema(options[1])} if options else {})
    return {} if hint is Any else {"type": _TYPES.get(type(None) if hint is None else hint, "object")}
