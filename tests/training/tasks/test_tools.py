"""Tool calls in GRPO's rollouts, with an engine whose replies are dictated."""

import asyncio
import json
import sys
from types import SimpleNamespace
from typing import Any, Literal

import pytest
from transformers.utils import get_json_schema

from liger_models.data.chats import render_prompt
from liger_models.generation.engine import Engine
from liger_models.generation.tool_calls import split_calls, tool_call
from liger_models.training.tasks.grpo import GRPO
from liger_models.training.tasks.tool_schemas import tool_schema
from liger_models.training.tasks.tools import Tools, ToolUse
from tests.scripted import make_tokenizer, write_checkpoint
from tests.training.runs import assert_same_run, run

QUESTION = [dict(role="user", content="6 / 3?")]


def divide(a: int, b: int = 1) -> float:
    """Divides two numbers.

    Args:
        a: The dividend.
        b: The divisor.
    """
    return a / b


def search(text: str | None, kind: Literal["a", "b"], ids: list[int], by: dict[str, float], x: int | str, y: Any = 0):
    """Looks things up.

    Over two paragraphs.

    Args:
        text: What to look for,
            over two lines.
        kind: Where.
        ids: Which.
        by: Weights.
        x: Either.
        y: Anything.
    """


def pair(both: tuple[int, str]) -> list[str]:
    """Takes a pair.

    Args:
        both: The pair.

    Returns:
        Its parts.

    Raises:
        ValueError: Never.
    """


@pytest.mark.parametrize("function", [divide, search, pair])
def test_a_schema_is_that_of_transformers(function):
    assert json.dumps(tool_schema(function.__name__, function)) == json.dumps(get_json_schema(function))


@pytest.mark.parametrize(
    "template", ["qwen2_5", "qwen3", "qwen3_thinking_2507", "qwen3_coder", "llama3_1", "gptoss", "olmo3_instruct"]
)
def test_a_templates_calls_are_read_and_its_results_written(template):
    tokenizer = make_tokenizer(template)
    tools, calls = ToolUse([divide], None, tokenizer, {}), [tool_call("divide", {"a": 6, "b": 3})]
    (results,) = tools.run([calls])
    chat = [*QUESTION, dict(role="assistant", content="", tool_calls=calls), results[0].message]
    text, after = render_prompt(tokenizer, chat, tools.schemas), tools.result_ids(results, {}, 999)
    assert text.endswith(tokenizer.decode([tools.stop_id, *after])) and "2.0" in tokenizer.decode(after)
    reply = text.removesuffix(tokenizer.decode(after)).rpartition("assistant")[2].removeprefix("<|end_header_id|>")
    assert tools.parser.parse(tokenizer.encode(reply, add_special_tokens=False), [])["tool_calls"] == calls
    assert tokenizer.decode(tools.result_ids(results * 2, {}, 999)).count("2.0") == 2
    assert tools.result_ids(results, {}, len(after)) is None


@pytest.mark.parametrize("template", ["smollm2", "glm4moe"])
def test_a_template_whose_calls_cannot_be_read_is_refused(template):
    with pytest.raises(ValueError, match="leaves out tool calls or their results, or writes calls in an unknown form"):
        ToolUse([divide], None, make_tokenizer(template), {})


@pytest.mark.parametrize(
    "text", ["4", '{"name": "x"}', "[1]", "<tool_call>{</tool_call>", "<tool_call>f(1)</tool_call>"]
)
def test_what_is_no_call_stays_text(text):
    assert split_calls(text, []) == (text, [])


def test_async_tools_run_together_and_every_failure_becomes_text():
    meeting = asyncio.Barrier(2)

    async def meet() -> str:
        """Waits for another call."""
        await asyncio.wait_for(meeting.wait(), 60)
        return "met"

    def leave() -> None:
        """Exits."""
        sys.exit(0)

    asked = [("meet", {}), ("meet", {}), ("leave", {}), ("absent", {}), ("divide", {"c": 1}), ("divide", "text")]
    results = [result for (result,) in Tools([meet, leave, divide]).run([[tool_call(*each)] for each in asked])]
    assert [result.failed for result in results] == [False] * 2 + [True] * 4
    assert [results[i].message["content"] for i in (1, 3)] == ["met", "{'error': 'Tool absent not found.'}"]


