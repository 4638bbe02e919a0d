"""Rotary position embedding of queries and keys, alone or in one pass with their per-head RMSNorm."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from liger_models.kernels.layers.column_sums import column_sums
from liger_models.kernels.layers.rms_norm import Casting, check_shapes, rms_norm_reference
from liger_models.kernels.runtime import (
    cdiv,
    labels,
    launch,
    next_power_of_2,
    operator,
    overlapping,
    tiles,
    upcast,
    use_triton,
)
from liger_models.kernels.runtime.language import jit, kernel, load, rounded, store, tl, wait_for_inputs

Options = tuple[float, float, bool, bool]  # the norm's eps, offset, round_first and norm_first
NO_NORM: Options = (0.0, 0.0, False, True)


def rope_reference(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    a, b = upcast(x).chunk(2, dim=-1)
    cos, sin = cos.unsqueeze(-2), sin.unsqueeze(-2)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], dim=-1).to(x.dtype)


def norm_rope_reference(
    x: Tensor,
    weight: Tensor,
    cos: Tensor,
    sin: Tensor,
    eps: float = 1e-6,
    *,
    offset: float = 0.0,
    casting: Casting = "llama",
    norm_first: bool = True,
) -> Tensor:
    if norm_first:
        return rope_reference(rms_norm_reference(x, weight, eps, offset=offset, casting=casting), cos, sin)
    return rms_norm_reference(rope_reference(x, cos, sin), weight, eps, offset=offset, casting=casting)


@jit
def _rotate(a: tl.tensor, b: tl.tensor, cos: tl.tensor, sin: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return a * cos - b * sin, b * cos + a * sin


@jit
def _heads(
    x_ptr: tl.tensor,
    dy_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    cos_ptr: tl.tensor,
    sin_ptr: tl.tensor,
    out_ptr: tl.tensor,
    tile: tl.tensor,
    n_tokens: tl.tensor,
    eps: tl.tensor,
    OFFSET: tl.constexpr,
    ROUND: tl.constexpr,
    NORM_FIRST: tl.constexpr,
    HEADS: tl.constexpr,
    HALF: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """One tile of heads, each split into halves `a` and `b`. Writes the output or, given `dy`, the input's gradient.

    Returns each head's term in the gradient of the weight's halves.
    """
    dtype: tl.constexpr = out_ptr.dtype.element_ty
    rows = tile.to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    tokens, columns = rows // HEADS, tl.arange(0, BLOCK)[None, :]
    at, mask = rows * (2 * HALF) + columns, (tokens < n_tokens) & (columns < HALF)
    cos, sin = load(cos_ptr + tokens * HALF + columns, mask), load(sin_ptr + tokens * HALF + columns, mask)
    dgain_a, dgain_b = tl.zeros((ROWS, BLOCK), tl.float32), tl.zeros((ROWS, BLOCK), tl.float32)

    if x_ptr is not None:
        a, b = load(x_ptr + at, mask), load(x_ptr + at + HALF, mask)
    if weight_ptr is not None:
        weight_ptr += tl.broadcast_to(columns, (ROWS, BLOCK))  # in the tile's shape, so that it shares its layout
        gain_a, gain_b = load(weight_ptr, mask) + OFFSET, load(weight_ptr + HALF, mask) + OFFSET
        if not NORM_FIRST:
            a, b = _rotate(a, b, cos, sin)
        rstd = tl.rsqrt(tl.sum(a * a + b * b, 1, keep_dims=True) / (2 * HALF) + eps)
        a, b = a * rstd, b * rstd

    if dy_ptr is None:
        if weight_ptr is not None:
            if ROUND:
                a, b = rounded(a, dtype), rounded(b, dtype)
            a, b = a * gain_a, b * gain_b
        if NORM_FIRST:
            a, b = _rotate(a, b, cos, sin)
    else:
        da, db = load(dy_ptr + at, mask), load(dy_ptr + at + HALF, mask)
        if NORM_FIRST:
            da, db = _rotate(da, db, cos, -sin)
        if weight_ptr is not None:
            dgain_a, dgain_b = da * a, db * b
            da, db = da * gain_a, db * gain_b
            inner = tl.sum(da * a + db * b, 1, keep_dims=True) / (2 * HALF)
            da, db = (da - a * inner) * rstd, (db - b * inner) * rstd
        if not NORM_FIRST:
            da, db = _rotate(da, db, cos, -sin)
        a, b = da, db
    store(out_ptr + at, a, mask)
    store(out_ptr + at + HALF, b, mask)
    return dgain_a, dgain_b


@jit
def _tiles(
    x_ptr: tl.tensor,
    dy_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    cos_ptr: tl.tensor,
    sin_ptr: tl.tensor,
    out_ptr: tl.tensor,
    first: tl.tensor,
    n_tokens: tl.tensor,
    eps: tl.tensor,
    OFFSET: tl.constexpr,
    ROUND: tl.constexpr,
    NORM_FIRST: tl.constexpr,
    HEADS: tl.constexpr,
    HALF: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    TILES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The sums of `_heads` over TILES tiles."""
    sum_a, sum_b = tl.zeros((ROWS, BLOCK), tl.float32), tl.zeros((ROWS, BLOCK), tl.float32)
    for index in tl.range(TILES, num_stages=1):
        a, b = _heads(
            x_ptr,
            dy_ptr,
            weight_ptr,
            cos_ptr,
            sin_ptr,
            out_ptr,
            first + index * HEADS,
            n_tokens,
            eps,
            OFFSET,
            ROUND,
            NORM_FIRST,
            HEADS,
            HALF,
            ROWS,
            BLOCK,
        )
        sum_a, sum_b = sum_a + a, sum_b + b
    return sum_a, sum_b


