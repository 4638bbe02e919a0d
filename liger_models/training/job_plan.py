"""A job's `StepPlan`, settled before any weight is loaded."""

from dataclasses import replace
from functools import partial

from liger_models.architectures.vision import VisionLanguageConfig
from liger_models.data.sequence_loader import SequenceLoader
from liger_models.graphs import can_record
from liger_models.loading import load_config
from liger_models.training import building
from liger_models.training.job import Job
from liger_models.training.memory import host, measure
from liger_models.training.memory.measure import StepSpec
from liger_models.training.memory.plan import StepPlan
from liger_models.training.memory.planner import SATURATING, USABLE, make_plan
from liger_models.training.objective import Batch, Objective, to_device
from liger_models.training.output.reporting import gibibytes
from liger_models.training.parallel import Layout, Ranks, costs
from liger_models.training.parallel.context import split_context
from liger_models.training.parallel.experts import rehearse_experts
from liger_models.training.settings import TrainSettings
from liger_models.training.task_building import start_task

PLANNED_GPU = 78  # the GiB that an H100 has free, for a dry run of several GPUs that has none


def with_plan(job: Job, ranks: Ranks, *, objective: Objective | None = None, resident: int = 0) -> tuple[Job, StepSpec]:
    """The job with its plan, and with the token limit among the settings that it stores. Raises if it cannot fit.

    `objective` is planned for in place of the task's. `resident` bytes of the weights are on the GPU already.
    The spec's layout is the one to run with.
    """
    job = _with_shared_prefixes(job)
    settings, spec, on_cpu = job.settings, step_spec(job, ranks), ranks.device.type == "cpu"
    spec = replace(spec, objective=objective, plain=False) if objective else spec
    asked = settings.max_tokens_per_micro_batch
    budget = gpu_budget(settings, ranks, resident)
    host_budget = 0 if on_cpu and not settings.dry_run else ranks.min(host.host_bytes())
    if on_cpu and not (asked or settings.dry_run or spec.balance_loss) and spec.batch_tokens > SATURATING:
        settings = replace(settings, max_tokens_per_micro_batch=SATURATING)  # the host's memory is not predicted
    graphs = can_record(spec.model, ranks.device) or (on_cpu and settings.dry_run)
    if job.loader.corpus.report.images and isinstance(job.config, VisionLanguageConfig):
        graphs &= job.config.fixed_image_shape  # or each batch would be recorded anew
    planned = partial(make_plan, settings=settings, budget=budget, host_budget=host_budget, graphs=graphs)
    plan = None
    if _may_replicate(settings, ranks):
        whole = replace(spec, layout=Layout(dp_replicate=ranks.world_size))
        tried = planned(whole) if budget is None or measure.state_bytes(whole) < budget else None
        # Either size holds for any number of ranks, and makes a resumed run add its gradients in the same order.
        if ranks.min(int(tried is not None and (budget is None or step_peak(whole, tried, budget) <= USABLE * budget))):
            spec, plan, settings = whole, tried, replace(settings, dp_shard_size=1)
        else:
            settings = replace(settings, dp_replicate_size=1)
    plan = plan or with_gathered_weights(planned(spec), spec, budget, ranks)
    if budget is not None and not settings.dry_run:
        _require_fit(spec, plan, budget, asked)

    limit = plan.token_limit
    if spec.balance_loss and limit is None:  # a split would change that loss, so store a limit that no batch reaches
        row = job.loader.width * job.loader.corpus.max_length + (settings.max_completion_length or 0)
        limit = row * settings.per_device_train_batch_size
    if plan.token_limit != asked:
        ranks.say(f"A batch of more than {limit:,} tokens is split, to save memory (--max-tokens-per-micro-batch).")
    # Evaluation keeps neither activations nor gradients, so it has room for more.
    eval_loader = job.eval_loader and job.eval_loader.with_token_limit(max(plan.tokens, SATURATING))
    settings, loader = replace(settings, max_tokens_per_micro_batch=limit), job.loader.with_token_limit(limit)
    return replace(job, settings=settings, loader=loader, eval_loader=eval_loader, plan=plan), spec


def gpu_budget(settings: TrainSettings, ranks: Ranks, resident: int = 0) -> int | None:
    """The bytes to plan for on each GPU."""
    if settings.gpu_memory is None and ranks.device.type != "cpu":
        ranks.connect()
        return ranks.min(measure.free_bytes(ranks.device) + resident)
    return int((settings.gpu_memory or PLANNED_GPU) * 2**30) if settings.gpu_memory or settings.world_size else None


def _may_replicate(settings: TrainSettings, ranks: Ranks) -> bool:
    """Whole copies send only the adapter's gradients, and keep their CUDA graphs."""
    left_open = settings.dp_replicate_size is None and settings.dp_shard_size is None
    return settings.lora and left_open and ranks.world_size > 1 and ranks.layout.cp == ranks.layout.ep == 1


