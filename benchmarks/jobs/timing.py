"""Runs one tool on one job, and times the lines that it prints."""

import json
import math
import os
import re
import signal
import statistics
import subprocess
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.jobs.reward import SAMPLED
from benchmarks.jobs.work import Job

_STEP = re.compile(r"step +\d+/\d+")


class Timeline(NamedTuple):
    """In seconds since the process was started."""

    steps: list[float]  # when each ended
    sampled: list[float]  # when each one's answers were ready
    output: str


def watch(command: list[str], env: dict[str, str], folder: Path, steps: int, timeout: float) -> Timeline:
    """Kills the command, with its children, after `steps` steps or `timeout` seconds."""
    ends, sampled, lines, start = list[float](), list[float](), list[str](), time.perf_counter()
    pipes: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    process = subprocess.Popen(command, env=env, cwd=folder, errors="replace", start_new_session=True, **pipes)

    def kill(reason: str = "") -> None:
        lines.append(reason)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)

    timer = threading.Timer(timeout, kill, [f"Killed after {timeout:g} seconds."])
    timer.start()
    with process:
        try:
            for line in process.stdout or ():
                lines.append(line)
                if line.startswith(SAMPLED):
                    sampled.append(time.perf_counter() - start)
                elif _STEP.match(line):
                    ends.append(time.perf_counter() - start)
                    if len(ends) == steps:
                        break
        finally:
            timer.cancel()
            kill()
    return Timeline(ends, sampled, "".join(lines))


def summarise(job: Job, timeline: Timeline, run: Path) -> dict[str, Any]:
    """Medians over the steps after the warm-up. A run that ended early has an `error` instead."""
    ends, sampled, output = timeline
    if len(ends) < job.steps:
        return {"error": output[-3000:]}
    lines = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()[: job.steps]]
    if not all(math.isfinite(line["loss"]) for line in lines):  # a GPU multiplies NaNs faster than numbers
        return {"error": "The loss is not finite."}
    timed = range(job.warm_up, job.steps)
    tokens = [lines[i]["num_tokens"] - lines[i - 1]["num_tokens"] for i in timed]
    seconds = [ends[i] - ends[i - 1] for i in timed]
    phases = {}
    if job.task == "grpo":
        if len(sampled) != job.steps:
            return {"error": f"The reward was called {len(sampled)} times in {job.steps} steps."}
        updates = [ends[i] - sampled[i] for i in timed]
        sampling = [sampled[i] - ends[i - 1] for i in timed]
        phases = {"sampling_s": round(statistics.median(sampling), 3), "update_s": round(statistics.median(updates), 3)}
        seconds = updates if job.update_only else seconds
    return phases | {
        "tokens_per_s": round(statistics.median(count / each for count, each in zip(tokens, seconds, strict=True))),
        "step_s": round(statistics.median(seconds), 3),
        "tokens_per_step": round(statistics.mean(tokens)),
        "first_step_s": round(ends[0], 1),
        "peak_gib": round(lines[-1]["peak_memory"] / 2**30, 1),
        "step_ends_s": [round(end, 3) for end in ends],
        "output": output[-3000:],
    }
