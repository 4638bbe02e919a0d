"""The layers that no model here is built from. Sizes, layouts and frozen inputs are in `test_against_float64.py`."""

import pytest
import torch
import torch.nn.functional as F

from liger_models import functional as ops
from liger_models import nn
from liger_models.kernels.layers.sparsemax import sparsemax_reference
from tests.compare import TOLERANCES, assert_close
from tests.kernels.cases import build
from tests.kernels.checks import check, scattered

LAYERS = ["group_norm", "poly_norm", "dyt", "softmax", "sparsemax", "embedding"]


@pytest.fixture(autouse=True)
def on_device(device):
    with torch.device(device):
        yield


def leaf(*shape, dtype=torch.float32):
    return torch.randn(shape, dtype=dtype, requires_grad=True)


def with_gradients(y, inputs, upstream):
    return y, *torch.autograd.grad(y, inputs, upstream)


def assert_same(ours, expected, inputs, tolerance=1e-5):
    upstream = torch.randn_like(ours)
    for a, b in zip(*(with_gradients(y, inputs, upstream.to(y.dtype)) for y in (ours, expected)), strict=True):
        assert_close(a, b, tolerance)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", [*LAYERS, "group_norm-plain", "softmax-inner", "embedding-padded"])
def test_the_references_against_float64(name, dtype, device, monkeypatch):
    monkeypatch.setenv("LIGER_MODELS_BACKEND", "reference")
    check(build(name, device), dtype)


def test_values_worked_out_from_the_formulas(backend):
    x = torch.tensor([1.0, -2.0])
    # The mean squares of x³, x² and x are 32.5, 8.5 and 2.5.
    expected = [1 / 32.5**0.5 + 2 / 8.5**0.5 + 3 / 2.5**0.5 + 4, -8 / 32.5**0.5 + 8 / 8.5**0.5 - 6 / 2.5**0.5 + 4]
    assert ops.poly_norm(x, torch.tensor([1.0, 2, 3]), torch.tensor(4.0)).tolist() == pytest.approx(expected, 1e-5)
    # tanh(0.5) is 0.462117, and tanh(1) is 0.761594.
    y = ops.dyt(x, torch.tensor(0.5), torch.tensor([2.0, 3]), torch.tensor([1.0, 0]))
    assert y.tolist() == pytest.approx([1.924234, -2.284782], 1e-5)
    scores = torch.tensor([1.0, 0.5, -1], requires_grad=True)
    y, grad = with_gradients(ops.sparsemax(scores), scores, torch.tensor([1.0, 3, 9]))
    assert y.tolist() == [0.75, 0.25, 0] and grad.tolist() == [-1, 1, 0]


@pytest.mark.parametrize("name", ["group_norm", "poly_norm", "dyt"])
def test_float32_parameters_with_bfloat16_inputs_under_autocast(name, device, backend):
    call = build(name, device)
    inputs = [x.to(torch.float32 if i else torch.bfloat16).requires_grad_() for i, x in enumerate(call.inputs)]
    with torch.autocast(device, torch.bfloat16):
        y = call.op(*inputs)
    assert y.dtype == torch.bfloat16
    assert_same(y, call.reference(*(x.double() for x in inputs)), inputs, TOLERANCES[torch.bfloat16])


@pytest.mark.parametrize("shape", [(0, 4, 6), (2, 4, 0)], ids=str)
def test_empty_inputs(shape, backend):
    x, width = leaf(*shape), shape[-1]
    parameters = [leaf(4), leaf(4), leaf(3), leaf(), leaf(1), leaf(width), leaf(width), leaf(5, width)]
    outputs = [
        ops.group_norm(x, 2, *parameters[:2]),
        ops.poly_norm(x, *parameters[2:4]),
        ops.dyt(x, *parameters[4:7]),
        ops.softmax(x),
        ops.sparsemax(x),
        ops.embedding(torch.zeros(shape[:2], dtype=torch.long), parameters[7]),
    ]
    assert all(y.shape == shape for y in outputs)
    assert not any(grad.any() for grad in torch.autograd.grad(sum(outputs).sum(), [x, *parameters]))


