"""RMSNorm, alone or after a residual add. LayerNorm is the same pass with the mean taken out."""

from __future__ import annotations

from typing import Any, Literal

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from liger_models.kernels.layers.column_sums import column_sums
from liger_models.kernels.runtime import cdiv, labels, launch, operator, overlapping, tiles, upcast, use_triton
from liger_models.kernels.runtime.language import kernel, load, rounded, store, tl, wait_for_inputs

Casting = Literal["llama", "gemma", "none"]
Options = tuple[float, float, str, bool]  # eps, offset, casting and center


def rms_norm_reference(
    x: Tensor, weight: Tensor, eps: float = 1e-6, *, offset: float = 0.0, casting: Casting = "llama"
) -> Tensor:
    wide = x if casting == "none" else upcast(x)
    normed = wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + eps)
    if casting == "gemma":
        return (normed * (upcast(weight) + offset)).to(x.dtype)
    return (normed.to(x.dtype) * (weight + offset)).to(x.dtype)


@kernel
def _forward(
    x_ptr: tl.tensor,
    residual_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    y_ptr: tl.tensor,
    sum_ptr: tl.tensor,
    rstd_ptr: tl.tensor,
    n_rows: tl.tensor,
    eps: tl.tensor,
    OFFSET: tl.constexpr,
    CASTING: tl.constexpr,
    CENTER: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    dtype: tl.constexpr = y_ptr.dtype.element_ty
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.arange(0, BLOCK)[None, :]
    at, mask = rows * WIDTH + columns, (rows < n_rows) & (columns < WIDTH)

    wait_for_inputs(OVERLAP)
    x = load(x_ptr + at, mask)
    if residual_ptr is not None:
        x = rounded(x + load(residual_ptr + at, mask), dtype)  # the norm sees the sum as it is stored
        store(sum_ptr + at, x, mask)
    if CENTER:
        x = tl.where(mask, x - tl.sum(x, 1, keep_dims=True) / WIDTH, 0.0)
    if CASTING == "none":
        mean_square = rounded(tl.sum(rounded(x * x, dtype), 1, keep_dims=True) / WIDTH, dtype)
        rstd = rounded(tl.rsqrt(rounded(mean_square + eps, dtype)), dtype)
    else:
        rstd = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / WIDTH + eps)
    tl.store(rstd_ptr + rows, rstd, mask=rows < n_rows)

    normed, gain = x * rstd, load(weight_ptr + columns, columns < WIDTH) + OFFSET
    if CASTING != "gemma":
        normed, gain = rounded(normed, dtype), rounded(gain, weight_ptr.dtype.element_ty)
    y = normed * gain
    if bias_ptr is not None:
        y += load(bias_ptr + columns, columns < WIDTH)
    store(y_ptr + at, y, mask)


