"""How busy `train` keeps the GPU on default batches of 8 unpacked chats: `python -m benchmarks.busy WORKLOAD JOB`.

The weights are random, and the lengths log-normal. It prints a line of JSON.
"""

import argparse
import fcntl
import json
import os
import random
import sys
import tempfile
import time
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from filelock import FileLock

import liger_models
from benchmarks.cell import gpu_lock, kernel_times
from benchmarks.loop import WORDS, write_model_files
from benchmarks.workloads import WORKLOADS
from liger_models.training.step import TrainStep

JOBS: dict[str, dict[str, Any]] = {
    "sft": {},
    "dpo": {"task": "dpo"},
    "qlora": {"load_in_4bit": True, "gradient_checkpointing": True},
}
ROWS = 400  # three epochs of them are 150 steps
WARM, TIMED, PROFILED = 60, 30, 20  # steps. The first record most of the graphs.


def rows(task: str) -> list[dict[str, Any]]:
    draw = random.Random(0)

    def say(role: str, median: int) -> list[dict[str, str]]:
        count = min(int(draw.lognormvariate(0, 0.6) * median) + 1, 2 * median)
        return [{"role": role, "content": " ".join(draw.choices(WORDS, k=count))}]

    if task == "dpo":
        pairs = ((say("user", 500), say("assistant", 250), say("assistant", 250)) for _ in range(ROWS))
        return [dict(zip(("prompt", "chosen", "rejected"), pair, strict=True)) for pair in pairs]
    return [{"messages": say("user", 200) + say("assistant", 300)} for _ in range(ROWS)]


class Watcher:
    """Stands in for `TrainStep.__call__`. It prints the result, and ends the process before the run saves anything."""

    def __init__(self, result: dict[str, Any]) -> None:
        self.result, self.real, self.count, self.since = result, TrainStep.__call__, 0, 0.0
        self.profiler = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA])

    def lap(self) -> float:
        torch.cuda.synchronize()
        before, self.since = self.since, time.perf_counter()
        return self.since - before

    def __call__(self, step: TrainStep, *args: Any) -> Any:
        if self.count == 1:  # the kernels are compiled
            fcntl.flock(gpu_lock(), fcntl.LOCK_EX)
            self.lap()
        elif self.count == WARM:
            self.result["first_steps_ms"] = round(1e3 * self.lap() / (WARM - 1), 1)
        elif self.count == WARM + TIMED:
            self.result["step_ms"] = round(1e3 * self.lap() / TIMED, 1)
            self.profiler.start()
            self.lap()
        elif self.count == WARM + TIMED + PROFILED:
            seconds = self.lap()
            self.profiler.stop()
            self.result |= {
                "busy": kernel_times(self.profiler, seconds)["busy"],
                "graphs": len(step.graphs.graphs),
                "peak_gib": round(torch.cuda.max_memory_allocated() / 2**30, 1),
                "reserved_gib": round(torch.cuda.memory_reserved() / 2**30, 1),
                "predicted_gib": round((step.plan.peak_bytes or 0) / 2**30, 1),
            }
            print(json.dumps(self.result), file=sys.__stdout__, flush=True)
            os._exit(0)
        self.count += 1
        return self.real(step, *args)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=WORKLOADS, metavar="WORKLOAD")
    parser.add_argument("job", choices=JOBS)
    parser.add_argument("--no-cuda-graphs", dest="cuda_graphs", action="store_false")
    options = parser.parse_args()
    work, watcher = WORKLOADS[options.workload], Watcher(vars(options).copy())
    settings: dict[str, Any] = JOBS[options.job] | {"cuda_graphs": options.cuda_graphs, "learning_rate": 1e-6}
    folder = Path(tempfile.gettempdir(), f"liger_models-{options.workload}")
    with FileLock(f"{folder}.lock"):
        if not (folder / "generation_config.json").exists():
            write_model_files(folder, work)
            liger_models.from_config(folder, dtype="bfloat16").save_pretrained(folder)
    with mock.patch.object(TrainStep, "__call__", lambda *args: watcher(*args)), redirect_stdout(sys.stderr):
        liger_models.train(folder, dataset=rows(options.job), output_dir=tempfile.mkdtemp(), save_steps=0, **settings)


if __name__ == "__main__":
    main()
