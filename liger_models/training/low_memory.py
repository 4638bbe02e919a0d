"""What --low-memory turns on, and how that meets a run's other settings. See docs/memory.md."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from liger_models.architectures.recompute import Recompute
from liger_models.kernels.runtime import next_power_of_2
from liger_models.model import Model
from liger_models.training.memory import accumulation_plans, choose_recompute, predict_peak
from liger_models.training.optimizer import AdamW
from liger_models.training.parallel import Ranks
from liger_models.training.settings import Settings


def settle(settings: Settings, ranks: Ranks) -> Settings:
    """Fills in the clipping of any run. With --low-memory, says whether gradients are freed early, or why not."""
    asked, shared = settings.max_grad_norm, settings.shared_grad_norm
    clipped = replace(settings, max_grad_norm=1.0 if asked is None else asked)
    if not settings.low_memory:
        if shared:
            raise ValueError("--shared-grad-norm goes with --low-memory. Without that, --max-grad-norm clips.")
        return clipped
    if settings.master_weights:
        raise ValueError("--master-weights keeps AdamW's moments in 32 bits, and --low-memory in 8. Choose one.")
    if ranks.sharded:
        reason = "FSDP2 has yet to sum them over the ranks"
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


def host_bytes() -> int:
    """The machine's memory, or its container's limit."""
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else 16 * 2**30
    for path in map(Path, ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")):
        if os.access(path, os.R_OK) and (limit := path.read_text().strip()).isdigit():
            total = min(total, int(limit))
    return total


def offloadable_layers(model: Model, tokens: int) -> int:
    """How many layers' inputs fit in this process's share of a third of the host's memory.

    torch pins powers of two and keeps each size for reuse, so batches of many lengths may take twice as much.
    """
    config, processes = model.config.text, int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    pinned = next_power_of_2(tokens * config.hidden_size * model.dtype.itemsize)
    return min(config.num_hidden_layers, host_bytes() // (3 * processes * pinned))


def set_up(
    model: Model, tokens: int, *, budget: int, accumulate: int = 1, images: int = 0, **adamw: Any
) -> tuple[AdamW, Recompute, int]:
    """Prepares `model` as --low-memory does, for micro-batches of `tokens` and `images` on one GPU of `budget` bytes.

    Returns the optimizer, which gets the other keywords, what is recomputed, and the predicted peak without clipping.
    """
    shape: dict[str, Any] = {"accumulate": accumulate, "images": images, "low_memory": True}
    recompute = choose_recompute(model, tokens, budget=budget, offloaded=offloadable_layers(model, tokens), **shape)
    model.recompute_layers(*recompute)
    model.recompute_plans = accumulation_plans(model, tokens, recompute, budget=budget, **shape)
    model.lean_head = True
    optimizer = AdamW(model.named_parameters(), low_memory=True, **adamw)
    return optimizer, recompute, predict_peak(model, tokens, recompute, **shape)
