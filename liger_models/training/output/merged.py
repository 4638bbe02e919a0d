"""A run's merged model, read back a layer at a time, since a four-bit or sharded model may not fit whole."""

from pathlib import Path

import torch
from torch import nn

from liger_models.loading import from_hub
from liger_models.model import Model
from liger_models.weights import filling
from liger_models.weights.checkpoint import Checkpoint
from liger_models.weights.hub import Source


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
