"""Reward models: training them as TRL does, loading them here and in transformers, and using them in GRPO."""

import json

import pytest
import torch
import transformers

from liger_models import from_hub, load_tokenizer
from tests.scripted import write_checkpoint
from tests.tiny import TINY
from tests.training.runs import run
from tests.training.task_runs import pairs, prompts

Classifier = transformers.AutoModelForSequenceClassification
EAGER = dict(attn_implementation="eager", experts_implementation="eager")


def chats(count):
    def turn(role, text):
        return [dict(role=role, content=text.strip())]

    sides = ("chosen", "rejected")
    return [dict(prompt=turn("user", x["prompt"])) | {s: turn("assistant", x[s]) for s in sides} for x in pairs(count)]


@torch.no_grad()
def scores(model, folder, texts, **options):
    inputs = transformers.AutoTokenizer.from_pretrained(folder)(texts, padding=True, return_tensors="pt", **options)
    return model(input_ids=inputs["input_ids"], attention_mask=inputs["attention_mask"]).logits[:, 0]


@pytest.fixture(scope="module")
def trained(pretrained, tmp_path_factory):
    options = dict(task="reward", dataset=pairs(40), eval_dataset=pairs(8, seed=1), max_steps=10, save_steps=0)
    return run(pretrained("llama"), tmp_path_factory.mktemp("judge") / "cats", **options)


