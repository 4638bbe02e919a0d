"""Each kind of recomputation changes no gradient."""

import pytest
import torch

import liger_models
from liger_models.architectures.decoder import checkpointed
from liger_models.training.memory.activations import Recompute, apply_recompute
from liger_models.training.optimizer import AdamW
from tests.compare import assert_close, gradients
from tests.tiny import IDS, build
from tests.training.steps import train_step


@pytest.mark.parametrize(("name", "lora"), [("gemma3_text", False), ("olmo3", False), ("qwen3", True)])
def test_recomputing_labelled_outputs_changes_no_gradient(name, lora, device, triton_backend):
    model, ids = build(name, device), IDS[:1].to(device)
    if lora:
        liger_models.add_lora(model, 4)
    expected = gradients(model, model(ids, labels=ids).loss)
    apply_recompute(model, Recompute(0, mlps=1, norms=2, qkvs=1, offloaded=2))
    assert [block.wrapper.kinds for block in model.blocks()[:2]] == [("norm", "mlp", "qkv", "output"), ("norm",)]
    loss, trained = model(ids, labels=ids).loss, [param for param in model.parameters() if param.requires_grad]
    for _ in range(1 + lora):  # a second backward finds that the first has overwritten the MLP's projections
        for ours, plain in zip(torch.autograd.grad(loss, trained, retain_graph=True), expected, strict=True):
            assert_close(ours, plain, 1e-6)


@pytest.mark.parametrize(("lora", "backend"), [(False, "reference"), (True, "triton")])
def test_tiles_and_offloading_change_no_gradient(lora, backend, device, monkeypatch):
    monkeypatch.setenv("LIGER_MODELS_BACKEND", backend)
    monkeypatch.setattr("liger_models.training.memory.activations.TILE_TOKENS", 5)
    model, ids, rows = build("qwen3", device), IDS.to(device), []
    if lora:
        liger_models.add_lora(model, 4)
    expected = gradients(model, model(ids, labels=ids).loss)
    apply_recompute(model, Recompute.at(9, 2, offloaded=2))
    model.blocks()[0].mlp.down_proj.register_forward_hook(lambda _, args, out: rows.append(len(out)))
    for ours, plain in zip(gradients(model, model(ids, labels=ids).loss), expected, strict=True):
        assert_close(ours, plain, 1e-5)
    assert max(rows) == 5


def test_a_weight_changed_before_backward_is_an_error(device, triton_backend):
    model, ids = build("llama", device), IDS[:1].to(device)
    apply_recompute(model, Recompute(0, mlps=2, norms=2))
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


def test_changing_the_plan_between_micro_batches_changes_no_weight(device):
    results = []
    for plan in ({}, dict(first_recompute=Recompute(norms=1), recompute=Recompute(layers=1, mlps=2))):
        torch.manual_seed(0)
        model = build("qwen3", device).train()
        optimizer = AdamW(model.named_parameters())
        for _ in range(2):
            batches = [dict(input_ids=row, labels=row) for row in IDS.split(1)]
            found = train_step(model, optimizer, batches, num_labels=14, max_grad_norm=1.0, **plan)
        results.append([found["grad_norm"], *(state["exp_avg"] for state in optimizer.state.values())])
    assert model.blocks()[0].wrapper is checkpointed
    for planned, plain in zip(*results, strict=True):
        assert_close(planned, plain, 1e-5)
