"""torch.compile(fullgraph=True) equals eager."""

import pytest
import torch

from tests.compare import assert_close
from tests.losses.all_losses import all_losses


def check(device, compiler, dtype, tolerance):
    torch.compiler.reset()
    x, w = (torch.randn(shape).mul(0.6).to(device, dtype).requires_grad_() for shape in [(2, 2, 6), (9, 6)])
    y = torch.tensor([[-100, 3], [8, 0]], device=device)

    losses = [f(x, w, y) for f in (torch.compile(all_losses, fullgraph=True, backend=compiler), all_losses)]
    for a, b in zip(*([loss, *torch.autograd.grad(loss.sum(), [x, w])] for loss in losses), strict=True):
        assert_close(a, b, tolerance)


def test_the_losses_are_one_graph(triton_backend, device):
    check(device, "aot_eager", torch.float32, 1e-5)


@pytest.mark.gpu
def test_with_inductor():
    check("cuda", "inductor", torch.bfloat16, 2e-2)  # which rounds the sums of seven gradients in other places
