"""A reward model as a reward function."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from liger_models.classifier import SequenceClassifier
from liger_models.data import chats
from liger_models.data.messages import parse_messages
from liger_models.data.packing import pack
from liger_models.loading import from_hub, load_config
from liger_models.tokenizer import load_tokenizer

_BATCH_TOKENS = 8192


def names_a_model(item: Any) -> bool:
    return isinstance(item, str) and ":" not in item and not item.endswith(".py")


class RewardModel:
    """Reads prompts and completions with its own tokenizer and chat template. `variables` go to that template."""

    def __init__(self, source: str, device: torch.device, dtype: str | None, variables: Mapping[str, Any]) -> None:
        try:
            labels = load_config(source).num_labels
        except OSError as error:
            raise type(error)(f"--reward {source} is no FILE.py:FUNCTION, and fails as a model: {error}") from error
        if labels != 1:
            found = f"a classifier with {labels} labels" if labels else "a language model"
            raise ValueError(f"--reward {source} is {found}. A reward model has one label: see --task reward.")
        self.__name__ = Path(source).name  # of its metrics
        model = from_hub(source, device=device, dtype=dtype)
        assert isinstance(model, SequenceClassifier)
        self.model, self.tokenizer, self.variables = model.requires_grad_(False), load_tokenizer(source), variables

    @torch.no_grad()
    def __call__(self, prompts: Sequence[Any], completions: Sequence[Any]) -> list[float]:
        rows = [torch.tensor(ids) for ids in map(self._encode, prompts, completions)]
        lengths, scores = np.array([len(row) for row in rows]), torch.zeros(len(rows))
        batch_of = pack(lengths, _BATCH_TOKENS)
        for members in (np.flatnonzero(batch_of == batch) for batch in range(batch_of.max() + 1)):
            ids = pad_sequence([rows[i] for i in members], batch_first=True)
            mask = torch.arange(ids.shape[1]) < torch.from_numpy(lengths[members, None])
            logits = self.model(
                ids.to(self.model.device), mask.to(self.model.device), output_router_logits=False
            ).logits
            scores[members] = logits[:, 0].float().cpu()
        return scores.tolist()

    def _encode(self, prompt: Any, completion: Any) -> list[int]:
        """As --task reward encodes the rows that it trains on."""
        tokenizer = self.tokenizer
        if isinstance(completion, str):
            ids = chats.with_bos(tokenizer, tokenizer.encode(prompt + completion, add_special_tokens=False))
            return ids if tokenizer.eos_token_id in (None, *ids[-1:]) else [*ids, tokenizer.eos_token_id or 0]
        turns = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        chat = [*parse_messages(turns, "`prompt`"), *completion]
        text = chats.render_prompt(tokenizer, chat, **{**self.variables, "add_generation_prompt": False})
        return tokenizer.for_escaped(text).encode(text, add_special_tokens=False)
