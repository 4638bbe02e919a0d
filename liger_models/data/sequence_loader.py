"""Deals out sequences that are scored one by one: pairs stay together, and a batch says whose each label is."""

import copy
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import torch

from liger_models.data.corpus import Document
from liger_models.data.loader import BatchSizes, Loader, Step, collate, made_up_document
from liger_models.data.prefixes import Row, Sharing
from liger_models.data.sequences import Sequences, with_prompt


@dataclass
class SequenceStep(Step):
    """Its batches carry their own divisors, so `num_labels` is 1. Prompts have no batches until they are answered."""

    numbers: list[int] = field(default_factory=list)  # of the rows in the corpus, over all ranks
    rows: list[list[Document]] = field(default_factory=list)  # each a pair, or one document
    notes: list[Any] = field(default_factory=list)  # one for each row; see `Sequences`


class SequenceLoader(Loader):
    """A row is a pair or one document. Each prompt stands for a `group` of rows, and each step comes `repeats` times.

    With `one_step`, that holds all the rows, so that a mean over them does not depend on the size of a batch.
    `score_prompts` labels a chosen answer's prompt too.
    """

    corpus: Sequences
    sharing: Sharing | None = None  # see `with_sharing`
    _bundle = 1  # rows of one group that go to the same batch; `_micro_rows` then counts these bundles

    def __init__(
        self,
        corpus: Sequences,
        *,
        group: int = 1,
        repeats: int = 1,
        one_step: bool = False,
        score_prompts: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(corpus, packing=False, **options)
        self.width, self.score_prompts, self.one_step = 2 if corpus.kind == "pairs" else 1, score_prompts, one_step
        self.num_rows, self.rows_per_rank = len(corpus) // self.width, self._step_rows // self.world_size
        self._step_rows, self._repeats = self.num_rows if one_step else self._step_rows // group, repeats
        self.group = group
        self.steps_per_epoch = -(-self.num_rows // self._step_rows) * repeats

    def with_sharing(self, length_class: Callable[[int], Hashable]) -> Self:
        """The same batches, each with its documents' common starts laid out once."""
        shared = copy.copy(self)
        row_end = images.tokens.row_end if (images := self.corpus.image_processor) else ""
        row_end_id = self.corpus.tokenizer.token_to_id(row_end) if row_end else None
        shared.sharing = Sharing(self.corpus.image_id, length_class, row_end_id)
        return shared

    def with_whole_groups(self, answer: int, enough: int) -> Self:
        """The same steps, in batches of whole groups, unless a rank's rows of a step are not whole groups.

        An `answer` has at most that many tokens. Sharing shrinks a batch, so it takes more groups, until it has
        `enough` tokens or the size that it had.
        """
        shortest, prompt = int(self.corpus.lengths.min()), self.longest
        rows = self._micro_rows // self.world_size
        if self.sharing is None or self.sharing.length_class(shortest) != self.sharing.length_class(prompt + answer):
            return self  # a group's answers may be unable to share their prompt
        grouped = copy.copy(self)
        grouped._bundle = bundle = math.gcd(self.group, self.rows_per_rank)
        in_step, tokens, count = self.rows_per_rank // bundle, prompt + bundle * (answer + 1), -(-rows // bundle)
        for more in range(count + 1, min(in_step, rows * (prompt + answer) // tokens) + 1):
            if count * tokens < enough and in_step % more == 0:  # equal batches need less padding in CUDA graphs
                count = more
        grouped._micro_rows = count * self.world_size
        return grouped

    def sampled_sizes(self, answer: int) -> BatchSizes:
        """As `sizes`, for prompts that each get an `answer` of at most that many tokens."""
        prompts, count, bundle = self.corpus.lengths, self._micro_rows // self.world_size, self._bundle
        answers = bundle * (answer + 1) - 1  # each further one repeats the prompt's last token
        longest = self.longest + answer
        tokens = count * (self.longest + answers)  # a batch may hold answers to the longest prompt alone
        return BatchSizes(
            tokens=tokens,
            image_tokens=min(self._with_slack(count) * int(self.corpus.image_token_counts().max()), tokens),
            mean_tokens=count * (float(prompts.mean()) + answers),
            longest_example=longest,
            rows=self._with_slack(count) * bundle,
            batches=-(-self.rows_per_rank // (count * bundle)),
            split_tokens=count * bundle * longest,
        )

    def _token_counts(self) -> tuple[np.ndarray, np.ndarray]:
        lengths, image_tokens = (counts.copy() for counts in super()._token_counts())
        for second in range(1, len(lengths), 2) if self.width == 2 and self.sharing else ():
            rejected = self.corpus[second]
            lengths[second] = self._lengths([[self.corpus[second - 1], rejected]])[1]
            if rejected.images:
                image_tokens[second] = np.count_nonzero(rejected.ids[-lengths[second] :] == self.corpus.image_id)
        return lengths, image_tokens

    def _lengths(self, rows: Sequence[Row]) -> np.ndarray:
        """The tokens that each document of the `rows` adds, if they are laid out in this order."""
        lengths = np.array([len(document.ids) for row in rows for document in row], np.int64)
        return lengths - self.sharing.prefix_lengths(rows) if self.sharing else lengths

    def _documents_in(self, row: int) -> list[int]:
        return list(range(row * self.width, (row + 1) * self.width))

    def _build(self, rows: list[list[int]], gpu: int | None) -> Step:
        documents, kind = [[self.corpus[index] for index in row] for row in rows], self.corpus.kind
        numbers, notes = [row[0] // self.width for row in rows], [self.corpus.notes[row[0]] for row in rows]
        batches = () if kind == "prompts" else self.deal(documents, desirable=notes if kind == "labelled" else None)
        tokens = sum(len(document.ids) for row in documents for document in row)
        return SequenceStep(batches if self.one_step else list(batches), 1, tokens, {}, numbers, documents, notes)

    def example(self, tokens: int) -> dict[str, Any]:
        alone = copy.copy(self)
        alone.rank, alone.world_size, alone.balanced = 0, 1, False
        row = [made_up_document(max(tokens // self.width, 2))] * self.width  # all trained, so they share nothing
        return next(alone.deal([row], desirable=[True], advantages=[0.0]))

    def deal(
        self,
        rows: Sequence[Sequence[Document]],
        *,
        desirable: Sequence[bool] | None = None,
        advantages: Sequence[float] | None = None,
        old_logprobs: Sequence[Sequence[float]] | None = None,
        sampling_logprobs: Sequence[Sequence[float]] | None = None,
    ) -> Iterator[dict[str, Any]]:
        """This rank's micro-batches of a whole step's `rows`, as `collate` makes them, with more entries.

        Two lay the labels out as [sequences, most labels], with all the chosen answers before the rejected ones:
        `scored` marks the places of the labels, in their order, and `mask` those of the answers.
        The whole step has `num_rows` rows and `num_scored` labels, `num_chosen` of them in the rows' first documents.
        `row_numbers` lists the batch's rows. Each keyword has an entry for each row, and a batch gets those of its own.
        Sampled `rows` come in whole groups, one after another.
        """
        scored_rows = [[with_prompt(row[0], self.corpus), *row[1:]] if self.score_prompts else row for row in rows]
        counts = np.array([[d.trained.sum() for d in row] for row in scored_rows], np.int64).reshape(-1, self.width)
        totals = {"num_rows": len(rows), "num_scored": int(counts.sum()), "num_chosen": int(counts[:, 0].sum())}
        if desirable is not None:
            totals["num_desirable"] = sum(desirable)
        for shares in self._row_shares(scored_rows):
            share = shares[self.rank]
            order = [(i, side) for side in range(self.width) for i in share]
            sizes = np.array([counts[place] for place in order], dtype=np.int64)
            scored = np.arange(sizes.max(initial=1)) < sizes[:, None]
            answers = [rows[i][side].trained[scored_rows[i][side].trained] for i, side in order]
            arrays = {"scored": scored, "mask": _spread(answers, scored, bool)}
            if desirable is not None:
                arrays["desirable"] = np.array([desirable[i] for i in share], dtype=bool)
            if advantages is not None:
                arrays["advantages"] = np.array([advantages[i] for i in share], dtype=np.float32)
            for name, values in (("old_logprobs", old_logprobs), ("sampling_logprobs", sampling_logprobs)):
                if values is not None:
                    arrays[name] = _spread([values[i] for i in share], scored, np.float32)
            has_images = any(document.images for numbers in shares for i in numbers for document in rows[i])
            batch = self._collate([scored_rows[i] for i in share], has_images)
            yield batch | {name: torch.from_numpy(x) for name, x in arrays.items()} | totals | {"row_numbers": share}

    def _row_shares(self, rows: Sequence[Row]) -> Iterator[list[list[int]]]:
        """For each micro-batch of a step, each rank's rows. A bundle is cut only if it exceeds the token limit."""
        bundles, parts, sizes = [], list[list[int]](), list[int]()
        for start in range(0, len(rows), self._bundle):
            numbers, first = range(start, min(start + self._bundle, len(rows))), len(parts)
            before: list[Row] = []
            for number in self.sharing.order(rows, numbers) if self.sharing else numbers:
                added = int(self._lengths([*before, rows[number]])[-self.width :].sum())
                if before and sizes[-1] + added <= (self.token_limit or math.inf):
                    parts[-1].append(number)
                    sizes[-1] += added
                else:
                    parts.append([number])
                    sizes.append(int(self._lengths([rows[number]]).sum()) if before else added)
                before = [rows[number]]
            bundles.append(list(range(first, len(parts))))
        for shares in self._shares(bundles, np.array(sizes, np.int64)):
            yield [[number for part in share for number in sorted(parts[part])] for share in shares]

    def _collate(self, rows: Sequence[Row], any_rank_has_images: bool) -> dict[str, Any]:
        """`label_index` lists the labels of the rows' first documents, and then those of their second."""
        documents = self.filled([row[side] for side in range(self.width) for row in rows], any_rank_has_images)
        if self.sharing is None:
            return collate(documents, self.corpus.image_processor, end_to_end=True)
        order, count = self.sharing.order(rows, range(len(rows))), self.width * len(rows)
        laid_out = [*(rows[i] for i in order), documents[count:]]
        places = [*(side * len(rows) + i for i in order for side in range(self.width)), *range(count, len(documents))]
        return self.sharing.collate(laid_out, places, self.corpus.image_processor)


def _spread(rows: Sequence[Any], places: np.ndarray, dtype: type) -> np.ndarray:
    """The rows' values at the marked `places`, and 0 elsewhere."""
    table: np.ndarray = np.zeros(places.shape, dtype)
    table[places] = np.concatenate([[], *rows])
    return table
