"""DPO, CPO, SimPO, ORPO and KTO, from per-token log-probs and a mask of the tokens that count.

Paired losses take [2 × pairs, tokens]: all the chosen answers, then the rejected ones in the same order. A pair counts
only if both its answers have a token. `num_pairs` is the step's count of such pairs, and `num_items_in_batch` that of
their chosen tokens, over which the likelihood term (`nll_loss`) is a mean.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid, pad

from liger_models.kernels.runtime import require
from liger_models.losses.reductions import (
    LossAndMetrics,
    Total,
    partial_mean,
    partial_means,
    per_sequence,
    result,
    selected,
)

DISCOPOP_TEMPERATURE = 0.05


def _logistic(margin: Tensor, smoothing: float) -> Tensor:
    return -(1 - smoothing) * logsigmoid(margin) - smoothing * logsigmoid(-margin)


def _exo(margin: Tensor, smoothing: float) -> Tensor:
    right, wrong = logsigmoid(margin), logsigmoid(-margin)
    return right.exp() * (right - math.log1p(-smoothing)) + wrong.exp() * (wrong - math.log(smoothing))


def _discopop(margin: Tensor) -> Tensor:
    gate = margin / DISCOPOP_TEMPERATURE
    return -torch.sigmoid(-gate) * logsigmoid(margin) + (logsigmoid(gate) - margin).exp()


# A pair's loss from the chosen and the rejected reward, beta, and the label smoothing.
DPO_LOSSES: dict[str, Callable[[Tensor, Tensor, float, float], Tensor]] = {
    "sigmoid": lambda c, r, beta, e: _logistic(c - r, e),
    "robust": lambda c, r, beta, e: (e * logsigmoid(r - c) - (1 - e) * logsigmoid(c - r)) / (1 - 2 * e),
    "exo_pair": lambda c, r, beta, e: _exo(c - r, e),
    "hinge": lambda c, r, beta, e: torch.relu(1 - (c - r)),
    "ipo": lambda c, r, beta, e: ((c - r - 0.5) / beta) ** 2,
    "nca_pair": lambda c, r, beta, e: -logsigmoid(c) - (logsigmoid(-c) + logsigmoid(-r)) / 2,
    "bco_pair": lambda c, r, beta, e: -logsigmoid(c) - logsigmoid(-r),
    "sppo_hard": lambda c, r, beta, e: ((c - 0.5) ** 2 + (r + 0.5) ** 2) / beta**2,
    "apo_zero": lambda c, r, beta, e: torch.sigmoid(-c) + torch.sigmoid(r),
    "apo_down": lambda c, r, beta, e: torch.sigmoid(c) + torch.sigmoid(r - c),
    "discopop": lambda c, r, beta, e: _discopop(c - r),
}


def check_pairs(rows: int) -> None:
    if rows % 2:
        raise ValueError(f"{rows} rows are not pairs: give the chosen answers, then as many rejected ones")


def _check(beta: float, label_smoothing: float = 0.0) -> None:
    if not beta > 0:
        raise ValueError(f"beta is {beta}; it must be positive")
    if not 0 <= label_smoothing < 0.5:
        raise ValueError(f"label_smoothing is {label_smoothing}; it must be at least 0 and below 0.5")


class _Pairs:
    """Splits a batch into chosen and rejected answers, and turns each pair's loss into the result."""

    def __init__(self, logprobs: Tensor, mask: Tensor, average: bool, num_pairs: Total) -> None:
        self.logprobs, self.mask, self.num_pairs = logprobs, mask.bool(), num_pairs
        self.scores = per_sequence(logprobs, self.mask, average)
        check_pairs(len(mask))
        self.half = len(mask) // 2
        self.counted = torch.logical_and(*self.split(self.mask.any(1)))

    def split(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return x[: self.half], x[self.half :]

    def finish(
        self,
        losses: Tensor,
        rewards: Tensor,
        alpha: float,
        tokens: Total,
        nll_mask: Tensor | None = None,
        **extras: Tensor,
    ) -> LossAndMetrics:
        loss = partial_mean(losses, self.counted, self.num_pairs)
        with torch.no_grad():
            (chosen, rejected), scores = self.split(rewards), self.split(self.scores)
            each = {
                "rewards/chosen": chosen,
                "rewards/rejected": rejected,
                "rewards/margins": chosen - rejected,
                "rewards/accuracies": (chosen > rejected).to(chosen.dtype),
                "logps/chosen": scores[0],
                "logps/rejected": scores[1],
            }
            metrics = partial_means({**each, **extras}, self.counted, self.num_pairs)
        if alpha:
            mask = self.mask if nll_mask is None else nll_mask.bool()
            likelihood = selected(self.logprobs, mask)[: self.half]
            metrics["nll_loss"] = partial_mean(-likelihood, mask[: self.half] & self.counted[:, None], tokens)
            loss = loss + alpha * metrics["nll_loss"]
        return result(loss, metrics)


def dpo(
    logprobs: Tensor,
    mask: Tensor,
    ref_logprobs: Tensor | None,
    *,
    beta: float = 0.1,
    loss_type: str = "sigmoid",
    label_smoothing: float = 0.0,
    alpha: float = 0.0,
    average_log_prob: bool = False,
    num_pairs: Total = None,
    num_items_in_batch: Total = None,
) -> LossAndMetrics:
    """`-log σ(chosen reward - rejected reward)`, where a reward is `beta * log(policy / reference)`.

    `alpha` weighs the chosen answers' negative log-likelihood. "ipo" always averages over an answer's tokens.
    """
    _check(beta, label_smoothing)
    if loss_type not in DPO_LOSSES:
        raise ValueError(f"loss_type is {loss_type!r}; it must be one of {', '.join(DPO_LOSSES)}")
    if label_smoothing and loss_type not in ("sigmoid", "robust", "exo_pair"):
        raise ValueError(f"loss_type {loss_type!r} has no label_smoothing")
    if loss_type == "exo_pair" and not label_smoothing:
        raise ValueError("loss_type 'exo_pair' needs a label_smoothing above 0, such as 1e-3")
    average = average_log_prob or loss_type == "ipo"
    pairs = _Pairs(logprobs, mask, average, num_pairs)
    rewards = beta * _log_ratios(logprobs, pairs.mask, ref_logprobs, average)
    rewards = torch.where(pairs.counted.repeat(2), rewards, 0.0)
    losses = DPO_LOSSES[loss_type](*pairs.split(rewards), beta, label_smoothing)
    return pairs.finish(losses, rewards, alpha, num_items_in_batch)


def _log_ratios(logprobs: Tensor, mask: Tensor, ref_logprobs: Tensor | None, average: bool) -> Tensor:
    """Subtracts token by token, since two long sums that nearly cancel would lose the difference."""
    if ref_logprobs is not None:
        logprobs = selected(logprobs, mask) - selected(ref_logprobs.detach(), mask, "ref_logprobs")
    return per_sequence(logprobs, mask, average)


def cpo(
    logprobs: Tensor,
    mask: Tensor,
    *,
    beta: float = 0.1,
    alpha: float = 1.0,
    label_smoothing: float = 0.0,
    average_log_prob: bool = False,
    num_pairs: Total = None,
    num_items_in_batch: Total = None,
) -> LossAndMetrics:
    """DPO without a reference, plus `alpha` times the chosen answers' negative log-likelihood."""
    return dpo(
        logprobs,
        mask,
        None,
        beta=beta,
        alpha=alpha,
        label_smoothing=label_smoothing,
        average_log_prob=average_log_prob,
        num_pairs=num_pairs,
        num_items_in_batch=num_items_in_batch,
    )


def simpo(
    logprobs: Tensor,
    mask: Tensor,
    *,
    beta: float = 0.1,
    gamma: float = 0.5,
    alpha: float = 0.0,
    label_smoothing: float = 0.0,
    num_pairs: Total = None,
    num_items_in_batch: Total = None,
) -> LossAndMetrics:
    """`-log σ(chosen reward - rejected reward - gamma)`, where a reward is `beta` times the mean log-prob."""
    _check(beta, label_smoothing)
    pairs = _Pairs(logprobs, mask, True, num_pairs)
    rewards = beta * pairs.scores
    chosen, rejected = pairs.split(rewards)
    return pairs.finish(_logistic(chosen - rejected - gamma, label_smoothing), rewards, alpha, num_items_in_batch)


def orpo(
    logprobs: Tensor,
    mask: Tensor,
    *,
    beta: float = 0.1,
    alpha: float = 1.0,
    nll_mask: Tensor | None = None,
    num_pairs: Total = None,
    num_items_in_batch: Total = None,
) -> LossAndMetrics:
    """`alpha` times the chosen answers' negative log-likelihood, minus `beta * log σ(log odds ratio)`.

    `nll_mask`, shaped like `mask`, gives the likelihood term other tokens, such as the prompt's too.
    """
    _check(beta)
    pairs = _Pairs(logprobs, mask, True, num_pairs)
    # An answer that is certain, or empty, has a mean log-prob of 0 and would have infinite odds.
    scores = pairs.scores.clamp(max=-torch.finfo(pairs.scores.dtype).eps)
    chosen, rejected = pairs.split(scores - torch.log(-torch.expm1(scores)))
    ratio = logsigmoid(chosen - rejected)
    return pairs.finish(
        -beta * ratio,
        beta * pairs.scores,
        alpha,
        num_items_in_batch,
        nll_mask,
        log_odds_ratio=ratio,
        log_odds_chosen=chosen - rejected,
    )


def kto(
    logprobs: Tensor,
    mask: Tensor,
    desirable: Tensor,
    ref_logprobs: Tensor | None,
    *,
    kl: Tensor | float = 0.0,
    beta: float = 0.1,
    desirable_weight: float = 1.0,
    undesirable_weight: float = 1.0,
    average_log_prob: bool = False,
    num_sequences: Total = None,
    num_desirable: Total = None,
) -> LossAndMetrics:
    """`weight * (1 - σ(±beta * (log(policy / reference) - kl)))` over unpaired answers, + for a `desirable` one.

    `kl`, the reference point, gets no gradient. `num_sequences` is the step's count of answers that have a token, and
    `num_desirable` that of the desirable ones among them, which only the metrics need.
    """
    _check(beta)
    if desirable.dtype != torch.bool:
        require(((desirable == 0) | (desirable == 1)).all(), "desirable must hold booleans, or 0 and 1")
    mask, desirable = mask.bool(), desirable.bool()
    ratios = _log_ratios(logprobs, mask, ref_logprobs, average_log_prob)
    if desirable.shape != ratios.shape:
        raise ValueError(f"desirable must hold a label for each of {len(ratios)} answers: {list(desirable.shape)}")
    gain, counted = beta * (ratios - (kl.detach().reshape(()) if torch.is_tensor(kl) else kl)), mask.any(1)
    losses = torch.where(desirable, desirable_weight * torch.sigmoid(-gain), undesirable_weight * torch.sigmoid(gain))

    others = None if num_sequences is None or num_desirable is None else num_sequences - num_desirable
    scores, metrics = per_sequence(logprobs.detach(), mask, average_log_prob), {}
    for name, kind, total in (("chosen", desirable, num_desirable), ("rejected", ~desirable, others)):
        metrics[f"rewards/{name}"] = partial_mean(beta * ratios.detach(), counted & kind, total)
        metrics[f"logps/{name}"] = partial_mean(scores, counted & kind, total)
    metrics["rewards/margins"] = metrics["rewards/chosen"] - metrics["rewards/rejected"]
    return result(partial_mean(losses, counted, num_sequences), metrics)


def bradley_terry(
    scores: Tensor, margins: Tensor | float = 0.0, *, center_rewards_coefficient: float = 0.0, num_pairs: Total = None
) -> LossAndMetrics:
    """A reward model's loss. `scores` has those of the chosen answers, then those of the rejected ones."""
    chosen, rejected = scores.view(2, len(scores) // 2)
    every = torch.ones_like(chosen, dtype=torch.bool)
    losses = center_rewards_coefficient * (chosen + rejected).square() - logsigmoid(chosen - rejected - margins)
    each = {"accuracy": chosen > rejected, "margin": chosen - rejected, "mean_reward": (chosen + rejected) / 2}
    metrics = partial_means(each, every, num_pairs)
    # The padding is for a rank without pairs.
    metrics["min_reward"] = pad(scores.detach(), (0, 1), value=torch.inf).min()
    metrics["max_reward"] = pad(scores.detach(), (0, 1), value=-torch.inf).max()
    return LossAndMetrics(partial_mean(losses, every, num_pairs), metrics)
