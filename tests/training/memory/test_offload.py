"""Activations and embeddings in host memory. On a CPU the copies are made too, at once."""

import gc
import weakref

import pytest
import torch

from liger_models import add_lora
from liger_models.training.memory import offload
from liger_models.training.memory.activations import Recompute, apply_recompute
from liger_models.training.memory.embeddings import is_mapped, mapped, movable_embeddings
from liger_models.training.memory.offload import Offloader
from tests.compare import gradients
from tests.tiny import IDS, build


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(offload, "BLOCK", 1024)  # so that tensors span several


def forward(offloader, values, inputs=1):
    layers, sent = [], []
    for index, x in enumerate(values):
        layers.append(offloader.for_layer(x, inputs, carry=index > 0))
        sent.append(layers[-1].send(x))
        layers[-1].end_forward()
    return layers, sent


def test_a_tensor_leaves_after_the_next_layer_and_returns_a_layer_ahead():
    values = [torch.randn(700) for _ in range(3)]
    layers, sent = forward(Offloader(), values)
    assert [each.data is not None for each in sent] == [False, False, True]
    layers[2].begin_backward()
    assert [each.data is not None for each in sent] == [False, True, True]
    assert all(torch.equal(each.get().view(x.dtype), x) for each, x in zip(sent, values, strict=True))


def test_no_more_is_sent_than_the_bus_and_the_host_allow():
    offloader, values = Offloader(), [torch.randn(128) for _ in range(4)]
    assert [each is not None for each in forward(offloader, values, 0.5)[1]] == [False, True, False, True]
    offloader.limit = 1024
    assert [each is not None for each in forward(offloader, values)[1]] == [True, True, False, False]


def test_views_share_a_copy_and_weights_stay():
    x, weight = torch.randn(8, 8), torch.nn.Parameter(torch.randn(8, 8))
    layer = Offloader().for_layer(x, 10, carry=False)
    assert layer.send(x) is layer.send(x.T) is not None
    assert layer.send(weight.T) is layer.send(torch.randn(4, 8, 8)[0]) is layer.send(torch.randn(8)) is None


def test_two_forward_passes_may_share_one_backward():
    model, offloader = build("qwen3", "cpu"), Offloader()

    def both():
        return gradients(model, sum(model(row, labels=row).loss for row in IDS.split(1)))

    expected = both()
    apply_recompute(model, Recompute(offloaded=20), offloader)
    assert all(map(torch.equal, both(), expected)) and (pinned := len(offloader._blocks))
    assert all(map(torch.equal, both(), expected)) and len(offloader._blocks) == pinned


def test_an_offloaded_tensor_changed_before_backward_is_an_error():
    model = build("llama", "cpu")
    apply_recompute(model, Recompute(offloaded=200))
    model.blocks()[0].mlp.register_forward_hook(lambda _, inputs, out: inputs[0].detach().zero_().sum() + out)
    with pytest.raises(RuntimeError, match="modified in place"):
        model(IDS, labels=IDS).loss.backward()


def test_a_mapped_table_keeps_its_memory_for_as_long_as_it_lives():
    host, weight = torch.arange(6.0).view(2, 3), torch.nn.Parameter(torch.empty(2, 3), requires_grad=False)
    weight.data, alive = mapped(host, weight.device), weakref.ref(host)
    del host
    gc.collect()
    assert is_mapped(weight) and alive() is not None and weight.sum() == 15
    weight.data = weight.clone()
    assert not is_mapped(weight) and alive() is None


@pytest.mark.parametrize(
    ("tied", "lora", "moves"),
    [
        (False, {}, True),
        (True, {}, False),
        (False, dict(modules_to_save=["embed_tokens"]), False),
        (False, dict(target_modules=["embed_tokens"], use_dora=True), False),
    ],
)
def test_only_an_embedding_whose_rows_are_looked_up_moves(tied, lora, moves):
    assert len(movable_embeddings(add_lora(build("llama", "cpu", tie_word_embeddings=tied), 2, **lora))) == moves


def test_what_the_driver_will_not_pin_is_not_offloaded(monkeypatch):
    def refuse(*_, **__):
        raise RuntimeError("CUDA error: out of memory")

    offloader, data = Offloader(), torch.empty(8, dtype=torch.uint8, device="meta")
    monkeypatch.setattr(torch, "empty", refuse)
    assert not offloader._reserve(8, data) and offloader.limit == 0
