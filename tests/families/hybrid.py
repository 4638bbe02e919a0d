"""The decoders with the gated delta rule."""

import torch

from tests.families import decoder

LAYERS = ["linear_attention", "full_attention"]
LINEAR = dict(linear_num_key_heads=2, linear_num_value_heads=4, linear_key_head_dim=12, linear_value_head_dim=10)
ROPE = dict(rope_type="default", rope_theta=100.0)
QWEN3_5 = decoder("qwen3_5_text", layer_types=LAYERS, rope_parameters=ROPE, head_dim=24, **LINEAR)
EXPERTS = dict(num_experts=5, num_experts_per_tok=2, moe_intermediate_size=22, shared_expert_intermediate_size=26)
QWEN3_5_MOE = QWEN3_5 | EXPERTS | dict(model_type="qwen3_5_moe_text")
OLMO = decoder("olmo_hybrid", **LINEAR)

TINY = {
    "qwen3_5_text": QWEN3_5,
    "qwen3_5_moe_text": QWEN3_5_MOE,
    "qwen3_next": decoder(
        "qwen3_next",
        partial_rotary_factor=0.5,
        full_attention_interval=2,
        mlp_only_layers=[1],
        norm_topk_prob=False,
        **LINEAR,
        **EXPERTS,
    ),
    "olmo_hybrid": OLMO | dict(rope_parameters=dict(rope_theta=None)),
    "olmo_hybrid-rotated": OLMO | dict(linear_allow_neg_eigval=False, linear_conv_kernel_dim=3),
}
PUBLISHED = ["Qwen--Qwen3-Next-80B-A3B-Instruct"]


def randomize(oracle):
    """As they are initialised, the layers forget nearly everything within one token, which would hide a lost state."""
    for name, parameter in oracle.named_parameters():
        if name.endswith("A_log"):
            parameter.copy_(torch.linspace(-4, -1, len(parameter)))
        elif name.endswith("dt_bias"):
            parameter.normal_()
        elif name.endswith("conv1d.weight"):
            parameter.normal_(std=0.5)
