"""What became of a data set's rows: everything that was cut, skipped or suspicious is counted here."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, Self

from jinja2 import TemplateSyntaxError

_PLACES_KEPT = 3
_COLUMNS_KEPT = 20


def _finding(description: str) -> int:
    """A count of rows, which `Report.note` adds to."""
    return field(default=0, metadata={"description": description})


@dataclass
class Report:
    rows: int = 0
    documents: int = 0  # what is trained on: a row, or a piece of a long text
    tokens: int = 0
    trained_tokens: int = 0
    images: int = 0
    cut_tokens: int = 0
    formats: Counter[str] = field(default_factory=Counter)
    members: list[str] = field(default_factory=list)  # of a mixture: how many rows each gave
    desirable: int | None = None  # among answers with a label
    closing_ids: set[int] = field(default_factory=set)  # the trained tokens with which rows end
    cut: int = _finding("cut to the maximum length")
    cut_prompts: int = _finding("whose prompt lost its start, to fit the maximum prompt length")
    without_label: int = _finding("left out, with no token to train on")
    long_prompts: int = _finding("left out, with a prompt longer than the maximum length")
    long_pairs: int = _finding("left out, with an answer that ends beyond the maximum length")
    same_answers: int = _finding("whose chosen and rejected answers have the same tokens")
    empty_messages: int = _finding("with an empty prompt or answer")
    special_token_text: int = _finding("with special-token text: plain text in a message, the token in a string prompt")
    text_left_out: int = _finding("with assistant text that the chat template leaves out, such as earlier reasoning")
    unknown_keys: int = _finding("with a flag or other key on a message, or a template variable, that has no effect")
    unused_columns: int = _finding("with values that are not read")
    unused_media: int = _finding("with an image, video or sound, or the tag of one, that the model is not given")
    whole_floats: int = _finding("with a whole number stored as a float, which is trained with its decimals, as in 4.0")
    restored_integers: int = _finding("with a whole float that is trained as an integer, as pandas may have changed it")
    null_arguments: int = _finding("with a tool call's argument that is null, and is trained as null")
    skipped_lines: int = _finding("skipped as a title or a repeated header")
    skipped_files: int = _finding("skipped in the folder, as being of another kind or not of this split")
    places: dict[str, list[str]] = field(default_factory=dict)  # the first few of each finding
    columns: dict[str, list[str]] = field(default_factory=dict)  # the first few that each finding is about
    image_files: set[str] = field(default_factory=set, repr=False, compare=False)  # where images were looked for
    _latest: dict[str, str] = field(default_factory=dict, repr=False, compare=False)

    def note(self, finding: str, where: str, column: str | None = None) -> None:
        if column is not None:
            columns = self.columns.setdefault(finding, [])
            if column not in columns and len(columns) < _COLUMNS_KEPT:
                columns.append(column)
        if self._latest.get(finding) is where:  # both answers of one pair; two rows on one line are only equal
            return
        self._latest[finding] = where
        setattr(self, finding, getattr(self, finding) + 1)
        places = self.places.setdefault(finding, [])
        if len(places) < _PLACES_KEPT:
            places.append(where)

    def add(self, later: "Report") -> None:
        """Counts in the rows of another report."""
        for name, value in vars(later).items():
            if name in ("places", "columns"):
                own, most = getattr(self, name), _PLACES_KEPT if name == "places" else _COLUMNS_KEPT
                for finding, items in value.items():
                    joined = own.get(finding, []) + items
                    own[finding] = list(joined if name == "places" else dict.fromkeys(joined))[:most]
            elif isinstance(value, set | Counter):
                getattr(self, name).update(value)
            elif isinstance(value, int):
                setattr(self, name, (getattr(self, name) or 0) + value)
        self.members += later.members

    def to_dict(self) -> dict[str, Any]:
        return vars(self) | {"formats": dict(self.formats)}

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> Self:
        return replace(cls(**values), formats=Counter(values["formats"]))

    def __str__(self) -> str:
        formats = ", ".join(f"{count:,} {name}" for name, count in self.formats.items())
        lines = [
            f"{self.rows:,} rows ({formats}) give {self.documents:,} documents: "
            f"{self.tokens:,} tokens"
            + ("" if "prompt" in self.formats else f", {self.trained_tokens:,} of them trained")
            + (f", and {self.images:,} images" if self.images else "")
            + ("" if self.desirable is None else f". Desirable answers: {self.desirable:,}")
        ]
        return "\n  ".join(lines + self.members + self.findings())

    def findings(self) -> list[str]:
        lines = []
        for finding, places in self.places.items():
            count = getattr(self, finding)
            lost = f", losing {self.cut_tokens:,} tokens" if finding == "cut" else ""
            columns = ", ".join(f"`{name}`" for name in self.columns.get(finding, ()))
            lost += columns and f", in {columns}"
            more = "; ..." if count > len(places) else ""
            description = self.__dataclass_fields__[finding].metadata["description"]
            lines.append(f"{count:,} {description}{lost} ({'; '.join(places)}{more})")
        return lines


@contextmanager
def blame(where: str) -> Iterator[None]:
    """Puts the file and line in front of any complaint about one row."""
    try:
        yield
    except RecursionError:
        raise ValueError(f"{where}: the row is nested too deeply.") from None
    except (ValueError, OSError) as error:
        if isinstance(error.__context__, TemplateSyntaxError):  # no row is at fault
            raise
        raise ValueError(f"{where}: {error}") from error
