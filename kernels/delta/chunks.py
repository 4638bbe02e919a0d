"""The Triton kernels of the delta rule. `rule.py` has the notation.

Queries and keys are multiplied as they are stored: their norms join the factors of rows and columns. The scans hold
the state transposed, so that each product's result is the left operand of the next, and stays in registers.
"""

from __future__ import annotations

from liger_models.kernels.delta import spans
from liger_models.kernels.runtime.language import boolean, cast, dot, jit, kernel, load, sigmoid, store, tl

CHUNK = tl.constexpr(spans.CHUNK)
L2_EPS = tl.constexpr(1e-6)
# A chunk's vectors in `factors`: e, l, the sum of g so far, and the inverse norms of q and k; then the products
# e / |q|, e / |k| and l / |k|. Those of q include its scale.
FACTOR_ROWS = 8
ENTERING, LEAVING, TOTAL, Q_NORM, K_NORM, Q_READ, K_READ, K_WRITE, FACTORS = (
    tl.constexpr(row * spans.CHUNK) for row in range(FACTOR_ROWS + 1)
)
# A chunk's vectors in `terms`: dv . u; then the gradients of the logs of D (by row, less by column), of e and of l.
TERM_ROWS = 4
DV_U, PAIRS, READS, WRITES, TERMS = (tl.constexpr(row * spans.CHUNK) for row in range(TERM_ROWS + 1))


@jit
def log_decay(a: tl.tensor, A_log: tl.tensor) -> tl.tensor:
    """`-exp(A_log) * softplus(a)`. A series keeps the digits of a slow decay, which 1 + x would lose."""
    x = tl.exp(-tl.abs(a))
    log1p = tl.where(x < 0.02, x * (1.0 - x * (0.5 - x * (1.0 / 3.0 - x * 0.25))), tl.log(1.0 + x))
    return -tl.exp(A_log) * (tl.maximum(a, 0.0) + log1p)


