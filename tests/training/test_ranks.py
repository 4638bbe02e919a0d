"""Two CPU ranks on FSDP2 against one process. One pair of processes does all the sharded runs."""

import json
import os
import signal
from unittest.mock import Mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

from liger_models import from_config, from_hub, load_tokenizer
from liger_models.data import Loader, builtin
from liger_models.training import loop, parallel
from liger_models.training.optimizer import AdamW
from liger_models.training.output import checkpoint
from liger_models.training.step import TrainStep
from liger_models.weights.reading import Stored
from tests.training.runs import assert_same_run, before_step, metrics, run, sentences, start, wait, weights
from tests.training.steps import tensors
from tests.training.task_runs import pairs

# 13 rows leave a rank without any at the end of an epoch, and 3 to evaluate leave one with a batch fewer.
COMMON = dict(dataset=sentences(13), eval_dataset=sentences(3, seed=1), packing=False, max_steps=5, save_steps=3)
# Adam turns the rounding noise in a gradient that is really 0 into a whole step, unless epsilon is far above it.
COMMON |= dict(eval_steps=3, weight_decay=0.1, adam_epsilon=1e-5)
PICTURES = dict(dataset=builtin.drawings(3, 32) + sentences(10), max_length=128)
CASES = {
    "dense": ("untied", {}),
    "tied": ("gemma3", {}),
    "moe": ("qwen3_moe", dict(gradient_checkpointing=True)),
    "from-scratch": ("gpt_oss", dict(from_scratch=True)),
    "vision": ("internvl", PICTURES),
    "lora": ("qwen3_moe", dict(lora_r=3, merge_lora=True)),
    "qlora": ("llama", dict(load_in_4bit=True)),
    "qlora-on-older-torch": ("qwen3_moe", dict(load_in_4bit=True)),
}
ALONE = parallel.Ranks(torch.device("cpu"))
ONE = dict(per_device_train_batch_size=4, gradient_accumulation_steps=1)
TWO = dict(per_device_train_batch_size=1, gradient_accumulation_steps=2)


def rank_main(rank, root, bases):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo" if os.uname().sysname == "Linux" else "lo0"
    dist.init_process_group("gloo", init_method=(root / "store").as_uri(), rank=rank, world_size=2)
    real_read, rows_read = Stored.read, []

    def read(self, *args, **options):
        values = real_read(self, *args, **options)
        rows_read.append((len(values), self.shape[0]))
        return values

    for name, (family, options) in CASES.items():
        with pytest.MonkeyPatch.context() as patch:
            if name == "qlora-on-older-torch":
                patch.setattr(parallel.sharding, "SHARDS_INTEGERS", False)
            if name == "dense":
                patch.setattr(Stored, "read", read)
            run(bases[family], root / f"two-{name}", **COMMON | TWO | options)
    (root / f"rows-{rank}.json").write_text(json.dumps(rows_read))
    run(bases["gemma3"], root / "one-to-two", resume_from_checkpoint=root / "one-tied/checkpoint-3", **COMMON | TWO)

    dpo = TWO | dict(task="dpo", dataset=pairs(), save_steps=2)
    run(root / "two-lora", root / "dpo", **dpo)
    run(root / "two-lora", root / "dpo-resumed", resume_from_checkpoint=root / "dpo/checkpoint-2", **dpo)

    in_bf16 = COMMON | TWO | dict(dtype="bfloat16")
    run(bases["hunyuan_moe"], root / "bf16", **in_bf16)
    real_step = TrainStep.__call__

    def step_and_signal(*args, **options):
        if rank == 1:
            signal.raise_signal(signal.SIGTERM)
        return real_step(*args, **options)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(TrainStep, "__call__", step_and_signal)
        run(bases["hunyuan_moe"], root / "bf16-stopped", **in_bf16)
    run(bases["hunyuan_moe"], root / "bf16-stopped", resume_from_checkpoint=True, **in_bf16)
    with pytest.raises(FileExistsError):
        run(bases["llama"], root / "bf16", **COMMON | TWO)

    real_build = Loader._build

    def build_twice(self, *args, built=[]):  # noqa: B006
        built.append(None)
        if rank == 1 and len(built) > 2:
            raise OSError("a damaged image")
        return real_build(self, *args)

    with pytest.MonkeyPatch.context() as patch, pytest.raises((OSError, ValueError), match="a damaged image"):
        patch.setattr(Loader, "_build", build_twice)
        run(bases["gemma3"], root / "bad-data", **COMMON | TWO)
    run(bases["gemma3"], root / "bad-data", resume_from_checkpoint=True, **COMMON | TWO)

    lean = in_bf16 | dict(low_memory=True, max_steps=4, eval_dataset=None, eval_steps=0.25)
    run(bases["gemma3"], root / "lean", **lean)
    run(bases["gemma3"], root / "lean-resumed", resume_from_checkpoint=root / "lean/checkpoint-3", **lean)

    class Saving:
        def on_step_end(self, args, state, control, **_):
            control.should_save |= state.global_step == 2 and not state.is_world_process_zero

    own = dict(callbacks=[Saving()], compute_loss=lambda model, inputs: model(**inputs))
    run(from_hub(bases["gemma3"], device="cpu"), root / "object", **COMMON | TWO | own)

    check_rounding()
    check_8_bit_shards(rank, root)
    dist.destroy_process_group()


