"""On the GPU in bfloat16: our error beside transformers' own, and our loss curve beside theirs."""

import copy

import pytest
import torch
import transformers

import liger_models
from benchmarks.workloads import WORKLOADS, decoder
from liger_models.architectures.vision import images_in
from liger_models.data.builtin import manual
from liger_models.tokenizer import train_tokenizer
from liger_models.training.optimizer import AdamW
from tests.compare import relative_error
from tests.families import MIXED
from tests.families.llama_like import ALPHA
from tests.families.mistral import SCALED
from tests.tiny import TINY, auto_class, random_oracle
from tests.training.steps import train_step

pytestmark = pytest.mark.gpu

VOCABULARY, IMAGE_TOKEN, LENGTH = 8200, 8199, 640


def shallow(config, **keys):
    return config | dict(num_hidden_layers=2, vocab_size=VOCABULARY) | keys


def workload(name, **keys):
    return shallow(WORKLOADS[name].config, **keys)


def internvl(text, **tower):
    base = WORKLOADS["internvl3-2b"].config
    vision = base["vision_config"] | dict(num_hidden_layers=2) | tower
    return base | dict(text_config=text, vision_config=vision, image_token_id=IMAGE_TOKEN)


def qwen_vision(model_type, text, **tower):
    vision = dict(depth=2, out_hidden_size=text["hidden_size"]) | tower
    return dict(model_type=model_type, text_config=text, vision_config=vision, image_token_id=IMAGE_TOKEN)


QWEN2 = shallow(WORKLOADS["internvl3-2b"].config["text_config"])
INTERNVIT_6B = dict(hidden_size=3200, intermediate_size=12800, num_attention_heads=25, attention_bias=False)
SIGLIP = dict(hidden_size=1152, intermediate_size=4304, num_attention_heads=16, image_size=896, patch_size=14)
GEMMA_4B = dict(hidden_size=2560, intermediate_size=10240, num_attention_heads=8, num_key_value_heads=4)
A13B = dict(hidden_size=4096, intermediate_size=3072, num_attention_heads=32, num_key_value_heads=8)
A13B |= dict(model_type="hunyuan_v1_moe", num_experts=64, moe_topk=8)
GRANITE = dict(embedding_multiplier=12.0, attention_multiplier=2**-7, residual_multiplier=0.22, logits_scaling=16.0)
LONGROPE = dict(type="longrope", short_factor=[1.0] * 48, long_factor=[1.09**pair for pair in range(48)])
BORROWING = dict(num_hidden_layers=4, layer_types=MIXED * 2, num_kv_shared_layers=2, use_double_wide_mlp=True)
BORROWING |= dict(vocab_size_per_layer_input=VOCABULARY)
PHI3 = dict(sliding_window=512, pad_token_id=0, max_position_embeddings=131072)