@pytest.mark.parametrize("op", [ops.softmax, ops.sparsemax])
def test_masked_scores_count_as_absent(op, backend):
    kept = leaf(1, 7000)
    scores = F.pad(kept, (33000, 0, 0, 1), value=-torch.inf)  # the second row is masked whole
    upstream = torch.randn(2, 40000).masked_fill(scores.isinf(), torch.inf)  # as from a logarithm of the result
    y, grad = with_gradients(op(scores), scores, upstream)
    assert not y[scores.isinf()].any() and not grad[scores.isinf()].any()
    for a, b in zip((y, grad), with_gradients(op(kept), kept, upstream[:1, 33000:]), strict=True):
        assert_close(a[:1, 33000:], b, 1e-5)


@pytest.mark.parametrize("op", [ops.softmax, ops.sparsemax])
def test_huge_scores_are_safe_and_nan_is_not_hidden(op, backend):
    y = op(torch.tensor([[1e30, 1e30, -1e30], [0, torch.nan, 1], [0, torch.inf, 1]]))
    assert y[0].tolist() == [0.5, 0.5, 0] and y[1].isnan().any() and y[2].isnan().any()


@pytest.mark.parametrize("dim", [0, 1, -2, 2])
def test_any_axis(dim, backend):
    x = leaf(3, 4, 5)
    assert_same(ops.softmax(x, dim), x.softmax(dim), [x])
    assert_same(ops.sparsemax(x, dim), sparsemax_reference(x.movedim(dim, -1)).movedim(-1, dim), [x])


def test_softmax_in_another_dtype_and_of_one_number(backend):
    x = leaf(3, 9, dtype=torch.bfloat16)
    assert_close(ops.softmax(x, dtype=torch.float32), x.double().softmax(-1), 1e-6)
    assert ops.softmax(leaf()).tolist() == ops.sparsemax(leaf()).tolist() == 1


def test_a_probability_that_rounds_to_one_keeps_its_gradient(triton_backend):
    x = torch.tensor([9.0, 0, 1], dtype=torch.bfloat16, requires_grad=True)
    y, upstream = ops.softmax(x), torch.tensor([1.0, 2, 3])
    assert y[0] == 1
    exact = torch.autograd.grad(x.double().softmax(-1), x, upstream.double())[0]
    assert_close(torch.autograd.grad(y, x, upstream.bfloat16())[0], exact, TOLERANCES[torch.bfloat16])


def test_a_score_on_the_threshold_gets_no_gradient(backend):
    """In row k, the first k scores sum to 1 and all the rest are 0, which is the threshold."""
    counts, columns = torch.arange(1, 61)[:, None], torch.arange(64)
    x = torch.where(columns == 0, 65 - counts, columns < counts).div(64).requires_grad_()
    y, grad = with_gradients(ops.sparsemax(x), x, torch.randn(60, 64))
    assert torch.equal(y, x) and not grad[x == 0].any()


@pytest.mark.parametrize("length", [50, 8200])
def test_group_norm_far_from_zero(length, backend):
    """Σx² - (Σx)² would lose every digit of the variance in float32."""
    x = (torch.randn(1, 2, length) + 500).requires_grad_()
    assert_same(ops.group_norm(x, 1), F.group_norm(x.double(), 1), [x], 2e-4)  # float32 holds the mean only to 3e-5


def test_float16_powers_do_not_overflow(backend):
    x, weight = (300 * torch.randn(2, 4, 16)).half().requires_grad_(), torch.ones(3)
    assert_close(ops.poly_norm(x, weight), ops.poly_norm(x.float(), weight), TOLERANCES[torch.float16])
    assert_close(ops.group_norm(x, 2), F.group_norm(x.double(), 2), TOLERANCES[torch.float16])


