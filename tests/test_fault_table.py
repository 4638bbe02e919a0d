"""Known faults that cross modules: the current device, the cost of frozen weights, and ties from start to end."""

from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file
from torch.utils.flop_counter import FlopCounterMode

import liger_models
from liger_models import functional as ops
from liger_models.kernels.runtime import launch
from tests.tiny import TINY


@pytest.mark.parametrize("index", [0, 1])
def test_a_kernel_is_launched_on_its_tensors_device(index, monkeypatch):
    """Two devices are simulated: Triton launches on whichever is current."""
    current, launched = [0], []

    @contextmanager
    def device_index(chosen):
        current.append(chosen)
        yield
        current.pop()

    monkeypatch.setattr(torch.accelerator, "current_device_index", lambda: current[-1])
    monkeypatch.setattr(torch.accelerator, "device_index", device_index)
    kernel = SimpleNamespace(run=lambda *_, **__: launched.append(current[-1]))
    launch(kernel, (1,), SimpleNamespace(device=torch.device("cuda", index), is_cuda=True, is_meta=False))
    assert (launched, current) == ([index], [0])


@pytest.mark.parametrize(("train_hidden", "train_head"), [(True, True), (True, False), (False, True), (False, False)])
def test_a_frozen_tensor_costs_no_matrix_product(train_hidden, train_head):
    hidden, head = torch.randn(6, 8, requires_grad=train_hidden), torch.randn(10, 8, requires_grad=train_head)
    in_place = {torch.ops.aten.addmm_: lambda _, a, b, **__: 2 * a[0] * a[1] * b[1]}
    with FlopCounterMode(display=False, custom_mapping=in_place) as counter:
        loss = ops.linear_cross_entropy(hidden, head, torch.arange(6))
        if loss.requires_grad:
            loss.backward()
    assert counter.get_total_flops() == (1 + train_hidden + train_head) * 2 * 6 * 8 * 10


def test_a_tie_survives_meta_init_a_step_a_save_and_a_load(tmp_path):
    model = liger_models.from_config(TINY["qwen3"], device="meta").materialize("cpu")
    before, ids = model.lm_head.weight.detach().clone(), torch.arange(8)[None]
    model(ids, labels=ids).loss.backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    model.save_pretrained(tmp_path)
    loaded = liger_models.from_hub(tmp_path, device="cpu")
    assert all(each.lm_head.weight is each.get_input_embeddings().weight for each in (model, loaded))
    assert torch.equal(loaded.lm_head.weight, model.lm_head.weight) and not torch.equal(loaded.lm_head.weight, before)
    assert "lm_head.weight" not in load_file(tmp_path / "model.safetensors")
