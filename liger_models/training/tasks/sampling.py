"""Answering a step's prompts with the model that is being trained."""

import copy
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from liger_models.data import Document, Loader, collate
from liger_models.data.sequence_loader import SequenceLoader
from liger_models.generation import generate
from liger_models.generation.completion import non_text_ids
from liger_models.generation.sampling import UNSUPPORTED, Sampling
from liger_models.images.processor import Processor
from liger_models.model import Model
from liger_models.training.parallel import Ranks, reshard
from liger_models.training.tasks.settings import SamplingSettings
from liger_models.weights.filling import is_sharded

Answer = list[int]
_OPTIONS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


@dataclass
class Sampler:
    settings: SamplingSettings
    model: Model
    processor: Processor
    loader: Loader  # of the training data
    stops: Sequence[int]
    seed: int
    ranks: Ranks
    skeleton: Model | None  # under FSDP2, the unsharded model on the meta device

    def __post_init__(self) -> None:
        # Only the flags shape the samples. What the checkpoint suggests for chatting would bias the gradient.
        self.options: dict[str, Any] = {name: neutral or 0 for name, neutral in UNSUPPORTED.items()}
        self.options |= {name: getattr(self.settings, name) for name in _OPTIONS}
        self.options |= {"max_new_tokens": self.settings.max_completion_length, "eos_token_id": self.stops}
        self.options["suppress_tokens"] = non_text_ids(self.model, self.processor.tokenizer)

    def shard(self, count: int) -> slice:
        """Which of a step's `count` prompts this rank answers."""
        rank, size = self.ranks.rank, self.ranks.world_size
        return slice(count * rank // size, count * (rank + 1) // size)

    def answer(self, prompts: Sequence[Document], loader: SequenceLoader, done: int) -> list[Answer]:
        """An answer to each of this rank's `prompts`, of which it may have none. Every rank must call this."""
        model, size = self._whole_model(), loader.rows_per_rank
        occasion = done if loader is self.loader else "evaluation"  # each evaluation draws the same numbers
        answers = []
        for start in range(0, len(prompts), size):
            seed = zlib.crc32(f"{self.seed}:{occasion}:{self.ranks.rank}:{start}:samples".encode())
            answers += self.generate(model, prompts[start : start + size], seed)
        return answers

    def generate(self, model: Model, prompts: Sequence[Document], seed: int) -> list[Answer]:
        rows = [torch.from_numpy(prompt.ids) for prompt in prompts]
        ids = pad_sequence(rows, batch_first=True, padding_side="left")
        mask = pad_sequence([torch.ones_like(row) for row in rows], batch_first=True, padding_side="left")
        pixels = collate(prompts, self.processor.image_processor).get("pixel_values")
        if model.device.type == "cuda":
            # Each call records a CUDA graph, and meanwhile the allocator cannot free its cache.
            torch.cuda.empty_cache()
        whole = generate(model, ids, mask, pixel_values=pixels, do_sample=True, seed=seed, **self.options)
        return [self._trim(answer) for answer in whole[:, ids.shape[1] :].tolist()]

    def answer_on_meta(self) -> None:
        """Allocates what `answer` does if every prompt is the longest."""
        model, loader, options = self.model, self.loader, self.options | {"do_sample": True}
        assert isinstance(loader, SequenceLoader)
        ids = torch.empty(loader.rows_per_rank, int(loader.corpus.lengths.max()), dtype=torch.int64, device="meta")
        gathered = [torch.empty_like(param) for param in model.parameters() if loader.world_size > 1]
        cache = model.new_cache(len(ids), ids.shape[1] + options["max_new_tokens"])
        logits = model(ids, past_key_values=cache, logits_to_keep=1).logits[:, 0]
        Sampling.resolve({}, options, ids.shape[1]).choose(logits, None, None)
        del gathered

    def ended(self, answer: Answer) -> bool:
        return bool(answer) and answer[-1] in self.stops

    def length_metrics(self, answers: Sequence[Answer]) -> dict[str, float | None]:
        return {
            "completions/mean_length": float(np.mean([len(answer) for answer in answers])),
            "completions/clipped_ratio": float(np.mean([not self.ended(answer) for answer in answers])),
        }

    def _trim(self, answer: Answer) -> Answer:
        """Up to and including its end token."""
        return next((answer[: index + 1] for index, token in enumerate(answer) if token in self.stops), answer)

    def _whole_model(self) -> Model:
        """Under FSDP2, a gathered copy. It decodes in a CUDA graph, and without waiting for the other ranks."""
        if self.skeleton is None:
            return self.model
        reshard(self.model)
        with torch.no_grad():
            whole = {p: p.full_tensor() if is_sharded(p) else p for p in self.model.parameters()}  # type: ignore[attr-defined]
        named = {name: whole[p].detach() for name, p in self.model.named_parameters(remove_duplicate=False)}
        model = copy.deepcopy(self.skeleton)
        model.load_state_dict(named, assign=True)
        return model


def answered(prompt: Document, answer: Answer, trained: bool = True) -> Document:
    ids = np.concatenate([prompt.ids, np.array(answer, dtype=np.int64)])
    return Document(ids, (np.arange(len(ids)) >= len(prompt.ids)) & trained, prompt.images)
