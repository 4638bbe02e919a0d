"""Packing, batches, and how steps are dealt out to ranks."""

import itertools
import random
import threading
from collections import Counter

import numpy as np
import pytest

from liger_models.data import Document, Loader, collate, prepare
from liger_models.data.packing import pack
from tests.data.helpers import documents_in, make_tokenizer


def numbered_corpus(count, max_length=32, seed=0):
    """Documents of random lengths, no two alike."""
    generator = random.Random(seed)
    rows = [
        {"prompt": f"{number}:", "completion": "x" * generator.randrange(max_length - 6)} for number in range(count)
    ]
    return prepare(rows, make_tokenizer(), max_length=max_length)


def test_documents_of_3_and_5_tokens_share_no_label():
    documents = [Document(np.arange(1, 4), np.ones(3, bool)), Document(np.arange(4, 9), np.arange(5) >= 3)]
    assert {name: tensor.tolist() for name, tensor in collate(documents).items()} == {
        "input_ids": [[1, 2, 3, 4, 5, 6, 7, 8]],
        "position_ids": [[0, 1, 2, 0, 1, 2, 3, 4]],
        "shift_labels": [[2, 3, -100, -100, -100, 7, 8, -100]],
        "label_index": [0, 1, 5, 6],
    }


def test_documents_of_one_length_need_no_positions():
    batch = collate([Document(np.arange(3), np.ones(3, bool))] * 2)
    assert batch["shift_labels"].tolist() == [[1, 2, -100]] * 2 and "position_ids" not in batch
    assert batch["label_index"].tolist() == [0, 1, 3, 4]


@pytest.mark.parametrize("seed", range(20))
def test_packing_equals_the_plain_best_fit(seed):
    generator = np.random.default_rng(seed)
    capacity = int(generator.integers(2, 100))
    lengths = generator.integers(1, generator.integers(1, capacity) + 2, size=generator.integers(1, 200))
    fills = []
    for length in sorted(lengths, reverse=True):
        if fitting := [fill for fill in fills if fill + length <= capacity]:
            fills[fills.index(max(fitting))] += length
        else:
            fills.append(length)
    assert sorted(np.bincount(pack(lengths, capacity), weights=lengths)) == sorted(fills)


@pytest.mark.parametrize("seed", range(25))
def test_an_epoch_holds_each_document_once_on_any_number_of_ranks(seed):
    generator = random.Random(seed)
    corpus = numbered_corpus(generator.randint(1, 60), seed=seed)
    world_size, batch_size, accumulate = (generator.randint(1, 4) for _ in range(3))
    options = {"packing": generator.random() < 0.5, "shuffle": generator.random() < 0.5, "seed": seed}
    alone = Loader(corpus, batch_size=world_size * batch_size * accumulate, **options)
    ranks = [
        Loader(corpus, batch_size=batch_size, accumulate=accumulate, rank=rank, world_size=world_size, **options)
        for rank in range(world_size)
    ]
    seen = Counter()
    for whole, *shares in zip(*(loader.steps(0, loader.steps_per_epoch) for loader in [alone, *ranks]), strict=True):
        batches = [batch for share in shares for batch in share.batches]
        documents = documents_in(batches)
        assert sorted(documents) == sorted(documents_in(whole.batches))
        assert len({len(share.batches) for share in shares}) == 1
        assert all(0 < batch["input_ids"].numel() <= batch_size * corpus.max_length for batch in batches)
        assert {share.num_labels for share in shares} == {sum(len(batch["label_index"]) for batch in batches)}
        assert {share.num_tokens for share in shares} == {sum(len(ids) for ids, _ in documents)}
        seen.update(documents)
    assert seen == Counter(documents_in(collate([document]) for document in corpus))


def tokens_by_rank(lengths, world_size, limit=None, **options):
    """[micro-batches, ranks] of the first step, without the documents that only keep a rank in step."""
    corpus = prepare([{"input_ids": [5] * length} for length in lengths], make_tokenizer(), max_length=1000)
    options |= {"packing": False, "shuffle": False, "world_size": world_size}
    loaders = [Loader(corpus, rank=rank, **options).with_token_limit(limit) for rank in range(world_size)]
    steps = [next(loader.steps()).batches for loader in loaders]
    return np.array([[sum(len(ids) for ids, _ in documents_in([batch])) for batch in step] for step in steps]).T


