"""The post-training losses from hidden states [sequences, tokens, width] and a head, without holding the logits.

`target` [sequences, tokens] is the token that each position predicts, or `ignore_index`. Each loss also takes
`ignore_index`, `temperature`, `softcap` and `skip_ignored`, which are `linear_token_logprobs`'s, and the keywords of
its namesake in `preference` or `grpo`. With `return_metrics` the result is a `LossAndMetrics`.

A reference is either ready `ref_logprobs` [sequences, tokens], or `ref_hidden` and `ref_weight`. It gets no gradient.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from liger_models.kernels.losses.grouped import grouped_logprobs
from liger_models.kernels.losses.logprobs import linear_token_logprobs, token_logprobs
from liger_models.kernels.runtime import require
from liger_models.losses.grpo import grpo, tokens_of_all_ranks
from liger_models.losses.preference import check_pairs, cpo, dpo, kto, orpo, simpo
from liger_models.losses.reductions import LossAndMetrics

HEAD_OPTIONS = ("ignore_index", "temperature", "softcap", "skip_ignored")


class _Labels:
    """The tokens to score. It pops the HEAD_OPTIONS from `options`."""

    def __init__(self, target: Tensor, options: dict[str, Any], mask: Tensor | None = None) -> None:
        if target.ndim != 2:
            raise ValueError(f"target must be [sequences, tokens], not {list(target.shape)}")
        self.options = {name: options.pop(name) for name in HEAD_OPTIONS if name in options}
        self.ignore_index = self.options.get("ignore_index", -100)
        if mask is not None:
            if mask.shape != target.shape:
                raise ValueError(f"mask must have the target's shape {list(target.shape)}, not {list(mask.shape)}")
            target = torch.where(mask.bool(), target.long(), self.ignore_index)
        self.target, self.mask = target, target != self.ignore_index

    def loss(
        self,
        function: Callable[[Tensor], LossAndMetrics],
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        group: int,
    ) -> LossAndMetrics:
        """`function` of the log-probs. Its terms each depend on one `group` of sequences: a pair, or just one."""
        if group == 2:
            check_pairs(len(self.target))
        head = hidden, weight, self.target, bias
        logprobs, carrier = grouped_logprobs(lambda values: function(values).loss, group, *head, **self.options)
        loss, metrics = function(logprobs)
        return LossAndMetrics(loss if carrier is None else loss + carrier, metrics)

    def reference(
        self,
        logprobs: Tensor | None,
        hidden: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
        wanted: bool | None = None,
    ) -> Tensor | None:
        """The reference's log-probs. One must be given if it is `wanted`, and none if that is False."""
        if hidden is not None and weight is not None and logprobs is None:
            with torch.no_grad():
                logprobs = linear_token_logprobs(hidden, weight, self.target, bias, **self.options)
        elif hidden is not None or weight is not None or bias is not None:
            raise ValueError("a reference is either ref_logprobs, or both ref_hidden and ref_weight")
        if wanted is not None and wanted == (logprobs is None):
            raise ValueError("pass either a reference (ref_logprobs, or ref_hidden and ref_weight) or reference_free")
        return logprobs


def _returned(result: LossAndMetrics, return_metrics: bool) -> Any:
    return result if return_metrics else result.loss


def linear_dpo_loss(
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    *,
    ref_logprobs: Tensor | None = None,
    ref_hidden: Tensor | None = None,
    ref_weight: Tensor | None = None,
    ref_bias: Tensor | None = None,
    reference_free: bool = False,
    return_metrics: bool = False,
    **options: Any,
) -> Any:
    """Direct preference optimisation. The sequences are all the chosen answers, then the rejected ones."""
    labels = _Labels(target, options)
    reference = labels.reference(ref_logprobs, ref_hidden, ref_weight, ref_bias, not reference_free)
    function = partial(dpo, mask=labels.mask, ref_logprobs=reference, **options)
    return _returned(labels.loss(function, hidden, weight, bias, 2), return_metrics)


def linear_cpo_loss(
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    *,
    return_metrics: bool = False,
    **options: Any,
) -> Any:
    """Contrastive preference optimisation. The sequences are all the chosen answers, then the rejected ones."""
    labels = _Labels(target, options)
    return _returned(labels.loss(partial(cpo, mask=labels.mask, **options), hidden, weight, bias, 2), return_metrics)


