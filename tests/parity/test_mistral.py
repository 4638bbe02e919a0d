"""Mistral's configs and files, where they are spelled otherwise than the tiny ones."""

import json

import pytest
import torch

from liger_models import from_config, from_hub
from liger_models.architectures.registry import parse_config
from tests.compare import assert_close
from tests.families import MIXED
from tests.families.mistral import SCALED
from tests.tiny import IDS, TINY, random_oracle
from tests.weights.files import assert_same_logits, edit_json, in_transformers


def without(config, key):
    return {name: value for name, value in config.items() if name != key}


@pytest.mark.parametrize(
    "config",
    [
        without(TINY["ministral3"], "rope_parameters") | dict(max_position_embeddings=262144),
        without(TINY["ministral3"], "rope_parameters") | dict(rope_scaling=SCALED),
        TINY["smollm3"] | dict(attention_bias=True),
    ],
    ids=["default rope", "rope_scaling", "biases"],
)
@torch.no_grad()
def test_far_positions(config, tmp_path):
    oracle, model = random_oracle(config), from_config(config, device="cpu").eval()
    model.load_state_dict(oracle.state_dict())
    model.save_pretrained(tmp_path)
    far = torch.arange(16380, 16388).expand(2, -1)  # across the default's original context
    for theirs in oracle, in_transformers(tmp_path):
        assert_close(model(IDS, position_ids=far).logits, theirs(IDS, position_ids=far).logits, 1e-4)


def test_a_mistral_config_with_layer_types_is_ministrals(tmp_path):
    random_oracle(TINY["ministral"]).save_pretrained(tmp_path)
    with edit_json(tmp_path / "config.json") as config:
        config["model_type"] = "mistral"
    assert_same_logits(from_hub(tmp_path), in_transformers(tmp_path))


@torch.no_grad()
def test_devstrals_published_config_cut_down(published):
    raw = json.loads((published / "mistralai--Devstral-Small-2-24B-Instruct-2512" / "config.json").read_text())
    sizes = dict(hidden_size=64, intermediate_size=24, num_hidden_layers=2)
    raw["text_config"] |= sizes | dict(vocab_size=101, initializer_range=0.1)
    raw["vision_config"] |= sizes | dict(num_attention_heads=1)
    raw = without(raw, "quantization_config") | dict(image_token_index=90)
    oracle, model = random_oracle(raw), from_config(raw, device="cpu").eval()
    model.load_state_dict(oracle.state_dict())
    ids = torch.tensor([[3, *[90] * 8, 5]])
    images = dict(pixel_values=torch.randn(2, 3, 56, 84), image_sizes=torch.tensor([[56, 28], [56, 84]]))
    inputs = dict(input_ids=ids, position_ids=torch.arange(8187, 8197)[None], **images)
    assert_close(model(**inputs).logits, oracle(**inputs).logits, 1e-4)


@pytest.mark.parametrize(
    ("name", "keys", "named"),
    [
        ("mixtral", dict(router_jitter_noise=0.1), "router_jitter_noise"),
        ("ministral3", dict(layer_types=MIXED[:1]), "layer_types"),
        ("ministral3", dict(rope_parameters=without(SCALED, "llama_4_scaling_beta")), "llama_4_scaling_beta"),
        ("smollm3", dict(no_rope_layers=[1]), "no_rope_layers"),
        ("mistral3", dict(vision_feature_layer=-2), "vision_feature_layer"),
        ("mistral3", dict(text_config=dict(model_type="mistral4")), "mistral4"),
    ],
)
def test_refusals_name_the_key(name, keys, named):
    with pytest.raises(ValueError, match=named):
        parse_config(TINY[name] | keys)