def test_dyt_near_zero_and_at_infinity(backend):
    x, alpha = torch.tensor([1e-6, -1e-3, 0.19, 0.21, torch.inf, -torch.inf], requires_grad=True), torch.ones(1)
    y, *grads = with_gradients(ops.dyt(x, alpha.requires_grad_(), torch.ones(6)), [x, alpha], torch.ones(6))
    assert y.tolist() == pytest.approx(x.double().tanh().tolist(), rel=1e-5)
    assert all(grad.isfinite().all() for grad in grads)


def test_a_frequent_tokens_gradient_is_rounded_once(backend):
    """Added one at a time in bfloat16, the sum would stop at 256."""
    weight, indices = leaf(3, 8, dtype=torch.bfloat16), torch.tensor([0] * 5 + [2] * 400)
    ops.embedding(indices[torch.randperm(405)].int(), weight).sum().backward()
    assert weight.grad.tolist() == [[5] * 8, [0] * 8, [400] * 8]


@pytest.mark.parametrize("padding_idx", [1, -3])
def test_padding_is_read_but_not_trained(padding_idx, backend):
    weight, indices = leaf(4, 8), scattered(torch.tensor([[1, 3], [0, 1]]))
    upstream = torch.ones(2, 2, 8).masked_fill(indices[..., None] == 1, torch.nan)
    y, grad = with_gradients(ops.embedding(indices, weight, padding_idx), weight, upstream)
    assert torch.equal(y, weight[indices]) and grad[:, 0].tolist() == [1, 0, 0, 1]


@pytest.mark.skipif(torch.cuda.is_available(), reason="a device-side assert ends the process")
@pytest.mark.parametrize("index", [4, -1])
def test_an_index_outside_the_table_is_an_error(index, backend):
    with pytest.raises(ValueError, match="outside the embedding table"):
        ops.embedding(torch.tensor([0, index]), leaf(4, 8))


def test_packing_puts_each_quarter_in_two_bits():
    weight = torch.tensor([-1, 2, 0, 2, 1, 2, 2, -1])
    assert ops.pack_int2(weight).tolist() == [0b11_10_01_00, 0b00_11_11_11]
    assert weight.tolist() == [-1, 2, 0, 2, 1, 2, 2, -1]
    for dtype in (torch.int8, torch.int64, torch.bfloat16):
        weight = torch.randint(-1, 3, (12, 5)).to(dtype)
        assert torch.equal(ops.unpack_int2(ops.pack_int2(weight)), weight.to(torch.int8))


@pytest.mark.skipif(torch.cuda.is_available(), reason="a device-side assert ends the process")
@pytest.mark.parametrize("value", [3, -2, 0.5, 257, torch.nan])
def test_a_weight_that_two_bits_cannot_hold_is_an_error(value):
    with pytest.raises(ValueError, match="two bits"):
        ops.pack_int2(torch.tensor([0, 0, 0, value]))


def check_int2(shape, width, layout=lambda x: x):
    x = torch.randint(-128, 128, shape, dtype=torch.int8)
    weight = torch.randint(-1, 3, (shape[-1], width), dtype=torch.int8)
    out = ops.int2_matmul(layout(x), layout(ops.pack_int2(weight)))
    assert out.dtype == torch.int32 and torch.equal(out.double(), x.double() @ weight.double())


@pytest.mark.parametrize(
    ("shape", "width"), [((12,), 3), ((2, 9, 532), 35), ((130, 268), 131), ((1160, 4), 130), ((0, 8), 3), ((2, 0), 3)]
)
def test_int2_matmul_is_exact(shape, width, backend):
    check_int2(shape, width, scattered)


@pytest.mark.gpu
@pytest.mark.parametrize(("rows", "depth", "width"), [(1, 2560, 6912), (63, 6912, 2560), (4099, 6912, 2560)])
def test_int2_matmul_at_published_sizes(rows, depth, width):
    check_int2((rows, depth), width)


