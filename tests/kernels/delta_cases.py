"""Cases for the delta rule, its convolution and its norm."""

import torch

from liger_models import functional as ops
from liger_models.kernels.attention.spans import Tree, run_starts
from liger_models.kernels.delta.convolution import causal_conv_reference
from liger_models.kernels.delta.gated_norm import gated_rms_norm_reference
from liger_models.kernels.delta.rule import Heads, gated_delta_rule_reference
from tests.kernels.call import Call


def packed(tokens, *, tree=False, sequences=None):
    """Five documents. In a tree, the last two share most of the third."""
    index = torch.arange(tokens)
    begins = (index < 2) | (index == tokens // 7) | (index == tokens // 2) | (index == tokens - tokens // 5)
    positions = index - run_starts(begins) + tokens // 4 * (index >= tokens // 2)
    return ops.delta_spans(begins, tree=Tree.from_positions(positions) if tree else None, forks=3, sequences=sequences)


def gated_norm(*shape):
    inputs = [torch.randn(shape), 2 * torch.randn(shape), torch.randn(shape[-1])]
    return Call(ops.gated_rms_norm, gated_rms_norm_reference, inputs)


def convolution(tokens, channels, width, *, tree=False):
    spans = packed(tokens, tree=tree)
    return Call(
        lambda x, weight: ops.causal_conv(x, weight, spans)[0],
        lambda x, weight: causal_conv_reference(x, weight, spans.history),
        [torch.randn(tokens, channels), torch.randn(channels, width)],
    )


def rule(tokens, *sizes):
    """The first head remembers for thousands of tokens, and the last for about one.

    A_log and dt_bias are no inputs here. Their few gradients are long sums that may cancel: see `test_delta.py`.
    """
    spans, heads = packed(tokens), Heads(*sizes)
    options = dict(key_dim=heads.key_dim, value_dim=heads.value_dim)
    qkv = torch.randn(tokens, heads.channels)
    a, b = torch.randn(2, tokens, heads.values)
    by_head = torch.linspace(-8, 0, heads.values), torch.randn(heads.values)
    return Call(
        lambda *inputs: ops.gated_delta_rule(*inputs, *by_head, spans, **options)[0],
        lambda *inputs: gated_delta_rule_reference(*inputs, *by_head, spans, heads)[0],
        [torch.nn.functional.silu(qkv), a, b],
    )


# name: (builder, small sizes, published sizes, options)
CASES = {
    "gated_rms_norm": (gated_norm, (9, 3, 20), (4099, 32, 128), {}),
    "gated_rms_norm-wide": (gated_norm, (5, 192), (4099, 30, 192), {}),
    "causal_conv": (convolution, (37, 21, 4), (4099, 8192, 4), {}),
    "causal_conv-tree": (convolution, (37, 21, 3), (4099, 11520, 4), dict(tree=True)),
    "gated_delta_rule": (rule, (70, 1, 2, 12, 20), (4099, 16, 32, 128, 128), {}),
}
