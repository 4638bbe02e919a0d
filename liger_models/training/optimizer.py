"""AdamW in one pass over each tensor, for plain parameters and for FSDP2's shards."""

import math
import zlib
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from liger_models.kernels.adamw import adamw_update


class AdamW(torch.optim.Optimizer):
    """AdamW over the trainable ones of `named_parameters`, with no weight decay on norms and biases.

    The moments have their parameter's dtype, and bf16 values are rounded stochastically, so that small updates
    survive on average. The rounding depends only on the seed, the step, the tensor's name and the element's place in
    the whole tensor: neither resuming nor sharding changes it. `master_weights` keeps fp32 weights and moments instead.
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
        seed: int = 0,
    ) -> None:
        trainable = [(name, param) for name, param in named_parameters if param.requires_grad]
        if not trainable:
            raise ValueError("There is nothing to train: every parameter is frozen.")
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
            state["exp_avg"] = torch.zeros_like(param, dtype=dtype)
            state["exp_avg_sq"] = torch.zeros_like(param, dtype=dtype)
            if dtype != param.dtype:
                state["master"] = param.detach().to(dtype)

    @torch.no_grad()
    def clip(self, max_norm: float) -> tuple[Tensor, Tensor]:
        """Returns the gradient's norm over all ranks, and the `grad_scale` with which `step` clips it to `max_norm`.

        Both stay on the device. If the norm is not finite the scale is NaN, which makes `step` change nothing.
        """
        params = list(self.state)
        grads = [local(param.grad) for param in params if param.grad is not None]
        grads = [grad for grad in grads if grad.numel()] or [local(params[0]).new_zeros(1)]
        squared = torch.stack(torch._foreach_norm(grads, 2, dtype=torch.float32)).square().sum()
        if isinstance(params[0], DTensor):
            dist.all_reduce(squared, group=params[0].device_mesh.get_group())
        norm = squared.sqrt()
        scale = (max_norm / (norm + 1e-6)).clamp(max=1.0)
        return norm, torch.where(norm.isfinite(), scale, math.nan)

    @torch.no_grad()
    def step(self, *, grad_scale: Tensor | None = None) -> None:  # type: ignore[override]
        """Updates every parameter from its gradient times `grad_scale`, a 0-dim fp32 tensor on the same device."""
        for group in self.param_groups:
            group["step"] += 1
            options = {name: group[name] for name in ("step", "lr", "betas", "eps", "weight_decay")}
            for param in group["params"]:
                weight = local(param)
                if not weight.numel():  # a tensor with fewer rows than there are ranks
                    continue
                # A missing gradient (a vision tower's, in a step without images) counts as zero, as it does in FSDP2.
                grad = torch.zeros_like(weight) if param.grad is None else local(param.grad).contiguous()
                state = self.state[param]
                key, offset = self._rounding[param]
                adamw_update(
                    weight,
                    grad,
                    local(state["exp_avg"]),
                    local(state["exp_avg_sq"]),
                    master=local(state["master"]) if "master" in state else None,
                    grad_scale=grad_scale,
                    key=key,
                    offset=offset,
                    **options,
                )

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Copies the state in place. torch's own method would round fp32 master weights to the parameters' dtype."""
        for group, saved in zip(self.param_groups, state_dict["param_groups"], strict=True):
            group.update({name: value for name, value in saved.items() if name != "params"})
            for param, index in zip(group["params"], saved["params"], strict=True):
                for name, tensor in self.state[param].items():
                    tensor.copy_(state_dict["state"][index][name])


def local(tensor: Tensor) -> Tensor:
    """This rank's part of a sharded tensor, or the whole of a plain one."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def _decays(name: str, param: Tensor) -> bool:
    return param.ndim > 1 and not name.endswith("bias")  # the biases of stacked experts have two dimensions


def _shard_offset(param: Tensor) -> int:
    """The flat index of this rank's first element. FSDP2 splits rows as `torch.chunk` does."""
    if not isinstance(param, DTensor):
        return 0
    mesh = param.device_mesh
    return mesh.get_local_rank() * math.ceil(param.shape[0] / mesh.size()) * math.prod(param.shape[1:])
