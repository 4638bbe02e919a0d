"""Our models inside transformers' Trainer and under PEFT, against a plain loop and against transformers' models."""

import copy
import dataclasses
import json

import peft
import pytest
import torch
import transformers

from liger_models import add_lora, from_config, from_hub
from liger_models.tokenizer import train_tokenizer
from tests.tiny import IMAGE_TOKEN, TINY, YARN, write_checkpoint
from tests.weights.files import assert_same_logits, assert_same_weights, in_transformers, logits

STEPS, ACCUMULATE, BATCH, LEARNING_RATE = 3, 2, 2, 0.1
EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    made = {}

    def get(name):
        if name not in made:
            made[name] = tmp_path_factory.mktemp(name)
            write_checkpoint(name, made[name])
        return made[name]

    return get


def load(folder):
    return from_hub(folder, device="cpu")


def rows_for(model):
    """Of uneven lengths and label counts; with an image each if the model takes them."""
    generator, rows = torch.Generator().manual_seed(1), []
    for index in range(STEPS * ACCUMULATE * BATCH):
        ids = torch.randint(3, IMAGE_TOKEN, (9 + index * 5 % 7,), generator=generator)
        row = {"input_ids": ids, "labels": ids.masked_fill(torch.arange(len(ids)) < 5 + index % 3, -100)}
        if model.vision_modules():
            ids[1:5] = IMAGE_TOKEN
            row["pixel_values"] = torch.randn(3, 12, 12, generator=generator)
        rows.append(row)
    return rows


def pad(rows):
    fills = {"input_ids": 0, "labels": -100, "pixel_values": 0}
    batch = {key: torch.nn.utils.rnn.pad_sequence([row[key] for row in rows], True, fills[key]) for key in rows[0]}
    return batch | {"attention_mask": (batch["input_ids"] != 0).long()}


def plain_loop(model, rows, bf16=False):
    """Each step is one batch, so nothing here depends on how micro-batches are weighted."""
    optimizer, losses, size = torch.optim.SGD(model.train().parameters(), LEARNING_RATE), [], ACCUMULATE * BATCH
    for start in range(0, len(rows), size):
        with torch.autocast("cpu", enabled=bf16):
            loss = model(**pad(rows[start : start + size])).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def trainer_for(model, rows, folder, collator=pad, tokenizer=None, **options):
    settings = dict(
        max_steps=STEPS,
        per_device_train_batch_size=BATCH,
        gradient_accumulation_steps=ACCUMULATE,
        optim="sgd",
        learning_rate=LEARNING_RATE,
        lr_scheduler_type="constant",
        max_grad_norm=0,
        logging_steps=1,
        use_cpu=True,
        train_sampling_strategy="sequential",
        per_device_eval_batch_size=len(rows),
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    arguments = transformers.TrainingArguments(str(folder), **settings | options)
    return transformers.Trainer(model, arguments, collator, rows, rows, processing_class=tokenizer)


def train(trainer, **options):
    trainer.train(**options)
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


@pytest.mark.parametrize("name", ["llama", "gpt_oss", "olmo3", "gemma3_text"])
def test_trainer_reads_a_completed_checkpoint_with_the_older_spelling_of_a_scaled_rope(name, tmp_path):
    raw = {key: value for key, value in TINY[name].items() if key != "rope_parameters"}
    model = from_config(raw | dict(rope_theta=5e5, rope_scaling=YARN), device="meta")
    model.save_config(tmp_path / "plain")
    (tmp_path / "trainer_state.json").touch()
    model.save_config(tmp_path)
    transformers.PreTrainedConfig.from_json_file(tmp_path / "config.json")  # as Trainer does when it resumes
    assert from_hub(tmp_path, device="meta").model.ropes == model.model.ropes
    ours, plain = (transformers.AutoConfig.from_pretrained(path) for path in (tmp_path, tmp_path / "plain"))
    assert ours.rope_parameters == plain.rope_parameters


def test_neftune_is_refused_by_name(checkpoint, tmp_path):
    model = load(checkpoint("qwen3"))
    with pytest.raises(ValueError, match="Unset neftune_noise_alpha"):
        train(trainer_for(model, rows_for(model), tmp_path, neftune_noise_alpha=5))


def adapt(model, **options):
    torch.manual_seed(2)
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=4, init_lora_weights=False, **copy.deepcopy(options))
    return peft.get_peft_model(model, config)


