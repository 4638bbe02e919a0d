"""Faults that fused kernels are known for. Layouts, mutation and frozen inputs are in `test_against_float64.py`."""

import pytest
import torch
import torch.nn.functional as F

from liger_models import functional as ops
from liger_models.kernels.experts.expert_activation import expert_activation
from liger_models.kernels.experts.expert_linear import expert_linear
from liger_models.kernels.experts.routing import route, schedule
from liger_models.kernels.layers.rms_norm import rms_norm_reference
from liger_models.kernels.losses import linear_cross_entropy as chunked
from tests.compare import assert_close, relative_error


@pytest.fixture(autouse=True)
def on_device(device):
    with torch.device(device):
        yield


def leaf(*shape, dtype=torch.float32):
    return torch.randn(*shape, dtype=dtype, requires_grad=True)


def test_transposed_logits(backend):
    logits = torch.tensor([[1.0, 3.0], [2.0, 4.0]], requires_grad=True)
    ops.cross_entropy(logits.T, torch.tensor([0, 1])).backward()
    assert torch.allclose(logits.grad.T, torch.tensor([[-0.366, 0.366], [0.134, -0.134]]), atol=1e-3)


def test_inputs_that_autograd_still_needs(backend):
    def total(f, swiglu, norm):
        z = torch.linspace(-1, 1, 24).view(3, 8).requires_grad_()
        value = (
            f(z.softmax(-1), torch.tensor([0, 7, 2])) + swiglu(z.exp(), z).sum() + (z + norm(z, z[0])).square().sum()
        )
        return torch.autograd.grad(value, z)[0]

    expected = total(F.cross_entropy, lambda a, b: F.silu(a) * b, rms_norm_reference)
    assert_close(total(ops.cross_entropy, ops.swiglu, ops.rms_norm), expected, 1e-5)


@pytest.mark.parametrize("casting", ["llama", "gemma", "none"])
def test_each_casting_rounds_where_its_reference_does(casting, triton_backend):
    x, weight = leaf(64, 256, dtype=torch.bfloat16), leaf(256, dtype=torch.bfloat16)
    y = ops.rms_norm(x, weight, casting=casting)
    for other in ("llama", "gemma", "none"):
        same = (y == rms_norm_reference(x, weight, casting=other)).float().mean()
        assert same > 0.97 if other == casting else same < 0.9


@pytest.mark.parametrize("rows", [0, 3])
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_nothing_to_learn(rows, reduction, backend):
    hidden, weight, target = leaf(rows, 8), leaf(5, 8), torch.full((rows,), -100)
    for loss in (
        ops.cross_entropy(hidden @ weight.T, target, reduction=reduction),
        ops.linear_cross_entropy(hidden, weight, target, reduction=reduction),
    ):
        assert not any(x.any() for x in (loss, *torch.autograd.grad(loss.sum(), [hidden, weight])))


def test_zero_rows(backend):
    x, weight = leaf(0, 8), leaf(8)
    q = ops.swiglu(ops.rms_norm(x, weight), x).view(0, 1, 8)
    q, k = ops.qk_norm_rope(q, q, weight, weight, torch.ones(0, 4), torch.ones(0, 4))
    out = ops.attention(q, k, k, ops.attention_spans(torch.ones(0, dtype=torch.bool)))
    out.sum().backward()
    assert out.shape == (0, 1, 8) and not weight.grad.any()


def test_attention_over_zero_tokens_gives_every_input_a_gradient(backend):
    inputs = leaf(0, 2, 8), leaf(0, 1, 8), leaf(0, 1, 8), leaf(2)
    out = ops.attention(*inputs[:3], ops.attention_spans(torch.ones(0, dtype=torch.bool)), sinks=inputs[3])
    for x, gradient in zip(inputs, torch.autograd.grad(out.sum(), inputs), strict=True):
        assert torch.equal(gradient, torch.zeros_like(x))


def test_masked_logits_count_as_absent(backend):
    kept, target = leaf(2, 7000), torch.tensor([5, 6999])
    ours = ops.cross_entropy(F.pad(kept, (33000, 0), value=-torch.inf), target + 33000)
    expected = F.cross_entropy(kept, target)
    assert_close(ours, expected, 1e-6)
    assert_close(torch.autograd.grad(ours, kept)[0], torch.autograd.grad(expected, kept)[0], 1e-5)


def test_an_ignored_row_may_hold_anything(backend):
    hidden, weight, target = torch.randn(3, 5), leaf(5, 5), torch.tensor([1, -100, 2])
    hidden[1] = torch.nan
    hidden.requires_grad_()
    loss = ops.cross_entropy(hidden, target, softcap=3.0) + ops.linear_cross_entropy(hidden, weight, target)
    assert all(x.isfinite().all() for x in (loss, *torch.autograd.grad(loss, [hidden, weight])))


