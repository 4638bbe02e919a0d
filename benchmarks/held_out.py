"""Held-out loss after the same training in each mode: `python -m benchmarks.held_out [MODE...] [--seeds 0 1 2]`.

A model trains from scratch, or a checkpoint is fine-tuned. A seed draws the weights and the order of the rows.
The text is the source of Python's library and of torch: no token is trained on twice, and held-out tokens come from
other files. Evaluation is never in FP8. Prints a JSON line for each run, and then one for each mode.
"""

import argparse
import json
import math
import multiprocessing
import random
import statistics
import sysconfig
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import product
from pathlib import Path

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

import liger_models
from benchmarks.ours import plan_for
from benchmarks.workloads import MEMORY_CAP, WORKLOADS, Workload, decoder
from liger_models.architectures.families.internvl import InternVLConfig
from liger_models.lora import hold_base_in_fp8
from liger_models.lora.files import factors
from liger_models.model import Model
from liger_models.tokenizer import Tokenizer, train_tokenizer
from liger_models.training.fp8 import enable_fp8
from liger_models.training.memory.plan import StepPlan
from liger_models.training.optimizer import AdamW
from liger_models.training.step import TrainStep

# Each mode's clipping is that of a run with its flags. The first is what the others are compared with.
CLIPPING = {
    "master": 1.0,
    "bf16": 1.0,
    "fp8": 1.0,
    "fp8-plain-head": 1.0,
    "fp8-held-base": 1.0,  # with --lora-r
    "low-memory": 1.0,
    "master-unclipped": None,
    "low-memory-unclipped": None,
}
EXPERTS = dict(num_experts=16, num_experts_per_tok=4, moe_intermediate_size=256, norm_topk_prob=True)
DENSE = decoder("qwen3", 32768, 512, 1536, 4, 4, 2, 128, tie_word_embeddings=True)
TOWER = dict(hidden_size=256, intermediate_size=1024, num_hidden_layers=4, num_attention_heads=4, image_size=112)
VISION = dict(model_type="internvl", text_config=DENSE, vision_config=TOWER, image_token_id=32767)
# From scratch: the config, a row's length, the tokenizer's size and the learning rate.
SIZES = {
    "qwen3-0.6b": (WORKLOADS["qwen3-0.6b"].config, 1024, 8192, 3e-4),
    "dense": (DENSE, 512, 8192, 5e-4),
    "experts": (DENSE | EXPERTS | {"model_type": "qwen3_moe"}, 512, 8192, 5e-4),
    "vision": (VISION, 512, 8192, 5e-4),
    "cpu": (decoder("qwen3", 1024, 128, 384, 4, 4, 2, 32, tie_word_embeddings=True), 128, 1024, 1e-3),
}


def source_texts() -> list[str]:
    library = [path for path in Path(sysconfig.get_path("stdlib")).rglob("*.py") if "site-packages" not in path.parts]
    paths = sorted([*library, *Path(torch.__file__).parent.rglob("*.py")])
    texts = list(dict.fromkeys(path.read_text(errors="replace")[:20_000] for path in paths))
    random.Random(0).shuffle(texts)
    return texts


