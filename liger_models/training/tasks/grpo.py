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
from liger_models.losses.grpo import grpo, sampler_weights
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
        self.chat_parser = self.sampler.tools.parser if self.sampler.tools else ReplyParser(tokenizer)
        self.text_parser = ReplyParser(tokenizer, think_tags=False)

    def prepare(self, step: Step, loader: Any, done: int) -> Step:
        assert isinstance(step, SequenceStep)
        settings, training = self.settings, loader is self.sampler.loader
        prompts = [prompt for (prompt,) in step.rows for _ in range(settings.num_generations)]
        rows = [note for note in step.notes for _ in range(settings.num_generations)]
        drawn = self.state if training and self.state else self._rollout(prompts, rows, loader, done)
        counted = [self.sampler.ended(ids) or not settings.mask_truncated_completions for ids in drawn["answers"]]
        sampled = drawn.get("sampled", [True] * len(prompts))
        documents = [
            answered(prompt, ids, own if counts else False)
            for prompt, ids, own, counts in zip(prompts, drawn["answers"], sampled, counted, strict=True)
        ]
        kept = drawn.setdefault("kept", self._worth_computing(drawn["advantages"], training))
        dealt = [[documents[i]] for i in kept]
        if training and settings.num_iterations > 1:
            if not self.state:
                found = dict(zip(kept, self._old_logprobs(dealt, loader), strict=True))
                drawn["old_logprobs"] = [found.get(i, []) for i in range(len(prompts))]
            self.state = drawn if (done + 1) % settings.num_iterations else None
        columns = {"advantages": [drawn["advantages"][i] for i in kept]}
        for name in ("old_logprobs", "sampling_logprobs"):
            if name in drawn:
                columns[name] = [drawn[name][i] if counted[i] else [] for i in kept]
        totals = {"step_rows": len(documents), "step_tokens": sum(int(each.trained.sum()) for each in documents)}
        batches = (batch | totals for batch in loader.deal(dealt, **columns))
        return Step(batches, 1, sum(len(document.ids) for document in documents), drawn["metrics"])

    def _worth_computing(self, advantages: list[float], training: bool) -> list[int]:
        """The answers of the groups that have a gradient. Without a KL or a balance loss, that takes an advantage."""
        balanced = self.output_router_logits
        if balanced is None:
            balanced = getattr(self.model.config.text, "output_router_logits", False)
        groups = np.reshape(advantages, (-1, self.settings.num_generations))
        needed: Any = groups.any(1) | bool(self.settings.beta or balanced or not training)
        needed[0] |= not needed.any()  # the optimizer still steps, on its momentum, and the step has its metrics
        return np.flatnonzero(needed.repeat(groups.shape[1])).tolist()

    def prepare_on_meta(self, batch: Batch) -> None:
        self.sampler.answer_on_meta()
        logprobs(self.model, batch)

    def objective(self, model: Any, batch: Batch, num_labels: Count) -> Metrics:
        # The loss is a mean over all the step's answers, and what describes the model a mean over the computed ones.
        settings, mask, computed = self.settings, batch["mask"], batch["num_scored"]
        answers, tokens = batch.get("step_rows", batch["num_rows"]), batch.get("step_tokens", computed)
        reference = reference_logprobs(self.reference, batch, settings.temperature) if self.reference else None

        def loss(hidden: Tensor, labels: Tensor) -> LossAndMetrics:
            values, entropy = token_scores(model, hidden, labels, temperature=settings.temperature, return_entropy=True)
            values = by_sequence(values, batch)
            weights, gap = self._sampler_weights(batch.get("old_logprobs", values), batch)
            total, metrics = grpo(
                values,
                mask,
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
                vllm_is_ratio=weights,
                num_sequences=answers,
                num_items_in_batch=tokens,
            )
            metrics["entropy"] = partial_mean(by_sequence(entropy, batch), mask, computed)
            return result(total, metrics | gap)

        return self.forward(batch, tokens, loss)

    def _sampler_weights(self, first_logprobs: Tensor, batch: Batch) -> tuple[Tensor | None, Metrics]:
        """`first_logprobs` are the trainer's before any step on these answers."""
        settings = self.settings
        if "sampling_logprobs" not in batch:  # the planner's made-up batch, or answers from an older checkpoint
            return None, {}
        return sampler_weights(
            first_logprobs,
            batch["sampling_logprobs"],
            batch["mask"],
            mode=settings.vllm_importance_sampling_mode if settings.vllm_importance_sampling_correction else None,
            clip_min=settings.vllm_importance_sampling_clip_min,
            clip_max=settings.vllm_importance_sampling_clip_max,
            num_sequences=batch["num_rows"],
            num_items_in_batch=batch["num_scored"],
        )

    def _rollout(self, prompts: list[Document], rows: list[Any], loader: SequenceLoader, done: int) -> dict[str, Any]:
        """Each rank answers and rewards its shard, and all get the whole."""
        settings, functions, own = self.settings, self.functions, self.sampler.shard(len(prompts))
        answers = self.sampler.answer(prompts, loader, done, rows)
        completions = list(map(self._completion, rows[own], prompts[own], answers))
        state = SimpleNamespace(global_step=done, max_steps=self.total_steps)
        scores, failure = [], None
        try:
            scores = functions(rows[own], completions, [answer.ids for answer in answers], state)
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
        metrics = rewards.reward_metrics(groups, table, functions.functions) | self.sampler.metrics(answers)
        return {
            "answers": [answer.ids for answer in answers],
            "sampling_logprobs": [answer.logprobs for answer in answers],
            "advantages": rewards.advantages(groups, settings.scale_rewards).tolist(),
            "metrics": metrics,
        } | ({"sampled": [answer.sampled for answer in answers]} if self.sampler.tools else {})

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
        """An answer as rewards get it: messages if the row's prompt is a chat, and otherwise text."""
        ids = prompt.ids.tolist()
        if isinstance(row["prompt"], str) and not self.sampler.tools:
            held_back = encode_text_prompt(self.tokenizer, row["prompt"])[1]
            return self._message(self.text_parser, answer.ids, ids, held_back)["content"]
        messages = []
        for turn, (start, end) in enumerate(answer.replies):
            messages += [result.message for result in answer.results[turn - 1]] if turn else []
            messages.append(self._message(self.chat_parser, answer.ids[start:end], ids + answer.ids[:start]))
        return messages

    def _message(self, parser: ReplyParser, reply: list[int], before: list[int], held_back: str = "") -> dict[str, Any]:
        message = parser.parse(reply, before, held_back)
        if self.settings.rewards_see_reasoning:
            text = self.tokenizer.decode([token for token in reply if token not in self.chat_parser.skipped])
            calls = {"tool_calls": message["tool_calls"]} if "tool_calls" in message else {}
            return {"role": "assistant", "content": text.removeprefix(held_back), **calls}
        self.split_reasoning |= bool(message.get("reasoning_content") or message.get("thinking"))
        return message

    def _old_logprobs(self, documents: list[list[Document]], loader: SequenceLoader) -> list[list[float]]:
        found = []
        for batch in loader.deal(documents):
            values = logprobs(self.model, to_device(batch, self.ranks.device), self.settings.temperature).cpu()
            found += [(row, values[i, batch["scored"][i]].tolist()) for i, row in enumerate(batch["row_numbers"])]
        return [values for _, values in sorted(dict(self.ranks.gather(found)).items())]  # a context's ranks agree

    def _show(self, prompt: Document, answers: Sequence[Answer], group: np.ndarray) -> str:
        decode = self.tokenizer.decode
        lines = [f"  reward {reward:.4g}: {decode(each.ids)!r}" for reward, each in zip(group, answers, strict=False)]
        return "\n".join([f"  prompt: {decode(prompt.ids)[-400:]!r}", *lines])
