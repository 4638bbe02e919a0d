"""The defaults that differ from TRL's. A run from a config file lists those that it takes."""

from collections.abc import Collection
from typing import Any

import yaml

from liger_models.training.job import Job

_RATES = {"sft": 2e-5, "reward": 1e-4}  # TRL's, with or without LoRA; 1e-6 for the other tasks
_SETTING = {"train_sampling_strategy": "shuffle_dataset"}  # where the key is not itself a setting


def notice(given: Collection[str], job: Job) -> str:
    """Each line begins with the YAML that gives TRL's behaviour. The text is empty if there are none."""
    lines = {
        yaml.safe_dump({key: value}, default_flow_style=True).strip("{}\n"): here
        for key, value, applies, here in _differences(given, job)
        if applies and _SETTING.get(key, key) not in given
    }
    if not lines:
        return ""
    width = max(map(len, lines))
    listed = "".join(f"\n  {line:{width}}  # here: {here}" for line, here in lines.items())
    return f"Note: this run takes defaults that differ from TRL's. For TRL's, add to the config file:{listed}"


def _differences(given: Collection[str], job: Job) -> list[tuple[str, Any, Any, Any]]:
    """A key, its default in TRL, whether that would change this run, and what the run does."""
    ours, task = job.settings, job.settings.task
    new_adapter = ours.lora and ours.lora_alpha is None  # one that is trained further has its own shape
    lora = ours.lora and (new_adapter or "lora_alpha" in given)
    rate, alpha = _RATES.get(task, 1e-6), 2 * (ours.lora_r or 0)
    float32 = ours.dtype == "bfloat16" and not (ours.lora or ours.low_memory or ours.has_8bit_optim)
    experts = getattr(job.config.text, "router_aux_loss_coef", 0) and task in ("sft", "dpo", "kto", "grpo")
    chats = not ours.task_settings.ROWS and job.loader.corpus.report.formats.keys() & {"messages", "ShareGPT"}
    corrects = ours.vllm_importance_sampling_correction
    by_steps = job.eval_loader and ours.eval_strategy == "steps"
    return [
        ("use_peft", False, not ours.load_in_4bit, "lora_r alone turns LoRA on"),
        ("lora_alpha", 32, new_adapter and alpha != 32, f"{alpha}, twice the rank"),
        ("lora_dropout", 0.05, lora and task == "sft" and not ours.lora_dropout, 0),
        ("lora_target_modules", ["q_proj", "v_proj"], lora, "all of the decoder's projections"),
        ("train_special_tokens", False, job.trainable_tokens, "untrained special tokens get rows to train"),
        ("add_tokens", False, job.new_rows and ours.chat_template, "the template's delimiters become new tokens"),
        ("learning_rate", rate, ours.learning_rate != rate, ours.learning_rate),
        ("master_weights", True, float32 and not ours.master_weights, "bf16 weights, rounded stochastically"),
        ("max_length", 1024, not ours.max_completion_length, "examples are cut at the model's context"),
        ("assistant_only_loss", False, chats, "of a chat, only the answers are trained"),
        ("output_router_logits", True, experts and not job.has_balance_loss, "no balance loss"),
        ("train_sampling_strategy", "sequential", task == "kto", "a random order"),
        ("cpo_alpha", 1.0, task == "simpo", 0),
        ("rewards_see_reasoning", True, task == "grpo", "rewards get the answer and the reasoning apart"),
        ("vllm_importance_sampling_correction", False, corrects and "use_vllm" not in given, "also without vLLM"),
        ("vllm_importance_sampling_mode", "sequence_mask", corrects and "use_vllm" in given, "token_truncate"),
        ("lmbda", 1, task == "distill", "0, the data's tokens"),
        ("beta", 1.0, task == "distill" and "lmbda" not in given, ours.beta),
        ("eval_steps", ours.logging_steps, by_steps, "four evaluations in a run"),
    ]