def check_rounding():
    """Given the same gradient, a shard of bf16 weights is rounded as the same rows of the whole tensor are."""
    mesh = init_device_mesh("cpu", (2,))
    torch.manual_seed(0)
    values, grad = torch.randn(2, 5, 33, dtype=torch.bfloat16)
    results = []
    for place in (torch.clone, lambda tensor: distribute_tensor(tensor.clone(), mesh, [Shard(0)])):
        weight = torch.nn.Parameter(place(values))
        weight.grad = place(grad)
        AdamW([("weight", weight)], lr=1e-3).step()
        results.append(weight.detach())
    assert torch.equal(results[0], results[1].full_tensor()) and not torch.equal(results[0], values)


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
    return tensors(optimizer)


def check_8_bit_shards(rank, root):
    mesh, ranks = init_device_mesh("cpu", (2,)), parallel.Ranks(ALONE.device, rank, 2, dist.group.WORLD)

    def place(tensor):
        return distribute_tensor(tensor.clone(), mesh, [Shard(0)])

    stepped(place, [1], ranks, save=root / "two-8-bit")
    resumed = [tensor.full_tensor() for tensor in stepped(place, [2], ranks, load=root / "one-8-bit")]
    assert all(map(torch.equal, resumed, stepped(torch.clone, [1, 2], ALONE)))


@pytest.fixture(scope="module")
def bases(pretrained, tmp_path_factory):
    folders = {
        name: pretrained(name) for name in ("llama", "gemma3", "qwen3_moe", "gpt_oss", "hunyuan_moe", "internvl")
    }
    untied = tmp_path_factory.mktemp("untied")
    config = json.loads((folders["llama"] / "config.json").read_text()) | {"tie_word_embeddings": False}
    from_config(config, device="cpu").save_pretrained(untied)
    load_tokenizer(folders["llama"]).save_pretrained(untied)
    return folders | {"untied": untied}


@pytest.fixture(scope="module")
def root(bases, tmp_path_factory):
    root = tmp_path_factory.mktemp("ranks")
    for name, (family, options) in CASES.items():
        run(bases[family], root / f"one-{name}", **COMMON | ONE | options)
    stepped(torch.clone, [1], ALONE, save=root / "one-8-bit")
    assert [wait(process) for process in [start(rank_main, rank, root, bases) for rank in range(2)]] == [0, 0]
    return root


