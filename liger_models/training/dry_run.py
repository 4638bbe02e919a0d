"""What a run would do, found without loading or downloading a weight."""

from liger_models.training import building
from liger_models.training.job import Job
from liger_models.training.memory.measure import StepSpec
from liger_models.training.memory.planner import plans_by_level
from liger_models.training.output.reporting import gibibytes
from liger_models.training.parallel import Ranks


def dry_run(job: Job, spec: StepSpec, ranks: Ranks) -> None:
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
