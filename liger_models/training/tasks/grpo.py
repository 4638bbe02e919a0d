"""GRPO: several answers to each prompt are sampled and rewarded, and those above their group's mean are reinforced."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np
from torch import Tensor

from liger_models.data import Document, Step
from liger_models.data.chats import encode_text_prompt
from liger_models.data.sequence_loader import SequenceLoader, SequenceStep
from liger_models.generation.replies import ReplyParser
from liger_models.losses.grpo import grpo
from liger_models.losses.reductions import LossAndMetrics, partial_mean, result
from liger_models.training.objective import Batch, Count, Metrics, to_device
from liger_models.training.tasks import rewards
from liger_models.training.tasks.base import Task
from liger_models.training.tasks.sampling import Answer, Sampler, answered
from liger_models.training.tasks.scoring import by_sequence, logprobs, reference_logprobs, token_scores
from liger_models.training.tasks.settings import GRPOSettings

_WATCHED_DRAWS = 3  # a reward that is constant over this many steps' answers gets a warning


@dataclass
class GRPO(Task[GRPOSettings]):
    """While answers are used for several steps, `state` holds them, with their advantages and first log-probs."""

    sampler: Sampler
    functions: rewards.Rewards
    total_steps: int

    def __post_init__(self) -> None:
        super().__post_init__()
        self.first_rewards: list[np.ndarray] = []  # each [answers, functions]
        self.split_reasoning = False  # whether a reply's reasoning has been kept out of its `content`
        self.tokenizer = tokenizer = self.sampler.processor.tokenizer
        self.chat_parser, self.text_parser = ReplyParser(tokenizer), ReplyParser(tokenizer, think_tags=False)

    def prepare(self, step: Step, loader: Any, done: int) -> Step:
        assert isinstance(step, SequenceStep)
        settings, training = self.settings, loader is self.sampler.loader
        prompts = [prompt for (prompt,) in step.rows for _ in range(settings.num_generations)]
        rows = [loader.corpus.notes[number] for number in step.numbers for _ in range(settings.num_generations)]
        drawn = self.state if training and self.state else self._rollout(prompts, rows, loader, done)
        documents = [
            [answered(prompt, answer, self.sampler.ended(answer) or not settings.mask_truncated_completions)]
            for prompt, answer in zip(prompts, drawn["answers"], strict=True)
        ]
        if training and settings.num_iterations > 1:
            if not self.state:
                drawn["old_logprobs"] = self._old_logprobs(documents, loader)
            self.state = drawn if (done + 1) % settings.num_iterations else None
        batches = loader.deal(documents, advantages=drawn["advantages"], old_logprobs=drawn.get("old_logprobs"))
        return Step(batches, 1, sum(len(document.ids) for (document,) in documents), drawn["metrics"])

    def prepare_on_meta(self, batch: Batch) -> None:
        self.sampler.answer_on_meta()
        logprobs(self.model, batch)

    def objective(self, model: Any, batch: Batch, num_labels: Count) -> Metrics:
        settings, tokens = self.settings, batch["num_scored"]
        reference = reference_logprobs(self.reference, batch, settings.temperature) if self.reference else None

        def loss(hidden: Tensor, labels: Tensor) -> LossAndMetrics:
            values, entropy = token_scores(model, hidden, labels, temperature=settings.temperature, return_entropy=True)
            total, metrics = grpo(
                by_sequence(values, batch),
                batch["mask"],
                batch["advantages"],
                batch.get("old_logprobs"),
                reference,
                beta=settings.beta,
                loss_type=settings.loss_type[0],
                epsilon_low=settings.epsilon,
                epsilon_high=settings.upper_epsilon,
                sapo_temperature_pos=settings.sapo_temperature_pos,
                sapo_temperature_neg=settings.sapo_temperature_neg,
                max_completion_length=settings.max_completion_length if "dr_grpo" in settings.loss_type else None,
                importance_sampling_level=settings.importance_sampling_level,
                use_bias_correction_kl=settings.use_bias_correction_kl and settings.beta > 0,
                num_sequences=batch["num_rows"],
                num_items_in_batch=tokens,
            )
            metrics["entropy"] = partial_mean(by_sequence(entropy, batch), batch["mask"], tokens)
            return result(total, metrics)

        return self.forward(batch, tokens, loss)

    def _rollout(self, prompts: list[Document], rows: list[Any], loader: SequenceLoader, done: int) -> dict[str, Any]:
        """Each rank answers and rewards its shard, and all get the whole."""
        settings, functions, own = self.settings, self.functions, self.sampler.shard(len(prompts))
        answers = self.sampler.answer(prompts[own], loader, done)
        completions = list(map(self._completion, rows[own], prompts[own], answers))
        state = SimpleNamespace(global_step=done, max_steps=self.total_steps)
        scores, failure = [], None
        try:
            scores = functions(rows[own], completions, answers, state)
        except rewards.RewardError as error:
            failure = error
        if failures := self.ranks.gather([str(failure)] if failure else []):  # so that all ranks stop, and can save
            raise failure or rewards.RewardError(failures[0])
        answers, table = self.ranks.gather(answers), np.array(self.ranks.gather(scores))
        groups = rewards.total_rewards(table, settings.reward_weights).reshape(-1, settings.num_generations)
        if loader is self.sampler.loader:
            self._warn_of_constant_rewards(table, done)
            if unscored := int(np.isnan(groups).sum()):
                self.ranks.say(f"Note: in step {done + 1}, no function scored {unscored} of {groups.size} answers.")
            if settings.log_completions:
                self.remarks = self._show(prompts[0], answers, groups[0])
        metrics = rewards.reward_metrics(groups, table, functions.functions) | self.sampler.length_metrics(answers)
        advantages = rewards.advantages(groups, settings.scale_rewards).tolist()
        return {"answers": answers, "advantages": advantages, "metrics": metrics}

    def _warn_of_constant_rewards(self, table: np.ndarray, done: int) -> None:
        """Beside a reward that varies, a constant one would go unnoticed."""
        if len(self.first_rewards) == _WATCHED_DRAWS or self.ranks.rank > 0:
            return
        self.first_rewards.append(table)
        if len(self.first_rewards) < _WATCHED_DRAWS and done + self.settings.num_iterations < self.total_steps:
            return
        hint = " If it looks for the reasoning in `content`, add --rewards-see-reasoning." * self.split_reasoning
        for name, column in zip(self.functions.functions, np.concatenate(self.first_rewards).T, strict=True):
            if len(values := set(column[~np.isnan(column)])) == 1:
                text = f"The reward {name} has been {values.pop():g} for every answer so far, so it teaches nothing."
                warnings.warn(text + hint, stacklevel=1)

    def _completion(self, row: dict[str, Any], prompt: Document, answer: Answer) -> str | list[dict[str, Any]]:
        """An answer as rewards get it: a message if the row's prompt is a chat, and otherwise text."""
        is_text = isinstance(row["prompt"], str)
        held_back = encode_text_prompt(self.tokenizer, row["prompt"])[1] if is_text else ""
        if self.settings.rewards_see_reasoning:
            text = self.tokenizer.decode([token for token in answer if token not in self.chat_parser.skipped])
            message = {"role": "assistant", "content": text.removeprefix(held_back)}
        else:
            message = (self.text_parser if is_text else self.chat_parser).parse(answer, prompt.ids.tolist(), held_back)
        self.split_reasoning |= bool(message.get("reasoning_content") or message.get("thinking"))
        return message["content"] if is_text else [message]

    def _old_logprobs(self, documents: list[list[Document]], loader: SequenceLoader) -> list[list[float]]:
        found = []
        for batch in loader.deal(documents):
            values = logprobs(self.model, to_device(batch, self.ranks.device), self.settings.temperature).cpu()
            found += [(row, values[i, batch["scored"][i]].tolist()) for i, row in enumerate(batch["row_numbers"])]
        return [values for _, values in sorted(self.ranks.gather(found))]

    def _show(self, prompt: Document, answers: Sequence[Answer], group: np.ndarray) -> str:
        decode = self.tokenizer.decode
        lines = [f"  reward {reward:.4g}: {decode(answer)!r}" for reward, answer in zip(group, answers, strict=False)]
        return "\n".join([f"  prompt: {decode(prompt.ids)[-400:]!r}", *lines])
