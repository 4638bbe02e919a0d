"""The public step, against a plain loop with torch's AdamW."""

import copy
import math

import pytest
import torch
import transformers

from liger_models import AdamW, PlannedStep, add_lora
from tests.compare import assert_close
from tests.tiny import IMAGE_TOKEN, TINY, build, images
from tests.training.steps import EagerRecorder, batch_of, tensors


@pytest.fixture(autouse=True)
def graphs(device, monkeypatch):
    if device == "cpu":
        monkeypatch.setattr("liger_models.training.step.Recorder", EagerRecorder)
        monkeypatch.setattr("liger_models.training.planned_step.can_record", lambda *_: True)


def rows_of(*lengths):
    ids = [torch.randint(3, IMAGE_TOKEN, (n,), generator=torch.Generator().manual_seed(n)).tolist() for n in lengths]
    return [{"input_ids": row, "labels": [-100, -100, *row[2:]]} for row in ids]


def padded(rows, side="right"):
    def pad(name, value):
        return torch.nn.utils.rnn.pad_sequence([torch.tensor(row[name]) for row in rows], True, value, side)

    return {"input_ids": pad("input_ids", 0), "labels": pad("labels", -100), "attention_mask": pad("input_ids", 0) > 0}


def loss_from_logits(model, inputs):
    labels = inputs.pop("labels")
    return torch.nn.functional.cross_entropy(model(**inputs).logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())


@pytest.mark.parametrize("options", [{}, dict(gradient_checkpointing=True), dict(compute_loss=loss_from_logits)])
def test_it_equals_a_plain_loop_whatever_the_batches_look_like(options, device):
    model = build("gemma3_text", device)
    plain, flatten = copy.deepcopy(model), transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True)
    ours, theirs = (
        AdamW(model.parameters(), 0.01, eps=1e-3),
        torch.optim.AdamW(plain.parameters(), 0.01, (0.9, 0.999), 1e-3, 0),
    )
    schedulers = [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.7) for optimizer in (ours, theirs)]
    step = PlannedStep(model, ours, max_grad_norm=0.5, **options)
    for rows, collate in (
        (rows_of(5, 9), padded),
        (rows_of(8, 8), lambda rows: {name: x for name, x in padded(rows).items() if name != "attention_mask"}),
        (rows_of(20, 4, 11), lambda rows: padded(rows, "left")),  # larger than the plan
        (rows_of(4, 12, 7), lambda rows: [flatten(rows[:2]), padded(rows[2:])]),  # more micro-batches
    ):
        metrics = step(collate(rows))
        loss = plain(**{name: x.to(device) for name, x in padded(rows).items()}).loss
        loss.backward()
        assert_close(metrics["grad_norm"], torch.nn.utils.clip_grad_norm_(plain.parameters(), 0.5), 1e-4)
        assert_close(metrics["loss"], loss.detach(), 1e-4)
        theirs.step(), theirs.zero_grad(), [scheduler.step() for scheduler in schedulers]
    assert step.plan.graphs == ("compute_loss" not in options) and step.plan.micro_batches == 2
    assert_close(*(torch.nn.utils.parameters_to_vector(each.parameters()) for each in (model, plain)), 1e-4)


def test_it_follows_what_is_trainable(device):
    model = add_lora(build("qwen3", device), 4)
    step, norm = PlannedStep(model, AdamW(model.parameters())), model.model.norm.weight
    step(batch_of(9, 4))
    assert (norm == 1).all()
    norm.requires_grad_(True)
    step(batch_of(9, 4))
    assert (norm != 1).all()
    with pytest.raises(ValueError, match="trainable, but not in the optimizer"):
        PlannedStep(model, AdamW([norm]))(batch_of(9, 4))


def test_a_step_that_is_not_finite_is_skipped_alone(device):
    model, factors = build("llama", device), [math.nan, 1.0]
    optimizer = AdamW(model.parameters())
    step = PlannedStep(model, optimizer, compute_loss=lambda model, inputs: model(**inputs).loss * factors.pop(0))
    before = tensors(optimizer)
    assert step(batch_of(9, 4))["grad_norm"].isnan() and all(map(torch.equal, tensors(optimizer), before))
    step(batch_of(9, 4))
    assert not any(map(torch.equal, tensors(optimizer), before))


@pytest.mark.parametrize("name", ["gemma3", "qwen3_vl"])
def test_images(name, device):
    model, batch = build(name, device), padded(rows_of(9, 7))
    batch["input_ids"][0, 1:5], batch["labels"][0, 1:5] = IMAGE_TOKEN, -100
    batch |= images(TINY[name], [1])
    expected = model(**{key: x.to(device) for key, x in batch.items()}).loss.detach()
    assert_close(PlannedStep(model, AdamW(model.parameters()))(batch)["loss"], expected, 1e-4)
