"""The three commands on SmolLM2. Each library loads it once."""

import json
import math
from pathlib import Path

import pytest
import torch
import transformers

import liger_models
from liger_models.evaluation import verify
from tests.training.runs import write_rows

pytestmark = pytest.mark.hub

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="module")
def models():
    theirs = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
    return liger_models.from_hub(NAME, dtype=torch.float32), theirs, transformers.AutoTokenizer.from_pretrained(NAME)


@pytest.fixture(autouse=True)
def loaded_once(models, monkeypatch):
    monkeypatch.setattr(models[0], "generation_config", models[0].generation_config)  # `verify` clears it
    for home in (
        "commands.responder",
        "evaluation.verification",
        "loading",
    ):  # last, or the others import the fake
        monkeypatch.setattr(f"liger_models.{home}.from_hub", lambda *_, **__: models[0])


@torch.no_grad()
def test_perplexity_equals_a_plain_transformers_loop(command, models):
    _, oracle, tokenizer = models
    texts = [
        "The river rises in the hills, and reaches the sea after a slow journey of 300 miles through farmland.",
        "Yes.",
    ]
    total = count = 0
    for text in texts:
        ids, done = torch.tensor([[*tokenizer(text).input_ids, tokenizer.eos_token_id]]), 1
        for start in range(0, ids.shape[1], 12):
            window = ids[:, start : start + 16]
            if new := start + window.shape[1] - done:
                labels = window.masked_fill(torch.arange(window.shape[1]) < window.shape[1] - new, -100)
                total, count, done = total + new * oracle(window, labels=labels).loss.item(), count + new, done + new
    data = write_rows(Path("texts.jsonl"), [{"text": text} for text in texts])
    printed = command("eval", "--model", NAME, "--dataset", data, "--max-length", 16, "--stride", 12, "--json")
    results = json.loads(printed.out)
    assert (results["tokens"], results["perplexity"]) == (count, pytest.approx(math.exp(total / count), 5e-5))


def test_local_tasks_score_as_through_the_hf_model(models, tmp_path):
    pytest.importorskip("lm_eval")
    from lm_eval.models.huggingface import HFLM

    from liger_models.evaluation.harness import HarnessModel
    from tests.evaluation.tasks import assert_same_answers, write_tasks

    ours, theirs = (
        HarnessModel(models[0], liger_models.load_tokenizer(NAME)),
        HFLM(models[1], tokenizer=models[2], batch_size=4),
    )
    results = assert_same_answers(ours, theirs, write_tasks(tmp_path))
    assert results["own_choice"]["acc,none"] == 1 and results["own_cloze"]["acc,none"] == 0.5


def test_verify_passes_and_finds_a_planted_fault(command, models, monkeypatch):
    assert "PASS" in command("verify", "--model", NAME, "--max-length", 16, "--max-new-tokens", 3).out
    projection = models[0].model.layers[17].self_attn.k_proj
    monkeypatch.setitem(projection._parameters, "weight", torch.nn.Parameter(projection.weight * 1.05))
    assert verify(NAME, max_length=16, max_new_tokens=1).first_departure == "model.layers.17"


def test_a_prompts_last_space_is_followed_by_a_number_or_a_word(command):
    prompts = ["The first Moon landing was in the year ", "The capital of France is "]
    printed = command("generate", "--model", NAME, "--no-chat", "--prompt", *prompts, "--max-new-tokens", 5, "--json")
    year, city = (json.loads(line)["completion"] for line in printed.out.splitlines())
    assert year == "1969" and city.startswith("Paris")


def test_chat_replies_equal_transformers_greedy_ones(command, models):
    _, oracle, tokenizer = models
    questions = ["What is the capital of France?", "Write 'thank you' in Japanese, please."]
    chats = [[{"role": "system", "content": "Answer."}, {"role": "user", "content": text}] for text in questions]
    layout = dict(padding=True, return_tensors="pt", tokenizer_kwargs=dict(padding_side="left"))
    batch = tokenizer.apply_chat_template(chats, add_generation_prompt=True, **layout)
    new = oracle.generate(**batch, max_new_tokens=10)[:, batch["input_ids"].shape[1] :]
    flags = ["--system", "Answer.", "--max-new-tokens", 10, "--json"]
    replies = list(
        map(json.loads, command("generate", "--model", NAME, "--prompt", *questions, *flags).out.splitlines())
    )
    assert [reply["completion"] for reply in replies] == tokenizer.batch_decode(new, skip_special_tokens=True)
    assert "Paris" in replies[0]["completion"]
    assert [reply["finish_reason"] == "stop" for reply in replies] == (new == tokenizer.eos_token_id).any(1).tolist()
