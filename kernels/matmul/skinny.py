"""A few rows times several matrices, with their LoRA adapters, in one launch: the projections of a decoding step.

They are bound by reading the weights, so four-bit ones are decoded inside the product. Each program multiplies its
rows by the adapter's A as well, which stays in the L2 cache. A narrow matrix has too few tiles to fill the GPU, so its
depth is split (split-K), and the last program to finish a tile adds the parts in a fixed order.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from liger_models.kernels.matmul.dequantize import levels_of, weight_tile
from liger_models.kernels.runtime import cdiv, launch, next_power_of_2, overlapping, tiles
from liger_models.kernels.runtime.language import cast, dot, jit, kernel, load, prefetch, store, tl, wait_for_inputs

_MOST_ROWS, _MOST_RANK = 256, 64
_MOST_SPLITS = 8
PREFETCH = tl.constexpr(1024)  # bytes of each weight row, fetched while the previous kernel runs


@jit
def _product(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    levels_ptr: tl.tensor,
    a_ptr: tl.tensor,
    b_ptr: tl.tensor,
    lora_scale: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    n_rows: tl.tensor,
    OUT: tl.constexpr,
    RANK: tl.constexpr,
    IN: tl.constexpr,
    RANKS: tl.constexpr,
    SPLITS: tl.constexpr,
    STEP: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> tl.tensor:
    """One tile's product over this program's part of the depth."""
    DEPTH: tl.constexpr = (IN + SPLITS * STEP - 1) // (SPLITS * STEP) * STEP
    dtype: tl.constexpr = x_ptr.dtype.element_ty
    ranks = tl.arange(0, RANKS)
    out = tl.zeros((rows.shape[0], columns.shape[0]), tl.float32)
    if OVERLAP and scales_ptr is None:
        prefetch(weight_ptr, tl.minimum(columns, OUT - 1), tl.program_id(1) * DEPTH, IN, PREFETCH)
    if a_ptr is not None:
        low = tl.zeros((rows.shape[0], RANKS), tl.float32)
        b = weight_tile(b_ptr, None, None, columns, columns < OUT, 0, RANK, RANKS)
        if OVERLAP:
            prefetch(a_ptr, tl.minimum(ranks, RANK - 1), tl.program_id(1) * DEPTH, IN, PREFETCH)
    wait_for_inputs(OVERLAP)
    for step in range(0, DEPTH, STEP):
        at = tl.program_id(1) * DEPTH + step
        x = weight_tile(x_ptr, None, None, rows, rows < n_rows, at, IN, STEP)
        weights = weight_tile(weight_ptr, scales_ptr, levels_ptr, columns, columns < OUT, at, IN, STEP)
        out = dot(x, weights.T if scales_ptr is None else cast(weights, dtype).T, out)
        if a_ptr is not None:
            low = dot(x, weight_tile(a_ptr, None, None, ranks, ranks < RANK, at, IN, STEP).T, low)
    if a_ptr is not None:
        out = dot(cast(low * lora_scale, dtype), b.T, out)
    return out


@jit
def _finish(
    out: tl.tensor,
    bias_ptr: tl.tensor,
    out_ptr: tl.tensor,
    parts_ptr: tl.tensor,
    arrivals_ptr: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    n_rows: tl.tensor,
    OUT: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    real, last = (rows < n_rows)[:, None] & (columns < OUT)[None, :], True
    if SPLITS > 1:
        inside = tl.arange(0, out.shape[0])[:, None] * out.shape[1] + tl.arange(0, out.shape[1])[None, :]
        parts_ptr += tl.program_id(0) * (SPLITS * out.numel) + inside
        tl.store(parts_ptr + tl.program_id(1) * out.numel, out, mask=real)
        tl.debug_barrier()  # every thread's store precedes the one thread's release
        last = tl.atomic_add(arrivals_ptr + tl.program_id(0), 1, sem="acq_rel") == SPLITS - 1
    if last:
        if SPLITS > 1:
            tl.store(arrivals_ptr + tl.program_id(0), 0)
            out = tl.zeros(out.shape, tl.float32)
            for split in tl.static_range(SPLITS):
                out += tl.load(parts_ptr + split * out.numel, mask=real, other=0.0, cache_modifier=".cg")
        if bias_ptr is not None:
            out += load(bias_ptr + columns, columns < OUT)[None, :]
        store(out_ptr + rows[:, None] * OUT + columns[None, :], out, real)


@kernel
def _skinny(
    x_ptr: tl.tensor,
    weights: tl.tensor,
    biases: tl.tensor,
    scales: tl.tensor,
    lora_as: tl.tensor,
    lora_bs: tl.tensor,
    lora_scales: tl.tensor,
    levels: tl.tensor,
    outs: tl.tensor,
    parts_ptr: tl.tensor,
    arrivals_ptr: tl.tensor,
    n_rows: tl.tensor,
    OUTS: tl.constexpr,
    RANKS: tl.constexpr,
    IN: tl.constexpr,
    PADDED_RANK: tl.constexpr,
    SPLITS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """The plural arguments are tuples. The matrices' tiles are numbered one after another."""
    row_tiles = tl.cdiv(n_rows, ROWS)
    tile, rows = tl.program_id(0) // row_tiles, tl.program_id(0) % row_tiles * ROWS + tl.arange(0, ROWS)
    for i in tl.static_range(len(OUTS)):
        if (tile >= 0) & (tile < tl.cdiv(OUTS[i], COLUMNS)):
            columns = tile.to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)
            out = _product(
                x_ptr,
                weights[i],
                scales[i],
                levels[i],
                lora_as[i],
                lora_bs[i],
                lora_scales[i],
                rows,
                columns,
                n_rows,
                OUTS[i],
                RANKS[i],
                IN,
                PADDED_RANK,
                SPLITS,
                STEP,
                OVERLAP,
            )
            _finish(out, biases[i], outs[i], parts_ptr, arrivals_ptr, rows, columns, n_rows, OUTS[i], SPLITS)
        tile -= tl.cdiv(OUTS[i], COLUMNS)


