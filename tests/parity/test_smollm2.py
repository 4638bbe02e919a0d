"""Real weights, by their Hub id."""

import pytest
import torch
import transformers

import liger_models
from tests.compare import assert_close

pytestmark = pytest.mark.hub

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="module")
def smollm2():
    ours = liger_models.from_hub(NAME, dtype=torch.float32), liger_models.load_tokenizer(NAME)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
    return *ours, theirs, transformers.AutoTokenizer.from_pretrained(NAME)


@torch.no_grad()
def test_token_ids_and_logits(smollm2, backend):
    model, tokenizer, oracle, their_tokenizer = smollm2
    text = "The café's 12 tables stood empty."
    assert tokenizer.encode(text) == their_tokenizer(text).input_ids
    ids = torch.tensor([tokenizer.encode(text)])
    positions = torch.arange(ids.shape[1], device=model.device)[None]  # given, they choose our own attention
    assert_close(model(ids.to(model.device), position_ids=positions).logits, oracle(ids).logits, 1e-4)


def test_chat_replies_equal_transformers_token_for_token(smollm2):
    model, tokenizer, oracle, their_tokenizer = smollm2
    questions = ["What is the capital of France?", "Say in one sentence what a Python list comprehension does."]
    chats = [[{"role": "user", "content": question}] for question in questions]
    their_tokenizer.padding_side = "left"
    batch = their_tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
    assert tokenizer.apply_chat_template(chats[1], add_generation_prompt=True) == batch["input_ids"][1].tolist()
    replies = model.generate(**batch, max_new_tokens=20)
    assert torch.equal(replies, oracle.generate(**batch, max_new_tokens=20))
    assert "Paris" in tokenizer.decode(replies[0].tolist())
