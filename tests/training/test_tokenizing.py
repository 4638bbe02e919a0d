"""A data set is tokenized once, by all ranks together, and again only if its tokens could differ."""

import copy
import datetime
import os
import shutil
import socket
import tempfile
import time

import pytest
import torch
from PIL import Image

from liger_models.data import blocks, cache, sources
from liger_models.data.encoding import Encoder
from liger_models.data.mixture import Member, Mixture
from liger_models.data.preparation import encode_all
from liger_models.data.sequences import SequenceEncoder
from liger_models.data.sources import Selection
from liger_models.images.processor import load_processor
from liger_models.training import tokenizing
from liger_models.training.parallel import Ranks, join_ranks
from liger_models.training.run import train
from tests.data.helpers import make_tokenizer
from tests.training.runs import assert_same_run, run, sentences, write_rows
from tests.training.task_runs import pairs

ALONE = Ranks(torch.device("cpu"))
CHAT = {"messages": [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}]}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("LIGER_MODELS_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache" / "tokens"


@pytest.fixture
def chat(tmp_path):
    return write_rows(tmp_path / "chat.jsonl", [CHAT])


def count_rows(patch):
    """A list that gets the place of each row that this process tokenizes."""
    real, seen = Encoder.encode, []

    def encode(self, rows, *args):
        return real(self, (seen.append(row.where) or row for row in rows), *args)

    patch.setattr(Encoder, "encode", encode)
    return seen


def encoder(kind=None, tokenizer=None, **options):
    options = {"max_length": 40} | options
    tokenizer = tokenizer or make_tokenizer()
    return SequenceEncoder(kind, tokenizer, **options) if kind else Encoder(tokenizer, **options)


def summary(corpus):
    documents = [(each.ids.tolist(), each.trained.tolist(), list(each.images)) for each in corpus]
    return documents, getattr(corpus, "notes", None), corpus.fingerprint, corpus.report


@pytest.fixture
def is_reused(monkeypatch):
    """Whether the cache served a data set. Either way, it must be what tokenizing gives."""
    seen = count_rows(monkeypatch)

    def check(source, **options):
        source = source if isinstance(source, Selection) else Selection(source)
        expected = summary(encode_all(encoder(**options), source, "train"))
        seen.clear()
        assert summary(tokenizing.shared_corpus(encoder(**options), source, "train", ALONE)) == expected
        return not seen

    return check


def test_tokens_are_reused_until_the_data_changes(is_reused, tmp_path):
    path, pattern = write_rows(tmp_path / "a.jsonl", [{"text": "one"}]), str(tmp_path / "*.jsonl")
    assert [is_reused(pattern), is_reused(pattern), is_reused(path)] == [False, True, True]
    before = path.stat()
    write_rows(path, [{"text": "two"}])
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))  # as `cp -p` leaves it
    assert not is_reused(pattern)
    write_rows(tmp_path / "b.jsonl", [CHAT])
    assert not is_reused(pattern)


def test_tokens_are_not_reused_under_other_settings(is_reused, chat, tmp_path):
    def tokenizer(change):
        change(made := copy.deepcopy(make_tokenizer()))
        return made

    def dated(made):
        made.chat_template = "{{ strftime_now('%d') }}" + made.chat_template

    days = [datetime.date(2025, 1, day) for day in (1, 2)]
    assert [is_reused(chat, date=day) for day in days] == [False, True]
    for options in (
        {"max_length": 39},
        {"assistant_only_loss": False},
        {"kind": "prompts"},
        {"tokenizer": tokenizer(lambda made: made.add_tokens("user"))},
        {"tokenizer": tokenizer(lambda made: setattr(made, "eos_token", made.pad_token))},
        *({"tokenizer": tokenizer(dated), "date": day} for day in days),
    ):
        assert [is_reused(chat, **options), is_reused(chat, **options)] == [False, True], options
    assert not is_reused(Selection(chat, system_prompt="S"))
    path = write_rows(tmp_path / "b.jsonl", sentences(9))
    for seed in (0, 1):
        assert not is_reused(Mixture([Member(path, weight=0.5)], seed))


