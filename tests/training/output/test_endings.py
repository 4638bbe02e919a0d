"""However a run ends, its last finite step is saved, its status is not 0, and the printed command continues it."""

import errno
import json
import os
import shlex
import shutil
import signal
import sys
import types
from pathlib import Path

import pytest
import torch

import liger_models
from liger_models.data import Loader
from liger_models.training import loop
from liger_models.training.output import checkpoint, export
from tests.training.output.projects import command, fill, saved, stored_weights
from tests.training.runs import assert_same_run, before_step, metrics, run, sentences, weights
from tests.training.task_runs import run_task, task_options

LINE = "train --model base --dataset rows.jsonl --eval-dataset held-*.jsonl --eval-steps 3 --max-steps 6 --device cpu"
LINE += " --max-length 32 --learning-rate 1e-3 --logging-steps 3 --save-strategy no"


def train(*flags):
    return command(*LINE.split(), "--output-dir", "run", *flags)


def follow(message):
    """Runs the printed command in another directory."""
    (line,) = (line for line in message.splitlines() if line.startswith("  liger-models train"))
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(Path.cwd().parent)
        assert command(*shlex.split(line)[1:]) == 0


def raising(error):
    def fail(*_, **__):
        raise error

    return fail


@pytest.fixture(autouse=True)
def project(pretrained, tmp_path, monkeypatch):
    fill(tmp_path, pretrained)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTORCH_ALLOC_CONF", "")  # so that `main` leaves nothing behind


@pytest.fixture(scope="module")
def unbroken(pretrained, tmp_path_factory):
    fill(folder := tmp_path_factory.mktemp("unbroken"), pretrained)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setenv("PYTORCH_ALLOC_CONF", "")
        patch.setitem(sys.modules, "matplotlib", None)
        assert train("--save-strategy", "steps", "--save-steps", "1") == 0
    return folder / "run"


def signal_in_step(number):
    return lambda patch: before_step(patch, 3, lambda _: signal.raise_signal(number))


def bad_data(patch):
    real, built = Loader._build, []

    def build(self, *args):
        built.append(None)
        return raising(OSError("image file is truncated"))() if len(built) == 3 else real(self, *args)

    patch.setattr(Loader, "_build", build)


def closed_pipe(patch):
    reader, writer = os.pipe()
    patch.setattr(sys, "stdout", os.fdopen(writer, "w"))
    before_step(patch, 2, lambda _: os.close(reader))


def signal_in_export(patch):
    real = export.save_pretrained
    patch.setattr(export, "save_pretrained", lambda *a, **k: (signal.raise_signal(signal.SIGTERM), real(*a, **k)))


def bad_gradient_once(patch):
    """The host learns of it only at step 6."""

    def spoil(model):
        hook = model.model.norm.weight.register_hook(lambda grad: (hook.remove(), grad / 0)[1])

    before_step(patch, 5, spoil)


def leave(_):
    sys.exit(0)


ENDINGS = {
    "data": (bad_data, 1, 2, "image file is truncated"),
    "evaluation": (lambda patch: patch.setattr(loop, "evaluate", raising(OSError("bad row"))), 1, 3, "bad row"),
    "memory": (
        lambda patch: before_step(patch, 3, raising(torch.OutOfMemoryError("CUDA out of memory"))),
        *(1, 2, "The GPU ran out of memory"),
    ),
    "exit": (lambda patch: before_step(patch, 3, leave), 1, 2, "error: leave ("),
    "hangup": (signal_in_step(signal.SIGHUP), 129, 3, ""),
    "pipe": (closed_pipe, 141, 3, ""),
    "export": (signal_in_export, 143, 6, ""),
    "gradient": (bad_gradient_once, 1, 4, "at step 5"),
}


@pytest.mark.parametrize("name", ENDINGS)
def test_the_last_step_is_saved_and_the_printed_command_continues(name, unbroken, capsys):
    arrange, status, step, cause = ENDINGS[name]
    with pytest.MonkeyPatch.context() as patch:
        arrange(patch)
        assert train() == status
    message = capsys.readouterr().err
    assert saved() == [step] and cause in message
    expected = stored_weights(unbroken / f"checkpoint-{step}")
    torch.testing.assert_close(stored_weights(Path(f"run/checkpoint-{step}")), expected, rtol=0, atol=0)
    follow(message)
    assert_same_run("run", unbroken)
    assert json.loads(Path("run/export.json").read_text()) == {"step": 6, "last_step": 6}


def test_nohup_is_respected(monkeypatch):
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        signal_in_step(signal.SIGHUP)(monkeypatch)
        assert train() == 0
    finally:
        signal.signal(signal.SIGHUP, before)


def test_a_signal_after_the_export_lets_the_run_finish(monkeypatch, capsys):
    real = export.verify
    monkeypatch.setattr(export, "verify", lambda *args: (signal.raise_signal(signal.SIGTERM), real(*args)))
    assert train("--lora-r", 2, "--merge-lora") == 143
    assert "It is complete" in capsys.readouterr().err and weights("run/merged")


def test_the_command_repeats_what_differs_from_the_checkpoint(unbroken, capsys):
    with pytest.MonkeyPatch.context() as patch:
        before_step(patch, 1, leave)
        start = unbroken / "checkpoint-6"
        assert command("train", "--resume-from-checkpoint", start, "--output-dir", "run", "--max-steps", 7) == 1
        assert saved() == [6]
        before_step(patch, 1, leave)
        capsys.readouterr()
        assert command("train", "--resume-from-checkpoint", "run", "--max-steps", 8, "--no-cuda-graphs") == 1
    follow(capsys.readouterr().err)
    assert metrics("run")[-1]["step"] == 8


