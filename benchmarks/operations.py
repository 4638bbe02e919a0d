"""Single operations at published sizes in bfloat16, ready to time."""

import statistics
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from liger_models import functional as ops
from liger_models.kernels.optim.adamw import Update, adamw_update


class Operation(NamedTuple):
    function: Callable[..., Any]
    inputs: Sequence[Tensor]
    forward_bytes: int = 0  # the least that it must read and write
    backward_bytes: int = 0

    def forward(self) -> Callable[[], Any]:
        return partial(self.function, *self.inputs)

    def backward(self) -> Callable[[], Any]:
        outputs = self.function(*self.inputs)
        outputs = [outputs] if isinstance(outputs, Tensor) else outputs
        upstream = [torch.randn_like(y) for y in outputs]
        return partial(torch.autograd.grad, outputs, self.inputs, upstream, retain_graph=True)


def milliseconds(function: Callable[[], Any], repeats: int = 5) -> float:
    """Median GPU time. A wait is queued ahead of the calls, so that the host's time to launch them is not counted."""
    function()
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(repeats + 1)]
    torch.cuda._sleep(4_000_000 * repeats)
    marks[0].record()
    for mark in marks[1:]:
        function()
        mark.record()
    torch.cuda.synchronize()
    return statistics.median(marks[i].elapsed_time(marks[i + 1]) for i in range(repeats))


def random(*shape: int, scale: float = 1.0) -> Tensor:
    return (torch.randn(*shape, device="cuda", dtype=torch.bfloat16) * scale).requires_grad_()


def norm(rows: int, width: int, *, add: bool = False, center: bool = False, **options: Any) -> Operation:
    x, weight = random(rows, width), random(width)
    if center:
        return Operation(ops.layer_norm, [x, weight, random(width)], 2 * x.nbytes, 3 * x.nbytes)
    if add:
        return Operation(
            partial(ops.add_rms_norm, **options), [x, random(rows, width), weight], 4 * x.nbytes, 4 * x.nbytes
        )
    return Operation(partial(ops.rms_norm, **options), [x, weight], 2 * x.nbytes, 3 * x.nbytes)


def rope(tokens: int, heads: int, kv_heads: int, size: int, *, normed: bool) -> Operation:
    q, k, angles = (
        random(tokens, heads, size),
        random(tokens, kv_heads, size),
        torch.rand(tokens, size // 2, device="cuda"),
    )
    moved = q.nbytes + k.nbytes
    tables: dict[str, Any] = {"cos": angles.cos(), "sin": angles.sin()}
    least = 2 * moved + 2 * angles.nbytes
    if normed:
        return Operation(partial(ops.qk_norm_rope, **tables), [q, k, random(size), random(size)], least, least + moved)
    return Operation(partial(ops.rope, **tables), [q, k], least, least)


def activation(function: Callable[..., Tensor], rows: int, width: int, inputs: int = 2) -> Operation:
    tensors = [random(rows, width) for _ in range(inputs)]
    return Operation(function, tensors, (inputs + 1) * tensors[0].nbytes, (2 * inputs + 1) * tensors[0].nbytes)


def cross_entropy(rows: int, classes: int) -> Operation:
    logits, target = random(rows, classes), torch.randint(classes, (rows,), device="cuda")
    return Operation(partial(ops.cross_entropy, target=target), [logits], logits.nbytes, 2 * logits.nbytes)


def adamw(size: int) -> Operation:
    tensors = [random(size).detach().abs() for _ in range(4)]

    def step(*parts: Any) -> None:
        adamw_update([Update(*parts)], step=9, lr=1e-5, betas=(0.9, 0.999), eps=1e-8, weight_decay=0.01)

    return Operation(step, tensors, 7 * tensors[0].nbytes)


ROW_WISE: dict[str, Callable[[], Operation]] = {
    "rms_norm 65536 × 4096": partial(norm, 65536, 4096),
    "rms_norm 262144 × 1152, Gemma's": partial(norm, 262144, 1152, offset=1.0, casting="gemma"),
    "rms_norm 2097152 × 128": partial(norm, 2097152, 128),
    "add_rms_norm 65536 × 4096": partial(norm, 65536, 4096, add=True),
    "add_rms_norm 32768 × 5376": partial(norm, 32768, 5376, add=True),
    "layer_norm 262144 × 1024": partial(norm, 262144, 1024, center=True),
    "rope 65536 × (32 + 8) × 64": partial(rope, 65536, 32, 8, 64, normed=False),
    "qk_norm_rope 65536 × (32 + 8) × 128": partial(rope, 65536, 32, 8, 128, normed=True),
    "qk_norm_rope 131072 × (4 + 1) × 256": partial(rope, 131072, 4, 1, 256, normed=True),
    "swiglu 16384 × 12288": partial(activation, ops.swiglu, 16384, 12288),
    "geglu 32768 × 6912": partial(activation, ops.geglu, 32768, 6912),
    "gelu 65536 × 4096": partial(activation, ops.gelu, 65536, 4096, inputs=1),
    "cross_entropy 8192 × 151936": partial(cross_entropy, 8192, 151936),
    "AdamW 2²⁷": partial(adamw, 2**27),
}


class AttentionShape(NamedTuple):
    """16,384 tokens: 24 documents cut at random or, with a window, 4 rows of 4,096."""

    heads: int
    kv_heads: int
    size: int
    window: int | None = None

    def starts(self) -> Tensor:
        if self.window:
            return torch.arange(0, 16385, 4096, dtype=torch.int32)
        cuts = torch.randperm(16383, generator=torch.Generator().manual_seed(0))[:23] + 1
        return torch.tensor([0, *cuts.sort().values, 16384], dtype=torch.int32)

    def operation(self) -> Operation:
        spans = ops.attention_spans(torch.isin(torch.arange(16384), self.starts()).cuda(), window=self.window)
        inputs = [random(16384, count, self.size) for count in (self.heads, self.kv_heads, self.kv_heads)]
        return Operation(partial(ops.attention, spans=spans), inputs)


ATTENTION = [
    AttentionShape(32, 8, 64),
    AttentionShape(32, 8, 64, window=1024),
    AttentionShape(64, 8, 64, window=128),
    AttentionShape(32, 8, 128),
    AttentionShape(32, 8, 128, window=1024),
    AttentionShape(32, 32, 128, window=2048),
    AttentionShape(8, 4, 256),
    AttentionShape(8, 4, 256, window=1024),
    AttentionShape(4, 1, 256, window=512),
    *(AttentionShape(*sizes, window=4096) for sizes in [(32, 8, 64), (32, 8, 128), (4, 1, 256)]),
]
