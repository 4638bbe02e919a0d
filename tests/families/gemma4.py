"""Gemma 4, with and without images."""

import torch
import transformers

from tests.families import IMAGE_TOKEN, MIXED, decoder, tower

SLIDING, FULL = MIXED
TEXT = dict(global_head_dim=32, sliding_window=3, final_logit_softcapping=2.0, hidden_size_per_layer_input=0)
# As E2B: the last two layers borrow from the two before them.
BORROWING = TEXT | dict(num_hidden_layers=5, layer_types=[SLIDING, *MIXED * 2], num_kv_shared_layers=2)
BORROWING |= dict(use_double_wide_mlp=True, hidden_size_per_layer_input=12, vocab_size_per_layer_input=101)
KEYS_AS_VALUES = TEXT | dict(layer_types=MIXED, attention_k_eq_v=True, num_global_key_value_heads=1)
KEYS_AS_VALUES |= dict(use_bidirectional_attention="vision")
EXPERTS = KEYS_AS_VALUES | dict(enable_moe_block=True, num_experts=5, top_k_experts=2, moe_intermediate_size=22)
PATCHES = dict(patch_size=2, pooling_kernel_size=2)
TOWER = tower(num_key_value_heads=2, head_dim=12, position_embedding_size=9, **PATCHES)
EMBEDDER = dict(mm_embed_dim=24, output_proj_dims=24, mm_posemb_size=9, **PATCHES)


def with_images(model_type, text, vision):
    text = decoder(f"{model_type}_text", **text)
    return dict(model_type=model_type, text_config=text, vision_config=vision, image_token_id=IMAGE_TOKEN)


TINY = {
    "gemma4_text": decoder("gemma4_text", **BORROWING),
    "gemma4": with_images("gemma4", EXPERTS, TOWER | dict(standardize=True)),
    "gemma4-small": with_images("gemma4", BORROWING, TOWER | dict(use_clipped_linears=True)),
    "gemma4_unified": with_images("gemma4_unified", KEYS_AS_VALUES, EMBEDDER),
}
PUBLISHED = ["google--gemma-4-12B-it", "google--gemma-4-26B-A4B", "google--gemma-4-E2B-it"]


def randomize(oracle):
    for name, buffer in oracle.named_buffers():
        if name.endswith(("layer_scalar", "std_scale", "std_bias", "put_max")):
            buffer.uniform_(0.7, 1.5)
        elif name.endswith("put_min"):
            buffer.uniform_(-1.5, -0.7)
    for (
        name,
        parameter,
    ) in oracle.named_parameters():  # unscaled scores of wide heads would leave one key all the weight
        if name.endswith("q_norm.weight"):
            parameter.mul_(len(parameter) ** -0.5)


def images(config, numbers):
    """Square, wide or tall, and padded to six tokens."""
    side = 2 if config["model_type"] == "gemma4" else 1
    pixels = torch.zeros(len(numbers), 6 * side**2, 48 // side**2)
    positions = torch.full((*pixels.shape[:2], 2), -1)
    for index, number in enumerate(numbers):
        patch, columns = torch.arange(4 * side**2), {1: 2, 7: 4}.get(number, 1) * side
        pixels[index, : len(patch)].uniform_(generator=torch.Generator().manual_seed(number))
        positions[index, : len(patch)] = torch.stack([patch % columns, patch // columns], 1)
    return dict(pixel_values=pixels, image_position_ids=positions)


def oracle_inputs(oracle, ids):
    """The unified class's own forward opens images in full layers too, unlike its generation and Google's code."""
    types = (ids == oracle.config.image_token_id).long()
    if not isinstance(oracle, transformers.Gemma4UnifiedForConditionalGeneration):
        return dict(mm_token_type_ids=types)
    embeds = oracle.get_input_embeddings()(ids)
    return dict(attention_mask=oracle.create_masks_for_generate(oracle.config, embeds, None, None, None, types))
