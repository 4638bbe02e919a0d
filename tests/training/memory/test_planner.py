"""What the planner chooses, for published sizes on the meta device."""

from dataclasses import replace

import pytest
import torch

from benchmarks.ours import build_model, plan_for, step_spec
from benchmarks.workloads import WORKLOADS, Workload
from liger_models.training.memory.activations import Recompute
from liger_models.training.memory.allocations import Allocations
from liger_models.training.memory.measure import WORKSPACE, peak_bound, predict_peak
from liger_models.training.memory.plan import StepPlan
from liger_models.training.memory.planner import make_plan
from liger_models.training.parallel import Layout
from liger_models.training.settings import TrainSettings
from liger_models.training.step import TrainStep
from tests.tiny import TINY

GIB = 2**30


def shortened(name, layers=4, **changes):
    work = WORKLOADS[name]
    return replace(work, config=work.config | dict(num_hidden_layers=layers, vocab_size=1024), **changes)


def spec_of(work, low_memory=False, fp8=False, **changes):
    return replace(step_spec(work, build_model(work, "meta", fp8), low_memory), **changes)


def planned(spec, gib=78, host_budget=64 * GIB, **settings):
    return make_plan(
        spec, TrainSettings("a/b", **settings), budget=int(gib * GIB), host_budget=host_budget, graphs=True
    )


def test_allocations_count_live_storages_once():
    known = torch.empty(100, device="meta")
    with Allocations([known]) as counted:
        first = known + 1
        view, _ = first[:10], known.add_(1)
        del first
        for _ in range(2):  # the second product comes from the cache of results
            assert (view[:, None] @ view[None]).shape == (10, 10)
    assert (counted.total, counted.peak) == (400, 800)


@pytest.mark.parametrize(("count", "low_memory"), [(1, False), (1, True), (3, False), (10, False)])
def test_one_counted_micro_batch_predicts_a_whole_step(count, low_memory):
    work = shortened("qwen3-8b", 2)
    plan = StepPlan(8192, micro_batches=count, update_in_backward=low_memory)
    with Allocations() as counted:
        spec = spec_of(work, low_memory)
        TrainStep(spec.model, spec.optimizer, plan, max_grad_norm=1.0)([spec.example(8192)] * count, 1)
    assert predict_peak(spec, plan) - WORKSPACE == pytest.approx(counted.peak, rel=0.02)


@pytest.mark.parametrize(
    ("name", "low_memory", "gib"),
    [("olmo3-7b", False, 74.3), ("gpt-oss-20b-4l", True, 21.4), ("llama-3.2-1b", True, 6.9)],
)
def test_predictions_are_near_the_peaks_on_an_h200(name, low_memory, gib):
    assert plan_for(WORKLOADS[name], 78 * GIB, low_memory=low_memory).peak_bytes / GIB == pytest.approx(gib, rel=0.04)


@pytest.mark.parametrize(("effort", "layers"), [(0, 4), (3, 4), (6, 4), (11, 4), (38, 12)])
def test_the_least_recomputation_that_fits_is_chosen(effort, layers):
    spec = spec_of(shortened("qwen3-8b-lora", layers, length=8192))
    peak = predict_peak(spec, StepPlan(8192, recompute=Recompute.at(effort, layers)))
    plan = planned(spec, (peak + 2**20) / 0.96 / GIB, cuda_graphs=False, activation_offloading=False)
    assert plan.recompute == Recompute.at(effort, layers) and plan.peak_bytes == peak


def test_fp8_codes_are_kept_only_in_spare_memory():
    work = shortened("qwen3-30b-a3b-6l", 2, batch=8)
    spec = step_spec(work, build_model(work, "meta", fp8=True), False)
    kept = planned(spec, cuda_graphs=False)
    plain = planned(spec, kept.peak_bytes / 0.9 / GIB, cuda_graphs=False)
    assert kept.keep_codes and not plain.keep_codes and not any(plain.recompute)
    assert 0 < kept.peak_bytes - plain.peak_bytes <= 2 * (128 * 3 * 768 * 2048 + 32768 * 4096 + 9216 * 2048)


def test_a_base_held_in_fp8_leaves_the_head_in_fp8():
    assert not planned(spec_of(shortened("qwen3-8b-lora", 1), fp8=True)).low_memory_loss


