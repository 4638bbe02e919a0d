import json
import re

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from liger_models import add_lora, from_config, from_hub
from liger_models.loading import load_config
from liger_models.weights.checkpoint import Checkpoint
from liger_models.weights.hub import Source
from tests.tiny import IMAGE_TOKEN, TINY
from tests.weights.adapters import modules_in, saved_by_peft, trained
from tests.weights.files import (
    assert_same_logits,
    assert_same_weights,
    edit_json,
    edit_tensors,
    in_transformers,
    rename_keys,
)


def hub_spelling(key):
    return key.replace("vision_tower.", "vision_tower.vision_model.")


def assert_rows_read_alone(folder):
    """As a rank of a sharded model reads them."""
    for stored in Checkpoint(Source(folder)).tensors.values():
        whole, start = stored.read("cpu", torch.float32), stored.shape[0] // 2
        assert torch.equal(stored.read("cpu", torch.float32, start, start + 2), whole[start : start + 2])


@pytest.mark.parametrize("name", TINY)
def test_transformers_files_are_read_and_written_back(written, tmp_path, name):
    folder, oracle = written(name)
    model = from_hub(folder)
    assert_same_weights(model, oracle)
    model.save_pretrained(tmp_path)
    theirs = load_file(folder / "model.safetensors")
    if name == "gemma3":
        theirs = {hub_spelling(key): tensor for key, tensor in theirs.items()}
    if name.startswith("olmo_hybrid"):  # vLLM reads neither transformers' names of norms nor its convolution in thirds
        theirs, conv = dict(oracle.state_dict()), "model.layers.0.linear_attn.{}conv1d.weight".format
        theirs |= zip(map(conv, ["q_", "k_", "v_"]), theirs.pop(conv("")).split([24, 24, 40]), strict=True)
    if name == "qwen3_vl_moe":  # as published, which is all that transformers 4 reads
        theirs = {key: tensor.mT if ".experts." in key else tensor for key, tensor in theirs.items()}
        assert_same_weights(from_hub(tmp_path), type(oracle).from_pretrained(tmp_path))
        assert_same_weights(from_hub(tmp_path), oracle)
    torch.testing.assert_close(load_file(tmp_path / "model.safetensors"), theirs, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["gemma3", "internvl-qwen3_moe", "hunyuan_v1_moe"])
def test_files_in_the_spelling_of_memory(checkpoint, name):
    folder, oracle = checkpoint(name)
    with edit_tensors(folder) as tensors:
        tensors.clear()
        tensors.update({key: tensor.clone() for key, tensor in oracle.state_dict().items()})
    assert_same_weights(from_hub(folder), oracle)


@pytest.mark.parametrize("prefix", ["", "model."])
def test_gemma3_as_the_hub_spells_it(checkpoint, prefix):
    folder, oracle = checkpoint("gemma3")
    rename_keys(folder, lambda key: prefix + hub_spelling(key) if key.startswith("vision") else key)
    assert_same_weights(from_hub(folder), oracle)


def test_two_spellings_of_one_tensor(checkpoint):
    folder, _ = checkpoint("gemma3")
    with edit_tensors(folder) as tensors:
        tensors[hub_spelling("vision_tower.post_layernorm.bias")] = torch.ones(24)
    with pytest.raises(ValueError, match=r"post_layernorm\.bias twice"):
        from_hub(folder)


def test_old_rope_tables_are_skipped(checkpoint):
    folder, oracle = checkpoint("llama")
    with edit_tensors(folder) as tensors:
        tensors["model.layers.0.self_attn.rotary_emb.inv_freq"] = torch.ones(10)
    assert_same_weights(from_hub(folder), oracle)


@pytest.mark.parametrize(
    ("removed", "message"),
    [
        (r"1\.mlp\.experts\.2\.up_proj", r"lacks model\.layers\.1\.mlp\.experts\.2\.up_proj\.weight"),
        (r"1\.mlp\.experts\.2\.", r"lacks model\.layers\.1\.mlp\.experts\.2\.gate_proj\.weight"),
        (r"1\.mlp\.experts\.4\.", r"layers\.1\.mlp\.experts\.\*\.down_proj\.weight is \[4, 48, 22\], not \[5,"),
    ],
)
def test_a_missing_expert(checkpoint, removed, message):
    folder, _ = checkpoint("qwen3_moe")
    with edit_tensors(folder) as tensors:
        for key in [key for key in tensors if re.search(removed, key)]:
            del tensors[key]
    with pytest.raises(ValueError, match=message):
        from_hub(folder)


def test_a_misshapen_expert(checkpoint):
    folder, _ = checkpoint("qwen3_moe")
    with edit_tensors(folder) as tensors:
        tensors["model.layers.0.mlp.experts.3.up_proj.weight"] = torch.ones(1, 48)
    with pytest.raises(ValueError, match=r"experts\.3\.up_proj\.weight is F32 \[1, 48\]"):
        from_hub(folder)


