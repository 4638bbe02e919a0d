"""A file gives the same tokens however it was saved, or a message with its name, the line and the cause."""

import bz2
import csv
import gzip
import io
import json
import lzma
import random
import sys
import tracemalloc
import zipfile

import pytest

from liger_models.data import Report, files, prepare, texts
from liger_models.data.sources import read_rows
from liger_models.weights.hub import Source
from tests.data.helpers import CALL, TOOL, assistant, contents, make_tokenizer, user

PAIRS = [('Café, "one"?', " Yes;\nno"), ("Two 🙂", "2"), ("Three\u2028", "{[}")]
ROWS = [{"prompt": prompt, "completion": completion} for prompt, completion in PAIRS]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
HEADER = ("prompt", "completion")


def table(rows, **options):
    buffer = io.StringIO()
    csv.writer(buffer, lineterminator="\n", **options).writerows(rows)
    return buffer.getvalue()


def read(source, **options):
    return prepare(source, make_tokenizer(), max_length=1024, **options)


def write(path, data):
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(data if isinstance(data, bytes) else data.encode())
    return path


CSV = table([HEADER, *PAIRS])
LAYOUTS = {
    "clean.jsonl": JSONL,
    "blank-lines.jsonl": "\n" + JSONL.replace("\n", "\n \n"),
    "no-last-line-break.jsonl": JSONL.rstrip(),
    "joined-with-marks.jsonl": JSONL.replace("\n", "\n\ufeff"),
    "array.jsonl": json.dumps(ROWS, indent=2),
    "one-line.json": json.dumps(ROWS),
    "lines.json": JSONL,
    "indented.jsonl": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "wrapped.json": json.dumps({"version": 1, "tags": ["a"], "data": ROWS}),
    "encoded-twice.json": json.dumps(json.dumps(ROWS)),
    "lines-encoded-twice.jsonl": "\n".join(json.dumps(json.dumps(row)) for row in ROWS),
    "columns.json": json.dumps(dict(zip(HEADER, zip(*PAIRS, strict=True), strict=True))),
    "pandas.json": json.dumps({name: {i: row[name] for i, row in enumerate(ROWS)} for name in HEADER}),
    "nan.jsonl": "".join(json.dumps(row | {"system": float("nan"), "image": float("nan")}) for row in ROWS),
    "json.txt": JSONL,
    "clean.csv": CSV,
    "semicolons.CSV": "sep=;\n" + table([HEADER, *PAIRS], delimiter=";"),
    "tabs.txt": table([HEADER, *PAIRS], delimiter="\t"),
    "title.csv": "My prompts, March\n,\n\n" + CSV + ",\n\n",
    "title.txt": "My prompts\n" + table([HEADER, *PAIRS], delimiter="\t"),
    "table-without-suffix": table([(*HEADER, "Cost ($)"), *((*pair, 1) for pair in PAIRS)]),
    "joined-with-marks.csv": table([HEADER, PAIRS[0]]) + "\ufeff" + table([HEADER, *PAIRS[1:]], quoting=csv.QUOTE_ALL),
    "more-columns.csv": table([("", " Completion", "PROMPT", ""), *((1, b, a, "") for a, b in PAIRS)]),
    "spaces.csv": table([HEADER, *PAIRS], quoting=csv.QUOTE_ALL).replace('","', '", "'),
    "joined.csv": table([HEADER, PAIRS[0], HEADER, *PAIRS[1:]]),
}
SAVINGS = {
    "mark": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-be": lambda text: text.encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_layouts(name, tmp_path):
    assert contents(read(write(tmp_path / name, LAYOUTS[name]))) == contents(read(ROWS))


@pytest.mark.parametrize("saving", SAVINGS)
def test_encodings(saving, tmp_path):
    for name, text, rows in ("a.jsonl", JSONL, ROWS), ("a.csv", CSV, ROWS), ("a.txt", "Aé\n\nb\n\n", ["Aé\n\nb"]):
        assert contents(read(write(tmp_path / name, SAVINGS[saving](text)))) == contents(read(rows))


@pytest.mark.parametrize(("suffix", "compress"), [("GZ", gzip.compress), ("bz2", bz2.compress), ("xz", lzma.compress)])
def test_compression(suffix, compress, tmp_path):
    for name, data in ("a.jsonl", JSONL.encode()), ("a.csv", CSV.encode("utf-16")):
        assert contents(read(write(tmp_path / f"{name}.{suffix}", compress(data)))) == contents(read(ROWS))


def test_skipped_lines_are_reported(tmp_path):
    path = write(tmp_path / "a.csv", "Title\n\n" + LAYOUTS["joined.csv"])
    assert read(path).report.places == {"skipped_lines": [f"{path}, line 1", f"{path}, line 6"]}


@pytest.mark.parametrize(
    "text", ["Text, in general, is\nmore, or less, so", "Question\tWhy?\nA\tB", "Code:\n\ttext\n\tx"]
)
def test_prose_is_not_taken_for_a_table(text, tmp_path):
    assert list(texts(write(tmp_path / "a.txt", text))) == [text]


def test_what_lies_beside_a_list_of_rows_is_reported(tmp_path):
    report = read(write(tmp_path / "a.json", LAYOUTS["wrapped.json"])).report
    assert report.columns == {"unused_columns": ["tags", "version"]}


def test_a_markdown_table(tmp_path):
    assert list(texts(write(tmp_path / "a.md", "| prompt | completion |\n|:---|---|\n| a b    | c |\n"))) == ["a bc"]


def test_the_first_of_several_rows_is_not_taken_for_columns(tmp_path):
    rows = [{"prompt": ["Q"], "completion": ["A"]}] * 2
    assert contents(read(write(tmp_path / "a.jsonl", "\n".join(map(json.dumps, rows))))) == contents(read(rows))


def test_numbers_are_trained_as_they_are_written(tmp_path):
    path = write(tmp_path / "a.jsonl", '{"prompt": 1e3, "completion": 1.10}')
    assert list(texts(path)) == ["1e31.10"]


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [user("Q"), assistant("A")], "tags": ["a", "b"]},
        {"text": "In Oslo", "entities": [{"text": "Oslo"}]},
        '{"name": "JSON that is no row"}',
        [{"from": "human", "text": "Q"}, {"from": "gpt", "text": "A"}],
        {"prompt": user("Q"), "completion": assistant("A")},
        {"prompt": [{"type": "text", "text": c} for c in "QR"], "completion": [{"type": "text", "text": "A"}] * 2},
    ],
)
def test_a_lone_row_is_not_taken_for_columns(row, tmp_path):
    assert contents(read(write(tmp_path / "a.json", json.dumps(row)))) == contents(read([row]))


