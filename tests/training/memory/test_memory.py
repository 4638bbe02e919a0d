"""Each kind of recomputation changes no gradient, and the prediction of memory counts what it keeps."""

from dataclasses import replace

import pytest
import torch

import liger_models
from benchmarks.workloads import WORKLOADS
from liger_models.architectures.recompute import Recompute
from liger_models.training.fp8 import enable_fp8
from liger_models.training.memory import accumulation_plans, choose_recompute, predict_peak
from liger_models.training.optimizer import AdamW
from liger_models.training.step import train_step
from tests.compare import assert_close
from tests.test_model import IDS, build, gradients
from tests.training.allocations import count_step


@pytest.mark.parametrize(("name", "lora"), [("gemma3_text", False), ("olmo3", False), ("qwen3", True)])
def test_rebuilding_changes_no_gradient(name, lora, device, triton_backend):
    model, ids = build(name, device), IDS[:1].to(device)
    if lora:
        liger_models.add_lora(model, 4)
    expected = gradients(model, model(ids, labels=ids).loss)
    model.recompute_layers(0, mlps=1, norms=2, qkvs=1, offloaded=2)
    assert [block.rebuilt for block in model.blocks()][:2] == [("norm", "mlp", "qkv"), ("norm",)]
    for ours, plain in zip(gradients(model, model(ids, labels=ids).loss), expected, strict=True):
        assert_close(ours, plain, 1e-6)


@pytest.mark.parametrize("lora", [False, True])
def test_tiles_and_offloading_change_no_gradient(lora, device, monkeypatch):
    monkeypatch.setattr("liger_models.architectures.mlp.TILE_ROWS", 5)
    model, ids, rows = build("qwen3", device), IDS.to(device), []
    if lora:
        liger_models.add_lora(model, 4)
    expected = gradients(model, model(ids, labels=ids).loss)
    model.recompute_layers(2, tiled=2, offloaded=2)
    model.blocks()[0].mlp.up_proj.register_forward_hook(lambda _, args, out: rows.append(len(out)))
    for ours, plain in zip(gradients(model, model(ids, labels=ids).loss), expected, strict=True):
        assert_close(ours, plain, 1e-5)
    assert max(rows) == 5
    with pytest.raises(ValueError, match="only recomputed layers"):
        model.recompute_layers(1, tiled=2)


def test_a_weight_changed_before_backward_is_an_error(device, triton_backend):
    model, ids = build("llama", device), IDS[:1].to(device)
    model.recompute_layers(0, mlps=2, norms=2)
    loss = model(ids, labels=ids).loss
    model.blocks()[0].mlp.up_proj.weight.detach().zero_()
    with pytest.raises(RuntimeError, match="modified in place"):
        loss.backward()


def test_float32_adapters_on_a_bfloat16_base_train_under_autocast(device, backend):
    model, ids = liger_models.add_lora(build("llama", device).bfloat16(), 4), IDS[:1].to(device)
    for parameter in model.parameters():
        parameter.data = parameter.data.float() if parameter.requires_grad else parameter.data
    with torch.autocast(device, torch.bfloat16):
        loss = model(ids, labels=ids).loss
    found = gradients(model, loss)
    assert all(gradient.dtype == torch.float32 for gradient in found) and any(map(torch.any, found))


def test_the_matmul_accumulates_what_autograd_would(device, triton_backend):
    model, batches = build("llama", device), [dict(input_ids=row, labels=row) for row in IDS.to(device).split(1)]
    expected = gradients(model, sum(model(**batch, num_items_in_batch=14).loss for batch in batches))
    optimizer, calls = AdamW(model.named_parameters(), lr=0), []
    optimizer.step = optimizer.zero_grad = lambda **_: None
    model.blocks()[0].mlp.up_proj.weight.register_hook(calls.append)
    train_step(model, optimizer, batches, num_labels=14, max_grad_norm=None)
    assert len(calls) == 2
    for parameter, plain in zip(model.parameters(), expected, strict=True):
        assert_close(parameter.grad, plain, 1e-5)


def check_prediction(name, options, effort, tokens):
    """On the meta device, at published widths."""
    config = WORKLOADS[name].config | dict(num_hidden_layers=4)
    config |= dict(output_router_logits=True) if "balance" in options else {}
    work = replace(
        WORKLOADS[name],
        config=config,
        batch=1,
        length=tokens,
        accumulate=3 if "accumulate" in options else 1,
        lora_rank=16 * ("lora" in options),
        four_bit="4bit" in options,
    )
    low, clipped, predicted = "low" in options, "clip" in options, []
    plan = Recompute.at(effort, 4, offloaded=4 * low)

    def prepare(model):
        if "fp8" in options:
            enable_fp8(model)
        model.recompute_layers(*plan)
        model.lean_head = low
        predicted.append(predict_peak(model, tokens, plan, accumulate=work.accumulate, low_memory=low, clipped=clipped))
        return AdamW(model.named_parameters(), low_memory=low)

    lora = dict(target_modules=["all-linear", "lm_head"]) if "head" in options else {}
    counted = count_step(work, prepare, 1.0 if clipped else None, lora_dropout=0.1 * ("dropout" in options), **lora)
    assert predicted[0] == pytest.approx(counted, rel=0.05)