def test_internvl_without_a_tie_of_its_own_follows_its_decoder(checkpoint):
    folder, _ = checkpoint("internvl")
    with edit_json(folder / "config.json") as config:
        del config["tie_word_embeddings"]
    assert not load_config(folder).tie_word_embeddings


NATIVE = {
    "vision_tower": "vision_model",
    "encoder.layer.": "encoder.layers.",
    "cls_token": "class_embedding",
    "position_embeddings": "position_embedding",
    "patch_embeddings.projection": "patch_embedding",
    ".attention.projection_layer": ".attn.proj",
    ".attention.": ".attn.",
    "lambda_": "ls",
    "layernorm_before": "norm1",
    "layernorm_after": "norm2",
    "multi_modal_projector.layer_norm": "mlp1.0",
    "multi_modal_projector.linear_1": "mlp1.1",
    "multi_modal_projector.linear_2": "mlp1.3",
}
TOKENIZER_FILES = {
    "tokenizer_config.json": {"added_tokens_decoder": {str(IMAGE_TOKEN): {"content": "<IMG_CONTEXT>"}}},
    "added_tokens.json": {"<IMG_CONTEXT>": IMAGE_TOKEN},
    "tokenizer.json": {"added_tokens": [{"id": IMAGE_TOKEN, "content": "<IMG_CONTEXT>"}]},
}


def to_native(folder, name, **keys):
    rename_keys(folder, lambda key: re.sub("|".join(map(re.escape, NATIVE)), lambda found: NATIVE[found[0]], key))
    with edit_tensors(folder) as tensors:
        for key in [key for key in tensors if ".attn.q_proj" in key]:
            thirds = [tensors.pop(key.replace("q_proj", f"{letter}_proj")) for letter in "qkv"]
            tensors[key.replace("q_proj", "qkv")] = torch.cat(thirds)
    tower = {"norm_type": "layer_norm", **TINY[name]["vision_config"]}
    tower.update(qkv_bias=tower.pop("attention_bias", False), qk_normalization=tower.pop("use_qk_norm", False))
    config = {"model_type": "internvl_chat", "llm_config": TINY[name]["text_config"], "vision_config": tower}
    (folder / "config.json").write_text(json.dumps(config | keys))
    return folder


@pytest.mark.parametrize(
    ("name", "tokenizer_file"),
    list(zip(["internvl", "internvl-6b-qwen3", "internvl-qwen3_moe"], TOKENIZER_FILES, strict=True)),
)
def test_native_internvl(checkpoint, tmp_path, name, tokenizer_file):
    folder, oracle = checkpoint(name)
    to_native(folder, name)
    with pytest.warns(UserWarning, match="InternVL3's id is assumed"):
        assert load_config(folder).image_token_id == 151667
    (folder / tokenizer_file).write_text(json.dumps(TOKENIZER_FILES[tokenizer_file]))
    (folder / "generation_config.json").write_text('{"transformers_version": "4.37.2"}')

    model = from_hub(folder)
    assert from_config(folder / "config.json", device="meta").config == model.config
    assert_same_weights(model, oracle)
    assert_rows_read_alone(folder)
    model.save_pretrained(tmp_path / "saved")
    assert_same_logits(model, in_transformers(tmp_path / "saved"))


@pytest.fixture
def native(checkpoint):
    return to_native(checkpoint("internvl")[0], "internvl", image_token_id=IMAGE_TOKEN)


def with_the_makers_names(folder):
    """A stand-in for the maker's own model, for PEFT: modules that hold the checkpoint's tensors under its keys."""
    root, tensors = nn.Module(), load_file(folder / "model.safetensors")
    for key, tensor in tensors.items():
        *path, leaf = key.split(".")
        module = root
        for name in path:
            if not hasattr(module, name):
                is_linear = name == path[-1] and tensors.get(".".join([*path, "weight"]), tensor).ndim == 2
                shape = tensors[".".join([*path, "weight"])].shape if is_linear else ()
                module.add_module(name, nn.Linear(*reversed(shape), bias=False) if is_linear else nn.Module())
            module = getattr(module, name)
        setattr(module, leaf, nn.Parameter(tensor))
    root.prepare_inputs_for_generation = None
    return root


def assert_peft_merges_alike(model, peft_model, base):
    save_file(peft_model.merge_and_unload().state_dict(), base / "model.safetensors")
    assert_same_logits(from_hub(base), model)


@pytest.mark.filterwarnings("error:Found missing adapter keys")
@pytest.mark.parametrize(
    "targets", [None, ["q_proj", "v_proj"], ["linear_1"], ["k_proj", "projection_layer", "fc1", "linear_2", "lm_head"]]
)
def test_an_adapter_on_native_internvl_has_the_makers_names(native, tmp_path, targets):
    model, adapter = trained(add_lora(from_hub(native), r=2, target_modules=targets)), tmp_path / "adapter"
    model.save_pretrained(adapter)
    assert {f"{module}.weight" for module in modules_in(adapter)} <= load_file(native / "model.safetensors").keys()
    reloaded = from_hub(adapter)
    assert_same_weights(reloaded, model)
    assert_same_logits(reloaded, model)
    assert_peft_merges_alike(model, peft.PeftModel.from_pretrained(with_the_makers_names(native), adapter), native)


