"""Launching a matmul whose epilogue overlaps it, which `overlapped_gluon.py` describes.

Gluon's interface changes with each release of Triton. So these kernels run only on the release that they were checked
on, and elsewhere their callers use cuBLAS and a plain kernel.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from liger_models.kernels.matmul.matmul_sum import has_descriptor
from liger_models.kernels.runtime import cdiv, launch, tiles

TRITON = "3.6."
ROWS, COLUMNS, STEP = tiles.GLUON_TILE.rows, tiles.GLUON_TILE.columns, tiles.GLUON_TILE.step


def has_gluon(device: torch.device) -> bool:
    if tiles.platform(device).name != "hopper":
        return False
    import triton

    return bool(triton.__version__.startswith(TRITON))


def can_multiply(terms: Sequence[Sequence[Tensor]]) -> bool:
    """Whether the kernels take these operands. Each term starts with its left one, and a thin term comes first."""
    deep = terms[-1][0].shape[1] >= 2 * STEP
    return deep and all(t.dtype == torch.bfloat16 and has_descriptor(t) for term in terms for t in term)


def descriptor(x: Tensor, *block: int) -> Any:
    from triton.experimental.gluon.language import NVMMASharedLayout
    from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

    return TensorDescriptor.from_tensor(x, list(block), NVMMASharedLayout(128, 16, 2))


def launch_overlapped(kernel: Any, x: Tensor, columns: int, *arguments: Any) -> None:
    """For a product with the rows of `x`, and that many `columns`."""
    programs = min(cdiv(len(x), ROWS) * cdiv(columns, COLUMNS), tiles.platform(x.device).processors)
    launch(kernel, (programs,), x, *arguments, num_warps=tiles.GLUON_TILE.warps, maxnreg=168)
