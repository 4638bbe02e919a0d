"""Generation as text: uneven prompts in, whole characters out."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from liger_models.generation import stream
from liger_models.model import Model
from liger_models.sampling import token_ids
from liger_models.tokenizer import Tokenizer

UNFINISHED = "\N{REPLACEMENT CHARACTER}"  # what the first bytes of a character decode to


class Completion:
    """The text of one row, as its tokens arrive. `context` is the prompt, if the text is to be joined onto it."""

    def __init__(self, tokenizer: Tokenizer, context: Sequence[int] = (), skip_special_tokens: bool = False) -> None:
        self.tokenizer, self.skip_special_tokens = tokenizer, skip_special_tokens
        self.text, self.tokens, self.stopped = "", 0, False
        # Whether a token starts with a space depends on what is before it, so the last piece is decoded again.
        self._context, self._pending = list(context), list[int]()

    def add(self, token: int) -> None:
        self.tokens += 1
        self._pending.append(token)
        piece = self._piece()
        if piece and not piece.endswith(UNFINISHED):
            self.text += piece
            self._context, self._pending = self._pending, []

    def finish(self) -> None:
        """Adds what was held back, less a last character that never got all its bytes."""
        self.text += self._piece().rstrip(UNFINISHED)
        self._pending = []

    def _piece(self) -> str:
        before = self.tokenizer.decode(self._context, self.skip_special_tokens)
        return self.tokenizer.decode(self._context + self._pending, self.skip_special_tokens)[len(before) :]


def left_pad(rows: Sequence[Sequence[int]], device: torch.device) -> tuple[Tensor, Tensor]:
    """`input_ids` and `attention_mask`, [rows, longest]."""
    ids = pad_sequence([torch.tensor(row) for row in rows], batch_first=True, padding_value=-1, padding_side="left")
    return ids.clamp(min=0).to(device), (ids >= 0).to(device)


def complete(
    model: Model, prompts: Sequence[Sequence[int]], completions: Sequence[Completion], *, until: Sequence[str] = (),
    **options: Any,
) -> Iterator[None]:  # fmt: skip
    """Continues a batch of prompts into their `completions`, and yields whenever those may have grown.

    A row ends before a stop token, or once its text holds one of `until`. `options` are those of `generate`.
    """
    # InternVL3's chats end on the tokenizer's EOS, which its configs do not list.
    stops = token_ids(model.generation_config.get("eos_token_id"), completions[0].tokenizer.eos_token_id)
    for tokens in stream(model, *left_pad(prompts, model.device), eos_token_id=stops, **options):
        for completion, token in zip(completions, tokens.tolist(), strict=True):
            completion.stopped |= token in stops
            if not completion.stopped:
                completion.add(token)
                completion.stopped = any(text in completion.text for text in until)
        yield
        if all(completion.stopped for completion in completions):
            break
    for completion in completions:
        completion.finish()
    yield
