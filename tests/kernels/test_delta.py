"""The delta rule and its convolution against their definitions, one token at a time."""

import pytest
import torch
import torch.nn.functional as F

from liger_models import functional as ops
from liger_models.kernels.attention.spans import Tree
from liger_models.kernels.delta import spans as spans_module
from liger_models.kernels.delta.step import causal_conv_step, gated_delta_rule_step
from tests.compare import assert_close

KEYS, HEADS, KEY_DIM, VALUE_DIM = 1, 2, 12, 20
CHANNELS = 2 * KEYS * KEY_DIM + HEADS * VALUE_DIM
# Each document's first position, and its length from there.
PACKED = [(0, 1), (0, 63), (0, 2), (0, 140), (0, 1), (0, 1), (0, 30)]
TREE = [(0, 100), (70, 70), (70, 1), (71, 2), (72, 1), (69, 5), (1, 3), (0, 2), (0, 9), (4, 6)]


@pytest.fixture(autouse=True)
def short_lanes(monkeypatch, device):
    monkeypatch.setattr(spans_module, "LANE_TOKENS", 128)
    with torch.device(device):
        yield


def positions_of(documents):
    return torch.cat([torch.arange(first, first + length) for first, length in documents])


def layer_inputs(tokens):
    """x, the convolution's weight, a, b, A_log and dt_bias. One head remembers for hundreds of tokens."""
    shapes = (tokens, CHANNELS), (CHANNELS, 4), (tokens, HEADS), (tokens, HEADS)
    return [*map(torch.randn, shapes), torch.tensor([-6.0, 0.0]), torch.randn(HEADS)]


def layer(spans, x, weight, a, b, A_log, dt_bias, window=None, state=None):
    qkv, window = ops.causal_conv(x, weight, spans, initial_state=window)
    out, state = ops.gated_delta_rule(
        qkv, a, b, A_log, dt_bias, spans, key_dim=KEY_DIM, value_dim=VALUE_DIM, max_beta=2.0, initial_state=state
    )
    return [out] if state is None else [out, window, state]


def by_definition(positions, x, weight, a, b, A_log, dt_bias, windows=None, states=None):
    outs, path, finals = [], [], []
    for t, position in enumerate(positions.tolist()):
        if position == 0:
            fresh = x.new_zeros(3, CHANNELS), x.new_zeros(HEADS, KEY_DIM, VALUE_DIM)
            path = [fresh if states is None else (windows[len(finals)], states[len(finals)])]
            finals.append(None)
        window, state = path[position]
        window = torch.cat([window, x[t, None]])
        q, k, v = F.silu((window * weight.T).sum(0)).split([KEY_DIM, KEY_DIM, HEADS * VALUE_DIM])
        q, k = (y / (y.square().sum() + 1e-6).sqrt() for y in (q, k))
        state = state * (-A_log.exp() * F.softplus(a[t] + dt_bias)).exp()[:, None, None]
        state = state + k[:, None] * (2 * b[t, :, None].sigmoid() * (v.view(HEADS, -1) - k @ state))[:, None]
        outs.append(q @ state / KEY_DIM**0.5)
        finals[-1] = window[1:], state
        path[position + 1 :] = [finals[-1]]
    return [torch.stack(outs), *([] if states is None else map(torch.stack, zip(*finals, strict=True)))]


def assert_follows_the_definition(positions, spans, inputs):
    inputs = [x.requires_grad_() for x in inputs]
    exact_inputs = [x.detach().double().requires_grad_() for x in inputs]
    ours, exact = layer(spans, *inputs), by_definition(positions, *exact_inputs)
    upstream = [torch.randn_like(y) for y in ours]
    ours += torch.autograd.grad(ours, inputs, upstream)
    exact += torch.autograd.grad(exact, exact_inputs, [g.double() for g in upstream])
    for index, (a, b) in enumerate(zip(ours, exact, strict=True)):
        assert_close(a, b, 2e-5, f"result {index}")


def test_packed_documents_start_afresh(backend):
    positions = positions_of(PACKED)
    assert_follows_the_definition(positions, ops.delta_spans(positions == 0), layer_inputs(len(positions)))


@pytest.mark.parametrize("forks", [None, 9])
def test_documents_fork_at_shared_prefixes(forks, backend):
    positions = positions_of(TREE)
    spans = ops.delta_spans(positions <= positions.roll(1), tree=Tree.from_positions(positions), forks=forks)
    assert_follows_the_definition(positions, spans, layer_inputs(len(positions)))


def test_sequences_continue_from_their_states(backend):
    positions, count = positions_of(PACKED), len(PACKED)
    states = torch.randn(count, 3, CHANNELS), torch.randn(count, HEADS, KEY_DIM, VALUE_DIM)
    spans = ops.delta_spans(positions == 0, sequences=count)
    assert_follows_the_definition(positions, spans, [*layer_inputs(len(positions)), *states])


def test_a_step_updates_only_its_rows_states(backend):
    x, weight, *gates = inputs = layer_inputs(2)
    windows, states, slots = (
        torch.randn(4, 3, CHANNELS),
        torch.randn(4, HEADS, KEY_DIM, VALUE_DIM),
        torch.tensor([3, 1]),
    )
    out, *finals = by_definition(torch.zeros(2, dtype=torch.long), *inputs, windows[slots], states[slots])
    expected = [old.index_copy(0, slots, new) for old, new in zip((windows, states), finals, strict=True)]
    qkv = causal_conv_step(x, weight, windows, torch.tensor([windows.data_ptr()]), slots.int())
    ours = gated_delta_rule_step(qkv, *gates, states, torch.tensor([states.data_ptr()]), slots.int(), max_beta=2.0)
    for a, b in zip((ours, windows, states), (out, *expected), strict=True):
        assert_close(a, b, 1e-5)
