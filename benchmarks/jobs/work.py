"""What every tool is given: the jobs' settings, rows of uneven lengths, and Qwen3 checkpoints with random weights."""

import json
import random
import sys
from pathlib import Path
from typing import Any, NamedTuple

MODELS: dict[str, dict[str, Any]] = {
    "qwen3-8b": dict(hidden_size=4096, intermediate_size=12288, num_hidden_layers=36, num_attention_heads=32),
    "qwen3-1.7b": dict(
        hidden_size=2048, intermediate_size=6144, num_hidden_layers=28, num_attention_heads=16, tie_word_embeddings=True
    ),
    "tiny": dict(
        hidden_size=64, intermediate_size=64, num_hidden_layers=1, num_attention_heads=8, head_dim=16, vocab_size=2048
    ),
}
TINY_SCALE = 32  # how much shorter every text is in a trial without a GPU
ROWS, WORDS = 400, 2000
_SPECIAL = _PAD, _START, _END = "<|endoftext|>", "<|im_start|>", "<|im_end|>"
_TEMPLATE = """\
{% for message in messages %}<|im_start|> {{ message.role }} \
{% if message.role == 'assistant' %}{% generation %}{{ message.content }} <|im_end|> {% endgeneration %}\
{% else %}{{ message.content }} <|im_end|> {% endif %}{% endfor %}\
{% if add_generation_prompt %}<|im_start|> assistant {% endif %}"""


class Job(NamedTuple):
    task: str
    model: str
    options: dict[str, Any]  # under the names that TRL and we share
    prompt: int  # the median number of words, each of which is a token
    answer: int = 0
    spread: float = 0.6  # the standard deviation of a length's logarithm
    steps: int = 12
    warm_up: int = 4  # steps that are not timed
    update_only: bool = False  # whether a step's sampling is left out of its time

    def settings(self) -> dict[str, Any]:
        shared = dict(lora_r=16, learning_rate=1e-6, gradient_accumulation_steps=1, gradient_checkpointing=False)
        return shared | {"logging_steps": 1, "max_steps": self.steps} | self.options

    def tiny(self) -> "Job":
        lengths = {name: value // TINY_SCALE for name, value in self.options.items() if name.endswith("_length")}
        shorter: dict[str, Any] = {"prompt": self.prompt // TINY_SCALE, "answer": self.answer // TINY_SCALE}
        return self._replace(model="tiny", options=self.options | lengths, steps=3, warm_up=1, **shorter)


_PACKED = dict(max_length=2048, packing=True)
_FOUR_BIT = dict(load_in_4bit=True, gradient_checkpointing=True)
_GROUPS = dict(per_device_train_batch_size=8, gradient_accumulation_steps=8, num_generations=8)
_GRPO = Job("grpo", "qwen3-1.7b", _GROUPS | {"max_completion_length": 512}, 400, steps=5, warm_up=2)
JOBS = {
    "sft": Job("sft", "qwen3-8b", _PACKED | {"per_device_train_batch_size": 4}, 200, 300),
    "qlora": Job("sft", "qwen3-8b", _PACKED | _FOUR_BIT | {"per_device_train_batch_size": 2}, 200, 300),
    "dpo": Job("dpo", "qwen3-8b", {"max_length": 2048, "per_device_train_batch_size": 4}, 500, 250, steps=20),
    "grpo": _GRPO,
    # The template adds five tokens, which makes prompts of 1,024.
    "grpo-update": _GRPO._replace(
        options=_GROUPS | {"max_completion_length": 256}, prompt=1019, spread=0, update_only=True
    ),
}


def write_rows(job: Job, path: Path) -> None:
    generator = random.Random(0)

    def turn(role: str, median: int) -> list[dict[str, str]]:
        length = max(1, round(median * min(generator.lognormvariate(0, job.spread), 2)))
        return [{"role": role, "content": " ".join(f"w{word}" for word in generator.choices(range(WORDS), k=length))}]

    def row() -> dict[str, Any]:
        prompt = turn("user", job.prompt)
        if job.task == "sft":
            return {"messages": prompt + turn("assistant", job.answer)}
        answers = ("chosen", "rejected") if job.task == "dpo" else ()
        return {"prompt": prompt} | {name: turn("assistant", job.answer) for name in answers}

    path.write_text("".join(json.dumps(row()) + "\n" for _ in range(ROWS)))


def write_tokenizer(folder: Path, size: int) -> None:
    """One that has a word for each id."""
    import tokenizers
    import transformers

    words = [*_SPECIAL, "system", "user", "assistant"]
    words += [f"w{number}" for number in range(size - len(words))]
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(words)}, "w0"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token=_END, pad_token=_PAD, extra_special_tokens=[_START], chat_template=_TEMPLATE
    )
    tokenizer.save_pretrained(folder)


def write_checkpoint(folder: Path) -> None:
    """Writes the model that the folder is named for."""
    import torch
    import transformers

    sizes = dict(vocab_size=151936, num_key_value_heads=8, head_dim=128) | MODELS[folder.name]
    config = transformers.Qwen3Config(**sizes, eos_token_id=_SPECIAL.index(_END), pad_token_id=_SPECIAL.index(_PAD))
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    partial = folder.with_name(f"{folder.name}.partial")
    write_tokenizer(partial, config.vocab_size)
    model.save_pretrained(partial, max_shard_size="4GB")
    partial.rename(folder)


if __name__ == "__main__":  # in a process of its own, which gives the GPU back when it ends
    for name in sys.argv[1:]:
        write_checkpoint(Path(name))
