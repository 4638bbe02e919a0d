"""An adapter's keys name the modules of vLLM's models. vLLM skips a key that it cannot place, and serves the base.

The names are those of vLLM 0.36: `parse_fine_tuned_lora_name`, `_stack_moe_lora_weights`, and each model's
`hf_to_vllm_mapper` and `packed_modules_mapping`. A vision model keeps its decoder under `language_model.model`.
"""

import json

import pytest
from safetensors.torch import load_file

from liger_models import add_lora, from_config, from_hub
from tests.tiny import TINY

ATTENTION = [f"self_attn.{letter}_proj" for letter in "qkvo"]
DENSE = [*ATTENTION, "mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"]
FUSED_MLP = ["mlp.gate_up_proj", "mlp.down_proj"]
STACKED = [*ATTENTION, "mlp.experts.base_layer", "mlp.experts"]  # gate and up, then down
MODULES = dict.fromkeys(["llama", "qwen2", "qwen3", "gemma3_text", "granite", "gemma3", "internvl"], DENSE) | {
    "phi3": ["self_attn.qkv_proj", "self_attn.o_proj", *FUSED_MLP],
    "glm4": [*ATTENTION, *FUSED_MLP],
    "gpt_oss": STACKED,
    "qwen3_moe": STACKED,
}


@pytest.mark.parametrize("family", MODULES)
def test_the_default_adapter_has_vllms_names_and_options(family, tmp_path):
    from_config(TINY[family], device="cpu").save_pretrained(tmp_path / "base")
    model = add_lora(from_hub(tmp_path / "base", device="cpu"), r=2)
    model.save_pretrained(tmp_path / "adapter")
    decoder = "language_model.model" if "vision_config" in TINY[family] else "model"
    assert load_file(tmp_path / "adapter/adapter_model.safetensors").keys() == {
        f"base_model.model.{decoder}.layers.{layer}.{module}.lora_{letter}.weight"
        for layer in range(model.config.text.num_hidden_layers)
        for module in MODULES[family]
        for letter in "AB"
    }
    options = json.loads((tmp_path / "adapter/adapter_config.json").read_text())
    assert all(options[key] for key in ("r", "lora_alpha", "target_modules"))
    assert not any(options.get(key) for key in ("use_dora", "modules_to_save", "lora_bias", "trainable_token_indices"))
