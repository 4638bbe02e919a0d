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
from pathlib import Path
from typing import Any

import torch

from benchmarks.workloads import MEMORY_CAP, MODES, WORKLOADS, random_batch

KERNEL_KINDS = {
    "attention": ("sdpa", "flash", "fmha", "flex", "attn", "attention", "triton_tem_", "_grads"),
    "optimizer": ("adam", "multi_tensor"),
    "matmul": ("nvjet", "gemm", "cutlass", "cublas", "proj", "moe_bwd_d", "rows_times"),
}


def gpu_lock() -> int:
    """A file that whoever is timing something locks."""
    return os.open(Path(tempfile.gettempdir(), "liger_models-benchmark.lock"), os.O_CREAT | os.O_RDWR)


def measure(step: Any) -> dict[str, Any]:
    """Median step time after warm-up, peak memory, and GPU time by kind of kernel."""

    def timed() -> float:
        batch = step.collate(random_batch(step.work))
        batch = {name: value.cuda() if isinstance(value, torch.Tensor) else value for name, value in batch.items()}
        torch.cuda.synchronize()
        start = time.perf_counter()
        loss = step(batch)
        torch.cuda.synchronize()
        seconds = time.perf_counter() - start
        if not loss.isfinite():  # a GPU multiplies NaNs faster than numbers, since that takes less power
            raise FloatingPointError(f"the loss is {loss}")
        return seconds

    long = step.work.tokens > 2**14  # such a step takes seconds
    first = timed()
    for _ in range(1 if long else 2):
        timed()
    torch.cuda.reset_peak_memory_stats()
    seconds = statistics.median(timed() for _ in range(3 if long else 5))
    result = {
        "tokens_per_s": round(step.work.tokens / seconds),
        "step_ms": round(seconds * 1e3),
        "peak_gib": round((torch.cuda.max_memory_allocated() + step.uncounted_bytes) / 2**30, 1),
        "first_step_s": round(first, 1),
        "gpu": torch.cuda.get_device_name(),
    }
    if os.environ.get("BENCHMARK_PROFILE"):
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            timed()
        kernels = {event.key: event.self_device_time_total / 1e3 for event in profile.key_averages()}
        kinds = dict.fromkeys([*KERNEL_KINDS, "other"], 0.0)
        for name, ms in kernels.items():
            kinds[
                next((kind for kind, words in KERNEL_KINDS.items() if any(w in name.lower() for w in words)), "other")
            ] += ms
        result["kernel_ms"] = {kind: round(ms) for kind, ms in kinds.items()}
        result["slowest"] = [
            [name[:100], round(kernels[name], 2)] for name in sorted(kernels, key=lambda n: -kernels[n])[:30]
        ]
    return result | step.notes


def main(workload: str, contender: str) -> dict[str, Any]:
    # The imports happen while another process still has the GPU.
    if contender in MODES:
        from benchmarks.ours import OurStep
    else:
        import liger_kernel.transformers.monkey_patch  # noqa: F401
        import transformers.modeling_utils  # noqa: F401

        from benchmarks.peers import PeerStep

    fcntl.flock(gpu_lock(), fcntl.LOCK_EX)
    torch.cuda.set_per_process_memory_fraction(min(1.0, MEMORY_CAP / torch.cuda.mem_get_info()[1]))
    torch.manual_seed(0)
    try:
        return measure((OurStep if contender in MODES else PeerStep)(WORKLOADS[workload], contender))
    except torch.OutOfMemoryError:
        return {"error": "out of memory"}


if __name__ == "__main__":
    print(json.dumps(main(*sys.argv[1:])), flush=True)
    os._exit(0)  # tearing a model down takes seconds
