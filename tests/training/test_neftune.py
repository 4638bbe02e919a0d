import pytest
import torch

from liger_models.training.memory.plan import StepPlan
from liger_models.training.neftune import with_neftune
from liger_models.training.objective import next_token_loss
from liger_models.training.optimizer import AdamW
from liger_models.training.step import TrainStep
from tests.tiny import build
from tests.training.runs import assert_same_run, metrics, run, sentences
from tests.training.steps import EagerRecorder, batch_of


@pytest.mark.parametrize("lengths", [(9, 1, 36, 4), (16, 16)])
def test_the_noise_has_the_magnitude_of_transformers_for_each_document_alone(lengths):
    model, batch = build("gemma3_text").train(), batch_of(*lengths)

    def embeds(model, batch, _):
        return model(**batch, output_hidden_states=True).hidden_states[0].flatten(0, 1)

    noise = with_neftune(embeds, 5)(model, batch, 1) - embeds(model, batch, 1)
    for part, length in zip(noise.split(lengths), lengths, strict=True):
        assert 0.85 < part.abs().max() / (5 / (length * 48) ** 0.5) < 1.001
    with torch.no_grad():
        assert torch.equal(with_neftune(embeds, 5)(model, batch, 1), embeds(model, batch, 1))


def test_each_replay_draws_the_noise_of_its_seed(device, monkeypatch):
    if device == "cpu":
        monkeypatch.setattr("liger_models.training.step.Recorder", EagerRecorder)
    model, batch, losses = build("llama", device).train(), batch_of(9, 4), []
    optimizer, plan = AdamW(model.named_parameters(), lr=0), StepPlan(tokens=48, graphs=True)
    step = TrainStep(model, optimizer, plan, max_grad_norm=1, objective=with_neftune(next_token_loss, 5))
    for seed in (0, 1, 0):
        torch.manual_seed(seed)
        losses.append(step([batch], 7)["loss"].item())
    assert losses[0] == losses[2] != losses[1]


def test_a_noisy_run_resumes_exactly_and_evaluates_without_noise(pretrained, tmp_path):
    options = dict(max_steps=3, warmup_steps=1, eval_dataset=sentences(4, 1), eval_steps=1)
    run(pretrained("llama"), tmp_path / "plain", save_steps=0, **options)
    options |= dict(neftune_noise_alpha=5, save_steps=2)
    run(pretrained("llama"), tmp_path / "whole", **options)
    plain, noisy = metrics(tmp_path / "plain"), metrics(tmp_path / "whole")
    assert plain[0]["loss"] != noisy[0]["loss"] and plain[1]["eval_loss"] == noisy[1]["eval_loss"]  # at a rate of 0
    run(pretrained("llama"), tmp_path / "again", resume_from_checkpoint=tmp_path / "whole/checkpoint-2", **options)
    assert_same_run(tmp_path / "again", tmp_path / "whole")
