"""Gradients that are summed over micro-batches."""

import numpy as np
import pytest
import torch
from torch.nn.utils import get_total_norm

import liger_models
from liger_models.data import Document, collate
from liger_models.kernels.optim.compensated_add import compensated_add
from liger_models.training import small_models
from liger_models.training.memory import gradients
from liger_models.training.objective import next_token_loss, to_device
from liger_models.training.optimizer import AdamW
from tests.training.steps import train_step


def summing_error(model, batches, **plan):
    """Of the whole gradient that the optimizer gets, against the float32 sum of each micro-batch's."""
    exact = {param: torch.zeros_like(param, dtype=torch.float32) for param in model.parameters()}
    for batch in batches:
        next_token_loss(model, to_device(batch, model.device), 1000)["loss"].backward()
        for param in exact:
            exact[param] += param.grad
            param.grad = None
    optimizer, errors = AdamW(model.named_parameters()), []
    optimizer.step = lambda **_: errors.extend(param.grad - total for param, total in exact.items())
    train_step(model, optimizer, batches, num_labels=1000, max_grad_norm=1.0, **plan)
    return (get_total_norm(errors) / get_total_norm(exact.values())).item()


def tiny_model(device):
    config = small_models.config("llama", {"vocab_size": 64, "num_hidden_layers": 1})
    return liger_models.from_config(config, dtype="bfloat16", device=device).train()


def draw_batches(count, distinct):
    rows = torch.randint(64, (distinct, 8)).numpy()
    return [collate([Document(rows[i % distinct], np.arange(8) > 0)]) for i in range(count)]


@pytest.mark.parametrize("count, distinct", [(8, 8), (8, 1), (9, 9), (17, 17), (256, 256), (64, 1)])
def test_bf16_gradients_sum_to_within_half_a_percent(count, distinct, device, monkeypatch):
    monkeypatch.setattr(gradients, "LARGE", 128 * 128)  # so that the model has tensors of both kinds
    assert summing_error(tiny_model(device), draw_batches(count, distinct)) < 0.005


@pytest.mark.gpu
def test_so_do_those_of_replayed_layers():
    model = tiny_model("cuda")
    assert summing_error(model, draw_batches(256, 256), tokens=8, micro_batches=256, graphs=True) < 0.005


def test_a_short_accumulation_takes_no_more_memory(monkeypatch):
    monkeypatch.setattr(gradients, "compensated_add", lambda *_: pytest.fail("a second sum was made"))
    model = tiny_model("cpu")
    metrics = train_step(model, AdamW(model.named_parameters()), draw_batches(8, 8), num_labels=56, max_grad_norm=1.0)
    assert metrics["grad_norm"] > 0


def test_a_compensated_sum_is_the_nearest_bf16(backend, device):
    terms = (torch.randn(100, 1001, device=device) + torch.linspace(-2, 2, 1001, device=device)).bfloat16()
    terms[50, :3] = torch.tensor([torch.nan, torch.inf, -torch.inf])
    total, remainder = torch.zeros_like(terms[0]), torch.zeros_like(terms[0], dtype=torch.int8)
    for term in terms:
        compensated_add(total, remainder, term)
    torch.testing.assert_close(total.float(), terms.float().sum(0), rtol=2**-8, atol=2e-3, equal_nan=True)


def test_a_small_gradient_does_not_keep_a_large_one_alive(device, monkeypatch):
    monkeypatch.setattr(gradients, "LARGE", 8)
    large, small = params = [torch.zeros(n, dtype=torch.bfloat16, device=device, requires_grad=True) for n in (8, 2)]
    with gradients.GradientSums(params, 10) as sums:
        small.grad = large.new_ones(10)[8:]
        sums.after_backward(1)
    assert small.grad.untyped_storage().nbytes() == 4 and small.grad.tolist() == [1, 1]
