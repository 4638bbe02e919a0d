"""Weight matrices that can be stored in four or eight bits, carry a LoRA adapter, and be multiplied in FP8."""

import itertools
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from liger_models.architectures.token_rows import TokenRows, active_rows
from liger_models.kernels.layers.embedding import embedding
from liger_models.kernels.matmul.dequantize import dequantize
from liger_models.kernels.matmul.fp8_frozen import from_codes, is_held_in_fp8
from liger_models.kernels.matmul.fp8_projection import ScaleCache, project_fp8
from liger_models.kernels.matmul.projection import Projection, project

FACTORS = ("lora_A", "lora_B", "lora_magnitude")
_MERGED_AT_ONCE = 2**23  # elements of a matrix; their float32 temporaries take some 200 MB


@dataclass(frozen=True)
class LoraSettings:
    r: int
    lora_alpha: float
    lora_dropout: float
    target_modules: tuple[str, ...]  # the full path of every adapted matrix
    trainable_token_indices: tuple[int, ...] = ()  # the tokens with a trainable row in the embedding or the head
    modules_to_save: tuple[str, ...] = ()  # the full path of every module that is trained whole
    use_rslora: bool = False
    use_dora: bool = False


def lora_scale(r: int, lora_alpha: float, use_rslora: bool) -> float:
    return lora_alpha / (r**0.5 if use_rslora else r)


def row_norms(matrix: Tensor) -> Tensor:
    return torch.linalg.vector_norm(matrix, dim=-1, dtype=torch.promote_types(matrix.dtype, torch.float32))


def dora_gain(matrix: Tensor, a: Tensor, b: Tensor, scale: float, magnitude: Tensor) -> Tensor:
    """DoRA multiplies each row of `matrix + scale * b @ a` by 1 plus this, which gives it the length `magnitude`.

    The squared norm is expanded, so that the sum is never built. As in the paper, it gets no gradient. It is rounded
    as the magnitude is, so that a new 16-bit adapter's gain is exactly 0.
    """
    with torch.no_grad(), torch.autocast("cpu" if matrix.is_meta else matrix.device.type, enabled=False):
        squares = row_norms(matrix).square()
        cross, a, b = (x.to(squares.dtype) for x in (matrix @ a.T, a, b))
        squares += scale * ((2 * cross + scale * b @ (a @ a.T)) * b).sum(-1)
        norms = squares.clamp(min=0).sqrt().to(magnitude.dtype).to(squares.dtype)
    return (magnitude - norms) / norms.where(norms > 0, 1.0)


def merged_rows(matrix: Tensor, a: Tensor, b: Tensor, scale: float, gain: Tensor | None) -> Tensor:
    """Any block of a matrix [..., out, in] with its adapter, given the matching parts of A, B and DoRA's gain."""
    merged = matrix + scale * (b @ a)
    return merged if gain is None else merged.addcmul_(merged, gain[:, None])


