"""GRPO and its variants, from per-token log-probs."""

import torch
import torch.distributed as dist
from torch import Tensor

from liger_models.losses.reductions import LossAndMetrics, Total, partial_mean, partial_means, per_sequence, selected

LOSS_TYPES = ("grpo", "bnpo", "dr_grpo", "dapo")
DEFAULT_BETA = 0.04


def grpo(
    logprobs: Tensor,
    mask: Tensor,
    advantages: Tensor,
    old_logprobs: Tensor | None = None,
    ref_logprobs: Tensor | None = None,
    *,
    beta: float | None = None,
    epsilon_low: float = 0.2,
    epsilon_high: float = 0.2,
    loss_type: str = "dapo",
    max_completion_length: int | None = None,
    importance_sampling_level: str = "token",
    use_bias_correction_kl: bool = False,
    num_sequences: Total = None,
    num_items_in_batch: Total = None,
) -> LossAndMetrics:
    """The clipped policy gradient, plus `beta` times the KL divergence from the reference (0.04 if there is one).

    Log-probs and `mask` are [sequences, tokens], and `advantages` [sequences]. Without `old_logprobs` the samples are
    taken to be the policy's own. `num_sequences` and `num_items_in_batch` are the step's counts of sequences and of
    their tokens. Without the second, "dapo" counts over all ranks, so every rank must call it.
    `use_bias_correction_kl` weighs each token's KL term by that token's importance ratio.
    """
    if loss_type not in LOSS_TYPES:
        raise ValueError(f"loss_type is {loss_type!r}; it must be one of {', '.join(LOSS_TYPES)}")
    if importance_sampling_level not in ("token", "sequence"):
        raise ValueError(f"importance_sampling_level is {importance_sampling_level!r}, not 'token' or 'sequence'")
    if (loss_type == "dr_grpo") != (max_completion_length is not None):
        raise ValueError("max_completion_length is needed by loss_type 'dr_grpo', and used by no other")
    if max_completion_length is not None and max_completion_length < 1:
        raise ValueError(f"max_completion_length is {max_completion_length}; it must be positive")
    if beta is None:
        beta = 0.0 if ref_logprobs is None else DEFAULT_BETA
    if min(beta, epsilon_low, epsilon_high) < 0:
        raise ValueError(
            f"beta, epsilon_low and epsilon_high cannot be negative: {beta}, {epsilon_low}, {epsilon_high}"
        )
    if beta and ref_logprobs is None:
        raise ValueError(f"beta is {beta}, but there is no reference to take the KL divergence from")
    if advantages.shape != mask.shape[:1]:
        raise ValueError(f"advantages must hold a number for each of {len(mask)} sequences: {list(advantages.shape)}")

    mask = mask.bool()
    logprobs = selected(logprobs, mask)
    old = logprobs if old_logprobs is None else selected(old_logprobs, mask, "old_logprobs")
    log_ratio = token_log_ratio = logprobs - old.detach()
    if importance_sampling_level == "sequence":
        log_ratio = per_sequence(log_ratio, mask, average=True)[:, None]
    advantages = selected(advantages[:, None].expand_as(mask), mask)
    ratio = log_ratio.detach().exp()
    low, high = (ratio < 1 - epsilon_low) & (advantages < 0), (ratio > 1 + epsilon_high) & (advantages > 0)
    # min(r A, clip(r) A), by selection: a ratio that has overflowed must not meet a zero gradient and make NaN.
    clipped = low | high
    fixed = clipped | (advantages == 0)
    bounded = ratio.clamp(1 - epsilon_low, 1 + epsilon_high)
    losses = -advantages * torch.where(fixed, bounded, torch.where(fixed, 0.0, log_ratio).exp())

    each = {"clip_ratio": clipped, "clip_ratio/low": low, "clip_ratio/high": high}
    if ref_logprobs is not None:
        gap = selected(ref_logprobs.detach(), mask, "ref_logprobs") - logprobs
        each["kl"] = torch.expm1(gap) - gap
        if use_bias_correction_kl:
            each["kl"] = each["kl"] * token_log_ratio.exp()
        if beta:
            losses = losses + beta * each["kl"]

    sequences = len(mask) if num_sequences is None else num_sequences
    if loss_type == "grpo":
        loss = partial_mean(losses / mask.sum(1, keepdim=True).clamp(min=1), mask, sequences)
    elif max_completion_length is not None:
        loss = partial_mean(losses, mask, sequences) / max_completion_length
    elif loss_type == "dapo" and num_items_in_batch is None and dist.is_available() and dist.is_initialized():
        # Over the ranks' mean count, so that their averaged gradients are those of one mean over all their tokens.
        count = mask.sum()
        dist.all_reduce(count)
        loss = partial_mean(losses, mask, count) * dist.get_world_size()
    else:
        loss = partial_mean(losses, mask, num_items_in_batch)
    return LossAndMetrics(loss, partial_means(each, mask, num_items_in_batch))
