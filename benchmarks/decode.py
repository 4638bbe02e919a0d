"""Greedy decoding beside transformers' compiled static cache, at published dimensions with random bf16 weights.

A figure is the median time between the tokens that `generate` streams, after a prompt of 128.
"""

import fcntl
import json
import os
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch

import liger_models
from benchmarks.cell import gpu_lock
from benchmarks.operations import milliseconds
from benchmarks.workloads import GPT_OSS_20B, QWEN3_8B, WORKLOADS
from liger_models.architectures.experts import Experts

MODELS = {"qwen3-8b": QWEN3_8B, "qwen3-0.6b": WORKLOADS["qwen3-0.6b"].config, "gpt-oss-20b": GPT_OSS_20B}
BATCHES = (1, 32)
PROMPT, NEW = 128, 128


class Clock(list[float]):
    """A streamer that notes when each token reaches the host."""

    def put(self, _: torch.Tensor) -> None:
        self.append(time.perf_counter())

    def end(self) -> None:
        pass


def bytes_read(name: str) -> int:
    """The weights that one token needs: no embedding table, and only its own experts."""
    model = liger_models.from_config(MODELS[name], dtype=torch.bfloat16, device="meta")
    total = float(model.lm_head.weight.nbytes)
    for module in model.model.decoder.layers.modules():
        share = module.top_k / module.count if isinstance(module, Experts) else 1
        total += share * sum(parameter.nbytes for parameter in module.parameters(recurse=False))
    return int(total)


def build(name: str, contender: str) -> Any:
    """The contender's `generate`, which never stops early."""
    options: dict[str, Any] = {"max_new_tokens": NEW, "do_sample": False}
    if contender == "ours":
        model = liger_models.from_config(MODELS[name], dtype=torch.bfloat16, device="cuda")
        return partial(model.generate, eos_token_id=[], **options)
    import transformers

    with torch.device("cuda"):
        config = transformers.AutoConfig.for_model(**MODELS[name] | {"eos_token_id": None})
        peer = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    return partial(peer.generate, cache_implementation="static", **options)  # a static cache turns compilation on


def measure(name: str, contender: str, *batches: str) -> dict[str, float]:
    """Tokens a second by batch size, and the bytes a second of a copy."""
    lock = gpu_lock()
    fcntl.flock(lock, fcntl.LOCK_SH)  # several may compile at once
    generate = build(name, contender)
    prompts = {batch: torch.randint(10, 100_000, (int(batch), PROMPT), device="cuda") for batch in batches}
    for prompt in prompts.values():
        generate(prompt)
    fcntl.flock(lock, fcntl.LOCK_EX)
    result = {}
    for batch, prompt in prompts.items():
        clock = Clock()
        generate(prompt, streamer=clock)
        result[batch] = len(prompt) / statistics.median(b - a for a, b in pairwise(clock[3:]))
    source = torch.empty(2**29, dtype=torch.uint8, device="cuda")
    return result | {"copy": 2e3 * source.nbytes / milliseconds(partial(source.clone().copy_, source))}


def run(job: tuple[str, ...]) -> dict[str, float]:
    command = [sys.executable, "-m", "benchmarks.decode", *job]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    if done.returncode:
        print(*job, "failed:", done.stderr[-1500:], file=sys.stderr)
    return {} if done.returncode else json.loads(done.stdout.splitlines()[-1])


def report(names: list[str]) -> int:
    """Prints the table, and returns the exit status. gpt-oss-20b fills half the card, and has no peer."""
    if unknown := set(names) - MODELS.keys():
        raise SystemExit(f"--decode takes {', '.join(MODELS)}, not {min(unknown)}")
    names, sizes = names or list(MODELS), [str(batch) for batch in BATCHES]
    large = [name for name in names if name == "gpt-oss-20b"]
    jobs = [(name, "ours", *sizes) for name in names if name not in large]
    jobs += [(name, "transformers", size) for name in names if name not in large for size in sizes]
    with ThreadPoolExecutor(8) as pool:
        results = dict(zip(jobs, pool.map(run, jobs), strict=True))
    results |= {(name, "ours", *sizes): run((name, "ours", *sizes)) for name in large}

    print("Tokens a second\n\n| Model | Batch | ours | transformers | Ratio | Share of the bandwidth limit |")
    print("|---|---|---|---|---|---|")
    for name in names:
        ours = results[name, "ours", *sizes]
        for size in sizes if ours else []:
            theirs = results.get((name, "transformers", size), {}).get(size)
            versus = f"{theirs:,.0f} | {ours[size] / theirs:.2f}" if theirs else " | "
            share = f"{ours[size] * bytes_read(name) / ours['copy']:.0%}" if size == "1" else ""
            print(f"| {name} | {size} | {ours[size]:,.0f} | {versus} | {share} |")
    return int(not all(results.values()))


if __name__ == "__main__":
    print(json.dumps(measure(*sys.argv[1:])), flush=True)
    os._exit(0)  # tearing a model down takes seconds
