"""Attention of one new token a row over a KV cache, to which it is written. Every length is read on the device.

A row's token at position p lives in slot p % slots. So a cache with as many slots as the window is a ring buffer:
the new token replaces the one that has just left the window.
"""

from __future__ import annotations

import torch
from torch import Tensor

from liger_models.kernels.runtime import launch, next_power_of_2, tiles, upcast, use_triton
from liger_models.kernels.runtime.language import LOG2_E, LOWEST, cast, dot, kernel, load, store, tl


def decode_attention_reference(
    q: Tensor, k: Tensor, v: Tensor, keys: Tensor, values: Tensor, lengths: Tensor, scale: float, sinks: Tensor | None
) -> Tensor:
    rows, slots = torch.arange(len(q), device=q.device), keys.shape[1]
    keys[rows, lengths % slots], values[rows, lengths % slots] = k.to(keys.dtype), v.to(values.dtype)
    used = min(int(lengths.max()) + 1, slots)
    grouped = upcast(q).unflatten(1, (k.shape[1], -1))  # [rows, key heads, group, d]
    scores = grouped @ upcast(keys[:, :used]).permute(0, 2, 3, 1) * scale
    scores = scores.masked_fill(torch.arange(used, device=q.device) > lengths[:, None, None, None], -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.view(k.shape[1], -1, 1).expand(len(q), -1, -1, -1)], dim=-1)
    return (scores.softmax(-1)[..., :used] @ upcast(values[:, :used]).transpose(1, 2)).flatten(1, 2).to(q.dtype)


@kernel
def _attend_to_split(
    q_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    values_ptr: tl.tensor,
    lengths_ptr: tl.tensor,
    parts_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    scale: tl.tensor,
    n_slots: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    SPLITS: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """The query heads of one key head, over one of SPLITS key splits of the cached tokens."""
    row, kv_head, split = tl.program_id(0) // KV_HEADS, tl.program_id(0) % KV_HEADS, tl.program_id(1)
    length = tl.load(lengths_ptr + row).to(tl.int32)
    filled = tl.minimum(length, n_slots)
    split_size = tl.cdiv(filled, SPLITS * STEP) * STEP
    members, columns = tl.arange(0, ROWS), tl.arange(0, WIDTH)[None, :]
    heads, mask = tl.program_id(0) * GROUP + members, (members < GROUP)[:, None] & (columns < SIZE)
    q = tl.load(q_ptr + heads[:, None] * SIZE + columns, mask=mask, other=0.0)

    running_max, total = tl.full((ROWS,), LOWEST, tl.float32), tl.zeros((ROWS,), tl.float32)
    out = tl.zeros((ROWS, WIDTH), tl.float32)
    for start in range(split * split_size, tl.minimum((split + 1) * split_size, filled), STEP):
        slots = start + tl.arange(0, STEP)
        visible = (slots < filled) & (slots != length % n_slots)
        at = ((row.to(tl.int64) * n_slots + slots[:, None]) * KV_HEADS + kv_head) * SIZE + columns
        k = tl.load(keys_ptr + at, mask=visible[:, None] & (columns < SIZE), other=0.0).to(q.dtype)
        v = tl.load(values_ptr + at, mask=visible[:, None] & (columns < SIZE), other=0.0).to(q.dtype)
        scores = tl.where(visible[None, :], dot(q, k.T) * (scale * LOG2_E), float("-inf"))
        new_max = tl.maximum(running_max, tl.max(scores, 1))
        weights, rescale = tl.exp2(scores - new_max[:, None]), tl.exp2(running_max - new_max)
        running_max, total = new_max, total * rescale + tl.sum(weights, 1)
        out = dot(cast(weights, q.dtype), v, out * rescale[:, None])

    total = tl.maximum(total, 1e-30)  # a split may be empty
    tl.store(parts_ptr + (heads[:, None] * SPLITS + split) * SIZE + columns, out / total[:, None], mask=mask)
    tl.store(lse_ptr + heads * SPLITS + split, running_max + tl.log2(total), mask=members < GROUP)


@kernel
def _join_splits(
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    values_ptr: tl.tensor,
    lengths_ptr: tl.tensor,
    sinks_ptr: tl.tensor,
    parts_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    out_ptr: tl.tensor,
    scale: tl.tensor,
    n_slots: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    SPLITS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """One query head: combines the splits, the new token and the sink, and writes the new token into the cache."""
    head, columns, splits = tl.program_id(0), tl.arange(0, WIDTH), tl.arange(0, SPLITS)
    mask, new = columns < SIZE, head // GROUP * SIZE + columns
    k, v = load(k_ptr + new, mask), load(v_ptr + new, mask)
    own = tl.sum(load(q_ptr + head * SIZE + columns, mask) * k) * (scale * LOG2_E)
    lse, sink = tl.load(lse_ptr + head * SPLITS + splits), LOWEST
    if sinks_ptr is not None:
        sink = tl.load(sinks_ptr + head % (KV_HEADS * GROUP)).to(tl.float32) * LOG2_E
    new_max = tl.maximum(tl.maximum(own, sink), tl.max(lse))
    weights, own = tl.exp2(lse - new_max), tl.exp2(own - new_max)
    parts = load(parts_ptr + (head * SPLITS + splits[:, None]) * SIZE + columns[None, :], mask[None, :])
    out = (tl.sum(parts * weights[:, None], 0) + own * v) / (tl.sum(weights) + own + tl.exp2(-new_max + sink))
    store(out_ptr + head * SIZE + columns, out, mask)

    if head % GROUP == 0:
        row, kv_head = head // (KV_HEADS * GROUP), head // GROUP % KV_HEADS
        at = ((row.to(tl.int64) * n_slots + tl.load(lengths_ptr + row) % n_slots) * KV_HEADS + kv_head) * SIZE + columns
        store(keys_ptr + at, k, mask)
        store(values_ptr + at, v, mask)


@torch.no_grad()
def decode_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    keys: Tensor,
    values: Tensor,
    lengths: Tensor,
    *,
    scale: float,
    sinks: Tensor | None = None,
) -> Tensor:
    """`q` [rows, heads, d] attends to the `lengths` [rows] earlier tokens and to `k`, `v` [rows, key heads, d].

    Those two are written into the contiguous `keys` and `values` [rows, slots, key heads, d]. There is no gradient.
    """
    if not use_triton(q):
        return decode_attention_reference(q, k, v, keys, values, lengths, scale, sinks)
    (rows, heads, size), (_, n_slots, kv_heads, _) = q.shape, keys.shape
    q, k, v = q.contiguous(), k.contiguous(), v.contiguous()
    group, width = heads // kv_heads, max(16, next_power_of_2(size))
    # A few rows would leave most of the GPU idle, so their keys are split among programs.
    splits = min(32, next_power_of_2(2 * tiles.platform(q.device).processors // (rows * kv_heads)))
    parts, lse = (q.new_empty(rows, heads, splits, *rest, dtype=torch.float32) for rest in ([size], []))
    out, shape, tile = torch.empty_like(q), (kv_heads, group, size, splits), tiles.matmul_tile("decode", q, width)
    launch(
        _attend_to_split,
        (rows * kv_heads, splits),
        q,
        q,
        keys,
        values,
        lengths,
        parts,
        lse,
        scale,
        n_slots,
        *shape,
        max(16, next_power_of_2(group)),
        tile.step,
        width,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    launch(
        _join_splits,
        (rows * heads,),
        q,
        q,
        k,
        v,
        keys,
        values,
        lengths,
        sinks,
        parts,
        lse,
        out,
        scale,
        n_slots,
        *shape,
        width,
    )
    return out
