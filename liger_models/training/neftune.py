"""NEFTune (Jain et al., 2023): uniform noise on the token embeddings, in training only."""

from typing import Any

import torch
from torch import Tensor, nn

from liger_models.architectures.context import Context
from liger_models.kernels.attention.spans import run_starts
from liger_models.training.objective import Batch, Count, Metrics, Objective


def with_neftune(objective: Objective, alpha: float | None) -> Objective:
    """The noise is within ±alpha / sqrt(length × hidden size).

    The length is each document's own. transformers takes the padded batch's, which does not exist here.
    """
    if not alpha:
        return objective

    def noisy(model: Any, batch: Batch, num_labels: Count) -> Metrics:
        contexts: list[Context] = []

        def note_layout(_: nn.Module, args: tuple[Any, ...]) -> None:
            contexts.extend(arg for arg in args if isinstance(arg, Context))

        def add_noise(_: nn.Module, __: Any, embeds: Tensor) -> Tensor:
            if not torch.is_grad_enabled():  # a reference that shares the model
                return embeds
            lengths = _lengths(contexts[-1].layout.positions)
            if len(embeds) < len(lengths):  # context parallelism
                lengths = contexts[-1].shard.own(lengths, padding=1)
            bound = alpha * (lengths * embeds.shape[-1]).rsqrt()
            return torch.addcmul(embeds, torch.empty_like(embeds).uniform_(-1, 1), bound[:, None].to(embeds.dtype))

        # The hooks only launch kernels, so a CUDA graph records them, and draws anew in each replay.
        with (
            model.model.register_forward_pre_hook(note_layout),
            model.get_input_embeddings().register_forward_hook(add_noise),
        ):
            return objective(model, batch, num_labels)

    return noisy


def _lengths(positions: Tensor) -> Tensor:
    """For each token, its document's length. A shared prompt counts with the answer that follows it."""
    backwards = positions.flip(0)
    return (backwards[run_starts(backwards != backwards.roll(1) - 1)] + 1).flip(0).float()