@functools.cache
def _arrivals(device: torch.device, stream: Any) -> Tensor:
    """A counter for each tile of a split product, which every launch leaves at 0."""
    return torch.zeros(4096, dtype=torch.int32, device=device)


def depth_splits(count: int, steps: int, programs: int) -> int:
    """For `count` tiles that are `steps` deep."""
    return max(1, min(_MOST_SPLITS, steps // 4, programs // count))


def suits_skinny(x: Tensor, maps: Sequence[Any]) -> bool:
    """Past one tile of rows, cuBLAS is faster on plain weights, unless these are several small ones."""
    if len(x) > _MOST_ROWS or any(p.lora_a is not None and len(p.lora_a) > _MOST_RANK for p in maps):
        return False
    if any(p.lora_a is not None or p.scales is not None for p in maps):
        return True
    small = len(maps) > 1 and sum(p.weight.numel() for p in maps) <= 2**23
    return tiles.platform(x.device).name == "hopper" and (len(x) <= 64 or small)


def skinny_matmul(x: Tensor, maps: Sequence[Any]) -> tuple[Tensor, ...]:
    """`x` [rows, in] through each `Projection` of `maps`. All tensors are contiguous, and there is no gradient."""
    (rows, depth), processors = x.shape, tiles.platform(x.device).processors
    weights, biases, scales, lora_as, lora_bs, lora_scales = zip(*maps, strict=True)
    sizes, ranks = tuple(map(len, weights)), tuple(0 if a is None else len(a) for a in lora_as)
    tile = tiles.skinny_tile(x, sum(sizes), four_bit=scales[0] is not None)
    outs = tuple(x.new_empty(rows, size) for size in sizes)
    count = cdiv(rows, tile.rows) * sum(cdiv(size, tile.columns) for size in sizes)
    splits = depth_splits(count, cdiv(depth, tile.step), processors * (4 if tile.rows == 16 else 1))
    launch(
        _skinny,
        (count, splits),
        x,
        x,
        weights,
        biases,
        scales,
        lora_as,
        lora_bs,
        tuple(map(float, lora_scales)),
        tuple(map(levels_of, scales)),
        outs,
        x.new_empty(count, splits, tile.rows, tile.columns, dtype=torch.float32) if splits > 1 else None,
        _arrivals(x.device, torch.cuda.current_stream(x.device) if x.is_cuda else None),
        rows,
        sizes,
        ranks,
        depth,
        max(16, next_power_of_2(max(ranks))),
        splits,
        tile.rows,
        tile.columns,
        tile.step,
        num_warps=tile.warps,
        num_stages=tile.stages,
        **overlapping(x),
    )
    return outs
