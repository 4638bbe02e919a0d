"""A sum of matrix products in one pass. LoRA's thin product then costs one more step of the large one's loop.

cuBLAS would write the thin product out and read it back. This kernel is as fast as cuBLAS only where its one tile
fills the GPU, and its descriptors cost host time. So it takes only large products, and those in a CUDA graph.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from liger_models.kernels.runtime import cdiv, launch, tiles
from liger_models.kernels.runtime.language import banded_tile, cast, dot, kernel, load, tl

MAX_TERMS = 4
BAND = tl.constexpr(16)
MIN_OCCUPANCY = 0.9
MIN_WORK = 2**38  # multiplications, which keep an H100 busy for longer than the host needs for this launch

Term = tuple[Tensor, Tensor]
_compiled: set[tuple[Any, ...]] = set()


@kernel
def _sum_products(
    out: tl.tensor,
    a0: tl.tensor,
    b0: tl.tensor,
    a1: tl.tensor,
    b1: tl.tensor,
    a2: tl.tensor,
    b2: tl.tensor,
    a3: tl.tensor,
    b3: tl.tensor,
    bias_ptr: tl.tensor,
    n_rows: tl.tensor,
    n_columns: tl.tensor,
    n_end0: tl.tensor,
    n_end1: tl.tensor,
    n_end2: tl.tensor,
    n_end: tl.tensor,
    TRANSPOSED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """The terms' summed axes lie end to end, each padded to whole steps. Descriptors read 0 beyond a tensor."""
    down, across = tl.cdiv(n_rows, ROWS), tl.cdiv(n_columns, COLUMNS)
    tl.assume(n_end > 0)
    for tile in tl.range(tl.program_id(0), down * across, tl.num_programs(0), flatten=True):
        row, column = banded_tile(tile, down, across, BAND)
        row, column = row * ROWS, column * COLUMNS
        total = tl.zeros((ROWS, COLUMNS), tl.float32)
        for step in range(0, n_end, STEP):
            a, b, at = a0, b0, step
            if a1 is not None and step >= n_end0:
                a, b, at = a1, b1, step - n_end0
            if a2 is not None and step >= n_end1:
                a, b, at = a2, b2, step - n_end1
            if a3 is not None and step >= n_end2:
                a, b, at = a3, b3, step - n_end2
            total = dot(a.load([row, at]), b.load([column, at]).T if TRANSPOSED else b.load([at, column]), total)
        if bias_ptr is not None:
            columns = column + tl.arange(0, COLUMNS)[None, :]
            total += load(bias_ptr + columns, columns < n_columns)
        out.store([row, column], cast(total, out.dtype))


def _tiled(x: Tensor, *block: int) -> Any:
    from triton.tools.tensor_descriptor import TensorDescriptor

    return TensorDescriptor(x, list(x.shape), list(x.stride()), list(block))


def in_one_pass(terms: Sequence[Term], bias: Tensor | None = None, transposed: bool = False) -> Tensor:
    first, tile = terms[0][0], tiles.matmul_tile("matmul_sum", terms[0][0])
    out = first.new_empty(len(first), terms[0][1].shape[not transposed])
    right = (tile.columns, tile.step) if transposed else (tile.step, tile.columns)
    operands = [x for a, b in terms for x in (_tiled(a, tile.rows, tile.step), _tiled(b, *right))]
    ends, absent = list(accumulate(cdiv(a.shape[1], tile.step) * tile.step for a, _ in terms)), MAX_TERMS - len(terms)
    count = cdiv(out.shape[0], tile.rows) * cdiv(out.shape[1], tile.columns)
    launch(
        _sum_products,
        (min(count, tiles.platform(out.device).processors),),
        out,
        _tiled(out, tile.rows, tile.columns),
        *operands,
        *[None, None] * absent,
        None if bias is None else bias.contiguous(),
        *out.shape,
        *ends,
        *ends[-1:] * absent,
        transposed,
        tile.rows,
        tile.columns,
        tile.step,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    return out


def one_by_one(terms: Iterable[Term], bias: Tensor | None = None, transposed: bool = False) -> Tensor:
    """Each product adds onto the earlier ones, and hides the time to read them. So thin ones should come first."""
    total: Any = None
    for a, b in terms:
        b = b.T if transposed else b
        if total is None:
            total = a @ b
        else:  # not in place when compiling: torch 2.11 then loses the output's gradient
            total = torch.addmm(total, a, b) if torch.compiler.is_compiling() else total.addmm_(a, b)
        del b  # it may be a decoded weight
    return total if bias is None else total + bias


def has_descriptor(x: Tensor) -> bool:
    aligned = x.stride(0) % 8 == x.shape[1] % 8 == x.storage_offset() % 8 == 0
    return aligned and x.stride(1) == 1 and x.stride(0) >= x.shape[1] and x.numel() > 0


def _beats_cublas(terms: Sequence[Term], columns: int) -> bool:
    first = terms[0][0]
    capturing = first.is_cuda and torch.cuda.is_current_stream_capturing()
    if not capturing and len(first) * columns * sum(a.shape[1] for a, _ in terms) < MIN_WORK:
        return False
    processors, tile = tiles.platform(first.device).processors, tiles.matmul_tile("matmul_sum", first)
    waves = cdiv(cdiv(len(first), tile.rows) * cdiv(columns, tile.columns), processors)
    return len(first) * columns >= MIN_OCCUPANCY * waves * processors * tile.rows * tile.columns


def matmul_sum(terms: Sequence[Term], bias: Tensor | None = None, transposed: bool = False) -> Tensor:
    """`Σ a @ b + bias` or, if `transposed`, `Σ a @ b.T + bias`."""
    first, columns = terms[0][0], terms[0][1].shape[not transposed]
    fits = first.dtype == torch.bfloat16 and len(terms) <= MAX_TERMS and columns % 8 == 0
    if fits and not torch.compiler.is_compiling() and tiles.platform(first.device).name == "hopper":
        faster, variant = _beats_cublas(terms, columns), (first.device, len(terms), bias is None, transposed)
        if (faster or variant not in _compiled) and all(has_descriptor(x) for term in terms for x in term):
            _compiled.add(variant)
            if faster:
                return in_one_pass(terms, bias, transposed)
            in_one_pass([(a[:1], b) for a, b in terms], bias, transposed)  # so that no later batch has to compile it
    return one_by_one(terms, bias, transposed)
