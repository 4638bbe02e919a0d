"""What a run would do, found without loading or downloading a weight."""

import math
from dataclasses import replace
from typing import NamedTuple

from liger_models.training import building
from liger_models.training.job import Job
from liger_models.training.job_plan import gpu_budget, step_peak, step_spec, with_plan
from liger_models.training.memory.measure import StepSpec, run_trial, state_bytes
from liger_models.training.memory.plan import StepPlan
from liger_models.training.memory.planner import USABLE, plans_by_level
from liger_models.training.output.reporting import gibibytes
from liger_models.training.parallel import Layout, Ranks, costs
from liger_models.training.parallel.choosing import as_flags, possible_layouts

NODE = 8  # GPUs


class Fit(NamedTuple):
    layout: Layout
    recomputed: int  # whole layers
    sent: int  # bytes, by each GPU in a step


def dry_run(unplanned: Job, job: Job, spec: StepSpec, ranks: Ranks) -> None:
    what = "prompts" if job.settings.max_completion_length else "documents, with the trained tokens between ⟦ and ⟧"
    ranks.say(f"\nThe first {what}:\n\n{job.loader.corpus.preview(3)}\n")
    ranks.say(f"{building.describe_size(building.empty_model(job, ranks))} {job.describe_steps()}")
    graphs, layers = " and CUDA graphs" * job.plan.graphs, job.config.text.num_hidden_layers
    ranks.say(
        f"Predicted peak GPU memory, in {job.settings.dtype} with {job.plan.tokens:,} tokens in a micro-batch{graphs}:"
    )
    for plan in plans_by_level(spec, job.settings, job.plan):
        chosen = " (this run)" * (plan.recompute == job.plan.recompute)
        ranks.say(f"  {gibibytes(plan.peak_bytes or 0)} recomputing {plan.recompute.describe(layers)}{chosen}")
    if ranks.world_size > 1:
        sent = bytes_sent(spec, job.plan)
        parts = ", ".join(f"{gibibytes(size)} {purpose}" for purpose, size in sent.items())
        ranks.say(f"That is for each of {ranks.world_size} GPUs, {ranks.layout}. In a step, each sends {parts}.")
    if (job.settings.world_size or 1) > 1:
        _suggest_layout(unplanned, ranks)


def bytes_sent(spec: StepSpec, plan: StepPlan) -> dict[str, int]:
    sent = costs.bytes_sent(spec.model, spec.frozen, spec.layout, plan)
    if spec.layout.cp > 1:
        with costs.Traded() as traded:
            run_trial(spec, plan)
        sent["to trade tokens for heads"] = traded.total * plan.micro_batches
    return sent


def _suggest_layout(job: Job, ranks: Ranks) -> None:
    """Smaller copies keep more traffic inside a node, and are worth recomputing a few more layers for."""
    budget, few = gpu_budget(job.settings, ranks) or 0, job.config.text.num_hidden_layers // 4
    possible = list(possible_layouts(ranks.world_size, job.config, job.settings))
    ranks.say(f"\nLayouts for GPUs with {gibibytes(budget)} free:")
    fitting: list[Fit] = []
    for cp in sorted({layout.cp for layout in possible if layout.cp >= ranks.layout.cp}):
        for layout in _worth_planning([layout for layout in possible if layout.cp == cp], ranks.layout):
            if any(fit.recomputed <= few and fit.layout.fsdp < layout.fsdp for fit in fitting):
                break
            fitting += filter(None, [_try_layout(job, ranks, layout, budget)])
        if fitting:
            enough = min(fit.recomputed for fit in fitting) + few
            best = min(
                (fit for fit in fitting if fit.recomputed <= enough), key=lambda fit: (fit.layout.fsdp, fit.sent)
            )
            ranks.say(
                f"Suggested: {as_flags(best.layout)}. This goes by memory and traffic, and not by measured speed."
            )
            return
    ranks.say("None fits. Try --low-memory, --lora-r 16 and then --load-in-4bit, or more GPUs.")


def _try_layout(job: Job, ranks: Ranks, layout: Layout, budget: int) -> Fit | None:
    quiet, name = replace(ranks, rank=-1, layout=layout), f"  {as_flags(layout)}:"
    if (state := state_bytes(step_spec(job, quiet))) > budget:  # which spares the trials
        ranks.say(f"{name} too large, with {gibibytes(state)} of weights and moments alone")
        return None
    job, spec = with_plan(replace(job, settings=replace(job.settings, dp_replicate_size=layout.dp_replicate)), quiet)
    plan, sent = job.plan, sum(bytes_sent(spec, job.plan).values())
    if (peak := step_peak(spec, plan, budget)) > USABLE * budget:
        ranks.say(f"{name} too large, with a peak of {gibibytes(peak)}")
        return None
    recomputing = plan.recompute.describe(job.config.text.num_hidden_layers)
    ranks.say(f"{name} a peak of {gibibytes(peak)}, {gibibytes(sent)} sent, recomputing {recomputing}")
    return Fit(layout, plan.recompute.layers, sent)


def _worth_planning(layouts: list[Layout], asked: Layout) -> list[Layout]:
    """Copies on one GPU or on whole nodes, each without `ep` and with the most that stays inside a node."""
    sizes = {layout.fsdp for layout in layouts}
    whole_nodes = {size for size in sizes if size % NODE == 0 and math.log2(size).is_integer()}
    found: list[Layout] = []
    for size in sorted({min(sizes), *whole_nodes, max(sizes)}):
        alike = [layout for layout in layouts if layout.fsdp == size and layout.ep <= max(NODE, asked.ep)]
        found += dict.fromkeys([alike[0], alike[-1]])
    return found
