"""FSDP2, applied from outside the model."""

from itertools import pairwise
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from liger_models.model import Model
from liger_models.training.parallel.context import split_context
from liger_models.training.parallel.experts import spread_experts, spread_modules
from liger_models.training.parallel.ranks import Ranks

SHARDS_INTEGERS = torch.__version__ >= "2.13"  # before, FSDP2 may fail on a parameter that is not floating point


def shard(model: Model, ranks: Ranks) -> None:
    """Splits every parameter's rows over the ranks. The embedding, final norm and head stay in the root's group."""
    if ranks.layout.cp > 1:
        split_context(model, ranks.layout.cp, ranks.mesh("cp").get_group())
    for experts in (spread := spread_modules(model, ranks.layout)):
        spread_experts(experts, ranks.mesh("ep"))
    blocks, ignored = model.blocks(), kept_whole(model)
    for experts in spread:
        _shard_unit(experts, _mesh(ranks, "expert_fsdp"), ignored)
    for module in [*filter(None, map(_router_of_another_dtype, blocks)), *blocks, model]:
        _shard_unit(module, _mesh(ranks, "fsdp"), ignored)
    # FSDP2 overlaps a gather with the layer before only if the host runs ahead, and spread experts make it wait.
    for layer, following in pairwise(model.model.decoder.layers if spread else ()):
        units(layer)[0].set_modules_to_forward_prefetch([*units(layer)[1:], *units(following)])
        # Backward would look only one group ahead, and so gather the experts when they are due.
        units(following)[0].set_modules_to_backward_prefetch(units(layer))


def kept_whole(model: nn.Module) -> set[nn.Parameter]:
    """The four-bit matrices and their scales, where FSDP2 cannot shard them."""
    params = {} if SHARDS_INTEGERS else dict(model.named_parameters())
    # MXFP4's scales are integers too.
    packed = {name.removesuffix("_scales") for name, param in params.items() if not param.is_floating_point()}
    return {params[name + part] for name in packed for part in ("", "_scales")}


def units(model: nn.Module) -> list[Any]:
    """The modules that FSDP2 hooks, the root first."""
    return [module for module in model.modules() if hasattr(module, "reshard")] if hasattr(model, "reshard") else []


def _mesh(ranks: Ranks, over: str) -> dist.DeviceMesh:
    """Given two dimensions, FSDP2 replicates over the first."""
    return ranks.mesh("dp_replicate", over) if ranks.layout.dp_replicate > 1 else ranks.mesh(over)


def _shard_unit(module: nn.Module, mesh: dist.DeviceMesh, ignored: set[nn.Parameter]) -> None:
    """Makes a group of the parameters of `module` that are in none yet."""
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard  # which takes seconds

    policy = MixedPrecisionPolicy(cast_forward_inputs=False)  # RoPE's tables stay in fp32
    unit = fully_shard(module, mesh=mesh, mp_policy=policy, ignored_params=ignored)
    # Each rank's loss is already divided by the labels of all ranks, so gradients are added, not averaged.
    if mesh.size() > 1:  # over one rank, FSDP2 would spend a pass over the gradients on dividing by it
        unit.set_gradient_divide_factor(1.0)
    unit.set_force_sum_reduction_for_comms(True)


def _router_of_another_dtype(block: nn.Module) -> nn.Module | None:
    """The trainable tensors of an FSDP2 group must share a dtype, so Hunyuan's fp32 router gets its own group."""
    mixed = len({param.dtype for param in block.parameters() if param.requires_grad}) > 1
    return block.get_submodule("mlp.gate") if mixed else None


def reshard(model: nn.Module) -> None:
    """After a forward pass with no backward pass, FSDP2 still holds the root's parameters whole, and perhaps all."""
    for unit in units(model):
        unit.reshard()
