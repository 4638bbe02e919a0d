"""`score_rows` of the head's logits. Where Gluon runs, the matmul's epilogue scores each tile, and saves a pass.

Exponentials are relative to the target's logit, which is cheap to compute beforehand. A tile with a much larger logit
takes that as its origin instead, and merging the row's tiles brings them all to one.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from liger_models.kernels.losses.head import logits_into, padded
from liger_models.kernels.losses.row_scores import Options, Scores, score_rows, store_scores, tile_origin
from liger_models.kernels.matmul.overlapped import (
    COLUMNS,
    ROWS,
    STEP,
    can_multiply,
    descriptor,
    has_gluon,
    launch_overlapped,
)
from liger_models.kernels.runtime import cdiv, has_no_data, launch, next_power_of_2
from liger_models.kernels.runtime.language import LOG2_E, LOWEST, kernel, load, rounded, store, tl

MIN_VOCABULARY = 2**14  # with fewer, the pass takes less time than two more launches
BLOCK = tl.constexpr(1024)


class TileScores(NamedTuple):
    """What the epilogue finds. All but `chosen` are [rows, tiles]."""

    chosen: Tensor  # the target's logit
    peaks: Tensor
    totals: Tensor
    moments: Tensor | None
    best: Tensor | None  # the class of the peak


@kernel
def _target_logits(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    target_ptr: tl.tensor,
    origins_ptr: tl.tensor,
    x_stride: int,
    weight_stride: int,
    IGNORE: tl.constexpr,
    CLASSES: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """An ignored row gets an origin so high that its exponentials are 0."""
    row = tl.program_id(0).to(tl.int64)
    target = tl.load(target_ptr + row).to(tl.int64)
    valid = (target != IGNORE) & (target >= 0) & (target < CLASSES)
    total = tl.zeros((BLOCK,), tl.float32)
    for start in tl.static_range(0, WIDTH, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        mask = valid & (columns < WIDTH)
        total += load(x_ptr + row * x_stride + columns, mask) * load(
            weight_ptr + target * weight_stride + columns, mask
        )
    tl.store(origins_ptr + row, tl.where(valid, rounded(tl.sum(total), tl.bfloat16), -LOWEST))


@kernel
def _merge_tiles(
    terms_ptr: tl.tensor,
    target_ptr: tl.tensor,
    origins_ptr: tl.tensor,
    found: tl.tuple,
    scores: tl.tuple,
    inv_temperature: float,
    IGNORE: tl.constexpr,
    CLASSES: tl.constexpr,
    STRIDE: tl.constexpr,
    COLUMNS: tl.constexpr,
    TILES: tl.constexpr,
) -> None:
    """One row, from its `TileScores` to its `Scores`."""
    ACROSS: tl.constexpr = (CLASSES + COLUMNS - 1) // COLUMNS
    row, places = tl.program_id(0).to(tl.int64), tl.arange(0, TILES)
    target, own_origin = tl.load(target_ptr + row), tl.load(origins_ptr + row)
    counted = target != IGNORE
    valid = counted & (target >= 0) & (target < CLASSES)
    at, there = row * ACROSS + places, places < ACROSS
    peaks = tl.where(there, load(found.peaks + at, there), LOWEST)
    origins = tile_origin(peaks, own_origin, inv_temperature)
    origin = tl.max(origins)
    shifts = (origins - origin) * inv_temperature
    shrinks = tl.exp2(shifts * LOG2_E)
    totals, moment = shrinks * load(found.totals + at, there), 0.0
    if found.moments is not None:
        moment = tl.sum(shrinks * load(found.moments + at, there) + totals * shifts)
    if found.best is not None:
        place = tl.minimum(tl.min(tl.where(peaks == tl.max(peaks), places, ACROSS)), ACROSS - 1)
        tl.store(scores.predicted + row, tl.where(counted, tl.load(found.best + row * ACROSS + place), 0))
    terms_ptr += row * STRIDE
    if scores.factor is not None and origin > own_origin:
        for start in range(0, STRIDE, BLOCK):
            columns = start + tl.arange(0, BLOCK)
            peak = load(found.peaks + row * ACROSS + columns // COLUMNS, columns < STRIDE)
            shrink = tl.exp2((tile_origin(peak, own_origin, inv_temperature) - origin) * inv_temperature * LOG2_E)
            store(terms_ptr + columns, shrink * load(terms_ptr + columns, columns < STRIDE), columns < STRIDE)
    chosen, total = tl.load(found.chosen + row), tl.sum(totals)
    store_scores(scores, terms_ptr + target, counted, valid, chosen, origin, total, moment, inv_temperature, None)


def _score_tiles(
    x: Tensor, weight: Tensor, target: Tensor, origins: Tensor, scale: float, terms: Tensor | None, found: TileScores
) -> None:
    from liger_models.kernels.losses.head_scores_gluon import scored_matmul

    operands, classes = (descriptor(x, ROWS, STEP), descriptor(weight, COLUMNS, STEP)), len(weight)
    sizes = len(x), classes, padded(classes), cdiv(x.shape[1], STEP)
    launch_overlapped(scored_matmul, x, classes, *operands, target, origins, scale, terms, found, *sizes)


def score_head(
    storage: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, options: Options, target: Tensor, scores: Scores
) -> Tensor:
    """Fills `scores`, and returns the [rows, classes] in the flat `storage` that any `scores.factor` multiplies."""
    (rows, width), classes, (ignore_index, temperature, softcap) = x.shape, len(weight), options
    plain = bias is None and softcap is None and classes >= MIN_VOCABULARY
    if not plain or has_no_data(x) or not has_gluon(x.device) or not can_multiply([(x, weight)]):
        buffer, logits = logits_into(storage, x, weight, bias)
        score_rows(buffer, classes, options, target, scores)
        return logits
    stride, across, scale = padded(classes), cdiv(classes, COLUMNS), 1 / temperature
    origins, chosen = (x.new_empty(rows, dtype=torch.float32) for _ in range(2))
    peaks, totals = (origins.new_empty(rows, across) for _ in range(2))
    moments = None if scores.entropy is None else torch.empty_like(peaks)
    best = None if scores.predicted is None else torch.empty_like(peaks, dtype=torch.int32)
    found, terms = TileScores(chosen, peaks, totals, moments, best), storage[: rows * stride].view(rows, stride)
    strides, constants = (x.stride(0), weight.stride(0)), (ignore_index, classes)
    launch(_target_logits, (rows,), x, x, weight, target, origins, *strides, *constants, width)
    _score_tiles(x, weight, target, origins, scale, None if scores.factor is None else terms, found)
    sizes = stride, COLUMNS, next_power_of_2(across)
    launch(_merge_tiles, (rows,), x, terms, target, origins, found, scores, scale, *constants, *sizes)
    return terms[:, :classes]
