"""One vector times several matrices, in one launch: the projections of decoding a single sequence.

They are bound by reading the weights, and K's and V's are too small to fill the GPU alone.
"""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from liger_models.kernels.runtime import cdiv, launch, next_power_of_2, tiles
from liger_models.kernels.runtime.language import jit, kernel, load, store, tl


@jit
def _outputs(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    out_ptr: tl.tensor,
    tile: tl.tensor,
    OUT: tl.constexpr,
    IN: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    rows, steps = tile.to(tl.int64) * ROWS + tl.arange(0, ROWS), tl.arange(0, STEP)[None, :]
    total = tl.zeros((ROWS, STEP), tl.float32)
    for at in tl.range(0, IN, STEP, num_stages=STAGES):
        inside = at + steps < IN
        weights = load(weight_ptr + rows[:, None] * IN + at + steps, (rows[:, None] < OUT) & inside)
        total += weights * load(x_ptr + at + steps, inside)
    out = tl.sum(total, 1)
    if bias_ptr is not None:
        out += load(bias_ptr + rows, rows < OUT)
    store(out_ptr + rows, out, rows < OUT)


@kernel
def _matvec(
    x_ptr: tl.tensor,
    weights: tl.tensor,
    biases: tl.tensor,
    outs: tl.tensor,
    OUTS: tl.constexpr,
    IN: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """`weights`, `biases`, `outs` and OUTS are tuples. The matrices' tiles are numbered one after another."""
    tile = tl.program_id(0)
    for i in tl.static_range(len(OUTS)):
        if (tile >= 0) & (tile < tl.cdiv(OUTS[i], ROWS)):
            _outputs(x_ptr, weights[i], biases[i], outs[i], tile, OUTS[i], IN, ROWS, STEP, STAGES)
        tile -= tl.cdiv(OUTS[i], ROWS)


def matvec(x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor | None]) -> tuple[Tensor, ...]:
    """`x` [1, in] times each `weight` [out, in], plus its bias. All are contiguous, and there is no gradient."""
    tile, sizes = tiles.matmul_tile("matvec", x), tuple(weight.shape[0] for weight in weights)
    outs = tuple(x.new_empty(1, size) for size in sizes)
    launch(
        _matvec,
        (sum(cdiv(size, tile.rows) for size in sizes),),
        x,
        x,
        tuple(weights),
        tuple(biases),
        outs,
        sizes,
        x.shape[1],
        tile.rows,
        min(tile.step, next_power_of_2(x.shape[1])),
        tile.stages,
        num_warps=tile.warps,
    )
    return outs
