"""Random projections, experts and heads for the FP8 tests."""

import pytest
import torch

from liger_models.kernels.experts.expert_activation import expert_activation
from liger_models.kernels.experts.expert_linear import expert_linear_reference
from liger_models.kernels.experts.fp8_experts import Stack, expert_linear_fp8, expert_linear_fp8_reference, experts_fp8
from liger_models.kernels.experts.routing import schedule
from liger_models.kernels.layers.activation import activate_reference
from liger_models.kernels.losses.fp8_cross_entropy import fp8_cross_entropy_reference, fp8_head_loss
from liger_models.kernels.losses.linear_cross_entropy import linear_cross_entropy_reference
from liger_models.kernels.matmul.dequantize import dequantize, quantize_nf4
from liger_models.kernels.matmul.fp8_frozen import from_codes, is_held_in_fp8, to_codes
from liger_models.kernels.matmul.fp8_projection import ScaleCache, project_fp8, project_fp8_reference
from liger_models.kernels.matmul.fp8_quantize import scale_for
from liger_models.kernels.matmul.projection import Projection, project_reference

needs_fp8 = pytest.mark.skipif(
    torch.cuda.is_available() and torch.cuda.get_device_capability()[0] < 9, reason="this GPU has no FP8"
)


def same_codes(actual, expected):
    return torch.equal(actual.view(torch.uint8), expected.contiguous().view(torch.uint8))


def held(weight):
    scale = scale_for(weight.abs().amax())
    return to_codes(weight, scale), scale.expand(weight.shape[:-1]).contiguous()


def decoded(p, dtype):
    return p._replace(weight=from_codes(p.weight, p.scales, dtype), scales=None) if is_held_in_fp8(p.weight) else p


def draw(case, device, rows=19, inputs=64, outputs=(32, 16), dtype=torch.bfloat16):
    """The arguments of a projection, and those of its tensors that are trained."""

    def new(*shape, std=1.0, trained=True):
        return torch.randn(shape, device=device).mul(std).to(dtype).requires_grad_(trained)

    maps = []
    for i, size in enumerate(outputs):
        p = Projection(new(size, inputs, std=0.1, trained="frozen" not in case), new(size) if i == 0 else None)
        if "nf4" in case:
            p = p._replace(**dict(zip(("weight", "scales"), quantize_nf4(p.weight), strict=True)))
        if "held" in case:  # the maps get unlike scales
            p = p._replace(**dict(zip(("weight", "scales"), held(p.weight * 4**i), strict=True)))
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
        [project_reference(value, decoded(p, x.dtype)) for p in maps],
    )
    dys = [torch.randn_like(y) * 1e-3 ** (i + 1) for i, y in enumerate(ways[0][:2])]  # unlike sizes share a scale
    dys += [torch.randn_like(y) * 1e-3 for y in ways[0][2:]]
    return [[*ys, *torch.autograd.grad(ys, trained, dys, retain_graph=True)] for ys in ways]


def mlp_ways(device, rows=70, hidden=32, width=80, activation="silu"):
    """A gated MLP's gradients, with the activation's going straight into FP8, and without that."""
    x, _, maps, _ = draw("full", device, rows, hidden, (width, width))
    maps, down = [p._replace(bias=None) for p in maps], draw("full", device, rows, width, [hidden])[2]
    trained, dy, ways = [x, *(p.weight for p in (*maps, *down))], torch.randn_like(x), []
    for fused in (True, False):
        gate, up = project_fp8(x, maps, ScaleCache())
        (y,) = project_fp8(gate if fused else gate.clone(), down, ScaleCache(), activation=activation, up=up)
        assert (y.grad_fn.source is not None) == fused
        ways.append(torch.autograd.grad(y, trained, dy))
    return ways


def uneven_plan(device, tokens, k, experts):
    """The second expert is empty."""
    scores = torch.rand(tokens, experts, device=device) * torch.linspace(3, 1, experts, device=device)
    return schedule(scores.index_fill(1, torch.tensor(1, device=device), -1).topk(k).indices, experts)


