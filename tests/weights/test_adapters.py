import json
import shutil

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

from liger_models import add_lora, from_config, from_hub, merge_lora
from liger_models.loading import load_config, load_weights
from liger_models.lora.files import factors
from tests.tiny import IDS, TINY
from tests.weights.adapters import CONFIG, WEIGHTS, in_peft, modules_in, saved_by_peft, trained
from tests.weights.files import (
    assert_same_logits,
    assert_same_weights,
    edit_json,
    edit_tensors,
    logits,
    rename_keys,
)

STACKS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
QUERY = "base_model.model.model.layers.0.self_attn.q_proj"


@pytest.fixture
def adapter(written, tmp_path):
    trained(add_lora(from_hub(written("llama")[0]), r=2)).save_pretrained(tmp_path / "adapter")
    return tmp_path / "adapter"


@pytest.mark.filterwarnings("error:Found missing adapter keys")
@pytest.mark.parametrize(
    ("name", "targets"),
    [
        ("llama", None),
        ("qwen3", ["q_proj", "layers.1.mlp.up_proj", "lm_head"]),
        ("qwen3_moe", None),
        ("qwen3_moe", ["gate_up_proj"]),
        ("qwen3_moe-mixed", None),
        ("qwen3_moe-mixed", ["mlp.down_proj", "gate"]),
        ("hunyuan_v1_moe", None),
        ("gpt_oss", None),
        ("gpt_oss", ["down_proj", "router"]),
        ("gemma3", None),
        ("gemma3", ["lm_head", "language_model.layers.1.mlp.up_proj"]),
        ("internvl", ["q_proj", "fc1", "linear_1"]),
        ("internvl-qwen3_moe", None),
        ("gemma4-small", None),
        ("qwen3_5", None),
    ],
)
def test_peft_loads_ours(written, tmp_path, name, targets):
    base, oracle = written(name)
    model = trained(add_lora(from_hub(base), r=3, lora_alpha=5, target_modules=targets))
    model.save_pretrained(tmp_path)
    assert {path.name for path in tmp_path.iterdir()} == {
        WEIGHTS,
        CONFIG,
        "adapter_base.json",
        "generation_config.json",
    }
    assert not torch.allclose(logits(model), logits(oracle), atol=0.01)
    assert_same_logits(model, in_peft(base, tmp_path))
    assert_same_weights(from_hub(tmp_path), model)


@pytest.mark.filterwarnings("ignore:.*(tie_word_embeddings|save_embedding_layers)", "error:Found missing adapter keys")
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("llama", {"target_modules": "all-linear", "lora_dropout": 0.1}),
        ("llama", {"target_modules": r".*\.1\..*_proj", "use_rslora": True, "rank_pattern": {"q_proj": 7}}),
        ("llama", {"target_modules": ["v_proj", "lm_head"], "alpha_pattern": {"0.self_attn.v_proj": 11}}),
        ("qwen3", {"target_modules": ["lm_head"]}),
        ("qwen3", {"target_modules": ["q_proj"], "ensure_weight_tying": True, "bias": "all", "use_qalora": True}),
        ("llama", {"target_modules": ["q_proj", "lm_head"], "ensure_weight_tying": True}),
        ("qwen3_moe", {"target_modules": "all-linear"}),  # which adapts the router, and doubles gate_up_proj's rank
        ("qwen3_moe", {"target_modules": ["q_proj"], "target_parameters": STACKS[1:]}),
        ("gpt_oss", {"target_modules": ["o_proj"], "target_parameters": STACKS}),
        ("gpt_oss", {"target_modules": [], "target_parameters": [f"1.{STACKS[0]}"]}),
        ("gemma3", {"target_modules": "all-linear"}),
        ("internvl", {"target_modules": "all-linear"}),
    ],
)
def test_we_load_pefts_and_write_it_back(written, tmp_path, name, options):
    base, _ = written(name)
    theirs = saved_by_peft(base, tmp_path / "theirs", **options)
    model = from_hub(tmp_path / "theirs")
    assert_same_logits(model, theirs)
    assert {name for name, value in model.named_parameters() if value.requires_grad} == factors(model).keys()
    model.save_pretrained(tmp_path / "ours")
    assert_same_logits(model, in_peft(base, tmp_path / "ours"))
    assert_same_logits(from_hub(tmp_path / "ours"), theirs)


@pytest.mark.filterwarnings("error:Found missing adapter keys")
@pytest.mark.parametrize("targets", [None, ["shared_mlp.down_proj", "q_proj", "v_proj"]])
def test_peft_does_not_widen_a_long_list_of_targets(tmp_path, targets):
    """From 20 targets on, PEFT shortens their paths, and `down_proj` alone would also name the experts."""
    from_config(TINY["hunyuan_v1_moe"] | {"num_hidden_layers": 7, "moe_topk": 2}).save_pretrained(tmp_path / "base")
    model = trained(add_lora(from_hub(tmp_path / "base"), r=2, target_modules=targets))
    model.save_pretrained(tmp_path / "adapter")
    assert_same_logits(model, in_peft(tmp_path / "base", tmp_path / "adapter"))


