"""Attention whose output is scaled by a sigmoid gate, with a norm on each head and a rotation of part of it."""

from typing import Any

import torch
from torch import Tensor, nn

from liger_models.architectures.attention import Attention
from liger_models.architectures.config import DecoderConfig
from liger_models.architectures.context import Context
from liger_models.architectures.fusion import apply_linears, is_plain
from liger_models.architectures.norms import RMSNorm
from liger_models.kernels.layers.rope import qk_norm_rope, rope
from liger_models.kernels.runtime import labels


class GatedAttention(Attention):
    """`q_proj` is twice as tall: each head's query, then its gate.

    Only a head's leading channels rotate. Queries and keys are copied into the order in which the kernel pairs
    channels, and stay in it, since a score does not depend on an order that the two share.
    """

    def __init__(self, config: DecoderConfig, index: int, *, bias: bool, **norm: Any) -> None:
        super().__init__(config, index, bias=bias)
        self.q_norm = RMSNorm(config.head_dim, config.rms_norm_eps, **norm)
        self.k_norm = RMSNorm(config.head_dim, config.rms_norm_eps, **norm)
        rotated = config.rope(self.layer_type).rotated
        self.quarters = [rotated // 2] * 2 + [(config.head_dim - rotated) // 2] * 2

    def add_projections(self, hidden_size: int, bias: bool) -> None:
        widths = 2 * self.widths[0], *self.widths[1:]
        self.q_proj, self.k_proj, self.v_proj = (nn.Linear(hidden_size, width, bias=bias) for width in widths)

    def pair(self, x: Tensor) -> Tensor:
        return _paired(*x.split(self.quarters, -1))

    def separate(self, joined: Tensor, k: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The paired queries and keys, and the gates. One split gives backward one copy, and no zeros to fill."""
        *q, gate = joined.unflatten(1, (-1, 2 * self.head_dim)).split([*self.quarters, self.head_dim], -1)
        k = self.pair(k.unflatten(1, (-1, self.head_dim)))
        return _paired(*q).flatten(1), k.flatten(1), gate.clone(memory_format=torch.contiguous_format).flatten(1)

    def rotate(self, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        q_norm, k_norm = self.q_norm, self.k_norm
        if is_plain(q_norm, RMSNorm) and is_plain(k_norm, RMSNorm):
            weights = self.pair(q_norm.weight), self.pair(k_norm.weight)
            return qk_norm_rope(q, k, *weights, cos, sin, q_norm.eps, offset=q_norm.offset, casting=q_norm.casting)
        sizes = self.quarters[::2] * 2  # pairing again, with these, undoes it
        q, k = (self.pair(norm(_paired(*x.split(sizes, -1)))) for norm, x in ((q_norm, q), (k_norm, k)))
        return rope(q, k, cos, sin)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        joined, unpaired, v = self.project(x)
        q, k, gate = self.separate(joined, unpaired)
        if labels.recomputes("qkv") and labels.is_labelled(joined):
            labels.label((q, k, gate), self.separate, joined, unpaired)
        return apply_linears(gate, self.o_proj, activation="sigmoid", up=self.attend(q, k, v, context))[0]


def _paired(a: Tensor, b: Tensor, rest_a: Tensor, rest_b: Tensor) -> Tensor:
    return torch.cat([a, rest_a, b, rest_b], -1)
