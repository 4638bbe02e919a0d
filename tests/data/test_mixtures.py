"""Mixtures give the rows that `datasets` and TRL give, and a run evaluates on the test split only if asked."""

import datetime
import json

import pytest
import torch

from liger_models.commands.train import parse
from liger_models.data import Report
from liger_models.data.sources import read_rows
from liger_models.training import loaders, small_models
from liger_models.training.job import prepare_job
from liger_models.training.parallel import Ranks
from liger_models.training.run import train
from liger_models.training.settings import TrainSettings
from tests.training.runs import assert_same_run, before_step, metrics, run, sentences, write_rows

ROWS = {name: [{"text": f"{name} {n}", "id": n} for n in range(count)] for name, count in [("a", 23), ("b", 10)]}
RANKS = Ranks(torch.device("cpu"))


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "splits").mkdir()
    for name, split in ("a", "train"), ("b", "test"):
        write_rows(tmp_path / f"{name}.jsonl", ROWS[name])
        write_rows(tmp_path / "splits" / f"{split}.jsonl", ROWS[name])


def rows_of(split="train", report=None, **options):
    chosen = loaders.training_rows(TrainSettings("llama", **options), small_models.config("llama"), RANKS)
    return [row.value for row in read_rows(chosen, split, report or Report())]


@pytest.mark.parametrize("test_size", [None, 4, 0.25])
def test_weights_keep_the_rows_that_datasets_draws(test_size):
    datasets = pytest.importorskip("datasets")
    members = [{"id": "a.jsonl", "config": "default", "weight": 0.5}, {"id": "splits", "split": "test"}]
    members = [member | {"columns": ["text"]} for member in members]
    mixture = {"datasets": members, "seed": 3, "test_split_size": test_size}
    first, second = (datasets.Dataset.from_list(ROWS[name]).select_columns(["text"]) for name in "ab")
    whole = datasets.concatenate_datasets([first.shuffle(seed=3).select(range(11)), second]).shuffle(seed=3)
    for split, expected in (whole.train_test_split(test_size, seed=3) if test_size else {"train": whole}).items():
        assert rows_of(split, dataset_mixture=mixture) == expected.to_list()


@pytest.mark.parametrize("fractions", [(None, None), (0.7, 0.3), (1, 3), (0, 1)])
def test_fractions_keep_the_rows_that_trl_keeps(fractions, monkeypatch, tmp_path):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    members = [
        {"path": "json", "data_files": "a.jsonl", "fraction": fractions[0]},
        {"path": "json", "data_files": {"x": ["splits/te*.jsonl"]}, "split": "x", "fraction": fractions[1]},
    ]
    assert rows_of(datasets=members) == trl.get_dataset(trl.DatasetMixtureConfig(list(members)))["train"].to_list()


def test_files_of_a_folder_and_slices_are_read_by_datasets(monkeypatch, tmp_path):
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    (tmp_path / "lines.txt").write_text("one\ntwo\n")
    members = [
        {"path": "splits", "data_files": "test.jsonl"},
        {"path": "json", "data_files": "a.jsonl", "split": "train[:2]"},
        {"path": "text", "data_files": "lines.txt"},
        {"path": "json", "data_dir": "splits", "split": "test"},
    ]
    assert rows_of(datasets=members) == [*ROWS["b"], *ROWS["a"][:2], {"text": "one"}, {"text": "two"}, *ROWS["b"]]


def test_the_report_says_what_each_data_set_gave():
    rows_of(report=(report := Report()), datasets=[{"path": f"{name}.jsonl", "fraction": 1} for name in "ab"])
    assert "10 of the 23 rows of" in str(report) and "10 of the 10 rows of" in str(report)


def test_a_data_set_overrides_a_mixture():
    assert rows_of(dataset="b.jsonl", dataset_mixture={"datasets": [{"id": "gone.jsonl"}]}) == ROWS["b"]


