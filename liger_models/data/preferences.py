"""Recognises the rows of post-training: preference pairs, answers with a label, and prompts alone."""

from collections.abc import Mapping
from typing import Any

from liger_models.data.formats import (
    Chat,
    Completion,
    Example,
    alpaca,
    as_chat,
    asks_for_chat,
    nested,
    prompt_completion,
)
from liger_models.data.messages import as_text, as_truth, column_name, has_turns, parse_messages, plain_keys

_QUESTIONS = ("question", "instruction", "input")  # these are chats, as they are in fine-tuning


def parse_pair(value: Any) -> tuple[str, list[Example]]:
    """The name of the row's format, and its prompt with the chosen answer and with the rejected one."""
    row = _columns(value, "`chosen` and `rejected`", ("chosen", "rejected"))
    chosen, rejected = answers = [nested(row[column], f"`{column}`") for column in ("chosen", "rejected")]
    if has_turns(chosen) != has_turns(rejected):
        raise ValueError("`chosen` and `rejected` should both be text, or both be messages.")
    column = next((name for name in ("prompt", "messages", "conversations", *_QUESTIONS) if name in row), None)
    prompt = nested(row[column], f"`{column}`") if column else None
    if has_turns(chosen):
        answers = [parse_messages(chosen, "`chosen`"), parse_messages(rejected, "`rejected`")]
        # Many data sets give whole conversations, and repeat their start in `prompt`.
        if column and answers[0][0]["role"] != "assistant":
            start = parse_messages(prompt, f"`{column}`") if column == "prompt" and has_turns(prompt) else []
            column = column if answers[0][: len(start)] != start else None
            overlaps = (n for n in range(len(start), 0, -1) if all(each[:n] == start[-n:] for each in answers))
            if column and (repeated := next(overlaps, 0)):  # all of the prompt but, say, its system message
                answers = [each[repeated:] for each in answers]
    else:
        answers = [as_text(chosen, "`chosen`"), as_text(rejected, "`rejected`")]
        if column in _QUESTIONS:
            return "preference", [alpaca(row | {"completion": answer}, column, "completion") for answer in answers]
    if column in ("messages", "conversations"):
        prompt = parse_messages(prompt, f"`{column}`")
        if prompt and prompt[-1]["role"] == "assistant":
            raise ValueError(
                f"`{column}` is the prompt of `chosen` and `rejected`, but ends with an answer. Remove it."
            )
    if column is None:
        prompt, answers = _split_off_prompt(*answers)
    rows = [row | {"prompt": prompt, "completion": answer} for answer in answers]
    name = "preference" if column else "preference with an implicit prompt"
    return name, [prompt_completion(each, "prompt", "completion") for each in rows]


def parse_labelled(value: Any) -> tuple[str, list[Example], list[bool]]:
    """As `parse_pair`, with whether each answer is desirable. A pair gives two answers."""
    if isinstance(value, Mapping) and plain_keys(value).keys() >= {"chosen", "rejected"}:
        return *parse_pair(value), [True, False]
    wanted = "`prompt`, `completion` and `label`, or `chosen` and `rejected`"
    row = _columns(value, wanted, ("prompt", "completion", "label"))
    label = as_truth(row["label"], "`label`")
    return "unpaired preference", [prompt_completion(row, "prompt", "completion")], [label]


def parse_prompt(value: Any) -> tuple[Completion | Chat, dict[str, Any]]:
    """The prompt, and the row as a reward function gets it: the other columns are as they came."""
    row = _columns(value, "`prompt`", ("prompt",))
    prompt = nested(row["prompt"], "`prompt`")
    columns = {key: item for key, item in value.items() if column_name(key) != "prompt"} | {"prompt": prompt}
    if not (has_turns(prompt) or asks_for_chat(row)):
        return Completion(as_text(prompt, "`prompt`"), ""), columns
    turns = prompt if has_turns(prompt) else [{"role": "user", "content": prompt}]
    chat = as_chat(row, parse_messages(turns, "`prompt`"))
    if chat.messages[-1]["role"] == "assistant":
        raise ValueError("`prompt` ends with an assistant message, so there is nothing to answer. Remove it.")
    return chat, columns


def _columns(value: Any, wanted: str, needed: tuple[str, ...]) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        raise ValueError(f"for this task a row should be an object with {wanted}, but this is {value!r:.60}.")
    row = plain_keys(value)
    if not row.keys() >= set(needed):
        raise ValueError(f"for this task a row needs {wanted}, but this one has values only for {list(row)}.")
    return row


def _split_off_prompt(chosen: Any, rejected: Any) -> tuple[Any, list[Any]]:
    """The start that two texts or conversations share, and the rest of each, which is never empty if they are not."""
    limit = max(min(len(chosen), len(rejected)) - 1, 0)
    length = next((i for i in range(limit) if chosen[i] != rejected[i]), limit)
    if isinstance(chosen, str):
        length -= chosen[:length].endswith(" ")  # a space is tokenized with the word after it
    elif not length:
        raise ValueError("`chosen` and `rejected` do not begin with the same messages. Give the row a `prompt`.")
    return chosen[:length], [chosen[length:], rejected[length:]]
