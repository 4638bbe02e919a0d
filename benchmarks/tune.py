"""Measures candidates for the tables in `kernels/runtime/tiles.py`: `python -m benchmarks.tune [NAME...]`.

For each entry it prints the fastest candidates, with the milliseconds that each takes on the entry's operations.
"""

import contextlib
import itertools
import math
import multiprocessing
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from triton.runtime.errors import OutOfResources

from benchmarks.operations import ATTENTION, ROW_WISE, AttentionShape, Operation, milliseconds, random
from liger_models.kernels.experts import grouped_matmul
from liger_models.kernels.losses.cross_entropy import launch_rows
from liger_models.kernels.matmul.matvec import matvec
from liger_models.kernels.matmul.projection import Projection
from liger_models.kernels.runtime import tiles
from liger_models.kernels.runtime.tiles import MatmulTile, RowTile

Call = Callable[[], Any]


class Entry(NamedTuple):
    key: Any
    candidates: list[Any]
    calls: list[Callable[[], Call]]  # each allocates its inputs, and returns the call to time


def one_pass(build: Callable[[], Operation], backward: bool) -> Call:
    return build().backward() if backward else build().forward()


def fused_loss(classes: int) -> Call:
    logits, rows = random(4096, classes).detach(), torch.ones(4096, device="cuda")
    outputs: dict[str, Any] = {"loss": rows.clone(), "grad": torch.empty_like(logits)}
    return partial(launch_rows, logits, rows.long(), rows.clone(), -100, None, upstream=rows, **outputs)


def one_row(outputs: int, inputs: int) -> Call:
    x, weights = random(1, inputs).detach(), [random(outputs, inputs).detach() for _ in range(8)]  # more than L2 holds
    return lambda: [matvec(x, [Projection(weight)]) for weight in weights]


def grouped(product: str, rows: int, experts: int, inputs: int, outputs: int) -> Call:
    ends = torch.randint(experts, (rows,), device="cuda").bincount().cumsum(0).int()
    x, y, weight = (random(*shape).detach() for shape in [(rows, inputs), (rows, outputs), (experts, outputs, inputs)])
    if product == "weight":
        return partial(grouped_matmul.grouped_outer, y, x, ends)
    return partial(grouped_matmul.grouped_matmul, *((x, weight.mT) if product == "output" else (y, weight)), ends)


