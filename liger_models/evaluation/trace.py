"""The activations of one forward pass, kept on the CPU so that the model can be freed before they are compared."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

KEPT_TOKENS = 128


@dataclass
class Sample:
    name: str
    inputs: dict[str, Tensor]  # `input_ids` [1, length], and any `pixel_values`
    labels: Tensor  # [1, length]
    new_tokens: int  # how many of the last ids are our model's greedy continuation

    def on(self, device: torch.device) -> dict[str, Tensor]:
        return {name: tensor.to(device) for name, tensor in self.inputs.items()}


@dataclass
class Trace:
    states: dict[str, Tensor]  # by place, in the order of the pass: [kept tokens, width]
    logits: Tensor  # [kept tokens, vocabulary]
    losses: Tensor  # each labelled token's, or only their mean
    decoding_logits: Tensor  # [new tokens, vocabulary]: those from which each is chosen


def subsample(x: Tensor) -> Tensor:
    """[..., width] → float32 [kept tokens, width]: the last tokens, and as many spread over those before."""
    rows = x.flatten(0, -2)
    if (rest := len(rows) - KEPT_TOKENS) > KEPT_TOKENS:
        rows = torch.cat([rows[torch.arange(KEPT_TOKENS) * rest // KEPT_TOKENS], rows[rest:]])
    return rows.to("cpu", torch.float32, copy=True)


def decoding_logits(logits: Tensor, sample: Sample) -> Tensor:
    return logits[0, -sample.new_tokens - 1 : -1].to("cpu", torch.float32, copy=True)


@contextmanager
def recording(model: nn.Module, layers: Sequence[str], *, split_residual: bool) -> Iterator[dict[str, Tensor]]:
    """Records the residual stream after each of `layers`, and on its way into a tower or a decoder.

    Both libraries give a layer the same path. With `split_residual`, as in ours, it is the sum of two outputs.
    """
    states: dict[str, Tensor] = {}

    def before(path: str, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        states[f"the embeddings that enter {path}"] = subsample(args[0] if args else kwargs["hidden_states"])

    def after(path: str, _: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        first = output[0] if isinstance(output, tuple) else output
        states[path] = subsample(first + output[1] if split_residual and output[1] is not None else first)

    with ExitStack() as hooks:
        for path in layers:
            layer = model.get_submodule(path)
            if path.endswith(".0"):
                hooks.enter_context(layer.register_forward_pre_hook(partial(before, path), with_kwargs=True))
            hooks.enter_context(layer.register_forward_hook(partial(after, path)))
        yield states
