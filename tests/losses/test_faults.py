"""Faults that fused post-training losses are known for."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

from liger_models import functional as ops
from liger_models.losses.grpo import grpo
from tests.compare import assert_close
from tests.losses.all_losses import all_losses


@pytest.fixture(autouse=True)
def on_device(device):
    with torch.device(device):
        yield


def each(x):
    return torch.arange(len(x), device=x.device) % 2


def with_metrics(loss):
    return partial(loss, return_metrics=True)


def reference(x, w):
    return dict(ref_hidden=x.flip(-1), ref_weight=w)


# Each takes hidden states, a head and targets, and returns a named result.
LOSSES = {
    "dpo": lambda x, w, y, **k: with_metrics(ops.linear_dpo_loss)(x, w, y, **reference(x, w), alpha=1.0, **k),
    "cpo": with_metrics(ops.linear_cpo_loss),
    "simpo": with_metrics(ops.linear_simpo_loss),
    "orpo": with_metrics(ops.linear_orpo_loss),
    "kto": lambda x, w, y, **k: with_metrics(ops.linear_kto_loss)(x, w, y, each(x), **reference(x, w), **k),
    "grpo": lambda x, w, y, **k: with_metrics(ops.linear_grpo_loss)(x, w, y, each(x) - 0.3, **reference(x, w), **k),
    "jsd": lambda x, w, y, **k: ops.linear_jsd_loss(x, w, x.flip(-1), w, y, return_soft_hard_loss=True, **k),
    "cosine": lambda x, w, y, **k: ops.linear_cosine_loss(x, w, x.flip(-1), w, y, return_soft_hard_loss=True, **k),
}


def batch(sequences=2, tokens=2, width=6, classes=9, dtype=torch.float32):
    hidden, weight = torch.randn(sequences, tokens, width), torch.randn(classes, width) * width**-0.5
    target = torch.randint(classes, (sequences, tokens))
    return hidden.to(dtype).requires_grad_(), weight.to(dtype).requires_grad_(), target


def everything(result, inputs):
    """The loss, what comes with it, and its gradients."""
    extras = result.metrics.values() if hasattr(result, "metrics") else result[1:]
    return [result.loss, *extras, *torch.autograd.grad(result.loss, inputs)]


@pytest.mark.parametrize("name", LOSSES)
def test_nothing_to_learn(name, backend):
    for sequences, skip_ignored in ((0, True), (2, True), (2, False)):
        x, w, y = batch(sequences, 1)
        result = LOSSES[name](x * torch.nan, w, torch.full_like(y, -100), skip_ignored=skip_ignored)
        assert not any(value.any() for value in everything(result, [w]))


@pytest.mark.parametrize("name", ["dpo", "cpo", "simpo", "orpo"])
def test_a_pair_with_an_empty_answer_is_left_out(name):
    x, w, y = batch(4)
    y[3] = -100
    for a, b in zip(*(everything(LOSSES[name](x[::n], w, y[::n]), [x, w]) for n in (1, 2)), strict=True):
        assert_close(a, b, 1e-5)


@pytest.mark.parametrize(
    ("name", "totals"),
    [
        *((name, dict(num_pairs=2, num_items_in_batch=4)) for name in ("dpo", "cpo", "simpo", "orpo")),
        ("kto", dict(num_sequences=4, num_desirable=2)),
        *((name, dict(num_items_in_batch=9)) for name in ("grpo", "jsd", "cosine")),
    ],
)
def test_micro_batches_add_up_to_the_whole(name, totals):
    x, w, y = batch(4, 3)
    y[0, 1:], y[3, 2] = -100, -100
    halves = [[0, 1], [2, 3]] if name in ("kto", "grpo") else [[0, 2], [1, 3]]
    parts = [everything(LOSSES[name](x[rows], w, y[rows], **totals), [x, w]) for rows in halves]
    for first, second, whole in zip(*parts, everything(LOSSES[name](x, w, y), [x, w]), strict=True):
        assert torch.allclose(first + second, whole, rtol=1e-4, atol=1e-6)


def test_dapo_counts_the_tokens_of_all_ranks(monkeypatch):
    """This rank has 2 tokens and the other has 7. Their gradients will be averaged."""
    monkeypatch.setattr("torch.distributed.is_initialized", lambda: True)
    monkeypatch.setattr("torch.distributed.get_world_size", lambda: 2)
    monkeypatch.setattr("torch.distributed.all_reduce", lambda count: count.add_(7))
    inputs = torch.zeros(1, 2), torch.ones(1, 2), -torch.ones(1)
    assert grpo(*inputs).loss.item() / 2 == pytest.approx(2 / 9) and grpo(*inputs, loss_type="bnpo").loss == 1


@pytest.mark.parametrize("level", ["token", "sequence"])
def test_a_masked_grpo_token_may_hold_anything(level, backend):
    logits = torch.tensor([[[0.3, 0.1], [-100.0, 0.0], [torch.nan, torch.inf]]], requires_grad=True)
    others = torch.tensor([[-0.5, 0.0, torch.nan]])

    def run(n):
        result = ops.grpo_loss(
            logits[:, :n],
            torch.zeros(1, n, dtype=torch.long),
            torch.ones(1),
            mask=torch.arange(n)[None] == 0,
            old_logprobs=others[:, :n],
            ref_logprobs=others[:, :n],
            importance_sampling_level=level,
            return_metrics=True,
        )
        return everything(result, [logits])

    assert all(map(torch.allclose, run(3), run(1)))


def test_masked_classes_count_as_absent(backend, monkeypatch):
    monkeypatch.setattr("liger_models.kernels.losses.logprobs.CHUNK_LOGITS", 1)
    monkeypatch.setattr("liger_models.kernels.losses.logprobs.MIN_CLASSES", 64)
    (x, w, y), bias = batch(1, 1, classes=79), F.pad(torch.zeros(9), (70, 0), value=-torch.inf)

    def run(first):
        head, b, target = w[first:], bias[first:], y % 9 + 70 - first
        log_q, log_p = (F.linear(h, head, b).log_softmax(-1) for h in (x, x.flip(-1)))
        values = [
            *ops.linear_token_logprobs(x, head, target, b, return_entropy=True),
            ops.kl_div(log_q, log_p.exp(), reduction="sum"),
        ]
        for beta in (0, 0.5, 1):
            values += [
                ops.jsd(log_q, log_p, beta=beta),
                ops.linear_jsd_loss(x, head, -x, head, target, b, b, beta=beta),
            ]
        values = torch.stack([value.sum() for value in values])
        return values, *torch.autograd.grad(values.sum(), [x, w])

    for a, b in zip(run(0), run(70), strict=True):
        assert_close(a, b, 1e-5)


def test_disjoint_distributions_are_log_2_apart(backend):
    log_q = torch.tensor([[0.0, -torch.inf]], requires_grad=True)
    loss = ops.jsd(log_q, log_q.detach().flip(1))
    assert loss.item() == pytest.approx(0.693147) and torch.autograd.grad(loss, log_q)[0].isfinite().all()


def test_a_nan_is_not_hidden(backend):
    (x, w, y), bias = batch(1, 1), F.pad(torch.zeros(8), (0, 1), value=torch.nan)
    good, bad = torch.full((1, 9), 1 / 9), bias[None]
    assert ops.linear_token_logprobs(x, w, y % 8, bias).isnan().all()
    assert all(op(bad, good).isnan() and op(good, bad).isnan() for op in (ops.kl_div, ops.jsd, ops.tvd))
    assert all(op(x, w, x, w, y, None, bias).isnan() for op in (ops.linear_jsd_loss, ops.linear_cosine_loss))


@pytest.mark.parametrize("loss", [ops.linear_jsd_loss, ops.linear_cosine_loss])
def test_a_student_that_equals_its_teacher_has_nothing_to_learn(loss, backend):
    x, w, y = batch(classes=301)
    result = loss(x, w, x, w, y, temperature=1.5, weight_hard_loss=0, return_soft_hard_loss=True)
    assert result.hard_loss > 1 and abs(result.soft_loss) < 1e-6
    assert all(grad.abs().max() < 1e-6 for grad in torch.autograd.grad(result.loss, [x, w]))


@pytest.mark.parametrize("name", ["simpo", "jsd"])
def test_float16_is_scaled_before_it_is_rounded(name, triton_backend, monkeypatch):
    x, w, y = batch(2, 1, 16, 2000, torch.float16)
    total = {"num_pairs" if name == "simpo" else "num_items_in_batch": 4096}
    ours = torch.autograd.grad(65536 * LOSSES[name](x, w, y, **total).loss, w)[0]
    monkeypatch.setenv("LIGER_MODELS_BACKEND", "reference")
    wide = w.double()
    exact = torch.autograd.grad(65536 * LOSSES[name](x.double(), wide, y, **total).loss, wide)[0]
    rest = torch.ones(2000, dtype=torch.bool).index_fill(0, y.flatten(), False)  # these have the smallest gradients
    assert_close(ours[rest], exact[rest], 4e-3)


@pytest.mark.parametrize("name", ["grpo", "jsd"])
def test_under_autocast(name, backend, device):
    x, w, y = batch()
    with torch.autocast(device, torch.bfloat16):
        ours = LOSSES[name](x, w, y).loss
    expected = LOSSES[name](x.bfloat16(), w.bfloat16(), y).loss
    assert ours.dtype == torch.float32
    for a, b in zip(*([loss, *torch.autograd.grad(loss, [x, w])] for loss in (ours, expected)), strict=True):
        assert_close(a, b, 1e-6)


@pytest.mark.gpu
def test_nothing_waits_for_the_gpu():
    x, w, y = batch(dtype=torch.bfloat16)
    torch.cuda.set_sync_debug_mode("error")
    try:
        total = all_losses(x, w, y).sum() + sum(loss(x, w, y, skip_ignored=False).loss for loss in LOSSES.values())
        total.backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert w.grad.isfinite().all()


@pytest.mark.gpu
@pytest.mark.parametrize("name", LOSSES)
def test_16k_tokens_of_128k_classes_need_under_4_gib(name):
    x, w, y = batch(8, 2048, 4096, 128256, torch.bfloat16)
    torch.cuda.reset_peak_memory_stats()
    inputs = torch.cuda.memory_allocated()
    LOSSES[name](x, w, y).loss.backward()
    assert torch.cuda.max_memory_allocated() - inputs - x.nbytes - w.nbytes < 4 * 2**30
    assert w.grad.isfinite().all() and x.grad.any()


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["token_logprobs", "tvd"])
def test_offsets_past_two_to_the_31(name):
    def last_row(x):
        if name == "tvd":
            y = ops.tvd(x, torch.zeros_like(x), reduction="sum")
        else:
            y = ops.token_logprobs(x, torch.ones(len(x), dtype=torch.long)).sum()
        return torch.autograd.grad(y, x)[0][-1].clone()

    x = torch.randn(17000, 128256, dtype=torch.bfloat16, requires_grad=True)
    assert torch.equal(last_row(x), last_row(x[-1:].detach().clone().requires_grad_()))
    del x
    torch.cuda.empty_cache()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x, w, y: ops.linear_cpo_loss(*batch(5)), "5 rows are not pairs"),
        (lambda x, w, y: ops.linear_cpo_loss(x[0], w, y[0]), r"target must be \[sequences, tokens\]"),
        (lambda x, w, y: ops.linear_dpo_loss(x, w, y), "pass either a reference"),
        (lambda x, w, y: ops.linear_dpo_loss(x, w, y, ref_hidden=x), "both ref_hidden and ref_weight"),
        (lambda x, w, y: ops.linear_dpo_loss(x, w, y, ref_logprobs=x[0]), "ref_logprobs must be"),
        (lambda x, w, y: ops.linear_dpo_loss(x, w, y, reference_free=True, loss_type="kto"), "loss_type is 'kto'"),
        (lambda x, w, y: ops.linear_kto_loss(x, w, y, y, reference_free=True), "desirable must hold"),
        (lambda x, w, y: ops.linear_grpo_loss(x, w, y, each(x), beta=0.1), "no reference"),
        (lambda x, w, y: ops.linear_grpo_loss(x, w, y, each(x), loss_type="dr_grpo"), "max_completion_length"),
        (lambda x, w, y: ops.linear_grpo_loss(x, w, y, each(x), mask=y[0]), "mask must have"),
        (lambda x, w, y: ops.linear_token_logprobs(x, w, y, temperature=0), "temperature is 0"),
        (lambda x, w, y: ops.linear_jsd_loss(x, w, x, w[:8], y), "9 classes and the teacher 8"),
        (lambda x, w, y: ops.linear_jsd_loss(x, w, x[:1], w, y), "only their widths may differ"),
        (lambda x, w, y: ops.linear_jsd_loss(x, w, x, w[:, :3], y), "teacher_weight must be"),
        (lambda x, w, y: ops.linear_jsd_loss(x, w, x, w, y, weight_soft_loss=0, weight_hard_loss=0), "nor both 0"),
        (lambda x, w, y: ops.jsd(x, x, beta=1.5), "beta is 1.5"),
        (lambda x, w, y: ops.tvd(x, w), "one shape"),
        (lambda x, w, y: ops.tvd(x, x, y[0]), "shift_labels must have"),
        (lambda x, w, y: ops.linear_cross_entropy(x, w, y, ce_weight=torch.ones(8)), "must be 9 floats"),
        (lambda x, w, y: ops.linear_cross_entropy(x, w, y, ce_weight=w[:, 0]), "get no gradient"),
        (lambda x, w, y: ops.linear_cross_entropy(x, w, y, label_smoothing=2), "label_smoothing is 2"),
        (lambda x, w, y: ops.linear_cross_entropy(x, w, y, accum_dtype=torch.float16), "accum_dtype is"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call(*batch())


@pytest.mark.skipif(torch.cuda.is_available(), reason="a device-side assert ends the process")
@pytest.mark.parametrize("name", LOSSES)
def test_a_label_outside_the_vocabulary_is_an_error(name):
    x, w, y = batch()
    with pytest.raises(ValueError, match="outside the vocabulary"):
        LOSSES[name](x, w, y * 0 + 9)


def test_kto_refuses_signed_labels():
    hidden, weight, target = torch.randn(2, 3, 8), torch.randn(5, 8), torch.randint(5, (2, 3))
    with pytest.raises(ValueError, match="booleans, or 0 and 1"):
        ops.linear_kto_loss(hidden, weight, target, torch.tensor([1, -1]), reference_free=True)


def test_soft_distillation_needs_no_target(device, backend):
    tensors = [torch.randn(shape, device=device) for shape in [(3, 8), (5, 8), (3, 6), (5, 6)]]
    labelled = ops.linear_jsd_loss(*tensors, torch.tensor([4, 1, 2], device=device), weight_hard_loss=0)
    assert ops.linear_jsd_loss(*tensors, None, weight_hard_loss=0) == labelled
    with pytest.raises(ValueError, match="weight_hard_loss=0"):
        ops.linear_jsd_loss(*tensors, None)
