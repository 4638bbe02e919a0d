"""Paged storage of what layers keep while generating, and the block table of each sequence in it.

A sequence reserves all its pages when it opens, so its table never changes. Under a sliding window its own pages form a
ring. A fork shares its parent's full pages, and copies the partly filled one. A recurrent state is one page, which
holds all of a sequence's tokens, so it forks only at its end.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from liger_models.kernels.runtime import cdiv, upload

PAGE_SIZE = 64
Window = int | None  # layers with the same window share their page numbers
RECURRENT = 0  # the window of layers that look back at no token


class KeyValuePages:
    """One attention layer's state."""

    def __init__(
        self,
        heads: int,
        kv_heads: int,
        head_dim: int,
        window: Window,
        page_size: int,
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        self.group, self.kv_heads, self.window = heads // kv_heads, kv_heads, window
        self.pages = torch.empty(0, kv_heads, 2, page_size, head_dim, dtype=dtype, device=device)
        self.page_bytes = self.pages.shape[1:].numel() * dtype.itemsize
        self.address = torch.zeros(1, dtype=torch.int64, device=device)

    def resize(self, count: int) -> None:
        """Keeps the content of the pages that remain."""
        old, self.pages = self.pages, self.pages.new_empty(count, *self.pages.shape[1:])
        self.pages[: len(old)] = old[:count]
        self.address.fill_(self.pages.data_ptr())

    def copy(self, sources: Tensor, targets: Tensor) -> None:
        self.pages.index_copy_(0, targets, self.pages.index_select(0, sources))


class RecurrentPages:
    """One recurrent layer's state: some tensors, each with a row for each page."""

    window = RECURRENT

    def __init__(self, *parts: Tensor) -> None:
        self.parts = list(parts)
        self.page_bytes = sum(part.shape[1:].numel() * part.itemsize for part in parts)
        self.addresses = [part.new_zeros(1, dtype=torch.int64) for part in parts]

    def resize(self, count: int) -> None:
        """Keeps the content of the pages that remain. Padding reads page 0, so that must be finite."""
        for i, (old, address) in enumerate(zip(self.parts, self.addresses, strict=True)):
            self.parts[i] = old.new_zeros(count, *old.shape[1:])
            self.parts[i][: len(old)] = old[:count]
            address.fill_(self.parts[i].data_ptr())

    def read(self, pages: Tensor) -> list[Tensor]:
        return [part.index_select(0, pages) for part in self.parts]

    def write(self, pages: Tensor, values: Sequence[Tensor]) -> None:
        for part, rows in zip(self.parts, values, strict=True):
            part.index_copy_(0, pages, rows.to(part.dtype))

    def copy(self, sources: Tensor, targets: Tensor) -> None:
        self.write(targets, self.read(sources))


@dataclass(eq=False)
class BlockTable:
    """Where one sequence's tokens are. For each window, `pages` has the page of each block of `page_size` tokens."""

    pages: dict[Window, np.ndarray]
    length: int  # the tokens that have been written
    inherited: int  # of those, the ones that came from its parent
    ring: dict[Window, int]  # the tokens that its own pages hold
    oldest_inherited: dict[Window, int]
    lag: int = 0  # under M-RoPE, how far its next position is behind `length`


class PageStore:
    """The states of a decoder's layers, with their pages counted out to sequences. Page 0 takes padding's writes."""

    def __init__(self, decoder: nn.Module, dtype: torch.dtype, device: torch.device, page_size: int) -> None:
        self.device, self.page_size = device, page_size
        layers = [module for module in decoder.modules() if hasattr(module, "new_state")]
        self.states = {layer: layer.new_state(dtype, device, page_size) for layer in layers}  # type: ignore[operator]
        self.page_bytes = Counter[Window]()
        for state in self.states.values():
            self.page_bytes[state.window] += state.page_bytes
        self._users = {window: np.zeros(0, dtype=np.int64) for window in self.page_bytes}  # of each page
        self._copies: dict[Window, list[tuple[int, int]]] = {window: [] for window in self.page_bytes}

    def pages_for(self, start: int, end: int) -> Counter[Window]:
        """The pages that a sequence needs of its own, to write the tokens from `start` to `end`."""
        blocks = cdiv(end, self.page_size) - start // self.page_size if end > start else 0
        return Counter({w: blocks if w is None else min(blocks, cdiv(w, self.page_size) + 1) for w in self.page_bytes})

    def bytes_of(self, pages: Counter[Window]) -> int:
        return sum(count * self.page_bytes[window] for window, count in pages.items())

    @property
    def capacity(self) -> Counter[Window]:
        return Counter({window: len(users[1:]) for window, users in self._users.items()})

    @property
    def free(self) -> Counter[Window]:
        return Counter({window: int((users[1:] == 0).sum()) for window, users in self._users.items()})

    def grow(self, pages: Counter[Window]) -> None:
        """To at least this capacity."""
        for window, users in self._users.items():
            if (more := pages[window] + 1 - len(users)) > 0:
                self._users[window] = np.pad(users, (0, more))
                for state in self._states_of(window):
                    state.resize(pages[window] + 1)

    def release(self) -> None:
        """Frees the memory, which ends every sequence."""
        for window in self._users:
            self._users[window], self._copies[window] = np.zeros(0, dtype=np.int64), []
        for state in self.states.values():
            state.resize(0)

    def oldest(self, table: BlockTable, window: Window) -> int:
        """The first token that has not been overwritten."""
        overwritten = table.length - table.ring[window]
        own_start = table.inherited // self.page_size * self.page_size
        return overwritten if overwritten > own_start else table.oldest_inherited[window]

    def can_fork(self, parent: BlockTable, length: int) -> bool:
        """Whether `parent` still has all that the token after its first `length` attends to."""
        if RECURRENT in self.page_bytes and length != parent.length:
            return False
        return all(self.oldest(parent, w) <= max(0, length + 1 - w) for w in self.page_bytes if w)

    def open(self, end: int, parent: BlockTable | None = None, length: int = 0, heir: bool = False) -> BlockTable:
        """A sequence with room for `end` tokens, which begins with `length` of `parent`'s.

        `parent` must write no more, and `copy_forked_pages` must run before this one does. An `heir` is the last
        fork of a parent that is about to close, and takes over its recurrent state.
        """
        size, table = self.page_size, BlockTable({}, length, length, {}, {}, parent.lag if parent else 0)
        for window, count in self.pages_for(length, end).items():
            users, shared = self._users[window], length // size
            if window == RECURRENT:
                table.pages[window] = self._recurrent_page(parent if length else None, heir)
                continue
            own = self._unused(window, count)
            pages, oldest = np.zeros(cdiv(end, size), dtype=np.int32), 0
            pages[shared:] = np.resize(own, len(pages) - shared)
            if parent is not None:
                first = max(0, (length - window) // size - 1) if window else 0
                pages[first:shared] = parent.pages[window][first:shared]
                oldest = max(first * size, self.oldest(parent, window))
                if length % size:
                    self._copies[window].append((parent.pages[window][shared], own[0]))
            users[pages] += 1  # once for each page, however often a ring repeats it
            table.pages[window], table.ring[window], table.oldest_inherited[window] = pages, count * size, oldest
        return table

    def _unused(self, window: Window, count: int) -> np.ndarray:
        own = np.flatnonzero(self._users[window][1:] == 0)[:count] + 1
        assert len(own) == count, "the pages are used up"
        return own

    def _recurrent_page(self, parent: BlockTable | None, heir: bool) -> np.ndarray:
        page = parent.pages[RECURRENT] if parent and heir else self._unused(RECURRENT, 1)
        if parent and not heir:
            self._copies[RECURRENT].append((parent.pages[RECURRENT][0], page[0]))
        self._users[RECURRENT][page] += 1
        return page

    def close(self, table: BlockTable) -> None:
        for window, pages in table.pages.items():
            self._users[window][pages] -= 1

    def copy_forked_pages(self) -> None:
        for window, pairs in self._copies.items():
            if pairs:
                sources, targets = upload(np.array(pairs, dtype=np.int64), self.device).T
                for state in self._states_of(window):
                    state.copy(sources, targets)
                pairs.clear()

    def _states_of(self, window: Window) -> list[KeyValuePages | RecurrentPages]:
        return [state for state in self.states.values() if state.window == window]
