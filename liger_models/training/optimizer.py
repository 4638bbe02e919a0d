"""AdamW in one pass over each tensor, for plain parameters and for FSDP2's shards."""

import functools
import itertools
import math
import zlib
from collections.abc import Callable, Container, Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from liger_models.kernels.optim.adamw import Update, adamw_update
from liger_models.kernels.optim.adamw_8bit import ByteUpdate, adamw_8bit_update, block_size
from liger_models.kernels.optim.update_table import DeviceTable, StepOptions
from liger_models.weights.filling import is_sharded, local_rows


class AdamW(torch.optim.Optimizer):
    """torch's AdamW, but without weight decay by default. `params` are tensors or groups, as there.

    Given `named_parameters()`, it groups them as `train` does: the trainable ones, with no decay on norms and biases.

    The moments have their parameter's dtype, and bf16 values are rounded stochastically, so that small updates
    survive on average. The rounding depends only on the seed, the step, the tensor's name and the element's place in
    the whole tensor: neither resuming nor sharding changes it. `master_weights` keeps fp32 weights and moments instead.

    `low_memory` keeps the moments of matrices in 8 bits.
    """

    def __init__(
        self,
        params: Iterable[Tensor] | Iterable[tuple[str, Tensor]] | Iterable[dict[str, Any]],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        *,
        master_weights: bool = False,
        low_memory: bool = False,
        seed: int = 0,
    ) -> None:
        given: list[Any] = [params] if isinstance(params, Tensor) else list(params)
        self.seed = seed
        self._rounding: dict[Tensor, tuple[int, int]] = {}
        self._missed: dict[Tensor, int] = {}  # the steps of its group in which a parameter had no gradient
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay, "step": 0}
        defaults |= {"master_weights": master_weights, "low_memory": low_memory}
        super().__init__(_by_decay(given) if given and isinstance(given[0], tuple) else given, defaults)
        if not self.state:
            raise ValueError("There is nothing to train: every parameter is frozen.")

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {name: getattr(self, name) for name in ("seed", "_rounding", "_missed")}

    # torch's own forms of this and of `zero_grad` import its compiler, which takes seconds.
    def add_param_group(self, param_group: dict[str, Any]) -> None:
        given = param_group["params"]
        if isinstance(given, set):
            raise TypeError("A group's params need an order that is the same in every run. Pass a list, not a set.")
        items = [given] if isinstance(given, Tensor) else list(given)
        params = [item[1] if isinstance(item, tuple) else item for item in items]
        group = self.defaults | param_group | {"params": params}
        if names := [item[0] for item in items if isinstance(item, tuple)]:
            group["param_names"] = names
        _check_group(group)
        if len({*params, *self._rounding}) < len(params) + len(self._rounding):
            raise ValueError("A parameter is listed twice. Pass a tied weight once, as named_parameters() does.")
        for name, param in zip(names or itertools.count(len(self._rounding)), params, strict=False):
            offset = local_rows(param).start * math.prod(param.shape[1:]) if is_sharded(param) else 0
            self._rounding[param] = zlib.crc32(f"{self.seed}:{name}".encode()) >> 1, offset
            if param.requires_grad:  # now, so that a step's memory can be planned
                self.state[param] = _zero_state(param, group)
        self.param_groups.append(group)

    def zero_grad(self, set_to_none: bool = True) -> None:
        if not set_to_none:
            return super().zero_grad(set_to_none)
        for param in self._rounding:
            param.grad = None

    def track(self, named_parameters: Iterable[tuple[str, Tensor]]) -> None:
        """Raises unless these are its parameters, and gives state to the trainable ones alone, as `TrainStep` needs."""
        names = {param: name for name, param in named_parameters}
        if left_out := [name for param, name in names.items() if param.requires_grad and param not in self._rounding]:
            raise ValueError(f"{left_out[0]} is trainable, but not in the optimizer. Freeze it, or add_param_group.")
        if self._rounding.keys() - names.keys():
            raise ValueError("The optimizer has parameters that are not the model's. Make it after the model is ready.")
        for group in self.param_groups:
            for param in group["params"]:
                if not param.requires_grad:
                    self.state.pop(param, None)
                elif param not in self.state:
                    self.state[param], self._missed[param] = _zero_state(param, group), group["step"]

    @torch.no_grad()
    def grad_norm(self, freed: Iterable[Tensor] = ()) -> Tensor:
        """The gradient's norm over all ranks, on the device. `freed` are the norms of gradients that are gone."""
        params: list[Any] = list(self.state)
        grads = [local(param.grad) for param in params if param.grad is not None]
        grads = [grad for grad in grads if grad.numel()] or [local(params[0]).new_zeros(1)]
        squared = torch.stack([*torch._foreach_norm(grads, 2, dtype=torch.float32), *freed]).square().sum()
        if is_sharded(params[0]):
            # Every parameter is split over the ranks of one copy of the model.
            for dim, placement in enumerate(params[0].placements):
                if not placement.is_replicate():
                    dist.all_reduce(squared, group=params[0].device_mesh.get_group(dim))
        return squared.sqrt()

    @torch.no_grad()
    def step(
        self,
        closure: Callable[[], Any] | None = None,
        *,
        grad_scale: Tensor | None = None,
        skip: Container[Tensor] = (),
        missing_as_zero: bool = False,
    ) -> Any:
        """Updates each parameter from its gradient times `grad_scale`, a 0-dim fp32 tensor on the same device.

        A scale that is not finite changes nothing. `skip` holds the parameters that have had their `update` already.
        A trainable parameter without a gradient is left alone, unless `missing_as_zero`.
        """
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            by_missed: dict[int, list[Tensor]] = {}  # bias correction counts a parameter's own updates
            for param in (param for param in group["params"] if param not in skip):
                if param.grad is None and not (missing_as_zero and param in self.state):
                    self._missed[param] = self._missed.get(param, 0) + 1
                    continue
                if param not in self.state:  # it was frozen at first
                    self.state[param] = _zero_state(param, group)
                by_missed.setdefault(self._missed.get(param, 0), []).append(param)
            for missed, params in by_missed.items():
                self.update(params, group | {"step": group["step"] - missed}, grad_scale)
            group["step"] += 1
        return loss

    def next_step(self, group: dict[str, Any]) -> StepOptions:
        return StepOptions(group["step"] + 1, float(group["lr"]), group["betas"], group["eps"], group["weight_decay"])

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
            grad = zeros(weight.shape, dtype=weight.dtype, device=weight.device) if grad is None else grad.contiguous()
            if "exp_avg" in state:
                plain.append(Update(weight, grad, **state, key=key, offset=offset))
            else:
                in_bytes.append(ByteUpdate(weight, grad, **state, key=key, offset=offset))
        options = self.next_step(group)._asdict()
        adamw_update(plain, **options, grad_scale=grad_scale, recorded=recorded)
        adamw_8bit_update(in_bytes, **options, grad_scale=grad_scale, recorded=recorded)

    def state_dict(self) -> dict[str, Any]:
        """In torch's format, where each parameter has its own `step`."""
        found = super().state_dict()
        for group, packed in zip(self.param_groups, found["param_groups"], strict=True):
            for param, index in zip(group["params"], packed["params"], strict=True):
                if index in found["state"]:
                    step = torch.tensor(float(group["step"] - self._missed.get(param, 0)))
                    found["state"][index] = found["state"][index] | {"step": step}
        return found

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes torch.optim.AdamW's too. torch's own method would cast 8-bit codes and fp32 master weights."""
        saved_groups = state_dict["param_groups"]
        if [len(group["params"]) for group in self.param_groups] != [len(group["params"]) for group in saved_groups]:
            raise ValueError("This state was saved with other parameter groups.")
        for group, saved in zip(self.param_groups, saved_groups, strict=True):
            states = [state_dict["state"].get(index, {}) for index in saved["params"]]
            steps = [int(state.get("step", 0)) for state in states]
            step = saved.get("step", max(steps, default=0))
            for param, state, own_step in zip(group["params"], states, steps, strict=True):
                if state or param in self.state:
                    self._load(param, state or _zero_state(param, group), group)
                self._missed[param] = step - own_step
            group.update({name: value for name, value in saved.items() if name != "params"}, step=step)

    def _load(self, param: Tensor, saved: dict[str, Tensor], group: dict[str, Any]) -> None:
        """In place, since CUDA graphs hold the addresses. accelerate moves the model, then loads the state again."""
        state = self.state.get(param)
        if not state or any(tensor.device != param.device for tensor in state.values()):
            state = self.state[param] = _zero_state(param, group)
        if state.keys() != saved.keys() - {"step"}:
            raise ValueError("This state was saved with another value of low_memory or master_weights.")
        for name, tensor in state.items():
            if tensor.shape != saved[name].shape:
                raise ValueError(f"This state was saved for other parameters: none had the shape {tuple(param.shape)}.")
            tensor.copy_(saved[name])


class RMSprop(AdamW):
    """With `betas=(0, alpha)`, torch's RMSprop: the rate and `eps` are scaled to cancel Adam's bias correction."""

    def next_step(self, group: dict[str, Any]) -> StepOptions:
        options = super().next_step(group)
        bias = math.sqrt(1 - options.betas[1] ** options.step)
        return options._replace(lr=options.lr / bias, eps=options.eps / bias)


def local(tensor: Any) -> Tensor:
    """This rank's part of a sharded tensor, or the whole of a plain one."""
    return tensor.to_local() if is_sharded(tensor) else tensor