@pytest.mark.parametrize("name", ["qwen3", "qwen3_moe", "gpt_oss", "gemma3", "internvl"])
def test_trainer_trains_evaluates_saves_and_resumes(checkpoint, tmp_path, name):
    model, expected = load(checkpoint(name)), load(checkpoint(name))
    rows = rows_for(model)
    options = dict(gradient_checkpointing=True, save_strategy="steps", save_steps=2)
    trainer = trainer_for(model, rows, tmp_path, **options)
    losses = train(trainer)
    assert all(block.wrapper for block in model.blocks())
    assert losses == pytest.approx(plain_loop(expected, rows), rel=1e-5)
    torch.testing.assert_close(model.state_dict(), expected.state_dict())
    assert trainer.evaluate()["eval_loss"] == pytest.approx(expected(**pad(rows)).loss.item(), rel=1e-5)

    trainer.save_model(tmp_path / "final")
    with pytest.raises(FileNotFoundError, match="save_config"):
        load(tmp_path / "final")
    model.save_config(tmp_path / "final")
    assert_same_weights(load(tmp_path / "final"), model)
    oracle = in_transformers(tmp_path / "final")
    assert_same_logits(model, oracle)
    assert (oracle.lm_head.weight is oracle.get_input_embeddings().weight) == model.config.tie_word_embeddings

    model.save_config(tmp_path / "checkpoint-2")
    resumed = load(checkpoint(name))
    again = trainer_for(resumed, rows, tmp_path, **options)
    assert train(again, resume_from_checkpoint=str(tmp_path / "checkpoint-2")) == losses
    assert_same_weights(resumed, model)
    assert len(list(resumed.parameters())) == len(list(expected.parameters()))  # still tied


@pytest.mark.parametrize("boundaries", [False, True])
def test_flattened_batches(checkpoint, tmp_path, boundaries):
    model, expected = load(checkpoint("qwen3")), load(checkpoint("qwen3"))
    rows = rows_for(model)
    lists = [{key: value.tolist() for key, value in row.items()} for row in rows]
    collator = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=boundaries)
    assert train(trainer_for(model, lists, tmp_path, collator)) == pytest.approx(plain_loop(expected, rows), rel=1e-5)


@pytest.mark.parametrize("name", ["qwen3", "gpt_oss", "gemma3"])
def test_bfloat16_autocast(checkpoint, tmp_path, name):
    model = load(checkpoint(name))
    rows = rows_for(model)
    whole = dict(per_device_train_batch_size=ACCUMULATE * BATCH, gradient_accumulation_steps=1)  # to round alike
    losses = train(trainer_for(model, rows, tmp_path, bf16=True, gradient_checkpointing=True, **whole))
    assert losses == pytest.approx(plain_loop(load(checkpoint(name)), rows, bf16=True), rel=1e-5)
    assert losses != pytest.approx(plain_loop(load(checkpoint(name)), rows), rel=1e-5)


def test_label_smoothing_shifts_the_labels(checkpoint, tmp_path):
    ours, theirs = load(checkpoint("llama")), in_transformers(checkpoint("llama"))
    rows = rows_for(ours)
    losses = [train(trainer_for(model, rows, tmp_path, label_smoothing_factor=0.1)) for model in (ours, theirs)]
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)


