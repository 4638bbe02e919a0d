"""One rank of many on one GPU, by torch's fake process group: `python -m benchmarks.one_rank memory|speed [NAME...]`.

`memory` prints a large run's predicted peak beside the measured one. `speed` compares FSDP2 on a single rank with a
plain step, which shows what FSDP2 costs before anything is sent. No collective runs, so neither shows scaling.
"""

import argparse
import gc
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist

from benchmarks import ours
from benchmarks.cell import timed
from benchmarks.ours import OBJECTIVE, OurStep, build_model, step_spec
from benchmarks.workloads import GPT_OSS_20B, WORKLOADS, Workload, decoder
from liger_models.model import Model
from liger_models.training.job_plan import with_gathered_weights
from liger_models.training.memory.measure import StepSpec
from liger_models.training.memory.plan import StepPlan
from liger_models.training.memory.planner import make_plan
from liger_models.training.memory.settings import MemorySettings
from liger_models.training.optimizer import AdamW, local
from liger_models.training.parallel import Layout, Ranks, shard
from liger_models.training.parallel.context import split_context
from liger_models.training.parallel.experts import rehearse_experts
from liger_models.training.step import TrainStep

QWEN3_32B = Workload(decoder("qwen3", 151936, 5120, 25600, 64, 64, 8, 128, tie_word_embeddings=False), 1, 4096)
GPT_OSS_120B = Workload(GPT_OSS_20B | {"num_hidden_layers": 36, "num_local_experts": 128}, 1, 4096)
WORLDS = {
    "qwen3-32b": (QWEN3_32B, Layout(dp_shard=8)),
    "gpt-oss-120b": (GPT_OSS_120B, Layout(dp_shard=32)),
    "gpt-oss-120b-ep": (GPT_OSS_120B, Layout(dp_shard=32, ep=8)),
}
TIMED = "llama-3.2-1b", "qwen3-8b"


@contextmanager
def first_rank(layout: Layout, device: torch.device) -> Iterator[Ranks]:
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=layout.world_size)
    try:
        yield Ranks(device, world_size=layout.world_size, layout=layout)
    finally:
        dist.destroy_process_group()


def spec_for(work: Workload, layout: Layout) -> StepSpec:
    model = build_model(work, "meta")
    split_context(model, layout.cp)
    rehearse_experts(model, layout)
    return replace(step_spec(work, model, low_memory=False), layout=layout)


def plan_for(work: Workload, layout: Layout) -> StepPlan:
    """As `train --dry-run --world-size` plans."""
    spec = spec_for(work, layout)
    plan = make_plan(spec, MemorySettings(), budget=work.memory, host_budget=0, graphs=False)
    return with_gathered_weights(plan, spec, work.memory, Ranks(torch.device("meta")))


def random_shards(work: Workload, ranks: Ranks) -> Model:
    model = build_model(work, "meta")
    shard(model, ranks)
    with torch.no_grad():
        for param in model.to_empty(device=ranks.device).parameters():
            local(param).normal_(std=0.02)
    return model


class RankStep(OurStep):
    """The fake collectives leave noise in the gradients, so the learning rate is 0."""

    def __init__(self, work: Workload, model: Model, plan: StepPlan, ranks: Ranks) -> None:
        optimizer = AdamW(model.named_parameters(), lr=0.0)
        self.work = work
        self.step = TrainStep(model, optimizer, plan, max_grad_norm=1.0, objective=OBJECTIVE, ranks=ranks)


def memory(work: Workload, layout: Layout, plan: StepPlan) -> dict[str, Any]:
    """Two steps within the plan's budget. The allocator retries when it has had to empty its caches."""
    _free()
    torch.cuda.set_per_process_memory_fraction(min(work.memory / torch.cuda.mem_get_info()[1], 1.0))
    with first_rank(layout, torch.device("cuda", 0)) as ranks:
        step = RankStep(work, random_shards(work, ranks), plan, ranks)
        torch.cuda.reset_peak_memory_stats()
        torch.cuda.reset_accumulated_memory_stats()
        seconds = [timed(step) for _ in range(2)]
    predicted, measured = plan.peak_bytes or 0, torch.cuda.max_memory_allocated()
    return {
        "ranks": layout.world_size,
        "predicted_gib": round(predicted / 2**30, 1),
        "peak_gib": round(measured / 2**30, 1),
        "error": round(predicted / measured - 1, 3),
        "reserved_gib": round(torch.cuda.max_memory_reserved() / 2**30, 1),
        "retries": torch.cuda.memory_stats()["num_alloc_retries"],
        "step_ms": round(seconds[-1] * 1e3),
        "recompute": plan.recompute.describe(work.config["num_hidden_layers"]),
    }


def speed(work: Workload, steps: int = 5) -> dict[str, Any]:
    """FSDP2's tokens a second as a fraction of the plain step's, with the same recomputation."""
    _free()
    model, plan, seconds = build_model(work, "cuda"), ours.plan_for(work, work.memory), {}

    def time(name: str, plan: StepPlan, ranks: Ranks) -> None:
        step = RankStep(work, model, plan, ranks)
        timed(step)
        seconds[name] = timed(step, steps) / steps
        step.step.graphs.release()
        del step
        _free()

    with first_rank(Layout(), model.device) as ranks:
        time("plain", plan, ranks)
        time("no_graphs", plan := replace(plan, graphs=False, first_recompute=None), ranks)
        shard(model, ranks)
        time("fsdp2", plan, ranks)
        time("fsdp2_kept_gathered", replace(plan, keep_gathered=True), ranks)
    plain = seconds.pop("plain")
    return {"plain_ms": round(plain * 1e3)} | {name: round(plain / each, 3) for name, each in seconds.items()}


def _free() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=("memory", "speed"))
    parser.add_argument("names", nargs="*", help=f"for memory: {', '.join(WORLDS)}; for speed: workloads")
    args = parser.parse_args()
    os.environ.setdefault("PYTORCH_ALLOC_CONF", "expandable_segments:True")  # as the commands do
    for name in args.names or (WORLDS if args.what == "memory" else TIMED):
        found = memory(*WORLDS[name], plan_for(*WORLDS[name])) if args.what == "memory" else speed(WORKLOADS[name])
        print(json.dumps({"name": name, **found}), flush=True)


if __name__ == "__main__":
    main()
