"""How a run clips its gradient. That is part of its mathematics, so it follows from the flags alone."""

from dataclasses import replace

from liger_models.training.parallel import Ranks
from liger_models.training.settings import TrainSettings


def settle(settings: TrainSettings, ranks: Ranks) -> TrainSettings:
    """Fills in the clipping of any run. With --low-memory, says whether gradients are freed early, or why not."""
    asked, shared = settings.max_grad_norm, settings.shared_grad_norm
    clipped = replace(settings, max_grad_norm=1.0 if asked is None else asked)
    if not settings.low_memory:
        if shared:
            raise ValueError("--shared-grad-norm goes with --low-memory. Without that, --max-grad-norm clips.")
        return clipped
    if settings.master_weights:
        raise ValueError("--master-weights keeps AdamW's moments in 32 bits, and --low-memory in 8. Choose one.")
    if ranks.world_size > 1:
        reason = "they have yet to be summed over the ranks"
    elif settings.gradient_accumulation_steps > 1 and not shared:
        reason = "--gradient-accumulation-steps has to sum them. A larger batch without it may need less memory"
    elif asked:
        reason = f"--max-grad-norm {asked:g} needs them all at once. --max-grad-norm 0 frees them as they come"
    elif settings.lora and asked is None and not shared:
        reason = "an adapter's are small, and clipping needs them all at once"
    else:
        shared = 1.0 if shared is None and asked is None else shared
        ranks.say(
            "Note: --low-memory updates each matrix inside backward, before the whole gradient's norm is known, so "
            + (f"each is clipped to its share of a norm of {shared:g}" if shared else "gradients are not clipped")
            + ". --max-grad-norm 1 clips them as a whole, and takes the memory to hold them all."
        )
        return replace(settings, max_grad_norm=0.0, shared_grad_norm=shared)
    if shared:
        raise ValueError(
            f"--shared-grad-norm needs updates inside backward, but all gradients are held until the step ends: "
            f"{reason}. Pass --shared-grad-norm 0, and clip with --max-grad-norm."
        )
    ranks.say(f"Note: despite --low-memory, all gradients are held until the step ends: {reason}.")
    return clipped
