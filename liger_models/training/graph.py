"""The decoder's layers as two CUDA graphs, forward and backward, which spare the host thousands of launches a step.

They are recorded once, for a fixed number of tokens. A shorter batch is filled up with one-token documents that get
no gradient. The embedding and the loss stay outside, so the number of labels is free. With --low-memory, the
layers' copies to the host and their updates inside backward are recorded too.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from liger_models.architectures.adaptable import Adaptable
from liger_models.architectures.context import Context
from liger_models.architectures.decoder import Decoder
from liger_models.architectures.fusion import has_hooks
from liger_models.architectures.layout import Layout
from liger_models.kernels.runtime import backend_name
from liger_models.kernels.runtime.offload import Offloader
from liger_models.model import Model
from liger_models.training.early_updates import RecordedUpdates
from liger_models.training.optimizer import AdamW

Pass = Callable[[], Sequence[Tensor]]
Recording = tuple[Callable[[], None], Sequence[Tensor]]  # the replay, and the tensors that it fills


def _record(passes: Sequence[Pass]) -> tuple[list[Recording], int]:
    """The recordings, which share one pool of memory, and the bytes of that pool which torch counts as free."""
    stream, pool, recordings = torch.cuda.Stream(), torch.cuda.graph_pool_handle(), []
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for run in passes:  # this compiles the kernels, which cannot happen while recording
            run()
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    idle = torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
    for run in passes:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
            recordings.append((graph.replay, run()))
    torch.cuda.reset_peak_memory_stats()
    return recordings, torch.cuda.memory_reserved() - torch.cuda.memory_allocated() - idle


class LayerGraph:
    """Stands in for `decoder.run_layers` in training. Each forward must be followed by its backward.

    With a `length` it serves only whole rows of that length, whose plain causal attention is faster in cuDNN.
    With an `optimizer`, backward updates the matrices, and measures their gradients' norms if they are `measured`.
    """

    def __init__(
        self,
        decoder: Decoder,
        tokens: int,
        length: int | None = None,
        optimizer: AdamW | None = None,
        measured: bool = True,
    ) -> None:
        like, self.length = decoder.norm.weight, length
        shape = (tokens // length, length) if length else (1, tokens)
        tokens = shape[0] * shape[1]
        trained = [p for part in (decoder.layers, decoder.norm) for p in part.parameters() if p.requires_grad]
        self.updates = RecordedUpdates(optimizer, trained, measured=measured) if optimizer and trained else None
        self.trained = [p for p in trained if self.updates is None or p not in self.updates.groups]
        self.on_host: list[Tensor] = []
        self.x, self.dy = (like.new_zeros(tokens, decoder.config.hidden_size) for _ in range(2))
        self.positions = like.new_zeros(tokens, dtype=torch.int64)
        self.begins, self.two_way = like.new_ones(tokens, dtype=torch.bool), like.new_zeros(tokens, dtype=torch.bool)
        pending = []

        def forward() -> Sequence[Tensor]:
            layout = Layout(shape, None, None, self.positions, self.begins, bool(length), None, None)
            context, x = Context(layout, None, hidden_states=False, router_logits=False), self.x.detach()
            context.two_way, context.offloader = None if length else self.two_way, Offloader(self.on_host)
            with torch.enable_grad():
                y = decoder.run_layers(x.requires_grad_(), context)
                pending.append((_Seed.apply(y, self.dy), x))
            context.offloader.join()
            return [y.detach()]

        def backward() -> Sequence[Tensor]:
            seed, x = pending.pop()
            if self.updates is None:
                return torch.autograd.grad(seed, [x, *trained])
            with self.updates.active():
                seed.backward(inputs=[x, *trained])
            return [_take_gradient(tensor) for tensor in (x, *self.trained)]

        recordings, self.uncounted_bytes = _record([forward, backward])
        (self.forward, (self.y,)), (self.backward, (self.dx, *self.gradients)) = recordings

    def __call__(self, x: Tensor, context: Context) -> Tensor | None:
        wants_more = any(part is not None for part in (context.cache, context.hidden_states, context.router_logits))
        if wants_more or not torch.is_grad_enabled() or len(x) > len(self.x):
            return None
        layout = context.layout
        if self.length and not (layout.whole_rows and layout.shape[1] == self.length and context.two_way is None):
            return None
        for parameter, gradient in zip(self.trained, self.gradients, strict=True):
            if parameter.grad is gradient:  # an earlier micro-batch's, in memory that forward is about to use
                parameter.grad = gradient.clone()
        _fill(self.positions, layout.positions, 0)
        _fill(self.begins, layout.begins, True)
        _fill(self.two_way, self.two_way[:0] if context.two_way is None else context.two_way, False)
        return _Replay.apply(x if x.requires_grad else x.detach().requires_grad_(), self)

    def hand_over_gradients(self) -> None:
        sums, parts = [], []
        for parameter, gradient in zip(self.trained, self.gradients, strict=True):
            if parameter.grad is None:
                parameter.grad = gradient
            else:
                sums.append(parameter.grad)
                parts.append(gradient)
        if sums:
            torch._foreach_add_(sums, parts)


def _take_gradient(tensor: Any) -> Tensor:
    gradient, tensor.grad = tensor.grad, None
    return gradient


def _fill(static: Tensor, values: Tensor, rest: float) -> None:
    static[: len(values)].copy_(values)
    static[len(values) :].fill_(rest)


class _Seed(torch.autograd.Function):
    """A scalar whose backward gives `y` the gradient `dy`. Passing `dy` to autograd would import SymPy."""

    @staticmethod
    def forward(ctx: Any, y: Tensor, dy: Tensor) -> Tensor:
        ctx.dy = dy
        return y.new_empty(())

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor, None]:
        return ctx.dy, None


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, graph: LayerGraph) -> Tensor:
        ctx.graph = graph
        _fill(graph.x, x, 0)
        graph.forward()
        return graph.y[: len(x)].detach()

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None]:
        _fill(ctx.graph.dy, dy, 0)
        if ctx.graph.updates is None:
            ctx.graph.backward()
        else:
            ctx.graph.updates.replay(ctx.graph.backward)
        ctx.graph.hand_over_gradients()
        return ctx.graph.dx[: len(dy)], None


def has_room(peak: int, budget: int) -> bool:
    """The graphs' pool never shrinks, so the plain step's `peak` must leave room beside it."""
    return peak <= 0.7 * budget


def has_graphs(device: torch.device) -> bool:
    return device.type == "cuda" and backend_name(device) == "triton"


def suits_graph(model: Model) -> bool:
    """Whether the layers can be recorded, on a device that `has_graphs`."""
    if any(block.recompute for block in model.model.decoder.layers):
        return False
    if not any(p.requires_grad for p in model.model.parameters()):  # a plain step has no backward through them
        return False
    modules = list(model.model.decoder.modules())
    drops = any(isinstance(module, Adaptable) and module.lora_dropout for module in modules)
    return not (drops or any(map(has_hooks, modules)))  # the hooks include FSDP2's


@contextmanager
def replaying(
    model: Model, tokens: int, length: int | None = None, optimizer: AdamW | None = None, *, measured: bool = True
) -> Iterator[LayerGraph]:
    """Inside, a training step of `model` with up to `tokens` in a micro-batch replays its layers."""
    decoder = model.model.decoder
    with torch.cuda.device_of(decoder.norm.weight):
        decoder.replay = graph = LayerGraph(decoder, tokens, length, optimizer, measured)
    try:
        yield graph
    finally:
        decoder.replay = None
        model.zero_grad()
