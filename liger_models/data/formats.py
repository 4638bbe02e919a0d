"""Reads the rows of fine-tuning. A new format is a line in `shapes.py`, and a function in `_PARSERS`."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from liger_models.data.messages import (
    TRAIN_FLAGS,
    Message,
    as_images,
    as_list,
    as_object,
    as_text,
    column_name,
    has_turns,
    is_parts,
    is_turn,
    parse_messages,
    plain_keys,
    says_no,
    take_images,
)
from liger_models.data.shapes import QUESTIONS, SHAPES, find_shape, unknown_shape, usual_columns

ALPACA_COLUMNS = ("input", "context", "history")  # these go with a question
_MESSAGES_AS_TEXT = re.compile(r"""\s*(\[\s*)?\{.*?["'](role|from)["']\s*:""", re.DOTALL | re.IGNORECASE)
_SURELY_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role["']\s*:\s*["'](system|user|assistant)|content)["']""")


@dataclass
class _FromColumns:
    columns: set[str] = field(default_factory=set, kw_only=True)  # those of the row that went into it


@dataclass
class Text(_FromColumns):
    """Trained whole, and split when too long."""

    text: str


@dataclass
class PromptCompletion(_FromColumns):
    """Joined as they are, without a chat template. Only the completion is trained."""

    prompt: str
    completion: str


@dataclass
class Chat(_FromColumns):
    """Assistant messages are trained, but for those with `"weight": 0`."""

    messages: list[Message]
    tools: list[Any] | None = None
    images: list[Any] = field(default_factory=list)
    template_kwargs: dict[str, Any] = field(default_factory=dict)
    needs_template: bool = True  # False for a question and its answer, which plain headings can set out
    completion_length: int = 0  # if the row has a prompt and a completion, how many of the messages are the latter


Example = Text | PromptCompletion | Chat


def as_chat(row: dict[str, Any], messages: list[Message], *columns: str) -> Chat:
    """`columns` are those that `messages` came from."""
    read = {*columns, _either(row, "images", "image"), _either(row, "tools", "functions"), "chat_template_kwargs"}
    if row.get(system := _either(row, "system", "system_prompt")) and messages and messages[0]["role"] != "system":
        messages = [*parse_messages([{"role": "system", "content": row[system]}], "`system`"), *messages]
        read.add(system)
    images = take_images(messages, image_column(row))
    tools = as_list(row.get(_either(row, "tools", "functions")), "`tools`")
    kwargs = as_list(row.get("chat_template_kwargs"), "`chat_template_kwargs`") or [{}]
    if not all(isinstance(item, Mapping) for item in tools + kwargs):
        raise ValueError("`tools` should be a list of JSON schemas, and `chat_template_kwargs` an object.")
    if taken := kwargs[0].keys() & {"messages", "conversation", "self", "template"}:
        raise ValueError(f"`chat_template_kwargs` cannot set `{taken.pop()}`. Remove that key.")
    return Chat(messages, list(map(_schema, tools)) or None, images, dict(kwargs[0]), columns=read)


def _either(row: Mapping[str, Any], column: str, other: str) -> str:
    return column if row.get(column) else other


def _schema(tool: Mapping[str, Any]) -> Mapping[str, Any]:
    """A tool's `parameters` may be JSON text, as a call's arguments may."""
    if isinstance(tool.get("function"), Mapping):
        return {**tool, "function": _schema(tool["function"])}
    if isinstance(tool.get("parameters"), str):
        return {**tool, "parameters": as_object(tool["parameters"], "a tool's `parameters`")}
    return tool


def refuse_unwanted(row: dict[str, Any], flags: Iterable[str] = TRAIN_FLAGS) -> None:
    """A column such as `label` may say "do not train this", or be a class. Only the user knows which."""
    for flag in flags:
        value = str(row.get(flag))
        is_mask = value.startswith("[") and flag != "label"  # one value for each message or token
        if any(says_no(flag, each) for each in (value.strip("[]").split(",") if is_mask else [value])):
            kto = " --task kto learns from undesirable answers." * (flag == "label")
            raise ValueError(
                f"the row has `{flag}`: {row[flag]!r:.60}, but would be trained like any other. Remove such "
                f"rows, or rename the column if it means something else.{kto}"
            )


def asks_for_chat(row: dict[str, Any]) -> bool:
    """Whether a row of plain strings has a column that only a chat template can set out."""
    listed = (as_list(row.get(column), f"`{column}`") for column in ("tools", "functions", "chat_template_kwargs"))
    return bool(row.get("system") or row.get("system_prompt") or image_column(row) or any(map(any, listed)))


def image_column(row: Mapping[str, Any]) -> list[Any]:
    return as_images(row.get("images") or row.get("image"))


def _text(row: dict[str, Any], column: str) -> Example:
    return Text(as_text(row[column], f"`{column}`"), columns={column})


def _caption(row: dict[str, Any], images: str, column: str) -> Example:
    """The images are the question, and the text is the answer."""
    if not image_column(row):
        return _text(row, column)
    if "<image>" in (caption := as_text(row[column], f"`{column}`")):
        raise ValueError("a caption cannot place its images. Use `messages`, or `prompt` and `completion`.")
    chat = as_chat(row, [{"role": "user", "content": ""}, {"role": "assistant", "content": caption}], images, column)
    chat.messages[-2]["content"].pop()  # the empty text after the images
    return chat


def _conversation(row: dict[str, Any], column: str) -> Example:
    return as_chat(row, parse_messages(row[column], f"`{column}`"), column)


def turns(row: dict[str, Any], column: str, role: str) -> list[Message]:
    value = row[column]
    if isinstance(value, list) and len(value) > 1 and all(isinstance(item, str) for item in value):
        raise ValueError(f"`{column}` is a list of {len(value)} texts. Join them, or give each its own row.")
    return parse_messages(value if has_turns(value) else [{"role": role, "content": value}], f"`{column}`")


def nested(value: Any, name: str) -> Any:
    """A column's value, or the messages that its text spells out, as in a table's cell. Other JSON stays text."""
    if not (isinstance(value, str) and _MESSAGES_AS_TEXT.match(value)):
        return value
    try:
        items = as_list(value, name)
    except ValueError:
        if _SURELY_MESSAGES.match(value):
            raise
        return value
    return items if any(map(is_turn, items)) else value


def prompt_completion(row: dict[str, Any], prompt: str, completion: str) -> Example:
    for column in (prompt, completion):
        row[column] = nested(row[column], f"`{column}`")
    is_nested = any(isinstance(row[column], list | Mapping) for column in (prompt, completion))
    if not (is_nested or asks_for_chat(row)):
        texts = (as_text(row[column], f"`{column}`") for column in (prompt, completion))
        return PromptCompletion(*texts, columns={prompt, completion})
    context, answer = turns(row, prompt, "user"), turns(row, completion, "assistant")
    return replace(as_chat(row, context + answer, prompt, completion), completion_length=len(answer))


def alpaca(row: dict[str, Any], question: str, answer: str) -> Example:
    if any(has_turns(value) or is_parts(value) for value in (nested(row[question], f"`{question}`"), row[answer])):
        return prompt_completion(row, question, answer)
    messages = [*alpaca_prompt(row, question), {"role": "assistant", "content": row[answer]}]
    chat = as_chat(row, parse_messages(messages, "the row"), question, answer, *ALPACA_COLUMNS)
    return replace(chat, needs_template=bool(chat.images or chat.tools or chat.template_kwargs))


def alpaca_prompt(row: dict[str, Any], question: str) -> list[Message]:
    """The turns of `history`, then the question with its `input` and `context`."""
    texts = [as_text(row.get(column, ""), f"`{column}`") for column in dict.fromkeys([question, "input", "context"])]
    pairs = as_list(row.get("history"), "`history`")
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise ValueError("`history` should be a list of [question, answer] pairs.")
    history = [
        {"role": r, "content": text} for pair in pairs for r, text in zip(("user", "assistant"), pair, strict=True)
    ]
    return [*history, {"role": "user", "content": "\n\n".join(filter(None, texts))}]


_PARSERS: dict[str, Callable[..., Example]] = {
    "messages": _conversation,
    "ShareGPT": _conversation,
    "prompt/completion": prompt_completion,
    "Alpaca": alpaca,
    "question/answer": alpaca,
    "caption": _caption,
    "text": _text,
}


def format_of(row: Mapping[Any, Any]) -> tuple[str, Callable[..., Example], list[str]] | None:
    """(name, parser, the columns found), or None for a row of no known format."""
    found = find_shape("examples", {column_name(key): value for key, value in row.items()})
    return (found.shape.name, _PARSERS[found.shape.name], found.columns) if found else None


def is_row(value: Any) -> bool:
    """Whether it has the columns of a row, for fine-tuning or for any other task."""
    present = set(map(column_name, value)) if isinstance(value, Mapping) else set()
    return not present.isdisjoint(QUESTIONS) or any(all(map(present.intersection, s.spellings)) for s in SHAPES)


def parse_row(value: Any) -> tuple[str, Example]:
    """The name of the row's format, and the row in one of three shapes."""
    if isinstance(value, str | list):
        value = {"text" if isinstance(value, str) else "messages": value}
    if not isinstance(value, Mapping):
        raise ValueError(f"a row should be an object with {usual_columns('examples')}, but this is {value!r:.60}.")
    row = plain_keys(value)
    if not (found := format_of(row)):
        raise unknown_shape(row, "examples", "tokens")
    name, parser, columns = found
    refuse_unwanted(row, TRAIN_FLAGS if parser in (_text, _caption) else [*TRAIN_FLAGS, "label"])
    return name, parser(row, *columns)
