"""GRPO and its variants, from per-token log-probs."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from liger_models.losses.reductions import LossAndMetrics, Total, partial_mean, partial_means, per_sequence, selected

LOSS_TYPES = ("grpo", "bnpo", "dr_grpo", "dapo", "cispo", "sapo")
DEFAULT_BETA = 0.04
CISPO_CAP = 5.0
_LOG_RATIO_BOUND = 40.0


def grpo(
    logprobs: Tensor,
    mask: Tensor,
    advantages: Tensor,
    old_logprobs: Tensor | None = None,
    ref_logprobs: Tensor | None = None,
    all_tokens: Tensor | None = None,
    *,
    beta: float | None = None,
    epsilon_low: float = 0.2,
    epsilon_high: float | None = None,
    sapo_temperature_pos: float = 1.0,
    sapo_temperature_neg: float = 1.05,
    loss_type: str = "dapo",
    max_completion_length: int | None = None,
    importance_sampling_level: str = "token",
    use_bias_correction_kl: bool = False,
    vllm_is_ratio: Tensor | None = None,
    num_sequences: Total = None,
    num_items_in_batch: Total = None,
) -> LossAndMetrics:
    """The clipped policy gradient, plus `beta` times the KL divergence from the reference (0.04 if there is one).

    Log-probs and `mask` are [sequences, tokens], and `advantages` [sequences]. Without `old_logprobs` the samples are
    taken to be the policy's own. `num_sequences` and `num_items_in_batch` are the step's counts of sequences and of
    their tokens. Without the second, "dapo" and "cispo" count over all ranks, so every rank must call them,
    unless `all_tokens` has that count from `tokens_of_all_ranks`.
    `epsilon_high` is 0.2 by default; for "cispo" it is the largest ratio itself, and 5.
    `vllm_is_ratio`, by token or [sequences, 1], weighs the policy's term: see `sampler_weights`.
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
    if epsilon_high is None:
        epsilon_high = CISPO_CAP if loss_type == "cispo" else 0.2
    if min(sapo_temperature_pos, sapo_temperature_neg) <= 0:
        raise ValueError(f"SAPO's temperatures must be positive: {sapo_temperature_pos}, {sapo_temperature_neg}")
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
    each: dict[str, Tensor] = {}
    if loss_type == "cispo":
        each["cispo_clip_ratio"] = (ratio > epsilon_high) & (advantages > 0)
        gains = ratio.clamp(max=epsilon_high) * logprobs
    elif loss_type == "sapo":
        temperature = torch.where(advantages > 0, ratio.new_full((), sapo_temperature_pos), sapo_temperature_neg)
        # The gate is flat long before this bound, which keeps an overflow from making the gradient NaN.
        gains = torch.sigmoid(temperature * torch.expm1(log_ratio.clamp(max=_LOG_RATIO_BOUND))) * 4 / temperature
    else:
        low, high = (ratio < 1 - epsilon_low) & (advantages < 0), (ratio > 1 + epsilon_high) & (advantages > 0)
        each = {"clip_ratio": low | high, "clip_ratio/low": low, "clip_ratio/high": high}
        # min(r A, clip(r) A), by selection: a ratio that has overflowed must not meet a zero gradient and make NaN.
        fixed = each["clip_ratio"] | (advantages == 0)
        bounded = ratio.clamp(1 - epsilon_low, 1 + epsilon_high)
        gains = torch.where(fixed, bounded, torch.where(fixed, 0.0, log_ratio).exp())
    losses = -advantages * gains
    if vllm_is_ratio is not None:
        weights = vllm_is_ratio.expand_as(mask) if vllm_is_ratio.shape == (len(mask), 1) else vllm_is_ratio
        losses = losses * selected(weights.detach(), mask, "vllm_is_ratio")

    if ref_logprobs is not None:
        gap = selected(ref_logprobs.detach(), mask, "ref_logprobs") - logprobs
        each["kl"] = torch.expm1(gap) - gap
        if use_bias_correction_kl:
            each["kl"] = each["kl"] * token_log_ratio.exp()
        if beta:
            losses = losses + beta * each["kl"]

    sequences = len(mask) if num_sequences is None else num_sequences
    if all_tokens is None:
        all_tokens = tokens_of_all_ranks(mask, loss_type, num_items_in_batch)
    if loss_type in ("grpo", "sapo"):
        loss = partial_mean(losses / mask.sum(1, keepdim=True).clamp(min=1), mask, sequences)
    elif max_completion_length is not None:
        loss = partial_mean(losses, mask, sequences) / max_completion_length
    elif all_tokens is not None:
        # Over the ranks' mean count, so that their averaged gradients are those of one mean over all their tokens.
        loss = partial_mean(losses, mask, all_tokens) * dist.get_world_size()
    else:
        loss = partial_mean(losses, mask, num_items_in_batch)
    return LossAndMetrics(loss, partial_means(each, mask, num_items_in_batch) if each else {})


