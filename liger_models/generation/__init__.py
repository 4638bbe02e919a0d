"""Continuing prompts: one pass over the prompts fills a cache, then each step reads one token a row."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from liger_models.architectures.cache import Cache
from liger_models.generation.sampling import Sampling
from liger_models.graphs import Recorder, can_record
from liger_models.model import Model


@functools.cache
def _recorder(stream: torch.cuda.Stream) -> Recorder:
    return Recorder(stream.device)  # one for all calls on a stream, since torch would not reuse a new memory pool


class DecodeStep:
    """Maps [rows] tokens to the next [rows, vocabulary] logits, which are valid until the next call.

    A step is hundreds of short kernels, which Python cannot launch fast enough. So on a GPU the first step is recorded
    as a CUDA graph, and later ones replay it; unless the model has hooks, which a replay would skip.
    """

    def __init__(self, model: Model, cache: Cache) -> None:
        self.model, self.cache, self.tokens = model, cache, torch.zeros_like(cache.lengths)
        self.graphed = can_record(model, model.device)
        self.replay: Callable[[], None] | None = None

    def _forward(self) -> Tensor:
        return self.model(self.tokens[:, None], past_key_values=self.cache).logits[:, 0]

    def __call__(self, tokens: Tensor) -> Tensor:
        self.tokens.copy_(tokens)
        if not self.graphed:
            return self._forward()
        if self.replay is None:
            recorder = _recorder(torch.cuda.current_stream(tokens.device))
            self.logits = recorder.warm_up(self._forward)
            self.cache.columns -= 1  # recording runs nothing on the device, but does count a column
            self.replay = recorder.record(self._forward_in_place)
        else:
            self.replay()
            self.cache.columns += 1
        return self.logits

    def _forward_in_place(self) -> None:
        self.logits.copy_(self._forward())  # so that nothing in the shared pool outlives a replay


def _prefill(model: Model, input_ids: Tensor, mask: Tensor, cache: Cache, inputs: dict[str, Any]) -> Tensor:
    """Fills the cache, and returns the logits after each row's last real token."""
    mask, order = mask.sort(dim=1, stable=True)  # all padding to the left
    if inputs["token_type_ids"] is not None:
        inputs = inputs | {"token_type_ids": inputs["token_type_ids"].gather(1, order)}
    positions = mask.cumsum(1) - 1  # given, they choose our attention over cuDNN, which plans anew for each length
    out = model(
        input_ids.gather(1, order), mask, position_ids=positions, past_key_values=cache, logits_to_keep=1, **inputs
    )
    return out.logits[:, 0]


class _LongRopeStep:
    """A `DecodeStep` for LongRoPE. When a row outgrows the short frequencies, it runs the prefill again."""

    def __init__(self, step: DecodeStep, input_ids: Tensor, mask: Tensor, inputs: dict[str, Any], limit: int) -> None:
        self.step, self.columns, self.mask, self.inputs = step, [input_ids], mask, inputs
        self.switches = {limit + 1 - length for length in mask.sum(1).tolist()}

    def __call__(self, tokens: Tensor) -> Tensor:
        self.columns.append(tokens[:, None])
        if (new := len(self.columns) - 1) not in self.switches:
            return self.step(tokens)
        mask, types = F.pad(self.mask, (0, new), value=True), self.inputs["token_type_ids"]
        inputs = self.inputs | {"token_type_ids": None if types is None else F.pad(types, (0, new))}
        self.step.cache.clear()
        return _prefill(self.step.model, torch.cat(self.columns, 1), mask, self.step.cache, inputs)


