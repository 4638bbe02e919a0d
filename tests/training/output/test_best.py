"""The best checkpoint is kept, named and exported, and a run stops when its evaluations no longer improve."""

import json
import signal

import pytest
import torch

from liger_models.training import loop
from tests.training.output.projects import saved, stored_weights
from tests.training.runs import before_step, metrics, run, sentences, weights
from tests.training.task_runs import run_task

LOSSES = [11.0, 10.4, 10.8, 11.0, 10.9, 10.0]
EVALUATED = dict(eval_dataset=sentences(3), eval_steps=1)


@pytest.fixture
def train(pretrained, tmp_path, monkeypatch):
    """Runs whose evaluations give LOSSES, in order."""
    losses, real = iter(LOSSES), loop.evaluate
    monkeypatch.setattr(loop, "evaluate", lambda *args: real(*args) | {"loss": next(losses)})
    return lambda name="run", **options: run(pretrained("llama"), tmp_path / name, **EVALUATED | options).output_dir


@pytest.mark.parametrize(
    ("options", "kept", "best"),
    [
        (dict(save_steps=1, save_total_limit=2), [2, 4], 2),
        (dict(save_steps=1, save_total_limit=1), [2, 4], 2),
        ({}, [2, 4], 2),
        (dict(max_steps=6, save_steps=2), [2, 4, 6], 6),
        (dict(metric_for_best_model="eval_loss", greater_is_better=True), [1, 4], 1),
    ],
)
def test_the_best_checkpoint_is_kept_and_named(options, kept, best, train, capsys):
    folder = train(**options)
    assert saved(folder) == kept
    last_line = capsys.readouterr().out.splitlines()[-1]
    assert last_line == f"The best checkpoint is {folder}/checkpoint-{best} (eval_loss {LOSSES[best - 1]:.4f})."


def test_a_run_that_saves_no_checkpoints_names_its_best_step(train, capsys):
    assert saved(train(save_strategy="no")) == []
    assert "The best evaluation was at step 2 (eval_loss 10.4000), not saved." in capsys.readouterr().out


def test_the_best_and_the_patience_outlast_a_resume(train, tmp_path, monkeypatch, capsys):
    options = dict(max_steps=6, save_total_limit=1, load_best_model_at_end=True, early_stopping_patience=3)
    before_step(monkeypatch, 4, lambda _: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(SystemExit):
        train(**options)
    folder = train(resume_from_checkpoint=True, max_steps=6)
    assert saved(folder) == [2, 5] and "Stopping early at step 5" in capsys.readouterr().out
    assert [line["eval_loss"] for line in metrics(folder) if "eval_loss" in line] == LOSSES[:5]

    best = stored_weights(folder / "checkpoint-2")
    fork = train("fork", resume_from_checkpoint=folder, max_steps=6)
    assert "resume with --early-stopping-patience none" in capsys.readouterr().out
    for export in (folder, fork):
        torch.testing.assert_close(weights(export), best, rtol=0, atol=0)
        assert json.loads((export / "export.json").read_text()) == {"step": 2, "last_step": 5}
    train("fork", resume_from_checkpoint=True, max_steps=6, early_stopping_patience=None)
    assert metrics(fork)[-1]["step"] == 6


def test_a_run_resumed_into_a_new_folder_owns_its_best_checkpoint(train, tmp_path):
    first = train(max_steps=3, load_best_model_at_end=True)
    best = stored_weights(first / "checkpoint-2")
    train("fork", resume_from_checkpoint=first, max_steps=4)
    first.rename(tmp_path / "moved")
    fork = train("fork", resume_from_checkpoint=True, max_steps=5)
    torch.testing.assert_close(weights(fork), best, rtol=0, atol=0)


@pytest.mark.parametrize("change", [dict(eval_dataset=sentences(3, seed=1)), dict(greater_is_better=True)])
def test_the_best_of_an_earlier_ranking_is_kept(change, train):
    train(max_steps=3, save_total_limit=1)
    for steps in 4, 5:
        assert 2 in saved(train(max_steps=steps, resume_from_checkpoint=True, **change))


def test_other_evaluation_data_starts_a_new_ranking(train, capsys):
    train(max_steps=2)
    folder = train(max_steps=3, resume_from_checkpoint=True, eval_dataset=sentences(3, seed=1), eval_steps=0)
    printed = capsys.readouterr().out
    assert "the evaluation data has changed" in printed and f"is {folder}/checkpoint-3 (eval_loss 10.8" in printed


def test_an_unknown_metric_is_refused_after_one_step(train):
    with pytest.raises(ValueError, match=r"accuracy is not a metric .* has loss, mean_token_accuracy") as refusal:
        train(metric_for_best_model="accuracy", eval_steps=0)
    assert refusal.traceback[-2].name == "_take"


def test_grpos_best_has_the_highest_reward(pretrained, tmp_path, capsys):
    def reward(completions, trainer_state):
        return [float(trainer_state.global_step == 2)] * len(completions)

    run_task("grpo", pretrained("llama"), None, tmp_path, reward=reward, eval_steps=1, save_steps=500)
    assert f"is {tmp_path}/checkpoint-2 (eval_reward 1.0000)" in capsys.readouterr().out
