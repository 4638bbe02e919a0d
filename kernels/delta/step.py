"""One new token a row, through the convolution and the delta rule. Each row's state is updated in place.

Row r's state is `states[slots[r]]`. The kernels find the contiguous `states` through `address`, an int64 that holds
their `data_ptr`, so that a CUDA graph outlives them. Rows that share a slot, as padding does, get arbitrary results.
"""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from liger_models.kernels.delta.convolution import taps_of
from liger_models.kernels.delta.rule import Heads, inputs_reference
from liger_models.kernels.runtime import upcast


def causal_conv_step_reference(x: Tensor, weight: Tensor, states: Tensor, slots: Tensor) -> Tensor:
    window = torch.cat([states[slots], x[:, None].to(states.dtype)], 1)
    states[slots] = window[:, 1:]
    return F.silu((upcast(window) * upcast(weight).T).sum(1)).to(x.dtype)


def delta_rule_step_reference(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, states: Tensor, slots: Tensor
) -> Tensor:
    state = states[slots] * g.exp()[..., None]
    state += k[..., None] * (beta * (v - (k[..., None] * state).sum(2)))[:, :, None]
    states[slots] = state.to(states.dtype)
    return (q[..., None] * state).sum(2)


@torch.no_grad()
def causal_conv_step(x: Tensor, weight: Tensor, states: Tensor, address: Tensor, slots: Tensor) -> Tensor:
    """As `causal_conv`, for `x` [rows, channels] and `states` [slots, width - 1, channels]."""
    return causal_conv_step_reference(x, taps_of(x, weight), states, slots)


@torch.no_grad()
def gated_delta_rule_step(
    qkv: Tensor,
    a: Tensor,
    b: Tensor,
    A_log: Tensor,
    dt_bias: Tensor,
    states: Tensor,
    address: Tensor,
    slots: Tensor,
    *,
    max_beta: float = 1.0,
) -> Tensor:
    """As `gated_delta_rule`, for `qkv` [rows, channels] and float32 `states` [slots, heads, key_dim, value_dim]."""
    heads = Heads.of(qkv, a, b, A_log, dt_bias, *states.shape[2:])
    q, k, v, g, beta = inputs_reference(qkv, a, b, A_log, dt_bias, heads, max_beta)
    return delta_rule_step_reference(q, k, v, g, beta, states, slots).to(qkv.dtype)