def test_tokens_are_not_reused_for_another_image(is_reused, pretrained, tmp_path):
    processor = load_processor(pretrained("internvl"))
    options = {"tokenizer": processor.tokenizer, "image_processor": processor.image_processor, "max_length": 999}
    path = write_rows(tmp_path / "a.jsonl", [CHAT | {"image": "a.png"}])
    for size in (32, 32), (96, 32):
        Image.new("RGB", size).save(tmp_path / "a.png")
        assert [is_reused(path, **options), is_reused(path, **options)] == [False, True]


def test_tables_are_reused_unless_they_have_a_transform(is_reused, tmp_path):
    datasets = pytest.importorskip("datasets")
    datasets.Dataset.from_list(sentences(6)).save_to_disk(tmp_path / "table")
    table = datasets.load_from_disk(tmp_path / "table")
    assert [is_reused(each) for each in (table, table, table.select([1, 0]))] == [False, True, False]
    assert not any(is_reused(table.with_transform(dict)) for _ in range(2))


def test_the_cache_is_private_and_holds_only_what_can_be_used(is_reused, folder, chat, tmp_path):
    assert not is_reused([CHAT]) and not folder.exists()  # rows in memory
    with pytest.raises(ValueError, match="line 2"):
        path = write_rows(tmp_path / "a.jsonl", [CHAT, {"a": 1}])
        tokenizing.shared_corpus(encoder(), Selection(path), "train", ALONE)
    assert not list(folder.iterdir())
    is_reused(chat)
    (entry,) = folder.iterdir()
    assert entry.stat().st_mode & 0o077 == 0
    for name in "tokens", "index":
        for file in folder.glob(f"*/{name}"):
            file.write_bytes(b"")
        assert [is_reused(chat), is_reused(chat)] == [False, True]


def test_the_columns_of_prompts_are_kept_if_they_are_plain(is_reused, datasets, tmp_path):
    for number, (value, is_plain) in enumerate([({"a": [b"1"], "b": 0.5}, True), (datetime.date(2025, 1, 1), False)]):
        datasets.Dataset.from_list([{"prompt": "a", "value": value}]).to_parquet(path := tmp_path / f"{number}.parquet")
        assert [is_reused(path, kind="prompts") for _ in range(2)] == [False, is_plain]


@pytest.mark.parametrize(("days", "finished", "stays"), [(29, 1, True), (31, 1, False), (0.9, 0, True), (2, 0, False)])
def test_old_entries_and_those_of_killed_runs_are_deleted(days, finished, stays, is_reused, folder, chat):
    is_reused(chat)
    (entry,) = folder.iterdir()
    if not finished:
        (entry / "index").unlink()
    for path in entry, *entry.iterdir():
        os.utime(path, (0, time.time() - days * 86400))
    is_reused(chat, max_length=39)
    assert entry.exists() == stays


def test_a_cache_that_is_off_read_only_or_too_large_gains_nothing(is_reused, chat, monkeypatch, capsys):
    is_reused(chat)
    usage = shutil.disk_usage(chat)._replace(free=100)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    assert [is_reused(chat), is_reused(chat, max_length=39), is_reused(chat, max_length=39)] == [True, False, False]
    assert "The tokens are not kept" in capsys.readouterr().out
    for setting in "", os.devnull:
        monkeypatch.setenv("LIGER_MODELS_CACHE", setting)
        assert not any(is_reused(chat) for _ in range(2))


def test_two_runs_at_once_leave_one_entry(folder, chat, monkeypatch):
    real = Encoder.encode

    def encode(*args):
        monkeypatch.setattr(Encoder, "encode", real)
        tokenizing.shared_corpus(encoder(), Selection(chat), "train", ALONE)
        return real(*args)

    expected = summary(encode_all(encoder(), chat, "train"))
    monkeypatch.setattr(Encoder, "encode", encode)
    assert summary(tokenizing.shared_corpus(encoder(), Selection(chat), "train", ALONE)) == expected
    assert len(list(folder.iterdir())) == 1


