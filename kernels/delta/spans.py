"""The order in which the delta rule and its convolution visit a flat axis of tokens. Every table has a static size.

A lane is some whole documents, which one program scans. It is cut into runs where the state is saved or loaded: at a
fork, and around a sequence with an initial state. A run is cut into chunks, and documents may begin inside a chunk.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from liger_models.kernels.attention.spans import Tree, run_starts
from liger_models.kernels.runtime import cdiv, require

CHUNK = 64
LANE_TOKENS = 512  # documents that begin in the same stretch of this length share a lane
LAGS = 3  # the convolution looks this far back, at most


class DeltaSpans(NamedTuple):
    """Int32 tables. In `history` and `last`, the rows of the convolution's initial states follow the tokens."""

    lanes: Tensor  # [lanes + 1]: each lane's first run
    runs: Tensor  # [runs + 1, 4]: first token, first chunk, the state to start from and to save as, or -1
    chunks: Tensor  # [chunks + 1]: each chunk's first token; unused chunks are empty
    resets: Tensor  # [tokens + 1]: how many documents have begun inside a run, before each token
    history: Tensor  # [rows, LAGS]: the rows 1, 2 and 3 before each one in its document, or -1
    jumps: Tensor | None  # the flat indices of `history`, sorted by the row that they skip back to, if they skip any
    jump_starts: Tensor | None  # [rows + 1]: where each row begins in `jumps`
    last: Tensor | None  # [sequences, LAGS]: each sequence's last rows, in order
    states: int  # how many are saved: one for each fork or sequence

    @property
    def tokens(self) -> int:
        return len(self.resets) - 1

    def check(self, x: Tensor, initial_state: Tensor | None, state_shape: tuple[int, ...]) -> None:
        if len(x) != self.tokens:
            raise ValueError(f"the spans are for {self.tokens} tokens, but the input has shape {tuple(x.shape)}")
        if (initial_state is None) != (self.last is None):
            raise ValueError("initial_state goes with spans that were made with `sequences`, and only with those")
        if initial_state is not None and initial_state.shape != (expected := (self.states, *state_shape)):
            raise ValueError(f"initial_state has shape {tuple(initial_state.shape)}; it must be {expected}")


def delta_spans(
    begins: Tensor, *, tree: Tree | None = None, forks: int | None = None, sequences: int | None = None
) -> DeltaSpans:
    """`begins`: bool [tokens], true at each document's first token. One result serves every layer.

    In a `tree`, at most `forks` documents share a prefix; without that bound they are counted, with a host sync.
    With `sequences`, there are that many documents, and each continues from an initial state.
    """
    if tree is not None and sequences is not None:
        raise ValueError("documents that share prefixes cannot have initial states")
    tokens, index = len(begins), torch.arange(len(begins), device=begins.device)
    parents = (index - 1).masked_fill(begins, -1) if tree is None else tree.parents
    roots = parents < 0
    lane_starts = torch.searchsorted(run_starts(roots), _count(cdiv(tokens, LANE_TOKENS) + 1, index) * LANE_TOKENS)
    cuts, most_runs = _marks(lane_starts, tokens), len(lane_starts) - 1
    sources = targets = torch.full_like(index, -1)
    states, last = 0, None

    if tree is not None:
        forked = ~roots & (parents != index - 1)
        states = int(forked.sum()) if forks is None else forks
        require(forked.sum() <= states, "more documents share a prefix than `forks` allows")
        saved = _marks(parents.masked_fill(~forked, tokens), tokens)
        targets = (saved.cumsum(0) - 1).masked_fill(~saved, -1)
        sources = targets[parents].masked_fill(roots, -1)
        cuts, most_runs = cuts | forked | saved.roll(1), most_runs + 2 * states
    elif sequences is not None:
        require(roots.sum() == sequences, "`sequences` must be the number of documents")
        sources = targets = roots.cumsum(0) - 1
        cuts, most_runs, states = roots, sequences, sequences
        state_rows = _count(sequences * LAGS, index)
        parents = torch.where(roots, tokens + (sources + 1) * LAGS - 1, parents)
        parents = torch.cat([parents, (tokens + state_rows - 1).masked_fill(state_rows % LAGS == 0, -1)])

    run_tokens = _find(cuts, most_runs)
    chunks = _find((index - run_starts(cuts)) % CHUNK == 0, tokens // CHUNK + most_runs)
    sources, targets = F.pad(sources, (0, 1))[run_tokens], F.pad(targets, (1, 0))[run_tokens.roll(-1)]
    runs = torch.stack([run_tokens, torch.searchsorted(chunks, run_tokens), sources, targets], 1)
    history = _history(parents)
    if sequences is not None:
        ends = run_tokens[1:] - 1
        last = torch.cat([history[ends, :-1].flip(1), ends[:, None].int()], 1)
    lanes, resets = torch.searchsorted(run_tokens, lane_starts), F.pad((roots & ~cuts).cumsum(0), (1, 0))
    jumps, jump_starts = _jumps(history) if states else (None, None)
    return DeltaSpans(lanes.int(), runs.int(), chunks.int(), resets.int(), history, jumps, jump_starts, last, states)


def _count(size: int, like: Tensor) -> Tensor:
    return torch.arange(size, device=like.device)


def _marks(indices: Tensor, size: int) -> Tensor:
    """Bool [size], true at `indices`. An index of `size` marks nothing."""
    return indices.new_zeros(size + 1, dtype=torch.bool).index_fill(0, indices, True)[:size]


def _find(marks: Tensor, most: int) -> Tensor:
    """[most + 1]: where `marks` is true, and then its length."""
    return torch.searchsorted(marks.cumsum(0), _count(most + 1, marks), right=True)


def _history(parents: Tensor) -> Tensor:
    ancestors, padded = [parents], F.pad(parents, (0, 1), value=-1)
    while len(ancestors) < LAGS:
        ancestors.append(padded[ancestors[-1]])
    return torch.stack(ancestors, 1).int()


def _jumps(history: Tensor) -> tuple[Tensor, Tensor]:
    adjacent = history == _count(len(history), history)[:, None] - 1 - _count(LAGS, history)
    rows, order = history.long().masked_fill(adjacent, -1).flatten().sort(stable=True)
    return order.int(), torch.searchsorted(rows, _count(len(history) + 1, history)).int()
