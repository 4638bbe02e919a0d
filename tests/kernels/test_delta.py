"""The delta rule and its convolution against their definitions, one token at a time."""

import pytest
import torch
import torch.nn.functional as F

from liger_models import functional as ops
from liger_models import nn
from liger_models.kernels.attention.spans import Tree
from liger_models.kernels.delta import spans as spans_module
from liger_models.kernels.delta.rule import Heads, gated_delta_rule_reference
from liger_models.kernels.delta.step import causal_conv_step, gated_delta_rule_step
from tests.compare import TOLERANCES, assert_close, relative_error
from tests.kernels.delta_cases import packed

KEYS, HEADS, KEY_DIM, VALUE_DIM = 1, 2, 12, 20
CHANNELS = 2 * KEYS * KEY_DIM + HEADS * VALUE_DIM
# Each document's first position, and its length from there.
PACKED = [(0, 1), (0, 63), (0, 2), (0, 100), (0, 1), (0, 20)]
TREE = [(0, 2), (0, 80), (70, 60), (70, 1), (71, 2), (72, 1), (1, 3), (0, 9), (4, 6)]


@pytest.fixture(autouse=True)
def on_device_in_short_lanes(monkeypatch, device):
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
    outs, path, finals, A_log, dt_bias = [], [], [], A_log.expand_as(a), dt_bias.expand_as(a)
    for t, position in enumerate(positions.tolist()):
        if position == 0:
            fresh = x.new_zeros(3, CHANNELS), x.new_zeros(HEADS, KEY_DIM, VALUE_DIM)
            path = [fresh if states is None else (windows[len(finals)], states[len(finals)])]
            finals.append(None)
        window, state = path[position]
        window = torch.cat([window, x[t, None]])
        q, k, v = F.silu((window * weight.T).sum(0)).split([KEY_DIM, KEY_DIM, HEADS * VALUE_DIM])
        q, k = (y / (y.square().sum() + 1e-6).sqrt() for y in (q, k))
        state = state * (-A_log[t].exp() * F.softplus(a[t] + dt_bias[t])).exp()[:, None, None]
        state = state + k[:, None] * (2 * b[t, :, None].sigmoid() * (v.view(HEADS, -1) - k @ state))[:, None]
        outs.append(q @ state / KEY_DIM**0.5)
        finals[-1] = window[1:], state
        path[position + 1 :] = [finals[-1]]
    return [torch.stack(outs), *([] if states is None else map(torch.stack, zip(*finals, strict=True)))]


def assert_follows_the_definition(positions, spans, inputs):
    inputs = [x.requires_grad_() for x in inputs]
    exact_inputs = [x.detach().double().requires_grad_() for x in inputs]
    exact_inputs[4:6] = [x.expand(len(positions), -1) for x in exact_inputs[4:6]]  # to see each token's term
    ours, exact = layer(spans, *inputs), by_definition(positions, *exact_inputs)
    upstream = [torch.randn_like(y) for y in ours]
    ours += torch.autograd.grad(ours, inputs, upstream)
    exact += torch.autograd.grad(exact, exact_inputs, [g.double() for g in upstream])
    for index, (a, b) in enumerate(zip(ours, exact, strict=True)):
        if a.ndim == 1:  # a head's sum may cancel, so its error is measured against the size of its terms
            assert ((a - b.sum(0)).abs() <= 1e-5 * b.abs().sum(0)).all(), f"result {index}"
        else:
            assert_close(a, b, 1e-5, f"result {index}")


def test_packed_documents_start_afresh(backend):
    positions = positions_of(PACKED)
    assert_follows_the_definition(positions, ops.delta_spans(positions == 0), layer_inputs(len(positions)))


def test_documents_fork_at_shared_prefixes(backend):
    positions, forks = positions_of(TREE), 9 if backend == "triton" else None
    spans = ops.delta_spans(positions <= positions.roll(1), tree=Tree.from_positions(positions), forks=forks)
    assert_follows_the_definition(positions, spans, layer_inputs(len(positions)))


def test_sequences_continue_from_their_states(backend):
    positions, count = positions_of([(0, 1), (0, 70), (0, 2)]), 3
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


