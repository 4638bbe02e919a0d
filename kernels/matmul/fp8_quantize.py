"""Rounding matrices to FP8 with one scale, which depends only on the power of two above their largest magnitude.

That is not known before the matrices are read, so the kernel rounds with a guess and measures as it goes. A second
launch starts over if the guess was wrong, and ends at once if not. So a guess changes the time, never the result.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from liger_models.kernels.layers.activation import value_and_slope
from liger_models.kernels.runtime import cdiv, launch, overlapping, tiles
from liger_models.kernels.runtime.language import INTERPRETED, dot, jit, kernel, load, rounded, tl, wait_for_inputs

ALIGNMENT = 16  # cuBLASLt's, for the sides of a matrix
PEAKS = 1024  # the most programs in a launch
_TWO_E4M3, _TWO_E5M2 = (tl.constexpr(f"cvt.rn.satfinite.{name}x2.f32 $0, $2, $1;") for name in ("e4m3", "e5m2"))


class Format(NamedTuple):
    dtype: torch.dtype
    largest: float
    stride: int  # scales lie 2^stride apart: a larger stride wastes range, but fewer guesses are wrong


E4M3 = Format(torch.float8_e4m3fn, 448.0, 1)
E5M2 = Format(torch.float8_e5m2, 57344.0, 4)


class Tile(NamedTuple):
    rows: int
    columns: int
    warps: int
    stages: int
    waves: int  # programs on each processor

    def stages_on(self, device: torch.device) -> int:
        """Other GPUs may have under half of Hopper's shared memory."""
        return self.stages - (tiles.platform(device).name != "hopper")

    def programs(self, height: int, width: int, device: torch.device) -> int:
        count = cdiv(height, self.rows) * cdiv(width, self.columns)
        return max(1, min(count, tiles.platform(device).processors * self.waves, PEAKS))


# As many waves as fit on a processor at once.
TILES = {"plain": Tile(128, 64, 8, 3, 2), "adapted": Tile(64, 64, 4, 3, 4), "activated": Tile(64, 64, 4, 3, 3)}


class Quantized(NamedTuple):
    """`codes * scale` is the matrix. `transposed` has zeros after the last row's place, up to an aligned length."""

    codes: Any  # each is None unless it was asked for
    transposed: Any
    scale: Tensor


class LoraUpdate(NamedTuple):
    """Adds `factor * b @ a` to a matrix, in float32."""

    a: Tensor
    b: Tensor
    factor: float


class Activation(NamedTuple):
    """Turns a matrix into `activate(matrix, up, name)`."""

    name: str
    up: Tensor | None


def is_aligned(shape: Sequence[int]) -> bool:
    """Whether FP8's matmuls take matrices of this shape."""
    return shape[-2] % ALIGNMENT == shape[-1] % ALIGNMENT == 0


def scale_for(peak: Tensor, format: Format = E4M3) -> Tensor:
    """For a matrix with this largest magnitude."""
    exponent = (peak.float().view(torch.int32) >> 23) // format.stride * format.stride + format.stride
    return (exponent.clamp(32, 255) << 23).view(torch.float32) * (1 / format.largest)


def quantize_reference(x: Tensor, format: Format, gain: Tensor | float = 1.0) -> tuple[Tensor, Tensor]:
    """The codes and the scale. See `quantize` for `gain`."""
    x = x.float()
    scale = scale_for(x.abs().amax() if x.numel() else x.new_zeros(()), format)
    return (x * (gain / scale)).to(format.dtype), scale


def round_reference(x: Tensor, format: Format, gain: Tensor | float = 1.0) -> Tensor:
    """`x` as its codes stand for it, in float32."""
    codes, scale = quantize_reference(x, format, gain)
    return codes.float() * (scale / gain)


def rounded_operand(x: Tensor) -> Tensor:
    """`x` in E4M3, as float32. Its gradient passes straight through."""
    return round_reference(x.detach(), E4M3) + (x - x.detach()) if x.requires_grad else round_reference(x, E4M3)


def rounding_gradient(y: Tensor) -> Tensor:
    """The float32 `y`, whose gradient will be rounded to E5M2."""
    if y.requires_grad:
        y.register_hook(lambda dy: None if dy is None else round_reference(dy, E5M2))
    return y


