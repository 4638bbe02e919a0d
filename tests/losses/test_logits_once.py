"""The losses over log-probs build their logits once, and equal those that build them whole."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from liger_models import functional as ops
from liger_models.kernels.losses import logprobs
from liger_models.kernels.losses.logprobs import token_logprobs_reference
from liger_models.kernels.losses.scaling import scaled_saved
from liger_models.kernels.runtime import tiles
from liger_models.training.memory.allocations import Allocations
from liger_models.training.tasks.scoring import token_scores
from tests.compare import assert_close
from tests.tiny import build

CLASSES = 21


@pytest.fixture(autouse=True)
def chunks_of_four_rows(device, triton_backend, monkeypatch):
    monkeypatch.setattr(logprobs, "CHUNK_LOGITS", 4 * CLASSES)
    with torch.device(device):
        yield


def head(*shape):
    return [torch.randn(size, requires_grad=True) for size in [(*shape, 6), (CLASSES, 6), (CLASSES,)]]


def head_matmuls(run, rows):
    """What `run` returns, and its work in matmuls of `rows` by the head."""
    in_place = {torch.ops.aten.addmm_: lambda _, a, b, **__: 2 * a[0] * a[1] * b[1]}
    with FlopCounterMode(display=False, custom_mapping=in_place) as counter:
        found = run()
    return found, counter.get_flop_counts()["Global"][torch.ops.aten.addmm_] / (2 * rows * 6 * CLASSES)


def sequence_loss(name, x, w, y, b, each, old, **options):
    if name == "dpo":
        return ops.linear_dpo_loss(x, w, y, b, ref_logprobs=old, alpha=0.5, **options)
    if name == "kto":
        return ops.linear_kto_loss(x, w, y, each > 0, b, ref_logprobs=old, **options)
    if name == "grpo":
        options |= dict(old_logprobs=old, importance_sampling_level="sequence", loss_type="sapo")
        return ops.linear_grpo_loss(x, w, y, each, b, ref_logprobs=old - 1, **options)
    return ops.linear_orpo_loss(x, w, y, b, **options)


@pytest.mark.parametrize(("name", "skip"), [("dpo", True), ("orpo", False), ("kto", False), ("grpo", True)])
def test_a_trained_head_takes_three_matmuls(name, skip, monkeypatch):
    (x, w, b), y = head(6, 3), torch.randint(CLASSES, (6, 3))
    y[0, 1:], y[2], y[4, 0] = -100, -100, -100
    each, old = torch.randn(6, requires_grad=True), -3 - torch.rand(6, 3)

    def run():
        spoiled = x.masked_fill((y == -100)[..., None], torch.nan)
        options = dict(skip_ignored=skip, temperature=1.3, softcap=5.0, return_metrics=True)
        loss, metrics = sequence_loss(name, spoiled, w, y, b, each, old, **options)
        return loss, *metrics.values(), *torch.autograd.grad(3 * loss, [x, w, b, each][: 3 + (name == "grpo")])

    ours, matmuls = head_matmuls(run, 12 if skip else 18)
    monkeypatch.setenv("LIGER_MODELS_BACKEND", "reference")
    assert matmuls == 3
    for a, expected in zip(ours, run(), strict=True):
        assert_close(a, expected, 1e-5)


def test_a_retained_or_checkpointed_graph_gives_the_same_gradients():
    (x, w, _), y = head(4, 2), torch.randint(CLASSES, (4, 2))
    loss = 2 * ops.linear_cpo_loss(x, w, y)
    first, second = (torch.autograd.grad(loss, [x, w], retain_graph=retain) for retain in (True, False))
    third = torch.autograd.grad(2 * checkpoint(ops.linear_cpo_loss, x, w, y, use_reentrant=False), [x, w])
    assert all(map(torch.equal, first, second)) and all(map(torch.equal, first, third))


def test_ranks_count_their_tokens_once_whatever_their_chunks(monkeypatch):
    calls = []
    monkeypatch.setattr("torch.distributed.is_initialized", lambda: True)
    monkeypatch.setattr("torch.distributed.get_world_size", lambda: 2)
    monkeypatch.setattr("torch.distributed.all_reduce", lambda count: calls.append(count.add_(2)))
    x, w, _ = head(2, 3)
    loss = ops.linear_grpo_loss(x, w, torch.ones(2, 3, dtype=torch.long), -torch.ones(2))
    assert len(calls) == 1 and loss.item() == pytest.approx(2 * 6 / 8)


@pytest.mark.parametrize(("trained", "kept", "expected"), [(False, 0, 2), (True, 8, 3), (True, 6, 3.25), (True, 0, 4)])
def test_only_logits_that_are_not_kept_are_built_again(trained, kept, expected):
    (x, w, b), y, upstream = head(8), torch.tensor([0, 20, -100, 3, 4, 5, -100, 7]), torch.randn(8)
    inputs = [x, w.requires_grad_(trained), b.requires_grad_(trained)][: 3 if trained else 1]
    options = dict(skip_ignored=False, return_entropy=True, detach_entropy=True, keep_logits=kept * CLASSES)

    def run():
        values, entropy = ops.linear_token_logprobs(x, w, y, b, **options)
        return values, entropy, *torch.autograd.grad(values, inputs, upstream)

    ours, matmuls = head_matmuls(run, 8)
    exact = token_logprobs_reference(F.linear(x, w, b).double(), y, entropy=True)
    assert matmuls == expected and not ours[1].requires_grad
    for a, wanted in zip(ours, [*exact, *torch.autograd.grad(exact[0], inputs, upstream.double())], strict=True):
        assert_close(a, wanted, 1e-5)
    with torch.no_grad():  # so a policy that equals its reference has rewards of exactly 0
        assert torch.equal(ops.linear_token_logprobs(x, w, y, b, skip_ignored=False), ours[0])


@pytest.mark.parametrize(("trained", "low_memory", "expected"), [(True, False, 3), (True, True, 4), (False, False, 2)])
def test_the_tasks_build_their_logits_once_unless_memory_is_short(trained, low_memory, expected, device):
    model = build(device=device, hidden_size=6, vocab_size=CLASSES).requires_grad_(trained)
    model.low_memory_loss, (x, _, _), y = low_memory, head(8), torch.arange(8)
    _, matmuls = head_matmuls(lambda: token_scores(model, x, y, return_entropy=True)[0].sum().backward(), 8)
    assert matmuls == expected


@pytest.mark.parametrize("softcap", [None, 200.0])
def test_a_target_may_be_far_below_the_largest_logit(softcap, monkeypatch):
    """Rows are several blocks long, and their largest logit comes first, late, or only just matters."""
    monkeypatch.setitem(tiles.ROW_TILES, "logprobs", tiles.RowTile(16, 16))
    x, y = torch.randn(5, 50), torch.tensor([20, 3, 49, 0, 7])
    x[0, 1], x[1, 45], x[2, 49], x[3, 5], x[3, 40], x[4, 7] = 300, 150, -150, 19, 23, 100
    x.requires_grad_()
    options = dict(temperature=0.7, softcap=softcap)
    ours = ops.linear_token_logprobs(x, torch.eye(50), y, return_entropy=True, detach_entropy=True, **options)
    exact = token_logprobs_reference(x.double(), y, entropy=True, **options)
    grads = [torch.autograd.grad(values[0].sum(), x)[0] for values in (ours, exact)]
    for a, wanted in zip([*ours, grads[0]], [*exact, grads[1]], strict=True):
        assert torch.allclose(a, wanted.float(), rtol=1e-4, atol=1e-4)


def test_the_prediction_is_the_first_largest_logit_though_they_are_overwritten(monkeypatch):
    monkeypatch.setitem(tiles.ROW_TILES, "logprobs", tiles.RowTile(16, 16))
    x, y = torch.randint(-9, 9, (6, 50)).float(), torch.arange(6)
    x[0, 49], x[1, 0], x[2, 33] = 9, 9, 200
    out = ops.linear_cross_entropy(x.requires_grad_(), torch.eye(50), y, return_predicted_tokens=True)
    assert out.predicted_tokens.tolist() == [row.index(max(row)) for row in x.tolist()]


def test_an_ignored_row_takes_no_gradient_from_any_upstream():
    (x, w, _), y, upstream = head(2), torch.tensor([3, -100]), torch.tensor([1.0, torch.nan])
    for values in (
        ops.linear_cross_entropy(x, w, y, reduction="none", skip_ignored=False),
        ops.linear_token_logprobs(x, w, y, skip_ignored=False, keep_logits=1),
        ops.linear_token_logprobs(x, w.detach(), y, skip_ignored=False),
    ):
        (grad,) = torch.autograd.grad(values, x, upstream)
        assert grad[0].isfinite().all() and grad[0].any() and not grad[1].any()


def test_the_gradient_of_a_loss_is_not_copied():
    saved, found = torch.ones(3, 5), []
    x = torch.ones((), requires_grad=True)
    x.register_hook(lambda grad: found.append(scaled_saved(saved, grad, saved.dtype)))
    (2 * x).backward(retain_graph=True)
    (3 * x).backward()
    assert found[0].eq(2).all() and found[1] is saved and saved.eq(3).all()


def test_sixteen_thousand_tokens_need_under_half_the_memory_of_whole_logits(monkeypatch):
    monkeypatch.setattr(logprobs, "CHUNK_LOGITS", 2**29)
    with torch.device("meta"):
        x, w = (
            torch.empty(size, dtype=torch.bfloat16, requires_grad=True) for size in [(8, 2048, 4096), (128256, 4096)]
        )
        y = torch.empty(8, 2048, dtype=torch.long)
        with Allocations() as allocations:
            torch.autograd.grad(ops.linear_orpo_loss(x, w, y, skip_ignored=False), [x, w])
    assert w.nbytes < allocations.peak < (y.numel() * len(w) * 2 + x.nbytes + w.nbytes) / 2


def test_one_long_chunk_takes_no_more_memory_than_two():
    """A plan is made for the largest batch, so a smaller one must fit. Only a copy of the hidden states is larger."""
    peaks, w = {}, torch.empty(128256, 4096, dtype=torch.bfloat16, device="meta", requires_grad=True)
    for rows in (4097, 8192, 8193):
        x, y = w.new_empty(rows, 4096), torch.empty(rows, dtype=torch.long, device="meta")
        with Allocations() as allocations:
            torch.autograd.grad(ops.linear_cross_entropy(x, w, y, skip_ignored=False), w)
        peaks[rows] = allocations.peak
    assert peaks[4097] < 0.7 * peaks[8193] and peaks[8192] <= peaks[8193] + x.nbytes


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["dpo", "grpo"])
def test_in_bfloat16_and_in_a_cuda_graph(name, monkeypatch):
    classes = 50257
    monkeypatch.setattr(logprobs, "CHUNK_LOGITS", 512 * classes)
    x, w = torch.randn(6, 200, 256).bfloat16(), (torch.randn(classes, 256) * 0.4).bfloat16()  # some log-probs near -50
    y, each = torch.randint(classes, (6, 200)).masked_fill(torch.rand(6, 200) < 0.2, -100), torch.randn(6)
    old = ops.linear_token_logprobs(x, w, y)

    def run(*inputs, **options):
        inputs = [t.detach().requires_grad_() for t in inputs]
        loss = sequence_loss(name, *inputs, y, None, each, old, beta=0.01, **options)
        return [loss.detach(), *torch.autograd.grad(loss, inputs)]

    eager, graph = run(x, w, skip_ignored=False), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = run(x, w, skip_ignored=False)
    graph.replay()
    assert all(map(torch.equal, eager, replayed))
    skipping = run(x, w)
    monkeypatch.setattr("liger_models.kernels.losses.grouped.prepares_gradient", lambda x: False)
    monkeypatch.setattr(logprobs, "prepares_gradient", lambda x: False)
    for a, b, rebuilt in zip(eager, skipping, run(x, w), strict=True):
        assert_close(a, rebuilt, 1e-2)
        assert_close(b, rebuilt, 1e-2)
