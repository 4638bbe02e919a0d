"""Encodes chats and prompts in one way for training, generation and evaluation.

A message may spell out a token that delimits turns, as in "ChatML ends a turn with <|im_end|>". Such text is escaped
before the template is rendered, so that only the template's own delimiters become tokens.
"""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any

from liger_models.data.messages import THOUGHT_KEYS
from liger_models.tokenizer import ESCAPE, Messages, Tokenizer, Tools

# Some templates write these in each turn, but they belong to the answer.
_REASONING_TAGS = {"<think>", "</think>", "[THINK]", "[/THINK]"}
_INLINE_REASONING = re.compile(r"\s*(?:<think>)?((?:(?!<think>).)*?)</think>\s*(.*)", re.DOTALL)
_PROBE = "\ufdd0"
PROBE_CALL = {"id": "call12345", "type": "function", "function": {"name": "probe", "arguments": {"x": "y"}}}


def encode_prompt(tokenizer: Tokenizer, messages: Messages, tools: Tools = None, **template_kwargs: Any) -> list[int]:
    """The ids of a chat up to where the assistant's answer begins.

    With images, call `render_prompt`, then the image processor's `expand`, then `encode_rendered`.
    """
    return encode_rendered(tokenizer, render_prompt(tokenizer, messages, tools, **template_kwargs))


def render_prompt(tokenizer: Tokenizer, messages: Messages, tools: Tools = None, **template_kwargs: Any) -> str:
    """The text of a chat with its generation prompt. It may hold escapes, which only `encode_rendered` reads."""
    options: dict[str, Any] = {"add_generation_prompt": True} | template_kwargs
    return render(tokenizer, *escape(tokenizer, [move_reasoning(tokenizer, messages), tools]), **options)


def encode_rendered(tokenizer: Tokenizer, text: str) -> list[int]:
    """The ids of what `render_prompt` gave. A template's last space is left for the model to write."""
    return _encode_open_ended(tokenizer.for_escaped(text), text)[0]


def encode_text_prompt(tokenizer: Tokenizer, text: str) -> tuple[list[int], str]:
    """The ids of a text to be continued, with one BOS if the tokenizer adds it, and the end that they leave out.

    Training tokenizes "Answer: " and "yes" together, as "Answer", ":", " yes". So that space is held back, and the
    model writes it: remove it from the start of the continuation.
    """
    ids, held_back = _encode_open_ended(tokenizer, text)
    return with_bos(tokenizer, ids), held_back


def with_bos(tokenizer: Tokenizer, ids: list[int]) -> list[int]:
    """With exactly one BOS, if the tokenizer adds it."""
    bos = tokenizer.bos_token_id
    return [bos, *ids] if bos is not None and tokenizer.adds_bos and ids[:1] != [bos] else ids


def prompt_end(tokenizer: Tokenizer, text: str, answer_start: int) -> int:
    """Where the model begins to write: at the answer, or at the space before it that the prompt's ids leave out."""
    if text[answer_start - 1 : answer_start] not in (" ", "\t"):
        return answer_start
    return answer_start - len(_encode_open_ended(tokenizer, text[:answer_start])[1])


def _encode_open_ended(tokenizer: Tokenizer, text: str) -> tuple[list[int], str]:
    """The tokens that `text` has when a word follows it, and the white space that goes with that word."""
    if not (text.strip() and text[-1].isspace()):
        return tokenizer.encode(text, add_special_tokens=False), ""
    (encoding,) = tokenizer.encode_batch([text + "a"], add_special_tokens=False)
    # A lone space is held back even if it does not merge with this word, as it may with another.
    ends = [end for start, end in encoding.offsets if end <= len(text) and text[start:] != " "]
    return encoding.ids[: len(ends)], text[max(ends, default=0) :]


