"""What a run would do, found without loading or downloading a weight."""

import math
from dataclasses import replace

from liger_models.training import building
from liger_models.training.job import Job
from liger_models.training.job_plan import gpu_budget, step_peak, with_plan
from liger_models.training.memory.measure import StepSpec
from liger_models.training.memory.plan import StepPlan
from liger_models.training.memory.planner import USABLE, plans_by_level
from liger_models.training.output.reporting import gibibytes
from liger_models.training.parallel import Layout, Ranks, costs
from liger_models.training.parallel.choosing import as_flags, possible_layouts

NODE = 8  # GPUs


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
        sent = _sent(spec, job.plan)
        parts = ", ".join(f"{gibibytes(size)} {purpose}" for purpose, size in sent.items())
        ranks.say(f"That is for each of {ranks.world_size} GPUs, {ranks.layout}. In a step, each sends {parts}.")
    if (job.settings.world_size or 1) > 1:
        _suggest_layout(unplanned, ranks)


def _sent(spec: StepSpec, plan: StepPlan) -> dict[str, int]:
    return costs.bytes_sent(spec.model, spec.frozen, spec.layout, plan)


def _suggest_layout(job: Job, ranks: Ranks) -> None:
    """Smaller copies keep more traffic inside a node, and are worth recomputing a few more layers for."""
    budget, layers = gpu_budget(job.settings, ranks) or 0, job.config.text.num_hidden_layers
    possible = list(possible_layouts(ranks.world_size, job.config, job.settings))
    ranks.say(f"\nLayouts for GPUs with {gibibytes(budget)} free, with their peak and what each sends in a step:")
    fitting: dict[Layout, tuple[int, int, int]] = {}
    for cp in sorted({layout.cp for layout in possible if layout.cp >= ranks.layout.cp}):
        for layout in _worth_planning([layout for layout in possible if layout.cp == cp], ranks.layout):
            settings = replace(job.settings, dp_replicate_size=layout.dp_replicate)
            quiet = replace(ranks, rank=-1, layout=layout)
            planned, spec = with_plan(replace(job, settings=settings), quiet)
            plan, sent = planned.plan, sum(_sent(spec, planned.plan).values())
            verdict = "too large"
            if step_peak(spec, plan, budget) <= USABLE * budget:
                fitting[layout] = plan.recompute.layers, layout.fsdp, sent
                verdict = f"recomputing {plan.recompute.describe(layers)}"
            ranks.say(f"  {as_flags(layout)}: {gibibytes(plan.peak_bytes or 0)}, {gibibytes(sent)} sent, {verdict}")
        if fitting:
            break
    else:
        ranks.say("None fits. Try --low-memory, --lora-r 16 and then --load-in-4bit, or more GPUs.")
        return
    enough = min(recomputed for recomputed, *_ in fitting.values()) + layers // 4
    best = min((layout for layout in fitting if fitting[layout][0] <= enough), key=lambda layout: fitting[layout][1:])
    ranks.say(f"Suggested: {as_flags(best)}. This goes by memory and traffic, and no speed was measured for it.")


def _worth_planning(layouts: list[Layout], asked: Layout) -> list[Layout]:
    """Copies on one GPU or on whole nodes, each without `ep` and with the most that stays inside a node."""
    sizes = {layout.fsdp for layout in layouts}
    whole_nodes = {size for size in sizes if size % NODE == 0 and math.log2(size).is_integer()}
    found = []
    for size in sorted({min(sizes), *whole_nodes, max(sizes)}):
        alike = [layout for layout in layouts if layout.fsdp == size and layout.ep <= max(NODE, asked.ep)]
        found += dict.fromkeys([alike[0], alike[-1]])
    return found
