"""The loop of docs/your-own-loop.md beside `train`: `python -m benchmarks.own_loop [WORKLOAD]`.

Each runs in a process of its own, on the same chats of uneven lengths and on random weights of the workload's model.
"""

import argparse
import json
import os
import random
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

import liger_models
from benchmarks.loop import WORDS, write_model_files
from benchmarks.workloads import WORKLOADS
from liger_models.training.step import TrainStep

ROOT = Path(__file__).parents[1]
BATCH, MAX_LENGTH, UNTIMED = 8, 2048, 10  # the first two are the page's


def write_chats(folder: Path, steps: int) -> None:
    draw = random.Random(0)
    with (folder / "chats.jsonl").open("w") as file:
        for _ in range(steps * BATCH):
            texts = (" ".join(draw.choices(WORDS, k=draw.randint(16, most))) for most in (200, 700))
            chat = [{"role": role, "content": text} for role, text in zip(("user", "assistant"), texts, strict=True)]
            print(json.dumps({"messages": chat}), file=file)


def run_side(side: str, workload: str, steps: int) -> None:
    """In the folder of the files. Prints the speed, and ends the process before anything is saved."""
    work, real, counts, start = WORKLOADS[workload], TrainStep.__call__, list[int](), 0.0
    model = liger_models.from_config(".", dtype="bfloat16" if torch.cuda.is_available() else None)
    if work.lora_rank:
        liger_models.add_lora(model, work.lora_rank)

    def timed(step: TrainStep, batches: Any, num_labels: int) -> Any:
        nonlocal start
        batches = list(batches)
        metrics = real(step, batches, num_labels)
        counts.append(sum(batch["input_ids"].numel() for batch in batches))
        if len(counts) == UNTIMED:
            torch.get_device_module(model.device).synchronize()
            start = time.perf_counter()
        if len(counts) == steps:
            torch.get_device_module(model.device).synchronize()
            speed = sum(counts[UNTIMED:]) / (time.perf_counter() - start)
            print(json.dumps({"tokens_per_s": round(speed), "tokens": sum(counts), "graphed": step.plan.graphs}))
            sys.stdout.flush()
            os._exit(0)
        return metrics

    tokenizer = liger_models.load_tokenizer(".")
    with patch.object(TrainStep, "__call__", timed):
        if side == "train":
            # Random weights under an adapter would be saved as its base.
            with patch("liger_models.training.run.disk"), patch("liger_models.training.loop.GivenWeights"):
                options = {"per_device_train_batch_size": BATCH, "max_length": MAX_LENGTH, "num_train_epochs": 1}
                liger_models.train(model, dataset="chats.jsonl", learning_rate=2e-5, **options)  # type: ignore[arg-type]
        else:
            code = re.findall(r"(?s)```python\n(.*?)```", (ROOT / "docs/your-own-loop.md").read_text())[0]
            vars(liger_models).update(from_hub=lambda _: model, load_tokenizer=lambda _: tokenizer)
            exec(code, {})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    plain = [name for name, work in WORKLOADS.items() if not (work.four_bit or work.image_tokens)]
    parser.add_argument("workload", nargs="?", default="qwen3-0.6b", choices=plain, metavar="WORKLOAD")
    parser.add_argument("--steps", type=int, default=200, help=f"of which the first {UNTIMED} are not timed")
    parser.add_argument("--side", choices=("loop", "train"), help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.steps <= UNTIMED:
        parser.error(f"--steps must be above {UNTIMED}")
    if options.side:
        return run_side(options.side, options.workload, options.steps)
    found = {}
    with tempfile.TemporaryDirectory() as folder:
        write_model_files(Path(folder), WORKLOADS[options.workload])
        write_chats(Path(folder), options.steps)
        env = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")])}
        for side in ("loop", "train"):  # in this order, so that a kernel that compiles late counts against the loop
            command = [sys.executable, "-m", "benchmarks.own_loop", *sys.argv[1:], f"--side={side}"]
            output = subprocess.run(command, cwd=folder, env=env, stdout=subprocess.PIPE, text=True, check=True).stdout
            found[side] = json.loads(output.splitlines()[-1])
    ratio = found["loop"]["tokens_per_s"] / found["train"]["tokens_per_s"]
    print(json.dumps({"workload": options.workload, **found, "loop_over_train": round(ratio, 3)}))


if __name__ == "__main__":
    main()
