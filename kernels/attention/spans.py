"""The keys that each query attends to, without a length × length mask.

Tokens of a whole batch lie on one axis. Each query sees one run of keys, and both ends of that run only move forward
from one query to the next. Documents, windows and bidirectional blocks all have this form, in any combination.

In a `Tree`, a query's run also covers branches that are not its own. There a pair attends only if the key lies in the
query's run, and the query in the key's.
"""

from typing import NamedTuple, Self

import torch
from torch import Tensor

from liger_models.kernels.runtime import require

PLAIN_ROWS, TREE_ROWS, WINDOWED_TREE_ROWS = 4, 9, 11  # of `attention_spans`
LOOKAHEAD = 16  # tokens; it divides every tile
_NO_LIMIT = 2**31 - 1


class Tree(NamedTuple):
    """Documents that share prefixes, laid out depth-first: each leaves out the tokens that it shares with the last."""

    positions: Tensor  # [tokens]: each token's place in its documents, which is its depth
    parents: Tensor  # [tokens]: the token before it in its documents; -1 for a first token
    ends: Tensor  # [tokens]: past the last token that descends from it

    @classmethod
    def from_positions(cls, positions: Tensor) -> Self:
        """A token at position p follows the latest token at p - 1. In 0 1 2 3 2 3, two documents share two tokens."""
        positions, index = positions.long(), torch.arange(len(positions), device=positions.device)
        valid = (positions >= 0) & (positions <= positions.roll(1) + 1) & (positions <= index)
        require(valid.all(), "with shared prefixes, position_ids must start at 0, and rise by at most 1 at a time")
        # An Euler tour enters token i at step 2i - depth. At any one depth, entries and exits alternate.
        enters = positions.new_zeros(2 * len(positions)).index_fill(0, 2 * index - positions, 1)
        depths = (2 * enters - 1).cumsum(0) - enters
        entered = enters.cumsum(0)[depths.argsort(stable=True)].view(-1, 2)  # tokens so far, at each entry and its exit
        ends = torch.empty_like(positions).index_copy(0, entered[:, 0] - 1, entered[:, 1])
        return cls(positions, _ancestors(positions, index, positions - 1).masked_fill(positions == 0, -1), ends)

    def document_counts(self) -> Tensor:
        """[tokens]: how many documents each token stands in."""
        is_last = self.ends == torch.arange(1, len(self.ends) + 1, device=self.ends.device)
        finished = is_last.cumsum(0)
        return finished[self.ends - 1] - finished + is_last


def _ancestors(positions: Tensor, tokens: Tensor, wanted: Tensor) -> Tensor:
    """For each of `tokens`, the token at the `wanted` position of its document."""
    count = len(positions)
    keys, order = (positions * count + torch.arange(count, device=positions.device)).sort()
    return order[torch.searchsorted(keys, wanted * count + tokens, right=True) - 1]


def run_starts(begins: Tensor) -> Tensor:
    """For each token, the index at which its run began. `begins`: bool [tokens], true at each run's first token."""
    run = begins.cumsum(0)
    return torch.searchsorted(run, run)


def attention_spans(
    begins: Tensor, *, window: int | None = None, two_way: Tensor | None = None, tree: Tree | None = None
) -> Tensor:
    """Int32 [4, tokens]: each query's first and past-the-last key, then each key's first and past-the-last query.

    `begins` marks each document's first token. A `window` counts the query's own key, and limits only the past.
    Adjacent tokens of one document that are marked in `two_way` form a block with bidirectional attention.
    With a `tree`, `begins` marks the first token that each document does not share, and there are more rows.
    """
    index = torch.arange(len(begins), device=begins.device)
    end = index + 1
    if two_way is not None:
        block = (begins | ~(two_way & two_way.roll(1))).cumsum(0)
        end = torch.searchsorted(block, block, right=True)
    first_query = torch.searchsorted(end, index, right=True)
    if tree is not None:
        return _tree_spans(tree, index, end, first_query, window)
    first = run_starts(begins)
    if window is not None:
        first = torch.maximum(first, index + 1 - window)
    return torch.stack([first, end, first_query, torch.searchsorted(first, index, right=True)]).int()


def _tree_spans(tree: Tree, index: Tensor, end: Tensor, first_query: Tensor, window: int | None) -> Tensor:
    """After the four rows come those that let the kernels skip blocks, and leave others unmasked.

    4 to 6 describe each key's segment, a run of keys that a fork hides from the same queries: its first key, the first
    query that it is hidden from, and the end of the keys that it descends from.
    The rest are extremes over LOOKAHEAD tokens. 7 and 8: the query up to which all see these keys, and up to which any
    does. 9 and 10, only with a window: these queries' least and greatest first key.
    """
    positions, parents, ends = tree
    first, end_query, unbroken = run_starts(positions == 0), ends, ends
    hidden_from = ends.masked_fill(ends == ends[first], _NO_LIMIT)  # no later tree's queries reach back so far
    segment = run_starts(hidden_from != hidden_from.roll(1))
    if window is not None:
        first = _ancestors(positions, index, (positions + 1 - window).clamp(min=0))
        end_query = _ancestors(positions, ends - 1, torch.minimum(positions + window - 1, positions[ends - 1])) + 1
        unbroken = torch.minimum(end_query, index + window)  # after that, each branch may see the key anew
    ahead = (index[:, None] + torch.arange(LOOKAHEAD, device=index.device)).clamp(max=len(index) - 1)
    rows = [first, end, first_query, end_query, segment, hidden_from, parents[segment] + 1]
    rows += [unbroken[ahead].amin(1), end_query[ahead].amax(1)]
    return torch.stack(rows if window is None else [*rows, *first[ahead].aminmax(dim=1)]).int()
