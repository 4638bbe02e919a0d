"""Tokenizes the rows of post-training. Each document stays whole and alone, since it is scored as one sequence."""

import hashlib
import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal

import numpy as np

from liger_models.data.chats import encode_rendered, encode_text_prompt
from liger_models.data.corpus import Corpus, Document, Encoded
from liger_models.data.encoding import Draft, Encoder
from liger_models.data.formats import Chat, Example, PromptCompletion
from liger_models.data.messages import plain_keys
from liger_models.data.preferences import parse_labelled, parse_pair, parse_prompt
from liger_models.data.preparation import encode_all, parsed_texts
from liger_models.data.sources import DataSource, Row
from liger_models.data.unread import column_findings
from liger_models.tokenizer import Tokenizer

SequenceKind = Literal["pairs", "labelled", "prompts"]


class Sequences(Corpus):
    """Pairs are a chosen document, then its rejected one. Otherwise each document has a note: its label, or its row."""

    kind: SequenceKind
    notes: list[Any]

    def _hash(self) -> str:
        digest = hashlib.sha256(super()._hash().encode())  # labels and a reward's columns are part of the data
        for note in self.notes:
            digest.update(json.dumps(note, default=lambda value: type(value).__name__, skipkeys=True).encode())
        return digest.hexdigest()[:16]

    def _title(self, index: int) -> str:
        if self.kind == "pairs":
            return f"pair {index // 2 + 1}, {'rejected' if index % 2 else 'chosen'}"
        if self.kind == "labelled":
            return f"answer {index + 1}, {'desirable' if self.notes[index] else 'undesirable'}"
        return f"prompt {index + 1}"

    def preview(self, n: int = 3) -> str:
        return super().preview(n + n % 2 if self.kind == "pairs" else n)


def prepare_sequences(
    kind: SequenceKind, source: DataSource, tokenizer: Tokenizer, *, split: str = "train", **options: Any
) -> Sequences:
    """As `prepare`, for preference pairs, labelled answers or prompts. The `options` are `SequenceEncoder`'s."""
    corpus = encode_all(SequenceEncoder(kind, tokenizer, **options), source, split)
    assert isinstance(corpus, Sequences)
    return corpus


def sequence_texts(kind: SequenceKind, source: DataSource, split: str = "train") -> Iterator[str]:
    """As `texts`: the words in `source`, to train a tokenizer on."""
    if kind == "prompts":
        return parsed_texts(source, split, lambda value: [parse_prompt(value)[0]], for_rewards=True)
    return parsed_texts(source, split, lambda value: (parse_pair if kind == "pairs" else parse_labelled)(value)[1])


def with_prompt(document: Document, corpus: Corpus) -> Document:
    """The document with its prompt's text trained too."""
    return document._replace(trained=(np.arange(len(document.ids)) > 0) & (document.ids != corpus.image_id))


