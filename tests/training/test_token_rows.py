"""LoRA on a base model whose unused special tokens, ChatML's among them, share one head row."""

import pytest
import torch

from liger_models import from_config, load_tokenizer
from liger_models.training import token_rows
from liger_models.training.token_rows import untrained_special_tokens
from tests import tiny_tokenizers
from tests.tiny import decoder

UNUSED = ["<|im_start|>", "<|im_end|>", *(f"<|unused_{number}|>" for number in range(18))]
CHATML = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
CHATML += "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"


def make_base(folder, tied):
    tiny_tokenizers.qwen(folder, special=["<|endoftext|>", *UNUSED], chat_template=CHATML)
    tokenizer = load_tokenizer(folder)
    ids = {"eos_token_id": tokenizer.token_to_id("<|endoftext|>"), "pad_token_id": None}
    sizes = {"vocab_size": len(tokenizer), "hidden_size": 64, "num_hidden_layers": 1, "initializer_range": 0.3}
    model = from_config(decoder("qwen3", tie_word_embeddings=tied, **sizes, **ids), device="cpu")
    unused = list(map(tokenizer.token_to_id, UNUSED))
    with torch.no_grad():
        model.lm_head.weight[unused] = model.lm_head.weight[unused[0]] + 1e-4 * torch.randn(20, 64)
    model.save_pretrained(folder)
    return tokenizer


@pytest.mark.parametrize("tied", [False, True])
def test_only_trained_added_tokens_with_a_twin_are_found(tmp_path, monkeypatch, tied):
    monkeypatch.setattr(token_rows, "_CHUNK_ROWS", 64)  # so that twins lie in several chunks
    tokenizer = make_base(tmp_path, tied)
    end, text_end = map(tokenizer.token_to_id, ["<|im_end|>", "<|endoftext|>"])
    trained = {end, text_end, *range(50)}
    for dry_run in (False, True):
        assert untrained_special_tokens(str(tmp_path), None, tokenizer, trained, dry_run=dry_run) == (end,)
    (tmp_path / "model.safetensors").unlink()
    assert untrained_special_tokens(str(tmp_path), None, tokenizer, trained, dry_run=True) == ()
