"""Drawing a token from each row of logits, with its log-probability, in one kernel and without sorting.

Gumbel-max sampling: the token with the largest logit plus Gumbel noise is a draw from the softmax. The noise is a hash
of the row's seed, its counter and the token, so a draw does not depend on the other rows. For top-p, a drawn token that
lies outside the nucleus becomes the lower bound of another pass with the same noise, which is seldom needed.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from liger_models.kernels.runtime import launch, next_power_of_2, tiles, upcast, use_triton
from liger_models.kernels.runtime.language import INTERPRETED, LOG2_E, LOWEST, jit, kernel, tl
from liger_models.kernels.runtime.noise import scramble, scramble_reference

_UNIT = tl.constexpr(2.0**-32)


def sample_reference(
    logits: Tensor,
    scores: Tensor,
    floors: Tensor | None,
    seeds: Tensor | None,
    counters: Tensor,
    temperature: float,
    top_p: float,
    min_p: float,
) -> tuple[Tensor, Tensor]:
    scaled = upcast(scores) / temperature
    if seeds is not None:
        if floors is not None:
            scaled = scaled.masked_fill(scores < floors[:, None], -torch.inf)
        weights = scaled.softmax(-1)
        dropped = weights < min_p * weights.amax(-1, keepdim=True)
        if top_p < 1:
            ordered = weights.sort(descending=True).values
            kept = (ordered.cumsum(-1) - ordered <= top_p).sum(-1, keepdim=True)
            dropped |= weights < ordered.gather(1, kept - 1)
        first = scramble_reference(seeds ^ scramble_reference(counters.long()))[:, None]
        second = scramble_reference((seeds[:, None] >> 32) + first)
        bits = scramble_reference(
            scramble_reference(torch.arange(scores.shape[1], device=seeds.device) ^ first) + second
        )
        uniform = ((bits.float() + 0.5) * 2**-32).clamp(max=1 - 2**-24)
        scaled = (scaled - (-torch.log1p(-uniform)).log()).masked_fill(dropped, -torch.inf)
    tokens = scaled.argmax(-1)
    return tokens, (upcast(logits) / temperature).log_softmax(-1).gather(1, tokens[:, None])[:, 0].float()


@jit
def _log2(x: tl.tensor) -> tl.tensor:
    """The hardware's approximation is within 2^-22, and several times faster."""
    if not INTERPRETED and tl.target_info.is_cuda():
        y = tl.inline_asm_elementwise("lg2.approx.ftz.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)
    else:
        y = tl.log2(x)
    return y


@jit
def _gumbel(tokens: tl.tensor, first: tl.tensor, second: tl.tensor) -> tl.tensor:
    """In base 2, and up to a constant. Unlikely tokens win only with a tiny `uniform`, which keeps its precision."""
    uniform = (scramble(scramble(tokens.to(tl.uint32) ^ first) + second).to(tl.float32) + 0.5) * _UNIT
    series = uniform * (1 + uniform * (0.5 + uniform * (1 / 3))) * LOG2_E
    return -_log2(tl.where(uniform < 0.01, series, -_log2(1 - tl.minimum(uniform, 0.99999994))))


@jit
def _read(row_ptr: tl.tensor, tokens: tl.tensor, VOCAB: tl.constexpr) -> tl.tensor:
    return tl.load(row_ptr + tokens, mask=tokens < VOCAB, other=float("-inf")).to(tl.float32)


@jit
def _softmax_terms(
    row_ptr: tl.tensor, floor: tl.tensor, scale: tl.tensor, VOCAB: tl.constexpr, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The largest value, and the sum of 2 ** ((value - that) * scale) over the values from `floor` up."""
    peaks, sums = tl.full((BLOCK,), LOWEST, tl.float32), tl.zeros((BLOCK,), tl.float32)
    for start in tl.range(0, VOCAB, BLOCK, num_stages=3):
        x = _read(row_ptr, start + tl.arange(0, BLOCK), VOCAB)
        x = tl.where(x >= floor, x, float("-inf"))
        ratio = tl.exp2(-tl.abs(x - peaks) * scale)
        peaks, sums = tl.maximum(peaks, x), tl.where(x > peaks, sums * ratio + 1, sums + ratio)
    peak = tl.max(peaks)
    return peak, tl.sum(sums * tl.exp2((peaks - peak) * scale))


@jit
def _draw(
    row_ptr: tl.tensor,
    floor: tl.tensor,
    above: tl.tensor,
    peak: tl.tensor,
    least: tl.tensor,
    scale: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Among the values from `floor` up and over `above` that are within `least` of the `peak`."""
    best, chosen = tl.full((BLOCK,), float("-inf"), tl.float32), tl.zeros((BLOCK,), tl.int32)
    for start in tl.range(0, VOCAB, BLOCK, num_stages=3):
        tokens = start + tl.arange(0, BLOCK)
        x = _read(row_ptr, tokens, VOCAB)
        if first is not None:
            allowed = (x >= floor) & (x > above) & ((x - peak) * scale >= least)
            x = tl.where(allowed, (x - peak) * scale + _gumbel(tokens, first, second), float("-inf"))
        best, chosen = tl.where(x > best, x, best), tl.where(x > best, tokens, chosen)
    return tl.min(tl.where(best == tl.max(best), chosen, VOCAB - 1))


@jit
def _mass_above(
    row_ptr: tl.tensor, value: tl.tensor, peak: tl.tensor, scale: tl.tensor, VOCAB: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    sums = tl.zeros((BLOCK,), tl.float32)
    for start in tl.range(0, VOCAB, BLOCK, num_stages=3):
        x = _read(row_ptr, start + tl.arange(0, BLOCK), VOCAB)
        sums += tl.where(x > value, tl.exp2((x - peak) * scale), 0.0)
    return tl.sum(sums)


@kernel
def _sample(
    logits_ptr: tl.tensor,
    scores_ptr: tl.tensor,
    floors_ptr: tl.tensor,
    seeds_ptr: tl.tensor,
    counters_ptr: tl.tensor,
    tokens_ptr: tl.tensor,
    logprobs_ptr: tl.tensor,
    scale: tl.tensor,
    top_p: tl.tensor,
    least: tl.tensor,
    VOCAB: tl.constexpr,
    FILTERED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    logits_ptr, scores_ptr = logits_ptr + row * VOCAB, scores_ptr + row * VOCAB
    lowest = tl.full((), float("-inf"), tl.float32)
    peak, total = _softmax_terms(logits_ptr, lowest, scale, VOCAB, BLOCK)
    top_logit, log_total = peak, tl.log2(total)
    if seeds_ptr is None:
        token = _draw(scores_ptr, lowest, lowest, peak, least, scale, None, None, VOCAB, BLOCK)
    else:
        seed, floor = tl.load(seeds_ptr + row), lowest
        first = scramble(seed.to(tl.uint32) ^ scramble(tl.load(counters_ptr + row)))
        second = scramble((seed >> 32).to(tl.uint32) + first)
        if floors_ptr is not None:
            floor = tl.load(floors_ptr + row).to(tl.float32)
        if FILTERED:
            peak, total = _softmax_terms(scores_ptr, floor, scale, VOCAB, BLOCK)
        token = _draw(scores_ptr, floor, lowest, peak, least, scale, first, second, VOCAB, BLOCK)
        if FILTERED and top_p < 1:
            value = tl.load(scores_ptr + token).to(tl.float32)
            while _mass_above(scores_ptr, value, peak, scale, VOCAB, BLOCK) > top_p * total:
                token = _draw(scores_ptr, floor, value, peak, least, scale, first, second, VOCAB, BLOCK)
                value = tl.load(scores_ptr + token).to(tl.float32)
    logit = tl.load(logits_ptr + token).to(tl.float32)
    tl.store(tokens_ptr + row, token)
    tl.store(logprobs_ptr + row, ((logit - top_logit) * scale - log_total) / LOG2_E)


@torch.no_grad()
def sample(
    logits: Tensor,
    scores: Tensor,
    seeds: Tensor | None,
    counters: Tensor,
    *,
    temperature: float = 1.0,
    top_k: int = 0,
    top_p: float = 1.0,
    min_p: float = 0.0,
) -> tuple[Tensor, Tensor]:
    """[rows] tokens, drawn from `scores` [rows, vocabulary], and their log-probs under `logits / temperature`.

    `scores` are the logits after any penalty or ban. `seeds` and `counters` are int64 [rows]; without seeds, the
    choice is greedy. Tokens that tie at the edge of top-k or top-p are all kept.
    """
    rows, vocab = scores.shape
    floors = scores.topk(top_k, sorted=False).values.amin(-1) if seeds is not None and 0 < top_k < vocab else None
    if not use_triton(logits):
        return sample_reference(logits, scores, floors, seeds, counters, temperature, top_p, min_p)
    tokens, logprobs = (logits.new_empty(rows, dtype=dtype) for dtype in (torch.int64, torch.float32))
    block = min(next_power_of_2(vocab), tiles.ROW_TILES["sample"].elements)
    launch(
        _sample,
        (rows,),
        logits,
        logits.contiguous(),
        scores.contiguous(),
        floors,
        seeds,
        counters,
        tokens,
        logprobs,
        math.log2(math.e) / temperature,
        float(top_p),
        math.log2(min_p) if min_p else -math.inf,
        vocab,
        top_p < 1 or min_p > 0,
        block,
        num_warps=tiles.warps("sample", block, logits.device),
    )
    return tokens, logprobs
