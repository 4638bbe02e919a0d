"""What a run does when it is told little."""

from contextlib import nullcontext
from datetime import date

import pytest
import torch

from liger_models.data import builtin
from liger_models.kernels.runtime import has_bfloat16
from liger_models.training import job
from liger_models.training.job_plan import step_spec
from liger_models.training.parallel import Ranks
from liger_models.training.settings import TrainSettings
from tests.training.runs import run, sentences
from tests.training.task_runs import pairs, prompts

FACTS = [{"prompt": f"the cat {number}:", "completion": " sees a bird"} for number in range(64)]


def planned(model, device="cpu", **options):
    return job.prepare_job(TrainSettings(model, **options), Ranks(torch.device(device)), date(2026, 1, 1))


def test_a_batch_counts_examples(pretrained):
    made = planned(pretrained("llama"), dataset=FACTS, lora_r=16)
    assert made.total_steps == 24
    (batch,) = next(made.loader.steps()).batches
    assert (batch["shift_labels"] == made.processor.tokenizer.eos_token_id).sum() == 8
    assert planned(pretrained("llama"), dataset=FACTS, packing=True).total_steps == 3


def test_a_run_from_scratch_is_packed(pretrained):
    assert planned("llama", dataset=FACTS).settings.packing
    assert planned(pretrained("llama"), dataset=FACTS, from_scratch=True).settings.packing


def test_text_is_split_and_rows_are_filled_at_1024_but_a_longer_example_stays_whole(pretrained):
    long = " bird" * 1500
    rows = [{"text": long}, {"prompt": "the", "completion": long}, *FACTS]
    made = planned(pretrained("llama"), dataset=rows, packing=True, per_device_train_batch_size=1)
    corpus = made.loader.corpus
    assert corpus.report.cut == 0 and corpus.lengths[0] == 1024 and corpus.lengths[2] > 1500
    sizes = sorted(step.num_tokens for step in made.loader.steps(0, made.loader.steps_per_epoch))
    assert sizes[-2:] == [1024, corpus.lengths[2]] and made.loader.largest_batch(100) == corpus.lengths[2]
    assert planned(pretrained("llama"), dataset=rows, max_length=1200).loader.corpus.lengths.max() == 1200


@pytest.mark.parametrize(
    "options, cause",
    [
        (dict(max_steps=1, warmup_steps=4, lora_r=2), "warm-up"),
        (dict(max_steps=1, warmup_steps=0.1), "warm-up"),
        (dict(learning_rate=0), "--learning-rate is 0"),
        (dict(lora_r=2, lora_alpha=0), "--lora-alpha is 0"),
    ],
)
def test_a_run_that_could_change_no_weight_is_refused(options, cause, pretrained, tmp_path):
    with pytest.raises(ValueError, match=f"could not change any weight.*{cause}"):
        run(pretrained("llama"), tmp_path / "run", **options)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("in_hardware, dtype", [(True, "bfloat16"), (False, "float32")])
def test_a_gpu_without_bf16_trains_in_float32(in_hardware, dtype, pretrained, monkeypatch):
    start = pretrained("llama")
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: in_hardware or including_emulation)
    assert has_bfloat16(torch.device("cuda")) == in_hardware
    assert planned(start, "cuda", dataset=sentences()).settings.dtype == dtype


def test_a_run_whose_every_gradient_is_zero_says_so(pretrained, tmp_path):
    options = dict(task="grpo", dataset=prompts(), num_generations=2, max_completion_length=2, max_steps=2)
    with pytest.warns(match="has learnt nothing"):
        run(pretrained("llama"), tmp_path, reward=lambda completions: [1.0] * len(completions), **options)


def test_a_family_goes_on_with_its_own_tokenizer_on_changed_data(tmp_path):
    run("llama", tmp_path, max_steps=2)
    before = (tmp_path / "tokenizer.json").read_text()
    *_, last = run("llama", tmp_path, dataset=FACTS, resume_from_checkpoint=True, ignore_data_skip=True).metrics
    assert last["step"] == 4 and (tmp_path / "tokenizer.json").read_text() == before


@pytest.mark.parametrize("options", [{}, dict(packing=True, max_length=32), dict(task="dpo", dataset=pairs(23))])
def test_memory_is_planned_for_the_largest_batch_that_comes(options, pretrained):
    loader = planned(pretrained("llama"), **dict(dataset=sentences(), per_device_train_batch_size=3) | options).loader
    for steps in (1, 5, 40):
        assert loader.largest_batch(steps) == max(step.num_tokens for step in loader.steps(0, steps))


def test_memory_is_planned_for_the_batch_with_the_most_images(pretrained):
    made = planned(pretrained("internvl"), dataset=builtin.drawings(6, 32) + sentences(60))
    batches = [batch for step in made.loader.steps(0, made.total_steps) for batch in step.batches]
    spec = step_spec(made, Ranks(torch.device("cpu")))
    most = max(len(batch.get("pixel_values", ())) for batch in batches)
    assert len(spec.example(spec.batch_tokens)["pixel_values"]) == most > 1
