"""Each kind of model on several ranks, against one process."""

import json

import pytest
import torch

from liger_models import from_config, from_hub, load_tokenizer
from liger_models.data import builtin
from liger_models.export import Export
from liger_models.model import Model
from liger_models.training.output import checkpoint
from liger_models.training.parallel import sharding
from liger_models.weights.filling import is_sharded
from liger_models.weights.reading import Stored
from tests.marks import mark_slow
from tests.training.fp8_cases import needs_fp8
from tests.training.runs import run, sentences, weights
from tests.training.world import SHARDED, assert_close_runs

CASES = {
    "tied": ("gemma3", {}),
    "experts": ("qwen3_moe", dict(gradient_checkpointing=True)),
    "hybrid": ("qwen3_5", {}),
    "vision": ("internvl", dict(dataset=builtin.drawings(3, 32) + sentences(10), max_length=128)),
    "lora": ("qwen3_moe", dict(lora_r=3, merge_lora=True)),
    "qlora": ("llama", dict(load_in_4bit=True)),
}


@pytest.mark.parametrize("name", mark_slow(CASES, "hybrid", "experts"))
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


@pytest.mark.parametrize("name", mark_slow(["fp8", "low_memory"], "low_memory"))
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


@pytest.mark.parametrize("family", mark_slow(["qwen3_5", "gpt_oss"], "gpt_oss"))
def test_from_scratch_allocates_only_shards_and_draws_one_processs_weights(family, world, pretrained, tmp_path):
    options = dict(from_scratch=True, packing=False, max_steps=2)
    one = world.alone(pretrained(family), tmp_path / "one", **options)
    world.call(run_allocating_shards, pretrained(family), tmp_path / "two", **world.options(**options))
    assert_close_runs(tmp_path / "two", one)


def run_as_on_older_torch(*args, **options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sharding, "SHARDS_INTEGERS", False)
        run(*args, **options)


@pytest.mark.parametrize("stored", ["dense", "mxfp4"])
def test_four_bit_matrices_may_stay_whole(stored, gloo, pretrained, tmp_path):
    base, options, layout = pretrained("qwen3_moe"), dict(load_in_4bit=True, max_steps=2), SHARDED
    if stored == "mxfp4":
        base, layout = tmp_path / "base", dict(ep_size=2)
        Export(pretrained("gpt_oss"), "mxfp4").write(base)
    gloo.call(run_as_on_older_torch, base, tmp_path / "two", **gloo.options(**options | layout))
    assert_close_runs(tmp_path / "two", gloo.alone(base, tmp_path / "one", **options))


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
