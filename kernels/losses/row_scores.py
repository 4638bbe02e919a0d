"""One pass over rows of logits gives their log-probs, and can leave the gradient there, up to a factor for each row."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from liger_models.kernels.losses.cross_entropy import read_logits, softcap_backward
from liger_models.kernels.runtime import launch, next_power_of_2, tiles
from liger_models.kernels.runtime.language import LOG2_E, LOWEST, jit, kernel, load, store, tl

Options = tuple[int, float, float | None]  # the ignore index, the temperature and the soft cap
HEADROOM = tl.constexpr(30.0)  # how far a logit may exceed the one that its exponential is relative to


class Scores(NamedTuple):
    """The outputs to fill, each with an entry for a row."""

    logprobs: Tensor
    entropy: Tensor | None = None
    lse: Tensor | None = None
    factor: Tensor | None = None  # if given, the logits become the log-probs' gradient divided by it
    predicted: Tensor | None = None


@jit
def groups(BLOCK: tl.constexpr) -> tl.tensor:
    """A block's columns, in rows of the eight neighbours that one thread loads."""
    return tl.arange(0, BLOCK // 8)[:, None] * 8 + tl.arange(0, 8)[None, :]


@jit
def tile_origin(peak: tl.tensor, origin: tl.tensor, inv_temperature: float) -> tl.tensor:
    """What a tile's exponentials are relative to: its row's `origin`, unless its `peak` is too far above that."""
    return tl.where((peak - origin) * inv_temperature <= HEADROOM, origin, peak)


@jit
def _terms(z: tl.tensor, used: tl.tensor, origin: tl.tensor, scale: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """exp(d) for d = (z - origin) * scale, and each group's Σ d exp(d). Both are 0 in a group that is not `used`."""
    d = (z - tl.where(used, origin, float("inf"))[:, None]) * (scale * LOG2_E)
    terms = tl.exp2(d)
    return terms, tl.sum(terms * tl.maximum(d, LOWEST), 1) / LOG2_E


@jit
def _uncapped(grad: tl.tensor, z: tl.tensor, SOFTCAP: tl.constexpr) -> tl.tensor:
    return grad if SOFTCAP is None else softcap_backward(grad, tl.maximum(z, -SOFTCAP), SOFTCAP)


@jit
def store_scores(
    scores: tl.tuple,
    target_logit_ptr: tl.tensor,
    counted: tl.tensor,
    valid: tl.tensor,
    chosen: tl.tensor,
    origin: tl.tensor,
    total: tl.tensor,
    moment: tl.tensor,
    inv_temperature: float,
    SOFTCAP: tl.constexpr,
) -> None:
    """This program's row, from the target's logit `chosen` and the row's sums of `_terms`."""
    logprobs_ptr, entropy_ptr, lse_ptr, factor_ptr = scores[0], scores[1], scores[2], scores[3]
    row = tl.program_id(0)
    total, own = tl.where(counted, total, 1.0), (chosen - origin) * inv_temperature
    log_total = tl.log(total)
    tl.store(logprobs_ptr + row, tl.where(counted, own - log_total, 0.0))
    if entropy_ptr is not None:
        tl.store(entropy_ptr + row, log_total - moment / total)
    if lse_ptr is not None:
        tl.store(lse_ptr + row, origin * inv_temperature + log_total)
    if factor_ptr is not None:
        tl.store(factor_ptr + row, tl.where(counted, -inv_temperature / total, 0.0))
        tl.debug_barrier()  # the caller's store to the target's place comes first
        store(target_logit_ptr, _uncapped(tl.exp2(own * LOG2_E) - total, chosen, SOFTCAP), valid)


@kernel
def _score_row(
    logits_ptr: tl.tensor,
    target_ptr: tl.tensor,
    logprobs_ptr: tl.tensor,
    entropy_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    factor_ptr: tl.tensor,
    predicted_ptr: tl.tensor,
    inv_temperature: float,
    n_classes: int,
    stride: int,
    IGNORE: tl.constexpr,
    SOFTCAP: tl.constexpr,
    PADDED: tl.constexpr,
    STAGES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One row. With `factor_ptr`, its logits become what gives the log-prob's gradient when multiplied by that factor.

    The exponentials are relative to the target's logit, not to the largest, so one pass can both sum and store them.
    """
    row = tl.program_id(0).to(tl.int64)
    logits_ptr += row * stride
    target = tl.load(target_ptr + row)
    counted = target != IGNORE
    valid = counted & (target >= 0) & (target < n_classes)
    chosen = read_logits(logits_ptr + target, valid, SOFTCAP)
    origin = tl.maximum(chosen, LOWEST)
    tl.debug_barrier()  # every thread has read the target's logit before any overwrites it
    peaks, done = tl.full((BLOCK // 8,), LOWEST, tl.float32), tl.zeros((BLOCK // 8,), tl.int32)
    totals, moments, best = tl.zeros_like(peaks), tl.zeros_like(peaks), tl.zeros_like(done)
    for start in tl.range(0, n_classes, BLOCK, num_stages=STAGES):
        columns = start + groups(BLOCK)
        z = read_logits(logits_ptr + columns, counted & (columns < stride), SOFTCAP)
        if PADDED:  # arithmetic takes nearly as long as memory here
            z = tl.where(columns < n_classes, z, float("-inf"))
        highest = tl.max(z, 1)
        if predicted_ptr is not None:
            place = tl.min(tl.where(z == highest[:, None], tl.arange(0, 8)[None, :], 7), 1)
            best = tl.where(highest > peaks, start + place, best)
        peaks = tl.maximum(peaks, highest)
        safe = (peaks - origin) * inv_temperature <= HEADROOM  # a group stops for good at a logit that is too high
        terms, moment = _terms(z, safe, origin, inv_temperature)
        totals, moments, done = totals + tl.sum(terms, 1), moments + moment, tl.where(safe, start + BLOCK, done)
        if factor_ptr is not None:
            store(logits_ptr + columns, _uncapped(terms, z, SOFTCAP), safe[:, None] & (columns < stride))

    if predicted_ptr is not None:
        first = tl.min(tl.where(peaks == tl.max(peaks), best + 8 * tl.arange(0, BLOCK // 8), n_classes))
        tl.store(predicted_ptr + row, tl.where(first < n_classes, first, 0))
    if tl.min(done) < n_classes:  # The target is very unlikely. A second pass makes all relative to the largest logit.
        top = tl.max(peaks)
        shift = tl.maximum((origin - top) * inv_temperature, LOWEST)
        origin, shrink = top, tl.exp2(shift * LOG2_E)
        totals, moments = shrink * totals, shrink * moments + shrink * totals * shift
        tl.debug_barrier()
        for start in range(0, n_classes, BLOCK):
            columns, left = start + groups(BLOCK), done <= start
            z = read_logits(logits_ptr + columns, columns < stride, SOFTCAP)
            z = tl.where(columns < n_classes, z, float("-inf"))
            terms, moment = _terms(z, left, origin, inv_temperature)
            totals, moments = totals + tl.sum(terms, 1), moments + moment
            if factor_ptr is not None:
                stored = shrink * load(logits_ptr + columns, columns < stride)
                terms = tl.where(left[:, None], _uncapped(terms, z, SOFTCAP), stored)
                store(logits_ptr + columns, terms, columns < stride)

    scores, total, moment = (logprobs_ptr, entropy_ptr, lse_ptr, factor_ptr), tl.sum(totals), tl.sum(moments)
    store_scores(scores, logits_ptr + target, counted, valid, chosen, origin, total, moment, inv_temperature, SOFTCAP)


def block_and_warps(name: str, stride: int, device: torch.device) -> dict[str, int]:
    block = min(tiles.ROW_TILES[name].elements, next_power_of_2(max(stride, 8)))
    return dict(BLOCK=block, num_warps=tiles.warps(name, block, device))


def score_rows(logits: Tensor, classes: int, options: Options, target: Tensor, scores: Scores) -> None:
    (rows, stride), (ignore_index, temperature, softcap) = logits.shape, options
    arguments = target, *scores, 1 / temperature, classes, stride, ignore_index, softcap, stride > classes
    stages = tiles.ROW_TILES["logprobs"].stages
    launch(
        _score_row, (rows,), logits, logits, *arguments, stages, **block_and_warps("logprobs", stride, logits.device)
    )


def weighted(factor: Tensor, upstream: Tensor) -> Tensor:
    """Their product. An ignored row, whose factor is 0, gets no gradient even from an upstream of NaN."""
    return torch.where(factor == 0, 0.0, factor * upstream)
