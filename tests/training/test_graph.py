"""Padded, replayed micro-batches give the results of plain ones. Without a GPU, a replay runs the function again."""

import math
from functools import partial

import pytest
import torch

import liger_models
from liger_models.data import builtin
from liger_models.data.padding import bucket, pad_to_bucket
from liger_models.training import graphed
from liger_models.training.memory.activations import Recompute
from liger_models.training.memory.plan import StepPlan
from liger_models.training.objective import next_token_loss
from liger_models.training.optimizer import AdamW
from liger_models.training.step import TrainStep
from tests.compare import assert_close
from tests.tiny import TINY
from tests.training.runs import assert_same_run, metrics, run, sentences
from tests.training.steps import EagerRecorder, batch_of, tensors
from tests.training.task_runs import NAMES, task_options


@pytest.fixture(autouse=True)
def recorder(device, monkeypatch):
    if device == "cpu":
        monkeypatch.setattr("liger_models.training.step.Recorder", EagerRecorder)
        monkeypatch.setattr("liger_models.training.job_plan.can_record", lambda *_: True)


# A size comes again, a larger one follows a smaller, and whole rows come both at the full size and below it.
BATCHES = [
    batch_of(9, 4),
    batch_of(7, 5, seed=1),
    batch_of(20, 3, 11),
    batch_of(24, 24),
    batch_of(6, 6),
    batch_of(9, 5),
]


def test_buckets_are_few_and_tight():
    sizes = {tokens: bucket(tokens, 6000, 8) for tokens in range(2049, 6001)}
    assert len(set(sizes.values())) == 12 and all(tokens <= size <= 1.125 * tokens for tokens, size in sizes.items())
    assert max(sizes.values()) == 6000 and bucket(7000, 6000, 8) == 7000


def test_padding_has_no_labels_and_only_a_full_batch_stays_as_rows():
    assert pad_to_bucket(batch_of(24, 24), 48, 8).keys() == batch_of(24, 24).keys()
    padded = pad_to_bucket(batch_of(6, 6), 48, 8)
    assert padded["position_ids"].tolist() == [[*range(6), *range(6), 0, 0, 0, 0]]
    assert (padded["shift_labels"][0, padded["label_index"]] != -100).sum() == 6


def take_steps(name, device, steps, *, rank=0, dropout=0.0, low_memory=False, **plan):
    torch.manual_seed(0)
    model = liger_models.from_config(TINY[name], device=device).train()
    if rank:
        liger_models.add_lora(model, rank, lora_dropout=dropout, trainable_token_indices=[7])
    optimizer = AdamW(model.named_parameters(), eps=1e-3, weight_decay=0.1, low_memory=low_memory)
    step, found = TrainStep(model, optimizer, StepPlan(tokens=48, **plan), max_grad_norm=0.1), []
    for number, batches in enumerate(steps):
        torch.manual_seed(number)
        for group in optimizer.param_groups:
            group["lr"] = 1e-3 * (1 + number % 3)
        found += step(batches, 9 + number).values()
    return step, torch.stack(found), torch.cat([param.detach().flatten() for param in optimizer.state])


LOW_MEMORY = dict(low_memory=True, update_in_backward=True, recompute=Recompute.at(6, 2, offloaded=2))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("gemma3_text", {}),
        ("gpt_oss", dict(micro_batches=3)),
        ("qwen3", dict(rank=4, recompute=Recompute(2))),
        ("llama", dict(rank=4, micro_batches=3, recompute=Recompute(2, offloaded=2))),
        ("gemma3_text", LOW_MEMORY),
        ("qwen3_moe", LOW_MEMORY),
        ("qwen3_5_text", LOW_MEMORY),
    ],
)
def test_replayed_steps_equal_plain_ones(name, options, device):
    steps = [BATCHES[:3], BATCHES[3:], BATCHES[:1]] if "micro_batches" in options else [[b] for b in BATCHES * 2]
    _, *plain = take_steps(name, device, steps, **options)
    step, *replayed = take_steps(name, device, steps, graphs=True, **options)
    assert 1 < len(step.graphs.graphs) <= len(BATCHES)
    assert len({graph.inputs["input_ids"].data_ptr() for graph in step.graphs.graphs.values()}) == 1
    for found, expected in zip(replayed, plain, strict=True):
        assert_close(found, expected, 1e-4)


