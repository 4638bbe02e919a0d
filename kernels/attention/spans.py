"""The keys that each query attends to, without a length × length mask.

Tokens of a whole batch lie on one axis. Each query sees one run of keys, and both ends of that run only move forward
from one query to the next. Documents, windows and bidirectional blocks all have this form, in any combination.
"""

import torch
from torch import Tensor


def run_starts(begins: Tensor) -> Tensor:
    """For each token, the index at which its run began. `begins`: bool [tokens], true at each run's first token."""
    run = begins.cumsum(0)
    return torch.searchsorted(run, run)


def attention_spans(begins: Tensor, *, window: int | None = None, two_way: Tensor | None = None) -> Tensor:
    """Int32 [4, tokens]: each query's first and past-the-last key, then each key's first and past-the-last query.

    `begins` marks each document's first token. A `window` counts the query's own key, and limits only the past.
    Adjacent tokens of one document that are marked in `two_way` form a block with bidirectional attention.
    """
    index = torch.arange(len(begins), device=begins.device)
    first, end = run_starts(begins), index + 1
    if window is not None:
        first = torch.maximum(first, end - window)
    if two_way is not None:
        block = (begins | ~(two_way & two_way.roll(1))).cumsum(0)
        end = torch.searchsorted(block, block, right=True)
    seen_by = [torch.searchsorted(bound, index, right=True) for bound in (end, first)]
    return torch.stack([first, end, *seen_by]).int()