@kernel
def _queries_and_keys(
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    dq_ptr: tl.tensor,
    dk_ptr: tl.tensor,
    q_weight_ptr: tl.tensor,
    k_weight_ptr: tl.tensor,
    cos_ptr: tl.tensor,
    sin_ptr: tl.tensor,
    q_out_ptr: tl.tensor,
    k_out_ptr: tl.tensor,
    partial_ptr: tl.tensor,
    n_tokens: tl.tensor,
    eps: tl.tensor,
    OFFSET: tl.constexpr,
    ROUND: tl.constexpr,
    NORM_FIRST: tl.constexpr,
    Q_HEADS: tl.constexpr,
    K_HEADS: tl.constexpr,
    HALF: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    TILES: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """A program takes TILES tiles. Those for the same tokens' queries and keys are neighbours, and share the tables."""
    group, member = tl.program_id(0) // (Q_HEADS + K_HEADS), tl.program_id(0) % (Q_HEADS + K_HEADS)
    wait_for_inputs(OVERLAP)
    if member < Q_HEADS:
        sum_a, sum_b = _tiles(
            q_ptr,
            dq_ptr,
            q_weight_ptr,
            cos_ptr,
            sin_ptr,
            q_out_ptr,
            group * TILES * Q_HEADS + member,
            n_tokens,
            eps,
            OFFSET,
            ROUND,
            NORM_FIRST,
            Q_HEADS,
            HALF,
            ROWS,
            BLOCK,
            TILES,
        )
    else:
        sum_a, sum_b = _tiles(
            k_ptr,
            dk_ptr,
            k_weight_ptr,
            cos_ptr,
            sin_ptr,
            k_out_ptr,
            group * TILES * K_HEADS + member - Q_HEADS,
            n_tokens,
            eps,
            OFFSET,
            ROUND,
            NORM_FIRST,
            K_HEADS,
            HALF,
            ROWS,
            BLOCK,
            TILES,
        )
    if partial_ptr is not None:
        columns = tl.arange(0, BLOCK)[None, :]
        partial_ptr += tl.program_id(0).to(tl.int64) * (2 * HALF) + columns
        tl.store(partial_ptr, tl.sum(sum_a, 0, keep_dims=True), mask=columns < HALF)
        tl.store(partial_ptr + HALF, tl.sum(sum_b, 0, keep_dims=True), mask=columns < HALF)


@operator
def _rope(
    q: Tensor | None,
    k: Tensor | None,
    dq: Tensor | None,
    dk: Tensor | None,
    q_weight: Tensor | None,
    k_weight: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    eps: float,
    offset: float,
    round_first: bool,
    norm_first: bool,
    trained: bool,
) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
    """The outputs or, given `dq` and `dk`, the gradients of both inputs and both weights."""
    q_out, k_out = map(torch.empty_like, [x for x in (q, k, dq, dk) if x is not None][:2])
    q_heads, k_heads, half = q_out.shape[-2], k_out.shape[-2], cos.shape[-1]
    n_tokens = cos.numel() // half
    name = "rope_backward" if trained else "rope"
    (rows, _, warps), tile = tiles.row_tile(name, 2 * half, cos.device), tiles.ROW_TILES[name]
    groups = cdiv(n_tokens, rows * tile.turns)
    partial = cos.new_empty(groups, q_heads + k_heads, 2 * half, dtype=torch.float32) if trained else None
    launch(
        _queries_and_keys,
        (groups * (q_heads + k_heads),),
        cos,
        q,
        k,
        dq,
        dk,
        q_weight,
        k_weight,
        cos,
        sin,
        q_out,
        k_out,
        partial,
        n_tokens,
        eps,
        offset,
        round_first,
        norm_first,
        q_heads,
        k_heads,
        half,
        rows,
        next_power_of_2(half),
        tile.turns,
        num_warps=warps,
        **overlapping(cos),
    )
    if partial is None:
        return q_out, k_out, None, None
    by_head = column_sums(partial, torch.float32)
    return q_out, k_out, by_head[:q_heads].sum(0), by_head[q_heads:].sum(0)


class _Rope(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        q_weight: Tensor | None,
        k_weight: Tensor | None,
        cos: Tensor,
        sin: Tensor,
        options: Options,
    ) -> tuple[Tensor, Tensor]:
        inputs = (None, None) if q_weight is None else (q, k)  # a rotation's gradient does not depend on its input
        ctx.save_for_backward(*inputs, q_weight, k_weight, cos, sin)
        ctx.options = options
        return _rope(q, k, None, None, q_weight, k_weight, cos, sin, *options, False)[:2]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dq: Tensor, dk: Tensor) -> tuple[Tensor | None, ...]:
        q, k, q_weight, k_weight, cos, sin = ctx.saved_tensors
        trained = ctx.needs_input_grad[2] or ctx.needs_input_grad[3]
        options: Options = ctx.options
        grads = _rope(q, k, dq.contiguous(), dk.contiguous(), q_weight, k_weight, cos, sin, *options, trained)
        return *grads, None, None, None


