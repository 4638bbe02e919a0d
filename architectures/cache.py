"""Forward passes that read and extend a `PageStore`: by any number of tokens, or by one for each row."""

from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from liger_models.architectures.config import FULL
from liger_models.architectures.layout import Layout
from liger_models.architectures.pages import PAGE_SIZE, RECURRENT, BlockTable, PageStore, Window
from liger_models.kernels.attention import splits
from liger_models.kernels.attention.decode import DecodePlan, decode_attention, rows_per_split
from liger_models.kernels.attention.flash import attention
from liger_models.kernels.attention.spans import attention_spans
from liger_models.kernels.delta.spans import DeltaSpans, delta_spans
from liger_models.kernels.runtime import require, tiles, upload


class Cache:
    """What `past_key_values` takes."""

    def begin(self, shape: tuple[int, int], mask: Tensor | None, position_ids: Tensor | None) -> "CachedPass":
        raise NotImplementedError


class CachedPass(Cache):
    layout: Layout

    def begin(self, shape: tuple[int, int], mask: Tensor | None, position_ids: Tensor | None) -> "CachedPass":
        return self

    def lags(self) -> Tensor:
        """[tokens]: the `BlockTable.lag` of each token's sequence, before this pass."""
        raise NotImplementedError

    def add_lags(self, lags: Tensor) -> None:
        """`lags`: [tokens], what this pass's images have added by the end of each token. One token adds nothing."""

    def attend(
        self, layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, two_way: Tensor | None, **options: Any
    ) -> Tensor:
        """Attention over `layer`'s cached tokens and the new ones, which it stores.

        If it `lends_kv`, the call may be repeated with other queries.
        """
        raise NotImplementedError

    def recur(self, layer: Any, *inputs: Tensor) -> Tensor:
        """A recurrent `layer`'s `scan` or `step` over the new tokens, which updates its state."""
        raise NotImplementedError


