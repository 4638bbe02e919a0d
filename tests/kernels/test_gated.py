from contextlib import nullcontext

import pytest
import torch
from triton import knobs

from liger_models.kernels.layers.activation import activate_reference, activation_backward, activation_forward
from liger_models.kernels.matmul import gated, overlapped
from liger_models.kernels.matmul.projection import Gating, Projection, project, project_reference
from liger_models.kernels.runtime import tiles
from liger_models.training.memory.saved_tensors import SavedTensors
from tests.compare import assert_close


def random(*shape, device):
    return (torch.randn(shape, device=device) * shape[-1] ** -0.5).bfloat16()


def emulated(terms, name, gate, up, y, dgate=None, dup=None):
    """What the kernel does. Gluon has no interpreter."""
    if dgate is None:
        pairs = [[(x[:, : g.shape[1]], g.T) for x, g, _ in terms], [(x[:, -u.shape[1] :], u.T) for x, _, u in terms]]
    else:
        pairs = [terms]
    products = [sum(a.double() @ b.double() for a, b in each).bfloat16() for each in pairs]
    if dgate is None:
        outputs = zip((gate, up, y), (*products, activation_forward(*products, name)), strict=True)
    else:
        outputs = zip((dgate, dup, y), activation_backward(*products, gate, up, name, True), strict=True)
    for out, value in outputs:
        out.data.copy_(value)


@pytest.fixture
def launches(device, triton_backend, monkeypatch):
    """Has every size take the fused kernel, and collects each launch's numbers of rows, terms and tensors."""
    seen, launch = set(), gated._launch
    if device == "cpu":
        launch = emulated
        monkeypatch.setattr(gated, "has_gluon", lambda _: True)
    elif not overlapped.has_gluon(torch.device(device)):
        pytest.skip("the kernel needs Hopper and Triton 3.6")
    monkeypatch.setattr(gated, "PASS_DEPTH", 2**30)
    monkeypatch.setattr(gated, "_compiled", set())

    def counted(terms, name, *tensors):
        seen.add((len(tensors[0]), len(terms), len(tensors)))
        launch(terms, name, *tensors)

    monkeypatch.setattr(gated, "_launch", counted)
    return seen


@pytest.mark.parametrize(
    ("rows", "hidden", "width", "ranks", "name", "recomputed"),
    [
        (5, 128, 256, (0, 0, 0), "silu", False),
        (5, 128, 256, (8, 16, 8), "gelu_pytorch_tanh", True),
        pytest.param(4500, 1152, 6912, (0, 0, 0), "gelu_pytorch_tanh", False, marks=pytest.mark.gpu),
        pytest.param(2179, 2880, 3072, (16, 16, 16), "silu", True, marks=pytest.mark.gpu),
        pytest.param(8191, 136, 2048, (64, 24, 128), "gelu", False, marks=pytest.mark.gpu),
    ],
)
def test_an_mlp_equals_float64(rows, hidden, width, ranks, name, recomputed, device, launches):
    x, dy = (torch.randn(rows, hidden, device=device).bfloat16() for _ in range(2))
    weights = [
        [
            random(*shape, device=device)
            for shape in [(outputs, inputs), *[(rank, inputs), (outputs, rank)] * bool(rank)]
        ]
        for (outputs, inputs), rank in zip([(width, hidden), (width, hidden), (hidden, width)], ranks, strict=True)
    ]

    def ours(x, maps):
        with SavedTensors(["mlp"], None).active() if recomputed else nullcontext():
            gate, up = project(x, maps[:2], gating=(gating := Gating(name)), kind="mlp")
            return project(gate, maps[2:], activation=name, up=up, gating=gating)[0]

    def plain(x, maps):
        return project_reference(activate_reference(*(project_reference(x, p) for p in maps[:2]), name), maps[2])

    def results(function, dtype):
        (leaf,), *parts = leaves = [[t.to(dtype).detach().requires_grad_() for t in part] for part in ([x], *weights)]
        y = function(leaf, [Projection(part[0], None, None, *part[1:], lora_scale=0.5) for part in parts])
        return y, *torch.autograd.grad(y, [t for part in leaves for t in part], dy.to(dtype))

    for found, expected in zip(results(ours, torch.bfloat16), results(plain, torch.float64), strict=True):
        assert_close(found, expected, 8e-3)
    assert launches >= {(rows, 1 + any(ranks), 3), (rows, 1 + any(ranks), 5)}


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["silu", "gelu_pytorch_tanh", "sigmoid"])
def test_it_rounds_as_the_plain_kernel_and_writes_only_its_rows(name, device, launches):
    x, dy = (torch.randint(-2, 3, (4099, 256), device=device).bfloat16() for _ in range(2))  # so that sums are exact
    g, u = (torch.randint(-8, 9, (2048, 256), device=device).bfloat16() / 64 for _ in range(2))
    out = torch.full((5, 4224, 2048), 7.0, device=device).bfloat16()
    gate, up, y, dgate, dup = out[:, :4099]
    gated._launch([(x, g, u)], name, gate, up, y)
    assert gate.equal(x @ g.T) and up.equal(x @ u.T) and y.equal(activation_forward(gate, up, name))
    gated._launch([(dy, g.T.contiguous())], name, gate, up, y.zero_(), dgate, dup)
    assert all(map(torch.equal, (dgate, dup, y), activation_backward(dy @ g.T, gate, up, name, True)))
    assert out[:, 4099:].eq(7).all()


@pytest.mark.parametrize(
    ("rows", "hidden", "width", "expected"),
    [(8192, 1152, 6912, True), (4096, 4096, 12288, True), (300, 4096, 12288, False), (8192, 1152, 6904, False)],
)
def test_it_runs_where_its_tiles_fill_the_gpu(rows, hidden, width, expected, monkeypatch):
    monkeypatch.setattr(gated, "has_gluon", lambda _: True)
    monkeypatch.setattr(tiles, "platform", lambda _: tiles.Platform("hopper", 132))
    compiled = []
    monkeypatch.setattr(gated, "_compiled", set())
    monkeypatch.setattr(gated, "_launch", lambda terms, *_: compiled.append(len(terms[0][0])))
    x, weight = random(rows, hidden, device="meta"), random(width, hidden, device="meta")
    for _ in range(2):
        assert (
            gated.takes([(x, weight, weight)], "silu") == gated.takes([(x, weight.T.contiguous())], "silu") == expected
        )
    assert not gated.takes([(x.half(), weight.half(), weight.half())], "silu")
    assert compiled == ([] if width % 256 else [1, 1])  # once, for the sake of other batches


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "lengths"), [("silu", (8192, 100)), ("gelu", (100, 8192))])
def test_the_first_batch_compiles_both_ways(name, lengths, device, monkeypatch):
    maps = [Projection(random(*shape, device=device).requires_grad_()) for shape in [(3072, 1024)] * 2 + [(1024, 3072)]]
    for rows in lengths:
        gate, up = project(random(rows, 1024, device=device), maps[:2], gating=(gating := Gating(name)))
        y = project(gate, maps[2:], activation=name, up=up, gating=gating)[0]
        y.backward(torch.ones_like(y))
        assert (gating.value is not None) == (rows > 100 and overlapped.has_gluon(y.device))
        monkeypatch.setattr(knobs.runtime, "jit_cache_hook", lambda **call: pytest.fail(f"compiled {call['repr']}"))
