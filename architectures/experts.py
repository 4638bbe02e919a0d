"""A mixture of gated feed-forward experts, with their weights stacked."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from liger_models.architectures.adaptable import Adaptable
from liger_models.architectures.context import Context
from liger_models.kernels.experts.expert_activation import expert_activation
from liger_models.kernels.experts.expert_linear import expert_linear
from liger_models.kernels.experts.fp8_experts import Stack, expert_linear_fp8, experts_fp8
from liger_models.kernels.experts.routing import Schedule, route, schedule
from liger_models.kernels.matmul.fp8_projection import ScaleCache


class Experts(Adaptable):
    """`gate_up_proj`: [experts, 2 × width, hidden], gate half first. `down_proj`: [experts, hidden, width]."""

    MATRICES = ("gate_up_proj", "down_proj")
    activation = "silu"

    def __init__(self, count: int, hidden_size: int, width: int, *, top_k: int, normalize: bool = True) -> None:
        super().__init__()
        self.make_adaptable()
        self.set_matrix("gate_up_proj", torch.empty(count, 2 * width, hidden_size))
        self.set_matrix("down_proj", torch.empty(count, hidden_size, width))
        self.count, self.width, self.top_k, self.normalize = count, width, top_k, normalize
        self.fp8: dict[str, ScaleCache] = {}  # the matrices whose matmuls training runs in FP8

    def _stack(self, name: str) -> tuple[Tensor, Tensor | None]:
        stored, scales = self.operand(name)
        return stored.mT if scales is None else stored, scales

    def linear(
        self, name: str, x: Tensor, plan: Schedule, from_tokens: bool = False, to_tokens: bool = False
    ) -> Tensor:
        (weight, scales), moves = self._stack(name), {"from_tokens": from_tokens, "to_tokens": to_tokens}
        if self.training and name in self.fp8:
            y = expert_linear_fp8(x, Stack(weight, scales, self.fp8[name]), plan, **moves)
        else:
            y = expert_linear(x, weight, plan, scales=scales, **moves)
        if name not in self.lora_scales:
            return y
        x = F.dropout(x, self.lora_dropout, self.training)
        low = expert_linear(x, self.part(name, "lora_A").mT, plan, from_tokens=from_tokens) * self.lora_scales[name]
        return y + expert_linear(low, self.part(name, "lora_B").mT, plan, to_tokens=to_tokens)

    def feed_forward(self, x: Tensor, weights: Tensor, plan: Schedule, **gating: Any) -> Tensor:
        """Both matrices, with `expert_activation` between them, whose options `gating` are."""
        if self.training and len(self.fp8) == len(self.MATRICES) and not self.lora_scales:
            gate_up, down = (Stack(*self._stack(name), self.fp8[name]) for name in self.MATRICES)
            return experts_fp8(x, gate_up, down, weights, plan, keep_codes=self.keep_codes, **gating)
        hidden = self.linear("gate_up_proj", x, plan, from_tokens=True)
        return self.linear("down_proj", expert_activation(hidden, weights, plan, **gating), plan, to_tokens=True)

    def mix(self, x: Tensor, weights: Tensor, chosen: Tensor, plan: Schedule) -> Tensor:
        """The sum of each token's `chosen` experts under `weights`, both [tokens, top_k].

        Expert parallelism replaces this call, and makes it again on a rank's own experts, with one choice a row.
        """
        return self.feed_forward(x, weights, plan, activation=self.activation)

    def forward(self, x: Tensor, router_logits: Tensor, context: Context | None = None) -> Tensor:
        """`x`: [tokens, hidden]. `router_logits`: [tokens, experts]. No token is ever dropped."""
        if context is not None and context.router_logits is not None:
            context.router_logits.setdefault(self, router_logits)
        weights, chosen = route(router_logits, self.top_k, normalize=self.normalize)
        return self.mix(x, weights, chosen, schedule(chosen, self.count))
