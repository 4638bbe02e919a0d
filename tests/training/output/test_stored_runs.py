"""A stored run resumes with its own settings: copied, moved, on changed data, or written in checkpoint format 1."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import liger_models
from tests.training.format_1 import as_format_1
from tests.training.output.projects import command, fill, listing, saved, stored_weights
from tests.training.runs import assert_same_run, metrics, run, sentences, weights, write_rows
from tests.training.task_runs import pairs
from tests.weights.files import assert_same_weights


@pytest.fixture(autouse=True)
def project(pretrained, tmp_path, monkeypatch):
    fill(tmp_path / "project", pretrained)
    monkeypatch.chdir(tmp_path / "project")
    monkeypatch.setenv("PYTORCH_ALLOC_CONF", "")  # so that `main` leaves nothing behind


def stored(model="base", **options):
    """The run `a`, as if it had been killed after step 2; `whole` is the same run, finished."""
    run(model, "whole", **dict(dataset="rows.jsonl", save_steps=2) | options)
    shutil.copytree("whole", "a", ignore=shutil.ignore_patterns("checkpoint-4", "export.json"))
    for path in Path("a").glob("*model.safetensors"):
        path.unlink()


def test_the_folder_alone_resumes_a_run_from_another_directory(tmp_path, monkeypatch, capsys):
    stored(lora_r=2, seed=7, weight_decay=0.1)
    monkeypatch.chdir(tmp_path)
    write_rows(Path("rows.jsonl"), sentences(seed=1))  # another project's
    capsys.readouterr()
    liger_models.train(resume_from_checkpoint="project/a")
    assert_same_run("project/a", "project/whole")
    assert "differs from an unbroken one" not in capsys.readouterr().out


@pytest.mark.parametrize("options", [{}, dict(lora_r=2)])
def test_a_project_that_moved_resumes_from_another_project(options, pretrained, tmp_path, monkeypatch):
    stored(**options)
    (tmp_path / "project").rename(tmp_path / "moved")
    shutil.copytree(pretrained("qwen3"), tmp_path / "base")
    write_rows(tmp_path / "rows.jsonl", sentences(seed=1))
    monkeypatch.chdir(tmp_path)
    liger_models.train(resume_from_checkpoint="moved/a")
    assert_same_run("moved/a", "moved/whole")


def test_a_copied_project_uses_its_own_data_and_base(tmp_path, monkeypatch):
    stored(lora_r=2)
    monkeypatch.chdir(copy := shutil.copytree(tmp_path / "project", tmp_path / "copy"))
    write_rows(Path("rows.jsonl"), sentences(seed=1))
    liger_models.train(resume_from_checkpoint="a", ignore_data_skip=True)
    assert metrics("a")[2]["loss"] != metrics("whole")[2]["loss"]
    assert json.loads(Path("a/adapter_config.json").read_text())["base_model_name_or_path"] == str(copy / "base")
    assert json.loads(Path("a/settings.json").read_text())["dataset"] == "rows.jsonl"


def test_a_runs_settings_file_resumes_it_from_another_directory(tmp_path, monkeypatch):
    stored(lora_r=2)
    monkeypatch.chdir(tmp_path)
    assert command("train", "--config", "project/a/settings.json", "--resume-from-checkpoint") == 0
    assert_same_run("project/a", "project/whole")


DPO = dict(task="dpo", dataset="pairs.jsonl")


@pytest.mark.parametrize(
    ("family", "first", "then"),
    [
        ("gemma3_vision", {}, {}),  # whose tower is frozen
        ("llama", {}, dict(lora_r=2)),
        ("llama", {}, DPO),
        ("llama", dict(lora_r=2), {}),
        ("llama", dict(lora_r=2), DPO),
    ],
)
def test_a_run_resumes_once_the_checkpoint_that_it_started_from_is_gone(family, first, then, pretrained, capsys):
    write_rows(Path("pairs.jsonl"), pairs())
    run(pretrained(family), "old", max_steps=1, **first)
    stored("old/checkpoint-1", **then)
    shutil.rmtree("old")
    capsys.readouterr()
    liger_models.train("old/checkpoint-1", resume_from_checkpoint="a", output_dir="b")
    assert_same_run("b", "whole")
    assert "differs" not in capsys.readouterr().out
    for folder in "a", "whole":
        shutil.rmtree(folder)
    liger_models.train(resume_from_checkpoint="b", max_steps=5)
    assert json.loads(Path("b/settings.json").read_text())["model"].endswith("old/checkpoint-1")


@pytest.mark.parametrize(("first", "then"), [({}, dict(lora_r=2)), (dict(lora_r=2), DPO), ({}, DPO)])
def test_a_run_resumes_once_the_run_that_it_started_from_has_gone_on(first, then):
    write_rows(Path("pairs.jsonl"), pairs())
    run("base", "old", dataset="rows.jsonl", max_steps=1, **first)
    Path("old/export.json").write_text('{"last_step": 0}')  # as if it had been stopped
    stored("old", **then)
    liger_models.train(resume_from_checkpoint="old", max_steps=2, save_total_limit=1)
    liger_models.train(resume_from_checkpoint="a")
    assert_same_run("a", "whole")


def test_a_reference_that_was_trained_further_is_refused():
    write_rows(Path("pairs.jsonl"), pairs())
    stored(**DPO)
    shutil.copy("whole/model.safetensors", "base")
    with pytest.raises(ValueError, match="base holds other weights"):
        liger_models.train(resume_from_checkpoint="a")


def test_changed_data_that_no_step_is_left_for_is_refused(capsys):
    run("base", "a", dataset=sentences(8), max_steps=None, num_train_epochs=1)
    for rows in sentences(8, seed=1), sentences(4):
        with pytest.raises(ValueError, match=r"no step is left.*--num-train-epochs or --max-steps"):
            liger_models.train(resume_from_checkpoint="a", dataset=rows, ignore_data_skip=True)
    capsys.readouterr()
    liger_models.train(resume_from_checkpoint="a", dataset=rows, ignore_data_skip=True, max_steps=3)
    assert metrics("a")[-1]["step"] == 3 and capsys.readouterr().out.count("differs from an unbroken one") == 1


def test_a_resumed_run_renews_its_merged_model():
    run("base", "a", dataset="rows.jsonl", max_steps=1, lora_r=2, merge_lora=True)
    liger_models.train(resume_from_checkpoint="a", max_steps=2, merge_lora=False)
    merged = liger_models.merge_lora(liger_models.from_hub("a", device="cpu"))
    assert_same_weights(liger_models.from_hub("a/merged", device="cpu"), merged)


def test_a_given_setting_displaces_the_stored_ones_that_it_contradicts():
    stored(eval_dataset="held-out.jsonl", eval_steps=2, load_best_model_at_end=True)
    flags = "--num-train-epochs 0.5 --save-strategy no --eval-dataset none --early-stopping-patience none"
    assert command("train", "--resume-from-checkpoint", "a", *flags.split()) == 0
    assert metrics("a")[-1]["step"] == 5 and saved("a") == [2]


@pytest.mark.parametrize("older", [False, True])
@pytest.mark.parametrize("resume", [[], ["b"]])
def test_a_copy_continues_in_its_own_folder(older, resume):
    stored()
    if older:
        as_format_1("a")
    shutil.copytree("a", "b")
    before = listing(Path("a"))
    assert command("train", "--config", "b/settings.json", "--resume-from-checkpoint", *resume) == 0
    assert_same_run("b", "whole")
    shutil.copy("a/settings.json", "b")
    assert command("train", "--config", "b/settings.json", "--overwrite-output-dir", "--max-steps", 1) == older
    assert listing(Path("a")) == before and saved("b") == ([2, 4] if older else [1])


def test_ignore_data_skip_resumes_the_weights_and_the_optimizer_on_changed_data(capsys):
    stored(shuffle_dataset=False)
    write_rows(Path("rows.jsonl"), sentences()[:-1])  # a row that the run had not reached
    assert command("train", "--resume-from-checkpoint", "a") == 1
    assert "add --ignore-data-skip" in capsys.readouterr().err
    assert command("train", "--resume-from-checkpoint", "a", "--ignore-data-skip") == 0
    torch.testing.assert_close(weights("a"), weights("whole"), rtol=0, atol=0)
    assert command("train", "--resume-from-checkpoint", "a", "--max-steps", 5) == 0


def test_an_adapter_keeps_its_token_rows_where_other_data_would_choose_others(monkeypatch):
    chosen = iter([(1, 2), (3,)])
    monkeypatch.setattr("liger_models.training.job.untrained_special_tokens", lambda *_, **__: next(chosen))
    stored(lora_r=2)
    liger_models.train(resume_from_checkpoint="a")
    assert_same_run("a", "whole")


def test_format_1_keeps_its_packing_and_length_and_its_best_checkpoint(capsys):
    rows = write_rows(Path("many.jsonl"), sentences(400))
    options = dict(packing=True, max_length=1024, lora_r=2, train_special_tokens=False, per_device_train_batch_size=1)
    stored(dataset=rows, eval_dataset="held-out.jsonl", eval_steps=2, greater_is_better=True, **options)
    as_format_1("a")
    capsys.readouterr()
    assert command("train", "--resume-from-checkpoint", "a", "--greater-is-better", "--save-total-limit", 1) == 0
    assert_same_run("a", "whole")
    assert saved("a") == [2, 4] and "Note: " not in capsys.readouterr().out


def test_format_1_goes_on_where_its_tokens_or_losses_have_changed(capsys):
    rows = write_rows(Path("pairs.jsonl"), pairs(16))
    stored(task="dpo", dataset=rows, lora_r=2, lora_dropout=0.1, max_steps=None, num_train_epochs=1)
    as_format_1("a", data_fingerprint="read in another way")
    assert command("train", "--resume-from-checkpoint", "a", "--output-dir", "b") == 0
    printed = capsys.readouterr().out
    assert "gives other tokens than it did" in printed and "its losses differ" in printed
    assert_same_run("b", "whole")

    write_rows(rows, pairs(4))  # one step, where the checkpoint has had two
    assert command("train", "--resume-from-checkpoint", "a") == 0
    exported = [tensor.sum().item() for tensor in weights("a").values()]
    assert sorted(exported) == sorted(t.sum().item() for t in stored_weights(Path("a/checkpoint-2")).values())
