"""The Gluon kernel of `gated.py`."""

from __future__ import annotations

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from liger_models.kernels.layers.activation import value_and_slope
from liger_models.kernels.matmul.overlapped_gluon import COLUMNS, ROWS, overlapped_matmul, wait_for_slices
from liger_models.kernels.runtime.language import prefetch_addresses

SLICE = gl.constexpr(8)  # rows that the epilogue takes at a time


@gluon.jit
def _activate(
    pending: gl.tuple,
    row: gl.tensor,
    place: gl.tensor,
    n_rows: gl.tensor,
    pointers: gl.tuple,
    SPAN: gl.constexpr,
    WIDTH: gl.constexpr,
    NAME: gl.constexpr,
) -> None:
    """It rounds where the kernel of `activation.py` does."""
    gate_ptr, up_ptr, y_ptr = pointers[0], pointers[1], pointers[2]
    layout: gl.constexpr = gl.BlockedLayout([1, 8], [2, 16], [4, 1], [1, 0])
    down = gl.arange(0, SLICE, gl.SliceLayout(1, layout))[:, None]
    inside = down * WIDTH + gl.arange(0, SPAN, gl.SliceLayout(0, layout))[None, :]
    sector = gl.arange(0, 128, gl.BlockedLayout([1], [32], [4], [0]))
    corner, height = row.to(gl.int64) * WIDTH + place * SPAN, gl.minimum(n_rows - row, ROWS)
    if len(pointers) > 3:
        next_gate = gl.load(gate_ptr + corner + inside, down < height)
        next_up = gl.load(up_ptr + corner + inside, down < height)
    slices = wait_for_slices(pending, SLICE)
    for i in range(ROWS // SLICE):
        at, mask = corner + i * (SLICE * WIDTH), down < height - i * SLICE
        if len(pointers) > 3:
            ahead = gl.minimum((i + 3) * SLICE + sector // 16, height - 1) * WIDTH + sector % 16 * 16
            prefetch_addresses(gate_ptr + corner + ahead)
            prefetch_addresses(up_ptr + corner + ahead)
            gate, up, more = next_gate, next_up, down < height - (i + 1) * SLICE
            next_gate = gl.load(gate_ptr + (at + SLICE * WIDTH) + inside, more, cache_modifier=".cg")
            next_up = gl.load(up_ptr + (at + SLICE * WIDTH) + inside, more, cache_modifier=".cg")
        else:
            gate = slices.index(i).slice(0, SPAN, 1).load(layout)
            up = slices.index(i).slice(SPAN, SPAN, 1).load(layout)
            gl.store(gate_ptr + at + inside, gate, mask)
            gl.store(up_ptr + at + inside, up, mask)
        value, slope = value_and_slope(gate.to(gl.float32), NAME)
        if len(pointers) > 3:
            dy = slices.index(i).load(layout).to(gl.float32)
            gl.store(pointers[3] + at + inside, (dy * (slope * up.to(gl.float32))).to(gl.bfloat16), mask)
            gl.store(pointers[4] + at + inside, (dy * value).to(gl.bfloat16), mask)
        gl.store(y_ptr + at + inside, value.to(gl.bfloat16) * up, mask)


@gluon.jit(do_not_specialize=["n_rows"])
def gated_matmul(
    a: tma.tensor_descriptor,
    b: tma.tensor_descriptor,
    c: tma.tensor_descriptor,
    thin_a: tma.tensor_descriptor,
    thin_b: tma.tensor_descriptor,
    thin_c: tma.tensor_descriptor,
    pointers: gl.tuple,
    n_rows: gl.tensor,
    WIDTH: gl.constexpr,
    STEPS: gl.constexpr,
    THIN_STEPS: gl.constexpr,
    NAME: gl.constexpr,
) -> None:
    """Forward has a `c`, and `pointers` to the gate, up and output. Backward also points to the two gradients."""
    if c is None:
        terms = ((a, b),) if thin_a is None else ((thin_a, thin_b), (a, b))
    else:
        terms = ((a, b, c),) if thin_a is None else ((thin_a, thin_b, thin_c), (a, b, c))  # type: ignore[assignment]
    SPAN: gl.constexpr = COLUMNS if c is None else COLUMNS // 2
    overlapped_matmul(terms, n_rows, WIDTH // SPAN, STEPS, THIN_STEPS, _activate, (pointers, SPAN, WIDTH, NAME))
