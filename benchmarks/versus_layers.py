"""The layers' rows of the table beside Liger-Kernel. Liger runs with its defaults, which overwrite some inputs."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.contest import Contest, Row, leaf, on_hopper
from liger_models import functional as ops
from liger_models import nn
from liger_models.kernels.layers.activation import activate_reference
from liger_models.kernels.layers.poly_norm import poly_norm_reference
from liger_models.kernels.layers.rms_norm import rms_norm_reference
from liger_models.kernels.layers.rope import rope_reference
from liger_models.kernels.layers.sparsemax import sparsemax_reference


def liger(name: str, *args: Any, **options: Any) -> Any:
    """Imported on first use, so that only the cells that need it pay for it, or fail without it."""
    from liger_kernel.transformers import functional

    return getattr(functional, f"liger_{name}")(*args, **options)


def rms_norm(rows: int, width: int) -> Contest:
    inputs = [leaf(rows, width), leaf(width)]
    return Contest(inputs, ops.rms_norm, partial(liger, "rms_norm", eps=1e-6), rms_norm_reference)


def add_rms_norm(rows: int, width: int) -> Contest:
    def plain(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        total = x + residual
        return rms_norm_reference(total, weight), total

    inputs = [leaf(rows, width), leaf(rows, width), leaf(width)]
    return Contest(inputs, ops.add_rms_norm, partial(liger, "fused_add_rms_norm", eps=1e-6), plain)


def layer_norm(rows: int, width: int) -> Contest:
    return Contest(
        [leaf(rows, width), leaf(width), leaf(width)],
        ops.layer_norm,
        partial(liger, "layer_norm", eps=1e-5),
        lambda x, weight, bias: F.layer_norm(x, (width,), weight, bias),
    )


def group_norm(batch: int, channels: int, height: int, width: int) -> Contest:
    groups = min(32, channels // 2)
    return Contest(
        [leaf(batch, channels, height, width), leaf(channels), leaf(channels)],
        lambda x, weight, bias: ops.group_norm(x, groups, weight, bias),
        lambda x, weight, bias: liger("group_norm", x, weight, bias, channels, groups, 1e-5),
        lambda x, weight, bias: F.group_norm(x, groups, weight, bias),
    )


def poly_norm(rows: int, width: int) -> Contest:
    inputs = [leaf(rows, width), leaf(3), leaf(1).detach()[0].requires_grad_()]
    return Contest(inputs, ops.poly_norm, partial(liger, "poly_norm"), poly_norm_reference)


def dyt(rows: int, width: int) -> Contest:
    return Contest(
        [leaf(rows, width), leaf(1).detach().fill_(0.5).requires_grad_(), leaf(width), leaf(width)],
        ops.dyt,
        partial(liger, "dyt"),
        lambda x, alpha, gamma, beta: gamma * (alpha * x).tanh() + beta,
    )


def rope(tokens: int, heads: int, kv_heads: int, size: int) -> Contest:
    def theirs(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
        """It takes heads before tokens, as views."""
        outputs = liger("rope", q.transpose(1, 2), k.transpose(1, 2), cos, sin, rotary_dim=size)
        return tuple(x.transpose(1, 2) for x in outputs)

    q, k = leaf(1, tokens, heads, size), leaf(1, tokens, kv_heads, size)
    angles = (6 * torch.rand(1, tokens, size // 2)).to(q.dtype)
    return Contest(
        [q, k, angles.cos(), angles.sin()],
        ops.rope,
        theirs,
        lambda q, k, cos, sin: (rope_reference(q, cos, sin), rope_reference(k, cos, sin)),
    )


def swiglu(rows: int, width: int) -> Contest:
    inputs = [leaf(rows, width), leaf(rows, width)]
    return Contest(inputs, ops.swiglu, partial(liger, "swiglu"), lambda a, b: activate_reference(a, b, "silu"))


def geglu(rows: int, width: int) -> Contest:
    inputs, name = [leaf(rows, width), leaf(rows, width)], "gelu_pytorch_tanh"
    return Contest(inputs, ops.geglu, partial(liger, "geglu"), lambda a, b: activate_reference(a, b, name))


def swiglu_mlp(rows: int, width: int, inner: int) -> Contest:
    """Liger's has the activation inside Triton matmuls."""
    mlp = nn.SwiGLUMLP(width, inner)
    names = [name for name, _ in mlp.named_parameters()]
    weights = [leaf(*weight.shape, scale=weight.shape[1] ** -0.5) for weight in mlp.parameters()]

    def theirs(*inputs: Tensor) -> Tensor:
        from liger_kernel.ops import LigerMLPFunction

        return LigerMLPFunction.apply(*inputs)

    return Contest(
        [leaf(1, rows, width), *weights],
        lambda x, *weights: torch.func.functional_call(mlp, dict(zip(names, weights, strict=True)), x),
        theirs if on_hopper() else None,
        lambda x, gate, up, down: F.linear(F.silu(F.linear(x, gate)) * F.linear(x, up), down),
    )


