"""The Triton kernels of `attention`.

A program owns ROWS tokens of one head and loops over the tokens that any of them is paired with, STEP at a time.
Only blocks at the edge of that range are masked. Backward uses no atomics, so it is deterministic.
In a TREE, a tile of queries loops over each segment of keys that it descends from, and skips the other branches.
A WINDOWED tree's queries may see earlier keys than the queries before them do.
`lse` (base 2) and `delta` are [heads, tokens padded to 128]. Descriptors read 0 beyond a tensor, and write nothing.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor

from liger_models.kernels.attention.spans import LOOKAHEAD
from liger_models.kernels.runtime.language import LOG2_E, LOWEST, cast, dot, jit, kernel, tl
from liger_models.kernels.runtime.noise import scramble

_LOOKAHEAD = tl.constexpr(LOOKAHEAD)


def tiled(x: Tensor, rows: int, registers: bool = False) -> Any:
    """A descriptor that moves `rows` tokens of one head of the contiguous `x` [tokens, heads, d].

    Triton keeps a left operand in shared memory if it comes straight from a load, and in registers if it is reshaped
    first. So two axes choose the former and three the latter.
    """
    from triton.tools.tensor_descriptor import TensorDescriptor

    tokens, heads, size = x.shape
    if registers:
        return TensorDescriptor(x, [tokens, heads, size], [heads * size, size, 1], [rows, 1, size])
    return TensorDescriptor(x, [tokens, heads * size], [heads * size, 1], [rows, size])


@jit
def _read(tensor: tl.tensor, token: tl.tensor, head: tl.tensor, ROWS: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    if len(tensor.block_shape) == 2:
        x = tensor.load([token, head * WIDTH])
    else:
        x = tensor.load([token, head, 0]).reshape(ROWS, WIDTH)
    return x


@jit
def _write(tensor: tl.tensor, token: tl.tensor, head: tl.tensor, x: tl.tensor) -> None:
    if len(tensor.block_shape) == 2:
        tensor.store([token, head * x.shape[1]], cast(x, tensor.dtype))
    else:
        tensor.store([token, head, 0], cast(x, tensor.dtype).reshape(x.shape[0], 1, x.shape[1]))


@jit
def _range(
    spans_ptr: tl.tensor, start: tl.tensor, n_tokens: tl.tensor, ROWS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Each row's span as `first` and `end`; the union of the rows' spans; and their intersection."""
    rows, last = tl.minimum(start + tl.arange(0, ROWS), n_tokens - 1), tl.minimum(start + ROWS, n_tokens) - 1
    ends_ptr = spans_ptr + n_tokens
    first, end = tl.load(spans_ptr + rows), tl.load(ends_ptr + rows)
    low, high = tl.load(spans_ptr + start), tl.load(ends_ptr + last)
    return first, end, low, high, tl.load(spans_ptr + last), tl.load(ends_ptr + start)


