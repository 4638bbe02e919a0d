"""`expert_activation` and its backward, straight into FP8. In 16 bits their results would be written and read again."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from liger_models.kernels.experts import fp8_grouped_matmul
from liger_models.kernels.experts.expert_activation import factors_and_slopes
from liger_models.kernels.experts.fp8_grouped_matmul import RunTiles
from liger_models.kernels.matmul.fp8_quantize import (
    E4M3,
    E5M2,
    PEAKS,
    Format,
    Quantized,
    Tile,
    encode,
    encode_pairs,
    scale_and_first_tile,
    store_transposed,
    tile_indices,
)
from liger_models.kernels.runtime import cdiv, launch
from liger_models.kernels.runtime.language import jit, kernel, load, rounded, tl

TILES = {"forward": Tile(64, 64, 4, 3, 4), "backward": Tile(128, 64, 8, 3, 1), "biased": Tile(64, 64, 4, 3, 2)}
RUN_ROWS = tl.constexpr(fp8_grouped_matmul.ROWS)


class ExpertGating(NamedTuple):
    """The arguments of `expert_activation`, with a weight for each row."""

    weights: Tensor
    bias: Tensor | None
    limit: float | None
    activation: str


@jit
def _load_pair(
    row_ptr: tl.tensor, columns: tl.tensor, mask: tl.tensor, INTERLEAVED: tl.constexpr, WIDTH: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Neighbours are read as one word. Splitting a wider tile would have the compiler compute it in two layouts."""
    dtype: tl.constexpr = row_ptr.dtype.element_ty
    if not INTERLEAVED:
        gate, up = load(row_ptr + columns, mask), load(row_ptr + WIDTH + columns, mask)
    elif dtype == tl.bfloat16:
        words = tl.load(row_ptr.to(tl.pointer_type(tl.int32)) + columns, mask=mask, other=0)
        gate, up = (words << 16).to(tl.float32, bitcast=True), (words & -65536).to(tl.float32, bitcast=True)
    else:
        gate, up = load(row_ptr + 2 * columns, mask), load(row_ptr + 2 * columns + 1, mask)
    return gate, up


