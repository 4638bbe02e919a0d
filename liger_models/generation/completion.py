"""Generation as text: uneven prompts in, whole characters out."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from liger_models.generation import stream
from liger_models.generation.sampling import token_ids
from liger_models.model import Model
from liger_models.tokenizer import Tokenizer

UNFINISHED = "\N{REPLACEMENT CHARACTER}"  # what the first bytes of a character decode to


class Completion:
    """The text of one row, as its tokens arrive. `context` is the prompt, if the text is to be joined onto it.

    `held_back` is the end of the prompt that its tokens leave out. The model writes it, but it is no part of `text`.
    """

    def __init__(self, tokenizer: Tokenizer, context: Sequence[int] = (), held_back: str = "") -> None:
        self.tokenizer, self.ids = tokenizer, list[int]()
        self.text, self.stopped, self._held_back = "", False, held_back
        # Whether a token starts with a space depends on what is before it, so the last piece is decoded again.
        self._context, self._pending = list(context), list[int]()

    def add(self, token: int) -> None:
        self.ids.append(token)
        self._pending.append(token)
        piece = self._piece()
        if piece and not piece.endswith(UNFINISHED):
            self._write(piece)
            self._context, self._pending = self._pending, []

    def finish(self) -> None:
        """Adds what was held back, less a last character that never got all its bytes."""
        self._write(self._piece().rstrip(UNFINISHED))
        self._pending = []

    def _write(self, piece: str) -> None:
        while piece and not self.text and self._held_back.startswith(piece[0]):
            piece, self._held_back = piece[1:], self._held_back[1:]
        self.text += piece

    def _piece(self) -> str:
        before = self.tokenizer.decode(self._context)
        return self.tokenizer.decode(self._context + self._pending)[len(before) :]


def left_pad(rows: Sequence[Sequence[int]], device: torch.device) -> tuple[Tensor, Tensor]:
    """`input_ids` and `attention_mask`, [rows, longest]."""
    ids = pad_sequence([torch.tensor(row) for row in rows], batch_first=True, padding_value=-1, padding_side="left")
    return ids.clamp(min=0).to(device), (ids >= 0).to(device)


def non_text_ids(model: Model, tokenizer: Tokenizer) -> list[int]:
    """The ids that no reply can hold, for `suppress_tokens`: rows that only pad the vocabulary, and the image token."""
    padding = range(len(tokenizer), model.config.text.vocab_size)
    return token_ids(padding, getattr(model.config, "image_token_id", None))


def complete(
    model: Model, prompts: Sequence[Sequence[int]], completions: Sequence[Completion], **options: Any
) -> Iterator[None]:
    """Continues a batch of prompts into their `completions`, and yields whenever those may have grown.

    A row ends before a stop token, or once its completion has `stopped`. `options` are those of `generate`.
    """
    tokenizer, defaults = completions[0].tokenizer, model.generation_config
    # InternVL3's chats end on the tokenizer's EOS, which its configs do not list.
    stops = token_ids(defaults.get("eos_token_id"), tokenizer.eos_token_id)
    suppressed = (defaults | options).get("suppress_tokens") or None
    options["suppress_tokens"] = token_ids(suppressed, non_text_ids(model, tokenizer))
    for tokens in stream(model, *left_pad(prompts, model.device), eos_token_id=stops, **options):
        for completion, token in zip(completions, tokens.tolist(), strict=True):
            completion.stopped |= token in stops
            if not completion.stopped:
                completion.add(token)
        yield
        if all(completion.stopped for completion in completions):
            break
    for completion in completions:
        completion.finish()
    yield
