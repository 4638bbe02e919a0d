"""Times one contender on one workload: `python -m benchmarks.cell WORKLOAD CONTENDER`. Prints a line of JSON.

Each runs in its own process, because Liger patches transformers for good.
"""

import fcntl
import json
import os
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from torch.autograd import DeviceType

from benchmarks.workloads import MEMORY_CAP, MODES, WORKLOADS, random_batch

KERNEL_KINDS = {
    "attention": ("sdpa", "flash", "fmha", "flex", "attn", "attention", "triton_tem_", "_grads", "cudnn"),
    "optimizer": ("adam", "multi_tensor"),
    "matmul": (
        "nvjet",
        "gemm",
        "cutlass",
        "cublas",
        "proj",
        "moe_bwd_d",
        "rows_times",
        "_sum_products",
        "gated_matmul",
        "scored_matmul",
        "_codes_times",
    ),
}


def gpu_lock() -> int:
    """A file that whoever is timing something locks."""
    return os.open(Path(tempfile.gettempdir(), "liger_models-benchmark.lock"), os.O_CREAT | os.O_RDWR)


def wait_for_memory() -> None:
    """A process that ends lets go of the lock before its memory, and our plan depends on what is free."""
    for _ in range(300):  # on a card that is shared, it never comes
        free, total = torch.cuda.mem_get_info()
        if free > 0.9 * total:
            return
        time.sleep(0.1)


def kind_of(kernel: str) -> str:
    found = (kind for kind, words in KERNEL_KINDS.items() if any(word in kernel.lower() for word in words))
    return "attention" if kernel == "forward" else next(found, "other")


def timed(step: Any, count: int = 1) -> float:
    """The seconds for `count` steps, with no wait between them."""
    batch = step.collate(random_batch(step.work))
    batch = {name: value.cuda() if isinstance(value, torch.Tensor) else value for name, value in batch.items()}
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(count):
        loss = step(batch)
    torch.cuda.synchronize()
    seconds = time.perf_counter() - start
    if not loss.isfinite():  # a GPU multiplies NaNs faster than numbers, since that takes less power
        raise FloatingPointError(f"the loss is {loss}")
    return seconds


def measure(step: Any) -> dict[str, Any]:
    """The median step time after warm-up, and the peak memory."""
    tokens = step.work.tokens
    warm, counted = (3, 5) if tokens <= 2**14 else (1, 2) if tokens <= 2**15 else (1, 1)  # the last takes minutes
    for _ in range(warm):
        timed(step)
    torch.cuda.reset_peak_memory_stats()
    seconds = statistics.median(timed(step) for _ in range(counted))
    return {
        "tokens_per_s": round(tokens / seconds),
        "step_ms": round(seconds * 1e3),
        "peak_gib": round((torch.cuda.max_memory_allocated() + step.uncounted_bytes) / 2**30, 1),
        "gpu": torch.cuda.get_device_name(),
    } | step.notes


def profile(step: Any, count: int = 1) -> dict[str, Any]:
    """The share of `count` steps for which the GPU is busy, and its time by kernel. Launches stay slower afterwards."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        seconds = timed(step, count)
    return kernel_times(profiler, seconds)


def kernel_times(profiler: Any, seconds: float) -> dict[str, Any]:
    on_gpu = [event for event in profiler.events() if event.device_type == DeviceType.CUDA]
    kernels, kinds, busy, end = defaultdict[str, float](float), defaultdict[str, float](float), 0.0, 0.0
    for start, stop, name in sorted((event.time_range.start, event.time_range.end, event.name) for event in on_gpu):
        if "Pageable" not in name:  # the batch's upload, which is not timed
            kernels[name[:100]] += (stop - start) / 1e3
            kinds[kind_of(name)] += (stop - start) / 1e3
            busy, end = busy + max(0.0, stop - max(start, end)), max(end, stop)
    return {
        "busy": round(busy / 1e6 / seconds, 3),
        "kernel_ms": {kind: round(ms) for kind, ms in kinds.items()},
        "slowest": [[name, round(kernels[name], 2)] for name in sorted(kernels, key=lambda n: -kernels[n])[:30]],
    }


def profiles(step: Any) -> dict[str, Any]:
    """In `train`, which waits for the GPU only to log, the host can start a step while the last is still running."""
    return profile(step) | {"busy_in_a_row": profile(step, 5)["busy"]}


def main(workload: str, contender: str) -> dict[str, Any]:
    Step: Any  # the imports happen while another process still has the GPU
    if contender in MODES:
        from benchmarks.ours import OurStep as Step
    elif contender == "unsloth":
        from benchmarks.unsloth_step import UnslothStep as Step
    else:
        import liger_kernel.transformers.monkey_patch  # noqa: F401
        import transformers.modeling_utils  # noqa: F401

        from benchmarks.peers import PeerStep as Step

    fcntl.flock(gpu_lock(), fcntl.LOCK_EX)
    wait_for_memory()
    torch.cuda.set_per_process_memory_fraction(min(1.0, MEMORY_CAP / torch.cuda.mem_get_info()[1]))
    torch.manual_seed(0)
    try:
        step = Step(WORKLOADS[workload], contender)
        return measure(step) | (profiles(step) if os.environ.get("BENCHMARK_PROFILE") else {})
    except torch.OutOfMemoryError:
        return {"error": "out of memory"}


if __name__ == "__main__":
    print(json.dumps(main(*sys.argv[1:])), flush=True)
    os._exit(0)  # tearing a model down takes seconds