def _runs(starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """The ranges of these starts and lengths, one after another."""
    return np.repeat(starts - (counts.cumsum() - counts), counts) + np.arange(counts.sum())


class Extension(CachedPass):
    """Appends `counts` tokens to the sequences of `tables`. The input is those tokens as one row.

    The earlier tokens that they see are copied out of their pages, so that training's attention kernel does the work.
    """

    def __init__(self, store: PageStore, tables: Sequence[BlockTable], counts: Sequence[int]) -> None:
        self.store, self.tables, self.counts = store, tables, np.array(counts)
        self.lengths = np.array([table.length for table in tables])
        positions = _runs(self.lengths, self.counts)
        begins = positions == np.repeat(self.lengths, self.counts)
        self.layout = Layout((1, len(begins)), upload(positions, store.device), upload(begins, store.device), False)
        self._indices: dict[Window, tuple[Any, ...]] = {}
        self._lent: dict[nn.Module, list[Tensor]] = {}  # kept, since a ring overwrites them
        for table, count in zip(tables, counts, strict=True):
            table.length += count

    def lags(self) -> Tensor:
        return upload(np.repeat([table.lag for table in self.tables], self.counts), self.store.device)

    def add_lags(self, lags: Tensor) -> None:
        for table, lag in zip(self.tables, lags.cpu().numpy()[self.counts.cumsum() - 1], strict=True):
            table.lag += int(lag)

    def _slots(self, window: Window, starts: np.ndarray, counts: np.ndarray) -> Tensor:
        """[2, tokens]: the page and the slot of these runs of tokens, one for each sequence."""
        positions, size = _runs(starts, counts), self.store.page_size
        blocks = np.split(positions // size, counts.cumsum()[:-1])
        pages = np.concatenate([table.pages[window][own] for table, own in zip(self.tables, blocks, strict=True)])
        return upload(np.stack([pages, positions % size]), self.store.device)

    def _index(self, window: Window, two_way: Tensor | None) -> tuple[Any, ...]:
        lengths, counts, device = self.lengths, self.counts, self.store.device
        kept = np.minimum(counts, [table.ring[window] for table in self.tables])  # a ring would overwrite the others
        written = upload(_runs(counts.cumsum() - kept, kept), device) if (kept < counts).any() else slice(None)
        targets = self._slots(window, lengths + counts - kept, kept)
        past = np.minimum(lengths, window - 1) if window else lengths
        if not past.any():
            return written, targets, attention_spans(self.layout.begins, window=window, two_way=two_way), None, None

        totals = past + counts
        starts = totals.cumsum() - totals
        new, first = upload(_runs(starts + past, counts), device), upload(np.repeat(starts, totals), device)
        begins = first == torch.arange(len(first), device=device)
        is_new = torch.zeros_like(begins).index_fill_(0, new, True)
        two_way = None if two_way is None else torch.zeros_like(begins).index_copy_(0, new, two_way)
        spans = attention_spans(begins, window=window, two_way=two_way)
        spans[1] = torch.where(is_new, spans[1], first + 1)  # an earlier token's result is unused: one key will do
        return written, targets, spans, new, self._slots(window, lengths - past, totals)

    def attend(
        self, layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, two_way: Tensor | None, **options: Any
    ) -> Tensor:
        state = self.store.states[layer]
        if state.window not in self._indices:
            self._indices[state.window] = self._index(state.window, two_way)
        written, (page, slot), spans, new, sources = self._indices[state.window]
        if (seen := self._lent.get(layer)) is None:
            word = torch.int64 if k.shape[2] % 4 == 0 else state.pages.dtype  # indexing's time goes by elements
            seen = []
            for old, x in zip(state.pages.unbind(2), (k, v), strict=True):
                seen.append(x if new is None else old[sources[0], :, sources[1]].to(x).index_copy_(0, new, x))
                old.view(word)[page, :, slot] = x[written].to(old).contiguous().view(word)
            if layer.lends_kv:
                self._lent[layer] = seen
        if new is None:
            return attention(q, seen[0], seen[1], spans, **options)
        queries = q.new_zeros(spans.shape[1], *q.shape[1:]).index_copy_(0, new, q)
        return attention(queries, seen[0], seen[1], spans, **options)[new]

    @cached_property
    def _recurrence(self) -> tuple[DeltaSpans, Tensor, Tensor]:
        """The spans, each sequence's page, and the new sequences, whose pages still have others' states."""
        pages = np.concatenate([table.pages[RECURRENT] for table in self.tables])
        new, device = np.flatnonzero(self.lengths == 0), self.store.device
        return delta_spans(self.layout.begins, sequences=len(pages)), upload(pages, device), upload(new, device)

    def recur(self, layer: Any, *inputs: Tensor) -> Tensor:
        state, (spans, pages, new) = self.store.states[layer], self._recurrence
        out, final = layer.scan(*inputs, spans, [rows.index_fill_(0, new, 0) for rows in state.read(pages)])
        state.write(pages, final)
        return out


class Decoding(CachedPass):
    """Appends a token to each of at most `rows` sequences of at most `blocks` pages. The input is [rows, 1].

    Its tensors keep their addresses, so one CUDA graph serves whichever sequences `assign` gives it.
    """

    def __init__(self, store: PageStore, rows: int, blocks: int) -> None:
        self.store, self.rows = store, rows
        self._shapes = {state.window: state for state in store.states.values()}
        self._recurrent = self._shapes.pop(RECURRENT, None) is not None
        kv_heads = min((state.kv_heads for state in self._shapes.values()), default=1)
        self._wanted = max(1, tiles.DECODE_WAVES * tiles.platform(store.device).processors // kv_heads)
        sizes = [rows, rows, 6 * splits.most_splits(rows, self._wanted), rows * blocks + 1]
        every = [rows, *sizes * len(self._shapes), *[rows] * self._recurrent, rows]
        padded = [-(-size // 4) * 4 for size in every]  # so that each part is aligned
        self._host = np.zeros(sum(padded), dtype=np.int32)
        self._device = torch.zeros(len(self._host), dtype=torch.int32, device=store.device)
        self._parts = np.split(self._host, np.cumsum(padded)[:-1])
        lengths, *rest = self._device.split(padded)
        self.lengths, self._plans = lengths[:rows], dict[Window, DecodePlan]()
        for i, window in enumerate(self._shapes):
            starts, parts, work, tables = (x[:size] for x, size in zip(rest[4 * i : 4 * i + 4], sizes, strict=True))
            most = splits.most_parts(rows)
            self._plans[window] = DecodePlan(self.lengths, starts, tables, work.view(-1, 6), parts, most, window)
        self._state_pages = rest[-2][:rows]  # only if there are recurrent layers
        self.layout, self._lags = Layout.for_decoding(self.lengths), rest[-1][:rows]

    def assign(self, tables: Sequence[BlockTable], groups: Sequence[int]) -> None:
        """Adjacent sequences with one number in `groups` are forks of one parent. The remaining rows are padding."""
        count, size = len(tables), self.store.page_size
        lengths = np.array([table.length for table in tables])
        shared = np.array([table.inherited for table in tables]) // size * size
        self._host[:] = 0
        self._parts[0][:count], self._parts[-1][:count] = lengths, [table.lag for table in tables]
        for i, (window, state) in enumerate(self._shapes.items()):
            pages = [table.pages[window] for table in tables]
            starts = np.cumsum([1, *map(len, pages[:-1])])  # padding's table is the 0 before them
            options = {
                "tile": rows_per_split(state.group),
                "wanted": self._wanted,
                "parts": splits.most_parts(self.rows),
            }
            work, parts = splits.plan_splits(lengths, starts, np.array(groups), shared, window=window, **options)
            values = starts, parts, work.ravel(), np.concatenate([[0], *pages])
            for target, value in zip(self._parts[1 + 4 * i : 5 + 4 * i], values, strict=True):
                target[: len(value)] = value
        if self._recurrent:
            self._parts[-2][:count] = np.concatenate([table.pages[RECURRENT] for table in tables])
        upload(self._host, self._device)

    def lags(self) -> Tensor:
        return self._lags

    def advance(self) -> None:
        """Counts the pass's tokens on the device, which spares the next pass an `assign`."""
        self.lengths += self.lengths > 0

    def attend(
        self, layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, two_way: Tensor | None, **options: Any
    ) -> Tensor:
        state = self.store.states[layer]
        return decode_attention(q, k, v, state.pages, state.address, self._plans[state.window], **options)

    def recur(self, layer: Any, *inputs: Tensor) -> Tensor:
        return layer.step(*inputs, self.store.states[layer], self._state_pages)


class RowCache(Cache):
    """A fixed batch of rows, which each call of the model extends by any number of tokens. It holds no padding."""

    def __init__(self, decoder: Any, batch_size: int, max_length: int) -> None:
        weight = decoder.norm.weight
        self.store, self.max_length = PageStore(decoder, weight.dtype, weight.device, PAGE_SIZE), max_length
        self.store.grow(Counter({w: batch_size * count for w, count in self.store.pages_for(0, max_length).items()}))
        self.tables = [self.store.open(max_length) for _ in range(batch_size)]
        self._decoding = Decoding(self.store, batch_size, -(-max_length // PAGE_SIZE))
        self.switch_length = decoder.config.rope(FULL).switch_length

    def begin(self, shape: tuple[int, int], mask: Tensor | None, position_ids: Tensor | None) -> CachedPass:
        """As in transformers, the mask and the positions may cover the earlier tokens too."""
        if torch.is_grad_enabled():
            raise ValueError("a cache carries no gradient; call the model under torch.no_grad()")
        (rows, columns), device = shape, self.store.device
        if rows != len(self.tables):
            raise ValueError(f"a cache for {len(self.tables)} rows has no room for an input of shape {shape}")
        mask, position_ids = (None if x is None else x[..., -columns:] for x in (mask, position_ids))
        lengths = np.array([table.length for table in self.tables])
        counts = np.full(rows, columns) if mask is None else (mask != 0).sum(1).cpu().numpy()
        self._check(lengths, counts)
        if position_ids is None:
            offsets = torch.arange(columns, device=device) if mask is None else (mask != 0).cumsum(1) - 1
            position_ids = upload(lengths, device)[:, None] + offsets
        layout = Layout.build(shape, device, attention_mask=mask, position_ids=position_ids)
        valid = (layout.begins.sum() == rows) & bool(counts.all())
        require(valid, "with a cache, each row must hold exactly one prompt, or at least one token to follow it")

        if columns > 1 or not lengths.all():
            step: CachedPass = Extension(self.store, self.tables, counts.tolist())
        else:
            step = self._decoding
            step.assign(self.tables, range(rows))
            for table in self.tables:
                table.length += 1
        step.layout = layout
        return step

    def _check(self, lengths: np.ndarray, counts: np.ndarray) -> None:
        if (longest := (lengths + counts).max()) > self.max_length:
            raise ValueError(f"a cache for rows of {self.max_length} tokens has no room for one of {longest}")
        if (switch := self.switch_length) and ((lengths > 0) & (lengths <= switch) & (lengths + counts > switch)).any():
            raise ValueError(
                f"longrope changes every key once a row exceeds {switch} tokens; "
                "pass the whole rows to a new cache, as generate does"
            )