def take_rows(texts: list[str], tokenizer: Tokenizer, count: int, length: int) -> Tensor:
    """[count, length], from texts that are then gone from the list. A few rows are taken from many files."""
    ids: list[int] = []
    while len(ids) < count * length:
        if not texts:
            raise SystemExit("There is too little source text for that many steps.")
        for encoding in tokenizer.encode_batch(texts[-64:]):
            ids += encoding.ids[-max(length, count * length // 64) :]
        del texts[-64:]
    return torch.tensor(ids[: count * length]).view(count, length)


def build(options: argparse.Namespace, seed: int) -> Model:
    torch.manual_seed(seed)
    if options.model:
        model = liger_models.from_hub(options.model, dtype=options.dtype)
    else:
        model = liger_models.from_config(SIZES[options.size][0], dtype=options.dtype)
    return liger_models.add_lora(model, options.lora_r) if options.lora_r else model


def batch_of(model: Model, ids: Tensor) -> dict[str, Tensor]:
    """A vision model first sees a picture of each row: a token has its own texture, and a patch blends a few."""
    ids, config = ids.to(model.device), model.config
    if not isinstance(config, InternVLConfig):
        return {"input_ids": ids, "labels": ids}
    tower, count = config.vision_config, config.tokens_per_image
    textures = (ids[..., None] * torch.arange(1, 3 * tower.patch_size**2 + 1, device=ids.device) * 0.7548777).sin()
    pixels = rearrange(
        textures, "b (h w n) (c y x) -> n b c (h y) (w x)", h=tower.side, w=tower.side, c=3, y=tower.patch_size
    ).sum(0)
    inputs, labels = (F.pad(ids, (count, 0), value=value) for value in (config.image_token_id, -100))
    return {"input_ids": inputs, "labels": labels, "pixel_values": pixels.to(model.dtype)}


@torch.no_grad()
def score(model: Model, batches: Tensor) -> float:
    return math.fsum(model.eval()(**batch_of(model, ids)).loss.item() for ids in batches) / len(batches)


def run(options: argparse.Namespace, rows: Tensor, held_out: Tensor, case: tuple[str, int]) -> dict[str, float]:
    mode, seed = case
    model, low_memory = build(options, seed).train(), mode.startswith("low-memory")
    order = torch.randperm(len(rows), generator=torch.Generator().manual_seed(seed))
    batches = rows[order].view(options.steps, options.rows, -1)
    if held := mode == "fp8-held-base" and bool(options.lora_r):
        hold_base_in_fp8(model)
    if mode.startswith("fp8"):
        enable_fp8(model)
        model.fp8 = None if mode == "fp8-plain-head" else model.fp8
    work = Workload(model.config.to_dict(), *batches.shape[1:])
    plan = plan_for(work, MEMORY_CAP, low_memory=True, graphs=False) if low_memory else StepPlan()
    optimizer = AdamW(
        model.named_parameters(), master_weights=mode.startswith("master"), low_memory=low_memory, seed=seed
    )
    train_step = TrainStep(model, optimizer, plan, max_grad_norm=CLIPPING[mode])
    for step, ids in enumerate(batches):
        share = min((step + 1) / (0.2 * options.steps), (1 - step / options.steps) / 0.8, 1)
        for group in optimizer.param_groups:
            group["lr"] = options.learning_rate * share
        train_step([batch_of(model, ids)], ids[:, 1:].numel())
    found = {"held_out_loss": score(model, held_out)}
    if held:  # what is exported is the adapter on the original weights
        exported = build(options, seed)
        exported.load_state_dict(factors(model), strict=False)
        found = {"held_out_loss": score(exported, held_out), "on_the_fp8_base": found["held_out_loss"]}
    print(json.dumps({"mode": mode, "seed": seed} | {key: round(x, 4) for key, x in found.items()}), flush=True)
    return found


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("modes", nargs="*", default=list(CLIPPING), help=", ".join(CLIPPING))
    start = parser.add_mutually_exclusive_group()
    start.add_argument("--size", choices=SIZES, default="qwen3-0.6b", help="of the model that trains from scratch")
    start.add_argument("--model", help="a checkpoint to fine-tune")
    parser.add_argument("--lora-r", type=int, default=0)
    parser.add_argument("--seeds", "--seed", type=int, nargs="+", default=[0])
    parser.add_argument("--steps", type=int, default=512)
    parser.add_argument("--rows", type=int, default=8, help="in a batch")
    parser.add_argument("--length", type=int, help="of a row")
    parser.add_argument("--held-out-batches", type=int, default=32)
    parser.add_argument("--learning-rate", type=float)
    parser.add_argument("--dtype", default="bfloat16", help="float32 is much faster on most CPUs")
    parser.add_argument("--jobs", type=int, default=1, help="runs side by side")
    options = parser.parse_args()
    if unknown := set(options.modes) - set(CLIPPING):
        parser.error(f"there is no mode {min(unknown)}")
    _, length, _, rate = SIZES[options.size]
    options.length = options.length or length
    options.learning_rate = options.learning_rate or (3e-5 if options.model and not options.lora_r else rate)
    return options


def main() -> None:
    options, texts = parse(), source_texts()
    if options.model:
        tokenizer = liger_models.load_tokenizer(options.model)
    else:
        tokenizer = train_tokenizer(texts[-300:], SIZES[options.size][2], ())
    rows, held_out = (
        take_rows(texts, tokenizer, count * options.rows, options.length)
        for count in (options.steps, options.held_out_batches)
    )
    cases = list(product(options.modes, options.seeds))
    one_run = partial(run, options, rows, held_out.view(-1, options.rows, options.length))
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
        losses = {case: found["held_out_loss"] for case, found in zip(cases, pool.map(one_run, cases), strict=True)}
    for mode in options.modes:
        ratios = [round(losses[mode, seed] / losses[options.modes[0], seed], 4) for seed in options.seeds]
        means = statistics.fmean(losses[mode, seed] for seed in options.seeds), statistics.fmean(ratios)
        summary = {"mean_loss": round(means[0], 4), "ratio_to_first": round(means[1], 4), "ratios": ratios}
        print(json.dumps({"mode": mode, "tokens": rows.numel()} | summary))


if __name__ == "__main__":
    main()
