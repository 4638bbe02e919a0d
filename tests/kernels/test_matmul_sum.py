import pytest
import torch

from liger_models.kernels.matmul import matmul_sum
from liger_models.kernels.matmul.projection import Projection, project, project_reference
from liger_models.kernels.runtime import tiles
from tests.compare import assert_close

GPU = pytest.mark.gpu


def random(*shape, device):
    return (torch.randn(shape, device=device) * shape[-1] ** -0.5).bfloat16()


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    ("rows", "columns", "depths"),
    [(67, 72, (8, 40)), (1, 8, (24, 32, 8, 72)), pytest.param(4099, 4104, (48, 4096, 1024, 1032), marks=GPU)],
)
def test_equals_float64(rows, columns, depths, transposed, device):
    lefts = random(rows, sum(depths), device=device).split(depths, 1)  # as the adapters' columns are
    rights = [random(depth, columns, device=device) for depth in depths]
    bias = random(columns, device=device) if transposed else None
    exact = torch.cat(lefts, 1).double() @ torch.cat(rights).double() + (0 if bias is None else bias)
    terms = [(a, b.T.contiguous() if transposed else b) for a, b in zip(lefts, rights, strict=True)]
    assert_close(matmul_sum.in_one_pass(terms, bias, transposed), exact, 2.5e-3)  # one rounding to bfloat16


@pytest.mark.parametrize("size", [64, pytest.param(4096, marks=GPU)])
def test_adapters_take_one_pass_where_it_fills_the_gpu(size, device, triton_backend, monkeypatch):
    if size == 64:
        monkeypatch.setattr(tiles, "platform", lambda _: tiles.Platform("hopper", 2))
        monkeypatch.setitem(tiles.HOPPER_TILES, ("matmul_sum", 0), tiles.MatmulTile(32, 32, 4, 2, columns=32))
    elif tiles.platform(torch.device(device)).name != "hopper":
        pytest.skip("other GPUs use cuBLAS")
    passes, in_one_pass = [], matmul_sum.in_one_pass
    monkeypatch.setattr(
        matmul_sum, "in_one_pass", lambda *args: passes.append(len(args[0][0][0])) or in_one_pass(*args)
    )
    monkeypatch.setattr(matmul_sum, "_compiled", set())
    monkeypatch.setattr(matmul_sum, "MIN_WORK", size**3)
    shapes = [(size, size), *[(size, size), (8, size), (size, 8)] * 2]
    tensors = [random(*shape, device=device) for shape in shapes]

    def results(function, dtype, rows):
        x, *parts = leaves = [tensor.to(dtype).detach().requires_grad_() for tensor in tensors]
        maps = [Projection(parts[i], None, None, *parts[i + 1 : i + 3], scale) for i, scale in ((0, 2.0), (3, 0.5))]
        outputs = function(x[:rows], maps)
        return *outputs, *torch.autograd.grad(outputs, leaves, [tensors[i][:rows].to(dtype) for i in (1, 4)])

    for rows in (3, size):
        exact = results(lambda x, maps: [project_reference(x, p) for p in maps], torch.float64, rows)
        for found, expected in zip(results(project, torch.bfloat16, rows), exact, strict=True):
            assert_close(found, expected, 6e-3)
    assert passes == [1, 1, size, size, size]  # a small batch only compiles the two kernels
    monkeypatch.setattr(matmul_sum, "MIN_WORK", 2 * size**3)
    results(project, torch.bfloat16, size)
    assert passes[5:] == [size]  # only the input's gradient, which sums both maps
    x, weights = tensors[0].requires_grad_(), [tensors[1], tensors[4]]
    (dx,) = torch.autograd.grad(project(x, [Projection(weight) for weight in weights]), x, weights)
    assert passes[6:] == [size]  # and so it is without adapters
    assert_close(dx, sum(weight.double() @ weight.double() for weight in weights), 2.5e-3)
