"""Weight matrices that can be stored in four bits, carry a LoRA adapter, and be multiplied in FP8."""

import itertools
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from liger_models.kernels.matmul.dequantize import dequantize
from liger_models.kernels.matmul.fp8_projection import ScaleCache, project_fp8
from liger_models.kernels.matmul.projection import Projection, project

_MERGED_AT_ONCE = 2**23  # elements of a matrix; their float32 temporaries take some 200 MB


@dataclass(frozen=True)
class LoraSettings:
    r: int
    lora_alpha: float
    lora_dropout: float
    target_modules: tuple[str, ...]  # the full path of every adapted matrix
    trainable_token_indices: tuple[int, ...] = ()  # the tokens with a trainable row in the embedding or the head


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
        """Stores NF4 or MXFP4 codes, laid out as in `kernels/matmul/dequantize.py`, in place of the matrix."""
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
        """PEFT's initialisation: A is random and B is 0, so the model's output is unchanged."""
        a = self.part(name, "lora_A")
        a.uniform_(-(a.shape[-1] ** -0.5), a.shape[-1] ** -0.5)
        self.part(name, "lora_B").zero_()

    @torch.no_grad()
    def merged_matrix(self, name: str, seed: int) -> Tensor:
        """The matrix plus its adapter's product, as dense [..., out, in] in the adapter's dtype.

        It is rounded stochastically. Most of an update is below a 16-bit weight's precision, and rounding to the
        nearest value would give the base's weight back.
        """
        a, b = self.part(name, "lora_A"), self.part(name, "lora_B")
        base, wide = self.matrix(name, a.dtype), torch.promote_types(a.dtype, torch.float32)
        if base.is_meta:
            return base
        merged, generator = base.new_empty(base.shape), torch.Generator(base.device).manual_seed(seed)
        step = max(1, _MERGED_AT_ONCE // base.shape[-1])
        for *expert, start in itertools.product(*map(range, base.shape[:-2]), range(0, base.shape[-2], step)):
            rows: tuple[Any, ...] = (*expert, slice(start, start + step))
            exact = base[rows].to(wide) + self.lora_scales[name] * (b[rows].to(wide) @ a[tuple(expert)].to(wide))
            merged[rows] = exact if wide == a.dtype else _round_stochastically(exact, a.dtype, generator)
        return merged

    def remove_adapter(self, name: str) -> None:
        self.lora_scales.pop(name, None)
        setattr(self, f"{name}_lora_A", None)
        setattr(self, f"{name}_lora_B", None)


def _round_stochastically(exact: Tensor, dtype: torch.dtype, generator: torch.Generator) -> Tensor:
    """Each value becomes one of its two neighbours in `dtype`, with the probabilities that leave it unbiased."""
    nearest = exact.to(dtype)
    error = exact - nearest
    other = nearest.nextafter(torch.full_like(nearest, torch.inf).copysign(error.to(dtype)))
    draws = torch.rand(exact.shape, generator=generator, device=exact.device)
    return torch.where(draws < error / (other.to(exact.dtype) - nearest), other, nearest)


def _dropped_linear(x: Tensor, weight: Tensor, dropout: float) -> Tensor:
    """Recomputed in backward, since keeping each adapter's own copy of `x` would double a layer's memory."""
    return F.linear(F.dropout(x, dropout), weight)


class AdaptedLinear(nn.Linear, Adaptable):
    MATRICES = ("weight",)
    fp8: ScaleCache | None = None  # if set, training runs its matmuls in FP8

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
    def uses_dropout(self) -> bool:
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
        if self.uses_dropout and whole.lora_a is not None and whole.lora_b is not None:
            # Dropout applies only to the adapter's input.
            low = checkpoint(_dropped_linear, rows, whole.lora_a, self.lora_dropout, use_reentrant=False)
            y = self._project(rows, whole._replace(lora_a=None, lora_b=None))
            y = y + F.linear(low * whole.lora_scale, whole.lora_b)
        else:
            y = self._project(rows, whole)
        return y.reshape(*x.shape[:-1], self.out_features)