def compile_every_layer(compiler):
    def everything(x, vector, scalars, table, indices, small):
        y = ops.group_norm(x, 2, vector, -vector) + ops.embedding(indices, table, 0)
        y = ops.poly_norm(ops.dyt(y, scalars[:1], vector, -vector), scalars, scalars[0])
        return ops.softmax(y, 1) + ops.sparsemax(y) + ops.int2_matmul(small, ops.pack_int2(small[0]))

    torch.compiler.reset()
    inputs = [leaf(2, 4, 4), leaf(4), leaf(3), leaf(5, 4)]
    integers = torch.randint(5, (2, 4)), torch.randint(-1, 2, (2, 4, 4), dtype=torch.int8)
    compiled = torch.compile(everything, fullgraph=True, backend=compiler)
    assert_same(compiled(*inputs, *integers), everything(*inputs, *integers), inputs)


def test_the_layers_are_one_graph(triton_backend):
    compile_every_layer("aot_eager")


@pytest.mark.gpu
def test_the_layers_with_inductor():
    compile_every_layer("inductor")


@pytest.mark.parametrize(
    ("ours", "theirs", "make_input"),
    [
        (lambda: nn.GroupNorm(2, 4, 0.1), lambda: torch.nn.GroupNorm(2, 4, 0.1), lambda: torch.randn(2, 4, 3)),
        (lambda: nn.Embedding(5, 4, 1), lambda: torch.nn.Embedding(5, 4, 1), lambda: torch.arange(5)),
    ],
)
def test_modules_share_torchs_parameters(ours, theirs, make_input):
    ours, theirs, x = ours(), theirs(), make_input()
    theirs.load_state_dict({name: torch.randn_like(value) for name, value in theirs.state_dict().items()})
    ours.load_state_dict(theirs.state_dict())
    assert_close(ours(x), theirs(x), 1e-5)
    for module in (ours, theirs):
        module(x).sin().sum().backward()
    for a, b in zip(ours.parameters(), theirs.parameters(), strict=True):
        assert_close(a.grad, b.grad, 1e-5)


