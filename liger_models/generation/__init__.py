"""Continuing prompts. `generate` and `stream` take a padded batch, as transformers does; `Engine` takes requests."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from liger_models.architectures.vision import VisionLanguageConfig
from liger_models.generation.engine import Engine
from liger_models.generation.requests import Generation, Request
from liger_models.generation.sampling import Sampling, request_seed
from liger_models.model import Model

__all__ = ["Engine", "Generation", "Request", "Sampling", "generate", "stream"]


def _images_by_row(model: Model, input_ids: Tensor, pixel_values: Tensor | None) -> list[Tensor | None]:
    if pixel_values is None or not len(pixel_values):
        return [None] * len(input_ids)
    if not isinstance(config := model.config, VisionLanguageConfig):
        raise ValueError(f"a {config.model_type} model has no vision tower, so it takes no pixel_values")
    tokens = (input_ids == config.image_token_id).sum(1)
    if (tokens % config.tokens_per_image).any() or tokens.sum() != len(pixel_values) * config.tokens_per_image:
        raise ValueError(f"input_ids must hold {config.tokens_per_image} image tokens for each entry of pixel_values")
    return [own if len(own) else None for own in pixel_values.split((tokens // config.tokens_per_image).tolist())]


def stream(
    model: Model,
    input_ids: Tensor,
    attention_mask: Tensor | None = None,
    *,
    pixel_values: Tensor | None = None,
    token_type_ids: Tensor | None = None,
    **options: Any,
) -> Iterator[Tensor]:
    """Yields each step's [rows] new tokens, on the CPU. Image tokens are known by their id, not by their type."""
    sampling, input_ids = Sampling.resolve(model.generation_config, options, input_ids.shape[-1]), input_ids.cpu()
    mask = torch.ones_like(input_ids, dtype=torch.bool) if attention_mask is None else attention_mask.cpu() != 0
    if input_ids.ndim != 2 or mask.shape != input_ids.shape or not mask.any(1).all():
        raise ValueError("input_ids must be [rows, length], as must attention_mask, with a real token in every row")
    if pixel_values is None and token_type_ids is not None and token_type_ids.any():
        raise ValueError("token_type_ids mark image tokens, but there are no pixel_values")
    images, seed = _images_by_row(model, input_ids.masked_fill(~mask, -1), pixel_values), sampling.draw_seed()
    requests = [
        Request(ids[real].tolist(), replace(sampling, seed=request_seed(seed, row, 0)), own)
        for row, (ids, real, own) in enumerate(zip(input_ids, mask, images, strict=True))
    ]
    pad = next(token for token in (sampling.pad_token_id, *sampling.stop_ids, 0) if token is not None)
    rows, column = [Generation(index) for index in range(len(requests))], 0
    for grown in Engine(model).run(requests):
        for generation in grown:
            rows[generation.index] = generation
        ready = min((len(row.ids) for row in rows if not row.finish_reason), default=None)
        while column < (max(len(row.ids) for row in rows) if ready is None else ready):
            yield torch.tensor([row.ids[column] if column < len(row.ids) else pad for row in rows])
            column += 1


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
