"""What Olmo2, Phi-3, Granite and GLM-4 can be configured to do beyond their tiny configs, and the manual's recipe."""

import re
import warnings
from pathlib import Path

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers

import liger_models
from liger_models.architectures.registry import FAMILIES, parse_config
from liger_models.generation import Engine, Request, Sampling
from liger_models.lora import quantize_base
from liger_models.training.memory.activations import Recompute, apply_recompute
from liger_models.training.tasks.scoring import token_scores
from tests.compare import assert_close, assert_same_step
from tests.families import YARN, decoder
from tests.families.llama_like import LONGROPE, PHI3
from tests.tiny import TINY, random_oracle

IDS = torch.randint(3, 100, (1, 19), generator=torch.Generator().manual_seed(0))
ORIGINAL = dict(original_max_position_embeddings=16)
PHI4_MINI_KEYS = dict(attention_bias=False, mlp_bias=False, lm_head_bias=False, full_attn_mod=1, interpolate_factor=1)


def pair(config):
    oracle, model = random_oracle(config), liger_models.from_config(config, device="cpu").eval()
    model.load_state_dict(oracle.state_dict())
    return model, oracle


def check(config, folder):
    """With two layers, as given and as saved."""
    with warnings.catch_warnings(action="error", category=UserWarning):  # every key is known
        parse_config(config)
    model, oracle = pair(config | dict(num_hidden_layers=2))
    assert_same_step(
        (model, model(IDS, labels=IDS).loss), (Reordered(oracle, model), oracle(IDS, labels=IDS).loss), 1e-4
    )
    model.save_pretrained(folder)
    assert_close(transformers.AutoModelForCausalLM.from_pretrained(folder)(IDS).logits, model(IDS).logits, 1e-4)


class Reordered(torch.nn.ParameterList):
    """The oracle's parameters in the order of ours."""

    def __init__(self, oracle, model):
        super().__init__([oracle.get_parameter(name) for name, _ in model.named_parameters()])


@pytest.mark.parametrize(
    "config",
    [
        TINY["olmo2"] | dict(attention_bias=True, rope_scaling=YARN),
        TINY["granite"] | dict(attention_bias=True, mlp_bias=True, tie_word_embeddings=False),
        TINY["glm4"] | dict(attention_bias=False, rope_scaling=YARN),
        TINY["glm4"] | dict(rope_parameters=dict(rope_type="default", rope_theta=100.0, partial_rotary_factor=0.8)),
        PHI3 | dict(partial_rotary_factor=1.0, sliding_window=None),
        PHI3 | ORIGINAL | dict(rope_scaling=LONGROPE | dict(type="yarn", attention_factor=1.3)),
        TINY["phi3"] | PHI4_MINI_KEYS | dict(sliding_window=262144, tie_word_embeddings=True, embd_pdrop=0.0),
    ],
    ids=lambda config: config["model_type"],
)
def test_other_settings_match_transformers(config, tmp_path):
    check(config, tmp_path)


@pytest.mark.filterwarnings("error:.*it has no effect")
@pytest.mark.parametrize(
    "config",
    [
        TINY["qwen3"] | dict(rope_scaling=YARN | dict(attn_factor=0.878)),  # as in DeepSeek-R1-0528-Qwen3-8B
        TINY["olmo2"] | dict(rope_scaling=YARN | dict(finetuned=True, extrapolation_factor=1)),
        TINY["qwen2"] | dict(attention_bias=False),
        TINY["phi3"] | dict(embd_pdrop=0.1),
    ],
    ids=lambda config: config["model_type"],
)
def test_keys_that_transformers_ignores_change_nothing(config, tmp_path):
    check(config, tmp_path)


