"""Post-training through `train`: what each task computes, that it learns, and that splits and stops change nothing."""

import asyncio
import json
import math
import re
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.nn.functional import logsigmoid

from liger_models import from_config, from_hub, load_tokenizer
from liger_models.commands.main import main
from liger_models.data import builtin
from liger_models.losses.grpo import LOSS_TYPES
from liger_models.losses.preference import DPO_LOSSES
from liger_models.training.output import checkpoint
from liger_models.training.tasks import rewards
from liger_models.training.tasks.settings import DPOSettings, GRPOSettings
from tests.scripted import REASONING, REPLIES, THINKING, dictate, write_checkpoint
from tests.training.runs import assert_same_run, metrics, run, sentences, weights, write_rows
from tests.training.task_runs import NAMES, assert_close_runs, checksum, pairs, prompts, run_task


@pytest.fixture(scope="module")
def base(pretrained):
    return pretrained("llama")


@pytest.fixture(scope="module")
def other(base, tmp_path_factory):
    """The same tokenizer on another family, with another width, a soft cap and a padded vocabulary."""
    folder, config = tmp_path_factory.mktemp("other"), json.loads((base / "config.json").read_text())
    keys = {name: config[name] for name in ("head_dim", "num_attention_heads", "num_key_value_heads", "eos_token_id")}
    keys |= dict(hidden_size=64, intermediate_size=64, num_hidden_layers=1, vocab_size=config["vocab_size"] + 5)
    torch.manual_seed(1)
    config = keys | dict(model_type="gemma3_text", final_logit_softcapping=4.0, initializer_range=0.2)
    from_config(config, device="cpu").save_pretrained(folder)
    load_tokenizer(base).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def whole(base, other, tmp_path_factory):
    """Each task in one process, with a step in one micro-batch."""
    root = tmp_path_factory.mktemp("whole")

    def make(name):
        if not (root / name).exists():
            run_task(name, base, other, root / name, save_steps=1)
        return root / name

    return make


@torch.no_grad()
def answer_logprobs(folder, texts):
    """For each (prompt, answer): the log-probs of the prompt's tokens and of the answer's, from whole logits."""
    model, tokenizer, found = from_hub(folder, device="cpu"), load_tokenizer(folder), []
    for prompt, answer in texts:
        ids = torch.tensor([*tokenizer.encode(prompt + answer), tokenizer.eos_token_id])
        values = model(ids[None]).logits[0, :-1].double().log_softmax(-1).gather(1, ids[1:, None])[:, 0]
        found.append(values.tensor_split([len(tokenizer.encode(prompt)) - 1]))
    return found


@pytest.mark.parametrize("task", ["dpo", "orpo", "cpo", "simpo", "kto"])
def test_a_preference_loss_is_its_papers_formula(task, base, other, tmp_path):
    rows = pairs(2)
    texts = [(row["prompt"], row[side]) for row in rows for side in ("chosen", "rejected")]
    scored = answer_logprobs(base, texts)
    sums, means = (torch.stack([reduce(answer) for _, answer in scored]) for reduce in (torch.sum, torch.mean))
    nll = -torch.cat([answer for _, answer in scored[::2]]).mean()

    def ratios(texts):
        ours, theirs = (answer_logprobs(folder, texts) for folder in (base, other))
        return torch.stack([a.sum() - b.sum() for (_, a), (_, b) in zip(ours, theirs, strict=True)])

    def margin(scores):
        return scores[::2] - scores[1::2]

    if task == "dpo":
        options = dict(ref_model=other, loss_type=["sigmoid", "sft"], loss_weights=[2, 0.5], label_smoothing=0.1)
        gap = 0.3 * margin(ratios(texts))
        expected = -2 * (0.9 * logsigmoid(gap) + 0.1 * logsigmoid(-gap)).mean() + 0.5 * nll
    elif task == "orpo":
        options, odds = {}, means - (1 - means.exp()).log()
        expected = (
            -torch.cat([torch.cat(parts) for parts in scored[::2]]).mean() - 0.3 * logsigmoid(margin(odds)).mean()
        )
    elif task == "cpo":
        options, expected = dict(cpo_alpha=0.7), 0.7 * nll - logsigmoid(0.3 * margin(sums)).mean()
    elif task == "simpo":
        options, expected = dict(simpo_gamma=0.9), -logsigmoid(0.3 * margin(means) - 0.9).mean()
    else:
        options = dict(ref_model=other, undesirable_weight=3)
        kl = ratios([(texts[own][0], texts[theirs][1]) for own, theirs in enumerate([3, 3, 1, 1])]).mean()
        gain = 0.3 * (ratios(texts) - kl)
        expected = ((1 - gain[::2].sigmoid()) + 3 * (1 - (-gain[1::2]).sigmoid())).mean() / 2
        assert kl > 0
    _, (line,) = run(base, tmp_path, task=task, dataset=rows, beta=0.3, max_steps=1, shuffle_dataset=False, **options)
    assert line["loss"] == pytest.approx(expected.item(), rel=1e-4)


