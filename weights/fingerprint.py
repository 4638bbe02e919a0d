"""Tells whether stored weights have changed, from a small part of them. No device, dtype or sharding affects it."""

import hashlib
from collections.abc import Mapping

import torch

from liger_models.weights.reading import CPU, Stored

_SAMPLE = 1024  # values of each tensor
_ROWS_AT_ONCE, _COLUMNS = 4096, 16  # of the embedding


def fingerprint(tensors: Mapping[str, Stored]) -> str:
    """Hashes each tensor's middle row, and the start of every row of the embedding, where rows are trained singly."""
    rows, embedding = [], hashlib.sha256()
    for key, tensor in tensors.items():  # file by file
        if tensor.shape:
            middle, count = tensor.shape[0] // 2, _SAMPLE if len(tensor.shape) == 1 else 1
            values = _rows(tensor, middle, count).flatten()[:_SAMPLE]
            rows.append(hashlib.sha256(key.encode() + values.numpy().tobytes()).digest())
        if key.endswith("embed_tokens.weight"):
            for start in range(0, tensor.shape[0], _ROWS_AT_ONCE):
                embedding.update(_rows(tensor, start, _ROWS_AT_ONCE)[:, :_COLUMNS].numpy().tobytes())
    return hashlib.sha256(b"".join(sorted(rows))).hexdigest()[:16] + embedding.hexdigest()[:16]


def matches(recorded: str, found: str) -> bool:
    """Checkpoints of format 1 recorded only the first half."""
    return found.startswith(recorded)


def _rows(tensor: Stored, start: int, count: int) -> torch.Tensor:
    return tensor.read(CPU, torch.float32, start, start + count)
