"""Llama, the decoders that differ little from it, and the vision models with images of one size."""

import torch

from tests.families import IMAGE_TOKEN, LEAST, MIXED, YARN, decoder, tower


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
ALPHA = dict(type="dynamic", alpha=1000.0, factor=1.0)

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


def images(config, numbers):
    pixels = [torch.randn(3, 12, 12, generator=torch.Generator().manual_seed(number)) for number in numbers]
    return dict(pixel_values=torch.stack(pixels))


def oracle_inputs(oracle, ids):
    return dict(token_type_ids=(ids == IMAGE_TOKEN).long()) if oracle.config.model_type == "gemma3" else {}
