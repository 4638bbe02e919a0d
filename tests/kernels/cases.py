"""Every kernel beside its reference, with inputs at awkward small sizes and at published ones."""

from functools import partial

import torch

from liger_models import functional as ops
from liger_models.kernels.attention.flash import attention_reference
from liger_models.kernels.attention.spans import Tree, run_starts
from liger_models.kernels.experts.expert_activation import expert_activation, expert_activation_reference
from liger_models.kernels.experts.expert_linear import (
    expert_linear,
    expert_linear_reference,
    move_rows,
    move_rows_reference,
)
from liger_models.kernels.experts.routing import route, route_reference, schedule
from liger_models.kernels.layers.activation import activate_reference
from liger_models.kernels.layers.layer_norm import layer_norm_reference
from liger_models.kernels.layers.rms_norm import rms_norm_reference
from liger_models.kernels.layers.rope import norm_rope_reference, rope_reference
from liger_models.kernels.losses.cross_entropy import cross_entropy_reference
from liger_models.kernels.losses.linear_cross_entropy import linear_cross_entropy_reference
from liger_models.kernels.matmul.dequantize import dequantize_reference, quantize_nf4
from liger_models.kernels.matmul.projection import Projection, project, project_reference
from tests.kernels import delta_cases, layer_cases, loss_cases
from tests.kernels.call import Call


def norm(rows, width, *, add=False, center=False, **options):
    def reference(x, weight, *rest):
        x = x + rest[-1] if add else x
        y = layer_norm_reference(x, weight, rest[0]) if center else rms_norm_reference(x, weight, **options)
        return (y, x) if add else y

    def op(x, weight, *rest):
        if center:
            return ops.add_layer_norm(x, rest[-1], weight, rest[0]) if add else ops.layer_norm(x, weight, rest[0])
        return ops.add_rms_norm(x, rest[-1], weight, **options) if add else ops.rms_norm(x, weight, **options)

    inputs = [torch.randn(rows, width) + 0.5, torch.randn(width)]
    return Call(op, reference, inputs + [torch.randn(width)] * center + [torch.randn(rows, width)] * add)


