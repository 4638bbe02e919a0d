"""Our training step: the one that `liger-models train` takes, with the plan that it would choose."""

from functools import partial
from typing import Any

import torch

import liger_models
from benchmarks.workloads import Workload
from liger_models.architectures.experts import Experts
from liger_models.architectures.vision import VisionLanguageConfig
from liger_models.lora import decoder_matrices, hold_base_in_fp8, quantize_base
from liger_models.model import Model
from liger_models.training.fp8 import enable_fp8
from liger_models.training.memory.host import host_bytes
from liger_models.training.memory.measure import StepSpec, free_bytes
from liger_models.training.memory.plan import StepPlan
from liger_models.training.memory.planner import make_plan
from liger_models.training.memory.settings import MemorySettings
from liger_models.training.objective import next_token_loss
from liger_models.training.optimizer import AdamW
from liger_models.training.step import TrainStep

OBJECTIVE = partial(next_token_loss, accuracy=True)


def store_as_mxfp4(model: Model) -> None:
    """Random experts in the format in which GPT-OSS is published."""
    for _, module, name in decoder_matrices(model):
        if isinstance(module, Experts):
            count, outputs, inputs = module.matrix_shape(name)
            codes = torch.randint(256, (count, outputs, inputs // 32, 16), dtype=torch.uint8, device=model.device)
            module.set_quantized(name, codes, torch.full_like(codes[..., 0], 120))


def build_model(work: Workload, device: str, fp8: bool = False) -> Model:
    model = liger_models.from_config(work.config, dtype=torch.bfloat16, device=device).train()
    if work.four_bit:
        if work.config["model_type"] == "gpt_oss":
            store_as_mxfp4(model)
        quantize_base(model)
    if work.lora_rank:
        liger_models.add_lora(model, work.lora_rank)
    if fp8 and work.lora_rank and not work.four_bit:
        hold_base_in_fp8(model)
    if fp8:
        enable_fp8(model)
    return model


def step_spec(work: Workload, model: Model, low_memory: bool) -> StepSpec:
    """`model` is on the meta device."""

    def example(tokens: int) -> dict[str, Any]:
        ids = torch.empty(1, tokens, dtype=torch.int64, device="meta")
        batch = {"input_ids": ids, "position_ids": ids, "shift_labels": ids, "label_index": ids[0]}
        if work.image_tokens and isinstance(model.config, VisionLanguageConfig):
            batch |= model.config.example_images(work.batch * work.image_tokens)
            batch["pixel_values"] = batch["pixel_values"].bfloat16()
        return batch

    return StepSpec(
        model=model,
        optimizer=AdamW(model.named_parameters(), low_memory=low_memory),
        objective=OBJECTIVE,
        example=example,
        batch_tokens=work.batch * work.length,
        longest_example=work.batch * work.length,  # the workloads are fixed, so no batch is split
        batches=work.accumulate,
    )


def plan_for(
    work: Workload, budget: int, *, low_memory: bool = False, fp8: bool = False, graphs: bool = True
) -> StepPlan:
    spec = step_spec(work, build_model(work, "meta", fp8), low_memory)
    settings = MemorySettings(low_memory=low_memory)
    return make_plan(spec, settings, budget=budget, host_budget=host_bytes(), graphs=graphs)


class OurStep:
    def __init__(self, work: Workload, mode: str = "ours") -> None:
        low_memory, fp8 = mode.startswith("low-memory"), mode == "fp8"
        model = build_model(work, "cuda", fp8)
        budget = min(work.memory, free_bytes(model.device) + torch.cuda.memory_allocated())
        plan = plan_for(work, budget, low_memory=low_memory, fp8=fp8, graphs=not mode.endswith("no-graphs"))
        optimizer = AdamW(model.named_parameters(), lr=1e-6, weight_decay=0.01, low_memory=low_memory)
        self.work, self.step = work, TrainStep(model, optimizer, plan, max_grad_norm=None, objective=OBJECTIVE)
        self.notes = {
            "recompute": plan.recompute._asdict(),
            "predicted_gib": round((plan.peak_bytes or 0) / 2**30, 1),
            "graphed": plan.graphs,
        }

    @property
    def uncounted_bytes(self) -> int:
        return self.step.graphs.recorder.pool_bytes()

    def collate(self, batch: dict[str, Any]) -> dict[str, Any]:
        batch.pop("mm_token_type_ids", None)
        labels = torch.nn.functional.pad(batch.pop("labels")[:, 1:], (0, 1), value=-100)
        return batch | {"shift_labels": labels, "label_index": (labels.flatten() != -100).nonzero()[:, 0]}

    def __call__(self, batch: dict[str, Any]) -> torch.Tensor:
        count = self.work.accumulate
        return self.step([batch] * count, count * len(batch["label_index"]))["loss"]