def assert_close_runs(folder, expected):
    for line, expected_line in zip(metrics(folder), metrics(expected), strict=True):
        assert line == pytest.approx(expected_line, rel=1e-5)
    torch.testing.assert_close(weights(folder), weights(expected))


@pytest.mark.parametrize("name", CASES)
def test_two_ranks_equal_one_process(name, root):
    assert_close_runs(root / f"two-{name}", root / f"one-{name}")
    assert len(list(root.glob(f"two-{name}/checkpoint-5/optimizer/*.safetensors"))) == 2
    torch.testing.assert_close(
        weights(root / f"two-{name}/checkpoint-5"), weights(root / f"two-{name}"), rtol=0, atol=0
    )


def test_a_model_object_is_sharded_and_one_ranks_callback_steers_all(root):
    torch.testing.assert_close(weights(root / "object"), weights(root / "one-tied"))
    assert list(checkpoint.checkpoints(root / "object")) == [2, 3, 5]


def test_two_ranks_export_the_same_merged_model(root):
    torch.testing.assert_close(weights(root / "two-lora/merged"), weights(root / "one-lora/merged"))


def test_each_rank_reads_only_its_own_rows(root):
    first, second = (json.loads((root / f"rows-{rank}.json").read_text()) for rank in range(2))
    assert first and all(0 < a < rows and a + b == rows for (a, rows), (b, _) in zip(first, second, strict=True))


def test_a_checkpoint_of_one_process_resumes_on_two_ranks(root):
    assert_close_runs(root / "one-to-two", root / "one-tied")


@pytest.mark.parametrize("name", ["tied", "vision"])  # the class token has one row, so one rank's shard is empty
def test_a_checkpoint_of_two_ranks_resumes_in_one_process(name, root, bases, tmp_path):
    family, options = CASES[name]
    run(bases[family], tmp_path, resume_from_checkpoint=root / f"two-{name}/checkpoint-3", **COMMON | ONE | options)
    assert_close_runs(tmp_path, root / f"one-{name}")


def test_two_ranks_resume_with_their_copy_of_a_reference_adapter(root):
    (copy,) = root.glob("dpo-resumed/reference-*")
    torch.testing.assert_close(weights(copy), weights(root / "two-lora"), rtol=0, atol=0)
    assert_same_run(root / "dpo-resumed", root / "dpo")


def test_a_signal_to_one_rank_saves_all_and_the_run_resumes_bit_for_bit(root):
    assert list(checkpoint.checkpoints(root / "bf16-stopped")) == [1, 3, 5]
    assert_same_run(root / "bf16-stopped", root / "bf16")


def test_data_that_fails_on_one_rank_saves_all(root):
    assert list(checkpoint.checkpoints(root / "bad-data")) == [2, 3, 5]
    assert_same_run(root / "bad-data", root / "two-tied")


def test_an_error_that_other_ranks_may_not_have_does_not_wait_for_them(bases, tmp_path, monkeypatch, capsys):
    def fail(_):
        object.__setattr__(trainers[0].ranks, "world_size", 2)
        raise RuntimeError("only here")

    trainers, real = [], loop.Trainer.train
    monkeypatch.setattr(loop.Trainer, "train", lambda self, *args: (trainers.append(self), real(self, *args)))
    before_step(monkeypatch, 4, fail)
    with pytest.raises(RuntimeError, match="only here"):
        run(bases["llama"], tmp_path, save_steps=2)
    assert list(checkpoint.checkpoints(tmp_path)) == [2] and "To go on from step 2" in capsys.readouterr().err


def test_low_memory_resumes_on_two_ranks_and_its_moments_move_to_one_bit_for_bit(root):
    assert_same_run(root / "lean-resumed", root / "lean")
    resumed = stepped(torch.clone, [2], ALONE, load=root / "two-8-bit")
    assert all(map(torch.equal, resumed, stepped(torch.clone, [1, 2], ALONE)))
