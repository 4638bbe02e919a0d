"""Which requests run. Each starts, in order, once there is a slot for it and pages for its longest answer."""

from collections import Counter, deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import count

import numpy as np
import torch
from torch import Tensor

from liger_models.architectures.config import Config
from liger_models.architectures.pages import RECURRENT, BlockTable, PageStore, Window
from liger_models.generation.requests import Generation, Images, Request

_REFILL_AFTER = 1 / 8  # of the running rows have finished, since every prefill stalls the rest


@dataclass(eq=False)
class Row:
    """A request on its way through the engine."""

    request: Request
    generation: Generation
    seed: int
    drawn: int = 0  # its tokens, with those that are still on the device
    limit: int = 0  # the value of `drawn` at which it leaves the batch
    slot: int = -1  # its place in the sampler's state, while it runs
    prompt: "Prompt" = field(init=False)
    table: BlockTable = field(init=False)


@dataclass(eq=False)
class Prompt:
    """Tokens that are read and stored once, for all of its rows."""

    number: int
    ids: np.ndarray
    images: Images
    indivisible: int  # how many of its first tokens must go through the model together
    waiting: deque[Row] = field(default_factory=deque)
    last: Row | None = None  # which takes over its recurrent state, where the others take copies
    table: BlockTable | None = None
    logits: Tensor | None = None  # after its last token


def _same_images(a: Images, b: Images) -> bool:
    if isinstance(a, dict) and isinstance(b, dict):
        return a.keys() == b.keys() and all(_same_images(a[name], b[name]) for name in a)
    if isinstance(a, Tensor) or isinstance(b, Tensor):
        return a is b or (isinstance(a, Tensor) and isinstance(b, Tensor) and torch.equal(a, b))
    return a == b


class Scheduler:
    def __init__(self, store: PageStore, config: Config, max_rows: int) -> None:
        self.store, self.max_rows, self.image_token = store, max_rows, getattr(config, "image_token_id", None)
        ropes = {config.text.rope(kind) for kind in map(config.text.layer_type, range(config.text.num_hidden_layers))}
        self.switch_length = min((rope.switch_length for rope in ropes if rope.switch_length), default=None)
        # Beyond this, a token's angles depend on the length of its document.
        stretching = [rope.max_positions for rope in ropes if rope.rope_type == "dynamic" and not rope.alpha]
        self.fixed_length = min([*stretching, self.switch_length or 2**31])
        self._numbers = count()
        self.reset()

    def reset(self) -> None:
        self.waiting, self.running, self._slots = deque[Prompt](), list[Row](), list(range(self.max_rows))[::-1]
        self.remembered: tuple[Prompt, np.ndarray, BlockTable] | None = None
        self._finished = 0  # since the last admission

    def add(self, row: Row) -> None:
        """Queues what is left of `row`. Adjacent requests with the same prompt share it."""
        request, made = row.request, row.generation.ids
        ids, last = np.array([*request.ids, *made], dtype=np.int64), self.waiting[-1] if self.waiting else None
        if not (last and np.array_equal(last.ids, ids) and _same_images(last.images, request.pixel_values)):
            images = np.flatnonzero(ids == self.image_token) if request.pixel_values is not None else ids[:0]
            indivisible = len(ids) if len(ids) > self.fixed_length else images[-1] + 1 if len(images) else 0
            self.waiting.append(Prompt(next(self._numbers), ids, request.pixel_values, int(indivisible)))
        row.prompt, row.drawn, row.limit = self.waiting[-1], len(made), request.sampling.max_new_tokens
        if self.switch_length and len(ids) <= self.switch_length:  # there LongRoPE changes every key, so it starts anew
            row.limit = min(row.limit, len(made) + self.switch_length + 1 - len(ids))
        row.prompt.waiting.append(row)
        row.prompt.last = row

    def longest(self) -> int:
        return max(len(row.request.ids) + row.request.sampling.max_new_tokens for row in self._waiting_rows())

    def pages_wanted(self) -> tuple[Counter[Window], Counter[Window]]:
        """The least with which every waiting request can run, and enough that none waits for pages."""
        least, prompts, rows = Counter[Window](), [], []
        for prompt in self.waiting:
            prompts.append(self.store.pages_for(0, len(prompt.ids)))
            for row in prompt.waiting:
                rows.append(self._answer_pages(row))
                least |= prompts[-1] + rows[-1]
                if (rest := row.request.sampling.max_new_tokens - row.limit) > 0:
                    start = self._end(row)
                    least |= self.store.pages_for(0, start) + self.store.pages_for(start, start + rest)
        most = {w: sum(sum(sorted(p[w] for p in kind)[-self.max_rows :]) for kind in (prompts, rows)) for w in least}
        return least, least | Counter(most)

    def admit(self) -> list[Row]:
        """The rows that start now. Their prompts have tables, which the caller fills before it calls `start`."""
        if not self.waiting or self._finished < len(self.running) * _REFILL_AFTER:
            return []
        free, admitted, self._finished = self.store.free, list[Row](), 0
        while self.waiting and self._slots:
            prompt = self.waiting[0]
            pages = self._answer_pages(prompt.waiting[0])
            if prompt.table is None:
                pages += self.store.pages_for(0, len(prompt.ids))
            if self.remembered and not (pages <= free or admitted or self.running):  # no other pages will come free
                self.forget()
                free = self.store.free
            if not pages <= free:
                break
            free -= pages
            prompt.table = prompt.table or self._open(prompt)
            admitted.append(row := prompt.waiting.popleft())
            row.slot = self._slots.pop()
            if not prompt.waiting:
                self.waiting.popleft()
        self.store.copy_forked_pages()
        return admitted

    def start(self, rows: Sequence[Row]) -> None:
        for row in rows:
            row.table = self.store.open(self._end(row), row.prompt.table, len(row.prompt.ids), row is row.prompt.last)
        self.store.copy_forked_pages()
        for prompt in {row.prompt for row in rows if not row.prompt.waiting}:
            assert prompt.table is not None
            self.store.close(prompt.table)
            prompt.table = prompt.logits = prompt.last = None
        self.running += rows

    def finish(self, row: Row, remember: bool) -> None:
        """Frees the row's place, or with `remember` keeps its tokens for a later prompt that begins with them."""
        self.running.remove(row)
        self._slots.append(row.slot)
        row.slot = -1
        self._finished += 1
        if remember:
            self.forget()
            ids = np.array([*row.request.ids, *row.generation.ids][: row.table.length])
            self.remembered = row.prompt, ids, row.table
        else:
            self.store.close(row.table)

    def forget(self) -> None:
        if self.remembered:
            self.store.close(self.remembered[2])
        self.remembered = None

    def _open(self, prompt: Prompt) -> BlockTable:
        if self.remembered:
            earlier, ids, table = self.remembered
            most = min(len(ids), len(prompt.ids) - 1)
            length = int(np.append(ids[:most] != prompt.ids[:most], True).argmax())
            whole = length >= max(earlier.indivisible, prompt.indivisible)
            if whole and _same_images(earlier.images, prompt.images) and self.store.can_fork(table, length):
                return self.store.open(len(prompt.ids), table, length)
        return self.store.open(len(prompt.ids))

    def _waiting_rows(self) -> Iterable[Row]:
        return (row for prompt in self.waiting for row in prompt.waiting)

    def _end(self, row: Row) -> int:
        return len(row.request.ids) + row.limit

    def _answer_pages(self, row: Row) -> Counter[Window]:
        pages = self.store.pages_for(len(row.prompt.ids), self._end(row))
        if row is row.prompt.last:
            del pages[RECURRENT]
        return pages
