"""A micro-batch's forward, loss and backward as one CUDA graph, with a graph for each bucket size."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from liger_models.data.padding import pad, pad_patches, pad_to_bucket
from liger_models.graphs import Recorder
from liger_models.kernels.runtime import upload
from liger_models.training.memory.plan import StepPlan
from liger_models.training.memory.updates import UpdatesInBackward
from liger_models.training.objective import Batch, Metrics
from liger_models.training.optimizer import AdamW

MOST_GRAPHS = 96


class Graph(NamedTuple):
    inputs: dict[str, Tensor]
    replay: Callable[[], tuple[list[str], Tensor, dict[Tensor, Tensor]]]  # -> the metrics' names and values, gradients
    updates: UpdatesInBackward | None


class GraphedMicroBatches:
    """Records `forward_backward` when a shape first comes. All graphs share the memory of the largest.

    In a step of one micro-batch, the gradients lie in that memory too. With more, the graphs add onto fixed buffers.
    """

    def __init__(
        self,
        forward_backward: Callable[..., Metrics],
        new_updates: Callable[..., UpdatesInBackward | None],
        optimizer: AdamW,
        plan: StepPlan,
        recorder: Recorder,
    ) -> None:
        self.forward_backward, self.new_updates = forward_backward, new_updates
        self.optimizer, self.plan, self.recorder = optimizer, plan, recorder
        self.graphs: dict[Any, Graph] = {}  # by the inputs' shapes, the least recently used first
        self.sums: dict[Tensor, Tensor] = {}
        self.buffers: dict[tuple[str, torch.dtype], Tensor] = {}  # for each input
        self.warmed_up: dict[str, int] = {}  # the largest `_sizes` that have had a warm-up

    def prepare(self, batch: Batch, num_labels: int) -> Graph:
        """The graph for `batch`, with its inputs filled in."""
        batch = {name: value for name, value in batch.items() if name != "row_numbers"} | {"num_labels": num_labels}
        batch = pad_patches(batch, self.plan.buckets_per_doubling)
        values = pad_to_bucket(batch, self.plan.tokens, self.plan.buckets_per_doubling)
        self._attach_sums()
        if any(size > self.warmed_up.get(name, 0) for name, size in _sizes(values).items()):
            self._warm_up(batch, values)
        try:
            graph = self._graph(values)
        except torch.OutOfMemoryError:  # the pool is in fragments
            graph = None
        if graph is None:
            self._warm_up(batch, values)
            graph = self._graph(values)
        _fill(graph.inputs, values)
        return graph

    def replay(self, graph: Graph) -> Metrics:
        if graph.updates:
            graph.updates.before_replay()
        names, values, gradients = graph.replay()
        for param, gradient in gradients.items():
            param.grad = gradient
        return dict(zip(names, values.clone(), strict=True))

    def release(self) -> None:
        """Between steps: frees the graphs and the gradients' buffers. They are made again when they are needed."""
        self.sums = {}
        self._drop_graphs()

    def _drop_graphs(self) -> None:
        if self.warmed_up:
            self.graphs, self.buffers, self.warmed_up = {}, {}, {}
            self.recorder.release()

    def make_room(self) -> None:
        """Before other work on the GPU, such as evaluation, which cannot use the graphs' memory."""
        if self.graphs and self.recorder.pool_exceeds_free_memory():
            self.release()

    def _attach_sums(self) -> None:
        """Makes each `.grad` the buffer that the graphs add onto, and keeps its value."""
        if self.plan.micro_batches > 1 and not self.sums:
            self.sums = {param: torch.empty_like(param) for param in self.optimizer.state}
        if unset := [total for param, total in self.sums.items() if param.grad is None]:
            torch._foreach_zero_(unset)
        for param, total in self.sums.items():
            if param.grad is not total:
                param.grad = total if param.grad is None else total.copy_(param.grad)

    def _warm_up(self, batch: Batch, padded: Batch) -> None:
        """Warms up and records the largest size, without changing a gradient. Smaller graphs then fit in its blocks."""
        most, seen, device = self.plan.tokens, self.warmed_up, self.recorder.device
        largest = pad(batch, most, most, most) if batch["input_ids"].numel() < most else padded
        self._take_gradients()
        self._drop_graphs()
        inputs, updates = self._inputs(largest), self.new_updates(skipped=True)
        with torch.random.fork_rng([device] * (device.type != "cpu")):
            self.recorder.warm_up(lambda: self._run(inputs, updates, weight=0.0))
        self._take_gradients()
        self.recorder.release()
        self.warmed_up = seen | {name: max(size, seen.get(name, 0)) for name, size in _sizes(inputs).items()}
        self._graph(largest)

    def _graph(self, values: Batch) -> Graph:
        key = tuple((name, getattr(value, "shape", ())) for name, value in values.items())
        graph = self.graphs[key] = self.graphs.pop(key) if key in self.graphs else self._record(self._inputs(values))
        if len(self.graphs) > MOST_GRAPHS:
            del self.graphs[next(iter(self.graphs))]
        return graph

    def _record(self, inputs: dict[str, Tensor]) -> Graph:
        updates = self.new_updates(recorded=True)

        def run() -> tuple[list[str], Tensor, dict[Tensor, Tensor]]:
            metrics = self._run(inputs, updates)
            if updates and updates.norms:
                updates.norms = [torch.stack(updates.norms).norm()]
            values = torch.stack([value.float() for value in metrics.values()])
            # This comes last, since any later kernel could be given the gradients' memory.
            return list(metrics), values, {p: self.recorder.borrow(x) for p, x in self._take_gradients().items()}

        try:
            return Graph(inputs, self.recorder.record(run), updates)
        except RuntimeError as error:
            error.add_note("This happened while a CUDA graph was recorded. --no-cuda-graphs trains without them.")
            raise

    def _run(self, inputs: dict[str, Tensor], updates: UpdatesInBackward | None, weight: float = 1.0) -> Metrics:
        batch = dict(inputs)
        num_labels = batch.pop("num_labels")
        return self.forward_backward(batch, num_labels, updates, weight)

    def _inputs(self, values: Batch) -> dict[str, Tensor]:
        inputs = {name: self._input(name, torch.as_tensor(value)) for name, value in values.items()}
        _fill(inputs, values)
        return inputs

    def _input(self, name: str, like: Tensor) -> Tensor:
        """The graphs share their inputs' memory too, since each batch's pixels may take hundreds of megabytes."""
        key, size = (name, like.dtype), like.numel()
        if key not in self.buffers or len(self.buffers[key]) < size:
            self.buffers[key] = like.new_empty(size, device=self.recorder.device)
        return self.buffers[key][:size].view(like.shape)

    def _take_gradients(self) -> dict[Tensor, Tensor]:
        """Those that a pass has left in `.grad`, unless they are the sums."""
        gradients = {p: p.grad for p in self.optimizer.state if p.grad is not None and p not in self.sums}
        for param in gradients:
            param.grad = None
        return gradients


def _sizes(batch: Batch) -> dict[str, int]:
    """A new kind of input runs other kernels, as whole rows run cuDNN's, and a larger one needs larger blocks."""
    sizes = {"documents" if "position_ids" in batch else "whole rows": batch["input_ids"].numel()}
    return sizes | ({"images": len(batch["pixel_values"])} if "pixel_values" in batch else {})


def _fill(inputs: dict[str, Tensor], values: Batch) -> None:
    for name, value in values.items():
        if isinstance(value, Tensor):
            upload(value, inputs[name])
        else:
            inputs[name].fill_(value)