def test_recomputation_in_a_graph_repeats_the_dropout(device):
    steps, options = [[batch] for batch in BATCHES], dict(rank=4, dropout=0.5, graphs=True)
    _, *kept = take_steps("qwen3", device, steps, **options)
    _, *recomputed = take_steps("qwen3", device, steps, recompute=Recompute(2), **options)
    for found, expected in zip(recomputed, kept, strict=True):
        assert_close(found, expected, 1e-4)


@pytest.mark.parametrize("options", [{}, LOW_MEMORY])
def test_no_replay_changes_a_weight_after_a_loss_that_is_not_finite(options, device):
    step, *_ = take_steps("llama", device, [BATCHES[:1]], graphs=True, **options)
    step.graphs.release()
    factor = torch.ones((), device=device)
    step.objective = lambda *args: {"loss": next_token_loss(*args)["loss"] * factor}
    step(BATCHES[:1], 9)
    before = tensors(step.optimizer)
    for value in (math.nan, 1.0):
        factor.fill_(value)
        step(BATCHES[:1], 9)
        assert all(map(torch.equal, tensors(step.optimizer), before))


def test_the_oldest_graphs_make_way(device, monkeypatch):
    monkeypatch.setattr(graphed, "MOST_GRAPHS", 1)
    steps = [[batch] for batch in BATCHES * 2]
    step, found, _ = take_steps("llama", device, steps, graphs=True)
    assert len(step.graphs.graphs) == 1
    assert_close(found, take_steps("llama", device, steps)[1], 1e-4)


RUNS = {
    "sft": ("llama", dict(lora_r=4, gradient_accumulation_steps=2, eval_dataset=sentences(3, seed=1))),
    "packed": ("gemma3", dict(packing=True, low_memory=True)),
    "vision": ("gemma3_vision", dict(dataset=builtin.drawings(9, 32) + sentences(9), max_length=128)),
    "sized-images": (
        "qwen3_vl",
        dict(dataset=builtin.drawings(6, 24) + builtin.drawings(6, 48) + sentences(4), max_length=128),
    ),
}


@pytest.mark.parametrize("name", [*RUNS, *NAMES])
def test_a_run_with_graphs_equals_one_without(name, pretrained, device, tmp_path, capsys):
    family, options = RUNS.get(name) or ("llama", task_options(name, pretrained("llama")))
    options = options | dict(device=device, dtype="float32")
    options |= dict(from_scratch=True) if "teacher" in options else {}
    base = pretrained(family)
    capsys.readouterr()
    for graphs in (False, True):
        run(base, tmp_path / str(graphs), cuda_graphs=graphs, **options)
        assert ("replayed as CUDA graphs" in capsys.readouterr().out) == graphs
    for line, plain in zip(metrics(tmp_path / "True"), metrics(tmp_path / "False"), strict=True):
        for key in plain.keys() - {"rewards/accuracies"}:  # which rounding decides while the rewards are equal
            assert line[key] == pytest.approx(plain[key], rel=1e-3, abs=1e-5), key


def test_a_run_with_graphs_resumes_bit_for_bit(pretrained, device, tmp_path):
    take = partial(run, pretrained("llama"), lora_r=4, lora_dropout=0.1, device=device, max_steps=6, save_steps=3)
    take(tmp_path / "whole")
    take(tmp_path / "resumed", resume_from_checkpoint=tmp_path / "whole" / "checkpoint-3")
    assert_same_run(tmp_path / "resumed", tmp_path / "whole")


def test_whole_rows_get_a_warm_up_of_their_own(device):
    step, *_ = take_steps("llama", device, [[batch_of(9, 4)], [batch_of(24, 24)]], graphs=True)
    assert step.graphs.warmed_up == {"documents": 48, "whole rows": 48}
