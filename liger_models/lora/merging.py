"""An adapter merged into its base's stored tensors, any rows at a time, so that no model is ever held."""

import threading
from collections.abc import Callable, Mapping
from functools import cache, partial

import torch
from torch import Tensor

from liger_models.architectures.adaptable import FACTORS, Adaptable, dora_gain, merged_rows
from liger_models.kernels.matmul.dequantize import dequantize, quantize_nf4
from liger_models.lora import rows_to_merge
from liger_models.lora.saved import BASE
from liger_models.lora.targets import matrices
from liger_models.model import Model
from liger_models.weights import four_bit
from liger_models.weights.reading import CPU, FLOATS, Stored


def merge_stored(model: Model, tensors: Mapping[str, Stored]) -> tuple[dict[str, Stored], dict[str, Stored]]:
    """The base as the adapter was trained on it, and the merged model, unrounded. Both have all of `tensors`' names.

    `model` is on the meta device, and `tensors` hold its parameters, with four-bit matrices dense.
    """
    merged = dict(tensors)
    for key, module, name in four_bit.packed_matrices(model):
        if module.part(name, "scales").is_floating_point():
            merged[key] = _by_rows(tensors[key], partial(_through_nf4, tensors[key], module.transposed, model.dtype))
    base = {name: tensors.get(name + BASE, tensor) for name, tensor in merged.items()}
    paths = {module: path for path, module in model.named_modules()}
    for table, rows in rows_to_merge(model):
        key, values = f"{paths[table]}.weight", tensors[f"{paths[rows]}.weight"]
        merged[key] = _by_rows(merged[key], partial(_with_token_rows, merged[key], rows.indices, values))
    for _, owner, name in matrices(model):
        if isinstance(owner, Adaptable) and name in owner.lora_scales:
            key = f"{paths[owner]}.{name}"
            a, b, magnitude = (tensors.get(f"{key}_{part}") for part in FACTORS)
            assert a and b
            merged[key] = _adapted(merged[key], a, b, magnitude, owner.lora_scales[name], owner.transposed)
    return base, merged


def _by_rows(like: Stored, compute: Callable[[int, int], Tensor]) -> Stored:
    return Stored(like.key, like.shape, like.dtype, lambda out, start: out.copy_(compute(start, start + len(out))))


def _read(tensor: Stored, start: int = 0, stop: int | None = None) -> Tensor:
    return tensor.read(CPU, torch.float32, start, stop)


def _through_nf4(dense: Stored, transposed: bool, dtype: torch.dtype, start: int, stop: int) -> Tensor:
    rows = dense.read(CPU, dtype, start, stop)
    rows = dequantize(*quantize_nf4(rows.mT.contiguous() if transposed else rows), dtype)
    return rows.mT if transposed else rows


def _with_token_rows(table: Stored, tokens: tuple[int, ...], values: Stored, start: int, stop: int) -> Tensor:
    rows, ids = _read(table, start, stop), torch.tensor(tokens)
    inside = (ids >= start) & (ids < stop)
    if inside.any():
        rows[ids[inside] - start] = _read(values).T[inside]
    return rows


def _adapted(matrix: Stored, a: Stored, b: Stored, magnitude: Stored | None, scale: float, transposed: bool) -> Stored:
    """A stored row is an expert, a projection's output, or the embedding's input."""

    def gain(rows: Tensor, start: int = 0, stop: int | None = None) -> Tensor | None:
        if magnitude is None:
            return None
        lengths = magnitude.read(CPU, FLOATS[magnitude.dtype], start, stop)
        return dora_gain(rows, _read(a), _read(b, start, stop), scale, lengths)

    def experts(start: int, stop: int) -> Tensor:
        rows, factors = _read(matrix, start, stop), (_read(a, start, stop), _read(b, start, stop))
        rows = merged_rows(rows.mT if transposed else rows, *factors, scale, None)
        return rows.mT if transposed else rows

    def outputs(start: int, stop: int) -> Tensor:
        rows = _read(matrix, start, stop)
        return merged_rows(rows, _read(a), _read(b, start, stop), scale, gain(rows, start, stop))

    whole_gain = cache(lambda: gain(_read(matrix).T) if magnitude else None)  # its norms run over every token
    lock = threading.Lock()  # or each of an export's threads would read the whole embedding

    def inputs(start: int, stop: int) -> Tensor:
        with lock:
            gains = whole_gain()
        return merged_rows(_read(matrix, start, stop).T, _read(a)[:, start:stop], _read(b), scale, gains).T

    return _by_rows(matrix, experts if len(matrix.shape) == 3 else inputs if transposed else outputs)
