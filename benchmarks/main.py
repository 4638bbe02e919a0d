"""Our training step beside the peers', on the same card in the same run; or single operations, or whole jobs."""

import argparse
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

from benchmarks.jobs import command as whole_jobs
from benchmarks.results import cell_text, table
from benchmarks.workloads import MODES, WORKLOADS, Workload

PEERS = ["transformers", "liger", "liger-tuned", "compiled"]
CONTENDERS = [*PEERS, "graphed", "unsloth", *MODES[1:]]
KERNEL_TABLES = ["liger", "rows", "attention", "experts"]


def runs(contender: str, work: Workload) -> bool:
    if contender == "unsloth" and (work.documents or work.image_tokens):  # these need its trainer's own collators
        return False
    return contender in MODES or not work.alone


def run_cell(workload: str, contender: str, options: argparse.Namespace) -> dict[str, Any]:
    # Liger's expert kernels would otherwise autotune for many minutes.
    env = {"LIGER_FUSED_MOE_AUTOTUNE": "0", "PYTORCH_ALLOC_CONF": "expandable_segments:True", **os.environ}
    env["BENCHMARK_PROFILE"] = "1" if options.profile else ""
    if contender == "unsloth" and options.unsloth_path:
        env["PYTHONPATH"] = whole_jobs.absolute(options.unsloth_path)
    command = [sys.executable, "-m", "benchmarks.cell", workload, contender]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True, env=env)
    result = json.loads(done.stdout.splitlines()[-1]) if done.returncode == 0 else {"error": done.stderr[-1000:]}
    print(f"{workload}, {contender}: {result.get('error') or cell_text(result)}", file=sys.stderr, flush=True)
    if options.output:
        with options.output.open("a") as file:
            print(json.dumps({"workload": workload, "contender": contender} | result), file=file)
    return result


def kernel_table(name: str, options: argparse.Namespace, parser: argparse.ArgumentParser) -> bool:
    """Prints one table, and returns whether all of it ran."""
    if name != "liger":
        from benchmarks.kernels import TABLES

        print("", *TABLES[name](), sep="\n", flush=True)
        return True

    from benchmarks.versus import ROWS, report

    starts = tuple(options.only or [""])
    if unknown := [start for start in starts if not any(row.startswith(start) for row in ROWS)]:
        parser.error(f"unknown operation {unknown[0]}; choose from {', '.join(ROWS)}")
    return report([row for row in ROWS if row.startswith(starts)], options.tiny)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    usual = [name for name, work in WORKLOADS.items() if not work.by_name]
    names = f"default: {', '.join(usual)}; also: {', '.join(name for name in WORKLOADS if name not in usual)}"
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD[:PEER,...]", help=names)
    parser.add_argument("--peers", nargs="*", choices=CONTENDERS, default=PEERS, help="what to run beside ours")
    parser.add_argument("--kernels", nargs="*", choices=KERNEL_TABLES, help="time these instead")
    parser.add_argument("--only", nargs="+", metavar="OPERATION", help="the rows of --kernels liger that start so")
    parser.add_argument("--tiny", action="store_true", help="check that --kernels liger or --jobs runs, without a GPU")
    parser.add_argument("--decode", nargs="*", metavar="MODEL", help="time generation instead")
    parser.add_argument("--profile", action="store_true", help="add GPU time by kernel to --output")
    parser.add_argument("--output", type=Path, help="append a line of JSON for each cell")
    whole_jobs.add_arguments(parser)
    options = parser.parse_args()
    jobs = []
    for workload, _, named in (word.partition(":") for word in options.workloads or usual):
        peers = named.split(",") if named else options.peers
        if workload not in WORKLOADS or not set(peers) <= set(CONTENDERS):
            parser.error(f"unknown workload or peer in {workload}:{named}; --help lists them")
        jobs += [(workload, name) for name in ["ours", *peers] if runs(name, WORKLOADS[workload])]
    if (options.only or (options.tiny and options.jobs is None)) and options.kernels != ["liger"]:
        parser.error("--only goes with --kernels liger, and --tiny with that or --jobs")
    if options.jobs is None and (options.baseline or options.steps or options.work_dir):
        parser.error("--baseline, --steps and --work-dir go with --jobs")
    if not (torch.cuda.device_count() or options.tiny):
        parser.error("the benchmark needs a CUDA GPU")
    if options.jobs is not None:
        sys.exit(0 if whole_jobs.report(options, parser) else 1)
    if options.kernels is not None:
        os.environ.setdefault("LIGER_FUSED_MOE_AUTOTUNE", "0")
        passed = [kernel_table(name, options, parser) for name in options.kernels or KERNEL_TABLES]
        sys.exit(0 if all(passed) else 1)

    if options.decode is not None:
        from benchmarks import decode

        sys.exit(decode.report(options.decode))

    with ThreadPoolExecutor(4) as pool:  # three start up while the fourth has the GPU
        cells = dict(zip(jobs, pool.map(lambda job: run_cell(job[0], job[1], options), jobs), strict=True))
    print("Thousands of tokens a second / peak GiB", table(cells), sep="\n\n")
    if any("error" in cell for cell in cells.values()):
        sys.exit(1)
