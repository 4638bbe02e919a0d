"""Local lm-evaluation-harness tasks, one for each kind of request."""

import lm_eval
import pytest
import yaml
from lm_eval.tasks import TaskManager
from torch.utils._pytree import tree_leaves

from tests.training.runs import write_rows

ROWS = [
    dict(question="The capital of France is", choices=["Paris", "a small dog", "Rome"], label=0, answer=" Paris"),
    dict(question="One, two, three,", choices=["nine", "four"], label=1, answer=" four, seven"),
]
TASKS = {
    "own_choice": dict(output_type="multiple_choice", doc_to_choice="choices", doc_to_target="label"),
    "own_cloze": dict(output_type="loglikelihood", target_delimiter=""),
    "own_rolling": dict(output_type="loglikelihood_rolling", doc_to_text="", doc_to_target="{{question * 3}}"),
    "own_generation": dict(
        output_type="generate_until",
        doc_to_target="{{answer | trim}}",
        generation_kwargs=dict(until=[".", ","], max_gen_toks=4),
    ),
}


def write_tasks(folder):
    data = dict(data_files=dict(test=str(write_rows(folder / "rows.jsonl", ROWS))), cache_dir=str(folder / "cache"))
    shared = dict(
        dataset_path="json", dataset_kwargs=data, test_split="test", doc_to_text="question", doc_to_target="answer"
    )
    for name, keys in TASKS.items():
        (folder / f"{name}.yaml").write_text(yaml.safe_dump(shared | keys | dict(task=name)))
    return [str(folder / f"{name}.yaml") for name in TASKS]


def assert_same_answers(ours, theirs, files, **options):
    """Runs the harness on both models, and compares every response and metric. Returns our results."""
    manager = TaskManager(include_defaults=False)
    a, b = (lm_eval.evaluate(model, manager.load(files), bootstrap_iters=0, **options) for model in (ours, theirs))
    assert len(a["results"]) == len(files)
    for task, metrics in b["results"].items():
        assert_close(a["results"][task].values(), metrics.values())
        own, expected = (tree_leaves([sample["resps"] for sample in out["samples"][task]]) for out in (a, b))
        assert_close(own, expected)
    return a["results"]


def assert_close(actual, expected):
    assert list(actual) == [pytest.approx(x, rel=1e-4, abs=1e-4) if isinstance(x, float) else x for x in expected] != []
