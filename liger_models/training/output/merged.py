"""A run's merged model, written and read back in pieces, since a four-bit or sharded model may not fit whole."""

from collections import deque
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor, nn

from liger_models.architectures.token_rows import TokenRows
from liger_models.loading import from_config, from_hub
from liger_models.lora import check_mergeable, merged_parameters
from liger_models.model import Model
from liger_models.training.parallel import Ranks, reshard
from liger_models.weights import filling, layouts, writing
from liger_models.weights.checkpoint import Checkpoint
from liger_models.weights.hub import Source

SHARD_BYTES = 2 * 10**9  # one shard at a time waits in host memory


def write_merged(model: Model, target: Path, ranks: Ranks) -> None:
    """Writes the weights that `merge_lora` would give, and the configs. `model` is unchanged. All ranks call this."""
    check_mergeable(model)
    parameters = _parameters(model, model, "")
    dense = from_config(model.config, dtype=model.dtype, device="meta")
    dense.generation_config = model.generation_config
    types = model.config.model_type, model.config.text.model_type

    def write(staging: Path, _: writing.Tensors) -> None:
        on_disk = (entry for name, tensor in parameters for entry in layouts.to_disk(name, tensor, *types))
        writing.write_shards(staging, on_disk, SHARD_BYTES)
        dense.save_config(staging)

    def save() -> None:
        try:
            writing.save(target, {}, write)
        finally:
            if ranks.sharded:
                deque(parameters, maxlen=0)  # the other ranks wait in the remaining gathers

    if ranks.rank != 0:
        deque(parameters, maxlen=0)
    ranks.on_first(save)


def _parameters(model: Model, module: nn.Module, path: str) -> Iterator[tuple[str, Tensor]]:
    """Those of `module` and its children. FSDP2 gathers a layer only while it is being merged."""
    if isinstance(module, TokenRows) or (module is model.lm_head and model.config.tie_word_embeddings):
        return
    if hasattr(module, "unshard"):
        module.unshard()  # type: ignore[operator]
    prefix = f"{path}." if path else ""
    for name, tensor in merged_parameters(module, path, model.dtype).items():
        yield prefix + name, tensor
    for name, child in module.named_children():
        yield from _parameters(model, child, prefix + name)
    reshard(module)


def layer_by_layer(folder: Path, dtype: torch.dtype, device: torch.device) -> Model:
    """The model in `folder`, for inference. Each layer's weights are read when it runs, and freed afterwards."""
    model, tensors = from_hub(folder, dtype=dtype, device="meta"), Checkpoint(Source(folder)).tensors
    paths = {module: path for path, module in model.named_modules()}

    def load(block: nn.Module, _: object) -> None:
        filling.fill(dict(block.named_parameters(paths[block])), tensors, device)

    def free(block: nn.Module, *_: object) -> None:
        block.to("meta")

    in_blocks = {parameter for block in model.blocks() for parameter in block.parameters()}
    filling.fill({name: value for name, value in model.named_parameters() if value not in in_blocks}, tensors, device)
    for block in model.blocks():
        block.register_forward_pre_hook(load)
        block.register_forward_hook(free)
    return model
