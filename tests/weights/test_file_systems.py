"""What safetensors and torch.distributed.checkpoint leave to their caller."""

import os
import shutil
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch

from liger_models import from_config
from liger_models.images.processor import Processor
from liger_models.tokenizer import train_tokenizer
from liger_models.training.optimizer import AdamW
from liger_models.training.output import checkpoint
from liger_models.training.parallel import Ranks
from liger_models.weights import reading, writing
from tests.tiny import TINY

CPU = torch.device("cpu")


def save(run, step):
    model, processor = from_config(TINY["llama"], device=CPU), Processor(train_tokenizer([], 300), None)
    return checkpoint.save(run, {"step": step}, AdamW(model.named_parameters()), Ranks(CPU), model, processor)


def test_a_file_that_is_too_large_to_map(tmp_path, monkeypatch):
    path, values = tmp_path / "model.safetensors", torch.randn(6, 4).bfloat16()
    writing.write_tensors(path, {"weight": values})
    refuse = Mock(side_effect=RuntimeError("unable to mmap"))
    monkeypatch.setattr(torch.UntypedStorage, "from_file", refuse)
    assert torch.equal(reading.open_files([path])["weight"].read(CPU, torch.bfloat16, 2, 5), values[2:5])
    assert refuse.called


def test_a_mount_that_has_one_mode_and_refuses_chmod(tmp_path, monkeypatch):
    path = tmp_path / "model.safetensors"
    path.touch(0o600)
    monkeypatch.setattr(Path, "chmod", Mock(side_effect=PermissionError))
    writing.write_tensors(path, {"weight": torch.ones(2)})
    assert reading.open_files([path]).keys() == {"weight"}


@pytest.mark.skipif(os.name != "posix", reason="files are synced only there")
def test_a_training_checkpoint_is_synced_to_its_last_byte(tmp_path, monkeypatch):
    synced = {}
    monkeypatch.setattr(os, "fsync", lambda file: synced.update({os.fstat(file).st_ino: os.fstat(file).st_size}))
    files = [path.stat() for path in save(tmp_path, 1).rglob("*") if path.is_file()]
    assert len(files) == 8 and all(synced[file.st_ino] == file.st_size for file in files)


def test_a_damaged_shard_of_the_right_size_is_named(tmp_path):
    shard = next(save(tmp_path, 1).glob("*.safetensors"))
    shard.write_bytes(bytes(shard.stat().st_size))
    with pytest.raises(ValueError, match=rf"{shard.name} is cut off or damaged.*earlier checkpoint"):
        checkpoint.read_state(shard.parent)


def test_other_files_cannot_change_a_training_checkpoint(tmp_path):
    folder, stray = save(tmp_path, 1), tmp_path / "checkpoint-1" / "optimizer" / "stray.safetensors"
    writing.write_tensors(stray, {"unrelated": torch.ones(2)})
    assert checkpoint.read_state(folder)["step"] == 1
    later = next(save(tmp_path, 2).glob("optimizer/*.safetensors"))
    for write in lambda: shutil.copy(later, stray), lambda: stray.write_text("no header"):
        write()
        with pytest.raises(ValueError, match=r"stray\.safetensors is not part of the checkpoint"):
            checkpoint.read_state(folder)
