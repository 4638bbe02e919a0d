"""TRL's trainers reach the same losses on our models as on transformers'."""

import copy
import itertools
import math

import accelerate
import peft
import pytest
import transformers
import trl
from datasets import Dataset

from liger_models import add_lora, from_hub
from liger_models.tokenizer import train_tokenizer
from liger_models.trl import TrlModel
from tests.tiny import TINY, build, random_oracle
from tests.training.runs import sentences
from tests.weights.files import assert_same_logits, assert_same_weights, in_transformers

TEXTS = [row["text"] for row in sentences(13)]
ANSWERS = [{"prompt": a, "completion": f" {b}"} for a, b in itertools.pairwise(TEXTS)]
PAIRS = [{"prompt": "the cat", "chosen": f" {a}", "rejected": f" {b}"} for a, b in itertools.pairwise(TEXTS)]
SLOW = pytest.mark.slow


def write(name, folder):
    tokenizer, config = train_tokenizer(TEXTS, 300), copy.deepcopy(TINY[name])
    config.get("text_config", config)["vocab_size"] = len(tokenizer)
    random_oracle(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def ours(folder):
    return TrlModel(from_hub(folder, device="cpu"))


def trainer_for(task, model, folder, output, lora=None, ref_model=None, **options):
    settings = dict(max_steps=3, per_device_train_batch_size=2, gradient_accumulation_steps=2, logging_steps=1)
    settings |= dict(optim="sgd", learning_rate=0.1, use_cpu=True, bf16=False, save_steps=2, disable_tqdm=True)
    kind, config, rows = (
        (trl.SFTTrainer, trl.SFTConfig, ANSWERS) if task == "sft" else (trl.DPOTrainer, trl.DPOConfig, PAIRS)
    )
    return kind(
        model,
        args=config(str(output), **settings | options),
        train_dataset=Dataset.from_list(rows),
        eval_dataset=Dataset.from_list(rows[:3]),
        processing_class=transformers.AutoTokenizer.from_pretrained(folder),
        peft_config=lora and peft.LoraConfig(task_type="CAUSAL_LM", r=4, **lora),
        **{"ref_model": ref_model} if ref_model else {},
    )


def results(trainer, **options):
    transformers.set_seed(0)
    trainer.train(**options)
    steps = [line for line in trainer.state.log_history if "loss" in line]
    return [line[name] for line in steps for name in ("loss", "grad_norm", "entropy")] + [
        trainer.evaluate()["eval_loss"]
    ]


ALL_LINEAR = dict(lora=dict(target_modules="all-linear"))


@pytest.mark.parametrize(
    ("task", "name", "options"),
    [
        ("sft", "qwen3_moe", {}),
        ("sft", "qwen3", ALL_LINEAR | dict(neftune_noise_alpha=5)),
        ("dpo", "gemma3_text", {}),
        pytest.param("dpo", "granite", ALL_LINEAR, marks=SLOW),
        pytest.param("sft", "llama", dict(packing=True, max_length=48), marks=SLOW),
        pytest.param("sft", "gemma3", {}, marks=SLOW),
        pytest.param(
            "sft", "qwen3", dict(lora=dict(target_modules=["v_proj"], modules_to_save=["lm_head"])), marks=SLOW
        ),
        pytest.param("sft", "qwen3_moe", ALL_LINEAR, marks=SLOW),
        pytest.param("sft", "gpt_oss", ALL_LINEAR, marks=SLOW),
        pytest.param("dpo", "gpt_oss", dict(ref_model=True), marks=SLOW),
    ],
)
def test_trl_trains_saves_and_resumes(task, name, options, tmp_path):
    write(name, base := tmp_path / "base")

    def trainer(load, output):
        reference = {"ref_model": load(base)} if "ref_model" in options else {}
        return trainer_for(task, load(base), base, tmp_path / output, **options | reference)

    oracle, trained = trainer(in_transformers, "theirs"), trainer(ours, "ours")
    if "lora" in options:  # the order of a layer's modules decides which random numbers each adapter gets
        trained.model.load_state_dict({k: v for k, v in oracle.model.state_dict().items() if "lora_" in k}, False)
    expected, found = results(oracle), results(trained)
    assert found == pytest.approx(expected, rel=1e-4)
    assert results(trainer(ours, "again"), resume_from_checkpoint=str(tmp_path / "ours/checkpoint-2")) == found
    trained.save_model(tmp_path / "final")
    assert_same_logits(from_hub(tmp_path / "final", device="cpu"), oracle.model.eval())


def test_a_bare_model_is_told_of_the_wrapper_in_which_our_adapters_train(tmp_path):
    write("qwen3", tmp_path)
    for task in "sft", "dpo":
        with pytest.raises((AttributeError, TypeError), match="TrlModel"):
            trainer_for(task, from_hub(tmp_path, device="cpu"), tmp_path, tmp_path / "bare")
    model = add_lora(from_hub(tmp_path, device="cpu"), 2)
    trainer_for("sft", TrlModel(model), tmp_path, tmp_path / "out", max_steps=1).train()
    assert_same_logits(from_hub(tmp_path / "out/checkpoint-1", device="cpu"), model)
    assert model.model.layers[0].mlp.up_proj.weight_lora_B.any()


def test_dpo_on_a_trained_adapter_never_takes_its_base_as_the_reference(tmp_path):
    write("qwen3", base := tmp_path / "base")
    model = add_lora(from_hub(base, device="cpu"), 2)
    model.model.layers[0].mlp.up_proj.weight_lora_B.data.normal_()
    model.save_pretrained(adapter := tmp_path / "adapter")
    with pytest.raises(ValueError, match=str(adapter)):
        trainer_for("dpo", ours(adapter), base, tmp_path / "out")
    trainer = trainer_for("dpo", ours(adapter), base, tmp_path / "out", ref_model=ours(adapter))
    assert trainer.evaluate()["eval_loss"] == pytest.approx(math.log(2))


def test_save_pretrained_takes_the_arguments_of_accelerate(tmp_path):
    accelerator, model = accelerate.Accelerator(cpu=True), build("qwen3")
    options = dict(save_function=accelerator.save, safe_serialization=True)
    model.save_pretrained(tmp_path / "other", is_main_process=False, state_dict={}, **options)
    assert not (tmp_path / "other").exists()
    model.save_pretrained(tmp_path, is_main_process=True, state_dict=accelerator.get_state_dict(model), **options)
    assert_same_weights(from_hub(tmp_path, device="cpu"), model)
    with pytest.raises(ValueError, match="never a pickle"):
        model.save_pretrained(tmp_path, safe_serialization=False)
