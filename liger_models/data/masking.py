"""Finds the assistant's turns in a rendered conversation, for any chat template.

Templates do not say which text is the assistant's, and comparing growing prefixes fails on those that rewrite earlier
turns. So the conversation is rendered a second time, with a mark at the end of each message. A turn runs from the
first assistant header after the previous message's mark to the first end of turn after its own. Header and end of turn
are learnt from a probe conversation. Text inside a message cannot pass for either, and a lost mark is a lost message.
"""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import count, takewhile
from typing import Any

from liger_models.data.chats import PROBE_CALL
from liger_models.data.formats import Chat
from liger_models.data.messages import THOUGHT_KEYS, Message, is_parts

Span = tuple[int, int]  # characters, as in a slice
Key = tuple[int, int]  # a message's index, and 0 for its text or the number of one of its tool calls

_MARK = re.compile("\ufdd0(\\d+)x(\\d+)\ufdd1")  # Unicode's non-characters, which are meant for this
_ATOM = re.compile(r"<[^<>\s]+>|\[/?[A-Z_]+\]|.", re.DOTALL)  # a tag such as <|im_end|> or [/INST], or a character
_TAG = re.compile(r"\s*<[^<>\s]+>")
_REASONING_END = re.compile(r"(?<=\S)(?<!<think>)(?=\s*</think>)")
_TOOL = {
    "type": "function",
    "function": {
        "name": "probe",
        "description": "A probe.",
        "parameters": {"type": "object", "properties": {"x": {"type": "string", "description": "X."}}, "required": []},
    },
}
_CALLING = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "", "tool_calls": [PROBE_CALL]}]


