"""Layouts: choosing them, refusing them, and training in them as one process does."""

import json
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist

import liger_models
from liger_models.data import builtin
from liger_models.loading import load_config
from liger_models.training import job_plan
from liger_models.training.parallel import Layout, Ranks
from liger_models.training.parallel.choosing import arrange, require_possible
from liger_models.training.settings import TrainSettings, recipe
from tests.training.runs import run, sentences
from tests.training.world import assert_close_runs

CPU = torch.device("cpu")


@pytest.mark.parametrize(
    ("flags", "layout"),
    [
        ({}, Layout(1, 16)),
        (dict(dp_replicate_size=2), Layout(2, 8)),
        (dict(dp_shard_size=4), Layout(4, 4)),
        (dict(dp_shard_size=1), Layout(16, 1)),
        (dict(dp_replicate_size=2, cp_size=2, ep_size=4), Layout(2, 4, 2, 4)),
        (dict(dp_shard_size=4, cp_size=2), Layout(2, 4, 2)),
    ],
)
def test_the_sizes_that_are_left_out_take_the_remaining_ranks(flags, layout):
    assert arrange(Ranks(CPU, world_size=16), TrainSettings("qwen3", **flags)).layout == layout


@pytest.mark.parametrize(
    ("world_size", "flags", "message"),
    [
        (16, dict(dp_replicate_size=3), "must be 16. The nearest layout that works has --dp-replicate-size 4"),
        (8, dict(dp_replicate_size=2, dp_shard_size=2), "must be 8. .* has --dp-(shard|replicate)-size 4.$"),
        (8, dict(dp_replicate_size=8, ep_size=2), "--ep-size must divide .* has --ep-size 1.$"),
        (1, dict(cp_size=2), "--cp-size 2 in one process, without torchrun: .* has --cp-size 1.$"),
    ],
)
def test_an_impossible_layout_is_refused_with_the_nearest(pretrained, world_size, flags, message):
    settings, config = TrainSettings("qwen3", **flags), load_config(pretrained("qwen3"))
    with pytest.raises(ValueError, match=message):
        require_possible(arrange(Ranks(CPU, world_size=world_size), settings), config, settings)


def test_a_run_is_refused_before_it_reads_data(pretrained, tmp_path):
    with pytest.raises(ValueError, match="nearest layout"):
        run(pretrained("qwen3"), tmp_path / "run", dataset=tmp_path / "missing.jsonl", dp_replicate_size=2)
    with pytest.raises(ValueError, match="--world-size goes with --dry-run"):
        run(pretrained("qwen3"), tmp_path / "run", world_size=2)


def test_accelerates_keys_give_the_sizes():
    nested = {"dp_replicate_size": 2, "parallelism_config_sp_size": 4, "tp_size": 1, "cp_backend": "torch"}
    for given in nested, json.dumps(nested):
        assert recipe.keywords({"parallelism_config": given}) == {"dp_replicate_size": 2, "cp_size": 4}
    assert recipe.keywords({"parallelism_config_cp_size": 2}) == {"cp_size": 2}
    with pytest.raises(ValueError, match="there is no tp_size"):
        recipe.keywords({"parallelism_config": {"tp_size": 2}})


def test_lora_is_replicated_and_resumes_sharded(world, pretrained, tmp_path):
    base = pretrained("qwen3")
    one, two = world.alone(base, tmp_path / "one", lora_r=4), world.run(base, tmp_path / "two", lora_r=4)
    assert "with a whole copy on each" in world.printed[0]
    assert ("replayed as CUDA graphs" in world.printed[0]) == (world.device == "cuda")
    assert_close_runs(two, one)
    world.run(
        base, two, lora_r=4, dp_replicate_size=1, resume_from_checkpoint=two / "checkpoint-3", overwrite_output_dir=True
    )
    assert "with FSDP2" in world.printed[0]
    assert_close_runs(two, one)


def test_whole_copies_of_a_vision_model_train_as_one_process(world, pretrained, tmp_path):
    """A rank whose rows have no image has no gradient for the tower."""
    rows = [*builtin.drawings(3, size=32, seed=0), *sentences(10)]
    world.compare(pretrained("internvl"), tmp_path, dict(dp_shard_size=1), dataset=rows, max_length=256)


@pytest.mark.slow
def test_sharded_copies_train_as_one_process(world_of_4, pretrained, tmp_path):
    """Beyond eight micro-batches, the copies sum their gradients more than once in a step."""
    base, options = pretrained("qwen3"), dict(max_steps=2, dataset=sentences(80))
    one = world_of_4.alone(base, tmp_path / "one", gradient_accumulation_steps=36, **options)
    four = world_of_4.run(base, tmp_path / "four", gradient_accumulation_steps=9, dp_replicate_size=2, **options)
    assert "in 2 copies" in world_of_4.printed[0]
    assert_close_runs(four, one)


def run_gathered(*args, **options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(job_plan, "with_gathered_weights", lambda plan, *_: replace(plan, keep_gathered=True))
        run(*args, **options)


@pytest.mark.parametrize("task", [pytest.param("sft", marks=pytest.mark.slow), "dpo"])
def test_weights_that_stay_gathered_are_never_stale(world, pretrained, tmp_path, task):
    base, options = pretrained("qwen3"), {}
    if task == "dpo":  # whose reference swaps an adapter's shards inside the step
        pairs = [dict(prompt="the cat", chosen=f" {row['text']}", rejected=" red") for row in sentences(13)]
        base = run(base, tmp_path / "adapter", lora_r=4, learning_rate=1e-2, device=world.device).output_dir
        options = dict(task=task, dataset=pairs, eval_dataset=pairs[:3], packing=None)
    one = world.alone(base, tmp_path / "one", **options)
    world.call(run_gathered, base, tmp_path / "two", **world.options(dp_replicate_size=1, **options))
    assert_close_runs(tmp_path / "two", one)


def train_own_adapter(base, folder, options):
    torch.manual_seed(dist.get_rank())
    model = liger_models.from_hub(base, device=options["device"])
    liger_models.add_lora(model, 4)
    run(model, folder, **options)
    return {name: param.detach().cpu() for name, param in model.named_parameters()}


def test_adapters_that_were_drawn_apart_become_one(gloo, pretrained, tmp_path):
    first, second = gloo.call(train_own_adapter, pretrained("qwen3"), tmp_path, gloo.options(max_steps=2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
