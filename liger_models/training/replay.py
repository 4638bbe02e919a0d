"""Whether a run replays its layers as CUDA graphs."""

from contextlib import AbstractContextManager, nullcontext

from liger_models.architectures.recompute import Recompute
from liger_models.model import Model
from liger_models.training.building import memory_shape
from liger_models.training.distributed import Ranks
from liger_models.training.graph import LayerGraph, has_graphs, has_room, replaying, suits_graph
from liger_models.training.job import Job
from liger_models.training.memory import available_bytes, predict_peak

HOST_BOUND = 4e11  # below this many weights × tokens, an H100 runs a layer faster than Python launches it


def pays(fill: float, work: int) -> bool:
    """A replay always does a full batch's `work`, of which `fill` is of use. Launching costs at least 3%."""
    return fill >= (0.8 if work < HOST_BOUND else 0.97)


def wants_graph(job: Job, model: Model, ranks: Ranks) -> bool:
    """Whether the run's settings, model and data suit graphs, whatever the device."""
    settings, tokens = job.settings, job.largest_batch
    balance = settings.output_router_logits or getattr(job.config.text, "output_router_logits", False)
    if not settings.cuda_graphs or settings.task != "sft" or settings.low_memory or balance or not suits_graph(model):
        return False
    fill = job.loader.corpus.report.tokens / job.loader.num_rows * settings.per_device_train_batch_size / tokens
    return not ranks.sharded and pays(fill, tokens * sum(p.numel() for p in model.blocks()[-1].parameters()))


def gpu_has_room(job: Job, model: Model, ranks: Ranks) -> bool:
    if not has_graphs(ranks.device):
        return False
    return has_room(predict_peak(model, recompute=Recompute(), **memory_shape(job)), available_bytes(ranks.device))


def replay_layers(job: Job, model: Model, ranks: Ranks) -> AbstractContextManager[LayerGraph | None]:
    if not (wants_graph(job, model, ranks) and gpu_has_room(job, model, ranks)):
        return nullcontext()
    ranks.say("The layers are replayed as CUDA graphs. --no-cuda-graphs turns that off.")
    corpus = job.loader.corpus
    whole_rows = (corpus.lengths == corpus.max_length).all() and not getattr(model.model, "two_way_images", False)
    return replaying(model.train(), job.largest_batch, corpus.max_length if whole_rows else None)
