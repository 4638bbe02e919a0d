"""`eval --tasks`, and our adapter against the harness's own `hf` model."""

import json
import sys

import pytest

import liger_models

pytest.importorskip("lm_eval")

from lm_eval.models.huggingface import HFLM

from liger_models.evaluation import harness
from tests.evaluation.tasks import TASKS, assert_same_answers, write_tasks


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return write_tasks(tmp_path_factory.mktemp("tasks"))


@pytest.mark.parametrize(("max_length", "chat"), [(12, False), (64, True)])
def test_answers_equal_the_hf_models_with_truncation_and_with_a_template(max_length, chat, files, checkpoint, recwarn):
    folder, shape = checkpoint("gemma3"), dict(batch_size=3, max_length=max_length)
    ours = harness.HarnessModel(liger_models.from_hub(folder), liger_models.load_tokenizer(folder), **shape)
    theirs = HFLM(str(folder), device="cpu", **shape)
    assert_same_answers(ours, theirs, files, apply_chat_template=chat)
    assert any("lose their start" in str(warning.message) for warning in recwarn) == (max_length == 12)
    begun = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Well, "}]
    assert ours.apply_chat_template(begun, False) == theirs.apply_chat_template(begun, False)


def test_the_command_with_a_baseline(command, files, checkpoint, adapter, monkeypatch):
    monkeypatch.setattr("lm_eval.evaluator.add_env_info", lambda _: None)  # which runs pip, for seconds
    line = ["eval", "--model", adapter, "--baseline", checkpoint("llama"), "--tasks", *files[::2]]
    results = json.loads(command(*line, "--json").out)
    before, after = (part["tasks"]["own_rolling"]["bits_per_byte"] for part in (results["baseline"], results))
    assert results["tasks"].keys() < TASKS.keys() and "acc_stderr" in results["tasks"]["own_choice"] and before != after
    rows = [row.split() for row in command(*line).out.splitlines()]
    assert ["own_rolling", "bits_per_byte", f"{before:.4f}", f"{after:.4f}", f"{after - before:+.4f}"] in rows


def test_without_the_harness_it_names_the_extra(command, checkpoint, monkeypatch):
    monkeypatch.setitem(sys.modules, "lm_eval", None)
    monkeypatch.delitem(sys.modules, harness.__name__)
    monkeypatch.delattr("liger_models.evaluation.harness")
    assert 'pip install ".[harness]"' in command("eval", "--model", checkpoint("llama"), "--tasks", "a", status=1).err