def test_diverged_weights_are_not_what_the_command_resumes(unbroken, capsys):
    with pytest.MonkeyPatch.context() as patch:
        before_step(patch, 5, lambda model: model.model.norm.weight.data.fill_(torch.inf))
        assert train("--save-strategy", "steps", "--save-steps", 2) == 1
    message = capsys.readouterr().err
    assert "To go on from step 3" in message  # the best; step 4's update may be at fault
    follow(message)
    assert_same_run("run", unbroken)


@pytest.mark.parametrize("fault", ["error", "gradient"])
def test_a_half_applied_step_is_no_checkpoint(fault, monkeypatch, capsys):
    def spoil(model):  # the embedding's gradient comes last
        hook = raising(OSError("in backward")) if fault == "error" else lambda grad: grad / 0
        model.model.embed_tokens.weight.register_hook(hook)

    before_step(monkeypatch, 3, spoil)
    assert train("--low-memory") == 1
    message = capsys.readouterr().err
    assert saved() == [] and "Step 3 had updated only some" in message
    assert all(tensor.isfinite().all() for tensor in weights("run/half-applied-step").values())
    follow(message)
    assert metrics("run-continued")[-1]["step"] == 4


def test_low_memory_saves_a_step_that_fails_before_its_updates(monkeypatch):
    before_step(monkeypatch, 3, lambda model: setattr(model, "forward", raising(OSError("in forward"))))
    assert train("--low-memory") == 1 and saved() == [2]


def test_grpo_saves_the_completions_of_the_saved_step(pretrained, capsys):
    """Step 1 draws completions for step 2 too, which then has used them up when it fails."""
    run_task("grpo", pretrained("llama"), None, "whole")
    for number in (2, 3):
        with pytest.MonkeyPatch.context() as patch, pytest.raises(OSError, match="in a step"):
            before_step(patch, number, raising(OSError("in a step")))
            run_task("grpo", pretrained("llama"), None, f"run-{number}")
        assert bool(checkpoint.read_state(Path(f"run-{number}/checkpoint-{number - 1}"))["task"]) == (number == 2)

    call = next(line for line in capsys.readouterr().err.splitlines() if "liger_models.train(" in line)
    options = eval(call.replace("liger_models.train", "dict"))
    assert [name for name, value in options.items() if value is ...] == ["dataset", "eval_dataset", "reward"]
    with pytest.raises(ValueError, match="dataset was given in Python"):
        liger_models.train(resume_from_checkpoint="run-2")
    again = {name: task_options("grpo", None)[name] for name in ("dataset", "eval_dataset", "reward")}
    liger_models.train(**options | again)
    assert_same_run("run-2", "whole")


def test_logs_and_trackers_that_fail_do_not_cost_the_run(unbroken, monkeypatch, capsys):
    tracker = types.SimpleNamespace(log=raising(RuntimeError("offline")), finish=raising(RuntimeError("offline")))
    monkeypatch.setitem(sys.modules, "wandb", types.SimpleNamespace(init=lambda **_: tracker))
    real, failed = Path.open, []

    def cut_off_once(path, mode="r", *args, **options):
        if mode == "a" and not failed:
            failed.append(path.write_text('{"step": 1, "lo'))
            raise OSError(errno.ENOSPC, "No space left on device")
        return real(path, mode, *args, **options)

    monkeypatch.setattr(Path, "open", cut_off_once)
    monkeypatch.setattr("importlib.util.find_spec", lambda name: name == "matplotlib")  # whose import fails here
    assert train("--report-to", "wandb") == 0
    assert_same_run("run", unbroken)
    warnings = capsys.readouterr().err
    assert [warnings.count(name) for name in ("metrics.jsonl", "W&B", "loss.png")] == [1, 1, 1]


def folder_size(folder):
    return sum(file.stat().st_size for file in Path(folder).rglob("*") if file.is_file())


@pytest.mark.parametrize(
    ("options", "way_out"),
    [
        (dict(save_steps=1), "--save-total-limit 2"),
        (dict(save_steps=1, save_total_limit=1), "--save-strategy no"),
        (dict(eval_dataset=sentences(3)), "--save-strategy no"),
        (dict(lora_r=2, merge_lora=True, save_strategy="no"), r"merged model of \d.*on another disk\.$"),
    ],
)
def test_a_run_that_would_fill_the_disk_is_refused(options, way_out, monkeypatch):
    sizes, real = [], loop.Trainer._prune
    monkeypatch.setattr(loop.Trainer, "_prune", lambda self: (sizes.append(folder_size("run")), real(self)))
    real_delete = checkpoint.delete
    monkeypatch.setattr(checkpoint, "delete", lambda path: (sizes.append(folder_size("run")), real_delete(path)))
    run("base", "run", **options)
    peak = max(*sizes, folder_size("run"))

    def leave_free(count):
        monkeypatch.setattr(shutil, "disk_usage", lambda _: types.SimpleNamespace(free=count))

    leave_free(0.95 * peak)
    with pytest.raises(OSError, match=rf"The run needs [\d.]+ MB in .*{way_out}"):
        run("base", "refused", **options)
    assert not Path("refused").exists()
    leave_free(1.2 * peak - folder_size("run"))  # with what overwriting frees
    assert run("base", "run", overwrite_output_dir=True, **options).metrics[-1]["step"] == 4