@dataclass
class Masker:
    """`render(messages, tools=, add_generation_prompt=)` gives text. Some templates change their layout for tools."""

    render: Callable[..., str]
    has_tools: bool
    stops: tuple[str, ...]  # the tokens that can end an answer
    eos: str | None

    def spans(self, chat: Chat) -> tuple[str, list[Span]]:
        """The conversation's text, and the parts of it that are trained. A last answer always ends in a stop token."""
        return self.answers(chat)[:2]

    def answers(self, chat: Chat) -> tuple[str, list[Span], list[Span]]:
        """As `spans`, and then the answers that are only context."""
        text = self.render(chat.messages, tools=chat.tools)
        marks = self._find_marks(chat, text)
        if self.has_tools and not self._shows_tools:
            raise ValueError("the chat template leaves out the row's `tools`. Use a template that takes tools.")
        spans: list[Span] = []
        context: list[Span] = []
        cursor = 0
        for index, message in enumerate(chat.messages):
            for key in ("function_calls", "functions"):  # Olmo3's own spelling, as text
                if str(message.get(key, "")) not in text:
                    raise ValueError(f"the chat template leaves out `{key}`. Write `tool_calls` and `tools` instead.")
            own = [marks[key] for key in _keys(index, message) if key in marks]
            if message["role"] != "assistant":
                cursor = max([cursor, *own]) if index or message["role"] == "user" else 0  # system text gets moved
                continue
            start = self._start(text, message, cursor, min(own))
            limit = min((mark for mark in marks.values() if mark > max(own)), default=len(text))
            cursor = self._end(text, message, max(own), limit, is_last=index == len(chat.messages) - 1)
            (spans if is_trained(message) else context).append((start, cursor))
        if spans:
            self._require_reasoning(chat, spans[-1][0])
        if is_trained(last := chat.messages[-1]) and (ending := self._missing_end(text[:cursor], last)):
            text = text[:cursor] + ending
            spans[-1] = (spans[-1][0], len(text))
        return text, spans, context

    def _missing_end(self, text: str, last: Message) -> str:
        """What the last answer needs to end in a stop token: the token that opens the next turn, or else EOS."""
        if not self._is_open_ended:
            return "" if text.endswith(self.stops) else self.eos or ""
        closing = (self._call_closing if "tool_calls" in last else None) or self._closing
        if not closing.endswith(self.stops):
            return self.eos or ""
        return closing.lstrip() if text[-1:].isspace() else closing

    def _require_reasoning(self, chat: Chat, start: int) -> None:
        """Templates drop earlier reasoning on purpose. That of the last trained answer, from `start` on, must stay."""
        index = max(i for i, message in enumerate(chat.messages) if is_trained(message))
        if (marked := _with_reasoning_marks(chat.messages[index])) == chat.messages[index]:
            return
        text = self.render([*chat.messages[:index], marked, *chat.messages[index + 1 :]], tools=chat.tools)
        given = "".join(value for value in marked.values() if isinstance(value, str))
        if not (lost := set(_MARK.findall(given)) - set(_MARK.findall(text, start))):
            return
        advice = "Give --chat-template-path a template that keeps it, such as TRL's *_training.jinja for this model"
        if index < len(chat.messages) - 1:
            advice = "End the chat with that answer"
        elif ("0", "0") in lost:
            advice = (
                "Write it into `content`, between <think> and </think>, or give --chat-template-path a template that "
                "takes `reasoning_content`"
            )
        raise ValueError(
            f"the chat template leaves out the reasoning of message {index + 1}, the last answer to train on. "
            f"{advice}; or remove the reasoning."
        )

    def _find_marks(self, chat: Chat, text: str) -> dict[Key, int]:
        """Where each mark falls in `text`, from the first way of marking that changes nothing else in it."""
        # Templates trim the white space around a message, or that after `</think>`, and some test how a prompt ends.
        for only_answers, after_space in ((False, False), (True, False), (True, True)):
            marked = [
                message if only_answers and message["role"] != "assistant" else _with_marks(index, message, after_space)
                for index, message in enumerate(chat.messages)
            ]
            pieces = _MARK.split(self.render(marked, tools=chat.tools))
            if "".join(pieces[::3]) == text:
                break
        else:
            raise ValueError("the chat template rewrites an answer in a way that hides where it ends.")
        marks: dict[Key, int] = {}
        position = 0
        for before, index, call in zip(pieces[::3], pieces[1::3], pieces[2::3], strict=False):
            position += len(before)
            marks.setdefault((int(index), int(call)), position)
        for index, message in enumerate(chat.messages):
            for key in _keys(index, message) if marked[index] is not message else ():
                if key not in marks:
                    what = f"tool call {key[1]}" if key[1] else "the text"
                    raise ValueError(
                        f"the chat template leaves out {what} of message {index + 1} ({message['role']}). "
                        "Use a template that takes it, or change the row."
                    )
        return marks

    def _start(self, text: str, message: Message, cursor: int, mark: int) -> int:
        header, prefill = self._opening
        found = text.find(header, cursor, mark) if header else -1
        if found < 0 and self._result_closing:  # in Mistral's templates, no header follows a tool's result
            header, found = self._result_closing, text.find(self._result_closing, cursor, mark)
        if found < 0:  # begin with the message's own words
            words = message["tool_calls"][0]["function"]["name"] if "tool_calls" in message else last_words(message)
            return max(cursor, mark - len(words))
        start = found + len(header)
        return start + len(prefill) if text.startswith(prefill, start, mark) else start

    def _end(self, text: str, message: Message, mark: int, limit: int, is_last: bool) -> int:
        if is_last and not self._always_prompts:  # all that follows ends the turn, often not as earlier turns end
            return max(mark, len(text.rstrip())) if self._closing.strip() else len(text)
        closings = [self._closing, *([self._call_closing] if "tool_calls" in message and self._call_closing else [])]
        found = re.compile("|".join(map(re.escape, closings))).search(text, mark, limit)
        return found.end() if found else mark

    def _probe(self, roles: str, **options: Any) -> list[str]:
        """The text after each message of a probe conversation; `roles` is like "uaua"."""
        messages = [{"role": "user" if role == "u" else "assistant", "content": _mark((0, 0))} for role in roles]
        after = _MARK.split(self.render(messages, tools=[_TOOL] if self.has_tools else None, **options))[3::3]
        if len(after) != len(roles):
            raise ValueError("the chat template does not show each message once, so the answers cannot be found.")
        return after

    @cached_property
    def _opening(self) -> tuple[str, str]:
        """The header of every assistant turn, and what the generation prompt adds to it (`<think>`)."""
        (bare,), (prompt,) = self._probe("u"), self._probe("u", add_generation_prompt=True)
        earlier, _, last, _ = self._probe("uaua")
        opening = _common_start(prompt, earlier, last)
        header = opening.removeprefix(_common_start(bare, opening))
        return header if header.strip() else opening, prompt.removeprefix(opening)

    @cached_property
    def _closing(self) -> str:
        """The end of an assistant turn that is not the last."""
        _, earlier, _, last = self._probe("uaua")
        shared = _common_start(earlier, last)
        tag = _TAG.match(earlier)
        if tag and (self._always_prompts or not shared.strip()):
            return tag.group()
        return shared.rstrip() or shared

    @cached_property
    def _is_open_ended(self) -> bool:
        """Whether nothing closes an answer, as in GLM-4's template, where the next turn's `<|user|>` is the stop."""
        return bool(_TAG.match(self._closing)) and not self._probe("ua")[-1].strip()

    @cached_property
    def _always_prompts(self) -> bool:
        """Some templates open a new assistant turn even after an answer."""
        header = self._opening[0].strip()
        return bool(header) and self._probe("ua")[-1].rstrip().endswith(header)

    @cached_property
    def _shows_tools(self) -> bool:
        return "probe" in self.render([{"role": "user", "content": "Q"}], tools=[_TOOL])

    @cached_property
    def _call_closing(self) -> str | None:
        """The tag that ends a tool call (GPT-OSS's `<|call|>`), or else opens its result (GLM's `<|observation|>`)."""
        tools = [_TOOL] if self.has_tools else None
        with suppress(ValueError):
            call = self.render(_CALLING, tools=tools).rstrip()
            if not self._is_open_ended:
                last = _ATOM.findall(call)[-1]
                return last if len(last) > 1 else None
            answered = self.render([*_CALLING, {"role": "tool", "content": "R"}], tools=tools)
            if answered.startswith(call) and (tag := _TAG.match(answered, len(call))):
                return tag.group()
        return None

    @cached_property
    def _result_closing(self) -> str | None:
        """The tag that ends a prompt whose last message is a tool's result."""
        result = {"role": "tool", "content": "R", "tool_call_id": PROBE_CALL["id"]}
        tools = [_TOOL] if self.has_tools else None
        with suppress(ValueError):
            text = self.render([*_CALLING, result], tools=tools, add_generation_prompt=True)
            return last if len(last := _ATOM.findall(text)[-1]) > 1 else None
        return None


