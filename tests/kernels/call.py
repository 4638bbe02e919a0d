from collections.abc import Callable
from typing import NamedTuple


class Call(NamedTuple):
    op: Callable
    reference: Callable
    inputs: list  # float32 tensors, each of which gets a gradient
