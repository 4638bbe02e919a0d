"""The flags that lay a run out over several GPUs. The sizes have accelerate's and torchtitan's names."""

from dataclasses import dataclass

from liger_models.options import Options, option


@dataclass(frozen=True)
class ParallelSettings(Options):
    dp_replicate_size: int | None = option(
        None,
        "copies of the model; default: one on each GPU with LoRA if that fits, and otherwise one in all",
        least=1,
        resume="free",
        group="several GPUs",
    )
    dp_shard_size: int | None = option(
        None, "GPUs that share a copy and get different rows; default: all that are left", least=1, resume="free"
    )
    cp_size: int = option(1, "GPUs that share the tokens of each batch", least=1, resume="free")
    ep_size: int = option(1, "GPUs that each compute a part of the experts", least=1, resume="free")
    ddp_timeout: int | None = option(
        None, "seconds that ranks wait for each other in a step; default: 1800", least=1, resume="free"
    )
    world_size: int | None = option(
        None, "with --dry-run: plan for this many GPUs, and suggest a layout", least=1, most=2**16, resume="free"
    )
    gpu_memory: float | None = option(
        None, "with --dry-run: the free GiB on each GPU; default: this GPU's, or 78", least=1, most=2**16, resume="free"
    )
