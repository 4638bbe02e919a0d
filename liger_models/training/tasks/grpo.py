"""GRPO: several answers to each prompt are sampled and rewarded, and those above their group's mean are reinforced."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
from torch import Tensor

from liger_models.data import Document, Step
from liger_models.data.chats import encode_text_prompt
from liger_models.data.sequence_loader import SequenceLoader, SequenceStep
from liger_models.generation.replies import ReplyParser
from liger_models.losses.reductions import LossAndMetrics, partial_mean, result
from liger_models.training.objective import Batch, Count, Metrics, to_device
from liger_models.training.tasks import rewards
from liger_models.training.tasks.base import Task
from liger_models.training.tasks.formulas import sequence_loss
from liger_models.training.tasks.sampling import Answer, Sampler, answered
from liger_models.training.tasks.scoring import by_sequence, logprobs, reference_logprobs, token_scores


class GRPO(Task):
    """While answers are used for several steps, `state` holds them, with their advantages and first log-probs."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.sampler = Sampler(self.job, self.model, self.ranks)
        tokenizer = self.job.processor.tokenizer
        self.chat_parser, self.text_parser = ReplyParser(tokenizer), ReplyParser(tokenizer, think_tags=False)

    def prepare(self, step: Step, loader: Any, done: int) -> Step:
        assert isinstance(step, SequenceStep)
        settings, training = self.settings, loader is self.job.loader
        prompts = [prompt for (prompt,) in step.rows for _ in range(settings.num_generations)]
        rows = [loader.corpus.notes[number] for number in step.numbers for _ in range(settings.num_generations)]
        drawn = self.state if training and self.state else self._draw(prompts, rows, loader, done)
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
        temperature, tokens = self.settings.temperature, batch["num_scored"]
        reference = reference_logprobs(self.reference, batch, temperature) if self.reference else None

        def loss(hidden: Tensor, labels: Tensor) -> LossAndMetrics:
            values, entropy = token_scores(model, hidden, labels, temperature=temperature, return_entropy=True)
            total, metrics = sequence_loss(self.settings, by_sequence(values, batch), reference, batch)
            return result(
                total, metrics | {"entropy": partial_mean(by_sequence(entropy, batch), batch["mask"], tokens)}
            )

        return self.forward(batch, tokens, loss)

    def _draw(self, prompts: list[Document], rows: list[Any], loader: SequenceLoader, done: int) -> dict[str, Any]:
        """Each rank answers and rewards its share, and all get the whole."""
        settings, functions, own = self.settings, self.job.rewards, self.sampler.share(len(prompts))
        assert functions is not None
        answers = self.sampler.answer(prompts[own], loader, done)
        completions = list(map(self._completion, rows[own], prompts[own], answers))
        state = SimpleNamespace(global_step=done, max_steps=self.job.total_steps)
        scores, failure = [], None
        try:
            scores = functions(rows[own], completions, answers, state)
        except rewards.RewardError as error:
            failure = error
        if failures := self.ranks.gather([str(failure)] if failure else []):  # so that all ranks stop, and can save
            raise failure or rewards.RewardError(failures[0])
        answers, table = self.ranks.gather(answers), np.array(self.ranks.gather(scores))
        groups = rewards.total_rewards(table, settings.reward_weights).reshape(-1, settings.num_generations)
        if (unscored := int(np.isnan(groups).sum())) and loader is self.job.loader:
            self.ranks.say(f"Note: in step {done + 1}, every reward is None for {unscored} of {groups.size} answers.")
        if settings.log_completions and loader is self.job.loader:
            self.remarks = self._show(prompts[0], answers, groups[0])
        metrics = rewards.reward_metrics(groups, table, functions.functions) | self.sampler.length_metrics(answers)
        advantages = rewards.advantages(groups, settings.scale_rewards).tolist()
        return {"answers": answers, "advantages": advantages, "metrics": metrics}

    def _completion(self, row: dict[str, Any], prompt: Document, answer: Answer) -> str | list[dict[str, Any]]:
        """An answer as rewards get it: a message if the row's prompt is a chat, and otherwise text."""
        if not isinstance(row["prompt"], str):
            return [self.chat_parser.parse(answer, prompt.ids.tolist())]
        _, held_back = encode_text_prompt(self.job.processor.tokenizer, row["prompt"])
        return self.text_parser.parse(answer, prompt.ids.tolist(), held_back)["content"]

    def _old_logprobs(self, documents: list[list[Document]], loader: SequenceLoader) -> list[list[float]]:
        found = []
        for batch in loader.deal(documents):
            values = logprobs(self.model, to_device(batch, self.ranks.device), self.settings.temperature).cpu()
            found += [(row, values[i, batch["scored"][i]].tolist()) for i, row in enumerate(batch["row_numbers"])]
        return [values for _, values in sorted(self.ranks.gather(found))]

    def _show(self, prompt: Document, answers: Sequence[Answer], group: np.ndarray) -> str:
        decode = self.job.processor.tokenizer.decode
        lines = [f"  reward {reward:.4g}: {decode(answer)!r}" for reward, answer in zip(group, answers, strict=False)]
        return "\n".join([f"  prompt: {decode(prompt.ids)[-400:]!r}", *lines])
