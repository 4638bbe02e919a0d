"""The makers' own config files: whole on the meta device, and cut down in width and depth against transformers."""

import json
import warnings
from collections import ChainMap

import pytest
import torch

import liger_models
from tests.compare import assert_close
from tests.parity.batches import UNEVEN, documents
from tests.tiny import GROUPS, IMAGE_TOKEN, oracle_logits, random_oracle

NAMES = """
    allenai--Olmo-3-1025-7B allenai--Olmo-3-32B-Think google--gemma-3-1b-it google--gemma-3-270m-it
    google--gemma-3-27b-it google--gemma-3-4b-it meta-llama--Llama-2-7b-chat-hf meta-llama--Llama-2-7b-hf
    meta-llama--Llama-3.1-8B meta-llama--Llama-3.2-1B-Instruct meta-llama--Llama-3.2-3B-Instruct openai--gpt-oss-120b
    openai--gpt-oss-20b OpenGVLab--InternVL3-38B OpenGVLab--InternVL3-8B Qwen--Qwen3-0.6B Qwen--Qwen3-30B-A3B
    Qwen--Qwen3-30B-A3B-FP8 Qwen--Qwen3-32B-FP8 Qwen--Qwen3-4B Qwen--Qwen3-8B tencent--Hunyuan-A13B-Instruct
    tencent--Hy-MT2-7B mistralai--Mistral-7B-v0.1 HuggingFaceTB--SmolLM3-3B-Base
""".split()  # noqa: SIM905
LAYERS = 6  # the longest pattern of layer types


@pytest.mark.parametrize("name", NAMES + [name for group in GROUPS for name in getattr(group, "PUBLISHED", ())])
def test_parameter_count(name, published):
    with warnings.catch_warnings(action="error", category=UserWarning):  # every key is known
        warnings.filterwarnings("ignore", "No tokenizer file")
        model = liger_models.from_config(published / name / "config.json", device="meta")
    counts = ChainMap(*(json.loads(file.read_text()) for file in published.glob("parameters*.json")))
    assert sum(p.numel() for p in model.parameters()) == counts[name]


@pytest.mark.parametrize("name", ["Mistral-Small-3.1-24B-Base-2503", "Devstral-Small-2-24B-Instruct-2512"])
@pytest.mark.filterwarnings("error::UserWarning")
def test_mistral_small_has_a_head_of_its_own_whether_its_config_says_so_or_not(name, published):
    model = liger_models.from_config(published / f"mistralai--{name}" / "config.json", device="meta")
    assert sum(p.numel() for p in model.parameters()) == 24_011_361_280


def cut_down(raw):
    """Only sizes change, and only those that the file states."""
    text = raw.get("text_config") or raw.get("llm_config") or raw
    heads = text.get("num_attention_heads", 8)
    sizes = dict(hidden_size=4 * heads, intermediate_size=24, moe_intermediate_size=24, num_hidden_layers=LAYERS)
    for key, value in list(text.items()):
        if isinstance(value, list) and key in ("layer_types", "moe_topk", "moe_intermediate_size", "num_shared_expert"):
            text[key] = [sizes.get(key, item) for item in value[:LAYERS]]
        elif key in sizes:
            text[key] = sizes[key]
        elif key == "sliding_window" and value:
            text[key] = 7
        elif key == "pad_token_id":
            text[key] = min(value or 0, 100)
    text["vocab_size"] = 101
    if "vision_config" in raw:
        tower = raw["vision_config"]
        tower |= dict(hidden_size=2 * tower["num_attention_heads"], intermediate_size=24, num_hidden_layers=2)
        tower |= dict(image_size=12, patch_size=3)
        gemma = dict(mm_tokens_per_image=4, image_token_index=IMAGE_TOKEN)
        raw |= gemma if raw["model_type"] == "gemma3" else dict(force_image_size=12, image_token_id=IMAGE_TOKEN)
    return raw


def as_transformers_spells_it(raw):
    raw = {key: value for key, value in raw.items() if key != "quantization_config"}
    if raw["model_type"] == "hunyuan":
        return raw | dict(model_type="hunyuan_v1_moe", head_dim=raw["attention_head_dim"])
    if raw["model_type"] == "internvl_chat":
        native = raw["vision_config"]
        same = "hidden_size intermediate_size num_hidden_layers num_attention_heads image_size patch_size norm_type"
        tower = {key: native[key] for key in [*same.split(), "hidden_act", "layer_norm_eps"]}
        tower |= dict(attention_bias=native["qkv_bias"], use_qk_norm=native["qk_normalization"])
        parts = dict(text_config=raw["llm_config"], vision_config=tower)
        return dict(model_type="internvl", image_token_id=IMAGE_TOKEN, tie_word_embeddings=False, **parts)
    return raw


@pytest.mark.parametrize("name", NAMES)
@torch.no_grad()
def test_cut_down_it_matches_transformers(name, published):
    raw = cut_down(json.loads((published / name / "config.json").read_text()))
    oracle, model = random_oracle(as_transformers_spells_it(raw)), liger_models.from_config(raw, device="cpu").eval()
    for key, parameter in oracle.named_parameters():  # so narrow a model would hardly attend at its usual scale
        if "self_attn" in key and parameter.ndim == 2:
            parameter.normal_(std=parameter.shape[1] ** -0.5)
    model.load_state_dict(oracle.state_dict())
    ids, _, images = next(documents("gemma3" if "vision_config" in raw else "llama", UNEVEN))
    ours = model(ids[None], **images).logits[0]
    assert_close(ours, oracle_logits(oracle, ids, images), 1e-4)

    far = torch.arange(0, 4096, 216)[None]  # slow frequencies show only over long distances
    if not images:
        theirs = oracle(ids[None], attention_mask=torch.ones_like(far), position_ids=far).logits
        assert_close(model(ids[None], position_ids=far).logits, theirs, 1e-4)
