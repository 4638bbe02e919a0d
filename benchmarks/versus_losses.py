"""The losses' rows of the table beside Liger-Kernel. No label is ignored, so skipping rows gains us nothing."""

import importlib
from collections.abc import Callable
from functools import cache, partial
from importlib.util import find_spec
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.contest import Contest, Row, leaf, on_hopper
from liger_models import functional as ops
from liger_models.kernels.losses.distillation import distillation_reference
from liger_models.kernels.losses.divergence import divergence_reference
from liger_models.losses import preference
from liger_models.losses.grpo import grpo


def liger(module: str, name: str, **options: Any) -> Callable[..., Tensor]:
    """The loss alone from one of Liger's modules, which is imported on first use."""

    @cache
    def built() -> Any:
        return getattr(importlib.import_module(f"liger_kernel.{module}"), name)(**options)

    def call(*inputs: Any, **keywords: Any) -> Tensor:
        result = built()(*inputs, **keywords)
        return result[0] if isinstance(result, tuple) else result

    return call


def head(*shape: int, classes: int) -> list[Tensor]:
    """Hidden states of the `shape`, and a head that gives logits of about unit size."""
    return [leaf(*shape), leaf(classes, shape[-1], scale=shape[-1] ** -0.5)]


def nearby(x: Tensor) -> Tensor:
    """As a reference is to the policy that started from it."""
    return x.detach() + 0.02 * torch.randn_like(x)


def plain_logprobs(logits: Tensor, target: Tensor) -> Tensor:
    return -F.cross_entropy(logits.flatten(0, 1).float(), target.flatten(), reduction="none").view(target.shape)


def cross_entropy(rows: int, classes: int) -> Contest:
    """Liger overwrites the logits, so we do too."""
    return Contest(
        [leaf(rows, classes), torch.randint(classes, (rows,))],
        partial(ops.cross_entropy, in_place=True),
        liger("transformers", "LigerCrossEntropyLoss"),
        lambda logits, target: F.cross_entropy(logits.float(), target),
    )


def linear_cross_entropy(rows: int, width: int, classes: int) -> Contest:
    theirs = liger("transformers", "LigerFusedLinearCrossEntropyLoss")
    return Contest(
        [*head(rows, width, classes=classes), torch.randint(classes, (rows,))],
        ops.linear_cross_entropy,
        lambda x, weight, target: theirs(weight, x, target),
        lambda x, weight, target: F.cross_entropy(F.linear(x, weight).float(), target),
    )


def hopper_cross_entropy(*sizes: int) -> Contest:
    """Liger's CuTe kernels for Hopper, which its `cutedsl` extra installs. They keep all the logits."""

    def theirs(*inputs: Tensor) -> Tensor:
        from liger_kernel.ops.cutedsl.ops.fused_linear_cross_entropy_sm90 import liger_fused_linear_cross_entropy_sm90

        return liger_fused_linear_cross_entropy_sm90(*inputs)

    return linear_cross_entropy(*sizes)._replace(liger=theirs if on_hopper() and find_spec("cutlass") else None)


def divergence(kind: str, rows: int, classes: int) -> Contest:
    x, y = (leaf(rows, classes).detach().log_softmax(1) for _ in range(2))
    inputs = [(x.exp() if kind == "tvd" else x).requires_grad_(), y if kind == "jsd" else y.exp()]
    ours = partial(getattr(ops, "kl_div" if kind == "kl" else kind), reduction="batchmean")
    name = {"kl": "LigerKLDIVLoss", "jsd": "LigerJSD", "tvd": "LigerTVDLoss"}[kind]
    theirs = liger("transformers", name, **({} if kind == "jsd" else dict(reduction="batchmean")))
    return Contest(inputs, ours, theirs, lambda x, y: divergence_reference(x, y, kind, 0.5).sum() / rows)


def answers(sequences: int, tokens: int, width: int, classes: int) -> tuple[list[Tensor], Tensor, Tensor]:
    target = torch.randint(classes, (sequences, tokens))
    return head(sequences, tokens, width, classes=classes), target, torch.ones_like(target, dtype=torch.bool)


def without_reference(name: str, *sizes: int, frozen: bool = False) -> Contest:
    (x, weight), target, mask = answers(*sizes)
    # CPO's rewards are sums over thousands of tokens: at the default beta, its sigmoid would be saturated.
    beta, core = 0.01 if name == "CPO" else 0.1, getattr(preference, name.lower())
    options = dict(compute_nll_loss=False) if name == "SimPO" else {}
    theirs = liger("chunked_loss", f"LigerFusedLinear{name}Loss", beta=beta, **options)
    return Contest(
        [x, weight.requires_grad_(not frozen), target],
        partial(getattr(ops, f"linear_{name.lower()}_loss"), beta=beta),
        lambda x, weight, target: theirs(weight, x, target),
        lambda x, weight, target: core(plain_logprobs(F.linear(x, weight), target), mask, beta=beta).loss,
    )


def dpo(*sizes: int) -> Contest:
    (x, weight), target, mask = answers(*sizes)
    theirs = liger("chunked_loss", "LigerFusedLinearDPOLoss")

    def plain(x: Tensor, weight: Tensor, ref_x: Tensor, ref_weight: Tensor) -> Tensor:
        policy, reference = (plain_logprobs(F.linear(*each), target) for each in ((x, weight), (ref_x, ref_weight)))
        return preference.dpo(policy, mask, reference).loss

    return Contest(
        [x, weight, nearby(x), weight.detach().clone()],
        lambda x, weight, ref_x, ref_w: ops.linear_dpo_loss(x, weight, target, ref_hidden=ref_x, ref_weight=ref_w),
        lambda x, weight, ref_x, ref_w: theirs(weight, x, target, ref_input=ref_x, ref_weight=ref_w),
        plain,
    )