@pytest.mark.skipif(torch.cuda.is_available(), reason="a device-side assert ends the process")
@pytest.mark.parametrize("label", [5, -1])
def test_a_label_outside_the_vocabulary_is_an_error(label, backend):
    with pytest.raises(ValueError, match="outside the vocabulary"):
        ops.cross_entropy(leaf(1, 5), torch.tensor([label]))
    with pytest.raises(ValueError, match="outside the vocabulary"):
        ops.linear_cross_entropy(leaf(1, 4), leaf(5, 4), torch.tensor([label]))


def test_float16_is_scaled_before_it_is_rounded(backend):
    hidden, weight, target = leaf(16, 16, dtype=torch.half), (0.1 * leaf(50000, 16)).half(), torch.arange(16)
    ours = torch.autograd.grad(1024 * ops.linear_cross_entropy(hidden, weight, target), weight)[0]
    wide = weight.double()
    exact = torch.autograd.grad(1024 * F.cross_entropy(hidden.double() @ wide.T, target), wide)[0]
    assert_close(ours[16:], exact[16:], 2e-3)  # the classes that are no row's target have the smallest gradients


def test_the_heads_gradient_is_as_exact_in_many_chunks_as_in_one(backend, monkeypatch):
    hidden, weight, target = (
        leaf(128, 16, dtype=torch.bfloat16),
        leaf(8, 16, dtype=torch.bfloat16),
        torch.arange(128) % 8,
    )
    wide = weight.double()
    exact = torch.autograd.grad(F.cross_entropy(hidden.double() @ wide.T, target), wide)[0]
    errors = []
    for rows in (128, 1):
        monkeypatch.setattr(chunked, "CHUNK_ROWS", rows)
        monkeypatch.setattr(chunked, "REFERENCE_CHUNK_ROWS", rows)
        errors.append(
            relative_error(torch.autograd.grad(ops.linear_cross_entropy(hidden, weight, target), weight)[0], exact)
        )
    assert errors[1] <= 1.05 * errors[0] < 8e-3


@pytest.mark.parametrize("options", [{}, dict(softcap=2.0), dict(reduction="none"), dict(ignore_index=3)], ids=str)
def test_the_chunked_loss_equals_torchs(options, backend, monkeypatch):
    monkeypatch.setattr(chunked, "CHUNK_ROWS", 4)
    monkeypatch.setattr(chunked, "REFERENCE_CHUNK_ROWS", 4)
    inputs, target = [leaf(2, 7, 6), leaf(9, 6), leaf(9)], torch.arange(14).view(2, 7) % 9
    ours = ops.linear_cross_entropy(inputs[0], inputs[1], target, inputs[2], **options)
    logits, rest = F.linear(*inputs).mT, {key: value for key, value in options.items() if key != "softcap"}
    expected = F.cross_entropy(2 * torch.tanh(logits / 2) if "softcap" in options else logits, target, **rest)
    upstream = torch.randn_like(ours)
    assert_close(ours, expected, 1e-5)
    for a, b in zip(*(torch.autograd.grad(loss, inputs, upstream) for loss in (ours, expected)), strict=True):
        assert_close(a, b, 1e-5)


def test_a_sink_takes_its_share_and_has_a_gradient(backend):
    q, k, v = (torch.full((1, 1, 1), value, requires_grad=True) for value in (1.0, 1.0, 2.0))
    sink = torch.zeros(1, requires_grad=True)
    out = ops.attention(q, k, v, ops.attention_spans(torch.tensor([True])), scale=1.0, sinks=sink)
    out.sum().backward()
    assert [x.item() for x in (out, q.grad, sink.grad)] == pytest.approx([1.4621, 0.3932, -0.3932], abs=1e-4)


def test_dropout_drops_its_share_and_keeps_the_mean(backend):
    """With equal scores and one-hot values, the output is the attention weights."""
    spans = ops.attention_spans(torch.arange(64) == 0, two_way=torch.ones(64, dtype=torch.bool))
    zeros, values = torch.zeros(64, 2, 64), torch.eye(64)[:, None].expand(64, 2, 64)
    first, second = (ops.attention(zeros, zeros, values, spans, dropout=0.25) for _ in range(2))
    assert (first == 0).float().mean().item() == pytest.approx(0.25, abs=0.02)
    assert first.sum(-1).mean().item() == pytest.approx(1.0, abs=0.03)
    assert not torch.equal(first, second) and not torch.equal(first[:, 0], first[:, 1])


