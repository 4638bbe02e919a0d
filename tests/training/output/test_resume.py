"""Checkpoints: however a run stops, it goes on to the same result."""

import datetime
import errno
import json
import os
import random
import shutil
import signal
import sys

import pytest
import torch
import torch.distributed.checkpoint as dcp

from liger_models.training.output import checkpoint
from tests.training.output.projects import stored_weights
from tests.training.runs import assert_same_run, before_step, metrics, run, sentences, start, wait, weights

LONG = dict(max_steps=7, save_steps=2, logging_steps=3, lr_scheduler_type="cosine", warmup_steps=2, weight_decay=0.1)


@pytest.fixture(scope="module")
def unbroken(pretrained, tmp_path_factory):
    return run(pretrained("llama"), tmp_path_factory.mktemp("unbroken"), **LONG).output_dir


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", dict(eval_dataset=sentences(3))),
        ("hunyuan_moe", dict(dtype="bfloat16")),  # stochastic rounding, and an fp32 router
        ("llama", dict(dtype="bfloat16", master_weights=True)),
        ("llama", dict(lora_r=2, lora_dropout=0.3, load_in_4bit=True)),
    ],
)
def test_a_run_stopped_in_its_second_epoch_resumes_bit_for_bit(family, options, pretrained, tmp_path, monkeypatch):
    base, options = pretrained(family), LONG | dict(dataset=sentences(12), packing=False, save_steps=0) | options
    _, lines = run(base, tmp_path / "unbroken", **options)
    assert lines[-1]["step"] == 7 and max(line.get("epoch", 0) for line in lines) == 7 / 3

    before_step(monkeypatch, 5, lambda _: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(SystemExit, match="143"):
        run(base, tmp_path / "broken", **options)
    assert list(checkpoint.checkpoints(tmp_path / "broken")) == [5]
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    run(base, None, resume_from_checkpoint=tmp_path / "broken", **options)
    assert_same_run(tmp_path / "broken", tmp_path / "unbroken")


def test_ctrl_c_saves_and_a_second_one_stops_at_once(pretrained, tmp_path, monkeypatch, capsys):
    base = pretrained("llama")
    for presses, saved in [(1, [2, 3]), (2, [2])]:
        before_step(monkeypatch, 3, lambda _, n=presses: [signal.raise_signal(signal.SIGINT) for _ in range(n)])
        with pytest.raises(KeyboardInterrupt):
            run(base, tmp_path / str(presses), **LONG)
        assert list(checkpoint.checkpoints(tmp_path / str(presses))) == saved
        assert f"resume_from_checkpoint='{tmp_path / str(presses)}', dataset=...)" in capsys.readouterr().err


def run_until_killed(base, folder, fuse):
    """Dies, with no chance to tidy up, as it is about to touch the run's files for the `fuse`-th time."""

    def count(event, args):
        nonlocal fuse
        touches = event in ("open", "os.rename", "os.mkdir") and str(folder) in str(args[0])
        if touches or event in ("os.remove", "os.rmdir"):
            fuse -= 1
            if fuse == 0:
                os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(count)
    run(base, folder, resume_from_checkpoint=True, save_total_limit=1, **LONG)


def test_killed_at_random_moments_a_run_reaches_the_same_weights(pretrained, tmp_path):
    base, folder, generator = pretrained("llama"), tmp_path / "killed", random.Random(0)
    assert wait(start(run_until_killed, base, tmp_path / "unbroken", -1)) == 0
    kills = kills_in_a_save = 0
    while status := wait(start(run_until_killed, base, folder, generator.randint(1, 16 + 2 * kills))):
        assert status == -signal.SIGKILL
        kills, kills_in_a_save = kills + 1, kills_in_a_save + (folder / checkpoint.PARTIAL).exists()
    assert status == 0 and kills >= 8 and kills_in_a_save >= 3
    assert_same_run(folder, tmp_path / "unbroken")
    assert list(checkpoint.checkpoints(folder)) == [7]


@pytest.mark.parametrize("fault", ["loss", "gradient"])
def test_a_step_that_is_not_finite_stops_the_run_and_spoils_nothing(fault, pretrained, unbroken, tmp_path, monkeypatch):
    def spoil(model):
        if fault == "loss":
            model.model.norm.weight.data[0] = torch.nan
        else:
            model.model.norm.weight.register_hook(lambda grad: grad / 0)

    before_step(monkeypatch, 4, spoil)
    with pytest.raises(FloatingPointError, match=r"is (nan|inf) at step 4"):
        run(pretrained("llama"), tmp_path, save_total_limit=2, **LONG)
    assert list(checkpoint.checkpoints(tmp_path)) == ([2] if fault == "loss" else [2, 3])
    assert not list(tmp_path.glob("*.safetensors"))
    run(pretrained("llama"), tmp_path, resume_from_checkpoint=True, **LONG)
    assert_same_run(tmp_path, unbroken)


def test_a_full_disk_leaves_the_last_checkpoint_whole(pretrained, unbroken, tmp_path, monkeypatch):
    def write_half(writer, *_):
        (writer.path / "half.safetensors").write_bytes(b"\0" * 10)
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        before_step(patch, 3, lambda _: patch.setattr(dcp.HuggingFaceStorageWriter, "write_data", write_half))
        with pytest.raises(OSError, match=r"checkpoint-4.*No space left"):
            run(pretrained("llama"), tmp_path, save_total_limit=1, **LONG)
    assert [path.name for path in tmp_path.iterdir() if path.is_dir()] == ["checkpoint-2"]
    assert json.loads((tmp_path / "export.json").read_text()) == {"step": 4, "last_step": 4}
    for name, weight in weights(tmp_path).items():  # which did fit
        assert torch.equal(weight, stored_weights(unbroken / "checkpoint-4")[name])
    run(pretrained("llama"), tmp_path, resume_from_checkpoint=True, **LONG)
    assert_same_run(tmp_path, unbroken)


def test_a_large_checkpoint_is_split_into_files(pretrained, unbroken, tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoint, "FILE_BYTES", 2**20)
    first, second = tmp_path / "first", tmp_path / "second"
    run(pretrained("llama"), first, **LONG)
    assert len(list(first.glob("checkpoint-4/optimizer/*.safetensors"))) > 2
    run(pretrained("llama"), second, resume_from_checkpoint=first / "checkpoint-4", **LONG)
    assert_same_run(second, unbroken)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (dict(dataset=sentences(seed=1)), "the training data gives other tokens"),
        (dict(seed=1), "--seed was 42 and is now 1"),
        (dict(max_length=16), "--max-length was 32 and is now 16"),
        (dict(gradient_accumulation_steps=2), "ranks was 4, not 8"),
        (dict(lora_r=2), "--lora-r was None and is now 2"),
        (dict(max_steps=3), "now ends at step 3"),
    ],
)
def test_resuming_another_run_is_refused(change, message, pretrained, unbroken, tmp_path):
    with pytest.raises(ValueError, match=message):
        run(pretrained("llama"), tmp_path, resume_from_checkpoint=unbroken / "checkpoint-4", **LONG | change)


