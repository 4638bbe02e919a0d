"""What became of a data set's rows: everything that was cut, skipped or suspicious is counted here."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from jinja2 import TemplateSyntaxError

_PLACES_KEPT = 3
_COLUMNS_KEPT = 8
_FINDINGS = {
    "cut": "cut to the maximum length",
    "without_label": "left out, with no token to train on",
    "long_prompts": "left out, with a prompt longer than the maximum length",
    "same_answers": "whose chosen and rejected answers have the same tokens",
    "empty_messages": "with an empty prompt or answer",
    "special_token_text": "with special-token text, which stays text in a message and is that token in a string prompt",
    "text_left_out": "with assistant text that the chat template leaves out, such as an earlier answer's reasoning",
    "unknown_keys": "with a flag or other key on a message that has no effect",
    "unused_columns": "with text that the row's format does not use",
    "unused_media": "with an image, video or sound, or the tag of one, that the model is not given",
    "whole_floats": "with a whole number stored as a float, which is trained with its decimals, as in 4.0",
    "restored_integers": "with a whole float that is trained as an integer, since pandas stores integers as floats",
    "null_arguments": "with a tool call's argument that is null, and is trained as null",
    "skipped_lines": "skipped as a title or a repeated header",
    "reordered_columns": "taken for a header that puts the columns of the rows below it in another order",
    "header_like_rows": "read as a row, though its cells are names of columns, as in a header",
    "joined_lines": "whose quoted cell takes in lines that look like rows, as a stray quote would",
    "two_splits": "read for this split, though the file's path also names another",
    "skipped_files": "skipped in the folder, as being of another kind, not of this split, or read already",
}


@dataclass
class Report:
    rows: int = 0
    documents: int = 0  # what is trained on: a row, or a piece of a long text
    tokens: int = 0
    trained_tokens: int = 0
    images: int = 0
    cut_tokens: int = 0
    formats: Counter[str] = field(default_factory=Counter)
    desirable: int | None = None  # among answers with a label
    closing_ids: set[int] = field(default_factory=set)  # the trained tokens with which rows end
    # The findings: each counts rows, and `places` has the first few of each.
    cut: int = 0
    without_label: int = 0
    long_prompts: int = 0
    same_answers: int = 0
    empty_messages: int = 0
    special_token_text: int = 0
    text_left_out: int = 0
    unused_columns: int = 0
    skipped_lines: int = 0
    skipped_files: int = 0
    places: dict[str, list[str]] = field(default_factory=dict)
    _latest: dict[str, str] = field(default_factory=dict, repr=False, compare=False)
    unused_media: int = 0
    whole_floats: int = 0
    reordered_columns: int = 0
    columns: dict[str, list[str]] = field(default_factory=dict)  # the first few that each finding is about
    header_like_rows: int = 0
    joined_lines: int = 0
    two_splits: int = 0
    unknown_keys: int = 0
    restored_integers: int = 0
    null_arguments: int = 0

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

    def __str__(self) -> str:
        formats = ", ".join(f"{count:,} {name}" for name, count in self.formats.items())
        lines = [
            f"{self.rows:,} rows ({formats}) give {self.documents:,} documents: "
            f"{self.tokens:,} tokens"
            + ("" if "prompt" in self.formats else f", {self.trained_tokens:,} of them trained")
            + (f", and {self.images:,} images" if self.images else "")
            + ("" if self.desirable is None else f". Desirable answers: {self.desirable:,}")
        ]
        return "\n  ".join(lines + self.findings())

    def findings(self) -> list[str]:
        lines = []
        for finding, places in self.places.items():
            count = getattr(self, finding)
            lost = f", losing {self.cut_tokens:,} tokens" if finding == "cut" else ""
            columns = ", ".join(f"`{name}`" for name in self.columns.get(finding, ()))
            lost += columns and f", in {columns}"
            more = "; ..." if count > len(places) else ""
            lines.append(f"{count:,} {_FINDINGS[finding]}{lost} ({'; '.join(places)}{more})")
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