@jit
def encode(x: tl.tensor, dtype: tl.constexpr, LARGEST: tl.constexpr) -> tl.tensor:
    """The nearest finite code. The interpreter's own cast mishandles ties and carries."""
    if INTERPRETED:
        digits: tl.constexpr = dtype.fp_mantissa_width
        size = tl.minimum(tl.where(x == x, tl.abs(x), 0.0), LARGEST)
        exponent = tl.maximum(size.to(tl.int32, bitcast=True) >> 23, 128 - dtype.exponent_bias)
        magic = (exponent + 23 - digits) << 23  # as a float, its last place is the code's
        steps = (size + magic.to(tl.float32, bitcast=True)).to(tl.int32, bitcast=True) - magic
        code = tl.where(x == x, ((exponent - 128 + dtype.exponent_bias) << digits) + steps, 127)
        codes = (code | (x.to(tl.int32, bitcast=True) >> 24) & 128).to(tl.uint8).to(dtype, bitcast=True)
    else:
        codes = x.to(dtype)
    return codes


@jit
def encode_pairs(low: tl.tensor, high: tl.tensor, dtype: tl.constexpr, LARGEST: tl.constexpr) -> tl.tensor:
    """Two codes in a uint16. If those of `encode` are both stored and taken apart, ptxas 12.8 reads some too early."""
    if INTERPRETED or not tl.target_info.cuda_capability_geq(8, 9):
        pairs = encode(low, dtype, LARGEST).to(tl.uint8, bitcast=True).to(tl.uint16)
        pairs |= encode(high, dtype, LARGEST).to(tl.uint8, bitcast=True).to(tl.uint16) << 8
    else:
        convert: tl.constexpr = _TWO_E5M2 if dtype == tl.float8e5 else _TWO_E4M3
        pairs = tl.inline_asm_elementwise(convert, "=h,r,r", [low, high], tl.uint16, True, 1)
    return pairs