def test_the_manuals_new_family_matches_transformers(tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs" / "adding-a-family.md").read_text(encoding="utf-8")
    source, line = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    names = {"__name__": __name__, "decoder": decoder}
    exec(f"{source}\ntiny = {{{line}}}", names)
    monkeypatch.setitem(FAMILIES, "ernie4_5", names["Ernie"])
    check(names["tiny"]["ernie4_5"], tmp_path)


@pytest.mark.parametrize(
    ("name", "keys", "message"),
    [
        ("phi3", dict(resid_pdrop=1.0), "resid_pdrop"),
        ("phi3", dict(lm_head_bias=True), "lm_head_bias"),
        ("phi3", dict(sliding_window=0), "sliding_window"),
        ("phi3", dict(partial_rotary_factor=1.0), "'short_factor' must hold 8"),
        ("phi3", dict(rope_scaling=LONGROPE | dict(long_factor=[0] * 6)), "long_factor"),
        ("phi3", dict(rope_scaling=LONGROPE | dict(long_mscale=1.2)), "long_mscale"),
        ("phi3", dict(rope_scaling=dict(type="linear", factor=2)), "linear"),
        ("glm4", dict(partial_rotary_factor=0.25), "partial_rotary_factor"),
        ("glm4", dict(partial_rotary_factor=2), "partial_rotary_factor"),
        ("granite", dict(logits_scaling=0), "logits_scaling"),
        ("granite", dict(rope_parameters=dict(partial_rotary_factor=0.5)), "partial_rotary_factor"),
        ("olmo2", dict(clip_qkv=8.0), "clip_qkv"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(name, keys, message):
    with pytest.raises(ValueError, match=message):
        parse_config(TINY[name] | keys)


@torch.no_grad()
def test_generation_crosses_longropes_original_length(device):
    """Two rows cross it at different steps, and one starts beyond it. Each is held to transformers without a cache."""
    (model, oracle), lengths, steps = (
        pair(TINY["phi3"] | dict(num_hidden_layers=2, sliding_window=None)),
        [16, 13, 19],
        6,
    )
    sampling = Sampling(max_new_tokens=steps)
    requests = [Request(IDS[0, :length].tolist(), sampling) for length in lengths]
    for request, new in zip(requests, Engine(model.to(device)).generate(requests), strict=True):
        assert len(new.ids) == steps
        for step in range(steps):
            logits = oracle(torch.tensor([request.ids + new.ids[:step]]), use_cache=False).logits[0, -1]
            assert new.ids[step] == logits.argmax()
            assert new.logprobs[step] == pytest.approx(logits.log_softmax(-1).max().item(), abs=1e-4)


@torch.no_grad()
def test_a_cache_refuses_to_cross_it():
    model = liger_models.from_config(TINY["phi3"], device="cpu")
    cache = model.new_cache(1, 19)
    model(IDS[:, :16], past_key_values=cache)
    with pytest.raises(ValueError, match=r"longrope.*16 tokens"):
        model(IDS[:, 16:17], past_key_values=cache)


def test_phi3_drops_what_transformers_drops():
    model, oracle = pair(TINY["phi3"] | dict(resid_pdrop=0.3))
    plain, logits = model(IDS).logits, []
    assert_close(plain, oracle(IDS).logits, 1e-4)
    for each in (model, oracle):
        torch.manual_seed(1)
        logits.append(each.train()(IDS).logits)
    assert_close(*logits, 1e-4)
    assert not torch.allclose(logits[0], plain, atol=0.01)


def test_granites_constants_reach_every_way_in_and_out():
    model, oracle = pair(TINY["granite"] | dict(tie_word_embeddings=False))
    embeds = oracle.get_input_embeddings()(IDS)
    ours, theirs = (each(inputs_embeds=embeds, output_hidden_states=True) for each in (model, oracle))
    for a, b in zip((ours.logits, *ours.hidden_states), (theirs.logits, *theirs.hidden_states), strict=True):
        assert_close(a, b, 1e-4)

    torch.nn.init.normal_(liger_models.add_lora(model, 2, target_modules=["lm_head"]).lm_head.weight_lora_B)
    expected = -F.cross_entropy(model(IDS).logits[0, :-1], IDS[0, 1:], reduction="none")
    scored = model(IDS, labels=IDS, score=lambda *given: {"scores": token_scores(model, *given)})
    assert_close(scored["scores"], expected, 1e-5, "post-training")
    assert_close(model.token_logprobs(IDS)[0], expected, 1e-5, "fused")
    model.lm_head.register_forward_hook(lambda *_: None)
    assert_close(model.token_logprobs(IDS)[0], expected, 1e-5, "hooked")


@pytest.mark.parametrize("name", ["olmo2", "phi3", "granite", "glm4"])
def test_adapters_go_to_and_from_peft(name, tmp_path):
    oracle, config = random_oracle(TINY[name]), dict(r=3, target_modules="all-linear", init_lora_weights=False)
    oracle.save_pretrained(tmp_path / "base")
    theirs = peft.get_peft_model(oracle, peft.LoraConfig(**config))
    theirs.peft_config["default"].base_model_name_or_path = str(tmp_path / "base")
    theirs.save_pretrained(tmp_path / "theirs", save_embedding_layers=False)
    model = liger_models.from_hub(tmp_path / "theirs", device="cpu")
    assert_close(model(IDS).logits, theirs(IDS).logits, 1e-4)
    model.save_pretrained(tmp_path / "ours")
    again = peft.PeftModel.from_pretrained(random_oracle(TINY[name]), tmp_path / "ours")
    assert_close(again(IDS).logits, theirs(IDS).logits, 1e-5)


def test_an_adapter_on_a_joined_matrix_compiles(device, triton_backend):
    mlp = liger_models.add_lora(liger_models.from_config(TINY["glm4"], device=device), 2).blocks()[0].mlp
    x = torch.randn(3, 48, device=device)
    assert_close(
        torch.cat(torch.compile(mlp.project, fullgraph=True, backend="eager")(x), 1), mlp.gate_up_proj(x), 1e-5
    )


def test_joined_matrices_train_in_four_bits_and_rebuild_as_when_called(device, monkeypatch):
    sizes = dict(hidden_size=64, intermediate_size=64, head_dim=32, partial_rotary_factor=0.375)
    model, ids = liger_models.from_config(TINY["phi3"] | sizes, device=device), IDS[:, :6].to(device)
    for parameter in liger_models.add_lora(quantize_base(model), 3).parameters():
        if parameter.requires_grad:
            torch.nn.init.normal_(parameter, std=0.05)
    hooks = [module.register_forward_hook(lambda *_: None) for module in model.modules()]
    monkeypatch.setenv("LIGER_MODELS_BACKEND", "reference")
    called = model(ids, labels=ids).loss
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    expected = torch.autograd.grad(called, trained)
    for hook in hooks:
        hook.remove()
    monkeypatch.setenv("LIGER_MODELS_BACKEND", "triton")
    apply_recompute(model, Recompute(0, qkvs=1))
    for ours, plain in zip(torch.autograd.grad(model(ids, labels=ids).loss, trained), expected, strict=True):
        assert_close(ours, plain, 1e-4)
