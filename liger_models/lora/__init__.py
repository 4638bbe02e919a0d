"""LoRA adapters and four-bit base weights. Everything here also works on a model on the meta device."""

import operator
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

import torch
from torch import Tensor, nn

from liger_models.architectures.adaptable import Adaptable, AdaptedLinear, LoraSettings
from liger_models.architectures.experts import Experts
from liger_models.architectures.token_rows import TokenRows
from liger_models.kernels.matmul.dequantize import NF4_BLOCK, quantize_nf4
from liger_models.model import Model
from liger_models.weights.limits import LIMITS

AnyModel = TypeVar("AnyModel", bound=Model)


def matrices(model: Model) -> Iterator[tuple[str, nn.Linear | Experts, str]]:
    """Every matrix that can be adapted: its path as PEFT names it, its module, and its parameter's name.

    The path is a module's for a projection (`...q_proj`), and a parameter's for experts (`...experts.down_proj`).
    """
    for path, module in model.named_modules():
        if isinstance(module, nn.Linear):
            yield path, module, "weight"
        elif isinstance(module, Experts):
            for name in module.MATRICES:
                yield f"{path}.{name}", module, name


def decoder_matrices(model: Model) -> Iterator[tuple[str, nn.Linear | Experts, str]]:
    """The decoder's projections and experts: not the head, a router or a vision tower."""
    inside = set(model.model.decoder.modules())
    return (found for found in matrices(model) if found[1] in inside and found[0].endswith("_proj"))


def token_tables(model: Model) -> dict[str, nn.Module]:
    """The embedding and the head, by their paths, in that order."""
    tables = model.get_input_embeddings(), model.lm_head
    return {path: module for path, module in model.named_modules() if module in tables}


def token_rows(model: Model) -> Iterator[tuple[str, nn.Module, TokenRows]]:
    """The embedding and the head, if they have token rows: each one's path, its module, and those rows."""
    for path, table in token_tables(model).items():
        if isinstance(rows := getattr(table, "token_rows", None), TokenRows):
            yield path, table, rows


def checked_token_indices(model: Model, indices: Iterable[int]) -> tuple[int, ...]:
    ids, size = tuple(map(operator.index, indices)), model.config.text.vocab_size
    if len(set(ids)) < len(ids) or not all(0 <= token < size for token in ids):
        raise ValueError(f"trainable_token_indices must be distinct token ids below {size:,}, not {list(ids)}")
    return ids


def adaptable(module: nn.Linear | Experts) -> Adaptable:
    return module if isinstance(module, Experts) else AdaptedLinear.convert(module)


def add_lora(
    model: AnyModel,
    r: int = 16,
    lora_alpha: float | None = None,
    lora_dropout: float = 0.0,
    target_modules: Sequence[str] | None = None,
    trainable_token_indices: Iterable[int] = (),
) -> AnyModel:
    """Freezes `model` and adds adapters of rank `r`, scaled by `lora_alpha / r`; `lora_alpha` defaults to `2 * r`.

    `target_modules` are ends of paths, such as `q_proj` or `experts.down_proj`. By default, or with `all-linear`,
    every projection and expert of the decoder is adapted. Adapters have the model's dtype. The tokens in
    `trainable_token_indices` get trainable rows in the embedding and in the head.
    """
    if model.lora is not None:
        raise ValueError("this model already has LoRA adapters; merge them first")
    if r < 1 or not 0 <= lora_dropout < 1:
        raise ValueError(f"LoRA needs r of at least 1 and lora_dropout in [0, 1), not {r} and {lora_dropout}")
    if r > LIMITS["r"]:
        raise ValueError(f"LoRA needs r of at most {LIMITS['r']:,}, not {r:,}")
    names = [target_modules] if isinstance(target_modules, str) else list(target_modules or ["all-linear"])
    targets = {found[0]: found for found in decoder_matrices(model)} if "all-linear" in names else {}
    every = list(matrices(model))
    for name in (name for name in names if name != "all-linear"):
        matched = {found[0]: found for found in every if f".{found[0]}".endswith(f".{name}")}
        if not matched:
            known = sorted({found[0].rpartition(".")[2] for found in every})
            raise ValueError(f"LoRA target {name!r} matches nothing; this model has {', '.join(known)}")
        targets |= matched
    tokens = checked_token_indices(model, trainable_token_indices)
    if tokens and "lm_head" in targets:
        raise ValueError("trainable_token_indices do not go with an adapter on lm_head, which trains every token's row")

    alpha = 2 * r if lora_alpha is None else lora_alpha
    model.requires_grad_(False)
    for _, module, name in targets.values():
        stored = getattr(module, name)
        dtype = stored.dtype if stored.is_floating_point() else model.dtype
        adaptable(module).add_adapter(name, r, alpha / r, lora_dropout, dtype, False)
    if tokens:
        model.get_input_embeddings().token_rows = TokenRows(model.get_input_embeddings(), tokens)
        if not model.config.tie_word_embeddings:
            model.lm_head.token_rows = TokenRows(model.lm_head, tokens)
    model.lora = LoraSettings(r, alpha, lora_dropout, tuple(targets), tokens)
    return model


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
        yield
    finally:
        for module, scales in kept:
            module.lora_scales = scales
        for rows in enabled:
            rows.enabled = True


def check_mergeable(model: Model) -> None:
    if model.lora is None:
        raise ValueError("this model has no LoRA adapters to merge")
    if "lm_head" in model.lora.target_modules and model.config.tie_word_embeddings:
        raise ValueError("an adapter on a head that is tied to the embedding cannot be merged")


@torch.no_grad()
def merged_parameters(module: nn.Module, path: str, dtype: torch.dtype) -> dict[str, Tensor]:
    """The parameters of the module at `path`, without its children's, as `merge_lora` would leave them."""
    parameters: dict[str, Tensor] = {name: value.detach() for name, value in module.named_parameters(recurse=False)}
    if isinstance(module, Adaptable):
        for name in module.MATRICES:
            dense = _merged_matrix(module, path, name, dtype)
            if dense is not None:
                parameters[name] = dense.mT if module.transposed else dense
            for part in ("scales", "lora_A", "lora_B"):
                parameters.pop(f"{name}_{part}", None)
    if isinstance(rows := getattr(module, "token_rows", None), TokenRows):
        parameters["weight"] = rows.write_into(parameters["weight"].clone())
    return parameters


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
    """
    check_mergeable(model)
    for path, module in model.named_modules():
        if isinstance(module, Adaptable):
            for name in module.MATRICES:
                if (dense := _merged_matrix(module, path, name, model.dtype)) is not None:
                    module.set_matrix(name, dense)
                    module.remove_adapter(name)
    for _, table, rows in token_rows(model):
        rows.write_into(table.get_parameter("weight"))
        del table.token_rows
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
