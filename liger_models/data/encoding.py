"""Turns examples into documents: token ids, which of them are trained, and images, within a maximum length."""

import datetime
import os
import re
from bisect import bisect_left, bisect_right
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from itertools import groupby
from operator import itemgetter
from typing import Any, TypeVar

import numpy as np
import tokenizers

from liger_models.data.blocks import Block
from liger_models.data.chats import (
    delimiters,
    escape,
    move_reasoning,
    prompt_end,
    render,
    require_variables,
    stop_candidates,
    with_bos,
)
from liger_models.data.corpus import Corpus, Document, Encoded, as_blocks
from liger_models.data.formats import Chat, Example, PromptCompletion, Text, parse_row, refuse_unwanted
from liger_models.data.images import ImageFile, fallback_images, locate, measure_image
from liger_models.data.masking import Masker, Span, is_trained, last_words
from liger_models.data.messages import THOUGHT_KEYS, column_name, is_blank, plain_keys
from liger_models.data.report import Report, blame
from liger_models.data.sources import Row
from liger_models.data.token_rows import TOKEN_COLUMNS, has_tokens, token_documents
from liger_models.data.unread import MEDIA_TAG, column_findings, key_findings
from liger_models.images.base import ImageProcessor
from liger_models.tokenizer import ESCAPE, Tokenizer, checked

_BATCH_BYTES = 1 << 20  # tokenized together, on all cores
_IMAGE_THREADS = 8  # pillow decodes outside the GIL
_ROWS_AHEAD = 32

Parsed = TypeVar("Parsed")


@dataclass
class Draft:
    """A row as text, before it is tokenized."""

    where: str
    example: Example
    text: str
    spans: list[Span]  # the trained characters
    images: list[Any] = field(default_factory=list)  # as the row gives them
    note: Any = None  # for post-training: the answer's label, or the prompt's row
    files: list[ImageFile] = field(default_factory=list)
    image_tokens: list[int] = field(default_factory=list)
    answers_only: bool = True  # else the last trained token need not be the one that ends an answer


