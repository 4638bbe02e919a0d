"""The public step, against a plain loop with torch's AdamW."""

import copy
import math
import pickle
from dataclasses import replace

import pytest
import torch
import transformers

from liger_models import AdamW, PlannedStep, add_lora, from_hub, merge_lora
from liger_models.architectures.fusion import has_hooks
from liger_models.training import planned_step
from liger_models.training.memory import embeddings
from liger_models.training.memory.planner import make_plan
from tests.compare import assert_close
from tests.tiny import IMAGE_TOKEN, TINY, build, images
from tests.training.steps import EagerRecorder, batch_of, tensors


@pytest.fixture(autouse=True)
def graphs(device, monkeypatch):
    if device == "cpu":
        monkeypatch.setattr("liger_models.training.step.Recorder", EagerRecorder)
        monkeypatch.setattr(planned_step, "can_record", lambda model, _: not any(map(has_hooks, model.modules())))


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


@pytest.fixture
def lora_step(device, monkeypatch):
    """Makes a step of a small adapted model. With `activation_offloading`, its embedding is on the host."""

    def planned(spec, settings, **options):
        plan, offloads = make_plan(spec, settings, **options), bool(settings.activation_offloading)
        recompute = plan.recompute._replace(offloaded=2 * offloads)
        return replace(plan, recompute=recompute, embeddings_on_host=offloads, host_bytes=math.inf)

    def place_as_on_a_gpu(model, *, on_host):
        with monkeypatch.context() as patch:
            patch.setattr(torch.nn.Parameter, "is_cuda", True, raising=False)
            patch.setattr(torch.cuda, "synchronize", lambda _: None)
            patch.setattr(embeddings, "pinned", lambda shape, dtype: torch.empty(shape, dtype=dtype))
            embeddings.place_embeddings(model, on_host=on_host and model.device.type != "meta")

    def new_step(model=None, **options):
        torch.manual_seed(0)
        model = model or add_lora(build("llama", device, tie_word_embeddings=False), 4)
        if device == "cpu":
            monkeypatch.setattr("liger_models.training.step.Recorder", lambda _: RecorderOfAddresses(model))
        return PlannedStep(model, AdamW(model.parameters(), 0.01, eps=1e-3), **options)

    monkeypatch.setattr("liger_models.training.planned_step.make_plan", planned)
    if device == "cpu":
        monkeypatch.setattr("liger_models.training.memory.plan.place_embeddings", place_as_on_a_gpu)
    return new_step


class RecorderOfAddresses(EagerRecorder):
    """A CUDA graph goes on using the memory that the weights had when it was recorded."""

    def __init__(self, model):
        self.model, self.device = model, model.device

    def record(self, run):
        recorded = [param.detach() for param in self.model.parameters()]

        def replay():
            assert all(map(torch.Tensor.is_set_to, recorded, self.model.parameters())), "a weight has moved"
            return run()

        return replay


def assert_same_weights(ours, expected):
    assert_close(*(torch.nn.utils.parameters_to_vector(each.parameters()).detach() for each in (ours, expected)), 1e-4)


def test_a_model_whose_embedding_is_on_the_host_does_all_that_another_does(lora_step, device, tmp_path):
    ids, results = torch.arange(3, 12, device=device)[None], []
    for offloading in True, False:
        (step := lora_step(activation_offloading=offloading))(batch_of(9, 4))
        model, folder = step.model.eval(), tmp_path / str(offloading)
        assert embeddings.is_mapped(model.get_input_embeddings().weight) == offloading
        assert {param.device for param in model.parameters()} == {model.device} == {ids.device}
        found = [model(ids, labels=ids).loss, model.generate(ids, max_new_tokens=3, do_sample=False).float()]
        copies = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
        merge_lora(model).save_pretrained(folder)
        found += [each(ids).logits for each in (*copies, from_hub(folder, device=device, dtype="float32"))]
        with pytest.raises(ValueError, match="trainable, but not in the optimizer"):
            step(batch_of(9, 4))
        found.append(lora_step(model, activation_offloading=offloading)(batch_of(9, 4))["grad_norm"])
        assert not embeddings.is_mapped(model.get_input_embeddings().weight)  # now that it is trained
        results.append([*found, model.cpu().get_input_embeddings().weight])
    for ours, expected in zip(*results, strict=True):
        assert_close(ours.detach(), expected.detach(), 1e-4)


@pytest.mark.parametrize("between", ["a cast and back", "another step"])
def test_it_goes_on_after_the_weights_have_moved(between, lora_step):
    models = []
    for options in dict(activation_offloading=True, gradient_checkpointing=True), dict(cuda_graphs=False):
        (step := lora_step(**options))(batch_of(9, 4))
        model, wrappers = step.model, [block.wrapper for block in step.model.blocks()]
        if between == "another step":
            lora_step(model, cuda_graphs=False)(batch_of(5, 6))
        else:
            model.double().float()
        step(batch_of(4, 9))
        assert step.plan.graphs == step.plan.embeddings_on_host == ("cuda_graphs" not in options)
        assert embeddings.is_mapped(model.get_input_embeddings().weight) == step.plan.embeddings_on_host
        assert [block.wrapper for block in model.blocks()] == wrappers
        models.append(model)
    assert_same_weights(*models)


def test_a_hook_that_comes_later_turns_graphs_off(lora_step):
    (step := lora_step())(batch_of(9, 4))
    assert step.plan.graphs
    calls = []
    step.model.model.norm.register_forward_hook(lambda *_: calls.append(1))
    step(batch_of(9, 4))
    assert calls and not step.plan.graphs


def test_a_parameter_that_was_replaced_is_not_left_untrained(device):
    model = build("llama", device)
    (step := PlannedStep(model, AdamW(model.parameters())))(batch_of(9, 4))
    model.resize_token_embeddings(model.config.vocab_size + 8)
    with pytest.raises(ValueError, match=r"embed_tokens\.weight is trainable, but not in the optimizer"):
        step(batch_of(9, 4))


@pytest.mark.parametrize("cuda_graphs", [True, False])
def test_a_step_that_raises_leaves_nothing_to_the_next(cuda_graphs, lora_step):
    failed, unbroken = (lora_step(activation_offloading=True, cuda_graphs=cuda_graphs) for _ in range(2))
    with pytest.raises(ValueError, match="pixel_values"):
        failed([batch_of(9, 4, seed=1), batch_of(9, 4) | {"image_sizes": torch.ones(1, 2, dtype=torch.long)}])
    for step in failed, unbroken:
        step([batch_of(9, 4), batch_of(4, 9)])
    assert_same_weights(failed.model, unbroken.model)
