"""Loss, perplexity and token accuracy on a data set, with a sliding window over documents of any length."""

import sys
import warnings
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from tqdm import tqdm

from liger_models.data import Corpus, Document, Loader, Report, prepare
from liger_models.data.sources import DataSource
from liger_models.generation.engine import eval_mode
from liger_models.images.processor import Processor
from liger_models.model import Model
from liger_models.tokenizer import Tokenizer

DEFAULT_MAX_LENGTH = 4096


class Scores(NamedTuple):
    loss: float  # the mean over the scored tokens, in nats
    perplexity: float
    mean_token_accuracy: float
    tokens: int  # how many were scored
    report: Report  # what became of the rows


def evaluate(
    model: Model,
    processor: Processor | Tokenizer,
    dataset: DataSource,
    *,
    split: str = "test",
    max_length: int | None = None,
    stride: int | None = None,
    batch_size: int = 4,
    chat_template_kwargs: Mapping[str, Any] | None = None,
) -> Scores:
    """Scores the tokens of `dataset` that training would train on, each exactly once. No logits are built.

    `dataset` is whatever `train` reads. A document longer than `max_length` (by default 4096, or the model's limit if
    that is less) is read through a window that advances by `stride` (by default, half of it).
    """
    max_length, stride = choose_window(model.config.text.max_position_embeddings, max_length, stride)
    return score(model, read(dataset, processor, split, max_length, stride, chat_template_kwargs), batch_size)


def choose_window(positions: int, max_length: int | None, stride: int | None) -> tuple[int, int]:
    """The window's length and stride, for a model that was made for `positions` tokens."""
    max_length = min(DEFAULT_MAX_LENGTH, positions) if max_length is None else max_length
    stride = max_length // 2 if stride is None else stride
    if not 0 < stride < max_length:
        raise ValueError(f"The stride is {stride}, but must be at least 1 and below the maximum length, {max_length}.")
    if max_length > positions:
        warnings.warn(f"The window has {max_length} tokens, but the model was made for {positions}.", stacklevel=3)
    return max_length, stride


def read(
    dataset: DataSource,
    processor: Processor | Tokenizer,
    split: str,
    max_length: int,
    stride: int,
    chat_template_kwargs: Mapping[str, Any] | None = None,
) -> Corpus:
    """The windows over every document. The report describes the whole documents."""
    processor = Processor(processor, None) if isinstance(processor, Tokenizer) else processor
    tokenizer, images = processor.tokenizer, processor.image_processor
    whole = prepare(
        dataset,
        tokenizer,
        max_length=sys.maxsize,
        image_processor=images,
        split=split,
        chat_template_kwargs=chat_template_kwargs,
    )
    if cut := np.count_nonzero((whole.lengths > max_length) & (whole.image_counts > 0)):
        warnings.warn(
            f"{cut} rows with images are longer than {max_length} tokens, so an answer may be scored with its image "
            f"out of view. The longest needs --max-length {whole.lengths[whole.image_counts > 0].max()}.",
            stacklevel=3,
        )
    bos = tokenizer.bos_token_id if tokenizer.adds_bos else None
    pieces = (part for i in range(len(whole)) for part in windows(whole[i], max_length, stride, bos, whole.image_id))
    corpus = Corpus(pieces, tokenizer, images, max_length, Report())
    corpus.report = whole.report
    return corpus


def windows(document: Document, length: int, stride: int, bos: int | None, image_id: int | None) -> Iterator[Document]:
    """Each window scores the tokens that no earlier one reached. It holds an image whole, or not at all."""
    # Each image's opening and closing token, which stand on either side of a run of `image_id`.
    edges = np.flatnonzero(np.diff(document.ids == image_id)).reshape(-1, 2) + np.array([0, 1])
    scored = 1
    for start in range(0, len(document.ids), stride):
        stop = min(start + length, len(document.ids))
        for opening, closing in edges:
            start = closing if start > 0 and opening <= start < closing else start
            stop = opening if opening < stop <= closing else stop
        trained = document.trained[start:stop] & (np.arange(start, stop) >= scored)
        if trained.any():
            ids = document.ids[start:stop].copy()
            if start and bos is not None:  # as in training: a model that always saw one does badly without it
                ids[0] = bos
            images = [
                image for image, (opening, _) in zip(document.images, edges, strict=True) if start <= opening < stop
            ]
            yield Document(ids, trained, images)
        scored = max(scored, stop)


@torch.no_grad()
def score(model: Model, corpus: Corpus, batch_size: int) -> Scores:
    corpus.require_vocabulary(model.config.text.vocab_size)
    loader = Loader(corpus, batch_size=batch_size, packing=True, shuffle=False)
    count, tokens, sums = loader.steps_per_epoch, int(corpus.label_counts.sum()), torch.zeros(2, device=model.device)
    steps = tqdm(loader.steps(0, count), "Scoring", count, unit=" batches", delay=2, disable=None)
    with eval_mode(model), steps:
        for batch in (batch for step in steps for batch in step.batches):
            inputs = {name: x.to(model.device) if torch.is_tensor(x) else x for name, x in batch.items()}
            # Sums over the tokens. The routers' loss is no part of perplexity.
            out = model(**inputs, num_items_in_batch=1, return_token_accuracy=True, output_router_logits=False)
            sums += torch.stack([out.loss, out.token_accuracy])
    loss, accuracy = sums.cpu().double() / tokens
    return Scores(loss.item(), loss.exp().item(), accuracy.item(), tokens, corpus.report)