def test_a_students_divergence_is_that_of_the_logits_and_falls(base, other, tmp_path):
    rows, tokenizer = sentences(4), load_tokenizer(base)
    student, teacher, each = from_hub(base, device="cpu"), from_hub(other, device="cpu"), []
    for row in rows:
        ids = torch.tensor([tokenizer.encode(row["text"])])
        q = (student(ids).logits[0] / 2).log_softmax(-1)
        p = (teacher(ids).logits[0, :, : q.shape[1]] / 2).log_softmax(-1)
        each.append((p.exp() * (p - q)).sum(1))
    options = dict(task="distill", teacher=other, beta=0, temperature=2, weight_hard_loss=0.01, learning_rate=5e-3)
    _, lines = run(base, tmp_path, dataset=rows, max_steps=25, **options)
    assert lines[0]["soft_loss"] == pytest.approx(torch.cat(each).mean().item(), rel=1e-4)
    assert lines[0]["loss"] == pytest.approx(lines[0]["soft_loss"] + 0.01 * lines[0]["hard_loss"])
    assert lines[-1]["soft_loss"] < lines[0]["soft_loss"] / 2


def test_dpos_margin_grows_from_zero_with_the_adapters_off_as_the_reference(base, tmp_path):
    held_out = pairs(6, seed=1)
    lora = dict(lora_r=4, lora_target_modules=["all-linear", "lm_head"], lora_dropout=0.1, learning_rate=1e-2)
    _, lines = run(base, tmp_path, task="dpo", dataset=pairs(40), eval_dataset=held_out, max_steps=15, **lora)
    assert lines[0]["rewards/margins"] == pytest.approx(0, abs=1e-6)
    assert lines[-1]["eval_rewards/margins"] > 0.5 and lines[-1]["eval_rewards/accuracies"] == 1
    texts = [(row["prompt"], row["chosen"]) for row in held_out]
    tuned, first = (sum(answer.sum() for _, answer in answer_logprobs(folder, texts)) for folder in (tmp_path, base))
    assert lines[-1]["eval_rewards/chosen"] == pytest.approx(0.1 * (tuned - first).item() / 6, abs=1e-4)


def test_grpos_reward_rises_from_the_command_line(base, tmp_path, capsys):
    (tmp_path / "toy.py").write_text("from tests.training.task_runs import mentions\n")
    data = write_rows(tmp_path / "prompts.jsonl", prompts(8))
    line = (
        f"train --model {base} --task grpo --dataset {data} --eval-dataset {data} --reward {tmp_path}/toy.py:mentions"
    )
    line += " --max-completion-length 4 --per-device-train-batch-size 64 --num-generations 32 --learning-rate 3e-3"
    line += " --max-steps 20 --eval-steps 0 --scale-rewards none --log-completions --device cpu"
    assert main([*line.split(), "--output-dir", str(tmp_path / "run")]) == 0
    lines = metrics(tmp_path / "run")
    assert lines[0]["reward"] < 0.1 and lines[-1]["eval_reward"] > 1 and lines[-2]["entropy"] < lines[0]["entropy"]
    assert json.loads((tmp_path / "run" / "settings.json").read_text())["scale_rewards"] == "none"
    assert re.search(r"reward [1-4]: '.*cat", capsys.readouterr().out)


