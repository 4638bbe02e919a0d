"""The losses against values worked out from their papers' formulas, on distributions that can be written down."""

from math import exp, log, sqrt

import pytest
import torch

from liger_models import functional as ops
from liger_models.losses.preference import dpo


@pytest.fixture(autouse=True)
def on_device(device):
    with torch.device(device):
        yield


def sigmoid(x):
    return 1 / (1 + exp(-x))


def approx(value):
    return pytest.approx(value, rel=2e-5, abs=1e-6)


def answers(*probabilities):
    """Hidden states, a head and targets, in which each token has the probability given. None is padding."""
    p = torch.tensor([[0.5 if x is None else x for x in row] for row in probabilities])
    target = torch.tensor([[-100 if x is None else 0 for x in row] for row in probabilities])
    return torch.stack([p, 1 - p], -1).log().requires_grad_(), torch.eye(2), target


def reference(*probabilities):
    return dict(zip(("ref_hidden", "ref_weight"), answers(*probabilities), strict=False))


def slopes(loss, hidden):
    """The loss's derivative by each token's log-prob, which moves with its logit at the rate 1 - p."""
    return (torch.autograd.grad(loss, hidden)[0][..., 0] / hidden[..., 1].exp()).flatten().tolist()


PAIR = [0.8, 0.5], [0.2, None]  # likelihoods 0.4 and 0.2; for each token, sqrt(0.4) and 0.2
NLL = -log(0.4) / 2


def test_dpo(backend):
    hidden, weight, target = answers(*PAIR)
    loss, metrics = ops.linear_dpo_loss(
        hidden, weight, target, **reference([0.5, 0.4], [0.4, 0.9]), beta=0.5, return_metrics=True
    )
    # The ratios to the reference are 2 and 1/2, so the margin is log 2, and its sigmoid 2/3.
    assert loss.item() == approx(log(1.5))
    assert slopes(loss, hidden) == approx([-1 / 6, -1 / 6, 1 / 6, 0])
    assert {name: value.item() for name, value in metrics.items()} == approx(
        {
            "rewards/chosen": log(2) / 2,
            "rewards/rejected": -log(2) / 2,
            "rewards/margins": log(2),
            "rewards/accuracies": 1,
            "logps/chosen": log(0.4),
            "logps/rejected": log(0.2),
        }
    )


@pytest.mark.parametrize(
    ("loss_type", "smoothing", "expected"),
    [
        ("sigmoid", 0.1, -0.9 * log(sigmoid(0.5)) - 0.1 * log(sigmoid(-0.5))),
        ("robust", 0.1, (-0.9 * log(sigmoid(0.5)) + 0.1 * log(sigmoid(-0.5))) / 0.8),
        ("exo_pair", 0.1, sigmoid(0.5) * log(sigmoid(0.5) / 0.9) + sigmoid(-0.5) * log(sigmoid(-0.5) / 0.1)),
        ("hinge", 0, 0.5),
        ("ipo", 0, (2.5 - 1 / (2 * 0.1)) ** 2),  # the log-ratios for each token differ by 2.5
        ("nca_pair", 0, -log(sigmoid(0.2)) - log(sigmoid(-0.2)) / 2 - log(sigmoid(0.3)) / 2),
        ("bco_pair", 0, -log(sigmoid(0.2)) - log(sigmoid(0.3))),
        ("sppo_hard", 0, (2 - 5) ** 2 + (-3 + 5) ** 2),
        ("apo_zero", 0, 1 - sigmoid(0.2) + sigmoid(-0.3)),
        ("apo_down", 0, sigmoid(0.2) + 1 - sigmoid(0.5)),
        ("discopop", 0, -(1 - sigmoid(10)) * log(sigmoid(0.5)) + sigmoid(10) * exp(-0.5)),
    ],
)
def test_dpo_variants(loss_type, smoothing, expected):
    logprobs, ref = torch.tensor([[-1.0, -2.0], [-4.0, -2.0]]), torch.tensor([[-2.0, -3.0], [-1.0, -2.0]])
    result = dpo(logprobs, torch.ones(2, 2), ref, loss_type=loss_type, label_smoothing=smoothing)
    assert result.loss.item() == approx(expected)