def _fused_rope(
    q: Tensor, k: Tensor, q_weight: Tensor | None, k_weight: Tensor | None, cos: Tensor, sin: Tensor, options: Options
) -> tuple[Tensor, Tensor]:
    outputs = _Rope.apply(q, k, q_weight, k_weight, cos, sin, options)
    # Without a norm here or just before, recomputing would only swap the outputs for the inputs.
    if labels.recomputes("norm") and (q_weight is not None or labels.is_labelled(q)):
        labels.label(outputs, _rope, q, k, None, None, q_weight, k_weight, cos, sin, *options, False)
    return outputs


def _tables(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """`cos` and `sin` with one row for each token."""
    if q.ndim < 3 or q.shape[:-2] != k.shape[:-2] or q.shape[-1] != k.shape[-1] or q.shape[-1] % 2:
        raise ValueError(
            f"q and k must be [..., tokens, heads, even head size] alike, not {tuple(q.shape)} and {tuple(k.shape)}"
        )
    shape = (*q.shape[:-2], q.shape[-1] // 2)
    if cos.shape != sin.shape or cos.shape[-2:] != shape[-2:]:
        raise ValueError(f"cos and sin must have shape {shape}, not {tuple(cos.shape)} and {tuple(sin.shape)}")
    if cos.requires_grad or sin.requires_grad:
        raise ValueError("cos and sin get no gradient here; detach them")
    if cos.shape != shape:
        cos, sin = cos.expand(shape), sin.expand(shape)
    return cos.contiguous(), sin.contiguous()


def rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """Rotates channel i with channel i + d/2. `q`, `k`: [..., tokens, heads, d]. `cos`, `sin`: [..., tokens, d/2]."""
    cos, sin = _tables(q, k, cos, sin)
    if use_triton(q):
        return _fused_rope(q.contiguous(), k.contiguous(), None, None, cos, sin, NO_NORM)
    return rope_reference(q, cos, sin), rope_reference(k, cos, sin)


def qk_norm_rope(
    q: Tensor,
    k: Tensor,
    q_weight: Tensor,
    k_weight: Tensor,
    cos: Tensor,
    sin: Tensor,
    eps: float = 1e-6,
    *,
    offset: float = 0.0,
    casting: Casting = "llama",
    norm_first: bool = True,
) -> tuple[Tensor, Tensor]:
    """`rms_norm` of each head, then `rope`; or the reverse, without `norm_first`. The weights are [d]."""
    cos, sin = _tables(q, k, cos, sin)
    check_shapes(q, None, q_weight)
    check_shapes(k, None, k_weight)
    if casting not in ("llama", "gemma"):
        raise ValueError(f"casting is {casting!r}; it must be 'llama' or 'gemma'")
    if use_triton(q):
        q, k, q_weight, k_weight = (x.contiguous() for x in (q, k, q_weight, k_weight))
        options = float(eps), float(offset), casting == "llama", norm_first
        return _fused_rope(q, k, q_weight, k_weight, cos, sin, options)
    return (
        norm_rope_reference(q, q_weight, cos, sin, eps, offset=offset, casting=casting, norm_first=norm_first),
        norm_rope_reference(k, k_weight, cos, sin, eps, offset=offset, casting=casting, norm_first=norm_first),
    )
