"""Qwen's vision models. A low theta and uneven sections let a wrong position show within a few tokens."""

import torch

from tests.families import IMAGE_TOKEN, decoder, hybrid

GRIDS = [[1, 2, 8], [1, 4, 4], [1, 8, 2]]
ROPE = dict(rope_type="default", rope_theta=20.0, mrope_section=[5, 3, 2], mrope_interleaved=True)
PARTIAL = ROPE | dict(mrope_section=[3, 2, 1], partial_rotary_factor=0.5)
TOWER = dict(depth=2, hidden_size=24, intermediate_size=38, num_heads=2, out_hidden_size=48, patch_size=3)
EXPERTS = dict(num_experts=5, num_experts_per_tok=2, moe_intermediate_size=22)


def wrapped(model_type, text, **tower):
    vision = TOWER | dict(num_position_embeddings=25) | tower
    return dict(model_type=model_type, text_config=text, vision_config=vision, image_token_id=IMAGE_TOKEN)


TINY = {
    "qwen3_vl": wrapped("qwen3_vl", decoder("qwen3_vl_text", rope_parameters=ROPE), deepstack_visual_indexes=[0, 1]),
    "qwen3_vl_moe": wrapped(
        "qwen3_vl_moe", decoder("qwen3_vl_moe_text", rope_parameters=ROPE, **EXPERTS), deepstack_visual_indexes=[0]
    ),
    "qwen3_5": wrapped("qwen3_5", hybrid.QWEN3_5 | dict(rope_parameters=PARTIAL)),
    "qwen3_5_moe": wrapped("qwen3_5_moe", hybrid.QWEN3_5_MOE | dict(rope_parameters=PARTIAL)),
}
PUBLISHED = ["Qwen--Qwen3-VL-4B-Instruct", "Qwen--Qwen3-VL-30B-A3B-Instruct"]
PUBLISHED += ["Qwen--Qwen3.5-0.8B", "Qwen--Qwen3.5-27B", "Qwen--Qwen3.5-35B-A3B"]


def images(config, numbers):
    """Only the square one, which the numbers 1 and 7 get, takes fewer positions than tokens."""
    pixels = [torch.randn(16, 54, generator=torch.Generator().manual_seed(number)) for number in numbers]
    return dict(pixel_values=torch.cat(pixels), image_grid_thw=torch.tensor([GRIDS[n % 3] for n in numbers]))


def oracle_inputs(oracle, ids):
    return dict(mm_token_type_ids=(ids == IMAGE_TOKEN).long())


def randomize(oracle):
    hybrid.randomize(oracle)
    for name, parameter in oracle.model.visual.named_parameters():
        if parameter.ndim > 1:
            parameter.normal_(std=1.0 if "pos_embed" in name else parameter[0].numel() ** -0.5)