def softmax(rows: int, width: int) -> Contest:
    return Contest([leaf(rows, width)], ops.softmax, partial(liger, "softmax"), lambda x: x.softmax(-1))


def sparsemax(rows: int, width: int) -> Contest:
    return Contest([leaf(rows, width)], ops.sparsemax, partial(liger, "sparsemax"), sparsemax_reference)


def embedding(tokens: int, rows: int, width: int) -> Contest:
    """The tokens follow Zipf's law, as text does."""

    def theirs(indices: Tensor, weight: Tensor) -> Tensor:
        from liger_kernel.ops import LigerEmbeddingFunction

        return LigerEmbeddingFunction.apply(weight, indices)

    return Contest([(rows ** torch.rand(tokens)).long() - 1, leaf(rows, width)], ops.embedding, theirs, F.embedding)


def int2_matmul(rows: int, depth: int, width: int) -> Contest:
    def theirs(x: Tensor, packed: Tensor) -> Tensor:
        from liger_kernel.ops.experimental.mm_int8int2 import matmul

        return matmul(x, packed)

    x = torch.randint(-128, 128, (rows, depth), dtype=torch.int8)
    return Contest(
        [x, torch.randint(256, (depth // 4, width), dtype=torch.uint8)],
        ops.int2_matmul,
        theirs,
        lambda x, packed: torch._int_mm(x, ops.unpack_int2(packed).T.contiguous().T),
    )


ROWS = {
    "rms_norm": Row(rms_norm, (32768, 4096), (8, 64)),
    "add_rms_norm": Row(add_rms_norm, (32768, 4096), (8, 64)),
    "layer_norm": Row(layer_norm, (32768, 4096), (8, 64)),
    "group_norm": Row(group_norm, (1024, 512, 16, 16), (2, 4, 4, 4)),
    "poly_norm": Row(poly_norm, (32768, 4096), (8, 64)),
    "dyt": Row(dyt, (32768, 4096), (8, 64)),
    "rope": Row(rope, (32768, 32, 8, 128), (8, 4, 2, 16)),
    "swiglu": Row(swiglu, (8192, 14336), (8, 64)),
    "geglu": Row(geglu, (8192, 14336), (8, 64)),
    "swiglu_mlp": Row(swiglu_mlp, (8192, 4096, 14336), (8, 16, 64)),
    "swiglu_mlp, narrow": Row(swiglu_mlp, (16384, 1024, 3072), (8, 16, 32)),
    "softmax": Row(softmax, (32768, 4096), (8, 64)),
    "sparsemax": Row(sparsemax, (16384, 4096), (8, 64)),
    "embedding": Row(embedding, (16384, 128256, 4096), (8, 16, 64)),
    "int2_matmul": Row(int2_matmul, (4096, 4096, 14336), (32, 512, 32)),
}
