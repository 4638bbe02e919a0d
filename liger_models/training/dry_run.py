"""What a run would do, found without loading or downloading a weight."""

from liger_models.architectures.recompute import RUNGS, Recompute
from liger_models.training import building, replay
from liger_models.training.job import Job
from liger_models.training.memory import least_effort, most_effort, predict_peak
from liger_models.training.output.reporting import gibibytes
from liger_models.training.parallel import Ranks


def dry_run(job: Job, ranks: Ranks) -> None:
    what = "prompts" if job.settings.max_completion_length else "documents, with the trained tokens between ⟦ and ⟧"
    ranks.say(f"\nThe first {what}:\n\n{job.loader.corpus.preview(3)}\n")
    model = building.empty_model(job, ranks)
    ranks.say(f"{building.describe_size(model)} {job.describe_steps()}")
    shape = building.memory_shape(job)
    chosen, layers = building.choose_recompute(job, model, ranks), job.config.text.num_hidden_layers
    ranks.say(f"Predicted peak GPU memory, in {job.settings.dtype} with {shape['tokens']:,} tokens in a micro-batch:")
    graphed = False
    model.recompute_layers(*chosen)
    if replay.wants_graph(job, model, ranks):
        graphed = replay.gpu_has_room(job, model, ranks)
        peak = gibibytes(predict_peak(model, recompute=chosen, graphed=True, **shape))
        ranks.say(f"  {peak} with CUDA graphs{' (this run)' if graphed else ', on a GPU with room to spare'}")
    efforts = range(least_effort(model, job.settings.low_memory), most_effort(model, shape["tokens"]) + 1, layers)
    plans = [*(Recompute.at(effort, layers, chosen.offloaded) for effort in efforts), chosen]
    by_text = {plan.describe(layers): plan for plan in plans}
    for text, plan in sorted(by_text.items(), key=lambda pair: [getattr(pair[1], rung) for rung in RUNGS[::-1]]):
        peak = gibibytes(predict_peak(model, recompute=plan, **shape))
        ranks.say(f"  {peak} recomputing {text}{' (this run)' if plan is chosen and not graphed else ''}")
