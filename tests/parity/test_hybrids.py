"""What the shared suite does not reach in models with the delta rule: long rows, hooks, and configs' spellings."""

import json

import pytest
import torch
import torch.nn.functional as F

import liger_models
from liger_models.architectures.registry import parse_config
from liger_models.lora import decoder_matrices
from tests.compare import assert_close
from tests.marks import BACKENDS, slow_where
from tests.tiny import IDS, TINY, oracle_logits, random_oracle


def pair(config, device="cpu"):
    oracle, model = random_oracle(config), liger_models.from_config(config, device=device).eval()
    model.load_state_dict(oracle.state_dict())
    return model, oracle


@pytest.mark.parametrize(
    "backend, name",
    slow_where(lambda backend, _: backend == "triton", BACKENDS, ["qwen3_5_text", "olmo_hybrid"]),
    indirect=["backend"],
)
def test_packed_documents_that_cross_chunks(backend, name, device):
    model, oracle = pair(TINY[name], device)
    documents = torch.randint(3, 100, (240,), generator=torch.Generator().manual_seed(0)).split([150, 2, 88])
    total = sum(F.cross_entropy(oracle_logits(oracle, ids, {})[:-1], ids[1:], reduction="sum") for ids in documents)
    ids, positions = torch.cat(documents)[None].to(device), torch.cat([torch.arange(len(x)) for x in documents])
    loss = model(ids, position_ids=positions[None].to(device), labels=ids, num_items_in_batch=1).loss
    assert_close(loss, total, 1e-4, "loss")
    (loss.cpu() + total).backward()
    for key, parameter in oracle.named_parameters():
        assert_close(model.get_parameter(key).grad, parameter.grad, 1e-4, key)


@pytest.mark.parametrize("name", ["qwen3_5_text", "qwen3_next", "olmo_hybrid"])
@torch.no_grad()
def test_the_tiny_layers_remember(name):
    """Or else a lost state would pass every test."""
    model, ids = pair(TINY[name])[0], IDS.view(1, -1)
    first, second = (model(x, output_hidden_states=True).hidden_states[1][0, -1] for x in (ids, ids[:, 8:]))
    assert (first - second).norm() > 0.01 * first.norm()


@torch.no_grad()
def test_hooked_norms_see_heads_as_transformers_orders_them():
    model, oracle = pair(TINY["qwen3_5_text"])
    for each in (model, oracle):
        each.model.layers[1].self_attn.q_norm.register_forward_hook(lambda _, __, y: y * torch.linspace(0, 3, 24))
    assert_close(model(IDS).logits, oracle(IDS).logits, 1e-4)


@pytest.mark.parametrize("name", ["Qwen--Qwen3.5-0.8B", "Qwen--Qwen3.5-35B-A3B", "Qwen--Qwen3-Next-80B-A3B-Instruct"])
@pytest.mark.filterwarnings("error:.*has no effect")
@torch.no_grad()
def test_published_decoders_cut_down(name, published):
    raw = json.loads((published / name / "config.json").read_text())
    raw = raw.get("text_config", raw) | dict(vocab_size=101, hidden_size=32, num_hidden_layers=4, eos_token_id=2)
    sizes = dict(intermediate_size=24, moe_intermediate_size=8, shared_expert_intermediate_size=8, bos_token_id=1)
    raw |= {key: size for key, size in sizes.items() if key in raw} | dict(initializer_range=0.2)
    raw |= dict(layer_types=raw["layer_types"][:4]) if "layer_types" in raw else {}
    (model, oracle), far = pair(raw), torch.arange(0, 4096, 512).expand(2, -1)
    theirs = oracle(IDS, attention_mask=torch.ones_like(IDS), position_ids=far).logits
    assert_close(model(IDS, position_ids=far).logits, theirs, 1e-4)


@pytest.mark.parametrize(
    "keys",
    [dict(rope_theta=None), dict(rope_parameters=None), dict(rope_theta=None, rope_parameters=dict(rope_theta=50.0))],
)
@torch.no_grad()
def test_olmos_ways_to_turn_rope_off_or_leave_it_on(keys):
    model, oracle = pair(TINY["olmo_hybrid-rotated"] | keys)
    for each in (oracle, random_oracle(model.config.to_dict())):
        assert_close(model(IDS).logits, each(IDS, use_cache=False).logits, 1e-4)


def test_qwen_without_a_generation_config_stops_at_the_end_of_a_turn(tmp_path):
    """Its published config has only the token that ends a text."""
    (tmp_path / "config.json").write_text(json.dumps(TINY["qwen3_5_text"]))
    tokens = {"eos_token": "<|im_end|>", "added_tokens_decoder": {"7": {"content": "<|im_end|>"}}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(tokens))
    expected = dict(bos_token_id=1, eos_token_id=[7, 2], pad_token_id=0)
    assert liger_models.from_hub(tmp_path, device="meta").generation_config == expected


@pytest.mark.parametrize(
    "name, expected",
    [
        ("qwen3_5_text", "in_proj_qkv in_proj_z out_proj"),
        ("qwen3_next", "in_proj_qkvz out_proj"),
        ("olmo_hybrid", "q_proj k_proj v_proj g_proj o_proj"),
    ],
)
def test_the_wide_projections_are_adapted_and_quantised(name, expected):
    paths = [path for path, *_ in decoder_matrices(liger_models.from_config(TINY[name], device="meta"))]
    assert [path.rpartition(".")[2] for path in paths if ".linear_attn." in path] == expected.split()


@pytest.mark.parametrize(
    "name, keys",
    [
        ("qwen3_5_text", dict(attn_output_gate=False)),
        ("qwen3_5_text", dict(layer_types=["sliding_attention", "full_attention"])),
        ("qwen3_5_text", dict(linear_num_value_heads=3)),
        ("qwen3_5_text", dict(linear_conv_kernel_dim=5)),
        ("qwen3_5_text", dict(hidden_act="gelu")),
        ("qwen3_5_moe_text", dict(norm_topk_prob=False)),
        ("qwen3_5_moe_text", dict(mlp_only_layers=[0])),
        ("qwen3_next", dict(full_attention_interval=0)),
        ("olmo_hybrid", dict(linear_key_head_dim=-1)),
    ],
)
def test_what_is_not_supported_is_named(name, keys):
    with pytest.raises(ValueError, match=f"config key '{next(iter(keys))}'"):
        parse_config(TINY[name] | keys)


@pytest.mark.filterwarnings("error")
def test_the_keys_that_qwen3_6_adds():
    def config(gate):
        text = TINY["qwen3_5"]["text_config"] | {"output_gate_type": gate, "dtype": "bfloat16"}
        return TINY["qwen3_5"] | {"text_config": text, "language_model_only": False}

    assert liger_models.from_config(config("swish"), device="meta").dtype == torch.bfloat16
    with pytest.raises(ValueError, match="output_gate_type"):
        parse_config(config("sigmoid"))
