"""How many tokens a micro-batch may have. A batch with more is split, and its gradients are summed."""

from bisect import bisect_left
from dataclasses import replace

from liger_models.architectures.recompute import Recompute
from liger_models.training import building, memory
from liger_models.training.job import Job
from liger_models.training.output.reporting import gibibytes
from liger_models.training.parallel import Ranks

SATURATING = 8192  # tokens that keep a GPU busy. Splitting down to this many costs less than recomputing does.


def split_to_fit(job: Job, ranks: Ranks) -> Job:
    """Settles --max-tokens-per-micro-batch before step 1, so that the run stores it. Raises if an example cannot fit.

    The routers' balance loss pools a micro-batch, so with it a batch is split only if it must be, and a limit that
    was given or stored is never lowered.
    """
    asked, balanced = job.settings.max_tokens_per_micro_batch, job.has_balance_loss
    if ranks.device.type != "cpu":
        tokens = -ranks.max(-_most_tokens(job, replace(ranks, rank=-1)))  # no rank, no notes
    elif job.settings.dry_run or asked or balanced:
        tokens = job.largest_batch
    else:  # the host's memory is not predicted
        tokens = min(job.largest_batch, max(SATURATING, job.longest_example))
    if tokens < job.largest_batch:
        if asked and balanced:
            raise ValueError(
                f"Micro-batches of {job.largest_batch:,} tokens do not fit on this GPU, and smaller ones change the "
                f"routers' balance loss. To accept that, pass --max-tokens-per-micro-batch {tokens}."
            )
        ranks.say(f"A batch of more than {tokens:,} tokens is split, to save memory (--max-tokens-per-micro-batch).")
        job = job.with_token_limit(tokens)
    elif balanced and not asked:
        job = job.with_token_limit(tokens)
    # Evaluation keeps neither activations nor gradients, so it has room for more.
    return replace(job, eval_loader=job.eval_loader and job.eval_loader.with_token_limit(max(tokens, SATURATING)))


def _most_tokens(job: Job, ranks: Ranks) -> int:
    model, budget = building.empty_model(job, ranks), -ranks.max(-building.free_bytes(ranks))
    largest, longest = job.largest_batch, job.longest_example

    def plan(tokens: int) -> Recompute:
        return building.least_recompute(job.with_token_limit(tokens), model, budget, ranks)

    def peak(tokens: int, recompute: Recompute) -> int:
        shape = building.memory_shape(job.with_token_limit(tokens))
        shape["sampled"] = None  # which no split changes
        return memory.predict_peak(model, recompute=recompute, **shape)

    def fits(tokens: int, recompute: Recompute) -> bool:
        return peak(tokens, recompute) <= memory.USABLE * budget

    whole, efficient = plan(largest), min(largest, max(SATURATING, longest))
    lighter = plan(efficient)
    cheap = not (whole.mlps or whole.layers) or sum(whole) <= sum(lighter)  # norms cost less than a split does
    if fits(largest, whole) and (cheap or job.has_balance_loss):
        return largest
    least, recompute = (efficient, lighter) if fits(efficient, lighter) else (longest, whole)
    if not fits(least, recompute):
        needs = {tokens: peak(tokens, plan(tokens)) for tokens in (largest, longest)}  # a split holds all gradients
        if min(needs.values()) > budget and not job.settings.dry_run:
            raise MemoryError(
                f"The longest example has {longest:,} tokens, and a step with it needs about "
                f"{gibibytes(min(needs.values()))}, but the GPU has {gibibytes(budget)} free. Try --low-memory, "
                "--lora-r 16 and then --load-in-4bit, or more GPUs; or cut the examples with --max-length."
            )
        return min(needs, key=needs.__getitem__)
    sizes = range(least, largest)
    return sizes[max(bisect_left(sizes, True, key=lambda tokens: not fits(tokens, recompute)) - 1, 0)]
