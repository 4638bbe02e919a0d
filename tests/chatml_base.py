"""A base model whose unused special tokens, ChatML's among them, share one head row."""

import torch

from liger_models import from_config, load_tokenizer
from tests import tiny_tokenizers
from tests.families import decoder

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
