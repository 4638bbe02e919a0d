"""torch.compile(fullgraph=True) equals eager."""

import pytest
import torch
import torch.nn.functional as F

from liger_models import functional as ops
from tests.compare import assert_close


def all_losses(x, w, y):
    logits = F.linear(x, w)
    options = dict(label_smoothing=0.1, lse_square_scale=0.01, return_z_loss=True, return_token_accuracy=True)
    return torch.stack(
        [
            ops.linear_dpo_loss(x, w, y, ref_hidden=-x, ref_weight=w, skip_ignored=False),
            ops.linear_orpo_loss(x, w.detach(), y, skip_ignored=False),
            ops.linear_jsd_loss(x, w, -x, w, y, skip_ignored=False),
            ops.linear_cross_entropy(x, w, y, ce_weight=w.detach()[:, 0].abs(), skip_ignored=False, **options).loss,
            ops.jsd(logits.log_softmax(-1), (-logits).log_softmax(-1), y),
            ops.cross_entropy(2 * logits, y, in_place=True, **options).loss,
            ops.grpo_loss(3 * logits, y, x.detach()[:, 0, 0], in_place=True),
        ]
    )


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