def linear_simpo_loss(
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    *,
    return_metrics: bool = False,
    **options: Any,
) -> Any:
    """Simple preference optimisation. The sequences are all the chosen answers, then the rejected ones."""
    labels = _Labels(target, options)
    return _returned(labels.loss(partial(simpo, mask=labels.mask, **options), hidden, weight, bias, 2), return_metrics)


def linear_orpo_loss(
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    *,
    nll_target: Tensor | None = None,
    return_metrics: bool = False,
    **options: Any,
) -> Any:
    """Odds ratio preference optimisation. The sequences are all the chosen answers, then the rejected ones.

    `nll_target`, shaped like `target`, gives the likelihood term other tokens, such as the prompt's too.
    """
    labels = _Labels(target, options)
    if nll_target is not None:
        if nll_target.shape != target.shape:
            raise ValueError(f"nll_target must have shape {list(target.shape)}, not {list(nll_target.shape)}")
        chosen = torch.arange(len(target), device=target.device)[:, None] < len(target) // 2
        options["nll_mask"] = used = chosen & (nll_target != labels.ignore_index)
        require(~(used & labels.mask & (nll_target != target)).any(), "nll_target and target name different tokens")
        labels.target = torch.where(used, nll_target, target)
    return _returned(labels.loss(partial(orpo, mask=labels.mask, **options), hidden, weight, bias, 2), return_metrics)


def linear_kto_loss(
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    desirable: Tensor,
    bias: Tensor | None = None,
    *,
    ref_logprobs: Tensor | None = None,
    ref_hidden: Tensor | None = None,
    ref_weight: Tensor | None = None,
    ref_bias: Tensor | None = None,
    reference_free: bool = False,
    return_metrics: bool = False,
    **options: Any,
) -> Any:
    """Kahneman-Tversky optimisation, over unpaired answers that are `desirable` [sequences] or not."""
    labels = _Labels(target, options)
    reference = labels.reference(ref_logprobs, ref_hidden, ref_weight, ref_bias, not reference_free)
    function = partial(kto, mask=labels.mask, desirable=desirable, ref_logprobs=reference, **options)
    return _returned(labels.loss(function, hidden, weight, bias, 1), return_metrics)


def linear_grpo_loss(
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    advantages: Tensor,
    bias: Tensor | None = None,
    *,
    mask: Tensor | None = None,
    old_logprobs: Tensor | None = None,
    ref_logprobs: Tensor | None = None,
    ref_hidden: Tensor | None = None,
    ref_weight: Tensor | None = None,
    ref_bias: Tensor | None = None,
    return_metrics: bool = False,
    **options: Any,
) -> Any:
    """Group relative policy optimisation, with `advantages` [sequences]. Tokens outside `mask` are ignored too."""
    labels = _Labels(target, options, mask)
    reference = labels.reference(ref_logprobs, ref_hidden, ref_weight, ref_bias)
    # Ranks differ in how often they evaluate the loss, so they must not communicate in it.
    inputs = labels.mask, advantages, old_logprobs, reference, tokens_of_all_ranks(labels.mask, **options)
    return _returned(labels.loss(lambda x: grpo(x, *inputs, **options), hidden, weight, bias, 1), return_metrics)


def grpo_loss(
    logits: Tensor,
    target: Tensor,
    advantages: Tensor,
    *,
    mask: Tensor | None = None,
    old_logprobs: Tensor | None = None,
    ref_logprobs: Tensor | None = None,
    in_place: bool = False,
    return_metrics: bool = False,
    **options: Any,
) -> Any:
    """`linear_grpo_loss` from ready logits [sequences, tokens, classes], which `in_place` lets backward overwrite.

    The logits may have one more position at the end, as a model returns them. It is skipped without a copy.
    """
    labels = _Labels(target, options, mask)
    tokens, scored = target.shape[1], labels.target
    if logits.ndim == 3 and logits.shape[1] == tokens + 1:
        scored = F.pad(scored, (0, 1), value=labels.ignore_index)
    logprobs = token_logprobs(logits, scored, in_place=in_place, **labels.options)[:, :tokens]
    return _returned(grpo(logprobs, labels.mask, advantages, old_logprobs, ref_logprobs, **options), return_metrics)