@jit
def tile_indices(ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The rows and columns of a tile for `store_transposed`.

    A thread holds the same place in each quarter of a tile, so this order gives it four adjacent rows, whose codes
    are one word of the transpose. Eight columns are one load; left alone, the compiler would take 16 in two halves.
    """
    place = tl.arange(0, ROWS)
    down = place % (ROWS // 4) * 4 + place // (ROWS // 4)
    return down[:, None], tl.max_contiguous(tl.multiple_of(tl.arange(0, COLUMNS), 8), 8)[None, :]


@jit
def store_transposed(
    corner_ptr: tl.tensor, x: tl.tensor, pitch: tl.tensor, rows: tl.tensor, columns: tl.tensor, LARGEST: tl.constexpr
) -> None:
    """Encodes the first `rows` and `columns` of a float32 tile, whose order is that of `tile_indices`.

    The sum keeps Triton from computing the whole tile again in the store's layout.
    """
    WORDS: tl.constexpr = x.shape[0] // 4
    upper, lower = x.reshape(2, 2, WORDS, x.shape[1]).permute(0, 2, 3, 1).split()
    halves = encode_pairs(upper, lower, corner_ptr.dtype.element_ty, LARGEST)
    words = tl.sum(halves.to(tl.uint32) << (16 * tl.arange(0, 2))[:, None, None], 0)
    down, across = tl.arange(0, WORDS)[:, None], tl.arange(0, x.shape[1])[None, :]
    at = across * tl.multiple_of(pitch // 4, 4) + down
    tl.store(corner_ptr.to(tl.pointer_type(tl.uint32)) + at, words, (down < rows // 16 * 4) & (across < columns))


@jit
def _low_rank(
    a_ptr: tl.tensor,
    b_ptr: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    height: tl.tensor,
    length: tl.tensor,
    RANK: tl.constexpr,
) -> tl.tensor:
    """A tile of `b @ a`."""
    total = tl.zeros((rows.shape[0], columns.shape[1]), tl.float32)
    STEP: tl.constexpr = 16 if RANK <= 16 else 32 if RANK <= 32 else 64
    for first in range(0, RANK, STEP):
        down, across = first + tl.arange(0, STEP)[:, None], first + tl.arange(0, STEP)[None, :]
        a = tl.load(a_ptr + down * length + columns, mask=(down < RANK) & (columns < length), other=0.0)
        b = tl.load(b_ptr + rows * RANK + across, mask=(rows < height) & (across < RANK), other=0.0)
        total = dot(b, a, total)
    return total


@jit
def scale_and_first_tile(
    guess_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    peaks_ptr: tl.tensor,
    n_peaks: tl.tensor,
    LARGEST: tl.constexpr,
    STRIDE: tl.constexpr,
    PEAKS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """In the first launch, with `n_peaks` 0, each program must write its largest magnitude to `peaks`.

    In the second, the first tile lies beyond the last if the guess was right.
    """
    program = tl.program_id(0)
    first = program
    if n_peaks == 0:
        scale = tl.load(guess_ptr)
        tl.store(peaks_ptr + PEAKS, scale, mask=program == 0)
    else:
        each = tl.arange(0, PEAKS)
        exponent = tl.max(load(peaks_ptr + each, each < n_peaks), 0).to(tl.int32, bitcast=True) >> 23
        exponent = tl.minimum(tl.maximum(exponent // STRIDE * STRIDE + STRIDE, 32), 255)
        scale = (exponent << 23).to(tl.float32, bitcast=True) * (1 / LARGEST)
        tl.store(scale_ptr, scale, mask=program == 0)
        tl.store(guess_ptr, scale, mask=program == 0)
        first = tl.where(scale == tl.load(peaks_ptr + PEAKS), 1 << 30, program)
    return scale, first


@kernel
def _quantize(
    part_ptrs: tl.tuple,
    sizes: tl.tuple,
    a_ptrs: tl.tuple,
    b_ptrs: tl.tuple,
    factors: tl.tuple,
    gain_ptrs: tl.tuple,
    up_ptr: tl.tensor,
    codes_ptr: tl.tensor,
    transposed_ptr: tl.tensor,
    guess_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    peaks_ptr: tl.tensor,
    n_rows: tl.tensor,
    width: tl.tensor,
    pitch: tl.tensor,
    STACKED: tl.constexpr,
    RANKS: tl.constexpr,
    ACTIVATION: tl.constexpr,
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
    program, programs = tl.program_id(0), tl.num_programs(0)
    if peaks_ptr is None:
        scale, first = tl.load(scale_ptr), program
    else:
        scale, first = scale_and_first_tile(guess_ptr, scale_ptr, peaks_ptr, n_peaks, LARGEST, STRIDE, PEAKS)
    peaks, start = tl.zeros((ROWS,), tl.float32), 0
    if a_ptrs is None:
        down, across = tile_indices(ROWS, COLUMNS)
    else:  # an adapter's product has the tensor cores' layout, which `store_transposed` does not suit
        down, across = tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]

    for i in tl.static_range(len(part_ptrs)):
        if STACKED:
            height, length, padded, top, left = sizes[i], width, sizes[i], start, 0
        else:
            height, length, padded, top, left = n_rows, sizes[i], pitch, 0, start
        inverse = tl.div_rn(1.0 if gain_ptrs is None else tl.load(gain_ptrs[i]), scale)
        tiles_across = tl.cdiv(length, COLUMNS)
        count = tl.cdiv(padded, ROWS) * tiles_across
        for tile in tl.range(first, count, programs, num_stages=STAGES):
            row, column = tile // tiles_across * ROWS, tile % tiles_across * COLUMNS
            rows, columns = row + down, column + across
            corner, at = row.to(tl.int64) * length + column, down * length + across
            mask = (rows < height) & (columns < length)
            x = load(part_ptrs[i] + corner + at, mask)
            if RANKS[i] > 0:
                x += factors[i] * _low_rank(a_ptrs[i], b_ptrs[i], rows, columns, height, length, RANKS[i])
            if ACTIVATION is not None:
                x = rounded(value_and_slope(x, ACTIVATION)[0], part_ptrs[i].dtype.element_ty)
                if up_ptr is not None:
                    x = rounded(x * load(up_ptr + corner + at, mask), up_ptr.dtype.element_ty)
            if peaks_ptr is not None:
                peaks = tl.maximum(peaks, tl.max(tl.abs(x), 1))
            written = (rows < padded) & (columns < length)
            if codes_ptr is not None:
                codes = encode(x * inverse, codes_ptr.dtype.element_ty, LARGEST)
                corner = (top + row).to(tl.int64) * width + left + column
                tl.store(codes_ptr + corner + (down * width + across), codes, written)
            if transposed_ptr is not None:
                corner = (left + column).to(tl.int64) * pitch + top + row
                if a_ptrs is None:
                    store_transposed(
                        transposed_ptr + corner, x * inverse, pitch, padded - row, length - column, LARGEST
                    )
                else:
                    codes = encode(x * inverse, transposed_ptr.dtype.element_ty, LARGEST)
                    tl.store(transposed_ptr + corner + (across * pitch + down), codes, written)
        # The round-robin goes on in the next part.
        first += tl.cdiv(tl.maximum(count - first, 0), programs) * programs - count
        start += sizes[i]
    if peaks_ptr is not None:
        tl.store(peaks_ptr + program, tl.max(peaks), mask=n_peaks == 0)


def quantize(
    parts: Sequence[Tensor],
    format: Format,
    guess: Tensor,
    *,
    exact: bool = False,
    codes: bool = True,
    transposed: bool = False,
    stacked: bool = False,
    padded: bool = False,
    gains: Sequence[Tensor] = (),
    adapters: Sequence[LoraUpdate | None] = (),
    activation: Activation | None = None,
) -> Quantized:
    """Contiguous `parts`, side by side or `stacked`, as one FP8 matrix in the layouts that are asked for.

    `guess` is any float32 scalar, and is overwritten with the scale. If it is `exact`, it is the scale.
    Every side but the height of parts that lie side by side is a multiple of ALIGNMENT. `padded` codes end in as
    many rows of zeros as their transpose has columns. Each part is multiplied by its float32 gain after the scale
    has been found, so unless that is `exact`, a gain is at most 1. With `adapters`, a call gives one layout.
    """
    x, parts = parts[0], tuple(parts)
    sizes = tuple([part.shape[not stacked] for part in parts])
    n_rows, width = (sum(sizes), x.shape[1]) if stacked else (x.shape[0], sum(sizes))
    pitch = n_rows if stacked else cdiv(n_rows, 128) * 128  # whole cache lines
    peaks = None if exact else guess.new_empty(PEAKS + 1)
    out = Quantized(
        x.new_empty((pitch, width), dtype=format.dtype) if codes else None,
        x.new_empty((width, pitch), dtype=format.dtype) if transposed else None,
        guess if exact else torch.empty_like(guess),
    )
    a_parts, b_parts, factors, ranks = None, None, None, (0,) * len(parts)
    if any(adapters):
        assert not (codes and transposed), "with adapters, ask for one layout: ptxas miscompiles both"
        a_parts, b_parts, factors = zip(*[adapter or (x, x, 0.0) for adapter in adapters], strict=True)
        ranks = tuple([0 if adapter is None else len(adapter.a) for adapter in adapters])
    tile = TILES["activated" if activation else "adapted" if factors else "plain"]
    name, up = activation or (None, None)
    arguments = (
        parts,
        sizes,
        a_parts,
        b_parts,
        factors,
        tuple(gains) or None,
        up,
        out.codes,
        out.transposed,
        guess,
        out.scale,
        peaks,
        n_rows,
        width,
        pitch,
        stacked,
        ranks,
        name,
        format.largest,
        format.stride,
        PEAKS,
        tile.rows,
        tile.columns,
        tile.stages,
    )
    programs = tile.programs(pitch, width, x.device)
    launch(_quantize, (programs,), x, *arguments, 0, num_warps=tile.warps, **overlapping(x))
    if not exact:
        launch(_quantize, (programs,), x, *arguments, programs, num_warps=tile.warps, **overlapping(x))
    return out if padded or out.codes is None else out._replace(codes=out.codes[:n_rows])
