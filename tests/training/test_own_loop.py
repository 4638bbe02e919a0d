"""`train` with callbacks, with a loss of the user's own, and with a model object."""

import copy
import json

import pytest
import torch
import torch.nn.functional as F
import transformers

from liger_models import add_lora, from_config, from_hub, load_tokenizer, train
from liger_models.training.callbacks import EVENTS
from liger_models.training.memory.activations import Recompute
from tests.training.fp8_cases import needs_fp8
from tests.training.runs import assert_same_run, metrics, run, sentences, weights
from tests.training.task_runs import pairs

DPO = dict(task="dpo", dataset=pairs(), max_length=64, eos_token="<|new|>")
EVALUATED = dict(eval_dataset=sentences(4, 1), eval_steps=2)


@pytest.fixture
def base(pretrained):
    return pretrained("llama")


class Recording(transformers.TrainerCallback):
    def __init__(self):
        self.events = []
        for event in EVENTS:
            setattr(self, event, lambda _, state, __, event=event, **objects: self.note(event, state, **objects))

    def note(self, event, state, model, logs=None, **_):
        has_gradients = any(param.grad is not None for param in model.parameters())
        if logs is None or "train_loss" not in logs:  # transformers' summary
            self.events.append((event, state.global_step, has_gradients))


def test_callbacks_hear_what_they_hear_from_transformers(base, tmp_path):
    ours, theirs = Recording(), Recording()
    common = dict(max_steps=3, per_device_train_batch_size=2, gradient_accumulation_steps=2, logging_steps=2)
    common |= dict(save_steps=2, eval_steps=2, eval_strategy="steps")
    run(base, tmp_path / "ours", dataset=sentences(8), eval_dataset=sentences(2), callbacks=[ours], **common)
    rows = [{"input_ids": [3, 4, 5], "labels": [3, 4, 5]}] * 8
    arguments = transformers.TrainingArguments(tmp_path / "theirs", use_cpu=True, logging_first_step=True, **common)
    transformers.Trainer(from_hub(base, device="cpu"), arguments, None, rows, rows, callbacks=[theirs]).train()
    last = [("on_log", 3, False)]  # only we log the last step
    assert [event for event in ours.events if event not in last] == [e for e in theirs.events if e not in last]


def test_a_callback_steers_the_run_and_it_resumes_exactly(base, tmp_path):
    class Steering:
        def on_step_end(self, args, state, control, model, **_):
            model.eval()
            control.should_save, control.should_evaluate = state.global_step == 1, state.global_step % 2 == 0
            control.should_training_stop = state.global_step == 3 and args.output_dir.endswith("stopped")

    options = dict(callbacks=[Steering], lora_r=2, lora_dropout=0.5, eval_dataset=sentences(4, 1), eval_strategy="no")
    run(base, tmp_path / "whole", **options)
    lines = run(base, tmp_path / "stopped", **options).metrics
    assert [(line["step"], "eval_loss" in line) for line in lines] == [(1, False), (2, False), (2, True), (3, False)]
    assert sorted(path.name for path in (tmp_path / "stopped").glob("check*")) == ["checkpoint-1", "checkpoint-3"]
    run(base, tmp_path / "stopped", resume_from_checkpoint=True, **options)
    assert_same_run(tmp_path / "stopped", tmp_path / "whole")
    run(base, tmp_path / "plain", **options | dict(callbacks=None))
    torch.testing.assert_close(weights(tmp_path / "plain"), weights(tmp_path / "whole"), rtol=0, atol=0)


def test_transformers_early_stopping_callback(base, tmp_path):
    callback = transformers.EarlyStoppingCallback(early_stopping_patience=2, early_stopping_threshold=100)
    lines = run(base, tmp_path, max_steps=9, callbacks=[callback], save_steps=0, **EVALUATED).metrics
    assert lines[-1]["step"] == 6


