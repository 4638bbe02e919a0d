"""From a source of rows to a corpus."""

import datetime
import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from tqdm import tqdm

from liger_models.data.blocks import on_disk
from liger_models.data.corpus import Corpus
from liger_models.data.encoding import Encoder
from liger_models.data.formats import Chat, Example, Text, parse_row
from liger_models.data.messages import Message, as_parts, is_parts
from liger_models.data.report import Report, blame
from liger_models.data.sources import DataSource, Row, name_of, read_rows
from liger_models.data.token_rows import has_tokens
from liger_models.images.base import ImageProcessor
from liger_models.tokenizer import Tokenizer, checked


def prepare(
    source: DataSource,
    tokenizer: Tokenizer,
    *,
    max_length: int,
    row_length: int | None = None,
    image_processor: ImageProcessor | None = None,
    split: str = "train",
    date: datetime.date | None = None,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    assistant_only_loss: bool | None = None,
    completion_only_loss: bool | None = None,
) -> Corpus:
    """Reads, renders and tokenizes every row, in one pass. `corpus.report` says what became of them.

    `source` is a file, a pattern such as `shards/*.jsonl`, a folder, a Hub data set (`owner/name[:config]`), or an
    iterable of rows. `split` applies to folders and the Hub. `date` is the day that chat templates print, by default
    today: pass the first run's to get the same tokens later. Chats and completions are cut at `max_length`. Plain text
    is split, and packed rows are filled, at `row_length`, which defaults to `max_length`. A row's own
    `chat_template_kwargs` override those given here. Only answers are trained, unless one of the last two is False.
    """
    encoder = Encoder(
        tokenizer,
        max_length=max_length,
        row_length=row_length,
        image_processor=image_processor,
        date=date,
        chat_template_kwargs=chat_template_kwargs,
        assistant_only_loss=assistant_only_loss,
        completion_only_loss=completion_only_loss,
    )
    return encode_all(encoder, source, split)


def encode_all(encoder: Encoder, source: DataSource, split: str) -> Corpus:
    report = Report()
    with progress(read_rows(source, split, report, encoder.for_rewards)) as rows:
        corpus = encoder.corpus(encoder.encode(rows, report, on_disk))
    require_documents(corpus, source)
    return corpus


def require_documents(corpus: Corpus, source: DataSource) -> None:
    if not (report := corpus.report).rows:
        raise ValueError(f"{name_of(source)} has no rows.")
    if not len(corpus):
        too_long = (
            f"No answer begins within {corpus.max_length:,} tokens. Shorten the prompts. The limit is the model's "
            "context, unless --max-length sets another."
        )
        advice = too_long if report.cut or report.long_prompts else "Rows need text, or an answer that is trained."
        raise ValueError(f"{name_of(source)} has nothing to train on. {advice}\n{report}")


def progress(rows: Iterator[Row]) -> "tqdm[Row]":
    quiet = True if os.environ.get("RANK", "0") != "0" else None  # None: only on a terminal
    return tqdm(rows, "Preparing data", unit=" rows", delay=2, disable=quiet)


def texts(source: DataSource, split: str = "train") -> Iterator[str]:
    """The words in `source`, without a chat template, to train a tokenizer on."""
    return parsed_texts(source, split, lambda value: [parse_row(value)[1]])


def parsed_texts(
    source: DataSource, split: str, parse: Callable[[Any], Sequence[Example]], for_rewards: bool = False
) -> Iterator[str]:
    for row in read_rows(source, split, Report(), for_rewards):
        with blame(row.where):
            if has_tokens(row.value):
                raise ValueError("rows of `input_ids` need the tokenizer that made them. Give --model its checkpoint.")
            found = [checked(text) for example in parse(row.value) for text in _example_texts(example)]
        yield from found


def _example_texts(example: Example) -> list[str]:
    if isinstance(example, Chat):
        return [text for message in example.messages for text in _message_texts(message)]
    return [example.text if isinstance(example, Text) else example.prompt + example.completion]


def _message_texts(message: Message) -> list[str]:
    content = message["content"]
    parts = as_parts(content if isinstance(content, str) or is_parts(content) else json.dumps(content, default=str))
    calls = [json.dumps(call["function"], ensure_ascii=False, default=str) for call in message.get("tool_calls", [])]
    return [message["role"], *(part["text"] for part in parts if part["type"] == "text"), *calls]
