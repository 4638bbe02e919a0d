"""What a layout is predicted to cost, against one real rank of a fake world; and the dry run that reports it."""

import re
from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks import one_rank, ours
from benchmarks.loop import write_model_files
from benchmarks.workloads import Workload, decoder
from liger_models.architectures import fusion
from liger_models.training import dry_run
from liger_models.training.job_plan import step_peak, with_gathered_weights
from liger_models.training.memory.measure import WORKSPACE, predict_peak, predict_reserved
from liger_models.training.memory.plan import StepPlan
from liger_models.training.memory.planner import make_plan
from liger_models.training.memory.settings import MemorySettings
from liger_models.training.optimizer import local
from liger_models.training.parallel import Layout, Ranks
from tests.training.runs import run

CPU = torch.device("cpu")
# Few tokens, so that FSDP2's buffers decide the peak, and not the CPU's kernels.
DENSE = Workload(decoder("qwen3", 512, 256, 1024, 6, 4, 2, 64, tie_word_embeddings=False), 1, 8)
EXPERTS = Workload(decoder("gpt_oss", 512, 256, 256, 4, 4, 2, 64, num_local_experts=16, num_experts_per_tok=2), 1, 8)


class Traffic(TorchDispatchMode):
    """The bytes that rings would send."""

    sent = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.namespace == "c10d" and "allreduce" in function.__name__:
            size = torch.distributed.ProcessGroup.unbox(args[1]).size()
            self.sent += 2 * args[0][0].nbytes * (size - 1) // size
        elif "all_to_all" in function.__name__:
            self.sent += args[0].nbytes * (len(args[2]) - 1) // len(args[2])
        elif function.namespace == "c10d":  # the output and the input differ by the other ranks' parts
            self.sent += abs(args[0].nbytes - args[1].nbytes)
        return function(*args, **(kwargs or {}))


def step_of(work, ranks, plan):
    model = one_rank.random_shards(work, ranks) if ranks.sharded else ours.build_model(work, "cpu")
    step, ids = one_rank.RankStep(work, model, plan, ranks), torch.randint(500, (1, work.length))
    step.step.optimizer.step = lambda **_: None  # on the CPU, it has temporaries of its own
    return step, step.collate({"input_ids": ids, "labels": ids})


@pytest.mark.parametrize(
    ("layout", "accumulate", "lora_rank", "keep_gathered"),
    [
        (Layout(1, 8), 1, 0, False),
        (Layout(2, 2, cp=2), 3, 0, False),
        (Layout(2, 4), 9, 8, True),
        (Layout(8, 1), 2, 8, False),
    ],
    ids=str,
)
def test_a_step_sends_the_predicted_bytes(layout, accumulate, lora_rank, keep_gathered):
    work = replace(DENSE, config=DENSE.config | {"num_hidden_layers": 2}, accumulate=accumulate, lora_rank=lora_rank)
    plan = StepPlan(work.length, micro_batches=accumulate, keep_gathered=keep_gathered)
    with one_rank.first_rank(layout, CPU) as ranks:
        step, batch = step_of(work, ranks, plan)
        with Traffic() as traffic:
            step(batch)
    predicted = dry_run.bytes_sent(one_rank.spec_for(work, layout), plan)
    assert sum(predicted.values()) == pytest.approx(traffic.sent, rel=1e-3)


@pytest.mark.parametrize(
    ("work", "layout", "keep_gathered"),
    [
        (DENSE, Layout(1, 8), False),
        pytest.param(replace(DENSE, accumulate=2), Layout(1, 8), False, marks=pytest.mark.slow),
        (DENSE, Layout(1, 8), True),
        pytest.param(EXPERTS, Layout(1, 8), False, marks=pytest.mark.slow),
        (EXPERTS, Layout(1, 8, ep=2), False),
    ],
)
def test_a_rank_takes_the_predicted_memory(work, layout, keep_gathered):
    plan = StepPlan(work.length, micro_batches=work.accumulate, keep_gathered=keep_gathered)
    with one_rank.first_rank(layout, CPU) as ranks:
        step, batch = step_of(work, ranks, plan)
        state = 3 * sum(local(param).nbytes for param in step.step.model.parameters())
        step.step.max_grad_norm = None
        with torch.profiler.profile(profile_memory=True) as profiler:
            step(batch)
    changes = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    peak = (
        torch.tensor([event.nbytes() for event in sorted(changes, key=lambda event: event.start_ns())]).cumsum(0).max()
    )
    assert predict_peak(one_rank.spec_for(work, layout), plan) - WORKSPACE == pytest.approx(state + int(peak), rel=0.1)


def test_a_plan_leaves_room_for_the_caches_of_fsdp2s_streams():
    work, layout = replace(DENSE, config=decoder("qwen3", 4096, 4096, 16384, 6, 32, 8, 128), length=8192), Layout(1, 2)
    spec = one_rank.spec_for(work, layout)
    budget = int(predict_peak(spec, StepPlan(work.length)) / 0.95)  # enough, if there were one cache
    plan = one_rank.plan_for(replace(work, memory=budget), layout)
    assert any(plan.recompute) and predict_reserved(spec, plan) <= 0.96 * budget


def test_keeping_weights_gathered_takes_no_trial_beyond_the_planners():
    spec, budget = one_rank.spec_for(DENSE, Layout(1, 2)), 2**34
    plan = make_plan(spec, MemorySettings(), budget=budget, host_budget=0, graphs=False)
    trials, kept = len(spec.trials), with_gathered_weights(plan, spec, budget, Ranks(CPU))
    assert kept.keep_gathered and step_peak(spec, kept, 0) == kept.peak_bytes and len(spec.trials) == trials


def test_projections_stay_fused_under_fsdp2(monkeypatch):
    project, joined = fusion.project, []
    monkeypatch.setattr(fusion, "project", lambda x, maps, **more: joined.append(len(maps)) or project(x, maps, **more))
    with one_rank.first_rank(Layout(1, 2), CPU) as ranks:
        step, batch = step_of(replace(DENSE, config=DENSE.config | {"num_hidden_layers": 1}), ranks, StepPlan())
        step(batch)
    assert joined == [3, 1, 2, 1]  # q, k and v; o; gate and up; down


def test_a_dry_run_suggests_the_smallest_copies_that_fit(tmp_path, capsys):
    """This model's weights take 1.5 GiB, and four times that with gradients and moments."""
    write_model_files(tmp_path, Workload(decoder("qwen3", 1024, 2048, 8192, 12, 16, 16, 128), 1, 8))

    def planned(**options):
        run(tmp_path, tmp_path / "run", dry_run=True, world_size=16, gradient_checkpointing=False, **options)
        text = capsys.readouterr().out
        return re.search(r"each of 16 GPUs, (.*?)\.", text)[1], re.search(r"Suggested: (.*?)\.|None fits", text)[1]

    assert planned(gpu_memory=4) == ("with FSDP2", "--dp-replicate-size 2")
    assert planned(gpu_memory=4, lora_r=8) == ("with a whole copy on each", "--dp-replicate-size 16")
    assert planned(gpu_memory=1.5, lora_r=8) == ("with FSDP2", "--dp-replicate-size 2")
    assert not (tmp_path / "run").exists()
