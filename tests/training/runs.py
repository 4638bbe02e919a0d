"""Small data, short runs and quick child processes for the trainer's tests."""

import json
import multiprocessing
import random
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file

from liger_models.training.output import export
from liger_models.training.run import train
from liger_models.training.step import TrainStep

WORDS = "the a red green small cat dog bird sees follows likes near under house tree river".split()  # noqa: SIM905
SHORT = dict(max_length=32, per_device_train_batch_size=4, learning_rate=1e-3, logging_steps=1, device="cpu")


def sentences(count=40, seed=0):
    generator = random.Random(seed)
    return [{"text": " ".join(generator.choices(WORDS, k=generator.randint(2, 14))) + "."} for _ in range(count)]


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def run(model, folder, **options):
    return train(model, **SHORT | dict(dataset=sentences(), max_steps=4, output_dir=folder) | options)


def weights(folder):
    (file,) = Path(folder).glob("*model.safetensors")
    return load_file(file)


def metrics(folder):
    """The lines of metrics.jsonl, without what depends on the machine."""
    lines = map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines())
    return [{k: v for k, v in line.items() if k not in ("tokens_per_second", "peak_memory")} for line in lines]


def before_step(monkeypatch, number, action):
    """Calls `action(model)` once, as step `number` of the next run begins."""
    real, calls = TrainStep.__call__, []

    def train_step(step, *args):
        if step.model.device.type != "meta":  # on a GPU, a rehearsal comes first, to compile the kernels
            calls.append(None)
            if len(calls) == number:
                action(step.model)
        return real(step, *args)

    monkeypatch.setattr(TrainStep, "__call__", train_step)


def assert_same_run(folder, expected):
    assert metrics(folder) == metrics(expected)
    torch.testing.assert_close(weights(folder), weights(expected), rtol=0, atol=0)


def forking():
    """Its processes are forked from one that has imported torch, so they start quickly."""
    context = multiprocessing.get_context("forkserver")
    slow = ["liger_models.training.run", "torch._dynamo", "torch.distributed.fsdp", "torch.distributed.checkpoint"]
    context.set_forkserver_preload([*slow, "pytest"])
    return context


def start(function, *args):
    """Runs `function` in a new process."""
    process = forking().Process(target=_alone, args=(function, *args), daemon=True)
    process.start()
    return process


def quickly():
    torch.set_num_threads(1)
    export.SAMPLE_TOKENS = 1
    sys.modules["matplotlib"] = None  # a picture takes longer than these runs


def _alone(function, *args):
    quickly()
    function(*args)


def wait(process):
    """The exit status; None if it hangs."""
    process.join(300)
    status = process.exitcode
    process.kill()
    return status
