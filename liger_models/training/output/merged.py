"""A run's merged model, written and read back in pieces, since a four-bit or sharded model may not fit whole."""

from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import torch
from torch import nn

from liger_models.export import Export
from liger_models.loading import from_hub
from liger_models.model import Model
from liger_models.training.parallel import Ranks
from liger_models.weights import filling
from liger_models.weights.checkpoint import Checkpoint
from liger_models.weights.hub import Source

POLL_SECONDS = 10


def write_merged(adapter: Path, target: Path, dtype: str | None, ranks: Ranks) -> list[str]:
    """Does what `liger-models export` does, on rank 0, and returns its report. All ranks call this."""

    def write() -> list[str]:
        return Export(adapter, dtype=dtype).write(target) if ranks.rank == 0 else []

    if not ranks.sharded:
        return write()
    # A large model takes longer than a collective may wait, so the ranks meet every few seconds.
    with ThreadPoolExecutor(1) as pool:
        writing = pool.submit(write)
        while ranks.max(len(wait([writing], POLL_SECONDS).not_done)):
            pass
    return ranks.on_first(writing.result)


def layer_by_layer(folder: Path, dtype: torch.dtype, device: torch.device) -> Model:
    """The model in `folder`, for inference. Each layer's weights are read when it runs, and freed afterwards."""
    model, tensors = from_hub(folder, dtype=dtype, device="meta"), Checkpoint(Source(folder)).tensors
    paths = {module: path for path, module in model.named_modules()}

    def load(block: nn.Module, _: object) -> None:
        filling.fill(filling.stored_tensors(block, paths[block]), tensors, device)

    def free(block: nn.Module, *_: object) -> None:
        block.to("meta")

    in_blocks = {x for block in model.blocks() for x in filling.stored_tensors(block).values()}
    filling.fill({name: x for name, x in filling.stored_tensors(model).items() if x not in in_blocks}, tensors, device)
    for block in model.blocks():
        block.register_forward_pre_hook(load)
        block.register_forward_hook(free)
    return model
