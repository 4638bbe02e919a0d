"""The causal depthwise convolution before the delta rule, with SiLU."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from liger_models.kernels.delta.spans import LAGS, DeltaSpans
from liger_models.kernels.layers.column_sums import column_sums
from liger_models.kernels.runtime import cdiv, labels, launch, next_power_of_2, operator, tiles, upcast, use_triton
from liger_models.kernels.runtime.language import jit, kernel, load, sigmoid, store, tl

MOST_COLUMNS = 1024  # for one program
_LAGS = tl.constexpr(LAGS)


def causal_conv_reference(x: Tensor, weight: Tensor, history: Tensor) -> Tensor:
    taps, padded = upcast(weight).flip(1).T, F.pad(upcast(x), (0, 0, 0, 1))  # so that row -1 is zero
    total = padded[:-1] * taps[0]
    for rows, tap in zip(history.T, taps[1:], strict=False):
        total = total + padded.index_select(0, rows % len(padded)) * tap
    return F.silu(total).to(x.dtype)


@jit
def _place(CHANNELS: tl.constexpr, COLUMNS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """This program's tile of rows, and its columns."""
    TILES: tl.constexpr = (CHANNELS + COLUMNS - 1) // COLUMNS
    return tl.program_id(0) // TILES, tl.program_id(0) % TILES * COLUMNS + tl.arange(0, COLUMNS)[None, :]


@jit
def _rows(x_ptr: tl.tensor, rows: tl.tensor, mask: tl.tensor, columns: tl.tensor, CHANNELS: tl.constexpr) -> tl.tensor:
    return load(x_ptr + rows.to(tl.int64) * CHANNELS + columns, (columns < CHANNELS) & mask)


@jit
def _convolve(
    x_ptr: tl.tensor,
    taps_ptr: tl.tensor,
    history_ptr: tl.tensor,
    rows: tl.tensor,
    real: tl.tensor,
    columns: tl.tensor,
    CHANNELS: tl.constexpr,
) -> tl.tensor:
    """`taps` [LAGS + 1, channels] has the weight by lag."""
    total = _rows(x_ptr, rows, real, columns, CHANNELS) * load(taps_ptr + columns, columns < CHANNELS)
    for lag in tl.static_range(_LAGS):
        earlier = tl.load(history_ptr + rows * _LAGS + lag, mask=real, other=-1)
        tap = load(taps_ptr + (lag + 1) * CHANNELS + columns, columns < CHANNELS)
        total += _rows(x_ptr, earlier, earlier >= 0, columns, CHANNELS) * tap
    return total


@jit
def _silu_slope(x: tl.tensor) -> tl.tensor:
    gate = sigmoid(x)
    return gate * (1.0 + x * (1.0 - gate))


