"""Every post-training task on a GPU, in bf16 on the Triton path."""

import math

import pytest
import torch

from liger_models.training.step import TrainStep
from tests.training.fp8_cases import needs_fp8
from tests.training.runs import run
from tests.training.task_runs import NAMES, run_task

pytestmark = pytest.mark.gpu
LORA = dict(lora_r=8)


def run_on_gpu(name, base, folder, **options):
    """A student starts as its teacher, and would have nothing to learn, so it starts from scratch."""
    fresh = dict(from_scratch=True) if name in ("distill", "on-policy") else {}
    *lines, evaluation = run_task(name, base, base, folder, device="cuda", **fresh, **options).metrics
    assert len(lines) == 3 and all(0 < line["grad_norm"] < math.inf for line in lines)
    assert math.isfinite(evaluation["eval_loss"])
    return lines


@pytest.mark.parametrize(
    ("name", "options"),
    [*((name, {}) for name in NAMES), ("dpo", LORA), ("grpo", LORA), ("kto", dict(from_scratch=True))],
)
def test_a_task_trains_and_its_steps_never_wait_for_the_gpu(name, options, pretrained, tmp_path, monkeypatch, capsys):
    real_step, calls = TrainStep.__call__, []

    def guarded_step(*args, **keywords):
        torch.cuda.set_sync_debug_mode("error" if calls else "default")  # the first compiles kernels and fills caches
        calls.append(None)
        try:
            return real_step(*args, **keywords)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(TrainStep, "__call__", guarded_step)
    lines = run_on_gpu(name, pretrained("llama"), tmp_path, cuda_graphs=False, **options)
    assert "in bfloat16, on the triton back end" in capsys.readouterr().out
    if name in ("dpo", "kto"):  # the model is still its reference, up to rounding
        assert lines[0]["loss"] == pytest.approx(math.log(2) if name == "dpo" else 0.5, abs=0.01)
    if name == "grpo":
        assert lines[0]["clip_ratio"] == 0 and lines[0]["kl"] < 1e-3
        assert all(line["sampling/sampling_logp_difference/mean"] < 0.05 for line in lines)  # bf16's rounding


@pytest.mark.parametrize("name", ["dpo", "grpo"])
def test_a_recurrent_state_forks_in_graphs_and_in_the_engine(name, pretrained, tmp_path):
    lines = run_on_gpu(name, pretrained("qwen3_5"), tmp_path, cuda_graphs=True, **LORA)
    if name == "dpo":
        assert lines[0]["loss"] == pytest.approx(math.log(2), abs=0.01)
    else:
        assert all(line["sampling/sampling_logp_difference/mean"] < 0.05 for line in lines)


@needs_fp8
@pytest.mark.parametrize("lora", [False, True])
def test_the_reference_starts_equal_in_fp8(lora, pretrained, tmp_path):
    model = pretrained("llama")
    if lora:  # an adapter that is its own reference
        model = run(model, tmp_path / "adapter", save_steps=0, **LORA).output_dir
    first, *_ = run_on_gpu("dpo", model, tmp_path / "run", fp8=True)
    assert first["loss"] == pytest.approx(math.log(2), abs=1e-3)
