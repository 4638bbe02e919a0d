"""Recognises the rows of post-training: preference pairs, answers with a label, and prompts alone."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from liger_models.data.formats import (
    ALPACA_COLUMNS,
    Chat,
    Example,
    PromptCompletion,
    alpaca,
    alpaca_prompt,
    as_chat,
    asks_for_chat,
    nested,
    prompt_completion,
    refuse_unwanted,
    turns,
)
from liger_models.data.messages import (
    Message,
    as_list,
    as_parts,
    as_text,
    as_truth,
    column_name,
    has_turns,
    is_parts,
    parse_messages,
    plain_keys,
)
from liger_models.data.shapes import CONVERSATIONS, Found, Kind, find_shape, unknown_shape, usual_columns

_QUESTIONS = ("question", "instruction", "problem", "query", "input")  # these are chats, as in fine-tuning


def parse_pair(value: Any) -> tuple[str, list[Example]]:
    """The name of the row's format, and its prompt with the chosen answer and with the rejected one."""
    row, (_, spelt) = _recognised(value, "pairs")
    row = _as_pair(row, *spelt)
    chosen, rejected = answers = [nested(row[column], f"`{column}`") for column in ("chosen", "rejected")]
    if has_turns(chosen) != has_turns(rejected):
        raise ValueError("`chosen` and `rejected` should both be text, or both be messages.")
    present = [name for name in ("prompt", "messages", "conversations", *_QUESTIONS) if name in row]
    column = next((name for name in present if row[name] not in ("", [])), None)
    if has_turns(chosen):
        answers = [parse_messages(chosen, "`chosen`"), parse_messages(rejected, "`rejected`")]
    else:
        answers = [as_text(chosen, "`chosen`"), as_text(rejected, "`rejected`")]
        column = column or next(iter(present), None)  # an empty prompt is kept, and reported
    prompt = nested(row[column], f"`{column}`") if column else None
    read = {*spelt, column or "prompt"}
    if column in ("messages", "conversations"):
        prompt = _without_answer(parse_messages(prompt, f"`{column}`"), answers, column)
    elif column in _QUESTIONS and not has_turns(prompt):
        if not has_turns(chosen):
            examples = [alpaca(row, column, side) for side in ("chosen", "rejected")]
            examples = [replace(each, completion_length=1) if isinstance(each, Chat) else each for each in examples]
            examples[0].columns |= read
            return "preference", examples
        if any(answer[0]["role"] == "assistant" for answer in answers):
            prompt, read = alpaca_prompt(row, column), read.union(ALPACA_COLUMNS)
    # Many data sets give whole conversations, and repeat their start in `prompt`.
    if column and has_turns(chosen) and any(answer[0]["role"] != "assistant" for answer in answers):
        start = parse_messages(prompt if has_turns(prompt) else [{"role": "user", "content": prompt}], f"`{column}`")
        answers, column = [_whole(start, answer, column) for answer in answers], None
    if column is None:
        prompt, answers = _split_off_prompt(*answers)
        if isinstance(prompt, str) and re.fullmatch(r"\s*[A-Za-z]*", prompt):  # nothing, or a first word by chance
            others = [name for name in row if name not in ("chosen", "rejected")]
            advice = f"Rename one of {others} to `prompt`." if others else "Give the row a `prompt`."
            raise ValueError(f"`chosen` and `rejected` do not begin with the same prompt. {advice}")
    row |= {"prompt": prompt, "chosen": answers[0], "rejected": answers[1]}
    examples = [prompt_completion(row, "prompt", side) for side in ("chosen", "rejected")]
    examples[0].columns |= read
    return "preference" if column else "preference with an implicit prompt", examples


def _as_pair(row: dict[str, Any], chosen: str, rejected: str) -> dict[str, Any]:
    """The row with its answers under `chosen` and `rejected`."""
    if chosen not in CONVERSATIONS:
        return row | {"chosen": row[chosen], "rejected": row[rejected]}
    messages = _answered(row, chosen)
    other = turns({rejected: nested(row[rejected], f"`{rejected}`")}, rejected, "assistant")
    other = [*messages[:-1], *other] if other and other[0]["role"] == "assistant" else other
    rest = {name: value for name, value in row.items() if name not in ("prompt", *CONVERSATIONS, *_QUESTIONS)}
    return rest | {"chosen": messages, "rejected": other}


def _answered(row: dict[str, Any], column: str) -> list[Message]:
    messages = parse_messages(row[column], f"`{column}`")
    if len(messages) < 2 or messages[-1]["role"] != "assistant":
        raise ValueError(f"`{column}` should be a prompt and then the assistant's answer, which is the one judged.")
    return messages


