"""GroupNorm. A program owns a tile of one group's channels × positions.

A group that fits one tile takes one launch. A larger one takes two, so that even a single image fills the GPU:
the first leaves each tile's sums in `sums`, and the second finds its whole group's there.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from liger_models.kernels.layers.column_sums import column_sums
from liger_models.kernels.runtime import cdiv, launch, next_power_of_2, operator, tiles, upcast, use_triton
from liger_models.kernels.runtime.language import jit, kernel, load, store, tl


def group_norm_reference(
    x: Tensor, num_groups: int, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Tensor:
    groups = upcast(x).reshape(x.shape[0], num_groups, math.prod(x.shape[1:]) // num_groups)
    centered = groups - groups.mean(-1, keepdim=True)
    y = (centered * (centered.pow(2).mean(-1, keepdim=True) + eps).rsqrt()).reshape(x.shape)
    by_channel = (-1, *[1] * (x.ndim - 2))
    y = y if weight is None else y * weight.view(by_channel)
    return (y if bias is None else y + bias.view(by_channel)).to(x.dtype)


@jit
def _locate(
    length: tl.tensor,
    WRITE: tl.constexpr,
    GROUPS: tl.constexpr,
    CHANNELS: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """This program's tile, its group and the group's first channel; the tile's corner, rows, offsets and mask."""
    # The first of two launches runs backwards, so that the second starts with what is still in the cache.
    tile = tl.program_id(0) if WRITE else tl.num_programs(0) - 1 - tl.program_id(0)
    across, down = tl.cdiv(length, BLOCK), tl.cdiv(CHANNELS, ROWS)
    group = tile // across // down
    top, left = tile // across % down * ROWS, tile % across * BLOCK
    rows, columns = top + tl.arange(0, ROWS)[:, None], left + tl.arange(0, BLOCK)[None, :]
    at, mask = (group.to(tl.int64) * CHANNELS + rows) * length + columns, (rows < CHANNELS) & (columns < length)
    return tile, group.to(tl.int64), group % GROUPS * CHANNELS, top, left, rows, at, mask


