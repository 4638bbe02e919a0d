"""Pads micro-batches to a few sizes, so that a few CUDA graphs serve them all. Padding changes only rounding."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from liger_models.architectures.layout import IGNORE

_BY_TOKEN = {"input_ids": 0, "position_ids": 0, "shift_labels": IGNORE}  # padding is one-token documents with no label
_BY_SEQUENCE = ("scored", "mask", "old_logprobs", "sampling_logprobs")


def bucket(tokens: int, most: int, per_doubling: int) -> int:
    """The next size from `tokens` on, but no more than `most`. Padding adds about 35% / `per_doubling` on average."""
    step = max(2 ** (tokens.bit_length() - 1) // per_doubling, 16)
    return max(tokens, min(-(-tokens // step) * step, most))


def pad_to_bucket(batch: Mapping[str, Any], most: int, per_doubling: int) -> dict[str, Any]:
    """The sizes depend on this batch alone, so that a resumed run rounds as an unbroken one does."""
    tokens = bucket(batch["input_ids"].numel(), most, per_doubling)
    step = -(-tokens // (32 if batch["input_ids"].numel() == most else per_doubling))  # full batches differ little
    return pad(batch, tokens, min(tokens, max(-(-len(batch["label_index"]) // step), 1) * step), most)


def pad_patches(batch: Mapping[str, Any], per_doubling: int) -> dict[str, Any]:
    """Images of any size get blank patches after them, and at least one empty grid, which stands for those."""
    if "image_grid_thw" not in batch:
        return dict(batch)
    patches, grids = batch["pixel_values"], batch["image_grid_thw"]
    # These sizes multiply those of the tokens, so there are fewer of them.
    count = bucket(len(patches), 2 * len(patches) + 16, min(per_doubling, 4))
    rows = max(2 ** len(grids).bit_length(), 32)
    return {
        **batch,
        "pixel_values": F.pad(patches, (0, 0, 0, count - len(patches))),
        "image_grid_thw": F.pad(grids, (0, 0, 0, rows - len(grids))),
    }


def pad(batch: Mapping[str, Any], tokens: int, labels: int, most: int) -> dict[str, Any]:
    """A batch from `collate` or `SequenceLoader` with that many `tokens` and `labels`.

    Only a batch of the `most` tokens stays as whole rows, since cuDNN plans anew for each shape.
    """
    padded, (rows, length) = dict(batch), batch["input_ids"].shape
    if "position_ids" in batch or rows * length != most:
        padded.setdefault("position_ids", torch.arange(length, device=batch["input_ids"].device).repeat(rows))
        padded |= {name: _pad(padded[name].reshape(1, -1), tokens, value) for name, value in _BY_TOKEN.items()}
    padded["label_index"] = _pad(batch["label_index"], labels, rows * length - 1)  # a last token has no label
    return padded | {name: _pad(batch[name], labels, 0) for name in _BY_SEQUENCE if name in batch}


def _pad(x: Tensor, size: int, value: int) -> Tensor:
    return F.pad(x, (0, size - x.shape[-1]), value=value)
