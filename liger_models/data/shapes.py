"""Every row shape that is known, with the spellings of its columns. A new spelling is a word in `SHAPES`."""

from collections.abc import Collection, Mapping
from difflib import SequenceMatcher
from typing import Any, Literal, NamedTuple

Kind = Literal["tokens", "examples", "pairs", "labelled", "prompts"]

CONVERSATIONS = ("messages", "conversations", "conversation")
QUESTIONS = ("instruction", "question", "query")  # columns that `generate` can answer as a chat
PART_VALUES = ("value", "content")  # where else a part of a message may hold its text or image


class Shape(NamedTuple):
    kind: Kind
    name: str
    needs: str  # its columns; `a|b` are two spellings of one

    @property
    def spellings(self) -> list[list[str]]:
        return [column.split("|") for column in self.needs.split()]


# The first of a kind that fits wins, because data sets often carry a `text` or a `prompt` beside the columns that it
# was made from.
SHAPES = (
    Shape("examples", "messages", "messages"),
    Shape("examples", "ShareGPT", "conversations|conversation"),
    Shape("examples", "prompt/completion", "prompt completion"),
    Shape("examples", "Alpaca", "instruction output|response|answer"),
    Shape("examples", "question/answer", "question|prompt|query|input answer|response|output"),
    Shape("examples", "caption", "image|images text|caption"),
    Shape("examples", "text", "text"),
    Shape("tokens", "tokens", "input_ids"),
    Shape("pairs", "preference", "chosen rejected"),
    Shape("pairs", "preference", "chosen_messages rejected_messages"),
    Shape("pairs", "preference", "chosen_response|response rejected_response"),
    Shape("pairs", "chat and rejected answer", "messages|conversations rejected_response|rejected_messages"),
    Shape("labelled", "unpaired preference", "prompt completion label"),
    Shape("labelled", "labelled chat", "messages|conversations label"),
    Shape("prompts", "prompt", "prompt"),
    Shape("prompts", "prompt", "messages|conversations"),
)
COLUMNS = frozenset(name for shape in SHAPES for names in shape.spellings for name in names)
_USES: dict[Kind, str] = {
    "pairs": "Preference pairs are for --task dpo, orpo, cpo, simpo, kto or reward",
    "labelled": "Answers with a label are for --task kto",
    "tokens": "Rows of tokens are for --task sft",
    "examples": "Such rows are for --task sft",
    "prompts": "Prompts alone are for --task grpo, or distill with --lmbda 1",
}
_SPELLINGS = {shape: shape.spellings for shape in SHAPES}


class Found(NamedTuple):
    shape: Shape
    columns: list[str]  # as the row spells them


def find_shape(kind: Kind, row: Mapping[str, Any]) -> Found | None:
    """A table of mixed shapes gives each row the others' columns as empty cells, so a shape with values goes first."""
    first = None
    for shape in (shape for shape in SHAPES if shape.kind == kind):
        columns = [next((name for name in names if name in row), "") for names in _SPELLINGS[shape]]
        if all(columns):
            filled = [not (isinstance(row[name], str | list) and not row[name]) for name in columns]
            if filled[0] if shape.name == "caption" else any(filled):
                return Found(shape, columns)
            first = first or (None if shape.name == "caption" else Found(shape, columns))
    return first


def unknown_shape(row: Mapping[str, Any], *kinds: Kind) -> ValueError:
    """The error for a row that has no shape of these kinds."""
    shapes = [shape for shape in SHAPES if shape.kind in kinds]
    # The shape whose columns are spelt most like the row's. Each alike one counts, and each missing one counts against.
    scores = [sum(_likeness(names, row) - 0.3 for names in shape.spellings) for shape in shapes]
    nearest = shapes[scores.index(max(scores))]
    if max(scores) > 0:
        wanted = [next((name for name in names if name in row), names[0]) for names in nearest.spellings]
        advice = f"{_listed(wanted)} ({nearest.name}, the nearest known shape)"
    else:
        advice = usual_columns(*kinds)
    hint = next((f" {use}." for kind, use in _USES.items() if find_shape(kind, row)), "")
    if "prompts" in kinds:
        hint += " --dataset-prompt-column names another column."
    task = "" if "examples" in kinds else "for this task "
    return ValueError(f"{task}a row needs {advice}, but this one has values only for {list(row)}.{hint}")


def usual_columns(*kinds: Kind) -> str:
    return "; or ".join(_listed([names[0] for names in shape.spellings]) for shape in SHAPES if shape.kind in kinds)


def _likeness(names: Collection[str], row: Collection[str]) -> float:
    best = max((SequenceMatcher(None, name, column[:50]).ratio() for name in names for column in row), default=0)
    return best if best >= 0.6 else 0


def _listed(columns: list[str]) -> str:
    return " and ".join(f"`{name}`" for name in columns)
