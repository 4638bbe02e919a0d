"""The losses as modules. Each takes its function's keywords when it is made, and the function's arguments in a call."""

import inspect
from collections.abc import Callable
from typing import Any, ClassVar

from torch import Tensor, nn

from liger_models.kernels.losses import distillation, divergence
from liger_models.kernels.losses.cross_entropy import cross_entropy
from liger_models.kernels.losses.linear_cross_entropy import linear_cross_entropy
from liger_models.losses import linear, preference
from liger_models.losses.grpo import grpo


class _Loss(nn.Module):
    """A keyword given to a call overrides the module's. Tensors, such as class weights, move with the module."""

    functions: ClassVar[tuple[Callable[..., Any], ...]]  # the loss, then those that it hands its other keywords to
    head_options: ClassVar[tuple[str, ...]] = ()

    def __init__(self, **options: Any) -> None:
        super().__init__()
        parameters = [p for function in self.functions for p in inspect.signature(function).parameters.values()]
        known = {p.name for p in parameters if p.kind is p.KEYWORD_ONLY} | set(self.head_options)
        for name, value in options.items():
            if name not in known:
                raise TypeError(f"{type(self).__name__} has no option {name!r}; it has {', '.join(sorted(known))}")
            if isinstance(value, Tensor):
                self.register_buffer(name, value)
            else:
                setattr(self, name, value)
        self._known = sorted(known)

    def options(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._known if hasattr(self, name)}

    def forward(self, *inputs: Tensor | None, **options: Any) -> Any:
        return self.functions[0](*inputs, **{**self.options(), **options})

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in self.options().items() if name not in self._buffers)


class CrossEntropyLoss(_Loss):
    """`functional.cross_entropy`."""

    functions = (cross_entropy,)

    def __init__(self, weight: Tensor | None = None, **options: Any) -> None:
        super().__init__(weight=weight, **options)


class LinearCrossEntropyLoss(_Loss):
    """`functional.linear_cross_entropy`."""

    functions = (linear_cross_entropy,)


class KLDivLoss(_Loss):
    """`functional.kl_div`."""

    functions = (divergence.kl_div,)


class JSDLoss(_Loss):
    """`functional.jsd`."""

    functions = (divergence.jsd,)


class TVDLoss(_Loss):
    """`functional.tvd`."""

    functions = (divergence.tvd,)


class LinearDPOLoss(_Loss):
    """`functional.linear_dpo_loss`."""

    functions, head_options = (linear.linear_dpo_loss, preference.dpo), linear.HEAD_OPTIONS


class LinearCPOLoss(_Loss):
    """`functional.linear_cpo_loss`."""

    functions, head_options = (linear.linear_cpo_loss, preference.cpo), linear.HEAD_OPTIONS


class LinearSimPOLoss(_Loss):
    """`functional.linear_simpo_loss`."""

    functions, head_options = (linear.linear_simpo_loss, preference.simpo), linear.HEAD_OPTIONS


class LinearORPOLoss(_Loss):
    """`functional.linear_orpo_loss`."""

    functions, head_options = (linear.linear_orpo_loss, preference.orpo), linear.HEAD_OPTIONS


class LinearKTOLoss(_Loss):
    """`functional.linear_kto_loss`."""

    functions, head_options = (linear.linear_kto_loss, preference.kto), linear.HEAD_OPTIONS


class LinearGRPOLoss(_Loss):
    """`functional.linear_grpo_loss`."""

    functions, head_options = (linear.linear_grpo_loss, grpo), linear.HEAD_OPTIONS


class GRPOLoss(_Loss):
    """`functional.grpo_loss`."""

    functions, head_options = (linear.grpo_loss, grpo), ("ignore_index", "temperature", "softcap")


class LinearJSDLoss(_Loss):
    """`functional.linear_jsd_loss`."""

    functions = (distillation.linear_jsd_loss, distillation.distillation_loss)


class LinearCosineLoss(_Loss):
    """`functional.linear_cosine_loss`."""

    functions = (distillation.linear_cosine_loss, distillation.distillation_loss)