def _decode(
    model: Model, input_ids: Tensor, mask: Tensor, inputs: dict[str, Any], sampling: Sampling, first: Tensor | None
) -> Iterator[Tensor]:
    (rows, length), device = input_ids.shape, input_ids.device
    cache = model.new_cache(rows, length + sampling.max_new_tokens)
    logits, decode_step = _prefill(model, input_ids, mask, cache, inputs), DecodeStep(model, cache)
    limit = cache.switch_length
    step = decode_step if limit is None else _LongRopeStep(decode_step, input_ids, mask, inputs, limit)
    if first is not None:
        logits = logits.masked_fill(~first.to(device), -torch.inf)
    generator = None if sampling.seed is None else torch.Generator(device).manual_seed(sampling.seed)
    seen = None
    if sampling.repetition_penalty != 1:
        known = mask & (input_ids < logits.shape[1])  # an image token may lie beyond the vocabulary
        seen = torch.zeros_like(logits, dtype=torch.int32).scatter_add_(1, input_ids * known, known.int()) > 0
    suppressed = torch.tensor(sampling.suppress_tokens, dtype=torch.int64)
    suppressed = suppressed[suppressed < logits.shape[1]].to(device)

    stops, stopped = torch.tensor(sampling.stop_ids, dtype=torch.int64), torch.zeros(rows, dtype=torch.bool)
    pad = next(token for token in (sampling.pad_token_id, *sampling.stop_ids, 0) if token is not None)
    for remaining in reversed(range(sampling.max_new_tokens)):
        if len(suppressed):
            logits = logits.index_fill(1, suppressed, -torch.inf)
        tokens = sampling.choose(logits, seen, generator)
        if seen is not None:
            seen.scatter_(1, tokens[:, None], True)
        ahead = decode_step.graphed and remaining > 0  # queue the next step before waiting for this token
        on_host = tokens.to("cpu", non_blocking=ahead)
        if ahead:
            arrived = torch.cuda.current_stream(device).record_event()
            logits = step(tokens)
            arrived.synchronize()
        yield on_host.masked_fill(stopped, pad)
        stopped |= torch.isin(on_host, stops)
        if stopped.all():
            return
        if remaining and not ahead:
            logits = step(tokens)


@contextmanager
def eval_mode(model: Model) -> Iterator[None]:
    """Turns dropout off, and afterwards gives each module its own mode back."""
    training = [module for module in model.modules() if module.training]
    model.eval()
    try:
        yield
    finally:
        for module in training:
            module.training = True


@torch.no_grad()
def stream(
    model: Model,
    input_ids: Tensor,
    attention_mask: Tensor | None = None,
    *,
    pixel_values: Tensor | None = None,
    token_type_ids: Tensor | None = None,
    first_token_mask: Tensor | None = None,
    **options: Any,
) -> Iterator[Tensor]:
    """Yields each step's [rows] new tokens, on the CPU. `first_token_mask` [rows, vocabulary] limits the first."""
    sampling = Sampling.resolve(model.generation_config, options, input_ids.shape[-1])
    mask = torch.ones_like(input_ids, dtype=torch.bool) if attention_mask is None else attention_mask != 0
    if input_ids.ndim != 2 or mask.shape != input_ids.shape or not mask.any(1).all():
        raise ValueError("input_ids must be [rows, length], as must attention_mask, with a real token in every row")
    images = {"pixel_values": pixel_values, "token_type_ids": token_type_ids}
    images = {name: None if value is None else value.to(model.device) for name, value in images.items()}
    with eval_mode(model):
        yield from _decode(model, input_ids.to(model.device), mask.to(model.device), images, sampling, first_token_mask)


def generate(
    model: Model, input_ids: Tensor, attention_mask: Tensor | None = None, *, streamer: Any = None, **options: Any
) -> Tensor:
    """The prompts [rows, length], padded on either side, followed by the new tokens.

    `options` are `pixel_values`, `max_length` and the fields of `Sampling`, over `model.generation_config`.
    A row that has stopped is filled with the pad token. A `streamer` has `put` and `end`, as in transformers.
    """
    steps = []
    if streamer is not None:
        streamer.put(input_ids.cpu())
    for tokens in stream(model, input_ids, attention_mask, **options):
        steps.append(tokens)
        if streamer is not None:
            streamer.put(tokens)
    if streamer is not None:
        streamer.end()
    return torch.cat([input_ids, torch.stack(steps, 1).to(input_ids)], 1) if steps else input_ids.clone()
