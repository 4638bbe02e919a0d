"""A project's folder, commands run in it, and what they leave there."""

import shutil
from pathlib import Path

from safetensors.torch import load_file

from liger_models.commands.main import main
from liger_models.training.output import checkpoint
from tests.training.runs import sentences, write_rows


def fill(folder, pretrained):
    shutil.copytree(pretrained("llama"), folder / "base")
    write_rows(folder / "rows.jsonl", sentences())
    write_rows(folder / "held-out.jsonl", sentences(3, seed=1))


def command(*words):
    """The exit status, as a shell would see it."""
    try:
        return main([str(word) for word in words])
    except SystemExit as stop:
        return stop.code


def saved(folder="run"):
    return list(checkpoint.checkpoints(Path(folder)))


def listing(path):
    return {file: file.stat().st_mtime_ns for file in path.rglob("*")}


def stored_weights(folder):
    """A checkpoint's, in either format."""
    tensors = {key: value for file in folder.glob("*.safetensors") for key, value in load_file(file).items()}
    return {key.removeprefix("weight."): value for key, value in tensors.items() if not key.startswith("exp_avg")}
