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
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from liger_models.kernels.delta.spans import DeltaSpans
from liger_models.kernels.runtime import upcast

L2_EPS = 1e-6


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
        return cls(keys, values, key_dim, value_dim)


def inputs_reference(
    qkv: Tensor, a: Tensor, b: Tensor, A_log: Tensor, dt_bias: Tensor, heads: Heads, max_beta: float
) -> tuple[Tensor, ...]:
    """The scaled q, k, v, g and beta, each as [tokens, value heads, size]."""
    width = heads.keys * heads.key_dim
    qk = upcast(qkv[:, : 2 * width]).unflatten(1, (2, heads.keys, heads.key_dim))
    qk = qk * torch.rsqrt(qk.square().sum(-1, keepdim=True) + L2_EPS)
    q, k = qk.repeat_interleave(heads.values // heads.keys, 2).unbind(1)
    v = qkv[:, 2 * width :].unflatten(1, (heads.values, heads.value_dim)).to(q.dtype)
    g = -A_log.to(q.dtype).exp() * F.softplus(a.to(q.dtype) + dt_bias.to(q.dtype))
    return q * heads.key_dim**-0.5, k, v, g[..., None], max_beta * b.to(q.dtype).sigmoid()[..., None]


def _chunk_reference(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor, resets: Tensor
) -> tuple[Tensor, Tensor]:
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
                out, state = _chunk_reference(
                    *chunks[chunk], state, spans.resets[bounds[chunk] : bounds[chunk + 1] + 1]
                )
                outs.append(out)
                saved[target] = state
    final = None if initial_state is None else torch.stack(list(saved.values()))
    return torch.cat(outs, 1).transpose(0, 1).to(qkv.dtype).contiguous(), final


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
    return gated_delta_rule_reference(qkv, a, b, A_log, dt_bias, spans, heads, max_beta, initial_state)
