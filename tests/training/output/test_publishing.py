"""--push-to-hub publishes nothing unasked, sends only the model, and costs nothing when it fails."""

import json
import os
import signal
import threading
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import liger_models
from liger_models.training.output.publishing import Publisher
from tests.training.output.projects import command, fill
from tests.training.runs import assert_same_run, before_step, run, start, wait, weights
from tests.weights.hub_server import download, serving

TOKEN = "may-write"


@pytest.fixture(autouse=True)
def hub(pretrained, tmp_path, monkeypatch):
    fill(tmp_path, pretrained)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTORCH_ALLOC_CONF", "")
    with serving(monkeypatch) as server:
        yield server


def push(folder="model", **options):
    return run("base", folder, **dict(push_to_hub=True, hub_token=TOKEN, dataset="rows.jsonl") | options)


def exported(folder):
    left_out = "settings.json", "metrics.jsonl", "export.json", ".lock"
    return {
        path.name: path.read_bytes() for path in Path(folder).iterdir() if path.is_file() and path.name not in left_out
    }


def test_a_new_repository_is_private_and_gets_the_model_alone(hub, monkeypatch, capsys):
    said = []
    before_step(monkeypatch, 1, lambda _: said.append(capsys.readouterr().out))
    push(save_steps=2)
    assert "will be pushed to the private repository me/model" in said[0]
    files = hub.branches["main"]
    assert hub.private and len(hub.commits) == 2
    assert files.pop("README.md").startswith(b"---") and files == exported("model")
    assert not list(Path("model").glob("*.partial"))


def test_an_adapter_names_no_local_path_and_replaces_only_an_earlier_model(hub, tmp_path):
    hub.private, hub.branches["main"] = True, {"README.md": b"mine", "notes.txt": b"mine", "vocab.json": b"stale"}
    push(
        "run", hub_model_id="me/model", hub_revision="next", hub_strategy="end", save_steps=2, lora_r=2, merge_lora=True
    )
    files = hub.branches["next"]
    assert len(hub.commits) == 1 and len(hub.branches["main"]) == 3
    assert files["README.md"] == files["notes.txt"] == b"mine" and "vocab.json" not in files
    assert {"adapter_model.safetensors", "merged/model.safetensors"} <= files.keys()
    assert [name for name, content in files.items() if os.fsencode(tmp_path) in content] == []
    assert json.loads(Path("run/adapter_config.json").read_text())["base_model_name_or_path"] == str(tmp_path / "base")
    assert liger_models.from_hub(download(files, tmp_path / "copy"), base_model="base").lora.r == 2


@pytest.mark.parametrize(
    ("private", "files", "failing", "options", "reason"),
    [
        (False, {}, {}, {}, "is public. Only --hub-private-repo false"),
        (False, {}, {}, {"hub_private_repo": True}, "is public"),
        (True, {}, {}, {"hub_token": "expired"}, "write token"),
        (True, {}, {"preupload": 403}, {}, "write token"),
        (True, {"model.safetensors": b""}, {}, {"lora_r": 2}, "holds a whole model"),
    ],
)
def test_a_refusal_comes_before_the_run_starts(hub, private, files, failing, options, reason):
    hub.private, hub.branches["main"], hub.failing = private, files, failing
    with pytest.raises((ValueError, OSError), match=f"{reason}.*--no-push-to-hub"):
        push(**options)
    assert not hub.commits and not Path("model").exists()


def test_a_public_repository_is_made_only_if_asked_for(hub, capsys):
    push(hub_private_repo=False, max_steps=1)
    assert not hub.private and hub.commits and "PUBLIC" in capsys.readouterr().out


def test_a_repository_that_is_made_public_meanwhile_gets_nothing(hub, monkeypatch):
    before_step(monkeypatch, 1, lambda _: setattr(hub, "private", False))
    with pytest.raises(ConnectionError, match="is public"):
        push(save_steps=2)
    assert not hub.commits


def test_a_dry_run_needs_no_login_and_creates_nothing(hub, capsys):
    push(dry_run=True, hub_token=None)
    assert "would be pushed to the private repository model" in capsys.readouterr().out
    assert not hub.branches and not Path("model").exists()
    with pytest.raises(ValueError, match="add --hub-model-id"):
        push(None, dry_run=True)


