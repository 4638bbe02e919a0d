"""A gated MLP's activation inside the matmul before it: the gate's and up's in forward, and down's in backward.

The kernel is in Gluon, whose interface changes with each release of Triton. So it runs only on the release that it
was checked on, and elsewhere `projection.py` uses cuBLAS and the plain activation kernel.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from liger_models.kernels.matmul.matmul_sum import has_descriptor
from liger_models.kernels.runtime import cdiv, launch, tiles

TRITON = "3.6."
ROWS, COLUMNS, STEP = 128, 256, 64  # the kernel's tile
PASS_DEPTH = 256  # a separate activation takes as long as this much more depth in the matmul
LAST_TILE_DEPTH = 512  # and the last tile's, which nothing overlaps, as long as this much

Term = Sequence[Tensor]  # the left operand, and then one or two right ones


def has_kernel(device: torch.device) -> bool:
    if tiles.platform(device).name != "hopper":
        return False
    import triton

    return bool(triton.__version__.startswith(TRITON))


def pays(terms: Sequence[Term]) -> bool:
    """Whether the kernel takes these operands, and is faster with them: its one tile must fill the GPU."""
    x, *weights = terms[-1]
    if torch.compiler.is_compiling() or torch.is_inference_mode_enabled() or not has_kernel(x.device):
        return False
    processors, depth = tiles.platform(x.device).processors, x.shape[1]
    width = len(weights[0]) if len(weights) == 2 else weights[0].shape[1]
    if width % COLUMNS or depth < 2 * STEP:
        return False
    across = width * len(weights) // COLUMNS
    fused = cdiv(cdiv(len(x), ROWS) * across, processors) * depth + LAST_TILE_DEPTH
    apart = len(x) / ROWS * across / processors * (depth + PASS_DEPTH)
    return fused < apart and all(t.dtype == torch.bfloat16 and has_descriptor(t) for term in terms for t in term)


def _launch(terms: Sequence[Term], name: str, *tensors: Tensor) -> None:
    from triton.experimental.gluon.language import NVMMASharedLayout
    from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

    from liger_models.kernels.matmul.gated_gluon import gated_matmul

    def descriptors(x: Tensor, *weights: Tensor) -> list[Any]:
        right = [STEP, COLUMNS] if len(weights) == 1 else [COLUMNS // 2, STEP]
        blocks = (x, [ROWS, STEP]), *((weight, right) for weight in weights)
        return [*(TensorDescriptor.from_tensor(t, block, NVMMASharedLayout(128, 16, 2)) for t, block in blocks), None][
            :3
        ]

    (*thin, main), (n_rows, width) = terms, tensors[0].shape
    operands = *descriptors(*main), *(descriptors(*thin[0]) if thin else [None] * 3)
    steps = [cdiv(term[0].shape[1], STEP) for term in terms]
    count = cdiv(n_rows, ROWS) * width * (len(main) - 1) // COLUMNS
    grid = (min(count, tiles.platform(main[0].device).processors),)
    arguments = *operands, tensors, n_rows, width, sum(steps), sum(steps[:-1]), name
    launch(gated_matmul, grid, main[0], *arguments, num_warps=8, maxnreg=168)


def gate_and_up(terms: Sequence[Term], name: str) -> tuple[Tensor, Tensor, Tensor]:
    """`Σ x @ g.T`, `Σ x @ u.T` and their activation, for one term (x, g, u), or for a thin one and then that."""
    x, weight, _ = terms[-1]
    gate, up, y = (x.new_empty(len(x), len(weight)) for _ in range(3))
    _launch(terms, name, gate, up, y)
    return gate, up, y


def down_backward(
    terms: Sequence[Term], gate: Tensor, up: Tensor, name: str, in_place: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """`activation_backward` of `Σ dy @ weight`, with the output. `in_place` writes over `gate` and `up`."""
    y, dup = (gate, up) if in_place else (torch.empty_like(gate), torch.empty_like(up))
    dgate = torch.empty_like(gate)
    _launch(terms, name, gate, up, y, dgate, dup)
    if in_place:
        torch.autograd.graph.increment_version([gate, up])
    return dgate, dup, y