@kernel
def _forward(
    x_ptr: tl.tensor,
    taps_ptr: tl.tensor,
    history_ptr: tl.tensor,
    y_ptr: tl.tensor,
    n_rows: tl.tensor,
    CHANNELS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    tile, columns = _place(CHANNELS, COLUMNS)
    rows = tile * ROWS + tl.arange(0, ROWS)[:, None]
    total = _convolve(x_ptr, taps_ptr, history_ptr, rows, rows < n_rows, columns, CHANNELS)
    store(
        y_ptr + rows.to(tl.int64) * CHANNELS + columns, total * sigmoid(total), (rows < n_rows) & (columns < CHANNELS)
    )


@jit
def _earlier(
    x_ptr: tl.tensor,
    history_ptr: tl.tensor,
    held: tl.tensor,
    rows: tl.tensor,
    real: tl.tensor,
    columns: tl.tensor,
    LAG: tl.constexpr,
    JUMPS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The input LAG tokens back in each row's document, and whether that is `held`, the input LAG rows back."""
    row = tl.load(history_ptr + rows * _LAGS + (LAG - 1), mask=real, other=-1)
    adjacent = row == rows - LAG
    other = _rows(x_ptr, row, ~adjacent & (row >= 0), columns, CHANNELS) if JUMPS else 0.0
    return tl.where(adjacent, held, other), adjacent


@kernel
def _backward(
    dy_ptr: tl.tensor,
    x_ptr: tl.tensor,
    taps_ptr: tl.tensor,
    history_ptr: tl.tensor,
    dx_ptr: tl.tensor,
    partial_ptr: tl.tensor,
    n_rows: tl.tensor,
    JUMPS: tl.constexpr,
    CHANNELS: tl.constexpr,
    STRIPS: tl.constexpr,
    LENGTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Slides down strips of rows, with the last three inputs and their unfinished gradients in registers."""
    tile, columns = _place(CHANNELS, COLUMNS)
    first, inside = (tile * STRIPS + tl.arange(0, STRIPS)[:, None]) * LENGTH, columns < CHANNELS
    taps_ptr += columns
    w0, w1 = load(taps_ptr, inside), load(taps_ptr + CHANNELS, inside)
    w2, w3 = load(taps_ptr + 2 * CHANNELS, inside), load(taps_ptr + 3 * CHANNELS, inside)
    continued = (first > 0) & (first < n_rows)
    held1 = _rows(x_ptr, first - 1, continued, columns, CHANNELS)
    held2 = _rows(x_ptr, first - 2, continued, columns, CHANNELS)
    held3 = _rows(x_ptr, first - 3, continued, columns, CHANNELS)
    zeros = tl.zeros((STRIPS, COLUMNS), tl.float32)
    dx1, dx2, dx3, dw0, dw1, dw2, dw3 = zeros, zeros, zeros, zeros, zeros, zeros, zeros

    for step in tl.range(LENGTH + _LAGS, num_stages=STAGES):
        rows = first + step
        real = rows < n_rows
        x0, dy = _rows(x_ptr, rows, real, columns, CHANNELS), _rows(dy_ptr, rows, real, columns, CHANNELS)
        x1, adjacent1 = _earlier(x_ptr, history_ptr, held1, rows, real, columns, 1, JUMPS, CHANNELS)
        x2, adjacent2 = _earlier(x_ptr, history_ptr, held2, rows, real, columns, 2, JUMPS, CHANNELS)
        x3, adjacent3 = _earlier(x_ptr, history_ptr, held3, rows, real, columns, 3, JUMPS, CHANNELS)
        dtotal = dy * _silu_slope(x0 * w0 + x1 * w1 + x2 * w2 + x3 * w3)
        finished = rows - _LAGS
        mask = (finished >= first) & (finished < n_rows) & inside
        store(dx_ptr + finished.to(tl.int64) * CHANNELS + columns, tl.where(adjacent3, dx3 + dtotal * w3, dx3), mask)
        dx3, dx2 = tl.where(adjacent2, dx2 + dtotal * w2, dx2), tl.where(adjacent1, dx1 + dtotal * w1, dx1)
        dx1, held1, held2, held3 = dtotal * w0, x0, x1, x2
        if partial_ptr is not None:
            dtotal = tl.where(step < LENGTH, dtotal, 0.0)  # the last rows are the next strip's
            dw0, dw1, dw2, dw3 = dw0 + dtotal * x0, dw1 + dtotal * x1, dw2 + dtotal * x2, dw3 + dtotal * x3

    if partial_ptr is not None:
        partial_ptr += tile.to(tl.int64) * (4 * CHANNELS) + columns
        tl.store(partial_ptr, tl.sum(dw0, 0, keep_dims=True), mask=inside)
        tl.store(partial_ptr + CHANNELS, tl.sum(dw1, 0, keep_dims=True), mask=inside)
        tl.store(partial_ptr + 2 * CHANNELS, tl.sum(dw2, 0, keep_dims=True), mask=inside)
        tl.store(partial_ptr + 3 * CHANNELS, tl.sum(dw3, 0, keep_dims=True), mask=inside)


@kernel
def _add_jumps(
    dy_ptr: tl.tensor,
    x_ptr: tl.tensor,
    taps_ptr: tl.tensor,
    history_ptr: tl.tensor,
    jumps_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    dx_ptr: tl.tensor,
    n_rows: tl.tensor,
    CHANNELS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Adds to some rows' dx what comes back from the rows that skip to them, in a fixed order."""
    tile, columns = _place(CHANNELS, COLUMNS)
    end = tl.load(starts_ptr + tl.minimum((tile + 1) * ROWS, n_rows))
    total, previous = tl.zeros((1, COLUMNS), tl.float32), -1
    for at in range(tl.load(starts_ptr + tile * ROWS), end):
        jump = tl.load(jumps_ptr + at)
        source, target = tl.full((1, 1), 0, tl.int32) + jump // _LAGS, tl.load(history_ptr + jump)
        slope = _silu_slope(_convolve(x_ptr, taps_ptr, history_ptr, source, source >= 0, columns, CHANNELS))
        tap = load(taps_ptr + (jump % _LAGS + 1) * CHANNELS + columns, columns < CHANNELS)
        if target != previous:
            total = _rows(dx_ptr, target, source >= 0, columns, CHANNELS)
        total += _rows(dy_ptr, source, source >= 0, columns, CHANNELS) * slope * tap
        store(dx_ptr + target.to(tl.int64) * CHANNELS + columns, total, columns < CHANNELS)
        previous = target


@operator
def _causal_conv(x: Tensor, taps: Tensor, history: Tensor) -> Tensor:
    (n_rows, channels), y, elements = x.shape, torch.empty_like(x), tiles.ROW_TILES["causal_conv"].elements
    columns, warps = min(next_power_of_2(channels), MOST_COLUMNS), tiles.warps("causal_conv", elements, x.device)
    grid = (cdiv(n_rows, elements // columns) * cdiv(channels, columns),)
    launch(_forward, grid, x, x, taps, history, y, n_rows, channels, elements // columns, columns, num_warps=warps)
    return y


@operator
def _causal_conv_backward(
    dy: Tensor, x: Tensor, taps: Tensor, history: Tensor, jumps: Tensor | None, starts: Tensor | None, trained: bool
) -> tuple[Tensor, Tensor | None]:
    (n_rows, channels), tile = x.shape, tiles.ROW_TILES["causal_conv_backward"]
    columns = min(next_power_of_2(channels), MOST_COLUMNS)
    strips, length = tile.elements // columns, tile.turns
    if tiles.platform(x.device).name == "interpreter":  # whose time goes by the turn
        strips, length = strips * length // 4, 4
    row_tiles, warps = cdiv(n_rows, strips * length), tiles.warps("causal_conv_backward", tile.elements, x.device)
    dx, partial = torch.empty_like(x), x.new_empty(row_tiles, *taps.shape, dtype=torch.float32) if trained else None
    grid, inputs = (row_tiles * cdiv(channels, columns),), (dy, x, taps, history)
    shape = channels, strips, length, columns, tile.stages
    launch(_backward, grid, x, *inputs, dx, partial, n_rows, jumps is not None, *shape, num_warps=warps)
    if jumps is not None:
        launch(_add_jumps, grid, x, *inputs, jumps, starts, dx, n_rows, channels, strips * length, columns)
    return dx, None if partial is None else column_sums(partial, taps.dtype)


class _CausalConv(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, taps: Tensor, spans: DeltaSpans) -> Tensor:
        ctx.save_for_backward(x, taps, spans.history, spans.jumps, spans.jump_starts)
        return _causal_conv(x, taps, spans.history)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, taps, history, jumps, starts = ctx.saved_tensors
        return *_causal_conv_backward(dy.contiguous(), x, taps, history, jumps, starts, ctx.needs_input_grad[1]), None


def _apply(x: Tensor, weight: Tensor, spans: DeltaSpans) -> Tensor:
    if not use_triton(x):
        return causal_conv_reference(x, weight, spans.history)
    x, taps = x.contiguous(), F.pad(weight, (LAGS + 1 - weight.shape[1], 0)).flip(1).T.contiguous()
    y = _CausalConv.apply(x, taps, spans)
    if labels.recomputes("qkv"):
        labels.label([y], _causal_conv, x, taps, spans.history)
    return y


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
        return _apply(x, weight, spans), None
    rows = torch.cat([x, F.pad(initial_state.to(x.dtype), (0, 0, LAGS - lags, 0)).flatten(0, 1)])
    return _apply(rows, weight, spans)[: len(x)], rows[spans.last[:, LAGS - lags :]]
