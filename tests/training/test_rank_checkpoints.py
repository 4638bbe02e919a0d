"""Checkpoints go between layouts, and between numbers of ranks."""

import os
import signal
from unittest.mock import Mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import Shard, distribute_tensor

from liger_models.training.optimizer import AdamW
from liger_models.training.output import checkpoint
from liger_models.training.parallel import Ranks, join_ranks
from liger_models.weights.writing import gathered
from tests.training.runs import assert_same_run, before_step, run, weights
from tests.training.steps import tensors
from tests.training.task_runs import pairs
from tests.training.world import SHARDED, Exited, assert_close_runs

ALONE = Ranks(torch.device("cpu"))


def run_until_killed(*args, **options):
    with pytest.MonkeyPatch.context() as patch:
        before_step(patch, 5, lambda _: os.kill(os.getpid(), signal.SIGKILL))
        run(*args, **options)


def test_a_killed_run_resumes_on_any_number_of_ranks(world, pretrained, tmp_path):
    base, start = pretrained("llama"), dict(resume_from_checkpoint=tmp_path / "killed/checkpoint-3")
    one = world.alone(base, tmp_path / "one")
    outcomes = world.outcomes(run_until_killed, base, tmp_path / "killed", **world.options())
    assert any(isinstance(outcome, Exited) and outcome.args == (-signal.SIGKILL,) for outcome in outcomes)
    assert_close_runs(world.alone(base, tmp_path / "two-to-one", **start), one)
    assert_close_runs(world.run(base, tmp_path / "killed", resume_from_checkpoint=True), one)
    assert_close_runs(world.run(base, tmp_path / "one-to-two", resume_from_checkpoint=one / "checkpoint-3"), one)


@pytest.mark.parametrize("options", [{}, pytest.param(dict(lora_r=2), marks=pytest.mark.slow)], ids=["full", "lora"])
def test_a_checkpoint_goes_from_layout_to_layout(options, gloo, world_of_4, pretrained, tmp_path):
    """Each layout takes one step."""
    base, options = pretrained("qwen3_moe"), options | dict(save_steps=1, eval_dataset=None, eval_steps=0.25)
    layouts = [(world_of_4, 2, 1, 1), (world_of_4, 1, 2, 2), (gloo, 2, 1, 1), (world_of_4, 1, 1, 1)]
    options |= dict(lr_scheduler_type="constant", max_steps=len(layouts))
    for step, (world, copies, cp, ep) in enumerate(layouts, 1):
        changes = dict(dp_replicate_size=copies, cp_size=cp, ep_size=ep, max_steps=step, resume_from_checkpoint=True)
        world.run(base, tmp_path / "ranks", **options | changes)
    assert_close_runs(tmp_path / "ranks", gloo.alone(base, tmp_path / "one", **options))


def test_two_ranks_resume_with_their_copy_of_a_reference_adapter(gloo, pretrained, tmp_path):
    adapter = run(pretrained("qwen3_moe"), tmp_path / "adapter", lora_r=3, max_steps=2, save_steps=0).output_dir
    dpo = SHARDED | dict(task="dpo", dataset=pairs(), eval_dataset=None, eval_steps=0.25, max_steps=3, save_steps=2)
    whole = gloo.run(adapter, tmp_path / "whole", **dpo)
    resumed = gloo.run(adapter, tmp_path / "resumed", resume_from_checkpoint=whole / "checkpoint-2", **dpo)
    (copy,) = resumed.glob("reference-*")
    torch.testing.assert_close(weights(copy), weights(adapter), rtol=0, atol=0)
    assert_same_run(resumed, whole)


def on_two_ranks(tensor):
    return distribute_tensor(tensor.clone(), dist.init_device_mesh("cpu", (2,)), [Shard(0)])


def rounded(place):
    torch.manual_seed(0)
    values, grad = torch.randn(2, 5, 33, dtype=torch.bfloat16)
    weight = torch.nn.Parameter(place(values))
    weight.grad = place(grad)
    AdamW([("weight", weight)], lr=1e-3).step()
    found = gathered(weight)
    assert not torch.equal(found, values)
    return found


def test_a_shard_is_rounded_as_the_same_rows_of_the_whole_tensor_are(gloo):
    assert torch.equal(gloo.call(rounded, on_two_ranks)[0], rounded(torch.clone))


def stepped(place, steps, ranks, *, load=None, save=None):
    """Tensors whose rows split unevenly, or leave a rank none, after these `steps` with fixed gradients."""
    torch.manual_seed(0)
    values = {name: torch.randn(3, *shape).bfloat16() for name, shape in dict(a=(5, 96), b=(1, 2, 256)).items()}
    params = {name: torch.nn.Parameter(place(value[0])) for name, value in values.items()}
    optimizer = AdamW(params.items(), low_memory=True)
    if load:
        checkpoint.load(load / "checkpoint-1", 1, optimizer, ranks)
    for step in steps:
        for name, param in params.items():
            param.grad = place(values[name][step])
        optimizer.step()
    if save:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(checkpoint, "save_pretrained", Mock())
            checkpoint.save(save, {"step": 1}, optimizer, ranks, Mock(lora=True), Mock(save_pretrained=lambda _: None))
    return list(map(gathered, tensors(optimizer)))


def stepped_on_two_ranks(steps, **folders):
    with join_ranks("cpu") as ranks:
        return stepped(on_two_ranks, steps, ranks, **folders)


def test_8_bit_moments_move_between_one_process_and_two_ranks_bit_for_bit(gloo, tmp_path):
    expected = stepped(torch.clone, [1, 2], ALONE)
    stepped(torch.clone, [1], ALONE, save=tmp_path / "one")
    gloo.call(stepped_on_two_ranks, [1], save=tmp_path / "two")
    assert all(map(torch.equal, gloo.call(stepped_on_two_ranks, [2], load=tmp_path / "one")[0], expected))
    assert all(map(torch.equal, stepped(torch.clone, [2], ALONE, load=tmp_path / "two"), expected))
