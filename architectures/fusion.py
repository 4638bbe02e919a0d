"""Fusing across modules, where that cannot skip anything a user has attached to them."""

from collections.abc import Sequence

from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from liger_models.architectures.adaptable import AdaptedLinear
from liger_models.kernels.layers.activation import activate
from liger_models.kernels.matmul.fp8_projection import project_fp8
from liger_models.kernels.matmul.projection import Gating, Projection, project
from liger_models.kernels.runtime.labels import Recomputable


def has_hooks(module: nn.Module) -> bool:
    """Whether calling `module` runs anything besides its class's `forward`."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or torch_module._global_forward_hooks
        or torch_module._global_forward_pre_hooks
        or "forward" in module.__dict__
    )


def is_plain(module: nn.Module, kind: type) -> bool:
    """Whether `module` is exactly a `kind` and nothing is attached to it, so that its weights may be read directly."""
    return type(module) is kind and not has_hooks(module)


def as_projection(module: nn.Module) -> Projection | None:
    if isinstance(module, AdaptedLinear):
        return module.projection() if is_plain(module, AdaptedLinear) and module.is_projection else None
    if isinstance(module, nn.Linear) and is_plain(module, nn.Linear) and type(module.weight) in (nn.Parameter, Tensor):
        return Projection(module.weight, module.bias)
    return None


def _project(
    x: Tensor,
    maps: list[Projection],
    first: nn.Module,
    activation: str | None,
    up: Tensor | None,
    gating: Gating | None,
    kind: Recomputable | None,
) -> tuple[Tensor, ...]:
    if type(first) is AdaptedLinear and first.fp8 and first.training:
        return project_fp8(x, maps, first.fp8, activation=activation, up=up, kind=kind, keep_codes=first.keep_codes)
    return project(x, maps, activation=activation, up=up, gating=gating, kind=kind)


def apply_linears(
    x: Tensor,
    *modules: nn.Module,
    activation: str | None = None,
    up: Tensor | None = None,
    gating: Gating | None = None,
    kind: Recomputable | None = None,
) -> tuple[Tensor, ...]:
    """Each module applied to `x` [rows, in] or, with an `activation`, to `activation(x) * up`."""
    maps = [projection for projection in map(as_projection, modules) if projection is not None]
    if len(maps) == len(modules):
        return _project(x, maps, modules[0], activation, up, gating, kind)
    value = x if activation is None else activate(x, up, activation)
    return tuple(module(value) for module in modules)


def apply_joined(
    x: Tensor, module: nn.Module, widths: Sequence[int], *, gating: Gating | None = None, kind: Recomputable
) -> tuple[Tensor, ...]:
    """`module(x).split(widths, 1)`. The matrix is split instead, so that the parts are contiguous without a copy."""
    fused = as_projection(module)
    if fused is None:
        return tuple(part.contiguous() for part in module(x).split(list(widths), 1))
    weights = fused.weight.split(list(widths))
    biases, scales, lora_bs = (
        [None] * len(widths) if rows is None else rows.split(list(widths))
        for rows in (fused.bias, fused.scales, fused.lora_b)
    )
    # A view for each part, since torch.compile cannot pass one tensor twice to an autograd function.
    lora_as = [None if fused.lora_a is None else fused.lora_a[:] for _ in widths]
    maps = [Projection(*part, fused.lora_scale) for part in zip(weights, biases, scales, lora_as, lora_bs, strict=True)]
    return _project(x, maps, module, None, None, gating, kind)
