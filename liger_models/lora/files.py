"""Loads a model's LoRA adapters from PEFT's files, and saves them there."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from liger_models.architectures.adaptable import Adaptable
from liger_models.architectures.token_rows import TokenRows
from liger_models.lora import adaptable, add_lora, checked_token_indices, matrices, token_rows, token_tables
from liger_models.model import Model
from liger_models.weights import adapters, writing
from liger_models.weights.reading import INDEX_FILE, SINGLE_FILE, Stored


def factors(model: Model) -> dict[str, nn.Parameter]:
    """The adapters' parameters, by name: the LoRA factors and any token rows."""
    ends = "_lora_A", "_lora_B", adapters.ROWS_PARAMETER
    return {name: value for name, value in model.named_parameters() if name.endswith(ends)}


def attach(model: Model, adapter: adapters.StoredAdapter) -> None:
    """Adds adapters to the matrices that the file has factors for, with the file's ranks and scales."""
    stored = adapter.factors(_shapes(model), model.config.model_type)
    paths = dict.fromkeys(path for path, _ in stored)
    r, alpha, dropout = (adapter.options[name] for name in ("r", "lora_alpha", "lora_dropout"))
    add_lora(model, r, alpha * r**0.5 if adapter.options.get("use_rslora") else alpha, dropout, list(paths))
    for path, module, name in matrices(model):
        if (path, "A") in stored:
            owner = adaptable(module)
            rank, scale = adapter.rank_and_scale(path, stored[path, "A"], model.config.layout)
            owner.add_adapter(name, rank, scale, dropout, owner.part(name, "lora_A").dtype, False)
    tables = token_tables(model)
    for path, (ids, _) in adapter.token_rows(tables, model.config.model_type).items():
        tables[path].token_rows = TokenRows(tables[path], checked_token_indices(model, ids))
    assert model.lora is not None
    tokens = dict.fromkeys(token for _, _, rows in token_rows(model) for token in rows.indices)
    model.lora = replace(model.lora, trainable_token_indices=tuple(tokens))


def read(model: Model, adapter: adapters.StoredAdapter) -> dict[str, Stored]:
    """The file's factors and token rows, by their parameters' names."""
    shapes, rows = _shapes(model), adapter.token_rows(token_tables(model), model.config.model_type)
    if model.config.tie_word_embeddings and "lm_head" in rows:
        raise ValueError(
            f"The trainable_token_indices of {adapter.source} give a tied head other rows than the embedding. "
            "Only PEFT can run this adapter."
        )
    return {path + adapters.ROWS_PARAMETER: tensor for path, (_, tensor) in rows.items()} | {
        f"{path}{'.weight' if len(shapes[path]) == 2 else ''}_lora_{letter}": tensor
        for (path, letter), tensor in adapter.factors(shapes, model.config.model_type).items()
    }


def initialize(model: Model) -> dict[str, Stored]:
    """Initial values as `add_lora` gives them. Each is made whole on the CPU, so sharding does not change it."""
    tokens = model.lora.trainable_token_indices if model.lora else ()
    if tokens and not (model.config.tie_word_embeddings or hasattr(model.lm_head, "token_rows")):
        model.lm_head.token_rows = TokenRows(model.lm_head, tokens)  # the checkpoint's tensors have untied it
    initial = {}
    for name, parameter in factors(model).items():
        if name.endswith(adapters.ROWS_PARAMETER):
            compute = partial(_table_rows, model.get_submodule(name.removesuffix(adapters.ROWS_PARAMETER)))
        else:
            bound = parameter.shape[-1] ** -0.5 if name.endswith("A") else 0.0
            compute = partial(_uniform, parameter.shape, bound, int(torch.randint(2**62, ())))
        initial[name] = Stored.computed(name, parameter.shape, "F32", compute)
    return initial


def _uniform(shape: torch.Size, bound: float, seed: int) -> Tensor:
    return torch.empty(shape).uniform_(-bound, bound, generator=torch.Generator().manual_seed(seed))


def _table_rows(table: Any) -> Tensor:
    """Token rows start as copies of their table's. A module's weight is loaded before its children's."""
    return table.token_rows.rows_in(writing.gathered(table.weight))


def write(model: Model, staging: Path, tensors: writing.Tensors) -> None:
    """Writes the adapter's two files into a folder's staging folder."""
    assert model.lora is not None
    if any((staging.parent / name).exists() for name in (SINGLE_FILE, INDEX_FILE)):
        raise ValueError(f"{staging.parent} holds a whole model, which an adapter would hide. Choose another folder.")
    adapted = {
        path: (module.part(name, "lora_A").shape[-2], module.lora_scales[name])
        for path, module, name in matrices(model)
        if isinstance(module, Adaptable) and name in module.lora_scales
    }
    lora, layout = model.lora, model.config.layout
    options = adapters.to_options(adapted, _shapes(model), layout, lora.r, lora.lora_alpha, lora.lora_dropout)
    options |= {"base_model_name_or_path": model.name_or_path, "revision": model.revision}
    if tokens := {path.rpartition(".")[2]: list(rows.indices) for path, _, rows in token_rows(model)}:
        options["trainable_token_indices"] = tokens
    writing.write_tensors(staging / adapters.WEIGHTS_FILE, adapters.to_disk(tensors, adapted, layout))
    writing.write_json(staging / adapters.CONFIG_FILE, options)


def _shapes(model: Model) -> adapters.Shapes:
    return {
        path: module.matrix_shape(name) if isinstance(module, Adaptable) else tuple(module.weight.shape)
        for path, module, name in matrices(model)
    }
