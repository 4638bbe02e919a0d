"""The flags of `scripts/benchmark.py --jobs`, and how each tool is started."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch

from benchmarks.jobs import table, timing
from benchmarks.jobs.work import JOBS, Job, write_rows
from liger_models.options import flag

TOOLS = ("ours", "baseline", "trl", "unsloth")
HERE = Path(__file__).resolve().parent


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("whole jobs")
    text = f"time these instead; the jobs are {', '.join(JOBS)}, and the tools {', '.join(TOOLS)}"
    group.add_argument("--jobs", nargs="*", metavar="JOB[:TOOL,...]", help=text)
    group.add_argument("--baseline", type=Path, metavar="DIR", help="an older checkout, to run beside this one")
    parser.add_argument("--unsloth-path", metavar="DIR", help="the PYTHONPATH of Unsloth and of its own version of TRL")
    group.add_argument("--steps", type=int, help="how many to time after each job's warm-up")
    group.add_argument("--timeout", type=float, default=300, help="seconds after which a cell has failed")
    text = "keeps the checkpoints (20 GB) and compiled kernels for later calls; default: a temporary folder"
    group.add_argument("--work-dir", type=Path, metavar="DIR", help=text)


def report(options: argparse.Namespace, parser: argparse.ArgumentParser) -> bool:
    """Prints the table, and returns whether all of it ran."""
    cells, results = _cells(options, parser), []
    gpu = "none" if options.tiny else torch.cuda.get_device_name()
    with tempfile.TemporaryDirectory() as temporary:
        folder = (options.work_dir or Path(temporary)).resolve()
        folder.mkdir(parents=True, exist_ok=True)
        if missing := {str(folder / job.model) for _, job, _ in cells if not (folder / job.model).exists()}:
            subprocess.run([sys.executable, "-P", HERE / "work.py", *missing], check=True)
        for name, job, tool in cells:
            results.append(cell := {"job": name, "tool": tool, "gpu": gpu} | run_cell(job, tool, folder, options))
            print(table.row(cell), *cell.get("error", "").splitlines()[-15:], sep="\n", file=sys.stderr, flush=True)
            if options.output:
                with options.output.open("a") as file:
                    print(json.dumps(cell), file=file)
    print(table.table(results))
    return not any("error" in cell for cell in results)


def _cells(options: argparse.Namespace, parser: argparse.ArgumentParser) -> list[tuple[str, Job, str]]:
    cells, usual = [], [tool for tool in TOOLS if tool != "baseline" or options.baseline]
    if options.steps is not None and options.steps < 1:
        parser.error("--steps must be at least 1")
    for name, _, named in (word.partition(":") for word in options.jobs or JOBS):
        tools = named.split(",") if named else usual
        if name not in JOBS or not set(tools) <= set(TOOLS):
            parser.error(f"unknown job or tool in {name}:{named}; --help lists them")
        if "baseline" in tools and not (options.baseline and (options.baseline / "scripts/train.py").exists()):
            parser.error("the baseline needs --baseline DIR, where DIR holds scripts/train.py")
        job = JOBS[name].tiny() if options.tiny else JOBS[name]
        job = job._replace(steps=job.warm_up + options.steps) if options.steps else job
        cells += [(name, job, tool) for tool in tools]
    return cells


def absolute(search_path: str) -> str:
    return os.pathsep.join(str(Path(p).resolve()) for p in search_path.split(os.pathsep))


def run_cell(job: Job, tool: str, folder: Path, options: argparse.Namespace) -> dict[str, Any]:
    env = os.environ | {"PYTHONUNBUFFERED": "1", "HF_HUB_OFFLINE": "1", "UNSLOTH_DISABLE_STATISTICS": "1"}
    # No tool finds its kernels compiled by another.
    env |= {f"{compiler}_CACHE_DIR": str(folder / tool / compiler) for compiler in ("TRITON", "TORCHINDUCTOR")}
    if tool == "unsloth" and options.unsloth_path:
        env["PYTHONPATH"] = absolute(options.unsloth_path)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        rows, run = Path(scratch, "rows.jsonl"), Path(scratch, "run")
        write_rows(job, rows)
        settings = job.settings() | {"task": job.task, "model": str(folder / job.model), "dataset": str(rows)}
        settings |= {"output_dir": str(run), "save_strategy": "no", "device": "cpu" if options.tiny else "cuda"}
        if job.task == "grpo":
            settings["reward"] = f"{HERE / 'reward.py'}:reward"
        if tool in ("ours", "baseline"):
            checkout = HERE.parents[1] if tool == "ours" else options.baseline.resolve()
            words = [str(checkout / "scripts/train.py"), *(f"{flag(name)}={value}" for name, value in settings.items())]
        else:
            words = ["-P", str(HERE / "peer.py"), tool, json.dumps(settings)]
        timeline = timing.watch([sys.executable, *words], env, folder, job.steps, options.timeout)
        return timing.summarise(job, timeline, run)
