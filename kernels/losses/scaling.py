"""Scaling a gradient that forward has computed, by a factor that lies on the device."""

from __future__ import annotations

import torch
from torch import Tensor

from liger_models.kernels.runtime import cdiv, launch, next_power_of_2, operator, tiles, use_triton
from liger_models.kernels.runtime.language import kernel, load, store, tl


@kernel
def _scale(
    x_ptr: tl.tensor,
    factor_ptr: tl.tensor,
    out_ptr: tl.tensor,
    index_ptr: tl.tensor,
    n_rows: int,
    BY_ROW: tl.constexpr,
    IN_PLACE: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    places = (rows if index_ptr is None else tl.load(index_ptr + rows, rows < n_rows, 0))[:, None]
    factor = load(factor_ptr + rows, rows < n_rows)[:, None] if BY_ROW else tl.load(factor_ptr).to(tl.float32)
    rows = rows[:, None]
    end = WIDTH
    if IN_PLACE and not BY_ROW:
        end = tl.where(factor == 1, 0, WIDTH)
    for start in range(0, end, BLOCK):
        columns = start + tl.arange(0, BLOCK)[None, :]
        mask = (rows < n_rows) & (columns < WIDTH)
        store(out_ptr + places * WIDTH + columns, load(x_ptr + rows * WIDTH + columns, mask) * factor, mask)


def scale_into(out: Tensor, x: Tensor, factor: Tensor, index: Tensor | None = None) -> Tensor:
    """`out[index] = x * factor`, rounded once. `factor` is 0-dim or has an entry for each row.

    Both are contiguous, and `out` may be `x`.
    """
    if not use_triton(x):
        out[slice(None) if index is None else index] = (x * factor.view(-1, *[1] * (x.ndim - 1))).to(out.dtype)
        return out
    width, elements = x.shape[1:].numel(), tiles.ROW_TILES["activation"].elements
    block = min(next_power_of_2(width), 512)
    constants = bool(factor.ndim), out is x, width, elements // block, block
    warps = tiles.warps("activation", elements, x.device)
    launch(_scale, (cdiv(len(x), elements // block),), x, x, factor, out, index, len(x), *constants, num_warps=warps)
    return out


@operator
def scaled(x: Tensor, factor: Tensor, dtype: torch.dtype) -> Tensor:
    return scale_into(x.new_empty(x.shape, dtype=dtype), x.contiguous(), factor.contiguous())


def owns_saved() -> bool:
    """Whether this backward pass may overwrite what forward made for it alone."""
    return not (torch.compiler.is_compiling() or torch._C._autograd._get_current_graph_task_keep_graph())


def scaled_saved(grad: Tensor, factor: Tensor, dtype: torch.dtype) -> Tensor:
    """`scaled` in backward, of a saved tensor that nothing else holds. Unless the graph is retained, that is in place.

    A loss's own gradient is usually 1, and then nothing is read or written.
    """
    if owns_saved() and grad.dtype == dtype and grad.is_contiguous():
        return scale_into(grad, grad, factor)
    return scaled(grad, factor, dtype)
