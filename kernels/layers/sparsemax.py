"""Sparsemax: the nearest point of the probability simplex, `max(x - threshold, 0)`. The kernel needs no sort."""

from __future__ import annotations

import torch
from torch import Tensor

from liger_models.kernels.layers.softmax import along_axis, launch_over_rows, load_scores, sub_max
from liger_models.kernels.runtime import operator, upcast, use_triton
from liger_models.kernels.runtime.language import jit, kernel, store, tl


def sparsemax_reference(x: Tensor) -> Tensor:
    """Over the last axis. The threshold is the largest (sum of the top k - 1) / k."""
    if x.shape[-1] == 0:
        return x.clone()
    z = upcast(x) - x.detach().amax(-1, keepdim=True).nan_to_num(posinf=torch.inf, neginf=0.0)
    counts = torch.arange(1, x.shape[-1] + 1, device=x.device)
    threshold = ((z.sort(descending=True).values.cumsum(-1) - 1) / counts).max(-1, keepdim=True).values
    return (z - threshold.nan_to_num(nan=torch.nan, neginf=0.0)).relu().to(x.dtype)


@jit
def _above(z: tl.tensor, threshold: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    kept = z > threshold
    return tl.sum(tl.where(kept, z, 0.0), 1, keep_dims=True), tl.sum(tl.where(kept, 1.0, 0.0), 1, keep_dims=True)


@jit
def _excess(z: tl.tensor, threshold: tl.tensor) -> tl.tensor:
    return tl.where(z <= threshold, 0.0, z - threshold)  # a maximum would hide NaN


@kernel
def _forward(
    x_ptr: tl.tensor,
    y_ptr: tl.tensor,
    n_rows: tl.tensor,
    n_vectors: tl.tensor,
    VECTOR: tl.constexpr,
    LONG: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Newton's method on Σ max(z - threshold, 0) = 1, from 1 below the peak.

    The sum is convex and piecewise linear, so each step drops entries, and the first that drops none is exact.
    """
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns, width = tl.arange(0, BLOCK)[None, :], n_vectors * VECTOR
    at, mask = rows * width + columns, (rows < n_rows) & (columns < width)

    x = load_scores(x_ptr + at, mask)
    peak = tl.max(x, 1, keep_dims=True)
    if LONG:
        for start in range(BLOCK, width, BLOCK):
            more = load_scores(x_ptr + at + start, start + columns < width)
            peak = tl.maximum(peak, tl.max(more, 1, keep_dims=True))

    z, threshold, increase = sub_max(x, peak), tl.full((ROWS, 1), -1.0, tl.float32), tl.full((), 1.0, tl.float32)
    while increase > 0:
        total, count = _above(z, threshold)
        if LONG:
            for start in range(BLOCK, width, BLOCK):
                a, b = _above(sub_max(load_scores(x_ptr + at + start, start + columns < width), peak), threshold)
                total, count = total + a, count + b
        # 16-bit scores often lie exactly on the threshold. The fast division could let them in, with a gradient.
        raised = tl.maximum(threshold, tl.div_rn(total - 1, tl.maximum(count, 1.0)))
        threshold, increase = raised, tl.max(raised - threshold)

    store(y_ptr + at, _excess(z, threshold), mask)
    if LONG:
        for start in range(BLOCK, width, BLOCK):
            inside = start + columns < width
            store(
                y_ptr + at + start, _excess(sub_max(load_scores(x_ptr + at + start, inside), peak), threshold), inside
            )


@operator
def _sparsemax(x: Tensor) -> Tensor:
    y = torch.empty_like(x)
    launch_over_rows(_forward, "sparsemax", x, y)
    return y


def sparsemax(x: Tensor, dim: int = -1) -> Tensor:
    """Like softmax, but entries far enough below the largest get exactly 0. A row of nothing but -inf gives zeros."""
    if not x.is_floating_point():
        raise TypeError(f"x must be floating point, not {x.dtype}")
    if use_triton(x):
        return along_axis(_sparsemax, x, dim, sparse=True)
    return sparsemax_reference(torch.atleast_1d(x).transpose(dim, -1)).transpose(dim, -1).contiguous().view(x.shape)