class Encoder:
    for_rewards = False  # see `read_rows`

    def __init__(
        self,
        tokenizer: Tokenizer,
        *,
        max_length: int,
        row_length: int | None = None,
        image_processor: ImageProcessor | None = None,
        date: datetime.date | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        assistant_only_loss: bool | None = None,
        completion_only_loss: bool | None = None,
    ) -> None:
        self.completion_only = completion_only_loss is not False
        # TRL's `assistant_only_loss` defaults to false, so there `completion_only_loss: false` alone trains everything.
        self.assistant_only = self.completion_only if assistant_only_loss is None else assistant_only_loss
        self.tokenizer, self.image_processor = tokenizer, image_processor
        if max_length < 2:
            raise ValueError(f"The maximum length is {max_length}, but training needs at least 2 tokens.")
        self.max_length, self.row_length, self.report = max_length, min(row_length or max_length, max_length), Report()
        self.template_kwargs = dict(chat_template_kwargs or {})
        require_variables(tokenizer, self.template_kwargs)
        # Templates print the date, or even the second. A fixed time gives every rank and rendering the same text.
        self.midnight = datetime.datetime.combine(date or datetime.date.today(), datetime.time())
        self.special_text = re.compile("|".join(map(re.escape, tokenizer.special_tokens)) or "(?!)")
        self.image_id = tokenizer.token_to_id(image_processor.image_token) if image_processor else None
        self.eos, self.bos = tokenizer.eos_token_id, with_bos(tokenizer, [])
        self._maskers: dict[str, Masker] = {}

    def describe(self) -> str:
        """All that the documents depend on besides the rows, and nothing that varies between runs."""
        prints_date = any("strftime_now" in template for template in self.tokenizer.templates.values())
        left_out = {"tokenizer", "report", "special_text", "_maskers", *([] if prints_date else ["midnight"])}
        own = {name: value for name, value in vars(self).items() if name not in left_out}
        return f"{type(self).__name__} {own} {delimiters(self.tokenizer)} {self.tokenizer.describe()}"

    def encode(self, rows: Iterable[Row], report: Report, join: Callable[[Iterable[Block]], Block]) -> Encoded:
        """`join` is `blocks.on_disk` or `blocks.in_memory`."""
        self.report, notes = report, list[Any]()
        return Encoded(join(as_blocks(self._noted(rows, notes))), notes, report)

    def corpus(self, encoded: Encoded) -> Corpus:
        corpus = self._corpus(encoded)
        if encoded.fingerprint:
            corpus.fingerprint = encoded.fingerprint
        return corpus

    def _corpus(self, encoded: Encoded) -> Corpus:
        block, _, report, _ = encoded
        return Corpus(block, self.tokenizer, self.image_processor, self.max_length, report, self.row_length)

    def _noted(self, rows: Iterable[Row], notes: list[Any]) -> Iterator[Document]:
        """The rows' documents. Post-training adds a note on each to `notes`."""
        for is_tokenized, run in groupby(rows, lambda row: has_tokens(row.value)):
            yield from (self._given_documents if is_tokenized else self._tokenized_documents)(run)

    def _given_documents(self, rows: Iterable[Row]) -> Iterator[Document]:
        for value, where, _ in rows:
            self.report.rows += 1
            self.report.formats["tokens"] += 1
            with blame(where):
                others = {name: cell for name, cell in plain_keys(value).items() if name not in TOKEN_COLUMNS}
                refuse_unwanted(others)
                pieces = token_documents(plain_keys(value), self.completion_only)
            for name in (name for name, cell in others.items() if not is_blank(cell)):
                self.report.note("unused_columns", where, name)
            for ids, trained in pieces:
                self._check_image_tokens(ids, False, where)
                if (document := self._cut(Draft(where, Text(""), "", []), ids, trained)).trained.any():
                    yield document
                else:
                    self.report.note("without_label", where)

    def _tokenized_documents(self, rows: Iterable[Row]) -> Iterator[Document]:
        batch: list[Draft] = []
        size = 0
        for (draft,) in self._drafts(rows, lambda row: [self._draft(row)]):
            size += len(draft.text.encode()) + 100
            size += sum(len(file.source) for file in draft.files if isinstance(file.source, bytes))
            batch.append(draft)
            if size >= _BATCH_BYTES:
                yield from self._tokenize(batch)
                batch, size = [], 0
        yield from self._tokenize(batch)

    def _drafts(self, rows: Iterable[Row], draft_row: Callable[[Row], list[Draft]]) -> Iterator[list[Draft]]:
        """Each row's drafts, with the tokens of their images. Threads decode the images of the rows ahead."""
        pending: deque[tuple[list[Draft], list[list[Future[ImageFile]]]]] = deque()
        with ThreadPoolExecutor(_IMAGE_THREADS) as pool:
            read = lru_cache(_ROWS_AHEAD)(lambda source: pool.submit(measure_image, source))  # rows share images
            for row in rows:
                self.report.rows += 1
                with blame(row.where):
                    drafts = draft_row(row)
                    checked("".join(draft.text for draft in drafts))
                    found = [[locate(each, row.folder, self.report.image_files) for each in d.images] for d in drafts]
                    pending.append((drafts, [list(map(read, own)) for own in found]))
                if len(pending) > (_ROWS_AHEAD if self.image_processor else 0):
                    yield self._with_images(*pending.popleft())
            while pending:
                yield self._with_images(*pending.popleft())

    def _with_images(self, drafts: list[Draft], files: list[list[Future[ImageFile]]]) -> list[Draft]:
        for draft, own in zip(drafts, files, strict=True):
            if own and self.image_processor:
                with blame(draft.where):
                    draft.files = [file.result() for file in own]
                    _expand_images(draft, self.image_processor)
        return drafts

    def _draft(self, row: Row) -> Draft:
        name, example = self._parse(parse_row, row)
        self.report.formats[name] += 1
        self._inspect_columns(row, example)
        return self._draft_of(row, example)

    def _parse(self, parser: Callable[[Any], Parsed], row: Row) -> Parsed:
        """For a vision model, a column such as `image_path` stands in for `images` if the row parses with it."""
        if self.image_processor and (images := fallback_images(row.value)):
            others = {key: value for key, value in row.value.items() if column_name(key) != "images"}
            with suppress(ValueError):
                return parser(others | {"images": images})
        return parser(row.value)

    def _draft_of(self, row: Row, example: Example) -> Draft:
        trains_prompt = not (self.assistant_only if isinstance(example, Chat) else self.completion_only)
        if isinstance(example, Chat) and not (example.needs_template or self.tokenizer.chat_template):
            example = without_template(example)
        if isinstance(example, Text):
            if self.image_processor and MEDIA_TAG.search(example.text):
                self.report.note("unused_media", row.where)
            return Draft(row.where, example, example.text, [(0, len(example.text))] if example.text.strip() else [])
        if isinstance(example, PromptCompletion):
            if not (example.prompt.strip() and example.completion.strip()):
                self.report.note("empty_messages", row.where)
            text = example.prompt + example.completion
            self._inspect_prompt(example.prompt, row.where)
            span = (
                (-1, len(text) + 1)
                if trains_prompt
                else (prompt_end(self.tokenizer, text, len(example.prompt)), len(text))
            )
            return Draft(row.where, example, text, [span])
        if not any(message["role"] == "assistant" or trains_prompt for message in example.messages):
            return Draft(row.where, example, "", [])
        if self.completion_only and (n := example.completion_length):
            prompt = [{**m, "weight": 0} if m["role"] == "assistant" else m for m in example.messages[:-n]]
            example = replace(example, messages=prompt + example.messages[-n:])
        self._refuse_closed_answers(example)
        chat = self._escaped(example)
        text, spans, context = self._masker(chat).answers(chat)
        if trains_prompt:
            if _ends_with_answer(chat):
                self._note_closing(text[slice(*spans[-1])])
            spans = _between(context, self._completion_start(chat, text), len(text) + 1)
        else:
            spans = [(prompt_end(self.tokenizer, text, start), end) for start, end in spans]
        draft = Draft(row.where, chat, text, spans, chat.images, answers_only=not trains_prompt)
        if ESCAPE in text:  # the template may refuse its own markup in a message, as GPT-OSS's does
            self._masker(chat).render(move_reasoning(self.tokenizer, example.messages), tools=example.tools)
        self._inspect(chat, draft)
        return draft

    def _completion_start(self, chat: Chat, text: str) -> int:
        """As in TRL, where the chat parts from its prompt's own rendering. -1 also takes in a token of no width."""
        if not (self.completion_only and (prompt := chat.messages[: -chat.completion_length])):
            return -1
        asked = self._masker(chat).render(prompt, tools=chat.tools, add_generation_prompt=True)
        return len(os.path.commonprefix([asked, text]))  # noqa: RUF071 (these are no paths)

    def _note_closing(self, answer: str) -> None:
        self.report.closing_ids.update(self.tokenizer.encode(answer[-200:], add_special_tokens=False)[-1:])

    def _refuse_closed_answers(self, chat: Chat) -> None:
        for answer in filter(is_trained, chat.messages):
            if token := next(filter(last_words(answer).endswith, delimiters(self.tokenizer)), None):
                raise ValueError(
                    f"an answer ends with {token}, which the model would learn to spell out. Remove it: the chat "
                    "template ends each turn."
                )

    def _escaped(self, chat: Chat) -> Chat:
        messages, tools = escape(self.tokenizer, [move_reasoning(self.tokenizer, chat.messages), chat.tools])
        return replace(chat, messages=messages, tools=tools)

    def _masker(self, chat: Chat) -> Masker:
        if chat.images and not self.image_processor:
            raise ValueError("the row has images, but this model takes none. Use a vision model, or remove them.")
        if (key := repr((bool(chat.tools), chat.template_kwargs))) not in self._maskers:
            variables = {"strftime_now": self.midnight.strftime, **self.template_kwargs, **chat.template_kwargs}
            stops, eos = stop_candidates(self.tokenizer), self.tokenizer.eos_token
            self._maskers[key] = Masker(partial(render, self.tokenizer, **variables), bool(chat.tools), stops, eos)
        return self._maskers[key]

    def _inspect_prompt(self, text: str, where: str) -> None:
        if self.special_text.search(text.removeprefix(self.tokenizer.bos_token or "")):
            self.report.note("special_token_text", where)
        if MEDIA_TAG.search(text):
            self.report.note("unused_media", where)

    def _inspect_columns(self, row: Row, example: Example, *read: str) -> None:
        columns = plain_keys(row.value) if isinstance(row.value, Mapping) else {}
        for finding, column in column_findings(columns, example, read):
            self.report.note(finding, row.where, column)

    def _inspect(self, chat: Chat, draft: Draft) -> None:
        """Reports what is allowed, but may not be meant."""
        answers = [message for message in chat.messages if message["role"] == "assistant"]
        if ESCAPE in draft.text:
            self.report.note("special_token_text", draft.where)
        if any(MEDIA_TAG.search(str(m["content"])) for m in chat.messages if m["role"] == "user"):
            self.report.note("unused_media", draft.where)
        for finding, key in key_findings(chat, "".join(self.tokenizer.templates.values())):
            self.report.note(finding, draft.where, key)
        for call in (call for message in answers for call in message.get("tool_calls", ())):
            for name in (name for name, value in call["function"]["arguments"].items() if value is None):
                self.report.note("null_arguments", draft.where, name)
        spoken = (m for m in chat.messages if m["role"] != "system" and not m.keys() & {"tool_calls", "function_calls"})
        if any(not str(message["content"]).strip() for message in spoken):
            self.report.note("empty_messages", draft.where)
        texts = (m.get(key) for m in answers for key in ("content", *THOUGHT_KEYS))
        pieces = (piece.strip() for text in texts if isinstance(text, str) for piece in re.split("</?think>", text))
        if any(piece not in draft.text for piece in pieces):
            self.report.note("text_left_out", draft.where)

    def _encode(self, drafts: list[Draft]) -> Iterator[tuple[Draft, np.ndarray, np.ndarray]]:
        """Each draft with its ids, and which of them are trained."""
        encodings = self.tokenizer.encode_batch([draft.text for draft in drafts], add_special_tokens=False)
        for draft, encoding in zip(drafts, encodings, strict=True):
            if isinstance(draft.example, Chat) and ESCAPE in draft.text:
                (encoding,) = self.tokenizer.for_escaped(draft.text).encode_batch([draft.text], False)
            ids, trained = self._label(draft, encoding)
            self._check_image_tokens(ids, bool(draft.files), draft.where)
            yield draft, ids, trained

    def _tokenize(self, drafts: list[Draft]) -> Iterator[Document]:
        for draft, ids, trained in self._encode(drafts):
            if isinstance(draft.example, Text) and draft.spans:
                documents = list(self._split(ids))
            else:
                documents = [self._cut(draft, ids, trained)]
            if documents and documents[0].trained.any():
                yield from documents
            else:
                self.report.note("without_label", draft.where)

    def _check_image_tokens(self, ids: np.ndarray, has_images: bool, where: str) -> None:
        if self.image_id is not None and not has_images and (ids == self.image_id).any():
            token = self.tokenizer.decode([self.image_id])
            raise ValueError(f"{where}: the text holds {token}, but the row has no image. Remove that text.")

    def _label(self, draft: Draft, encoding: tokenizers.Encoding) -> tuple[np.ndarray, np.ndarray]:
        """A token is trained if any of its characters is. Plain text gets one BOS and EOS; a template has its own."""
        own, is_plain = encoding.ids, not isinstance(draft.example, Chat)
        ids = self.bos + own if is_plain and own[:1] != self.bos else own
        after = [self.eos] if is_plain and self.eos is not None and own[-1:] != [self.eos] else []
        shift, trained = len(ids) - len(own), np.zeros(len(ids) + len(after), dtype=bool)
        offsets = [] if isinstance(draft.example, Text) else encoding.offsets
        for start, end in draft.spans:
            first, stop = bisect_right(offsets, start, key=itemgetter(1)), bisect_left(offsets, end, key=itemgetter(0))
            trained[shift + first : shift + stop] = True
        trained[len(ids) :] = bool(draft.spans)
        trained[:1] = False  # nothing predicts the first token
        whole = np.array(ids + after, dtype=np.int64)
        if trained.any() and draft.answers_only and _ends_with_answer(draft.example):
            self.report.closing_ids.add(int(whole[np.flatnonzero(trained)[-1]]))
        return whole, trained

    def _split(self, ids: np.ndarray) -> Iterator[Document]:
        """Each piece begins with BOS, or else the token before it, so every later token is trained exactly once."""
        for start in range(1, len(ids), self.row_length - 1):
            piece = ids[start - 1 : start - 1 + self.row_length].copy()
            piece[: len(self.bos)] = self.bos
            yield Document(piece, np.arange(len(piece)) > 0)

    def _cut(self, draft: Draft, ids: np.ndarray, trained: np.ndarray) -> Document:
        """Keeps the start, and whole images only. A cut answer gets no end of turn: that teaches stopping early."""
        length, images = min(len(ids), self.max_length), []
        places = np.flatnonzero(ids == self.image_id) if draft.files else np.array([])
        ends, opened = np.cumsum(draft.image_tokens), bool(self.image_processor and self.image_processor.tokens.start)
        for file, own in zip(draft.files, np.split(places, ends[:-1]), strict=False):
            first, stop = int(own[0]) - opened, int(own[-1]) + 2  # with the tokens that open and close it
            trained[first:stop] = False
            if stop <= length:
                images.append(file.source)
            else:
                length = min(length, first)
        if length < len(ids) and trained.any():
            self.report.note("cut", draft.where)
            self.report.cut_tokens += len(ids) - length
        return Document(ids[:length], trained[:length], images)


