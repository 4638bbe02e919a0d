"""An adapter is loaded on the weights that it was trained on, or not at all."""

import shutil
import warnings
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from liger_models import add_lora, from_hub, merge_lora
from liger_models.loading import check_weights
from liger_models.weights.fingerprint import fingerprint
from liger_models.weights.reading import open_files
from tests.weights.files import edit_json, edit_tensors

IDS = torch.arange(12)[None]


def save_adapter(base, folder, **options):
    model = add_lora(from_hub(base, device="cpu", **options), r=2)
    for name, parameter in model.named_parameters():
        if name.endswith("lora_B"):
            parameter.data.normal_(std=0.1)
    model.save_pretrained(folder)
    return model(IDS).logits


def logits(folder, **options):
    return from_hub(folder, device="cpu", **options)(IDS).logits


def test_a_four_bit_base_is_recorded_where_peft_does_not_mind(written, tmp_path):
    expected = save_adapter(written("qwen3", wide=True)[0], tmp_path, load_in_4bit=True)
    assert torch.equal(logits(tmp_path), expected)
    torch.testing.assert_close(merge_lora(from_hub(tmp_path, device="cpu"))(IDS).logits, expected, rtol=0, atol=1e-4)
    peft = pytest.importorskip("peft")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        peft.PeftConfig.from_pretrained(tmp_path)
    theirs = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path)(IDS).logits
    torch.testing.assert_close(logits(tmp_path, unquantized_base=True), theirs, rtol=0, atol=1e-4)
    merge_lora(from_hub(tmp_path)).save_pretrained(tmp_path)
    assert not (tmp_path / "adapter_base.json").exists()


@pytest.mark.parametrize("change", ["a matrix", "one token"])
def test_a_changed_base_is_refused(change, checkpoint, tmp_path):
    base, adapter = checkpoint("llama")[0], tmp_path / "adapter"
    expected = save_adapter(base, adapter)
    from_hub(base, dtype="float64").save_pretrained(base, max_shard_size=20_000)  # the same values in other files
    assert torch.equal(logits(adapter), expected)
    model = from_hub(base, device="cpu")
    trained = model.blocks()[0].mlp.up_proj.weight if change == "a matrix" else model.get_input_embeddings().weight[3]
    trained.data += 1e-4
    model.save_pretrained(base)
    for load in from_hub, check_weights:
        with pytest.raises(ValueError, match=r"was trained on other weights than .* --base-model"):
            load(adapter)
    with pytest.warns(UserWarning, match="was trained on other weights than"):
        on_purpose = from_hub(adapter, base_model=base, device="cpu")
    assert torch.equal(on_purpose.get_input_embeddings().weight, model.get_input_embeddings().weight)


def test_the_base_is_recorded_as_it_was_loaded(checkpoint, tmp_path):
    base = checkpoint("llama")[0]
    model = add_lora(from_hub(base), r=2)
    with edit_tensors(base) as tensors:
        tensors["model.norm.weight"] += 1
    model.save_pretrained(tmp_path / "adapter")
    with pytest.raises(ValueError, match="was trained on other weights than"):
        from_hub(tmp_path / "adapter")


def test_a_base_on_the_hub_is_pinned(hub, checkpoint, tmp_path):
    base = checkpoint("llama")[0]
    hub.push("maker/model", base)
    expected = save_adapter("maker/model", tmp_path / "adapter")
    with edit_tensors(base) as tensors:
        tensors["model.norm.weight"] += 1
    hub.push("maker/model", base)
    assert torch.equal(logits(tmp_path / "adapter"), expected)


def test_a_base_is_found_from_another_directory_and_after_a_move(written, tmp_path, monkeypatch):
    shutil.copytree(written("llama")[0], tmp_path / "project/models/base")
    monkeypatch.chdir(tmp_path / "project")
    expected = save_adapter("models/base", "models/adapter")
    with edit_json(shutil.copytree("models/adapter", Path("out/peft")) / "adapter_config.json") as config:
        config["base_model_name_or_path"] = "./models/base"  # as PEFT writes it
    monkeypatch.chdir(tmp_path)
    assert torch.equal(logits("project/models/adapter"), expected)
    Path("project").rename("moved")
    assert torch.equal(logits("moved/models/adapter"), expected)
    assert torch.equal(logits("moved/out/peft"), expected)


def test_a_fingerprint_begins_as_it_did_in_format_1(tmp_path):
    tensors = {"model.embed_tokens.weight": torch.arange(12.0).view(3, 4), "model.norm.weight": torch.arange(5.0)}
    save_file(tensors, tmp_path / "model.safetensors")
    assert fingerprint(open_files([tmp_path / "model.safetensors"])).startswith("5b08fd2f91a4dfca")
