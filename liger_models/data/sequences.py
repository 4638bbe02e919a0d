"""Tokenizes the rows of post-training. Each document stays whole and alone, since it is scored as one sequence."""

import datetime
import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Literal

import numpy as np

from liger_models.data.chats import encode_rendered, encode_text_prompt
from liger_models.data.corpus import Corpus, Document
from liger_models.data.encoding import Draft, Encoder
from liger_models.data.formats import Chat, Completion, Example
from liger_models.data.messages import plain_keys
from liger_models.data.preferences import parse_labelled, parse_pair, parse_prompt
from liger_models.data.preparation import example_texts, progress
from liger_models.data.report import Report, blame
from liger_models.data.sources import DataSource, Row, name_of, read_rows
from liger_models.data.unused import unused_columns
from liger_models.images import ImageProcessor
from liger_models.tokenizer import Tokenizer, checked

Kind = Literal["pairs", "labelled", "prompts"]


class Sequences(Corpus):
    """Pairs are a chosen document, then its rejected one. Otherwise each document has a note: its label, or its row."""

    kind: Kind
    notes: list[Any]

    def _title(self, index: int) -> str:
        if self.kind == "pairs":
            return f"pair {index // 2 + 1}, {'rejected' if index % 2 else 'chosen'}"
        if self.kind == "labelled":
            return f"answer {index + 1}, {'desirable' if self.notes[index] else 'undesirable'}"
        return f"prompt {index + 1}"

    def preview(self, n: int = 3) -> str:
        return super().preview(n + n % 2 if self.kind == "pairs" else n)


def prepare_sequences(
    kind: Kind, source: DataSource, tokenizer: Tokenizer, *, max_length: int,
    image_processor: ImageProcessor | None = None, split: str = "train", date: datetime.date | None = None,
    chat_template_kwargs: Mapping[str, Any] | None = None,
) -> Sequences:  # fmt: skip
    """As `prepare`, for preference pairs, labelled answers or prompts."""
    report = Report()
    date = date or datetime.date.today()
    encoder = _SequenceEncoder(tokenizer, image_processor, max_length, date, report, None, chat_template_kwargs)
    notes: list[Any] = []

    def documents(rows: Iterable[Row]) -> Iterator[Document]:
        for row in rows:
            report.rows += 1
            for document, note in getattr(encoder, kind)(row):
                notes.append(note)
                yield document

    with progress(read_rows(source, split, report)) as rows:
        corpus = Sequences(documents(rows), tokenizer, image_processor, max_length, report)
    name = name_of(source)
    if not report.rows:
        raise ValueError(f"{name} has no rows.")
    if not len(corpus):
        advice = "Raise --max-length." if report.cut or report.long_prompts else "Rows need a prompt and its answers."
        raise ValueError(f"{name} has nothing to train on. {advice}\n{report}")
    report.desirable = sum(notes) if kind == "labelled" else None
    digest = hashlib.sha256(corpus.fingerprint.encode())  # labels and a reward's columns are part of the data
    for note in notes:
        digest.update(json.dumps(note, default=lambda value: type(value).__name__, skipkeys=True).encode())
    corpus.kind, corpus.notes, corpus.fingerprint = kind, notes, digest.hexdigest()[:16]
    return corpus


def sequence_texts(kind: Kind, source: DataSource, split: str = "train") -> Iterator[str]:
    """As `texts`: the words in `source`, to train a tokenizer on."""
    for row in read_rows(source, split, Report()):
        with blame(row.where):
            if kind == "prompts":
                examples: list[Example] = [parse_prompt(row.value)[0]]
            else:
                examples = (parse_pair if kind == "pairs" else parse_labelled)(row.value)[1]
            found = [text for example in examples for text in example_texts(example)]
        yield from found


def with_prompt(document: Document, corpus: Corpus) -> Document:
    """The document with its prompt's text trained too."""
    return document._replace(trained=(np.arange(len(document.ids)) > 0) & (document.ids != corpus.image_id))


class _SequenceEncoder(Encoder):
    """Has a method for each `Kind`, which gives a row's documents with their notes."""

    def pairs(self, row: Row) -> list[tuple[Document, None]]:
        with blame(row.where):
            name, examples = self._parse(parse_pair, row)
        chosen, rejected = documents = self._answers(row, name, examples)
        if not (chosen.trained.any() and rejected.trained.any()):
            self.report.note("without_label", row.where)
            return []
        if np.array_equal(chosen.ids, rejected.ids):
            self.report.note("same_answers", row.where)
        if isinstance(examples[0], Completion):
            # If one answer merges with the prompt's last token, the other is scored from there too, to compare alike.
            start = min(int(document.trained.argmax()) for document in documents)
            for document in documents:
                document.trained[start:] = True
        return [(document, None) for document in documents]

    def labelled(self, row: Row) -> list[tuple[Document, bool]]:
        with blame(row.where):
            name, examples, labels = self._parse(parse_labelled, row)
        found = [pair for pair in zip(self._answers(row, name, examples), labels, strict=True) if pair[0].trained.any()]
        if len(found) < len(labels):
            self.report.note("without_label", row.where)
        return found

    def prompts(self, row: Row) -> list[tuple[Document, dict[str, Any]]]:
        self.report.formats["prompt"] += 1
        with blame(row.where):
            example, columns = self._parse(parse_prompt, row)
            for finding, column in unused_columns(plain_keys(row.value), [example], ["prompt"]):
                if finding == "unused_media":  # text in other columns is for the reward functions
                    self.report.note(finding, row.where, column)
            draft = self._question(row, example) if isinstance(example, Chat) else None
            text = draft.text if draft else example.prompt  # type: ignore[union-attr]
            ids = encode_rendered(self.tokenizer, text) if draft else encode_text_prompt(self.tokenizer, text)[0]
        if not draft:
            self._inspect_prompt(text, row.where)
            self.report.closing_ids.update([] if self.eos is None else [self.eos])
        images = [picture.source for picture in draft.pictures] if draft else []
        self._check_image_tokens(np.array(ids), bool(images), row.where)
        if not text.strip() or len(ids) > self.max_length:
            self.report.note("long_prompts" if text.strip() else "without_label", row.where)
            return []
        return [(Document(np.array(ids, dtype=np.int64), np.zeros(len(ids), dtype=bool), images), columns)]

    def _answers(self, row: Row, name: str, examples: list[Example]) -> list[Document]:
        self.report.formats[name] += 1
        with blame(row.where):
            drafts = [self._draft_of(row, example) for example in examples]
            columns = plain_keys(row.value)
            read = ("chosen", "rejected") if len(examples) == 2 else ("prompt", "completion", "label")
            self._inspect_columns(columns, examples, read, row.where)
            checked("".join(draft.text for draft in drafts))
        return [self._cut(*encoded) for encoded in self._encode(drafts)]

    def _question(self, row: Row, chat: Chat) -> Draft:
        """The chat up to where the assistant's words begin."""
        masker = self._masker(chat)
        answered = [*chat.messages, {"role": "assistant", "content": "A"}]
        text, spans = masker.spans(Chat(answered, chat.tools))  # which raises if the template drops a message or tools
        self.report.closing_ids.update(self.tokenizer.encode(text[slice(*spans[-1])], add_special_tokens=False)[-1:])
        draft = Draft(row.where, chat, masker.render(chat.messages, tools=chat.tools, add_generation_prompt=True), [])
        self._inspect(chat, draft)
        return self._with_images(draft, chat, row)
