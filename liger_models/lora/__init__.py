"""LoRA adapters and four-bit or FP8 base weights. Everything here also works on a model on the meta device."""

import dataclasses
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TypeVar

import torch
from torch import Tensor, nn

from liger_models.architectures.adaptable import Adaptable, AdaptedLinear, LoraSettings, lora_scale
from liger_models.architectures.experts import Experts
from liger_models.architectures.token_rows import TokenRows
from liger_models.kernels.matmul.dequantize import NF4_BLOCK, quantize_nf4
from liger_models.kernels.matmul.fp8_frozen import is_held_in_fp8, to_codes
from liger_models.kernels.matmul.fp8_quantize import is_aligned, scale_for
from liger_models.lora import saved
from liger_models.lora.targets import (
    ALL_LINEAR,
    check_dora,
    decoder_matrices,
    find_modules,
    find_targets,
    is_inside,
    is_named,
    matrices,
    token_tables,
    tokens_by_table,
)
from liger_models.lora.vocabulary import TableChanges, set_table_changes
from liger_models.model import Model
from liger_models.weights.limits import LIMITS

AnyModel = TypeVar("AnyModel", bound=Model)


def token_rows(model: Model) -> Iterator[tuple[str, nn.Module, TokenRows]]:
    """The embedding and the head, if they have token rows: each one's path, its module, and those rows."""
    for path, table in token_tables(model).items():
        if isinstance(rows := getattr(table, "token_rows", None), TokenRows):
            yield path, table, rows


def adaptable(module: nn.Linear | Adaptable) -> Adaptable:
    return AdaptedLinear.convert(module) if isinstance(module, nn.Linear) else module


def add_lora(
    model: AnyModel,
    r: int = 16,
    lora_alpha: float | None = None,
    lora_dropout: float = 0.0,
    target_modules: Sequence[str] | None = None,
    trainable_token_indices: Iterable[int] | Mapping[str, Iterable[int]] | None = None,
    *,
    modules_to_save: Sequence[str] | None = None,
    use_rslora: bool = False,
    use_dora: bool = False,
    ensure_weight_tying: bool = False,
) -> AnyModel:
    """Freezes `model` and adds adapters of rank `r`, scaled by `lora_alpha / r`; `lora_alpha` defaults to `2 * r`.

    The arguments are those of PEFT's `LoraConfig`. `target_modules` and `modules_to_save` are ends of paths, such as
    `q_proj` or `experts.down_proj`. By default every projection and expert of the decoder is adapted. Adapters have
    the model's dtype. The tokens in `trainable_token_indices`, by default those that `resize_token_embeddings` added,
    get trainable rows in the embedding and in the head.
    """
    if model.lora is not None:
        raise ValueError("this model already has LoRA adapters; merge them first")
    if r < 1 or not 0 <= lora_dropout < 1:
        raise ValueError(f"LoRA needs r of at least 1 and lora_dropout in [0, 1), not {r} and {lora_dropout}")
    if r > LIMITS["r"]:
        raise ValueError(f"LoRA needs r of at most {LIMITS['r']:,}, not {r:,}")
    names, tables = _listed(target_modules), list(token_tables(model))
    whole = find_modules(model, [*_listed(modules_to_save), *["score"] * bool(model.config.num_labels)])
    keep_tie = model.config.tie_word_embeddings and (ensure_weight_tying or bool(model.config.num_labels))
    if keep_tie and set(whole) & set(tables):
        whole = find_modules(model, [*whole, *tables])
    targets = {path: found for path, found in find_targets(model, names).items() if not is_inside(path, whole)}
    if not targets:
        raise ValueError("every LoRA target is among modules_to_save, so nothing is left to adapt")
    tokens = tokens_by_table(model, trainable_token_indices, [*targets, *whole])
    if tables[0] in tokens and model.config.tie_word_embeddings and is_inside("lm_head", whole):
        whole = find_modules(model, [*whole, tables[0]])  # PEFT cannot load token rows beside a tied head's copy
        del tokens[tables[0]]
    if use_dora:
        check_dora(model, targets, tables[0] in tokens)
    for path, module, name in matrices(model):
        if is_inside(path, whole) and not getattr(module, name).is_floating_point():
            raise ValueError(f"{path} is held in four bits, so it cannot be among modules_to_save")

    alpha = 2 * r if lora_alpha is None else lora_alpha
    model.requires_grad_(False)
    saved.train_whole(model, whole, keep_tie)
    for path, module, name in targets.values():
        stored = getattr(module, name)
        dtype = stored.dtype if stored.is_floating_point() else model.dtype
        # PEFT's all-linear gives the experts' fused gate and up projections the rank of two.
        fused = 1 + (name == "gate_up_proj" and ALL_LINEAR in names and is_named(model, targets[path], ALL_LINEAR))
        scale = lora_scale(fused * r, fused * alpha, use_rslora)
        adaptable(module).add_adapter(name, fused * r, scale, lora_dropout, dtype, use_dora)
    for path, ids in tokens.items():
        table = model.get_submodule(path)
        table.token_rows = TokenRows(table, ids)
    every_token = tuple(dict.fromkeys(token for ids in tokens.values() for token in ids))
    model.lora = LoraSettings(r, alpha, lora_dropout, tuple(targets), every_token, tuple(whole), use_rslora, use_dora)
    return model


