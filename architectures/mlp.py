"""The gated feed-forward layer."""

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from liger_models.architectures.config import DecoderConfig
from liger_models.architectures.context import Context
from liger_models.architectures.fusion import apply_joined, apply_linears
from liger_models.kernels.matmul.projection import Gating
from liger_models.kernels.runtime import labels


class MLP(nn.Module):
    """`down(activation(gate(x)) * up(x))`."""

    tile_tokens: int | None = None  # if set, it runs on this many at a time, and backward recomputes each tile

    def __init__(self, config: DecoderConfig, *, bias: bool = False, width: int | None = None) -> None:
        super().__init__()
        width = width or config.intermediate_size
        self.add_projections(config.hidden_size, width, bias)
        self.down_proj = nn.Linear(width, config.hidden_size, bias=bias)
        self.activation = config.hidden_act

    def add_projections(self, hidden_size: int, width: int, bias: bool) -> None:
        self.gate_proj = nn.Linear(hidden_size, width, bias=bias)
        self.up_proj = nn.Linear(hidden_size, width, bias=bias)

    def project(self, x: Tensor, gating: Gating | None = None) -> tuple[Tensor, ...]:
        return apply_linears(x, self.gate_proj, self.up_proj, gating=gating, kind="mlp")

    def forward(self, x: Tensor, context: Context | None = None) -> Tensor:
        if context is None or context.labelled_mlp is not self or (index := context.layout.labelled) is None:
            return self.in_tiles(x)
        y = self.in_tiles(x.index_select(0, index))
        return y.new_zeros(x.shape).index_copy_(0, index, y)

    def in_tiles(self, x: Tensor) -> Tensor:
        if self.tile_tokens and len(x) > self.tile_tokens and torch.is_grad_enabled():
            with labels.applying(None):  # as when backward runs a tile again
                return torch.cat(self._by_tile(x.split(self.tile_tokens)))
        return self.compute(x)

    def _by_tile(self, tiles: tuple[Tensor, ...]) -> list[Tensor]:
        """Memory peaks at the first tile or the last, so on the meta device the others only allocate their results."""
        real = (0, len(tiles) - 1) if tiles[0].is_meta else range(len(tiles))
        return [checkpoint(self.compute, x, use_reentrant=False) if i in real else -x for i, x in enumerate(tiles)]

    def compute(self, x: Tensor) -> Tensor:
        gate, up = self.project(x, gating := Gating(self.activation))
        return apply_linears(gate, self.down_proj, activation=self.activation, up=up, gating=gating)[0]


class JoinedMLP(MLP):
    """The gate's rows and then the up projection's lie in one matrix."""

    def add_projections(self, hidden_size: int, width: int, bias: bool) -> None:
        self.gate_up_proj, self.widths = nn.Linear(hidden_size, 2 * width, bias=bias), (width, width)

    def project(self, x: Tensor, gating: Gating | None = None) -> tuple[Tensor, ...]:
        return apply_joined(x, self.gate_up_proj, self.widths, gating=gating, kind="mlp")
