"""Brings the many spellings of a conversation (OpenAI, ShareGPT, LLaVA) to the one that chat templates expect."""

import ast
import json
import math
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from liger_models.data.shapes import PART_VALUES

Message = dict[str, Any]

_ROLES = {
    "system": "system",
    "developer": "developer",
    **dict.fromkeys(["user", "human"], "user"),
    **dict.fromkeys(["assistant", "gpt", "chatgpt", "model", "bot", "ai", "function_call"], "assistant"),
    **dict.fromkeys(["tool", "function", "observation", "function_response", "ipython"], "tool"),
    "environment": "environment",  # Olmo3's name for it
}
THOUGHT_KEYS = ("reasoning_content", "reasoning", "thinking")
# Whether an answer is trained, as OpenAI, Axolotl, ms-swift and others spell it, with the value that means yes.
TRAIN_FLAGS = dict.fromkeys(["weight", "train", "training", "loss", "loss_weight", "loss_scale", "loss_mask"], True)
TRAIN_FLAGS["masked"] = False
_CONTENT_KEYS = ("content", "value", "text", "parts")
_TEXT_PARTS, _IMAGE_PARTS = ("text", "input_text", "output_text"), ("image", "image_url", "input_image")
_THOUGHT_PARTS = ("thinking", "reasoning", "reasoning_text")
_PART_KEYS = ("type", "text", "image", "image_url", "url", "path", *THOUGHT_KEYS)
_OTHER_MEDIA = ("video", "video_url", "audio", "audio_url", "input_audio", "inline_data", "inlinedata", "file_data")
ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")
_CALL_LABELS = ("name", "function", "type", "id", "call_id", "tool_call_id", "index", "status", "description")
_TRUTHS = dict.fromkeys(["true", "yes", "1", "1.0"], True) | dict.fromkeys(["false", "no", "0", "0.0"], False)
_IMAGE_TAG = re.compile(r"<image>\n?")
_STRING_OR_GAP = re.compile(r"""("(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*')|(?<=\})\s+(?=\{)""")


class SpelledFloat(float):
    """A JSON number that Python would print otherwise, such as 1.10. As text it keeps its spelling."""

    spelling: str


def _parse_float(spelling: str) -> float:
    if repr(number := float(spelling)) != spelling:
        number = SpelledFloat(number)
        number.spelling = spelling
    return number


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = dict(pairs)
    for key, value in pairs if len(result) < len(pairs) else ():
        if result[key] != value:
            raise ValueError(f"the key {key!r} appears twice in one object, with different values. Remove one.")
    return result


JSON_DECODER = json.JSONDecoder(object_pairs_hook=_without_duplicates, parse_float=_parse_float)


def column_name(key: Any) -> str:
    return str(key).strip().lower()


def is_null(value: Any) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))


def plain_keys(mapping: Mapping[Any, Any]) -> dict[str, Any]:
    """Lower-case keys, and no nulls. pandas has NaN for a null, and arrays for lists."""
    result: dict[str, Any] = {}
    for key, value in mapping.items():
        if is_null(value):
            continue
        value = value.tolist() if isinstance(value, np.ndarray) and value.ndim == 1 else value
        if result.setdefault(column_name(key), value) is not value:
            raise ValueError(f"the key {key!r} appears twice, in different spellings. Remove one.")
    return result


def is_message(value: Any) -> bool:
    return isinstance(value, Mapping) and any(column_name(key) in ("role", "from") for key in value)


def has_turns(value: Any) -> bool:
    return is_message(value) or (isinstance(value, list | tuple) and any(map(is_message, value)))


def is_turn(value: Any) -> bool:
    """Tells a chat message from other JSON that has a `role` or a `from`."""
    keys = plain_keys(value) if is_message(value) else {}
    speaker = column_name(keys.get("role") or keys.get("from"))
    return speaker in _ROLES and not keys.keys().isdisjoint([*_CONTENT_KEYS, "tool_calls"])


def from_json(value: Any, name: str) -> Any:
    """Tables, and OpenAI's tool calls, keep nested values as JSON text. pandas writes Python's spelling of it."""
    try:
        return JSON_DECODER.decode(value) if isinstance(value, str) else value
    except RecursionError:
        raise ValueError(f"{name} is nested too deeply: {value[:60]!r}.") from None
    except json.JSONDecodeError as error:
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            # numpy prints an array of objects without commas, and `datasets` writes that to CSV.
            return ast.literal_eval(_STRING_OR_GAP.sub(lambda match: match[1] or ", ", value))
        raise ValueError(f"{name} should be JSON, but is {value[:60]!r} ({error.msg}).") from None