@pytest.mark.filterwarnings("error:Found missing adapter keys")
def test_dora_and_a_whole_projector_have_the_makers_names(native, tmp_path):
    options = dict(target_modules="all-linear", use_dora=True, use_rslora=True)
    model = trained(add_lora(from_hub(native), r=2, modules_to_save=["multi_modal_projector"], **options))
    model.model.multi_modal_projector.layer_norm.weight.data += 0.3
    model.save_pretrained(adapter := tmp_path / "adapter")
    assert_same_logits(from_hub(adapter), model)
    assert_peft_merges_alike(model, peft.PeftModel.from_pretrained(with_the_makers_names(native), adapter), native)


def test_pefts_adapter_on_the_makers_fused_projection(native, tmp_path):
    config = peft.LoraConfig(r=3, target_modules=["qkv", "o_proj"], alpha_pattern={"layers.0.attn.qkv": 20})
    theirs = trained(peft.get_peft_model(with_the_makers_names(native), config))
    theirs.peft_config["default"].base_model_name_or_path = str(native)
    theirs.save_pretrained(tmp_path / "theirs", save_embedding_layers=False)
    model = from_hub(tmp_path / "theirs")
    model.save_pretrained(tmp_path / "ours")
    assert_same_logits(from_hub(tmp_path / "ours"), model)
    assert_peft_merges_alike(model, theirs, native)


def test_adapters_on_native_internvl_in_transformers_names_still_load(native, written, tmp_path):
    theirs = saved_by_peft(written("internvl")[0], tmp_path / "old", target_modules=["q_proj", "linear_1"])
    with edit_json(tmp_path / "old" / "adapter_config.json") as options:
        options["base_model_name_or_path"] = str(native)
    assert_same_logits(from_hub(tmp_path / "old"), theirs)


def test_token_rows_on_native_internvl(native, tmp_path):
    model = trained(add_lora(from_hub(native), trainable_token_indices=[7]))
    model.save_pretrained(tmp_path / "adapter")
    assert all(".language_model." in key for key in load_file(tmp_path / "adapter" / "adapter_model.safetensors"))
    assert_same_weights(from_hub(tmp_path / "adapter"), model)


def test_gpt_oss_in_mxfp4(mxfp4_checkpoint, tmp_path):
    folder, stored = mxfp4_checkpoint
    expected = {key: tensor for key, tensor in stored.items() if not key.endswith(("_blocks", "_scales"))}
    for name in (key.removesuffix("_blocks") for key in stored if key.endswith("_blocks")):
        expected[name] = convert_moe_packed_tensors(stored[f"{name}_blocks"], stored[f"{name}_scales"])
    model = from_hub(folder, dtype="auto")
    assert_same_weights(model, expected)
    model.save_pretrained(tmp_path / "saved")
    assert_same_weights(in_transformers(tmp_path / "saved"), expected)


def test_the_mxfp4_fixture_has_the_published_names(mxfp4_checkpoint, published):
    names = (published / "openai--gpt-oss-20b/tensor_names.txt").read_text().split()
    assert {re.sub(r"\d+", "N", key) for key in mxfp4_checkpoint[1]} == set(names)


@pytest.mark.parametrize("name", ["qwen3", "qwen3_moe"])
def test_qwen3_in_fp8(checkpoint, name):
    folder, _ = checkpoint(name)
    with edit_json(folder / "config.json") as config:
        config["quantization_config"] = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [2, 2]}
    with edit_tensors(folder) as tensors:
        for key in [key for key in tensors if key.endswith("_proj.weight")]:
            rows, columns = tensors[key].shape
            tensors[key] = (100 * tensors[key]).to(torch.float8_e4m3fn)
            tensors[f"{key}_scale_inv"] = torch.rand(rows // 2, columns // 2) / 50
    dequantize = transformers.FineGrainedFP8Config(dequantize=True)
    oracle = transformers.AutoModelForCausalLM.from_pretrained(folder, quantization_config=dequantize)
    assert_same_weights(from_hub(folder), oracle)
    assert_rows_read_alone(folder)


@pytest.mark.filterwarnings("ignore:No tokenizer file")
def test_every_published_config_builds_with_its_parameter_count(published):
    for name, count in json.loads((published / "parameters.json").read_text()).items():
        model = from_hub(published / name.replace("/", "--"), device="meta")
        assert sum(parameter.numel() for parameter in model.parameters()) == count, name


def test_a_generation_config_without_stop_ids_gets_the_tokenizers_and_the_configs(tmp_path):
    files = {
        "config": TINY["qwen2"] | {"eos_token_id": 5},
        "generation_config": {"top_k": 3},
        "tokenizer_config": {"eos_token": "<|im_end|>", "added_tokens_decoder": {"7": {"content": "<|im_end|>"}}},
    }
    for name, content in files.items():
        (tmp_path / f"{name}.json").write_text(json.dumps(content))
    assert from_config(tmp_path).generation_config == {"top_k": 3, "eos_token_id": [7, 5]}
