"""Scoring the head's logits in its matmul's epilogue. `head` gives small integers, so that the logits are exact."""

import pytest
import torch
import torch.nn.functional as F

from liger_models import functional as ops
from liger_models.kernels.losses import head_scores
from liger_models.kernels.losses.head import padded
from liger_models.kernels.losses.logprobs import token_logprobs_reference
from liger_models.kernels.losses.row_scores import HEADROOM, Scores
from liger_models.kernels.matmul import overlapped
from tests.compare import assert_close


def emulated(x, weight, target, origins, scale, terms, found):
    """What the Gluon kernel does, which has no interpreter."""
    logits, columns = (x.float() @ weight.float().T).bfloat16().float(), overlapped.COLUMNS
    z = F.pad(logits, (0, -len(weight) % columns), value=-1e30).unflatten(1, (-1, columns))
    peaks, best = z.max(2)
    origin = origins[:, None].where((peaks - origins[:, None]) * scale <= HEADROOM.value, peaks)
    d = (z - origin[..., None]) * scale
    chosen = logits.gather(1, target.clamp(min=0)[:, None])[:, 0].where(target >= 0, torch.nan)
    values = chosen, peaks, d.exp().sum(2), (d.exp() * d).sum(2), best + torch.arange(z.shape[1]) * columns
    for out, value in zip((*found, terms), (*values, d.exp().flatten(1)[:, : padded(len(weight))]), strict=True):
        if out is not None:
            out.copy_(value)


@pytest.fixture(autouse=True)
def fused(device, triton_backend, monkeypatch):
    """Has every vocabulary take the kernel, and checks that it ran."""
    calls, launch = [], head_scores._score_tiles
    if device == "cpu":
        launch = emulated
        monkeypatch.setattr(head_scores, "has_gluon", lambda _: True)
    elif not overlapped.has_gluon(torch.device(device)):
        pytest.skip("the kernel needs Hopper and Triton 3.6")
    monkeypatch.setattr(head_scores, "MIN_VOCABULARY", 1)
    monkeypatch.setattr(head_scores, "_score_tiles", lambda *arguments: calls.append(launch(*arguments)))
    with torch.device(device):
        yield
    assert calls


def head(rows, width, classes):
    """Rows 0 and 1 have a logit far above the target's, row 2 is certain, row 3 ignored, and row 4 all negative."""
    x, weight = torch.randint(-2, 3, (rows, width)).float(), torch.randint(-4, 5, (classes, width)) / 16
    target = torch.randint(classes, (rows,))
    x[:, :4], weight[:, :3], weight[:, 3] = 0, 0, 1
    x[0, 0], x[1, 1], x[2, 2], x[4, 3] = 300, 40, 100, -120
    weight[7, 0], weight[-1, 1], weight[-2, 2] = 1, 1, 1
    target[:4] = torch.tensor([classes - 1, classes - 3, classes - 2, -100])
    return x.bfloat16(), weight.bfloat16(), target


@pytest.mark.parametrize(
    ("rows", "width", "classes", "temperature"),
    [
        (7, 128, 512, 1.0),
        (9, 136, 601, 0.7),
        pytest.param(2179, 1024, 151936, 1.0, marks=pytest.mark.gpu),
        pytest.param(300, 2880, 50257, 1.5, marks=pytest.mark.gpu),
    ],
)
def test_scores_equal_float64_and_only_their_rows_are_written(rows, width, classes, temperature):
    x, weight, target = head(rows, width, classes)
    logits, counted = (x.double() @ weight.double().T).bfloat16().double().requires_grad_(), target != -100
    logprobs, entropy = token_logprobs_reference(logits, target, temperature=temperature, entropy=True)
    scores, storage = (
        Scores(*(torch.empty(rows) for _ in range(4)), target.clone()),
        x.new_ones(rows + 1, padded(classes)),
    )
    terms = head_scores.score_head(storage.view(-1), x, weight, None, (-100, temperature, None), target, scores)
    assert torch.allclose(scores.logprobs, logprobs.float(), 1e-5, 1e-5)
    assert torch.allclose(scores.entropy, entropy.float(), 1e-5, 1e-5)
    assert_close(scores.lse[counted], (logits / temperature).logsumexp(1)[counted], 1e-6)
    assert scores.predicted.equal(logits.argmax(1) * counted)
    (grad,) = torch.autograd.grad(logprobs.sum(), logits)
    assert torch.allclose(terms * scores.factor[:, None], grad.float(), 8e-3, 1e-12)
    assert storage[-1].eq(1).all()


def test_losses_and_their_gradients_equal_the_plain_kernels(monkeypatch):
    x, weight, target = head(8, 128, 600)
    inputs = x.requires_grad_(), weight.requires_grad_()
    monkeypatch.setattr("liger_models.kernels.losses.logprobs.CHUNK_LOGITS", 4 * 600)

    def results():
        losses = [
            ops.linear_cross_entropy(x, weight, target, skip_ignored=False),
            ops.linear_token_logprobs(x, weight, target, keep_logits=1).sum(),
            ops.linear_simpo_loss(x.view(4, 2, -1), weight, target.view(4, 2)),
        ]
        return losses, [grad for loss in losses for grad in torch.autograd.grad(loss, inputs)]

    ours = results()
    monkeypatch.setattr(head_scores, "MIN_VOCABULARY", 601)
    for found, expected, tolerance in zip(ours, results(), (1e-6, 8e-3), strict=True):
        for pair in zip(found, expected, strict=True):
            assert_close(*pair, tolerance)


@pytest.mark.gpu
@pytest.mark.parametrize(("rows", "width"), [(9, 4096), (3000, 2048)])
def test_backward_rebuilds_the_logits_that_were_scored(rows, width):
    """That is with cuBLAS. A confident logit that it rounded the other way would change its probability by 13%."""
    weight, target = (torch.randn(128256, width) * width**-0.5).bfloat16(), torch.randint(128256, (rows,))
    x, weight = (torch.randn(rows, width) + 20 * weight[target]).bfloat16(), weight.requires_grad_()
    values = ops.linear_token_logprobs(x.requires_grad_(), weight, target)
    dx, _ = torch.autograd.grad(values.sum(), [x, weight])
    assert values.mean() > -0.1 and (dx.norm(dim=1) <= 1e-3 - 2 * values).all()


def test_a_reference_model_scores_exactly_as_its_policy():
    x, weight, target = head(8, 128, 600)
    reference = ops.linear_token_logprobs(x, weight, target)
    assert ops.linear_token_logprobs(x.requires_grad_(), weight, target).equal(reference)


def test_a_logit_of_nan_reaches_the_loss():
    x, weight, target = head(8, 128, 600)
    weight[300, 9] = torch.nan
    assert ops.linear_token_logprobs(x, weight, target).isnan().equal(target != -100)