def _listed(names: Sequence[str] | None) -> list[str]:
    return [names] if isinstance(names, str) else list(names or ())


@contextmanager
def adapters_off(model: Model) -> Iterator[None]:
    """Inside, `model` computes what its base model does."""
    kept = [(module, module.lora_scales) for module in model.modules() if isinstance(module, Adaptable)]
    enabled = [rows for _, _, rows in token_rows(model) if rows.enabled]
    for module, _ in kept:
        module.lora_scales = {}
    for rows in enabled:
        rows.enabled = False
    try:
        with saved.base_values(model):
            yield
    finally:
        for module, scales in kept:
            module.lora_scales = scales
        for rows in enabled:
            rows.enabled = True


def stays_tied(model: Model) -> bool:
    """Whether the head and the embedding are still one tensor once the adapter is merged."""
    adapted = any(getattr(table, "lora_scales", None) for table in token_tables(model).values())
    apart = (adapted or hasattr(model.lm_head, "token_rows")) and not model.config.num_labels  # whose head is unused
    return model.config.tie_word_embeddings and not apart


def rows_to_merge(model: Model) -> list[tuple[nn.Module, TokenRows]]:
    """Each table with the token rows that it computes with. A tied head follows the embedding's."""
    found = {table: rows for _, table, rows in token_rows(model)}
    if model.config.tie_word_embeddings and (rows := found.get(model.get_input_embeddings())):
        found.setdefault(model.lm_head, rows)
    return list(found.items())


def _merged_matrix(module: Adaptable, path: str, name: str, dtype: torch.dtype) -> Tensor | None:
    """None for a matrix that merging does not change."""
    if name in module.lora_scales:
        return module.merged_matrix(name, seed=zlib.crc32(f"{path}.{name}".encode()))
    return None if module.part(name, "scales") is None else module.matrix(name, dtype)


@torch.no_grad()
def merge_lora(model: AnyModel) -> AnyModel:
    """Folds the adapters and token rows into the weights, which become dense and trainable again.

    Four-bit weights are dequantised, so the result computes what `model` did. 16-bit weights are rounded
    stochastically, with seeds of their own: on one kind of device, a merge always gives the same weights.
    A tied head is untied if the adapter treats it otherwise than the embedding.
    """
    if model.lora is None:
        raise ValueError("this model has no LoRA adapters to merge")
    if holds_fp8(model):
        raise ValueError("this model holds its base in FP8; save the adapter, and merge that onto the original weights")
    embedding, head, token_values = model.get_input_embeddings(), model.lm_head, rows_to_merge(model)
    if not stays_tied(model):
        model.config = dataclasses.replace(model.config, tie_word_embeddings=False)
        if head.weight is embedding.weight:
            head.weight = nn.Parameter(head.weight.clone())
    for table, rows in token_values:
        rows.write_into(table.get_parameter("weight"))
    for _, table, _ in token_rows(model):
        del table.token_rows
    for path, module in model.named_modules():
        saved.drop_base_values(module)
        if isinstance(module, Adaptable):
            for name in module.MATRICES:
                if (dense := _merged_matrix(module, path, name, model.dtype)) is not None:
                    module.set_matrix(name, dense)
                    module.remove_adapter(name)
    model.tie_weights()
    set_table_changes(model, TableChanges())
    model.lora = model.name_or_path = model.revision = None  # it is no longer the checkpoint that it came from
    return model.requires_grad_(True)


def quantize_base(model: Model) -> Model:
    """Stores the decoder's projections and experts as NF4, frozen. What is already in four bits stays as it is."""
    found = [(path, adaptable(module), name) for path, module, name in decoder_matrices(model)]
    found = [(path, owner, name) for path, owner, name in found if owner.part(name, "scales") is None]
    for path, owner, name in found:
        if (inputs := owner.matrix_shape(name)[-1]) % NF4_BLOCK:
            raise ValueError(f"{path} has {inputs} inputs; four-bit weights need a multiple of {NF4_BLOCK}")
    for _, owner, name in found:
        owner.set_quantized(name, *quantize_nf4(owner.matrix(name, model.dtype)))
    return model


def holds_fp8(model: Model) -> bool:
    return any(map(is_held_in_fp8, model.parameters()))


def hold_base_in_fp8(model: Model) -> Model:
    """Rounds the decoder's frozen projections and experts to FP8, once. To train it, call `enable_fp8` as well."""
    for _, module, name in decoder_matrices(model):
        owner = adaptable(module)
        if isinstance(owner, Experts) and not is_aligned(owner.matrix_shape(name)):
            continue
        dense = owner.matrix(name, model.dtype).contiguous()
        scale, owner.decoded_dtype = scale_for(dense.abs().amax()), model.dtype
        owner.set_quantized(name, to_codes(dense, scale), scale.expand(dense.shape[:-1]).contiguous())
    return model
