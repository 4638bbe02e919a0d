"""Training on several GPUs: the ranks, their layout, and what each of its dimensions does to the model."""

from liger_models.training.parallel.joining import join_ranks
from liger_models.training.parallel.layout import Layout
from liger_models.training.parallel.ranks import Ranks
from liger_models.training.parallel.sharding import SHARDS_INTEGERS, reshard, shard

__all__ = ["SHARDS_INTEGERS", "Layout", "Ranks", "join_ranks", "reshard", "shard"]
