"""The one engine behind all sampling. It keeps a batch of requests running, and refills the rows that finish."""

from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import groupby

import numpy as np
import torch
from torch import Tensor

from liger_models.architectures.pages import PAGE_SIZE, PageStore
from liger_models.generation.passes import DecodeSteps, prefill
from liger_models.generation.requests import Generation, Request
from liger_models.generation.sampling import Chooser
from liger_models.generation.scheduler import Row, Scheduler
from liger_models.kernels.runtime import upload
from liger_models.model import Model

_CHUNK_ELEMENTS = 2**25  # tokens × hidden size in one pass over prompts, on a GPU
_REPLAN_STEPS = 64  # a plan's last splits grow with their rows
_HOST_BYTES = 4 * 2**30  # the default budget, off a GPU

Draw = tuple[list[Row], Callable[[], tuple[list[int], list[float]]]]  # and a function that waits for their tokens


@contextmanager
def eval_mode(model: Model) -> Iterator[None]:
    """Turns dropout off, and afterwards gives each module its own mode back."""
    training = [module for module in model.modules() if module.training]
    model.eval()
    try:
        yield
    finally:
        for module in training:
            module.training = True


def _to_host(tokens: Tensor, logprobs: Tensor) -> Callable[[], tuple[list[int], list[float]]]:
    on_gpu = tokens.is_cuda
    ids, values = (x.to("cpu", non_blocking=on_gpu) for x in (tokens, logprobs))
    arrived = torch.cuda.current_stream(tokens.device).record_event() if on_gpu else None

    def wait() -> tuple[list[int], list[float]]:
        if arrived:
            arrived.synchronize()
        return ids.tolist(), values.tolist()

    return wait