@pytest.mark.parametrize("name", NAMES)
def test_accumulation_changes_nothing(name, whole, base, other, tmp_path):
    run_task(name, base, other, tmp_path, per_device_train_batch_size=1, gradient_accumulation_steps=4)
    assert_close_runs(tmp_path, whole(name))
    assert all(line["grad_norm"] > 0 for line in metrics(tmp_path)[:-1])


@pytest.mark.parametrize("name", ["kto", "reward", "grpo", "on-policy"])
def test_a_resumed_run_is_the_unbroken_one(name, whole, base, other, tmp_path):
    """GRPO stops between two steps on the same completions."""
    run_task(name, base, other, tmp_path, resume_from_checkpoint=whole(name) / "checkpoint-1")
    assert_same_run(tmp_path, whole(name))


def test_grpo_clips_only_once_the_weights_have_moved(whole):
    first, second, third, _ = metrics(whole("grpo"))
    assert first["reward"] == second["reward"] != third["reward"]
    assert first["clip_ratio"] == third["clip_ratio"] == first["kl"] == 0 < second["clip_ratio"] and second["kl"] > 0


def test_a_failing_reward_saves_the_run(whole, base, other, tmp_path):
    def fragile(completion_ids, trainer_state):
        return checksum(completion_ids) if trainer_state.global_step < 2 else {}["answer"]

    with pytest.raises(ValueError, match=r"fragile failed with KeyError: 'answer' \(.*test_tasks.py, line"):
        run_task("grpo", base, other, tmp_path, reward=fragile)
    assert list(checkpoint.checkpoints(tmp_path)) == [2]
    run_task("grpo", base, other, tmp_path, resume_from_checkpoint=True)
    torch.testing.assert_close(weights(tmp_path), weights(whole("grpo")), rtol=0, atol=0)


def test_a_reward_that_exits_saves_the_run_and_is_named(base, other, tmp_path):
    def quitter(completion_ids, trainer_state):
        return checksum(completion_ids) if trainer_state.global_step < 2 else sys.exit(0)

    with pytest.raises(ValueError, match=r"quitter failed with SystemExit: 0 \(.*test_tasks.py, line"):
        run_task("grpo", base, other, tmp_path, reward=quitter)
    assert list(checkpoint.checkpoints(tmp_path)) == [2]


def test_an_exit_is_an_error_wherever_a_rewards_code_runs(tmp_path):
    async def leave():
        sys.exit(0)

    async def gathered():
        await asyncio.gather(leave())

    def lazy():
        yield sys.exit(0)

    for function in (leave, gathered, lazy):
        with pytest.raises(rewards.RewardError, match=f"{function.__name__} failed with SystemExit: 0"):
            rewards.Rewards([function], [])([{"prompt": "a"}], ["b"], [[1]], None)
    (tmp_path / "script.py").write_text("raise SystemExit")
    with pytest.raises(rewards.RewardError, match=r"script.py:score: importing .* failed with SystemExit"):
        rewards.Rewards([f"{tmp_path}/script.py:score"], [])


def test_completions_that_are_all_masked_teach_nothing(base, other, tmp_path):
    options = dict(mask_truncated_completions=True, max_completion_length=1, top_k=1, max_steps=2)
    _, lines = run_task("grpo", base, other, tmp_path, **options)
    assert lines[1]["completions/clipped_ratio"] == 1 and lines[1]["loss"] == lines[1]["grad_norm"] == 0


