"""A stream gives each row once an epoch, the same on any number of ranks, and resumes where it stopped."""

import datetime
import json
import random
import zipfile
from collections import Counter

import pytest
import torch

from liger_models.data import builtin, sources
from liger_models.data.mixture import Member, Mixture
from liger_models.data.sources import Selection
from liger_models.data.streams import Reader
from liger_models.training.job import prepare_job
from liger_models.training.parallel import Ranks
from liger_models.training.run import train
from liger_models.training.settings import TrainSettings
from tests.data.helpers import documents_in
from tests.training.runs import assert_same_run, run, sentences, write_rows
from tests.training.task_runs import assert_close_runs as assert_close_tasks
from tests.training.task_runs import pairs, task_options
from tests.training.world import assert_close_runs

STREAM = dict(dataset_streaming=True, shuffle_buffer_size=6)


def shards(folder, rows, count):
    folder.mkdir()
    for n in range(count):
        write_rows(folder / f"{n}.jsonl", rows[n * len(rows) // count : (n + 1) * len(rows) // count])
    return str(folder)


def numbered(name, count):
    return [{"text": f"{name} {n}"} for n in range(count)]


def reader(source, shuffle=True):
    return Reader(Selection(source, streaming=True), "train", shuffle=shuffle, seed=1, for_rewards=False)


def buffers(source, size, count, place=(), shuffle=True):
    """The texts of each of `count` buffers, and the place after each, as JSON keeps it."""
    read, found = reader(source, shuffle).read, []
    for _ in range(count):
        rows, place, _ = read(place, size)
        found.append(([row.value["text"] for row, _ in rows], place))
    return found


def assert_resumes_anywhere(source, size, count, shuffle=True):
    whole = buffers(source, size, count, shuffle=shuffle)
    for done, (_, place) in enumerate(whole, 1):
        assert buffers(source, size, count - done, place, shuffle) == whole[done:]
    return [text for texts, _ in whole for text in texts]


@pytest.mark.parametrize("seed", range(8))
def test_an_epoch_holds_each_row_once_and_resumes_anywhere(seed, tmp_path):
    draw = random.Random(seed)
    rows = [numbered(name, draw.randint(1, 12)) for name in "abc"[: draw.randint(1, 3)]]
    members = [Member(shards(tmp_path / str(n), own, draw.randint(1, 4))) for n, own in enumerate(rows)]
    texts, size, shuffle = [row["text"] for own in rows for row in own], draw.randint(1, 9), bool(seed % 2)
    found = assert_resumes_anywhere(Mixture(members), size, 2 * -(-len(texts) // size), shuffle)
    for epoch in found[: len(texts)], found[len(texts) :]:
        assert sorted(epoch) == sorted(texts) if shuffle else epoch == texts


def test_a_mixture_keeps_its_fractions_and_weights():
    a, b = numbered("a", 1000), numbered("b", 3)
    found = assert_resumes_anywhere(Mixture([Member(a, fraction=3), Member(b, fraction=1)]), 8, 5)
    assert Counter(text[0] for text in found) == {"a": 30, "b": 10}
    (first, _), (second, _) = buffers(Mixture([Member(a, weight=0.25), Member(b, weight=0)]), 1000, 2)
    assert first == second and 200 < len(first) < 300 and {text[0] for text in first} == {"a"}


def test_a_buffer_of_large_rows_holds_fewer():
    assert len(buffers([{"text": "a" * 2**16}] * 20, 20, 1)[0][0]) == 5


def test_datasets_streams_shards_and_stores_nothing(datasets, tmp_path):
    rows, fsspec = numbered("a", 12), pytest.importorskip("fsspec")
    for n in range(3):
        table = datasets.Dataset.from_list(rows[4 * n : 4 * n + 4])
        table.to_parquet(tmp_path / "set" / f"train-{n}.parquet")
        with fsspec.open(f"memory://{tmp_path.name}/{n}.jsonl", "w") as file:
            file.write("".join(json.dumps(row) + "\n" for row in table))
    datasets.Dataset.from_list(rows).save_to_disk(tmp_path / "saved", num_shards=2)
    remote = Member("json", files={"data_files": {"train": [f"memory://{tmp_path.name}/*.jsonl"]}})
    for source in str(tmp_path / "set"), str(tmp_path / "saved"), Mixture([remote]), str(tmp_path / "set/*.parquet"):
        assert len(reader(source).parts[0]) > 1
        assert Counter(assert_resumes_anywhere(source, 6, 3)[:12]) == Counter(row["text"] for row in rows)
    assert not list((tmp_path / "cache").rglob("*.arrow"))


def test_a_hub_id_is_streamed_for_evaluation_too(datasets, pretrained, monkeypatch):
    calls, table = [], datasets.Dataset.from_list(sentences(9))
    monkeypatch.setattr("liger_models.weights.hub.Source.offline", None)
    monkeypatch.setattr(datasets, "load_dataset", lambda *_, **o: calls.append(o) or table.to_iterable_dataset(3))
    for options, rows in (dict(do_eval=True), 9), (dict(eval_dataset="owner/name", dataset_test_split="test[:4]"), 4):
        job = job_of(pretrained("llama"), dataset="owner/name", **options)
        assert (job.loader.corpus.report.rows, job.eval_loader.corpus.report.rows) == (6, rows)
    assert [row["text"] for row in table][:4] == [
        job.processor.tokenizer.decode(document.ids, skip_special_tokens=True) for document in job.eval_loader.corpus
    ]
    with pytest.raises(ValueError, match="A stream has no slice"):
        job_of(pretrained("llama"), dataset="owner/name", do_eval=True, dataset_test_split="test[:10%]")
    assert all(call["streaming"] for call in calls) and {call["split"] for call in calls} == {"train", "test"}


def test_streamed_images_are_read_from_their_archive(datasets, tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("a.png", b"pixels")
        archive.writestr("metadata.jsonl", json.dumps({"file_name": "a.png", "text": "A."}))
    source = Mixture([Member("imagefolder", files={"data_files": {"train": [str(tmp_path / "a.zip")]}})])
    ((row, _),), *_ = reader(source).read((), 1)
    assert row.value["image"]["bytes"] == b"pixels"


def job_of(model, **options):
    settings = TrainSettings(str(model), **STREAM | dict(max_steps=4, device="cpu") | options)
    return prepare_job(settings, Ranks(torch.device("cpu")), datetime.date(2025, 1, 1))


@pytest.mark.parametrize("packing", [False, True])
def test_steps_hold_each_document_once_within_the_planned_size(packing, pretrained):
    options = dict(dataset=sentences(), packing=packing, max_length=32, per_device_train_batch_size=1)
    whole = job_of(pretrained("llama"), **options, dataset_streaming=False, shuffle_buffer_size=10_000).loader
    loader = job_of(pretrained("llama"), **options).loader
    batches = [batch for step in loader.steps(0, 40) for batch in step.batches]
    expected = documents_in(batch for step in whole.steps(0, whole.steps_per_epoch) for batch in step.batches)
    found = documents_in(batches)
    assert sorted(found[:40]) == sorted(expected) and found[:40] != found[40:80] and (len(found) > 40) == packing
    assert max(batch["input_ids"].numel() for batch in batches) <= loader.sizes(40).tokens == 32


def test_later_rows_are_cut_near_the_first_buffers_longest_and_counted(pretrained, capsys):
    rows = [{"prompt": "a", "completion": " cat" * count} for count in [5] * 6 + [2000]]
    loader = job_of(pretrained("llama"), dataset=rows, shuffle_dataset=False, per_device_train_batch_size=7).loader
    (step,) = loader.steps(0, 1)
    assert max(len(ids) for ids, _ in documents_in(step.batches)) == loader.longest <= 1024
    assert "1 cut to the maximum length" in capsys.readouterr().out


def test_a_resume_reads_only_the_first_file_and_its_own(tmp_path, monkeypatch):
    data = shards(tmp_path / "data", sentences(72), 9)
    options = STREAM | dict(dataset=data, max_steps=12, save_steps=11, shuffle_dataset=False, packing=False)
    run("llama", tmp_path / "whole", **options)
    real, opened = sources.read_file, set()
    monkeypatch.setattr(sources, "read_file", lambda path, *args: opened.add(path.stem) or real(path, *args))
    resume = dict(resume_from_checkpoint=tmp_path / "whole/checkpoint-11", output_dir=tmp_path / "resumed")
    train(**resume)
    assert_same_run(tmp_path / "resumed", tmp_path / "whole")
    assert {"0", "5"} <= opened <= {"0", "5", "6"}
    write_rows(tmp_path / "data" / "5.jsonl", sentences(8, seed=5))
    resume["output_dir"] = tmp_path / "changed"
    with pytest.raises(ValueError, match="other tokens there"):
        train(**resume)
    assert train(**resume, ignore_data_skip=True).metrics[-1]["step"] == 12


@pytest.mark.parametrize(
    "name",
    [
        "dpo",
        "grpo",
        *(pytest.param(n, marks=pytest.mark.slow) for n in ("kto", "orpo", "reward", "distill", "on-policy")),
    ],
)
def test_each_task_trains_on_a_stream_as_on_the_whole(name, pretrained, tmp_path):
    base, options = pretrained("llama"), task_options(name, pretrained("qwen3"))
    rows = sentences(16) if name == "distill" else pairs(16)
    options |= dict(dataset=rows, shuffle_dataset=False, save_steps=1, eval_dataset=None, eval_steps=0.25)
    run(base, tmp_path / "whole", **options)
    run(base, tmp_path / "stream", **options | STREAM | dict(shuffle_buffer_size=3))
    for folder in "whole", "stream":  # a stream counts as one epoch
        lines = map(json.loads, (file := tmp_path / folder / "metrics.jsonl").read_text().splitlines())
        write_rows(file, [line | {"epoch": line["step"] / 3} for line in lines])
    assert_close_tasks(tmp_path / "stream", tmp_path / "whole")
    for step in (1, 2) if name == "grpo" else (2,):  # between the steps that share their answers, and after them
        start = tmp_path / f"stream/checkpoint-{step}"
        run(base, tmp_path / str(step), resume_from_checkpoint=start, **options | STREAM | dict(shuffle_buffer_size=3))
        assert_same_run(tmp_path / str(step), tmp_path / "stream")


def test_ranks_train_as_one_process_and_resume_on_another_number(world, pretrained, tmp_path):
    base, options = (
        pretrained("qwen3"),
        STREAM | dict(dataset=shards(tmp_path / "data", sentences(30), 3), packing=True),
    )
    world.compare(base, tmp_path, **options)
    world.run(base, tmp_path / "more", resume_from_checkpoint=tmp_path / "one/checkpoint-3", **options)
    world.alone(base, tmp_path / "fewer", resume_from_checkpoint=tmp_path / "ranks/checkpoint-3", **options)
    for name in "more", "fewer":
        assert_close_runs(tmp_path / name, tmp_path / "one")


@pytest.mark.slow
@pytest.mark.parametrize(("name", "layout"), [("grpo", {}), ("kto", {}), ("dpo", {"cp_size": 2})])
def test_post_training_streams_on_ranks(name, layout, world, pretrained, tmp_path):
    world.compare(pretrained("qwen3"), tmp_path, layout, **task_options(name, None) | STREAM)


def test_a_bad_row_is_named_on_all_ranks_and_the_run_goes_on_without_it(gloo, pretrained, tmp_path):
    path, base = write_rows(tmp_path / "a.jsonl", [*sentences(23), {"a": 1}, *sentences(9)]), pretrained("qwen3")
    options = gloo.options(**STREAM, dataset=str(path), max_steps=7, save_steps=0, eval_dataset=None, eval_steps=0.25)
    for error in gloo.outcomes(run, base, tmp_path / "run", **options):
        assert f"{path}, line 24" in str(error)
    assert list((tmp_path / "run").glob("checkpoint-*"))
    write_rows(path, [*sentences(23), *sentences(9)])
    options |= dict(per_device_train_batch_size=2, resume_from_checkpoint=True)
    assert run(base, tmp_path / "run", **options).metrics[-1]["step"] == 7


def test_images_stream_if_the_first_buffer_has_some(pretrained):
    base, pictures = pretrained("internvl"), builtin.drawings(9, 32)
    loader = job_of(base, dataset=pictures, per_device_train_batch_size=4).loader
    assert (
        all(len(step.batches[0]["pixel_values"]) >= 4 for step in loader.steps(0, 3)) and loader.sizes(3).image_tokens
    )
    with pytest.raises(ValueError, match="first buffer had none"):
        list(job_of(base, dataset=sentences(6) + pictures).loader.steps(0, 2))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(max_steps=None), "needs --max-steps"),
        (dict(test_split_size=2), "a stream lacks"),
        (dict(save_strategy="epoch"), "no known epochs"),
        (dict(dataset=iter(sentences())), "an iterator cannot be"),
        (dict(dataset=[]), "no rows"),
        (dict(dataset=[{"text": " "}]), "nothing to train on"),
        (dict(dataset_streaming=False), "is for --dataset-streaming"),
    ],
)
def test_what_cannot_stream_is_refused(options, message, pretrained):
    with pytest.raises(ValueError, match=message):
        job_of(pretrained("llama"), **dict(dataset=sentences()) | options)
