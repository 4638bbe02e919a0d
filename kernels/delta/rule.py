"""The gated delta rule over a flat axis of tokens, in chunks.

Each value head has a state S [key, value]. With q and k of unit length, a token does

    S = exp(g) S;   u = beta (v - k S);   S = S + k' u;   out = q S / sqrt(key size)

In a chunk that starts from S, let D[i, j] be the decay from token j to token i, e the decay from the chunk's start to
each token, and l the decay from each token to its end. Then all of its u solve one triangular system:

    u = T (v - e k S),  where T = (I + beta tril(D * k k', -1))^-1 diag(beta)
    out = e q S + P u,  where P = tril(D * q k')
    next S = e[-1] S + (l k)' u
"""

from __future__ import annotations

from itertools import pairwise
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from liger_models.kernels.delta import chunks as kernels
from liger_models.kernels.delta.spans import CHUNK, DeltaSpans
from liger_models.kernels.layers.column_sums import column_sums
from liger_models.kernels.runtime import cdiv, launch, next_power_of_2, operator, tiles, upcast, use_triton

MOST_KEY_DIM = 256  # a program holds whole keys


class Heads(NamedTuple):
    keys: int
    values: int
    key_dim: int
    value_dim: int

    @classmethod
    def of(
        cls, qkv: Tensor, a: Tensor, b: Tensor, A_log: Tensor, dt_bias: Tensor, key_dim: int, value_dim: int
    ) -> Heads:
        shapes = [tuple(x.shape) for x in (qkv, a, b, A_log, dt_bias)]
        values = A_log.numel()
        if qkv.ndim != 2 or shapes[1:] != [(len(qkv), values)] * 2 + [(values,)] * 2:
            raise ValueError(
                f"qkv must be [tokens, channels], a and b [tokens, heads], and A_log and dt_bias [heads], not {shapes}"
            )
        keys, rest = divmod(qkv.shape[1] - values * value_dim, 2 * key_dim)
        if rest or keys < 1 or values % keys:
            raise ValueError(
                f"qkv's {qkv.shape[1]} channels must be queries and keys of {key_dim}, then {values} values of "
                f"{value_dim}, with the same number of value heads for each key head"
            )
        if key_dim > MOST_KEY_DIM:
            raise ValueError(f"key_dim is {key_dim}; it must be at most {MOST_KEY_DIM}")
        return cls(keys, values, key_dim, value_dim)

    @property
    def channels(self) -> int:
        return 2 * self.keys * self.key_dim + self.values * self.value_dim

    @property
    def key_block(self) -> int:
        """Never 64: Triton 3.6 is reported to miscompile a backward of this rule with such tiles on Hopper."""
        return max(16 if self.key_dim <= 32 else 128, next_power_of_2(self.key_dim))


