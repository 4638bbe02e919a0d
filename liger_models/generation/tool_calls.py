"""The tool calls in a reply's text, in the forms that chat templates teach."""

import ast
import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

TAGS: tuple[str, ...] = (
    "<tool_call>",
    "</tool_call>",
    "<function_calls>",
    "</function_calls>",
    "[TOOL_CALLS]",
    "[CALL_ID]",
    "[ARGS]",
)
_QUOTE = '<|"|>'  # Gemma 4's, around text in which nothing is escaped
TAGS += ("<|tool_call>", "<tool_call|>", _QUOTE)
_GEMMA_BLOCK = re.compile(r"<\|tool_call>(.*?)<tool_call\|>", re.DOTALL)
_GEMMA_CALL = re.compile(r"call:([\w.-]+)(\{.*\})", re.DOTALL)
_BARE_KEY = re.compile(r"(?<=[{,])\s*([^\s{}\[\],:][^{}\[\],:]*):")
_BLOCK = re.compile(r"<(tool_call|function_calls)>(.*?)</\1>", re.DOTALL)
_MISTRAL_BLOCK = re.compile(r"\[TOOL_CALLS\](.*?)(?=\[TOOL_CALLS\]|\Z)", re.DOTALL)
_MISTRAL_CALL = re.compile(r"\s*([\w.-]+)(?:\[CALL_ID\](\w*))?\[ARGS\](.*)", re.DOTALL)
_XML_FUNCTION = re.compile(r"\s*<function=([^>]+)>(.*)</function>\s*", re.DOTALL)
_XML_PARAMETER = re.compile(r"<parameter=([^>]+)>\n?(.*?)\n?</parameter>", re.DOTALL)

Call = dict[str, Any]


def tool_call(name: str, arguments: Any, call_id: Any = None) -> Call:
    """An id is kept if it has the form that Mistral's templates demand of the result that repeats it."""
    named = {"id": call_id} if isinstance(call_id, str) and len(call_id) == 9 and call_id.isalnum() else {}
    return {"type": "function", "function": {"name": name, "arguments": arguments}} | named


def split_calls(content: str, tools: Sequence[Mapping[str, Any]]) -> tuple[str, list[Call]]:
    """The text beside the calls, and the calls. One that is malformed stays text.

    A call is JSON in `<tool_call>` tags (Qwen, Hermes), XML in them (Qwen3-Coder), Python in
    `<function_calls>` tags (OLMo 3), what follows `[TOOL_CALLS]` (Mistral), `call:name{...}` (Gemma 4), or the whole
    reply's JSON (Llama 3).
    """
    calls = _from_json(content)
    if calls:
        return "", calls

    def take(block: re.Match[str]) -> str:
        body = block.groups()[-1]
        found = _from_json(body) or _from_xml(body, tools) or _from_name_and_json(body)
        found = found or _from_bare_keys(body) or _from_python(body)
        calls.extend(found)
        return "" if found else block[0]

    rest = _MISTRAL_BLOCK.sub(take, _BLOCK.sub(take, _GEMMA_BLOCK.sub(take, content)))
    return rest.strip() if calls else content, calls


def _from_json(text: str) -> list[Call]:
    calls = []
    with suppress(ValueError, RecursionError, LookupError, TypeError, AttributeError):
        value = json.loads(text)
        for each in value if isinstance(value, list) else [value]:
            item = each.get("function", each)
            arguments = item["arguments" if "arguments" in item else "parameters"]
            calls.append(tool_call(str(item["name"]), arguments, each.get("id")))
        return calls
    return []


def _from_name_and_json(text: str) -> list[Call]:
    with suppress(ValueError, RecursionError):
        if call := _MISTRAL_CALL.fullmatch(text):
            return [tool_call(call[1], json.loads(call[3]), call[2])]
    return []


def _from_bare_keys(text: str) -> list[Call]:
    """JSON, but for its quotes, which keys lack."""
    with suppress(ValueError, RecursionError):
        if (call := _GEMMA_CALL.fullmatch(text)) and len(pieces := call[2].split(_QUOTE)) % 2:
            pieces[::2] = (_BARE_KEY.sub(lambda key: f"{json.dumps(key[1])}:", piece) for piece in pieces[::2])
            pieces[1::2] = map(json.dumps, pieces[1::2])
            return [tool_call(call[1], json.loads("".join(pieces)))]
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