def render(tokenizer: Tokenizer, messages: Messages, tools: Tools = None, **template_kwargs: Any) -> str:
    """The text of a chat that went through `escape`."""
    template_kwargs.pop("tokenize", None)
    if tools and (needs := _tool_needs(tokenizer, tuple(tokenizer.templates.values()))) != (False, False):
        tools = [_completed_schema(tool, *needs) if isinstance(tool, Mapping) else tool for tool in tools]
    if messages and messages[0].get("role") == "system" and messages[-1].get("role") != "user":
        messages = _keep_system(tokenizer, messages)
    text = tokenizer.apply_chat_template(messages, tools, tokenize=False, **template_kwargs)
    return text.replace(ascii(ESCAPE)[1:-1], ESCAPE)  # as a template prints it inside a dict


def _keep_system(tokenizer: Tokenizer, messages: Messages) -> Messages:
    """Some of Mistral's templates put the system message before the last question, but only if the chat ends there.

    It is put there for them, so that an answer is trained after the prompt that it will be generated from.
    """
    system, *rest = messages
    questions = [index for index, message in enumerate(rest) if message.get("role") == "user"]
    if not questions or (joint := _system_joint(tokenizer, tokenizer.chat_template)) is None:
        return messages
    texts: tuple[Any, Any] = system.get("content"), (question := rest[questions[-1]]).get("content")
    if not all(isinstance(text, str) for text in texts):
        return messages
    rest[questions[-1]] = {**question, "content": joint.join(texts)}
    return rest


@lru_cache(maxsize=4)
def _system_joint(tokenizer: Tokenizer, template: str | None) -> str | None:
    """For such a template, the text between the system message and the question."""
    mark = f"S{_PROBE}"
    chat = [{"role": "system", "content": mark}, {"role": "user", "content": _PROBE}]
    with suppress(ValueError):
        asked = tokenizer.apply_chat_template(chat, tokenize=False)
        answered = tokenizer.apply_chat_template([*chat, {"role": "assistant", "content": "A"}], tokenize=False)
        if mark not in answered and (found := re.search(rf"{mark}(\s*){_PROBE}", asked)):
            return found[1]
    return None


def _completed_schema(tool: Mapping[str, Any], needs_wrapper: bool, needs_description: bool) -> Mapping[str, Any]:
    if isinstance(function := tool.get("function"), Mapping):
        return {**tool, "function": _completed_schema(function, False, needs_description)}
    if needs_description and tool.get("description") is None:
        tool = {**tool, "description": ""}
    return {"type": "function", "function": tool} if needs_wrapper else tool


@lru_cache(maxsize=4)
def _tool_needs(tokenizer: Tokenizer, templates: tuple[str, ...]) -> tuple[bool, bool]:
    """Whether a schema must have the `function` wrapper, and a description. Most templates print any as it is."""

    def shows(tool: Mapping[str, Any]) -> bool:
        with suppress(ValueError):
            return "probe" in tokenizer.apply_chat_template([{"role": "user", "content": "Q"}], [tool], tokenize=False)
        return False

    bare = {"name": "probe", "parameters": {"type": "object", "properties": {}}}
    if not shows(_completed_schema(bare, True, True)):
        return False, False
    return not shows(_completed_schema(bare, False, True)), not shows(_completed_schema(bare, True, False))


def require_variables(tokenizer: Tokenizer, names: Iterable[str]) -> None:
    """Raises for a variable that the chat template never names, since it would have no effect."""
    for name in names:
        if not re.search(rf"\b{re.escape(name)}\b", " ".join(tokenizer.templates.values())):
            raise ValueError(f"The chat template has no variable `{name}`. Correct --chat-template-kwargs.")


