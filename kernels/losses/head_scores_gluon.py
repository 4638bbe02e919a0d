"""The Gluon kernel of `head_scores.py`."""

from __future__ import annotations

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from liger_models.kernels.losses.row_scores import tile_origin
from liger_models.kernels.matmul.overlapped_gluon import COLUMNS, ROWS, overlapped_matmul, wait_for_slices
from liger_models.kernels.runtime.language import LOG2_E, LOWEST

SLICE = gl.constexpr(32)  # rows that the epilogue takes at a time


@gluon.jit
def _score(
    pending: gl.tuple,
    row: gl.tensor,
    place: gl.tensor,
    n_rows: gl.tensor,
    target_ptr: gl.tensor,
    origins_ptr: gl.tensor,
    inv_temperature: gl.tensor,
    terms_ptr: gl.tensor,
    found: gl.tuple,
    CLASSES: gl.constexpr,
    STRIDE: gl.constexpr,
) -> None:
    layout: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    down = gl.arange(0, SLICE, gl.SliceLayout(1, layout))
    across, first = gl.arange(0, COLUMNS, gl.SliceLayout(0, layout))[None, :], place * COLUMNS
    slices = wait_for_slices(pending, SLICE)
    for i in range(ROWS // SLICE):
        rows = (row + i * SLICE + down).to(gl.int64)
        real, at = rows < n_rows, rows * ((CLASSES + COLUMNS - 1) // COLUMNS) + place
        target, origin = gl.load(target_ptr + rows, real).to(gl.int32) - first, gl.load(origins_ptr + rows, real)
        z = slices.index(i).load(layout).to(gl.float32)
        if first > CLASSES - COLUMNS:
            z = gl.where(across < CLASSES - first, z, LOWEST)
        peak = gl.max(z, 1)
        gl.store(found.peaks + at, peak, real)
        if found.best is not None:
            best = gl.min(gl.where(z == peak[:, None], across, COLUMNS), 1)
            gl.store(found.best + at, first + best % COLUMNS, real)
        chosen = gl.sum(gl.where(across == target[:, None], z, 0.0), 1)
        gl.store(found.chosen + rows, chosen, real & (target >= 0) & (target < COLUMNS))
        d = (z - tile_origin(peak, origin, inv_temperature)[:, None]) * (inv_temperature * LOG2_E)
        terms = gl.exp2(d)
        gl.store(found.totals + at, gl.sum(terms, 1), real)
        if found.moments is not None:
            gl.store(found.moments + at, gl.sum(terms * d, 1) / LOG2_E, real)
        if terms_ptr is not None:
            mask = real[:, None] & (across < gl.multiple_of(STRIDE - first, 64))
            gl.store(terms_ptr + (rows[:, None] * STRIDE + first) + across, terms.to(gl.bfloat16), mask)


@gluon.jit(do_not_specialize=["n_rows", "target_ptr"])
def scored_matmul(
    x: tma.tensor_descriptor,
    weight: tma.tensor_descriptor,
    target_ptr: gl.tensor,
    origins_ptr: gl.tensor,
    inv_temperature: gl.tensor,
    terms_ptr: gl.tensor,
    found: gl.tuple,
    n_rows: gl.tensor,
    CLASSES: gl.constexpr,
    STRIDE: gl.constexpr,
    STEPS: gl.constexpr,
) -> None:
    """Fills the `TileScores` in `found`, and stores the logits' exponentials at any `terms_ptr`."""
    arguments = target_ptr, origins_ptr, inv_temperature, terms_ptr, found, CLASSES, STRIDE
    overlapped_matmul(((x, weight),), n_rows, (CLASSES + COLUMNS - 1) // COLUMNS, STEPS, 0, _score, arguments)
