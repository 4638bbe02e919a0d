"""A model's reply as a message, with its reasoning apart from its answer."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from liger_models.generation.tool_calls import TAGS, split_calls, tool_call
from liger_models.tokenizer import Tokenizer

_THINK = "<think>", "</think>"
_OTHER_THINKS = ("[THINK]", "[/THINK]"), ("<|channel>thought", "<channel|>")  # Mistral's and Gemma 4's
_CHANNEL, _MESSAGE, _START, _END = "<|channel|>", "<|message|>", "<|start|>", "<|end|>"  # GPT-OSS's markup
_PROMPT_TAIL = 16  # tokens; enough to see whether a prompt ends on <think>


class ReplyParser:
    """Reads GPT-OSS's channels if the vocabulary has them, and otherwise `<think>` blocks or their like.

    `think_tags` says whether such a block is reasoning or a part of the answer. By default it is reasoning if the chat
    template has these tags: a model that is only asked for them keeps them in its answer, where format rewards look.
    With the schemas of `tools`, calls in the answer become `tool_calls`, as GPT-OSS's always do.
    """

    def __init__(
        self, tokenizer: Tokenizer, think_tags: bool | None = None, tools: Sequence[Mapping[str, Any]] = ()
    ) -> None:
        self.tokenizer, self.channels = tokenizer, tokenizer.token_to_id(_CHANNEL) is not None
        templates = " ".join(tokenizer.templates.values())
        self.think = next((tags for tags in _OTHER_THINKS if tags[0] in templates), _THINK)
        if think_tags is None:
            think_tags = any(tag in templates for tag in self.think)
        self.think_tags, self.tools = think_tags, tools
        markup = (_CHANNEL, _MESSAGE, _START, _END) if self.channels else self.think if think_tags else ()
        # The special tokens that the text given to `split` must leave out.
        kept = {*(tag.removesuffix("thought") for tag in markup), *(TAGS if tools else ())}
        self.skipped = {tokenizer.token_to_id(token) for token in tokenizer.special_tokens if token not in kept}

    def parse(self, reply: Sequence[int], prompt: Sequence[int], held_back: str = "") -> dict[str, Any]:
        """The assistant's message. Its reasoning has the key that the family's chat template and TRL use.

        `held_back` is the end of the prompt's text that its tokens leave for the model to write.
        """
        text = self.tokenizer.decode([token for token in reply if token not in self.skipped])
        return self.split(text.removeprefix(held_back), prompt)

    def split(self, text: str, prompt: Sequence[int]) -> dict[str, Any]:
        """As `parse`, for a reply that is decoded. One that is cut off inside its reasoning has no content."""
        if self.channels:
            return {"role": "assistant", **_split_channels(text)}
        message: dict[str, Any] = {"role": "assistant", "content": text}
        if self.think_tags:
            begin, end = self.think
            reasoning, opened = "", self.tokenizer.decode(prompt[-_PROMPT_TAIL:]).rstrip().endswith(begin)
            if opened or text.lstrip().startswith(begin):
                reasoning, _, text = text.lstrip().removeprefix(begin).partition(end)
                text = text.lstrip()
            message |= {"content": text, "reasoning_content": reasoning.strip()}
        if self.tools:
            text, calls = split_calls(text, self.tools)
            message |= {"content": text, "tool_calls": calls} if calls else {}
        return message


def _split_channels(text: str) -> dict[str, Any]:
    answers, thoughts, calls = [], [], []
    for index, message in enumerate(re.split(f"{re.escape(_START)}|{re.escape(_END)}", text)):
        header, has_body, body = message.partition(_MESSAGE)
        if not has_body:
            if index == 0 and _CHANNEL not in header:  # plain text, or the prompt has opened the final channel
                answers.append(header)
        elif call := re.search(r"to=(?:functions\.)?([\w.-]+)", header):
            with suppress(ValueError, RecursionError):  # arguments that are not JSON stay text
                body = json.loads(body)
            calls.append(tool_call(call[1], body))
        elif _CHANNEL in header and f"{_CHANNEL}final" not in header:
            thoughts.append(body)
        else:
            answers.append(body)
    return {"content": "".join(answers), "thinking": "\n".join(thoughts)} | ({"tool_calls": calls} if calls else {})
