"""The flags that shape a `StepPlan`. Clipping is among them, since it decides how long gradients are held."""

from dataclasses import dataclass

from liger_models.options import Options, option


@dataclass(frozen=True)
class MemorySettings(Options):
    low_memory: bool = option(
        False, "8-bit moments, recomputation, offloading, and updates inside backward", resume="error", group="memory"
    )
    activation_offloading: bool | None = option(
        None, "keep activations and frozen embeddings in host memory; default: as needed", resume="free"
    )
    max_tokens_per_micro_batch: int | None = option(
        None, "split a batch that has more tokens; default: the most that fit in memory", least=1, resume="free"
    )
    gradient_checkpointing: bool | int | None = option(
        None, "layers to recompute: true (all), false, a number, or auto (the least that fits)", least=0, resume="free"
    )
    cuda_graphs: bool = option(True, "replay micro-batches as CUDA graphs if that is faster and fits", resume="free")
    share_prefixes: bool = option(True, "compute a prompt once for all of its answers in a batch", resume="free")
    max_grad_norm: float | None = option(
        None,
        "clip the gradient to this norm; 0 does not clip; default: 1, but see --low-memory",
        least=0,
        group="clipping",
    )
    shared_grad_norm: float | None = option(
        None, "with --low-memory: clip each matrix to a fraction of this norm; 0 does not; default: 1", least=0
    )