WIDE = {
    "llama": workload("llama-3.2-1b"),
    "qwen2": QWEN2,
    "qwen3": workload("qwen3-8b"),
    "qwen3_moe": workload("qwen3-30b-a3b-6l"),
    "qwen3_5_text": workload("qwen3.5-9b-lora", full_attention_interval=2),
    "qwen3_5": qwen_vision("qwen3_5", workload("qwen3.5-9b-lora", full_attention_interval=2)),
    "qwen3_vl": qwen_vision(
        "qwen3_vl", shallow(WORKLOADS["qwen3-vl-8b-lora"].config["text_config"]), deepstack_visual_indexes=[0]
    ),
    "qwen3_next": workload(
        "qwen3.5-35b-a3b-4l-packed", model_type="qwen3_next", full_attention_interval=2, num_experts=64
    ),
    "olmo_hybrid": shallow(
        decoder("olmo_hybrid", 100352, 3840, 11008, 32, 30, 30, 128), pad_token_id=0, eos_token_id=2
    ),
    "gemma3_text": workload("gemma3-1b", layer_types=MIXED),
    "gemma3": dict(
        model_type="gemma3",
        text_config=workload("gemma3-1b", layer_types=MIXED, **GEMMA_4B),
        vision_config=SIGLIP | dict(num_hidden_layers=2, vision_use_head=False),
        image_token_index=IMAGE_TOKEN,
    ),
    "gemma4_text-12b": workload("gemma4-12b-lora"),
    "gemma4_text-26b": workload("gemma4-26b-a4b-6l", num_experts=16, sliding_window=512),
    "gemma4-e2b": dict(
        model_type="gemma4",
        text_config=shallow(decoder("gemma4_text", 262144, 1536, 6144, 35, 8, 1, 256), **BORROWING),
        vision_config=dict(num_hidden_layers=2, use_clipped_linears=True),
        image_token_id=IMAGE_TOKEN,
    ),
    "olmo2": shallow(decoder("olmo2", 100352, 4096, 11008, 32, 32, 32, 128), rope_theta=5e5),
    "olmo3": workload("olmo3-7b", layer_types=MIXED, sliding_window=512, eos_token_id=2),
    "gpt_oss": workload("gpt-oss-20b-4l"),
    "hunyuan_v1_dense": workload("hunyuan-1.8b", rope_scaling=ALPHA),
    "hunyuan_v1_moe": workload("hunyuan-1.8b", num_hidden_layers=1, **A13B),
    "phi3": shallow(decoder("phi3", 32064, 3072, 8192, 32, 32, 32, 96), **PHI3),
    "phi3-partial": shallow(
        decoder("phi3", 200064, 3072, 8192, 32, 24, 8, 128),
        **PHI3,
        partial_rotary_factor=0.75,
        rope_scaling=LONGROPE,
        original_max_position_embeddings=512,
    ),
    "granite": shallow(decoder("granite", 49159, 4096, 12800, 40, 32, 8, 128), tie_word_embeddings=True, **GRANITE),
    "glm4": shallow(decoder("glm4", 151552, 4096, 13696, 40, 32, 2, 128), pad_token_id=0),
    "mistral": shallow(decoder("mistral", 32768, 4096, 14336, 32, 32, 8, 128), sliding_window=512),
    "ministral3": shallow(decoder("ministral3", 131072, 3072, 9216, 26, 32, 8, 128), rope_parameters=SCALED),
    "mixtral": shallow(decoder("mixtral", 32000, 4096, 14336, 32, 32, 8, 128), num_hidden_layers=1),
    "smollm3": shallow(decoder("smollm3", 128256, 2048, 11008, 36, 16, 4, 128), no_rope_layers=[1, 0], pad_token_id=0),
    "mistral3": dict(
        model_type="mistral3",
        text_config=shallow(decoder("mistral", 131072, 5120, 32768, 40, 32, 8, 128), num_hidden_layers=1),
        vision_config=dict(num_hidden_layers=2, image_size=448, patch_size=14, hidden_act="silu"),
        image_token_index=IMAGE_TOKEN,
        tie_word_embeddings=False,
    ),
    "internvl": internvl(QWEN2),
    "internvl-6b-qwen3": internvl(workload("qwen3-8b"), norm_type="rms_norm", use_qk_norm=True, **INTERNVIT_6B),
    "internvl-qwen3_moe": internvl(workload("qwen3-30b-a3b-6l", num_hidden_layers=1)),
    "internvl-gpt_oss": internvl(workload("gpt-oss-20b-4l", num_hidden_layers=1)),
}


def logits_and_gradients(model, inputs):
    with torch.no_grad():
        logits = model(**{key: value for key, value in inputs.items() if key != "labels"}).logits.flatten(0, 1)
    model(**inputs).loss.backward()
    gradients = {name: parameter.grad for name, parameter in model.named_parameters()}
    model.zero_grad()
    return logits, gradients


def errors(result, exact):
    """Of the logits, and of all gradients taken as one vector."""
    wrong = torch.stack([(result[1][name] - gradient).norm() for name, gradient in exact[1].items()]).norm()
    whole = torch.stack([gradient.norm() for gradient in exact[1].values()]).norm()
    return relative_error(result[0], exact[0]), (wrong / whole).item()


