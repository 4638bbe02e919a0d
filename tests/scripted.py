"""Tiny checkpoints with published chat templates, and a way to dictate what they say."""

from importlib.util import find_spec
from pathlib import Path

import torch

from liger_models import from_config
from liger_models.generation.sampling import Chooser
from liger_models.tokenizer import train_tokenizer
from tests.tiny import TINY

HARMONY = ["<|start|>", "<|channel|>", "<|message|>", "<|end|>", "<|return|>", "<|call|>", "<|constrain|>"]
LLAMA = ["<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"]
CHANNELS = "<|channel|>analysis<|message|>maybe 5.\n\nNo.<|end|><|start|>assistant<|channel|>final<|message|>4"
THINKING = "<think>\nmaybe 5.\n\nNo.\n</think>\n\n4"
REASONING = "maybe 5.\n\nNo."
# A template that TRL ships -> what such a model says when it thinks REASONING and answers 4, and its reasoning's key.
REPLIES = {
    "gptoss": (CHANNELS, "thinking"),
    "qwen3": (THINKING, "reasoning_content"),
    "qwen3_thinking_2507": (THINKING.removeprefix("<think>\n"), "reasoning_content"),  # its prompt ends on <think>
}


def make_tokenizer(template):
    special = {"gptoss": HARMONY, "llama3_1": LLAMA}.get(template, ["<|im_start|>", "<|im_end|>"])
    tokenizer = train_tokenizer(["Answer: yes, maybe no.\n\nThe final analysis."] * 4, 320, special)
    tokenizer.eos_token = {"gptoss": "<|return|>", "llama3_1": "<|eot_id|>"}.get(template, "<|im_end|>")
    tokenizer.chat_template = (
        Path(find_spec("trl").origin).with_name("chat_templates").joinpath(f"{template}.jinja").read_text()
    )
    return tokenizer


def write_checkpoint(folder, template, padding=0):
    """Returns its tokenizer. The model has `padding` more rows than that has tokens."""
    tokenizer = make_tokenizer(template)
    keys = dict(vocab_size=len(tokenizer) + padding, max_position_embeddings=1024, eos_token_id=tokenizer.eos_token_id)
    from_config(TINY["llama"] | keys, device="cpu").save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return tokenizer


def dictate(monkeypatch, tokenizer, text):
    """Every row of every generation is `text` and an end token. Returns the list of the tokens drawn so far."""
    script, drawn = [*tokenizer.encode(text, add_special_tokens=False), tokenizer.eos_token_id], []

    def choose(self, logits, slots, seeds, counters, masks=None):
        tokens = self.latest[slots] = torch.tensor(script, device=logits.device)[counters % len(script)]
        drawn.append(int(tokens[0]))
        return tokens, logits.float().log_softmax(-1).gather(1, tokens[:, None])[:, 0]

    monkeypatch.setattr(Chooser, "choose", choose)
    return drawn
