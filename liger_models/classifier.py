"""A model that scores whole sequences, as transformers' `...ForSequenceClassification`: a reward model, for one."""

from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from liger_models.architectures.config import Config
from liger_models.architectures.layout import IGNORE
from liger_models.architectures.output import Output
from liger_models.ecosystem import PretrainedModel
from liger_models.model import Model
from liger_models.saving import embedding_name
from liger_models.weights.checkpoint import Checkpoint
from liger_models.weights.reading import Stored

_SCORE = "score.weight"
_NO_TEXT = "This model is a sequence classifier, such as a reward model. It scores text and predicts none."


class SequenceClassifier(PretrainedModel):
    """Its head is `score`. `lm_head` is unused, and always tied to the embedding, so it takes no memory and no file."""

    def __init__(self, config: Config, dtype: torch.dtype = torch.float32) -> None:
        assert config.num_labels
        super().__init__(config.as_classifier(config.num_labels), dtype)
        self.score = nn.Linear(config.text.hidden_size, config.num_labels, bias=False, device="meta", dtype=dtype)

    def forward(self, input_ids: Tensor, attention_mask: Tensor | None = None, **inputs: Any) -> Output:  # type: ignore[override]
        """`logits` [batch, labels], at each row's last token that is neither masked nor the config's pad token.

        With a `score` function, this is `Model.forward`.
        """
        if inputs.get("past_key_values") is not None:
            raise ValueError(_NO_TEXT)
        if "score" in inputs:
            return super().forward(input_ids, attention_mask, **inputs)
        if inputs.pop("labels", None) is not None or "shift_labels" in inputs:
            raise ValueError("A sequence classifier takes no labels. Compute the loss from its logits.")
        counted = torch.ones_like(input_ids) if attention_mask is None else (attention_mask != 0).long()
        if (pad := self.config.text.pad_token_id) is not None:
            counted = counted * (1 + input_ids.shape[1] * (input_ids != pad))  # a row of pad tokens keeps its last
        last = (counted * torch.arange(1, input_ids.shape[1] + 1, device=input_ids.device)).argmax(1, keepdim=True)
        places = torch.full_like(input_ids, IGNORE).scatter(1, last, 0)
        out = super().forward(input_ids, attention_mask, shift_labels=places, score=self._logits_at, **inputs)
        if len(out["logits"]) != len(input_ids):
            raise ValueError("attention_mask leaves a row without a token to score.")
        return out

    def _logits_at(self, hidden: Tensor, labels: Tensor) -> dict[str, Tensor]:
        logits = self.gather_labelled(self.score(hidden))
        return {"logits": logits if self.context_parallel is None else logits[self.gather_labelled(labels) != IGNORE]}

    def head_operands(self, hidden: Tensor) -> NoReturn:
        raise ValueError(_NO_TEXT)


def classifier_config(checkpoint: Checkpoint, num_labels: int | None) -> Config:
    """The checkpoint's config; with `num_labels`, as a classifier's."""
    config = checkpoint.config
    if num_labels is None or num_labels == config.num_labels:
        return config
    if config.num_labels:
        raise ValueError(f"{checkpoint.top} is a classifier with {config.num_labels} labels, not {num_labels}.")
    if checkpoint.adapter:
        raise ValueError(
            f"{checkpoint.top} is a language model's adapter, which cannot take a classifier's head. "
            "Merge it first, with `liger-models export`."
        )
    return config.as_classifier(num_labels)


def with_score(model: Model, tensors: dict[str, Stored], checkpoint: Checkpoint) -> dict[str, Stored]:
    """A language model's `tensors` for a classifier: a new head, drawn as transformers does, replaces theirs."""
    if not isinstance(model, SequenceClassifier):
        return tensors
    tensors = dict(tensors)
    if head := tensors.pop("lm_head.weight", None):
        tensors.setdefault(embedding_name(model), head)  # a tied pair may be stored under either name
    if checkpoint.adapter or not checkpoint.config.num_labels:  # an adapter's own head replaces this one
        shape = model.score.weight.shape
        draw = partial(_normal, shape, model.config.text.initializer_range, int(torch.randint(2**62, ())))
        tensors.setdefault(_SCORE, Stored.computed(_SCORE, shape, "F32", draw))
    return tensors


def _normal(shape: torch.Size, std: float, seed: int) -> Tensor:
    return torch.empty(shape).normal_(std=std, generator=torch.Generator().manual_seed(seed))
