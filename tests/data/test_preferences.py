"""The rows of post-training, and how they are dealt."""

import random
from collections import Counter

import pytest

from liger_models.data.sequence_loader import SequenceLoader
from liger_models.data.sequences import prepare_sequences
from tests.data.helpers import assistant, contents, make_tokenizer, system, trained_texts, user

ASK, YES, NO = [user("Hello?")], [assistant("Yes")], [assistant("No way")]
TEXT = dict(prompt="Hello there.", chosen=" Yes", rejected=" No way")


def prepare(kind, rows, max_length=64):
    return prepare_sequences(kind, rows, make_tokenizer(), max_length=max_length)


@pytest.mark.parametrize(
    "row",
    [
        dict(chosen=ASK + YES, rejected=ASK + NO),
        dict(prompt="Hello?", chosen=ASK + YES, rejected=ASK + NO, messages=ASK + YES),  # as UltraFeedback has it
        dict(prompt=ASK, chosen=ASK + YES, rejected=ASK + NO),
        dict(prompt="Hello?", chosen=YES, rejected=NO),
        dict(prompt=ASK, chosen="Yes", rejected="No way"),
        dict(messages=ASK, chosen=YES[0], rejected=NO[0]),
        dict(
            Prompt="Hello?", Chosen='{"from": "gpt", "value": "Yes"}', Rejected='[{"from": "gpt", "value": "No way"}]'
        ),
        dict(messages=ASK + YES, chosen="Yes", rejected="No way"),
        dict(messages=ASK + YES, chosen=YES, rejected=NO),
        dict(messages=ASK + YES, chosen=ASK + YES, rejected=ASK + NO),
        dict(prompt=ASK, chosen=YES, rejected=ASK + NO),
        dict(prompt="", chosen=ASK + YES, rejected=ASK + NO),
        dict(problem="Hello?", chosen="Yes", rejected="No way"),
        dict(query="Hello?", chosen=YES, rejected=NO),
        dict(question="Hello?", chosen="Yes", rejected="No way"),
    ],
)
def test_every_spelling_of_a_pair_of_chats_gives_the_same_tokens(row):
    assert contents(prepare("pairs", [row])) == contents(prepare("pairs", [dict(prompt=ASK, chosen=YES, rejected=NO)]))


def test_a_question_that_the_answers_repeat_is_asked_once():
    prompt = [system("S"), *ASK]
    repeated = prepare("pairs", [dict(prompt=prompt, chosen=ASK + YES, rejected=ASK + NO)])
    assert contents(repeated) == contents(prepare("pairs", [dict(prompt=prompt, chosen=YES, rejected=NO)]))


def test_alpacas_columns_reach_a_pair_of_messages():
    row = dict(instruction="Q", input="I", history=[["q", "a"]], chosen=YES, rejected=NO)
    whole = dict(prompt=[user("q"), assistant("a"), user("Q\n\nI")], chosen=YES, rejected=NO)
    assert contents(prepare("pairs", [row])) == contents(prepare("pairs", [whole]))


@pytest.mark.parametrize(
    "row",
    [
        TEXT | dict(context="lost"),
        TEXT | dict(history=[["q", "lost"]]),
        dict(task="2 + 2?", chosen="It is 4", rejected="It is 5"),
    ],
)
def test_a_part_of_the_prompt_that_is_not_used_is_reported(row):
    plain = dict(chosen="It is 4", rejected="It is 5")
    assert prepare("pairs", [row, plain]).report.places == {"unused_columns": ["row 1"]}


def test_a_pair_counts_once_in_the_report():
    corpus = prepare("pairs", [dict(prompt="a<|eos|>", chosen=" b" * 99, rejected=" c" * 99)] * 2)
    assert corpus.report.places == dict.fromkeys(["special_token_text", "cut"], ["row 1", "row 2"])  # noqa: RUF024


def test_only_the_answers_are_scored():
    chat = prepare("pairs", [dict(chosen=ASK + NO + ASK + YES, rejected=ASK + NO + ASK + NO)])
    assert [[text[:3] for text in trained_texts(chat, i)] for i in range(2)] == [["Yes"], ["No "]]
    text, end = prepare("pairs", [TEXT]), make_tokenizer().eos_token
    assert [trained_texts(text, i) for i in range(2)] == [[f" Yes{end}"], [f" No way{end}"]]
    assert contents(prepare("pairs", [dict(chosen="Hello there. Yes", rejected="Hello there. No way")])) == contents(
        text
    )