def is_trained(message: Message) -> bool:
    return message["role"] == "assistant" and message.get("weight", 1) != 0


def _common_start(*texts: str) -> str:
    columns = zip(*map(_ATOM.findall, texts), strict=False)
    return "".join(atoms[0] for atoms in takewhile(lambda atoms: len(set(atoms)) == 1, columns))


def _mark(key: Key) -> str:
    return f"\ufdd0{key[0]}x{key[1]}\ufdd1"


def last_words(message: Message) -> str:
    """The text that a message ends with."""
    content = message["content"]
    text = content[-1].get("text", "") if is_parts(content) else content
    return text.strip() if isinstance(text, str) else ""


def _keys(index: int, message: Message) -> list[Key]:
    """The marks that a message gets. An empty prompt gets none, as templates treat it differently from any other."""
    if "tool_calls" in message:
        return [(index, number) for number in range(1, len(message["tool_calls"]) + 1)]
    return [(index, 0)] if last_words(message) or message["role"] == "assistant" else []


def _with_marks(index: int, message: Message, after_space: bool) -> Message:
    def marked(text: str, call: int = 0) -> str:
        words = text if after_space else text.rstrip()
        return words + _mark((index, call)) + text[len(words) :]

    if "tool_calls" in message:
        calls = [
            {**call, "function": {**call["function"], "name": marked(call["function"]["name"], number)}}
            for number, call in enumerate(message["tool_calls"], 1)
        ]
        return {**message, "tool_calls": calls}
    content = message["content"]
    if not _keys(index, message):
        return message
    if isinstance(content, str):
        return {**message, "content": marked(content)}
    *parts, last = content if content[-1]["type"] == "text" else [*content, {"type": "text", "text": ""}]
    return {**message, "content": [*parts, {**last, "text": marked(last["text"])}]}


def _with_reasoning_marks(answer: Message) -> Message:
    """Puts mark (0, 0) after the reasoning that has a key, and (0, n) before the n-th `</think>` of the content."""
    marked = {key: answer[key] + _mark((0, 0)) for key in THOUGHT_KEYS if str(answer.get(key) or "").strip()}
    if isinstance(answer["content"], str):
        numbers = count(1)
        marked["content"] = _REASONING_END.sub(lambda _: _mark((0, next(numbers))), answer["content"])
    return answer | marked
