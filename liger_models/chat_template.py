"""Chat templates: transformers' dialect of Jinja, rendered in a sandbox and within limits."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import date, datetime
from functools import lru_cache, wraps
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment

from liger_models.weights.hub import Source

MAX_STEPS = 1_000_000  # loop iterations and calls, in one rendering
MAX_LENGTH = 100_000_000  # characters of output, and of any text that a template builds
MAX_INTEGER_BITS = 4096
MAX_WIDTH = 100_000  # of padding, of an indent or of a batch

# Goes in front of a template that knows only string content. It is Jinja, not Python, so that the saved template
# takes images in transformers too.
_JOIN_PARTS = """\
{%- set joined = namespace(messages=[]) %}
{%- for message in messages %}
    {%- set parts = message.content %}
    {%- set is_list = parts is defined and parts is sequence and parts is not string and parts is not mapping %}
    {%- if is_list and (message.role != 'tool' or (parts and parts[0].type in ['text', 'image'])) %}
        {%- set text %}
            {%- for part in parts %}
                {%- if part.type == 'text' %}{{ part.text }}
                {%- elif part.type == 'image' and IMAGE %}{{ IMAGE }}
                {%- else %}{{ raise_exception('this model takes no content of type ' ~ part.type) }}
                {%- endif %}
            {%- endfor %}
        {%- endset %}
        {%- set message = dict(message, content=text) %}
    {%- endif %}
    {%- set joined.messages = joined.messages + [message] %}
{%- endfor %}
{%- set messages = joined.messages %}
"""


def with_content_parts(template: str, image: str) -> str:
    """`template`, taught to take content as a list of parts. An image becomes `image`; if that is empty, an error."""
    return _JOIN_PARTS.replace("IMAGE", json.dumps(image)) + template


def read_templates(source: Source, settings: Mapping[str, Any]) -> dict[str, str]:
    """A checkpoint's templates by name, usually just "default". `settings` is its tokenizer_config.json."""
    if default := source.get("chat_template.jinja"):
        files = {"default": default, "tool_use": source.get("additional_chat_templates/tool_use.jinja")}
        return {name: _read_text(path) for name, path in files.items() if path}
    found = (source.read_json("chat_template.json") or settings).get("chat_template") or {}
    if isinstance(found, list) and all(isinstance(entry, dict) for entry in found):
        found = {entry.get("name"): entry.get("template") for entry in found}
    found = found if isinstance(found, dict) else {"default": found}
    if not all(isinstance(part, str) for pair in found.items() for part in pair):
        raise ValueError(f'The chat_template of {source} must be text, or a list of {{"name": ..., "template": ...}}.')
    return found


def _read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")  # an editor's byte-order mark would open every prompt
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text ({error.reason}). Save it as UTF-8.") from None


def render(template: str, messages: Sequence[Mapping[str, Any]], **variables: Any) -> str:
    """The text of a conversation. Whatever goes wrong in the template is raised as a ValueError."""
    if not isinstance(messages, list | tuple) or not messages or not all(isinstance(m, Mapping) for m in messages):
        raise ValueError('messages must be a list of one or more dicts, as in [{"role": "user", "content": "Hi"}]')
    compiled = _compile(template)
    variables = {"tools": None, "documents": None, "add_generation_prompt": False} | variables
    pieces, length = [], 0
    try:
        for piece in compiled.generate(variables, messages=messages, _budget=_Budget()):
            pieces.append(piece)
            length += len(piece)
            _check_length(length)
    except Exception as error:  # a template is a program, so it can fail in any way
        raise ValueError(f"The chat template cannot render these messages: {str(error) or repr(error)}") from error
    return "".join(pieces)