class SequenceEncoder(Encoder):
    """Has a method for each `SequenceKind`, which gives the rows' documents with their notes.

    A prompt keeps its last `max_prompt_length` tokens; with `cut_only_to_fit`, only in a row above `max_length`.
    """

    def __init__(
        self,
        kind: SequenceKind,
        tokenizer: Tokenizer,
        *,
        max_prompt_length: int | None = None,
        cut_only_to_fit: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(tokenizer, **options)
        self.kind, self.for_rewards = kind, kind == "prompts"
        self.max_prompt_length, self.cut_only_to_fit = max_prompt_length, cut_only_to_fit

    def _noted(self, rows: Iterable[Row], notes: list[Any]) -> Iterator[Document]:
        for document, note in getattr(self, self.kind)(rows):
            notes.append(note)
            yield document

    def _corpus(self, encoded: Encoded) -> Sequences:
        corpus = Sequences(encoded.block, self.tokenizer, self.image_processor, self.max_length, encoded.report)
        corpus.kind, corpus.notes = self.kind, encoded.notes
        corpus.report.desirable = sum(corpus.notes) if self.kind == "labelled" else None
        return corpus

    def pairs(self, rows: Iterable[Row]) -> Iterator[tuple[Document, None]]:
        for drafts in self._drafts(rows, lambda row: self._answers(row, *self._parse(parse_pair, row))):
            if not (documents := self._answer_documents(drafts)):
                continue
            chosen, rejected = documents
            if not (chosen.trained.any() and rejected.trained.any()):
                self.report.note("without_label", drafts[0].where)
                continue
            if np.array_equal(chosen.ids, rejected.ids):
                self.report.note("same_answers", drafts[0].where)
            if isinstance(drafts[0].example, PromptCompletion):
                # If one answer merges with the prompt's last token, both are scored from there, to compare alike.
                start = min(int(document.trained.argmax()) for document in documents)
                for document in documents:
                    document.trained[start:] = True
            yield from ((document, None) for document in documents)

    def labelled(self, rows: Iterable[Row]) -> Iterator[tuple[Document, bool]]:
        for drafts in self._drafts(rows, lambda row: self._answers(row, *self._parse(parse_labelled, row))):
            for draft, document in zip(drafts, self._answer_documents(drafts), strict=False):
                if document.trained.any():
                    yield document, draft.note
                else:
                    self.report.note("without_label", draft.where)

    def prompts(self, rows: Iterable[Row]) -> Iterator[tuple[Document, dict[str, Any]]]:
        for (draft,) in self._drafts(rows, lambda row: [self._prompt(row)]):
            if isinstance(draft.example, Chat):
                ids = np.array(encode_rendered(self.tokenizer, draft.text), dtype=np.int64)
            else:
                ids = np.array(encode_text_prompt(self.tokenizer, draft.text)[0], dtype=np.int64)
            self._check_image_tokens(ids, bool(draft.files), draft.where)
            if (lost := self._lost_start(draft, ids, len(ids))) is None:
                continue
            ids = np.delete(ids, lost)
            if not draft.text.strip() or len(ids) > self.max_length:
                self.report.note("long_prompts" if draft.text.strip() else "without_label", draft.where)
                continue
            images = [file.source for file in draft.files]
            yield Document(ids, np.zeros(len(ids), dtype=bool), images), draft.note

    def _answer_documents(self, drafts: list[Draft]) -> list[Document]:
        """A document for each of a row's answers, with the same prompt. Empty if the row is left out."""
        encoded = list(self._encode(drafts))
        fits = self.cut_only_to_fit and all(len(ids) <= self.max_length for _, ids, _ in encoded)
        length = 0 if fits else min(int(trained.argmax()) if len(trained) else 0 for *_, trained in encoded)
        if (lost := self._lost_start(*encoded[0][:2], length)) is None:
            return []
        return [self._cut(draft, np.delete(ids, lost), np.delete(trained, lost)) for draft, ids, trained in encoded]

    def _lost_start(self, draft: Draft, ids: np.ndarray, length: int) -> slice | None:
        """What a prompt of `length` tokens loses to `max_prompt_length`. BOS stays. None if an image would be lost."""
        if (excess := length - (self.max_prompt_length or length)) <= 0:
            return slice(0)
        first = int(ids[0] == self.tokenizer.bos_token_id)
        if draft.files and (ids[: first + excess + 1] == self.image_id).any():  # one more, for the token that opens it
            self.report.note("long_prompts", draft.where)
            return None
        self.report.note("cut_prompts", draft.where)
        return slice(first, first + excess)

    def _answers(self, row: Row, name: str, examples: list[Example], labels: Sequence[bool] = ()) -> list[Draft]:
        self.report.formats[name] += 1
        drafts = [self._draft_of(row, example) for example in examples]
        for draft, label in zip(drafts, labels, strict=False):
            draft.note = label
        self._inspect_columns(row, examples[0], "rejected" if len(examples) == 2 else "label")
        return drafts

    def _prompt(self, row: Row) -> Draft:
        """A text, or a chat up to where the assistant's words begin."""
        self.report.formats["prompt"] += 1
        example, columns = self._parse(parse_prompt, row)
        for finding, column in column_findings(plain_keys(row.value), example):
            if finding == "unused_media":  # text in other columns is for the reward functions
                self.report.note(finding, row.where, column)
        if isinstance(example, PromptCompletion):
            self._inspect_prompt(example.prompt, row.where)
            self.report.closing_ids.update([] if self.eos is None else [self.eos])
            return Draft(row.where, example, example.prompt, [], note=columns)
        chat = self._escaped(example)
        masker, answered = self._masker(chat), [*chat.messages, {"role": "assistant", "content": "A"}]
        text, spans = masker.spans(Chat(answered, chat.tools))  # which raises if the template drops a message or tools
        self._note_closing(text[slice(*spans[-1])])
        text = masker.render(chat.messages, tools=chat.tools, add_generation_prompt=True)
        draft = Draft(row.where, chat, text, [], chat.images, columns)
        self._inspect(chat, draft)
        return draft
