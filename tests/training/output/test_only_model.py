"""--save-only-model leaves the optimizer out of checkpoints, but not out of the one that an interrupt leaves."""

import signal

import pytest
import torch

from tests.training.runs import assert_same_run, before_step, run, sentences, weights

ADAPTER = {"lora_r": 2, "use_dora": True, "lora_modules_to_save": "lm_head"}
both_kinds = pytest.mark.parametrize("kind", [{}, ADAPTER], ids=["whole", "adapter"])


@both_kinds
def test_the_best_is_exported_and_resuming_is_refused(kind, pretrained, tmp_path):
    # With the highest loss as the best, that is not the last step.
    best = dict(eval_dataset=sentences(), eval_steps=2, load_best_model_at_end=True, greater_is_better=True)
    run(pretrained("llama"), tmp_path, save_only_model=True, save_steps=2, **best, **kind)
    assert len(list(tmp_path.glob("checkpoint-*/**/*.safetensors"))) == 2
    torch.testing.assert_close(weights(tmp_path), weights(tmp_path / "checkpoint-2"), rtol=0, atol=0)
    with pytest.raises(ValueError, match=r"saved with --save-only-model.*--model \S+checkpoint-4\.$"):
        run(pretrained("llama"), tmp_path, resume_from_checkpoint=True, max_steps=6)


@both_kinds
@pytest.mark.parametrize("step", [2, pytest.param(3, marks=pytest.mark.slow)], ids=["at a checkpoint", "between two"])
def test_an_interrupted_run_goes_on_exactly(step, kind, pretrained, tmp_path, monkeypatch, capsys):
    base = pretrained("llama")  # its first use trains, which must not get the signal

    def train(name, **options):
        return run(base, tmp_path / name, save_only_model=True, save_steps=2, **kind, **options)

    before_step(monkeypatch, step, lambda _: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        train("run")
    assert f"To go on from step {step}" in capsys.readouterr().err
    assert_same_run(train("run", resume_from_checkpoint=True).output_dir, train("unbroken").output_dir)
    assert [path.parent.name for path in tmp_path.glob("run/*/optimizer")] == [f"checkpoint-{step}"]
    with pytest.raises(ValueError, match=rf"or resume \S+checkpoint-{step}"):
        train("run", resume_from_checkpoint=True)