@pytest.mark.parametrize("seed", range(10))
def test_random_rows_survive_any_layout_and_encoding(seed, tmp_path):
    generator = random.Random(seed)
    pieces = [*"\"',;\t|\n \\{}[]é🙂\x85", "null", "007", "prompt", '{"text": "']
    pairs = [["".join(generator.choices(pieces, k=generator.randint(0, 6))) + c for c in "ab"] for _ in range(12)]
    rows = [dict(zip(HEADER, pair, strict=True)) for pair in pairs]
    layouts = {f"{ord(d)}.csv": table([HEADER, *pairs], delimiter=d) for d in ",;\t|"}
    layouts["a.json"] = json.dumps(rows, indent=generator.choice([None, 1, "\t"]))
    layouts["a.jsonl"] = "\n".join(json.dumps(row, ensure_ascii=False) for row in rows)
    for name, text in layouts.items():
        path = write(tmp_path / name, SAVINGS[generator.choice(list(SAVINGS))](text))
        assert [row.value for row in read_rows(path, "train", Report())] == rows


def test_lines_that_are_bare_conversations(tmp_path):
    chats = [[user("Q"), assistant("A")], [user("R"), assistant("B")]]
    for text in "\n".join(map(json.dumps, chats)), json.dumps(chats):
        assert contents(read(write(tmp_path / "a.jsonl", text))) == contents(read(chats))


def test_a_large_text_file_is_read_in_blocks_of_whole_lines(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "BLOCK", 30)
    text = "\n".join(f"Line {number}" for number in range(20))
    blocks = list(texts(write(tmp_path / "a.txt", text)))
    assert "".join(blocks) == text and len(blocks) > 3 and all(block.endswith("\n") for block in blocks[:-1])


def test_jsonl_is_not_held_in_memory(tmp_path):
    path = write(tmp_path / "a.json", "\n".join([json.dumps({"text": "x" * 2000})] * 1000))
    tracemalloc.start()
    count = sum(1 for _ in texts(path))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 1000 and peak < path.stat().st_size / 4


def zipped():
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr("a.csv", CSV)
    return buffer.getvalue()