class Adaptable(nn.Module):
    """A module with matrices that are parameters: a projection's `weight`, or the experts' two stacks.

    Beside a matrix NAME it may hold the parameters NAME_lora_A [..., r, in] and NAME_lora_B [..., out, r], DoRA's
    NAME_lora_magnitude [out], and NAME_scales, in which case NAME holds the four-bit or FP8 codes of [..., out, in].
    """

    MATRICES: tuple[str, ...] = ()
    transposed = False  # whether a dense matrix is stored as [..., in, out]
    use_dora = False
    keep_codes = False  # see `project_fp8`
    decoded_dtype = torch.bfloat16  # of a matrix that is held in FP8, outside training

    def make_adaptable(self) -> None:
        self.lora_scales: dict[str, float] = {}
        self.lora_dropout = 0.0
        for name in self.MATRICES:
            for part in ("scales", *FACTORS):
                self.register_parameter(f"{name}_{part}", None)

    def part(self, name: str, part: str) -> Any:
        return getattr(self, f"{name}_{part}")

    def matrix_shape(self, name: str) -> tuple[int, ...]:
        """[..., out, in], however it is stored."""
        stored = getattr(self, name)
        if is_held_in_fp8(stored):
            return tuple(stored.shape)
        if self.part(name, "scales") is not None:
            return (*stored.shape[:-2], stored.shape[-2] * stored.shape[-1] * 2)
        return (*stored.shape[:-2], stored.shape[-1], stored.shape[-2]) if self.transposed else tuple(stored.shape)

    def matrix(self, name: str, dtype: torch.dtype) -> Tensor:
        """The matrix as dense [..., out, in], without its adapter."""
        stored, scales = getattr(self, name).detach(), self.part(name, "scales")
        if scales is not None:
            return (from_codes if is_held_in_fp8(stored) else dequantize)(stored, scales.detach(), dtype)
        return (stored.mT if self.transposed else stored).to(dtype)

    def operand(self, name: str) -> tuple[Tensor, Tensor | None]:
        """The matrix [..., out, in] or its codes, and any scales. Only training multiplies FP8 codes."""
        stored, scales = getattr(self, name), self.part(name, "scales")
        if scales is None:
            return stored.mT if self.transposed else stored, None
        decodes = is_held_in_fp8(stored) and not self.training
        return (self.matrix(name, self.decoded_dtype), None) if decodes else (stored, scales)

    def set_matrix(self, name: str, dense: Tensor) -> None:
        """Stores `dense` [..., out, in] unquantised."""
        setattr(self, name, nn.Parameter((dense.mT if self.transposed else dense).contiguous()))
        setattr(self, f"{name}_scales", None)

    def set_quantized(self, name: str, codes: Tensor, scales: Tensor) -> None:
        """Stores codes in place of the matrix, laid out as in `dequantize.py` or `fp8_frozen.py`."""
        setattr(self, name, nn.Parameter(codes, requires_grad=False))
        setattr(self, f"{name}_scales", nn.Parameter(scales, requires_grad=False))

    def add_adapter(self, name: str, r: int, scale: float, dropout: float, dtype: torch.dtype, dora: bool) -> None:
        *stack, outputs, inputs = self.matrix_shape(name)
        device = getattr(self, name).device
        shapes = (*stack, r, inputs), (*stack, outputs, r), (outputs,)
        for part, shape in zip(FACTORS, shapes if dora else shapes[:2], strict=False):
            setattr(self, f"{name}_{part}", nn.Parameter(torch.empty(shape, dtype=dtype, device=device)))
        self.lora_scales[name], self.lora_dropout, self.use_dora = scale, dropout, dora
        self.reset_adapter(name)

    @torch.no_grad()
    def reset_adapter(self, name: str) -> None:
        a, b, magnitude = (self.part(name, part) for part in FACTORS)
        if not a.is_meta:
            self.initialize("A", a)
            self.initialize("B", b)
            if magnitude is not None:
                magnitude.copy_(row_norms(self.matrix(name, a.dtype)))

    @staticmethod
    def initialize(letter: str, factor: Tensor, generator: torch.Generator | None = None) -> Tensor:
        """PEFT's initialisation: A is random and B is 0, so the model's output is unchanged."""
        bound = factor.shape[-1] ** -0.5
        return factor.uniform_(-bound, bound, generator=generator) if letter == "A" else factor.zero_()

    def gain(self, name: str) -> Tensor:
        """See `dora_gain`."""
        a, b, magnitude = (self.part(name, part) for part in FACTORS)
        return dora_gain(self.matrix(name, a.dtype), a, b, self.lora_scales[name], magnitude)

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
        gain = self.gain(name) if self.use_dora else None
        step = max(1, _MERGED_AT_ONCE // base.shape[-1])
        for *expert, start in itertools.product(*map(range, base.shape[:-2]), range(0, base.shape[-2], step)):
            rows: tuple[Any, ...] = (*expert, slice(start, start + step))
            parts = base[rows].to(wide), a[tuple(expert)].to(wide), b[rows].to(wide)
            exact = merged_rows(*parts, self.lora_scales[name], None if gain is None else gain[rows])
            merged[rows] = exact if wide == a.dtype else _round_stochastically(exact, a.dtype, generator)
        return merged

    def remove_adapter(self, name: str) -> None:
        self.lora_scales.pop(name, None)
        for part in FACTORS:
            setattr(self, f"{name}_{part}", None)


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

    @property
    def is_projection(self) -> bool:
        """Whether `projection` is all that `forward` computes."""
        return not (self.lora_scales and (self.use_dora or self.uses_dropout))

    def projection(self) -> Projection:
        weight, scales = self.operand("weight")
        if not self.lora_scales:  # it has no adapter, or that is turned off
            return Projection(weight, self.bias, scales)
        a, b = self.part("weight", "lora_A"), self.part("weight", "lora_B")
        return Projection(weight, self.bias, scales, a, b, self.lora_scales.get("weight", 1.0))

    def _project(self, x: Tensor, projection: Projection) -> Tensor:
        if self.fp8 and self.training:
            return project_fp8(x, [projection], self.fp8, keep_codes=self.keep_codes)[0]
        return project(x, [projection])[0]

    def forward(self, x: Tensor) -> Tensor:
        rows, whole = x.reshape(-1, x.shape[-1]), self.projection()
        if self.use_dora and self.lora_scales:
            y = self._dora(rows, whole)
        elif self.uses_dropout and whole.lora_a is not None and whole.lora_b is not None:
            # Dropout applies only to the adapter's input.
            low = checkpoint(_dropped_linear, rows, whole.lora_a, self.lora_dropout, use_reentrant=False)
            y = self._project(rows, whole._replace(lora_a=None, lora_b=None))
            y = y + F.linear(low * whole.lora_scale, whole.lora_b)
        else:
            y = self._project(rows, whole)
        return y.reshape(*x.shape[:-1], self.out_features)

    def _dora(self, x: Tensor, whole: Projection) -> Tensor:
        """With dropout, as in PEFT, the gain applies to the dropped input, and the base matrix gets all of it."""
        kept = F.dropout(x, self.lora_dropout) if self.uses_dropout else x
        y = self._project(kept, whole)
        y = torch.addcmul(y, y if whole.bias is None else y - whole.bias.to(y.dtype), self.gain("weight").to(y.dtype))
        if self.uses_dropout:
            y = y + self._project(x - kept, Projection(whole.weight, None, whole.scales))
        return y

    def operands(self, x: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        """Inputs and matrices whose products add up to `forward`'s, without the bias. The fused loss joins them."""
        kept = F.dropout(x, self.lora_dropout, self.training)
        a, b = self.part("weight", "lora_A"), self.part("weight", "lora_B")
        low = F.linear(kept, a) * self.lora_scales["weight"]
        if not self.use_dora:
            return [x, low], [self.weight, b]
        gain = self.gain("weight").to(self.weight.dtype)[:, None]
        return [x, kept, low], [self.weight, self.weight * gain, b + b * gain]


class AdaptedEmbedding(nn.Embedding, Adaptable):
    """The tokens' embedding. To an adapter it is the matrix [hidden, tokens], as in PEFT."""

    MATRICES = ("weight",)
    transposed = True

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self.make_adaptable()

    @staticmethod
    def initialize(letter: str, factor: Tensor, generator: torch.Generator | None = None) -> Tensor:
        return factor.zero_() if letter == "A" else factor.normal_(generator=generator)

    def adapt(self, input_ids: Tensor, embeds: Tensor) -> Tensor:
        """The embeddings of `input_ids`, given their rows of `weight`."""
        if (rows := active_rows(self)) is not None:
            return rows.embed(input_ids, embeds)
        if not self.lora_scales:
            return embeds
        low = embedding(input_ids, self.part("weight", "lora_A").T, self.padding_idx) * self.lora_scales["weight"]
        embeds = embeds + F.linear(low, self.part("weight", "lora_B")).to(embeds.dtype)
        return torch.addcmul(embeds, embeds, self.gain("weight").to(embeds.dtype)) if self.use_dora else embeds


def head_operands(hidden: Tensor, head: nn.Linear, rows: TokenRows | None) -> tuple[Tensor, Tensor]:
    """`x` and `weight` whose product is the head's output. An adapter and token `rows` become further columns."""
    inputs, matrices = [hidden], [head.weight]
    if isinstance(head, AdaptedLinear) and head.lora_scales:
        inputs, matrices = head.operands(hidden)
    if rows is not None:
        change, one_hot = rows.head_columns(hidden, head.weight)
        inputs, matrices = [*inputs, change], [*matrices, one_hot]
    return (hidden, head.weight) if len(inputs) == 1 else (torch.cat(inputs, 1), torch.cat(matrices, 1))


def head_logits(hidden: Tensor, head: nn.Linear, rows: TokenRows | None) -> Tensor:
    logits = head(hidden)
    if rows is None:
        return logits
    adapted = isinstance(head, AdaptedLinear) and head.lora_scales
    return rows.add_to_logits(hidden, logits, head.weight) if adapted else rows.logits(hidden, logits)