def test_cpo(backend):
    assert ops.linear_cpo_loss(*answers(*PAIR), beta=2.0, alpha=0.5).item() == approx(-log(4 / 5) + 0.5 * NLL)


def test_simpo(backend):
    expected = -log(sigmoid(2.5 * log(sqrt(0.4)) - 2.5 * log(0.2) - 1.4))
    assert ops.linear_simpo_loss(*answers(*PAIR), beta=2.5, gamma=1.4).item() == approx(expected)


def test_orpo(backend):
    odds = sqrt(0.4) / (1 - sqrt(0.4)) / (0.2 / 0.8)
    assert ops.linear_orpo_loss(*answers(*PAIR), beta=0.3).item() == approx(NLL - 0.3 * log(odds / (1 + odds)))
    # With a prompt token of probability 0.1, which only the likelihood term sees.
    hidden, weight, everything = answers([0.1, 0.8, 0.5], [0.1, 0.2, None])
    target = everything.masked_fill(torch.arange(3) == 0, -100)
    loss = ops.linear_orpo_loss(hidden, weight, target, nll_target=everything, beta=0.3)
    assert loss.item() == approx(-log(0.04) / 3 - 0.3 * log(odds / (1 + odds)))


def test_kto(backend):
    loss = ops.linear_kto_loss(
        *answers(*PAIR),
        torch.tensor([True, False]),
        **reference([0.5, 0.4], [0.4, 0.9]),
        beta=0.5,
        kl=torch.tensor([0.2]),
        desirable_weight=1.5,
        undesirable_weight=0.7,
    )
    values = 1.5 * sigmoid(0.5 * (log(2) - 0.2)), 0.7 * sigmoid(0.5 * (0.2 - log(0.5)))
    assert loss.item() == approx((1.5 - values[0] + 0.7 - values[1]) / 2)


def rollouts(**options):
    """The ratios to the old policy are 1.5, 0.5 and 1 with an advantage of 2; and 0.5 and 1.5 with one of -1."""
    hidden, weight, target = answers([0.6, 0.2, 0.4], [0.2, 0.6, None])
    options |= dict(old_logprobs=torch.full((2, 3), log(0.4)), epsilon_low=0.2, epsilon_high=0.28, return_metrics=True)
    advantages = torch.tensor([2.0, -1.0])
    fused = ops.linear_grpo_loss(hidden, weight, target, advantages, **options)
    logits = torch.cat([hidden, torch.full((2, 1, 2), torch.nan)], 1)
    ready = ops.grpo_loss(logits, target.clamp(min=0), advantages, mask=target == 0, **options)
    gradient = slopes(fused.loss, hidden)
    assert ready.loss.item() == approx(fused.loss.item()) and slopes(ready.loss, hidden) == approx(gradient)
    return fused.loss.item(), gradient, {name: value.item() for name, value in fused.metrics.items()}


@pytest.mark.parametrize(
    ("options", "first", "second"),
    [
        (dict(loss_type="grpo"), 1 / 6, 1 / 4),
        (dict(loss_type="bnpo"), 1 / 5, 1 / 5),
        (dict(loss_type="dr_grpo", max_completion_length=8), 1 / 16, 1 / 16),
        ({}, 1 / 5, 1 / 5),
        (dict(num_items_in_batch=20), 1 / 20, 1 / 20),
    ],
    ids=str,
)
def test_grpo_weighs_each_sequences_tokens(options, first, second, backend):
    loss, gradient, metrics = rollouts(**options)
    assert loss == approx(-2 * (1.28 + 0.5 + 1) * first + (0.8 + 1.5) * second)
    assert gradient == approx([0, -2 * 0.5 * first, -2 * first, 0, 1.5 * second, 0])
    one = 1 / options.get("num_items_in_batch", 5)
    assert metrics == approx({"clip_ratio": 2 * one, "clip_ratio/low": one, "clip_ratio/high": one})


