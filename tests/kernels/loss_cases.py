"""Cases for the losses' options, the divergences, the log-probs and distillation."""

from functools import partial

import torch
import torch.nn.functional as F

from liger_models import functional as ops
from liger_models.kernels.losses.cross_entropy import soft_cap
from liger_models.kernels.losses.distillation import distillation_reference
from liger_models.kernels.losses.divergence import divergence_reference
from liger_models.kernels.losses.head import in_chunks
from liger_models.kernels.losses.logprobs import token_logprobs_reference
from tests.kernels.call import Call


def labels(rows, classes):
    return torch.randint(classes, (rows,)).masked_fill(torch.arange(rows) % 4 == 1, -100)


def head(rows, width, classes, bias=False):
    """The inputs of a fused loss; or without a width, logits."""
    if not width:
        return [3 * torch.randn(rows, classes)]
    return [torch.randn(rows, width), torch.randn(classes, width) * width**-0.5] + [torch.randn(classes)] * bias


def exact(x):
    """Rounded to values that every dtype holds."""
    return (256 * x).round().bfloat16() / 256


def logits_of(x, *rest):
    return F.linear(x, *rest) if rest else x


def cross_entropy(rows, width, classes, *, reduction, weighted=False, scaling=False, softcap=None):
    target, weight = labels(rows, classes), 0.5 + torch.rand(classes) if weighted else None
    options = dict(reduction=reduction, label_smoothing=0.1, lse_square_scale=0.01, use_token_scaling=scaling)

    def op(x, w=None, b=None):
        if w is None:
            return ops.cross_entropy(x, target, weight=weight, softcap=softcap, **options)
        return ops.linear_cross_entropy(x, w, target, b, ce_weight=weight, softcap=softcap, **options)

    def reference(*inputs):
        logits, counted = soft_cap(logits_of(*inputs), softcap), target != -100
        weights = weight.double() if weighted else logits.new_ones(classes)
        loss = F.cross_entropy(logits, target, weights, reduction="none", label_smoothing=0.1)
        z_loss = 0.01 * logits.logsumexp(1) ** 2 * counted
        if reduction == "mean":
            loss, z_loss = loss / weights[target[counted]].sum(), z_loss / counted.sum()
        factor = logits.detach().softmax(1).gather(1, target.clamp(min=0)[:, None])[:, 0] if scaling else 1
        return (loss + z_loss) * factor if reduction == "none" else ((loss + z_loss) * factor).sum()

    return Call(op, reference, head(rows, width, classes, bias=True))


def divergence(rows, classes, *, kind, reduction, beta=0.0):
    logs = [(2 * torch.randn(rows, classes)).log_softmax(1) for _ in range(2)]
    shift_labels = None if kind == "kl" else labels(rows, classes)
    counted = torch.ones(rows, 1) if kind == "kl" else (shift_labels != -100)[:, None]

    def reference(x, y):
        terms = divergence_reference(x, y, kind, beta) * counted
        return terms if reduction == "none" else terms.sum() / (1 if reduction == "sum" else counted.sum())

    op = {
        "kl": ops.kl_div,
        "jsd": partial(ops.jsd, shift_labels=shift_labels, beta=beta),
        "tvd": partial(ops.tvd, shift_labels=shift_labels),
    }[kind]
    inputs = [logs[0].exp() if kind == "tvd" else logs[0], logs[1] if kind == "jsd" else logs[1].exp()]
    return Call(partial(op, reduction=reduction), reference, inputs)


def logprobs(rows, width, classes, *, entropy=False, bias=False, **options):
    target = labels(rows, classes)

    def op(x, w=None, b=None):
        if w is None:
            return ops.token_logprobs(x, target, return_entropy=entropy, **options)
        return ops.linear_token_logprobs(x, w, target, b, return_entropy=entropy, **options)

    def reference(x, *rest):
        """In parts, since thousands of rows of float64 logits and their temporaries would fill a GPU."""
        scores = partial(token_logprobs_reference, entropy=entropy, **options)
        return in_chunks(lambda x, y: scores(logits_of(x, *rest), y), x, target)

    return Call(op, reference, head(rows, width, classes, bias))


def frozen_head(rows, width, classes):
    call = logprobs(rows, width, classes, temperature=0.9)
    weight = exact(call.inputs[1])
    return Call(lambda x: call.op(x, weight.to(x.dtype)), lambda x: call.reference(x, weight.double()), call.inputs[:1])


def distillation(rows, width, classes, *, cosine=False, beta=0.5, hard=0.5, bias=False, **options):
    target, teacher = labels(rows, classes), [exact(x) for x in head(rows, width + 8, classes, bias)]
    loss = ops.linear_cosine_loss if cosine else ops.linear_jsd_loss

    def op(x, w, b=None):
        tx, tw, *tb = (t.to(x.dtype) for t in teacher)
        return loss(x, w, tx, tw, target, b, *tb, beta=beta, weight_hard_loss=hard, weight_soft_loss=2.0, **options)

    def reference(*inputs):
        logits = F.linear(*inputs), F.linear(*(t.double() for t in teacher))
        parts = distillation_reference(*logits, target, cosine, beta, **options)
        return (2.0 * parts[0] + hard * parts[1]).sum() / (target != -100).sum()

    return Call(op, reference, head(rows, width, classes, bias))


# name: (builder, small sizes, published sizes, options)
CASES = {
    "cross_entropy-weighted": (cross_entropy, (5, 0, 8201), (515, 0, 128256), dict(reduction="mean", weighted=True)),
    "cross_entropy-token-scaled": (
        cross_entropy,
        (5, 0, 101),
        (515, 0, 50257),
        dict(reduction="none", scaling=True, softcap=5.0),
    ),
    "linear_cross_entropy-weighted": (
        cross_entropy,
        (9, 25, 101),
        (1027, 2048, 120818),
        dict(reduction="mean", weighted=True, softcap=5.0),
    ),
    "kl_div": (divergence, (2, 16500), (515, 128256), dict(kind="kl", reduction="batchmean")),
    "jsd": (divergence, (5, 101), (515, 128256), dict(kind="jsd", reduction="batchmean", beta=0.3)),
    "jsd-reverse-each": (divergence, (5, 101), (515, 50257), dict(kind="jsd", reduction="none", beta=1.0)),
    "tvd": (divergence, (5, 101), (515, 128256), dict(kind="tvd", reduction="sum")),
    "token_logprobs": (logprobs, (3, 0, 8201), (515, 0, 128256), dict(entropy=True, temperature=0.7)),
    "linear_token_logprobs": (logprobs, (5, 24, 101), (1027, 4096, 151936), {}),
    "linear_token_logprobs-every-option": (
        logprobs,
        (9, 25, 101),
        (6007, 512, 120818),
        dict(entropy=True, bias=True, temperature=1.3, softcap=5.0),
    ),
    "linear_token_logprobs-frozen-head": (frozen_head, (5, 24, 101), (6007, 512, 128256), {}),
    "linear_jsd_loss": (distillation, (3, 24, 4201), (515, 2048, 128256), {}),
    "linear_jsd_loss-soft-forward": (
        distillation,
        (5, 25, 101),
        (6007, 512, 32003),
        dict(beta=0.0, hard=0.0, bias=True, temperature=2.0, softcap=5.0, teacher_softcap=3.0),
    ),
    "linear_cosine_loss": (distillation, (5, 25, 101), (515, 2048, 151936), dict(cosine=True, hard=0.1, bias=True)),
}