def test_labels_come_from_a_column_or_a_pair_and_are_part_of_the_fingerprint():
    def labelled(*labels):
        answers = zip((" Yes", " No way"), labels, strict=True)
        return prepare("labelled", [dict(prompt=TEXT["prompt"], completion=text, label=x) for text, x in answers])

    assert labelled(True, False).notes == labelled("1", 0).notes == labelled("Yes", "FALSE").notes == [True, False]
    assert "Desirable answers: 2" in str(labelled(True, True).report)
    assert prepare("labelled", [TEXT]).fingerprint == labelled(True, False).fingerprint
    assert labelled(False, True).fingerprint != labelled(True, False).fingerprint


def test_a_prompt_ends_where_the_answer_begins_and_keeps_its_columns():
    corpus = prepare("prompts", [dict(prompt=ASK, Answer=4), dict(prompt="Hello"), dict(prompt="Hello " * 99)])
    tokenizer = corpus.tokenizer
    assert corpus[0].ids.tolist() == tokenizer.apply_chat_template(ASK, add_generation_prompt=True)
    assert corpus[1].ids.tolist() == tokenizer.encode("Hello")
    assert corpus.notes == [dict(prompt=ASK, Answer=4), dict(prompt="Hello")]
    assert "1 left out, with a prompt longer than the maximum length (row 3)" in str(corpus.report)


def test_pairs_that_teach_nothing_are_reported():
    corpus = prepare("pairs", [TEXT | dict(prompt="Hello " * 99), TEXT | dict(rejected=" Yes")])
    assert len(corpus) == 2 and corpus.report.without_label == corpus.report.same_answers == 1


@pytest.mark.parametrize(
    ("kind", "row", "message"),
    [
        ("pairs", dict(prompt="a", chosen="b"), "needs `chosen` and `rejected`"),
        ("pairs", dict(prompt="a", chosen="b", rejected=NO), "both be text, or both be messages"),
        ("pairs", dict(chosen=ASK + YES, rejected=[user("Hi"), *NO]), "do not begin with the same messages"),
        (
            "pairs",
            dict(messages=[*ASK, assistant("Hm")], chosen=YES, rejected=NO),
            "ends with an answer that is neither",
        ),
        ("pairs", dict(prompt="Why?", chosen=ASK + YES, rejected=ASK + NO), "ask different questions"),
        ("pairs", dict(task="Capital?", chosen="Paris", rejected="Prague"), r"Rename one of \['task'\] to `prompt`"),
        ("labelled", dict(prompt="a", completion="b", label=0.5), "`label` should be true or false"),
        ("prompts", dict(prompt=ASK + YES), "ends with an assistant message"),
        ("prompts", "Hello", "should be an object with `prompt`"),
    ],
)
def test_a_bad_row_is_named(kind, row, message):
    with pytest.raises(ValueError, match=f"row 1: .*{message}"):
        prepare(kind, [row])


def test_ranks_get_whole_pairs_and_the_same_totals():
    corpus = prepare("pairs", [TEXT | dict(chosen=" Yes" * count) for count in (1, 2, 3)])
    options = dict(batch_size=1, accumulate=2, shuffle=False, world_size=2)
    steps = [next(SequenceLoader(corpus, rank=rank, **options).steps(0, 1)) for rank in range(2)]
    batches = [batch for step in steps for batch in step.batches]
    counts = corpus.label_counts.reshape(3, 2).tolist()
    assert [batch["mask"].sum(1).tolist() for batch in batches] == [counts[2], [], counts[1], counts[0]]
    assert {(batch["num_rows"], batch["num_chosen"]) for batch in batches} == {(3, sum(row[0] for row in counts))}


@pytest.mark.parametrize("seed", range(10))
def test_an_epoch_scores_each_answer_once_beside_its_rival(seed):
    generator = random.Random(seed)
    rows = [
        dict(prompt=f"{number}:", chosen="y" * generator.randint(1, 9), rejected="z" * generator.randint(1, 9))
        for number in range(generator.randint(1, 20))
    ]
    corpus, seen = prepare("pairs", rows), Counter()
    options = {name: generator.randint(1, 3) for name in ("batch_size", "accumulate", "world_size")}
    for rank in range(options["world_size"]):
        loader = SequenceLoader(corpus, rank=rank, seed=seed, **options)
        for batch in (batch for step in loader.steps(0, loader.steps_per_epoch) for batch in step.batches):
            table = batch["mask"].long().flatten()
            table[batch["scored"].flatten()] = batch["shift_labels"].flatten()[batch["label_index"]]
            scored = zip(table.view_as(batch["mask"]), batch["mask"], strict=True)
            answers = [corpus.tokenizer.decode(ids[mask]).removesuffix("<|eos|>") for ids, mask in scored]
            seen.update(zip(answers[: len(answers) // 2], answers[len(answers) // 2 :], strict=True))
    assert seen == Counter((row["chosen"], row["rejected"]) for row in rows)