def test_trainer_aligns_token_ids_and_nothing_else_is_assignable(checkpoint, tmp_path):
    train_tokenizer(["a b"], 300).save_pretrained(tmp_path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    tokenizer.eos_token = tokenizer.pad_token = "a"
    model, new = load(checkpoint("qwen3")), tokenizer.eos_token_id
    train(trainer_for(model, rows_for(model), tmp_path, tokenizer=tokenizer, max_steps=1))
    model.save_pretrained(tmp_path)
    saved = load(tmp_path)
    assert (saved.config.eos_token_id, saved.config.pad_token_id) == (new, new)
    assert saved.generation_config["eos_token_id"] == [new, 2]
    assert json.loads(model.config.to_json_string())["use_cache"] is True  # Trainer's False would slow every reader
    assert copy.deepcopy(model.generation_config).pad_token_id == new
    with pytest.raises(dataclasses.FrozenInstanceError, match="rms_norm_eps"):
        model.config.rms_norm_eps = 1.0


@pytest.mark.parametrize("name", TINY)
def test_every_family_has_the_config_methods_that_trainer_and_peft_call(name, tmp_path):
    model = from_config(TINY[name], device="meta")
    config = model.config
    config.use_cache, config.pad_token_id = False, 5
    assert json.loads(config.to_json_string())["pad_token_id"] == 5
    if hasattr(config, "vocab_size"):  # PEFT asks only then
        model.save_config(tmp_path)
        assert type(config).from_pretrained(str(tmp_path)).vocab_size == config.vocab_size


@pytest.mark.parametrize("name", ["gradient_checkpointing", "activation_checkpointing"])
def test_checkpointing_options(name):
    model = from_config(TINY["llama"], device="meta")
    enable = getattr(model, f"{name}_enable")
    enable({"use_reentrant": True}, every_n_layers=2)
    assert [bool(block.wrapper) for block in model.blocks()] == [True, False] and getattr(model, f"is_{name}")
    getattr(model, f"{name}_disable")()
    assert not getattr(model, f"is_{name}")
    with pytest.raises(ValueError, match="offload"):
        enable(offload=True)
    with pytest.raises(ValueError, match="context_fn"):
        enable(**{f"{name}_kwargs": {"context_fn": print}})


def test_our_own_adapters_train_in_trainer(checkpoint, tmp_path):
    model = add_lora(load(checkpoint("qwen3_moe")), r=4)
    expected, rows = copy.deepcopy(model), rows_for(model)
    assert train(trainer_for(model, rows, tmp_path)) == pytest.approx(plain_loop(expected, rows), rel=1e-5)
    with pytest.raises(ValueError, match="Call save_pretrained"):
        model.save_config(tmp_path)


@pytest.mark.filterwarnings("ignore:Model has `tie_word", "ignore:Setting `save_embedding_layers`")
@pytest.mark.parametrize(
    ("name", "targets"),
    [
        ("llama", dict(target_modules=["q_proj", "down_proj", "lm_head"])),
        ("qwen3", dict(target_modules="all-linear")),  # which takes in the tied head
        ("qwen3_moe", dict(target_modules=["v_proj"], target_parameters=EXPERTS)),
        ("qwen3_moe", dict(target_modules="all-linear", exclude_modules=["lm_head"])),
        ("gpt_oss", dict(target_modules=["o_proj"], target_parameters=EXPERTS)),
        ("gpt_oss", dict(target_modules="all-linear", exclude_modules=["lm_head", "router"])),
        ("hunyuan_v1_moe", dict(target_modules="all-linear", exclude_modules=["lm_head"])),
        ("internvl-qwen3_moe", dict(target_modules="all-linear", exclude_modules=["lm_head", "gate"])),
        ("gemma3", dict(target_modules="all-linear", exclude_modules=["lm_head"])),
        ("internvl", dict(target_modules=["q_proj", "linear_1"])),
    ],
)
def test_peft(checkpoint, tmp_path, name, targets):
    base = load(checkpoint(name))
    rows, options = rows_for(base), dict(gradient_checkpointing=True, save_strategy="steps", save_steps=2)
    model, expected, resumed = (adapt(load(checkpoint(name)), **targets) for _ in range(3))
    start = {key: value.clone() for key, value in model.named_parameters()}
    trainer = trainer_for(model, rows, tmp_path, **options)
    losses = train(trainer)
    assert losses == pytest.approx(plain_loop(expected, rows), rel=1e-5)
    assert all(torch.equal(value, start[key]) != ("lora_" in key) for key, value in model.named_parameters())
    assert trainer.evaluate()["eval_loss"] == pytest.approx(expected(**pad(rows)).loss.item(), rel=1e-5)
    again = trainer_for(resumed, rows, tmp_path, **options)
    assert train(again, resume_from_checkpoint=str(tmp_path / "checkpoint-2")) == losses

    with model.disable_adapter():
        assert_same_logits(model, base)
    trainer.save_model(tmp_path / "adapter")
    ours = load(tmp_path / "adapter")
    assert_same_logits(model, ours)
    assert_same_logits(model, peft.PeftModel.from_pretrained(in_transformers(checkpoint(name)), tmp_path / "adapter"))
    prompt = rows[0]["input_ids"][None, 5:]
    reply = model.generate(input_ids=prompt, max_new_tokens=4)
    assert torch.equal(reply, ours.generate(prompt, max_new_tokens=4))

    with pytest.raises(ValueError, match="merge_and_unload"):
        model.get_base_model().save_pretrained(tmp_path / "merged")
    model.merge_and_unload().save_pretrained(tmp_path / "merged")
    assert_same_logits(load(tmp_path / "merged"), ours)
    assert_same_logits(in_transformers(tmp_path / "merged"), ours)


@pytest.mark.filterwarnings("ignore:Model has `tie_word")
def test_a_head_that_peft_trains_whole_is_saved_untied(checkpoint, tmp_path):
    model = adapt(load(checkpoint("qwen3")), target_modules=["q_proj"], modules_to_save=["lm_head"])
    plain_loop(model, rows_for(model))
    trained = logits(model)
    model.merge_and_unload().save_pretrained(tmp_path)
    assert json.loads((tmp_path / "config.json").read_text())["tie_word_embeddings"] is False
    torch.testing.assert_close(logits(in_transformers(tmp_path)), trained, rtol=1e-4, atol=1e-4)
