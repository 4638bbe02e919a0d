"""Rotary frequencies under each published scaling. Nothing is stored in the model, so no cast can round them."""

import dataclasses
import math
import warnings
from dataclasses import dataclass
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from liger_models.architectures.constants import constant

REQUIRED = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
    "yarn": (),
    "dynamic": (),
    "proportional": (),
    "longrope": ("short_factor", "long_factor"),
}
# Keys that change the angles or the scores in models that read them. Any other unknown key is ignored.
_UNSUPPORTED = (
    "partial_rotary_factor",
    "xdrope_section",
    "short_mscale",
    "long_mscale",
    "llama_4_scaling_beta",
)
_INERT = ("attn_factor", "extrapolation_factor", "finetuned")  # of YaRN's own code, which transformers does not read
_POSITIVE = ("rope_theta", "factor", "beta_fast", "beta_slow")


def _is_valid(key: str, value: Any) -> bool:
    if key in REQUIRED["longrope"]:
        return isinstance(value, list | tuple) and all(isinstance(x, int | float) and x > 0 for x in value)
    if key == "mrope_section":
        return isinstance(value, list | tuple) and len(value) == 3 and all(type(x) is int and x >= 0 for x in value)
    return key == "rope_type" or (isinstance(value, int | float) and value >= 0)