class Engine:
    """Keys and values take at most `max_bytes`, by default most of the free memory, and only while a call runs.

    With `remember`, the last request's stay, and a prompt that begins with its tokens does not read them again.
    """

    def __init__(
        self,
        model: Model,
        max_bytes: int | None = None,
        *,
        max_rows: int = 256,
        remember: bool = False,
        chunk_tokens: int | None = None,
        page_size: int = PAGE_SIZE,
    ) -> None:
        if max_rows < 1:
            raise ValueError(f"max_rows is {max_rows}; it must be at least 1")
        self.model, self.max_bytes, self.remember = model, max_bytes, remember
        on_cpu, hidden_size = model.device.type == "cpu", model.config.text.hidden_size
        self.chunk_tokens = chunk_tokens or (4096 if on_cpu else _CHUNK_ELEMENTS // max(hidden_size, 1024))
        self.store = PageStore(model.model.decoder, model.dtype, model.device, page_size)
        self.scheduler, self.steps = Scheduler(self.store, model.config, max_rows), DecodeSteps(model, self.store)
        self.lookahead = int(model.device.type == "cuda")  # steps that are queued before a token is waited for

    def generate(self, requests: Sequence[Request]) -> list[Generation]:
        """A generation for each request, in their order."""
        done = {each.index: each for grown in self.run(requests) for each in grown}
        return [done[index] for index in range(len(requests))]

    @torch.no_grad()
    def run(self, requests: Sequence[Request]) -> Iterator[list[Generation]]:
        """Yields, step by step, the generations that have gained a token or have finished."""
        if not all(len(request.ids) for request in requests):
            raise ValueError("a request's prompt has no token")
        if self.scheduler.running or self.scheduler.waiting:
            raise RuntimeError("an earlier run of this engine is unfinished; read it to its end, or call its close()")
        rows = [Row(each, Generation(i), each.sampling.draw_seed()) for i, each in enumerate(requests)]
        if empty := [row.generation for row in rows if not row.request.sampling.max_new_tokens]:
            for generation in empty:
                generation.finish_reason = "length"
            yield empty
        keep = False
        try:
            with eval_mode(self.model):
                rows = [row for row in rows if not row.generation.finish_reason]
                for sampling, alike in groupby(rows, lambda row: row.request.sampling.shared):
                    self._reserve(list(alike))
                    yield from self._serve(Chooser(sampling, self.scheduler.max_rows, self.store.device))
            keep = self.remember
        finally:
            if not keep:
                self.scheduler.reset()
                self.store.release()

    @torch.no_grad()
    def rehearse(self, requests: Sequence[Request]) -> None:
        """For a model on the meta device: allocates the most that `run` would, were memory no limit."""
        self._reserve([Row(request, Generation(index), 0) for index, request in enumerate(requests)])
        rows = self.scheduler.admit()
        longest = max((row.prompt for row in rows), key=lambda prompt: len(prompt.ids))
        prompts = list(dict.fromkeys([longest, *(row.prompt for row in rows)]))
        prefill(self.model, self.store, prompts[: max(1, self.chunk_tokens // len(longest.ids))], self.chunk_tokens)
        assert longest.logits is not None
        longest.logits.new_empty(3, len(rows), len(longest.logits))  # a step's logits, and the sampler's copies
        self.scheduler.reset()
        self.store.release()

    def _reserve(self, rows: list[Row]) -> None:
        store = self.store
        for row in rows:
            self.scheduler.add(row)
        self.steps.prepare(self.scheduler.longest())
        (least, most), held = self.scheduler.pages_wanted(), store.capacity - store.free
        if self.max_bytes is not None and store.bytes_of(held + least) > self.max_bytes:
            self.scheduler.forget()
            held = Counter()
        needed, wanted = store.bytes_of(held + least), store.bytes_of(held + most)
        if self.max_bytes is not None and needed > self.max_bytes:
            raise ValueError(
                f"a request of {self.scheduler.longest():,} tokens needs {needed:,} bytes of keys and values, "
                f"but max_bytes is {self.max_bytes:,}"
            )
        fraction = min(1.0, max(0, self._budget(wanted) - needed) / max(1, wanted - needed))
        store.grow(held + least + Counter({w: int(count * fraction) for w, count in (most - least).items()}))

    def _budget(self, wanted: int) -> int:
        """The bytes that keys and values may take. On a GPU, room is left for a chunk's activations.

        A tight budget decides the batches, and so the rounding. It has four significant bits, so that the few megabytes
        by which a resumed run's free memory differs seldom change its samples.
        """
        device = self.store.device
        if self.max_bytes is not None:
            return self.max_bytes
        if device.type != "cuda":
            return wanted if device.type == "meta" else _HOST_BYTES
        if wanted > torch.cuda.mem_get_info(device)[0] / 2:
            torch.cuda.empty_cache()
        free = torch.cuda.mem_get_info(device)[0] + self.store.bytes_of(self.store.capacity)
        most = int(max(0.9 * free - 2**31, free / 2))
        dropped = max(0, most.bit_length() - 4)
        return wanted if wanted <= most else most >> dropped << dropped

    def _serve(self, chooser: Chooser) -> Iterator[list[Generation]]:
        scheduler, pending, batch, age = self.scheduler, deque[Draw](), list[Row](), 0
        while scheduler.waiting or scheduler.running:
            if admitted := scheduler.admit():
                pending.append(self._start(admitted, chooser))
                batch = []  # a row may be back with another table
            elif rows := [row for row in scheduler.running if row.drawn < row.limit]:
                if rows != batch or age == _REPLAN_STEPS:
                    step = self.steps.step_for(rows)
                    batch, age, state = rows, 0, self._sampler_state(rows)
                torch.index_select(chooser.latest, 0, state[0], out=step.tokens[: len(rows)])
                pending.append((rows, _to_host(*chooser.choose(step()[: len(rows)], *state))))
                step.cache.advance()
                state[2] += 1
                age += 1
                for row in rows:
                    row.drawn += 1
                    row.table.length += 1
            else:
                yield from self._deliver(*pending.popleft())
            while len(pending) > self.lookahead:
                yield from self._deliver(*pending.popleft())

    def _sampler_state(self, rows: list[Row]) -> Tensor:
        """[3, rows]: slots, seeds and counters."""
        return upload(np.array([(row.slot, row.seed, row.drawn) for row in rows]).T.copy(), self.store.device)

    def _start(self, rows: list[Row], chooser: Chooser) -> Draw:
        """Reads the new prompts, and draws each row's first token."""
        prefill(self.model, self.store, dict.fromkeys(row.prompt for row in rows), self.chunk_tokens)
        logits = torch.stack([row.prompt.logits for row in rows])  # type: ignore[misc]
        masks = {i: row.request.first_token_mask for i, row in enumerate(rows) if not row.drawn}
        for row in rows:
            chooser.admit(row.slot, row.prompt.ids, logits.shape[1])
        slots, seeds, counters = self._sampler_state(rows)
        drawn = chooser.choose(logits, slots, seeds, counters, masks)
        self.scheduler.start(rows)
        for row in rows:
            row.drawn += 1
        return rows, _to_host(*drawn)

    def _deliver(
        self, rows: list[Row], wait: Callable[[], tuple[list[int], list[float]]]
    ) -> Iterator[list[Generation]]:
        grown = []
        for row, token, logprob in zip(rows, *wait(), strict=True):
            generation, sampling = row.generation, row.request.sampling
            if generation.finish_reason is None:  # or else this step was queued before the row was seen to stop
                generation.ids.append(token)
                generation.logprobs.append(logprob)
                if token in sampling.stop_ids:
                    generation.finish_reason = "stop"
                elif len(generation.ids) == sampling.max_new_tokens:
                    generation.finish_reason = "length"
                grown.append(row)
        if grown:
            yield [row.generation for row in grown]
        for row in rows:  # the reader may have ended any of them, even at an earlier step
            if (row.generation.finish_reason or len(row.generation.ids) == row.limit) and row.slot >= 0:
                self.scheduler.finish(row, self.remember)
                if not row.generation.finish_reason:
                    self.scheduler.add(row)
