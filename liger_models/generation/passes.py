"""The engine's calls of the model: prompts in chunks, and decoding steps in CUDA graphs."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from liger_models.architectures.cache import Decoding, Extension
from liger_models.architectures.fusion import has_hooks
from liger_models.architectures.pages import BlockTable, PageStore
from liger_models.architectures.vision import join_images
from liger_models.generation.scheduler import Prompt, Row
from liger_models.graphs import Recorder, can_record
from liger_models.kernels.runtime import upload
from liger_models.model import Model

_WORTH_RECORDING = 256  # steps
Chunk = list[tuple[Prompt, BlockTable, int]]  # with how many of each prompt's tokens


def _chunks(prompts: Iterable[Prompt], size: int) -> Iterator[Chunk]:
    """Each must be run before the next is asked for. Only a prompt that exceeds `size` is divided."""
    chunk, room = Chunk(), size
    for prompt in prompts:
        table = prompt.table
        assert table is not None
        while left := len(prompt.ids) - table.length:
            count = max(min(left, size), prompt.indivisible - table.length)
            if count > room and chunk:
                yield chunk
                chunk, room = [], size
            chunk.append((prompt, table, count))
            room -= count
            if count == left:
                break
            yield chunk
            chunk, room = [], size
    if chunk:
        yield chunk


def prefill(model: Model, store: PageStore, prompts: Iterable[Prompt], chunk_tokens: int) -> None:
    """Fills the prompts' tables and sets their `logits`."""
    for chunk in _chunks(prompts, chunk_tokens):
        ids = np.concatenate([prompt.ids[table.length :][:count] for prompt, table, count in chunk])
        images = [prompt.images for prompt, table, _ in chunk if prompt.images is not None and not table.length]
        pixels = [image() if callable(image) else image for image in images]
        named = [{"pixel_values": each} if isinstance(each, Tensor) else each for each in pixels]
        _, tables, counts = zip(*chunk, strict=True)
        logits = model(
            upload(ids, store.device)[None],
            **join_images([{name: x.to(store.device) for name, x in each.items()} for each in named]),
            past_key_values=Extension(store, tables, counts),
            logits_to_keep=upload(np.cumsum(counts) - 1, store.device),
            output_router_logits=False,
        ).logits[0]
        for (prompt, _, _), row in zip(chunk, logits, strict=True):
            prompt.logits = row


@functools.cache
def _recorder(stream: torch.cuda.Stream) -> Recorder:
    return Recorder(stream.device)  # one for all calls on a stream, since torch would not reuse a new memory pool


class DecodeStep:
    """Maps the `tokens` of a padded batch to its next logits, which are valid until any step runs again.

    A step is hundreds of short kernels, which Python cannot launch fast enough. So on a GPU the first call is recorded
    as a CUDA graph, and later ones replay it; unless the model has hooks, which a replay would skip.
    """

    def __init__(self, model: Model, store: PageStore, rows: int, blocks: int) -> None:
        self.model, self.cache = model, Decoding(store, rows, blocks)
        self.tokens = torch.zeros(rows, dtype=torch.int64, device=store.device)
        self.graphed, self.hooked = can_record(model, store.device), any(map(has_hooks, model.modules()))
        self.replay: Callable[[], Tensor] | None = None

    def _forward(self) -> Tensor:
        # Inference mode selects the kernels for a few rows. FSDP2's hooks would make weights that cannot be trained.
        with torch.no_grad() if self.hooked else torch.inference_mode():
            return self.model(self.tokens[:, None], past_key_values=self.cache, output_router_logits=False).logits[:, 0]

    def __call__(self) -> Tensor:
        if self.replay is not None:
            return self.replay()
        if not self.graphed:
            return self._forward()
        recorder = _recorder(torch.cuda.current_stream(self.tokens.device))
        logits = recorder.warm_up(self._forward)
        self.replay = recorder.record(self._forward)
        return logits


class DecodeSteps:
    """A step for each size of batch, kept for as long as the model's tensors stay where they are."""

    def __init__(self, model: Model, store: PageStore) -> None:
        self.model, self.store = model, store
        self._steps: dict[int, DecodeStep] = {}
        self._recorded: Any = None
        self._blocks, self._size = 64, 0

    def prepare(self, longest: int) -> None:
        self._size = 0  # so that a call's sizes, and its rounding, do not depend on earlier calls
        self._blocks = max(self._blocks, 1 << (longest // self.store.page_size).bit_length())
        modules = [(has_hooks(module), *getattr(module, "lora_scales", {}).items()) for module in self.model.modules()]
        state = self._blocks, modules, [p.data_ptr() for p in self.model.parameters() if type(p) is nn.Parameter]
        if state != self._recorded:
            self._steps, self._recorded = {}, state

    def step_for(self, rows: Sequence[Row]) -> DecodeStep:
        """Padding to 64 rows costs little, since a step's time goes to reading weights. Each size costs a recording."""
        size = len(rows)
        if size > 1 and self.store.device.type == "cuda":
            size = 16 if size <= 16 else -(-size // 64) * 64
        if not (size < self._size <= 64 and self.store.device.type == "cuda" and _steps_left(rows) < _WORTH_RECORDING):
            self._size = size
        if self._size not in self._steps:
            self._steps[self._size] = DecodeStep(self.model, self.store, self._size, self._blocks)
        self._steps[self._size].cache.assign([row.table for row in rows], [row.prompt.number for row in rows])
        return self._steps[self._size]


def _steps_left(rows: Sequence[Row]) -> int:
    return max(row.limit - row.drawn for row in rows)
