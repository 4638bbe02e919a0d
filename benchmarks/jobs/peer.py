"""One job as a user of TRL or of Unsloth writes it: `python peer.py trl|unsloth SETTINGS`, with our settings as JSON.

Like our trainer, it adds a line to metrics.jsonl and then prints one for each step.
"""

import json
import runpy
import sys
from pathlib import Path
from typing import Any

import torch


def load_for_unsloth(path: str, rank: int, four_bit: bool, recompute: bool) -> dict[str, Any]:
    from unsloth import FastLanguageModel

    mode = {"use_gradient_checkpointing": "unsloth" if recompute else False}
    model, tokenizer = FastLanguageModel.from_pretrained(
        path, max_seq_length=2048, dtype=torch.bfloat16, load_in_4bit=four_bit, **mode
    )
    return {"model": FastLanguageModel.get_peft_model(model, r=rank, **mode), "processing_class": tokenizer}


def load_for_trl(path: str, rank: int, four_bit: bool, on_gpu: bool) -> dict[str, Any]:
    import peft
    import transformers

    options: dict[str, Any] = {"dtype": torch.bfloat16, "device_map": "cuda"} if on_gpu else {"dtype": torch.float32}
    if four_bit:
        options["quantization_config"] = transformers.BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=options["dtype"]
        )
    return {
        "model": transformers.AutoModelForCausalLM.from_pretrained(path, **options),
        "processing_class": transformers.AutoTokenizer.from_pretrained(path),
        "peft_config": peft.LoraConfig(r=rank, target_modules="all-linear", task_type="CAUSAL_LM"),
    }


def report_steps(trainer: Any, run: Path, on_gpu: bool) -> None:
    """Counts the tokens, without padding, that reach the loss. The trainers' own counts differ in what they include."""
    from transformers import TrainerCallback

    compute_loss, counts = trainer.compute_loss, []

    def counting(model: Any, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        masks = [inputs[name] for name in ("attention_mask", "prompt_mask") if inputs.get(name) is not None]
        if "prompt_mask" in inputs:
            masks.append(inputs["completion_mask"])
        counts.append(sum(mask.sum() for mask in masks) if masks else inputs["input_ids"].numel())
        return compute_loss(model, inputs, *args, **kwargs)

    class Report(TrainerCallback):
        def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any], **_: Any) -> None:
            if "loss" in logs:
                peak = torch.cuda.max_memory_allocated() if on_gpu else 0
                line = {"loss": float(logs["loss"]), "num_tokens": int(sum(counts)), "peak_memory": peak}
                with (run / "metrics.jsonl").open("a") as file:
                    print(json.dumps(line), file=file)
                print(f"step {state.global_step}/{state.max_steps}", flush=True)

    trainer.compute_loss = counting
    trainer.add_callback(Report())


def main(tool: str, settings: dict[str, Any]) -> None:
    task, path, rank, rows = (settings.pop(name) for name in ("task", "model", "lora_r", "dataset"))
    four_bit, on_gpu = settings.pop("load_in_4bit", False), settings.pop("device") == "cuda"
    if tool == "unsloth":  # it patches TRL, so it is imported first
        parts = load_for_unsloth(path, rank, four_bit, settings["gradient_checkpointing"])
    else:
        parts = load_for_trl(path, rank, four_bit, on_gpu)
        settings["use_liger_kernel"] = on_gpu
    import datasets
    import trl

    if task == "grpo":
        file, _, name = settings.pop("reward").rpartition(":")
        parts["reward_funcs"] = runpy.run_path(file)[name]
        torch.backends.cuda.enable_cudnn_sdp(False)  # cuDNN makes a plan for each length, so for each sampled token
    settings |= {"bf16": on_gpu, "use_cpu": not on_gpu, "report_to": "none", "disable_tqdm": True}
    config = getattr(trl, f"{task.upper()}Config")(**settings)
    data = datasets.Dataset.from_list(list(map(json.loads, Path(rows).read_text().splitlines())))
    trainer = getattr(trl, f"{task.upper()}Trainer")(args=config, train_dataset=data, **parts)
    for name in ("per_device_train_batch_size", "gradient_accumulation_steps"):
        if (used := getattr(trainer.args, name)) != settings[name]:
            raise ValueError(f"{tool} has changed {name} from {settings[name]} to {used}.")
    report_steps(trainer, Path(settings["output_dir"]), on_gpu)
    trainer.train()


if __name__ == "__main__":
    main(sys.argv[1], json.loads(sys.argv[2]))
