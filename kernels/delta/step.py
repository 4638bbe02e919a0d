"""One new token a row, through the convolution and the delta rule. Each row's state is updated in place.

Row r's state is `states[slots[r]]`. The kernels find the contiguous `states` through `address`, an int64 that holds
their `data_ptr`, so that a CUDA graph outlives them. Rows that share a slot, as padding does, get arbitrary results.
"""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from liger_models.kernels.delta.chunks import L2_EPS, log_decay
from liger_models.kernels.delta.convolution import taps_of
from liger_models.kernels.delta.rule import Heads, inputs_reference
from liger_models.kernels.runtime import cdiv, launch, overlapping, tiles, upcast, use_triton
from liger_models.kernels.runtime.language import kernel, load, sigmoid, store, tl, wait_for_inputs

CONV_COLUMNS = 512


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


@kernel
def _conv_step(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    states_ptr: tl.tensor,
    address_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    y_ptr: tl.tensor,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    mask = columns < CHANNELS
    wait_for_inputs(OVERLAP)
    states_ptr = tl.multiple_of(tl.load(address_ptr).to(states_ptr.dtype), 16)
    states_ptr += tl.load(slots_ptr + row).to(tl.int64) * ((WIDTH - 1) * CHANNELS) + columns
    window: tl.tuple = ()
    for at in tl.static_range(WIDTH - 1):
        window += (load(states_ptr + at * CHANNELS, mask),)
    window += (load(x_ptr + row * CHANNELS + columns, mask),)
    total = tl.zeros((COLUMNS,), tl.float32)
    for at in tl.static_range(WIDTH):
        total += window[at] * load(weight_ptr + columns * WIDTH + at, mask)
    store(y_ptr + row * CHANNELS + columns, total * sigmoid(total), mask)
    for at in tl.static_range(WIDTH - 1):
        store(states_ptr + at * CHANNELS, window[at + 1], mask)


@kernel
def _rule_step(
    qkv_ptr: tl.tensor,
    a_ptr: tl.tensor,
    b_ptr: tl.tensor,
    A_log_ptr: tl.tensor,
    dt_bias_ptr: tl.tensor,
    states_ptr: tl.tensor,
    address_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    out_ptr: tl.tensor,
    max_beta: tl.tensor,
    KEYS: tl.constexpr,
    HEADS: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Some value columns of one row's head."""
    TILES: tl.constexpr = (V + BLOCK_V - 1) // BLOCK_V
    gate, keys = tl.program_id(0) // TILES, tl.arange(0, BLOCK_K)
    row, head = gate // HEADS, gate % HEADS
    values = tl.program_id(0) % TILES * BLOCK_V + tl.arange(0, BLOCK_V)
    wait_for_inputs(OVERLAP)
    states_ptr = tl.multiple_of(tl.load(address_ptr).to(states_ptr.dtype), 16)
    states_ptr += (tl.load(slots_ptr + row).to(tl.int64) * HEADS + head) * (K * V) + (keys[:, None] * V + values)
    inside = (keys[:, None] < K) & (values < V)
    state = load(states_ptr, inside)

    qkv_ptr += row * (2 * KEYS * K + HEADS * V)
    q_ptr = qkv_ptr + head // (HEADS // KEYS) * K + keys
    q, k = load(q_ptr, keys < K), load(q_ptr + KEYS * K, keys < K)
    v = load(qkv_ptr + 2 * KEYS * K + head * V + values, values < V)
    a = tl.load(a_ptr + gate).to(tl.float32) + tl.load(dt_bias_ptr + head).to(tl.float32)
    beta = max_beta * sigmoid(tl.load(b_ptr + gate).to(tl.float32))
    state *= tl.exp(log_decay(a, tl.load(A_log_ptr + head).to(tl.float32)))
    q *= tl.rsqrt((tl.sum(q * q) + L2_EPS) * K)
    k *= tl.rsqrt(tl.sum(k * k) + L2_EPS)
    state += k[:, None] * (beta * (v - tl.sum(k[:, None] * state, 0)))[None, :]
    store(states_ptr, state, inside)
    store(out_ptr + gate * V + values, tl.sum(q[:, None] * state, 0), values < V)


@torch.no_grad()
def causal_conv_step(x: Tensor, weight: Tensor, states: Tensor, address: Tensor, slots: Tensor) -> Tensor:
    """As `causal_conv`, for `x` [rows, channels] and `states` [slots, width - 1, channels]."""
    weight = taps_of(x, weight)
    if not use_triton(x):
        return causal_conv_step_reference(x, weight, states, slots)
    y, grid = x.new_empty(x.shape), (len(x), cdiv(len(weight), CONV_COLUMNS))
    tensors = x.contiguous(), weight.contiguous(), states, address, slots, y
    launch(_conv_step, grid, x, *tensors, *weight.shape, CONV_COLUMNS, num_warps=2, **overlapping(x))
    return y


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
    if not use_triton(qkv):
        q, k, v, g, beta = inputs_reference(qkv, a, b, A_log, dt_bias, heads, max_beta)
        return delta_rule_step_reference(q, k, v, g, beta, states, slots).to(qkv.dtype)
    out = qkv.new_empty(len(qkv), heads.values, heads.value_dim)
    columns, block, warps = tiles.row_tile("delta_step", heads.key_dim, qkv.device)
    grid = (len(qkv) * heads.values * cdiv(heads.value_dim, columns),)
    tensors = *(x.contiguous() for x in (qkv, a, b, A_log, dt_bias)), states, address, slots, out
    launch(
        _rule_step, grid, qkv, *tensors, float(max_beta), *heads, block, columns, num_warps=warps, **overlapping(qkv)
    )
    return out