def test_the_modules_options_take_effect():
    x, other = torch.randn(2, 4, 6), torch.randn(2, 4, 6)
    swiglu, geglu = nn.SwiGLUMLP(6, 5), nn.GeGLUMLP(6, 5, bias=True)
    for ours, expected in [
        (nn.PolyNorm(0.5)(x), ops.poly_norm(x, torch.full((3,), 1 / 3), torch.ones(()), 0.5)),
        (nn.DyT(6, init_alpha=2.0)(x), (2 * x).tanh()),
        (nn.Softmax(1)(x), x.softmax(1)),
        (nn.Sparsemax(1)(x), ops.sparsemax(x, 1)),
        (nn.GroupNorm(2, 4, affine=False)(x), F.group_norm(x, 2)),
        (torch.stack(nn.AddRMSNorm(6)(x, other)), torch.stack([F.rms_norm(x + other, (6,), eps=1e-6), x + other])),
        (swiglu(x), swiglu.down_proj(F.silu(swiglu.gate_proj(x)) * swiglu.up_proj(x))),
        (geglu(x), geglu.down_proj(F.gelu(geglu.gate_proj(x), approximate="tanh") * geglu.up_proj(x))),
    ]:
        assert_close(ours, expected, 1e-5)
    assert list(nn.GroupNorm(2, 4, bias=False).state_dict()) == ["weight"]
    assert list(nn.DyT(6, beta=False).state_dict()) == ["alpha", "gamma"]
    assert (len(swiglu.state_dict()), len(geglu.state_dict())) == (3, 6)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ops.group_norm(leaf(2, 5, 3), 2), "2 equal groups"),
        (lambda: ops.group_norm(leaf(2, 4, 3), 2, leaf(3)), "weight has shape"),
        (lambda: ops.group_norm(torch.ones(2, 4).long(), 2), "floating point"),
        (lambda: ops.poly_norm(leaf(2, 4), leaf(4)), "weight has shape"),
        (lambda: ops.poly_norm(leaf(2, 4), leaf(3), leaf(4)), "bias has shape"),
        (lambda: ops.poly_norm(leaf(), leaf(3)), "width"),
        (lambda: ops.dyt(leaf(2, 4), leaf(4), leaf(4)), "alpha has shape"),
        (lambda: ops.dyt(leaf(2, 4), leaf(1), leaf(4), leaf(1)), "beta has shape"),
        (lambda: ops.dyt(torch.arange(4), leaf(1), leaf(4)), "floating point"),
        (lambda: ops.softmax(torch.arange(4)), "floating point"),
        (lambda: ops.sparsemax(torch.arange(4)), "floating point"),
        (lambda: ops.embedding(torch.zeros(2), leaf(4, 8)), "indices must be"),
        (lambda: ops.embedding(torch.arange(2), leaf(4)), "weight must be"),
        (lambda: ops.embedding(torch.arange(2), leaf(4, 8), 4), "padding_idx"),
        (lambda: nn.Embedding(4, 8, max_norm=1.0)(torch.arange(2)), "max_norm"),
        (lambda: ops.pack_int2(torch.zeros(5, 2)), "multiple of 4"),
        (lambda: ops.unpack_int2(torch.zeros(5, 2)), "uint8"),
        (lambda: ops.int2_matmul(torch.zeros(2, 8), torch.zeros(2, 3).byte()), "int8"),
        (lambda: ops.int2_matmul(torch.zeros(2, 8).char(), torch.zeros(8, 3).byte()), "K / 4"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


@pytest.mark.gpu
@pytest.mark.parametrize("name", LAYERS)
def test_no_layer_waits_for_the_gpu_and_each_repeats_exactly(name):
    call = build(name, "cuda", published=True)
    inputs = [x.bfloat16().requires_grad_() for x in call.inputs]
    upstream = torch.randn_like(call.op(*inputs))
    first = with_gradients(call.op(*inputs), inputs, upstream)
    torch.cuda.set_sync_debug_mode("error")
    try:
        second = with_gradients(call.op(*inputs), inputs, upstream)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(map(torch.equal, first, second))


@pytest.mark.gpu
@pytest.mark.parametrize("name", LAYERS)
def test_offsets_past_two_to_the_31(name):
    weight = torch.randn(4096, dtype=torch.bfloat16)
    op = {
        "group_norm": lambda x: ops.group_norm(x.view(-1, 4, 1024), 1, weight[:4]),
        "poly_norm": lambda x: ops.poly_norm(x, weight[:3]),
        "dyt": lambda x: ops.dyt(x, weight[:1], weight),
        "softmax": ops.softmax,
        "sparsemax": ops.sparsemax,
        "embedding": lambda x: ops.embedding(torch.arange(len(x)), x),
    }[name]

    def last_row(x):
        y = op(x)
        return y[-1].detach().clone(), torch.autograd.grad(y, x, y.detach())[0][-1].clone()

    x = leaf(530000, 4096, dtype=torch.bfloat16)
    assert all(map(torch.equal, last_row(x), last_row(x[-1:].detach().clone().requires_grad_())))
    del x
    torch.cuda.empty_cache()


@pytest.mark.gpu
def test_int2_offsets_past_two_to_the_31():
    x = torch.randint(-128, 128, (530000, 4096), dtype=torch.int8)
    packed = torch.randint(256, (1024, 4096), dtype=torch.uint8)
    assert torch.equal(ops.int2_matmul(x, packed)[-1].double(), x[-1].double() @ ops.unpack_int2(packed).double())
    del x
    torch.cuda.empty_cache()
