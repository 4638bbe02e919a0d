"""`assistant_only_loss` and `completion_only_loss` against TRL's labels, and rows that bring their own labels."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from liger_models.data import Loader, prepare
from tests.data.helpers import (
    TOOL,
    assistant,
    contents,
    make_tokenizer,
    system,
    trained_texts,
    trl_template,
    user,
)
from tests.training.runs import write_rows

ROWS = {
    "messages": {"messages": [system("S"), user("Q"), assistant("A"), user("R"), assistant("B")]},
    "no answer": {"messages": [user("Q")]},
    "chat completion": {"prompt": [user("Q"), assistant("A"), user("R")], "completion": [assistant("B")]},
    "long completion": {
        "prompt": [user("Q")],
        "completion": [assistant("A"), user("R"), assistant("B")],
        "tools": json.dumps([TOOL]),
    },
    "text completion": {"prompt": "The weather", "completion": " there."},
    "tokens": {"input_ids": [5, 6, 7, 8], "completion_mask": [0, 0, 1, 1], "assistant_masks": [0, 1, 1, 0]},
}


@pytest.fixture(scope="module", params=["qwen3.jinja", "llama3_1.jinja"])
def tokenizers(request, tmp_path_factory):
    """Ours, and transformers' reading of it."""
    ours = make_tokenizer(trl_template(request.param))
    ours.save_pretrained(folder := tmp_path_factory.mktemp("tokenizer"))
    return ours, pytest.importorskip("transformers").AutoTokenizer.from_pretrained(folder)


def trl_labels(row, tokenizer, assistant_only_loss=False, completion_only_loss=None):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    args = SimpleNamespace(assistant_only_loss=assistant_only_loss, dataset_text_field="text")
    vars(args).update(dataset_num_proc=None, max_length=None, shuffle_dataset=False)
    only = "prompt" in row if completion_only_loss is None else completion_only_loss
    trainer = SimpleNamespace(_tokenizer=tokenizer, chat_template=None, completion_only_loss=only)
    (found,) = trl.SFTTrainer._prepare_dataset(
        trainer, datasets.Dataset.from_list([row]), tokenizer, args, False, None, ""
    )
    return found["input_ids"], [False, *(label != -100 for label in found["labels"][1:])]


@pytest.mark.parametrize("flag", ["assistant_only_loss", "completion_only_loss"])
@pytest.mark.parametrize("name", ROWS)
def test_false_gives_trls_labels(tokenizers, name, flag):
    ours, theirs = tokenizers
    # TRL reads a row's `completion_mask` only if it is told to. We always train answers alone unless told not to.
    options = {"completion_only_loss": True} if name == "tokens" else {}
    options[flag] = False
    corpus = prepare([ROWS[name]], ours, max_length=4096, **options)
    assert contents(corpus) == [trl_labels(ROWS[name], theirs, **options)]


def read(rows, max_length=64, **options):
    return prepare(rows, make_tokenizer(), max_length=max_length, **options)


def test_answers_in_the_prompt_can_be_trained_alone():
    corpus = read([ROWS["chat completion"]], assistant_only_loss=True, completion_only_loss=False)
    assert trained_texts(corpus) == ["A<|eos|>", "B<|eos|>"]


def test_an_answer_marked_as_context_is_never_trained():
    row = {"messages": [user("Q"), assistant("Wrong", weight=0), user("R"), assistant("B")]}
    before, after = trained_texts(read([row], assistant_only_loss=False))
    assert "Q" in before and "R" in after and "Wrong" not in before + after


def test_the_end_of_turn_is_known_when_text_after_it_is_trained():
    tokenizer = make_tokenizer(trl_template("qwen3.jinja"))
    corpus = prepare([ROWS["messages"]], tokenizer, max_length=512, assistant_only_loss=False)
    assert corpus.report.closing_ids == {tokenizer.token_to_id("<|im_end|>")}


def test_headings_without_a_template_are_trained_as_a_chat_is():
    tokenizer = make_tokenizer()
    tokenizer.chat_template = None
    corpus = prepare([{"instruction": "Q", "output": "A"}], tokenizer, max_length=64, assistant_only_loss=False)
    assert corpus[0].trained[1:].all()


IDS, LABELS = [5, 6, 7, 8], [-100, -100, 7, 8]


