"""Sampling many requests, at Qwen3's published dimensions with random bf16 weights. No request stops early."""

import random
import time
from collections.abc import Sequence

import torch

import liger_models
from benchmarks.workloads import GPT_OSS_20B, QWEN3_8B, WORKLOADS, decoder
from liger_models.generation import Engine, Request, Sampling
from liger_models.lora import quantize_base
from liger_models.model import Model

QWEN3_1_7B = decoder("qwen3", 151936, 2048, 6144, 28, 16, 8, 128, tie_word_embeddings=True)


def build(config: dict) -> Model:
    return liger_models.from_config(config, dtype=torch.bfloat16, device="cuda")


def tokens(count: int) -> list[int]:
    return torch.randint(10, 100_000, (count,)).tolist()


def seconds(engine: Engine, requests: Sequence[Request]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    engine.generate(requests)
    torch.cuda.synchronize()
    return time.perf_counter() - start


def step_ms(model: Model, prompts: Sequence[list[int]], new: int, **options: float) -> float:
    """The mean time of a decoding step: a whole call, less one that only reads the prompts. Best of two."""
    engine = Engine(model)

    def timed(count: int) -> float:
        sampling = Sampling(count, do_sample=bool(options), **{"top_k": 0, **options})  # type: ignore[arg-type]
        return min(seconds(engine, [Request(ids, sampling) for ids in prompts]) for _ in range(2))

    timed(4)
    return (timed(new) - timed(1)) / (new - 1) * 1000


def with_lora(model: Model) -> Model:
    return liger_models.add_lora(model, 16)


def groups() -> None:
    model, apart, shared = build(QWEN3_1_7B), [tokens(480) for _ in range(64)], [tokens(480) for _ in range(8)]
    shared = [ids for ids in shared for _ in range(8)]
    print("Qwen3-1.7B, 64 rows of 480 + 512 tokens, ms a step")
    print(f"  64 prompts, greedy     {step_ms(model, apart, 512):.2f}")
    print(f"  64 prompts, sampled    {step_ms(model, apart, 512, temperature=1):.2f}")
    print(f"  8 prompts, sampled     {step_ms(model, shared, 512, temperature=1):.2f}")
    print(f"  the same, top-k, top-p {step_ms(model, shared, 512, top_k=20, top_p=0.95):.2f}")
    print(f"  8 prompts, with LoRA   {step_ms(with_lora(model), shared, 512, temperature=1):.2f}")
    print(f"  64 prompts, with LoRA  {step_ms(model, apart, 512, temperature=1):.2f}", flush=True)


def uneven_requests() -> None:
    """The lengths are those of nano-vllm's benchmark. Each timed call has a new engine, which records its graphs."""
    model, draw = build(WORKLOADS["qwen3-0.6b"].config), random.Random(0)
    lengths, wanted = ([draw.randint(100, 1024) for _ in range(256)] for _ in range(2))
    options = [Sampling(count, do_sample=True, temperature=0.6, top_k=0) for count in wanted]
    requests = [Request(tokens(length), sampling) for length, sampling in zip(lengths, options, strict=True)]
    seconds(Engine(model), requests)  # compiles the kernels
    torch.cuda.reset_peak_memory_stats()
    speeds = " and ".join(f"{sum(wanted) / seconds(Engine(model), requests):,.0f}" for _ in range(2))
    peak = torch.cuda.max_memory_allocated() / 2**30
    print(f"Qwen3-0.6B, 256 requests, twice: {speeds} tokens/s in {peak:.1f} GiB", flush=True)


def one_row() -> None:
    for name, config in ("Qwen3-1.7B", QWEN3_1_7B), ("Qwen3-8B", QWEN3_8B), ("gpt-oss-20b", GPT_OSS_20B):
        model, prompt = build(config), [tokens(128)]
        dense = step_ms(model, prompt, 128)
        quantize_base(model)
        four_bit, adapted = step_ms(model, prompt, 128), step_ms(with_lora(model), prompt, 128)
        print(
            f"{name}, one row, ms a step: bf16 {dense:.2f}, NF4 {four_bit:.2f}, NF4 with LoRA {adapted:.2f}", flush=True
        )


if __name__ == "__main__":
    for part in groups, uneven_requests, one_row:
        part()
        torch.cuda.empty_cache()
