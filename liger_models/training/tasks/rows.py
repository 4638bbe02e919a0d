"""The tasks that encode their rows in a way of their own."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from liger_models.data import Document
from liger_models.data.encoding import Draft
from liger_models.data.formats import Chat, Example
from liger_models.data.preferences import parse_pair
from liger_models.data.sequences import SequenceEncoder
from liger_models.data.sources import Row
from liger_models.training.tasks.settings import GRPOSettings, RewardSettings, TaskSettings
from liger_models.training.tasks.tools import Tools


def encoder_for(settings: TaskSettings) -> Callable[..., SequenceEncoder]:
    if isinstance(settings, GRPOSettings) and settings.tools:
        return partial(PromptsWithTools, Tools(settings.tools).schemas)
    return ScoredPairs if isinstance(settings, RewardSettings) else SequenceEncoder


class PromptsWithTools(SequenceEncoder):
    """A prompt offers the tools' `schemas`, unless its row has `tools` of its own."""

    def __init__(self, schemas: list[dict[str, Any]], *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self.schemas = schemas

    def _parse(self, parser: Callable[[Any], Any], row: Row) -> Any:
        example, columns = super()._parse(parser, row)
        if not isinstance(example, Chat):
            raise ValueError('--tools needs chats. Write `prompt` as [{"role": "user", "content": ...}].')
        return replace(example, tools=example.tools or self.schemas), columns


class ScoredPairs(SequenceEncoder):
    """A reward model's pairs, whose notes are their margins. A long pair is left out, since its end is what is scored.

    transformers scores the last token that is not the pad token. A document ends with one trained pad token after
    that one, so that it is the only position with a label.
    """

    def pairs(self, rows: Iterable[Row]) -> Iterator[tuple[Document, Any]]:
        pad = self.tokenizer.pad_token_id
        for drafts in self._drafts(rows, self._pair):
            encoded = list(self._encode(drafts))
            if not all(trained.any() for _, _, trained in encoded):
                self.report.note("without_label", drafts[0].where)
            elif any(len(ids) > self.max_length for _, ids, _ in encoded):
                self.report.note("long_pairs", drafts[0].where)
            else:
                if np.array_equal(encoded[0][1], encoded[1][1]):
                    self.report.note("same_answers", drafts[0].where)
                for draft, ids, _ in encoded:
                    end = int(np.flatnonzero(ids != pad).max(initial=0)) + 1
                    images = [file.source for file in draft.files]
                    yield Document(np.append(ids[:end], pad or 0), np.arange(end + 1) == end, images), drafts[0].note

    def _pair(self, row: Row) -> list[Draft]:
        drafts = self._answers(row, *self._parse(parse_pair, row))
        margin = row.value.get("margin") if isinstance(row.value, Mapping) else None
        try:
            drafts[0].note = float(margin or 0)
        except (TypeError, ValueError):
            drafts[0].note = math.nan
        if not math.isfinite(drafts[0].note):
            raise ValueError(f"`margin` should be a number, not {margin!r:.40}.")
        return drafts

    def _inspect_columns(self, row: Row, example: Example, *read: str) -> None:
        super()._inspect_columns(row, example, *read, "margin")
