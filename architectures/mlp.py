"""The gated feed-forward layer."""

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from liger_models.architectures.config import DecoderConfig
from liger_models.architectures.context import Context
from liger_models.architectures.fusion import apply_linears

TILE_ROWS = 8192


class MLP(nn.Module):
    """`down(activation(gate(x)) * up(x))`."""

    tiled = False  # whether it runs on a tile of tokens at a time, and once more for each in backward

    def __init__(self, config: DecoderConfig, *, bias: bool = False) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(config.hidden_size, config.intermediate_size, bias=bias)
        self.up_proj = nn.Linear(config.hidden_size, config.intermediate_size, bias=bias)
        self.down_proj = nn.Linear(config.intermediate_size, config.hidden_size, bias=bias)
        self.activation = config.hidden_act

    def forward(self, x: Tensor, context: Context) -> Tensor:
        if self.tiled and len(x) > TILE_ROWS and torch.is_grad_enabled():
            return torch.cat([checkpoint(self.compute, tile, use_reentrant=False) for tile in x.split(TILE_ROWS)])
        return self.compute(x)

    def compute(self, x: Tensor) -> Tensor:
        gate, up = apply_linears(x, self.gate_proj, self.up_proj, kind="mlp")
        return apply_linears(gate, self.down_proj, activation=self.activation, up=up)[0]
