"""The task of a job, with the reference or the teacher that it needs."""

from liger_models.model import Model
from liger_models.training.fp8 import enable_fp8
from liger_models.training.job import Job
from liger_models.training.parallel import Ranks
from liger_models.training.tasks.base import Task
from liger_models.training.tasks.distillation import Distillation, OnPolicyDistillation
from liger_models.training.tasks.flags import ON_POLICY
from liger_models.training.tasks.grpo import GRPO
from liger_models.training.tasks.planning import has_reference
from liger_models.training.tasks.preference import KTO, Preference
from liger_models.training.tasks.reference import Reference, base_model, disable_dropout, initial_adapter, second_model

_CLASSES: dict[str, type[Task]] = {
    "sft": Task,
    **dict.fromkeys(("dpo", "orpo", "cpo", "simpo"), Preference),
    "kto": KTO,
    "grpo": GRPO,
    "distill": Distillation,
    ON_POLICY: OnPolicyDistillation,
}


def start_task(job: Job, model: Model, frozen: Model | None, ranks: Ranks) -> Task:
    """`model` must still hold the weights of --model: a resumed run loads its checkpoint after this."""
    if job.settings.task != "sft" and disable_dropout(model):
        ranks.say(f"Dropout is off in --task {job.settings.task}, since it would add noise to the compared log-probs.")
    return _CLASSES[job.settings.variant](job, model, _reference(job, model, frozen, ranks), ranks)


def _reference(job: Job, model: Model, frozen: Model | None, ranks: Ranks) -> Reference | None:
    if job.frozen and job.frozen.adapter_only:
        return initial_adapter(model)
    if frozen is None:
        return base_model(model) if has_reference(job.settings) else None
    disable_dropout(frozen)
    if job.settings.fp8:
        enable_fp8(frozen, ranks.device)
    return second_model(model, frozen)