def test_square_experts_are_not_transposed(written, tmp_path):
    theirs = saved_by_peft(written("gpt_oss", wide=True)[0], tmp_path, target_modules=[], target_parameters=STACKS)
    assert_same_logits(from_hub(tmp_path), theirs)


@pytest.mark.parametrize("name", ["gemma3", "internvl"])
def test_the_decoder_of_a_vision_model_has_the_names_of_its_bases_files(written, tmp_path, name):
    base, _ = written(name)
    add_lora(from_hub(base)).save_pretrained(tmp_path)
    assert {f"{module}.weight" for module in modules_in(tmp_path)} <= load_file(base / "model.safetensors").keys()
    assert modules_in(tmp_path) <= set(json.loads((tmp_path / CONFIG).read_text())["target_modules"])


@pytest.mark.filterwarnings("error:Found missing adapter keys")
def test_peft_finds_a_long_list_of_targets_in_both_spellings(tmp_path):
    config = TINY["gemma3"] | {"text_config": TINY["gemma3"]["text_config"] | {"num_hidden_layers": 4}}
    from_config(config).save_pretrained(tmp_path / "base")
    model = trained(add_lora(from_hub(tmp_path / "base"), r=2))
    model.save_pretrained(tmp_path / "adapter")
    assert_same_logits(model, in_peft(tmp_path / "base", tmp_path / "adapter"))


@pytest.mark.filterwarnings("ignore:.*(tie_word_embeddings|save_embedding_layers|fan_in_fan_out)")
def test_options_are_refused_only_where_they_took_effect(written, adapter, tmp_path):
    expected = from_hub(adapter)
    with edit_json(adapter / CONFIG) as options:
        options.update(fan_in_fan_out=True, loftq_config={"loftq_bits": 4}, lorap_emb_lr=1e-6)
    assert_same_logits(from_hub(adapter), in_peft(written("llama")[0], adapter))
    assert_same_weights(from_hub(adapter), expected)

    saved_by_peft(written("qwen2")[0], tmp_path / "biased", target_modules=["q_proj"], bias="all")
    with pytest.raises(ValueError, match="sets bias to 'all'"):
        from_hub(tmp_path / "biased")
    tied = saved_by_peft(written("qwen3")[0], tmp_path / "tied", target_modules=["lm_head"], ensure_weight_tying=True)
    assert_same_logits(from_hub(tmp_path / "tied"), tied)


def test_module_paths_of_older_transformers(written, tmp_path):
    theirs = saved_by_peft(written("gemma3")[0], tmp_path, target_modules=["q_proj"])

    def older(key):
        key = key.replace("model.language_model.", "language_model.model.")
        return key.replace("model.vision_tower.", "vision_tower.vision_model.")

    rename_keys(tmp_path, older, WEIGHTS)
    assert_same_logits(from_hub(tmp_path), theirs)


def test_an_adapter_on_the_hub_finds_the_commit_that_it_was_trained_on(hub, written, tmp_path):
    hub.push("maker/base", written("llama")[0])
    model = trained(add_lora(from_hub("maker/base")))
    model.generation_config["eos_token_id"] = [2, 9]
    model.save_pretrained(tmp_path / "adapter")
    hub.push("tuner/adapter", tmp_path / "adapter")
    hub.push("maker/base", written("qwen3")[0])

    assert load_config("tuner/adapter").model_type == "llama"
    loaded = from_hub("tuner/adapter")
    assert_same_weights(loaded, model)
    assert (loaded.name_or_path, loaded.generation_config["eos_token_id"]) == ("maker/base", [2, 9])
    assert json.loads((tmp_path / "adapter" / CONFIG).read_text())["target_modules"][:2] == ["down_proj", "gate_proj"]


def test_a_base_given_by_a_relative_path_is_found_from_elsewhere(checkpoint, tmp_path, monkeypatch):
    folder, _ = checkpoint("llama")
    monkeypatch.chdir(tmp_path)
    model = trained(add_lora(from_hub("llama")))
    model.save_pretrained("adapter")
    monkeypatch.chdir(folder)
    assert_same_weights(from_hub(tmp_path / "adapter"), model)
    shutil.move(folder, tmp_path / "moved")
    with pytest.raises(FileNotFoundError, match=r"is an adapter.*There is no folder"):
        from_hub(tmp_path / "adapter")


def test_an_adapter_without_a_base(tmp_path):
    add_lora(from_config(TINY["llama"])).save_pretrained(tmp_path)
    with pytest.raises(FileNotFoundError, match="base_model_name_or_path fails: it is not set"):
        from_hub(tmp_path)


