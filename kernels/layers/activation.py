"""SwiGLU, GeGLU, plain GELU and a sigmoid gate: `activation(gate)`, times `up` where there is one."""

from __future__ import annotations

from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from liger_models.kernels.runtime import cdiv, launch, operator, overlapping, tiles, use_triton
from liger_models.kernels.runtime.language import (
    LOG2_E,
    jit,
    kernel,
    load,
    rounded,
    sigmoid,
    store,
    tl,
    wait_for_inputs,
)

ACTIVATIONS = ("silu", "gelu", "gelu_pytorch_tanh")  # as configs name them


def activate_reference(gate: Tensor, up: Tensor | None, name: str) -> Tensor:
    if name in ("silu", "sigmoid"):
        value = F.silu(gate) if name == "silu" else gate.sigmoid()
    else:
        value = F.gelu(gate, approximate="none" if name == "gelu" else "tanh")
    return value if up is None else value * up


@jit
def value_and_slope(x: tl.tensor, NAME: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Each activation is x times a cumulative distribution function. A gate is that function alone."""
    if NAME == "silu" or NAME == "sigmoid":
        cdf = sigmoid(x)
        density = cdf * (1 - cdf)
    elif NAME == "gelu":
        # Abramowitz and Stegun's 26.2.17, within 7.5e-8. With `erf`, arithmetic would take longer than memory.
        density = 0.3989422804014327 * tl.exp2(x * (-0.5 * LOG2_E) * x)
        t = tl.fdiv(1.0, 1.0 + 0.2316419 * tl.abs(x))
        tail = density * t * (0.31938153 + t * (-0.356563782 + t * (1.781477937 + t * (t * 1.330274429 - 1.821255978))))
        cdf = tl.where(x > 0, 1 - tail, tail)
    else:  # (1 + tanh(z)) / 2 is sigmoid(2z)
        cdf = sigmoid(x * (1.5957691216057308 + 0.07135481627260025 * x * x))
        density = cdf * (1 - cdf) * (1.5957691216057308 + 0.21406444881780073 * x * x)
    if NAME == "sigmoid":
        value, slope = cdf, density
    else:
        value, slope = x * cdf, cdf + x * density
    return value, slope


@kernel
def _activate(
    gate_ptr: tl.tensor,
    up_ptr: tl.tensor,
    dy_ptr: tl.tensor,
    y_ptr: tl.tensor,
    dgate_ptr: tl.tensor,
    dup_ptr: tl.tensor,
    n_vectors: tl.tensor,
    NAME: tl.constexpr,
    VECTOR: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Writes whichever of the output and the gradients has a pointer."""
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    mask = at < n_vectors.to(tl.int64) * VECTOR  # a bound known to be a multiple of VECTOR allows wide loads
    wait_for_inputs(OVERLAP)
    value, slope = value_and_slope(load(gate_ptr + at, mask), NAME)
    y = value
    if up_ptr is not None:
        up = load(up_ptr + at, mask)
        y, slope = rounded(value, gate_ptr.dtype.element_ty) * up, slope * up
    if dy_ptr is not None:
        dy = load(dy_ptr + at, mask)
        store(dgate_ptr + at, dy * slope, mask)
        if up_ptr is not None:
            store(dup_ptr + at, dy * value, mask)
    if y_ptr is not None:
        store(y_ptr + at, y, mask)


def _launch(name: str, gate: Tensor, *others: Tensor | None) -> None:
    block = tiles.ROW_TILES["activation"].elements
    vector = 8 if gate.ndim and gate.shape[-1] % 8 == 0 else 1
    launch(
        _activate,
        (cdiv(gate.numel(), block),),
        gate,
        gate,
        *others,
        gate.numel() // vector,
        name,
        vector,
        block,
        num_warps=tiles.warps("activation", block, gate.device),
        **overlapping(gate),
    )


@operator
def activation_forward(gate: Tensor, up: Tensor | None, name: str) -> Tensor:
    y = torch.empty_like(gate)
    _launch(name, gate, up, None, y, None, None)
    return y


@operator
def activation_backward(
    dy: Tensor, gate: Tensor, up: Tensor | None, name: str, recompute: bool
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Both gradients and, with `recompute`, the output, which costs one write, so forward need not save it."""
    dgate = torch.empty_like(gate)
    dup = None if up is None else torch.empty_like(up)
    y = torch.empty_like(gate) if recompute else None
    _launch(name, gate, up, dy.contiguous(), y, dgate, dup)
    return dgate, dup, y


def activation_backward_in_place(
    dy: Tensor, gate: Tensor, up: Tensor | None, name: str, recompute: bool
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """`activation_backward`, which writes its three results over its three contiguous inputs."""
    y = gate if recompute else None
    _launch(name, gate, up, dy, y, dy, up)
    torch.autograd.graph.increment_version([x for x in (dy, y, up) if x is not None])
    return dy, up, y


class _Activate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor | None, name: str) -> Tensor:
        ctx.save_for_backward(gate, up)
        ctx.activation = name
        return activation_forward(gate, up, name)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        gate, up = ctx.saved_tensors
        return activation_backward(dy, gate, up, ctx.activation, False)


def activate(gate: Tensor, up: Tensor | None, name: str) -> Tensor:
    if up is not None:
        if up.shape != gate.shape:
            raise ValueError(f"gate has shape {tuple(gate.shape)}, but up has shape {tuple(up.shape)}")
        dtype = torch.promote_types(gate.dtype, up.dtype)
        gate, up = gate.to(dtype), up.to(dtype).contiguous()
    if use_triton(gate):
        return _Activate.apply(gate.contiguous(), up, name)
    return activate_reference(gate, up, name)


def _gelu_name(approximate: str) -> str:
    if approximate not in ("none", "tanh"):
        raise ValueError(f"approximate is {approximate!r}; it must be 'none' or 'tanh'")
    return "gelu" if approximate == "none" else "gelu_pytorch_tanh"


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """`silu(gate) * up`."""
    return activate(gate, up, "silu")


def geglu(gate: Tensor, up: Tensor, *, approximate: Literal["none", "tanh"] = "tanh") -> Tensor:
    """`gelu(gate) * up`, by default with the tanh form that Gemma uses."""
    return activate(gate, up, _gelu_name(approximate))


def gelu(x: Tensor, *, approximate: Literal["none", "tanh"] = "none") -> Tensor:
    """As `torch.nn.functional.gelu`."""
    return activate(x, None, _gelu_name(approximate))
