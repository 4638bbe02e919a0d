"""Continuing prompts. `generate` and `stream` take a padded batch, as transformers does; `Engine` takes requests."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from liger_models.architectures.vision import IMAGE_ARGUMENTS, Images, VisionLanguageConfig, images_in, join_images
from liger_models.generation.engine import Engine
from liger_models.generation.requests import Generation, Request
from liger_models.generation.sampling import Sampling, request_seed
from liger_models.model import Model

__all__ = ["Engine", "Generation", "Request", "Sampling", "generate", "stream"]


def _images_by_row(model: Model, input_ids: Tensor, images: Images) -> list[Images | None]:
    if not any(map(len, images.values())):
        return [None] * len(input_ids)
    if not isinstance(config := model.config, VisionLanguageConfig):
        raise ValueError(f"a {config.model_type} model has no vision tower, so it takes no pixel_values")
    config.check_images(images)
    ends = [0, *config.count_image_tokens(images).cumsum(0).tolist()]
    row_ends = [0, *(input_ids == config.image_token_id).sum(1).cumsum(0).tolist()]
    if row_ends[-1] != ends[-1] or not set(row_ends) <= set(ends):
        raise ValueError(config.image_token_rule)
    each = config.split_images(images)
    return [join_images(each[first:stop]) or None for first, stop in pairwise(map(ends.index, row_ends))]


def stream(
    model: Model,
    input_ids: Tensor,
    attention_mask: Tensor | None = None,
    *,
    token_type_ids: Tensor | None = None,
    mm_token_type_ids: Tensor | None = None,
    **options: Any,
) -> Iterator[Tensor]:
    """Yields each step's [rows] new tokens, on the CPU. Image tokens are known by their id, not by their type."""
    given = images_in({name: options.pop(name, None) for name in IMAGE_ARGUMENTS})
    sampling, input_ids = Sampling.resolve(model.generation_config, options, input_ids.shape[-1]), input_ids.cpu()
    mask = torch.ones_like(input_ids, dtype=torch.bool) if attention_mask is None else attention_mask.cpu() != 0
    if input_ids.ndim != 2 or mask.shape != input_ids.shape or not mask.any(1).all():
        raise ValueError("input_ids must be [rows, length], as must attention_mask, with a real token in every row")
    if not given and any(types is not None and types.any() for types in (token_type_ids, mm_token_type_ids)):
        raise ValueError("token_type_ids mark image tokens, but there are no pixel_values")
    images, seed = _images_by_row(model, input_ids.masked_fill(~mask, -1), given), sampling.draw_seed()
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

    `options` are the images, `max_length` and the fields of `Sampling`, over `model.generation_config`.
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