def test_a_meta_model_takes_stored_or_fresh_adapters(written, adapter):
    model = from_hub(adapter, device="meta")
    load_weights(model, adapter)
    assert_same_weights(model, from_hub(adapter))

    base, oracle = written("qwen3_moe")
    model = add_lora(from_hub(base, device="meta"))
    load_weights(model, base)
    assert_same_logits(model, oracle)
    for name, factor in factors(model).items():
        bound = factor.shape[-1] ** -0.5 if name.endswith("A") else 0
        assert 0.9 * bound <= factor.abs().max() <= bound


def test_saving_over_other_checkpoints(checkpoint, adapter):
    folder, _ = checkpoint("llama")
    model = from_hub(adapter)
    with pytest.raises(ValueError, match="holds a whole model"):
        model.save_pretrained(folder)
    assert from_hub(folder).lora is None
    trained(model).save_pretrained(adapter)
    assert_same_weights(from_hub(adapter), model)
    merge_lora(model).save_pretrained(adapter)
    assert_same_weights(from_hub(adapter), model)


def test_what_an_adapter_file_cannot_hold(written, tmp_path):
    model = add_lora(from_hub(written("gpt_oss")[0]), lora_dropout=0.1)
    with pytest.warns(UserWarning, match="saved with lora_dropout 0"):
        model.save_pretrained(tmp_path)
    assert_same_logits(model.eval(), in_peft(written("gpt_oss")[0], tmp_path))
    model.lm_head.requires_grad_(True)
    with pytest.raises(ValueError, match=r"lm_head\.weight is trainable"):
        model.save_pretrained(tmp_path)


@pytest.mark.parametrize(
    ("prefix", "message"),
    [("", "wrong prefix"), ("base_model.", "is not a LoRA factor"), ("base_model.model." * 2, "is not a LoRA factor")],
)
def test_a_wrong_key_prefix(adapter, prefix, message):
    rename_keys(adapter, lambda key: prefix + key.removeprefix("base_model.model."), WEIGHTS)
    with pytest.raises(ValueError, match=message):
        from_hub(adapter)


@pytest.mark.parametrize(
    ("key", "tensor", "message"),
    [
        (f"{QUERY}.lora_B.weight", None, r"missing: .*q_proj\.weight_lora_B"),
        (f"{QUERY}.lora_A.weight", torch.ones(3, 48), r"q_proj\.lora_A\.weight is \[3, 48\], not \[2, 48\]"),
        (f"{QUERY}.lora_magnitude_vector", torch.ones(80), "lora_magnitude_vector .* is not a LoRA factor"),
        ("base_model.model.lm_head.base_layer.weight", torch.ones(101, 7), r"weight is \[101, 7\], not \[101, 48\]"),
        ("base_model.model.model.norm.weight", torch.ones(48), "nor a weight of its modules_to_save"),
    ],
)
def test_tensors_that_do_not_fit(adapter, key, tensor, message):
    with edit_tensors(adapter, WEIGHTS) as tensors:
        tensors.pop(key) if tensor is None else tensors.update({key: tensor})
    with pytest.raises(ValueError, match=message):
        from_hub(adapter)


@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("peft_type", "IA3"),
        ("task_type", "SEQ_CLS"),
        ("use_dora", True),
        ("bias", "some"),
        ("modules_to_save", ["lm_head"]),
        ("init_lora_weights", "pissa"),
        ("alora_invocation_tokens", [5]),
        ("an_option_from_the_future", 1),
        ("r", 0),
        ("lora_alpha", "16"),
        ("rank_pattern", {"(": 4}),
    ],
)
def test_unsupported_options_are_named(adapter, option, value):
    with edit_json(adapter / CONFIG) as options:
        options[option] = value
    with pytest.raises(ValueError, match=rf"\b{option}\b"):
        from_hub(adapter)


def test_a_pickled_adapter(adapter):
    (adapter / WEIGHTS).rename(adapter / "adapter_model.bin")
    with pytest.raises(OSError, match="only pickled weights"):
        from_hub(adapter)


def test_adapters_and_a_vision_models_decoder_alone(written, tmp_path):
    base, _ = written("qwen3_5")
    decoder = transformers.AutoModelForCausalLM.from_pretrained(base)
    trained(add_lora(from_hub(base), r=2)).save_pretrained(tmp_path / "ours")
    with pytest.raises(ValueError, match="not found in the base model"):  # it would only warn of missing keys
        peft.PeftModel.from_pretrained(decoder, tmp_path / "ours")

    options = peft.LoraConfig(target_modules="all-linear", alpha_pattern={"model.layers.0.mlp.up_proj": 40})
    theirs = trained(peft.get_peft_model(decoder, options))
    theirs.save_pretrained(tmp_path / "theirs")
    torch.testing.assert_close(from_hub(tmp_path / "theirs")(IDS).logits, theirs(IDS).logits, atol=1e-4, rtol=1e-4)
