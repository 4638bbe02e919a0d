"""Attention of one new token a row over a paged KV cache, to which it is written. Every length is read on the device.

The work is a list of splits, each a range of keys for one row or for adjacent rows that share those keys. So a long
row is spread over the GPU, and a prompt is read once for its group of answers. A second kernel joins a row's splits.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from liger_models.kernels.runtime import launch, next_power_of_2, overlapping, tiles, upcast, use_triton
from liger_models.kernels.runtime.language import (
    LOG2_E,
    LOWEST,
    cast,
    dot,
    kernel,
    load,
    store,
    tl,
    wait_for_inputs,
)

SPLIT_FIELDS = tl.constexpr(6)  # first row, rows, the start of a block table, first key, past-the-last key, part


class DecodePlan(NamedTuple):
    """Int32 tensors, which a CUDA graph reads anew in each replay. `plan_splits` makes `splits` and `parts`."""

    lengths: Tensor  # [rows]: the cached tokens, which is the new token's position
    starts: Tensor  # [rows]: where each row's block table begins in `tables`
    tables: Tensor  # the page of each page-sized block of tokens
    splits: Tensor  # [splits, SPLIT_FIELDS]; one with 0 rows is skipped
    parts: Tensor  # [rows]: how many splits each row is in
    most_parts: int
    window: int | None


def rows_per_split(group: int) -> int:
    """How many rows fit one query tile, if `group` query heads share a key head."""
    return max(16, next_power_of_2(group)) // group


def decode_attention_reference(
    q: Tensor, k: Tensor, v: Tensor, pages: Tensor, plan: DecodePlan, scale: float, sinks: Tensor | None
) -> Tensor:
    size, lengths, starts = pages.shape[3], plan.lengths.long()[:, None], plan.starts.long()[:, None]
    pages[plan.tables[starts + lengths // size][:, 0], :, :, lengths[:, 0] % size] = torch.stack([k, v], 2).to(pages)
    seen = min(int(lengths.max()) + 1, plan.window or 2**31)
    positions = lengths - torch.arange(seen, device=q.device)  # [rows, seen], and negative before a row's start
    at = positions.clamp(min=0)
    keys, values = upcast(pages[plan.tables[starts + at // size], :, :, at % size]).transpose(1, 2).unbind(3)
    scores = upcast(q).unflatten(1, (k.shape[1], -1)) @ keys.mT * scale  # [rows, key heads, group, seen]
    scores = scores.masked_fill(positions[:, None, None] < 0, -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.view(k.shape[1], -1, 1).expand(len(q), -1, -1, -1)], dim=-1)
    return (scores.softmax(-1)[..., :seen] @ values).flatten(1, 2).to(q.dtype)


@kernel
def _attend_to_split(
    q_ptr: tl.tensor,
    pages_ptr: tl.tensor,
    address_ptr: tl.tensor,
    lengths_ptr: tl.tensor,
    tables_ptr: tl.tensor,
    splits_ptr: tl.tensor,
    parts_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    scale: tl.tensor,
    n_parts: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    PAGE: tl.constexpr,
    WINDOW: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
    WIDTH: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """One split, for the query heads of one key head."""
    split, kv_head = splits_ptr + tl.program_id(0) // KV_HEADS * SPLIT_FIELDS, tl.program_id(0) % KV_HEADS
    pages_ptr = tl.multiple_of(tl.load(address_ptr).to(pages_ptr.dtype), 16)
    row, count, table = tl.load(split), tl.load(split + 1), tables_ptr + tl.load(split + 2)
    low, high, part = tl.load(split + 3), tl.load(split + 4), tl.load(split + 5)
    if count == 0:
        return
    members, columns, steps = tl.arange(0, ROWS), tl.arange(0, WIDTH)[None, :], tl.arange(0, STEP)
    rows, real = row + members // GROUP, members < count * GROUP
    heads, mask = (rows * KV_HEADS + kv_head) * GROUP + members % GROUP, real[:, None] & (columns < SIZE)
    high = tl.minimum(high, tl.load(lengths_ptr + row))
    if WINDOW is not None:
        first = tl.load(lengths_ptr + rows, mask=real, other=1 << 30) - (WINDOW - 1)
        low = tl.maximum(low, tl.min(first))
    wait_for_inputs(OVERLAP)
    q = tl.load(q_ptr + heads[:, None] * SIZE + columns, mask=mask, other=0.0)

    running_max, total = tl.full((ROWS,), LOWEST, tl.float32), tl.zeros((ROWS,), tl.float32)
    out = tl.zeros((ROWS, WIDTH), tl.float32)
    for start in range(low // STEP * STEP, high, STEP):
        page, keys = tl.load(table + start // PAGE).to(tl.int64), start + steps
        inside = (keys >= low) & (keys < high)
        at = pages_ptr + ((page * KV_HEADS + kv_head) * (2 * PAGE) + start % PAGE) * SIZE
        at += steps[:, None] * SIZE + columns
        k = tl.load(at, mask=inside[:, None] & (columns < SIZE), other=0.0).to(q.dtype)
        v = tl.load(at + PAGE * SIZE, mask=inside[:, None] & (columns < SIZE), other=0.0).to(q.dtype)
        scores = tl.where(inside[None, :], dot(q, k.T) * (scale * LOG2_E), float("-inf"))
        if WINDOW is not None:
            scores = tl.where(keys[None, :] >= first[:, None], scores, float("-inf"))
        new_max = tl.maximum(running_max, tl.max(scores, 1))
        weights, rescale = tl.exp2(scores - new_max[:, None]), tl.exp2(running_max - new_max)
        running_max, total = new_max, total * rescale + tl.sum(weights, 1)
        out = dot(cast(weights, q.dtype), v, out * rescale[:, None])

    total = tl.maximum(total, 1e-30)  # a split may be empty
    tl.store(parts_ptr + (heads[:, None] * n_parts + part) * SIZE + columns, out / total[:, None], mask=mask)
    tl.store(lse_ptr + heads * n_parts + part, running_max + tl.log2(total), mask=real)


@kernel
def _join_splits(
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    pages_ptr: tl.tensor,
    address_ptr: tl.tensor,
    lengths_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    tables_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    sinks_ptr: tl.tensor,
    parts_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    out_ptr: tl.tensor,
    scale: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    PAGE: tl.constexpr,
    PARTS: tl.constexpr,
    WIDTH: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """One query head: combines the splits, the new token and the sink, and writes the new token into the cache."""
    head, columns, parts = tl.program_id(0), tl.arange(0, WIDTH), tl.arange(0, PARTS)
    row, mask, new = head // (KV_HEADS * GROUP), columns < SIZE, head // GROUP * SIZE + columns
    pages_ptr = tl.multiple_of(tl.load(address_ptr).to(pages_ptr.dtype), 16)
    used, length, table = parts < tl.load(counts_ptr + row), tl.load(lengths_ptr + row), tl.load(starts_ptr + row)
    page = tl.load(tables_ptr + table + length // PAGE).to(tl.int64)
    wait_for_inputs(OVERLAP)
    q, k, v = load(q_ptr + head * SIZE + columns, mask), load(k_ptr + new, mask), load(v_ptr + new, mask)
    lse, sink = tl.load(lse_ptr + head * PARTS + parts, mask=used, other=LOWEST), LOWEST
    outs = load(parts_ptr + (head * PARTS + parts[:, None]) * SIZE + columns[None, :], used[:, None] & mask[None, :])
    if sinks_ptr is not None:
        sink = tl.load(sinks_ptr + head % (KV_HEADS * GROUP)).to(tl.float32) * LOG2_E
    own = tl.sum(q * k) * (scale * LOG2_E)
    new_max = tl.maximum(tl.maximum(own, sink), tl.max(lse))
    weights, own = tl.exp2(lse - new_max), tl.exp2(own - new_max)
    out = (tl.sum(outs * weights[:, None], 0) + own * v) / (tl.sum(weights) + own + tl.exp2(-new_max + sink))
    store(out_ptr + head * SIZE + columns, out, mask)

    if head % GROUP == 0:
        at = pages_ptr + ((page * KV_HEADS + head // GROUP % KV_HEADS) * (2 * PAGE) + length % PAGE) * SIZE + columns
        store(at, k, mask)
        store(at + PAGE * SIZE, v, mask)


@torch.no_grad()
def decode_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    pages: Tensor,
    address: Tensor,
    plan: DecodePlan,
    *,
    scale: float,
    sinks: Tensor | None = None,
) -> Tensor:
    """`q` [rows, heads, d] attends to each row's cached tokens and to `k`, `v` [rows, key heads, d].

    Those two are written into the contiguous `pages` [pages, key heads, 2, page size, d]. The kernels find the pages
    through `address`, an int64 that holds their `data_ptr`, so that a CUDA graph outlives them. There is no gradient.
    """
    if not use_triton(q):
        return decode_attention_reference(q, k, v, pages, plan, scale, sinks)
    (rows, heads, size), (_, kv_heads, _, page, _) = q.shape, pages.shape
    q, k, v = q.contiguous(), k.contiguous(), v.contiguous()
    group, width = heads // kv_heads, max(16, next_power_of_2(size))
    parts, lse = (q.new_empty(rows, heads, plan.most_parts, *rest, dtype=torch.float32) for rest in ([size], []))
    out, shape, tile = torch.empty_like(q), (kv_heads, group, size, page), tiles.matmul_tile("decode", q, width)
    launch(
        _attend_to_split,
        (len(plan.splits) * kv_heads,),
        q,
        q,
        pages,
        address,
        plan.lengths,
        plan.tables,
        plan.splits,
        parts,
        lse,
        scale,
        plan.most_parts,
        *shape,
        plan.window,
        max(16, next_power_of_2(group)),
        min(tile.step, page),
        width,
        num_warps=tile.warps,
        num_stages=tile.stages,
        **overlapping(q),
    )
    launch(
        _join_splits,
        (rows * heads,),
        q,
        q,
        k,
        v,
        pages,
        address,
        plan.lengths,
        plan.starts,
        plan.tables,
        plan.parts,
        sinks,
        parts,
        lse,
        out,
        scale,
        *shape,
        plan.most_parts,
        width,
        num_warps=min(4, max(1, plan.most_parts * width // 1024)),
        **overlapping(q),
    )
    return out
