"""Chat templates: transformers' dialect of Jinja, as checkpoints store it."""

import functools
import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser

from liger_models.tokenizer.template_sandbox import Sandbox
from liger_models.weights.hub import Source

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
    return templates_in(source.read_json("chat_template.json") or settings, source)


def templates_in(settings: Mapping[str, Any], source: Source | Path) -> dict[str, str]:
    """The templates, by name, under the `chat_template` key of a JSON file."""
    found = settings.get("chat_template") or {}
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
    variables = {"tools": None, "documents": None, "add_generation_prompt": False} | variables
    try:
        return _SANDBOX.render(_compile(template), variables | {"messages": messages})
    except jinja2.TemplateSyntaxError as error:
        raise ValueError(f"The chat template is not valid Jinja, at its line {error.lineno}: {error.message}") from None
    except Exception as error:  # a template is a program, so it can fail in any way
        raise ValueError(f"The chat template cannot render these messages: {str(error) or repr(error)}") from error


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


_SANDBOX = Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag])
_SANDBOX.filters["tojson"] = _tojson
_SANDBOX.globals.update(raise_exception=_raise_exception, strftime_now=lambda format: datetime.now().strftime(format))
del _SANDBOX.globals["lipsum"]  # one call can make filler text of any length
_compile = functools.lru_cache(maxsize=16)(_SANDBOX.load)