def test_a_resumed_run_tokenizes_nothing(pretrained, tmp_path, monkeypatch):
    base, path, seen = pretrained("llama"), write_rows(tmp_path / "a.jsonl", sentences()), count_rows(monkeypatch)
    for number, options in enumerate([{"model": "llama"}, {"model": base, "eos_token": "<|end|>"}]):
        whole, resumed = tmp_path / f"whole-{number}", tmp_path / f"resumed-{number}"
        run(folder=whole, dataset=str(path), test_split_size=4, save_steps=2, eval_steps=4, **options)
        train(resume_from_checkpoint=whole / "checkpoint-2", output_dir=resumed)
        assert_same_run(resumed, whole)
        assert len(seen) == 40 * (number + 1)
        assert not {file.name for file in whole.rglob("*")} & {*blocks.Block._fields}


def test_a_mixture_reads_each_file_once(tmp_path, monkeypatch):
    files, real, opened = [write_rows(tmp_path / f"{n}.jsonl", sentences(9, n)) for n in (0, 1)], sources.read_file, []
    monkeypatch.setattr(sources, "read_file", lambda path, *args: opened.append(path) or real(path, *args))
    source = Selection(Mixture([Member(file, weight=0.7) for file in files], shuffle=True, test_size=2))
    found = [tokenizing.shared_corpus(encoder(), source, split, ALONE).report.rows for split in ("train", "test")]
    assert found == [10, 2] and opened == files


def on_a_rank(source, root, options, shares_disk=True):
    with pytest.MonkeyPatch.context() as patch, join_ranks("cpu") as ranks:
        patch.setenv("LIGER_MODELS_CACHE", str(root))
        patch.setattr(tempfile, "tempdir", str(root.parent / "temporary"))
        patch.setattr(tokenizing, "_ROWS", 4)
        patch.setattr(tokenizing, "_SENT", 100)
        if not shares_disk and ranks.rank > 0:  # ranks 1 and 2 are one node, and rank 3 is another
            patch.setattr(cache, "is_kept", lambda entry: False)
            patch.setattr(socket, "gethostname", lambda: f"node-{ranks.rank // 3}")
        seen = count_rows(patch)
        corpus = tokenizing.shared_corpus(encoder(**options), Selection(source), "train", ranks)
        return summary(corpus), seen, corpus.block.tokens.filename


@pytest.mark.parametrize("shares_disk", [True, False])
def test_ranks_share_the_work_and_get_the_corpus_of_one_process(shares_disk, world_of_4, tmp_path):
    (tmp_path / "temporary").mkdir()
    rows = [row | {"id": n} for n, row in enumerate(sentences(50))]
    for own, options in (rows, {"max_length": 20}), (pairs(30), {"kind": "labelled", "max_length": 200}):
        source = write_rows(tmp_path / f"{len(own)}.jsonl", own)
        expected = summary(encode_all(encoder(**options), source, "train"))
        for tokenized in len(own), 0:
            found, seen, files = zip(
                *world_of_4.call(on_a_rank, source, tmp_path / "c", options, shares_disk), strict=True
            )
            assert all(each == expected for each in found)
            assert len({row for each in seen for row in each}) == sum(map(len, seen)) == tokenized
            assert max(map(len, seen)) <= tokenized * 0.4 and len(set(files)) == (1 if shares_disk else 3)
    assert not list((tmp_path / "temporary").iterdir())


def test_every_rank_names_the_first_bad_row(world_of_4, tmp_path):
    path = write_rows(tmp_path / "a.jsonl", [*sentences(24), {"a": 1}, *sentences(5), {"b": 1}])
    for error in world_of_4.outcomes(on_a_rank, path, tmp_path / "c", {}):
        assert isinstance(error, ValueError) and f"{path}, line 25" in str(error)
    assert not list((tmp_path / "c" / "tokens").iterdir())