def call(b):
    return f'<tool_call>\n{{"name": "divide", "arguments": {{"a": 6, "b": {b}}}}}\n</tool_call>'


@pytest.fixture
def scripted(tmp_path, monkeypatch):
    """Trains a model that divides by 0, then by 3, then answers. It spells by letter, which no tokenizer would."""
    tokenizer = write_checkpoint(tmp_path / "model", "qwen3")
    seen = SimpleNamespace(tokenizer=tokenizer, requests=[], replies=[], completions=[], batches=[])

    def generate(engine, requests):
        turn = tokenizer.decode(requests[0].ids).count("<tool_response>")
        text = [call(0), call(3), "The final answer: 2"][turn]
        ids = [token for letter in text for token in tokenizer.encode(letter, add_special_tokens=False)]
        ids = [*ids, tokenizer.eos_token_id][: requests[0].sampling.max_new_tokens]
        seen.requests.append(requests)
        seen.replies.append(ids)
        return [SimpleNamespace(ids=ids, logprobs=[-6.0] * len(ids)) for _ in requests]

    def reward(completions):
        seen.completions = completions
        return range(len(completions))

    def objective(task, model, batch, num_labels, real=GRPO.objective):
        seen.batches += [] if batch["mask"].is_meta else [batch]
        return real(task, model, batch, num_labels)

    def train(name="run", **options):
        given = dict(task="grpo", dataset=[dict(prompt=QUESTION)], reward=reward, tools=[divide], num_generations=2)
        given |= dict(per_device_train_batch_size=2, max_length=None, max_steps=1, save_steps=0)
        seen.metrics = run(tmp_path / "model", tmp_path / name, **given | options).metrics[0]
        return seen

    monkeypatch.setattr(Engine, "generate", generate)
    monkeypatch.setattr(GRPO, "objective", objective)
    return train


def test_results_go_back_to_the_model_and_only_its_own_tokens_are_trained(scripted):
    seen = scripted()
    first, second, third = (list(requests[0].ids) for requests in seen.requests)
    assert '"description": "The divisor."' in seen.tokenizer.decode(first)
    assert second[: len(first + seen.replies[0])] == first + seen.replies[0]
    assert third[: len(second + seen.replies[1])] == second + seen.replies[1]
    assert seen.tokenizer.decode(third[len(second + seen.replies[1]) :]) == (
        "\n<|im_start|>user\n<tool_response>\n2.0\n</tool_response><|im_end|>\n<|im_start|>assistant\n"
    )
    assert len({request.sampling.seed for requests in seen.requests for request in requests}) == 6

    own, (batch,) = [token for reply in seen.replies for token in reply], seen.batches
    assert batch["shift_labels"].flatten()[batch["label_index"]].tolist() == own * 2
    assert [message["content"] for message in seen.completions[0]] == [
        *("", "{'error': 'division by zero'}", "", "2.0", "The final answer: 2")
    ]
    assert seen.completions[0][2]["tool_calls"] == [tool_call("divide", {"a": 6, "b": 3})]
    assert (seen.metrics["tools/call_frequency"], seen.metrics["tools/failure_frequency"]) == (2, 0.5)
    assert seen.metrics["completions/mean_length"] == len(own)


@pytest.mark.parametrize(
    ("options", "roles"),
    [
        (dict(max_tool_calling_iterations=0), ["assistant"]),
        (dict(max_tool_calling_iterations=1), ["assistant", "tool", "assistant"]),
        (dict(max_completion_length=len(call(0)) + 10), ["assistant"]),
    ],
    ids=str,
)
def test_a_limit_ends_the_completion_at_a_call(options, roles, scripted):
    seen = scripted(**options)
    assert [message["role"] for message in seen.completions[0]] == roles and seen.completions[0][-1]["tool_calls"]
    assert seen.metrics["completions/clipped_ratio"] == 0


def test_a_run_resumes_between_two_steps_on_completions_with_results(scripted, tmp_path):
    options = dict(num_iterations=2, max_steps=2, save_steps=1, max_tool_calling_iterations=1)
    scripted("whole", **options)
    scripted("resumed", resume_from_checkpoint=tmp_path / "whole" / "checkpoint-1", **options)
    assert_same_run(tmp_path / "resumed", tmp_path / "whole")


def test_tools_need_chats(scripted):
    with pytest.raises(ValueError, match="--tools needs chats"):
        scripted(dataset=[dict(prompt="6 / 3?")])
