"""torch.compile(fullgraph=True) equals eager."""

import pytest
import torch

import liger_models
from liger_models.training.memory.activations import Recompute, apply_recompute
from tests.compare import assert_same_step
from tests.marks import BACKENDS, slow_where
from tests.parity.batches import arrange
from tests.tiny import TINY


def check(name, layout, device, compiler, lora=False, dtype=torch.float32, tolerance=1e-5, **more):
    torch.compiler.reset()
    model, (inputs, labels, _) = liger_models.from_config(TINY[name], dtype=dtype, device=device), arrange(name, layout)
    if lora:
        apply_recompute(liger_models.add_lora(model, 4), Recompute(1))
    inputs = {key: value.to(device) for key, value in (inputs | dict(labels=labels)).items()}  # a quarter are ignored
    compiled = torch.compile(model, fullgraph=True, backend=compiler)
    assert_same_step((model, compiled(**inputs, **more).loss), (model, model(**inputs, **more).loss), tolerance)


LAYOUTS = {"gemma3": "padded", "gpt_oss": "packed", "qwen3": "plain"}
MODELS = slow_where(lambda backend, name: backend == "reference" and name != "qwen3", BACKENDS, LAYOUTS)


@pytest.mark.parametrize("backend, name", MODELS, indirect=["backend"])
def test_the_whole_model_is_one_graph(backend, name, device):
    check(name, LAYOUTS[name], device, "aot_eager", lora=name == "qwen3")


@pytest.mark.slow
def test_the_delta_rules_kernels_are_in_the_graph(triton_backend, device):
    check("qwen3_5_text", "packed", device, "aot_eager")


def test_the_balance_loss_leaves_padding_out(device):
    check("qwen3_moe", "padded", device, "eager", output_router_logits=True)


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "layout"), [("qwen3", "padded"), ("gpt_oss", "packed")])
def test_with_inductor(name, layout):
    check(name, layout, "cuda", "inductor", tolerance=1e-4)