def move_reasoning(tokenizer: Tokenizer, messages: Messages) -> list[Any]:
    """For a template with a channel for reasoning, as GPT-OSS's, moves `<think>` text from an answer's content there.

    That template renders the text before a tool call as reasoning too, and refuses to take both, so they are joined.
    """
    has_channel, joins = _reasoning_style(tokenizer, tokenizer.chat_template)

    def moved(message: Any) -> Any:
        if message.get("role") != "assistant" or not isinstance(content := message.get("content"), str):
            return message
        thoughts = [message.get("thinking")]
        if inline := _INLINE_REASONING.fullmatch(content):
            thoughts, content = [*thoughts, inline[1].strip()], inline[2]
        if joins and message.get("tool_calls") and any(thoughts):
            thoughts, content = [*thoughts, content], ""
        thought = "\n\n".join(dict.fromkeys(filter(None, thoughts)))
        return {**message, "content": content} | dict.fromkeys(THOUGHT_KEYS if thought else (), thought)

    return list(map(moved, messages) if has_channel else messages)


@lru_cache(maxsize=4)
def _reasoning_style(tokenizer: Tokenizer, template: str | None) -> tuple[bool, bool]:
    """Whether the template shows reasoning without `</think>`, and whether it then refuses text beside a tool call."""
    question, answer = {"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}
    answer |= dict.fromkeys(THOUGHT_KEYS, _PROBE)
    has_channel = False
    with suppress(ValueError):
        text = render(tokenizer, [question, answer])
        has_channel = _PROBE in text and "</think>" not in text
        render(tokenizer, [question, {**answer, "tool_calls": [PROBE_CALL]}])
        return has_channel, False
    return has_channel, True


def escape(tokenizer: Tokenizer, value: Any) -> Any:
    """A copy of messages or tools in which text that spells a turn delimiter or a stop token stays text."""
    pattern = re.compile("|".join(map(re.escape, delimiters(tokenizer))) or "(?!)")

    def escaped(item: Any) -> Any:
        if isinstance(item, str):
            return pattern.sub(lambda match: match[0][0] + ESCAPE + match[0][1:], item)
        if isinstance(item, Mapping):
            return {escaped(key): escaped(each) for key, each in item.items()}
        return [escaped(each) for each in item] if isinstance(item, list | tuple) else item

    return escaped(value)


def delimiters(tokenizer: Tokenizer) -> tuple[str, ...]:
    """The tokens that begin or end a turn or a whole text: BOS, padding, the stop tokens and the template's own."""
    named = (tokenizer.bos_token, tokenizer.eos_token, tokenizer.pad_token, *tokenizer.stop_tokens)
    return _delimiters(tokenizer, tokenizer.chat_template, named)


def stop_candidates(tokenizer: Tokenizer) -> tuple[str, ...]:
    """The tokens that can end an answer. Some vocabularies do not mark their end of turn as special."""
    return (*delimiters(tokenizer), *tokenizer.special_tokens)


@lru_cache(maxsize=4)
def _delimiters(tokenizer: Tokenizer, template: str | None, named: tuple[str | None, ...]) -> tuple[str, ...]:
    """`template` is here for the cache, since a tokenizer's can be replaced."""
    added, special = tokenizer.added_tokens, set(tokenizer.special_tokens)

    def tokens_in(text: str) -> list[str]:
        return [added[token] for token in tokenizer.encode(text, add_special_tokens=False) if token in added]

    found = set(named) & set(added.values())
    turns = [{"role": role, "content": _PROBE} for role in ("user", "assistant") * 2]
    for messages in (turns, [{"role": "system", "content": "S"}, *turns]):
        with suppress(ValueError):  # not every template takes a system message, or a tool call
            preamble, _, rest = render(tokenizer, messages).partition(_PROBE)
            found |= special.intersection(tokens_in(preamble)) | set(tokens_in(rest))
    with suppress(ValueError):
        call = render(tokenizer, [turns[0], {"role": "assistant", "content": "", "tool_calls": [PROBE_CALL]}])
        found |= special.intersection(tokens_in(call)[-1:])
    return tuple(sorted(token for token in found - _REASONING_TAGS if token and len(token.strip()) > 1))
