"""M-RoPE: a token has a time, a row and a column, and each rotated pair turns by one of the three."""

from collections.abc import Sequence

import torch
from torch import Tensor

from liger_models.kernels.layers.rope import rope


def pair_positions(positions: Tensor, section: Sequence[int], pairs: int, *, interleaved: bool = True) -> Tensor:
    """[3, ..., tokens] → [..., tokens, pairs]. `section` says how many pairs take the time, the row and the column.

    Interleaved, they take turns, and time has any that are left. Otherwise they come in three runs.
    """
    if positions.ndim < 2 or len(positions) != 3 or len(section) != 3:
        raise ValueError(f"M-RoPE needs 3 positions and 3 sections, not {tuple(positions.shape)} and {list(section)}")
    if not interleaved and sum(section) != pairs:
        raise ValueError(f"mrope_section {list(section)} must add up to the {pairs} rotated pairs")
    pair, (times, rows, columns) = torch.arange(pairs, device=positions.device), section
    if interleaved:
        by_row, by_column = (pair % 3 == 1) & (pair < 3 * rows), (pair % 3 == 2) & (pair < 3 * columns)
    else:
        by_row, by_column = pair >= times, pair >= times + rows
    time, row, column = positions[..., None]
    return torch.where(by_column, column, torch.where(by_row, row, time))


def mrope(
    q: Tensor,
    k: Tensor,
    position_ids: Tensor,
    mrope_section: Sequence[int],
    theta: float,
    *,
    interleaved: bool = True,
) -> tuple[Tensor, Tensor]:
    """`q`, `k`: [..., tokens, heads, d]. `position_ids`: [3, ..., tokens]. Qwen2-VL's is not `interleaved`.

    With n = sum(mrope_section), channel i turns with channel i + n, and those from 2n on are left as they are.
    """
    pairs, size = sum(mrope_section), q.shape[-1]
    if not 0 < 2 * pairs <= size:
        raise ValueError(f"mrope_section {list(mrope_section)} must add up to between 1 and half of a head's {size}")
    frequencies = 1.0 / theta ** (torch.arange(pairs, dtype=torch.float32, device=q.device) / pairs)
    angles = pair_positions(position_ids, mrope_section, pairs, interleaved=interleaved).float() * frequencies
    turned_q, turned_k = rope(q[..., : 2 * pairs], k[..., : 2 * pairs], angles.cos(), angles.sin())
    if 2 * pairs == size:
        return turned_q, turned_k
    return torch.cat([turned_q, q[..., 2 * pairs :]], -1), torch.cat([turned_k, k[..., 2 * pairs :]], -1)