def rope(tokens, heads, kv_heads, size, *, normed=False, **options):
    angles = torch.rand(tokens, size // 2) * 100
    cos, sin = 1.2 * angles.cos(), 1.2 * angles.sin()
    inputs = [torch.randn(tokens, heads, size), torch.randn(tokens, kv_heads, size)]
    if not normed:
        return Call(lambda *qk: ops.rope(*qk, cos, sin), lambda *qk: [rope_reference(x, cos, sin) for x in qk], inputs)
    return Call(
        lambda *tensors: ops.qk_norm_rope(*tensors, cos, sin, **options),
        lambda q, k, a, b: [norm_rope_reference(x, w, cos, sin, **options) for x, w in ((q, a), (k, b))],
        [*inputs, torch.randn(size), torch.randn(size)],
    )


def activation(rows, width, *, op, name, gated=True):
    inputs = [3 * torch.randn(rows, width) for _ in range(1 + gated)]
    return Call(op, lambda gate, up=None: activate_reference(gate, up, name), inputs)


def loss(rows, width, classes, *, fused, reduction="mean", softcap=None, bias=False):
    target = torch.randint(classes, (rows,)).masked_fill(torch.arange(rows) % 4 == 1, -100)

    def reduce(losses):
        return {"none": losses, "sum": losses.sum(), "mean": losses.sum() / (target != -100).sum()}[reduction]

    if not fused:
        op = partial(ops.cross_entropy, target=target, reduction=reduction, softcap=softcap)
        return Call(
            op, lambda x: reduce(cross_entropy_reference(x, target, softcap=softcap)), [3 * torch.randn(rows, classes)]
        )
    return Call(
        lambda x, w, b=None: ops.linear_cross_entropy(x, w, target, b, reduction=reduction, softcap=softcap),
        lambda x, w, b=None: reduce(linear_cross_entropy_reference(x, w, target, b, softcap=softcap)),
        [torch.randn(rows, width), torch.randn(classes, width) * width**-0.5] + [torch.randn(classes)] * bias,
    )


def attention(tokens, heads, kv_heads, size, *, window=None, images=False, sinks=False, dropout=0.0, tree=False):
    index = torch.arange(tokens)
    begins = (index == 0) | (index == 1) | (index == tokens // 7) | (index == tokens // 4)
    two_way, shared = index * 9 // tokens % 3 == 2 if images else None, None
    if tree:
        begins |= (index % (tokens // 4) == 5) & (index > tokens // 2)
        shared = Tree.from_positions(index - run_starts(begins) + 3 * (run_starts(begins) > tokens // 2))
    spans = ops.attention_spans(begins, window=window, two_way=two_way, tree=shared)

    def op(q, k, v, sinks=None):
        torch.manual_seed(5)
        return ops.attention(q, k, v, spans, sinks=sinks, dropout=dropout)

    def reference(q, k, v, sinks=None):
        torch.manual_seed(5)
        seed = torch.randint(2**31, (), device=q.device) if dropout else None
        return attention_reference(q, k, v, spans, size**-0.5, sinks, dropout, seed)

    inputs = [torch.randn(tokens, count, size) for count in (heads, kv_heads, kv_heads)]
    return Call(op, reference, inputs + [torch.randn(heads) + 2] * sinks)


def projections(rows, inputs, outputs, *, rank=0, nf4=False, gated=False):
    """Two maps of one input: the first has a bias and perhaps an adapter, and the second may be in four bits."""
    codes, scales = quantize_nf4(torch.randn(outputs, inputs) * inputs**-0.5) if nf4 else (None, None)

    def maps(first, bias, second, a=None, b=None):
        return [
            Projection(first, bias, None, a, b, 0.5),
            Projection(codes, None, scales, second[:3], first[:, :3]) if nf4 else Projection(second),
        ]

    def op(x, *rest):
        return project(x, maps(*rest[gated:]), activation="silu" if gated else None, up=rest[0] if gated else None)

    def reference(x, *rest):
        return [
            project_reference(activate_reference(x, rest[0], "silu") if gated else x, p) for p in maps(*rest[gated:])
        ]

    weights = [
        torch.randn(outputs, inputs) * inputs**-0.5,
        torch.randn(outputs),
        torch.randn(outputs, inputs) * inputs**-0.5,
    ]
    adapter = [torch.randn(rank, inputs) * inputs**-0.5, torch.randn(outputs, rank)] if rank else []
    return Call(op, reference, [torch.randn(rows, inputs) for _ in range(1 + gated)] + weights + adapter)


def routing(tokens, experts, k, *, normalize):
    return Call(
        lambda logits: route(logits, k, normalize=normalize)[0],
        lambda logits: route_reference(logits, k, normalize)[0],
        [torch.randn(tokens, experts)],
    )


def uneven_plan(tokens, experts, k):
    """The first, a middle and the last expert get no token, and the others very different numbers."""
    scores = torch.rand(tokens, experts) * torch.linspace(1, 1.5, experts)
    unused = (torch.arange(experts) % (experts // 2) == 0) | (torch.arange(experts) == experts - 1)
    return schedule(scores.masked_fill(unused, -1).topk(k).indices, experts)


def expert_product(tokens, experts, k, inputs, outputs, *, up, transposed=False, mxfp4=False):
    plan, x = uneven_plan(tokens, experts, k), torch.randn(tokens if up else tokens * k, inputs)
    if mxfp4:
        codes = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(118, 124, codes.shape[:-1], dtype=torch.uint8)
        return Call(
            lambda x: expert_linear(x, codes, plan, scales=scales, from_tokens=up, to_tokens=not up),
            lambda x: expert_linear_reference(x, dequantize_reference(codes, scales, x.dtype).mT, plan, up, not up),
            [x],
        )
    weight = torch.randn(experts, *((inputs, outputs) if transposed else (outputs, inputs))) * inputs**-0.5
    return Call(
        lambda x, w: expert_linear(x, w if transposed else w.mT, plan, from_tokens=up, to_tokens=not up),
        lambda x, w: expert_linear_reference(x, w if transposed else w.mT, plan, up, not up),
        [x, weight],
    )


def moved_rows(tokens, experts, k, width):
    """To the rows, whose backward is the move back."""
    plan, x = uneven_plan(tokens, experts, k), torch.randn(tokens, width)
    return Call(lambda x: move_rows(x, plan, to_tokens=False), lambda x: move_rows_reference(x, plan, False), [x])


def expert_gate(tokens, experts, k, width, *, limit=None, activation="silu"):
    plan = uneven_plan(tokens, experts, k)
    return Call(
        lambda hidden, weights, bias=None: expert_activation(
            hidden, weights, plan, bias=bias, limit=limit, activation=activation
        ),
        lambda hidden, weights, bias=None: expert_activation_reference(hidden, weights, plan, bias, limit, activation),
        [4 * torch.randn(tokens * k, 2 * width), torch.rand(tokens, k)]
        + [torch.randn(experts, 2 * width)] * bool(limit),
    )


GEMMA = dict(offset=1.0, casting="gemma")

# name: (builder, small sizes, published sizes, options)
CASES = {
    "rms_norm": (norm, (37, 70), (4099, 4096), {}),
    "rms_norm-gemma": (norm, (9, 1152), (4099, 1152), GEMMA),
    "rms_norm-no-upcast": (norm, (37, 71), (4099, 2880), dict(casting="none")),
    "rms_norm-heads": (norm, (301, 20), (65539, 128), {}),
    "add_rms_norm": (norm, (3, 5000), (4099, 4096), dict(add=True)),
    "add_rms_norm-gemma": (norm, (37, 70), (4099, 5376), dict(add=True, **GEMMA)),
    "layer_norm": (norm, (37, 70), (1027, 12800), dict(center=True)),
    "add_layer_norm": (norm, (37, 71), (4099, 1152), dict(center=True, add=True)),
    "rope": (rope, (37, 6, 2, 20), (4099, 32, 8, 64), {}),
    "qk_norm_rope": (rope, (37, 6, 2, 20), (4099, 32, 8, 128), dict(normed=True)),
    "qk_norm_rope-gemma": (rope, (11, 4, 1, 256), (4099, 4, 1, 256), dict(normed=True, **GEMMA)),
    "qk_norm_rope-norm-last": (rope, (37, 3, 3, 6), (4099, 16, 4, 128), dict(normed=True, norm_first=False)),
    "swiglu": (activation, (37, 71), (4099, 12288), dict(op=ops.swiglu, name="silu")),
    "geglu": (activation, (37, 72), (4099, 6912), dict(op=ops.geglu, name="gelu_pytorch_tanh")),
    "gelu": (activation, (37, 71), (4099, 4304), dict(op=ops.gelu, name="gelu", gated=False)),
    "cross_entropy": (loss, (7, 0, 9001), (515, 0, 128256), dict(fused=False)),
    "cross_entropy-each-capped": (
        loss,
        (7, 0, 101),
        (515, 0, 100278),
        dict(fused=False, reduction="none", softcap=5.0),
    ),
    "linear_cross_entropy": (loss, (7, 24, 33001), (1027, 4096, 151936), dict(fused=True)),
    "linear_cross_entropy-chunks": (loss, (1, 8, 5), (11999, 512, 32000), dict(fused=True)),
    "linear_cross_entropy-capped": (
        loss,
        (9, 25, 101),
        (1027, 1152, 262144),
        dict(fused=True, reduction="sum", softcap=2.0),
    ),
    "linear_cross_entropy-each-biased": (
        loss,
        (9, 25, 101),
        (1027, 2048, 120818),
        dict(fused=True, reduction="none", bias=True),
    ),
    "attention": (attention, (150, 2, 1, 20), (2051, 32, 8, 128), {}),
    "attention-window": (attention, (150, 2, 2, 64), (2051, 32, 8, 64), dict(window=100)),
    "attention-sinks": (attention, (70, 4, 2, 16), (2051, 64, 8, 64), dict(window=9, sinks=True)),
    "attention-images": (attention, (70, 2, 1, 256), (2051, 4, 1, 256), dict(window=5, images=True)),
    "attention-images-sinks": (attention, (70, 6, 6, 72), (2051, 16, 16, 72), dict(images=True, sinks=True)),
    "attention-tree": (attention, (70, 2, 1, 16), (2051, 16, 8, 128), dict(window=30, tree=True)),
    "attention-512": (attention, (40, 2, 1, 512), (2051, 16, 2, 512), {}),
    "attention-512-tree": (attention, (40, 1, 1, 512), (2051, 8, 1, 512), dict(tree=True)),
    "attention-narrow": (attention, (40, 2, 1, 32), (2051, 8, 4, 32), {}),
    "attention-dropout": (attention, (40, 16, 8, 8), (1027, 32, 8, 128), dict(dropout=0.1)),
    "project": (projections, (9, 25, 14), (1027, 4096, 1024), {}),
    "project-gated-lora": (projections, (9, 25, 14), (1027, 12288, 4096), dict(rank=16, gated=True)),
    "project-nf4": (projections, (9, 128, 14), (1027, 4096, 1024), dict(rank=4, nf4=True)),
    "route": (routing, (37, 7, 3), (4099, 128, 8), dict(normalize=True)),
    "route-unnormalised": (routing, (37, 7, 3), (4099, 32, 4), dict(normalize=False)),
    "expert_linear-up": (expert_product, (70, 7, 2, 50, 70), (2051, 128, 8, 2048, 1536), dict(up=True)),
    "expert_linear-down": (
        expert_product,
        (70, 7, 2, 22, 48),
        (2051, 32, 4, 2880, 2880),
        dict(up=False, transposed=True),
    ),
    "expert_linear-low-rank": (expert_product, (9, 7, 3, 48, 4), (2051, 32, 4, 2880, 16), dict(up=True)),
    "expert_linear-mxfp4": (expert_product, (9, 7, 2, 64, 22), (2051, 8, 4, 2880, 2880), dict(up=True, mxfp4=True)),
    "move_rows": (moved_rows, (9, 7, 3, 50), (2051, 128, 8, 2048), {}),
    "expert_activation": (expert_gate, (9, 7, 3, 301), (2051, 128, 8, 768), {}),
    "expert_activation-gelu": (expert_gate, (9, 7, 3, 301), (2051, 128, 8, 704), dict(activation="gelu_pytorch_tanh")),
    "expert_activation-clamped": (expert_gate, (9, 7, 3, 301), (2051, 32, 4, 2880), dict(limit=7.0)),
    **delta_cases.CASES,
    **layer_cases.CASES,
    **loss_cases.CASES,
}


def build(name, device, published=False):
    builder, small, large, options = CASES[name]
    with torch.device(device):
        return builder(*(large if published else small), **options)


def results(function, inputs):
    """The function's outputs, as a list."""
    out = function(*inputs)
    return [out] if isinstance(out, torch.Tensor) else list(out)