def entries() -> Iterator[Entry]:
    def row_wise(*words: str, backward: bool = False) -> list[Callable[[], Call]]:
        return [partial(one_pass, build, backward) for name, build in ROW_WISE.items() if name.startswith(words)]

    simple = [RowTile(n, each) for n in (1024, 2048, 4096, 8192) for each in (8, 16, 32)]
    widths = [(1024, 16), (2048, 16), (4096, 16), (4096, 32), (8192, 16)]
    looping = [
        RowTile(n, each, waves, stages, 512) for n, each in widths for waves in (2, 4, 8) for stages in (1, 2, 3)
    ]
    long = [RowTile(n, each) for n in (4096, 8192, 16384, 32768) for each in (16, 32, 64) if n // each <= 1024]
    yield Entry("norm", simple, row_wise("rms", "add", "layer"))
    yield Entry("norm_backward", looping, row_wise("rms", "add", "layer", backward=True))
    yield Entry("head_norm_backward", looping, row_wise("rms_norm 2097152", backward=True))
    yield Entry("rope", simple, row_wise("rope", "qk"))
    turning = [RowTile(n, each, turns=m) for n in (1024, 2048) for each in (16, 32) for m in (4, 8)]
    yield Entry("rope_backward", turning, row_wise("qk", backward=True))
    yield Entry("activation", simple, row_wise("swiglu", "geglu", "gelu"))
    yield Entry("adamw", simple, row_wise("AdamW"))
    yield Entry("cross_entropy", long, [*row_wise("cross"), partial(fused_loss, 151936)])
    vectors = [MatmulTile(rows, step, warps, 1) for rows in (2, 4, 8) for step in (512, 1024, 2048) for warps in (4, 8)]
    yield Entry(("matvec", 0), vectors, [partial(one_row, 4096, 4096), partial(one_row, 4096, 12288)])

    for name, size in itertools.product(["attention", "attention_dq", "attention_dkv"], [64, 128, 256]):
        shapes = [(64, 32, 4), (64, 64, 4), (128, 32, 8), (128, 64, 8)]
        shapes += [(64, 128, 4), (128, 128, 8)] if size < 256 else []
        shapes += [(128, 32, 4), (128, 64, 4)] if size == 64 else []
        candidates = [
            MatmulTile(*shape, stages, registers=registers)
            for shape in shapes
            for stages in (2, 3)
            for registers in ([False, True] if size < 256 else [False])
        ]
        operations = [shape.operation for shape in ATTENTION if shape.size == size][:2]
        yield Entry((name, size), candidates, [partial(one_pass, build, name != "attention") for build in operations])

    # A row of 512 leaves room for few tiles. Those of 32 rows run on the older matrix instructions.
    widest = [(64, 32, 8, 2), (64, 64, 8, 1), (64, 32, 8, 1), (64, 16, 8, 2), (32, 32, 8, 2), (32, 32, 8, 3)]
    widest += [(32, 64, 8, 1), (32, 64, 8, 2)]
    for name in ("attention", "attention_dq", "attention_dkv"):
        call = partial(one_pass, AttentionShape(16, 2, 512).operation, name != "attention")
        yield Entry((name, 512), [MatmulTile(*tile) for tile in widest], [call])

    products = [MatmulTile(128, 64, 8, 3, 256), MatmulTile(128, 64, 8, 4, 256), MatmulTile(128, 64, 4, 3, 128), None]
    sizes = [(131072, 128, 2048, 1536), (131072, 128, 768, 2048), (32768, 32, 2880, 5760)]
    for name, kinds in (("grouped", ["output", "input"]), ("grouped_weight", ["weight"])):  # None is torch's grouped_mm
        yield Entry((name, 0), products, [partial(grouped, kind, *size) for size in sizes for kind in kinds])


@contextlib.contextmanager
def trying(key: Any, candidate: Any) -> Iterator[None]:
    table: dict[Any, Any] = tiles.ROW_TILES if isinstance(key, str) else tiles.HOPPER_TILES
    kept, routed = table[key], tiles.TORCH_GROUPED_MM
    table[key], tiles.TORCH_GROUPED_MM = candidate or kept, set() if candidate else {key[0]}
    try:
        yield
    finally:
        table[key], tiles.TORCH_GROUPED_MM = kept, routed


def time_candidates(key: Any, candidates: list[Any], build: Callable[[], Call]) -> list[float]:
    call, times = build(), []
    for candidate in candidates:
        with trying(key, candidate):
            try:
                times.append(milliseconds(call, 3))
            except OutOfResources:
                times.append(math.inf)
    return times


def fill_cache(key: Any, candidates: list[Any], build: Callable[[], Call]) -> None:
    with contextlib.suppress(torch.OutOfMemoryError):  # what is missed here is compiled when it is timed
        time_candidates(key, candidates, build)
    torch.cuda.empty_cache()


def main(*names: str) -> None:
    chosen = [entry for entry in entries() if not names or any(name in str(entry.key) for name in names)]
    jobs = [
        (key, some[i : i + 6], build) for key, some, calls in chosen for build in calls for i in range(0, len(some), 6)
    ]
    with multiprocessing.get_context("spawn").Pool() as pool:  # compiling takes most of the time
        pool.starmap(fill_cache, jobs[::-1], chunksize=1)
    for key, candidates, calls in chosen:
        times = zip(*(time_candidates(key, candidates, build) for build in calls), strict=True)
        print(key)
        for ms, candidate in sorted(zip(times, candidates, strict=True), key=lambda pair: math.prod(pair[0]))[:8]:
            print("   ", candidate and tuple(candidate), *(f"{value:.3f}" for value in ms), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
