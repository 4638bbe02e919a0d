"""Training a reward model: a sequence classifier with one label learns to score the chosen answer higher."""

from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from liger_models.architectures.config import Config
from liger_models.data import Step
from liger_models.data.sequence_loader import SequenceStep
from liger_models.losses.preference import bradley_terry
from liger_models.losses.reductions import LossAndMetrics
from liger_models.tokenizer import Tokenizer
from liger_models.training.objective import Batch, Count, Metrics
from liger_models.training.settings import TrainSettings
from liger_models.training.tasks.base import Task
from liger_models.training.tasks.scoring import by_sequence, map_hidden_states
from liger_models.training.tasks.settings import RewardSettings


class RewardModeling(Task[RewardSettings]):
    """Each document has one label, at the token that is scored: see `rows.ScoredPairs`."""

    def prepare(self, step: Step, loader: Any, done: int) -> Step:
        assert isinstance(step, SequenceStep)
        margins = torch.tensor(step.notes)
        return replace(step, batches=(batch | {"margins": margins[batch["row_numbers"]]} for batch in step.batches))

    def objective(self, model: Any, batch: Batch, num_labels: Count) -> Metrics:
        def loss(hidden: Tensor, _: Tensor) -> LossAndMetrics:
            return bradley_terry(
                by_sequence(_scores(model, hidden), batch)[:, 0],
                batch.get("margins", 0.0),
                center_rewards_coefficient=self.settings.center_rewards_coefficient,
                num_pairs=batch["num_rows"],
            )

        return self.forward(batch, batch["num_scored"], loss)


def _scores(model: Any, hidden: Tensor) -> Tensor:
    return model.gather_labelled(model.score(hidden)[:, 0].float())


def score_loss(model: Any, batch: Batch, num_labels: Count) -> Metrics:
    """The logistic loss of each document alone. It depends on every weight, so it shows whether they were saved."""
    scores = map_hidden_states(model, batch, lambda hidden, _: _scores(model, hidden))[: len(batch["label_index"])]
    return {"loss": F.softplus(-scores).sum() / num_labels}


def config_for_task(settings: TrainSettings, config: Config, tokenizer: Tokenizer) -> Config:
    """The config of the model to train. A reward model's names the tokenizer's pad token, which is EOS by default."""
    if settings.task != "reward":
        if config.num_labels:
            raise ValueError(f"{settings.model} is a sequence classifier, which only --task reward trains.")
        return config
    if config.num_labels not in (None, 1):
        raise ValueError(f"{settings.model} is a classifier with {config.num_labels} labels; a reward model has one.")
    if "lm_head" in (*settings.lora_target_modules, *settings.lora_modules_to_save):
        raise ValueError("A reward model has no lm_head to adapt. Leave it out: its head, `score`, is always trained.")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return config.as_classifier(1, tokenizer.pad_token_id)
