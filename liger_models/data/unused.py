"""Finds what a row holds that does not reach the model, whatever the column is called."""

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from PIL import Image

from liger_models.data.formats import Chat, Example, Text, image_column
from liger_models.data.messages import (
    THOUGHT_KEYS,
    as_images,
    as_text,
    from_json,
    has_turns,
    is_blank,
    is_parts,
    is_spoken,
    parse_messages,
    plain_keys,
)

_IMAGE_TYPES = "jpe?g|png|webp|gif|bmp|tiff?|avif|heic"
_IMAGE = re.compile(rf"data:image/|.*\.({_IMAGE_TYPES})(\?\S*)?$", re.IGNORECASE)
MEDIA = re.compile(
    rf"data:(image|video|audio)/|.*\.({_IMAGE_TYPES}|mp4|mov|avi|mkv|webm|wav|mp3|flac|ogg)(\?\S*)?$", re.IGNORECASE
)
MEDIA_TAG = re.compile("<(?:image|video|audio)>")
MEDIA_COLUMN = re.compile(r"(image|img|picture|photo|video|audio)(_?(path|file|file_?name|url))?s?")
_WORDS = re.compile(r"\S\s+\S|[\u0e00-\u0eff\u3040-\u9fff]{4}")  # Thai, Chinese and Japanese have no spaces
_TIME = re.compile(r"[\d/.-]{8,10} \d\d?:[\d:.+ A-Z-]+")
_NESTED = re.compile(r"""\s*[\[{]\s*[\[\]{}"']""")
# In these even one word is content. Elsewhere it is an id, a source or a class.
_CONTENT_COLUMNS = {
    *("system", "system_prompt", "prompt", "instruction", "question", "input", "context", "history", "choices"),
    *("completion", "answer", "response", "output", "reasoning", "messages", "conversations", "conversation", "text"),
}
_MESSAGE_KEYS = {"role", "content", "name", "id", "tool_call_id", "tool_calls", "function_calls", *THOUGHT_KEYS}


def spare_images(value: Any) -> list[Any]:
    """The images of a row that has none in `images` or `image`, but local ones in one column such as `image_path`."""
    row = plain_keys(value) if isinstance(value, Mapping) else {}
    names = [name for name in row if MEDIA_COLUMN.fullmatch(name) or name in ("file_name", "filename")]
    found = []
    for name in [] if image_column(row) else names:
        with suppress(ValueError):
            images = as_images(row[name])
            if images and not name.startswith(("video", "audio")) and all(map(_is_local_image, images)):
                found.append(images)
    return found[0] if len(found) == 1 else []


def _is_local_image(value: Any) -> bool:
    source = _source(value)
    if isinstance(source, str):
        return bool(_IMAGE.match(source)) and not source.lower().startswith(("http://", "https://"))
    return isinstance(source, bytes | Image.Image)


def _source(image: Any) -> Any:
    image = image.get("bytes") or image.get("path") or image.get("url") if isinstance(image, Mapping) else image
    return str(image) if hasattr(image, "__fspath__") else image


def unused_columns(
    row: Mapping[str, Any], examples: list[Example], read: Iterable[str] = ()
) -> Iterator[tuple[str, str]]:
    """(finding, column) for each column that says more than `examples` do. The columns in `read` went into them.

    Data sets often repeat a prompt or an answer in other columns, and nothing is lost by leaving those out.
    """
    chats = [example for example in examples if isinstance(example, Chat)]
    images = [_source(image) for chat in chats for image in chat.images]
    settled = {*read, *(("tools", "functions", "chat_template_kwargs") if chats else ())}
    if images and image_column(dict(row)):
        settled.add("images" if row.get("images") else "image")
    text = None
    for name, value in row.items():
        if name in _CONTENT_COLUMNS and name in settled and _is_whole_float(value):
            yield "whole_floats", name
        is_numbers = isinstance(value, list) and set(map(type, value)) <= {int, float}  # ids, or an embedding
        if name in settled or (is_numbers and name not in _CONTENT_COLUMNS):
            continue
        text = "\n".join(map(_text, examples)) if text is None else text
        if isinstance(value, str) and value.strip() in text:
            continue
        if name == "text" and isinstance(value, str) and examples and _is_written_out(examples[0], value):
            continue
        for leaf in _leaves(value):
            if _is_media(name, leaf):
                if not any(_is_same(leaf, image) for image in images):
                    yield "unused_media", name
                    break
            elif _is_content(name, leaf) and any(p.strip() not in text for p in MEDIA_TAG.split(as_text(leaf, name))):
                yield "unused_columns", name
                break
    if examples and isinstance(examples[0], Text) and is_spoken(row):  # one turn of a chat, trained as plain text
        yield "unused_columns", "role" if "role" in row else "from"


