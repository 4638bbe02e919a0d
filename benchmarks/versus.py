"""The table of single operations beside Liger-Kernel and compiled PyTorch.

Compiling takes most of the time, so all cells first run once, side by side. Then each is timed with the GPU to itself.
"""

import fcntl
import math
import os
import queue
import random
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import torch

from benchmarks.cell import gpu_lock
from benchmarks.versus_cell import ROWS, Cell, Worker

PEERS = {"liger": "Liger", "compiled": "compiled"}
MOST_WORKERS = 16  # each takes over half a GiB of the GPU


def log(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def difference(ours: Cell, theirs: Cell) -> float:
    """The largest relative difference between two cells' outputs or gradients. NaN if they do not match up."""
    if [len(x) for x in ours["samples"]] != [len(x) for x in theirs["samples"]]:
        return math.nan
    pairs = [torch.tensor(pair, dtype=torch.float64) for pair in zip(ours["samples"], theirs["samples"], strict=True)]
    return torch.stack([(a - b).norm() / a.norm().clamp(min=1e-30) for a, b in pairs]).max().item()


def cell_text(cell: Cell) -> str:
    if "ms" in cell:
        return f"{cell['ms']:.{3 if cell['ms'] < 10 else 1}f} / {cell['mib']:.0f}"
    return cell["error"] if cell.get("error") in ("out of memory", "timed out") else "failed" if cell else ""


def line(*texts: str) -> None:
    print(f"| {' | '.join(texts)} |", flush=True)


def warm_up(jobs: list[tuple[str, str]], workers: list[Worker], tiny: bool) -> list[tuple[Worker, Cell]]:
    """For each job, the worker that has compiled it, and its cell."""
    idle: queue.SimpleQueue[Worker] = queue.SimpleQueue()
    for worker in workers:
        idle.put(worker)

    def warm(job: tuple[str, str]) -> tuple[Worker, Cell]:
        worker, start = idle.get(), time.perf_counter()
        try:
            cell = worker.warm(*job, tiny)
        finally:
            idle.put(worker)
        log(f"{job[0]}, {job[1]}: {cell.get('error', 'ready')} ({time.perf_counter() - start:.0f} s)")
        return worker, cell

    with ThreadPoolExecutor(len(workers)) as pool:
        return list(pool.map(warm, jobs))


def print_table(names: list[str], warmed: dict[tuple[str, str], tuple[Worker, Cell]], tiny: bool) -> bool:
    """Times each cell, and returns whether none failed. A peer that does not fit in memory is a result.

    A cell that failed in company is tried again alone, unless it took its process down.
    """
    ratios: dict[str, list[float]] = {peer: [] for peer in PEERS}
    passed = True
    line("Operation", "Sizes", "ours", *PEERS.values(), *(f"× {peer}" for peer in PEERS.values()), "Difference")
    line(*["---"] * 8)
    for name in names:
        cells = {}
        for contender in ("ours", *PEERS):
            worker, cell = warmed[name, contender]
            if not cell.get("broken") and "error" in (cell := worker.ask(name, contender, tiny, True)):
                log(f"{name}, {contender}: {cell['error']}")
            passed &= "error" not in cell or (contender != "ours" and cell["error"] == "out of memory")
            cells[contender] = cell
        ours = cells["ours"]
        speedups = {peer: cells[peer]["ms"] / ours["ms"] for peer in PEERS if "ms" in ours and "ms" in cells[peer]}
        for peer, ratio in speedups.items():
            ratios[peer].append(ratio)
        line(
            name,
            " × ".join(map(str, ROWS[name].tiny if tiny else ROWS[name].sizes)),
            *map(cell_text, cells.values()),
            *(f"{speedups[peer]:.2f}" if peer in speedups else "" for peer in PEERS),
            ", ".join(f"{difference(ours, cells[peer]):.0e}" if peer in speedups else "–" for peer in PEERS),
        )
    means = [f"**{statistics.geometric_mean(r):.2f}** of {len(r)}" if r else "" for r in ratios.values()]
    line("Geometric mean", "", "", "", "", *means, "")
    return passed


def report(names: list[str], tiny: bool = False) -> bool:
    """Prints the table, and returns whether every cell ran."""
    on_gpu = torch.cuda.device_count() > 0
    os.environ |= {"OMP_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "1"}  # the workers fill the cores
    if not on_gpu:
        os.environ |= {"TRITON_INTERPRET": "1", "LIGER_MODELS_BACKEND": "triton"}
    # Liger's cells take longest to compile. The rest are mixed, so that the largest do not all need memory at once.
    rest = [(name, contender) for name in names for contender in ("ours", "compiled")]
    jobs = [(name, "liger") for name in names] + random.Random(0).sample(rest, len(rest))
    workers = [Worker() for _ in range(min(len(jobs), len(os.sched_getaffinity(0)), MOST_WORKERS))]
    lock = gpu_lock()
    try:
        fcntl.flock(lock, fcntl.LOCK_EX)
        warmed = dict(zip(jobs, warm_up(jobs, workers, tiny), strict=True))
        where = torch.cuda.get_device_name() if on_gpu else "Triton's interpreter, so the figures mean nothing"
        print(f"Forward + backward, ms / peak MiB beyond the inputs. Ratios are their time over ours. On {where}.\n")
        return print_table(names, warmed, tiny)
    finally:
        for worker in workers:
            worker.stop()
        os.close(lock)
