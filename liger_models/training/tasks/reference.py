"""The model that the policy is compared with. It computes as the policy does, so that the two start equal."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

import torch
from torch import Tensor, nn

from liger_models.architectures.adaptable import Adaptable
from liger_models.architectures.attention import Attention
from liger_models.lora import adapters_off
from liger_models.lora.files import factors
from liger_models.model import Model
from liger_models.training.optimizer import local
from liger_models.training.parallel import reshard

# Inside `with reference() as model`, the model is the reference or the teacher. It may be the policy's own object.
Reference = Callable[[], AbstractContextManager[Model]]


def disable_dropout(model: Model) -> bool:
    """Returns whether there was any. The config and the adapter's settings keep their values, and are saved so."""
    found = False
    for module in model.modules():
        for kind, name in ((Attention, "dropout"), (Adaptable, "lora_dropout"), (nn.Dropout, "p")):
            if isinstance(module, kind) and getattr(module, name):
                setattr(module, name, 0.0)
                found = True
    return found


def second_model(policy: Model, frozen: Model) -> Reference:
    @contextmanager
    def reference() -> Iterator[Model]:
        if frozen.training != policy.training:  # FP8 applies only in training mode
            frozen.train(policy.training)
        yield frozen

    return reference


def base_model(policy: Model) -> Reference:
    @contextmanager
    def reference() -> Iterator[Model]:
        with adapters_off(policy):
            yield policy

    return reference


def initial_adapter(policy: Model) -> Reference:
    """The policy with the adapter weights that it has now. Under FSDP2, each rank keeps a copy of its own shard."""
    parameters = [param for param in factors(policy).values() if param.requires_grad]
    initial = [shard.clone() for shard in _local_shards(parameters)]

    @contextmanager
    def reference() -> Iterator[Model]:
        reshard(policy)  # so that the next forward pass gathers the swapped weights
        shards = _local_shards(parameters)
        trained = [shard.clone() for shard in shards]
        try:
            torch._foreach_copy_(shards, initial)
            yield policy
        finally:
            reshard(policy)
            torch._foreach_copy_(_local_shards(parameters), trained)  # FSDP2 may have reallocated uneven shards

    return reference


def _local_shards(parameters: list[nn.Parameter]) -> list[Tensor]:
    return [local(param.detach()) for param in parameters]
