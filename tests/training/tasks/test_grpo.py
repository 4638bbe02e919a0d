"""GRPO's losses and importance weights beside TRL's, and the groups that it leaves out."""

from collections import defaultdict
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from liger_models import from_hub
from liger_models.generation.engine import Engine
from liger_models.losses.grpo import grpo, sampler_weights
from liger_models.training.memory.measure import predict_prepare
from liger_models.training.tasks import rewards
from liger_models.training.tasks.grpo import GRPO
from liger_models.training.tasks.settings import SAMPLER_WEIGHT_MODES
from tests.training.runs import weights
from tests.training.task_runs import checksum, run_task


def trl_loss(values, inputs, **options):
    """The loss and the metrics of TRL's trainer, for a model whose log-probs are `values`."""
    trl = pytest.importorskip("trl")
    config = trl.GRPOConfig(use_cpu=True, bf16=False, use_vllm=True, vllm_importance_sampling_clip_min=0.6, **options)
    alone = SimpleNamespace(num_processes=1, device="cpu", gather=lambda x: x, reduce=lambda x, reduction: x)
    trainer = SimpleNamespace(**vars(config), args=config, accelerator=alone, model=torch.nn.Identity())
    vars(trainer).update(epsilon_low=config.epsilon, epsilon_high=config.epsilon_high or config.epsilon)
    vars(trainer).update(aux_loss_enabled=False, current_gradient_accumulation_steps=1, _entropy_bonus_enabled=False)
    trainer._metrics = defaultdict(lambda: defaultdict(list))
    trainer._get_per_token_logps_and_entropies = lambda *_, **__: (values, torch.zeros_like(values), None)
    ids = torch.zeros(values.shape, dtype=torch.long)
    inputs = inputs | dict(prompt_ids=ids, prompt_mask=ids, completion_ids=ids)
    loss = trl.GRPOTrainer._compute_loss(trainer, None, inputs)
    return loss, {name: value for name, (value,) in trainer._metrics["train"].items()}


@pytest.mark.parametrize("mode", SAMPLER_WEIGHT_MODES)
@pytest.mark.parametrize(("loss_type", "level"), [("dapo", "token"), ("cispo", "token"), ("sapo", "sequence")])
def test_losses_gradients_and_sampling_metrics_are_trls(loss_type, level, mode):
    torch.manual_seed(0)
    values = (-3 * torch.rand(8, 6, dtype=torch.float64)).requires_grad_()
    old, reference = (values.detach() + torch.randn_like(values) for _ in range(2))
    sampled, advantages = old + 0.7 * torch.randn_like(old), torch.randn(8, dtype=torch.float64)
    mask = torch.rand(8, 6) < 0.7
    inputs = dict(old_per_token_logps=old, ref_per_token_logps=reference, sampling_per_token_logps=sampled)
    inputs |= dict(completion_mask=mask.long(), advantages=advantages, num_items_in_batch=mask.sum())
    options = dict(loss_type=loss_type, importance_sampling_level=level, beta=0.1, use_bias_correction_kl=True)
    expected, theirs = trl_loss(values, inputs, vllm_importance_sampling_mode=mode, **options)

    ratio, ours = sampler_weights(old, sampled, mask, mode=mode, clip_min=0.6, clip_max=3.0)
    loss, metrics = grpo(values, mask, advantages, old, reference, vllm_is_ratio=ratio, **options)
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(*(torch.autograd.grad(each, values) for each in (loss, expected)))
    ours = {name: value.item() for name, value in (ours | metrics).items() if not name.startswith("clip_ratio")}
    assert ours == pytest.approx({k: v for k, v in theirs.items() if not k.startswith(("clip_ratio", "entropy"))})
    assert 0 < ours["sampling/frac_modified_importance_sampling_ratio"] < 1


@pytest.mark.parametrize("loss_type", ["cispo", "sapo"])
def test_a_ratio_that_overflows_leaves_the_gradient_finite(loss_type):
    values, mask = torch.zeros(2, 1, requires_grad=True), torch.ones(2, 1)
    loss = grpo(values, mask, torch.tensor([1.0, -1.0]), torch.full((2, 1), -200.0), loss_type=loss_type).loss
    assert loss.isfinite() and torch.autograd.grad(loss, values)[0].isfinite().all()


