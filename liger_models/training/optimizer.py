"""AdamW in one pass over each tensor, for plain parameters and for FSDP2's shards."""

import functools
import math
import zlib
from collections.abc import Container, Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from liger_models.kernels.optim.adamw import Update, adamw_update
from liger_models.kernels.optim.adamw_8bit import ByteUpdate, adamw_8bit_update, block_size
from liger_models.kernels.optim.update_table import DeviceTable, StepOptions
from liger_models.weights.filling import is_sharded


class AdamW(torch.optim.Optimizer):
    """AdamW over the trainable ones of `named_parameters`, with no weight decay on norms and biases.

    The moments have their parameter's dtype, and bf16 values are rounded stochastically, so that small updates
    survive on average. The rounding depends only on the seed, the step, the tensor's name and the element's place in
    the whole tensor: neither resuming nor sharding changes it. `master_weights` keeps fp32 weights and moments instead.

    `low_memory` keeps the moments of matrices in 8 bits.
    """

    def __init__(
        self,
        named_parameters: Iterable[tuple[str, Tensor]],
        lr: float = 1e-3,
        *,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        master_weights: bool = False,
        low_memory: bool = False,
        seed: int = 0,
    ) -> None:
        trainable = [(name, param) for name, param in named_parameters if param.requires_grad]
        if not trainable:
            raise ValueError("There is nothing to train: every parameter is frozen.")
        if master_weights and low_memory:
            raise ValueError("master_weights keeps moments in 32 bits and low_memory in 8. Choose one.")
        if len({param for _, param in trainable}) < len(trainable):
            raise ValueError("A parameter is listed twice. Pass a tied weight once, as named_parameters() does.")
        groups: list[dict[str, Any]] = [
            {"params": [pair for pair in trainable if _decays(*pair)]},
            {"params": [pair for pair in trainable if not _decays(*pair)], "weight_decay": 0.0},
        ]
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay, "step": 0}
        super().__init__([group for group in groups if group["params"]], defaults)

        self._rounding = {
            param: (zlib.crc32(f"{seed}:{name}".encode()) >> 1, _shard_offset(param)) for name, param in trainable
        }
        for _, param in trainable:
            dtype = torch.float32 if master_weights else param.dtype
            state = self.state[param]
            if low_memory and (block := block_size(param.shape)):
                for moment in ("exp_avg", "exp_avg_sq"):
                    state[f"{moment}_codes"] = torch.zeros_like(param, dtype=torch.uint8)
                    state[f"{moment}_scales"] = _zero_scales(param, block)
                continue
            state["exp_avg"] = torch.zeros_like(param, dtype=dtype)
            state["exp_avg_sq"] = torch.zeros_like(param, dtype=dtype)
            if dtype != param.dtype:
                state["master"] = param.detach().to(dtype)

    # torch's own forms of these two import its compiler, which takes seconds.
    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if self.state:  # `__init__` is over
            return super().add_param_group(param_group)
        names, params = zip(*param_group["params"], strict=True)
        self.param_groups.append(self.defaults | param_group | {"params": list(params), "param_names": list(names)})

    def zero_grad(self, set_to_none: bool = True) -> None:
        if not set_to_none:
            return super().zero_grad(set_to_none)
        for param in self.state:
            param.grad = None

    @torch.no_grad()
    def grad_norm(self, freed: Iterable[Tensor] = ()) -> Tensor:
        """The gradient's norm over all ranks, on the device. `freed` are the norms of gradients that are gone."""
        params: list[Any] = list(self.state)
        grads = [local(param.grad) for param in params if param.grad is not None]
        grads = [grad for grad in grads if grad.numel()] or [local(params[0]).new_zeros(1)]
        squared = torch.stack([*torch._foreach_norm(grads, 2, dtype=torch.float32), *freed]).square().sum()
        if is_sharded(params[0]):
            dist.all_reduce(squared, group=params[0].device_mesh.get_group())
        return squared.sqrt()

    @torch.no_grad()
    def step(self, *, grad_scale: Tensor | None = None, skip: Container[Tensor] = ()) -> None:  # type: ignore[override]
        """Updates each parameter from its gradient times `grad_scale`, a 0-dim fp32 tensor on the same device.

        A scale that is not finite changes nothing. `skip` holds the parameters that have had their `update` already.
        """
        for group in self.param_groups:
            self.update([param for param in group["params"] if param not in skip], group, grad_scale)
            group["step"] += 1

    def next_step(self, group: dict[str, Any]) -> StepOptions:
        return StepOptions(group["step"] + 1, group["lr"], group["betas"], group["eps"], group["weight_decay"])

    def update(
        self,
        params: list[Tensor],
        group: dict[str, Any],
        grad_scale: Tensor | None,
        recorded: DeviceTable | None = None,
    ) -> None:
        """Part of the next step. `grad_scale` may have a value for each of `params`, if their moments are alike."""
        plain, in_bytes, zeros = [], [], functools.cache(torch.zeros)  # tensors that are alike share their zeros
        for param in params:
            weight, grad, state, (key, offset) = param, param.grad, self.state[param], self._rounding[param]
            if is_sharded(param):
                weight, grad, state = local(param), local(grad), {name: local(x) for name, x in state.items()}
            if not weight.numel():  # a tensor with fewer rows than there are ranks
                continue
            # A missing gradient (a vision tower's, in a step without images) counts as zero, as it does in FSDP2.
            grad = zeros(weight.shape, dtype=weight.dtype, device=weight.device) if grad is None else grad.contiguous()
            if "exp_avg" in state:
                plain.append(Update(weight, grad, **state, key=key, offset=offset))
            else:
                in_bytes.append(ByteUpdate(weight, grad, **state, key=key, offset=offset))
        options = self.next_step(group)._asdict()
        adamw_update(plain, **options, grad_scale=grad_scale, recorded=recorded)
        adamw_8bit_update(in_bytes, **options, grad_scale=grad_scale, recorded=recorded)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Copies the state in place. torch's own method would round fp32 master weights to the parameters' dtype."""
        for group, saved in zip(self.param_groups, state_dict["param_groups"], strict=True):
            group.update({name: value for name, value in saved.items() if name != "params"})
            for param, index in zip(group["params"], saved["params"], strict=True):
                if self.state[param].keys() != state_dict["state"][index].keys():
                    raise ValueError("This state was saved with another value of low_memory or master_weights.")
                for name, tensor in self.state[param].items():
                    tensor.copy_(state_dict["state"][index][name])


def local(tensor: Any) -> Tensor:
    """This rank's part of a sharded tensor, or the whole of a plain one."""
    return tensor.to_local() if is_sharded(tensor) else tensor


def _decays(name: str, param: Tensor) -> bool:
    return param.ndim > 1 and not name.endswith("bias")  # the biases of stacked experts have two dimensions


def _zero_scales(param: Any, block: int) -> Tensor:
    """A row of scales for each row of `param`, sharded alike."""
    shape = param.shape[0], math.prod(param.shape[1:]) // block
    if is_sharded(param):
        from torch.distributed.tensor import zeros

        return zeros(shape, dtype=torch.float32, device_mesh=param.device_mesh, placements=param.placements)
    return param.new_zeros(shape, dtype=torch.float32)


def _shard_offset(param: Any) -> int:
    """The flat index of this rank's first element. FSDP2 splits rows as `torch.chunk` does."""
    if not is_sharded(param):
        return 0
    mesh = param.device_mesh
    return mesh.get_local_rank() * math.ceil(param.shape[0] / mesh.size()) * math.prod(param.shape[1:])
