"""Rotary frequencies under each published scaling. Nothing is stored in the model, so no cast can round them."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

REQUIRED = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
    "yarn": (),
    "dynamic": (),
}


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

    @classmethod
    def parse(cls, head_dim: int, max_positions: int, *sources: dict[str, Any] | None) -> Self:
        """From a config's rope dictionaries, of which later ones win."""
        values: dict[str, Any] = {}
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
        for key, value in values.items():
            if key not in known or (key != "rope_type" and not (isinstance(value, int | float) and value >= 0)):
                raise ValueError(f"rope key {key!r} = {value!r} in the config is not supported")
        for key in REQUIRED[kind]:
            if key not in values:
                raise ValueError(f"rope type {kind!r} needs the config key {key!r}")
        return cls(head_dim, max_positions, values.pop("rope_theta"), **values)

    def tables(self, positions: Tensor, begins: Tensor) -> tuple[Tensor, Tensor]:
        """Float32 cos and sin, [tokens, head_dim / 2]. `begins` marks each document's first token."""
        theta: Tensor | float = self.theta
        original = self.original_max_position_embeddings or self.max_positions
        factor, gain, d = self.factor or self.max_positions / original, 1.0, self.head_dim
        if self.rope_type == "dynamic":
            stretch = self.alpha or factor * self._overrun(positions, begins) - (factor - 1)
            theta = self.theta * stretch ** (d / (d - 2))
        pairs = torch.arange(d // 2, dtype=torch.float32, device=positions.device)
        frequencies = 1.0 / theta ** (2 * pairs / d)

        if self.rope_type == "linear":
            frequencies = frequencies / factor
        elif self.rope_type == "llama3":  # fast pairs stay, slow ones are stretched, and a ramp joins them
            turns = original * frequencies / (2 * math.pi)
            kept = ((turns - self.low_freq_factor) / (self.high_freq_factor - self.low_freq_factor)).clamp(0, 1)
            frequencies = torch.lerp(frequencies / factor, frequencies, kept)
        elif self.rope_type == "yarn":  # likewise, with a ramp that is straight in the pair's number
            low, high = (
                d * math.log(original / (2 * math.pi * turns)) / (2 * math.log(self.theta))
                for turns in (self.beta_fast, self.beta_slow)
            )
            if self.truncate:
                low, high = math.floor(low), math.ceil(high)
            low, high = max(low, 0), min(high, d - 1)
            frequencies = torch.lerp(
                frequencies, frequencies / factor, ((pairs - low) / (high - low or 1e-3)).clamp(0, 1)
            )
            gain = self.attention_factor or self._yarn_gain(factor)

        angles = positions[:, None].float() * frequencies
        return (angles.cos(), angles.sin()) if gain == 1 else (angles.cos() * gain, angles.sin() * gain)

    def _yarn_gain(self, factor: float) -> float:
        growth = 0.1 * math.log(max(factor, 1))
        if self.mscale and self.mscale_all_dim:
            return (1 + growth * self.mscale) / (1 + growth * self.mscale_all_dim)
        return 1 + growth

    def _overrun(self, positions: Tensor, begins: Tensor) -> Tensor:
        """[tokens, 1]: by what ratio each token's own document exceeds the trained length, and at least 1."""
        document = begins.cumsum(0)
        length = positions[torch.searchsorted(document, document, right=True) - 1] + 1
        return (length / self.max_positions).clamp(min=1)[:, None]