def test_rows_are_held_out_of_any_data_set():
    train_rows, test_rows = (
        rows_of(split, dataset=iter(ROWS["a"]), test_split_size=0.1) for split in ("train", "test")
    )
    assert len(test_rows) == 3 and sorted(train_rows + test_rows, key=lambda row: row["id"]) == ROWS["a"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"datasets": "a.jsonl"}, "should be like .* use --dataset"),
        ({"dataset_mixture": {"a.jsonl": 1}}, "should be like"),
        ({"datasets": [{"path": "a.jsonl", "weight": 1}]}, "Data set 1 of --datasets has the key `weight`"),
        ({"datasets": [{"split": "train"}]}, "needs `path`"),
        ({"datasets": [{"path": "a.jsonl", "fraction": 1}, {"path": "b.jsonl"}]}, "on every data set"),
        ({"datasets": [{"path": "a.jsonl", "fraction": "nan"}]}, "`fraction` must be a number"),
        ({"datasets": [{"path": "json", "data_files": "a.jsonl", "split": "test"}]}, "but its `split` is 'test'"),
        ({"datasets": [{"path": "a.jsonl", "columns": ["txt"]}]}, r"names \['txt'\], but .* are \['text', 'id'\]"),
        ({"datasets": [{"path": "a.jsonl", "split": "train_sft"}]}, "has no split 'train_sft'"),
        ({"datasets": [{"path": "a.jsonl"}], "test_split_size": 23}, "holds out 23 of 23 rows"),
        ({"datasets": [{"path": "a.jsonl"}], "dataset_config": "x"}, "Each part of a mixture has its own"),
        ({"datasets": [{"path": "a.jsonl"}], "do_eval": True}, "has no test split"),
        ({"dataset_mixture": {"datasets": [{"id": "a.jsonl", "weight": 2}]}}, "at most 1"),
        ({"dataset_mixture": {"datasets": [{"id": "a.jsonl"}], "seed": -1}}, "`seed`"),
        ({"dataset": "a.jsonl", "test_split_size": 2.5}, "whole number of rows"),
    ],
)
def test_bad_mixtures(options, message):
    with pytest.raises(ValueError, match=message):
        rows_of(**options)


def test_a_mixture_resumes_from_another_directory(tmp_path, monkeypatch):
    for seed, name in enumerate("ab"):
        write_rows(tmp_path / f"{name}.jsonl", sentences(20, seed))
    mixture = {"datasets": [{"id": "a.jsonl", "weight": 0.6}, {"id": "b*.jsonl"}], "test_split_size": 3}
    options = {"dataset": None, "dataset_mixture": mixture, "save_steps": 2}
    run("llama", tmp_path / "whole", **options)
    assert any("eval_loss" in line for line in metrics(tmp_path / "whole"))
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        before_step(patch, 3, lambda _: 1 / 0)
        run("llama", tmp_path / "broken", **options)
    monkeypatch.chdir(tmp_path / "splits")
    train(resume_from_checkpoint=str(tmp_path / "broken"))
    assert_same_run(tmp_path / "broken", tmp_path / "whole")


def evaluated_rows(line):
    settings, _ = parse(f"--model llama {line}".split(), "train")
    loader = prepare_job(settings, RANKS, datetime.date(2025, 1, 1)).eval_loader
    return loader.corpus.report.rows if loader else 0


@pytest.mark.parametrize(
    ("config", "line", "rows"),
    [
        ({}, "", 0),
        ({}, "--eval-strategy steps", 10),
        ({}, "--eval-steps 0.25", 10),
        ({}, "--load-best-model-at-end", 10),
        ({}, "--do-eval", 10),
        ({}, "--test-split-size 4", 4),
        ({"eval_strategy": "epoch", "do_eval": False}, "", 10),
        ({"eval_strategy": "epoch"}, "--no-do-eval", 0),
        ({"eval_strategy": "no", "do_eval": True}, "", 0),
        ({"do_eval": False, "per_device_eval_batch_size": 4}, "", 0),
        ({"do_eval": False}, "--eval-dataset a.jsonl", 23),
        ({"eval_dataset": "a.jsonl"}, "--eval-dataset none", 0),
    ],
)
def test_the_test_split_is_evaluated_if_asked(config, line, rows, tmp_path):
    (tmp_path / "c.json").write_text(json.dumps(config | {"dataset": "splits"}))
    assert evaluated_rows(f"--config c.json {line}") == rows


def test_a_stored_run_does_not_start_to_evaluate(tmp_path):
    stored = TrainSettings("llama", dataset="splits").to_dict()
    for values in stored, {name: value for name, value in stored.items() if name != "do_eval"}:
        (tmp_path / "settings.json").write_text(json.dumps(values))
        assert values["eval_strategy"] == "steps" and evaluated_rows("--config settings.json") == 0
        assert evaluated_rows("--config settings.json --eval-steps 2") == 10


@pytest.mark.parametrize(
    "line", ["--dataset a.jsonl", "--dataset *.jsonl", "--dataset splits --dataset-test-split dev"]
)
def test_evaluation_without_a_test_split_is_refused(line):
    with pytest.raises(ValueError, match=r"(?s)split.*add --eval-dataset"):
        evaluated_rows(f"{line} --eval-strategy steps")
