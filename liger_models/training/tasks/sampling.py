"""Answering a step's prompts with the model that is being trained, which may call tools on the way."""

import copy
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from liger_models.architectures.vision import images_in
from liger_models.data import Document, Loader, collate
from liger_models.data.sequence_loader import SequenceLoader
from liger_models.generation import Engine, Request
from liger_models.generation.completion import non_text_ids
from liger_models.generation.sampling import Sampling, request_seed, token_ids
from liger_models.images.processor import Processor
from liger_models.model import Model
from liger_models.training.parallel import Ranks, reshard
from liger_models.training.tasks.settings import SamplingSettings
from liger_models.training.tasks.tools import Result, ToolUse
from liger_models.weights.filling import is_sharded

_OPTIONS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


@dataclass
class Answer:
    """All that follows a prompt: the model's replies, and between them the results of their tool calls."""

    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)  # the sampler's, of the replies' tokens
    replies: list[tuple[int, int]] = field(default_factory=list)  # where each starts and ends in `ids`
    results: list[list[Result]] = field(default_factory=list)  # of each reply; the model has not seen the last one's

    @property
    def sampled(self) -> list[bool]:
        return [any(start <= i < end for start, end in self.replies) for i in range(len(self.ids))]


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
    tools: ToolUse | None = None

    def __post_init__(self) -> None:
        self.stops = token_ids(self.stops, self.tools.stop_id if self.tools else None)
        # Only the flags shape the samples. What the checkpoint suggests for chatting would bias the gradient.
        self.sampling = Sampling(
            max_new_tokens=self.settings.max_completion_length,
            do_sample=True,
            eos_token_id=self.stops,
            suppress_tokens=tuple(non_text_ids(self.model, self.processor.tokenizer)),
            **{name: getattr(self.settings, name) for name in _OPTIONS},
        )
        self._engine: Engine | None = None

    def shard(self, count: int) -> slice:
        """Which of a step's `count` prompts this rank answers."""
        rank, size = self.ranks.rank, self.ranks.world_size
        return slice(count * rank // size, count * (rank + 1) // size)

    def answer(
        self, prompts: Sequence[Document], loader: Loader, done: int, rows: Sequence[Mapping[str, Any]] = ()
    ) -> list[Answer]:
        """The answers to this rank's shard of a step's `prompts`, which may be empty. Every rank must call this.

        Tools need the prompts' `rows`. Seeds follow from a prompt's place in the step, and not from its rank.
        """
        engine = self._current_engine()
        return self.ranks.on_each(lambda: self._answer(engine, prompts, loader, done, rows))

    def _answer(
        self, engine: Engine, prompts: Sequence[Document], loader: Loader, done: int, rows: Sequence[Mapping[str, Any]]
    ) -> list[Answer]:
        own = range(len(prompts))[self.shard(len(prompts))]
        occasion = done + 1 if loader is self.loader else 0  # each evaluation draws the same numbers
        answers, waiting = {i: Answer() for i in own}, list(own)
        with_images = {id(prompts[i]): prompts[i] for i in own if prompts[i].images}  # a group has one object
        pixels = {key: images_in(collate([x], self.processor.image_processor)) for key, x in with_images.items()}

        def request(i: int, turn: int) -> Request:
            seed = request_seed(self.seed, occasion, i, turn)
            sampling = replace(self.sampling, seed=seed, max_new_tokens=self._room(answers[i]))
            return Request([*prompts[i].ids.tolist(), *answers[i].ids], sampling, pixels.get(id(prompts[i])))

        for turn in itertools.count():
            if not waiting:
                break
            for i, reply in zip(waiting, engine.generate([request(i, turn) for i in waiting]), strict=True):
                answer = answers[i]
                answer.replies.append((len(answer.ids), len(answer.ids) + len(reply.ids)))
                answer.ids += reply.ids
                answer.logprobs += reply.logprobs
            if self.tools is None or turn == self.tools.max_rounds:
                break
            waiting = self._call_tools({i: answers[i] for i in waiting if self._room(answers[i])}, prompts, rows)
        return list(answers.values())

    def _call_tools(
        self, answers: dict[int, Answer], prompts: Sequence[Document], rows: Sequence[Mapping[str, Any]]
    ) -> list[int]:
        """Appends the results of each last reply's calls, if there is room to reply to them. Returns who must reply."""
        assert self.tools is not None
        calls, waiting = [], []
        for i, answer in answers.items():
            start = answer.replies[-1][0]
            reply = self.tools.parser.parse(answer.ids[start:], [*prompts[i].ids.tolist(), *answer.ids[:start]])
            calls.append(reply.get("tool_calls", []))
        for (i, answer), results in zip(answers.items(), self.tools.run(calls), strict=True):
            if results:
                answer.results.append(results)
                if (ids := self.tools.result_ids(results, rows[i], self._room(answer))) is not None:
                    # A result may spell the image token, for which there is no image.
                    answer.ids += [token for token in ids if token not in self.sampling.suppress_tokens]
                    waiting.append(i)
        return waiting

    def _room(self, answer: Answer) -> int:
        return self.settings.max_completion_length - len(answer.ids)

    def answer_on_meta(self) -> None:
        """Allocates what `answer` does, apart from a gathered copy, if every prompt is the longest."""
        model, loader, group = self.model, self.loader, getattr(self.settings, "num_generations", 1)
        assert isinstance(loader, SequenceLoader)
        prompts = ([index // group] * loader.longest for index in range(loader.rows_per_rank))
        Engine(model).rehearse([Request(ids, self.sampling) for ids in prompts])

    def ended(self, ids: Sequence[int]) -> bool:
        return bool(ids) and ids[-1] in self.stops

    def metrics(self, answers: Sequence[Answer]) -> dict[str, float | None]:
        found: dict[str, float | None] = {
            "completions/mean_length": float(np.mean([len(answer.logprobs) for answer in answers])),
            "completions/clipped_ratio": float(np.mean([not self.ended(answer.ids) for answer in answers])),
        }
        if self.tools:
            failed = [result.failed for answer in answers for results in answer.results for result in results]
            found["tools/call_frequency"] = len(failed) / len(answers)
            found["tools/failure_frequency"] = sum(failed) / max(len(failed), 1)
        return found

    def _current_engine(self) -> Engine:
        """One for the run, which keeps its CUDA graphs.

        Under FSDP2 each step has its own, on a gathered copy, so that it decodes without waiting for the other ranks.
        """
        if self.skeleton is None:
            self._engine = self._engine or Engine(self.model)
            return self._engine
        reshard(self.model)
        with torch.no_grad():
            whole = {p: p.full_tensor() if is_sharded(p) else p for p in self.model.parameters()}  # type: ignore[attr-defined]
        named = {name: whole[p].detach() for name, p in self.model.named_parameters(remove_duplicate=False)}
        model = copy.deepcopy(self.skeleton)
        model.load_state_dict(named | dict(self.model.named_buffers()), assign=True)
        return Engine(model)


def answered(prompt: Document, ids: Sequence[int], trained: Sequence[bool] | bool = True) -> Document:
    mask = np.concatenate([np.zeros(len(prompt.ids), bool), np.broadcast_to(np.array(trained, bool), len(ids))])
    return Document(np.concatenate([prompt.ids, np.array(ids, dtype=np.int64)]), mask, prompt.images)