@kernel
def _gate_codes(
    hidden_ptr: tl.tensor,
    table_ptr: tl.tensor,
    used_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    LIMIT: tl.constexpr,
    ACTIVATION: tl.constexpr,
    codes_ptr: tl.tensor,
    transposed_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    dy_ptr: tl.tensor,
    dweights_ptr: tl.tensor,
    dbias_ptr: tl.tensor,
    output_ptr: tl.tensor,
    output_scale_ptr: tl.tensor,
    guess_ptr: tl.tensor,
    peaks_ptr: tl.tensor,
    n_rows: tl.tensor,
    pitch: tl.tensor,
    WIDTH: tl.constexpr,
    OUTPUT_LARGEST: tl.constexpr,
    LARGEST: tl.constexpr,
    STRIDE: tl.constexpr,
    PEAKS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STAGES: tl.constexpr,
    n_peaks: tl.tensor,
) -> None:
    """The codes are the output's or, given `dy`, those of `hidden`'s gradient. A tile lies within one expert's run."""
    dtype: tl.constexpr = hidden_ptr.dtype.element_ty
    code: tl.constexpr = codes_ptr.dtype.element_ty
    INTERLEAVED: tl.constexpr = LIMIT is not None
    STEP: tl.constexpr = 1 + INTERLEAVED  # from one gate's column to the next
    blocks: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    scale, first = scale_and_first_tile(guess_ptr, scale_ptr, peaks_ptr, n_peaks, LARGEST, STRIDE, PEAKS)
    inverse, peaks = tl.div_rn(1.0, scale), tl.zeros((ROWS,), tl.float32)
    if output_ptr is not None:
        output_inverse = tl.div_rn(1.0, tl.load(output_scale_ptr))
    down, across = tile_indices(ROWS, COLUMNS)
    for tile in tl.range(first, tl.load(used_ptr) * (RUN_ROWS // ROWS * blocks), tl.num_programs(0), num_stages=STAGES):
        place = tile // blocks * ROWS  # among the padded rows
        column = (tile - tile // blocks * blocks) * COLUMNS
        entry_ptr = table_ptr + 3 * (place // RUN_ROWS)
        row = tl.load(entry_ptr + 1) + place % RUN_ROWS
        real, columns = row + down < tl.load(entry_ptr + 2), column + across
        inside, corner = (columns < WIDTH) | (WIDTH % COLUMNS == 0), row.to(tl.int64) * WIDTH
        mask, at = real & inside, down * WIDTH + columns
        gate, up = _load_pair(hidden_ptr + 2 * corner + down * (2 * WIDTH), columns, mask, INTERLEAVED, WIDTH)
        if bias_ptr is not None:
            biases = _load_pair(bias_ptr + tl.load(entry_ptr) * (2 * WIDTH), columns, inside, INTERLEAVED, WIDTH)
            gate, up = gate + biases[0], up + biases[1]
        value, up, gate_slope, up_slope = factors_and_slopes(gate, up, LIMIT, ACTIVATION)
        weight = load(weights_ptr + row + down, real)
        output = rounded(value * up * weight, dtype)  # as without this fusion
        if dy_ptr is None:
            peaks = tl.maximum(peaks, tl.max(tl.abs(output), 1))
            tl.store(codes_ptr + corner + at, encode(output * inverse, code, LARGEST), mask)
        else:
            dy = load(dy_ptr + corner + at, mask)
            sums = tl.sum(dy * (value * up), 1, keep_dims=True)
            tl.store(dweights_ptr + column // COLUMNS * n_rows + row + down, sums, real)
            parts = rounded(dy * weight * up * gate_slope, dtype), rounded(dy * weight * up_slope, dtype)
            peaks = tl.maximum(peaks, tl.max(tl.maximum(tl.abs(parts[0]), tl.abs(parts[1])), 1))
            scaled = parts[0] * inverse, parts[1] * inverse
            if INTERLEAVED:
                pairs = encode_pairs(scaled[0], scaled[1], code, LARGEST)
                tl.store(codes_ptr.to(tl.pointer_type(tl.uint16)) + corner + at, pairs, mask)
            for i in tl.static_range(2):
                left = 2 * column + i if INTERLEAVED else column + i * WIDTH
                if not INTERLEAVED:
                    codes = encode(scaled[i], code, LARGEST)
                    tl.store(codes_ptr + 2 * corner + (down * (2 * WIDTH) + left + across), codes, mask)
                if transposed_ptr is not None:
                    corner_ptr = transposed_ptr + (left.to(tl.int64) * pitch + place)
                    store_transposed(corner_ptr, scaled[i], STEP * pitch, ROWS, WIDTH - column, LARGEST)
                if dbias_ptr is not None:
                    totals = tl.sum(parts[i], 0, keep_dims=True)
                    tl.store(dbias_ptr + tile // blocks * (2 * WIDTH) + left + STEP * across, totals, inside)
            if output_ptr is not None:
                again_ptr = output_ptr + (column.to(tl.int64) * pitch + place)
                store_transposed(again_ptr, output * output_inverse, pitch, ROWS, WIDTH - column, OUTPUT_LARGEST)
    tl.store(peaks_ptr + tl.program_id(0), tl.max(peaks), mask=n_peaks == 0)


def _launch(
    hidden: Tensor,
    runs: RunTiles,
    gating: ExpertGating,
    format: Format,
    guess: Tensor,
    tile: Tile,
    *tensors: Tensor | None,
) -> None:
    pitch, width, peaks = runs.pitch, hidden.shape[1] // 2, guess.new_empty(PEAKS + 1)
    shape = len(hidden), pitch, width, E4M3.largest, format.largest, format.stride, PEAKS
    arguments = hidden, runs.table, runs.firsts[-1], *gating, *tensors, guess, peaks, *shape, tile.rows, tile.columns
    programs, stages = tile.programs(pitch, width, hidden.device), tile.stages_on(hidden.device)
    for n_peaks in (0, programs):
        launch(_gate_codes, (programs,), hidden, *arguments, stages, n_peaks, num_warps=tile.warps)


def gated_codes(hidden: Tensor, runs: RunTiles, gating: ExpertGating, guess: Tensor) -> Quantized:
    """The output, as `quantize` gives it."""
    codes = hidden.new_empty(len(hidden), hidden.shape[1] // 2, dtype=E4M3.dtype)
    out = Quantized(codes, None, torch.empty_like(guess))
    _launch(hidden, runs, gating, E4M3, guess, TILES["forward"], *out, *[None] * 5)
    return out


def gated_gradients(
    dy: Tensor,
    hidden: Tensor,
    runs: RunTiles,
    gating: ExpertGating,
    guess: Tensor,
    output_scale: Tensor,
    *,
    transposed: bool,
    needs_dbias: bool,
) -> tuple[Quantized, Tensor, Tensor | None, Tensor | None]:
    """The gradients of `hidden`, the rows' weights and the bias; and the output again.

    That and the first are `transposed` as by `arrange`, if the matrices' gradients need them.
    """
    (n_rows, width), tile = dy.shape, TILES["biased" if needs_dbias else "backward"]
    dhidden = Quantized(
        torch.empty_like(hidden, dtype=E5M2.dtype),
        dy.new_empty(2 * width, runs.pitch, dtype=E5M2.dtype) if transposed else None,
        torch.empty_like(guess),
    )
    output = dy.new_empty(width, runs.pitch, dtype=E4M3.dtype) if transposed else None
    dweights = guess.new_empty(cdiv(width, tile.columns), n_rows)  # partial sums, as is the next
    dbias = guess.new_zeros(runs.pitch // tile.rows, 2 * width) if needs_dbias else None
    _launch(hidden, runs, gating, E5M2, guess, tile, *dhidden, dy, dweights, dbias, output, output_scale)
    if dbias is not None:  # a sum over each expert's tiles, as a product with a 0/1 matrix
        experts = runs.table[:, 0].repeat_interleave(len(dbias) // len(runs.table))
        dbias = (torch.arange(len(runs.firsts) - 1, device=dy.device)[:, None] == experts).float() @ dbias
    return dhidden, dweights.sum(0), dbias, output