@pytest.mark.parametrize("effort", [0, 6, 16])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, "") for name in ["qwen3-8b", "gemma3-1b", "olmo3-7b", "qwen3-30b-a3b-6l"]),
        *(("qwen3-8b", options) for options in ["lora", "lora 4bit", "lora dropout"]),
        ("gpt-oss-20b-4l", "lora balance"),
    ],
)
def test_the_prediction_counts_what_a_step_allocates(name, options, effort):
    check_prediction(name, options, effort, 65536)  # enough tokens for the activations to outweigh the weights


@pytest.mark.parametrize(
    ("name", "options", "effort", "tokens"),
    [
        ("gemma3-1b", "low", 12, 8192),
        ("olmo3-7b", "low", 16, 32768),
        ("qwen3-8b", "low clip", 12, 2048),
        ("qwen3-8b", "low accumulate", 12, 8192),
        ("olmo3-7b", "fp8", 0, 32768),
        ("qwen3-8b", "lora head", 0, 8192),
        ("qwen3-8b", "lora", 20, 32768),
    ],
)
def test_the_prediction_counts_the_other_modes(name, options, effort, tokens):
    check_prediction(name, options, effort, tokens)


def test_the_large_jobs_are_predicted_to_fit():
    long = WORKLOADS["qwen3-8b-lora-128k"]
    model = liger_models.from_config(long.config, dtype=torch.bfloat16, device="meta")
    plan = choose_recompute(model, 8192, budget=40 * 2**30, low_memory=True, offloaded=36)
    assert plan.layers == 0 and predict_peak(model, 8192, plan, low_memory=True) < 0.96 * 40 * 2**30
    plan = choose_recompute(liger_models.add_lora(model, 16), long.length, budget=78 * 2**30)
    half, most, whole = (predict_peak(model, long.length * n // 4, plan) for n in (2, 3, 4))
    assert plan.tiled and whole < 0.96 * 78 * 2**30 and whole - most == pytest.approx(most - half, rel=0.01)


def test_the_least_recomputation_that_fits_is_chosen():
    model = liger_models.from_config(WORKLOADS["qwen3-8b"].config, dtype=torch.bfloat16, device="meta")
    plans = [choose_recompute(model, 8192, budget=gib * 2**30) for gib in (100, 78, 68, 1)]
    assert plans[0] == Recompute() and plans[3] == Recompute(36, 36, 36, 36)
    assert plans[1].mlps == 0 < plans[1].norms and plans[2].layers == 0 < plans[2].mlps
    assert predict_peak(model, 8192, plans[2]) < 68 * 2**30
    assert Recompute(2, 5, 36).describe(36) == "2 of 36 layers, the MLPs and norms of 3 more, the norms of 31 more"


def test_the_first_micro_batch_recomputes_less_and_still_fits():
    work = WORKLOADS["qwen3-8b-accumulated"]
    work = replace(work, config=work.config | dict(num_hidden_layers=8, vocab_size=1024), memory=15 * 2**30)
    seen = []

    def prepare(model):
        shape = dict(budget=work.memory, accumulate=work.accumulate)
        model.recompute_plans = accumulation_plans(model, 8192, choose_recompute(model, 8192, **shape), **shape)
        model.register_forward_pre_hook(lambda *_: seen.append(sum(len(block.rebuilt) for block in model.blocks())))
        return AdamW(model.named_parameters())

    assert count_step(work, prepare) <= 0.97 * work.memory
    assert seen[0] < seen[1] == seen[2]


def test_changing_the_plan_between_micro_batches_changes_no_weight(device):
    results = []
    for plans in ((), (Recompute(norms=1), Recompute(layers=1, mlps=2))):
        torch.manual_seed(0)
        model = build("qwen3", device).train()
        model.recompute_plans, optimizer = plans, AdamW(model.named_parameters())
        for _ in range(2):
            batches = [dict(input_ids=row, labels=row) for row in IDS.split(1)]
            found = train_step(model, optimizer, batches, num_labels=14, max_grad_norm=1.0)
        results.append([found["grad_norm"], *(state["exp_avg"] for state in optimizer.state.values())])
    assert model.recomputing == plans[1]
    for planned, plain in zip(*results, strict=True):
        assert_close(planned, plain, 1e-5)
