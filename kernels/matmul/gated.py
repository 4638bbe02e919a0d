"""A gated MLP's activation inside the matmul before it: the gate's and up's in forward, and down's in backward.

The kernel is in Gluon, whose interface changes with each release of Triton. So it runs only on the release that it
was checked on, and elsewhere `projection.py` uses cuBLAS and the plain activation kernel.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from liger_models.kernels.layers.activation import activation_backward, activation_forward
from liger_models.kernels.matmul.matmul_sum import has_descriptor
from liger_models.kernels.runtime import cdiv, launch, tiles

TRITON = "3.6."
ROWS, COLUMNS, STEP = tiles.GATED_TILE.rows, tiles.GATED_TILE.columns, tiles.GATED_TILE.step
PASS_DEPTH = 256  # a separate activation takes as long as this much more depth in the matmul
LAST_TILE_DEPTH = 512  # and the last tile's, which nothing overlaps, as long as this much

Term = Sequence[Tensor]  # the left operand, and then one or two right ones
_compiled: set[tuple[Any, ...]] = set()


def has_kernel(device: torch.device) -> bool:
    if tiles.platform(device).name != "hopper":
        return False
    import triton

    return bool(triton.__version__.startswith(TRITON))


def _pays(rows: int, depth: int, columns: int, device: torch.device) -> bool:
    """Whether the kernel is faster, for which its one tile must fill the GPU."""
    across, processors = columns // COLUMNS, tiles.platform(device).processors
    fused = cdiv(cdiv(rows, ROWS) * across, processors) * depth + LAST_TILE_DEPTH
    return fused < rows / ROWS * across / processors * (depth + PASS_DEPTH)


def takes(terms: Sequence[Term], name: str) -> bool:
    """Whether `gate_and_up` or `down_backward` should have these operands."""
    x, *weights = terms[-1]
    if torch.compiler.is_compiling() or torch.is_inference_mode_enabled() or not has_kernel(x.device):
        return False
    (rows, depth), forward = x.shape, len(weights) == 2
    width, variant = weights[0].shape[not forward], (x.device, name, *(t.shape for term in terms for t in term[1:]))
    pays = _pays(rows, depth, width * len(weights), x.device)
    if width % COLUMNS or depth < 2 * STEP or (not pays and variant in _compiled):
        return False
    if not all(t.dtype == torch.bfloat16 and has_descriptor(t) for term in terms for t in term):
        return False
    if variant not in _compiled:  # a later batch may go the other way while a graph is recorded, and must not compile
        row, *outputs = x.new_zeros(3 if forward else 5, 1, width)
        _launch([(left[:1], *right) for left, *right in terms], name, row, *outputs)
        activation_forward(row, row, name)
        for recompute in () if forward else (False, True):
            activation_backward(row, row, row, name, recompute)
        _compiled.add(variant)
    return pays


def _launch(terms: Sequence[Term], name: str, *tensors: Tensor) -> None:
    from triton.experimental.gluon.language import NVMMASharedLayout
    from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

    from liger_models.kernels.matmul.gated_gluon import gated_matmul

    def descriptors(x: Tensor, *weights: Tensor) -> list[Any]:
        tiled = partial(TensorDescriptor.from_tensor, layout=NVMMASharedLayout(128, 16, 2))
        if len(weights) == 1:
            return [tiled(x, [ROWS, STEP]), tiled(*weights, [STEP, COLUMNS]), None]
        return [tiled(x, [ROWS, STEP]), *(tiled(weight, [COLUMNS // 2, STEP]) for weight in weights)]

    (*thin, main), (n_rows, width) = terms, tensors[0].shape
    operands = *descriptors(*main), *(descriptors(*thin[0]) if thin else [None] * 3)
    steps = [cdiv(term[0].shape[1], STEP) for term in terms]
    count = cdiv(n_rows, ROWS) * width * (len(main) - 1) // COLUMNS
    grid = (min(count, tiles.platform(main[0].device).processors),)
    arguments = *operands, tensors, n_rows, width, sum(steps), sum(steps[:-1]), name
    launch(gated_matmul, grid, main[0], *arguments, num_warps=tiles.GATED_TILE.warps, maxnreg=168)


def gate_and_up(terms: Sequence[Term], name: str) -> tuple[Tensor, Tensor, Tensor]:
    """`Σ x @ g.T`, `Σ x @ u.T` and their activation, over one term (x, g, u), which LoRA's thin one may precede.

    In that, `g` multiplies the first columns of `x`, and `u` the last.
    """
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
