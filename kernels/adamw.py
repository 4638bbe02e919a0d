"""One AdamW step in one pass, and in one launch for all tensors of a size.

Bfloat16 values are rounded at random, so small updates survive.
"""

from __future__ import annotations

import math
import zlib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from liger_models.kernels import tiles
from liger_models.kernels.language import INTERPRETED, jit, kernel, load, store, tl
from liger_models.kernels.noise import scramble, scramble_reference
from liger_models.kernels.runtime import cdiv, launch, upcast, use_triton

ENTRIES = tl.constexpr(8)  # in a row of the kernel's table, which keeps every row aligned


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
    if tensor.dtype == torch.bfloat16:  # random low bits carry into the kept ones as often as the remainder says
        bits = ((value.view(torch.int32) + (noise & 0xFFFF)) & -0x10000).to(torch.int32)
        value = torch.where(value.isnan(), value, bits.view(torch.float32))  # see `write`
    tensor.copy_(value)


def _adamw_reference(
    param: Tensor, grad: Tensor, mean: Tensor, square: Tensor, master: Tensor | None, scale: Tensor | None,
    offset: int, seed: int, decay: float, rate: float, share1: float, share2: float, unbias: float, eps: float,
) -> None:  # fmt: skip
    if scale is not None and not scale.isfinite():
        return
    g = upcast(grad) if scale is None else upcast(grad) * scale
    m, v = torch.lerp(upcast(mean), g, share1), torch.lerp(upcast(square), g * g, share2)
    p = upcast(param if master is None else master) * decay - rate * m / (v.sqrt() * unbias + eps)
    noise: Tensor | int = 0
    more: Tensor | int = 0
    if torch.bfloat16 in (param.dtype, mean.dtype):
        noise = scramble_reference(torch.arange(offset, offset + p.numel(), device=p.device).view(p.shape) ^ seed)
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


@jit
def _address(entry_ptr: tl.tensor, dtype: tl.constexpr, ALIGNMENT: tl.constexpr) -> tl.tensor:
    return tl.multiple_of(tl.load(entry_ptr).to(tl.pointer_type(dtype)), ALIGNMENT)


@kernel
def _adamw(
    table_ptr: tl.tensor, weight_like: tl.tensor, grad_like: tl.tensor, moment_like: tl.tensor, scale_ptr: tl.tensor,
    decay: tl.tensor, rate: tl.tensor, share1: tl.tensor, share2: tl.tensor, unbias: tl.tensor, eps: tl.tensor,
    size: tl.tensor, MASTER: tl.constexpr, ALIGNMENT: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """A row of `table` has a tensor's five addresses, its offset and its seed. The `like` pointers give the dtypes."""
    row_ptr = table_ptr + tl.program_id(1) * ENTRIES
    param_ptr = _address(row_ptr, weight_like.dtype.element_ty, ALIGNMENT)
    grad_ptr = _address(row_ptr + 1, grad_like.dtype.element_ty, ALIGNMENT)
    mean_ptr = _address(row_ptr + 2, moment_like.dtype.element_ty, ALIGNMENT)
    square_ptr = _address(row_ptr + 3, moment_like.dtype.element_ty, ALIGNMENT)
    master_ptr = _address(row_ptr + 4, tl.float32, ALIGNMENT)
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    mask, scale = at < size, 1.0
    if scale_ptr is not None:
        scale = tl.load(scale_ptr)
        if scale - scale != 0:  # not finite
            return
    g, m, v = load(grad_ptr + at, mask) * scale, load(mean_ptr + at, mask), load(square_ptr + at, mask)
    p = load((master_ptr if MASTER else param_ptr) + at, mask)
    m += (g - m) * share1
    v += (g * g - v) * share2
    p = p * decay - rate * m / (tl.sqrt(v) * unbias + eps)

    noise = scramble((at + tl.load(row_ptr + 5)) ^ tl.load(row_ptr + 6))
    write(mean_ptr + at, m, noise >> 16, mask)
    write(square_ptr + at, v, scramble(noise), mask)
    if MASTER:
        tl.store(master_ptr + at, p, mask=mask)
        store(param_ptr + at, p, mask)
    else:
        write(param_ptr + at, p, noise, mask)


def step_seed(key: int, step: int) -> int:
    return zlib.crc32(f"{key} {step}".encode()) >> 1


def step_constants(
    step: int, lr: float, betas: tuple[float, float], eps: float, weight_decay: float
) -> tuple[float, float, float, float, float, float]:
    """The kernels' arguments from `decay` to `eps`."""
    rate, unbias = lr / (1 - betas[0] ** step), 1 / math.sqrt(1 - betas[1] ** step)
    return 1.0 - lr * weight_decay, rate, 1.0 - betas[0], 1.0 - betas[1], unbias, float(eps)


def _launch(updates: Sequence[Update], step: int, scale: Tensor | None, constants: tuple[float, ...]) -> None:
    kinds: dict[tuple[Any, ...], tuple[Update, list[list[int]]]] = {}
    for u in updates:
        addresses = [0 if x is None else x.data_ptr() for x in u[:5]]
        alignment = 1 if math.gcd(*addresses) % 16 else 16
        kind = u.param.numel(), u.master is not None, alignment, u.param.dtype, u.grad.dtype, u.exp_avg.dtype
        kinds.setdefault(kind, (u, []))[1].append([*addresses, u.offset, step_seed(u.key, step), 0])
    device, block = updates[0].param.device, tiles.ROW_TILES["adamw"].elements
    table = torch.from_numpy(np.array([row for _, rows in kinds.values() for row in rows], np.uint64).view(np.int64))
    table = (table if device.type in ("cpu", "meta") else table.pin_memory()).to(device, non_blocking=True)
    for (size, master, alignment, *_), (first, rows) in kinds.items():
        launch(
            _adamw, (cdiv(size, block), len(rows)), table, table, first.param, first.grad, first.exp_avg, scale,
            *constants, size, master, alignment, block, num_warps=tiles.warps("adamw", block, device),
        )  # fmt: skip
        table = table[len(rows) :]
    torch.autograd.graph.increment_version([u.param for u in updates])


@torch.no_grad()
def adamw_update(
    updates: Iterable[Update], *, step: int, lr: float, betas: tuple[float, float], eps: float, weight_decay: float,
    grad_scale: Tensor | None = None,
) -> None:  # fmt: skip
    """Changes each weight, its moments and its master copy in place. `step` counts from 1.

    `grad_scale` (0-dim) multiplies the gradients; if it is not finite, nothing changes.
    """
    constants, by_device = step_constants(step, lr, betas, eps, weight_decay), defaultdict(list)
    for u in updates:
        shape, device = u.param.shape, u.param.device
        if not all(x is None or (x.is_contiguous() and x.shape == shape and x.device == device) for x in u[:5]):
            raise ValueError("AdamW needs a contiguous parameter, gradient and state, of one shape and on one device")
        if u.exp_avg.dtype != u.exp_avg_sq.dtype or (u.master is not None and u.master.dtype != torch.float32):
            raise ValueError("AdamW needs moments of one dtype, and a master copy in float32")
        if use_triton(u.param) and not (INTERPRETED and u.param.is_cuda):  # the interpreter reads only host memory
            by_device[device].append(u)
        else:
            _adamw_reference(*u[:5], grad_scale, u.offset, step_seed(u.key, step), *constants)
    for same_device in by_device.values():
        _launch(same_device, step, grad_scale, constants)