def test_rewards_are_called_as_trl_calls_them():
    async def chatty(prompts, completions, level, **rest):
        assert completions == [[dict(role="assistant", content=" cat")], " cat"] and level == [None, 3]
        assert rest.keys() == {"completion_ids", "trainer_state"}
        prompts[0].clear()
        return [None, True]

    rows = [dict(prompt=[dict(role="user", content="a")]), dict(prompt="b", level=3)]
    given = rows, [[dict(role="assistant", content=" cat")], " cat"], [[7, 2]] * 2, None
    table = rewards.Rewards([chatty], ["prompt", "level"])(*given)
    np.testing.assert_equal(table, [[np.nan], [1]])
    assert rows[0]["prompt"]
    for returned in (1.0, [1.0], "12", ["a", "b"], [1, np.inf]):
        with pytest.raises(ValueError, match="for each of 2 completions"):
            rewards.Rewards([lambda returned=returned: returned], [])(*given)


def rewarded(folder, prompt, column="completions", **options):
    """What a reward gets in one step of GRPO."""
    seen = []

    def record(**given):
        seen.extend(given[column])
        return range(len(given[column]))

    options = dict(max_length=None, max_completion_length=80, num_generations=4, max_steps=1, save_steps=0) | options
    run(folder, folder.with_name("run"), task="grpo", dataset=[dict(prompt=prompt)], reward=record, **options)
    return seen


@pytest.mark.parametrize("template", REPLIES)
def test_a_reward_gets_the_answer_with_the_reasoning_beside_it(template, tmp_path, monkeypatch):
    text, key = REPLIES[template]
    dictate(monkeypatch, write_checkpoint(tmp_path / "model", template), text)
    message = {"role": "assistant", "content": "4", key: REASONING}
    assert rewarded(tmp_path / "model", [dict(role="user", content="2 + 2?")]) == [[message]] * 4


@pytest.mark.parametrize("template", REPLIES)
def test_a_reward_can_get_the_whole_reply(template, tmp_path, monkeypatch):
    text, _ = REPLIES[template]
    dictate(monkeypatch, write_checkpoint(tmp_path / "model", template), text)
    seen = rewarded(tmp_path / "model", [dict(role="user", content="2 + 2?")], rewards_see_reasoning=True)
    assert seen == [[{"role": "assistant", "content": text}]] * 4


def test_trls_format_reward_works_with_the_whole_reply_and_a_warning_says_so_early(tmp_path, monkeypatch):
    think_format_reward = pytest.importorskip("trl.rewards").think_format_reward
    dictate(monkeypatch, write_checkpoint(tmp_path / "model", "qwen3"), THINKING)
    warned = []

    def varied(completions):
        warned.append(len(caught))
        return range(len(completions))

    options = dict(task="grpo", dataset=[dict(prompt=[dict(role="user", content="2 + 2?")])], num_generations=4)
    options |= dict(reward=[think_format_reward, varied], max_length=None, max_completion_length=80, save_steps=0)
    with pytest.warns(match="think_format_reward has been 0 for every answer.*--rewards-see-reasoning") as caught:
        run(tmp_path / "model", tmp_path / "split", max_steps=5, **options)
    assert [count - warned[0] for count in warned] == [0, 0, 0, 1, 1]
    dictate(monkeypatch, load_tokenizer(tmp_path / "model"), THINKING)
    with pytest.warns(match=r"think_format_reward has been 1 .* nothing\.$"):
        _, (line,) = run(tmp_path / "model", tmp_path / "whole", max_steps=1, rewards_see_reasoning=True, **options)
    assert line["rewards/think_format_reward/mean"] == 1


def test_every_loss_type_has_its_flag_value():
    assert set(DPOSettings.LOSS_TYPES) == {*DPO_LOSSES, "sft"} and GRPOSettings.LOSS_TYPES == LOSS_TYPES


