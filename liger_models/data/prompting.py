"""Takes a row's prompt from a named column, and gives it a system message."""

from collections.abc import Mapping, Sequence
from typing import Any

from liger_models.data.formats import QUESTIONS, nested
from liger_models.data.messages import as_list, column_name, has_turns, parse_messages, plain_keys
from liger_models.data.shapes import CONVERSATIONS, find_shape


def with_prompt_column(value: Any, names: Sequence[str], for_rewards: bool) -> dict[str, Any]:
    """The row with the first of these columns as the user's message. Reward functions get every column."""
    row = plain_keys(value) if isinstance(value, Mapping) else {}
    if not (column := next((name for name in map(column_name, names) if name in row), None)):
        raise ValueError(f"--dataset-prompt-column is {' '.join(names)}, but the row has values only for {list(row)}.")
    replaced = {"prompt"} if for_rewards else {"prompt", column, *CONVERSATIONS, *QUESTIONS}
    others = {key: item for key, item in value.items() if column_name(key) not in replaced}
    return others | {"prompt": _turns(row[column], column)}


def with_system_prompt(value: Any, text: str, for_rewards: bool) -> Any:
    """The row with a system message, unless it has its own."""
    value = {"messages": value} if isinstance(value, list) else value
    row = plain_keys(value) if isinstance(value, Mapping) else {"text": value}
    if row.get("system") or row.get("system_prompt"):
        return value
    if for_rewards and (found := find_shape("prompts", row)):  # they see the chat that the model sees
        turns = _turns(row[column := found.columns[0]], column)
        if not _has_system(turns, column):
            turns = [{"role": "system", "content": text}, *turns]
        return {key: item for key, item in value.items() if column_name(key) != column} | {column: turns}
    found = find_shape("tokens", row) or find_shape("examples", row)
    if found and found.shape.name in ("text", "tokens") and "chosen" not in row:
        raise ValueError(f"--system-prompt is for chats, but this is a row of {found.shape.name}.")
    for column in row.keys() & {"prompt", "chosen", "chosen_messages", *CONVERSATIONS}:
        if _has_system(_turns(row[column], column), column):
            return value
    return {key: item for key, item in value.items() if column_name(key) != "system"} | {"system": text}


def _turns(prompt: Any, column: str) -> list[Any]:
    prompt = nested(prompt, f"`{column}`")
    return as_list(prompt, f"`{column}`") if has_turns(prompt) else [{"role": "user", "content": prompt}]


def _has_system(turns: list[Any], column: str) -> bool:
    return parse_messages(turns[:1], f"`{column}`")[0]["role"] in ("system", "developer")