def _by_decay(named_parameters: list[tuple[str, Tensor]]) -> list[dict[str, Any]]:
    decayed: dict[str, Any] = {"params": []}
    others: dict[str, Any] = {"params": [], "weight_decay": 0.0}
    for name, param in named_parameters:
        if param.requires_grad:  # the biases of stacked experts have two dimensions
            (decayed if param.ndim > 1 and not name.endswith("bias") else others)["params"].append((name, param))
    return [group for group in (decayed, others) if group["params"]] or [decayed]


def _check_group(group: dict[str, Any]) -> None:
    if not all(isinstance(param, Tensor) and param.is_leaf for param in group["params"]):
        raise TypeError("AdamW takes leaf tensors, such as model.parameters().")
    if group["master_weights"] and group["low_memory"]:
        raise ValueError("master_weights keeps moments in 32 bits and low_memory in 8. Choose one.")
    for name in ("lr", "eps", "weight_decay"):
        if not group[name] >= 0:
            raise ValueError(f"AdamW's {name} must be at least 0, not {group[name]}.")
    if not all(0 <= beta < 1 for beta in group["betas"]):
        raise ValueError(f"AdamW's betas must be at least 0 and below 1, not {group['betas']}.")
    for name in ("amsgrad", "maximize"):
        if group.get(name):
            raise ValueError(f"This AdamW has no {name}. Use torch.optim.AdamW for that.")


