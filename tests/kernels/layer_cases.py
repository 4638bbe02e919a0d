"""Cases for the layers that no model here is built from."""

import torch
import torch.nn.functional as F

from liger_models import functional as ops
from liger_models.kernels.layers.dyt import dyt_reference, layer_scale
from liger_models.kernels.layers.poly_norm import poly_norm_reference
from liger_models.kernels.layers.sparsemax import sparsemax_reference
from tests.kernels.call import Call


def group_norm(groups, *shape, affine=True):
    return Call(
        lambda x, *rest: ops.group_norm(x, groups, *rest),
        lambda x, *rest: F.group_norm(x, groups, *rest),
        [torch.randn(shape) + 0.5] + [torch.randn(shape[1]) for _ in range(2 * affine)],
    )


def poly_norm(rows, width, *, bias=True):
    return Call(
        ops.poly_norm, poly_norm_reference, [torch.randn(rows, width), torch.randn(3)] + [torch.randn(())] * bias
    )


def dyt(rows, width, *, beta=True):
    inputs = [torch.randn(rows, width), torch.full((1,), 0.7), torch.randn(width)]
    return Call(ops.dyt, dyt_reference, inputs + [torch.randn(width)] * beta)


def scaled_channels(rows, width):
    return Call(layer_scale, torch.mul, [torch.randn(rows, width), torch.randn(width)])


def softmax(*shape, dim=-1):
    return Call(lambda x: ops.softmax(x, dim), lambda x: x.softmax(dim), [3 * torch.randn(shape)])


def sparsemax(rows, width, *, scale):
    """The gradient jumps at the threshold. Multiples of 1/64 are either exactly on it or far more than rounding off."""
    return Call(ops.sparsemax, sparsemax_reference, [(64 * scale * torch.randn(rows, width)).round() / 64])


def embedding(tokens, rows, width, *, padding_idx=None):
    """As in text, a few rows get most of the tokens and many get none."""
    indices = (rows * torch.rand(2, tokens // 2) ** 8).long().clamp(max=rows - 1)
    return Call(
        lambda weight: ops.embedding(indices, weight, padding_idx),
        lambda weight: F.embedding(indices, weight, padding_idx),
        [torch.randn(rows, width)],
    )


# name: (builder, small sizes, published sizes, options)
CASES = {
    "group_norm": (group_norm, (2, 2, 6, 5, 7), (32, 33, 512, 32, 32), {}),
    "group_norm-large": (group_norm, (1, 2, 9, 1030), (32, 3, 320, 64, 65), {}),
    "group_norm-plain": (group_norm, (2, 2, 12), (32, 515, 128, 512), dict(affine=False)),
    "poly_norm": (poly_norm, (37, 70), (4099, 4096), {}),
    "poly_norm-long": (poly_norm, (2, 16400), (1027, 28672), dict(bias=False)),
    "dyt": (dyt, (19, 520), (4099, 4096), {}),
    "dyt-narrow": (dyt, (37, 71), (4099, 1152), dict(beta=False)),
    "dyt-layer-scale": (scaled_channels, (19, 520), (4099, 1024), {}),
    "softmax": (softmax, (37, 71), (4099, 4096), {}),
    "softmax-long": (softmax, (2, 16400), (515, 128256), {}),
    "softmax-inner": (softmax, (3, 8, 5), (33, 1000, 65), dict(dim=1)),
    "sparsemax": (sparsemax, (37, 71), (4099, 4096), dict(scale=1.0)),
    "sparsemax-long": (sparsemax, (2, 16400), (515, 50257), dict(scale=0.1)),
    "embedding": (embedding, (150, 9, 20), (16384, 32003, 4096), {}),
    "embedding-padded": (embedding, (10, 6, 2050), (4098, 50257, 1152), dict(padding_idx=0)),
}
