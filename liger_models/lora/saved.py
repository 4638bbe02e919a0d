"""PEFT's `modules_to_save`: modules that are trained whole beside an adapter.

Their parameters keep their names, so every fused path applies. Beside NAME, a frozen NAME_base holds the base's value.
"""

import dataclasses
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from liger_models.model import Model
from liger_models.weights.filling import is_sharded

BASE = "_base"


def train_whole(model: Model, paths: Iterable[str], keep_tie: bool) -> None:
    """As in PEFT, a tied head and embedding come apart unless `keep_tie`. They then share only the base's value."""
    embedding, head = tables = model.get_input_embeddings(), model.lm_head
    for path in paths:
        for module in model.get_submodule(path).modules():
            for name, base in list(module.named_parameters(recurse=False)):
                module.register_parameter(name + BASE, base)
                module.register_parameter(name, nn.Parameter(base.detach().clone()))
    if model.config.tie_word_embeddings and any(map(is_saved, tables)):
        if keep_tie:
            head.weight, head.weight_base = embedding.weight, embedding.weight_base
        else:
            model.config = dataclasses.replace(model.config, tie_word_embeddings=False)


def is_saved(module: nn.Module) -> bool:
    return any(name + BASE in module._parameters for name in module._parameters)


def drop_base_values(module: nn.Module) -> None:
    for name in [name + BASE for name in module._parameters if name + BASE in module._parameters]:
        delattr(module, name)


class _BaseValues(dict[str, Any]):
    """A module's parameters, with NAME read as NAME_base. FSDP2 can still swap in the gathered ones."""

    def __getitem__(self, name: str) -> Any:
        value = super().__getitem__(name)
        # Nothing computes with a shard, and FSDP2's first forward pass adopts whichever it finds under the name.
        return value if is_sharded(value) else self.get(name + BASE, value)


@contextmanager
def base_values(model: Model) -> Iterator[None]:
    """Inside, the modules that are trained whole compute with the base's values. Nothing is copied."""
    saved = model.modules() if model.lora and model.lora.modules_to_save else ()
    modules = [module for module in saved if type(module._parameters) is not _BaseValues and is_saved(module)]
    for module in modules:
        module._parameters = _BaseValues(module._parameters)
    try:
        yield
    finally:
        for module in modules:
            module._parameters = dict(module._parameters.items())
