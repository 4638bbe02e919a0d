"""Weight matrices that can be stored in four bits, carry a LoRA adapter, and be multiplied in FP8."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from liger_models.kernels.dequantize import dequantize
from liger_models.kernels.fp8_projection import Guesses, project_fp8
from liger_models.kernels.projection import Projection, project


class Adaptable(nn.Module):
    """A module with matrices that are parameters: a projection's `weight`, or the experts' two stacks.

    Beside a matrix NAME it may hold the parameters NAME_lora_A [..., r, in] and NAME_lora_B [..., out, r], and
    NAME_scales, in which case NAME holds the four-bit codes of [..., out, in].
    """

    MATRICES: tuple[str, ...] = ()
    transposed = False  # whether a dense matrix is stored as [..., in, out]

    def make_adaptable(self) -> None:
        self.lora_scales: dict[str, float] = {}
        self.lora_dropout = 0.0
        for name in self.MATRICES:
            for part in ("scales", "lora_A", "lora_B"):
                self.register_parameter(f"{name}_{part}", None)

    def part(self, name: str, part: str) -> Any:
        return getattr(self, f"{name}_{part}")

    def matrix_shape(self, name: str) -> tuple[int, ...]:
        """[..., out, in], however it is stored."""
        stored = getattr(self, name)
        if self.part(name, "scales") is not None:
            return (*stored.shape[:-2], stored.shape[-2] * stored.shape[-1] * 2)
        return (*stored.shape[:-2], stored.shape[-1], stored.shape[-2]) if self.transposed else tuple(stored.shape)

    def matrix(self, name: str, dtype: torch.dtype) -> Tensor:
        """The matrix as dense [..., out, in], without its adapter."""
        stored, scales = getattr(self, name).detach(), self.part(name, "scales")
        if scales is not None:
            return dequantize(stored, scales.detach(), dtype)
        return (stored.mT if self.transposed else stored).to(dtype)

    def set_matrix(self, name: str, dense: Tensor) -> None:
        """Stores `dense` [..., out, in] unquantised."""
        setattr(self, name, nn.Parameter((dense.mT if self.transposed else dense).contiguous()))
        setattr(self, f"{name}_scales", None)

    def set_quantized(self, name: str, codes: Tensor, scales: Tensor) -> None:
        """Stores NF4 or MXFP4 codes, laid out as `liger_models.kernels.dequantize` says, in place of the matrix."""
        setattr(self, name, nn.Parameter(codes, requires_grad=False))
        setattr(self, f"{name}_scales", nn.Parameter(scales, requires_grad=False))

    def add_adapter(self, name: str, r: int, scale: float, dropout: float, dtype: torch.dtype) -> None:
        *stack, outputs, inputs = self.matrix_shape(name)
        device = getattr(self, name).device
        setattr(self, f"{name}_lora_A", nn.Parameter(torch.empty(*stack, r, inputs, dtype=dtype, device=device)))
        setattr(self, f"{name}_lora_B", nn.Parameter(torch.empty(*stack, outputs, r, dtype=dtype, device=device)))
        self.lora_scales[name], self.lora_dropout = scale, dropout
        self.reset_adapter(name)

    @torch.no_grad()
    def reset_adapter(self, name: str) -> None:
        """As PEFT starts one: A at random and B at 0, so that the model's function is unchanged."""
        a = self.part(name, "lora_A")
        a.uniform_(-(a.shape[-1] ** -0.5), a.shape[-1] ** -0.5)
        self.part(name, "lora_B").zero_()

    @torch.no_grad()
    def merge_adapter(self, name: str) -> None:
        """Adds the adapter's product to the matrix, which becomes dense, and removes the adapter."""
        a, b = self.part(name, "lora_A"), self.part(name, "lora_B")
        merged = self.matrix(name, torch.float32) + self.lora_scales.pop(name) * (b.float() @ a.float())
        self.set_matrix(name, merged.to(a.dtype))
        setattr(self, f"{name}_lora_A", None)
        setattr(self, f"{name}_lora_B", None)


def _dropped_linear(x: Tensor, weight: Tensor, dropout: float) -> Tensor:
    """Run again in backward, since keeping each adapter's own copy of `x` would double a layer's memory."""
    return F.linear(F.dropout(x, dropout), weight)


class AdaptedLinear(nn.Linear, Adaptable):
    MATRICES = ("weight",)
    fp8: Guesses | None = None  # with these, it multiplies in FP8 while training

    @classmethod
    def convert(cls, linear: nn.Linear) -> "AdaptedLinear":
        """Turns `linear` into one, in place, so that every reference to it and its parameters' names stay valid."""
        if type(linear) is nn.Linear:
            linear.__class__ = cls
            Adaptable.make_adaptable(linear)  # type: ignore[arg-type]
        if not isinstance(linear, cls):
            raise ValueError(f"a {type(linear).__name__} cannot be adapted; only a plain nn.Linear can")
        return linear

    @property
    def drops(self) -> bool:
        return self.training and self.lora_dropout > 0 and bool(self.lora_scales)

    def projection(self) -> Projection:
        if not self.lora_scales:  # it has no adapter, or that is turned off
            return Projection(self.weight, self.bias, self.part("weight", "scales"))
        parts = (self.part("weight", part) for part in ("scales", "lora_A", "lora_B"))
        return Projection._make([self.weight, self.bias, *parts, self.lora_scales.get("weight", 1.0)])

    def _project(self, x: Tensor, projection: Projection) -> Tensor:
        return (project_fp8(x, [projection], self.fp8) if self.fp8 and self.training else project(x, [projection]))[0]

    def forward(self, x: Tensor) -> Tensor:
        rows, whole = x.reshape(-1, x.shape[-1]), self.projection()
        if self.drops and whole.lora_a is not None and whole.lora_b is not None:  # only the adapter's input is dropped
            low = checkpoint(_dropped_linear, rows, whole.lora_a, self.lora_dropout, use_reentrant=False)
            y = self._project(rows, whole._replace(lora_a=None, lora_b=None))
            y = y + F.linear(low * whole.lora_scale, whole.lora_b)
        else:
            y = self._project(rows, whole)
        return y.reshape(*x.shape[:-1], self.out_features)
