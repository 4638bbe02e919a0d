"""Mistral's families, and SmolLM3."""

import torch

from tests.families import IMAGE_TOKEN, LEAST, MIXED, YARN, decoder, tower

SCALED = YARN | dict(rope_theta=1e3, original_max_position_embeddings=4, factor=16.0, llama_4_scaling_beta=0.4)
MINISTRAL3 = decoder("ministral3", rope_parameters=SCALED | dict(mscale=1.0, mscale_all_dim=1.0))
NARROW = dict(num_attention_heads=2, num_key_value_heads=1)
PIXTRAL = tower(image_size=24, patch_size=3, hidden_act="silu", rope_theta=20.0)
MISTRAL3 = dict(model_type="mistral3", vision_config=PIXTRAL, image_token_index=IMAGE_TOKEN, tie_word_embeddings=False)
SIZES = (12, 12), (6, 24), (24, 6)

TINY = {
    "mistral": decoder("mistral", sliding_window=6, **LEAST),
    "ministral": decoder("ministral", sliding_window=6, layer_types=MIXED, **NARROW),
    "ministral3": MINISTRAL3 | LEAST,
    "mistral3": MISTRAL3 | dict(text_config=MINISTRAL3 | LEAST | dict(rms_norm_eps=0.01)),
    "mistral3-tied": MISTRAL3
    | dict(text_config=decoder("mistral", **LEAST), tie_word_embeddings=True, multimodal_projector_bias=True),
    "mixtral": decoder("mixtral", num_local_experts=5, intermediate_size=22, sliding_window=6, **LEAST),
    "smollm3": decoder("smollm3", no_rope_layer_interval=2, **NARROW),
    "smollm3-windowed": decoder(
        "smollm3", no_rope_layers=[0, 1], use_sliding_window=True, sliding_window=6, mlp_bias=True
    ),
}


def images(config, numbers):
    """Square, wide and tall ones. Their padding is noise, which must have no effect."""
    pixels = [torch.randn(3, 24, 24, generator=torch.Generator().manual_seed(number)) for number in numbers]
    return dict(pixel_values=torch.stack(pixels), image_sizes=torch.tensor([SIZES[n % 7 % 3] for n in numbers]))
