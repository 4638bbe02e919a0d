"""Each kind of recomputation changes no gradient, and the prediction of memory counts what it keeps."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

import liger_models
from benchmarks.workloads import WORKLOADS
from liger_models.architectures.recompute import Recompute
from liger_models.lora import quantize_base
from liger_models.training.memory import choose_recompute, predict_peak
from liger_models.training.optimizer import AdamW
from liger_models.training.step import train_step
from tests.compare import assert_close
from tests.test_model import IDS, build, gradients


@pytest.mark.parametrize(("name", "lora"), [("gemma3_text", False), ("olmo3", False), ("qwen3", True)])
def test_rebuilding_changes_no_gradient(name, lora, device, triton_backend):
    model, ids = build(name, device), IDS[:1].to(device)
    if lora:
        liger_models.add_lora(model, 4)
    expected = gradients(model, model(ids, labels=ids).loss)
    model.recompute_layers(0, mlps=1, norms=2)
    assert [block.rebuilt for block in model.blocks()][:2] == [("norm", "mlp"), ("norm",)]
    for ours, plain in zip(gradients(model, model(ids, labels=ids).loss), expected, strict=True):
        assert_close(ours, plain, 1e-6)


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


class Allocations(TorchDispatchMode):
    """The most bytes that tensors made inside it hold at once."""

    def __init__(self):
        super().__init__()
        self.live, self.peak = WeakIdKeyDictionary(), 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor):
                self.live[tensor.untyped_storage()] = tensor.untyped_storage().nbytes()
        self.peak = max(self.peak, sum(self.live.values()))
        return result


@pytest.mark.parametrize("effort", [0, 6, 12])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, "") for name in ["qwen3-8b", "gemma3-1b", "olmo3-7b", "qwen3-30b-a3b-6l"]),
        *(("qwen3-8b", options) for options in ["lora", "lora 4bit", "lora dropout"]),
        ("gpt-oss-20b-4l", "lora balance"),
    ],
)
def test_the_prediction_counts_what_a_step_allocates(name, options, effort, triton_backend, monkeypatch):
    """On the meta device, at published widths, with enough tokens for the activations to outweigh the weights."""
    monkeypatch.setattr("triton.runtime.jit.JITFunction.run", lambda *_, **__: None)
    monkeypatch.setattr("triton.runtime.interpreter.InterpretedFunction.run", lambda *_, **__: None)
    monkeypatch.setattr("liger_models.kernels.head.add_product", lambda *_, **__: None)  # as on CUDA
    tokens, plan = 65536, Recompute.at(effort, 4)
    config = WORKLOADS[name].config | dict(num_hidden_layers=4)
    config |= dict(output_router_logits=True) if "balance" in options else {}
    with Allocations() as allocations, torch.device("meta"):
        model = liger_models.from_config(config, dtype=torch.bfloat16, device="meta").train()
        if "4bit" in options:
            quantize_base(model)
        if "lora" in options:
            liger_models.add_lora(model, 16, lora_dropout=0.1 * ("dropout" in options))
        model.recompute_layers(*plan)
        optimizer, ids = AdamW(model.named_parameters()), torch.zeros(1, tokens, dtype=torch.int64)
        batch = dict(input_ids=ids, position_ids=ids, shift_labels=ids, label_index=ids[0])
        allocations.peak = 0
        train_step(model, optimizer, [batch], num_labels=tokens, max_grad_norm=None)
    assert predict_peak(model, tokens, plan) == pytest.approx(allocations.peak, rel=0.05)


def test_the_least_recomputation_that_fits_is_chosen():
    model = liger_models.from_config(WORKLOADS["qwen3-8b"].config, dtype=torch.bfloat16, device="meta")
    plans = [choose_recompute(model, 8192, budget=gib * 2**30) for gib in (100, 78, 68, 1)]
    assert plans[0] == (0, 0, 0) and plans[3] == (36, 36, 36)
    assert plans[1].mlps == 0 < plans[1].norms and plans[2].layers == 0 < plans[2].mlps
    assert predict_peak(model, 8192, plans[2]) < 68 * 2**30
    assert Recompute(2, 5, 36).describe(36) == "2 of 36 layers, the MLPs and norms of 3 more, the norms of 31 more"
