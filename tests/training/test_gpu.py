"""The trainer on a GPU, in bf16 on the Triton path."""

import gc
import json
import math
import shutil
from functools import partial

import pytest
import torch

from benchmarks.workloads import decoder
from liger_models import from_config, from_hub
from liger_models.data import Loader, builtin, prepare, texts
from liger_models.training import small_models
from liger_models.training.memory.plan import StepPlan
from liger_models.training.objective import next_token_loss
from liger_models.training.optimizer import AdamW
from liger_models.training.run import train
from liger_models.training.step import TrainStep
from tests.training.runs import run, sentences
from tests.training.steps import train_step
from tests.training.task_runs import pairs

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    ("family", "rows"),
    [
        ("llama", [{"text": "the cat sees a small bird near the river"}] * 8),  # whole rows, with no position_ids
        ("gemma3", sentences()),
        ("qwen3_moe", sentences()),
        ("qwen3_5", sentences()),
        ("gemma3_vision", builtin.drawings(8, 32) + sentences(4)),
        ("qwen3_vl", builtin.drawings(4, 32) + builtin.drawings(4, 48) + sentences(4)),
    ],
    ids=["dense", "packed", "moe", "qwen3_5", "vision", "sized-images"],
)
@pytest.mark.parametrize("graphs", [False, True])
def test_a_step_never_waits_for_the_gpu(family, rows, graphs):
    config, processor = small_models.fit_to_texts(family, texts(rows))
    corpus = prepare(rows, processor.tokenizer, max_length=64, image_processor=processor.image_processor)
    (step,) = Loader(corpus, batch_size=2, accumulate=2, packing=family != "llama").steps(0, 1)
    assert ("position_ids" in step.batches[0]) == (family != "llama")
    assert any("pixel_values" in batch for batch in step.batches) == (family in ("gemma3_vision", "qwen3_vl"))
    model = from_config(config, dtype="bfloat16", device="cuda").train()
    optimizer = AdamW(model.named_parameters(), lr=1e-3)
    objective = partial(next_token_loss, accuracy=True, balance=family == "qwen3_moe" and not graphs)
    take = TrainStep(
        model, optimizer, StepPlan(128, micro_batches=2, graphs=graphs), max_grad_norm=1.0, objective=objective
    )

    first = take(step.batches, step.num_labels)  # compiles the kernels, and fills caches
    take(step.batches, step.num_labels)  # records what a larger micro-batch has displaced
    torch.cuda.set_sync_debug_mode("error")
    try:
        second = take(step.batches, step.num_labels)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(value.is_cuda for value in second.values())
    assert second["loss"] < first["loss"] and second["grad_norm"] > 0


@pytest.mark.parametrize("family", ["gemma3", "gpt_oss", "qwen3_5"])
def test_new_lengths_compile_nothing(family, monkeypatch):
    model = from_config(small_models.config(family), dtype="bfloat16", device="cuda").train()
    optimizer, compiled = AdamW(model.named_parameters()), []
    for length in (300, 33, 256, 1001):
        ids = torch.randint(100, (1, length))
        batch = dict(input_ids=ids, labels=ids, position_ids=torch.arange(length)[None] % 77)
        train_step(model, optimizer, [batch], num_labels=length, max_grad_norm=1.0)
        monkeypatch.setattr("triton.knobs.runtime.jit_cache_hook", lambda repr, **_: compiled.append(repr))
    assert not compiled


def test_the_main_job_learns_on_the_triton_path(tmp_path, capsys):
    _, lines = train("gemma3", max_steps=150, output_dir=tmp_path)
    printed = capsys.readouterr().out
    assert "in bfloat16, on the triton back end, recomputing 0 of" in printed and "Sample" in printed
    assert "replayed as CUDA graphs" in printed
    assert lines[0]["loss"] == pytest.approx(math.log(1024), abs=0.3)
    assert lines[-1]["loss"] < lines[0]["loss"] - 1.3


@pytest.fixture
def cap_memory():
    """Calling it lets this process reserve only that many more bytes."""

    def cap(more):
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + more) / torch.cuda.mem_get_info()[1])

    yield cap
    torch.cuda.set_per_process_memory_fraction(1.0)