@jit
def _extremes(
    least_ptr: tl.tensor, start: tl.tensor, n_tokens: tl.tensor, ROWS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """A tile's least and greatest bound. A reduction would give the same, but not in uniform registers, and spill."""
    least, greatest = n_tokens, 0
    for offset in tl.static_range(0, ROWS, _LOOKAHEAD):
        token_ptr = least_ptr + tl.minimum(start + offset, n_tokens - 1)
        least, greatest = tl.minimum(least, tl.load(token_ptr)), tl.maximum(greatest, tl.load(token_ptr + n_tokens))
    return least, greatest


@jit
def _segment(
    spans_ptr: tl.tensor, stop: tl.tensor, start: tl.tensor, n_tokens: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """For the segment that ends at `stop`: its first key, the first query that it is hidden from, and the next `stop`.

    The walk goes back through all the segments in the tile at `start`, and then through that query's ancestors.
    """
    key_ptr = spans_ptr + stop - 1
    begin, hidden_from = tl.load(key_ptr + 4 * n_tokens), tl.load(key_ptr + 5 * n_tokens)
    return begin, hidden_from, tl.where(begin > start, begin, tl.load(key_ptr + 6 * n_tokens))


@jit
def _count_segments(
    spans_ptr: tl.tensor, low: tl.tensor, stop: tl.tensor, start: tl.tensor, n_tokens: tl.tensor
) -> tl.tensor:
    count = 0
    while stop > low:
        stop, count = _segment(spans_ptr, stop, start, n_tokens)[2], count + 1
    return count


@jit
def _next_keys(
    spans_ptr: tl.tensor,
    low: tl.tensor,
    stop: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    all_end: tl.tensor,
    n_tokens: tl.tensor,
    TREE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Narrows `low`, `end` and `all_end` to the segment that ends at `stop`. Also returns the next `stop`."""
    if TREE:
        begin, hidden_from, next_stop = _segment(spans_ptr, stop, start, n_tokens)
        end = tl.where(start + tl.arange(0, end.shape[0]) < hidden_from, tl.minimum(end, stop), 0)
        all_end = tl.where(start + end.shape[0] <= hidden_from, tl.minimum(all_end, stop), 0)
        low, stop = tl.maximum(low, begin), next_stop
    return low, end, all_end, stop


@jit
def _mask(
    scores: tl.tensor, at: tl.tensor, first: tl.tensor, end: tl.tensor, all_first: tl.tensor, all_end: tl.tensor
) -> tl.tensor:
    """Sets pairs that do not attend to -inf, in the block that starts at token `at`."""
    if (at < all_first) | (at + scores.shape[1] > all_end):
        columns = tl.arange(0, scores.shape[1])[None, :]
        scores = tl.where((columns >= (first - at)[:, None]) & (columns < (end - at)[:, None]), scores, float("-inf"))
    return scores


@jit
def _dropout_scale(seed_ptr: tl.tensor, queries: tl.tensor, keys: tl.tensor, DROPOUT: tl.constexpr) -> tl.tensor:
    """Dropout's factor for each pair. `queries` numbers each head of each token."""
    draw = scramble(scramble(queries ^ tl.load(seed_ptr)) + keys.to(tl.uint32)) >> 8
    return tl.where(draw >= int(DROPOUT * 16777216), 1 / (1 - DROPOUT), 0.0)


@jit
def _query_tile(GROUP: tl.constexpr, ROWS: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Late tokens, which have the most keys, go first; heads that share keys run side by side."""
    program, kv_head = tl.num_programs(0) - 1 - tl.program_id(0), tl.program_id(1)
    return program // GROUP * ROWS, kv_head * GROUP + program % GROUP, kv_head


@kernel
def forward(
    q_tiles: tl.tensor,
    out_tiles: tl.tensor,
    k_tiles: tl.tensor,
    v_tiles: tl.tensor,
    spans_ptr: tl.tensor,
    sinks_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    seed_ptr: tl.tensor,
    scale: tl.tensor,
    n_tokens: tl.tensor,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DROPOUT: tl.constexpr,
    TREE: tl.constexpr,
    WINDOWED: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    start, head, kv_head = _query_tile(GROUP, ROWS)
    rows = start + tl.arange(0, ROWS)
    first, end, low, high, all_first, all_end = _range(spans_ptr, start, n_tokens, ROWS)
    if WINDOWED:
        low, all_first = _extremes(spans_ptr + 9 * n_tokens, start, n_tokens, ROWS)
    q = _read(q_tiles, start, head, ROWS, WIDTH)
    scale *= LOG2_E

    # The softmax starts with the sink in it. Without one, the first real key rescales this initial sum to 0.
    running_max, total = tl.full((ROWS,), LOWEST, tl.float32), tl.full((ROWS,), 1.0, tl.float32)
    if sinks_ptr is not None:
        running_max = tl.maximum(running_max, tl.load(sinks_ptr + head).to(tl.float32) * LOG2_E)
    out = tl.zeros((ROWS, WIDTH), tl.float32)
    for _ in range(_count_segments(spans_ptr, low, high, start, n_tokens) if TREE else 1):
        begin, seen_end, all_seen_end, next_high = _next_keys(spans_ptr, low, high, start, end, all_end, n_tokens, TREE)
        for at in range(begin, high, STEP):
            scores = _mask(
                dot(q, _read(k_tiles, at, kv_head, STEP, WIDTH).T), at, first, seen_end, all_first, all_seen_end
            )
            new_max = tl.maximum(running_max, tl.max(scores, 1) * scale)
            weights, rescale = tl.exp2(scores * scale - new_max[:, None]), tl.exp2(running_max - new_max)
            running_max, total = new_max, total * rescale + tl.sum(weights, 1)
            if seed_ptr is not None:
                weights *= _dropout_scale(
                    seed_ptr, rows[:, None] * HEADS + head, at + tl.arange(0, STEP)[None, :], DROPOUT
                )
            out = dot(cast(weights, q.dtype), _read(v_tiles, at, kv_head, STEP, WIDTH), out * rescale[:, None])
        high = next_high

    _write(out_tiles, start, head, out * (1 / total)[:, None])
    tl.store(lse_ptr + head * (tl.cdiv(n_tokens, 128) * 128) + rows, running_max + tl.log2(total))


@kernel
def query_grads(
    q_tiles: tl.tensor,
    out_tiles: tl.tensor,
    dout_tiles: tl.tensor,
    dq_tiles: tl.tensor,
    k_tiles: tl.tensor,
    v_tiles: tl.tensor,
    spans_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    delta_ptr: tl.tensor,
    seed_ptr: tl.tensor,
    scale: tl.tensor,
    n_tokens: tl.tensor,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DROPOUT: tl.constexpr,
    TREE: tl.constexpr,
    WINDOWED: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Also writes `delta`, each query's `out · dout`, for `key_grads`."""
    start, head, kv_head = _query_tile(GROUP, ROWS)
    rows = start + tl.arange(0, ROWS)
    first, end, low, high, all_first, all_end = _range(spans_ptr, start, n_tokens, ROWS)
    if WINDOWED:
        low, all_first = _extremes(spans_ptr + 9 * n_tokens, start, n_tokens, ROWS)
    dout = _read(dout_tiles, start, head, ROWS, WIDTH)
    delta = tl.sum(_read(out_tiles, start, head, ROWS, WIDTH).to(tl.float32) * dout.to(tl.float32), 1)
    stats = head * (tl.cdiv(n_tokens, 128) * 128) + rows
    tl.store(delta_ptr + stats, delta)
    q, lse = _read(q_tiles, start, head, ROWS, WIDTH), tl.load(lse_ptr + stats, mask=rows < n_tokens, other=0.0)

    dq = tl.zeros((ROWS, WIDTH), tl.float32)
    for _ in range(_count_segments(spans_ptr, low, high, start, n_tokens) if TREE else 1):
        begin, seen_end, all_seen_end, next_high = _next_keys(spans_ptr, low, high, start, end, all_end, n_tokens, TREE)
        for at in range(begin, high, STEP):
            k, v = _read(k_tiles, at, kv_head, STEP, WIDTH), _read(v_tiles, at, kv_head, STEP, WIDTH)
            scores, dweights = dot(q, k.T), dot(dout, v.T)
            weights = tl.exp2(
                _mask(scores, at, first, seen_end, all_first, all_seen_end) * (scale * LOG2_E) - lse[:, None]
            )
            if seed_ptr is not None:
                dweights *= _dropout_scale(
                    seed_ptr, rows[:, None] * HEADS + head, at + tl.arange(0, STEP)[None, :], DROPOUT
                )
            dq = dot(cast(weights * (dweights - delta[:, None]), q.dtype), k, dq)
        high = next_high
    _write(dq_tiles, start, head, dq * scale)


@kernel
def key_grads(
    k_tiles: tl.tensor,
    v_tiles: tl.tensor,
    dk_tiles: tl.tensor,
    dv_tiles: tl.tensor,
    q_tiles: tl.tensor,
    dout_tiles: tl.tensor,
    spans_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    delta_ptr: tl.tensor,
    seed_ptr: tl.tensor,
    scale: tl.tensor,
    n_tokens: tl.tensor,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SPLITS: tl.constexpr,
    DROPOUT: tl.constexpr,
    TREE: tl.constexpr,
    WINDOWED: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Whichever of `dk` and `dv` is given, from one of SPLITS groups of query heads. Scores are [keys, queries]."""
    start, kv_head = tl.program_id(0) // SPLITS * ROWS, tl.program_id(1)
    split = kv_head * SPLITS + tl.program_id(0) % SPLITS
    first, end, low, high, all_first, all_end = _range(spans_ptr + 2 * n_tokens, start, n_tokens, ROWS)
    if TREE:
        all_end, high = _extremes(spans_ptr + 7 * n_tokens, start, n_tokens, ROWS)
    low = low // STEP * STEP  # aligned blocks read `lse` and `delta` in wide loads
    k = _read(k_tiles, start, kv_head, ROWS, WIDTH)
    if dk_tiles is not None:
        v = _read(v_tiles, start, kv_head, ROWS, WIDTH)

    dk, dv = tl.zeros((ROWS, WIDTH), tl.float32), tl.zeros((ROWS, WIDTH), tl.float32)
    for step in range(0, tl.cdiv(high - low, STEP) * (GROUP // SPLITS)):
        at, head = low + step // (GROUP // SPLITS) * STEP, split * (GROUP // SPLITS) + step % (GROUP // SPLITS)
        queries = at + tl.arange(0, STEP)
        stats = head * (tl.cdiv(n_tokens, 128) * 128) + queries
        q, dout = _read(q_tiles, at, head, STEP, WIDTH), _read(dout_tiles, at, head, STEP, WIDTH)
        scores = dot(k, q.T)
        if dk_tiles is not None:
            dweights = dot(v, dout.T)
        scores = _mask(scores, at, first, end, all_first, all_end)
        if WINDOWED:  # noqa: SIM102
            if at + STEP > all_end:  # a key's span has gaps, where a branch has left the window
                first_keys = tl.load(spans_ptr + tl.minimum(queries, n_tokens - 1)) - start
                scores = tl.where(tl.arange(0, ROWS)[:, None] >= first_keys[None, :], scores, float("-inf"))
        weights = tl.exp2(scores * (scale * LOG2_E) - tl.load(lse_ptr + stats)[None, :])
        dropout_scale = 1.0
        if seed_ptr is not None:
            dropout_scale = _dropout_scale(
                seed_ptr, queries[None, :] * HEADS + head, start + tl.arange(0, ROWS)[:, None], DROPOUT
            )
        if dv_tiles is not None:
            dv = dot(cast(weights * dropout_scale, k.dtype), dout, dv)
        if dk_tiles is not None:
            dk = dot(cast(weights * (dweights * dropout_scale - tl.load(delta_ptr + stats)[None, :]), k.dtype), q, dk)

    if dk_tiles is not None:
        _write(dk_tiles, start, split, dk * scale)
    if dv_tiles is not None:
        _write(dv_tiles, start, split, dv)