@jit
def _tile(
    pointer: tl.tensor, count: tl.tensor, columns: tl.tensor, STRIDE: tl.constexpr, SIZE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The pointers and the mask of a chunk of `count` tokens."""
    rows = tl.arange(0, CHUNK)[:, None]
    return pointer + (rows * STRIDE + columns[None, :]), boolean((rows < count) & (columns[None, :] < SIZE))


@jit
def _load_tile(
    pointer: tl.tensor, count: tl.tensor, columns: tl.tensor, STRIDE: tl.constexpr, SIZE: tl.constexpr
) -> tl.tensor:
    pointers, mask = _tile(pointer, count, columns, STRIDE, SIZE)
    return tl.load(pointers, mask=mask, other=0.0)


@jit
def _store_tile(
    pointer: tl.tensor, x: tl.tensor, count: tl.tensor, columns: tl.tensor, STRIDE: tl.constexpr, SIZE: tl.constexpr
) -> None:
    pointers, mask = _tile(pointer, count, columns, STRIDE, SIZE)
    store(pointers, x, mask)


@jit
def _documents(resets_ptr: tl.tensor, count: tl.tensor) -> tl.tensor:
    """Each token's document, counted from the one that enters the chunk. Rows past the end continue the last."""
    return tl.load(resets_ptr + tl.minimum(tl.arange(0, CHUNK) + 1, count)) - tl.load(resets_ptr)


@jit
def _decays(total: tl.tensor, documents: tl.tensor) -> tl.tensor:
    """D, mirrored at the diagonal. It is 0 between documents."""
    return tl.where(documents[:, None] == documents[None, :], tl.exp(-tl.abs(total[:, None] - total[None, :])), 0.0)


@jit
def _invert(lower: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """(I + lower)^-1. Each turn doubles the inverted diagonal blocks: below X and Y, with C between, comes -Y C X."""
    apart = tl.arange(0, CHUNK)[:, None] ^ tl.arange(0, CHUNK)[None, :]
    inverse = tl.where(apart == 0, 1.0, tl.where(apart == 1, -lower, 0.0))
    negated, size = cast(-lower, dtype), 2
    while size < CHUNK:
        blocks = cast(inverse, dtype)
        left = tl.where((apart >= size) & (apart < 2 * size), dot(blocks, negated), 0.0)
        inverse = dot(cast(left, dtype), blocks, inverse)
        size *= 2
    return inverse


@kernel
def solve_chunks(
    qkv_ptr: tl.tensor,
    a_ptr: tl.tensor,
    b_ptr: tl.tensor,
    A_log_ptr: tl.tensor,
    dt_bias_ptr: tl.tensor,
    chunks_ptr: tl.tensor,
    resets_ptr: tl.tensor,
    solve_ptr: tl.tensor,
    scores_ptr: tl.tensor,
    factors_ptr: tl.tensor,
    max_beta: tl.tensor,
    KEYS: tl.constexpr,
    HEADS: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """All that does not depend on the state, for one chunk and head: T as `solve`, P as `scores`, and the factors."""
    CHANNELS: tl.constexpr = 2 * KEYS * K + HEADS * V
    chunk, head, rows = tl.program_id(0) // HEADS, tl.program_id(0) % HEADS, tl.arange(0, CHUNK)
    start = tl.load(chunks_ptr + chunk)
    count = tl.load(chunks_ptr + chunk + 1) - start
    if count == 0:
        return
    start = start.to(tl.int64)
    qkv_ptr += start * CHANNELS + head // (HEADS // KEYS) * K
    q = _load_tile(qkv_ptr, count, tl.arange(0, BLOCK_K), CHANNELS, K)
    k = _load_tile(qkv_ptr + KEYS * K, count, tl.arange(0, BLOCK_K), CHANNELS, K)
    gates, real = (start + rows) * HEADS + head, rows < count
    a = load(a_ptr + gates, real) + tl.load(dt_bias_ptr + head).to(tl.float32)
    beta = max_beta * sigmoid(load(b_ptr + gates, real))
    documents = _documents(resets_ptr + start, count)

    total = tl.cumsum(tl.where(real, log_decay(a, tl.load(A_log_ptr + head).to(tl.float32)), 0.0), 0)
    entering = tl.where(documents == 0, tl.exp(total), 0.0)
    last = tl.sum(tl.where(rows == count - 1, total, 0.0))
    leaving = tl.where(documents == tl.max(documents), tl.exp(tl.minimum(last - total, 0.0)), 0.0)
    q_norm = tl.rsqrt((tl.sum(q.to(tl.float32) * q.to(tl.float32), 1) + L2_EPS) * K)
    k_norm = tl.rsqrt(tl.sum(k.to(tl.float32) * k.to(tl.float32), 1) + L2_EPS)
    factors_ptr += tl.program_id(0).to(tl.int64) * FACTORS + rows
    tl.store(factors_ptr + ENTERING, entering)
    tl.store(factors_ptr + LEAVING, leaving)
    tl.store(factors_ptr + TOTAL, total)
    tl.store(factors_ptr + Q_NORM, q_norm)
    tl.store(factors_ptr + K_NORM, k_norm)
    tl.store(factors_ptr + Q_READ, entering * q_norm)
    tl.store(factors_ptr + K_READ, entering * k_norm)
    tl.store(factors_ptr + K_WRITE, leaving * k_norm)

    decays, square = _decays(total, documents) * k_norm[None, :], (start * HEADS + head) * CHUNK
    scores = tl.where(rows[:, None] >= rows[None, :], dot(q, k.T) * decays * q_norm[:, None], 0.0)
    _store_tile(scores_ptr + square, scores, count, rows, HEADS * CHUNK, CHUNK)
    lower = tl.where(rows[:, None] > rows[None, :], dot(k, k.T) * decays * (beta * k_norm)[:, None], 0.0)
    # The inverse's entries are at most 2, so float16 holds them, with three more bits than bfloat16.
    inverse = _invert(lower, tl.float32 if k.dtype == tl.float32 else tl.float16)
    _store_tile(solve_ptr + square, inverse * beta[None, :], count, rows, HEADS * CHUNK, CHUNK)


@jit
def _scan_place(HEADS: tl.constexpr, V: tl.constexpr, BLOCK_V: tl.constexpr) -> tuple[tl.tensor, ...]:
    """This program's lane, head and value columns."""
    TILES: tl.constexpr = (V + BLOCK_V - 1) // BLOCK_V
    program = tl.program_id(0)
    return program // (HEADS * TILES), program // TILES % HEADS, program % TILES * BLOCK_V + tl.arange(0, BLOCK_V)


@kernel
def scan(
    qkv_ptr: tl.tensor,
    lanes_ptr: tl.tensor,
    runs_ptr: tl.tensor,
    solve_ptr: tl.tensor,
    scores_ptr: tl.tensor,
    factors_ptr: tl.tensor,
    sources_ptr: tl.tensor,
    targets_ptr: tl.tensor,
    out_ptr: tl.tensor,
    states_ptr: tl.tensor,
    KEYS: tl.constexpr,
    HEADS: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Carries some columns of a head's state through a lane, and writes the output.

    For backward it writes u as `out`, and the state that enters each chunk to `states` [chunks, heads, value, key].
    """
    CHANNELS: tl.constexpr = 2 * KEYS * K + HEADS * V
    dtype: tl.constexpr = qkv_ptr.dtype.element_ty
    lane, head, values = _scan_place(HEADS, V, BLOCK_V)
    rows, keys = tl.arange(0, CHUNK), tl.arange(0, BLOCK_K)
    inside = (values[:, None] < V) & (keys[None, :] < K)
    q_at, v_at = head // (HEADS // KEYS) * K, 2 * KEYS * K + head * V
    for run in range(tl.load(lanes_ptr + lane), tl.load(lanes_ptr + lane + 1)):
        entry = runs_ptr + 4 * run
        first, first_chunk, end = tl.load(entry), tl.load(entry + 1), tl.load(entry + 4)
        state = tl.zeros((BLOCK_V, BLOCK_K), tl.float32)
        if sources_ptr is not None:
            source, saved = tl.load(entry + 2).to(tl.int64), keys[None, :] * V + values[:, None]
            state = load(sources_ptr + (source * HEADS + head) * (K * V) + saved, inside & (source >= 0))

        for step in tl.range(tl.cdiv(end - first, CHUNK), num_stages=STAGES):
            start, chunk = (first + step * CHUNK).to(tl.int64), (first_chunk + step).to(tl.int64) * HEADS + head
            count, here, square = end - first - step * CHUNK, qkv_ptr + start * CHANNELS, (start * HEADS + head) * CHUNK
            factors = factors_ptr + chunk * FACTORS
            decay = tl.load(factors + ENTERING + CHUNK - 1)
            k = _load_tile(here + q_at + KEYS * K, count, keys, CHANNELS, K)
            v = _load_tile(here + v_at, count, values, CHANNELS, V)
            solve = _load_tile(solve_ptr + square, count, rows, HEADS * CHUNK, CHUNK)

            entered = cast(state, dtype)
            error = v.T.to(tl.float32) - dot(entered, k.T) * tl.load(factors + K_READ + rows)[None, :]
            if states_ptr is None:
                q = _load_tile(here + q_at, count, keys, CHANNELS, K)
                out = dot(entered, q.T) * tl.load(factors + Q_READ + rows)[None, :]
            else:
                tl.store(states_ptr + chunk * (V * K) + (values[:, None] * K + keys[None, :]), entered, mask=inside)
            u = dot(cast(error, dtype), solve.T)
            if states_ptr is None:
                scores = _load_tile(scores_ptr + square, count, rows, HEADS * CHUNK, CHUNK)
                out = dot(cast(u, dtype), scores.T, out)
            else:
                out = u
            state = dot(cast(u * tl.load(factors + K_WRITE + rows)[None, :], dtype), k, state * decay)
            _store_tile(out_ptr + (start * HEADS + head) * V, out.T, count, values, HEADS * V, V)

        if sources_ptr is not None:
            target = tl.load(entry + 3).to(tl.int64)
            store(targets_ptr + (target * HEADS + head) * (K * V) + saved, state, inside & (target >= 0))
            tl.debug_barrier()  # the next run may start from this state


@kernel
def scan_backward(
    qkv_ptr: tl.tensor,
    lanes_ptr: tl.tensor,
    runs_ptr: tl.tensor,
    solve_ptr: tl.tensor,
    scores_ptr: tl.tensor,
    factors_ptr: tl.tensor,
    dsources_ptr: tl.tensor,
    dtargets_ptr: tl.tensor,
    dout_ptr: tl.tensor,
    dqkv_ptr: tl.tensor,
    dstates_ptr: tl.tensor,
    KEYS: tl.constexpr,
    HEADS: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Carries the state's gradient back through a lane. It writes dv, and the gradient of each chunk's next state.

    dv = T' (P' dout + l k dS);   previous dS = e[-1] dS + (e q)' dout - (e k)' dv
    """
    CHANNELS: tl.constexpr = 2 * KEYS * K + HEADS * V
    dtype: tl.constexpr = qkv_ptr.dtype.element_ty
    lane, head, values = _scan_place(HEADS, V, BLOCK_V)
    rows, keys = tl.arange(0, CHUNK), tl.arange(0, BLOCK_K)
    inside = (values[:, None] < V) & (keys[None, :] < K)
    q_at, v_at = head // (HEADS // KEYS) * K, 2 * KEYS * K + head * V
    end_run = tl.load(lanes_ptr + lane + 1)
    for done in range(end_run - tl.load(lanes_ptr + lane)):
        entry = runs_ptr + 4 * (end_run - 1 - done)
        first, first_chunk, end = tl.load(entry), tl.load(entry + 1), tl.load(entry + 4)
        dstate = tl.zeros((BLOCK_V, BLOCK_K), tl.float32)
        if dsources_ptr is not None:
            target, saved = tl.load(entry + 3).to(tl.int64), keys[None, :] * V + values[:, None]
            dstate = load(dtargets_ptr + (target * HEADS + head) * (K * V) + saved, inside & (target >= 0))

        steps = tl.cdiv(end - first, CHUNK)
        for taken in tl.range(steps, num_stages=STAGES):
            step = steps - 1 - taken
            start, chunk = (first + step * CHUNK).to(tl.int64), (first_chunk + step).to(tl.int64) * HEADS + head
            count, here, square = end - first - step * CHUNK, qkv_ptr + start * CHANNELS, (start * HEADS + head) * CHUNK
            factors = factors_ptr + chunk * FACTORS
            decay = tl.load(factors + ENTERING + CHUNK - 1)
            k = _load_tile(here + q_at + KEYS * K, count, keys, CHANNELS, K)
            dout = _load_tile(dout_ptr + (start * HEADS + head) * V, count, values, HEADS * V, V).T
            solve = _load_tile(solve_ptr + square, count, rows, HEADS * CHUNK, CHUNK)
            scores = _load_tile(scores_ptr + square, count, rows, HEADS * CHUNK, CHUNK)

            dnext = cast(dstate, dtype)
            du = dot(dnext, k.T) * tl.load(factors + K_WRITE + rows)[None, :]
            tl.store(dstates_ptr + chunk * (V * K) + (values[:, None] * K + keys[None, :]), dnext, mask=inside)
            dv = dot(cast(dot(dout, scores, du), dtype), solve)
            q = _load_tile(here + q_at, count, keys, CHANNELS, K)
            dread = dout.to(tl.float32) * tl.load(factors + Q_READ + rows)[None, :]
            dstate = dot(cast(dread, dtype), q, dstate * decay)
            dstate = dot(cast(dv * -tl.load(factors + K_READ + rows)[None, :], dtype), k, dstate)
            _store_tile(dqkv_ptr + start * CHANNELS + v_at, dv.T, count, values, CHANNELS, V)

        if dsources_ptr is not None:  # every run that starts from a state adds to its gradient
            source = tl.load(entry + 2).to(tl.int64)
            pointers, mask = dsources_ptr + (source * HEADS + head) * (K * V) + saved, inside & (source >= 0)
            store(pointers, load(pointers, mask) + dstate, mask)
            tl.debug_barrier()


@jit
def _store_unnormed(
    pointer: tl.tensor,
    dnormed: tl.tensor,
    x: tl.tensor,
    norm: tl.tensor,
    count: tl.tensor,
    SQUARED_LENGTH: tl.constexpr,
    CHANNELS: tl.constexpr,
    K: tl.constexpr,
) -> None:
    """Stores the gradient of x, given that of `x * norm`, which has a fixed length."""
    if x.dtype != tl.float32:  # Times the identity, x comes from shared memory, and is not held in registers till now.
        x = dot(cast((tl.arange(0, CHUNK)[:, None] == tl.arange(0, CHUNK)[None, :]).to(tl.float32), x.dtype), x)
    along = tl.sum(dnormed * x, 1) * norm * norm * (1.0 / SQUARED_LENGTH)
    _store_tile(pointer, (dnormed - x * along[:, None]) * norm[:, None], count, tl.arange(0, x.shape[1]), CHANNELS, K)


@kernel
def key_gradients(
    qkv_ptr: tl.tensor,
    chunks_ptr: tl.tensor,
    resets_ptr: tl.tensor,
    factors_ptr: tl.tensor,
    u_ptr: tl.tensor,
    states_ptr: tl.tensor,
    dstates_ptr: tl.tensor,
    dout_ptr: tl.tensor,
    dqkv_ptr: tl.tensor,
    terms_ptr: tl.tensor,
    KEYS: tl.constexpr,
    HEADS: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """dq and dk for one chunk and key head, summed over its value heads, and the `terms` of the gates' gradients.

    With dP = D * (dout u') and dA = -tril(D * (dv u'), -1):

        dq = dP k + e dout S';   dk = dP' q + (dA + dA') k + l u dS' - e dv S'
    """
    CHANNELS: tl.constexpr = 2 * KEYS * K + HEADS * V
    GROUP: tl.constexpr = HEADS // KEYS
    dtype: tl.constexpr = qkv_ptr.dtype.element_ty
    chunk, key_head = tl.program_id(0) // KEYS, tl.program_id(0) % KEYS
    rows, keys, columns = tl.arange(0, CHUNK), tl.arange(0, BLOCK_K), tl.arange(0, BLOCK_V)
    start = tl.load(chunks_ptr + chunk)
    count = tl.load(chunks_ptr + chunk + 1) - start
    if count == 0:
        return
    start, first = start.to(tl.int64), tl.program_id(0).to(tl.int64) * GROUP
    q_at, u_at = start * CHANNELS + key_head * K, (start * HEADS + key_head * GROUP) * V
    dv_ptr, u_ptr = dqkv_ptr + start * CHANNELS + 2 * KEYS * K + key_head * GROUP * V, u_ptr + u_at
    dout_ptr, factors_ptr, terms_ptr = dout_ptr + u_at, factors_ptr + first * FACTORS, terms_ptr + first * TERMS
    q = _load_tile(qkv_ptr + q_at, count, keys, CHANNELS, K)
    k = _load_tile(qkv_ptr + q_at + KEYS * K, count, keys, CHANNELS, K)
    q_norm, k_norm = tl.load(factors_ptr + Q_NORM + rows), tl.load(factors_ptr + K_NORM + rows)

    # One matrix has dP on and below its diagonal, and dA' above it, which spares registers.
    below, all_pairs = rows[:, None] - rows[None, :], tl.zeros((CHUNK, CHUNK), tl.float32)
    for member in tl.range(GROUP, num_stages=1):
        dout_u, u_dv = tl.zeros((CHUNK, CHUNK), tl.float32), tl.zeros((CHUNK, CHUNK), tl.float32)
        for at in tl.range(0, V, BLOCK_V, num_stages=STAGES):
            u = _load_tile(u_ptr + member * V, count, at + columns, HEADS * V, V)
            dout_u = dot(_load_tile(dout_ptr + member * V, count, at + columns, HEADS * V, V), u.T, dout_u)
            u_dv = dot(u, _load_tile(dv_ptr + member * V, count, at + columns, CHANNELS, V).T, u_dv)
        terms = terms_ptr + member * TERMS + rows
        tl.store(terms + DV_U, tl.sum(tl.where(below == 0, u_dv, 0.0), 1))
        decays = _decays(tl.load(factors_ptr + member * FACTORS + TOTAL + rows), _documents(resets_ptr + start, count))
        pairs = tl.where(below >= 0, dout_u, -u_dv) * decays
        all_pairs += pairs
        products = tl.where(below > 0, dot(q, k.T) * q_norm[:, None], 0.0)  # the diagonal would only cancel
        products = tl.where(below < 0, dot(k, k.T) * -k_norm[:, None], products)
        ddecays = pairs * products * tl.load(factors_ptr + member * FACTORS + K_NORM + rows)[None, :]
        tl.store(terms + PAIRS, tl.sum(ddecays, 1) - tl.sum(ddecays, 0))
    q_columns, k_columns = tl.load(factors_ptr + Q_NORM + rows[None, :]), tl.load(factors_ptr + K_NORM + rows[None, :])
    from_keys = cast(tl.where(below < 0, all_pairs, tl.where(below > 0, all_pairs.T, 0.0)) * k_columns, dtype)
    dk = dot(from_keys, k)
    dk = dot(cast(tl.where(below <= 0, all_pairs.T, 0.0) * q_columns, dtype), q, dk)
    dq = dot(cast(tl.where(below >= 0, all_pairs, 0.0) * k_columns, dtype), k)

    for member in tl.range(GROUP, num_stages=1):
        factors, state_at = factors_ptr + member * FACTORS, (first + member) * (V * K)
        entering, leaving = tl.load(factors + ENTERING + rows), tl.load(factors + LEAVING + rows)
        reads, writes = tl.zeros((CHUNK,), tl.float32), tl.zeros((CHUNK,), tl.float32)
        kept = tl.zeros((BLOCK_V,), tl.float32)
        for at in tl.range(0, V, BLOCK_V, num_stages=STAGES):
            values = at + columns[:, None]
            inside = (values < V) & (keys < K)
            state = tl.load(states_ptr + state_at + (values * K + keys), mask=inside, other=0.0)
            dstate = tl.load(dstates_ptr + state_at + (values * K + keys), mask=inside, other=0.0)
            kept += tl.sum(state.to(tl.float32) * dstate.to(tl.float32), 1)
            dout = _load_tile(dout_ptr + member * V, count, at + columns, HEADS * V, V).to(tl.float32)
            dq = dot(cast(dout * entering[:, None], dtype), state, dq)
            reads += tl.sum(dout * dot(q, state.T), 1) * q_norm
            dv = _load_tile(dv_ptr + member * V, count, at + columns, CHANNELS, V).to(tl.float32)
            dk = dot(cast(dv * -entering[:, None], dtype), state, dk)
            reads -= tl.sum(dv * dot(k, state.T), 1) * k_norm
            u = _load_tile(u_ptr + member * V, count, at + columns, HEADS * V, V).to(tl.float32)
            dk = dot(cast(u * leaving[:, None], dtype), dstate, dk)
            # This comes last, so that waiting for it ends the matmuls above too. Triton 3.6 would otherwise refill the
            # buffer of a tile that is also read into registers, as the states are, while a matmul still reads it.
            writes += tl.sum(u * dot(k, dstate.T), 1)
        terms = terms_ptr + member * TERMS + rows
        tl.store(terms + READS, (reads + tl.where(rows == CHUNK - 1, tl.sum(kept), 0.0)) * entering)
        tl.store(terms + WRITES, writes * leaving * k_norm)
    _store_unnormed(dqkv_ptr + q_at, dq, q, q_norm, count, 1.0 / K, CHANNELS, K)
    _store_unnormed(dqkv_ptr + q_at + KEYS * K, dk, k, k_norm, count, 1.0, CHANNELS, K)


@kernel
def gate_gradients(
    a_ptr: tl.tensor,
    b_ptr: tl.tensor,
    A_log_ptr: tl.tensor,
    dt_bias_ptr: tl.tensor,
    chunks_ptr: tl.tensor,
    terms_ptr: tl.tensor,
    da_ptr: tl.tensor,
    db_ptr: tl.tensor,
    partial_ptr: tl.tensor,
    max_beta: tl.tensor,
    HEADS: tl.constexpr,
) -> None:
    """For one chunk and head. `partial` [chunks, 2, heads] gets the gradients of A_log and dt_bias.

    A token's g is in every decay that passes it: from the state or an earlier token, to itself, a later token or the
    next state. And dbeta = dv . u / beta^2.
    """
    chunk, head, rows = tl.program_id(0) // HEADS, tl.program_id(0) % HEADS, tl.arange(0, CHUNK)
    tokens, end = tl.load(chunks_ptr + chunk).to(tl.int64) + rows, tl.load(chunks_ptr + chunk + 1)
    gates, real, used = tokens * HEADS + head, tokens < end, tokens - rows < end
    terms = terms_ptr + tl.program_id(0).to(tl.int64) * TERMS + rows
    dg = tl.cumsum(load(terms + PAIRS, used) + load(terms + READS, used), 0, reverse=True)
    dg = tl.where(real, dg + tl.cumsum(load(terms + WRITES - 1, real & (rows > 0)), 0), 0.0)
    a = load(a_ptr + gates, real) + tl.load(dt_bias_ptr + head).to(tl.float32)
    A_log = tl.load(A_log_ptr + head).to(tl.float32)
    da = dg * -tl.exp(A_log) * sigmoid(a)
    odds = tl.exp(tl.minimum(-load(b_ptr + gates, real), 80.0))  # (1 - sigmoid(b)) / sigmoid(b)
    store(da_ptr + gates, da, real)
    store(db_ptr + gates, load(terms + DV_U, real) * odds / max_beta, real)
    if partial_ptr is not None:
        tl.store(partial_ptr + 2 * chunk * HEADS + head, tl.sum(dg * log_decay(a, A_log)))
        tl.store(partial_ptr + (2 * chunk + 1) * HEADS + head, tl.sum(da))
