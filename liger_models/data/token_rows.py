"""Rows that are tokenized already: `input_ids`, with `labels` or with TRL's masks."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from liger_models.data.messages import column_name, from_json, is_null

IGNORED = -100
_MASKS = ("completion_mask", "assistant_masks", "loss_mask")
_BOUNDARIES = ("seq_lengths", "position_ids")
TOKEN_COLUMNS = ("input_ids", "labels", "attention_mask", *_MASKS, *_BOUNDARIES)


def has_tokens(value: Any) -> bool:
    """As in TRL, `input_ids` go before the text that they were made from."""
    cells = (
        (cell for key, cell in value.items() if column_name(key) == "input_ids") if isinstance(value, Mapping) else ()
    )
    return any(not (is_null(cell) or (isinstance(cell, str) and not cell)) for cell in cells)


def token_documents(row: Mapping[str, Any], completion_only: bool) -> list[tuple[np.ndarray, np.ndarray]]:
    """The ids of each document in the row, without padding, and which of them are trained."""
    if media := sorted(row.keys() & {"pixel_values", "image_grid_thw"}):
        raise ValueError(f"a row of `input_ids` cannot have `{media[0]}`. Give `messages` and `images` instead.")
    ids = _integers(row, "input_ids")
    if len(wrong := np.flatnonzero((ids < 0) | (ids >= 2**31))):
        raise ValueError(f"`input_ids` has {ids[wrong[0]]} at position {wrong[0]}, which is no token's id.")
    kept = _mask(row, "attention_mask", len(ids))
    if np.count_nonzero(np.diff(np.flatnonzero(kept)) > 1):
        raise ValueError("`attention_mask` has a 0 between its ones. Only padding at the ends can be masked.")
    trained = _trained(row, ids, kept, completion_only)
    pieces = np.split(np.flatnonzero(kept), _starts(row, kept))
    return [(ids[places], trained[places] & (np.arange(len(places)) > 0)) for places in pieces]


def _trained(row: Mapping[str, Any], ids: np.ndarray, kept: np.ndarray, completion_only: bool) -> np.ndarray:
    if "labels" not in row:
        masks = [_mask(row, name, len(ids)) for name in _MASKS if completion_only or name != "completion_mask"]
        return np.logical_and.reduce(masks)
    labels = _integers(row, "labels", len(ids))
    if len(wrong := np.flatnonzero((labels != IGNORED) & (labels != ids) & kept)):
        raise ValueError(
            f"`labels` has {labels[wrong[0]]} at position {wrong[0]}, where `input_ids` has {ids[wrong[0]]}. Each "
            f"label should be its own token, or {IGNORED}. Do not shift them: the model does."
        )
    return (labels != IGNORED) & _mask(row, "loss_mask", len(ids))


def _starts(row: Mapping[str, Any], kept: np.ndarray) -> np.ndarray:
    """Where the later documents of a packed row begin, among its tokens that are not padding."""
    if "seq_lengths" in row:
        lengths = _integers(row, "seq_lengths")
        if lengths.sum() != kept.sum() or (lengths < 1).any():
            raise ValueError(f"`seq_lengths` should be above 0 and add up to the row's {kept.sum():,} tokens.")
        return np.cumsum(lengths)[:-1]
    positions = _integers(row, "position_ids", len(kept))[kept] if "position_ids" in row else np.arange(0)
    starts = np.flatnonzero(np.diff(positions) != 1) + 1
    if (positions[starts] != positions[:1]).any():
        raise ValueError("`position_ids` should count up by one, and start again only with a new document.")
    return starts


def _mask(row: Mapping[str, Any], column: str, length: int) -> np.ndarray:
    values = _integers(row, column, length) if column in row else np.ones(length, np.int64)
    if ((values != 0) & (values != 1)).any():
        raise ValueError(f"`{column}` should hold only 0 and 1.")
    return values == 1


def _integers(row: Mapping[str, Any], column: str, length: int | None = None) -> np.ndarray:
    """From a list, an array, a tensor on any device, or a table's JSON text."""
    value = from_json(row[column], f"`{column}`")
    complaint = f"`{column}` should be one list of whole numbers, but is {{!r:.60}}."
    try:
        array = np.array(value.tolist() if hasattr(value, "tolist") else value)
    except (ValueError, RuntimeError):
        raise ValueError(complaint.format(value)) from None
    array = array[0] if array.ndim == 2 and len(array) == 1 else array  # as `return_tensors` gives one text
    is_whole = array.dtype.kind in "biu" or (
        array.dtype.kind == "f" and (array == array.round().clip(-1e15, 1e15)).all()
    )
    if array.ndim != 1 or not is_whole:
        raise ValueError(complaint.format(value))
    if length not in (None, len(array)):
        raise ValueError(f"`{column}` has {len(array):,} values, but `input_ids` has {length:,}.")
    return array.astype(np.int64)
