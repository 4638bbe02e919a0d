"""The modules of `liger_models.nn` that no model here is built from. Where torch has one, ours is its subclass."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from liger_models import functional as ops
from liger_models.architectures.fusion import apply_linears
from liger_models.architectures.norms import RMSNorm
from liger_models.kernels.delta.spans import DeltaSpans
from liger_models.kernels.matmul.projection import Gating


class AddRMSNorm(RMSNorm):
    """Returns `rms_norm(x + residual)` and `x + residual`."""

    def forward(self, x: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        return self.add_and_forward(x, residual)


class GroupNorm(nn.GroupNorm):
    """`torch.nn.GroupNorm`, whose bias can be left out in every version of torch."""

    def __init__(
        self, num_groups: int, num_channels: int, eps: float = 1e-5, affine: bool = True, *, bias: bool = True
    ) -> None:
        super().__init__(num_groups, num_channels, eps, affine)
        if not bias:
            self.register_parameter("bias", None)

    def reset_parameters(self) -> None:
        for parameter, value in ((self.weight, 1.0), (self.bias, 0.0)):
            if parameter is not None:
                nn.init.constant_(parameter, value)

    def forward(self, x: Tensor) -> Tensor:
        return ops.group_norm(x, self.num_groups, self.weight, self.bias, self.eps)


class PolyNorm(nn.Module):
    """`functional.poly_norm`. The three weights start at 1/3, and the bias at 1."""

    def __init__(self, eps: float = 1e-6) -> None:
        super().__init__()
        self.weight, self.bias, self.eps = nn.Parameter(torch.empty(3)), nn.Parameter(torch.empty(())), eps
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.constant_(self.weight, 1 / 3)
        nn.init.ones_(self.bias)

    def forward(self, x: Tensor) -> Tensor:
        return ops.poly_norm(x, self.weight, self.bias, self.eps)

    def extra_repr(self) -> str:
        return f"eps={self.eps}"


class DyT(nn.Module):
    """`functional.dyt`. `gamma` starts at 1, and `beta` at 0."""

    def __init__(self, hidden_size: int, beta: bool = True, init_alpha: float = 0.5) -> None:
        super().__init__()
        self.alpha, self.gamma = nn.Parameter(torch.empty(1)), nn.Parameter(torch.empty(hidden_size))
        self.beta = nn.Parameter(torch.empty(hidden_size)) if beta else None
        self.init_alpha = init_alpha
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.constant_(self.alpha, self.init_alpha)
        nn.init.ones_(self.gamma)
        if self.beta is not None:
            nn.init.zeros_(self.beta)

    def forward(self, x: Tensor) -> Tensor:
        return ops.dyt(x, self.alpha, self.gamma, self.beta)

    def extra_repr(self) -> str:
        return f"{len(self.gamma)}, beta={self.beta is not None}, init_alpha={self.init_alpha}"


class MRoPE(nn.Module):
    """`functional.mrope`. It stores no tensor, so no cast can round its frequencies."""

    def __init__(self, mrope_section: Sequence[int], theta: float, *, interleaved: bool = True) -> None:
        super().__init__()
        self.mrope_section, self.theta, self.interleaved = tuple(mrope_section), theta, interleaved

    def forward(self, q: Tensor, k: Tensor, position_ids: Tensor) -> tuple[Tensor, Tensor]:
        return ops.mrope(q, k, position_ids, self.mrope_section, self.theta, interleaved=self.interleaved)

    def extra_repr(self) -> str:
        return f"{self.mrope_section}, theta={self.theta}, interleaved={self.interleaved}"


class Softmax(nn.Softmax):
    dim: int

    def __init__(self, dim: int = -1) -> None:
        super().__init__(dim)

    def forward(self, x: Tensor) -> Tensor:
        return ops.softmax(x, self.dim)


class Sparsemax(nn.Module):
    def __init__(self, dim: int = -1) -> None:
        super().__init__()
        self.dim = dim

    def forward(self, x: Tensor) -> Tensor:
        return ops.sparsemax(x, self.dim)

    def extra_repr(self) -> str:
        return f"dim={self.dim}"


class Embedding(nn.Embedding):
    """`torch.nn.Embedding`, without `max_norm`, `scale_grad_by_freq` and `sparse`."""

    def forward(self, indices: Tensor) -> Tensor:
        if self.max_norm is not None or self.scale_grad_by_freq or self.sparse:
            raise ValueError("max_norm, scale_grad_by_freq and sparse are not supported; torch.nn.Embedding has them")
        return ops.embedding(indices, self.weight, self.padding_idx)


class CausalConv1d(nn.Conv1d):
    """`functional.causal_conv`, with the weight of a depthwise `torch.nn.Conv1d`."""

    def __init__(self, channels: int, kernel_size: int = 4) -> None:
        super().__init__(channels, channels, kernel_size, groups=channels, bias=False)

    def forward(  # type: ignore[override]
        self, x: Tensor, spans: DeltaSpans, initial_state: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        return ops.causal_conv(x, self.weight, spans, initial_state=initial_state)


class GatedDeltaRule(nn.Module):
    """`functional.gated_delta_rule`. `exp(A_log)` starts between 1 and 16, and `softplus(dt_bias)` at 0.01."""

    def __init__(self, heads: int, key_dim: int, value_dim: int, *, max_beta: float = 1.0) -> None:
        super().__init__()
        self.A_log, self.dt_bias = nn.Parameter(torch.empty(heads)), nn.Parameter(torch.empty(heads))
        self.key_dim, self.value_dim, self.max_beta = key_dim, value_dim, max_beta
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        self.A_log.uniform_(1, 16).log_()
        self.dt_bias.fill_(0.01).expm1_().log_()

    def forward(
        self, qkv: Tensor, a: Tensor, b: Tensor, spans: DeltaSpans, initial_state: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        return ops.gated_delta_rule(
            qkv,
            a,
            b,
            self.A_log,
            self.dt_bias,
            spans,
            key_dim=self.key_dim,
            value_dim=self.value_dim,
            max_beta=self.max_beta,
            initial_state=initial_state,
        )

    def extra_repr(self) -> str:
        return f"{len(self.A_log)}, {self.key_dim}, {self.value_dim}, max_beta={self.max_beta}"


class SwiGLUMLP(nn.Module):
    """`down_proj(silu(gate_proj(x)) * up_proj(x))`."""

    def __init__(self, hidden_size: int, intermediate_size: int, *, bias: bool = False) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(hidden_size, intermediate_size, bias=bias)
        self.up_proj = nn.Linear(hidden_size, intermediate_size, bias=bias)
        self.down_proj = nn.Linear(intermediate_size, hidden_size, bias=bias)
        self.activation = "silu"

    def forward(self, x: Tensor) -> Tensor:
        gating = Gating(self.activation)
        gate, up = apply_linears(x.reshape(-1, x.shape[-1]), self.gate_proj, self.up_proj, gating=gating)
        return apply_linears(gate, self.down_proj, activation=self.activation, up=up, gating=gating)[0].view(x.shape)


class GeGLUMLP(SwiGLUMLP):
    """The same with GELU, in the tanh form that Gemma uses."""

    def __init__(self, hidden_size: int, intermediate_size: int, *, bias: bool = False) -> None:
        super().__init__(hidden_size, intermediate_size, bias=bias)
        self.activation = "gelu_pytorch_tanh"
