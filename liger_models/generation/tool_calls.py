"""The tool calls in a reply's text, in the forms that chat templates teach."""

import ast
import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

TAGS = ("<tool_call>", "</tool_call>", "<function_calls>", "</function_calls>")
_BLOCK = re.compile(r"<(tool_call|function_calls)>(.*?)</\1>", re.DOTALL)
_XML_FUNCTION = re.compile(r"\s*<function=([^>]+)>(.*)</function>\s*", re.DOTALL)
_XML_PARAMETER = re.compile(r"<parameter=([^>]+)>\n?(.*?)\n?</parameter>", re.DOTALL)

Call = dict[str, Any]


def tool_call(name: str, arguments: Any) -> Call:
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def split_calls(content: str, tools: Sequence[Mapping[str, Any]]) -> tuple[str, list[Call]]:
    """The text beside the calls, and the calls. One that is malformed stays text.

    A call is JSON in `<tool_call>` tags (Qwen, Hermes), XML in them (Qwen3-Coder), Python in
    `<function_calls>` tags (OLMo 3), or the whole reply's JSON (Llama 3).
    """
    calls = _from_json(content)
    if calls:
        return "", calls

    def take(block: re.Match[str]) -> str:
        found = _from_json(block[2]) or _from_xml(block[2], tools) or _from_python(block[2])
        calls.extend(found)
        return "" if found else block[0]

    rest = _BLOCK.sub(take, content)
    return rest.strip() if calls else content, calls


def _from_json(text: str) -> list[Call]:
    calls = []
    with suppress(ValueError, RecursionError, LookupError, TypeError, AttributeError):
        value = json.loads(text)
        for each in value if isinstance(value, list) else [value]:
            item = each.get("function", each)
            calls.append(tool_call(str(item["name"]), item["arguments" if "arguments" in item else "parameters"]))
        return calls
    return []


def _from_python(text: str) -> list[Call]:
    """One call a line, with literals by keyword. Nothing is run."""
    with suppress(SyntaxError, ValueError, RecursionError, MemoryError, AttributeError, TypeError):
        calls: list[Any] = [line.value for line in ast.parse(text.strip()).body]  # type: ignore[attr-defined]
        if not any(call.args for call in calls):
            return [tool_call(c.func.id, {k.arg: ast.literal_eval(k.value) for k in c.keywords}) for c in calls]
    return []


def _from_xml(text: str, tools: Sequence[Mapping[str, Any]]) -> list[Call]:
    if not (call := _XML_FUNCTION.fullmatch(text)):
        return []
    known = {tool["function"]["name"]: tool["function"]["parameters"]["properties"] for tool in tools}.get(call[1], {})
    arguments = dict(_XML_PARAMETER.findall(call[2]))
    for name, value in arguments.items():
        if known.get(name, {}).get("type") != "string":  # strings have no quotes, so only the schema tells "1" from 1
            with suppress(ValueError, RecursionError):
                arguments[name] = json.loads(value.lower() if value in ("True", "False") else value)
    return [tool_call(call[1], arguments)]
