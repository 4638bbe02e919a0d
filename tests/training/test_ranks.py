"""Several ranks against one process."""

import json
import os
import signal
from unittest.mock import Mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import Shard, distribute_tensor

from liger_models import from_config, from_hub, load_tokenizer
from liger_models.data import builtin
from liger_models.model import Model
from liger_models.training.optimizer import AdamW
from liger_models.training.output import checkpoint
from liger_models.training.parallel import Ranks, join_ranks, sharding
from liger_models.weights.filling import is_sharded
from liger_models.weights.reading import Stored
from liger_models.weights.writing import gathered
from tests.training.fp8_cases import needs_fp8
from tests.training.runs import assert_same_run, before_step, metrics, run, sentences, weights
from tests.training.steps import tensors
from tests.training.task_runs import NAMES, pairs, task_options
from tests.training.world import Exited, assert_close_runs

SHARDED = dict(dp_replicate_size=1)  # which an adapter's run is not by default
CASES = {
    "tied": ("gemma3", {}),
    "experts": ("qwen3_moe", dict(gradient_checkpointing=True)),
    "hybrid": ("qwen3_5", {}),
    "vision": ("internvl", dict(dataset=builtin.drawings(3, 32) + sentences(10), max_length=128)),
    "lora": ("qwen3_moe", dict(lora_r=3, merge_lora=True)),
    "qlora": ("llama", dict(load_in_4bit=True)),
}
ALONE = Ranks(torch.device("cpu"))


@pytest.mark.parametrize("name", CASES)
def test_two_ranks_equal_one_process(name, world, pretrained, tmp_path):
    family, options = CASES[name]
    world.compare(pretrained(family), tmp_path, SHARDED, **options)
    two = tmp_path / "ranks"
    assert len(list(two.glob("checkpoint-5/optimizer/*.safetensors"))) == 2
    torch.testing.assert_close(weights(two / "checkpoint-5"), weights(two), rtol=0, atol=0)
    if name == "lora" and world.device == "cpu":
        torch.testing.assert_close(weights(two / "merged"), weights(tmp_path / "one/merged"))
    if name == "vision":  # the class token has one row, so one rank's shard is empty
        start = dict(resume_from_checkpoint=two / "checkpoint-3")
        assert_close_runs(world.alone(pretrained(family), tmp_path / "resumed", **options | start), tmp_path / "one")


@pytest.mark.parametrize("name", [*NAMES, "lean-grpo"])
def test_every_task_equals_one_process(name, world, pretrained, tmp_path):
    options = task_options(name, pretrained("llama"))
    if name in ("distill", "on-policy"):  # a student that starts as its teacher has nothing to learn
        options |= dict(from_scratch=True, packing=False if name == "distill" else None)
    if name == "dpo":
        options |= dict(lora_r=2, lora_target_modules=["all-linear", "lm_head"])
    if name == "kto":  # it pairs a prompt with the answer of the next row
        options |= dict(per_device_train_batch_size=2)
    if "max_completion_length" in options and world.device != "cpu":  # in bf16, the more samples, the likelier a tie
        options |= dict(max_steps=2, eval_strategy="no", eval_steps=0.25)
    world.compare(pretrained("llama"), tmp_path, SHARDED, **options)
    if name == "lean-grpo":
        assert [line["grad_norm"] > 0 for line in metrics(tmp_path / "ranks")[:2]] == [True, False]


@pytest.mark.parametrize("name", ["fp8", "low_memory"])
@needs_fp8
def test_eight_bits_stay_near_one_process(name, world, pretrained, tmp_path):
    world.compare(pretrained("llama"), tmp_path, dtype="bfloat16", **{name: True})


def run_noting_rows(*args, **options):
    """Returns the rows that were read of each stored tensor, and the rows that it has."""
    real, rows = Stored.read, []

    def read(self, *args, **options):
        values = real(self, *args, **options)
        rows.append((len(values), self.shape[0]))
        return values

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Stored, "read", read)
        run(*args, **options)
    return rows


def test_each_rank_reads_only_its_own_rows(world, pretrained, tmp_path):
    config = json.loads((pretrained("llama") / "config.json").read_text()) | {"tie_word_embeddings": False}
    from_config(config, device="cpu").save_pretrained(base := tmp_path / "untied")
    load_tokenizer(pretrained("llama")).save_pretrained(base)
    one = world.alone(base, tmp_path / "one")
    first, second = world.call(run_noting_rows, base, tmp_path / "two", **world.options())
    assert first and all(0 < a < rows and a + b == rows for (a, rows), (b, _) in zip(first, second, strict=True))
    assert_close_runs(tmp_path / "two", one)


def run_allocating_shards(*args, **options):
    real = Model.to_empty

    def to_empty(model, **where):
        assert all(map(is_sharded, model.parameters()))
        return real(model, **where)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Model, "to_empty", to_empty)
        run(*args, **options)


@pytest.mark.parametrize("family", ["qwen3_5", pytest.param("gpt_oss", marks=pytest.mark.slow)])
def test_from_scratch_allocates_only_shards_and_draws_one_processs_weights(family, world, pretrained, tmp_path):
    options = dict(from_scratch=True, packing=False, max_steps=2)
    one = world.alone(pretrained(family), tmp_path / "one", **options)
    world.call(run_allocating_shards, pretrained(family), tmp_path / "two", **world.options(**options))
    assert_close_runs(tmp_path / "two", one)


def run_as_on_older_torch(*args, **options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sharding, "SHARDS_INTEGERS", False)
        run(*args, **options)


def test_four_bit_matrices_may_stay_whole(gloo, pretrained, tmp_path):
    base, options = pretrained("qwen3_moe"), dict(load_in_4bit=True, max_steps=2)
    gloo.call(run_as_on_older_torch, base, tmp_path / "two", **gloo.options(**options | SHARDED))
    assert_close_runs(tmp_path / "two", gloo.alone(base, tmp_path / "one", **options))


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
    layouts = [(world_of_4, 1), (world_of_4, 2), (gloo, 2), (gloo, 1)]
    options |= dict(lr_scheduler_type="constant", max_steps=len(layouts))
    for step, (world, copies) in enumerate(layouts, 1):
        changes = dict(dp_replicate_size=copies, max_steps=step, resume_from_checkpoint=True)
        world.run(base, tmp_path / "ranks", **options | changes)
    assert_close_runs(tmp_path / "ranks", gloo.alone(base, tmp_path / "one", **options))


class Saving:
    def on_step_end(self, args, state, control, **_):
        control.should_save |= state.global_step == 2 and not state.is_world_process_zero


def run_on_an_object(base, folder, **options):
    own = dict(callbacks=[Saving()], compute_loss=lambda model, inputs: model(**inputs))
    run(from_hub(base, device="cpu"), folder, **options | own)


def test_a_model_object_is_sharded_and_one_ranks_callback_steers_all(gloo, pretrained, tmp_path):
    base, two = pretrained("gemma3"), tmp_path / "two"
    gloo.call(run_on_an_object, base, two, **gloo.options())
    torch.testing.assert_close(weights(two), weights(gloo.alone(base, tmp_path / "one")))
    assert list(checkpoint.checkpoints(two)) == [2, 3, 5]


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
