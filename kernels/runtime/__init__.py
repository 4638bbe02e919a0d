"""Which back end runs, and how a kernel is launched."""

import functools
import inspect
import os
import sys
import typing
import warnings
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch._subclasses import FakeTensor

from liger_models.kernels.runtime import tiles
from liger_models.kernels.runtime.language import HAS_TRITON, INTERPRETED

P = ParamSpec("P")
R = TypeVar("R")

_INTERPRETED = bool(INTERPRETED)


def backend_name(device: torch.device | str) -> str:
    """`triton` on a GPU and `reference` elsewhere, unless LIGER_MODELS_BACKEND forces one."""
    kind = torch.device(device).type
    if kind == "meta":  # it stands in for a GPU, to count memory, and launches nothing
        return "triton"
    on_gpu = kind not in ("cpu", "mps")
    name = os.environ.get("LIGER_MODELS_BACKEND") or ("triton" if on_gpu else "reference")
    if name == "triton" and not HAS_TRITON and sys.platform != "linux" and not os.environ.get("LIGER_MODELS_BACKEND"):
        warnings.warn("Triton is not installed, so the GPU runs the slower reference back end.", stacklevel=1)
        return "reference"
    if name not in ("triton", "reference"):
        raise ValueError(f"LIGER_MODELS_BACKEND is {name!r}; it must be 'triton' or 'reference'")
    if name == "triton" and not HAS_TRITON:
        raise ImportError("Triton is not installed. Install it, or set LIGER_MODELS_BACKEND=reference")
    if name == "triton" and not (on_gpu or _INTERPRETED):
        raise ValueError(f"Triton kernels run on {kind} only if TRITON_INTERPRET=1 is set before Python starts")
    return name


def has_bfloat16(device: torch.device) -> bool:
    """Whether a GPU multiplies bfloat16 in hardware. NVIDIA's do from Ampere on."""
    if device.type != "cuda":
        return True
    with torch.cuda.device(device):
        return torch.cuda.is_bf16_supported(including_emulation=False)


def use_triton(x: Tensor) -> bool:
    if backend_name(x.device) != "triton":
        return False
    if x.dtype not in (torch.bfloat16, torch.float16, torch.float32):
        raise TypeError(
            f"the Triton kernels take bfloat16, float16 or float32, not {x.dtype}; "
            "LIGER_MODELS_BACKEND=reference also takes float64"
        )
    return True


def has_no_data(x: Tensor) -> bool:
    """Whether `x` is only a shape: under torch.compile, or on the meta device."""
    return isinstance(x, FakeTensor) or (x.is_meta and tiles.META_STANDS_FOR is None)


def launch(kernel: Any, grid: tuple[int, ...], on: Tensor, *args: Any, **options: Any) -> None:
    """Runs `kernel` on the device that holds `on`, whichever device is current."""
    if has_no_data(on) or 0 in grid:
        return
    index = on.device.index
    options["enable_fp_fusion"] = True  # Triton's default depends on its version
    if not on.is_cuda:
        options |= tiles.LAUNCH_OPTIONS.get(on.device.type, {})
    if index is None or index == torch.accelerator.current_device_index():
        kernel.run(*args, grid=grid, warmup=on.is_meta, **options)
    else:
        with torch.accelerator.device_index(index):
            kernel.run(*args, grid=grid, warmup=False, **options)


def overlapping(on: Tensor) -> dict[str, bool]:
    """Launch options for a kernel that calls `wait_for_inputs`.

    All of a decoding step's kernels take a few microseconds, and so do many in training. With programmatic dependent
    launch, each starts while the one before it runs.
    """
    if tiles.platform(on.device).name == "hopper":
        return {"OVERLAP": True, "launch_pdl": True}
    return {"OVERLAP": False}


def operator(function: Callable[P, R]) -> Callable[P, R]:
    """Registers a function that allocates outputs and launches kernels, so that torch.compile sees one opaque op.

    Eager calls skip the dispatcher, which would double their host time. The function is its own shape rule, since
    `launch` does nothing for fake tensors. It returns new tensors or None, and leaves its arguments unchanged.
    """
    outputs = typing.get_type_hints(function)["return"]
    parts = typing.get_args(outputs) if typing.get_origin(outputs) is tuple else (outputs,)
    returns = ", ".join("Tensor" if part is Tensor else "Tensor?" for part in parts)

    @functools.wraps(function)
    def arguments_only() -> None: ...

    signature = inspect.signature(function).replace(return_annotation=None)
    arguments_only.__signature__ = signature  # type: ignore[attr-defined]
    schema = torch.library.infer_schema(arguments_only, mutates_args=()).removesuffix("()") + f"({returns})"
    name = function.__name__.lstrip("_")
    torch.library.define(f"liger_models::{name}", schema)
    torch.library.impl(f"liger_models::{name}", "default", function)
    torch.library.register_fake(f"liger_models::{name}", function)
    op = getattr(torch.ops.liger_models, name).default

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        return op(*args, **kwargs) if torch.compiler.is_compiling() else function(*args, **kwargs)

    return call


def autocast(x: Tensor) -> Tensor:
    """A matmul's operand, in the dtype that torch.autocast would give it."""
    kind = x.device.type
    if kind != "meta" and torch.is_autocast_enabled(kind) and x.is_floating_point() and x.itemsize in (2, 4):
        return x.to(torch.get_autocast_dtype(kind))
    return x


def upcast(x: Tensor) -> Tensor:
    """At least float32, so that a reference given float64 stays in float64."""
    return x if x.dtype == torch.float64 else x.float()


def require(condition: Tensor, message: str) -> None:
    """Raises unless the one-element `condition` holds. On a GPU it is a device-side assert, which needs no sync."""
    if condition.device.type != "cpu" or torch.compiler.is_compiling():
        torch._assert_async(condition, message)
    elif not condition:
        raise ValueError(message)


def upload(values: Tensor | np.ndarray, to: torch.device | Tensor) -> Tensor:
    """Moves `values` to a device, or into a tensor. The host does not wait, as it may for pageable memory."""
    source = values if isinstance(values, Tensor) else torch.from_numpy(values)
    pinned = source.is_cpu and (to.device if isinstance(to, Tensor) else to).type not in ("cpu", "meta", "mps")
    source = source.pin_memory() if pinned else source
    return to.copy_(source, non_blocking=pinned) if isinstance(to, Tensor) else source.to(to, non_blocking=pinned)


def cdiv(a: int, b: int) -> int:
    return (a + b - 1) // b


def next_power_of_2(n: int) -> int:
    return 1 << max(int(n) - 1, 0).bit_length()
