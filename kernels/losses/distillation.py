"""A student's and a teacher's output projections and the loss between them in one op, a chunk of rows at a time."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from liger_models.kernels.losses.cross_entropy import (
    check_softcap,
    checked_target,
    cross_entropy_reference,
    read_logits,
    soft_cap,
    softcap_backward,
)
from liger_models.kernels.losses.divergence import checked_beta, jsd_reference, jsd_terms
from liger_models.kernels.losses.head import (
    Gradients,
    LabelledRows,
    check_accum_dtype,
    checked_head,
    in_chunks,
    logits_into,
    padded,
)
from liger_models.kernels.losses.logprobs import checked_temperature
from liger_models.kernels.losses.row_scores import groups
from liger_models.kernels.losses.scaling import scaled_saved
from liger_models.kernels.runtime import launch, next_power_of_2, operator, tiles, upcast, use_triton
from liger_models.kernels.runtime.language import LOG2_E, LOWEST, jit, kernel, store, tl

CHUNK_ROWS = 2048


class DistillationOutput(NamedTuple):
    """Only `loss` has a gradient. The two parts are as they were before their weights."""

    loss: Tensor
    soft_loss: Tensor
    hard_loss: Tensor


def distillation_reference(
    logits: Tensor,
    teacher_logits: Tensor,
    target: Tensor,
    cosine: bool,
    beta: float,
    temperature: float = 1.0,
    ignore_index: int = -100,
    softcap: float | None = None,
    teacher_softcap: float | None = None,
) -> tuple[Tensor, Tensor]:
    """Each row's soft and hard loss. The logits are [rows, classes]."""
    ignored = target == ignore_index
    s = soft_cap(upcast(logits).masked_fill(ignored[:, None], 0.0), softcap) / temperature
    t = soft_cap(upcast(teacher_logits.detach()).masked_fill(ignored[:, None], 0.0), teacher_softcap) / temperature
    if cosine:
        squares = s.square().sum(1) * t.square().sum(1)
        soft = beta * (1 - torch.where(squares == 0, 0.0, (s * t).sum(1) / (squares + (squares == 0)).sqrt()))
    else:
        soft = jsd_reference(s.log_softmax(1), t.log_softmax(1), beta).sum(1)
    return soft.masked_fill(ignored, 0.0), cross_entropy_reference(logits, target, ignore_index, softcap)


