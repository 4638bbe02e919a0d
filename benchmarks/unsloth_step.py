"""Unsloth's training step. It loads only from disk, so the model is first saved with random weights."""

import os
import tempfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import liger_models
from benchmarks.jobs.work import write_tokenizer
from benchmarks.workloads import Workload

os.environ |= {"HF_HUB_OFFLINE": "1", "UNSLOTH_DISABLE_STATISTICS": "1"}
os.environ.setdefault("UNSLOTH_COMPILE_LOCATION", str(Path(tempfile.gettempdir(), "unsloth_compiled_cache")))

from unsloth import FastLanguageModel  # it reads the environment, and patches transformers, as it is imported


def write_checkpoint(work: Workload, folder: str) -> None:
    liger_models.from_config(work.config, dtype=torch.bfloat16, device="cuda").save_pretrained(folder)
    write_tokenizer(Path(folder), work.config["vocab_size"])


class UnslothStep:
    uncounted_bytes = 0

    def __init__(self, work: Workload, _peer: str) -> None:
        self.work, self.notes = work, dict[str, Any]()
        mode = {"use_gradient_checkpointing": "unsloth" if work.recompute else False}
        with tempfile.TemporaryDirectory() as folder:
            write_checkpoint(work, folder)
            options = {"dtype": torch.bfloat16, "load_in_4bit": False, "full_finetuning": not work.lora_rank}
            model = FastLanguageModel.from_pretrained(folder, max_seq_length=work.length, **options, **mode)[0]
        if work.lora_rank:
            targets = {"target_modules": list(work.lora_targets)} if work.lora_targets else {}
            model = FastLanguageModel.get_peft_model(model, r=work.lora_rank, **targets, **mode)
        FastLanguageModel.for_training(model, use_gradient_checkpointing=work.recompute)
        self.model = model
        self.optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-6, fused=True)

    def collate(self, batch: dict[str, Any]) -> dict[str, Any]:
        return batch

    def __call__(self, batch: dict[str, Any]) -> Tensor:
        for _ in range(self.work.accumulate):
            with torch.autocast("cuda", torch.bfloat16):  # as in its trainer
                loss = self.model(**batch, use_cache=False).loss
            loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.detach()