@pytest.mark.parametrize("family", ["llama", "qwen3", "gemma3_text", "gemma3", "gpt_oss"])
def test_a_classifier_of_transformers_loads_and_saves_with_its_scores(family, tmp_path):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**TINY[family] | dict(num_labels=3))
    theirs = Classifier.from_config(config, **EAGER).eval()
    theirs.save_pretrained(tmp_path / "theirs")
    ours = from_hub(tmp_path / "theirs", device="cpu")
    ours.save_pretrained(tmp_path / "ours")
    again, report = Classifier.from_pretrained(tmp_path / "ours", output_loading_info=True, **EAGER)
    assert not any(report.values()) and again.config.architectures == [type(theirs).__name__]

    ids = torch.randint(3, 80, (3, 9))
    ids[0, 5:], ids[1, 7:] = 0, 0
    mask = torch.ones_like(ids)
    mask[0, 5:] = 0  # the second row's pad tokens are not masked
    expected, *found = (model(input_ids=ids, attention_mask=mask).logits for model in (theirs, ours, again))
    torch.testing.assert_close(found, [expected] * 2, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("kind", ["text", "chat"])
def test_the_loss_and_the_metrics_are_trls(kind, tmp_path):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    write_checkpoint(tmp_path / "base", "qwen2_5")
    from_hub(tmp_path / "base", device="cpu", num_labels=1).save_pretrained(tmp_path / "start")
    rows = [row | dict(margin=index / 4) for index, row in enumerate(chats(6) if kind == "chat" else pairs(6))]
    rows[2]["chosen"] = rows[2]["chosen"] * 300 if kind == "text" else [dict(role="assistant", content="cat " * 300)]
    shared = dict(max_length=256, center_rewards_coefficient=0.3, per_device_train_batch_size=8, max_steps=2)
    shared |= dict(learning_rate=1e-3, logging_steps=1, adam_epsilon=1e-4)

    config = trl.RewardConfig(tmp_path / "trl", use_cpu=True, bf16=False, save_strategy="no", report_to=[], **shared)
    theirs = trl.RewardTrainer(str(tmp_path / "start"), config, train_dataset=datasets.Dataset.from_list(rows))
    theirs.train()
    _, ours = run(tmp_path / "start", tmp_path / "ours", task="reward", dataset=rows, save_steps=0, **shared)
    names = ("loss", "grad_norm", "accuracy", "margin", "min_reward", "mean_reward", "max_reward")
    for line, expected in zip(ours, theirs.state.log_history[:2], strict=True):
        assert [line[name] for name in names] == pytest.approx([expected[name] for name in names], rel=1e-3, abs=1e-4)


def test_a_trained_model_learns_and_gives_its_scores_in_transformers(trained):
    folder, held_out = trained.output_dir, pairs(8, seed=1)
    theirs, end = Classifier.from_pretrained(folder), load_tokenizer(folder).eos_token
    chosen, rejected = (
        scores(theirs, folder, [row["prompt"] + row[side] + end for row in held_out]) for side in ("chosen", "rejected")
    )
    assert trained.metrics[-1]["eval_accuracy"] == 1
    assert trained.metrics[-1]["eval_margin"] == pytest.approx((chosen - rejected).mean().item(), rel=1e-4)


def test_an_adapter_gives_its_scores_here_in_peft_and_merged(pretrained, tmp_path):
    peft, base = pytest.importorskip("peft"), pretrained("llama")
    options = dict(task="reward", dataset=pairs(4), eval_dataset=pairs(4), lora_r=4, merge_lora=True, save_steps=2)
    _, lines = run(base, tmp_path / "run", learning_rate=1e-2, **options)
    run(base, tmp_path / "again", learning_rate=1e-2, resume_from_checkpoint=tmp_path / "run/checkpoint-2", **options)
    tokenizer = load_tokenizer(tmp_path / "run")
    theirs = Classifier.from_pretrained(base, num_labels=1, pad_token_id=tokenizer.pad_token_id)
    models = [from_hub(tmp_path / name, device="cpu") for name in ("run", "again", "run/checkpoint-4", "run/merged")]
    models += [
        peft.PeftModel.from_pretrained(theirs, tmp_path / "run"),
        Classifier.from_pretrained(tmp_path / "run/merged"),
    ]
    texts = [row["prompt"] + row[side] + tokenizer.eos_token for row in pairs(4) for side in ("chosen", "rejected")]
    for model in models:
        found = scores(model, tmp_path / "run", texts)
        assert (found[::2] - found[1::2]).mean().item() == pytest.approx(lines[-1]["eval_margin"], rel=1e-4)
    assert json.loads((tmp_path / "run/adapter_config.json").read_text())["task_type"] == "SEQ_CLS"


def test_an_adapter_that_peft_saved_loads_with_its_head(pretrained, tmp_path):
    peft, base = pytest.importorskip("peft"), pretrained("llama")
    config = peft.LoraConfig(task_type="SEQ_CLS", r=2, init_lora_weights=False)
    theirs = Classifier.from_pretrained(base, num_labels=1, pad_token_id=load_tokenizer(base).pad_token_id)
    theirs = peft.get_peft_model(theirs, config).eval()
    theirs.save_pretrained(tmp_path)
    texts = ["the cat", "a small dog sees the bird"]
    torch.testing.assert_close(scores(from_hub(tmp_path, device="cpu"), base, texts), scores(theirs, base, texts))


@pytest.mark.parametrize("kind", ["text", "chat"])
def test_grpo_takes_a_reward_model(kind, trained, pretrained, tmp_path):
    """For chats, the policy has another tokenizer and template than the reward model."""
    policy, judge, rows, seen = pretrained("llama"), trained.output_dir, prompts(2), []
    if kind == "chat":
        policy, judge, rows = tmp_path / "policy", tmp_path / "cats", [dict(prompt=row["prompt"]) for row in chats(2)]
        write_checkpoint(policy, "llama3_1")
        write_checkpoint(tmp_path / "base", "qwen2_5")
        run(tmp_path / "base", judge, task="reward", dataset=chats(2), max_length=None, max_steps=1, save_steps=0)

    def record(prompts, completions):
        seen.extend(prompt + completion for prompt, completion in zip(prompts, completions, strict=True))
        return range(len(prompts))

    options = dict(reward=[str(judge), record], num_generations=2, max_completion_length=5, max_length=None)
    _, (line,) = run(policy, tmp_path / "run", task="grpo", dataset=rows, max_steps=1, save_steps=0, **options)
    tokenizer = transformers.AutoTokenizer.from_pretrained(judge)
    texts = (
        tokenizer.apply_chat_template(seen, tokenize=False)
        if kind == "chat"
        else [x + tokenizer.eos_token for x in seen]
    )
    expected = scores(Classifier.from_pretrained(judge), judge, texts, add_special_tokens=kind == "text")
    found = line["rewards/cats/mean"], line["rewards/cats/std"]
    assert found == pytest.approx((expected.mean().item(), expected.std().item()), rel=1e-3, abs=1e-6)


def test_a_model_of_the_wrong_kind_is_named(trained, pretrained, tmp_path):
    base, judge = pretrained("llama"), trained.output_dir
    with pytest.raises(ValueError, match="is a sequence classifier, which only --task reward trains"):
        run(judge, tmp_path)
    with pytest.raises(ValueError, match=r"is a language model\. A reward model has one label"):
        run(base, tmp_path, task="grpo", dataset=prompts(), reward=str(base), num_generations=2)
    with pytest.raises(ValueError, match="is the run's --reward"):
        run(
            base, judge, task="grpo", dataset=prompts(), reward=str(judge), num_generations=2, overwrite_output_dir=True
        )
    with pytest.raises(ValueError, match="num_labels=1"):
        run(from_hub(base, device="cpu"), tmp_path, task="reward", dataset=pairs())
    with pytest.raises(ValueError, match="It scores text and predicts none"):
        run(base, tmp_path, task="distill", teacher=judge)
    with pytest.raises(ValueError, match="It scores text and predicts none"):
        from_hub(judge, device="cpu").generate(torch.tensor([[1]]))