def _zero_state(param: Tensor, group: dict[str, Any]) -> dict[str, Tensor]:
    moments = "exp_avg", "exp_avg_sq"
    if group["low_memory"] and (block := block_size(param.shape)):
        state = {}
        for moment in moments:
            state[f"{moment}_codes"] = _zeros_like(param, torch.uint8)
            state[f"{moment}_scales"] = _zero_scales(param, block)
        return state
    dtype = torch.float32 if group["master_weights"] else param.dtype
    state = {moment: _zeros_like(param, dtype) for moment in moments}
    return state if dtype == param.dtype else state | {"master": param.detach().to(dtype)}


def _zeros_like(param: Tensor, dtype: torch.dtype) -> Tensor:
    """On the meta device, `torch.zeros_like` imports SymPy, which delays the first step."""
    plain = param.is_meta and not is_sharded(param)
    return torch.zeros(param.shape, dtype=dtype, device="meta") if plain else torch.zeros_like(param, dtype=dtype)


def _zero_scales(param: Any, block: int) -> Tensor:
    """A row of scales for each row of `param`, sharded alike."""
    shape = param.shape[0], math.prod(param.shape[1:]) // block
    if is_sharded(param):
        from torch.distributed.tensor import zeros

        return zeros(shape, dtype=torch.float32, device_mesh=param.device_mesh, placements=param.placements)
    return param.new_zeros(shape, dtype=torch.float32)
