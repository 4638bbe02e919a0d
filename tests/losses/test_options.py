"""Cross-entropy's options and the divergences against torch, chunks against whole logits, and the modules."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

from liger_models import functional as ops
from liger_models import nn
from tests.compare import assert_close


@pytest.fixture(autouse=True)
def on_device(device):
    with torch.device(device):
        yield


def leaves(*shapes):
    return [torch.randn(shape, requires_grad=True) for shape in shapes]


def assert_same(ours, expected, inputs, tolerance=1e-5):
    """In value, and in gradient under a random upstream."""
    upstream = torch.randn_like(ours)
    assert_close(ours, expected, tolerance)
    grads = (torch.autograd.grad(y, inputs, upstream.to(y.dtype), retain_graph=True) for y in (ours, expected))
    for a, b in zip(*grads, strict=True):
        assert_close(a, b, tolerance)


@pytest.fixture
def small_chunks(monkeypatch):
    sizes = {"linear_cross_entropy.CHUNK_ROWS": 2, "linear_cross_entropy.REFERENCE_CHUNK_ROWS": 2}
    sizes |= {"logprobs.CHUNK_LOGITS": 1, "logprobs.MIN_CLASSES": 64, "distillation.CHUNK_ROWS": 2}
    for name, size in (sizes | {"head.REFERENCE_ROWS": 2}).items():
        monkeypatch.setattr(f"liger_models.kernels.losses.{name}", size)


@pytest.mark.parametrize(
    ("reduction", "smoothing", "z_scale", "scaling"),
    [("mean", 0.2, 0.01, False), ("sum", 0.0, 0.0, True), ("none", 1.0, 0.01, True)],
)
@pytest.mark.parametrize("fused", [False, True])
def test_cross_entropy_with_every_option(fused, reduction, smoothing, z_scale, scaling, backend, small_chunks):
    inputs, weight = leaves((2, 2, 6), (9, 6), (9,)), torch.rand(9) + 0.5
    logits = 4 * torch.tanh(F.linear(*inputs).double() / 4)
    best = logits.argmax(-1)
    target = torch.where(torch.tensor([[True, False], [False, True]]), best, (best + 1) % 9)
    target[0, 1] = -1
    options = dict(
        ignore_index=-1,
        reduction=reduction,
        label_smoothing=smoothing,
        lse_square_scale=z_scale,
        softcap=4.0,
        use_token_scaling=scaling,
        return_z_loss=True,
        return_token_accuracy=True,
        return_predicted_tokens=True,
    )
    if fused:
        out = ops.linear_cross_entropy(inputs[0], inputs[1], target, inputs[2], ce_weight=weight, **options)
    else:
        out = ops.cross_entropy(F.linear(*inputs), target, weight=weight, **options)

    counted, plain = target != -1, partial(F.cross_entropy, logits.mT, target, ignore_index=-1)
    factor = (-plain(reduction="none").detach()).exp() if scaling else 1
    loss = plain(weight.double(), reduction="mean" if reduction == "mean" else "none", label_smoothing=smoothing)
    loss, z_loss = loss * factor, z_scale * logits.logsumexp(-1) ** 2 * counted * factor
    if reduction != "none":
        loss, z_loss = loss.sum(), z_loss.sum() / (3 if reduction == "mean" else 1)
    assert_same(out.loss, loss + z_loss, inputs)
    assert_close(out.z_loss, z_loss, 1e-5)
    assert not out.z_loss.requires_grad and torch.equal(out.predicted_tokens, best.masked_fill(~counted, -1))
    assert out.token_accuracy.tolist() == ([[1, 0], [0, 1]] if reduction == "none" else pytest.approx(2 / 3))


def test_only_the_extras_asked_for_are_returned(backend):
    out = ops.cross_entropy(torch.eye(2), torch.arange(2), return_token_accuracy=True)
    assert (out.z_loss, out.token_accuracy.item(), out.predicted_tokens) == (None, 1, None)


def test_the_dtype_of_accumulation_takes_effect(backend, monkeypatch):
    for name in ("CHUNK_ROWS", "REFERENCE_CHUNK_ROWS"):
        monkeypatch.setattr(f"liger_models.kernels.losses.linear_cross_entropy.{name}", 1)
    # Class 0's gradient is 1/2 from the first row, then 1/1024 from each of eight more: too little for bfloat16 to add.
    hidden = torch.tensor([[1.0]] + [[1 / 512]] * 8, dtype=torch.bfloat16)
    weight, target = torch.zeros(2, 1, dtype=torch.bfloat16, requires_grad=True), torch.ones(9, dtype=torch.long)
    for accum_dtype, expected in ((None, 0.5 + 8 / 1024), (torch.bfloat16, 0.5)):
        loss = ops.linear_cross_entropy(hidden, weight, target, reduction="sum", accum_dtype=accum_dtype)
        assert torch.autograd.grad(loss, weight)[0][0].item() == expected
    few = ops.linear_cross_entropy(hidden[:3] * torch.tensor([[1], [2], [2]]), weight, target[:3], reduction="sum")
    assert torch.autograd.grad(few, weight)[0][0].item() == 0.5 + 2 / 512


@pytest.mark.parametrize("op", [partial(ops.cross_entropy, use_token_scaling=True), ops.token_logprobs])
def test_in_place_reuses_the_logits_and_autograd_knows(op, triton_backend):
    (x,), target = leaves((3, 9)), torch.tensor([1, -100, 8])
    logits = 2 * x
    expected = torch.autograd.grad(3 * op(logits, target).sum(), logits)[0]
    loss = 3 * op(logits, target, in_place=True).sum()
    assert torch.equal(logits, 2 * x)
    (grad,) = torch.autograd.grad(loss, logits, retain_graph=True)
    assert torch.equal(grad, expected) and grad.data_ptr() == logits.data_ptr()
    for spoiled in (loss, op(x.exp(), target, in_place=True).sum()):  # a second backward; an exp that needs its output
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            spoiled.backward()


@pytest.mark.filterwarnings("ignore:reduction. 'mean' divides")
@pytest.mark.parametrize("log_target", [False, True])
@pytest.mark.parametrize("reduction", ["batchmean", "mean", "sum", "none"])
def test_kl_div_equals_torchs(reduction, log_target, backend):
    inputs = leaves((2, 2, 7), (2, 2, 7))
    log_q, target = inputs[0].log_softmax(-1), inputs[1].log_softmax(-1) if log_target else inputs[1].softmax(-1)
    options = dict(reduction=reduction, log_target=log_target)
    assert_same(ops.kl_div(log_q, target, **options), F.kl_div(log_q, target, **options), inputs)


@pytest.mark.parametrize("op", [ops.jsd, ops.tvd])
def test_a_divergences_gradient_does_not_depend_on_when_it_is_found(op, triton_backend):
    inputs = leaves((3, 7), (3, 7))
    loss = op(*inputs, torch.tensor([0, -100, 0]))
    early, late = (torch.autograd.grad(loss, inputs, retain_graph=True) for _ in range(2))
    for a, b in zip(early, late, strict=True):
        assert a.data_ptr() != b.data_ptr() and a.any() and not a[1].any()
        assert_close(a, b, 1e-6)


@pytest.mark.parametrize("skip_ignored", [True, False])
def test_logprobs_in_chunks_equal_those_of_whole_logits(skip_ignored, backend, small_chunks):
    inputs, target = leaves((2, 2, 6), (150, 6), (150,)), torch.tensor([[0, 64], [-100, 149]])
    options = dict(temperature=0.7, softcap=6.0, skip_ignored=skip_ignored, return_entropy=True)
    ours = ops.linear_token_logprobs(inputs[0], inputs[1], target, inputs[2], **options)
    exact = torch.distributions.Categorical(logits=6 * torch.tanh(F.linear(*inputs).double() / 6) / 0.7)
    assert_same(ours.logprobs, exact.log_prob(target.clamp(min=0)) * (target >= 0), inputs)
    assert_same(ours.entropy, exact.entropy() * (target >= 0), inputs)


def test_a_frozen_head_in_chunks(triton_backend, small_chunks):
    (hidden,), weight, target = leaves((130, 3)), torch.randn(5, 3), torch.arange(130) % 5
    expected = -F.cross_entropy(F.linear(hidden, weight, weight[:, 0]), target, reduction="none")
    assert_same(ops.linear_token_logprobs(hidden, weight, target, weight[:, 0]), expected, [hidden])


@pytest.mark.parametrize("cosine", [False, True])
def test_distillation_in_chunks_equals_that_of_whole_logits(cosine, backend, small_chunks):
    student, teacher = leaves((2, 2, 6), (9, 6), (9,)), leaves((2, 2, 5), (9, 5), (9,))
    target = torch.tensor([[0, -100], [8, 3]])
    ours = (ops.linear_cosine_loss if cosine else ops.linear_jsd_loss)(
        *student[:2],
        *teacher[:2],
        target,
        student[2],
        teacher[2],
        beta=1.0,
        temperature=2.0,
        weight_hard_loss=0.2,
        num_items_in_batch=torch.tensor(7),
        skip_ignored=False,
    )
    s, t = (F.linear(*model).double()[target >= 0] for model in (student, teacher))
    reverse_kl = F.kl_div((t / 2).log_softmax(1), (s / 2).softmax(1), reduction="sum")
    soft = (1 - F.cosine_similarity(s, t)).sum() if cosine else reverse_kl
    assert_same(ours, (0.5 * soft + 0.2 * F.cross_entropy(s, target[target >= 0], reduction="sum")) / 7, student)
    assert torch.autograd.grad(ours, teacher, allow_unused=True) == (None,) * 3


def test_each_module_calls_its_function_with_its_options():
    x, w, y, each = torch.randn(2, 3, 4), torch.randn(5, 4), torch.randint(5, (2, 3)), torch.tensor([1.0, 0.0])
    logits, ref = (x @ w.T).log_softmax(-1), dict(ref_logprobs=-torch.rand(2, 3))
    for module, function, inputs, options, keywords in [
        (nn.CrossEntropyLoss, ops.cross_entropy, (logits, y), dict(weight=torch.rand(5)), {}),
        (nn.LinearCrossEntropyLoss, ops.linear_cross_entropy, (x, w, y), dict(label_smoothing=0.3), {}),
        (nn.KLDivLoss, ops.kl_div, (logits, logits.flip(0).exp()), dict(reduction="sum"), {}),
        (nn.JSDLoss, ops.jsd, (logits, logits.flip(0), y), dict(beta=0.1), {}),
        (nn.TVDLoss, ops.tvd, (logits, logits.flip(0)), dict(reduction="sum"), {}),
        (nn.LinearDPOLoss, ops.linear_dpo_loss, (x, w, y), dict(loss_type="hinge", temperature=2.0), ref),
        (nn.LinearCPOLoss, ops.linear_cpo_loss, (x, w, y), dict(alpha=0.3), {}),
        (nn.LinearSimPOLoss, ops.linear_simpo_loss, (x, w, y), dict(gamma=1.0), {}),
        (nn.LinearORPOLoss, ops.linear_orpo_loss, (x, w, y), dict(beta=0.3), {}),
        (nn.LinearKTOLoss, ops.linear_kto_loss, (x, w, y, each), dict(beta=0.3), ref),
        (nn.LinearGRPOLoss, ops.linear_grpo_loss, (x, w, y, each), dict(beta=0.3), ref),
        (nn.GRPOLoss, ops.grpo_loss, (logits, y, each), dict(softcap=2.0), ref),
        (nn.LinearJSDLoss, ops.linear_jsd_loss, (x, w, -x, w, y), dict(temperature=2.0), {}),
        (nn.LinearCosineLoss, ops.linear_cosine_loss, (x, w, -x, w, y), dict(beta=1.0), {}),
    ]:
        loss = module(**options)(*inputs, **keywords)
        assert loss == function(*inputs, **options, **keywords) != function(*inputs, **keywords), module
        with pytest.raises(TypeError, match="no option 'bta'"):
            module(bta=0.1)
    assert nn.CrossEntropyLoss(torch.ones(5)).double().weight.dtype == torch.float64