def unused_keys(chat: Chat, text: str, template: str) -> Iterator[tuple[str, str]]:
    """(finding, key) for the keys of messages, and of their parts, that neither training nor the template reads."""
    for message in chat.messages:
        known = _MESSAGE_KEYS | ({"weight"} if message["role"] == "assistant" else set())
        for key in sorted(message.keys() - known):
            if is_blank(value := message[key]) or MEDIA_COLUMN.fullmatch(key):
                continue
            if isinstance(value, str) and _is_content(key, value):
                if value.strip() not in text:
                    yield "unused_columns", key
            elif not re.search(rf"""[.'"]{re.escape(key)}\b""", template):
                yield "unknown_keys", key


def _is_whole_float(value: Any) -> bool:
    """As pandas stores the integers of a column that has a gap. Nothing tells 4 from a 4.0 that was meant."""
    return isinstance(value, float) and as_text(value, "").endswith(".0")


def _is_media(name: str, leaf: Any) -> bool:
    if isinstance(leaf, str) and name not in _CONTENT_COLUMNS:
        return bool(leaf.strip() and (MEDIA_COLUMN.fullmatch(name) or MEDIA.match(leaf)))
    return isinstance(leaf, Image.Image) or (isinstance(leaf, bytes) and bool(leaf))


def _is_same(leaf: Any, image: Any) -> bool:
    """A path is often repeated without its folders."""
    if isinstance(leaf, str) and isinstance(image, str):
        return f"/{leaf}".endswith(f"/{image}") or f"/{image}".endswith(f"/{leaf}")
    return leaf is image or (isinstance(leaf, bytes) and leaf == image)


def _is_content(name: str, leaf: Any) -> bool:
    if name in _CONTENT_COLUMNS:
        return isinstance(leaf, str | int | float) and not isinstance(leaf, bool)
    return isinstance(leaf, str) and bool(_WORDS.search(leaf)) and not _TIME.fullmatch(leaf)


def _leaves(value: Any) -> Iterator[Any]:
    """The values inside lists, objects and the JSON of a table's cell. Of messages, only what they say."""
    if isinstance(value, str) and _NESTED.match(value):
        with suppress(ValueError):
            value = from_json(value, "")
    if has_turns(value) or is_parts(value):
        with suppress(ValueError):
            messages = parse_messages(value if has_turns(value) else [{"role": "user", "content": value}], "")
            yield from (text for message in messages for text in _said(message))
            return
    if isinstance(value, Mapping) and isinstance(value.get("bytes"), bytes):
        yield value["bytes"]
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _leaves(item)
    else:
        yield _source(value)


def _said(message: Mapping[str, Any]) -> list[str]:
    content = message["content"]
    return [part.get("text", "") for part in content] if is_parts(content) else [str(content)]


def _text(example: Example) -> str:
    if not isinstance(example, Chat):
        return example.text if isinstance(example, Text) else example.prompt + example.completion
    thoughts = (str(m.get(key, "")) for m in example.messages for key in THOUGHT_KEYS)
    return "\n".join([*("".join(_said(message)) for message in example.messages), *thoughts])


def _is_written_out(example: Example, text: str) -> bool:
    """Whether `text` is `example` with a template's headings. A passage may hold the answer, but not the question."""
    if isinstance(example, Chat):
        *before, answer = ("".join(_said(message)) for message in example.messages[-2:])
    else:
        *before, answer = [example.text] if isinstance(example, Text) else [example.prompt, example.completion]
    question = "".join(before).strip().partition("\n\n")[0].strip()  # a heading may stand between it and its `input`
    return bool(answer.strip()) and answer.strip() in text and question in text
