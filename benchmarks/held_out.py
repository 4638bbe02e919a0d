"""Held-out loss after the same training in each mode: `python -m benchmarks.held_out [--small] [MODE...]`.

The model has Qwen3-0.6B's dimensions and starts from the same random weights. The text is the source of Python's
library and of torch: no token is trained on twice, and held-out tokens come from other files. Prints JSON lines.
"""

import argparse
import json
import math
import random
import sysconfig
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import liger_models
from benchmarks.ours import plan_for
from benchmarks.workloads import MEMORY_CAP, WORKLOADS, Workload, decoder
from liger_models.tokenizer import train_tokenizer
from liger_models.training.fp8 import enable_fp8
from liger_models.training.memory.plan import StepPlan
from liger_models.training.optimizer import AdamW
from liger_models.training.step import TrainStep

# Each mode's clipping is that of a run with its flags. The first is what the others are compared with.
CLIPPING = {
    "master": 1.0,
    "bf16": 1.0,
    "fp8": 1.0,
    "low-memory": 1.0,
    "master-unclipped": None,
    "low-memory-unclipped": None,
}
SMALL = decoder("qwen3", 1024, 128, 384, 4, 4, 2, 32, tie_word_embeddings=True)
HELD_OUT_BATCHES = 32


def batches(steps: int, rows: int, length: int, vocabulary: int) -> tuple[Tensor, Tensor]:
    """Those to train on and those held out, each [batches, rows, length]."""
    library = [path for path in Path(sysconfig.get_path("stdlib")).rglob("*.py") if "site-packages" not in path.parts]
    paths = sorted([*library, *Path(torch.__file__).parent.rglob("*.py")])
    texts = list(dict.fromkeys(path.read_text(errors="replace")[:20_000] for path in paths))
    random.Random(0).shuffle(texts)
    tokenizer, parts = train_tokenizer(texts[-300:], vocabulary, ()), []
    for count in (steps, HELD_OUT_BATCHES):
        ids: list[int] = []
        while len(ids) < count * rows * length:
            if not texts:
                raise SystemExit(f"There is too little source text for {steps} steps.")
            ids += tokenizer.encode(texts.pop())
        table = torch.tensor(ids[: count * rows * length]).view(-1, length)
        parts.append(table[torch.randperm(len(table), generator=torch.Generator().manual_seed(0))])
    return parts[0].view(-1, rows, length), parts[1].view(-1, rows, length)


def held_out_loss(mode: str, config: dict[str, Any], train: Tensor, held_out: Tensor, rate: float, seed: int) -> float:
    torch.manual_seed(seed)
    model = liger_models.from_config(config, dtype=torch.bfloat16).train()
    if mode == "fp8":
        enable_fp8(model)
    low_memory = mode.startswith("low-memory")
    work = Workload(config, *train.shape[1:])
    plan = plan_for(work, MEMORY_CAP, low_memory=low_memory, graphs=False) if low_memory else StepPlan()
    optimizer = AdamW(
        model.named_parameters(), master_weights=mode.startswith("master"), low_memory=low_memory, seed=seed
    )
    train_step = TrainStep(model, optimizer, plan, max_grad_norm=CLIPPING[mode])
    for step, ids in enumerate(train):
        for group in optimizer.param_groups:
            group["lr"] = rate * min((step + 1) / (0.2 * len(train)), (1 - step / len(train)) / 0.8)
        batch = {"input_ids": ids, "labels": ids}
        train_step([batch], ids[:, 1:].numel())
    model.eval()
    with torch.no_grad():
        return math.fsum(model(ids, labels=ids).loss.item() for ids in held_out.to(model.device)) / len(held_out)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("modes", nargs="*", default=list(CLIPPING), help=", ".join(CLIPPING))
    parser.add_argument("--small", action="store_true", help="a model and batches that suit a CPU")
    parser.add_argument("--steps", type=int, default=512)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if unknown := set(options.modes) - set(CLIPPING):
        parser.error(f"there is no mode {min(unknown)}")
    config = SMALL if options.small else WORKLOADS["qwen3-0.6b"].config
    length, vocabulary, rate = (128, 1024, 1e-3) if options.small else (1024, 8192, 3e-4)
    train, held_out = batches(options.steps, 8, length, vocabulary)
    losses = []
    for mode in options.modes:
        losses.append(held_out_loss(mode, config, train, held_out, rate, options.seed))
        found = {"held_out_loss": round(losses[-1], 4), "ratio_to_first": round(losses[-1] / losses[0], 4)}
        print(json.dumps({"mode": mode, "seed": options.seed, "tokens": train.numel(), **found}), flush=True)


if __name__ == "__main__":
    main()