@pytest.mark.parametrize("name", WIDE)
def test_error_is_no_worse_than_transformers_own(name):
    config = WIDE[name]
    with torch.device("cuda"):
        oracle = random_oracle(config)
        ids = torch.randint(3, IMAGE_TOKEN, (2, LENGTH))
        inputs = dict(input_ids=ids)
        if "vision_config" in config:
            ids[:, 9:265] = IMAGE_TOKEN
        if name in ("qwen3_5", "qwen3_vl"):
            inputs["pixel_values"] = torch.randn(2048, 1536).bfloat16().float()
            inputs["image_grid_thw"] = torch.tensor([[1, 32, 32], [1, 16, 64]])
            inputs["mm_token_type_ids"] = (ids == IMAGE_TOKEN).long()
        elif "vision_config" in config:
            size = config["vision_config"].get("image_size", 448)
            inputs["pixel_values"] = torch.randn(2, 3, size, size).bfloat16().float()
        if name == "mistral3":
            inputs["image_sizes"] = torch.full((2, 2), size)
        if config["model_type"] == "gemma4":
            inputs["pixel_values"] = torch.rand(2, 48 * 48, 768).bfloat16().float()
            inputs["image_position_ids"] = torch.cartesian_prod(*[torch.arange(48)] * 2).flip(1).repeat(2, 1, 1)
        if name == "gemma3":
            inputs["token_type_ids"] = (ids == IMAGE_TOKEN).long()
        inputs["labels"] = ids.masked_fill(ids == IMAGE_TOKEN, -100)

        for parameter in oracle.state_dict().values():  # every run has the same weights
            parameter.data.copy_(parameter.data.bfloat16())
        exact = logits_and_gradients(oracle, inputs)
        weights = {key: value.bfloat16() for key, value in oracle.state_dict().items()}
        del oracle
        theirs = auto_class(config).from_config(
            transformers.AutoConfig.for_model(**copy.deepcopy(config)), dtype=torch.bfloat16
        )
        theirs.load_state_dict(weights)
        allowed = errors(logits_and_gradients(theirs.eval(), inputs), exact)
        del theirs

    ours = liger_models.from_config(config, dtype=torch.bfloat16, device="cuda").eval()
    ours.load_state_dict(weights)
    del weights
    packed = {key: value.view(1, -1) for key, value in inputs.items()} | images_in(inputs)
    packed["position_ids"] = torch.arange(LENGTH, device="cuda").repeat(2)[None]
    found = [errors(logits_and_gradients(ours, batch), exact) for batch in (inputs, packed)]
    del ours, exact
    torch.cuda.empty_cache()
    ratios = [error / limit for pair in found for error, limit in zip(pair, allowed, strict=True)]
    print(f"{name}: logits and gradients, plain then packed, err by", *(f"{ratio:.2f}×" for ratio in ratios))
    assert all(ratio <= 1.5 for ratio in ratios), (found, allowed)


@pytest.mark.parametrize("name", ["llama", "qwen3", "gemma3_text"])
def test_loss_curve_tracks_transformers(name, device):
    """Our whole step in bfloat16, against transformers with float32 weights, autocast and torch's AdamW."""
    texts = [row["text"] for row in manual()]
    tokens = torch.tensor(train_tokenizer(texts, 2048).encode("\n".join(texts)))
    sizes = dict(vocab_size=2048, hidden_size=256, intermediate_size=768, head_dim=64, num_hidden_layers=4)
    config = (
        TINY[name] | sizes | dict(initializer_range=0.02, max_position_embeddings=256, final_logit_softcapping=None)
    )
    ours = liger_models.from_config(config, dtype=torch.bfloat16, device=device).train()
    theirs = (
        auto_class(config).from_config(transformers.AutoConfig.for_model(**copy.deepcopy(config))).to(device).train()
    )
    theirs.load_state_dict(ours.state_dict())
    our_optimizer = AdamW(ours.named_parameters(), lr=3e-4)
    their_optimizer = torch.optim.AdamW(theirs.parameters(), lr=3e-4, weight_decay=0.0)

    curves = []
    for starts in torch.randint(len(tokens) - 256, (200, 8, 1)):
        ids = tokens[starts + torch.arange(256)].to(device)
        batch = dict(input_ids=ids, labels=ids, position_ids=torch.arange(256, device=device)[None])
        our_loss = train_step(ours, our_optimizer, [batch], num_labels=8 * 255, max_grad_norm=1.0)["loss"]
        with torch.autocast(device, torch.bfloat16):
            their_loss = theirs(input_ids=ids, labels=ids).loss
        their_loss.backward()
        torch.nn.utils.clip_grad_norm_(theirs.parameters(), 1.0)
        their_optimizer.step()
        their_optimizer.zero_grad()
        curves.append([our_loss.item(), their_loss.item()])

    our_curve, their_curve = torch.tensor(curves).T
    gap = (our_curve / their_curve - 1).abs()
    print(f"{name}: loss {our_curve[0]:.2f} → {our_curve[-1]:.2f}; gap: max {gap.max():.2%}, mean {gap.mean():.2%}")
    assert our_curve[-10:].mean() < 0.65 * our_curve[0]
    assert gap.max() < 0.01 and gap.mean() < 0.002