@pytest.mark.parametrize(("template", "expected"), [("gptoss", "4"), ("qwen3", THINKING)])
def test_a_text_prompts_completion_is_text(template, expected, tmp_path, monkeypatch):
    dictate(monkeypatch, write_checkpoint(tmp_path / "model", template), REPLIES[template][0])
    assert rewarded(tmp_path / "model", "2 + 2?") == [expected] * 4


@pytest.mark.parametrize(("prompt", "expected"), [("Answer: ", "yes"), ("Answer:", " yes")])
def test_a_prompts_last_space_is_no_part_of_its_completion(prompt, expected, tmp_path, monkeypatch):
    dictate(monkeypatch, write_checkpoint(tmp_path / "model", "qwen3"), " yes")
    assert rewarded(tmp_path / "model", prompt) == [expected] * 4


def test_template_variables_reach_grpos_prompts(tmp_path, capsys):
    write_checkpoint(tmp_path / "model", "qwen3")
    options = dict(chat_template_kwargs={"enable_thinking": False}, log_completions=True, max_completion_length=1)
    rewarded(tmp_path / "model", [dict(role="user", content="2 + 2?")], **options)
    assert r"assistant\n<think>\n\n</think>\n\n'" in capsys.readouterr().out


def test_rows_that_pad_the_vocabulary_are_never_sampled(tmp_path):
    tokenizer = write_checkpoint(tmp_path / "model", "qwen3", padding=400)
    answers = rewarded(tmp_path / "model", "2 + 2?", "completion_ids", max_completion_length=12)
    assert all(max(ids) < len(tokenizer) and (len(ids) == 12 or ids[-1] == tokenizer.eos_token_id) for ids in answers)


@pytest.mark.parametrize(("scale", "spread"), [("none", 1), ("group", 2**0.5 + 1e-4), ("batch", 3.2**0.5 + 1e-4)])
def test_advantages_leave_out_what_has_no_reward(scale, spread):
    table = np.array([[1, np.nan], [1, 1], [np.nan, np.nan], [5, 0], [3, 1], [1, 2]])
    groups = rewards.total_rewards(table, [1, 2]).reshape(2, 3)
    np.testing.assert_allclose(rewards.advantages(groups, scale), np.array([-1, 1, 0, 0, 0, 0]) / spread)


@pytest.mark.parametrize("task", ["kto", "grpo"])
def test_a_new_vision_model_takes_pictures(task, tmp_path):
    rows = [dict(prompt=row["messages"][:1], images=row["images"]) for row in builtin.drawings(2, 32)]
    rows = [row | dict(chosen="A cat.", rejected="A dog.") for row in [*rows, dict(prompt="Hello")]]
    options = dict(reward=checksum, num_generations=2, beta=0.1, max_completion_length=3) if task == "grpo" else {}
    _, lines = run("gemma3_vision", tmp_path, task=task, dataset=rows, max_length=128, max_steps=2, **options)
    assert lines[0]["kl"] == 0 and lines[1]["grad_norm"] > 0  # the reference was drawn as the model was


def test_a_familys_student_takes_the_teachers_tokenizer(other, tmp_path):
    _, lines = run("qwen3", tmp_path, task="distill", teacher=other, loss_type="cosine", max_steps=2, warmup_steps=0)
    assert load_tokenizer(tmp_path).encode("a small cat") == load_tokenizer(other).encode("a small cat")
    assert 0.5 < lines[1]["soft_loss"] < lines[0]["soft_loss"] < 1.5


