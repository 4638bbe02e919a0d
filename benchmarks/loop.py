"""The `train` command itself, on a packed file of chats: `python -m benchmarks.loop [WORKLOAD] [FLAG...]`.

It runs twice, on an empty kernel cache and on the one that the first run left, with random weights. Each run prints a
line of JSON: the seconds from starting the process to the end of its first step, and the speed that it then logs.
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks.workloads import WORKLOADS, Workload
from liger_models.tokenizer import train_tokenizer

LOGGED_STEPS = 10
WORDS = [a + b + c for a in "bdfgklmnprst" for b in "aeiou" for c in "lmnrst"]  # each becomes one token


def write_model_files(folder: Path, work: Workload) -> None:
    """A config, and a tokenizer for `WORDS`."""
    tokenizer = train_tokenizer([" ".join(random.Random(0).choices(WORDS, k=20_000))], 1024)
    tokenizer.save_pretrained(folder)
    ids = {f"{role}_token_id": getattr(tokenizer, f"{role}_token_id") for role in ("bos", "eos", "pad")}
    (folder / "config.json").write_text(json.dumps(work.config | ids))


def write_job(folder: Path, work: Workload, steps: int) -> None:
    """The model's files, and chats as long as the packed workload's documents. Nearly all tokens are trained."""
    draw, packed = random.Random(0), WORKLOADS["llama-3.2-1b-packed"]
    write_model_files(folder, work)
    left = 2 * steps * work.tokens  # so that the rows taken are full
    with (folder / "chats.jsonl").open("w") as file:
        while left > 0:
            words = 1 + min(int(draw.expovariate(packed.documents / packed.length)), work.length * 9 // 10)
            answer = " ".join(draw.choices(WORDS, k=words))
            chat = [{"role": "user", "content": draw.choice(WORDS)}, {"role": "assistant", "content": answer}]
            print(json.dumps({"messages": chat}), file=file)
            left -= words


def watch(command: list[str], run: Path, steps: int, env: dict[str, str]) -> dict[str, Any]:
    """Stops the run after `steps`, before it saves anything."""
    start, seconds, lines = time.perf_counter(), [], []
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, env=env) as process:
        for line in process.stdout or ():
            lines.append(line)
            if line.startswith("step "):
                seconds.append(time.perf_counter() - start)
                if len(seconds) > steps // LOGGED_STEPS:
                    process.kill()
                    break
        else:
            raise SystemExit("".join(lines))
    _, *logged = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    result = {"first_step_s": round(seconds[0], 1), "graphed": any("CUDA graphs" in line for line in lines)}
    if logged:
        result["tokens_per_s"] = round(statistics.median(line["tokens_per_second"] for line in logged))
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", nargs="?", default="llama-3.2-1b-packed", choices=WORKLOADS, metavar="WORKLOAD")
    parser.add_argument("--steps", type=int, default=30, help="of the second run")
    options, flags = parser.parse_known_args()
    work = WORKLOADS[options.workload]
    if work.image_tokens:
        parser.error(f"{options.workload} has images, and these chats have none")
    flags += [f"--lora-r={work.lora_rank}"] * bool(work.lora_rank) + ["--load-in-4bit"] * work.four_bit
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_job(folder, work, options.steps + 1)
        settings = {
            "model": folder,
            "dataset": folder / "chats.jsonl",
            "max-length": work.length,
            "per-device-train-batch-size": work.batch,
            "gradient-accumulation-steps": work.accumulate,
            "logging-steps": LOGGED_STEPS,
            "max-steps": options.steps + 1,
            "learning-rate": 1e-6,
        }
        command = [sys.executable, str(Path(__file__).parents[1] / "scripts" / "train.py"), "--from-scratch", *flags]
        command += [f"--{flag}={value}" for flag, value in settings.items()]
        env = os.environ | {"TRITON_CACHE_DIR": str(folder / "cache"), "CUDA_CACHE_PATH": str(folder / "driver")}
        for cache, steps in (("cold", 1), ("warm", options.steps)):
            found = watch([*command, f"--output-dir={folder / cache}"], folder / cache, steps, env)
            print(json.dumps({"workload": options.workload, "cache": cache} | found), flush=True)


if __name__ == "__main__":
    main()
