"""Distillation: the student follows the teacher's distribution, on the data's tokens or on its own answers."""

from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor

from liger_models.data import Step
from liger_models.data.sequence_loader import SequenceStep
from liger_models.kernels.losses.distillation import linear_cosine_loss, linear_jsd_loss
from liger_models.losses.reductions import LossAndMetrics, result
from liger_models.training.objective import Batch, Count, Metrics
from liger_models.training.tasks.base import Task
from liger_models.training.tasks.sampling import Sampler, answered
from liger_models.training.tasks.scoring import map_hidden_states
from liger_models.training.tasks.settings import DistillSettings, TeacherSettings


class Distillation(Task[TeacherSettings]):
    def objective(self, model: Any, batch: Batch, num_labels: Count) -> Metrics:
        settings = self.settings
        assert self.reference is not None
        # FSDP2 leaves the root's parameters whole after a forward pass, so the teacher's head outlasts this call.
        with self.reference() as teacher:
            teacher_hidden, teacher_head = map_hidden_states(
                teacher, batch, lambda hidden, _: teacher.head_operands(hidden)
            )
        tokens = batch.get("num_scored", num_labels)
        options = {
            "weight_soft_loss": settings.weight_soft_loss if isinstance(settings, DistillSettings) else 1.0,
            "weight_hard_loss": settings.weight_hard_loss if isinstance(settings, DistillSettings) else 0.0,
            "softcap": model.config.text.logit_softcap,
            "teacher_softcap": teacher.config.text.logit_softcap,
            "num_items_in_batch": tokens,
        }
        function: Any = partial(linear_jsd_loss, beta=settings.beta, temperature=settings.temperature)
        if settings.loss_type == ("cosine",):
            function = partial(linear_cosine_loss, beta=1.0)

        def loss(hidden: Tensor, labels: Tensor) -> LossAndMetrics:
            hidden, head = model.head_operands(hidden)
            if len(head) > len(teacher_head):  # models of one tokenizer may pad its vocabulary to different sizes
                head = head[: len(teacher_head)]
            sums = function(
                hidden,
                head,
                teacher_hidden,
                teacher_head[: len(head)],
                labels,
                skip_ignored=False,
                return_soft_hard_loss=True,
                **options,
            )
            total, soft, hard = map(model.sum_over_context, sums)
            return result(total, {"soft_loss": soft} if settings.lmbda else {"soft_loss": soft, "hard_loss": hard})

        return self.forward(batch, tokens, loss)


@dataclass
class OnPolicyDistillation(Distillation):
    sampler: Sampler

    def prepare(self, step: Step, loader: Any, done: int) -> Step:
        assert isinstance(step, SequenceStep)
        prompts = [prompt for (prompt,) in step.rows]
        answers = self.ranks.gather(self.sampler.answer(prompts, loader, done))
        rows = [[answered(prompt, answer.ids)] for prompt, answer in zip(prompts, answers, strict=True)]
        return Step(loader.deal(rows), 1, sum(len(row[0].ids) for row in rows), self.sampler.metrics(answers))

    def prepare_on_meta(self, batch: Batch) -> None:
        self.sampler.answer_on_meta()
