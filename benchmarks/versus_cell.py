"""One cell of the table beside Liger-Kernel, and the process that it runs in."""

import contextlib
import gc
import multiprocessing
import random
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

import torch
from torch import Tensor
from triton.runtime.autotuner import Autotuner
from triton.testing import do_bench

from benchmarks import versus_layers, versus_losses
from benchmarks.operations import milliseconds

ROWS = versus_layers.ROWS | versus_losses.ROWS
Cell = dict[str, Any]  # "error"; or "samples" and, if it was timed, "ms" and "mib"; or nothing, if it has no contender
PATIENCE = 150  # seconds for a cell, compilation included
SAMPLES = 4096
SUSTAINED = 0.5  # seconds


def training_step(function: Callable[..., Any], inputs: list[Tensor]) -> Callable[[], list[Tensor]]:
    """Forward and backward, which returns the outputs and then the gradients. A loss's own gradient is 1."""
    upstream: list[Tensor] = []

    def step() -> list[Tensor]:
        outputs = function(*inputs)
        outputs = [outputs] if isinstance(outputs, Tensor) else list(outputs)
        ends = [y for y in outputs if y.requires_grad]
        if not ends:
            return outputs
        if not upstream:
            torch.manual_seed(1)
            upstream.extend(y.new_empty(y.shape).normal_() if y.ndim else torch.ones_like(y) for y in ends)
        trained = [x for x in inputs if x.requires_grad]
        return [*outputs, *torch.autograd.grad(ends, trained, upstream, materialize_grads=True)]

    return step


def run(name: str, contender: str, tiny: bool, timed: bool) -> Cell:
    row, on_gpu = ROWS[name], torch.cuda.is_available()
    torch.manual_seed(0)
    torch.set_default_device("cuda" if on_gpu else "cpu")
    try:
        contest = row.build(*(row.tiny if tiny else row.sizes))
    finally:
        torch.set_default_device(None)
    function = contest.plain if contender == "compiled" else getattr(contest, contender)
    if function is None:
        return {}
    step = training_step(torch.compile(function) if contender == "compiled" else function, list(contest.inputs))
    # Only the first step is sure to see the inputs as they were made.
    cell: Cell = {"samples": [x.detach().flatten()[:: x.numel() // SAMPLES | 1].tolist() for x in step()]}
    if not timed:
        return cell
    if not on_gpu:
        start = time.perf_counter()
        step()
        return cell | {"ms": (time.perf_counter() - start) * 1e3, "mib": 0.0}

    torch.cuda.reset_peak_memory_stats()
    held, start = torch.cuda.memory_allocated(), time.perf_counter()
    step()
    torch.cuda.synchronize()
    cell["mib"] = (torch.cuda.max_memory_allocated() - held) / 2**20
    seconds = time.perf_counter() - start
    # Large matmuls slow down as the card reaches its power limit, so each contender gets long enough to reach it.
    return cell | {"ms": milliseconds(step, 11 if seconds < 0.005 else max(5, round(SUSTAINED / seconds)))}


def attempt(*job: Any) -> Cell:
    """`run`, which leaves the GPU's memory free. It adds "broken" if CUDA is of no more use in this process."""
    try:
        cell = run(*job)
    except Exception as error:
        full = any(words in str(error) for words in ("out of memory", "ALLOC_FAILED"))
        cell = {"error": "out of memory" if full else traceback.format_exc()[-2000:]}
    try:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
            if torch.cuda.memory_allocated() > 2**28:
                gc.collect()
            torch.cuda.empty_cache()
    except RuntimeError as error:
        return {"error": cell.get("error", str(error)), "broken": True}
    return cell


def least_time(call: Callable[[], Any], quantiles: Any) -> list[float]:
    """Liger tunes some kernels while other cells share the GPU. They can raise a median, but not the least time."""
    return [do_bench(call, warmup=5, rep=50, return_mode="min") if torch.cuda.is_available() else 0.0]


def serve(pipe: Connection) -> None:
    Autotuner.do_bench = staticmethod(least_time)
    # What is compiled for one row must not depend on the rows that came before it.
    torch._dynamo.config.automatic_dynamic_shapes = False
    torch._dynamo.config.recompile_limit = 256
    with contextlib.suppress(EOFError):
        while True:
            pipe.send(attempt(*pipe.recv()))


class Worker:
    """A process that keeps what it has compiled. One that crashes or hangs is replaced, and costs only its cell."""

    def __init__(self) -> None:
        self.start()

    def start(self) -> None:
        context = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=serve, args=(theirs,), daemon=True)
        self.process.start()
        theirs.close()

    def stop(self) -> None:
        self.process.kill()
        self.process.join()

    def ask(self, name: str, contender: str, tiny: bool, timed: bool) -> Cell:
        try:
            self.pipe.send((name, contender, tiny, timed))
            cell = self.pipe.recv() if self.pipe.poll(PATIENCE) else {"error": "timed out", "broken": True}
        except (EOFError, OSError):
            cell = {"error": "its process crashed", "broken": True}
        if cell.get("broken"):
            self.stop()
            self.start()
        return cell

    def warm(self, name: str, contender: str, tiny: bool) -> Cell:
        """Compiles a cell while other workers do. One that finds no room is compiled later, when it is alone."""
        for _ in range(6):
            cell = self.ask(name, contender, tiny, False)
            if cell.get("error") != "out of memory":
                return cell
            time.sleep(random.uniform(1, 3))
        return {"error": "out of memory"}
