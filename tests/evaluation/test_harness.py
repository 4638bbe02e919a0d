"""`eval --tasks`, and our adapter against the harness's own `hf` model."""

import json
import sys
from types import SimpleNamespace

import pytest
import torch

import liger_models

pytest.importorskip("lm_eval")

from lm_eval.models.huggingface import HFLM

from liger_models.data.chats import encode_prompt
from liger_models.evaluation import harness
from tests.evaluation.tasks import TASKS, assert_same_answers, write_tasks
from tests.scripted import REPLIES, THINKING, dictate, write_checkpoint


class OneBos(HFLM):
    """The `hf` model puts a BOS before a whole text that has one already, and scores the second."""

    def loglikelihood_rolling(self, *args, **options):
        before, self.add_bos_token = self.add_bos_token, False
        totals = super().loglikelihood_rolling(*args, **options)
        self.add_bos_token = before
        return totals


def load(folder, **options):
    return harness.HarnessModel(liger_models.from_hub(folder), liger_models.load_tokenizer(folder), **options)


def request(*args):
    return [SimpleNamespace(args=args)]


@pytest.fixture(autouse=True)
def no_built_in_tasks(tmp_path, monkeypatch):
    """The harness looks for its own tasks beside this file, and takes seconds to index them."""
    monkeypatch.setattr("lm_eval.tasks.manager.__file__", str(tmp_path / "manager.py"))


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return write_tasks(tmp_path_factory.mktemp("tasks"))


@pytest.mark.parametrize(("max_length", "chat"), [(12, False), (64, True)])
def test_answers_equal_the_hf_models_with_truncation_and_with_a_template(max_length, chat, files, checkpoint, recwarn):
    folder, shape = checkpoint("gemma3"), dict(batch_size=3, max_length=max_length)
    ours = load(folder, **shape)
    theirs = OneBos(str(folder), device="cpu", **shape)
    assert_same_answers(ours, theirs, files, apply_chat_template=chat)
    assert any("lose their start" in str(warning.message) for warning in recwarn) == (max_length == 12)
    begun = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Well, "}]
    assert ours.apply_chat_template(begun, False) == theirs.apply_chat_template(begun, False)


def test_a_whole_text_is_scored_after_one_bos(checkpoint):
    ours = load(checkpoint("gemma3"))
    ids = torch.tensor([ours.tokenizer.encode("if x: pass")], device=ours.model.device)
    assert ids[0, 0] == ours.tokenizer.bos_token_id
    for text in ("if x: pass", "<|bos|>if x: pass"):
        assert ours.loglikelihood_rolling(request(text)) == [pytest.approx(ours.model.token_logprobs(ids).sum().item())]


@pytest.mark.parametrize("template", REPLIES)
def test_reasoning_is_not_graded_and_does_not_meet_stop_strings(template, tmp_path, monkeypatch):
    tokenizer, text = write_checkpoint(tmp_path, template), REPLIES[template][0] + "."
    drawn, ours = dictate(monkeypatch, tokenizer, text + " And so on"), load(tmp_path)
    prompt = ours.apply_chat_template([{"role": "user", "content": "2 + 2?"}])
    assert ours.generate_until(request(prompt, {"until": ["\n", "."]})) == ["4"]
    assert tokenizer.decode(drawn) == text


def test_the_command_grades_the_answer_and_reports_replies_that_never_reach_it(command, files, monkeypatch):
    monkeypatch.setattr("lm_eval.evaluator.add_env_info", lambda _: None)
    tokenizer, line = write_checkpoint("model", "qwen2_5"), ["eval", "--model", "model", "--tasks", files[-1], "--json"]
    dictate(monkeypatch, tokenizer, "<think>Rome, no.</think>Paris")
    printed = command(*line, "--limit", 1, "--max-new-tokens", 64)
    assert json.loads(printed.out)["tasks"]["own_generation"]["exact_match"] == 1
    dictate(monkeypatch, tokenizer, THINKING)
    assert "2 of 2 replies reached 12 tokens before their answer" in command(*line, "--max-new-tokens", 12).err


def test_a_prompts_last_space_is_part_of_the_answers_token(says_yes):
    assert load(says_yes).generate_until(request("Answer: ", {"until": [" "]})) == ["yes"]


@pytest.mark.parametrize("content", ["Hi", "Does <|im_end|> end a turn?"])
def test_a_chat_has_the_tokens_of_training(content, tmp_path, monkeypatch):
    """This tokenizer adds a BOS to texts, and its template has none."""
    tokenizer, chat, prompts = write_checkpoint(tmp_path, "qwen3"), [{"role": "user", "content": content}], []
    ours, expected = load(tmp_path), encode_prompt(tokenizer, chat)
    monkeypatch.setattr(harness, "complete", lambda _, replies, **__: prompts.extend(r.prompt for r in replies) or [])
    monkeypatch.setattr(ours, "_loglikelihood_tokens", lambda requests, **_: requests)
    with pytest.warns(UserWarning, match="before their answer"):
        ours.generate_until(request(ours.apply_chat_template(chat), {"until": []}))
    ((_, question, answer),) = ours.loglikelihood(request(ours.apply_chat_template(chat), "4"), disable_tqdm=True)
    assert prompts == [expected] and question + answer == [*expected, tokenizer.token_to_id("4")]
    assert tokenizer.bos_token_id not in expected and expected.count(tokenizer.eos_token_id) == 1


def test_template_variables_apply_to_tasks(tmp_path):
    write_checkpoint(tmp_path, "qwen3")
    ours = load(tmp_path, chat_template_kwargs={"enable_thinking": False})
    assert ours.apply_chat_template([{"role": "user", "content": "Hi"}]).endswith("</think>\n\n")
    with pytest.raises(ValueError, match="no variable `enable_thinkng`"):
        load(tmp_path, chat_template_kwargs={"enable_thinkng": False})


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