def inputs_reference(
    qkv: Tensor, a: Tensor, b: Tensor, A_log: Tensor, dt_bias: Tensor, heads: Heads, max_beta: float
) -> tuple[Tensor, ...]:
    """The scaled q, k, v, g and beta, each as [tokens, value heads, size]."""
    width = heads.keys * heads.key_dim
    qk = upcast(qkv[:, : 2 * width]).unflatten(1, (2, heads.keys, heads.key_dim))
    qk = qk * torch.rsqrt(qk.square().sum(-1, keepdim=True) + 1e-6)
    q, k = qk.repeat_interleave(heads.values // heads.keys, 2).unbind(1)
    v = qkv[:, 2 * width :].unflatten(1, (heads.values, heads.value_dim)).to(q.dtype)
    g = -A_log.to(q.dtype).exp() * F.softplus(a.to(q.dtype) + dt_bias.to(q.dtype))
    return q * heads.key_dim**-0.5, k, v, g[..., None], max_beta * b.to(q.dtype).sigmoid()[..., None]


def _chunk_reference(inputs: tuple[Tensor, ...], state: Tensor, resets: Tensor) -> tuple[Tensor, Tensor]:
    q, k, v, g, beta = inputs
    total, documents = g.cumsum(1), resets[1:, None]
    decay = (total - total.mT).masked_fill(~(documents == documents.T).tril(), -torch.inf).exp()
    entering, leaving = total.exp() * (documents == resets[0]), decay[:, -1, :, None]
    system, right = beta * decay * (k @ k.mT), beta * (v - entering * k @ state)
    u = torch.linalg.solve_triangular(system, right, upper=False, unitriangular=True)
    return entering * q @ state + decay * (q @ k.mT) @ u, entering[:, -1:] * state + (leaving * k).mT @ u


def gated_delta_rule_reference(
    qkv: Tensor,
    a: Tensor,
    b: Tensor,
    A_log: Tensor,
    dt_bias: Tensor,
    spans: DeltaSpans,
    heads: Heads,
    max_beta: float = 1.0,
    initial_state: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    inputs = [x.transpose(0, 1) for x in inputs_reference(qkv, a, b, A_log, dt_bias, heads, max_beta)]
    bounds, runs = spans.chunks.tolist(), spans.runs.tolist()
    chunks = list(zip(*(x.split(spans.chunks.diff().tolist(), 1) for x in inputs), strict=True))
    zeros = inputs[0].new_zeros(heads[1:])
    saved = {} if initial_state is None else dict(enumerate(initial_state.to(zeros.dtype)))
    outs = [sum(x[:, :0, :1] for x in inputs) + inputs[2][:, :0]]  # so that zero tokens have gradients too
    with torch.autocast(qkv.device.type, enabled=False):
        for (_, first, source, target), (_, end, _, _) in pairwise(runs):
            for chunk in range(first, end):
                if chunk == first:
                    state = zeros if source < 0 else saved[source]
                out, state = _chunk_reference(chunks[chunk], state, spans.resets[bounds[chunk] : bounds[chunk + 1] + 1])
                outs.append(out)
                saved[target] = state
    final = None if initial_state is None else torch.stack(list(saved.values()))
    return torch.cat(outs, 1).transpose(0, 1).to(qkv.dtype).contiguous(), final


def _tile(name: str, qkv: Tensor, heads: Heads) -> dict[str, int]:
    tile = tiles.delta_tile(name, qkv, heads.key_block)
    values = min(tile.step, max(16, next_power_of_2(heads.value_dim)))
    return {"BLOCK_K": heads.key_block, "BLOCK_V": values, "STAGES": tile.stages, "num_warps": tile.warps}


def _launch_scan(kernel: Any, name: str, qkv: Tensor, lanes: Tensor, heads: Heads, *tensors: Tensor | None) -> None:
    tile = _tile(name, qkv, heads)
    programs = (len(lanes) - 1) * heads.values * cdiv(heads.value_dim, tile["BLOCK_V"])
    launch(kernel, (programs,), qkv, qkv, lanes, *tensors, *heads, **tile)


def _saved_states(qkv: Tensor, initial: Tensor | None, states: int, heads: Heads) -> tuple[Tensor | None, ...]:
    """The states that runs start from, and those that they end in. In a tree the two are the same."""
    targets = qkv.new_empty(states, *heads[1:], dtype=torch.float32) if states else None
    return targets if initial is None else initial, targets


@operator
def _delta_rule(
    qkv: Tensor,
    gates: list[Tensor],
    tables: list[Tensor],
    initial: Tensor | None,
    states: int,
    sizes: list[int],
    max_beta: float,
) -> tuple[Tensor, Tensor | None, Tensor, Tensor, Tensor]:
    heads, (lanes, runs, chunks, resets) = Heads(*sizes), tables
    solve, scores = (qkv.new_empty(len(qkv), heads.values, CHUNK) for _ in range(2))
    factors = qkv.new_empty(len(chunks) - 1, heads.values, kernels.FACTOR_ROWS, CHUNK, dtype=torch.float32)
    solved, warps = (solve, scores, factors), _tile("delta_solve", qkv, heads)["num_warps"]
    arguments = qkv, *gates, chunks, resets, *solved, max_beta, *heads, heads.key_block
    launch(kernels.solve_chunks, (len(factors) * heads.values,), qkv, *arguments, num_warps=warps)
    out = qkv.new_empty(len(qkv), heads.values, heads.value_dim)
    sources, targets = _saved_states(qkv, initial, states, heads)
    _launch_scan(kernels.scan, "delta_scan", qkv, lanes, heads, runs, *solved, sources, targets, out, None)
    return out, None if initial is None else targets, solve, scores, factors


@operator
def _delta_rule_backward(
    dout: Tensor,
    dfinal: Tensor | None,
    qkv: Tensor,
    gates: list[Tensor],
    tables: list[Tensor],
    solved: list[Tensor],
    initial: Tensor | None,
    states: int,
    sizes: list[int],
    max_beta: float,
    trained: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor | None, Tensor | None]:
    """The chunks' states are several times the size of the inputs, so they are computed again."""
    heads, (lanes, runs, chunks, resets), factors = Heads(*sizes), tables, solved[-1]
    entered, dentered = (qkv.new_empty(len(factors), heads.values, heads.value_dim, heads.key_dim) for _ in range(2))
    u, dqkv, da, db = map(torch.empty_like, (dout, qkv, *gates[:2]))
    sources, targets = _saved_states(qkv, initial, states, heads)
    _launch_scan(kernels.scan, "delta_scan", qkv, lanes, heads, runs, *solved, sources, targets, u, entered)

    dsources = None if targets is None else targets.zero_()
    gradients = dsources, dsources if dfinal is None else dfinal, dout, dqkv, dentered
    _launch_scan(kernels.scan_backward, "delta_scan_backward", qkv, lanes, heads, runs, *solved, *gradients)

    terms = factors.new_empty(len(factors), heads.values, kernels.TERM_ROWS, CHUNK)
    arguments = qkv, chunks, resets, factors, u, entered, dentered, dout, dqkv, terms, *heads
    launch(kernels.key_gradients, (len(factors) * heads.keys,), qkv, *arguments, **_tile("delta_keys", qkv, heads))

    partial = factors.new_empty(len(factors), 2, heads.values) if trained else None
    tensors = *gates, chunks, terms, da, db, partial
    launch(kernels.gate_gradients, (len(factors) * heads.values,), qkv, *tensors, max_beta, heads.values, num_warps=1)
    sums = None if partial is None else column_sums(partial, torch.float32)
    return dqkv, da, db, sums, None if initial is None else dsources


class _DeltaRule(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        qkv: Tensor,
        a: Tensor,
        b: Tensor,
        A_log: Tensor,
        dt_bias: Tensor,
        initial: Tensor | None,
        spans: DeltaSpans,
        heads: Heads,
        max_beta: float,
    ) -> tuple[Tensor, Tensor | None]:
        gates, tables = [a, b, A_log, dt_bias], [spans.lanes, spans.runs, spans.chunks, spans.resets]
        ctx.options = spans.states, list(heads), max_beta
        out, final, *solved = _delta_rule(qkv, gates, tables, initial, *ctx.options)
        ctx.save_for_backward(qkv, initial, *gates, *tables, *solved)
        return out, final

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dout: Tensor, dfinal: Tensor | None) -> tuple[Tensor | None, ...]:
        qkv, initial, *rest = ctx.saved_tensors
        gates, tables, solved, (states, sizes, max_beta) = rest[:4], rest[4:8], rest[8:], ctx.options
        dfinal, trained = None if dfinal is None else dfinal.contiguous(), any(ctx.needs_input_grad[3:5])
        dqkv, da, db, sums, dinitial = _delta_rule_backward(
            dout.contiguous(), dfinal, qkv, gates, tables, solved, initial, states, sizes, max_beta, trained
        )
        dA_log, ddt_bias = (None, None) if sums is None else sums.unbind()
        return dqkv, da, db, dA_log, ddt_bias, dinitial, None, None, None


def gated_delta_rule(
    qkv: Tensor,
    a: Tensor,
    b: Tensor,
    A_log: Tensor,
    dt_bias: Tensor,
    spans: DeltaSpans,
    *,
    key_dim: int,
    value_dim: int,
    max_beta: float = 1.0,
    initial_state: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """The output [tokens, heads, value_dim] and, given `initial_state`, each sequence's final state in float32.

    `qkv` [tokens, channels] has all queries, all keys, then all values; consecutive value heads share a key head.
    Queries and keys are L2-normalised. From `a` and `b` [tokens, heads] come the log of the decay,
    `-exp(A_log) * softplus(a + dt_bias)`, and beta, `max_beta * sigmoid(b)`.
    States are [sequences, heads, key_dim, value_dim].
    """
    heads = Heads.of(qkv, a, b, A_log, dt_bias, key_dim, value_dim)
    spans.check(qkv, initial_state, heads[1:])
    if not 0 < max_beta <= 2:
        raise ValueError(f"max_beta is {max_beta}; it must be above 0, and beyond 2 the state would grow without bound")
    if not use_triton(qkv):
        return gated_delta_rule_reference(qkv, a, b, A_log, dt_bias, spans, heads, max_beta, initial_state)
    tensors = [x.contiguous() for x in (qkv, a, b, A_log, dt_bias)]
    initial = None if initial_state is None else initial_state.float().contiguous()
    return _DeltaRule.apply(*tensors, initial, spans, heads, float(max_beta))
