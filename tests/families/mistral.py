"""Mistral's families, and SmolLM3."""

from tests.families import LEAST, MIXED, YARN, decoder

SCALED = YARN | dict(rope_theta=1e3, original_max_position_embeddings=4, factor=16.0, llama_4_scaling_beta=0.4)
MINISTRAL3 = decoder("ministral3", rope_parameters=SCALED | dict(mscale=1.0, mscale_all_dim=1.0))
NARROW = dict(num_attention_heads=2, num_key_value_heads=1)

TINY = {
    "mistral": decoder("mistral", sliding_window=6, **LEAST),
    "ministral": decoder("ministral", sliding_window=6, layer_types=MIXED, **NARROW),
    "ministral3": MINISTRAL3 | LEAST,
    "mixtral": decoder("mixtral", num_local_experts=5, intermediate_size=22, sliding_window=6, **LEAST),
    "smollm3": decoder("smollm3", no_rope_layer_interval=2, **NARROW),
    "smollm3-windowed": decoder(
        "smollm3", no_rope_layers=[0, 1], use_sliding_window=True, sliding_window=6, mlp_bias=True
    ),
}
