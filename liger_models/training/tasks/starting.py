"""The task of a job, with the frozen model that it needs."""

from liger_models.model import Model
from liger_models.training.building import build_frozen
from liger_models.training.distributed import Ranks
from liger_models.training.job import Job
from liger_models.training.tasks.base import Task
from liger_models.training.tasks.distillation import Distillation, OnPolicyDistillation
from liger_models.training.tasks.flags import ON_POLICY
from liger_models.training.tasks.grpo import GRPO
from liger_models.training.tasks.preference import KTO, Preference

_CLASSES: dict[str, type[Task]] = {
    "sft": Task,
    **dict.fromkeys(("dpo", "orpo", "cpo", "simpo"), Preference),
    "kto": KTO,
    "grpo": GRPO,
    "distill": Distillation,
    ON_POLICY: OnPolicyDistillation,
}


def start_task(job: Job, model: Model, ranks: Ranks) -> Task:
    return _CLASSES[job.settings.variant](job, model, build_frozen(job, ranks), ranks)
