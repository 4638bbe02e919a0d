"""A gated activation's backward, straight into FP8. In 16 bits its results would be written and read again."""

from __future__ import annotations

import torch
from torch import Tensor

from liger_models.kernels.layers.activation import value_and_slope
from liger_models.kernels.matmul.fp8_quantize import (
    E4M3,
    E5M2,
    PEAKS,
    Format,
    Quantized,
    Tile,
    encode,
    scale_and_first_tile,
    store_transposed,
    tile_indices,
)
from liger_models.kernels.runtime import cdiv, launch, overlapping
from liger_models.kernels.runtime.language import kernel, load, rounded, tl, wait_for_inputs

TILE = Tile(128, 64, 8, 3, 1)


@kernel
def _gated_backward(
    dy_ptr: tl.tensor,
    gate_ptr: tl.tensor,
    up_ptr: tl.tensor,
    codes_ptr: tl.tensor,
    transposed_ptr: tl.tensor,
    output_ptr: tl.tensor,
    output_scale_ptr: tl.tensor,
    guess_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    peaks_ptr: tl.tensor,
    n_rows: tl.tensor,
    pitch: tl.tensor,
    ACTIVATION: tl.constexpr,
    WIDTH: tl.constexpr,
    OUTPUT_LARGEST: tl.constexpr,
    LARGEST: tl.constexpr,
    STRIDE: tl.constexpr,
    PEAKS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STAGES: tl.constexpr,
    n_peaks: tl.tensor,
    OVERLAP: tl.constexpr,
) -> None:
    wait_for_inputs(OVERLAP)
    dtype: tl.constexpr = gate_ptr.dtype.element_ty
    tiles_across: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    scale, first = scale_and_first_tile(guess_ptr, scale_ptr, peaks_ptr, n_peaks, LARGEST, STRIDE, PEAKS)
    inverse, output_inverse = tl.div_rn(1.0, scale), tl.div_rn(1.0, tl.load(output_scale_ptr))
    down, across = tile_indices(ROWS, COLUMNS)
    peaks = tl.zeros((ROWS,), tl.float32)
    for tile in tl.range(first, pitch // ROWS * tiles_across, tl.num_programs(0), num_stages=STAGES):
        row = tile // tiles_across * ROWS
        column = (tile - tile // tiles_across * tiles_across) * COLUMNS
        inside = (column + across < WIDTH) | (WIDTH % COLUMNS == 0)
        mask, corner, at = (row + down < n_rows) & inside, row.to(tl.int64) * WIDTH + column, down * WIDTH + across
        value, slope = value_and_slope(load(gate_ptr + corner + at, mask), ACTIVATION)
        up, dy = load(up_ptr + corner + at, mask), load(dy_ptr + corner + at, mask)
        gradients = rounded(dy * (slope * up), dtype), rounded(dy * value, dtype)  # as without this fusion
        peaks = tl.maximum(peaks, tl.max(tl.maximum(tl.abs(gradients[0]), tl.abs(gradients[1])), 1))
        for i in tl.static_range(2):
            scaled, left = gradients[i] * inverse, column + i * WIDTH
            codes = encode(scaled, codes_ptr.dtype.element_ty, LARGEST)
            tl.store(codes_ptr + (row.to(tl.int64) * (2 * WIDTH) + left) + (down * (2 * WIDTH) + across), codes, mask)
            corner = left.to(tl.int64) * pitch + row
            store_transposed(transposed_ptr + corner, scaled, pitch, ROWS, WIDTH - column, LARGEST)
        output, corner = rounded(rounded(value, dtype) * up, dtype) * output_inverse, column.to(tl.int64) * pitch + row
        store_transposed(output_ptr + corner, output, pitch, ROWS, WIDTH - column, OUTPUT_LARGEST)
    tl.store(peaks_ptr + tl.program_id(0), tl.max(peaks), mask=n_peaks == 0)


def gated_backward(
    dy: Tensor, gate: Tensor, up: Tensor, activation: str, guess: Tensor, output_scale: Tensor, output: Format = E4M3
) -> tuple[Quantized, Tensor]:
    """As `quantize` gives them: both gradients side by side, in both layouts; and the output again, transposed."""
    (n_rows, width), peaks = gate.shape, guess.new_empty(PEAKS + 1)
    pitch = cdiv(n_rows, 128) * 128
    codes, transposed = (gate.new_empty(shape, dtype=E5M2.dtype) for shape in ((n_rows, 2 * width), (2 * width, pitch)))
    out, output_codes = (
        Quantized(codes, transposed, torch.empty_like(guess)),
        gate.new_empty(width, pitch, dtype=output.dtype),
    )
    tensors = dy, gate, up, codes, transposed, output_codes, output_scale, guess, out.scale, peaks
    formats = output.largest, E5M2.largest, E5M2.stride, PEAKS
    tile = TILE.rows, TILE.columns, TILE.stages_on(gate.device)
    programs = TILE.programs(pitch, width, gate.device)
    for n_peaks in (0, programs):
        arguments = *tensors, n_rows, pitch, activation, width, *formats, *tile, n_peaks
        launch(_gated_backward, (programs,), gate, *arguments, num_warps=TILE.warps, **overlapping(gate))
    return out, output_codes
