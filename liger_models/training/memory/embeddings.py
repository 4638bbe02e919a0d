"""Frozen embeddings in pinned host memory. A step reads one row for each token, so little crosses the bus."""

import torch
from torch import Tensor

from liger_models.architectures.decoder import TokenEmbedding
from liger_models.model import Model
from liger_models.training.memory.host import pinned


def movable_embeddings(model: Model) -> list[Tensor]:
    """The tables that a step only looks rows up in. A tied head, or DoRA, reads the whole of one."""
    tied = model.get_input_embeddings() if model.config.tie_word_embeddings else None
    tables = [module for module in model.modules() if isinstance(module, TokenEmbedding) and module is not tied]
    return [table.weight for table in tables if not (table.weight.requires_grad or table.use_dora)]


def mapped(host: Tensor, device: torch.device) -> Tensor:
    """`host` as a tensor of `device`. CUDA gives pinned memory one address on both, so any kernel can read it."""
    storage = torch._C._construct_storage_from_data_pointer(host.data_ptr(), device, host.nbytes)
    storage.host = host  # type: ignore[attr-defined]  # which keeps the memory alive
    return torch.empty(0, dtype=host.dtype, device=device).set_(storage, 0, host.shape, host.stride())


def is_mapped(x: Tensor) -> bool:
    return type(x) in (Tensor, torch.nn.Parameter) and hasattr(x.untyped_storage(), "host")


def place_embeddings(model: Model, *, on_host: bool) -> None:
    """Moves the movable tables to the host, or all tables back. They stay CUDA tensors, so no other code can tell."""
    wanted = set(movable_embeddings(model)) if on_host else set()
    for weight in (module.weight for module in model.modules() if isinstance(module, TokenEmbedding)):
        if weight in wanted and weight.is_cuda and not is_mapped(weight):
            if (host := pinned(weight.shape, weight.dtype)) is not None:
                # After such a copy, torch reuses freed pinned memory only once the stream's kernels have run.
                # `model.float()`, for one, frees it while they read it.
                host.copy_(weight, non_blocking=True)
                torch.cuda.synchronize(weight.device)
                weight.data = mapped(host, weight.device)
        elif weight not in wanted and is_mapped(weight):
            copy = weight.detach().clone()
            torch.cuda.synchronize(weight.device)  # before the host's memory is freed
            weight.data = copy