def test_the_modules_trace_as_one_graph(triton_backend):
    conv, norm = nn.CausalConv1d(CHANNELS), nn.GatedRMSNorm(VALUE_DIM)
    rule, spans = nn.GatedDeltaRule(HEADS, KEY_DIM, VALUE_DIM, max_beta=2.0), ops.delta_spans(torch.arange(9) % 5 == 0)
    x, _, a, b, *_ = layer_inputs(9)
    gate, weights = torch.randn(9, HEADS, VALUE_DIM), (conv.weight, rule.A_log, rule.dt_bias, norm.weight)
    traced = torch.compile(
        lambda: norm(rule(conv(x, spans)[0], a, b, spans)[0], gate), fullgraph=True, backend="aot_eager"
    )
    (out,) = by_definition(torch.arange(9) % 5, x, conv.weight[:, 0], a, b, rule.A_log, rule.dt_bias)
    results = traced(), F.rms_norm(out, [VALUE_DIM], norm.weight, 1e-6) * F.silu(gate)
    ours, expected = (torch.cat([t.flatten() for t in (y, *torch.autograd.grad(y.sum(), weights))]) for y in results)
    assert_close(ours, expected, 1e-5)


def test_no_tokens(backend):
    inputs = [x.requires_grad_() for x in layer_inputs(0)]
    (out,) = layer(ops.delta_spans(torch.ones(0, dtype=torch.bool)), *inputs)
    assert out.shape == (0, HEADS, VALUE_DIM) and not any(g.any() for g in torch.autograd.grad(out.sum(), inputs))


@pytest.mark.skipif(torch.cuda.is_available(), reason="a device-side assert ends the process")
def test_what_does_not_fit_is_refused():
    positions = positions_of(TREE)
    begins, inputs = positions == 0, layer_inputs(len(positions))
    with pytest.raises(ValueError, match="than `forks` allows"):
        ops.delta_spans(begins, tree=Tree.from_positions(positions), forks=2)
    with pytest.raises(ValueError, match="must be the number of documents"):
        ops.delta_spans(begins, sequences=2)
    with pytest.raises(ValueError, match="spans are for 9 tokens"):
        layer(ops.delta_spans(begins[:9]), *inputs)
    with pytest.raises(ValueError, match="initial_state goes with"):
        layer(ops.delta_spans(begins, sequences=3), *inputs)
    with pytest.raises(ValueError, match="width of at most 4"):
        ops.causal_conv(inputs[0], torch.randn(CHANNELS, 5), ops.delta_spans(begins))
    with pytest.raises(ValueError, match="must be queries and keys of 16"):
        ops.gated_delta_rule(inputs[0], *inputs[2:], ops.delta_spans(begins), key_dim=16, value_dim=VALUE_DIM)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["packed", "tree", "continued"])
@pytest.mark.parametrize("heads", [Heads(16, 32, 128, 128), Heads(30, 30, 96, 192)], ids=["qwen", "olmo"])
def test_published_sizes_against_float64(heads, kind):
    tokens, max_beta = 4099, 2.0 if heads.key_dim == 96 else 1.0
    spans = packed(tokens, tree=kind == "tree", sequences=5 if kind == "continued" else None)
    qkv = F.silu(torch.randn(tokens, heads.channels))
    gates = *torch.randn(2, tokens, heads.values), torch.linspace(-8, 2, heads.values), torch.randn(heads.values)
    inputs = [x.bfloat16() for x in (qkv, *gates)] + [0.1 * torch.randn(5, *heads[1:])] * (kind == "continued")
    upstream = torch.randn(tokens, heads.values, heads.value_dim).bfloat16(), torch.randn(5, *heads[1:])

    def results(function, inputs):
        inputs = [x.detach().requires_grad_() for x in inputs]
        outputs = [y for y in function(inputs[:5], *inputs[5:]) if y is not None]
        return [
            *torch.autograd.grad(outputs, inputs, [g.to(y) for g, y in zip(upstream, outputs, strict=False)]),
            *outputs,
        ]

    def op(tensors, state=None):
        options = dict(key_dim=heads.key_dim, value_dim=heads.value_dim, max_beta=max_beta)
        return ops.gated_delta_rule(*tensors, spans, **options, initial_state=state)

    def reference(tensors, state=None):
        return gated_delta_rule_reference(*tensors, spans, heads, max_beta, state)

    ours, exact = results(op, inputs), results(reference, [x.double() for x in inputs])
    assert all(all(map(torch.equal, ours, results(op, inputs))) for _ in range(3))
    errors = list(map(relative_error, ours, exact))
    print(kind, heads, " ".join(f"{error:.1e}" for error in errors))
    # The rule chains twice the roundings of other ops, and the gradients of A_log and dt_bias are sums that cancel.
    bounds = [TOLERANCES[torch.bfloat16] * (6 if x.ndim == 1 else 2) for x in ours]
    assert all(error <= bound for error, bound in zip(errors, bounds, strict=True)), errors
