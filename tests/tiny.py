"""A tiny config for every family and variant, at awkward sizes, and checkpoints of them that transformers writes."""

import copy

import torch
import transformers

import liger_models

IMAGE_TOKEN = 90


def decoder(model_type, **keys):
    sizes = dict(vocab_size=101, hidden_size=48, intermediate_size=70, num_hidden_layers=2, num_attention_heads=4)
    common = dict(num_key_value_heads=2, head_dim=20, max_position_embeddings=64, initializer_range=0.1)
    return dict(model_type=model_type) | sizes | common | dict(bos_token_id=1, eos_token_id=2, pad_token_id=0) | keys


def tower(**keys):
    return dict(hidden_size=24, intermediate_size=38, num_hidden_layers=2, num_attention_heads=2) | keys


def internvl(text, **vision):
    return dict(
        model_type="internvl",
        text_config=text,
        vision_config=tower(image_size=12, patch_size=3, **vision),
        image_token_id=IMAGE_TOKEN,
        image_seq_length=4,
        tie_word_embeddings=False,
    )


LLAMA3 = dict(rope_type="llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0)
YARN = dict(rope_type="yarn", factor=4.0, original_max_position_embeddings=16)
ALPHA = dict(type="dynamic", alpha=1000.0, factor=1.0)
MIXED = ["sliding_attention", "full_attention"]

QWEN2 = decoder("qwen2", use_sliding_window=True, sliding_window=6, max_window_layers=1)
QWEN3 = decoder("qwen3", rope_theta=1e6, tie_word_embeddings=True)
QWEN3_MOE = decoder("qwen3_moe", num_experts=5, num_experts_per_tok=2, moe_intermediate_size=22, norm_topk_prob=True)
GEMMA3 = decoder(
    "gemma3_text",
    sliding_window=6,
    sliding_window_pattern=2,
    query_pre_attn_scalar=28,
    rope_scaling=dict(rope_type="linear", factor=8.0),
)
GPT_OSS = decoder(
    "gpt_oss",
    num_local_experts=5,
    num_experts_per_tok=3,
    intermediate_size=22,
    sliding_window=6,
    rope_scaling=YARN | dict(truncate=False),
    router_aux_loss_coef=0.9,
)
LONGROPE = dict(type="longrope", short_factor=[1, 1.1, 1.3, 1.6, 2, 2.5], long_factor=[1.2, 2, 3.5, 6, 11, 20])
LEAST = dict(num_hidden_layers=1, num_attention_heads=2, num_key_value_heads=1)  # for the interpreter's time
PHI3 = decoder("phi3", hidden_size=32, head_dim=16, sliding_window=6, partial_rotary_factor=0.75, **LEAST)
MULTIPLIERS = dict(embedding_multiplier=3.0, attention_multiplier=0.4, residual_multiplier=0.6, logits_scaling=2.5)

TINY = {
    "llama": decoder("llama", rope_theta=5e5, rope_scaling=LLAMA3 | dict(original_max_position_embeddings=32)),
    "llama-biased-tied": decoder(
        "llama", attention_bias=True, mlp_bias=True, tie_word_embeddings=True, num_key_value_heads=4
    ),
    "qwen2": QWEN2,
    "qwen3": QWEN3,
    "qwen3_moe": QWEN3_MOE,
    "qwen3_moe-mixed": QWEN3_MOE
    | dict(norm_topk_prob=False, mlp_only_layers=[0], use_sliding_window=True, sliding_window=6),
    "gemma3_text": GEMMA3 | dict(final_logit_softcapping=3.0, num_key_value_heads=1),
    "gemma3": dict(
        model_type="gemma3",
        text_config=GEMMA3 | dict(sliding_window=3),  # shorter than an image
        vision_config=tower(image_size=12, patch_size=3, vision_use_head=False),
        mm_tokens_per_image=4,
        image_token_index=IMAGE_TOKEN,
    ),
    "olmo2": decoder("olmo2", rope_theta=5e5, **LEAST),
    "olmo3": decoder("olmo3", sliding_window=6, layer_types=MIXED, rope_theta=5e5, rope_scaling=YARN),
    "gpt_oss": GPT_OSS,
    "hunyuan_v1_dense": decoder("hunyuan_v1_dense", rope_scaling=ALPHA, tie_word_embeddings=True),
    "hunyuan_v1_moe": decoder(
        "hunyuan_v1_moe", rope_scaling=ALPHA, num_experts=5, moe_topk=[2, 3], intermediate_size=22
    ),
    "phi3": PHI3 | dict(rope_scaling=LONGROPE, original_max_position_embeddings=16),  # one document is longer
    "granite": decoder("granite", tie_word_embeddings=True, **MULTIPLIERS, **LEAST),
    "glm4": decoder("glm4", **LEAST),
    "internvl": internvl(
        decoder("qwen2", max_position_embeddings=12, rope_scaling=dict(rope_type="dynamic", factor=2.0)),
        attention_bias=True,
    ),
    "internvl-6b-qwen3": internvl(QWEN3 | dict(tie_word_embeddings=False), norm_type="rms_norm", use_qk_norm=True),
    "internvl-qwen3_moe": internvl(QWEN3_MOE, attention_bias=True),
    "internvl-gpt_oss": internvl(GPT_OSS, attention_bias=True),
}


def auto_class(config):
    return transformers.AutoModelForImageTextToText if "vision_config" in config else transformers.AutoModelForCausalLM


def random_oracle(config):
    """A float32 transformers model in which norms, biases, sinks and scales are random too."""
    torch.manual_seed(0)
    parsed = transformers.AutoConfig.for_model(**copy.deepcopy(config))
    model = auto_class(config).from_config(
        parsed, attn_implementation="eager", experts_implementation="eager", dtype=torch.float32
    )
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if parameter.ndim == 1 or name.endswith("bias"):
                parameter.add_(torch.randn_like(parameter), alpha=0.2)
            elif "vision" in name or "projector" in name:
                parameter.normal_(std=parameter[0].numel() ** -0.5)
    return model.eval()


def write_checkpoint(name, folder):
    model = random_oracle(TINY[name])
    model.save_pretrained(folder)
    return model


IDS = torch.tensor([[3, 9, 27, 81, 42, 25, 75, 23], [5, 25, 24, 19, 95, 71, 52, 58]])


def build(name="qwen3", device="cpu", **keys):
    return liger_models.from_config(TINY[name] | keys, device=device).eval()
