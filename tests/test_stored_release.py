"""Runs that commit fff83e8 stopped go on with the losses that it gave, and their checkpoints open as models.

That commit wrote tests/stored_release, on a CPU in float32. `base` is a random one-layer Llama from `from_config`,
with a tokenizer from `train_tokenizer`, and the rows are random words. Each run was started in that folder with

    liger-models train --model base --max-steps 8 --logging-steps 1 --learning-rate 1e-2 --warmup-steps 2 ...

and the rest of its settings.json, and stopped with SIGINT in step 3. The same commit then resumed a copy of each, and
losses.json has all eight losses of those copies. One value was edited afterwards: the absolute path of the base in
lora/checkpoint-3/trainer_state.json was made relative. Never regenerate these files with newer code.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import liger_models
from liger_models.commands.main import main

pytestmark = pytest.mark.parametrize("run", ["full", "lora", "dpo"])


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("stored_release"), tmp_path / "project"))
    monkeypatch.setenv("PYTORCH_ALLOC_CONF", "")  # so that `main` leaves nothing behind


def test_a_stopped_run_resumes_to_the_same_losses(run, capsys):
    assert main(["train", "--config", f"{run}/settings.json", "--resume-from-checkpoint", "--device", "cpu"]) == 0
    assert f"{Path(run, 'checkpoint-3')}" in capsys.readouterr().out  # starting over would give these losses too
    losses = [json.loads(line)["loss"] for line in Path(run, "metrics.jsonl").read_text().splitlines()]
    assert losses == pytest.approx(json.loads(Path("losses.json").read_text())[run], abs=1e-4)


def test_a_checkpoint_opens_as_a_model(run):
    folder = Path(run, "checkpoint-3")
    (shard,) = folder.glob("*.safetensors")
    trained = {key.removeprefix("weight."): x for key, x in load_file(shard).items() if key.startswith("weight.")}
    expected = load_file("base/model.safetensors") | trained
    model = liger_models.from_hub(folder, device="cpu")
    torch.testing.assert_close(dict(model.named_parameters()), expected, rtol=0, atol=0)
    assert liger_models.load_tokenizer(folder).encode("red cat") == liger_models.load_tokenizer("base").encode(
        "red cat"
    )