@pytest.mark.parametrize("graphs", [False, True])
def test_a_batch_too_large_for_memory_is_split_and_trains_alike(graphs, pretrained, tmp_path, monkeypatch, cap_memory):
    folder = shutil.copytree(pretrained("llama"), tmp_path / "model")
    (folder / "config.json").write_text(json.dumps(decoder("qwen3", 8192, 512, 2048, 8, 4, 2, 128)))
    rows = [{"prompt": "the", "completion": " bird sees" * (1000 + 100 * n)} for n in range(16)]
    options = dict(dataset=rows, eval_dataset=rows[:2], from_scratch=True, packing=False, max_steps=3, device="cuda")
    options |= dict(max_length=None, per_device_train_batch_size=16, cuda_graphs=graphs)
    whole = run(folder, tmp_path / "whole", **options).metrics
    cap_memory(2 * 2**30)
    monkeypatch.setattr("liger_models.training.memory.measure.free_bytes", lambda _: 2 * 2**30)
    split = run(folder, tmp_path / "split", **options).metrics
    assert json.loads((tmp_path / "split" / "settings.json").read_text())["max_tokens_per_micro_batch"] == 8192
    assert split[0]["loss"] == pytest.approx(whole[0]["loss"], rel=1e-3)
    assert split[0]["grad_norm"] == pytest.approx(whole[0]["grad_norm"], rel=2**-7)


def test_a_run_that_runs_out_of_memory_is_saved(pretrained, tmp_path, monkeypatch, cap_memory):
    base, real, calls = pretrained("llama"), TrainStep.forward_backward, []

    def greedy(*args):
        calls.extend([None] * (args[0].model.device.type == "cuda"))  # the planner's calls do not count
        return real(*args) if len(calls) < 3 else torch.empty(2**31, device="cuda")

    monkeypatch.setattr(TrainStep, "forward_backward", greedy)
    cap_memory(2**30)
    with pytest.raises(MemoryError, match="GPU ran out of memory"):
        run(base, tmp_path, device="cuda", cuda_graphs=False)
    assert (tmp_path / "checkpoint-2" / "model.safetensors").exists()


def test_token_rows_and_merging_keep_the_loss(pretrained, tmp_path, monkeypatch):
    monkeypatch.setattr("liger_models.training.job.untrained_special_tokens", lambda *_, **__: (1, 2))
    run(pretrained("llama"), tmp_path, device="cuda", load_in_4bit=True, max_steps=20)
    ids = torch.arange(40, device="cuda")[None]
    adapter, merged = (from_hub(folder)(ids, labels=ids).loss.item() for folder in (tmp_path, tmp_path / "merged"))
    assert merged == pytest.approx(adapter, abs=0.01)


IN_BF16 = {
    "rows-after-documents": ("llama", dict(max_length=11, per_device_train_batch_size=1)),
    "vision": ("internvl", dict(dataset=builtin.drawings(12, 32) + sentences(9), max_length=128)),
    "qlora": ("qwen3_moe", dict(load_in_4bit=True, gradient_checkpointing=True, gradient_accumulation_steps=10)),
    "fp8": ("qwen3", dict(fp8=True)),
    "fp8-experts": ("gpt_oss", dict(fp8=True)),
    "fp8-lora": ("qwen3_moe", dict(fp8=True, lora_r=4)),
    "fp8-base": ("qwen3_moe", dict(fp8=True, lora_r=4, low_memory=True)),
    "own-reference": ("llama", dict(task="dpo", dataset=pairs(20))),
}


@pytest.mark.parametrize("name", IN_BF16)
def test_a_bf16_run_with_graphs_equals_one_without(name, pretrained, tmp_path):
    (family, options), lines = IN_BF16[name], []
    base = run(pretrained(family), tmp_path / "lora", lora_r=4).output_dir if "task" in options else pretrained(family)
    for graphs in (True, False):
        steps = dict(max_steps=10, learning_rate=1e-5, cuda_graphs=graphs, device="cuda")
        lines.append(run(base, tmp_path / str(graphs), **steps, **options).metrics)
    for replayed, plain in zip(*lines, strict=True):
        for key in ("loss", "grad_norm"):
            assert replayed[key] == pytest.approx(plain[key], rel=2**-4 if "fp8" in options else 2**-6), key