@jit
def _online_logsumexp(z: tl.tensor, running_max: tl.tensor, total: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """A step of a running log-sum-exp. Each of the `groups` has its own, so that no thread waits for another."""
    peak = tl.maximum(running_max, tl.max(z, 1))
    return peak, total * tl.exp2((running_max - peak) * LOG2_E) + tl.sum(tl.exp2((z - peak[:, None]) * LOG2_E), 1)


@jit
def _read(
    row_ptr: tl.tensor, columns: tl.tensor, SOFTCAP: tl.constexpr, CLASSES: tl.constexpr, STRIDE: tl.constexpr
) -> tl.tensor:
    z = read_logits(row_ptr + columns, columns < STRIDE, SOFTCAP)  # reading the padding too keeps the loads wide
    return z if CLASSES == STRIDE else tl.where(columns < CLASSES, z, float("-inf"))


@jit
def _log_sum_exp(highest: tl.tensor, total: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """In two parts, since rounding their sum would scale every probability by up to a millionth."""
    top = tl.max(highest)
    return top, tl.log(tl.sum(total * tl.exp2((highest - top) * LOG2_E)))


@kernel
def _rows(
    student_ptr: tl.tensor,
    teacher_ptr: tl.tensor,
    target_ptr: tl.tensor,
    soft_ptr: tl.tensor,
    hard_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    soft_weight: float,
    hard_weight: float,
    inv_temperature: float,
    TEMPERED: tl.constexpr,
    COSINE: tl.constexpr,
    BETA: tl.constexpr,
    IGNORE: tl.constexpr,
    SOFTCAP: tl.constexpr,
    TEACHER_CAP: tl.constexpr,
    CLASSES: tl.constexpr,
    STRIDE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One row's losses. With `scale_ptr`, the student's logits then become their gradient."""
    row = tl.program_id(0).to(tl.int64)
    student_ptr += row * STRIDE
    teacher_ptr += row * STRIDE
    target = tl.load(target_ptr + row)
    counted, lanes = target != IGNORE, groups(BLOCK)
    lowest, zeros = tl.full((BLOCK // 8,), LOWEST, tl.float32), tl.zeros((BLOCK // 8,), tl.float32)

    # For the cosine, the student's and the teacher's sums are of squares; otherwise, of exponentials.
    hard_top, hard_sum, s_top, s_sum, t_top, t_sum, products = lowest, zeros, lowest, zeros, lowest, zeros, zeros
    for start in range(0, CLASSES, BLOCK):
        columns = start + lanes
        s = _read(student_ptr, columns, SOFTCAP, CLASSES, STRIDE)
        t = _read(teacher_ptr, columns, TEACHER_CAP, CLASSES, STRIDE)
        hard_top, hard_sum = _online_logsumexp(s, hard_top, hard_sum)
        if COSINE:
            s, t = tl.where(columns < CLASSES, s, 0.0), tl.where(columns < CLASSES, t, 0.0)
            s_sum, t_sum, products = s_sum + tl.sum(s * s, 1), t_sum + tl.sum(t * t, 1), products + tl.sum(s * t, 1)
        elif TEMPERED:
            s_top, s_sum = _online_logsumexp(s * inv_temperature, s_top, s_sum)
            t_top, t_sum = _online_logsumexp(t * inv_temperature, t_top, t_sum)
        else:
            s_top, s_sum = hard_top, hard_sum
            t_top, t_sum = _online_logsumexp(t, t_top, t_sum)
    hard_peak, hard_log = _log_sum_exp(hard_top, hard_sum)
    chosen = read_logits(student_ptr + target, (target >= 0) & (target < CLASSES), SOFTCAP)

    if COSINE:
        s_square, t_square = tl.sum(s_sum), tl.sum(t_sum)
        flat = (s_square == 0) | (t_square == 0)  # a zero vector has no direction
        inverse = tl.where(flat, 0.0, tl.rsqrt(s_square) * tl.rsqrt(t_square))
        similarity = tl.sum(products) * inverse
        soft, projection = BETA * (1 - similarity), tl.where(flat, 0.0, similarity / s_square)
    else:
        s_peak, s_log = _log_sum_exp(s_top, s_sum)
        t_peak, t_log = _log_sum_exp(t_top, t_sum)
        losses, slopes = zeros, zeros
        for start in range(0, CLASSES, BLOCK):
            log_q = _read(student_ptr, start + lanes, SOFTCAP, CLASSES, STRIDE) * inv_temperature - s_peak - s_log
            log_p = _read(teacher_ptr, start + lanes, TEACHER_CAP, CLASSES, STRIDE) * inv_temperature - t_peak - t_log
            terms, dq, _ = jsd_terms(log_q, log_p, BETA)
            losses, slopes = losses + tl.sum(terms, 1), slopes + tl.sum(dq, 1)
        soft, slope = tl.sum(losses), tl.sum(slopes)
    tl.store(soft_ptr + row, tl.where(counted, soft, 0.0))
    tl.store(hard_ptr + row, tl.where(counted, hard_peak - chosen + hard_log, 0.0))

    if scale_ptr is not None:
        scale, label = tl.load(scale_ptr), target.to(tl.int32)
        tl.debug_barrier()  # every thread has read the target's logit before any overwrites it
        for start in range(0, CLASSES, BLOCK):
            columns = start + lanes
            s = _read(student_ptr, columns, SOFTCAP, CLASSES, STRIDE)
            t = _read(teacher_ptr, columns, TEACHER_CAP, CLASSES, STRIDE)
            if COSINE:
                grad = (projection * s - inverse * t) * (BETA * soft_weight)
            else:
                log_q = s * inv_temperature - s_peak - s_log
                dq = jsd_terms(log_q, t * inv_temperature - t_peak - t_log, BETA)[1]
                grad = (dq - tl.exp2(log_q * LOG2_E) * slope) * (inv_temperature * soft_weight)
            grad += (tl.exp2((s - hard_peak - hard_log) * LOG2_E) - (columns == label).to(tl.float32)) * hard_weight
            store(
                student_ptr + columns,
                tl.where(counted, softcap_backward(grad * scale, s, SOFTCAP), 0.0),
                columns < STRIDE,
            )


@operator
def _distill(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    teacher_hidden: Tensor,
    teacher_weight: Tensor,
    teacher_bias: Tensor | None,
    target: Tensor,
    scale: Tensor,
    needed: list[bool],
    soft_weight: float,
    hard_weight: float,
    accum_dtype: torch.dtype | None,
    cosine: bool,
    beta: float,
    temperature: float,
    ignore_index: int,
    softcap: float | None,
    teacher_softcap: float | None,
) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None, Tensor | None]:
    """Each row's soft and hard loss, and the `needed` gradients of their weighted sum times `scale`."""
    rows, classes, stride = hidden.shape[0], weight.shape[0], padded(weight.shape[0])
    soft, hard = (hidden.new_empty(rows, dtype=torch.float32) for _ in range(2))
    grads = Gradients(hidden, weight, needed, CHUNK_ROWS, accum_dtype)
    storage, teacher_storage = (x.new_empty(min(rows, CHUNK_ROWS) * stride) for x in (hidden, teacher_hidden))
    block = min(tiles.ROW_TILES["distillation"].elements, next_power_of_2(stride))
    for start in range(0, max(rows, 1), CHUNK_ROWS):
        chunk = slice(start, start + CHUNK_ROWS)
        student, logits = logits_into(storage, hidden[chunk], weight, bias)
        teacher, _ = logits_into(teacher_storage, teacher_hidden[chunk], teacher_weight, teacher_bias)
        launch(
            _rows,
            (student.shape[0],),
            hidden,
            student,
            teacher,
            target[chunk],
            soft[chunk],
            hard[chunk],
            scale if any(needed) else None,
            soft_weight,
            hard_weight,
            1 / temperature,
            temperature != 1,
            cosine,
            beta,
            ignore_index,
            softcap,
            teacher_softcap,
            classes,
            stride,
            block,
            num_warps=tiles.warps("distillation", block, hidden.device),
        )
        grads.add(chunk, logits)
    return soft, hard, grads.dhidden, grads.dweight, grads.dbias


def _weighted(soft: Tensor, hard: Tensor, scale: Tensor, soft_weight: float, hard_weight: float) -> tuple[Tensor, ...]:
    """The loss and its parts. A part without weight is left out, since it may be infinite."""
    soft, hard = soft.sum() * scale, hard.sum() * scale
    parts = [weight * part for weight, part in ((soft_weight, soft), (hard_weight, hard)) if weight]
    return parts[0] if len(parts) == 1 else parts[0] + parts[1], soft, hard


class _Distill(torch.autograd.Function):
    """With `prepare`, forward computes the gradients too, from each chunk's logits."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        teacher_hidden: Tensor,
        teacher_weight: Tensor,
        teacher_bias: Tensor | None,
        target: Tensor,
        scale: Tensor,
        prepare: bool,
        options: tuple[Any, ...],
    ) -> tuple[Tensor, ...]:
        inputs = hidden, weight, bias, teacher_hidden, teacher_weight, teacher_bias, target, scale
        needed = [prepare and x is not None and x.requires_grad for x in (hidden, weight, bias)]
        soft, hard, *grads = _distill(*inputs, needed, *options)
        ctx.save_for_backward(*(grads if prepare else inputs))
        ctx.prepare, ctx.options, ctx.dtype = prepare, options, hidden.dtype
        return _weighted(soft, hard, scale, *options[:2])

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor, _soft: Any, _hard: Any) -> tuple[Tensor | None, ...]:
        if ctx.prepare:
            grads = [None if x is None else scaled_saved(x, upstream, ctx.dtype) for x in ctx.saved_tensors]
            return *grads, *[None] * 7
        inputs: Any = ctx.saved_tensors
        arguments: Any = (*inputs[:-1], inputs[-1] * upstream, list(ctx.needs_input_grad[:3]), *ctx.options)
        return *_distill(*arguments)[2:], *[None] * 7


def distillation_loss(
    cosine: bool,
    hidden: Tensor,
    weight: Tensor,
    teacher_hidden: Tensor,
    teacher_weight: Tensor,
    target: Tensor | None,
    bias: Tensor | None,
    teacher_bias: Tensor | None,
    *,
    beta: float = 0.5,
    temperature: float = 1.0,
    weight_hard_loss: float = 0.5,
    weight_soft_loss: float = 0.5,
    ignore_index: int = -100,
    softcap: float | None = None,
    teacher_softcap: float | None = None,
    num_items_in_batch: Tensor | int | None = None,
    accum_dtype: torch.dtype | None = None,
    skip_ignored: bool = True,
    return_soft_hard_loss: bool = False,
) -> Any:
    classes, weights = weight.shape[0], (float(weight_soft_loss), float(weight_hard_loss))
    if not (weights[0] >= 0 and weights[1] >= 0 and weights[0] + weights[1] > 0):
        raise ValueError(f"weight_soft_loss and weight_hard_loss are {weights}; neither can be negative, nor both 0")
    if teacher_hidden.shape[:-1] != hidden.shape[:-1]:
        shapes = f"{list(teacher_hidden.shape)}, and the student's {list(hidden.shape)}"
        raise ValueError(f"the teacher's hidden states are {shapes}; only their widths may differ")
    if teacher_weight.shape[0] != classes:
        raise ValueError(
            f"the student has {classes} classes and the teacher {teacher_weight.shape[0]}. If they share a tokenizer "
            "and differ in padding alone, pass the first rows of the longer head"
        )
    if target is None:
        if weights[1] or ignore_index == 0:
            raise ValueError("without a target, pass weight_hard_loss=0 and leave out ignore_index")
        target = hidden.new_zeros(hidden.shape[:-1], dtype=torch.int64)
    check_softcap(teacher_softcap)
    options = cosine, checked_beta(beta), checked_temperature(temperature), ignore_index, softcap, teacher_softcap
    flat = checked_target(target, hidden.shape[:-1], classes, ignore_index, "sum", softcap)
    rows = LabelledRows(flat, ignore_index, skip_ignored)
    student = x, weight, bias = checked_head(rows.select(hidden), weight, bias)
    teacher_bias = None if teacher_bias is None else teacher_bias.detach()
    teacher = checked_head(rows.select(teacher_hidden.detach()), teacher_weight.detach(), teacher_bias, "teacher_")
    count = rows.mask.sum() if num_items_in_batch is None else flat.new_zeros(()) + num_items_in_batch
    scale = 1 / count.clamp(min=1).to(torch.promote_types(x.dtype, torch.float32))
    check_accum_dtype(accum_dtype, weight)

    if use_triton(x) and use_triton(teacher[0]):
        # Float16 gradients underflow unless the caller's loss scale is applied before they are rounded.
        prepare = torch.is_grad_enabled() and x.dtype != torch.float16
        loss, soft, hard = _Distill.apply(
            *student, *teacher, rows.target, scale, prepare, (*weights, accum_dtype, *options)
        )
    else:
        w, b, teacher_w, teacher_b = (None if t is None else upcast(t) for t in (weight, bias, *teacher[1:]))
        assert w is not None and teacher_w is not None

        def reference(x: Tensor, teacher_x: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
            teacher_logits = F.linear(upcast(teacher_x), teacher_w, teacher_b)
            return distillation_reference(F.linear(upcast(x), w, b), teacher_logits, labels, *options)

        soft, hard = in_chunks(reference, x, teacher[0], rows.target)
        loss, soft, hard = _weighted(soft, hard, scale, *weights)
    return DistillationOutput(loss, soft.detach(), hard.detach()) if return_soft_hard_loss else loss


def linear_jsd_loss(
    hidden: Tensor,
    weight: Tensor,
    teacher_hidden: Tensor,
    teacher_weight: Tensor,
    target: Tensor | None,
    bias: Tensor | None = None,
    teacher_bias: Tensor | None = None,
    **options: Any,
) -> Any:
    """`weight_soft_loss * jsd(student, teacher, beta) + weight_hard_loss * cross_entropy(student, target)`.

    Hidden states are [..., width] and heads [classes, width], where the teacher's width is its own. The teacher gets
    no gradient. Both parts are sums over the labels, divided by `num_items_in_batch` or else by their number.
    `temperature` divides both models' logits in the soft part alone, which is not scaled by its square. The weights
    and `beta` are 0.5 unless given. With `return_soft_hard_loss` the result is a `DistillationOutput`. `ignore_index`,
    `softcap`, `teacher_softcap`, `accum_dtype` and `skip_ignored` are as in `linear_cross_entropy`.
    """
    inputs = hidden, weight, teacher_hidden, teacher_weight, target, bias, teacher_bias
    return distillation_loss(False, *inputs, **options)


def linear_cosine_loss(
    hidden: Tensor,
    weight: Tensor,
    teacher_hidden: Tensor,
    teacher_weight: Tensor,
    target: Tensor | None,
    bias: Tensor | None = None,
    teacher_bias: Tensor | None = None,
    **options: Any,
) -> Any:
    """As `linear_jsd_loss`, with `beta * (1 - cosine of the logits)` as the soft part, where a temperature cancels."""
    inputs = hidden, weight, teacher_hidden, teacher_weight, target, bias, teacher_bias
    return distillation_loss(True, *inputs, **options)
