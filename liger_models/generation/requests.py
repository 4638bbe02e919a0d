"""What the engine is asked for, and what it gives back."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal

from torch import Tensor

from liger_models.generation.sampling import Sampling

# `pixel_values`, or a dict of it and the images' sizes. A function is called only when its prompt is read.
Pixels = Tensor | dict[str, Tensor]
Images = Pixels | Callable[[], Pixels] | None


@dataclass(frozen=True)
class Request:
    ids: Sequence[int]
    sampling: Sampling
    pixel_values: Images = None
    first_token_mask: Tensor | None = None  # bool [vocabulary]: what the first new token may be


@dataclass(eq=False)
class Generation:
    index: int  # of its request
    ids: list[int] = field(default_factory=list)  # up to and including a stop token
    logprobs: list[float] = field(default_factory=list)  # at the temperature, before any filter or penalty
    finish_reason: Literal["stop", "length"] | None = None  # the reader of `Engine.run` may set it, to end a request
