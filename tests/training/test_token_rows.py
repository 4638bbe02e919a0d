"""LoRA on a base model whose unused special tokens, ChatML's among them, share one head row."""

import pytest
import torch

from liger_models import from_hub, load_tokenizer
from liger_models.training import token_rows
from liger_models.training.token_rows import untrained_special_tokens
from tests.chatml_base import make_base
from tests.training.runs import WORDS, run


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


def chat(word):
    return [{"role": "user", "content": word}, {"role": "assistant", "content": "yes"}]


@torch.no_grad()
def chance_of_stopping(folder):
    tokenizer = load_tokenizer(folder)
    ids = tokenizer.apply_chat_template(chat("cat"), tokenize=True)[:-1]  # without the last line break
    assert tokenizer.decode(ids[-1]) == "<|im_end|>"
    return from_hub(folder, device="cpu").token_logprobs(torch.tensor([ids]))[0, -1].exp().item()


@pytest.mark.parametrize("tied", [False, True])
def test_lora_learns_to_end_its_turn(tmp_path, capsys, tied):
    base, rows = tmp_path / "base", [{"messages": chat(word)} for word in WORDS]
    make_base(base, tied)
    options = dict(dataset=rows, lora_r=8, learning_rate=2e-2, max_steps=40, logging_steps=40, save_steps=0)
    run(base, tmp_path / "run", **options)
    assert f"Serve {tmp_path / 'run' / 'merged'} with vLLM" in capsys.readouterr().out
    assert chance_of_stopping(tmp_path / "run") > 0.98
    assert chance_of_stopping(tmp_path / "run" / "merged") > 0.98
    if not tied:
        run(base, tmp_path / "off", train_special_tokens=False, **options)
        assert chance_of_stopping(tmp_path / "off") < 0.06
        assert not (tmp_path / "off" / "merged").exists()