@kernel
def _forward(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    y_ptr: tl.tensor,
    stats_ptr: tl.tensor,
    eps: tl.tensor,
    sums_ptr: tl.tensor,
    n_vectors: tl.tensor,
    MEASURE: tl.constexpr,
    WRITE: tl.constexpr,
    VECTOR: tl.constexpr,
    GROUPS: tl.constexpr,
    CHANNELS: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """`sums` holds Σx and Σx² in float64, where the variance can be taken from them without cancelling."""
    length = n_vectors * VECTOR
    tile, group, channel, top, left, rows, at, mask = _locate(length, WRITE, GROUPS, CHANNELS, ROWS, BLOCK)

    x = load(x_ptr + at, mask)
    gain = 1.0 if weight_ptr is None else load(weight_ptr + channel + rows, rows < CHANNELS)
    bias = 0.0 if bias_ptr is None else load(bias_ptr + channel + rows, rows < CHANNELS)
    if MEASURE:
        count = tl.minimum(CHANNELS - top, ROWS) * tl.minimum(length - left, BLOCK)
        mean = tl.sum(tl.sum(x, 1)) / count
        centered = tl.where(mask, x - mean, 0.0)
        variance = tl.sum(tl.sum(centered * centered, 1)) / count
    else:
        size = length.to(tl.float64) * CHANNELS
        exact = tl.load(sums_ptr + 2 * group) / size
        mean, variance = exact.to(tl.float32), tl.load(sums_ptr + 2 * group + 1) / size - exact * exact
        variance = tl.maximum(variance.to(tl.float32), 0.0)

    if WRITE:
        rstd = tl.rsqrt(variance + eps)
        store(y_ptr + at, (x - mean) * (rstd * gain) + bias, mask)
        tl.store(stats_ptr + 2 * group, mean, mask=top + left == 0)
        tl.store(stats_ptr + 2 * group + 1, rstd, mask=top + left == 0)
    else:
        exact = mean.to(tl.float64)
        tl.store(sums_ptr + 2 * tile, exact * count)
        tl.store(sums_ptr + 2 * tile + 1, (exact * exact + variance) * count)


@kernel
def _backward(
    x_ptr: tl.tensor,
    dy_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    stats_ptr: tl.tensor,
    dx_ptr: tl.tensor,
    partial_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    n_vectors: tl.tensor,
    MEASURE: tl.constexpr,
    WRITE: tl.constexpr,
    VECTOR: tl.constexpr,
    GROUPS: tl.constexpr,
    CHANNELS: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """`partial` is [batch × tiles across, 2, channels]: partial sums of the weight's and the bias's gradients."""
    length = n_vectors * VECTOR
    tile, group, channel, _, left, rows, at, mask = _locate(length, WRITE, GROUPS, CHANNELS, ROWS, BLOCK)

    x, dy = load(x_ptr + at, mask), load(dy_ptr + at, mask)
    mean, rstd = tl.load(stats_ptr + 2 * group), tl.load(stats_ptr + 2 * group + 1)
    gain = 1.0 if weight_ptr is None else load(weight_ptr + channel + rows, rows < CHANNELS)
    normed = (x - mean) * rstd
    if MEASURE:
        dweight, dbias = tl.sum(dy * normed, 1, keep_dims=True), tl.sum(dy, 1, keep_dims=True)
        inner, shift = tl.sum(dweight * gain), tl.sum(dbias * gain)
        if partial_ptr is not None:
            partial_row = group // GROUPS * tl.cdiv(length, BLOCK) + left // BLOCK
            partial_ptr += partial_row * (2 * GROUPS * CHANNELS) + channel + rows
            tl.store(partial_ptr, dweight, mask=rows < CHANNELS)
            tl.store(partial_ptr + GROUPS * CHANNELS, dbias, mask=rows < CHANNELS)
    else:
        inner, shift = tl.load(sums_ptr + 2 * group).to(tl.float32), tl.load(sums_ptr + 2 * group + 1).to(tl.float32)

    if WRITE:
        scale = rstd / (length.to(tl.float32) * CHANNELS)
        store(dx_ptr + at, dy * (gain * rstd) - (normed * (inner * scale) + shift * scale), mask)
    elif sums_ptr is not None:
        tl.store(sums_ptr + 2 * tile, inner)
        tl.store(sums_ptr + 2 * tile + 1, shift)


def _tile(x: Tensor, groups: int) -> tuple[int, int, int]:
    """The positions in a channel, and the channels and positions in a tile."""
    length = math.prod(x.shape[2:])
    rows, block = next_power_of_2(x.shape[1] // groups), next_power_of_2(length)
    if rows * block > tiles.register_limit(length):
        elements = tiles.ROW_TILES["group_norm"].elements
        block = min(block, elements)
        rows = min(rows, elements // block)
    return length, rows, block


def _launch(function: Any, groups: int, write: bool, x: Tensor, *args: Any) -> None:
    (length, rows, block), channels = _tile(x, groups), x.shape[1] // groups
    count, each = x.shape[0] * groups, cdiv(channels, rows) * cdiv(length, block)
    vector, warps = 8 if length % 8 == 0 else 1, tiles.warps("group_norm", rows * block, x.device)

    def run(sums: Tensor | None, measure: bool, write: bool) -> None:
        sizes = (vector, groups, channels, rows, block)
        launch(function, (count * each,), x, x, *args, sums, length // vector, measure, write, *sizes, num_warps=warps)

    if each <= 1 or not write:
        run(None, True, write)
    else:
        sums = x.new_empty(count, each, 2, dtype=torch.float64)
        run(sums, True, False)
        run(sums.sum(1), False, True)


@operator
def _group_norm(
    x: Tensor, groups: int, weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor]:
    y, stats = torch.empty_like(x), x.new_empty(x.shape[0], groups, 2, dtype=torch.float32)
    _launch(_forward, groups, True, x, weight, bias, y, stats, eps)
    return y, stats


@operator
def _group_norm_backward(
    dy: Tensor, x: Tensor, weight: Tensor | None, stats: Tensor, x_needed: bool, trained: bool
) -> tuple[Tensor | None, Tensor | None]:
    groups = stats.shape[1]
    length, _, block = _tile(x, groups)
    dx = torch.empty_like(x) if x_needed else None
    partial = stats.new_empty(x.shape[0] * cdiv(length, block), 2, x.shape[1]) if trained else None
    _launch(_backward, groups, x_needed, x, dy.contiguous(), weight, stats, dx, partial)
    return dx, None if partial is None else column_sums(partial, torch.float32)


class _GroupNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, groups: int, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
        y, stats = _group_norm(x, groups, weight, bias, eps)
        ctx.save_for_backward(x, weight, stats)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, stats = ctx.saved_tensors
        x_needed, _, weight_needed, bias_needed, _ = ctx.needs_input_grad
        dx, sums = _group_norm_backward(dy, x, weight, stats, x_needed, weight_needed or bias_needed)
        dweight = sums[0] if sums is not None and weight_needed else None
        return dx, None, dweight, sums[1] if sums is not None and bias_needed else None, None


def group_norm(
    x: Tensor, num_groups: int, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Tensor:
    """As `torch.nn.functional.group_norm`, in `x`'s dtype. `x`: [batch, channels, ...]. The others: [channels]."""
    if not x.is_floating_point():
        raise TypeError(f"x must be floating point, not {x.dtype}")
    if x.ndim < 2 or num_groups < 1 or x.shape[1] % num_groups:
        raise ValueError(f"x must be [batch, channels, ...] with {num_groups} equal groups, not {tuple(x.shape)}")
    for name, vector in (("weight", weight), ("bias", bias)):
        if vector is not None and vector.shape != x.shape[1:2]:
            raise ValueError(f"{name} has shape {tuple(vector.shape)}, but x has {x.shape[1]} channels")
    if use_triton(x):
        weight, bias = (None if vector is None else vector.contiguous() for vector in (weight, bias))
        return _GroupNorm.apply(x.contiguous(), num_groups, weight, bias, float(eps))
    return group_norm_reference(x, num_groups, weight, bias, eps)
