"""Random projections for the FP8 tests."""

import pytest
import torch

from liger_models.kernels.layers.activation import activate_reference
from liger_models.kernels.matmul.dequantize import quantize_nf4
from liger_models.kernels.matmul.fp8_projection import ScaleCache, project_fp8, project_fp8_reference
from liger_models.kernels.matmul.projection import Projection, project_reference

needs_fp8 = pytest.mark.skipif(
    torch.cuda.is_available() and torch.cuda.get_device_capability()[0] < 9, reason="this GPU has no FP8"
)


def same_codes(actual, expected):
    return torch.equal(actual.view(torch.uint8), expected.contiguous().view(torch.uint8))


def draw(case, device, rows=19, inputs=64, outputs=(32, 16), dtype=torch.bfloat16):
    """The arguments of a projection, and those of its tensors that are trained."""

    def new(*shape, std=1.0, trained=True):
        return torch.randn(shape, device=device).mul(std).to(dtype).requires_grad_(trained)

    maps = []
    for i, size in enumerate(outputs):
        p = Projection(new(size, inputs, std=0.1, trained="frozen" not in case), new(size) if i == 0 else None)
        if "nf4" in case:
            p = p._replace(**dict(zip(("weight", "scales"), quantize_nf4(p.weight), strict=True)))
        if "lora" in case and (i != 1 or "first" in case):
            rank = 20 if "nf4" in case else 16
            p = p._replace(lora_a=new(rank, inputs, std=0.1), lora_b=new(size, rank, std=0.1), lora_scale=0.5)
        maps.append(p)
    x, up = new(rows, inputs, trained="first" not in case), new(rows, inputs) if "silu" in case else None
    tensors = [x, up, *(t for p in maps for t in p[:5])]
    return x, up, maps, [t for t in tensors if t is not None and t.requires_grad]


def three_ways(case, device, **sizes):
    """Outputs and gradients: fused, emulated, and without FP8."""
    x, up, maps, trained = draw(case, device, **sizes)
    value = x if up is None else activate_reference(x, up, "silu")
    ways = (
        project_fp8(x, maps, ScaleCache(), activation=None if up is None else "silu", up=up),
        project_fp8_reference(value, maps),
        [project_reference(value, p) for p in maps],
    )
    dys = [torch.randn_like(y) * 1e-3 ** (i + 1) for i, y in enumerate(ways[0][:2])]  # unlike sizes share a scale
    dys += [torch.randn_like(y) * 1e-3 for y in ways[0][2:]]
    return [[*ys, *torch.autograd.grad(ys, trained, dys, retain_graph=True)] for ys in ways]