@lru_cache(maxsize=16)
def _compile(template: str) -> jinja2.Template:
    sandbox = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag])
    sandbox.filters.update(tojson=_tojson, _counted=_counted, _measured=_measured)
    sandbox.filters.update({name: _narrow(sandbox.filters[name]) for name in _WIDENING_FILTERS})
    del sandbox.globals["lipsum"]  # filler text of any length, which no conversation needs
    sandbox.globals.update(raise_exception=_raise_exception, strftime_now=_strftime_now)
    try:
        tree = sandbox.parse(template)
        for loop in list(tree.find_all(nodes.For)):
            loop.iter = _through("_counted", loop.iter)
        for assignment in list(tree.find_all(nodes.Assign)):
            assignment.node = _through("_measured", assignment.node)
        for block in list(tree.find_all(nodes.AssignBlock)):
            block.filter = nodes.Filter(block.filter, "_measured", [], [], None, None, lineno=block.lineno)
        tree.set_environment(sandbox)
        return sandbox.from_string(tree)
    except jinja2.TemplateSyntaxError as error:
        raise ValueError(f"The chat template is not valid Jinja, at its line {error.lineno}: {error.message}") from None
    except (RecursionError, SyntaxError):  # Jinja's parser, or Python's, on the code that Jinja writes
        raise ValueError("The chat template is nested too deeply, or has a break outside any loop.") from None


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text, and changes nothing in the output."""

    tags = {"generation"}  # noqa: RUF012 (the base class makes it an instance variable)

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def _tojson(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Jinja's own filter sorts keys and escapes HTML and non-ASCII text, which no model was trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _strftime_now(format: str) -> str:
    return datetime.now().strftime(format)


# Jinja's sandbox keeps a template away from Python's internals. The rest of this file keeps it away from the
# caller's objects, and stops one that runs away.


@dataclass
class _Budget:
    steps: int = 0

    def spend(self, steps: int) -> None:
        self.steps += steps
        if self.steps > MAX_STEPS:
            raise OverflowError(f"it takes more than {MAX_STEPS:,} loop iterations and calls")


_WIDENING_FILTERS = ("center", "indent", "batch", "slice", "tojson")
_WIDENING_METHODS = ("center", "ljust", "rjust", "zfill", "expandtabs")
_PLAIN = (str, int, float, list, tuple, range, set, frozenset, Mapping, date)


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"*", "**"})

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        """Jinja allows any public method: `save` of an image in a message, or `dict.update` on the message itself."""
        if callable(value) and not (isinstance(obj, _PLAIN) or type(obj).__module__.startswith("jinja2.")):
            return obj is dict and attr == "fromkeys"
        return super().is_safe_attribute(obj, attr, value)

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        context["_budget"].spend(1)
        if getattr(function, "__name__", None) in _WIDENING_METHODS:
            _check_widths(*args, *kwargs.values())
        return _measured(super().call(context, function, *map(_measured, args), **kwargs))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if isinstance(left, int) and isinstance(right, int):
            bits = left.bit_length() * right if operator == "**" else left.bit_length() + right.bit_length()
            if bits > MAX_INTEGER_BITS:
                raise OverflowError(f"it computes a number of more than {MAX_INTEGER_BITS:,} bits")
        for repeated, times in (left, right), (right, left):
            if isinstance(repeated, str | list | tuple) and isinstance(times, int):
                _check_length(len(repeated) * times)
        return super().call_binop(context, operator, left, right)


def _narrow(function: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(function)
    def checked(value: Any, *args: Any, **kwargs: Any) -> Any:
        _check_widths(*args, *kwargs.values())
        return function(value, *args, **kwargs)

    return checked


def _check_widths(*values: Any) -> None:
    if any(isinstance(value, int) and value > MAX_WIDTH for value in values):
        raise OverflowError(f"it asks for a width of more than {MAX_WIDTH:,}")


def _through(filter_name: str, value: nodes.Node) -> nodes.Filter:
    return nodes.Filter(value, filter_name, [], [], None, None, lineno=value.lineno)


@jinja2.pass_context
def _counted(context: Context, iterable: Iterable[Any]) -> list[Any]:
    items = list(iterable)
    context["_budget"].spend(len(items))
    return items


def _measured(value: Any) -> Any:
    if isinstance(value, str | list | tuple):
        _check_length(len(value))
    return value


def _check_length(length: int) -> None:
    if length > MAX_LENGTH:
        raise OverflowError(f"it builds a text or list longer than {MAX_LENGTH:,}")
