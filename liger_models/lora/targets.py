"""Which matrices, modules and token rows of a model the names in a LoRA config stand for."""

import operator
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence

from torch import nn

from liger_models.architectures.adaptable import Adaptable
from liger_models.architectures.experts import Experts
from liger_models.lora.vocabulary import table_changes
from liger_models.model import Model
from liger_models.weights.adapters import ROUTERS
from liger_models.weights.fused_qkv import PROJECTIONS
from liger_models.weights.layouts import MAKERS_INTERNVL

Matrix = tuple[str, nn.Linear | Adaptable, str]

ALL_LINEAR = "all-linear"
# In transformers 4 these families' experts and routers were nn.Linear, so PEFT's all-linear still takes them.
_ONCE_LINEAR = ("qwen3_moe", "qwen3_next", "hunyuan_v1_moe", "mixtral")
# A delta-rule layer's `a` and `b` are left out. They are thin, and set how much it forgets, so servers keep them exact.
PROJECTION = re.compile(r"((?<!\.[ab])_proj|\.in_proj_(qkv|z|qkvz))$")


def matrices(model: Model) -> Iterator[Matrix]:
    """Every matrix that can be adapted: its path as PEFT names it, its module, and its parameter's name.

    The path is a module's for a projection (`...q_proj`), and a parameter's for experts (`...experts.down_proj`).
    """
    for path, module in model.named_modules():
        if isinstance(module, Experts):
            for name in module.MATRICES:
                yield f"{path}.{name}", module, name
        elif isinstance(module, nn.Linear | Adaptable):
            yield path, module, "weight"


def decoder_matrices(model: Model) -> Iterator[Matrix]:
    """The decoder's projections and experts: not the head, a router, a scalar gate or a vision tower."""
    inside = set(model.model.decoder.modules())
    return (found for found in matrices(model) if found[1] in inside and PROJECTION.search(found[0]))


def find_targets(model: Model, names: Sequence[str]) -> dict[str, Matrix]:
    """The matrices, by path, that `target_modules` names. No names stand for `decoder_matrices`."""
    every = list(matrices(model))
    targets = {} if names else {found[0]: found for found in decoder_matrices(model)}
    for name in names:
        matched = {found[0]: found for found in every if is_named(model, found, name)}
        if not matched:
            known = sorted({found[0].rpartition(".")[2] for found in every})
            raise ValueError(f"LoRA target {name!r} matches nothing; this model has {', '.join(known)}")
        targets |= matched
    return targets


def is_named(model: Model, matrix: Matrix, name: str) -> bool:
    path, module, _ = matrix
    if name != ALL_LINEAR:
        return f".{path}".endswith(f".{name}")
    if _is_parameter_in_peft(matrix):
        return model.config.model_type in _ONCE_LINEAR
    return isinstance(module, nn.Linear) and path.startswith("model.")  # which leaves out the heads


def _is_parameter_in_peft(matrix: Matrix) -> bool:
    return isinstance(matrix[1], Experts) or matrix[0].endswith(ROUTERS)


def find_modules(model: Model, names: Sequence[str]) -> list[str]:
    """The paths of the modules that `modules_to_save` names, without those that lie inside another of them."""
    every = [path for path, module in model.named_modules() if path and list(module.parameters())]
    for name in names:
        if not any(f".{path}".endswith(f".{name}") for path in every):
            raise ValueError(f"modules_to_save has {name!r}, which is the name of no module with weights in this model")
    found = [path for path in every if any(f".{path}".endswith(f".{name}") for name in names)]
    return [path for path in found if not path.startswith(tuple(f"{outer}." for outer in found))]


def token_tables(model: Model) -> dict[str, nn.Module]:
    """The embedding and the head, by their paths, in that order."""
    tables = model.get_input_embeddings(), model.lm_head
    return {path: module for path, module in model.named_modules() if module in tables}


def check_dora(model: Model, targets: Mapping[str, Matrix], has_token_rows: bool) -> None:
    """Refuses what PEFT's format could not hold."""
    if path := next((path for path, found in targets.items() if _is_parameter_in_peft(found)), None):
        raise ValueError(
            f"DoRA does not apply to experts and routers, such as {path}, here or in PEFT. Name the target modules, "
            "as in q_proj k_proj v_proj o_proj."
        )
    if has_token_rows and model.config.tie_word_embeddings and "lm_head" in targets:
        raise ValueError("trainable token rows do not go with DoRA on a tied lm_head; put it in modules_to_save")
    in_tower = [path.rpartition(".")[2] for path in targets if ".vision_tower." in path]
    if model.config.layout == MAKERS_INTERNVL and len({in_tower.count(name) for name in PROJECTIONS}) > 1:
        raise ValueError("this vision tower stores q_proj, k_proj and v_proj as one matrix, so DoRA needs all three")


def is_inside(path: str, modules: Iterable[str]) -> bool:
    return f"{path}.".startswith(tuple(f"{module}." for module in modules))


def tokens_by_table(
    model: Model, given: Iterable[int] | Mapping[str, Iterable[int]] | None, trained: Sequence[str]
) -> dict[str, tuple[int, ...]]:
    """The path of the embedding or the head -> the tokens that get rows there. A `trained` table needs none."""
    embedding, head = token_tables(model)
    free = [path for path in (embedding, head) if not is_inside(path, trained)]
    asked: dict[str, Iterable[int]] = {}
    if isinstance(given, Mapping):
        for name, ids in given.items():
            if (path := next((path for path in free if f".{path}".endswith(f".{name}")), None)) is None:
                raise ValueError(
                    f"trainable_token_indices names {name!r}, but only embed_tokens and lm_head can have token rows, "
                    "and only if they are not among target_modules or modules_to_save"
                )
            asked[path] = ids
    else:
        asked = dict.fromkeys(free, sorted(table_changes(model).new_rows) if given is None else list(given))
    tokens, size = {path: tuple(map(operator.index, ids)) for path, ids in asked.items()}, model.config.text.vocab_size
    for ids in tokens.values():
        if len(set(ids)) < len(ids) or not all(0 <= token < size for token in ids):
            raise ValueError(f"trainable_token_indices must be distinct token ids below {size:,}, not {list(ids)}")
    if model.config.num_labels or (model.config.tie_word_embeddings and tokens.get(head) == tokens.get(embedding)):
        tokens.pop(head, None)  # it follows the embedding's
    return {path: ids for path, ids in tokens.items() if ids}
