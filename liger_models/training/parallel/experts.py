"""Expert parallelism: each rank of a group holds a run of the experts, and the tokens travel to them.

A row goes out for each of a token's `top_k` experts and comes back, by all-to-all. That needs the numbers of rows on
the host, so each layer waits for the GPU once. An exchange without the wait must drop tokens, or have room for the
worst routing, in which all ranks choose one rank's experts. For Qwen3-30B-A3B with 8,192 tokens on each of 8 ranks,
that makes a buffer of rows 2 GiB instead of 256 MiB, and backward keeps two of them for each of 48 layers.
"""

import copy
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from liger_models.architectures.config import Config
from liger_models.architectures.experts import Experts
from liger_models.kernels.experts.expert_linear import move_rows
from liger_models.kernels.experts.routing import Schedule, schedule
from liger_models.model import Model
from liger_models.training.parallel.layout import Layout
from liger_models.weights.filling import is_sharded

IMBALANCE = 1.125  # a plan has room for this many times a rank's even share of the rows, in every layer


def experts_obstacle(config: Config, layout: Layout) -> str | None:
    text = config.text
    count = getattr(text, "num_experts", None) or getattr(text, "num_local_experts", None)
    if not (count and getattr(text, "enable_moe_block", True)):
        return f"this {config.model_type} model has no experts"
    if count % layout.fsdp:  # FSDP2 shards a rank's experts again, and only evenly
        return f"its {count} experts do not split evenly over the {layout.fsdp} ranks that share a copy of the model"
    return None


def spread_modules(model: nn.Module, layout: Layout) -> list[Experts]:
    """The experts that `layout` spreads. A teacher's may not split evenly, and are then sharded like other weights."""
    modules = model.modules() if layout.ep > 1 else ()
    return [module for module in modules if isinstance(module, Experts) and module.count % layout.fsdp == 0]


def spread_experts(experts: Experts, mesh: dist.DeviceMesh) -> None:
    """Makes each parameter a DTensor that is split by expert over the one dimension of `mesh`."""
    from torch.distributed.tensor import Shard, distribute_tensor

    for name, whole in list(experts.named_parameters(recurse=False)):
        part = distribute_tensor(whole.detach(), mesh, [Shard(0)], src_data_rank=None)
        experts.register_parameter(name, nn.Parameter(part, whole.requires_grad))
    experts.mix = _Dispatch(experts, mesh.size(), mesh.get_group())  # type: ignore[method-assign]


def rehearse_experts(model: nn.Module, layout: Layout) -> None:
    """Leaves a model on the meta device with one rank's experts, which allocate what they would in a run."""
    for experts in spread_modules(model, layout):
        for name, whole in list(experts.named_parameters(recurse=False)):
            part = whole.new_empty(len(whole) // layout.ep, *whole.shape[1:])
            experts.register_parameter(name, nn.Parameter(part, whole.requires_grad))
        experts.mix = _Dispatch(experts, layout.ep, None)  # type: ignore[method-assign]


def whole_bytes(model: nn.Module, layout: Layout) -> int:
    """Of a model's weights, with the experts that `rehearse_experts` has left out."""
    own = sum(param.nbytes for experts in spread_modules(model, layout) for param in experts.parameters())
    return sum(param.nbytes for param in model.parameters()) + own * (layout.ep - 1)


def dispatched_bytes(model: Model, layout: Layout, tokens: int, layers: int | None = None) -> int:
    """What a rank with that many `tokens` sends in one pass through the first `layers`, if they are routed evenly."""
    choices = sum(experts.top_k for experts in spread_modules(model.model.decoder.layers[:layers], layout))
    row = model.config.text.hidden_size * model.dtype.itemsize
    return 2 * tokens * choices * row * (layout.ep - 1) // layout.ep


class _Dispatch:
    """Takes the place of `Experts.mix`. All ranks of the group call it together, each with any number of tokens.

    Without a `group`, on the meta device, it only allocates.
    """

    def __init__(self, experts: Experts, size: int, group: dist.ProcessGroup | None) -> None:
        self.experts, self.size, self.group = experts, size, group

    def __call__(self, x: Tensor, weights: Tensor, chosen: Tensor, plan: Schedule) -> Tensor:
        # Rows are sorted by expert, and so by rank. Both tables are [ranks, experts of a rank].
        outgoing = plan.ends.diff(prepend=plan.ends.new_zeros(1)).view(self.size, -1).long()
        incoming = outgoing.clone()  # torch's fake process group may leave it as it is
        if self.group is None:
            sent, received = [chosen.numel()], [int(chosen.numel() * IMBALANCE)]
        else:
            dist.all_to_all_single(incoming, outgoing, group=self.group)
            sent, received = torch.stack([outgoing, incoming]).sum(2).tolist()
        rows = self._exchange(move_rows(x, plan, to_tokens=False), sent, received)
        weights = self._exchange(weights.flatten().gather(0, plan.choice), sent, received)

        # To this rank's experts, each row is a token that chose one of them.
        local = self._local_experts()
        chosen = torch.repeat_interleave(incoming.flatten(), output_size=len(rows))[:, None] % local.count
        rows = local.mix(rows, weights[:, None], chosen, schedule(chosen, local.count))
        return move_rows(self._exchange(rows, received, sent), plan, to_tokens=True)

    def _exchange(self, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        if self.group is None:
            return torch.constant_pad_nd(rows, [0, 0] * (rows.ndim - 1) + [0, sum(received) - sum(sent)])
        from torch.distributed._functional_collectives import all_to_all_single, wait_tensor

        return wait_tensor(all_to_all_single(rows, received, sent, self.group))  # Triton takes only plain tensors

    def _local_experts(self) -> Experts:
        """The module as if it had no other experts."""
        view = object.__new__(type(self.experts))
        parameters: dict[str, Any] = copy.copy(self.experts._parameters)  # of the same class: see `base_values`
        parameters.update({name: _local_weight(x) for name, x in parameters.items() if is_sharded(x)})
        vars(view).update(vars(self.experts), _parameters=parameters, count=self.experts.count // self.size)
        del view.mix
        return view


def _local_weight(param: Any) -> Tensor:
    """A plain tensor that passes its gradient on to a DTensor, and that counts as a parameter, as its views' base too.

    Offloading would otherwise take it for an activation, and still be copying it when FSDP2 frees it.
    """
    local = param.to_local()
    weight = torch.ops.aten._unsafe_view(local, local.shape)
    weight._is_param = True
    return weight
