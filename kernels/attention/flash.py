"""Flash attention over `spans`: packed documents, shared prefixes, windows, bidirectional blocks, sinks and dropout."""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from liger_models.kernels.attention import flash_triton
from liger_models.kernels.attention.flash_triton import tiled
from liger_models.kernels.attention.spans import PLAIN_ROWS, TREE_ROWS, WINDOWED_TREE_ROWS
from liger_models.kernels.runtime import (
    autocast,
    cdiv,
    has_no_data,
    launch,
    next_power_of_2,
    operator,
    tiles,
    upcast,
    use_triton,
)
from liger_models.kernels.runtime.noise import scramble_reference

REFERENCE_ROWS = 128


def attention_reference(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    spans: Tensor,
    scale: float,
    sinks: Tensor | None = None,
    dropout: float = 0.0,
    seed: Tensor | None = None,
) -> Tensor:
    tokens, heads, _ = q.shape
    index = torch.arange(tokens, device=q.device)
    k, v = (upcast(x).repeat_interleave(heads // x.shape[1], dim=1).transpose(0, 1) for x in (k, v))
    whole = not tokens or torch.compiler.is_compiling()  # reading where a block's keys lie would break the graph
    outputs = []
    for rows in [slice(None)] if whole else [slice(i, i + REFERENCE_ROWS) for i in range(0, tokens, REFERENCE_ROWS)]:
        first, end = spans[0, rows, None], spans[1, rows, None]
        keys = slice(None) if whole else slice(int(first.min()), int(end[-1]))
        scores = upcast(q[rows]).transpose(0, 1) @ k[:, keys].mT * scale  # [heads, rows, keys]
        hidden = (index[keys] < first) | (index[keys] >= end) | (index[rows, None] >= spans[3, keys])
        scores = scores.masked_fill(hidden, -torch.inf)
        if sinks is None:
            weights = scores.softmax(-1)
        else:
            sink = sinks.to(scores.dtype)[:, None, None].expand(-1, scores.shape[1], 1)
            weights = torch.cat([scores, sink], dim=-1).softmax(-1)[..., :-1]
        if seed is not None:
            query = index[rows, None] * heads + torch.arange(heads, device=q.device)[:, None, None]
            draw = scramble_reference(scramble_reference(query ^ seed) + index[keys]) >> 8
            weights = weights * (draw >= int(dropout * 2**24)) / (1 - dropout)
        outputs.append((weights @ v[:, keys]).transpose(0, 1).to(q.dtype))
    return torch.cat(outputs)


def _variant(spans: Tensor) -> dict[str, bool]:
    """Trees have kernels of their own, so that plain documents pay nothing for them."""
    return {"TREE": len(spans) > PLAIN_ROWS, "WINDOWED": len(spans) == WINDOWED_TREE_ROWS}


def _run(
    kernel: Any,
    name: str,
    parts: tuple[int, int],
    owned: list[Tensor | None],
    looped: list[Tensor],
    *rest: Any,
    **constants: Any,
) -> None:
    """Launches `parts` programs for each tile of the `owned` tensors. Each loops over tiles of the `looped` ones."""
    like = looped[0]
    if has_no_data(like):
        return
    tokens, _, width = like.shape
    tile = tiles.matmul_tile(name, like, width)
    # Where an owned tile has the shape of the scores, ptxas 12.8 gives both the same registers, and results are wrong.
    registers = tile.registers and width > tile.step
    launch(
        kernel,
        (cdiv(tokens, tile.rows) * parts[0], parts[1]),
        like,
        *[None if x is None else tiled(x, tile.rows, registers) for x in owned],
        *[tiled(x, tile.step) for x in looped],
        *rest,
        tokens,
        **constants,
        ROWS=tile.rows,
        STEP=tile.step,
        WIDTH=width,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )


@operator
def _attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    spans: Tensor,
    scale: float,
    sinks: Tensor | None,
    dropout: float,
    seed: Tensor | None,
) -> tuple[Tensor, Tensor]:
    tokens, heads, kv_heads = q.shape[0], q.shape[1], k.shape[1]
    out, lse = torch.empty_like(q), q.new_zeros(heads, cdiv(tokens, 128) * 128, dtype=torch.float32)
    _run(
        flash_triton.forward,
        "attention",
        (heads // kv_heads, kv_heads),
        [q, out],
        [k, v],
        spans,
        sinks,
        lse,
        seed,
        scale,
        HEADS=heads,
        GROUP=heads // kv_heads,
        DROPOUT=dropout,
        **_variant(spans),
    )
    return out, lse


def key_splits(kv_heads: int, group: int) -> int:
    """Among how many programs a key head's query heads are split, so that few key heads still fill the GPU."""
    return next(n for n in range(1, group + 1) if group % n == 0 and (n * kv_heads >= tiles.KEY_PROGRAMS or n == group))


@operator
def _attention_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    spans: Tensor,
    scale: float,
    dropout: float,
    seed: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    (tokens, heads, size), kv_heads = q.shape, k.shape[1]
    group, dout = heads // kv_heads, _aligned(dout)
    dq, delta = torch.empty_like(q), torch.zeros_like(lse)
    shared = spans, lse, delta, seed, scale
    constants = {"HEADS": heads, "GROUP": group, "DROPOUT": dropout, **_variant(spans)}
    _run(
        flash_triton.query_grads,
        "attention_dq",
        (group, kv_heads),
        [q, out, dout, dq],
        [k, v],
        *shared,
        **constants,
    )

    splits = key_splits(kv_heads, group)
    dk, dv = (k.new_empty(tokens, kv_heads * splits, size) for _ in range(2))
    # Above 128 channels, two accumulators do not fit in the registers, so each gradient gets its own pass.
    passes: list[list[Tensor | None]] = [[k, v, dk, dv]] if size <= 128 else [[k, v, dk, None], [k, None, None, dv]]
    for owned in passes:
        _run(
            flash_triton.key_grads,
            "attention_dkv",
            (splits, kv_heads),
            owned,
            [q, dout],
            *shared,
            SPLITS=splits,
            **constants,
        )
    if splits > 1:
        dk, dv = (x.view(tokens, kv_heads, splits, size).sum(2) for x in (dk, dv))
    return dq, dk, dv, delta


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        sinks: Tensor | None,
        spans: Tensor,
        scale: float,
        dropout: float,
        seed: Tensor | None,
    ) -> Tensor:
        out, lse = _attention(q, k, v, spans, scale, sinks, dropout, seed)
        ctx.save_for_backward(q, k, v, out, lse, spans, sinks, seed)
        ctx.scale, ctx.dropout = scale, dropout
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, out, lse, spans, sinks, seed = ctx.saved_tensors
        dq, dk, dv, delta = _attention_backward(dout, q, k, v, out, lse, spans, ctx.scale, ctx.dropout, seed)
        dsinks = None
        if ctx.needs_input_grad[3]:  # a sink is a key whose value is 0
            sink_weights = torch.exp2(sinks.float()[:, None] / math.log(2) - lse[:, : q.shape[0]])
            dsinks = -(sink_weights * delta[:, : q.shape[0]]).sum(1)
        return dq, dk, dv, dsinks, None, None, None, None


def _aligned(x: Tensor) -> Tensor:
    """Contiguous and on a 16-byte boundary, as tensor descriptors need."""
    return x.contiguous() if x.storage_offset() % 8 == 0 else x.clone(memory_format=torch.contiguous_format)


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    spans: Tensor,
    *,
    scale: float | None = None,
    sinks: Tensor | None = None,
    dropout: float = 0.0,
) -> Tensor:
    """`q`: [tokens, heads, d]. `k`, `v`: [tokens, key heads, d]. `spans` comes from `attention_spans`.

    `sinks` [heads] are logits that join each softmax unscaled, with a value of 0.
    """
    if q.ndim != 3 or k.shape != v.shape or k.shape[::2] != q.shape[::2] or q.shape[1] % k.shape[1]:
        raise ValueError(f"q {tuple(q.shape)}, k {tuple(k.shape)} and v {tuple(v.shape)} do not fit together")
    tokens, _, size = q.shape
    if spans.shape not in ((PLAIN_ROWS, tokens), (TREE_ROWS, tokens), (WINDOWED_TREE_ROWS, tokens)):
        raise ValueError(f"spans must have shape (4, {tokens}), not {tuple(spans.shape)}")
    scale = size**-0.5 if scale is None else float(scale)
    if scale <= 0 or not 0 <= dropout < 1:
        raise ValueError(f"scale ({scale}) must be positive, and dropout ({dropout}) at least 0 and below 1")
    seed = torch.randint(2**31, (), device=q.device) if dropout else None
    q, k, v = autocast(q), autocast(k), autocast(v)
    if not use_triton(q) or tokens == 0:
        return attention_reference(q, k, v, spans, scale, sinks, dropout, seed)
    if padding := max(16, next_power_of_2(size)) - size:
        q, k, v = (F.pad(x, (0, padding)) for x in (q, k, v))
    q, k, v = (x.contiguous() if torch.compiler.is_compiling() else _aligned(x) for x in (q, k, v))
    out = _Attention.apply(
        q, k, v, None if sinks is None else sinks.contiguous(), spans.int().contiguous(), scale, float(dropout), seed
    )
    return out[..., :size] if padding else out


def suits_dense_attention(x: Tensor) -> bool:
    """Whether torch has a kernel for `x` that builds no length × length scores."""
    return not x.is_meta and (not x.is_cuda or autocast(x[:0]).element_size() == 2)


def dense_attention(
    q: Tensor, k: Tensor, v: Tensor, rows: int, *, causal: bool, scale: float | None = None, dropout: float = 0.0
) -> Tensor:
    """As `attention`, for `rows` whole sequences of one length. This is cuDNN's best case, so torch runs it."""
    q, k, v = (x.unflatten(0, (rows, -1)).transpose(1, 2) for x in (q, k, v))
    out = F.scaled_dot_product_attention(q, k, v, dropout_p=dropout, is_causal=causal, scale=scale, enable_gqa=True)
    return out.transpose(1, 2).flatten(0, 1)