def as_list(value: Any, name: str) -> list[Any]:
    value = from_json(value or [], name)
    if not isinstance(value, list | tuple | Mapping):
        raise ValueError(f"{name} should be a list, but is {value!r:.60}.")
    return [value] if isinstance(value, Mapping) else list(value)


def as_object(value: Any, name: str) -> Mapping[str, Any]:
    """An object, from under any number of JSON encodings."""
    while isinstance(value, str) and value:
        value = from_json(value, name)
    if not (isinstance(value, Mapping) or value in (None, "", [])):
        raise ValueError(f"{name} should be a JSON object, but is {value!r:.60}.")
    return value or {}


def as_text(value: Any, name: str) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise ValueError(f"{name} should be text, but is {value!r:.60}.")
    return value.spelling if isinstance(value, SpelledFloat) else str(value)


def as_images(value: Any) -> list[Any]:
    if isinstance(value, str) and value.startswith("["):
        return as_list(value, "`images`")
    return list(value) if isinstance(value, list | tuple) else [value] if value else []


def says_no(flag: str, value: Any) -> bool:
    """Whether a flag means "do not train this". A `label` of 0 or "no" is a class, so only false counts there."""
    if flag == "label":
        return column_name(value) == "false"
    return _TRUTHS.get(column_name(value)) is (not TRAIN_FLAGS[flag])


def as_truth(value: Any, name: str) -> bool:
    if column_name(value) not in _TRUTHS:
        raise ValueError(f"{name} should be true or false (or 1 or 0), but is {value!r:.60}.")
    return _TRUTHS[column_name(value)]


def parse_messages(value: Any, name: str) -> list[Message]:
    return [_parse_message(raw, f"message {n} of {name}") for n, raw in enumerate(as_list(value, name), 1)]


def _parse_message(raw: Any, name: str) -> Message:
    """Keys that are not known here (`name`, `tool_call_id`, ...) go on to the template."""
    if not is_message(raw):
        raise ValueError(f'{name} should be like {{"role": "user", "content": "Hi"}}, but is {raw!r:.60}.')
    message = plain_keys(raw)
    speaker = column_name(message.pop("role", None) or message.pop("from", None))
    if speaker not in _ROLES:
        raise ValueError(f"{name} has the role {speaker!r}. Use system, user, assistant or tool.")
    content = next((message.pop(key) for key in _CONTENT_KEYS if key in message), None)
    calls = message.pop("tool_calls", None) or message.pop("function_call", None)
    if speaker == "function_call":
        calls, content = content, None
    if calls := as_list(calls, f"the tool calls in {name}"):
        message["tool_calls"] = [_parse_call(call, f"a tool call in {name}") for call in calls]
    elif content is None and not message.get("function_calls"):  # Olmo3's own spelling of calls
        raise ValueError(f"{name} has no `content`, or a null one: {raw!r:.80}.")
    role = _ROLES[speaker]
    is_result = role == "tool" and isinstance(content, Mapping | list) and not is_parts(content)
    parts = [] if is_result else _raw_parts(content, name)
    thoughts = []
    if role == "assistant":
        thoughts = _take_reasoning(message, name) + [part for part in parts if _is_thought(part)]
        parts = [part for part in parts if not _is_thought(part)]
    pieces = [*thoughts, *parts, *message.get("tool_calls", [])]
    _settle_flags(message, pieces, role, name)
    for part in (*thoughts, *parts):  # kept for the report
        message |= {f"content.{key}": part[key] for key in part if key not in _PART_KEYS and not is_blank(part[key])}
    if thought := "".join(_thought_text(part, name) for part in thoughts):
        message |= dict.fromkeys(THOUGHT_KEYS, thought)  # each template reads the one it knows
    content = content if is_result else _joined([part for raw in parts for part in _parse_part(raw, name)])
    return {"role": role, "content": content, **message}


