"""Dividing a decoding step's keys into splits of like size, on the host."""

import numpy as np

_SMALLEST = 128  # keys in a split
_OPEN_END = 2**30  # a row's last split takes the keys that come after the plan was made


def most_parts(rows: int) -> int:
    """The splits that one row may be in. Few rows need more, to fill the GPU."""
    return 32 if rows <= 16 else 8


def most_splits(rows: int, wanted: int) -> int:
    """What `plan_splits` returns at most: one for each row and each pair of rows, and `wanted` more."""
    return min(rows * most_parts(rows), rows + rows // 2 + wanted)


def plan_splits(
    lengths: np.ndarray,
    starts: np.ndarray,
    groups: np.ndarray,
    shared: np.ndarray,
    *,
    window: int | None,
    tile: int,
    wanted: int,
    parts: int,
) -> tuple[np.ndarray, np.ndarray]:
    """The `splits` of a `DecodePlan`, about `wanted` of them and the largest first, and its `parts`.

    Adjacent rows with one number in `groups` have the same pages for their first `shared` keys, and up to `tile` of
    them read those together. No row is in more than `parts` splits. The plan stays right as the rows grow.
    """
    rows = np.arange(len(lengths))
    group_start = np.maximum.accumulate(np.where(np.diff(groups, prepend=-1) != 0, rows, 0))
    leaders = np.flatnonzero((rows - group_start) % tile == 0)
    sizes, oldest = np.diff(leaders, append=len(rows)), np.maximum(lengths + 1 - (window or _OPEN_END), 0)
    tile_oldest = np.minimum.reduceat(oldest, leaders)
    sharing = (sizes > 1) & (shared[leaders] > tile_oldest)
    in_tile = np.repeat(sharing, sizes)

    # The ranges to divide: each tile's shared keys, then each row's own.
    tiles = leaders[sharing]
    first_row, count = np.concatenate([tiles, rows]), np.concatenate([sizes[sharing], np.ones_like(rows)])
    low = np.concatenate([tile_oldest[sharing], np.maximum(oldest, shared * in_tile)])
    high = np.concatenate([shared[tiles], lengths])
    target = max(_SMALLEST, -(-int((high - low).sum()) // wanted))
    pieces = np.clip(-(-(high - low) // target), 1, np.where(in_tile[first_row], parts // 2, parts))
    before = np.zeros_like(leaders)
    before[sharing] = pieces[: len(tiles)]
    before = np.repeat(before, sizes)  # a row's own parts follow its shared ones

    owner = np.repeat(np.arange(len(pieces)), pieces)
    piece = np.arange(len(owner)) - (pieces.cumsum() - pieces)[owner]
    width = (-(-(high - low) // (pieces * 64)) * 64)[owner]
    begin, is_own = low[owner] + piece * width, owner >= len(tiles)
    end, row = np.minimum(begin + width, high[owner]), first_row[owner]
    order = np.argsort(begin - end, kind="stable")
    is_last = is_own & (piece == pieces[owner] - 1)
    begin, end = np.minimum(begin, high[owner]), np.where(is_last, _OPEN_END, end)
    splits = np.stack([row, count[owner], starts[row], begin, end, piece + before[row] * is_own], 1)
    return splits[order], before + pieces[len(tiles) :]
