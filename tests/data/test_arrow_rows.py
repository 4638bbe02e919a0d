"""Rows that have been in a table give the tokens that they give as a list, or are refused."""

import json

import pytest

from liger_models.data import prepare
from liger_models.data.sequences import prepare_sequences
from tests.data.helpers import assistant, contents, make_tokenizer, user

datasets, pandas = pytest.importorskip("datasets"), pytest.importorskip("pandas")


def saved(write, path):
    write(str(path))
    return path


TABLES = {
    "Dataset": lambda data, folder: data,
    "IterableDataset": lambda data, folder: data.to_iterable_dataset(),
    "to_pandas": lambda data, folder: data.to_pandas(),
    "DataFrame": lambda data, folder: pandas.DataFrame(ROWS),
    "Parquet": lambda data, folder: saved(data.to_parquet, folder / "a.parquet"),
    "read_parquet": lambda data, folder: pandas.read_parquet(saved(data.to_parquet, folder / "a.parquet")),
    "save_to_disk": lambda data, folder: saved(data.save_to_disk, folder / "a"),
}


def calling(name, **arguments):
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    properties = {key: {"type": type(value).__name__, "maximum": 9} for key, value in arguments.items()}
    tool = {"type": "function", "function": {"name": name, "parameters": {"type": "object", "properties": properties}}}
    return {"messages": [user("Q"), assistant("", tool_calls=[call])], "tools": [tool]}


ROWS = [calling("walk", steps=3, via=[1, 2]), calling("say", word="hi", volume=0.5), calling("wait")]


def tokens(source, kind=None):
    if kind:
        return contents(prepare_sequences(kind, source, make_tokenizer(), max_length=999))
    return contents(prepare(source, make_tokenizer(), max_length=999))


@pytest.mark.parametrize("table", TABLES)
def test_calls_and_schemas_gain_no_nulls_or_decimals(table, tmp_path):
    assert tokens(TABLES[table](datasets.Dataset.from_list(ROWS), tmp_path)) == tokens(ROWS)


@pytest.mark.parametrize("table", ["Dataset", "to_pandas", "Parquet"])
@pytest.mark.parametrize("kind", ["pairs", "labelled", "prompts"])
def test_post_training_rows_likewise(kind, table, tmp_path):
    def converted(messages, tools):
        if kind == "prompts":
            return {"prompt": [*messages, user("R")], "tools": tools}
        return {"prompt": messages[:1], "chosen": messages[1:], "rejected": [assistant("No")], "tools": tools}

    rows = [converted(**row) for row in ROWS]
    assert tokens(TABLES[table](datasets.Dataset.from_list(rows), tmp_path), kind) == tokens(rows, kind)


def test_nulls_and_floats_that_were_meant_are_kept():
    rows = [calling("set", to=None, level=2.0), calling("set", to="x", level=0.5)]
    expected = tokens(rows)
    assert '{"to": null, "level": 2.0}' in make_tokenizer().decode(expected[0][0])
    assert tokens(pandas.DataFrame(rows)) == expected
    floats = [calling("set", level=2.0), calling("set", level=3.0)]
    assert tokens(datasets.Dataset.from_list(floats).to_pandas()) == tokens(floats)
    for row in rows:  # the way out
        function = row["messages"][1]["tool_calls"][0]["function"]
        function["arguments"], row["tools"] = json.dumps(function["arguments"]), json.dumps(row["tools"])
    assert tokens(datasets.Dataset.from_list(rows)) == expected


@pytest.mark.parametrize("table", ["Dataset", "to_pandas", "Parquet"])
def test_whole_floats_among_fractions_are_kept_and_counted(table, tmp_path):
    rows = [calling("pay", amount=20.0), calling("pay", amount=9.99), calling("move", to=[0.0, 1.5])]
    rows[1]["tools"][0]["function"]["parameters"]["properties"]["amount"]["enum"] = [0.5, 1.0]
    corpus = prepare(TABLES[table](datasets.Dataset.from_list(rows), tmp_path), make_tokenizer(), max_length=999)
    assert contents(corpus) == tokens(rows)
    assert corpus.report.columns == {"whole_floats": ["amount", "enum", "to"]} and corpus.report.whole_floats == 3


def test_floats_that_become_integers_again_are_counted():
    report = prepare(datasets.Dataset.from_list(ROWS).to_pandas(), make_tokenizer(), max_length=999).report
    assert "steps" in report.columns["restored_integers"] and report.places["restored_integers"][0] == "row 1"


@pytest.mark.parametrize("table", ["Dataset", "Parquet"])
def test_a_schemas_null_is_kept(table, tmp_path):
    rows = [calling("walk", steps=3), calling("say", word="hi")]
    rows[0]["tools"][0]["function"]["parameters"]["properties"]["steps"]["default"] = None
    assert tokens(TABLES[table](datasets.Dataset.from_list(rows), tmp_path)) == tokens(rows)


def test_jsonl_keeps_its_nulls_and_floats(tmp_path):
    rows = [calling("set", owner=None, id=1), calling("pay", amount=20.0), calling("pay", amount=9.99)]
    expected = tokens(rows)
    for row in rows:
        row["messages"][0]["tool_calls"] = None  # as pydantic dumps a message
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    corpus = prepare(tmp_path / "a.jsonl", make_tokenizer(), max_length=999)
    assert contents(corpus) == expected and '{"owner": null, "id": 1}' in corpus.preview(1)
    assert corpus.report.columns == {"null_arguments": ["owner"]}


@pytest.mark.parametrize("table", ["Dataset", "Parquet"])
def test_a_null_that_some_row_meant_is_refused(table, tmp_path):
    data = datasets.Dataset.from_list([calling("set", to=None), calling("walk", steps=3)])
    with pytest.raises(ValueError, match=r"some rows set .*arguments\.to` to null.*as JSON text"):
        tokens(TABLES[table](data, tmp_path))