def test_a_changed_schedule_is_noted(pretrained, unbroken, tmp_path, capsys):
    run(pretrained("llama"), tmp_path, resume_from_checkpoint=unbroken, **LONG | dict(max_steps=9))
    assert "--max-steps was 7 and is now 9, so this run differs" in capsys.readouterr().out
    assert [line["step"] for line in metrics(tmp_path)] == [1, 3, 6, 7, 9]


def test_going_back_to_an_earlier_checkpoint_deletes_later_ones_only_if_asked(pretrained, unbroken, tmp_path):
    folder = shutil.copytree(unbroken, tmp_path / "run")
    options = LONG | dict(resume_from_checkpoint=folder / "checkpoint-2", save_steps=0)
    with pytest.raises(FileExistsError, match="goes on to checkpoint-7"):
        run(pretrained("llama"), None, **options)
    run(pretrained("llama"), None, overwrite_output_dir=True, **options)
    assert list(checkpoint.checkpoints(folder)) == [2]
    assert_same_run(folder, unbroken)
    shutil.rmtree(folder / "checkpoint-2")
    with pytest.raises(FileExistsError, match="is not empty"):
        run(pretrained("llama"), folder, resume_from_checkpoint=True)


def test_a_damaged_line_of_metrics_is_named_and_nothing_changes(pretrained, unbroken, tmp_path):
    path = shutil.copytree(unbroken, tmp_path / "run") / "metrics.jsonl"
    options = dict(resume_from_checkpoint=str(path.parent / "checkpoint-2"), overwrite_output_dir=True)
    for line in b'\0\0{"step": 2}', b'{"step": 2, "lo{"step": 3}', b'{"loss": 1}', b"\xff":
        path.write_bytes(text := b'{"step": 1}\r\n\n' + line + b"\n")
        with pytest.raises(ValueError, match=r"metrics\.jsonl, line 3 is damaged.*delete that line"):
            run(pretrained("llama"), None, **options)
        assert path.read_bytes() == text
    assert checkpoint.checkpoints(path.parent).keys() == checkpoint.checkpoints(unbroken).keys()


def test_a_damaged_or_newer_checkpoint_is_named(pretrained, unbroken, tmp_path):
    folder = shutil.copytree(unbroken / "checkpoint-2", tmp_path / "checkpoint-2")
    state = checkpoint.read_state(folder)
    for key in state.keys() - {"format_version", "task", "frozen_weights", "folder", "paths", "best", "only_model"}:
        for damaged in {name: state[name] for name in state if name != key}, state | {key: 1.5}:
            (folder / checkpoint.STATE_FILE).write_text(json.dumps(damaged))
            with pytest.raises(ValueError, match=f"trainer_state.json has no valid `{key}`. Resume from an earlier"):
                run(pretrained("llama"), None, resume_from_checkpoint=str(folder))
    (folder / checkpoint.STATE_FILE).write_text(json.dumps(state))
    (file,) = folder.glob("*.safetensors")
    os.truncate(file, 1000)
    with pytest.raises(ValueError, match=f"{file.name} is missing or cut off"):
        checkpoint.read_state(folder)
    for text, message in [('{"format_version": 3}', "has checkpoint format 3"), ('{"step', "cannot be read")]:
        (folder / checkpoint.STATE_FILE).write_text(text)
        with pytest.raises(ValueError, match=message):
            checkpoint.read_state(folder)


def test_a_template_that_prints_the_date_resumes_on_another_day(pretrained, tmp_path, monkeypatch):
    base = shutil.copytree(pretrained("llama"), tmp_path / "base")
    template = base / "chat_template.jinja"
    template.write_text("{{ strftime_now('%d %b %Y') }}" + template.read_text())
    chats = [{"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "cat"}]}]

    class LongAgo(datetime.date):
        today = classmethod(lambda cls: cls(2020, 2, 2))

    with monkeypatch.context() as patch:
        patch.setattr("liger_models.training.run.date", LongAgo)
        run(base, tmp_path / "run", dataset=chats, max_length=64, max_steps=1)
    run(base, tmp_path / "run", dataset=chats, max_length=64, max_steps=2, resume_from_checkpoint=True)
    assert json.loads((tmp_path / "run" / "checkpoint-2" / checkpoint.STATE_FILE).read_text())["date"] == "2020-02-02"
