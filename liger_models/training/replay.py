"""Whether a run replays its layers as CUDA graphs."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

from liger_models.model import Model
from liger_models.training.building import memory_shape
from liger_models.training.graph import LayerGraph, has_graphs, has_room, replaying, suits_graph
from liger_models.training.job import Job
from liger_models.training.memory import available_bytes, predict_peak
from liger_models.training.optimizer import AdamW
from liger_models.training.parallel import Ranks

HOST_BOUND = 4e11  # below this many weights × tokens, an H100 runs a layer faster than Python launches it


def pays(fill: float, work: int) -> bool:
    """A replay always does a full batch's `work`, of which `fill` is of use. Launching costs at least 3%."""
    return fill >= (0.8 if work < HOST_BOUND else 0.97)


def layer_work(model: Model, tokens: int, low_memory: bool) -> int:
    """For `pays`. With `low_memory` a layer takes about twice as long to launch."""
    return tokens * sum(p.numel() for p in model.blocks()[-1].parameters()) // (1 + low_memory)


def worth_the_memory(model: Model, tokens: int, **shape: Any) -> bool:
    """A run that was asked to save memory gets graphs only with `low_memory`, and if they are needed and cheap."""
    if not shape.get("low_memory"):
        return not any(model.recomputing)
    plain, graphed = (predict_peak(model, tokens, model.recomputing, graphed=g, **shape) for g in (False, True))
    return layer_work(model, tokens, True) < HOST_BOUND and graphed <= 1.2 * plain


def wants_graph(job: Job, model: Model, ranks: Ranks) -> bool:
    """Whether the run's settings, model and data suit graphs, whatever the device."""
    settings, tokens = job.settings, job.largest_batch
    if not settings.cuda_graphs or settings.task != "sft" or ranks.sharded or not suits_graph(model):
        return False
    if job.has_balance_loss or job.is_split:
        return False
    fill = job.loader.corpus.report.tokens / job.loader.num_rows * settings.per_device_train_batch_size / tokens
    return pays(fill, layer_work(model, tokens, settings.low_memory)) and worth_the_memory(model, **memory_shape(job))


def gpu_has_room(job: Job, model: Model, ranks: Ranks) -> bool:
    if not has_graphs(ranks.device):
        return False
    peak = predict_peak(model, recompute=model.recomputing, **memory_shape(job))
    return has_room(peak, available_bytes(ranks.device))


def replay_layers(job: Job, model: Model, optimizer: AdamW, ranks: Ranks) -> AbstractContextManager[LayerGraph | None]:
    if not (wants_graph(job, model, ranks) and gpu_has_room(job, model, ranks)):
        return nullcontext()
    ranks.say("The layers are replayed as CUDA graphs. --no-cuda-graphs turns that off.")
    corpus, settings = job.loader.corpus, job.settings
    whole_rows = (corpus.lengths == corpus.row_length).all() and not getattr(model.model, "two_way_images", False)
    early = settings.low_memory and not settings.max_grad_norm and settings.gradient_accumulation_steps == 1
    length = corpus.row_length if whole_rows else None
    return replaying(model.train(), job.largest_batch, length, optimizer if early else None)
