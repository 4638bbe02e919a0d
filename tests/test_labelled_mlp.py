"""The last layer's MLP runs on the labelled tokens alone, unless something else could read its output."""

import pytest
import torch

from liger_models.architectures.mlp import MLP
from liger_models.data.padding import pad
from liger_models.training.memory.activations import Recompute, apply_recompute
from tests.compare import assert_close
from tests.tiny import IDS, build

SHIFTED = IDS.roll(-1).masked_fill(~torch.isin(torch.arange(8), torch.tensor([4, 6])), -100)
BATCH = {"input_ids": IDS, "shift_labels": SHIFTED, "label_index": (SHIFTED.flatten() != -100).nonzero()[:, 0]}


@pytest.fixture
def rows(monkeypatch):
    """The tokens that each MLP gets."""
    found, compute = [], MLP.compute
    monkeypatch.setattr(MLP, "compute", lambda self, x: found.append(len(x)) or compute(self, x))
    return found


@pytest.mark.parametrize(("name", "recomputed"), [("qwen3", 0), ("gemma3_text", 99), ("olmo2", 0)])
def test_the_step_is_the_same(name, recomputed, rows):
    model = build(name)
    apply_recompute(model, Recompute(layers=recomputed))
    whole = model(**BATCH, output_hidden_states=True).loss
    assert set(rows) == {16}
    ours = model(**pad(BATCH, 16, 6, 16)).loss  # the padding repeats a token
    assert rows[-2:] == [16, 6]
    for a, b in zip(*([loss, *torch.autograd.grad(loss, model.parameters())] for loss in (ours, whole)), strict=True):
        assert_close(a, b, 1e-5)


@pytest.mark.parametrize("name", ["model", "model.norm", "model.layers.1", "model.layers.1.mlp.down_proj"])
def test_a_hook_sees_every_token(name, rows):
    model = build(num_hidden_layers=2)
    model.get_submodule(name).register_forward_hook(lambda *_: None)
    model(**BATCH)
    assert rows == [16, 16]
