"""A mixture of experts beside one that every token takes."""

from typing import Any

import torch
from torch import Tensor, nn

from liger_models.architectures.context import Context
from liger_models.architectures.experts import Experts
from liger_models.architectures.mlp import MLP


class SharedExpertMixture(nn.Module):
    """The shared expert's output is scaled by a sigmoid gate, one for each token."""

    def __init__(self, config: Any, *, normalize: bool) -> None:
        super().__init__()
        count, hidden_size, top_k = config.num_experts, config.hidden_size, config.num_experts_per_tok
        self.gate = nn.Linear(hidden_size, count, bias=False)
        self.experts = Experts(count, hidden_size, config.moe_intermediate_size, top_k=top_k, normalize=normalize)
        self.shared_expert = MLP(config, width=config.shared_expert_intermediate_size)
        self.shared_expert_gate = nn.Linear(hidden_size, 1, bias=False)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        routed = self.experts(x, self.gate(x), context)
        return torch.addcmul(routed, self.shared_expert(x, context), self.shared_expert_gate(x).sigmoid())
