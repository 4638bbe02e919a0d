"""Tables of single operations: row-wise kernels against a copy, and attention and experts against their peers."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor

import liger_models
from benchmarks.operations import ATTENTION, ROW_WISE, Operation, milliseconds, random
from benchmarks.peers import flash_attention
from benchmarks.workloads import WORKLOADS
from liger_models.kernels.attention.flash import dense_attention


def row_table() -> Iterator[str]:
    source = random(2**28).detach()
    copy = 2 * source.nbytes / milliseconds(partial(torch.empty_like(source).copy_, source))
    yield f"Share of copy bandwidth ({copy / 1e9:.2f} TB/s)\n\n| Kernel | Forward | Backward |\n|---|---|---|"
    for name, build in ROW_WISE.items():
        op = build()
        forward = op.forward_bytes / milliseconds(op.forward()) / copy
        backward = f"{op.backward_bytes / milliseconds(op.backward()) / copy:.0%}" if op.backward_bytes else ""
        yield f"| {name} | {forward:.0%} | {backward} |"


def both_ways(op: Operation) -> float:
    return milliseconds(op.forward(), 9) + milliseconds(op.backward(), 9)


def difference(ours: Operation, theirs: Operation) -> float:
    """The largest relative difference between their outputs or gradients."""
    results = []
    for op in (ours, theirs):
        torch.manual_seed(0)
        results.append([op.forward()(), *op.backward()()])
    return torch.stack([(a - b).float().norm() / b.float().norm() for a, b in zip(*results, strict=True)]).max().item()


def attention_table() -> Iterator[str]:
    yield "Forward + backward, ms. The peer is FlashAttention-2, and for whole rows cuDNN.\n"
    yield "| Heads × size | Input | ours | Peer | Ratio | Difference |\n|---|---|---|---|---|---|"
    for shape in ATTENTION:
        op, starts = shape.operation(), shape.starts()
        flash = partial(flash_attention, starts=starts.cuda(), longest=int(starts.diff().max()), window=shape.window)
        peer, kind = op._replace(function=flash), f"window {shape.window}" if shape.window else "packed"
        if shape.window == 4096:
            peer, kind = op._replace(function=partial(dense_attention, rows=4, causal=True)), "whole rows"
        ours, theirs, heads = both_ways(op), both_ways(peer), f"{shape.heads}/{shape.kv_heads} × {shape.size}"
        yield f"| {heads} | {kind} | {ours:.2f} | {theirs:.2f} | {theirs / ours:.2f} | {difference(op, peer):.0e} |"


def expert_layer(workload: str, contender: str) -> Operation:
    """The first layer's router and experts."""
    work = WORKLOADS[workload]
    config = work.config | {"num_hidden_layers": 1, "vocab_size": 64}
    torch.manual_seed(0)
    if contender == "ours":
        layer: Any = liger_models.from_config(config, dtype=torch.bfloat16, device="cuda").blocks()[0].mlp
    else:
        if contender == "liger":
            from liger_kernel.transformers.monkey_patch import _apply_liger_kernel

            _apply_liger_kernel(config["model_type"])
        with torch.device("cuda"):
            parsed = transformers.AutoConfig.for_model(**config)
            model = transformers.AutoModel.from_config(
                parsed, dtype=torch.bfloat16, experts_implementation="grouped_mm"
            )
        layer = model.layers[0].mlp

    def call(x: Tensor, *_: Tensor) -> Tensor:
        out = layer(x, None) if contender == "ours" else layer(x[None])
        return out[0] if isinstance(out, tuple) else out

    return Operation(call, [random(work.tokens, config["hidden_size"]), *layer.parameters()])


def expert_table() -> Iterator[str]:
    yield "Forward + backward, ms\n\n| Layer | ours | transformers | liger | Ratios |\n|---|---|---|---|---|"
    names = ["qwen3-30b-a3b-6l", "gpt-oss-20b-4l"]
    # Liger goes last, because its patches stay.
    ms = [[both_ways(expert_layer(name, who)) for name in names] for who in ("ours", "transformers", "liger")]
    for name, ours, plain, liger in zip(names, *ms, strict=True):
        yield f"| {name[:-3]} | {ours:.1f} | {plain:.1f} | {liger:.1f} | {plain / ours:.2f}, {liger / ours:.2f} |"


TABLES = {"rows": row_table, "attention": attention_table, "experts": expert_table}
