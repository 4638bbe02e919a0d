"""The Gluon kernel of `gated.py`. It needs Hopper, and has no interpreter.

Two warpgroups multiply one tile after another, and leave each in shared memory. A third applies the activation to it
while they are at the next. In plain Triton the tensor cores would wait for that.
"""

from __future__ import annotations

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from liger_models.kernels.layers.activation import value_and_slope
from liger_models.kernels.runtime.tiles import GATED_TILE

ROWS, COLUMNS = gl.constexpr(GATED_TILE.rows), gl.constexpr(GATED_TILE.columns)
STEP, STAGES = gl.constexpr(GATED_TILE.step), gl.constexpr(GATED_TILE.stages)
BAND = gl.constexpr(16)  # row tiles that run side by side, and so share the weights' tiles in the cache
SLICE = gl.constexpr(8)  # rows that the third warpgroup takes at a time
FILLED, EMPTIED = gl.constexpr(0), gl.constexpr(1)  # the barriers of the finished tile


@gluon.jit
def _corner(tile: gl.tensor, n_rows: gl.tensor, ACROSS: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """A tile's first row, and its place among the tiles of that row."""
    top, place = tile // (ACROSS * BAND) * BAND, tile % (ACROSS * BAND)
    height = gl.maximum(gl.minimum((n_rows + ROWS - 1) // ROWS - top, BAND), 1)
    return (top + place % height) * ROWS, place // height


@gluon.jit
def _fetch(
    term: gl.tuple,
    buffers: gl.tuple,
    stage: gl.tensor,
    row: gl.tensor,
    place: gl.tensor,
    at: gl.tensor,
    wanted: gl.tensor,
) -> None:
    """Starts to load one step. In forward, half of a tile's columns are the gate's, and half the up projection's."""
    left, right, loaded = buffers
    barrier = loaded.index(stage)
    mbarrier.expect(barrier, 2 * STEP * (ROWS + COLUMNS), pred=wanted)
    tma.async_copy_global_to_shared(term[0], [row, at], barrier, left.index(stage), pred=wanted)
    if len(term) == 2:
        tma.async_copy_global_to_shared(term[1], [at, place * COLUMNS], barrier, right.index(stage), pred=wanted)
    else:
        halves = right._reinterpret(gl.bfloat16, [2 * STAGES, COLUMNS // 2, STEP], term[1].layout)
        # A descriptor reads 0 outside its tensor, so each adapter passes over the other's columns.
        first, skipped = place * (COLUMNS // 2), term[0].shape[1] - term[2].shape[1]
        tma.async_copy_global_to_shared(term[1], [first, at], barrier, halves.index(2 * stage), pred=wanted)
        tma.async_copy_global_to_shared(
            term[2], [first, at - skipped], barrier, halves.index(2 * stage + 1), pred=wanted
        )


@gluon.jit
def _fetch_step(
    terms: gl.tuple,
    buffers: gl.tuple,
    stage: gl.tensor,
    row: gl.tensor,
    place: gl.tensor,
    step: gl.tensor,
    wanted: gl.tensor,
    THIN_STEPS: gl.constexpr,
) -> None:
    if THIN_STEPS > 0 and step < THIN_STEPS:
        _fetch(terms[0], buffers, stage, row, place, step * STEP, wanted)
    else:
        _fetch(terms[len(terms) - 1], buffers, stage, row, place, (step - THIN_STEPS) * STEP, wanted)


@gluon.jit
def _multiply(
    terms: gl.tuple,
    buffers: gl.tuple,
    finished: gl.shared_memory_descriptor,
    handover: gl.shared_memory_descriptor,
    n_rows: gl.tensor,
    ACROSS: gl.constexpr,
    STEPS: gl.constexpr,
    THIN_STEPS: gl.constexpr,
) -> None:
    layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [8, 1], [16, COLUMNS, 16])
    left, right, loaded = buffers
    count, programs = (n_rows + ROWS - 1) // ROWS * ACROSS, gl.num_programs(0)
    row, place = _corner(gl.program_id(0), n_rows, ACROSS)
    for first in range(STAGES - 1):
        _fetch_step(terms, buffers, first, row, place, first, first >= 0, THIN_STEPS)
    turn, parity = 0, 1
    for tile in range(gl.program_id(0), count, programs):
        next_row, next_place = _corner(tile + programs, n_rows, ACROSS)
        total = hopper.warpgroup_mma_init(gl.zeros((ROWS, COLUMNS), gl.float32, layout))
        for step in range(STEPS):
            stage = turn % STAGES
            mbarrier.wait(loaded.index(stage), turn // STAGES & 1)
            weights = right.index(stage) if len(terms[0]) == 2 else right.index(stage).permute((1, 0))
            total = hopper.warpgroup_mma(left.index(stage), weights, total, is_async=True)
            total = hopper.warpgroup_mma_init(hopper.warpgroup_mma_wait(1, deps=(total,)))
            gl.thread_barrier()  # both warpgroups have read the step before, whose stage is filled again
            ahead = step + (STAGES - 1)
            same = ahead < STEPS
            _fetch_step(
                terms,
                buffers,
                (turn + (STAGES - 1)) % STAGES,
                gl.where(same, row, next_row),
                gl.where(same, place, next_place),
                gl.where(same, ahead, ahead - STEPS),
                same | (tile + programs < count),
                THIN_STEPS,
            )
            turn += 1
        product = hopper.warpgroup_mma_wait(0, deps=(total,))
        mbarrier.wait(handover.index(EMPTIED), parity)
        finished.store(product.to(gl.bfloat16))
        gl.thread_barrier()
        mbarrier.arrive(handover.index(FILLED))
        row, place, parity = next_row, next_place, parity ^ 1


@gluon.jit
def _prefetch(pointers: gl.tensor) -> None:
    gl.inline_asm_elementwise("prefetch.global.L2 [$1]; // $0", "=r,l", [pointers.to(gl.int64)], gl.int32, False, 1)


@gluon.jit
def _activate(
    pointers: gl.tuple,
    finished: gl.shared_memory_descriptor,
    handover: gl.shared_memory_descriptor,
    n_rows: gl.tensor,
    ACROSS: gl.constexpr,
    WIDTH: gl.constexpr,
    NAME: gl.constexpr,
) -> None:
    """It rounds where the kernel of `activation.py` does."""
    gate_ptr, up_ptr, y_ptr = pointers[0], pointers[1], pointers[2]
    layout: gl.constexpr = gl.BlockedLayout([1, 8], [2, 16], [4, 1], [1, 0])
    SPAN: gl.constexpr = WIDTH // ACROSS
    down = gl.arange(0, SLICE, gl.SliceLayout(1, layout))[:, None]
    inside = down * WIDTH + gl.arange(0, SPAN, gl.SliceLayout(0, layout))[None, :]
    sector = gl.arange(0, 128, gl.BlockedLayout([1], [32], [4], [0]))
    slices = finished._reinterpret(gl.bfloat16, [ROWS // SLICE, SLICE, COLUMNS], finished.layout)
    parity = 0
    for tile in range(gl.program_id(0), (n_rows + ROWS - 1) // ROWS * ACROSS, gl.num_programs(0)):
        row, place = _corner(tile, n_rows, ACROSS)
        corner, height = row.to(gl.int64) * WIDTH + place * SPAN, gl.minimum(n_rows - row, ROWS)
        if len(pointers) > 3:
            next_gate = gl.load(gate_ptr + corner + inside, down < height)
            next_up = gl.load(up_ptr + corner + inside, down < height)
        mbarrier.wait(handover.index(FILLED), parity)
        for i in range(ROWS // SLICE):
            at, mask = corner + i * (SLICE * WIDTH), down < height - i * SLICE
            if len(pointers) > 3:
                ahead = gl.minimum((i + 3) * SLICE + sector // 16, height - 1) * WIDTH + sector % 16 * 16
                _prefetch(gate_ptr + corner + ahead)
                _prefetch(up_ptr + corner + ahead)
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
        gl.thread_barrier()
        mbarrier.arrive(handover.index(EMPTIED))
        parity ^= 1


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
    ACROSS: gl.constexpr = WIDTH // (COLUMNS if c is None else COLUMNS // 2)
    left = gl.allocate_shared_memory(gl.bfloat16, [STAGES, ROWS, STEP], a.layout)
    right = gl.allocate_shared_memory(
        gl.bfloat16, [STAGES, STEP, COLUMNS] if c is None else [STAGES, COLUMNS, STEP], b.layout
    )
    finished = gl.allocate_shared_memory(gl.bfloat16, [ROWS, COLUMNS], gl.SwizzledSharedLayout(8, 1, 8, [1, 0]))
    loaded = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    handover = gl.allocate_shared_memory(gl.int64, [2, 1], mbarrier.MBarrierLayout())
    for i in gl.static_range(STAGES):
        mbarrier.init(loaded.index(i), 1)
    mbarrier.init(handover.index(FILLED), 1)
    mbarrier.init(handover.index(EMPTIED), 1)
    gl.warp_specialize(
        [
            (_multiply, (terms, (left, right, loaded), finished, handover, n_rows, ACROSS, STEPS, THIN_STEPS)),
            (_activate, (pointers, finished, handover, n_rows, ACROSS, WIDTH, NAME)),
        ],
        [4],
        [152],
    )