def gated_expert_ways(case, device, tokens, k=2, experts=3, hidden=32, width=80):
    """The output and gradients of gated experts: fused, and as two products with the activation apart."""
    plan, stacks = uneven_plan(device, tokens, k, experts), []
    for shape in ((2 * width, hidden), (hidden, width)):
        stored = torch.randn(experts, *shape, device=device).mul(shape[1] ** -0.5).bfloat16()
        weight = (stored.mT.contiguous() if "clamped" in case else stored.mT).requires_grad_()
        stacks.append(held(stored) if "held" in case else (weight, None))
    x = torch.randn(tokens, hidden, device=device).bfloat16().requires_grad_()
    weights, gating = torch.rand(tokens, k, device=device, requires_grad=True), {}
    trained = [x, weights, *(weight for weight, _ in stacks if weight.requires_grad)]
    if "clamped" in case:  # as GPT-OSS's
        gating = {"bias": torch.randn(experts, 2 * width, device=device).bfloat16().requires_grad_(), "limit": 1.5}
        trained.append(gating["bias"])
    gate_up, down = (Stack(*stack, ScaleCache()) for stack in stacks)
    fused = experts_fp8(x, gate_up, down, weights, plan, keep_codes="kept" in case, **gating)
    between = expert_linear_fp8(x, gate_up, plan, from_tokens=True)
    apart = expert_linear_fp8(expert_activation(between, weights, plan, **gating), down, plan, to_tokens=True)
    dy = torch.randn_like(x) * 1e-3
    *expected, dbetween = torch.autograd.grad(apart, [*trained, between], dy)
    if gating:  # the exact sum, since cuBLAS may add up its parts in 16 bits
        expected[-1] = expected[-1].double().zero_().index_add_(0, plan.expert.long(), dbetween.double()).bfloat16()
    return [fused, *torch.autograd.grad(fused, trained, dy)], [apart, *expected]


def kept_ways(device, **sizes):
    """A projection's outputs and gradients, with and without `keep_codes`."""
    x, _, maps, trained = draw("full", device, **sizes)
    ways = [project_fp8(x, maps, ScaleCache(), keep_codes=keep) for keep in (True, False)]
    dys = [torch.randn_like(y) for y in ways[0]]
    return [[*ys, *torch.autograd.grad(ys, trained, dys)] for ys in ways]


def expert_ways(case, device, tokens=150, k=2, experts=4, inputs=48, outputs=32):
    """As `three_ways`, for experts. The last way is in float64."""
    plan = uneven_plan(device, tokens, k, experts)
    moves = {"from_tokens": "gather" in case, "to_tokens": "sum" in case}
    x = torch.randn(tokens if moves["from_tokens"] else tokens * k, inputs, device=device).bfloat16().requires_grad_()
    stored = torch.randn(experts, outputs, inputs, device=device).mul(0.1).bfloat16()
    weight = (stored.mT.contiguous() if "transposed" in case else stored.mT).requires_grad_("frozen" not in case)
    given, scales = weight, None
    if "nf4" in case:
        given, scales = quantize_nf4(stored)
        weight = dequantize(given, scales, x.dtype).mT
    if "held" in case:
        given, scales = held(stored)
    ys = (
        expert_linear_fp8(x, Stack(given, scales, ScaleCache()), plan, **moves),
        expert_linear_fp8_reference(x, given, scales, plan, **moves),
        expert_linear_reference(x.double(), weight.double(), plan, **moves),
    )
    dy, trained = torch.randn_like(ys[0]) * 1e-3, [t for t in (x, weight) if t.requires_grad]
    return [[y, *torch.autograd.grad(y, trained, dy.to(y.dtype))] for y in ys]


def draw_head(device, rows=150, width=32, classes=300, sharpness=1.0):
    """Hidden states that share a mean, as a trained model's do. Some labels are ignored, and some are likely."""
    hidden = (torch.randn(rows, width, device=device) + torch.randn(width, device=device)).bfloat16()
    weight = torch.randn(classes, width, device=device).mul(sharpness / width**0.5).bfloat16()
    target = torch.randint(classes, (rows,), device=device)
    target[::3], target[1::7] = (hidden[::3] @ weight.T).argmax(1), -100
    return hidden.requires_grad_(), weight.requires_grad_(), target


def head_ways(hidden, weight, target, softcap=None):
    """The loss and its gradients: fused, emulated, and in float64 without FP8. Then the first two's predictions."""
    scale, trained = torch.tensor(0.01, device=hidden.device), [t for t in (hidden, weight) if t.requires_grad]
    loss, predicted = fp8_head_loss(hidden, weight, target, ScaleCache(), scale=scale, softcap=softcap, predict=True)
    losses, likeliest, *grads = fp8_cross_entropy_reference(hidden, weight, target, -100, softcap, scale)
    exact = linear_cross_entropy_reference(hidden.double(), weight.double(), target, softcap=softcap).sum() * scale
    fused, exact = ([y, *torch.autograd.grad(3 * y, trained)] for y in (loss, exact))
    emulated = [losses.sum() * scale, *(3 * grad for grad in grads if grad is not None)]
    return (fused, emulated, exact), (predicted[target >= 0], likeliest[target >= 0])
