"""Data that could be taken in two ways is read as it was meant, refused, or counted in the report."""

import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from liger_models.data import Report, prepare
from liger_models.data.messages import parse_messages
from liger_models.data.sources import read_rows
from tests.data.helpers import assistant, make_tokenizer, trained_texts, user


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def rows_of(source, split="train"):
    report = Report()
    return [row.value for row in read_rows(source, split, report)], report


def name_themselves(*names):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(json.dumps({"text": name}))


@pytest.mark.parametrize(
    ("read", "unread", "reported"),
    [
        ("sft_train_test/train.jsonl", "sft_train_test/test.jsonl", False),
        ("sft_train/a_train.jsonl", "sft_train/a_test.jsonl", False),
        ("train/unit_test.jsonl", "test/unit_test.jsonl", False),
        ("trainset.jsonl", "testset.jsonl", False),
        ("TrainData.jsonl", "ValData.jsonl", False),
        ("train.jsonl", "web_dev.jsonl", True),
        ("train.jsonl", "dev_tools_train.jsonl", True),
        ("a.jsonl", "__b.jsonl", True),
        ("a.jsonl", "__MACOSX/b.jsonl", False),
    ],
)
def test_the_files_of_a_split(read, unread, reported):
    name_themselves(f"d/{read}", f"d/{unread}")
    rows, report = rows_of("d")
    assert rows == [{"text": f"d/{read}"}]
    assert report.places.get("skipped_files") == ([f"d/{unread}"] if reported else None)


def test_joined_words_make_no_split_without_one_to_train_on():
    name_themselves("d/Maths.jsonl", "d/WebDev.jsonl")
    assert len(rows_of("d")[0]) == 2


def test_files_that_datasets_leaves_out_are_reported():
    name_themselves("d/train-c.jsonl")
    for name in "train-a", "train-b", "test", "extra":
        pq.write_table(pa.table({"text": [name]}), f"d/{name}.parquet")
    rows, report = rows_of("d")
    assert rows == [{"text": "train-a"}, {"text": "train-b"}]
    assert report.places["skipped_files"] == ["d/extra.parquet", "d/train-c.jsonl"]


def test_paths_are_never_trained_on_as_text():
    name_themselves(*(names := ["d/a.jsonl", "e/b.jsonl"]))
    for source in names, iter(names), set(names), ["d", "e"], ["*/*.jsonl"], map(Path, names):
        assert rows_of(source)[0] == [{"text": name} for name in names]
    for typo in "e/c.jsonl", "e/b.jsnl":
        with pytest.raises(FileNotFoundError, match=typo):
            rows_of([names[0], typo])
    with pytest.raises(FileNotFoundError, match=r"a\.jsonl"):
        rows_of(["a.jsonl", "b.jsonl"])
    with Path(names[0]).open() as file, pytest.raises(ValueError, match=r"Pass the path d/a\.jsonl"):
        rows_of(file)
    for texts in ["See a.jsonl", "d"], ["d", "word"], ["https://example.org/a.txt"], []:
        assert rows_of(texts)[0] == rows_of(iter(texts))[0] == texts


@pytest.mark.parametrize(
    ("name", "text", "pairs", "finding"),
    [
        ("a.csv", "Training data,Text,2024\nprompt,completion,id\nQ,A,1\n", ["Q", "A"], "skipped_lines"),
        ("a.csv", "prompt,completion,id\nq,a,1\ncompletion,prompt,source\nA,Q,x\n", [*"qaQA"], "reordered_columns"),
        ("a.csv", "prompt,completion\nq,a\n\ufeffid,completion,prompt\n1,A,Q\n", [*"qaQA"], "reordered_columns"),
        ("a.csv", "prompt,completion\nQuestion,Answer\n", ["Question", "Answer"], "header_like_rows"),
        ("a.csv", 'prompt,completion,"Cost (USD, net)"\nf(x):,    return x,1\n', ["f(x):", "    return x"], None),
        ("a.tsv", "prompt\tcompletion\t note\nIt is\t blue\t\n", ["It is", " blue"], None),
        ("a.tsv", 'prompt\tcompletion\nq\t"To be\nr\t12"\n', ["q", "To be\nr\t12"], "joined_lines"),
        ("a.tsv", 'prompt\tcompletion\nq\t"two\nlines"\n', ["q", "two\nlines"], None),
        ("a.txt", "\nprompt,completion\nQ,A\n", ["Q", "A"], None),
    ],
)
def test_a_table(name, text, pairs, finding):
    Path(name).write_text(text, encoding="utf-8")
    rows, report = rows_of(name)
    assert [row[column] for row in rows for column in ("prompt", "completion")] == pairs
    assert finding in report.places if finding else not report.places


def test_a_lone_columns_last_comma_is_not_dropped():
    Path("a.csv").write_text("text\nDear John,\n")
    with pytest.raises(ValueError, match=r"a\.csv, line 2.*Put quotes"):
        rows_of("a.csv")


def test_a_table_of_mixed_formats():
    Path("a.csv").write_text("messages,prompt,completion,text\n,a,b,\n,,,Some plain text\n,c,,Other words\n")
    corpus = prepare("a.csv", make_tokenizer(), max_length=64)
    assert trained_texts(corpus, 1) == ["Some plain text<|eos|>"]
    assert corpus.report.formats == {"prompt/completion": 2, "text": 1}
    assert corpus.report.places["unused_columns"] == ["a.csv, line 4"]


IMAGE, TEXT = {"type": "image", "image": "x.png"}, {"type": "text", "text": "What?"}


@pytest.mark.parametrize(
    ("part", "parts"),
    [
        ({"image": "x.png", "text": "What?"}, [IMAGE, TEXT]),
        (TEXT | {"image": "x.png"}, [TEXT, IMAGE]),
        ({"text": "What?", "image_url": "x.png"}, [TEXT, IMAGE]),
        (IMAGE | {"text": ""}, [IMAGE]),
        (IMAGE | {"text": "<image>"}, [IMAGE]),
        (TEXT | {"image": "", "video": None}, "What?"),
    ],
)
def test_a_part_with_an_image_and_text(part, parts):
    assert parse_messages([user([part])], "")[0]["content"] == parts


def test_what_else_a_message_holds():
    with pytest.raises(ValueError, match="a part with `video`"):
        parse_messages([user([TEXT | {"video": "x.mp4"}])], "")
    rows = [[user("q") | extra, assistant("a")] for extra in ({"id": "m1", "name": "A B"}, {"context": "A passage"})]
    report = prepare(rows, make_tokenizer(), max_length=64).report
    assert report.places == {"unused_columns": ["row 2"]} and report.columns == {"unused_columns": ["context"]}
