"""The task of a job, with the reference or the teacher that it needs."""

from liger_models.generation.sampling import token_ids
from liger_models.model import Model
from liger_models.options import json_object
from liger_models.training.building import empty_model
from liger_models.training.fp8 import enable_fp8
from liger_models.training.job import Job
from liger_models.training.parallel import Ranks
from liger_models.training.tasks import settings as kinds
from liger_models.training.tasks.base import Task
from liger_models.training.tasks.distillation import Distillation, OnPolicyDistillation
from liger_models.training.tasks.grpo import GRPO
from liger_models.training.tasks.preference import KTO, Preference
from liger_models.training.tasks.reference import Reference, base_model, disable_dropout, initial_adapter, second_model
from liger_models.training.tasks.reward_modeling import RewardModeling
from liger_models.training.tasks.sampling import Sampler
from liger_models.training.tasks.tools import ToolUse


def start_task(job: Job, model: Model, frozen: Model | None, ranks: Ranks) -> Task:
    """`model` must still hold the weights of --model: a resumed run loads its checkpoint after this."""
    if job.settings.task != "sft" and disable_dropout(model):
        ranks.say(f"Dropout is off in --task {job.settings.task}, since it would add noise to the compared log-probs.")
    settings = job.settings.task_settings
    common = model, _reference(job, model, frozen, ranks), ranks, job.settings.output_router_logits
    match settings:
        case kinds.KTOSettings():
            return KTO(settings, *common)
        case kinds.PreferenceSettings():
            return Preference(settings, *common)
        case kinds.RewardSettings():
            if not model.config.num_labels:
                raise ValueError("--task reward trains a classifier. Load the model with from_hub(..., num_labels=1).")
            model.config = model.config.as_classifier(1, job.config.text.pad_token_id)
            return RewardModeling(settings, *common)
        case kinds.GRPOSettings() if job.rewards:
            return GRPO(settings, *common, _sampler(settings, job, model, ranks), job.rewards, job.total_steps)
        case kinds.OnPolicyDistillSettings():
            return OnPolicyDistillation(settings, *common, _sampler(settings, job, model, ranks))
        case kinds.DistillSettings():
            return Distillation(settings, *common)
    return Task(settings, *common)


def _sampler(settings: kinds.SamplingSettings, job: Job, model: Model, ranks: Ranks) -> Sampler:
    stops = token_ids(job.stop_ids or model.generation_config.get("eos_token_id"), job.processor.tokenizer.eos_token_id)
    skeleton = empty_model(job, ranks.quiet) if ranks.sharded else None
    tools = None
    if isinstance(settings, kinds.GRPOSettings) and settings.tools:
        variables = json_object("chat_template_kwargs", job.settings.chat_template_kwargs)
        tools = ToolUse(settings.tools, settings.max_tool_calling_iterations, job.processor.tokenizer, variables)
    return Sampler(settings, model, job.processor, job.loader, stops, job.settings.seed, ranks, skeleton, tools)


def _reference(job: Job, model: Model, frozen: Model | None, ranks: Ranks) -> Reference | None:
    if job.frozen and job.frozen.adapter_only:
        return initial_adapter(model)
    if frozen is None:
        return base_model(model) if job.settings.has_reference else None
    disable_dropout(frozen)
    if job.settings.fp8:
        enable_fp8(frozen, ranks.device, like=None if job.settings.teacher else model)
    return second_model(model, frozen)