@pytest.mark.parametrize("iterations", [1, 2])
def test_the_samplers_gap_is_logged_and_weighs_the_gradient(iterations, pretrained, tmp_path, monkeypatch):
    def first_step(name, **options):
        options |= dict(reward=checksum, max_steps=1, temperature=0.7, top_k=20, num_iterations=iterations)
        return run_task("lean-grpo", pretrained("llama"), None, tmp_path / name, **options).metrics[0]

    def overconfident(engine, requests, real=Engine.generate):
        return [replace(each, logprobs=[x + np.log(2) for x in each.logprobs]) for each in real(engine, requests)]

    exact = first_step("exact")
    assert exact["sampling/sampling_logp_difference/max"] < 1e-4
    monkeypatch.setattr(Engine, "generate", overconfident)
    corrected, plain = first_step("corrected"), first_step("plain", vllm_importance_sampling_correction=False)
    assert corrected["sampling/importance_sampling_ratio/mean"] == pytest.approx(0.5, rel=1e-4)
    assert plain["sampling/sampling_logp_difference/mean"] == pytest.approx(np.log(2), rel=1e-4)
    assert [2 * corrected["grad_norm"], plain["grad_norm"]] == pytest.approx([exact["grad_norm"]] * 2, rel=1e-4)


@pytest.mark.parametrize("options", [dict(loss_type="dapo"), dict(loss_type="sapo", num_iterations=2)], ids=str)
def test_leaving_out_groups_without_advantage_changes_no_update(options, pretrained, tmp_path, monkeypatch):
    real, counts = GRPO._worth_computing, []

    def counted(task, advantages, training):
        kept = real(task, advantages, training)
        counts.append((len(kept), len(advantages), any(advantages)))
        return kept

    monkeypatch.setattr(GRPO, "_worth_computing", counted)
    options = options | dict(per_device_train_batch_size=4, gradient_accumulation_steps=2, max_steps=4)
    lean = run_task("lean-grpo", pretrained("llama"), None, tmp_path / "lean", **options).metrics
    monkeypatch.setattr(GRPO, "_worth_computing", lambda _, advantages, training: list(range(len(advantages))))
    whole = run_task("lean-grpo", pretrained("llama"), None, tmp_path / "whole", **options).metrics

    assert any(kept < count and teaches for kept, count, teaches in counts)
    assert "num_iterations" in options or (lean[1]["grad_norm"] == 0 and not counts[1][2])
    for key in ("loss", "grad_norm", "reward", "num_tokens", "eval_entropy"):
        found, expected = ([line[key] for line in lines if key in line] for lines in (lean, whole))
        assert found and found == pytest.approx(expected, rel=1e-4, abs=1e-6)
    torch.testing.assert_close(weights(tmp_path / "lean"), weights(tmp_path / "whole"))


def test_equal_rewards_have_no_advantage_even_if_their_mean_rounds():
    assert np.full(3, 0.1).mean() != 0.1 and not rewards.advantages(np.full((1, 3), 0.1), "group").any()


def test_sampling_is_planned_with_a_gathered_copy_only_where_the_model_is_sharded(pretrained, tmp_path, monkeypatch):
    base, between = pretrained("qwen3_moe"), []

    def dry_run(unplanned, job, spec, ranks):
        between.append(predict_prepare(spec, job.plan))

    monkeypatch.setattr("liger_models.training.run.dry_run", dry_run)
    for layout in {}, dict(dp_replicate_size=1), dict(cp_size=2, ep_size=2):
        run_task("lean-grpo", base, None, tmp_path, dry_run=True, world_size=2, lora_r=2, **layout)
    whole, sharded, spread = between
    size = sum(param.nbytes for param in from_hub(base, dtype="bfloat16", device="meta").parameters())
    assert sharded - whole == pytest.approx(size, rel=0.05)  # the rest is the adapter
    assert spread > size