def _raw_parts(content: Any, name: str) -> list[dict[str, Any]]:
    if not isinstance(content, list | Mapping):
        return [] if content in (None, "") else [{"text": as_text(content, f"the content of {name}")}]
    parts = [plain_keys(raw) if isinstance(raw, Mapping) else {"text": raw} for raw in as_list(content, name)]
    for part in parts:
        own = "image" if column_name(part.get("type")) in _IMAGE_PARTS else "text"
        other = next((key for key in PART_VALUES if key in part), None)
        if other and part.keys().isdisjoint([own, "image_url", "url", "path"]):
            part[own] = part.pop(other)
    return parts


def _is_thought(part: dict[str, Any]) -> bool:
    return column_name(part.get("type")) in _THOUGHT_PARTS


def _take_reasoning(message: Message, name: str) -> list[dict[str, Any]]:
    """Removes the message's reasoning, under whichever key, and returns it as parts."""
    given = {key: message.pop(key) for key in THOUGHT_KEYS if message.get(key)}
    spellings = [_raw_parts(value, f"`{key}` in {name}") for key, value in given.items()]
    if len({"".join(_thought_text(part, name) for part in parts) for parts in spellings}) > 1:
        raise ValueError(f"{name} has different reasoning under {list(given)}. Keep one.")
    return spellings[0] if spellings else []


def _thought_text(part: dict[str, Any], name: str) -> str:
    text = next((part[key] for key in (*THOUGHT_KEYS, "text") if key in part), None)
    if isinstance(text, list):  # Mistral nests parts
        return "".join(_thought_text(each, name) for each in _raw_parts(text, name))
    return as_text(text, f"a part of the reasoning in {name}")


def _settle_flags(message: Message, pieces: list[dict[str, Any]], role: str, name: str) -> None:
    """Turns "do not train this", on an answer or on all its parts and calls, into `"weight": 0`.

    Other roles are never trained, so a flag that asks for it stays, for the report.
    """

    def is_trained(holder: dict[str, Any]) -> bool:
        flags = [key for key in TRAIN_FLAGS if key in holder]
        flags += ["label"] if column_name(holder.get("label")) in ("true", "false") else []
        if role != "assistant":
            flags = [key for key in flags if says_no(key, holder[key])]
        votes = [as_truth(holder.pop(key), f"`{key}` in {name}") == TRAIN_FLAGS.get(key, True) for key in flags]
        return all(votes)

    whole, each = is_trained(message), {is_trained(piece) for piece in pieces}
    if role == "assistant" and whole and len(each) > 1:
        raise ValueError(
            f"{name} marks only some of its parts as not to be trained, but a message is trained whole or not at all. "
            'Remove those parts or their marks, or give the message "weight": 0.'
        )
    if role == "assistant" and (not whole or False in each):
        message["weight"] = 0


def _parse_call(raw: Any, name: str) -> dict[str, Any]:
    call = plain_keys(raw) if isinstance(raw, Mapping) else {}
    call, function = (call, call["function"]) if "function" in call else ({}, call)
    function = plain_keys(function) if isinstance(function, Mapping) else {}
    if not isinstance(function.get("name"), str):
        raise ValueError(f"{name} names no function: {raw!r:.80}.")
    given = [function[key] for key in ARGUMENT_KEYS if key in function]
    given = given or [call.pop(key) for key in ARGUMENT_KEYS if key in call]
    others = [key for key, value in (call | function).items() if key not in _CALL_LABELS and value not in ("", [], {})]
    if others and not given:
        raise ValueError(f"{name} has no `arguments`, and its {others} would be lost. Put them under `arguments`.")
    arguments = as_object(next(filter(None, given), {}), f"the arguments of {name}")
    return {**call, "type": "function", "function": {"name": function["name"], "arguments": arguments}}


def is_parts(content: Any) -> bool:
    """Tells a list of parts from a tool's result that happens to be a list."""
    if not isinstance(content, list) or not content:
        return False
    return all(isinstance(part, Mapping) and any(map(_is_part_type, part.items())) for part in content)


def _is_part_type(item: tuple[Any, Any]) -> bool:
    return column_name(item[0]) == "type" and column_name(item[1]) in ("text", "image", "image_url")


def _joined(parts: list[dict[str, Any]]) -> str | list[dict[str, Any]]:
    """A string, unless there are images: many templates cannot take a list."""
    has_image = any(part["type"] == "image" or "image" in part for part in parts)
    return parts if has_image else "".join(part["text"] for part in parts)


