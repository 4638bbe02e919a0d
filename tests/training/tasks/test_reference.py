"""The policy and what it is compared with start equal, whatever else the run uses."""

import json
import math
import os
import shutil

import pytest
import torch
import torch.distributed as dist

from liger_models import add_lora, from_hub
from liger_models.lora.files import factors
from liger_models.training.tasks import reference_cache
from tests.training.runs import assert_same_run, metrics, start, wait
from tests.training.steps import EagerRecorder
from tests.training.task_runs import assert_close_runs, run_task

FIRST_STEP = {
    "dpo": {"loss": math.log(2), "rewards/chosen": 0, "rewards/rejected": 0},
    "kto": {"loss": 0.5, "kl": 0},
    "grpo": {"kl": 0, "clip_ratio": 0},
    "distill": {"soft_loss": 0},
    "on-policy": {"soft_loss": 0},
}


@pytest.fixture(scope="module")
def base(pretrained, tmp_path_factory):
    """Phi-3 has dropout on the residual branches as well as in attention."""
    folder = shutil.copytree(pretrained("phi3"), tmp_path_factory.mktemp("dropout") / "model")
    config = json.loads((folder / "config.json").read_text()) | dict(attention_dropout=0.3, resid_pdrop=0.2)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.fixture(scope="module")
def adapter(base, tmp_path_factory):
    torch.manual_seed(0)
    model = add_lora(from_hub(base, device="cpu"), r=3, lora_dropout=0.2, trainable_token_indices=[2, 5])
    for parameter in factors(model).values():
        parameter.detach().normal_(std=0.1)
    model.save_pretrained(folder := tmp_path_factory.mktemp("adapter"))
    return folder


def assert_starts_equal(name, model, folder, **options):
    options |= dict(epsilon=1e-6) if name == "grpo" else {}  # so that any ratio but 1 counts as clipped
    _, (line,) = run_task(name, model, model, folder, max_steps=1, eval_dataset=None, eval_steps=0.25, **options)
    assert {key: line[key] for key in FIRST_STEP[name]} == pytest.approx(FIRST_STEP[name], abs=1e-6)


@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize("name", FIRST_STEP)
def test_with_dropout_in_the_config_which_the_export_keeps(name, fp8, base, tmp_path):
    assert_starts_equal(name, base, tmp_path, fp8=fp8, **dict(weight_hard_loss=1) if name == "distill" else {})
    config = json.loads((tmp_path / "config.json").read_text())
    assert (config["attention_dropout"], config["resid_pdrop"]) == (0.3, 0.2)


@pytest.mark.parametrize("name", ["dpo", "kto", "grpo"])
def test_with_an_adapter_as_the_model(name, adapter, tmp_path):
    assert_starts_equal(name, adapter, tmp_path, fp8=name != "kto")
    assert json.loads((tmp_path / "adapter_config.json").read_text())["lora_dropout"] == 0.2


@pytest.mark.parametrize("explicit", [False, True])
def test_with_a_new_adapter_on_four_bits_in_fp8(explicit, base, tmp_path):
    options = dict(load_in_4bit=True, lora_dropout=0.2, fp8=True, ref_model=base if explicit else None)
    assert_starts_equal("dpo", base, tmp_path, **options)


def test_a_named_reference_takes_the_four_bits_of_a_qlora_adapter(base, tmp_path):
    add_lora(from_hub(base, device="cpu", load_in_4bit=True), r=2).save_pretrained(tmp_path / "adapter")
    assert_starts_equal("dpo", tmp_path / "adapter", tmp_path / "run", ref_model=base)


def rank_main(rank, root, adapter):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo" if os.uname().sysname == "Linux" else "lo0"
    dist.init_process_group("gloo", init_method=(root / "store").as_uri(), rank=rank, world_size=2)
    run_task("kto", adapter, None, root / "sharded", per_device_train_batch_size=1, gradient_accumulation_steps=2)
    assert_starts_equal("grpo", adapter, root / "sampled")
    dist.destroy_process_group()


def test_an_adapter_stays_its_own_reference_through_training_resuming_and_sharding(adapter, tmp_path):
    ranks = [start(rank_main, rank, tmp_path, adapter) for rank in range(2)]
    own = tmp_path / "own"
    run_task("kto", adapter, None, own, save_steps=1)
    assert abs(metrics(own)[-1]["eval_rewards/chosen"]) > 1e-3
    run_task("kto", adapter, None, tmp_path / "explicit", ref_model=adapter)
    assert_same_run(tmp_path / "explicit", own)
    run_task("kto", adapter, None, tmp_path / "resumed", resume_from_checkpoint=own / "checkpoint-2")
    assert_same_run(tmp_path / "resumed", own)
    assert [wait(process) for process in ranks] == [0, 0]
    assert_close_runs(tmp_path / "sharded", own)


@pytest.fixture
def computed(monkeypatch):
    """The number of answers in each batch that the reference has scored."""
    real, counts = reference_cache.reference_logprobs, []

    def counting(reference, batch):
        counts.append(len(batch["mask"]))
        return real(reference, batch)

    monkeypatch.setattr(reference_cache, "reference_logprobs", counting)
    return counts


def test_the_reference_scores_each_answer_once(computed, pretrained, tmp_path, monkeypatch):
    options = dict(max_steps=5, eval_steps=2, loss_type=["sigmoid", "ipo"])
    run_task("dpo", pretrained("llama"), None, tmp_path / "cached", **options)
    assert sum(computed) == 2 * (7 + 3)
    monkeypatch.setattr("liger_models.training.tasks.preference.Preference.prepare", lambda _, step, *__: step)
    run_task("dpo", pretrained("llama"), None, tmp_path / "recomputed", **options)
    assert_close_runs(tmp_path / "cached", tmp_path / "recomputed")


@pytest.mark.parametrize(("step", "left"), [(1, 3), (3, 0)])
def test_the_kept_logprobs_resume_bit_for_bit_in_graphs(
    step, left, computed, pretrained, device, tmp_path, monkeypatch
):
    if device == "cpu":
        monkeypatch.setattr("liger_models.training.step.Recorder", EagerRecorder)
        monkeypatch.setattr("liger_models.training.job_plan.can_record", lambda *_: True)
    options = dict(max_steps=5, eval_steps=1, save_steps=1, lora_r=2, dtype="bfloat16", device=device)
    run_task("dpo", pretrained("llama"), None, tmp_path / "whole", **options)
    computed.clear()
    options |= dict(resume_from_checkpoint=tmp_path / "whole" / f"checkpoint-{step}")
    run_task("dpo", pretrained("llama"), None, tmp_path / "resumed", **options)
    assert set(computed) == {2 * left} - {0}  # a graph's warm-up scores a batch again
    assert_same_run(tmp_path / "resumed", tmp_path / "whole")


def test_another_reference_scores_the_answers_anew(computed, pretrained, tmp_path):
    base, options = pretrained("llama"), dict(max_steps=3, save_steps=2, eval_dataset=None, eval_steps=0.25)
    run_task("dpo", base, None, tmp_path / "first", ref_model=base, **options)
    computed.clear()
    options |= dict(ref_model=tmp_path / "first", resume_from_checkpoint=tmp_path / "first" / "checkpoint-2")
    run_task("dpo", base, None, tmp_path / "second", **options)
    assert computed == [8]