def test_ranks_get_like_numbers_of_tokens_and_not_of_rows():
    assert tokens_by_rank([30, 10, 10, 10], 2, batch_size=2).tolist() == [[30, 30]]
    assert tokens_by_rank([90, 5, 80, 6], 2, batch_size=1, accumulate=2).tolist() == [[90, 80], [5, 6]]
    assert tokens_by_rank([30, 10, 10, 10], 2, batch_size=2, whole_batches=True).tolist() == [[40, 20]]
    assert tokens_by_rank([30, 30, 10, 20, 20, 30], 2, limit=40, batch_size=3).sum(0).tolist() == [70, 70]


@pytest.mark.parametrize("seed", range(30))
def test_no_balanced_batch_exceeds_the_planned_size(seed):
    generator = np.random.default_rng(seed)
    world_size, batch_size, accumulate = (int(n) for n in generator.integers([2, 1, 1], 5))
    lengths = generator.lognormal(3, generator.random(), generator.integers(1, 70)).astype(int).clip(2, 900)
    corpus = prepare([{"input_ids": [5] * length} for length in lengths], make_tokenizer(), max_length=1000)
    options = {"batch_size": batch_size, "accumulate": accumulate, "packing": False, "world_size": world_size}
    loaders = [Loader(corpus, rank=rank, **options) for rank in range(world_size)]
    most = max(b["input_ids"].numel() for loader in loaders for step in loader.steps(0, 5) for b in step.batches)
    assert most <= loaders[0].sizes(5).tokens < 2 * most


def test_ranks_with_2_and_7_labels_both_divide_by_9():
    corpus = prepare([{"text": "1"}, {"text": "123456"}], make_tokenizer(), max_length=8)
    steps = [next(Loader(corpus, batch_size=1, rank=rank, world_size=2).steps()) for rank in range(2)]
    assert sorted(len(step.batches[0]["label_index"]) for step in steps) == [2, 7]
    assert [step.num_labels for step in steps] == [9, 9]


def test_3_batches_on_2_ranks_leave_one_without_labels():
    loader = Loader(numbered_corpus(3), batch_size=1, packing=False, shuffle=False, rank=1, world_size=2)
    first, last = (step.batches[0] for step in loader.steps(0, loader.steps_per_epoch))
    assert first["input_ids"][0].tolist() == min(loader.corpus[0].ids.tolist(), loader.corpus[1].ids.tolist(), key=len)
    assert last["input_ids"].numel() < 4 and (last["shift_labels"] == -100).all() and len(last["label_index"]) == 0


def test_a_step_follows_from_its_number_and_the_seed():
    corpus = numbered_corpus(40)

    def run(seed, start, stop):
        steps = Loader(corpus, batch_size=2, accumulate=2, seed=seed).steps(start)
        return [documents_in(step.batches) for step in itertools.islice(steps, stop - start)]

    epoch = Loader(corpus, batch_size=4).steps_per_epoch
    unbroken = run(0, 0, 3 * epoch)
    assert run(0, epoch + 2, 3 * epoch) == unbroken[epoch + 2 :]
    assert unbroken[:epoch] != unbroken[epoch : 2 * epoch]
    assert run(1, 0, epoch) != unbroken[:epoch]


def test_packed_rows_are_nearly_full():
    corpus = numbered_corpus(500)
    assert corpus.report.tokens / (Loader(corpus, batch_size=1).num_rows * corpus.max_length) > 0.95


def test_leaving_the_steps_ends_their_threads():
    steps = Loader(numbered_corpus(5), batch_size=1).steps()
    before = set(threading.enumerate())
    next(steps)
    (thread,) = set(threading.enumerate()) - before
    steps.close()
    thread.join(30)
    assert not thread.is_alive()


def test_bad_sizes_are_refused():
    with pytest.raises(ValueError, match="at least 1"):
        Loader(numbered_corpus(1), batch_size=0)
    with pytest.raises(ValueError, match="at least 2 tokens"):
        prepare(["a"], make_tokenizer(), max_length=1)


@pytest.mark.gpu
def test_batches_are_pinned():
    steps = Loader(numbered_corpus(1), batch_size=1, rank=1, world_size=2).steps()
    assert all(tensor.is_pinned() for tensor in next(steps).batches[0].values() if tensor.numel())
