"""`--model FAMILY`, and what a run leaves behind."""

import dataclasses
import json
import math
import re
import sys
import types

import pytest
import torch
import transformers

from liger_models import from_hub
from liger_models.architectures import registry
from liger_models.architectures.families.llama import Llama
from liger_models.data import builtin
from liger_models.training import small_models
from liger_models.training.run import train
from tests.training.runs import SHORT, metrics, run, sentences, weights, write_rows


def test_a_small_model_learns_english_without_a_network(tmp_path, monkeypatch, capsys, in_full):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    folder, lines = train("gemma3", max_steps=60, device="cpu")
    printed = capsys.readouterr().out

    assert re.search("small gemma3 from scratch.*--model google/gemma-3-1b-it", printed.splitlines()[0])
    assert re.search(r"step 20/60  loss \d\.\d+ .* tokens/s  [\d.]+ GiB  [\d:]+ left\n", printed)
    assert "on the reference back end" in printed and "gives the same loss" in printed and "\r" not in printed
    assert re.search(r"Sample.*\n.+⟦.{20,}⟧", printed, re.DOTALL)
    assert lines[0]["loss"] == pytest.approx(math.log(1024), abs=0.3)
    assert lines[-1]["loss"] < lines[0]["loss"] - 1
    assert {"step", "loss", "learning_rate", "grad_norm", "tokens_per_second", "peak_memory"} <= lines[-1].keys()
    assert folder.parent.name == "runs" and (folder / "checkpoint-60").is_dir()
    assert {path.suffix for path in folder.rglob("?*.*")} == {".json", ".jsonl", ".safetensors", ".jinja", ".png"}

    ids = transformers.AutoTokenizer.from_pretrained(folder)("The function returns", return_tensors="pt").input_ids
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder)(ids).logits
    torch.testing.assert_close(from_hub(folder, device="cpu")(ids).logits, theirs, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("family", small_models.SMALL)
def test_every_family_trains(family, tmp_path, capsys):
    rows = builtin.drawings(8, 32) if small_models.SMALL[family].outer else sentences()
    _, lines = run(family.replace("_", "-"), tmp_path, dataset=rows, max_length=128, max_steps=5, save_steps=0)
    assert lines[-1]["loss"] < lines[0]["loss"] - 0.3
    assert "gives the same loss" in capsys.readouterr().out


def test_a_vision_family_draws_its_own_pictures(capsys):
    train("internvl", dry_run=True, device="cpu")
    assert re.search(r"1,024 images.*<IMG_CONTEXT>×4.*⟦A \w+ \w+\.", capsys.readouterr().out, re.DOTALL)


def test_a_newly_registered_decoder_gets_the_common_sizes(tmp_path, monkeypatch):
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class AlpacaConfig(Llama.config_class):
        model_type = "alpaca"

    monkeypatch.setitem(registry.FAMILIES, "alpaca", type("Alpaca", (Llama,), {"config_class": AlpacaConfig}))
    run("alpaca", tmp_path, max_steps=1, warmup_steps=0)
    config = json.loads((tmp_path / "config.json").read_text())
    assert (config["model_type"], config["hidden_size"]) == ("alpaca", small_models.DECODER["hidden_size"])


def test_from_scratch_takes_the_config_and_tokenizer_but_no_weights(pretrained, tmp_path):
    source = tmp_path / "source"
    source.mkdir()
    for file in pretrained("llama").glob("*.json"):
        (source / file.name).write_bytes(file.read_bytes())
    run(source, tmp_path / "run", from_scratch=True, max_steps=1)
    for name in ("config.json", "tokenizer.json"):
        assert json.loads((tmp_path / "run" / name).read_text()) == json.loads((source / name).read_text())


def test_a_fraction_of_an_epoch(pretrained, tmp_path):
    options = dict(dataset=sentences(12), num_train_epochs=1.5, packing=False, **SHORT)
    _, lines = train(pretrained("llama"), output_dir=tmp_path, **options)
    assert [line["step"] for line in lines] == [1, 2, 3, 4, 5]
    assert lines[2]["epoch"] == 1


def test_a_new_tokenizer_leaves_any_kind_of_rows_as_they_are(tmp_path, capsys):
    table = pytest.importorskip("pandas").DataFrame(sentences(7))
    for rows in (table, iter(sentences(7)), write_rows(tmp_path / "rows.jsonl", sentences(7))):
        run("llama", None, dataset=rows, eval_dataset=table, dry_run=True)
        assert capsys.readouterr().out.count(": 7 rows (7 text)") == 2
    with pytest.raises(ValueError, match="Pass one split"):
        run("llama", None, dataset={"train": sentences(7)}, dry_run=True)


def test_trackers_get_every_line(pretrained, tmp_path, monkeypatch):
    accumulator = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    calls = []
    fake_run = types.SimpleNamespace(
        log=lambda values, step: calls.append({"step": step, **values}), finish=lambda: calls.append("finished")
    )
    monkeypatch.setitem(sys.modules, "wandb", types.SimpleNamespace(init=lambda **_: fake_run))
    _, lines = run(pretrained("llama"), tmp_path, report_to=["wandb", "tensorboard"], eval_dataset=sentences(3))
    assert calls == [*lines, "finished"]
    events = accumulator.EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("loss")
    assert {e.step: e.value for e in events} == {line["step"]: line["loss"] for line in lines if "loss" in line}


def test_a_missing_tracker_is_named_before_anything_is_written(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(ImportError, match=r'pip install "\.\[wandb\]"'):
        run("llama", tmp_path, report_to="wandb")
    assert not list(tmp_path.iterdir())


def test_an_earlier_run_is_overwritten_only_if_asked(pretrained, tmp_path):
    run(pretrained("llama"), tmp_path, lora_r=2)
    (tmp_path / "notes.txt").write_text("mine")
    before = metrics(tmp_path)
    with pytest.raises(FileExistsError, match="--overwrite-output-dir"):
        run(pretrained("llama"), tmp_path)
    with pytest.raises(FileNotFoundError, match=r"absent\.jsonl"):
        run(pretrained("llama"), tmp_path, overwrite_output_dir=True, dataset="absent.jsonl")
    assert metrics(tmp_path) == before and (tmp_path / "checkpoint-4").exists()

    run(pretrained("llama"), tmp_path, overwrite_output_dir=True, max_steps=2)
    assert [path.name for path in tmp_path.glob("checkpoint-*")] == ["checkpoint-2"]
    assert weights(tmp_path).keys() == weights(pretrained("llama")).keys() and not list(tmp_path.glob("adapter*"))
    assert len(metrics(tmp_path)) == 2 and (tmp_path / "notes.txt").read_text() == "mine"
    with pytest.raises(ValueError, match="the model that the run starts from"):
        run(tmp_path, tmp_path, overwrite_output_dir=True)


def test_runs_started_in_the_same_second_get_their_own_folders(pretrained, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("time.strftime", lambda *_: "now")
    assert len({run(pretrained("llama"), None, max_steps=1).output_dir for _ in range(2)}) == 2
