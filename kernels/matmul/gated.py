"""A gated MLP's activation inside the matmul before it: the gate's and up's in forward, and down's in backward."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from liger_models.kernels.layers.activation import activation_backward, activation_forward
from liger_models.kernels.matmul.overlapped import (
    COLUMNS,
    ROWS,
    STEP,
    can_multiply,
    descriptor,
    has_gluon,
    launch_overlapped,
)
from liger_models.kernels.runtime import cdiv, tiles

PASS_DEPTH = 256  # a separate activation takes as long as this much more depth in the matmul
LAST_TILE_DEPTH = 512  # and the last tile's, which nothing overlaps, as long as this much

Term = Sequence[Tensor]  # the left operand, and then one or two right ones
_compiled: set[tuple[Any, ...]] = set()


def _pays(rows: int, depth: int, columns: int, device: torch.device) -> bool:
    """Whether the kernel is faster, for which its one tile must fill the GPU."""
    across, processors = columns // COLUMNS, tiles.platform(device).processors
    fused = cdiv(cdiv(rows, ROWS) * across, processors) * depth + LAST_TILE_DEPTH
    return fused < rows / ROWS * across / processors * (depth + PASS_DEPTH)


def takes(terms: Sequence[Term], name: str) -> bool:
    """Whether `gate_and_up` or `down_backward` should have these operands."""
    x, *weights = terms[-1]
    if torch.compiler.is_compiling() or torch.is_inference_mode_enabled() or not has_gluon(x.device):
        return False
    (rows, depth), forward = x.shape, len(weights) == 2
    width, variant = weights[0].shape[not forward], (x.device, name, *(t.shape for term in terms for t in term[1:]))
    pays = _pays(rows, depth, width * len(weights), x.device)
    if width % COLUMNS or (not pays and variant in _compiled) or not can_multiply(terms):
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
    from liger_models.kernels.matmul.gated_gluon import gated_matmul

    def descriptors(x: Tensor, *weights: Tensor) -> list[Any]:
        if len(weights) == 1:
            return [descriptor(x, ROWS, STEP), descriptor(weights[0], STEP, COLUMNS), None]
        return [descriptor(x, ROWS, STEP), *(descriptor(weight, COLUMNS // 2, STEP) for weight in weights)]

    (*thin, main), (n_rows, width) = terms, tensors[0].shape
    operands = *descriptors(*main), *(descriptors(*thin[0]) if thin else [None] * 3)
    steps = [cdiv(term[0].shape[1], STEP) for term in terms]
    arguments = *operands, tensors, n_rows, width, sum(steps), sum(steps[:-1]), name
    launch_overlapped(gated_matmul, main[0], width * (len(main) - 1), *arguments)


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