def test_a_long_sequence_gets_tiles_and_memory_grows_linearly():
    spec = spec_of(shortened("qwen3-8b-lora-128k", 2))
    for settings in ({}, dict(gradient_checkpointing=True)):
        plan = planned(spec, 22, **settings)
        assert plan.recompute.tiled == 2 and plan.peak_bytes < 22 * GIB
    half, most, whole = (predict_peak(spec, replace(plan, tokens=plan.tokens * n // 4)) for n in (2, 3, 4))
    assert whole - most == pytest.approx(most - half, rel=0.01)


def test_the_first_micro_batch_recomputes_less_and_still_fits():
    spec = spec_of(shortened("qwen3-8b-accumulated", 8))
    plan = planned(spec, 15)
    assert sum(plan.first_recompute) < sum(plan.recompute)
    assert predict_peak(spec, StepPlan(8192, recompute=plan.first_recompute)) <= 0.96 * 15 * GIB


def test_offloading_comes_before_recomputing_mlps_but_not_on_several_ranks():
    spec = spec_of(shortened("qwen3-8b-lora", 8))
    gib = predict_peak(spec, StepPlan(4096, recompute=Recompute(norms=8))) / 0.96 / GIB - 0.2
    plan = planned(spec, gib, cuda_graphs=False)
    assert plan.recompute.offloaded and plan.embeddings_on_host and not plan.recompute.mlps
    assert plan.peak_bytes <= 0.96 * gib * GIB
    for other in (
        planned(replace(spec, layout=Layout(dp_replicate=2)), gib, cuda_graphs=False),
        planned(spec, gib, cuda_graphs=False, activation_offloading=False),
    ):
        assert other.recompute.mlps and not (other.recompute.offloaded or other.embeddings_on_host)


@pytest.mark.parametrize(
    ("name", "gib"),
    [
        ("qwen3-8b-qlora", 7),
        pytest.param("gpt-oss-20b-qlora", 14.5, marks=pytest.mark.slow),
        pytest.param("qwen3-8b-lora-128k", 40, marks=pytest.mark.slow),
    ],
)
def test_recomputing_fits_small_cards(name, gib):
    spec = spec_of(WORKLOADS[name])
    assert planned(spec, 78 if "qlora" in name else gib, 42 * GIB, gradient_checkpointing=True).peak_bytes < gib * GIB


@pytest.mark.parametrize(("host", "whole"), [(0, 4), (6, 2), (12, 1)])
def test_low_memory_keeps_attentions_output_in_a_long_sequence_if_the_host_has_room(host, whole):
    spec, settings = spec_of(shortened("qwen3-8b-lora-128k")), TrainSettings("a/b", low_memory=True)
    plan = make_plan(spec, settings, budget=None, host_budget=host * GIB + 2**23, graphs=False)
    assert (plan.recompute.layers, plan.recompute.tiled) == (whole, 4)


def test_a_step_that_plainly_fits_gets_the_same_plan_without_a_trial():
    spec = spec_of(shortened("llama-3.2-1b"))
    unbounded = planned(spec)
    plan = planned(replace(spec, plain=True, objective=None))
    assert plan == replace(unbounded, peak_bytes=plan.peak_bytes) and plan.peak_bytes > unbounded.peak_bytes


def test_each_rank_holds_its_shard():
    spec, plan = spec_of(shortened("qwen3-8b", 16)), StepPlan(128)
    assert 1 / 8 < predict_peak(replace(spec, layout=Layout(dp_shard=8)), plan) / predict_peak(spec, plan) < 1 / 5


def test_offloading_stays_within_the_hosts_memory():
    spec = spec_of(shortened("qwen3-8b"), low_memory=True)
    budgets = (2**26 - 1, 2**27, 2**30)  # a layer's input takes 2**26, and the bus hides nearly three of them
    assert [planned(spec, host_budget=each, low_memory=True).recompute.offloaded for each in budgets] == [0, 2, 11]


@pytest.mark.parametrize(
    ("name", "spec", "settings", "graphs"),
    [
        ("qwen3-0.6b", dict(fill=0.6), {}, True),
        ("qwen3-0.6b", dict(fill=0.6), dict(gradient_checkpointing=True), True),
        ("qwen3-0.6b", {}, dict(cuda_graphs=False), False),
        ("qwen3-0.6b", dict(balance_loss=True), {}, False),
        ("qwen3-0.6b", dict(layout=Layout(dp_shard=2)), {}, False),
        ("qwen3-0.6b", dict(layout=Layout(dp_replicate=2)), {}, True),
        ("qwen3-8b", dict(fill=0.6), {}, False),  # the GPU is the slower, so padding would only cost
        ("qwen3-8b", {}, {}, True),
        ("qwen3-8b", dict(fill=0.6, fp8=True), {}, True),
        ("llama-3.2-1b", {}, dict(low_memory=True), True),  # a slow host would keep the GPU waiting
        ("llama-3.2-1b", dict(fill=0.9), dict(low_memory=True), False),
        ("llama-3.2-1b", dict(batches=2), dict(gradient_checkpointing=True), False),
        ("olmo3-7b", {}, dict(low_memory=True), False),
    ],
)
def test_graphs_are_used_where_they_save_more_than_padding_costs(name, spec, settings, graphs):
    assert planned(spec_of(shortened(name), **spec), **settings).graphs == graphs


def test_graphs_for_a_slow_host_never_split_a_batch():
    spec = spec_of(shortened("qwen3-8b-lora", length=6144), longest_example=1024)
    eager = planned(spec, gradient_checkpointing=False, cuda_graphs=False)
    plan = planned(spec, eager.peak_bytes / 0.95 / GIB, gradient_checkpointing=False)
    assert plan.token_limit is None and not plan.graphs


def test_recomputation_is_described_level_by_level():
    assert Recompute(2, 5, 36).describe(36) == "2 of 36 layers, the MLPs and norms of 3 more, the norms of 31 more"


@pytest.mark.parametrize("name", TINY)
def test_every_family_is_counted_at_every_level(name):
    work = Workload(TINY[name], 1, 16384)
    layers, spec = len(build_model(work, "meta").model.decoder.layers), spec_of(work)
    peaks = [predict_peak(spec, StepPlan(16384, recompute=Recompute.at(level * layers, layers))) for level in range(6)]
    assert min(peaks) > WORKSPACE and (layers == 1 or peaks[4] < peaks[0])
    assert peaks[0] < peak_bound(replace(spec, plain=True), StepPlan(16384))


def test_no_graph_updates_weights_in_a_step_of_several_micro_batches():
    spec = spec_of(shortened("qwen3-8b-accumulated"), low_memory=True)
    plan = planned(spec, low_memory=True, gradient_checkpointing=False, activation_offloading=False)
    assert plan.update_in_backward and plan.micro_batches == 4 and not plan.graphs
