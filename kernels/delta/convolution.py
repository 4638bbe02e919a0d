"""The causal depthwise convolution before the delta rule, with SiLU."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from liger_models.kernels.delta.spans import LAGS, DeltaSpans
from liger_models.kernels.runtime import upcast


def causal_conv_reference(x: Tensor, weight: Tensor, history: Tensor) -> Tensor:
    taps, padded = upcast(weight).flip(1).T, F.pad(upcast(x), (0, 0, 0, 1))  # so that row -1 is zero
    total = padded[:-1] * taps[0]
    for rows, tap in zip(history.T, taps[1:], strict=False):
        total = total + padded.index_select(0, rows % len(padded)) * tap
    return F.silu(total).to(x.dtype)


def taps_of(x: Tensor, weight: Tensor) -> Tensor:
    """`weight` as [channels, width]."""
    taps = weight.squeeze(1) if weight.ndim == 3 else weight
    if x.ndim != 2 or taps.ndim != 2 or len(taps) != x.shape[1] or not 1 <= taps.shape[1] <= LAGS + 1:
        raise ValueError(
            f"x must be [tokens, channels], and weight [channels, width] with a width of at most {LAGS + 1}, "
            f"not {tuple(x.shape)} and {tuple(weight.shape)}"
        )
    return taps


def causal_conv(
    x: Tensor, weight: Tensor, spans: DeltaSpans, *, initial_state: Tensor | None = None
) -> tuple[Tensor, Tensor | None]:
    """SiLU of the convolution of `x` [tokens, channels] within each document, and the final states if any are given.

    `weight` is [channels, width], or a depthwise `nn.Conv1d`'s. A state [sequences, width - 1, channels] has each
    sequence's last inputs, in order.
    """
    weight = taps_of(x, weight)
    lags = weight.shape[1] - 1
    spans.check(x, initial_state, (lags, x.shape[1]))
    if initial_state is None or spans.last is None:
        return causal_conv_reference(x, weight, spans.history), None
    rows = torch.cat([x, F.pad(initial_state.to(x.dtype), (0, 0, LAGS - lags, 0)).flatten(0, 1)])
    return causal_conv_reference(rows, weight, spans.history)[: len(x)], rows[spans.last[:, LAGS - lags :]]
