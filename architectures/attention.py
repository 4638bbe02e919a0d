"""Causal self-attention with rotary positions and grouped queries."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from liger_models.architectures.config import DecoderConfig
from liger_models.architectures.context import Context
from liger_models.architectures.fusion import apply_linears, is_plain
from liger_models.architectures.norms import RMSNorm
from liger_models.architectures.pages import KeyValuePages
from liger_models.kernels.attention.flash import attention, dense_attention
from liger_models.kernels.layers.rope import qk_norm_rope, rope
from liger_models.kernels.runtime import labels


class Attention(nn.Module):
    sinks: nn.Parameter | None
    lends_kv = False  # whether later layers call `mix` with this one's keys and values

    def __init__(self, config: DecoderConfig, index: int, *, bias: bool, output_bias: bool | None = None) -> None:
        super().__init__()
        queries, keys = config.num_attention_heads * config.head_dim, config.num_key_value_heads * config.head_dim
        self.widths = queries, keys, keys
        self.add_projections(config.hidden_size, bias)
        self.o_proj = nn.Linear(queries, config.hidden_size, bias=bias if output_bias is None else output_bias)
        self.register_parameter("sinks", None)
        self.index, self.layer_type, self.head_dim = index, config.layer_type(index), config.head_dim
        self.window = config.window(self.layer_type)
        self.scale, self.dropout = config.head_dim**-0.5, config.attention_dropout

    def add_projections(self, hidden_size: int, bias: bool) -> None:
        self.q_proj, self.k_proj, self.v_proj = (nn.Linear(hidden_size, width, bias=bias) for width in self.widths)

    def project(self, x: Tensor) -> tuple[Tensor, ...]:
        """The queries, keys and values, each [tokens, heads × head_dim]."""
        return apply_linears(x, self.q_proj, self.k_proj, self.v_proj, kind="qkv")

    def rotate(self, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        """Everything between the projections and attention. `q`, `k`: [tokens, heads, head_dim]."""
        return rope(q, k, cos, sin)

    def new_state(self, dtype: torch.dtype, device: torch.device, page_size: int) -> KeyValuePages:
        """What this layer keeps of earlier tokens while it generates."""
        heads, keys, _ = (width // self.head_dim for width in self.widths)
        return KeyValuePages(heads, keys, self.head_dim, self.window, page_size, dtype, device)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, context: Context) -> Tensor:
        """From the projections to the input of `o_proj`: [tokens, heads × head_dim]."""
        cos, sin, _ = context.attention_inputs[self.layer_type]
        q, k, v = (y.unflatten(1, (-1, self.head_dim)) for y in (q, k, v))
        return self.mix(*self.rotate(q, k, cos, sin), v, context)

    def mix(self, q: Tensor, k: Tensor, v: Tensor, context: Context) -> Tensor:
        """Attention itself, of finished heads. It reads no weight but the sinks."""
        spans, two_way = context.attention_inputs[self.layer_type].spans, context.two_way(self.layer_type)
        dropout, sinks = self.dropout if self.training else 0.0, self.sinks
        if context.shard is not None:
            q, k, v, sinks = context.shard.split_heads(q, k, v, sinks)
        if context.cache is not None:
            out = context.cache.attend(self, q, k, v, two_way, scale=self.scale, sinks=sinks)
        elif spans is None:
            out = dense_attention(q, k, v, context.layout.shape[0], causal=True, scale=self.scale, dropout=dropout)
        else:
            out = attention(q, k, v, spans, scale=self.scale, sinks=sinks, dropout=dropout)
        return out.flatten(1) if context.shard is None else context.shard.join_heads(out.flatten(1))

    def forward(self, x: Tensor, context: Context) -> Tensor:
        """`x`: [tokens, hidden]."""
        q, k, v = self.project(x)
        return apply_linears(self.attend(q, k, v, context), self.o_proj, kind="output")[0]


def pair_and_rotate(
    q: Tensor, k: Tensor, pair: Callable[[Tensor], Tensor], cos: Tensor, sin: Tensor
) -> tuple[Tensor, Tensor]:
    """For a family whose pairs are not (i, i + head_dim / 2): `pair` copies a head's channels into that order.

    They stay in it, since a score does not depend on an order that the query and the key share.
    """

    def pair_both(q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
        return pair(q), pair(k)

    paired = pair_both(q, k)
    if labels.recomputes("qkv") and labels.is_labelled(q):
        labels.label(paired, pair_both, q, k)
    return rope(*paired, cos, sin)


def norm_and_rotate(
    q: Tensor, k: Tensor, q_norm: RMSNorm, k_norm: RMSNorm, cos: Tensor, sin: Tensor, *, norm_first: bool = True
) -> tuple[Tensor, Tensor]:
    """A norm of each head and the rotation, in one pass. The two norms have the same settings."""
    if is_plain(q_norm, RMSNorm) and is_plain(k_norm, RMSNorm):
        return qk_norm_rope(
            q,
            k,
            q_norm.weight,
            k_norm.weight,
            cos,
            sin,
            q_norm.eps,
            offset=q_norm.offset,
            casting=q_norm.casting,
            norm_first=norm_first,
        )
    if norm_first:
        return rope(q_norm(q), k_norm(k), cos, sin)
    q, k = rope(q, k, cos, sin)
    return q_norm(q), k_norm(k)
