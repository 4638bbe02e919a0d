"""One AdamW step on one tensor, in one pass. Bfloat16 values are rounded at random, so small updates survive."""

from __future__ import annotations

import math
import zlib

import torch
from torch import Tensor

from liger_models.kernels import tiles
from liger_models.kernels.language import jit, kernel, load, store, tl
from liger_models.kernels.noise import scramble, scramble_reference
from liger_models.kernels.runtime import cdiv, launch, upcast, use_triton


def write_reference(tensor: Tensor, value: Tensor, noise: Tensor | int) -> None:
    if tensor.dtype == torch.bfloat16:  # random low bits carry into the kept ones as often as the remainder says
        value = ((value.view(torch.int32) + (noise & 0xFFFF)) & -0x10000).to(torch.int32).view(torch.float32)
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


@kernel
def _adamw(
    param_ptr: tl.tensor, grad_ptr: tl.tensor, mean_ptr: tl.tensor, square_ptr: tl.tensor, master_ptr: tl.tensor,
    scale_ptr: tl.tensor, n_offset: tl.tensor, n_seed: tl.tensor, decay: tl.tensor, rate: tl.tensor,
    share1: tl.tensor, share2: tl.tensor, unbias: tl.tensor, eps: tl.tensor, size: tl.tensor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    mask, scale = at < size, 1.0
    if scale_ptr is not None:
        scale = tl.load(scale_ptr)
        if scale - scale != 0:  # not finite
            return
    g, m, v = load(grad_ptr + at, mask) * scale, load(mean_ptr + at, mask), load(square_ptr + at, mask)
    p = load((param_ptr if master_ptr is None else master_ptr) + at, mask)
    m += (g - m) * share1
    v += (g * g - v) * share2
    p = p * decay - rate * m / (tl.sqrt(v) * unbias + eps)

    noise = scramble((at + n_offset) ^ n_seed)
    write(mean_ptr + at, m, noise >> 16, mask)
    write(square_ptr + at, v, scramble(noise), mask)
    if master_ptr is None:
        write(param_ptr + at, p, noise, mask)
    else:
        tl.store(master_ptr + at, p, mask=mask)
        store(param_ptr + at, p, mask)


def step_constants(
    key: int, step: int, lr: float, betas: tuple[float, float], eps: float, weight_decay: float
) -> tuple[int, float, float, float, float, float, float]:
    """The kernels' arguments from the seed to `eps`."""
    seed = zlib.crc32(f"{key} {step}".encode()) >> 1
    rate, unbias = lr / (1 - betas[0] ** step), 1 / math.sqrt(1 - betas[1] ** step)
    return seed, 1.0 - lr * weight_decay, rate, 1.0 - betas[0], 1.0 - betas[1], unbias, float(eps)


@torch.no_grad()
def adamw_update(
    param: Tensor, grad: Tensor, exp_avg: Tensor, exp_avg_sq: Tensor, *, step: int, lr: float,
    betas: tuple[float, float], eps: float, weight_decay: float, grad_scale: Tensor | None = None,
    key: int = 0, offset: int = 0, master: Tensor | None = None,
) -> None:  # fmt: skip
    """Updates `param`, its moments and its float32 `master` copy in place. `step` counts from 1.

    The rounding of element i depends only on `key`, `step` and `offset + i`, so a shard that passes its offset gets
    what the whole tensor would. `grad_scale` (0-dim) multiplies the gradient; if it is not finite, nothing changes.
    """
    state = (param, exp_avg, exp_avg_sq) if master is None else (param, exp_avg, exp_avg_sq, master)
    if not all(x.is_contiguous() and x.shape == grad.shape for x in state):
        raise ValueError("AdamW needs a contiguous parameter and state, all of the gradient's shape")
    constants = step_constants(key, step, lr, betas, eps, weight_decay)
    arguments = param, grad.contiguous(), exp_avg, exp_avg_sq, master, grad_scale, offset, *constants
    if not use_triton(param):
        _adamw_reference(*arguments)
        return
    size, block = param.numel(), tiles.ROW_TILES["adamw"].elements
    warps = tiles.warps("adamw", block, param.device)
    launch(_adamw, (cdiv(size, block),), param, *arguments, size, block, num_warps=warps)
    torch.autograd.graph.increment_version(param)
