"""The CUDA graph recorder. Training and decoding launch thousands of short kernels, faster than Python can."""

import functools
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

import torch
from torch import Tensor, nn

from liger_models.architectures.fusion import has_hooks
from liger_models.kernels.runtime import backend_name

T = TypeVar("T")


def can_record(model: nn.Module, device: torch.device) -> bool:
    """A replay would skip hooks, FSDP2's among them."""
    return device.type == "cuda" and backend_name(device) == "triton" and not any(map(has_hooks, model.modules()))


@functools.cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)  # one for all graphs, since cuBLAS keeps a workspace for each stream


class Recorder:
    """Records graphs that share one memory pool. So they replay on one stream, and each may overwrite any's outputs."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._latest: torch.cuda.CUDAGraph | None = None  # which keeps the pool alive

    def warm_up(self, run: Callable[[], T]) -> T:
        """Runs `run` on the capture stream. A first call creates handles and caches, which capture does not allow."""
        main, side = torch.cuda.current_stream(self.device), _capture_stream(self.device)
        side.wait_stream(main)
        try:
            with torch.cuda.stream(side):
                return run()
        finally:
            main.wait_stream(side)

    def record(self, run: Callable[[], T]) -> Callable[[], T]:
        """Returns a function that replays the kernels of `run`, and returns its outputs. Recording runs no kernel."""
        graph, pool = torch.cuda.CUDAGraph(), self._latest.pool() if self._latest else None

        def capture() -> T:
            graph.capture_begin(pool=pool, capture_error_mode="thread_local")
            try:
                outputs = run()
            except BaseException:
                with suppress(RuntimeError):  # a broken capture fails to end, which would hide the cause
                    graph.capture_end()
                raise
            graph.capture_end()
            return outputs

        outputs, self._latest = self.warm_up(capture), graph

        def replay() -> T:
            with torch.cuda.device(self.device):
                graph.replay()
            return outputs

        return replay

    def borrow(self, output: Tensor) -> Tensor:
        """A view of a large output that does not own its memory, so that later recordings can reuse that."""
        storage = output.untyped_storage()
        view = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), output.device, storage.nbytes())
        return output.new_empty(0).set_(view, output.storage_offset(), output.shape, output.stride())

    def release(self) -> None:
        """Frees the pool, once the caller has dropped its replays, and torch's cache, which capture cannot free."""
        self._latest = None
        torch.cuda.synchronize(self.device)
        torch.cuda.empty_cache()

    def pool_exceeds_free_memory(self) -> bool:
        return torch.cuda.mem_get_info(self.device)[0] < self.pool_bytes()

    def pool_bytes(self) -> int:
        """What the pool reserves that torch does not count as allocated."""
        pool = self._latest.pool() if self._latest else None
        segments = [segment for segment in torch.cuda.memory_snapshot() if segment["segment_pool_id"] == pool]
        return sum(segment["total_size"] - segment["allocated_size"] for segment in segments)
