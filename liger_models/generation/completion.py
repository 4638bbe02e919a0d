"""Generation as text: prompts of any lengths in, whole characters out."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any

import torch
from tokenizers.decoders import DecodeStream
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from liger_models.generation import stream
from liger_models.generation.sampling import token_ids
from liger_models.model import Model
from liger_models.tokenizer import Tokenizer

_CONTEXT = "a"  # decoded before a token, since SentencePiece drops the space at the start of a text


class Reply:
    """The text that follows `prompt`, as its tokens arrive. If it `continues` the prompt, it keeps a leading space.

    `held_back` is the end of the prompt that its tokens leave out. The model writes it, but it is no part of `text`.
    """

    def __init__(self, tokenizer: Tokenizer, prompt: list[int], held_back: str = "", continues: bool = False) -> None:
        self.tokenizer, self.prompt, self.held_back = tokenizer, prompt, held_back
        self.ids, self.stopped, self._decoded = list[int](), False, ""
        self._context = tokenizer.encode(_CONTEXT, add_special_tokens=False)
        self._decoder = DecodeStream(self._context if continues or held_back else [])

    @property
    def text(self) -> str:
        return self._decoded.removeprefix(self.held_back)

    def add(self, token: int) -> None:
        self.ids.append(token)
        try:
            self._decoded += self._decoder.step(self.tokenizer._backend, token) or ""
        except Exception:  # tokenizers raises this when invalid UTF-8 changes how earlier byte tokens decode
            self._decoder = DecodeStream(self._context)
            self._decoded += "\N{REPLACEMENT CHARACTER}" + (self._decoder.step(self.tokenizer._backend, token) or "")


def left_pad(rows: Sequence[Sequence[int]], device: torch.device) -> tuple[Tensor, Tensor]:
    """`input_ids` and `attention_mask`, [rows, longest]."""
    ids = pad_sequence([torch.tensor(row) for row in rows], batch_first=True, padding_value=-1, padding_side="left")
    return ids.clamp(min=0).to(device), (ids >= 0).to(device)


def non_text_ids(model: Model, tokenizer: Tokenizer) -> list[int]:
    """The ids that no reply can hold, for `suppress_tokens`: rows that only pad the vocabulary, and the image token."""
    padding = range(len(tokenizer), model.config.text.vocab_size)
    return token_ids(padding, getattr(model.config, "image_token_id", None))


@lru_cache(maxsize=8)
def _tokens_starting_with(tokenizer: Tokenizer, text: str, vocab_size: int) -> Tensor:
    """A [vocab_size] mask. It allows every token if `text` is empty, or if the tokenizer normalises it away."""
    context, start = tokenizer.encode(_CONTEXT, add_special_tokens=False), _CONTEXT + text
    pieces = (tokenizer.decode([*context, token]) for token in range(vocab_size))
    mask = torch.tensor([piece.startswith(start) for piece in pieces]) if text else torch.ones(vocab_size).bool()
    return mask if mask.any() else ~mask


def complete(model: Model, replies: Sequence[Reply], **options: Any) -> Iterator[None]:
    """Generates a batch of `replies`, and yields after each step. `options` are those of `generate`.

    A row ends before a stop token, or once its reply has `stopped`.
    """
    tokenizer, defaults = replies[0].tokenizer, model.generation_config
    # InternVL3's chats end on the tokenizer's EOS, which its configs do not list.
    stops = token_ids(defaults.get("eos_token_id"), tokenizer.eos_token_id)
    suppressed = (defaults | options).get("suppress_tokens") or None
    options["suppress_tokens"] = token_ids(suppressed, non_text_ids(model, tokenizer))
    # Token healing: the first token must begin with the text that was held back.
    masks = [_tokens_starting_with(tokenizer, reply.held_back, model.config.text.vocab_size) for reply in replies]
    prompts = left_pad([reply.prompt for reply in replies], model.device)
    for tokens in stream(model, *prompts, eos_token_id=stops, first_token_mask=torch.stack(masks), **options):
        for reply, token in zip(replies, tokens.tolist(), strict=True):
            reply.stopped |= token in stops
            if not reply.stopped:
                reply.add(token)
        yield
        if all(reply.stopped for reply in replies):
            return