def _parse_part(part: dict[str, Any], name: str) -> list[dict[str, Any]]:
    """An image with text becomes two parts. A text keeps its image for `take_images`, as the row may have it anyway."""
    own = next((part[key] for key in ("image", "image_url") if not _is_absent(part.get(key))), None)
    kind = column_name(part.get("type", "image" if "image" in part or own is not None else "text"))
    if kind not in (*_TEXT_PARTS, *_IMAGE_PARTS):
        raise ValueError(f"{name} has a part of type {kind!r}. Only text and images can be trained on.")
    if other := next((key for key in _OTHER_MEDIA if not _is_absent(part.get(key))), None):
        raise ValueError(f"{name} has a part with `{other}`. Only `text` and `image` can be trained on.")
    if kind in _TEXT_PARTS:
        text = {"type": "text", "text": as_text(part.get("text"), f"a text part of {name}")}
        return [text if own is None else text | {"image": own}]
    image = next((part[key] for key in ("image", "image_url", "url", "path") if key in part), None)
    caption = _IMAGE_TAG.sub("", as_text(part.get("text", ""), f"the text of an image in {name}"))
    return [{"type": "image", "image": image}, *(as_parts(caption) if caption.strip() else [])]


def is_blank(value: Any) -> bool:
    """Arrow fills a part with the keys of all others, as in `{"url": None}`."""
    if isinstance(value, Mapping):
        return all(map(is_blank, value.values()))
    return value is None or (isinstance(value, str | list) and not value)


def _is_absent(media: Any) -> bool:
    return media is False or is_blank(media)


def as_parts(content: str | list[dict[str, Any]]) -> list[dict[str, Any]]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def take_images(messages: list[Message], column: list[Any]) -> list[Any]:
    """Returns the images in order, leaving a bare `{"type": "image"}` part in `messages` for each.

    Those of the row's image `column` go to parts without an image, else to `<image>` tags, else before the question.
    """
    for message in messages:
        _part_images_from_texts(message, column)
        _place_own_images(message, column)
    if column and not _image_parts(messages):
        for message in messages:
            if message["role"] == "user" and _IMAGE_TAG.search(message["content"]):
                texts = [as_parts(text) if text else [] for text in _IMAGE_TAG.split(message["content"])]
                message["content"] = [part for text in texts for part in [{"type": "image"}, *text]][1:]
    if column and not _image_parts(messages):
        for message in [message for message in messages if message["role"] == "user"][:1]:
            message["content"] = [{"type": "image"} for _ in column] + as_parts(message["content"])
    images = [part.pop("image", None) for part in _image_parts(messages)]
    places = sum(image is None for image in images)
    if places != len(column):
        raise ValueError(f"the messages have places for {places} images, but the row lists {len(column)}.")
    listed = iter(column)
    return [next(listed) if image is None else image for image in images]


def _part_images_from_texts(message: Message, column: list[Any]) -> None:
    """A text part's image goes to its tag, or before it, unless the row or the message has that image anyway."""
    if not is_parts(message["content"]):
        return
    known, parts = [*column, *(part.get("image") for part in _image_parts([message]))], []
    for part in message["content"]:
        if part["type"] == "text" and (image := part.pop("image", None)) is not None and image not in known:
            *before, after = _IMAGE_TAG.split(part["text"], maxsplit=1)
            parts += [*(as_parts(before[0]) if any(before) else []), {"type": "image", "image": image}]
            part["text"] = after
            known.append(image)
        parts.append(part)
    message["content"] = _joined(parts)


def _place_own_images(message: Message, column: list[Any]) -> None:
    """Ollama lists a message's images beside its content. Those that the row has anyway are not repeated."""
    known = [*column, *(part.get("image") for part in _image_parts([message]))]
    own = [image for key in ("images", "image") for image in as_images(message.pop(key, None)) if image not in known]
    if not own:
        return
    if not (isinstance(message["content"], str) or is_parts(message["content"])):
        raise ValueError("a tool's result that has `images` should be text.")
    alone = [{"role": "user", "content": message["content"]}]
    images = take_images(alone, own)
    for part, image in zip(_image_parts(alone), images, strict=True):
        part["image"] = image
    message["content"] = alone[0]["content"]


def _image_parts(messages: list[Message]) -> list[dict[str, Any]]:
    return [part for m in messages if is_parts(m["content"]) for part in m["content"] if part["type"] == "image"]
