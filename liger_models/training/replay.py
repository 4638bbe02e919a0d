"""Whether a run replays its layers as CUDA graphs."""

from contextlib import AbstractContextManager, nullcontext

import torch

from liger_models.architectures.recompute import Recompute
from liger_models.model import Model
from liger_models.training.building import memory_shape
from liger_models.training.distributed import Ranks
from liger_models.training.graph import LayerGraph, replaying, suits_graph
from liger_models.training.job import Job
from liger_models.training.memory import predict_peak

HOST_BOUND = 4e11  # below this many weights × tokens, an H100 runs a layer faster than Python launches it


def pays(fill: float, work: int) -> bool:
    """A replay always does a full batch's `work`, of which `fill` is of use. Launching costs at least 3%."""
    return fill >= (0.8 if work < HOST_BOUND else 0.97)


def replay_layers(job: Job, model: Model, ranks: Ranks) -> AbstractContextManager[LayerGraph | None]:
    settings, corpus, tokens = job.settings, job.loader.corpus, job.largest_batch
    balance = settings.output_router_logits or getattr(job.config.text, "output_router_logits", False)
    if not settings.cuda_graphs or settings.task != "sft" or settings.low_memory or balance:
        return nullcontext()
    if ranks.sharded or ranks.device.type != "cuda":
        return nullcontext()
    fill = corpus.report.tokens / job.loader.num_rows * settings.per_device_train_batch_size / tokens
    work = tokens * sum(parameter.numel() for parameter in model.blocks()[-1].parameters())
    budget = torch.cuda.mem_get_info(ranks.device)[0] + torch.cuda.memory_reserved(ranks.device)
    if not (
        pays(fill, work) and suits_graph(model, predict_peak(model, recompute=Recompute(), **memory_shape(job)), budget)
    ):
        return nullcontext()
    ranks.say("The layers are replayed as CUDA graphs. --no-cuda-graphs turns that off.")
    whole_rows = (corpus.lengths == corpus.max_length).all() and not getattr(model.model, "two_way_images", False)
    return replaying(model.train(), tokens, corpus.max_length if whole_rows else None)