def _between(gaps: list[Span], start: int, end: int) -> list[Span]:
    """All from `start` to `end` that is in none of the `gaps`."""
    edges = [start, *(max(edge, start) for gap in gaps for edge in gap), end]
    return [(first, last) for first, last in zip(edges[::2], edges[1::2], strict=True) if first < last]


def _ends_with_answer(example: Example) -> bool:
    """Only a chat's last turn shows how a reply ends: GPT-OSS closes earlier ones as it closes its reasoning."""
    return not isinstance(example, Chat) or is_trained(example.messages[-1])


def _expand_images(draft: Draft, processor: ImageProcessor) -> None:
    """Puts each image's tokens in the place of its placeholder, and moves the spans along."""
    places = [match.start() for match in re.finditer(re.escape(processor.placeholder), draft.text)]
    if len(places) != len(draft.files):
        raise ValueError(
            f"the row has {len(draft.files)} images, but its text has {processor.placeholder} {len(places)} "
            "times. Remove that text from the messages, and use a chat template that takes images."
        )
    sizes = [(file.width, file.height) for file in draft.files]
    draft.image_tokens = [processor.count_tokens(*size) for size in sizes]
    growth = [len(processor.expand(processor.placeholder, [size])) - len(processor.placeholder) for size in sizes]

    def moved(position: int) -> int:
        return position + sum(growth[: bisect_left(places, position)])

    draft.text = processor.expand(draft.text, sizes)
    draft.spans = [(moved(start), moved(end)) for start, end in draft.spans]


def without_template(chat: Chat) -> PromptCompletion:
    """A base model has no chat template, so Alpaca rows take headings instead."""
    headings = {"system": "", "user": "### Instruction:\n", "assistant": "### Response:\n"}
    prompt = "".join(f"{headings[message['role']]}{message['content']}\n\n" for message in chat.messages[:-1])
    return PromptCompletion(prompt + headings["assistant"], chat.messages[-1]["content"])
