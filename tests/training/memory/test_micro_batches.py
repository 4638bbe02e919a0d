"""A batch that is too large for memory is split, and that changes only rounding."""

import json
import os
import shutil
from datetime import date

import pytest
import torch
import torch.distributed as dist

from benchmarks.workloads import GPT_OSS_20B, QWEN3_8B
from liger_models.data import builtin
from liger_models.training.job import prepare_job
from liger_models.training.job_plan import with_plan
from liger_models.training.memory import measure
from liger_models.training.parallel import Ranks
from liger_models.training.settings import TrainSettings
from tests.training.runs import metrics, run, sentences, start, wait, weights
from tests.training.task_runs import NAMES, task_options

CPU, GPU = Ranks(torch.device("cpu")), Ranks(torch.device("cuda", 0))
PICTURES = dict(dataset=builtin.drawings(3, 32) + sentences(10), max_length=128, adam_epsilon=1e-4)


def assert_same_but_for_rounding(folder, expected, tolerance=1e-5):
    for line, other in zip(metrics(folder), metrics(expected), strict=True):
        assert line == pytest.approx(other, rel=10 * tolerance, abs=tolerance)
    torch.testing.assert_close(weights(folder), weights(expected), rtol=0, atol=tolerance)


@pytest.mark.parametrize("name", ["sft", "packed", "low-memory", *NAMES])
def test_a_split_changes_only_rounding(name, pretrained, tmp_path):
    own = {"sft": {}, "packed": dict(packing=True), "low-memory": dict(low_memory=True, max_steps=1)}
    options = own[name] | dict(adam_epsilon=1e-4) if name in own else task_options(name, pretrained("llama"))
    options |= dict(from_scratch=True) if "teacher" in options else {}
    for folder, limit in (("whole", None), ("split", 16)):
        run(pretrained("llama"), tmp_path / folder, max_tokens_per_micro_batch=limit, **options)
    assert_same_but_for_rounding(tmp_path / "split", tmp_path / "whole")


def test_no_micro_batch_is_above_the_limit_unless_it_is_one_example(pretrained):
    settings = TrainSettings(pretrained("llama"), dataset=sentences(), max_tokens_per_micro_batch=12)
    job, _ = with_plan(prepare_job(settings, CPU, date.today()), CPU)
    steps = list(job.loader.steps(0, job.loader.steps_per_epoch))
    batches = [batch for step in steps for batch in step.batches]
    assert sum(batch["input_ids"].numel() for batch in batches) == job.loader.corpus.report.tokens
    assert max(len(step.batches) for step in steps) <= job.plan.micro_batches
    for batch in batches:
        assert batch["input_ids"].numel() <= 12 or (batch["position_ids"] == 0).sum() == 1


def rank_main(rank, root, base):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo" if os.uname().sysname == "Linux" else "lo0"
    dist.init_process_group("gloo", init_method=(root / "store").as_uri(), rank=rank, world_size=2)
    run(base, root / "two", per_device_train_batch_size=2, max_tokens_per_micro_batch=20, **PICTURES)
    long = dict(per_device_train_batch_size=1, gradient_accumulation_steps=10, dtype="bfloat16", max_steps=1)
    run(base, root / "two-long", **long)


def test_ranks_split_alike_and_sum_many_micro_batches(pretrained, tmp_path):
    base = pretrained("internvl")
    assert [wait(rank) for rank in [start(rank_main, rank, tmp_path, base) for rank in range(2)]] == [0, 0]
    run(base, tmp_path / "one", **PICTURES)
    assert_same_but_for_rounding(tmp_path / "two", tmp_path / "one")
    (line,) = run(base, tmp_path / "one-long", per_device_train_batch_size=20, dtype="bfloat16", max_steps=1).metrics
    assert metrics(tmp_path / "two-long")[0]["grad_norm"] == pytest.approx(line["grad_norm"], rel=5e-3)


@pytest.fixture
def on_a_gpu(pretrained, tmp_path, monkeypatch):
    """Plans a run on examples of some `lengths`, for a published config and a GPU with `gib` free."""
    folder = shutil.copytree(pretrained("llama"), tmp_path / "model")

    def make(config, lengths, gib, **options):
        (folder / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 2}))
        rows = [{"prompt": "the", "completion": " bird" * length} for length in lengths]
        settings = TrainSettings(folder, from_scratch=True, packing=False, dtype="bfloat16", dataset=rows, **options)
        monkeypatch.setattr(measure, "free_bytes", lambda _: gib * 2**30)
        return with_plan(prepare_job(settings, CPU, date.today()), GPU)[0]

    return make


def test_a_batch_is_split_as_far_as_memory_needs_and_the_limit_is_stored(on_a_gpu):
    lengths = [30_000] * 8
    assert not on_a_gpu(QWEN3_8B, lengths, 2000).plan.token_limit
    job = on_a_gpu(QWEN3_8B, lengths, 20)
    assert job.plan.token_limit and job.record()["settings"]["max_tokens_per_micro_batch"] == job.plan.tokens
    assert job.plan.peak_bytes < 0.96 * 20 * 2**30


def test_an_example_that_cannot_fit_is_an_error(on_a_gpu):
    with pytest.raises(MemoryError, match=r"longest example has 30,00\d tokens.*has 10.00 GiB free"):
        on_a_gpu(QWEN3_8B, [30_000, 10], 10)


def test_free_memory_does_not_decide_the_clipping(on_a_gpu):
    whole, split = (on_a_gpu(QWEN3_8B, [30_000] * 8, gib, low_memory=True) for gib in (2000, 18))
    assert split.plan.token_limit and not whole.plan.token_limit
    for job in whole, split:
        assert (job.settings.max_grad_norm, job.settings.shared_grad_norm) == (0, 1)


def test_with_the_balance_loss_the_limit_is_stored_and_never_lowered(on_a_gpu):
    config, options = GPT_OSS_20B, dict(output_router_logits=True)
    limit = on_a_gpu(config, [30_000] * 8, 2000, **options).settings.max_tokens_per_micro_batch
    assert limit == 8 * config["max_position_embeddings"]  # so that no later batch is split either
    with pytest.raises(ValueError, match="balance loss"):
        on_a_gpu(config, [30_000] * 8, 32, max_tokens_per_micro_batch=limit, **options)
