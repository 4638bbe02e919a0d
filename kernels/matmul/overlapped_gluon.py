"""The main loop of a matmul with an overlapped epilogue, in Gluon. It needs Hopper, and has no interpreter.

Two warpgroups multiply one tile after another, and leave each in shared memory. A third runs the epilogue on it while
they are at the next. In plain Triton the tensor cores would wait for that.
"""

from __future__ import annotations

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from liger_models.kernels.runtime.language import banded_tile
from liger_models.kernels.runtime.tiles import GLUON_TILE

ROWS, COLUMNS = gl.constexpr(GLUON_TILE.rows), gl.constexpr(GLUON_TILE.columns)
STEP, STAGES = gl.constexpr(GLUON_TILE.step), gl.constexpr(GLUON_TILE.stages)
BAND = gl.constexpr(16)
FILLED, EMPTIED = gl.constexpr(0), gl.constexpr(1)  # the barriers of the finished tile


@gluon.jit
def _corner(tile: gl.tensor, n_rows: gl.tensor, ACROSS: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """A tile's first row, and its place among the tiles of that row."""
    row, place = banded_tile(tile, (n_rows + ROWS - 1) // ROWS, ACROSS, BAND)
    return row * ROWS, place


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
    """Starts to load one step. Of two right operands, each gives half of the tile's columns."""
    left, right, loaded = buffers
    barrier = loaded.index(stage)
    mbarrier.expect(barrier, 2 * STEP * (ROWS + COLUMNS), pred=wanted)
    tma.async_copy_global_to_shared(term[0], [row, at], barrier, left.index(stage), pred=wanted)
    if len(term) == 2:
        corner = [place * COLUMNS, at] if right.shape[2] == STEP else [at, place * COLUMNS]
        tma.async_copy_global_to_shared(term[1], corner, barrier, right.index(stage), pred=wanted)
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
            weights = right.index(stage).permute((1, 0)) if right.shape[2] == STEP else right.index(stage)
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
def _finish(
    EPILOGUE: gl.constexpr,
    arguments: gl.tuple,
    finished: gl.shared_memory_descriptor,
    handover: gl.shared_memory_descriptor,
    n_rows: gl.tensor,
    ACROSS: gl.constexpr,
) -> None:
    parity = 0
    for tile in range(gl.program_id(0), (n_rows + ROWS - 1) // ROWS * ACROSS, gl.num_programs(0)):
        row, place = _corner(tile, n_rows, ACROSS)
        EPILOGUE((finished, handover, parity), row, place, n_rows, *arguments)
        gl.thread_barrier()
        mbarrier.arrive(handover.index(EMPTIED))
        parity ^= 1


@gluon.jit
def wait_for_slices(pending: gl.tuple, SLICE: gl.constexpr) -> gl.shared_memory_descriptor:
    """An epilogue's tile, once it is there, cut into slices of that many rows."""
    finished, handover, parity = pending
    mbarrier.wait(handover.index(FILLED), parity)
    return finished._reinterpret(gl.bfloat16, [ROWS // SLICE, SLICE, COLUMNS], finished.layout)


@gluon.jit
def overlapped_matmul(
    terms: gl.tuple,
    n_rows: gl.tensor,
    ACROSS: gl.constexpr,
    STEPS: gl.constexpr,
    THIN_STEPS: gl.constexpr,
    EPILOGUE: gl.constexpr,
    arguments: gl.tuple,
) -> None:
    """Sums the `terms`, and calls `EPILOGUE(pending, row, place, n_rows, *arguments)` on each tile, in four warps."""
    a, b = terms[0][0], terms[0][1]
    left = gl.allocate_shared_memory(gl.bfloat16, [STAGES, ROWS, STEP], a.layout)
    right = gl.allocate_shared_memory(
        gl.bfloat16, [STAGES, COLUMNS, STEP] if b.block_shape[1] == STEP else [STAGES, STEP, COLUMNS], b.layout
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
            (_finish, (EPILOGUE, arguments, finished, handover, n_rows, ACROSS)),
        ],
        [4],
        [152],
    )