def tokens_of_all_ranks(
    mask: Tensor, loss_type: str = "dapo", num_items_in_batch: Total = None, **_: Any
) -> Tensor | None:
    """Their count, if `grpo` with these options divides by it."""
    if loss_type not in ("dapo", "cispo") or num_items_in_batch is not None:
        return None
    if not (dist.is_available() and dist.is_initialized()):
        return None
    count = mask.sum()
    dist.all_reduce(count)
    return count


@torch.no_grad()
def sampler_weights(
    logprobs: Tensor,
    sampling_logprobs: Tensor,
    mask: Tensor,
    *,
    mode: str | None,
    clip_min: float,
    clip_max: float,
    num_sequences: Total = None,
    num_items_in_batch: Total = None,
) -> tuple[Tensor | None, dict[str, Tensor]]:
    """Importance weights for tokens that a sampler drew with other rounding than the trainer's, and TRL's metrics.

    `logprobs` are the trainer's under the sampler's weights. `mode` is {token, sequence}_{truncate, mask}: a ratio
    outside the range is clamped, or becomes 0. None gives no weights, and only measures the gap.
    """
    gap = selected(logprobs, mask) - selected(sampling_logprobs, mask, "sampling_logprobs")
    found = {"sampling_logp_difference/mean": partial_mean(gap.abs(), mask, num_items_in_batch)}
    found["sampling_logp_difference/max"] = _extremes(gap.abs(), mask, 0.0)[1]
    weights, total = None, num_items_in_batch
    if mode is not None:
        if mode.startswith("sequence"):
            gap, mask, total = gap.sum(1, keepdim=True), mask.new_ones(len(mask), 1), num_sequences
        ratio = gap.clamp(max=_LOG_RATIO_BOUND).exp()
        outside = (ratio < clip_min) | (ratio > clip_max)
        weights = ratio.clamp(clip_min, clip_max) if mode.endswith("truncate") else ratio.masked_fill(outside, 0.0)
        for name, values in ("importance_sampling_ratio", weights), ("raw_importance_sampling_ratio", ratio):
            found[f"{name}/min"], found[f"{name}/max"] = _extremes(values, mask, 1.0)
            found[f"{name}/mean"] = partial_mean(values, mask, total)
        found["frac_modified_importance_sampling_ratio"] = partial_mean(outside, mask, total)
    return weights, {f"sampling/{name}": value for name, value in found.items()}


def _extremes(values: Tensor, counted: Tensor, of_nothing: float) -> tuple[Tensor, Tensor]:
    if not values.numel():
        return (values.new_full((), of_nothing),) * 2
    least, most = values.masked_fill(~counted, torch.inf).min(), values.masked_fill(~counted, -torch.inf).max()
    return torch.where(counted.any(), least, of_nothing), torch.where(counted.any(), most, of_nothing)