@pytest.mark.parametrize(
    "row",
    [
        {"input_ids": IDS, "labels": LABELS, "text": "What they were made from."},
        {"input_ids": torch.tensor(IDS), "labels": torch.tensor(LABELS)},
        {"input_ids": torch.tensor([IDS]), "labels": torch.tensor([LABELS]), "attention_mask": torch.ones(1, 4)},
        {"input_ids": np.array(IDS, np.uint16), "completion_mask": np.array([False, False, True, True])},
        {"input_ids": json.dumps(IDS), "assistant_masks": "[0, 0, 1, 1]", "labels": None},
        {"input_ids": IDS, "loss_mask": [0, 0, 1, 1]},
        {"input_ids": IDS, "labels": LABELS, "completion_mask": [1, 1, 1, 0]},
        {"input_ids": [0, *IDS, 0], "labels": [0, *LABELS, 0], "attention_mask": [0, 1, 1, 1, 1, 0]},
    ],
)
def test_spellings_of_one_row_of_tokens(row):
    assert contents(read([row])) == [(IDS, [False, False, True, True])]


def test_tokens_from_files_and_tables(tmp_path):
    datasets, rows = pytest.importorskip("datasets"), [{"input_ids": IDS, "labels": LABELS}] * 2
    table = datasets.Dataset.from_list(rows)
    table.to_parquet(tmp_path / "rows.parquet")
    (tmp_path / "rows.csv").write_text("input_ids,labels\n" + f'"{IDS}","{LABELS}"\n' * 2)
    files = write_rows(tmp_path / "rows.jsonl", rows), tmp_path / "rows.parquet", tmp_path / "rows.csv"
    for source in *files, table, table.with_format("torch"), table.to_pandas():
        assert contents(read(source)) == contents(read(rows))
    assert contents(read(write_rows(tmp_path / "one.jsonl", rows[:1]))) == contents(read(rows[:1]))


def test_a_torch_data_set_is_read_to_its_length():
    class Endless(torch.utils.data.Dataset):
        def __len__(self):
            return 3

        def __getitem__(self, index):
            return {"input_ids": torch.tensor([5, 6 + index])}

    assert [ids for ids, _ in contents(read(Endless()))] == [[5, 6], [5, 7], [5, 8]]


@pytest.mark.parametrize("boundaries", [{"seq_lengths": [2, 3]}, {"position_ids": [0, 1, 0, 1, 2]}])
def test_a_packed_row_is_several_documents(boundaries):
    corpus = read([{"input_ids": [5, 6, 7, 8, 9], **boundaries}])
    assert contents(corpus) == [([5, 6], [False, True]), ([7, 8, 9], [False, True, True])]


def test_tokens_are_cut_counted_and_packed():
    rows = [{"input_ids": [5] * 9}, {"text": "H"}, {"input_ids": IDS, "labels": [-100] * 4}, {"input_ids": []}]
    corpus = read([*rows, {"input_ids": IDS, "id": 1}], max_length=8)
    assert corpus.lengths.tolist() == [8, 3, 4]
    assert corpus.report.places == {"cut": ["row 1"], "without_label": ["row 3", "row 4"], "unused_columns": ["row 5"]}
    assert Loader(corpus, batch_size=1, packing=True).steps_per_epoch == 2


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"labels": [6, 7, 8, -100]}, "has 6 at position 0, where `input_ids` has 5.*Do not shift"),
        ({"labels": LABELS[1:]}, "`labels` has 3 values, but `input_ids` has 4"),
        ({"labels": 1}, "`labels` should be one list"),
        ({"input_ids": [5, -100]}, "-100 at position 1"),
        ({"input_ids": [5, 2**70]}, "whole numbers"),
        ({"input_ids": [5, 6.5]}, "whole numbers"),
        ({"input_ids": [5, float("inf")]}, "whole numbers"),
        ({"input_ids": [5, None]}, "whole numbers"),
        ({"input_ids": [[5, 6], [7]]}, "one list"),
        ({"input_ids": torch.ones(2, 3, dtype=torch.long)}, "one list"),
        ({"attention_mask": [1, 0, 1, 1]}, "a 0 between its ones"),
        ({"completion_mask": [0, 2, 1, 1]}, "only 0 and 1"),
        ({"seq_lengths": [1, 2]}, "add up to"),
        ({"position_ids": [0, 1, 5, 6]}, "count up by one"),
        ({"pixel_values": torch.zeros(3, 2, 2)}, "cannot have `pixel_values`"),
        ({"weight": 0}, "would be trained like any other"),
    ],
)
def test_bad_tokens(row, message):
    with pytest.raises(ValueError, match=f"^row 1: .*{message}"):
        read([{"input_ids": IDS} | row])


def test_a_token_beyond_the_vocabulary_is_refused():
    with pytest.raises(ValueError, match="id 9999, but the model's vocab_size is 400"):
        read([{"input_ids": [5, 9999]}]).require_vocabulary(400)
