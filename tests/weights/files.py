"""Changes to checkpoint folders, and comparisons of what was loaded from them."""

import json
from contextlib import contextmanager

import torch
from safetensors.torch import load_file, save_file

from tests.tiny import IMAGE_TOKEN, auto_class, images, oracle_inputs


@contextmanager
def edit_json(path):
    content = json.loads(path.read_text())
    yield content
    path.write_text(json.dumps(content))


@contextmanager
def edit_tensors(folder, name="model.safetensors"):
    tensors = {key: tensor.clone() for key, tensor in load_file(folder / name).items()}
    yield tensors
    save_file(tensors, folder / name, metadata={"format": "pt"})


def rename_keys(folder, rename, name="model.safetensors"):
    with edit_tensors(folder, name) as tensors:
        renamed = {rename(key): tensor for key, tensor in tensors.items()}
        assert renamed.keys() != tensors.keys()
        tensors.clear()
        tensors.update(renamed)


def in_transformers(folder):
    auto = auto_class(json.loads((folder / "config.json").read_text()))
    return auto.from_pretrained(folder, attn_implementation="eager", experts_implementation="eager")


def assert_same_weights(model, expected):
    """Bit for bit, against another model or a state dict."""
    expected = expected if isinstance(expected, dict) else expected.state_dict()
    torch.testing.assert_close(dict(model.state_dict()), dict(expected), rtol=0, atol=0, check_device=False)


@torch.no_grad()
def logits(model):
    """On a fixed row, with one image if the model takes them."""
    ids = torch.randint(3, IMAGE_TOKEN, (1, 11), generator=torch.Generator().manual_seed(0))
    inputs = {"input_ids": ids} | images(model.config.to_dict(), [0])
    if "pixel_values" in inputs:
        ids[0, 2:6] = IMAGE_TOKEN
        inputs |= oracle_inputs(model, ids)
    return model(**{name: tensor.to(model.device) for name, tensor in inputs.items()}).logits.cpu()


def assert_same_logits(model, oracle):
    ours, theirs = logits(model), logits(oracle)
    assert (ours - theirs).norm() <= 1e-4 * theirs.norm()
