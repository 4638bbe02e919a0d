"""One AdamW step in one pass, and in one launch for all tensors of a size.

Bfloat16 values are rounded stochastically, so small updates survive.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from liger_models.kernels.optim.update_table import (
    ENTRIES,
    OFFSET,
    SCALE_INDEX,
    SEED,
    DeviceTable,
    StepOptions,
    UpdateTable,
    address,
    constants,
)
from liger_models.kernels.runtime import cdiv, launch, tiles, upcast
from liger_models.kernels.runtime.language import jit, kernel, load, store, tl
from liger_models.kernels.runtime.noise import scramble, scramble_reference


class Update(NamedTuple):
    """The rounding of element i depends only on `key`, the step and `offset + i`.

    So a shard that passes its offset gets what the whole tensor would.
    """

    param: Tensor
    grad: Tensor
    exp_avg: Tensor
    exp_avg_sq: Tensor
    master: Tensor | None = None
    key: int = 0
    offset: int = 0


def write_reference(tensor: Tensor, value: Tensor, noise: Tensor | int) -> None:
    if tensor.dtype == torch.bfloat16:  # stochastic rounding: add random low bits, then truncate
        bits = ((value.view(torch.int32) + (noise & 0xFFFF)) & -0x10000).to(torch.int32)
        value = torch.where(value.isnan(), value, bits.view(torch.float32))  # see `write`
    tensor.copy_(value)


def _adamw_reference(update: Update, scale: Tensor | None, step: StepOptions) -> None:
    param, grad, mean, square, master, key, offset = update
    decay, rate, lerp1, lerp2, correction, eps = step.constants()
    if scale is not None and not scale.isfinite():
        return
    g = upcast(grad) if scale is None else upcast(grad) * scale
    m, v = torch.lerp(upcast(mean), g, lerp1), torch.lerp(upcast(square), g * g, lerp2)
    p = upcast(param if master is None else master) * decay - rate * m / (v.sqrt() * correction + eps)
    noise: Tensor | int = 0
    more: Tensor | int = 0
    if torch.bfloat16 in (param.dtype, mean.dtype):
        noise = scramble_reference(
            torch.arange(offset, offset + p.numel(), device=p.device).view(p.shape) ^ step.seed(key)
        )
        more = scramble_reference(noise)
    write_reference(mean, m, noise >> 16)
    write_reference(square, v, more)
    if master is None:
        write_reference(param, p, noise)
    else:
        master.copy_(p)
        param.copy_(p)


@jit
def write(pointers: tl.tensor, value: tl.tensor, noise: tl.tensor, mask: tl.tensor) -> None:
    if pointers.dtype.element_ty == tl.bfloat16:
        bits = (value.to(tl.uint32, bitcast=True) + (noise & 0xFFFF)) >> 16
        bits = tl.where(value == value, bits, 0x7FC0)  # a GPU's NaN is all ones, and would carry over into -0
        value = bits.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    tl.store(pointers, value, mask=mask)


@kernel
def _adamw(
    table_ptr: tl.tensor,
    weight_like: tl.tensor,
    grad_like: tl.tensor,
    moment_like: tl.tensor,
    scale_ptr: tl.tensor,
    size: tl.tensor,
    MASTER: tl.constexpr,
    ALIGNMENT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """The `like` pointers give the dtypes of the table's addresses."""
    row_ptr = table_ptr + tl.program_id(1) * ENTRIES
    param_ptr = address(row_ptr, 0, weight_like.dtype.element_ty, ALIGNMENT)
    grad_ptr = address(row_ptr, 1, grad_like.dtype.element_ty, ALIGNMENT)
    mean_ptr = address(row_ptr, 2, moment_like.dtype.element_ty, ALIGNMENT)
    square_ptr = address(row_ptr, 3, moment_like.dtype.element_ty, ALIGNMENT)
    master_ptr = address(row_ptr, 4, tl.float32, ALIGNMENT)
    decay, rate, lerp1, lerp2, correction, eps = constants(row_ptr)
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    mask, scale = at < size, 1.0
    if scale_ptr is not None:
        scale = tl.load(scale_ptr + tl.load(row_ptr + SCALE_INDEX))
        if scale - scale != 0:  # not finite
            return
    g, m, v = load(grad_ptr + at, mask) * scale, load(mean_ptr + at, mask), load(square_ptr + at, mask)
    p = load((master_ptr if MASTER else param_ptr) + at, mask)
    m += (g - m) * lerp1
    v += (g * g - v) * lerp2
    p = p * decay - rate * m / (tl.sqrt(v) * correction + eps)

    noise = scramble((at + tl.load(row_ptr + OFFSET)) ^ tl.load(row_ptr + SEED))
    write(mean_ptr + at, m, noise >> 16, mask)
    write(square_ptr + at, v, scramble(noise), mask)
    if MASTER:
        tl.store(master_ptr + at, p, mask=mask)
        store(param_ptr + at, p, mask)
    else:
        write(param_ptr + at, p, noise, mask)


@torch.no_grad()
def adamw_update(
    updates: Sequence[Update],
    *,
    step: int,
    lr: float,
    betas: tuple[float, float],
    eps: float,
    weight_decay: float,
    grad_scale: Tensor | None = None,
    recorded: DeviceTable | None = None,
) -> None:
    """Changes each weight, its moments and its master copy in place. `step` counts from 1.

    `grad_scale`, one value or one for each update, multiplies the gradients. Where it is not finite, nothing changes.
    While a CUDA graph is `recorded`, the launches take those rows, and get the step's values when they are uploaded.
    """
    table = UpdateTable(StepOptions(step, lr, betas, eps, weight_decay), len(updates), grad_scale)
    for index, u in enumerate(updates):
        shape, device = u.param.shape, u.param.device
        if not all(x is None or (x.is_contiguous() and x.shape == shape and x.device == device) for x in u[:5]):
            raise ValueError("AdamW needs a contiguous parameter, gradient and state, of one shape and on one device")
        if u.exp_avg.dtype != u.exp_avg_sq.dtype or (u.master is not None and u.master.dtype != torch.float32):
            raise ValueError("AdamW needs moments of one dtype, and a master copy in float32")
        if not table.add(u, index, (shape.numel(), u.master is None, u.grad.dtype, u.exp_avg.dtype)):
            _adamw_reference(u, table.scale_of(index), table.step)
    block = tiles.ROW_TILES["adamw"].elements
    for u, rows, alignment in table.launches(recorded):
        size = u.param.numel()
        launch(
            _adamw,
            (cdiv(size, block), len(rows)),
            rows,
            rows,
            u.param,
            u.grad,
            u.exp_avg,
            grad_scale,
            size,
            u.master is not None,
            alignment,
            block,
            num_warps=tiles.warps("adamw", block, rows.device),
        )