BROKEN = {
    "cut.jsonl": (JSONL + '{"text": "abc', "line 4: this is not valid JSON .Unterminated string"),
    "brace.jsonl": ('\n{"text": "a"\n' + JSONL, "line 2: this is not valid JSON .*delimiter"),
    "quotes.jsonl": (JSONL + "{'text': 'a'}\n" + JSONL, "line 4: .*double quotes"),
    "cut.json": (json.dumps(ROWS, indent=1)[:-1], "line 13: this is not valid JSON"),
    "comma.json": ('[\n{"text": "a"},\n]', "line 2: .*a trailing comma"),
    "twice.jsonl": (JSONL + '{"text": "a", "text": "b"}', "line 4: the key 'text' appears twice"),
    "row.json": ('[\n{"text": "a"},\n\n{"txt": "b"}]', "line 1, item 2: a row needs"),
    "one-line.json": ('[{"text": "a"}, {"txt": "b"}]', "line 1, item 2: a row needs"),
    "wrapped.json": ('{"rows": [{"text": "a"}, 3]}', "line 1, item 2: a row should be an object"),
    "latin.csv": ("text\na\nCafé\n".encode("cp1252"), "line 3: this is not UTF-8"),
    "long.csv": (CSV + "a,b,c\n", "line 6: the header has 2 cells, but this row has 3"),
    "short.csv": (CSV + "a\n", "line 6: the header has 2 cells, but this row has 1"),
    "commas.csv": ("text\none, two\n", "line 2: .*Put quotes around"),
    "quote.csv": ('text\n"a\nb\n', "line 2: unexpected end of data"),
    "swapped.csv": ("question,answer\na,b\nAnswer,Question\nc,d\n", "line 3: .* looks like a header"),
    "title.csv": ("Training data,Text,2024\nprompt,completion,id\nQ,A,1\n", "line 2: .* looks like a header"),
    "comma.csv": ("text\nDear John,\n", "line 2: .*Put quotes around"),
    "split.json": (json.dumps({"columns": HEADER, "data": PAIRS}), r"line 1: a row needs .*\['columns', 'data'\]"),
    "gzipped.jsonl": (gzip.compress(b"{}"), r"must end in \.gz"),
    "pointer.parquet": ("version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    "headless.csv": (table(PAIRS), "line 1: found no header"),
    "twice.csv": ("text,Text\na,b\n", "line 1: two columns are named 'text'"),
    "cut.jsonl.gz": (gzip.compress(JSONL.encode())[:-9], "is cut off or damaged"),
    "sheet.xlsx": (zipped(), "a spreadsheet as CSV"),
    "binary.txt": (b"abcd\n\0\1", "line 2: a NUL byte"),
    "hole.txt": ("a\n" * 9000 + "\0\0", "line 9001: a NUL byte"),
    "hole.csv": ("text\n" + ("a" * 999 + "\n") * 20 + "\0\0", "line 22: a NUL byte"),
    "damaged.bz2": (b"BZh91AY&SY" + b"x" * 99, "is cut off or damaged"),
    "a.jsonl.zst": (b"\x28\xb5\x2f\xfd\x04", r"must end in \.gz"),
    "rich.txt": (r"{\rtf1\ansi Hello}", "Save it as plain text"),
    "pointer.jsonl": ("version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "git lfs pull"),
    "empty.jsonl": ("", "has no rows"),
    "empty.csv": ("", "has no rows"),
    "header.csv": ("text\n", "has no rows"),
}


@pytest.mark.parametrize("name", BROKEN)
def test_broken_files(name, tmp_path):
    data, cause = BROKEN[name]
    with pytest.raises(ValueError, match=f"{name}.*{cause}"):
        read(write(tmp_path / name, data))


def test_patterns_and_missing_files(tmp_path):
    for number, row in enumerate(ROWS):
        write(tmp_path / f"part-{number}.jsonl", json.dumps(row))
    assert contents(read(f"{tmp_path}/part-*.jsonl")) == contents(read(ROWS))
    with pytest.raises(FileNotFoundError, match=r"no file or folder .*chats\.jsonl"):
        read("data/chats.jsonl")


def test_a_list_of_files_and_a_pandas_table_are_not_rows_of_text(tmp_path):
    paths = [write(tmp_path / "a.csv", CSV), str(write(tmp_path / "b.jsonl", JSONL))]
    assert contents(read(paths)) == contents(read(ROWS * 2))
    frame = pytest.importorskip("pandas").DataFrame([*ROWS, {"text": "a"}])
    assert contents(read(frame)) == contents(read([*ROWS, "a"]))


def test_a_plain_folder_reads_as_its_files_do(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "datasets", None)
    write(tmp_path / "a.csv", "Prompt;Completion\nNone;007\n".encode("utf-16"))
    write(tmp_path / "more" / "b.jsonl.gz", gzip.compress(JSONL.encode()))
    for name in "notes.txt", "README.md", "._a.csv", "cat.jpg":
        write(tmp_path / name, "Not data")
    corpus = read(tmp_path)
    assert contents(corpus) == contents(read([{"prompt": "None", "completion": "007"}, *ROWS]))
    assert corpus.report.places == {"skipped_files": [str(tmp_path / "notes.txt")]}
    with pytest.raises(ValueError, match=r"split 'test' .*its splits are \['train'\].*--dataset-test-split train"):
        read(tmp_path, split="test")
    write(tmp_path / "train" / "c.jsonl", JSONL)
    assert (read(tmp_path).report.rows, read(tmp_path).report.skipped_files) == (3, 3)
    assert list(texts(write(tmp_path / "books" / "a.txt", "One\n\nTwo\n").parent)) == ["One\n\nTwo"]


def test_files_of_other_kinds_are_counted(tmp_path):
    for name in "a.jsonl", "b.jsonl.zst", "c.xlsx", "d.jsonl.1", "LICENSE":
        write(tmp_path / name, JSONL)
    assert (read(tmp_path).report.rows, read(tmp_path).report.skipped_files) == (3, 3)


@pytest.mark.skipif(sys.platform == "win32", reason="links need a privilege")
@pytest.mark.parametrize("pattern", ["", "/**/*.jsonl"])
def test_links_are_followed_once(pattern, tmp_path):
    folder = write(tmp_path / "set" / "a.jsonl", JSONL).parent
    write(tmp_path / "real" / "b.jsonl", json.dumps(ROWS[1]))
    for link, target in {"set/more": "../real", "set/same": "../real", "set/self": "."}.items():
        (tmp_path / link).symlink_to(target)
    assert contents(read(f"{folder}{pattern}")) == contents(read([*ROWS, ROWS[1]]))
    (folder / "c.jsonl").symlink_to("gone.jsonl")
    with pytest.raises(FileNotFoundError, match=r"c\.jsonl"):
        read(f"{folder}{pattern}")


def test_parquet_adds_no_nulls_to_messages_or_calls(tmp_path):
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    other = {"type": "function", "function": {"name": "clock", "arguments": {"zone": "CET"}}}
    rows = [{"messages": [user("Q"), assistant("", tool_calls=[call])], "tools": [TOOL]} for call in (CALL, other)]
    parquet.write_table(arrow.Table.from_pylist(rows), tmp_path / "a.parquet")
    texts_of = [
        [corpus.tokenizer.decode(d.ids) for d in corpus] for corpus in (read(tmp_path / "a.parquet"), read(rows))
    ]
    assert texts_of[0] == texts_of[1]
    with pytest.raises(ValueError, match=r"cut\.parquet: .*magic bytes"):
        read(write(tmp_path / "cut.parquet", (tmp_path / "a.parquet").read_bytes()[:-20]))


def test_data_set_folders(datasets, tmp_path):
    write(tmp_path / "set" / "train.jsonl", JSONL)
    write(tmp_path / "card" / "a.jsonl", JSONL)
    write(tmp_path / "card" / "b.jsonl", json.dumps(ROWS[1]))
    write(tmp_path / "card" / "README.md", "---\nconfigs:\n- config_name: default\n  data_files: a.jsonl\n---\n")
    assert contents(read(tmp_path / "card")) == contents(read(ROWS))
    write(tmp_path / "set" / "test.jsonl", json.dumps(ROWS[1]))
    splits = {"train": datasets.Dataset.from_list(ROWS), "test": datasets.Dataset.from_list(ROWS[1:2])}
    datasets.DatasetDict(splits).save_to_disk(tmp_path / "saved")
    for folder in tmp_path / "set", tmp_path / "saved":
        assert contents(read(folder)) == contents(read(ROWS))
        assert contents(read(folder, split="test")) == contents(read(ROWS[1:2]))
        with pytest.raises(ValueError, match=r"split 'dev' .*'train'"):
            read(folder, split="dev")
    assert contents(read(tmp_path / "saved" / "train")) == contents(read(splits["train"])) == contents(read(ROWS))


def test_a_folder_of_lfs_pointers(datasets, tmp_path):
    with pytest.raises(ValueError, match=r"train\.parquet is a Git LFS pointer"):
        read(write(tmp_path / "set" / "train.parquet", BROKEN["pointer.parquet"][0]).parent)


def test_a_hub_id_goes_to_datasets(datasets, monkeypatch):
    calls = []
    monkeypatch.setattr(Source, "offline", None)
    monkeypatch.setattr(
        datasets, "load_dataset", lambda *a, **k: calls.append((a, k)) or datasets.Dataset.from_list(ROWS)
    )
    assert contents(read("owner/name:small", split="test")) == contents(read(ROWS))
    assert calls == [(("owner/name", "small"), {"split": "test", "streaming": False})]


@pytest.mark.parametrize(("module", "extra"), [("pyarrow.parquet", "parquet"), ("datasets", "datasets")])
def test_a_missing_extra_is_named(module, extra, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ValueError, match=rf'pip install ".\[{extra}\]"'):
        read(write(tmp_path / "a.parquet", "") if extra == "parquet" else "owner/name")