def _without_answer(messages: list[Message], answers: list[Any], column: str) -> list[Message]:
    """Rows that also serve for fine-tuning have an answer at the end of `messages`, which must not be in the prompt."""
    if not messages or messages[-1]["role"] != "assistant":
        return messages
    endings = [answer.strip() if isinstance(answer, str) else _words(answer[-1]) for answer in answers]
    if _words(messages[-1]) not in endings:
        raise ValueError(f"`{column}` ends with an answer that is neither `chosen` nor `rejected`. Remove it.")
    return messages[:-1]


def _whole(prompt: list[Message], answer: list[Message], column: str) -> list[Message]:
    """The conversation, with once what the prompt and the answer both have."""
    if answer[0]["role"] == "assistant" or not prompt:
        return prompt + answer
    asked, told = ([(message["role"], _words(message)) for message in each] for each in (prompt, answer))
    if any(told[i : i + len(asked)] == asked for i in range(len(told))):
        return answer
    if repeated := next((n for n in range(len(asked), 0, -1) if told[:n] == asked[-n:]), 0):
        return prompt + answer[repeated:]
    if asked[-1][0] != "user":
        return prompt + answer
    question = asked[0][1]  # one of the two may have a heading or a passage around it
    if len(asked) == 1 and any(
        role == "user" and text and (question in text or text in question) for role, text in told
    ):
        return answer
    raise ValueError(f"`{column}` and the messages in `chosen` or `rejected` ask different questions. Remove one.")


def _words(message: Message) -> str:
    content = message["content"]
    return "".join(part.get("text", "") for part in as_parts(content if is_parts(content) else str(content))).strip()


def parse_labelled(value: Any) -> tuple[str, list[Example], list[bool]]:
    """As `parse_pair`, with whether each answer is desirable. A pair gives two answers."""
    row, (shape, spelt) = _recognised(value, "pairs", "labelled")
    if shape.kind == "pairs":
        return *parse_pair(value), [True, False]
    if spelt[0] in CONVERSATIONS:
        *row["prompt"], row["completion"] = _answered(row, spelt[0])
    example = prompt_completion(row, "prompt", "completion")
    example.columns.update(spelt)
    return shape.name, [example], [as_truth(row["label"], "`label`")]


def parse_prompt(value: Any) -> tuple[PromptCompletion | Chat, dict[str, Any]]:
    """The prompt, and the row as a reward function gets it: the other columns are as they came."""
    row, (_, (column,)) = _recognised(value, "prompts")
    prompt = nested(row[column], name := f"`{column}`")
    if column in CONVERSATIONS:  # a row that also serves for fine-tuning ends with an answer
        roles = [message["role"] for message in parse_messages(prompt, name)]
        prompt = as_list(prompt, name)[: max((n for n, role in enumerate(roles, 1) if role != "assistant"), default=0)]
        if not prompt:
            raise ValueError(f"{name} has nothing to answer.")
    columns = {key: item for key, item in value.items() if column_name(key) != "prompt"} | {"prompt": prompt}
    if not (has_turns(prompt) or asks_for_chat(row)):
        return PromptCompletion(as_text(prompt, name), "", columns={column}), columns
    chat = as_chat(row, turns({column: prompt}, column, "user"), column)
    if chat.messages[-1]["role"] == "assistant":
        raise ValueError("`prompt` ends with an assistant message, so there is nothing to answer. Remove it.")
    return chat, columns


def _recognised(value: Any, *kinds: Kind) -> tuple[dict[str, Any], Found]:
    if not isinstance(value, Mapping):
        wanted = usual_columns(*kinds)
        raise ValueError(f"for this task a row should be an object with {wanted}, but this is {value!r:.60}.")
    row = plain_keys(value)
    if not (found := next(filter(None, (find_shape(kind, row) for kind in kinds)), None)):
        raise unknown_shape(row, *reversed(kinds))
    if found.shape.kind != "prompts":  # whose other columns are the reward functions'
        refuse_unwanted(row)
    return row, found


def _split_off_prompt(chosen: Any, rejected: Any) -> tuple[Any, list[Any]]:
    """The start that two texts or conversations share, and the rest of each, which is never empty if they are not."""
    limit = max(min(len(chosen), len(rejected)) - 1, 0)
    length = next((i for i in range(limit) if chosen[i] != rejected[i]), limit)
    if isinstance(chosen, str):
        length -= chosen[:length].endswith(" ")  # a space is tokenized with the word after it
    elif not length:
        raise ValueError("`chosen` and `rejected` do not begin with the same messages. Give the row a `prompt`.")
    return chosen[:length], [chosen[length:], rejected[length:]]
