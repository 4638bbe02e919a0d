"""Data that could be taken in two ways is read as it was meant, refused, or counted in the report."""

import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from liger_models.data import Report, prepare
from liger_models.data.formats import parse_row
from liger_models.data.messages import parse_messages
from liger_models.data.sources import Selection, read_rows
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
    ("read", "unread"),
    [
        ("sft_train.jsonl", "sft_test.jsonl"),
        ("train/alice.jsonl", "test/carol.jsonl"),
        ("data/train-00000-of-00001-a09b.jsonl", "data/train_gen-00000-of-00001-8c7c.jsonl"),
        ("trainset.jsonl", "testset.jsonl"),
        ("TrainData.jsonl", "ValData.jsonl"),
        ("TRAIN.jsonl", "web_dev.jsonl"),
        ("train1.jsonl", "contest.jsonl"),
    ],
)
def test_the_files_of_a_split(read, unread):
    name_themselves(f"d/{read}", f"d/{unread}")
    rows, report = rows_of("d")
    assert rows == [{"text": f"d/{read}"}] and report.places == {"skipped_files": [f"d/{unread}"]}


@pytest.mark.parametrize("name", ["sft_train/a_test.jsonl", "dev_tools_train.jsonl"])
def test_a_file_that_names_two_splits_is_refused(name):
    name_themselves(f"d/{name}")
    with pytest.raises(ValueError, match=f"{name} names the splits"):
        rows_of("d")
    assert len(rows_of(f"d/{name}")[0]) == 1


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
            rows_of([typo, names[0]])
    with pytest.raises(FileNotFoundError, match=r"a\.jsonl"):
        rows_of(["a.jsonl", "b.jsonl"])
    with Path(names[0]).open() as file, pytest.raises(ValueError, match=r"Pass the path d/a\.jsonl"):
        rows_of(file)
    for texts in ["See a.jsonl", "d"], ["d", "word"], ["https://example.org/a.txt"], []:
        assert rows_of(texts)[0] == rows_of(iter(texts))[0] == texts


def test_a_list_may_hold_a_pattern_with_spaces_or_a_folder_with_splits():
    name_themselves("my data/dev.jsonl")
    assert rows_of(["my data/d?v.jsonl"])[0] == rows_of(["my data"], "validation")[0] == [{"text": "my data/dev.jsonl"}]


def test_an_iterator_that_starts_again_is_read_once():
    class Rows:
        def __iter__(self):
            self.left = iter("abc")
            return self

        def __next__(self):
            return next(self.left)

    assert rows_of(Rows())[0] == [*"abc"]


def test_a_row_with_the_names_of_columns_among_its_values_is_no_header():
    Path("a.csv").write_text("Item ID,text,kind,modality\n1,Why is it?,question,text\n")
    rows, report = rows_of("a.csv")
    assert [row["text"] for row in rows] == ["Why is it?"] and not report.places


@pytest.mark.parametrize(
    ("name", "text", "pairs"),
    [
        ("a.csv", "prompt,completion, note\nIt is, blue, x\n", ["It is", " blue"]),
        ("a.csv", 'prompt,completion,"Cost (USD, net)"\nf(x):,    return x,1\n', ["f(x):", "    return x"]),
        ("a.tsv", 'prompt\tcompletion\nq\t"two\nlines"\n', ["q", "two\nlines"]),
        ("a.csv", 'id,prompt, completion\n1,Hi, "Hello, you"\n', ["Hi", "Hello, you"]),
        ("a.csv", "prompt | completion\nHi     | Hello\n", ["Hi", "Hello"]),
        ("a.txt", "\nprompt,completion\nQ,A\n", ["Q", "A"]),
    ],
)
def test_a_table(name, text, pairs):
    Path(name).write_text(text, encoding="utf-8")
    rows, report = rows_of(name)
    assert [row[column] for row in rows for column in ("prompt", "completion")] == pairs and not report.places


def test_a_text_field_keeps_its_indent_beside_a_padded_spare_column():
    Path("a.csv").write_text("id,code, note\n1,    return x, x\n")
    assert rows_of(Selection("a.csv", text_field="code"))[0] == [{"text": "    return x"}]


def test_a_table_of_mixed_formats():
    Path("a.csv").write_text("messages,prompt,completion,text\n,a,b,\n,,,Some plain text\n,c,,Other words\n")
    corpus = prepare("a.csv", make_tokenizer(), max_length=64)
    assert trained_texts(corpus, 1) == ["Some plain text<|eos|>"]
    assert corpus.report.formats == {"prompt/completion": 2, "text": 1}
    assert corpus.report.places["unused_columns"] == ["a.csv, line 4"]


IMAGE, TEXT = {"type": "image"}, {"type": "text", "text": "What?"}
OWN = {"image": "x.png"}


@pytest.mark.parametrize(
    ("given", "listed", "content"),
    [
        ([OWN | {"text": "What?"}], [], [IMAGE, TEXT]),
        ([{"text": "What?", "image_url": "x.png"}], [], [IMAGE, TEXT]),
        ([TEXT | OWN], [], [IMAGE, TEXT]),
        ([TEXT | OWN], ["x.png"], [IMAGE, TEXT]),
        ([IMAGE | OWN, TEXT | OWN], [], [IMAGE, TEXT]),
        ([TEXT | OWN | {"text": "What?<image>\nWhat?"}], [], [TEXT, IMAGE, TEXT]),
        ([IMAGE | OWN | {"text": ""}], [], [IMAGE]),
        ([IMAGE | OWN | {"text": "<image>"}], [], [IMAGE]),
        ([TEXT | {"image": "", "image_url": {"url": None}, "input_audio": {"data": None}}], [], "What?"),
    ],
)
def test_a_part_with_an_image_and_text(given, listed, content):
    _, chat = parse_row({"messages": [user(given)], "images": listed})
    assert chat.messages[0]["content"] == content and chat.images == ["x.png"] * (IMAGE in list(content))


def test_what_else_a_message_holds():
    with pytest.raises(ValueError, match="a part with `video`"):
        parse_messages([user([TEXT | {"video": "x.mp4"}])], "")
    rows = [[user("q") | extra, assistant("a")] for extra in ({"id": "m1", "name": "A B"}, {"context": "A passage"})]
    report = prepare(rows, make_tokenizer(), max_length=64).report
    assert report.places == {"unknown_keys": ["row 2"]} and report.columns == {"unknown_keys": ["context"]}


@pytest.mark.parametrize("name", ["train/unit_test_examples.jsonl", "train_test_split/train.jsonl"])
def test_a_folder_or_file_with_just_a_splits_name_decides(name):
    name_themselves(f"d/{name}")
    assert rows_of("d")[0] == [{"text": f"d/{name}"}]
