"""Compiling kernels side by side, before their first launch. One after another, they take most of a cold start."""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager
from contextvars import copy_context
from typing import Any

import torch

from liger_models.kernels import runtime
from liger_models.kernels.runtime import tiles

MOST_THREADS = 16


class _Compilers(ThreadPoolExecutor):
    def __init__(self, device: torch.device) -> None:
        super().__init__(min(os.cpu_count() or 1, MOST_THREADS), "", torch.cuda.set_device, (device,))
        self.kernels: list[Future[Any]] = []

    def submit(self, build: Callable[[], Any]) -> Future[Any]:  # type: ignore[override]
        self.kernels.append(super().submit(build))
        return self.kernels[-1]

    def cache_launchers(self) -> None:
        """Triton 3.6 compiles a launcher in C for each kernel, which takes as long as a small kernel does.

        All launchers share one module's name, so a thread that loads one beside another may get the other's. These
        are therefore thrown away, and nothing may be launched meanwhile.
        """
        from triton.runtime import driver

        start, kernels = super().submit, [future.result() for future in self.kernels if not future.exception()]
        wait([start(driver.active.launcher_cls, kernel.src, kernel.metadata) for kernel in kernels])


@contextmanager
def compiling_ahead(device: torch.device, rehearse: Callable[[], object]) -> Iterator[None]:
    """While the block runs, threads compile for `device` each kernel that `rehearse` launches on the meta device."""
    if device.type != "cuda" or runtime.backend_name(device) != "triton":
        yield
        return
    from triton import AsyncCompileMode

    with _Compilers(device) as pool, ExitStack() as stack:
        # The mode gets a context of its own, since Triton 3.6 leaves it on if Ctrl-C interrupts the wait at its end.
        # A kernel that fails in it is compiled again when it is launched, and raises then.
        context = copy_context()
        context.run(stack.enter_context, AsyncCompileMode(pool, ignore_errors=True))
        _let_meta_stand_for(device)
        try:
            context.run(rehearse)
        finally:
            _let_meta_stand_for(None)
        yield
        pool.cache_launchers()


def _let_meta_stand_for(device: torch.device | None) -> None:
    tiles.META_STANDS_FOR = device
    tiles.platform.cache_clear()