@pytest.mark.parametrize("seed", range(20))
def test_spans_equal_the_mask_written_out(seed):
    torch.manual_seed(seed)
    index, window = torch.arange(40), [None, 1, 3, 9][seed % 4]
    begins, image = (torch.rand(40) < 0.1) | (index == 0), torch.rand(40) < 0.6
    document, block = begins.cumsum(0), (~image).cumsum(0)
    two_way = image[:, None] & image & (block[:, None] == block)
    mask = (
        (document[:, None] == document)
        & ((index <= index[:, None]) | two_way)
        & (index > index[:, None] - (window or 99))
    )
    first, end, first_query, end_query = ops.attention_spans(begins, window=window, two_way=image)[..., None]
    assert torch.equal((index >= first) & (index < end), mask)
    assert torch.equal((index >= first_query) & (index < end_query), mask.T)


def test_routing_breaks_ties_low_and_survives_nan(triton_backend):
    logits = torch.tensor([[1.0, 2, 2, 2, 0], [torch.nan] * 5, [-torch.inf, 0, -torch.inf, -torch.inf, -torch.inf]])
    weights, chosen = route(logits, 2, normalize=True)
    assert chosen.tolist() == [[1, 2], [0, 1], [1, 0]]
    assert weights[0].tolist() == [0.5, 0.5] and weights[1].isnan().all() and weights[2].tolist() == [1, 0]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ops.rms_norm(leaf(2, 4), leaf(5)), "weight has shape"),
        (lambda: ops.rms_norm(leaf(2, 4), leaf(4), casting="olmo"), "casting"),
        (lambda: ops.swiglu(leaf(2, 4), leaf(4)), "up has shape"),
        (lambda: ops.rope(leaf(3, 1, 4), leaf(3, 1, 4), torch.ones(3, 4), torch.ones(3, 4)), "cos and sin"),
        (lambda: ops.cross_entropy(leaf(2, 4), torch.zeros(3).long()), "target must be"),
        (lambda: ops.cross_entropy(leaf(2, 4), torch.zeros(2).long(), reduction="avg"), "reduction"),
        (lambda: ops.linear_cross_entropy(leaf(2, 4), leaf(4, 9), torch.zeros(2).long()), "weight must be"),
        (lambda: ops.attention(leaf(2, 3, 8), leaf(2, 2, 8), leaf(2, 2, 8), torch.ones(4, 2)), "do not fit"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_an_unknown_back_end_is_an_error(monkeypatch):
    monkeypatch.setenv("LIGER_MODELS_BACKEND", "cuda")
    with pytest.raises(ValueError, match="LIGER_MODELS_BACKEND"):
        ops.swiglu(leaf(2), leaf(2))


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["rms_norm", "swiglu", "cross_entropy", "rope"])
def test_offsets_past_two_to_the_31(name):
    weight = torch.randn(4096, dtype=torch.bfloat16)

    def rope(x):
        table = torch.full((len(x), 64), 0.5)
        return ops.rope(x.view(-1, 32, 128), weight[:128].expand(len(x), 1, 128), table, table)[0]

    op = {
        "rms_norm": lambda x: ops.rms_norm(x, weight),
        "swiglu": lambda x: ops.swiglu(x, x.detach()),
        "cross_entropy": lambda x: ops.cross_entropy(x, torch.ones(len(x), dtype=torch.long), reduction="none"),
        "rope": rope,
    }[name]

    def last_row(x):
        y = op(x)
        return y[-1].detach().clone(), torch.autograd.grad(y, x, y.detach())[0][-1].clone()

    x = leaf(600000, 4096, dtype=torch.bfloat16)
    assert all(map(torch.equal, last_row(x), last_row(x[-1:].detach().clone().requires_grad_())))
    del x
    torch.cuda.empty_cache()


@pytest.mark.gpu
def test_over_a_million_routed_rows():
    x, logits = torch.randn(140000, 2048, dtype=torch.bfloat16), torch.randn(140000, 16)
    up, down = (0.02 * torch.randn(16, *shape, dtype=torch.bfloat16) for shape in [(2048, 64), (32, 2048)])

    def last_row(x, logits):
        weights, chosen = route(logits, 8, normalize=True)
        plan = schedule(chosen, 16)
        hidden = expert_activation(expert_linear(x, up, plan, from_tokens=True), weights, plan)
        return expert_linear(hidden, down, plan, to_tokens=True)[-1].clone()

    logits[-1, -1] = 2.0  # the last token goes to the last expert, and so has the last row
    assert torch.equal(last_row(x, logits), last_row(x[-1:], logits[-1:]))
    torch.cuda.empty_cache()


def test_the_first_of_equal_logits_is_predicted(backend):
    logits = torch.zeros(4, 20001)
    for row, places in enumerate([(8195, 9), (20000, 16385), (13, 12), ()]):  # across blocks, and within a thread's 8
        logits[row, list(places)] = 1.0
    out = ops.cross_entropy(logits, torch.zeros(4, dtype=torch.int64), return_predicted_tokens=True)
    assert out.predicted_tokens.tolist() == [9, 16385, 12, 0]
