"""Our training step: the function that `liger-models train` calls, with the recomputation that it would choose."""

from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

import liger_models
from benchmarks.workloads import Workload
from liger_models.architectures.experts import Experts
from liger_models.lora import decoder_matrices, quantize_base
from liger_models.model import Model
from liger_models.training import low_memory
from liger_models.training.fp8 import enable_fp8
from liger_models.training.graph import has_graphs, has_room, replaying, suits_graph
from liger_models.training.memory import accumulation_plans, available_bytes, choose_recompute, predict_peak
from liger_models.training.optimizer import AdamW
from liger_models.training.replay import worth_the_memory
from liger_models.training.step import next_token_loss, train_step


def store_as_mxfp4(model: Model) -> None:
    """Random experts in the format in which GPT-OSS is published."""
    for _, module, name in decoder_matrices(model):
        if isinstance(module, Experts):
            count, outputs, inputs = module.matrix_shape(name)
            codes = torch.randint(256, (count, outputs, inputs // 32, 16), dtype=torch.uint8, device=model.device)
            module.set_quantized(name, codes, torch.full_like(codes[..., 0], 120))


class OurStep:
    def __init__(self, work: Workload, mode: str = "ours") -> None:
        self.work, self.model = work, liger_models.from_config(work.config, dtype=torch.bfloat16, device="cuda").train()
        if work.four_bit:
            if work.config["model_type"] == "gpt_oss":
                store_as_mxfp4(self.model)
            quantize_base(self.model)
        if work.lora_rank:
            liger_models.add_lora(self.model, work.lora_rank)
        if mode == "fp8":
            enable_fp8(self.model)
        tokens = work.batch * work.length
        shape: dict[str, Any] = {"accumulate": work.accumulate, "images": work.batch * work.tiles_per_row}
        adamw: dict[str, Any] = {"lr": 1e-6, "weight_decay": 0.01}
        budget = min(work.memory, available_bytes(self.model.device))
        if mode.startswith("low-memory"):
            self.optimizer, recompute, predicted = low_memory.set_up(
                self.model, tokens, budget=budget, **shape, **adamw
            )
        else:
            recompute = choose_recompute(self.model, tokens, budget=budget, **shape)
            self.model.recompute_layers(*recompute)
            self.model.recompute_plans = accumulation_plans(self.model, tokens, recompute, budget=budget, **shape)
            predicted = predict_peak(self.model, tokens, recompute, **shape)
            self.optimizer = AdamW(self.model.named_parameters(), **adamw)
        self.scope, self.uncounted_bytes = ExitStack(), 0
        shape["low_memory"] = mode.startswith("low-memory")
        recordable = has_graphs(self.model.device) and suits_graph(self.model) and has_room(predicted, budget)
        if graphed := recordable and not mode.endswith("no-graphs") and worth_the_memory(self.model, tokens, **shape):
            predicted = predict_peak(self.model, tokens, recompute, graphed=True, **shape)
            early = self.optimizer if shape["low_memory"] and work.accumulate == 1 else None
            length = None if work.documents else work.length
            graph = self.scope.enter_context(replaying(self.model, tokens, length, early, measured=False))
            self.uncounted_bytes = graph.uncounted_bytes
        self.notes = {
            "recompute": recompute._asdict(),
            "predicted_gib": round(predicted / 2**30, 1),
            "graphed": graphed,
        }

    def collate(self, batch: dict[str, Any]) -> dict[str, Any]:
        labels = torch.nn.functional.pad(batch.pop("labels")[:, 1:], (0, 1), value=-100)
        return batch | {"shift_labels": labels, "label_index": (labels.flatten() != -100).nonzero()[:, 0]}

    def __call__(self, batch: dict[str, Any]) -> torch.Tensor:
        count = self.work.accumulate
        labels, objective = count * len(batch["label_index"]), partial(next_token_loss, accuracy=True)
        return train_step(
            self.model, self.optimizer, [batch] * count, num_labels=labels, max_grad_norm=None, objective=objective
        )["loss"]
