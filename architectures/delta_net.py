"""The layer around the gated delta rule: projections, a short convolution, the rule, and a gated norm."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from liger_models.architectures.context import Context
from liger_models.architectures.fusion import apply_linears
from liger_models.architectures.hybrid import LINEAR, HybridConfig
from liger_models.architectures.norms import GatedRMSNorm
from liger_models.architectures.pages import RecurrentPages
from liger_models.kernels.delta.convolution import causal_conv
from liger_models.kernels.delta.rule import gated_delta_rule
from liger_models.kernels.delta.spans import DeltaSpans
from liger_models.kernels.delta.step import causal_conv_step, gated_delta_rule_step


class CausalConv(nn.Conv1d):
    """Depthwise, within each document, with SiLU. `x`: [tokens, channels]."""

    def __init__(self, channels: int, width: int) -> None:
        super().__init__(channels, channels, width, groups=channels, bias=False)

    def forward(self, x: Tensor, spans: DeltaSpans | None, *state: Any) -> Any:  # type: ignore[override]
        """With `spans`, as `causal_conv` from any initial `state`; without, as `causal_conv_step`."""
        if spans is None:
            return causal_conv_step(x, self.weight, *state)
        return causal_conv(x, self.weight, spans, initial_state=state[0])


class GatedDeltaNet(nn.Module):
    """A family adds its input projections, and may rename the norm and the output projection."""

    NORM, OUTPUT = "norm", "out_proj"
    rates, steps = (1.0, 16.0), (0.001, 0.1, 1e-4)  # a new layer's ranges, and the least step

    def __init__(self, config: HybridConfig, *, eps: float | None = None, max_beta: float = 1.0) -> None:
        super().__init__()
        self.key_heads, self.value_heads = config.linear_num_key_heads, config.linear_num_value_heads
        self.key_dim, self.value_dim, self.max_beta = config.linear_key_head_dim, config.linear_value_head_dim, max_beta
        keys, values = self.key_heads * self.key_dim, self.value_heads * self.value_dim
        self.widths, self.lags = (keys, keys, values), config.linear_conv_kernel_dim - 1
        self.add_projections(config.hidden_size)
        self.conv1d = CausalConv(sum(self.widths), config.linear_conv_kernel_dim)
        self.A_log, self.dt_bias = (nn.Parameter(torch.zeros(self.value_heads)) for _ in range(2))
        self.add_module(self.NORM, GatedRMSNorm(self.value_dim, eps or config.rms_norm_eps))
        self.add_module(self.OUTPUT, nn.Linear(values, config.hidden_size, bias=False))

    def add_projections(self, hidden_size: int) -> None:
        raise NotImplementedError

    def project(self, x: Tensor) -> tuple[Tensor, ...]:
        """The joined queries, keys and values; the output's gate; and beta's and the decay's inputs, `b` and `a`."""
        raise NotImplementedError

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """A head forgets at its rate times its step, so the heads remember from about one token to a thousand."""
        shortest, longest, floor = self.steps
        self.A_log.uniform_(*self.rates).clamp_(min=1e-4).log_()
        steps = self.dt_bias.uniform_(math.log(shortest), math.log(longest)).exp_().clamp_(min=floor)
        steps.expm1_().log_()  # the inverse of softplus

    def new_state(self, dtype: torch.dtype, device: torch.device, page_size: int) -> RecurrentPages:
        """What this layer keeps of earlier tokens while it generates."""
        inputs = torch.empty(0, self.lags, sum(self.widths), dtype=dtype, device=device)
        return RecurrentPages(inputs, inputs.new_empty(0, self.value_heads, self.key_dim, self.value_dim).float())

    def scan(
        self, qkv: Tensor, a: Tensor, b: Tensor, spans: DeltaSpans, initial: Any = (None, None)
    ) -> tuple[Tensor, tuple[Tensor | None, ...]]:
        """The rule's output and, from the `initial` rows of the state's parts, their final rows."""
        qkv, inputs = self.conv1d(qkv, spans, initial[0])
        options: dict[str, Any] = {"key_dim": self.key_dim, "value_dim": self.value_dim, "max_beta": self.max_beta}
        out, memory = gated_delta_rule(qkv, a, b, self.A_log, self.dt_bias, spans, initial_state=initial[1], **options)
        return out, (inputs, memory)

    def step(self, qkv: Tensor, a: Tensor, b: Tensor, state: RecurrentPages, pages: Tensor) -> Tensor:
        """One token for each row, which updates its page of the `state`."""
        inputs, memory = zip(state.parts, state.addresses, strict=True)
        qkv = self.conv1d(qkv, None, *inputs, pages)
        return gated_delta_rule_step(qkv, a, b, self.A_log, self.dt_bias, *memory, pages, max_beta=self.max_beta)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        """`x`: [tokens, hidden]."""
        qkv, gate, b, a = self.project(x)
        if context.cache is None:
            spans: Any = context.attention_inputs[LINEAR]
            shard = context.shard
            out = self.scan(qkv, a, b, spans)[0] if shard is None else shard.scan(self, qkv, a, b, spans)
        else:
            out = context.cache.recur(self, qkv, a, b)
        out = getattr(self, self.NORM)(out, gate.view_as(out))
        return apply_linears(out.flatten(1), getattr(self, self.OUTPUT))[0]
