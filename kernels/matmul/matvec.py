"""One vector times several matrices, in one launch: the projections of decoding a single sequence.

They are bound by reading the weights, and K's and V's are too small to fill the GPU alone.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from liger_models.kernels.matmul.dequantize import levels_of, vector_times_codes
from liger_models.kernels.runtime import cdiv, launch, next_power_of_2, overlapping, tiles
from liger_models.kernels.runtime.language import jit, kernel, load, prefetch, store, tl, wait_for_inputs


@jit
def _vector_times_rows(
    x_ptr: tl.tensor, weight_ptr: tl.tensor, rows: tl.tensor, real: tl.tensor, IN: tl.constexpr, STEP: tl.constexpr
) -> tl.tensor:
    steps, total = tl.arange(0, STEP)[None, :], tl.zeros((rows.shape[0], STEP), tl.float32)
    for at in tl.range(0, IN, STEP, num_stages=1):
        inside = at + steps < IN
        weights = load(weight_ptr + rows[:, None] * IN + at + steps, real[:, None] & inside)
        total += weights * load(x_ptr + at + steps, inside)
    return tl.sum(total, 1)


@kernel
def _matvec(
    x_ptr: tl.tensor,
    weights: tl.tensor,
    biases: tl.tensor,
    scales: tl.tensor,
    levels: tl.tensor,
    lows: tl.tensor,
    lora_bs: tl.tensor,
    lora_scales: tl.tensor,
    outs: tl.tensor,
    OUTS: tl.constexpr,
    RANKS: tl.constexpr,
    IN: tl.constexpr,
    PADDED_RANK: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """The plural arguments are tuples. The matrices' tiles are numbered one after another."""
    tile = tl.program_id(0)
    for i in tl.static_range(len(OUTS)):
        if (tile >= 0) & (tile < tl.cdiv(OUTS[i], ROWS)):
            rows = tile.to(tl.int64) * ROWS + tl.arange(0, ROWS)
            real = rows < OUTS[i]
            if OVERLAP and tl.program_id(0) < 1024:  # the others start after the previous kernel has ended
                prefetch(weights[i], tl.minimum(rows, OUTS[i] - 1), 0, IN if scales[i] is None else IN // 2, 1024)
            wait_for_inputs(OVERLAP)
            if scales[i] is None:
                out = _vector_times_rows(x_ptr, weights[i], rows, real, IN, STEP)
            else:
                out = vector_times_codes(x_ptr, weights[i], scales[i], levels[i], rows, real, IN, STEP)
            if lows[i] is not None:
                out += _vector_times_rows(lows[i], lora_bs[i], rows, real, RANKS[i], PADDED_RANK) * lora_scales[i]
            if biases[i] is not None:
                out += load(biases[i] + rows, real)
            store(outs[i] + rows, out, real)
        tile -= tl.cdiv(OUTS[i], ROWS)


def matvec(x: Tensor, maps: Sequence[Any]) -> tuple[Tensor, ...]:
    """`x` [1, in] through each `Projection` of `maps`. All tensors are contiguous, and there is no gradient."""
    weights, biases, scales, lora_as, lora_bs, lora_scales = zip(*maps, strict=True)
    adapters = [type(maps[0])(a) for a in lora_as if a is not None]
    products = iter(matvec(x, adapters) if adapters else ())
    sizes, ranks = tuple(map(len, weights)), tuple(0 if a is None else len(a) for a in lora_as)
    name = "matvec_4bit" if scales[0] is not None else "matvec" if sum(sizes) > 256 else "matvec_thin"
    tile, outs = tiles.matmul_tile(name, x), tuple(x.new_empty(1, size) for size in sizes)
    launch(
        _matvec,
        (sum(cdiv(size, tile.rows) for size in sizes),),
        x,
        x,
        weights,
        biases,
        scales,
        tuple(map(levels_of, scales)),
        tuple(None if a is None else next(products) for a in lora_as),
        lora_bs,
        tuple(map(float, lora_scales)),
        outs,
        sizes,
        ranks,
        x.shape[1],
        next_power_of_2(max(ranks)),
        tile.rows,
        min(tile.step, next_power_of_2(x.shape[1])),
        num_warps=tile.warps,
        **overlapping(x),
    )
    return outs
