"""Lists the columns of a row, and the keys of its messages, that do not reach the model."""

import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from liger_models.data.formats import Chat, Example
from liger_models.data.images import MEDIA_COLUMN, fallback_image_column
from liger_models.data.messages import THOUGHT_KEYS, as_images, as_text, is_blank

MEDIA_TAG = re.compile("<(?:image|video|audio)>")
_MESSAGE_KEYS = {"role", "content", "name", "id", "tool_call_id", "tool_calls", "function_calls", *THOUGHT_KEYS}


def column_findings(row: Mapping[str, Any], example: Example, read: Collection[str] = ()) -> Iterator[tuple[str, str]]:
    """(finding, column) pairs. `read` has the columns that were used besides those that the example lists."""
    read, fallback = {*read, *example.columns}, fallback_image_column(row)
    if fallback and isinstance(example, Chat) and example.images == as_images(row[fallback]):
        read.add(fallback)
    for name, value in row.items():
        if name not in read and not is_blank(value):
            yield "unused_media" if name == fallback or MEDIA_COLUMN.fullmatch(name) else "unused_columns", name
        elif name in example.columns and isinstance(value, float) and as_text(value, name).endswith(".0"):
            yield "whole_floats", name


def key_findings(chat: Chat, template: str) -> Iterator[tuple[str, str]]:
    """(finding, key) for the keys of messages and of their parts, and the variables, that nothing reads."""
    yield from (("unknown_keys", name) for name in chat.template_kwargs if name not in template)
    for message in chat.messages:
        known = _MESSAGE_KEYS | ({"weight"} if message["role"] == "assistant" else set())
        for key in sorted(message.keys() - known):
            if not is_blank(message[key]) and not re.search(rf"""[.'"]{re.escape(key)}\b""", template):
                yield "unused_media" if MEDIA_COLUMN.fullmatch(key) else "unknown_keys", key