@dataclass(frozen=True)
class Rope:
    head_dim: int
    max_positions: int
    theta: float
    rope_type: str = "default"
    factor: float | None = None
    original_max_position_embeddings: int | None = None
    low_freq_factor: float = 1.0  # llama3
    high_freq_factor: float = 4.0
    beta_fast: float = 32.0  # yarn
    beta_slow: float = 1.0
    truncate: bool = True
    attention_factor: float | None = None
    mscale: float | None = None
    mscale_all_dim: float | None = None
    alpha: float | None = None  # Hunyuan's "dynamic", which is static
    short_factor: tuple[float, ...] = ()  # longrope: each pair's divisor, up to the original length and beyond it
    long_factor: tuple[float, ...] = ()
    partial_rotary_factor: float = 1.0
    mrope_section: tuple[int, ...] = ()  # these two matter only with images, since text has three equal positions
    mrope_interleaved: bool = True

    @classmethod
    def parse(
        cls, head_dim: int, max_positions: int, *sources: dict[str, Any] | None, share: float | None = None
    ) -> Self:
        """From a config's rope dictionaries, of which later ones win. `share` is the config's `rotated_share`."""
        values: dict[str, Any] = {} if share is None else {"partial_rotary_factor": share}
        for source in sources:
            given = {key: value for key, value in (source or {}).items() if value is not None}
            if "type" in given:
                given.setdefault("rope_type", given.pop("type"))
            values |= given
        kind = values.get("rope_type", "default")
        if kind not in REQUIRED:
            raise ValueError(f"config key 'rope_type' is {kind!r}; supported: {', '.join(REQUIRED)}")
        if values.get("partial_rotary_factor") == 1:
            del values["partial_rotary_factor"]
        known = {"rope_theta", *(spec.name for spec in dataclasses.fields(cls)[3:])}
        if share is None and kind != "proportional":
            known.remove("partial_rotary_factor")
        for key in sorted(values.keys() - known - set(_UNSUPPORTED)):
            del values[key]
            if key not in _INERT:
                warnings.warn(f"there is no rope key {key!r}: it has no effect", stacklevel=1)
        for key, value in values.items():
            if key in _POSITIVE and isinstance(value, int | float) and value <= 0:
                raise ValueError(f"rope key {key!r} in the config must be positive, not {value!r}")
            if key not in known or not _is_valid(key, value):
                raise ValueError(f"rope key {key!r} = {value!r} in the config is not supported")
        for key in REQUIRED[kind]:
            if key not in values:
                raise ValueError(f"rope type {kind!r} needs the config key {key!r}")
        values |= {key: tuple(values[key]) for key in (*REQUIRED["longrope"], "mrope_section") if key in values}
        return cls(head_dim, max_positions, values.pop("rope_theta"), **values)

    def __post_init__(self) -> None:
        if self.partial_rotary_factor > 1 or self.rotated < 2 or self.rotated % 2:
            raise ValueError(
                f"config key 'partial_rotary_factor' is {self.partial_rotary_factor}; "
                f"it must select an even number of a head's {self.head_dim} channels"
            )
        for key in REQUIRED["longrope"] if self.rope_type == "longrope" else ():
            if len(getattr(self, key)) != self.rotated // 2:
                raise ValueError(f"rope key {key!r} must hold {self.rotated // 2} numbers, one for each rotated pair")

    @property
    def rotated(self) -> int:
        """How many of a head's channels are rotated."""
        return int(self.head_dim * self.partial_rotary_factor)

    @property
    def switch_length(self) -> int | None:
        """The length past which every token of a document, the earlier ones too, takes other frequencies."""
        return (self.original_max_position_embeddings or self.max_positions) if self.rope_type == "longrope" else None

    def length_class(self, length: int) -> int:
        """Documents take the same frequencies, and so can share tokens, if their lengths are of one class."""
        if self.rope_type == "dynamic" and not self.alpha:
            return max(length, self.max_positions)
        return int(self.switch_length is not None and length > self.switch_length)

    def tables(self, positions: Tensor, begins: Tensor, by_pair: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Float32 cos and sin, [tokens, head_dim / 2]. `begins` marks each document's first token.

        The unrotated pairs come last, with a cos of 1 and a sin of 0. `by_pair`, [tokens, rotated pairs or 1], gives
        the angles other positions than the tokens' own, as M-RoPE does.
        """
        theta: Tensor | float = self.theta
        original = self.original_max_position_embeddings or self.max_positions
        factor, magnitude, d = self.factor or self.max_positions / original, 1.0, self.rotated
        if self.rope_type == "dynamic":
            ratio = self.alpha or factor * self._length_ratio(positions, begins) - (factor - 1)
            theta = self.theta * ratio ** (d / (d - 2))
        pairs = torch.arange(d // 2, dtype=torch.float32, device=positions.device)
        frequencies = 1.0 / theta ** (2 * pairs / (self.head_dim if self.rope_type == "proportional" else d))

        if self.rope_type == "linear":
            frequencies = frequencies / factor
        elif self.rope_type == "proportional":  # the whole head's highest frequencies
            frequencies = frequencies / (self.factor or 1.0)
        elif self.rope_type == "llama3":  # low frequencies are divided by the factor, with a ramp to the high ones
            rotations = original * frequencies / (2 * math.pi)
            kept = ((rotations - self.low_freq_factor) / (self.high_freq_factor - self.low_freq_factor)).clamp(0, 1)
            frequencies = torch.lerp(frequencies / factor, frequencies, kept)
        elif self.rope_type == "yarn":  # likewise, with a ramp that is linear in the pair's index
            low, high = (
                d * math.log(original / (2 * math.pi * rotations)) / (2 * math.log(self.theta))
                for rotations in (self.beta_fast, self.beta_slow)
            )
            if self.truncate:
                low, high = math.floor(low), math.ceil(high)
            low, high = max(low, 0), min(high, d - 1)
            frequencies = torch.lerp(
                frequencies, frequencies / factor, ((pairs - low) / (high - low or 1e-3)).clamp(0, 1)
            )
            magnitude = self.attention_factor or self._yarn_magnitude(factor)
        elif self.rope_type == "longrope":  # each frequency has its own divisor
            short, long = (constant(x, torch.float32, positions.device) for x in (self.short_factor, self.long_factor))
            frequencies = frequencies / torch.where(_lengths(positions, begins) > original, long, short)
            magnitude = self.attention_factor or math.sqrt(1 + math.log(max(factor, 1)) / math.log(max(original, 2)))

        angles = (positions[:, None] if by_pair is None else by_pair).float() * frequencies
        cos, sin = (
            (angles.cos(), angles.sin()) if magnitude == 1 else (angles.cos() * magnitude, angles.sin() * magnitude)
        )
        unrotated = (self.head_dim - d) // 2
        return (F.pad(cos, (0, unrotated), value=1.0), F.pad(sin, (0, unrotated))) if unrotated else (cos, sin)

    def _yarn_magnitude(self, factor: float) -> float:
        growth = 0.1 * math.log(max(factor, 1))
        if self.mscale and self.mscale_all_dim:
            return (1 + growth * self.mscale) / (1 + growth * self.mscale_all_dim)
        return 1 + growth

    def _length_ratio(self, positions: Tensor, begins: Tensor) -> Tensor:
        """[tokens, 1]: by what ratio each token's own document exceeds the trained length, and at least 1."""
        return (_lengths(positions, begins) / self.max_positions).clamp(min=1)


def _lengths(positions: Tensor, begins: Tensor) -> Tensor:
    """[tokens, 1]: the length of each token's own document."""
    document = begins.cumsum(0)
    return (positions[torch.searchsorted(document, document, right=True) - 1] + 1)[:, None]
