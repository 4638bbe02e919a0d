"""The delta rule beside flash-linear-attention's, with each kernel's time: `python -m benchmarks.delta_rule`.

The peer runs last, in a process of its own. Its gates and its copies of shared key heads are made outside the timing.
"""

import argparse
import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import accumulate
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.operations import Operation, milliseconds, random
from liger_models import functional as ops
from liger_models.kernels.delta.rule import Heads
from liger_models.kernels.delta.spans import DeltaSpans

MODELS = {"qwen3.5-9b": Heads(16, 32, 128, 128), "olmo-hybrid-7b": Heads(30, 30, 96, 192)}
TOKENS = 8192
DOCUMENTS = {"4 × 2,048": [2048] * 4, "1 × 8,192": [TOKENS], "16 mixed": [1500, 77, 310, 640, 45, 900, 424, 200] * 2}


def bounds(lengths: list[int]) -> Tensor:
    return torch.tensor([0, *accumulate(lengths)], device="cuda")


def spans_of(lengths: list[int]) -> DeltaSpans:
    return ops.delta_spans(torch.isin(torch.arange(sum(lengths), device="cuda"), bounds(lengths)))


def ours(heads: Heads, lengths: list[int]) -> Operation:
    torch.manual_seed(0)
    tokens, spans = sum(lengths), spans_of(lengths)
    qkv, a, b = (random(tokens, width) for width in (heads.channels, heads.values, heads.values))

    rule = partial(ops.gated_delta_rule, spans=spans, key_dim=heads.key_dim, value_dim=heads.value_dim)
    return Operation(lambda *inputs: rule(*inputs)[0], [qkv, a, b, random(heads.values), random(heads.values)])


def peer(heads: Heads, lengths: list[int]) -> Operation:
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    qkv, a, b, A_log, dt_bias = (x.detach() for x in ours(heads, lengths).inputs)
    q, k, v = qkv.split([heads.keys * heads.key_dim] * 2 + [heads.values * heads.value_dim], 1)
    q, k = (x.unflatten(1, (heads.keys, -1)).repeat_interleave(heads.values // heads.keys, 1) for x in (q, k))
    g, cu_seqlens = -A_log.float().exp() * F.softplus(a.float() + dt_bias), bounds(lengths)
    inputs = [x[None].contiguous().requires_grad_() for x in (q, k, v.unflatten(1, (heads.values, -1)), g, b.sigmoid())]
    return Operation(
        lambda *xs: chunk_gated_delta_rule(*xs, use_qk_l2norm_in_kernel=True, cu_seqlens=cu_seqlens)[0][0], inputs
    )


def print_kernels(title: str, op: Operation) -> None:
    forward, backward = op.forward(), op.backward()
    backward()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        forward()
        backward()
        torch.cuda.synchronize()
    kernels = sorted((e for e in profile.events() if e.device_type.name == "CUDA"), key=lambda e: e.time_range.start)
    print(f"{title}, µs:", ", ".join(f"{e.name[:32]} {e.device_time:.0f}" for e in kernels), flush=True)


def measure(build: Callable[..., Operation], models: list[str]) -> dict[tuple[str, str], Any]:
    """For each model and layout: ms forward, ms backward, and the norm of the output's last row."""
    rows = {}
    for model in models:
        for layout, lengths in DOCUMENTS.items():
            op = build(MODELS[model], lengths)
            last = op.forward()()[-1].float().norm().item()
            rows[model, layout] = milliseconds(op.forward(), 9), milliseconds(op.backward(), 9), last
            print_kernels(f"{build.__name__}, {model}, {layout}", op)
    return rows


def print_neighbours(model: str) -> None:
    heads, spans = MODELS[model], spans_of(DOCUMENTS["16 mixed"])
    convolve, x = partial(ops.causal_conv, spans=spans), partial(random, TOKENS, heads.values, heads.value_dim)
    inputs = [random(TOKENS, heads.channels), random(heads.channels, 4)]
    print_kernels(f"causal_conv, {model}", Operation(lambda *xs: convolve(*xs)[0], inputs))
    print_kernels(f"gated_rms_norm, {model}", Operation(ops.gated_rms_norm, [x(), x(), random(heads.value_dim)]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    models = parser.parse_args().models
    mine = measure(ours, models)
    for model in models:
        print_neighbours(model)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        theirs = process.submit(measure, peer, models).result()
    print("\nForward + backward, ms\n")
    print("| Model | Documents | ours | Peer | Ratio | Difference |\n|---|---|---|---|---|---|")
    for key, (forward, backward, last) in mine.items():
        *times, their_last = theirs[key]
        cells = f"{forward:.2f} + {backward:.2f}", "{:.2f} + {:.2f}".format(*times)
        ratio, difference = sum(times) / (forward + backward), abs(last / their_last - 1)
        print("|", " | ".join([*key, *cells, f"{ratio:.2f}", f"{difference:.0e}"]), "|")


if __name__ == "__main__":
    main()