def kto(*sizes: int) -> Contest:
    (x, weight), target, mask = answers(*sizes)
    desirable = torch.arange(len(x)) % 2 == 0
    theirs = liger("chunked_loss", "LigerFusedLinearKTOLoss", use_ref_model=True)

    def plain(x: Tensor, weight: Tensor, ref_x: Tensor, ref_weight: Tensor) -> Tensor:
        policy, reference = (plain_logprobs(F.linear(*each), target) for each in ((x, weight), (ref_x, ref_weight)))
        return preference.kto(policy, mask, desirable, reference).loss

    return Contest(
        [x, weight, nearby(x), weight.detach().clone()],
        lambda x, w, ref_x, ref_w: ops.linear_kto_loss(x, w, target, desirable, ref_hidden=ref_x, ref_weight=ref_w),
        lambda x, w, ref_x, ref_w: theirs(x, w, target, preference_labels=desirable, ref_input=ref_x, ref_weight=ref_w),
        plain,
    )


def rollouts(sequences: int, tokens: int, classes: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Sampled tokens, their mask, advantages, and a reference's log-probs."""
    target = torch.randint(classes, (sequences, tokens))
    reference = torch.full(target.shape, 1 / classes).log() - torch.rand(target.shape)
    return target, torch.ones_like(target), torch.randn(sequences), reference


def linear_grpo(sequences: int, tokens: int, width: int, classes: int) -> Contest:
    target, mask, advantages, reference = rollouts(sequences, tokens, classes)
    theirs = liger("chunked_loss", "LigerFusedLinearGRPOLoss")
    return Contest(
        head(sequences, tokens, width, classes=classes),
        lambda x, weight: ops.linear_grpo_loss(x, weight, target, advantages, mask=mask, ref_logprobs=reference),
        lambda x, weight: theirs(x, weight, target, mask, advantages, ref_per_token_logps=reference),
        lambda x, weight: grpo(plain_logprobs(F.linear(x, weight), target), mask, advantages, None, reference).loss,
    )


def grpo_from_logits(sequences: int, tokens: int, classes: int) -> Contest:
    """The logits have one more position, as a model returns them. Liger overwrites them, so we do too."""
    target, mask, advantages, reference = rollouts(sequences, tokens, classes)

    def theirs(logits: Tensor) -> Tensor:
        from liger_kernel.transformers.grpo_loss import triton_grpo_loss

        options = dict(temperature=1.0, eps_high=0.2, reduce=True)
        return triton_grpo_loss(logits, None, reference, target, advantages, mask, **options)[0]

    def plain(logits: Tensor) -> Tensor:
        return grpo(plain_logprobs(logits, F.pad(target, (0, 1)))[:, :-1], mask, advantages, None, reference).loss

    return Contest(
        [leaf(sequences, tokens + 1, classes)],
        lambda logits: ops.grpo_loss(logits, target, advantages, mask=mask, ref_logprobs=reference, in_place=True),
        theirs,
        plain,
    )


def distillation(cosine: bool, rows: int, width: int, teacher_width: int, classes: int) -> Contest:
    teacher = [x.detach() for x in head(rows, teacher_width, classes=classes)]

    def plain(x: Tensor, weight: Tensor, teacher_x: Tensor, teacher_weight: Tensor, target: Tensor) -> Tensor:
        soft, hard = distillation_reference(
            F.linear(x, weight), F.linear(teacher_x, teacher_weight), target, cosine, 0.5
        )
        return (soft + hard).mean() / 2

    return Contest(
        [*head(rows, width, classes=classes), *teacher, torch.randint(classes, (rows,))],
        ops.linear_cosine_loss if cosine else ops.linear_jsd_loss,
        liger("chunked_loss", "LigerFusedLinearCosineSimilarityLoss" if cosine else "LigerFusedLinearJSDLoss"),
        plain,
    )


CLASSES = 128256
ANSWERS = (8, 2048, 4096, CLASSES), (4, 3, 16, 50)  # sequences, tokens, width and classes
TEACHING = (16384, 4096, 5120, CLASSES), (6, 16, 24, 50)  # tokens, the two widths and classes
DISTRIBUTIONS = (4096, CLASSES), (4, 50)

ROWS: dict[str, Row] = {
    "cross_entropy": Row(cross_entropy, (8192, CLASSES), (4, 50)),
    "linear_cross_entropy": Row(linear_cross_entropy, (8192, 4096, CLASSES), (4, 16, 50)),
    "linear_cross_entropy, Hopper": Row(hopper_cross_entropy, (8192, 4096, CLASSES), (4, 16, 50)),
    "kl_div": Row(partial(divergence, "kl"), *DISTRIBUTIONS),
    "jsd": Row(partial(divergence, "jsd"), *DISTRIBUTIONS),
    "tvd": Row(partial(divergence, "tvd"), *DISTRIBUTIONS),
    "linear_dpo_loss": Row(dpo, *ANSWERS),
    "linear_orpo_loss": Row(partial(without_reference, "ORPO"), *ANSWERS),
    "linear_cpo_loss": Row(partial(without_reference, "CPO"), *ANSWERS),
    "linear_simpo_loss, frozen head": Row(partial(without_reference, "SimPO", frozen=True), *ANSWERS),
    "linear_kto_loss": Row(kto, *ANSWERS),
    "linear_grpo_loss": Row(linear_grpo, *ANSWERS),
    "grpo_loss": Row(grpo_from_logits, (8, 2048, CLASSES), (2, 3, 50)),
    "linear_jsd_loss": Row(partial(distillation, False), *TEACHING),
    "linear_cosine_loss": Row(partial(distillation, True), *TEACHING),
}