@kernel
def _backward(
    dy_ptr: tl.tensor,
    dsum_ptr: tl.tensor,
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    rstd_ptr: tl.tensor,
    dx_ptr: tl.tensor,
    partial_ptr: tl.tensor,
    n_rows: tl.tensor,
    OFFSET: tl.constexpr,
    CENTER: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    STAGES: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Each program loops over tiles, and writes a partial sum of the weight's (and bias's) gradient to `partial`."""
    wait_for_inputs(OVERLAP)
    program = tl.program_id(0)
    columns = tl.arange(0, BLOCK)[None, :]
    gain = load(weight_ptr + columns, columns < WIDTH) + OFFSET
    dweight, dbias = tl.zeros((ROWS, BLOCK), tl.float32), tl.zeros((ROWS, BLOCK), tl.float32)

    for first in tl.range(program * ROWS, n_rows, tl.num_programs(0) * ROWS, num_stages=STAGES):
        rows = first + tl.arange(0, ROWS)[:, None].to(tl.int64)
        at, mask = rows * WIDTH + columns, (rows < n_rows) & (columns < WIDTH)
        x, dy, rstd = load(x_ptr + at, mask), load(dy_ptr + at, mask), load(rstd_ptr + rows, rows < n_rows)
        dnormed = dy * gain
        if CENTER:
            x -= tl.sum(x, 1, keep_dims=True) / WIDTH
        normed = x * rstd
        dx = dnormed - normed * (tl.sum(dnormed * normed, 1, keep_dims=True) / WIDTH)
        if CENTER:
            dx -= tl.sum(dnormed, 1, keep_dims=True) / WIDTH
        dx *= rstd
        if dsum_ptr is not None:
            dx += load(dsum_ptr + at, mask)
        store(dx_ptr + at, dx, mask)
        dweight += dy * normed
        dbias += dy

    if partial_ptr is not None:
        partial_ptr += program * (1 + CENTER) * WIDTH + columns
        tl.store(partial_ptr, tl.sum(dweight, 0, keep_dims=True), mask=columns < WIDTH)
        if CENTER:
            tl.store(partial_ptr + WIDTH, tl.sum(dbias, 0, keep_dims=True), mask=columns < WIDTH)


@operator
def _norm(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    eps: float,
    offset: float,
    casting: str,
    center: bool,
) -> tuple[Tensor, Tensor | None, Tensor]:
    width = x.shape[-1]
    n_rows = x.numel() // width
    y = x.new_empty(x.shape, dtype=x.dtype if residual is None else torch.promote_types(x.dtype, residual.dtype))
    total = None if residual is None else torch.empty_like(y)
    rstd = x.new_empty(n_rows, dtype=torch.float32)
    rows, block, warps = tiles.row_tile("norm", width, x.device)
    launch(
        _forward,
        (cdiv(n_rows, rows),),
        x,
        x,
        residual,
        weight,
        bias,
        y,
        total,
        rstd,
        n_rows,
        eps,
        offset,
        casting,
        center,
        width,
        rows,
        block,
        num_warps=warps,
        **overlapping(x),
    )
    return y, total, rstd


@operator
def _norm_backward(
    dy: Tensor, dsum: Tensor | None, x: Tensor, weight: Tensor, rstd: Tensor, offset: float, center: bool, trained: bool
) -> tuple[Tensor, Tensor | None]:
    width, n_rows = x.shape[-1], rstd.shape[0]
    name = "norm_backward" if width > 256 else "head_norm_backward"
    tile = tiles.ROW_TILES[name]
    rows, block, warps = tiles.row_tile(name, width, x.device)
    platform = tiles.platform(x.device)
    programs, room = platform.processors * tile.waves, 16384 if platform.name == "hopper" else 8192
    stages = tile.stages if rows * block * x.element_size() <= room else 1  # stages are held in shared memory
    dx = torch.empty_like(x)
    partial = rstd.new_empty(programs, 1 + center, width) if trained else None
    launch(
        _backward,
        (programs,),
        x,
        dy.contiguous(),
        None if dsum is None else dsum.contiguous(),
        x,
        weight,
        rstd,
        dx,
        partial,
        n_rows,
        offset,
        center,
        width,
        rows,
        block,
        stages,
        num_warps=warps,
        **overlapping(x),
    )
    return dx, None if partial is None else column_sums(partial, weight.dtype)


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, residual: Tensor | None, weight: Tensor, bias: Tensor | None, options: Options
    ) -> tuple[Tensor, Tensor | None]:
        y, total, rstd = _norm(x, residual, weight, bias, *options)
        if labels.recomputes("norm"):  # here, since `total` is saved when this returns
            if total is not None and labels.is_labelled(x):
                labels.label([y, total], _norm, x, residual, weight, bias, *options)
            else:
                labels.label([y], _norm, x if total is None else total, None, weight, bias, *options)
        ctx.save_for_backward(x if total is None else total, weight, rstd)
        _, ctx.offset, _, ctx.center = options
        return y, total

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor, dsum: Tensor | None) -> tuple[Tensor | None, ...]:
        x, weight, rstd = ctx.saved_tensors
        _, residual_needed, weight_needed, bias_needed = ctx.needs_input_grad[:4]
        dx, sums = _norm_backward(dy, dsum, x, weight, rstd, ctx.offset, ctx.center, weight_needed or bias_needed)
        dweight = sums[0] if sums is not None and weight_needed else None
        dbias = sums[1] if sums is not None and bias_needed else None
        return dx, dx if residual_needed else None, dweight, dbias, None


def check_shapes(x: Tensor, residual: Tensor | None, weight: Tensor, bias: Tensor | None = None) -> None:
    for name, vector in (("weight", weight), ("bias", bias)):
        if vector is not None and vector.shape != x.shape[-1:]:
            raise ValueError(f"{name} has shape {tuple(vector.shape)}, but x has shape {tuple(x.shape)}")
    if residual is not None and residual.shape != x.shape:
        raise ValueError(f"residual has shape {tuple(residual.shape)}, but x has shape {tuple(x.shape)}")


def fused_norm(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    eps: float,
    offset: float = 0.0,
    casting: str = "gemma",
    center: bool = False,
) -> tuple[Tensor, Tensor]:
    """The Triton path of every norm: the result, and what was normalised."""
    tensors = [None if tensor is None else tensor.contiguous() for tensor in (x, residual, weight, bias)]
    options = float(eps), float(offset), casting, center
    y, total = _Norm.apply(*tensors, options)
    return y, x if total is None else total


def add_rms_norm(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    eps: float = 1e-6,
    *,
    offset: float = 0.0,
    casting: Casting = "llama",
) -> tuple[Tensor, Tensor]:
    """`rms_norm(x + residual)` and `x + residual`, in one pass. A `residual` of None counts as 0."""
    check_shapes(x, residual, weight)
    if casting not in ("llama", "gemma", "none"):
        raise ValueError(f"casting is {casting!r}; it must be 'llama', 'gemma' or 'none'")
    if use_triton(x):
        return fused_norm(x, residual, weight, None, eps, offset, casting)
    total = x if residual is None else x + residual
    return rms_norm_reference(total, weight, eps, offset=offset, casting=casting), total


def rms_norm(
    x: Tensor, weight: Tensor, eps: float = 1e-6, *, offset: float = 0.0, casting: Casting = "llama"
) -> Tensor:
    """`x / rms(x) * (weight + offset)` over the last axis, in `x`'s dtype.

    `casting` says where 16-bit values are rounded: "llama" before the weight is applied, "gemma" only at the end,
    and "none" after every step, as if nothing were upcast.
    """
    return add_rms_norm(x, None, weight, eps, offset=offset, casting=casting)[0]