def test_grpo_with_one_ratio_for_a_sequence(backend):
    loss, gradient, metrics = rollouts(importance_sampling_level="sequence", loss_type="grpo")
    first, second = 0.75 ** (1 / 3), 0.75 ** (1 / 2)
    assert loss == approx((-2 * first + second) / 2) and metrics["clip_ratio"] == 0
    assert gradient == approx([-first / 3] * 3 + [second / 4] * 2 + [0])


@pytest.mark.parametrize("corrected", [False, True])
def test_grpos_kl_penalty(corrected, backend):
    ref_logprobs = torch.full((2, 3), log(0.3))
    loss, _, metrics = rollouts(ref_logprobs=ref_logprobs, beta=0.1, use_bias_correction_kl=corrected)
    kl = sum((0.3 / p - log(0.3 / p) - 1) * (p / 0.4 if corrected else 1) for p in (0.6, 0.2, 0.4, 0.2, 0.6)) / 5
    assert metrics["kl"] == approx(kl) and loss == approx((-5.56 + 2.3) / 5 + 0.1 * kl)


def test_logprobs_and_entropy(backend):
    logits = torch.tensor([[1.0, 4.0, 9.0, 0.0]]).log()  # at a temperature of 2: 1/6, 2/6, 3/6 and nothing
    logprobs, entropy = ops.token_logprobs(logits, torch.tensor([1]), temperature=2.0, return_entropy=True)
    assert logprobs.item() == approx(log(1 / 3)) and entropy.item() == approx(log(6) / 6 + log(3) / 3 + log(2) / 2)


P, Q = [0.5, 0.25, 0.25], [0.1, 0.3, 0.6]


def kl(p, q):
    return sum(a * log(a / b) for a, b in zip(p, q, strict=True))


def jsd(beta):
    m = [beta * p + (1 - beta) * q for p, q in zip(P, Q, strict=True)]
    return {0: kl(P, Q), 1: kl(Q, P)}.get(beta, beta * kl(P, m) + (1 - beta) * kl(Q, m))


@pytest.mark.parametrize("beta", [0, 0.1, 0.5, 1])
def test_jsd_and_its_distillation(beta, backend):
    log_p, log_q = torch.tensor([P]).log(), torch.tensor([Q]).log()
    assert ops.jsd(log_q, log_p, beta=beta).item() == approx(jsd(beta))
    # At a temperature of 2 these logits give Q and P. The teacher's width is 1.
    result = ops.linear_jsd_loss(
        2 * log_q,
        torch.eye(3),
        torch.full((1, 1), 2.0),
        log_p.T,
        torch.tensor([2]),
        beta=beta,
        temperature=2.0,
        weight_soft_loss=3.0,
        weight_hard_loss=0.25,
        return_soft_hard_loss=True,
    )
    hard = -log(0.36 / (0.01 + 0.09 + 0.36))
    assert [x.item() for x in result] == approx([3 * jsd(beta) + hard / 4, jsd(beta), hard])


def test_kl_and_total_variation(backend):
    p, q = torch.tensor([P, Q]), torch.tensor([Q, Q])
    assert ops.kl_div(q.log(), p, reduction="batchmean").item() == approx(kl(P, Q) / 2)
    assert ops.tvd(p, q).item() == approx(0.4 / 2) and ops.tvd(p, q, reduction="mean").item() == approx(0.4 / 6)
    assert ops.tvd(p, q, torch.tensor([0, -100]), reduction="mean").item() == approx(0.4 / 3)


def test_cosine_distillation(backend):
    student, teacher, eye = torch.tensor([[3.0, 4.0]]), torch.tensor([[4.0, 3.0]]), torch.eye(2)
    result = ops.linear_cosine_loss(student, eye, teacher, eye, torch.tensor([0]), beta=1, return_soft_hard_loss=True)
    assert [x.item() for x in result] == approx([(1 / 25 + log(1 + exp(1))) / 2, 1 / 25, log(1 + exp(1))])
