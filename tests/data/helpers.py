"""Small tokenizers and rows for the data tests."""

import copy
import importlib.util
import re
from functools import cache
from itertools import groupby
from pathlib import Path

import pytest
import torch

from liger_models.tokenizer import train_tokenizer

TOOL = {
    "type": "function",
    "function": {
        "name": "weather",
        "description": "The weather in a city.",
        "parameters": {"type": "object", "properties": {"city": {"type": "string", "description": "Its name."}}},
    },
}
CALL = {"type": "function", "function": {"name": "weather", "arguments": {"city": "Oslo"}}}


def system(content):
    return {"role": "system", "content": content}


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **extra):
    return {"role": "assistant", "content": content, **extra}


@cache
def _trained(special):
    return train_tokenizer(["Hello there.\n\nThe user and the assistant talk about the weather."] * 4, 330, special)


def make_tokenizer(template=None, special=(), **tokens):
    """A byte-level BPE. The tags in `template` are its special tokens; `tokens` sets `eos_token` and the like."""
    tags = re.findall(r"<\|\w+\|?>|<\w+\|>|<\w+_of_turn>", template or "")
    tokenizer = copy.copy(_trained(tuple(sorted({*tags, *special, *filter(None, tokens.values())}))))
    tokenizer.chat_template = template or tokenizer.chat_template
    for name, token in tokens.items():
        setattr(tokenizer, name, token)
    return tokenizer


def trl_template(name):
    if not (spec := importlib.util.find_spec("trl")):
        pytest.skip("needs the templates that trl ships")
    path = Path(spec.origin).parent / "chat_templates" / name
    if not path.exists():
        pytest.skip(f"this version of trl has no {name}")
    return path.read_text(encoding="utf-8")


def trained_texts(corpus, index=0):
    """Each run of trained tokens, as text."""
    ids, trained, _ = corpus[index]
    runs = groupby(zip(ids.tolist(), trained, strict=True), key=lambda pair: pair[1])
    return [corpus.tokenizer.decode([token for token, _ in run]) for is_trained, run in runs if is_trained]


def contents(corpus):
    return [(document.ids.tolist(), document.trained.tolist()) for document in corpus]


def documents_in(batches):
    """(ids, labels) of each document that has a label, as the model would tell them apart."""
    found = []
    for batch in batches:
        ids, labels = batch["input_ids"], batch["shift_labels"]
        positions = batch.get("position_ids", torch.arange(ids.shape[1]).expand_as(ids))
        starts = (positions.flatten() == 0).nonzero().flatten().tolist()[1:]
        for own_ids, own_labels in zip(*(x.flatten().tensor_split(starts) for x in (ids, labels)), strict=True):
            if (own_labels != -100).any():
                found.append((tuple(own_ids.tolist()), tuple(own_labels.tolist())))
    return found
