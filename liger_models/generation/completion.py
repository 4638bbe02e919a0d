"""Generation as text: prompts of any lengths in, whole characters out."""

from collections.abc import Generator, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

import torch
from tokenizers.decoders import DecodeStream
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from liger_models.generation import Engine, Request
from liger_models.generation.requests import Images
from liger_models.generation.sampling import Sampling, request_seed, token_ids
from liger_models.model import Model
from liger_models.tokenizer import Tokenizer

_CONTEXT = "a"  # decoded before a token, since SentencePiece drops the space at the start of a text


class Reply:
    """The text that follows `prompt`, as its tokens arrive. If it `continues` the prompt, it keeps a leading space.

    `held_back` is the end of the prompt that its tokens leave out. The model writes it, but it is no part of `text`.
    The reply ends before the first of `stop_strings`.
    """

    images: Images = None
    key: tuple[int, ...] | None = None  # what its seed is made from; by default its place among the replies

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt: list[int],
        held_back: str = "",
        continues: bool = False,
        stop_strings: Sequence[str] = (),
    ) -> None:
        self.tokenizer, self.prompt, self.held_back, self.stop_strings = tokenizer, prompt, held_back, stop_strings
        self.ids, self.stopped, self.finished, self._decoded = list[int](), False, False, ""
        self.logprob = 0.0  # of its tokens, with the one that stopped it
        self._context = tokenizer.encode(_CONTEXT, add_special_tokens=False)
        self._decoder = DecodeStream(self._context if continues or held_back else [])

    @property
    def text(self) -> str:
        """Until it has finished, this leaves out an end that may yet become a stop string."""
        text = self._decoded.removeprefix(self.held_back)
        ends = [at for stop in self.stop_strings if (at := text.find(stop)) >= 0]
        if not (ends or self.finished):
            ends = [-n for stop in self.stop_strings for n in range(1, len(stop)) if text.endswith(stop[:n])]
        return text[: min(ends, default=None)]

    def add(self, token: int) -> None:
        self.ids.append(token)
        known = max(len(self._decoded), len(self.held_back))
        try:
            self._decoded += self._decoder.step(self.tokenizer._backend, token) or ""
        except Exception:  # tokenizers raises this when invalid UTF-8 changes how earlier byte tokens decode
            self._decoder = DecodeStream(self._context)
            self._decoded += "\N{REPLACEMENT CHARACTER}" + (self._decoder.step(self.tokenizer._backend, token) or "")
        for stop in self.stop_strings:
            self.stopped |= stop in self._decoded[max(known - len(stop), len(self.held_back)) :]


def left_pad(rows: Sequence[Sequence[int]], device: torch.device) -> tuple[Tensor, Tensor]:
    """`input_ids` and `attention_mask`, [rows, longest]."""
    ids = pad_sequence([torch.tensor(row) for row in rows], batch_first=True, padding_value=-1, padding_side="left")
    return ids.clamp(min=0).to(device), (ids >= 0).to(device)


def non_text_ids(model: Model, tokenizer: Tokenizer) -> list[int]:
    """The ids that no reply can hold, for `suppress_tokens`: rows that only pad the vocabulary, and the image token."""
    padding = range(len(tokenizer), model.config.text.vocab_size)
    return token_ids(padding, getattr(model.config, "image_token_id", None))


@lru_cache(maxsize=8)
def _tokens_starting_with(tokenizer: Tokenizer, text: str, vocab_size: int) -> Tensor | None:
    """A [vocab_size] mask; or None if `text` is empty, or if the tokenizer normalises it away."""
    if not text:
        return None
    context, start = tokenizer.encode(_CONTEXT, add_special_tokens=False), _CONTEXT + text
    mask = torch.tensor([tokenizer.decode([*context, token]).startswith(start) for token in range(vocab_size)])
    return mask if mask.any() else None


def complete(engine: Engine, replies: Sequence[Reply], **options: Any) -> Generator[list[Reply]]:
    """Generates `replies`, and after each step yields those that have `finished`. `options` are those of `generate`.

    A reply ends before a stop token, or once it has `stopped`.
    """
    model, tokenizer, defaults = engine.model, replies[0].tokenizer, engine.model.generation_config
    # InternVL3's chats end on the tokenizer's EOS, which its configs do not list.
    options["eos_token_id"] = stops = token_ids(defaults.get("eos_token_id"), tokenizer.eos_token_id)
    suppressed = (defaults | options).get("suppress_tokens") or None
    options["suppress_tokens"] = token_ids(suppressed, non_text_ids(model, tokenizer))
    sampling = Sampling.resolve(defaults, options)
    seed, requests = sampling.draw_seed(), []
    for index, reply in enumerate(replies):
        # Token healing: the first token must begin with the text that was held back.
        mask = _tokens_starting_with(tokenizer, reply.held_back, model.config.text.vocab_size)
        own = replace(sampling, seed=request_seed(seed, *reply.key or (index, 0)))
        requests.append(Request(reply.prompt, own, reply.images, mask))
    for grown in engine.run(requests):
        for generation in grown:
            reply = replies[generation.index]
            reply.logprob += sum(generation.logprobs[-1:])
            for token in generation.ids[-1:]:
                reply.stopped = token in stops
                if not reply.stopped:
                    reply.add(token)
            if reply.stopped:
                generation.finish_reason = "stop"
            reply.finished = generation.finish_reason is not None
        yield [replies[generation.index] for generation in grown if generation.finish_reason]
