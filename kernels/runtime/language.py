"""Triton as the kernels use it: the decorators, and arithmetic that is the same on a GPU and in the interpreter."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from importlib.util import find_spec
from types import SimpleNamespace
from typing import Any

HAS_TRITON = find_spec("triton") is not None

if HAS_TRITON:
    import triton.language as tl
    from triton import jit, knobs

    INTERPRETED = tl.constexpr(knobs.runtime.interpret)
else:  # On macOS and Windows kernels stay plain functions that nothing calls, and the references run.
    tl = SimpleNamespace(constexpr=lambda value: value)
    INTERPRETED = False

    def jit(function: Callable[..., Any], **_: Any) -> Any:
        return function


_WAIT = tl.constexpr("griddepcontrol.wait; griddepcontrol.launch_dependents; // $0")
LOG2_E = tl.constexpr(1.4426950408889634)
LOWEST = tl.constexpr(-1e30)  # Starts a running maximum. With -inf, a masked first block would give inf - inf.


def kernel(function: Callable[..., None]) -> Any:
    """Marks a function to launch. Arguments named `n_*` vary between calls, and never cause a recompilation."""
    varying = [name for name in inspect.signature(function).parameters if name.startswith("n_")]
    return jit(function, do_not_specialize=varying)


@jit
def cast(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """From float32, to the nearest value. The interpreter's own cast to bfloat16 truncates."""
    if INTERPRETED and dtype == tl.bfloat16:
        bits = x.to(tl.uint32, bitcast=True)
        x = ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).to(tl.uint16).to(tl.bfloat16, bitcast=True)
    return x.to(dtype)


@jit
def rounded(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Float32 with the precision of `dtype`, for a rounding that is part of a model's definition."""
    return cast(x, dtype).to(tl.float32)


@jit
def boolean(mask: tl.tensor) -> tl.tensor:
    """In the interpreter, `block & (scalar < scalar)` has the scalars' dtype, which Triton 3.9 refuses as a mask."""
    return mask != 0 if INTERPRETED else mask


@jit
def load(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """As float32, and 0 where masked."""
    return tl.load(pointers, mask=boolean(mask), other=0.0).to(tl.float32)


@jit
def store(pointers: tl.tensor, x: tl.tensor, mask: tl.tensor) -> None:
    tl.store(pointers, cast(x, pointers.dtype.element_ty), mask=boolean(mask))


@jit
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor = None) -> tl.tensor:
    """`total + a @ b` in float32. Float32 operands are multiplied in full, never as TF32."""
    if INTERPRETED:
        a, b = a.to(tl.float32), b.to(tl.float32)
    return tl.dot(a, b, total, input_precision="ieee") if a.dtype == tl.float32 else tl.dot(a, b, total)


@jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    # The cap keeps the divisor finite, as the fast division needs.
    return tl.fdiv(1.0, 1.0 + tl.exp2(tl.minimum(x * -LOG2_E, 120.0)))


@jit
def banded_tile(tile: tl.tensor, down: tl.tensor, across: tl.tensor, BAND: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """A tile's row and column in a grid. BAND rows run side by side, and so share the right operand in the cache."""
    tile = tl.cast(tile, tl.int32)  # in the interpreter a loop gives Python integers, which `%` cannot mix with BAND
    top, place = tile // (across * BAND) * BAND, tile % (across * BAND)
    height = tl.maximum(tl.minimum(down - top, BAND), 1)  # a lookahead may pass the end
    return top + place % height, place // height


@jit
def wait_for_inputs(OVERLAP: tl.constexpr) -> None:
    """In a kernel launched with `overlapping`: waits for the previous kernel's results, and lets the next one start."""
    if OVERLAP:
        tl.inline_asm_elementwise(_WAIT, "=r", [], tl.int32, False, 1)


@jit
def prefetch_addresses(pointers: tl.tensor) -> None:
    tl.inline_asm_elementwise("prefetch.global.L2 [$1]; // $0", "=r,l", [pointers.to(tl.int64)], tl.int32, False, 1)


@jit
def prefetch(matrix_ptr: tl.tensor, rows: tl.tensor, at: tl.tensor, WIDTH: tl.constexpr, MOST: tl.constexpr) -> None:
    """Starts to bring up to MOST bytes of each of `rows` into the L2 cache, from column `at`. For Hopper only."""
    SIZE: tl.constexpr = matrix_ptr.dtype.element_ty.primitive_bitwidth // 8
    columns = tl.minimum(at + tl.arange(0, MOST // 128) * (128 // SIZE), WIDTH - 1)
    prefetch_addresses(matrix_ptr + rows[:, None] * WIDTH + columns[None, :])