def test_a_callback_that_fails_loses_nothing(base, tmp_path, capsys):
    class Failing:
        def on_optimizer_step(self, args, state, control, **_):
            assert state.global_step < 2

    with pytest.raises(AssertionError):
        run(base, tmp_path, callbacks=[Failing()])
    assert (tmp_path / "checkpoint-3").is_dir() and "callbacks=..." in capsys.readouterr().err


def mean_loss(model, inputs):
    labels = inputs.pop("labels")
    loss = F.cross_entropy(model(**inputs).logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())
    return {"loss": loss, "doubled": 2 * loss.item()}


def fused_loss(model, inputs, num_items_in_batch):
    return model(**inputs, num_items_in_batch=num_items_in_batch).loss


def test_a_loss_of_ones_own_is_weighted_by_its_labels_and_needed_to_resume(base, tmp_path):
    options = dict(gradient_accumulation_steps=2, max_steps=2, save_steps=1, **EVALUATED)
    expected = run(base, tmp_path / "plain", **options).metrics
    for loss in fused_loss, mean_loss:
        found = run(base, tmp_path / loss.__name__, compute_loss=loss, **options).metrics
        for name in "loss", "grad_norm", "eval_loss":
            assert [line.get(name, 0) for line in found] == pytest.approx(
                [line.get(name, 0) for line in expected], 1e-4
            )
    assert found[0]["doubled"] == pytest.approx(2 * found[0]["loss"])
    options["resume_from_checkpoint"] = tmp_path / "mean_loss/checkpoint-1"
    with pytest.raises(ValueError, match="was given compute_loss="):
        run(base, tmp_path / "resumed", **options)
    run(base, tmp_path / "resumed", compute_loss=mean_loss, **options)
    assert_same_run(tmp_path / "resumed", tmp_path / "mean_loss")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(callbacks=[print]), "has none of the methods"),
        (dict(compute_loss=lambda outputs, labels, more: 0), r"function of \(model, inputs\)"),
        (dict(compute_loss=lambda model, inputs: model(**inputs).loss.item()), "0-dim tensor"),
        (dict(compute_loss=lambda model, inputs: model(**inputs).loss.detach()), "no gradient"),
        (dict(compute_loss=lambda m, x: m(**x, return_token_accuracy=m.training), **EVALUATED), "the same keys"),
        (dict(compute_loss=fused_loss, task="dpo"), "replaces the loss of --task sft"),
        (dict(processing_class="name"), "goes with a model object"),
    ],
)
def test_what_cannot_work_is_named(base, tmp_path, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        run(base, tmp_path, **options)


def edited(folder):
    model = from_hub(folder, device="cpu")
    model.model.layers[0].mlp.down_proj.weight.data[-1, -1] += 1
    return model


@pytest.mark.parametrize("options", [pytest.param({}, marks=pytest.mark.slow), DPO])
def test_a_model_object_trains_in_place_as_its_checkpoint_would(base, tmp_path, options):
    model, options = edited(base), options | dict(max_steps=2, save_steps=1)
    model.save_pretrained(tmp_path / "edited")
    run(tmp_path / "edited", tmp_path / "named", **options)
    run(model, tmp_path / "object", **options)
    assert_same_run(tmp_path / "object", tmp_path / "named")
    assert torch.equal(model.model.norm.weight, weights(tmp_path / "object")["model.norm.weight"])
    assert not model.training and all(param.grad is None for param in model.parameters())

    options["resume_from_checkpoint"] = tmp_path / "object/checkpoint-1"
    with pytest.raises(ValueError, match="was given model="):
        run(base, tmp_path / "resumed", **options)
    if "task" in options:
        with pytest.raises(ValueError, match="as it was before step 1"):
            run(model, tmp_path / "resumed", **options)
    run(edited(base) if "task" in options else model, tmp_path / "resumed", **options)
    assert_same_run(tmp_path / "resumed", tmp_path / "named")


@pytest.mark.parametrize("kind", ["loaded", pytest.param("edited", marks=pytest.mark.slow), "random"])
def test_an_adapter_cites_the_weights_that_it_was_trained_on(base, tmp_path, kind):
    config, options = json.loads((base / "config.json").read_text()), dict(max_steps=2, save_steps=1)
    if kind == "random":
        model, options = (
            from_config(config, device="cpu"),
            options | dict(processing_class=load_tokenizer(base), lora_r=2, lora_target_modules=["v_proj"]),
        )
    else:
        model = add_lora(edited(base) if kind == "edited" else from_hub(base, device="cpu"), 2)
    first, ids = copy.deepcopy(model), torch.tensor([[3, 4, 5]])
    run(model, tmp_path / "run", **options)
    assert len(list(tmp_path.glob("run/base-*"))) == (kind != "loaded")
    for folder in "run", "run/checkpoint-2":
        assert torch.equal(from_hub(tmp_path / folder, device="cpu")(ids).logits, model(ids).logits)

    options["resume_from_checkpoint"] = tmp_path / "run/checkpoint-1"
    other = copy.deepcopy(first)
    other.model.norm.weight.data += 1
    with pytest.raises(ValueError, match="frozen weights are not those"):
        run(other, tmp_path / "resumed", **options)
    run(model if kind == "random" else first, tmp_path / "resumed", **options)
    assert_same_run(tmp_path / "resumed", tmp_path / "run")


def test_a_model_object_keeps_its_hooks_and_what_is_frozen(base, tmp_path):
    model, seen = from_hub(base, device="cpu"), []
    frozen = model.model.layers[0].requires_grad_(False).mlp.up_proj
    before = frozen.weight.clone()
    frozen.register_forward_hook(lambda _, __, out: seen.append(out.sum().item()))
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    run(model, tmp_path, max_steps=1, processing_class=tokenizer, weight_decay=0.1, gradient_checkpointing=True)
    assert seen and torch.equal(frozen.weight, before) and not model.is_gradient_checkpointing
    assert json.loads((tmp_path / "settings.json").read_text())["cuda_graphs"] is False and metrics(tmp_path)
    with pytest.raises(ValueError, match="--dtype says how to load"):
        train(model, dtype="bfloat16")
    add_lora(model, 2).model.norm.requires_grad_(True)
    with pytest.raises(ValueError, match="no place in an adapter"):
        train(model)
    with pytest.raises(TypeError, match="not a LlamaForCausalLM"):
        train(transformers.AutoModelForCausalLM.from_pretrained(base))


@needs_fp8
def test_a_model_object_does_not_stay_in_fp8_or_in_tiles(pretrained, tmp_path, monkeypatch):
    model, ids = from_hub(pretrained("gpt_oss"), device="cpu"), torch.arange(3, 24)[None]
    monkeypatch.setattr("liger_models.training.memory.activations.Recompute.at", lambda *_: Recompute(2, tiled=2))
    for each in (model, dense := from_hub(pretrained("llama"), device="cpu")):
        run(each, tmp_path / each.config.model_type, fp8=True, max_steps=1)
        reloaded = from_hub(tmp_path / each.config.model_type, device="cpu")
        assert torch.equal(*(m.train()(ids, labels=ids).loss for m in (each, reloaded)))
    assert [(block.wrapper, block.mlp.tile_tokens) for block in dense.blocks()] == [(None, None)] * 2


@pytest.mark.gpu
def test_a_model_object_trains_in_graphs_and_callbacks_see_its_gradients(base, tmp_path, capsys, monkeypatch):
    class Norms(list):
        def on_pre_optimizer_step(self, args, state, control, optimizer, **_):
            self.append(optimizer.grad_norm().item())

    monkeypatch.setattr("liger_models.training.given_model.free_bytes", lambda _: 0)  # so it waits on the host
    model, norms = from_hub(base, device="cuda", dtype="bfloat16"), Norms()
    lines = run(model, tmp_path, device="cuda", callbacks=[norms], neftune_noise_alpha=5, optim="adamw_8bit").metrics
    assert "CUDA graphs" in capsys.readouterr().out and model.device.type == "cuda"
    assert norms == pytest.approx([line["grad_norm"] for line in lines])
