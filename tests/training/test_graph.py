"""Replayed layers give the gradients of plain ones. Without a GPU, a replay is imitated by running the pass again."""

import math
from contextlib import nullcontext
from functools import partial

import pytest
import torch

import liger_models
from benchmarks.workloads import WORKLOADS
from liger_models.architectures.recompute import Recompute
from liger_models.training import graph, replay
from liger_models.training.optimizer import AdamW
from liger_models.training.step import next_token_loss, to_device, train_step
from tests.compare import assert_close
from tests.parity.test_families import arrange
from tests.tiny import TINY
from tests.training.memory.test_low_memory import tensors
from tests.training.runs import run


def imitate(passes):
    def recording(run):
        kept = [tensor.clone() for tensor in run()]
        return (lambda: [static.copy_(new) for static, new in zip(kept, run(), strict=True)]), kept

    return list(map(recording, passes)), 0


@pytest.mark.parametrize(("name", "variant"), [("gemma3", ""), ("gpt_oss", ""), ("qwen3", "lora"), ("olmo3", "rows")])
def test_replays_accumulate_the_same_gradients(name, variant, device, monkeypatch):
    if device == "cpu":
        monkeypatch.setattr(graph, "_record", imitate)
    model = liger_models.from_config(TINY[name], device=device).train()
    if variant == "lora":
        liger_models.add_lora(model, 4)
    batches = [arrange(name, layout) for layout in ("padded", "packed", "plain")]
    batches = [
        {key: x.to(device) for key, x in (inputs | dict(labels=labels)).items()} for inputs, labels, _ in batches
    ]
    length = batches[-1]["input_ids"].shape[1] if variant == "rows" else None
    if length:
        batches = [batches[-1], {key: batches[-1][key][1:] for key in ("input_ids", "labels")}]

    def step():
        model.zero_grad()
        losses = []
        for batch in batches:
            losses.append(model(**batch).loss)
            losses[-1].backward()
        return torch.stack(losses).detach(), torch.cat(
            [p.grad.flatten() for p in model.parameters() if p.requires_grad]
        )

    expected = step()
    with graph.replaying(model, 3 + max(batch["input_ids"].numel() for batch in batches), length):
        if device == "cuda":
            monkeypatch.setattr(model.model.decoder, "run_layers", None)  # nothing but replays from here on
        for found, plain in zip((*step(), *step()), 2 * expected, strict=True):
            assert_close(found, plain, 1e-5)
    assert model.model.decoder.replay is None


@pytest.mark.parametrize(
    ("name", "rank", "max_norm"), [("gemma3", 0, math.inf), ("gpt_oss", 0, None), ("qwen3", 4, math.inf)]
)
def test_replayed_updates_follow_the_schedule_and_stop_at_a_bad_step(name, rank, max_norm, device, monkeypatch):
    if device == "cpu":
        monkeypatch.setattr(graph, "_record", imitate)
    inputs, labels, _ = arrange(name, "packed")
    batch, results = inputs | dict(labels=labels), []

    def bad(*args):
        return {"loss": next_token_loss(*args)["loss"] * math.nan}

    for replayed in (False, True):
        torch.manual_seed(0)
        model = liger_models.from_config(TINY[name], device=device).train()
        if rank:
            liger_models.add_lora(model, rank)
        layers = model.config.text.num_hidden_layers
        model.recompute_layers(*Recompute.at(3 * layers, layers, offloaded=layers))
        optimizer = AdamW(model.named_parameters(), weight_decay=0.1, low_memory=True, shared_norm=max_norm and 0.1)
        factor = torch.ones((), device=device)
        next(p for p in model.blocks()[-1].parameters() if p.requires_grad and p.ndim > 1).register_hook(factor.mul)
        step = partial(train_step, model, optimizer, [batch], num_labels=9, max_grad_norm=max_norm)
        scope = graph.replaying(model, labels.numel(), None, optimizer, measured=bool(max_norm))
        with scope if replayed else nullcontext():
            if replayed and device == "cuda":
                monkeypatch.setattr(model.model.decoder, "run_layers", None)
            found = []
            for rate in (1e-3, 0.0, 3e-3):
                for group in optimizer.param_groups:
                    group["lr"] = rate
                found += step().values()
            before = tensors(optimizer)
            step(objective=bad)
            assert all(map(torch.equal, tensors(optimizer), before))
            results.append([torch.stack(found), torch.cat([p.detach().flatten() for p in optimizer.state])])
            if max_norm:  # a layer's bad gradient also stops the updates that come after the layers'
                factor.fill_(math.nan)
                assert step()["grad_norm"].isnan() and all(x.isfinite().all() for x in tensors(optimizer))
                assert torch.equal(next(iter(optimizer.state)), before[0])
            if replayed:
                with pytest.raises(RuntimeError, match="needs the optimizer's backward"):
                    model(**to_device(batch, model.device)).loss.backward()
    for found, plain in zip(*results, strict=True):
        assert_close(found, plain, 1e-5)


@pytest.mark.parametrize("mode", [dict(gradient_accumulation_steps=2), dict(low_memory=True)])
def test_a_run_replays_unless_told_not_to(mode, pretrained, tmp_path, capsys, monkeypatch):
    start = pretrained("llama")
    monkeypatch.setattr(graph, "_record", imitate)
    monkeypatch.setattr(replay, "gpu_has_room", lambda *_: True)
    lines = []
    for graphs in (False, True):
        options = dict(cuda_graphs=graphs, max_steps=2, packing=True, **mode)
        lines.append(run(start, tmp_path / str(graphs), **options).metrics[-1])
        assert ("replayed as CUDA graphs" in capsys.readouterr().out) == graphs
    assert all(lines[1][key] == pytest.approx(lines[0][key], rel=1e-5) for key in ("loss", "grad_norm"))


@pytest.mark.parametrize(
    ("options", "graphed"),
    [
        ({}, True),
        (dict(lora_r=4, lora_target_modules=("lm_head",)), False),
        (dict(lora_r=4, lora_dropout=0.1), False),
        (dict(gradient_checkpointing=1), False),
        (dict(activation_offloading=True), False),
        (dict(low_memory=True), True),
    ],
)
def test_a_dry_run_promises_graphs_only_to_a_run_that_gets_them(
    options, graphed, pretrained, tmp_path, capsys, monkeypatch
):
    start = pretrained("qwen3")
    monkeypatch.setattr(replay, "gpu_has_room", lambda *_: True)
    run(start, tmp_path, dry_run=True, packing=True, **options)
    assert ("CUDA graphs (this run)" in capsys.readouterr().out) == graphed


@pytest.mark.parametrize(
    ("name", "tokens", "accumulate", "graphed"),
    [("hunyuan-1.8b", 2048, 1, True), ("hunyuan-1.8b", 2048, 2, False), ("qwen3-8b", 8192, 1, False)],
)
def test_low_memory_pays_for_graphs_only_if_they_are_cheap_and_the_layers_small(name, tokens, accumulate, graphed):
    model = liger_models.from_config(WORKLOADS[name].config, dtype=torch.bfloat16, device="meta")
    layers = len(model.blocks())
    model.recompute_layers(*Recompute.at(3 * layers, layers, offloaded=layers))
    assert replay.worth_the_memory(model, tokens, low_memory=True, accumulate=accumulate) == graphed