@pytest.mark.parametrize(
    ("name", "shown"), [("dpo", "pair 1, rejected"), ("grpo", "prompt 1"), ("distill", "The teacher is")]
)
def test_a_dry_run_shows_the_data_and_writes_nothing(name, shown, base, other, tmp_path, capsys):
    run_task(name, base, other, tmp_path / "run", dry_run=True)
    printed = capsys.readouterr().out
    assert shown in printed and "(this run)" in printed and not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--beta 0.1", "--beta does not apply to --task sft"),
        ("--task dpo --packing", "--packing does not apply to --task dpo. It is for sft, distill"),
        ("--task orpo --label-smoothing 0", "--label-smoothing does not apply"),
        ("--task simpo --ref-model x", "It is for dpo, kto, grpo"),
        ("--task distill --top-k 5", "It is for grpo, distill --lmbda 1"),
        ("--task dpo", "needs a --dataset with `chosen` and `rejected`"),
        ("--task dpo --loss-type dapo", "takes one of sigmoid"),
        ("--task dpo --loss-type ipo --label-smoothing 0.1", "no effect on --loss-type ipo"),
        ("--task dpo --loss-weights 1 2", "has 2 values, but --loss-type has 1"),
        ("--task dpo --loss-weights heavy", "takes numbers"),
        ("--task dpo --dataset rows.jsonl", "line 1: for this task a row needs `chosen` and `rejected`"),
        ("--dataset rows.jsonl", "Prompts alone are for --task grpo"),
        ("--task kto --dataset rows.jsonl --per-device-train-batch-size 1", "2 or more"),
        ("--task grpo --dataset rows.jsonl", "needs a reward function"),
        ("--task grpo --dataset rows.jsonl --reward toy.py:f --num-generations 3", "8 completions"),
        ("--task grpo --dataset rows.jsonl --reward toy.py:f --ref-model x", "add a --beta above 0"),
        ("--task grpo --dataset rows.jsonl --reward toy.py", "takes FILE.py:FUNCTION"),
        ("--task grpo --dataset rows.jsonl --reward absent.py:f", "there is no file"),
        ("--task grpo --dataset rows.jsonl --reward toy.py:g", "has no g. Its functions are: f"),
        ("--task grpo --dataset rows.jsonl --reward toy.py:f", "needs `answer`, which is not a column"),
        ("--task grpo --reward toy.py:f --loss-type sapo --epsilon 0.1", "no effect on --loss-type sapo"),
        ("--task grpo --reward toy.py:f --max-tool-calling-iterations 1", "needs --tools"),
        ("--task grpo --reward toy.py:f --vllm-importance-sampling-clip-min 3", "must be below"),
        ("--task grpo --dataset rows.jsonl --reward toy.py:f --tools toy.py:f", "needs a docstring"),
        ("--task distill --dataset rows.jsonl", "add --teacher"),
        ("--task distill --teacher x --lmbda 0.5", "--lmbda takes 0"),
        (
            "--task distill --dataset rows.jsonl --teacher x --loss-type cosine --temperature 2",
            "no effect on --loss-type cosine",
        ),
        ("--task distill --teacher . --output-dir . --overwrite-output-dir", "is the run's --teacher"),
    ],
)
def test_a_mistake_is_named_before_anything_is_written(line, message, base, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_rows(Path("rows.jsonl"), prompts())
    Path("toy.py").write_text("def f(completions, answer): ...")
    assert main(["train", "--model", str(base), *line.split()]) == 1
    assert message in capsys.readouterr().err and not Path("runs").exists()


def test_a_teacher_with_another_tokenizer_is_refused(base, tmp_path):
    run("llama", tmp_path / "teacher", dataset=builtin.manual()[:3], max_steps=2, save_steps=0)
    with pytest.raises(ValueError, match=r"must have the tokenizer of --model.*token \d+ is"):
        run(base, tmp_path / "run", task="distill", teacher=tmp_path / "teacher")


def test_a_nan_reward_is_an_error_and_async_rewards_share_one_loop():
    loops = []

    async def judge(completions):
        loops.append(asyncio.get_running_loop())
        return [1.0 if len(loops) < 3 else math.nan]

    async def notebook():
        return rewards.Rewards([judge], [])([{"prompt": "a"}], ["b"], [[1]], None)

    assert asyncio.run(notebook()) == asyncio.run(notebook()) == [[1.0]] and loops[0] is loops[1]
    with pytest.raises(rewards.RewardError, match="finite number"):
        asyncio.run(notebook())
