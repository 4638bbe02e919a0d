"""GRPO on sums of numbers from 10 to 59: `python -m benchmarks.arithmetic [plain] [calculator]`. Prints JSON lines.

A completion is right if the first number of its last reply is the sum. The held-out sums are never trained on, in
either order, and are sampled at temperature 1 before and after GRPO.

`plain` continues a text up to "=". `calculator` gets the question as a chat, and as the model has never seen a tool,
starts with a short fine-tuning in which a third of the answers call it: GRPO has to find out that calling it pays.
"""

import argparse
import itertools
import json
import random
import re
import sys
import tempfile
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import liger_models
from liger_models.generation.tool_calls import tool_call
from liger_models.training.tasks.tool_schemas import tool_schema

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
HELD_OUT, WARM_UP_STEPS = 64, 40
COMMON: dict[str, Any] = {"lora_r": 16, "save_strategy": "no", "logging_steps": 5, "lr_scheduler_type": "constant"}
# ChatML with calls as bare JSON, in few tokens.
TOOL_TEMPLATE = """\
{% if tools %}<|im_start|>system
{% for tool in tools %}{{ tool.function.name }}: {{ tool.function.description }}{% endfor %}<|im_end|>
{% endif %}{% for message in messages %}<|im_start|>{{ message.role }}
{{ message.content }}{% for call in message.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}<|im_end|>
{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""


def add(a: int, b: int) -> int:
    """Adds a and b."""
    return a + b


def correct(completions: list[Any], answer: list[int]) -> list[float]:
    replies = [each if isinstance(each, str) else each[-1]["content"] for each in completions]
    return [float(re.findall(r"\d+", text)[:1] == [str(wanted)]) for text, wanted in zip(replies, answer, strict=True)]


def question(a: int, b: int, chat: bool = True) -> dict[str, Any]:
    text = f"What is {a} + {b}?"
    return {"prompt": [{"role": "user", "content": text}] if chat else f"Q: {text}\nA: {a} + {b} =", "answer": a + b}


def demonstration(a: int, b: int, calls: bool) -> dict[str, Any]:
    call = {"role": "assistant", "content": "", "tool_calls": [tool_call("add", {"a": a, "b": b})]}
    detour = [call, {"role": "tool", "name": "add", "content": str(a + b)}] if calls else []
    messages = [*question(a, b)["prompt"], *detour, {"role": "assistant", "content": str(a + b)}]
    return {"messages": messages, "tools": [tool_schema("add", add)]}


def measure(variant: str, model: str | Path, steps: int, seed: int, folder: Path) -> dict[str, Any]:
    draw, chat = random.Random(seed), variant == "calculator"
    sums = [draw.sample(pair, 2) for pair in itertools.combinations(range(10, 60), 2)]
    draw.shuffle(sums)
    held_out, shown, trained = sums[:HELD_OUT], sums[HELD_OUT:400], sums[400:]
    options: dict[str, Any] = COMMON | {"task": "grpo", "reward": correct, "seed": seed, "max_completion_length": 4}
    options |= {"dataset": [question(a, b, chat) for a, b in trained], "per_device_train_batch_size": 32}
    if chat:
        rows = [demonstration(a, b, calls=index % 3 == 0) for index, (a, b) in enumerate(shown)]
        warm_up: dict[str, Any] = COMMON | {"max_steps": WARM_UP_STEPS, "per_device_train_batch_size": 4}
        warm_up |= {"learning_rate": 1e-3, "chat_template": TOOL_TEMPLATE, "seed": seed}
        liger_models.train(model, dataset=rows, output_dir=folder / "sft", **warm_up)
        model = folder / "sft"
        options |= {"tools": [add], "max_tool_calling_iterations": 1, "max_completion_length": 48}

    first = options["dataset"][:1]

    def held_out_scores(name: str, start: str | Path) -> dict[str, float]:
        """The trainer evaluates after a step, so this takes one that is too small to change a weight."""
        idle: dict[str, Any] = {"max_steps": 1, "learning_rate": 1e-30, "num_generations": 2, "dataset": first}
        idle["output_dir"] = folder / name
        idle["eval_dataset"] = [question(a, b, chat) for a, b in held_out]
        scores = liger_models.train(start, **options | idle).metrics[-1]
        keys = {"eval_reward": f"reward_{name}", "eval_tools/call_frequency": f"calls_{name}"}
        return {shown: round(scores[key], 3) for key, shown in keys.items() if key in scores}

    before = held_out_scores("before", model)
    grpo: dict[str, Any] = options | {"max_steps": steps, "learning_rate": 2e-4, "num_generations": 8}
    liger_models.train(model, output_dir=folder / "grpo", **grpo)
    return {"variant": variant, "steps": steps, "seed": seed} | before | held_out_scores("after", folder / "grpo")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("variants", nargs="*", default=["plain", "calculator"])
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if unknown := set(options.variants) - {"plain", "calculator"}:
        parser.error(f"there is no variant {min(unknown)}")
    for variant in options.variants:
        with tempfile.TemporaryDirectory() as folder, redirect_stdout(sys.stderr):
            line = measure(variant, options.model, options.steps, options.seed, Path(folder))
        print(json.dumps(line), flush=True)


if __name__ == "__main__":
    main()
