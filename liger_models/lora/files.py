"""Loads a model's LoRA adapters from PEFT's files, and saves them there."""

from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from liger_models.architectures.adaptable import FACTORS, Adaptable, row_norms
from liger_models.architectures.token_rows import TokenRows
from liger_models.kernels.matmul.dequantize import dequantize
from liger_models.lora import adaptable, add_lora, saved, token_rows
from liger_models.lora.targets import matrices, token_tables
from liger_models.lora.vocabulary import renew_rows, table_changes
from liger_models.model import Model
from liger_models.weights import adapters, writing
from liger_models.weights.reading import INDEX_FILE, SINGLE_FILE, Stored


def factors(model: Model) -> dict[str, nn.Parameter]:
    """All that a saved adapter holds, by name: `own_parameters`, and any frozen table that is not the base's."""
    return own_parameters(model) | {f"{path}.weight": table.weight for path, table in _changed_tables(model).items()}


def own_parameters(model: Model) -> dict[str, nn.Parameter]:
    """The LoRA factors, DoRA's magnitudes, any token rows, and the parameters of `modules_to_save`."""
    ends = *(f"_{part}" for part in FACTORS), adapters.ROWS_PARAMETER
    every = dict(model.named_parameters(remove_duplicate=False))
    return {name: x for name, x in model.named_parameters() if name.endswith(ends) or name + saved.BASE in every}


def _changed_tables(model: Model) -> dict[str, Any]:
    """The embedding or the head, if neither the base nor `own_parameters` has all of its rows."""
    changes, changed = table_changes(model), {}
    for path, table in token_tables(model).items():
        covered = getattr(getattr(table, "token_rows", None), "indices", ())
        is_alias = table is model.lm_head and table.weight is model.get_input_embeddings().weight
        if (changes.replaced or changes.new_rows.keys() - covered) and not (is_alias or saved.is_saved(table)):
            changed[path] = table
    return changed


def attach(model: Model, adapter: adapters.StoredAdapter) -> None:
    """Gives the model the vocabulary and the adapters that the file has tensors for, with its ranks and scales."""
    options, kind, tables = adapter.options, model.config.model_type, list(token_tables(model))
    tokens = {path: ids for path, (ids, _) in adapter.token_rows(tables, kind).items()}
    renew_rows(model, adapter.vocab_size(tables, kind, model.config.text.vocab_size), {})
    stored = adapter.factors(_shapes(model), kind)
    shape = options["r"], options["lora_alpha"], options["lora_dropout"], list(dict.fromkeys(x for x, _ in stored))
    variant: dict[str, Any] = {x: bool(options.get(x)) for x in ("use_rslora", "use_dora", "ensure_weight_tying")}
    whole = adapter.saved_modules(tables, kind, dict(model.named_parameters(remove_duplicate=False)))
    add_lora(model, *shape, tokens, modules_to_save=whole, **variant)
    for path, module, name in matrices(model):
        if (path, "A") in stored and name in (owner := adaptable(module)).lora_scales:
            rank, scale = adapter.rank_and_scale(path, stored[path, "A"], model.config.layout)
            owner.add_adapter(name, rank, scale, owner.lora_dropout, owner.part(name, "lora_A").dtype, owner.use_dora)


def read(model: Model, adapter: adapters.StoredAdapter) -> tuple[dict[str, Stored], dict[str, Stored]]:
    """The file's tensors by their parameters' names: those for `own_parameters`, and any frozen tables."""
    shapes, kind, tables = _shapes(model), model.config.model_type, token_tables(model)
    own = adapter.whole_tensors(kind)
    frozen = {path: table for path, table in tables.items() if not saved.is_saved(table)}
    copies = {name: own.pop(name) for path in frozen if (name := f"{path}.weight") in own}
    if model.config.tie_word_embeddings:
        own.pop("lm_head.weight", None)
    for path, (_, tensor) in adapter.token_rows(tables, kind).items():
        if hasattr(tables[path], "token_rows"):  # a tied head may repeat the embedding's
            own[path + adapters.ROWS_PARAMETER] = tensor
    for (path, part), tensor in adapter.factors(shapes, kind).items():
        own[f"{path}{'.weight' if len(shapes[path]) == 2 else ''}_lora_{part}"] = tensor
    return own, copies


def initialize(model: Model) -> dict[str, Stored]:
    """Initial values as `add_lora` gives them. Each is made whole, so sharding does not change it."""
    initial = {}
    for name, parameter in own_parameters(model).items():
        owner: Any = model.get_submodule(name.rpartition(".")[0].removesuffix(".token_rows"))
        if name.endswith(adapters.ROWS_PARAMETER):
            compute = partial(_table_rows, owner)
        elif name.endswith("_lora_magnitude"):
            compute = partial(_magnitude, owner, parameter.dtype)
        elif name.endswith(("_lora_A", "_lora_B")):
            compute = partial(_draw, owner, name[-1], parameter.shape, int(torch.randint(2**62, ())))
        else:
            continue  # a module that is trained whole starts as the base's
        initial[name] = Stored.computed(name, parameter.shape, "F32", compute)
    return initial


def untie_token_rows(model: Model) -> None:
    """For a head that its checkpoint's tensors have untied, so that it no longer follows the embedding's rows."""
    rows, head = getattr(model.get_input_embeddings(), "token_rows", None), model.lm_head
    if rows and not (hasattr(head, "token_rows") or getattr(head, "lora_scales", None)):
        head.token_rows = TokenRows(head, rows.indices)


def _draw(owner: Adaptable, letter: str, shape: torch.Size, seed: int) -> Tensor:
    return owner.initialize(letter, torch.empty(shape), torch.Generator().manual_seed(seed))


def _magnitude(owner: Any, dtype: torch.dtype) -> Tensor:
    """DoRA starts from the norms of the matrix as it is held, which is loaded before its adapter."""
    matrix = writing.gathered(owner.weight)
    if owner.weight_scales is not None:
        matrix = dequantize(matrix, writing.gathered(owner.weight_scales), dtype)
    return row_norms(matrix.mT if owner.transposed else matrix)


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
    options = adapters.to_options(adapted, _shapes(model), layout, lora)
    options |= {"base_model_name_or_path": model.name_or_path, "revision": model.revision}
    rows = {path: found for path, _, found in token_rows(model)}
    if rows:
        options["trainable_token_indices"] = {path.rpartition(".")[2]: list(x.indices) for path, x in rows.items()}
    # PEFT holds a frozen table inside the layer that it puts in the table's place.
    wrappers = dict.fromkeys(adapted, "base_layer") | dict.fromkeys(rows, "token_adapter.base_layer")
    on_disk = adapters.to_disk(tensors, adapted, layout, wrappers)
    if model.config.num_labels:
        options["task_type"] = "SEQ_CLS"
        options["modules_to_save"] = [name for name in options["modules_to_save"] if name != "lm_head"]
    elif model.config.tie_word_embeddings and saved.is_saved(model.lm_head):
        options["ensure_weight_tying"] = True
        embedding = next(tensor for key, tensor in on_disk.items() if key.endswith("embed_tokens.weight"))
        on_disk[f"{adapters.PREFIX}lm_head.weight"] = embedding.clone()
    writing.write_tensors(staging / adapters.WEIGHTS_FILE, on_disk)
    writing.write_json(staging / adapters.CONFIG_FILE, options)


def _shapes(model: Model) -> adapters.Shapes:
    return {
        path: module.matrix_shape(name) if isinstance(module, Adaptable) else tuple(module.weight.shape)
        for path, module, name in matrices(model)
    }