def test_failed_pushes_lose_nothing_and_the_printed_call_pushes(hub, monkeypatch, capsys):
    hub.failing["commit"] = 400
    with pytest.raises(ConnectionError, match="The run is complete") as failure:
        push(save_steps=2)
    assert "step 2 was not pushed" in capsys.readouterr().err
    assert_same_run("model", push("unpushed", push_to_hub=False).output_dir)
    hub.failing.clear()
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    eval(str(failure.value).splitlines()[-1], {"liger_models": liger_models})
    assert hub.branches["main"]["model.safetensors"] == Path("model/model.safetensors").read_bytes()


def test_a_slow_upload_neither_holds_the_run_up_nor_loses_its_pruned_checkpoint(hub, monkeypatch):
    real, released = Publisher._push, threading.Event()
    monkeypatch.setattr(Publisher, "_push", lambda *args: released.wait(300) and real(*args))
    before_step(monkeypatch, 4, lambda _: Path("model/checkpoint-1").exists() or released.set())
    push(save_steps=1, save_total_limit=1)
    assert released.is_set() and len(hub.commits) == 2


@pytest.mark.parametrize(
    ("strategy", "folders"),
    [("checkpoint", ["last-checkpoint"]), ("all_checkpoints", ["checkpoint-2", "checkpoint-4"])],
)
def test_pushed_checkpoints_resume(hub, strategy, folders, tmp_path):
    options = dict(save_steps=2, lr_scheduler_type="constant", push_to_hub=False, max_steps=5)
    push(**options | dict(push_to_hub=True, max_steps=4), hub_strategy=strategy)
    assert sorted({name.split("/")[0] for name in hub.branches["main"] if "/" in name}) == folders
    copy = download(hub.branches["main"], tmp_path / "copy") / folders[-1]
    resumed, unbroken = push("resumed", resume_from_checkpoint=copy, **options), push("unbroken", **options)
    torch.testing.assert_close(weights(resumed.output_dir), weights(unbroken.output_dir), rtol=0, atol=0)


def test_the_token_is_written_nowhere(hub, monkeypatch, capsys):
    line = "train --model base --dataset rows.jsonl --max-steps 3 --max-length 32 --device cpu --output-dir model"
    line += f" --push-to-hub --hub-strategy all_checkpoints --hub-token {TOKEN}"
    before_step(monkeypatch, 2, lambda _: signal.raise_signal(signal.SIGTERM))
    assert command(*line.split()) != 0
    assert command(*line.split(), "--resume-from-checkpoint") == 0
    printed = "".join(capsys.readouterr())
    assert "liger-models train --resume-from-checkpoint" in printed and TOKEN not in printed
    files = [path.read_bytes() for path in Path("model").rglob("*") if path.is_file()]
    assert hub.commits and not any(TOKEN.encode() in content for content in [*files, *hub.branches["main"].values()])


def rank_main(rank, root):
    os.chdir(root)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo" if os.uname().sysname == "Linux" else "lo0"
    dist.init_process_group("gloo", init_method=(root / "store").as_uri(), rank=rank, world_size=2)
    options = dict(lora_r=2, save_steps=1, save_only_model=True, hub_always_push=True)
    options |= dict(eval_dataset="held-out.jsonl", load_best_model_at_end=True, greater_is_better=True)
    with pytest.MonkeyPatch.context() as patch, serving(patch) as hub:
        before_step(patch, 2, lambda _: rank and signal.raise_signal(signal.SIGTERM))
        with pytest.raises(SystemExit):
            push(**options)
        push(resume_from_checkpoint=True, **options)
    assert bool(hub.branches) == (rank == 0)  # each rank has a stand-in of its own
    if rank == 0:
        download(hub.branches["main"], root / "pushed")
    dist.destroy_process_group()


@pytest.mark.slow
def test_two_ranks_that_save_only_the_model_go_on_after_a_signal_and_push_the_best(tmp_path):
    assert [wait(process) for process in [start(rank_main, rank, tmp_path) for rank in (0, 1)]] == [0, 0]
    torch.testing.assert_close(weights("pushed"), weights("model/checkpoint-1"), rtol=0, atol=0)


def run_without_a_hub(*args, **options):
    def finish(publisher, folder):
        if publisher.ranks.rank == 0:
            raise OSError("the Hub is down")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Publisher, "finish", finish)
        run(*args, **options)


def test_the_other_ranks_stay_until_the_last_push_has_ended(gloo, pretrained, tmp_path):
    options = gloo.options(max_steps=1, save_steps=0)
    outcomes = gloo.outcomes(run_without_a_hub, pretrained("llama"), tmp_path / "run", **options)
    assert list(map(str, outcomes)) == ["the Hub is down", "Rank 0 failed: the Hub is down"]
