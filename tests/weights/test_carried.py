"""Weights that no layer uses reach every whole model that is written, bit for bit."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from liger_models import add_lora, from_hub, merge_lora
from liger_models.export import Export
from tests.tiny import write_checkpoint
from tests.training.runs import run
from tests.weights.adapters import trained

UNUSED = {
    "mtp.fc.weight": torch.arange(12.0).view(3, 4).div(7).bfloat16(),
    "mtp.layers.0.mlp.experts.0.up_proj.weight": torch.arange(6.0).view(2, 3) / 7,  # not stacked with the model's
    "mtp.bound": torch.tensor(-torch.inf),
    "mtp.counts": torch.tensor([2**60 + 1]),
}


@pytest.fixture
def base(tmp_path):
    write_checkpoint("qwen3_5_text", folder := tmp_path / "base")
    save_file(load_file(folder / "model.safetensors") | UNUSED, folder / "model.safetensors", {"format": "pt"})
    return folder


def assert_carried(folder):
    found = {key: x for file in folder.glob("*.safetensors") for key, x in load_file(file).items() if "mtp" in key}
    torch.testing.assert_close(found, UNUSED, rtol=0, atol=0)


def test_a_save_needs_only_the_model(base, tmp_path):
    model = from_hub(base, dtype="float16", device="cpu")
    (base / "model.safetensors").unlink()
    model.save_pretrained(tmp_path / "saved", max_shard_size="50KB")
    assert_carried(tmp_path / "saved")
    assert not any("mtp" in name for name in model.state_dict())


@pytest.mark.parametrize("format", ["safetensors", "fp8"])
def test_an_adapter_leaves_them_out_and_its_merges_have_them(base, tmp_path, format):
    trained(add_lora(from_hub(base, device="cpu"), 2)).save_pretrained(adapter := tmp_path / "adapter")
    assert not any("mtp" in key for key in load_file(adapter / "adapter_model.safetensors"))
    merge_lora(from_hub(adapter, device="cpu")).save_pretrained(tmp_path / "merged")
    Export(adapter, format).write(tmp_path / "export")
    assert_carried(tmp_path / "merged")
    assert_carried(tmp_path / "export")
    if format == "fp8":
        config = json.loads((tmp_path / "export/config.json").read_text())["quantization_config"]
        assert {"mtp.fc", "model.layers.0.linear_attn.in_proj_a"} <= set(config["modules_to_not_convert"])


def test_other_strange_tensors_are_still_refused(base):
    save_file(load_file(base / "model.safetensors") | {"model.mtp.weight": torch.ones(2)}, base / "model.safetensors")
    with pytest.raises(ValueError, match=r"unexpected: model\.mtp\.weight\n"):
        from_hub(base, device="cpu")


@pytest.mark.slow
def test_a_run_carries_them_through_a_checkpoint_after_its_base_is_gone(tmp_path):
    run("qwen3_5", base := tmp_path / "base", max_steps=1, save_steps=0)
    save_file(load_file(base / "model.safetensors") | UNUSED, base / "model.safetensors", {"format": "pt"})
    run(base, tmp_path / "run", max_steps=2, save_steps=1)
    assert_carried(tmp_path / "run")
    (base / "model.safetensors").unlink()
    run(tmp_path / "run/checkpoint-1", tmp_path / "further", max_steps=1, save_steps=0)
    assert_carried(tmp_path / "further")
