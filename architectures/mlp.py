"""The gated feed-forward layer."""

from torch import Tensor, nn

from liger_models.architectures.config import DecoderConfig
from liger_models.architectures.context import Context
from liger_models.architectures.fusion import apply_linears


class MLP(nn.Module):
    """`down(activation(gate(x)) * up(x))`."""

    def __init__(self, config: DecoderConfig, *, bias: bool = False) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(config.hidden_size, config.intermediate_size, bias=bias)
        self.up_proj = nn.Linear(config.hidden_size, config.intermediate_size, bias=bias)
        self.down_proj = nn.Linear(config.intermediate_size, config.hidden_size, bias=bias)
        self.activation = config.hidden_act

    def forward(self, x: Tensor, context: Context) -> Tensor:
        gate, up = apply_linears(x, self.gate_proj, self.up_proj, kind="mlp")
        return apply_linears(gate, self.down_proj, activation=self.activation, up=up)[0]