def with_gathered_weights(plan: StepPlan, spec: StepSpec, budget: int | None, ranks: Ranks) -> StepPlan:
    """Memory that is left over saves FSDP2 from gathering the weights again and again."""
    if spec.layout.fsdp == 1 or budget is None:
        return plan
    kept = replace(plan, keep_gathered=True, peak_bytes=(plan.peak_bytes or 0) + costs.layer_bytes(spec.model))
    fits = (kept.peak_bytes or 0) <= budget and measure.predict_reserved(spec, kept) <= USABLE * budget
    return kept if ranks.min(int(fits)) else plan


def step_peak(spec: StepSpec, plan: StepPlan, budget: int) -> int:
    """The prediction for sampling takes every prompt for the longest, so it is too high to rule a plan out."""
    peak = plan.peak_bytes or 0
    return peak if peak <= USABLE * budget else measure.predict_peak(spec, plan)


def _with_shared_prefixes(job: Job) -> Job:
    settings, loader, eval_loader = job.settings, job.loader, job.eval_loader
    if not (settings.share_prefixes and isinstance(loader, SequenceLoader)):
        return job
    configs = [job.config.text]
    if job.frozen and job.frozen.source and (settings.teacher or settings.ref_model):
        configs.append(load_config(job.frozen.source, revision=job.frozen.revision).text)
    ropes = dict.fromkeys(text.rope(text.layer_type(i)) for text in configs for i in range(text.num_hidden_layers))

    def length_class(length: int) -> tuple[int, ...]:
        return tuple(rope.length_class(length) for rope in ropes)

    loader = loader.with_sharing(length_class)
    if settings.max_completion_length and not job.has_balance_loss:  # which depends on the rows that a batch holds
        loader = loader.with_whole_groups(settings.max_completion_length, SATURATING)
    if isinstance(eval_loader, SequenceLoader):
        eval_loader = eval_loader.with_sharing(length_class)
    return replace(job, loader=loader, eval_loader=eval_loader)


def _require_fit(spec: StepSpec, plan: StepPlan, budget: int, asked: int | None) -> None:
    if spec.balance_loss and asked and plan.token_limit != asked:
        raise ValueError(
            "This run's micro-batches do not fit on this GPU, and smaller ones change the routers' balance loss. "
            f"To accept that, pass --max-tokens-per-micro-batch {plan.token_limit}."
        )
    if (peak := step_peak(spec, plan, budget)) > budget:
        more = (
            "--dp-replicate-size 1" if spec.layout.dp_replicate > 1 else "more GPUs, with --cp-size for long examples"
        )
        raise MemoryError(
            f"The longest example has {spec.longest_example:,} tokens, and a step with it needs about "
            f"{gibibytes(peak)}, but the GPU has {gibibytes(budget)} free. Try --low-memory, --lora-r 16 and then "
            f"--load-in-4bit, or {more}; or cut the examples with --max-length."
        )


def step_spec(job: Job, ranks: Ranks) -> StepSpec:
    settings, loader = job.settings, job.loader
    model = building.empty_model(job, ranks.quiet).train()
    frozen = job.frozen.empty(job.config, settings.dtype) if job.frozen else None
    for each in filter(None, (model, frozen)):
        split_context(each, ranks.layout.cp)
        rehearse_experts(each, ranks.layout)
    task, answer = start_task(job, model, frozen, ranks.quiet), settings.max_completion_length
    sizes = (
        loader.sampled_sizes(answer) if answer and isinstance(loader, SequenceLoader) else loader.sizes(job.total_steps)
    )

    def example(tokens: int) -> Batch:
        batch = to_device(loader.example(tokens), model.device)
        if isinstance(loader, SequenceLoader) and loader.sharing:  # a recurrent layer keeps a state at each fork
            batch = {**batch, "planned_forks": min(sizes.rows * loader.width, tokens)}
        if sizes.image_tokens and isinstance(config := job.config, VisionLanguageConfig):
            return {**batch, **config.example_images(min(tokens, sizes.image_tokens))}
        return batch

    return StepSpec(
        model=model,
        optimizer=building.build_optimizer(job, model),
        objective=task.objective,
        example=example,
        batch_tokens=sizes.tokens,
        longest_example=sizes.longest_example,
        split_tokens=sizes.split_tokens,
        examples=None if settings.packing else sizes.rows,
        batches=sizes.batches,
        steps=job.total_steps,
        fill=min(1.0, sizes.mean_tokens / sizes.tokens),
        frozen=frozen,
        prepare=task.prepare_on_meta,
        samples=bool(answer),
        balance_loss=job.has_balance_loss,
        plain=settings.task == "sft" and not (sizes.image_tokens or settings.fp8 or settings.dry_run),
        layout=ranks.layout,
    )
